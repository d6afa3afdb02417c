"""A task as CasADi's NLP, by plain multiple shooting.

The variables are the states after the first step, the free inputs, and the soft rows' slacks. IPOPT's tolerances
are absolute, so variables, rows and the cost are all divided by units, which are parameters of the program.
"""

from collections.abc import Mapping
from typing import NamedTuple

import casadi as ca
import numpy as np

from drmpc._shared.types import Array
from drmpc.control.solvers.iterate import Iterate
from drmpc.control.solvers.task import Task
from drmpc.modeling.expressions.compiled import symbolic

_NO_SCALE = 1e-20  # A variable under this is 0, which says nothing of its unit.


class Units(NamedTuple):
    w: Array  # (m,)
    rows: Array  # (row, 1)
    cost: float

    @classmethod
    def at(cls, start: Iterate) -> "Units":
        """A state's unit is at least how far one step of the others moves it. The cost's makes its slopes 1."""
        stages = start.task.stages
        n = stages.n
        unit = np.where(start.size > _NO_SCALE, start.size, 1.0)
        unit[n:] = np.maximum(unit[n:], stages.input_reach)
        entry, row, column = stages.patterns.dynamics.T
        moves = np.nan_to_num(np.abs(start.values[entry, 0]), posinf=0.0) * unit[column]
        unit[:n] = np.maximum(unit[:n], np.bincount(row, moves, n))
        slopes = np.abs(start.values[stages.gradient]).max(axis=1)
        return cls(unit, start.scale[n:, None], np.nan_to_num(slopes @ unit, posinf=0.0) or 1.0)


class IpoptProgram(NamedTuple):
    solver: ca.Function
    expand: ca.Function  # (variables, parameters) -> w at every node


def program_key(task: Task, substeps: int) -> tuple[object, ...]:
    """All that `build_program` reads, besides the problem, its costs and the options."""
    gain = None if task.gain is None else task.gain.tobytes()
    return task.policy, task.stages.bound_rows, task.stages.hard.tobytes(), task.count, gain, substeps


@symbolic
def build_program(task: Task, substeps: int, options: Mapping[str, object]) -> IpoptProgram:
    stages = task.stages
    count = task.count
    n = stages.n
    nodes = (stages.horizon + 1) * count
    has_recourse = task.policy.has_recourse
    soft = np.flatnonzero(~stages.hard).tolist()
    states = ca.MX.sym("states", n, nodes - count)
    inputs = ca.MX.sym("inputs", stages.nu, 1 + nodes - 2 * count if has_recourse else stages.horizon)
    slacks = ca.MX.sym("slacks", *_slack_shape(task))
    first = ca.MX.sym("first", n, count)
    data = ca.MX.sym("data", stages.value_tape.sizes[1], nodes)
    unit = ca.MX.sym("unit", stages.m)
    row_unit = ca.MX.sym("row_unit", len(stages.names))
    cost_unit = ca.MX.sym("cost_unit")
    prices = ca.MX.sym("prices", *_slack_shape(task))

    w = _nodes(task, ca.horzcat(first, ca.diag(unit[:n]) @ states), ca.diag(unit[n:]) @ inputs)
    values = _values(task, substeps, w, data)
    gaps = ca.diag(1 / unit[:n]) @ values[:n, : nodes - count] - states
    rows = ca.diag(1 / row_unit) @ values[stages.rows, :]
    cost = ca.sum2(values[-1, :])
    if soft:
        rows[soft, :] -= slacks if has_recourse else slacks[:, (np.arange(nodes) // count).tolist()]
        cost += ca.dot(prices, slacks)

    variables = ca.veccat(states, inputs, slacks)
    given = ca.veccat(first, data, unit, row_unit, cost_unit, prices)
    nlp = {"x": variables, "p": given, "f": cost / cost_unit, "g": ca.densify(ca.veccat(gaps, rows))}
    solver = ca.nlpsol("scenarios", "ipopt", nlp, dict(options))
    return IpoptProgram(solver, ca.Function("expand", [variables, given], [w]))


def program_arguments(start: Iterate, units: Units) -> dict[str, Array]:
    """What `IpoptProgram.solver` is called with."""
    task = start.task
    stages = task.stages
    n = stages.n
    states = start.point[:n, task.count :]
    inputs = _free_inputs(task, start.point[: stages.m])
    slack_shape = _slack_shape(task)

    def variables(state: Array | float, action: Array | float, slack: float) -> Array:
        return _stacked(
            np.broadcast_to(state, states.shape) / units.w[:n, None],
            np.broadcast_to(action, inputs.shape) / units.w[n:, None],
            np.full(slack_shape, slack),
        )

    lower = -np.inf if stages.bound_rows else stages.problem.input_lower[:, None]
    upper = np.inf if stages.bound_rows else stages.problem.input_upper[:, None]
    gaps = np.zeros(states.shape)
    return {
        "x0": variables(states, inputs, 0.0),
        "lbx": variables(-np.inf, lower, 0.0),
        "ubx": variables(np.inf, upper, np.inf),
        "p": _stacked(
            start.point[:n, : task.count], start.point[stages.m :], *units, _slack_prices(start, units)
        ),
        "lbg": _stacked(gaps, np.full(start.shift.shape, -np.inf)),
        "ubg": _stacked(gaps, -start.shift / units.rows),
    }


def _stacked(*parts: Array | float) -> Array:
    """As `casadi.veccat`."""
    return np.concatenate([np.ravel(part, order="F") for part in parts])


def _slack_shape(task: Task) -> tuple[int, int]:
    """One slack for each soft row and step, and under recourse for each scenario too."""
    soft_rows = int((~task.stages.hard).sum())
    steps = task.stages.horizon + 1
    return soft_rows, steps * task.count if task.policy.has_recourse else steps


def _slack_prices(start: Iterate, units: Units) -> Array:
    """The cost of a unit of each slack."""
    task = start.task
    prices = (task.stages.penalties * units.rows)[~task.stages.hard]
    if task.policy.has_recourse:
        return prices.repeat(task.count, axis=1) * start.point[-1]
    return prices


def _free_inputs(task: Task, w: Array) -> Array:
    """The inputs in `w` that the policy leaves free, (nu, decision). `_nodes` is its inverse."""
    stages = task.stages
    count = task.count
    if task.policy.has_recourse:
        return w[stages.n :, count - 1 : -count]
    inputs = w[stages.n :, :-count:count].copy()
    if task.gain is not None:
        inputs[:, 1:] -= task.gain @ w[: stages.nx, count:-count:count]
    return inputs


def _nodes(task: Task, states: ca.MX, free_inputs: ca.MX) -> ca.MX:
    """w at every node. The last step repeats the inputs of the one before."""
    stages = task.stages
    count = task.count
    acting = stages.horizon * count
    node = np.arange(acting)
    decision = np.maximum(node - count + 1, 0) if task.policy.has_recourse else node // count
    inputs = free_inputs[:, decision.tolist()]
    if task.gain is not None and stages.horizon > 1:
        feedback = ca.DM(task.gain) @ states[: stages.nx, count:acting]
        inputs += ca.horzcat(ca.MX(stages.nu, count), feedback)
    return ca.vertcat(states, ca.horzcat(inputs, inputs[:, acting - count :]))


def _values(task: Task, substeps: int, w: ca.MX, data: ca.MX) -> ca.MX:
    """The next ξ, the rows and the cost at every node.

    Each is evaluated only where it is defined, and is 0 elsewhere, so that nothing unused can give NaN.
    """
    stages = task.stages
    count = task.count
    n = stages.n
    whole = stages.value_tape.function(substeps)
    point = whole.sx_in()
    result = whole(*point)

    def mapped(nodes: slice, following: ca.SX, offsets: tuple[int, ...], cost: ca.SX) -> ca.MX:
        rows = [result[n + row] if offset in offsets else 0 for row, offset in enumerate(stages.offsets)]
        part = ca.Function("part", point, [ca.vertcat(following, *rows, cost)])
        return part.map(nodes.stop - nodes.start)(w[:, nodes], data[:, nodes])

    acting = stages.horizon * count
    stage_cost = result[-2]
    terminal_cost = result[-1]
    parts = [mapped(slice(0, count), result[:n], (0,), stage_cost)]
    if stages.horizon > 1:
        parts.append(mapped(slice(count, acting), result[:n], (0, 1), stage_cost))
    parts.append(mapped(slice(acting, acting + count), ca.SX.zeros(n), (1,), terminal_cost))
    return ca.horzcat(*parts)
