"""A task as CasADi's NLP, by plain multiple shooting.

The variables are the states after the first step, the free inputs, the soft rows' slacks, in a lifted program
the heights of `epigraph`, and the mean states of `ipopt_inputs`. IPOPT's tolerances are absolute, so variables, rows
and the cost are all divided by units. Those are parameters of the program, as the gains are.
"""

from collections.abc import Mapping
from typing import NamedTuple

import casadi as ca
import numpy as np

from drmpc._shared.types import Array
from drmpc.control.solvers.gains import faint_inputs, finite
from drmpc.control.solvers.iterate import Iterate
from drmpc.control.solvers.nonlinear.ipopt_inputs import InputLayout
from drmpc.control.solvers.nonlinear.ipopt_nodes import node_values
from drmpc.control.solvers.task import Task
from drmpc.modeling.expressions.compiled import symbolic

_NO_SCALE = 1e-20  # A variable under this is 0, which says nothing of its unit.
_LEAST_EFFECT = 1e-2  # Of a unit of an input on the states. With much less, any value would pass for optimal.
_NO_HEIGHTS = np.empty(0)


class Units(NamedTuple):
    w: Array  # (m,)
    rows: Array  # (row, 1)
    cost: float
    heights: Array = _NO_HEIGHTS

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
    # If it is lifted, (w, data, unit) -> the kinks, and `spans` of heights and outputs
    measure: ca.Function | None

    def scaled_at(self, start: Iterate) -> tuple[Units, Array]:
        """The units, and the first heights. At a kink the slopes are 0, so those of its pieces set the units."""
        units = Units.at(start)
        if self.measure is None:
            return units, _NO_HEIGHTS
        for free, effect in faint_inputs(start, units.w, _LEAST_EFFECT):
            units.w[free] *= _LEAST_EFFECT / effect
        m = start.task.stages.m
        measured = self.measure(start.point[:m], start.point[m:], units.w)
        kinks, of_heights, of_outputs = (finite(part.full()) for part in measured)
        heights = (np.abs(kinks) + of_heights).ravel()
        largest = of_outputs.max(axis=1, keepdims=True)
        violation = start.largest[start.task.stages.n :, None]
        rows = np.where(largest[:-1] > 0, largest[:-1] + violation, units.rows)
        cost = float(largest[-1, 0]) or units.cost
        return Units(units.w, rows, cost, np.where(heights > 0, heights, 1.0)), kinks.ravel()


def program_key(task: Task, substeps: int) -> tuple[object, ...]:
    """All that `build_program` reads, besides the problem, its costs and the options."""
    return task.policy, task.stages.bound_rows, task.stages.hard.tobytes(), task.count, substeps


@symbolic
def build_program(task: Task, substeps: int, options: Mapping[str, object], *, lifts: bool) -> IpoptProgram:
    stages = task.stages
    count = task.count
    n = stages.n
    nodes = (stages.horizon + 1) * count
    has_recourse = task.policy.has_recourse
    soft = np.flatnonzero(~stages.hard).tolist()
    layout = InputLayout(task)
    states = ca.MX.sym("states", n, nodes - count)
    inputs = ca.MX.sym("inputs", stages.nu, int(layout.decision[-1]) + 1)
    means = ca.MX.sym("means", stages.nx, len(layout.centred))
    gains = ca.MX.sym("gains", *layout.gains.shape)
    slacks = ca.MX.sym("slacks", *_slack_shape(task))
    first = ca.MX.sym("first", n, count)
    data = ca.MX.sym("data", stages.value_tape.sizes[1], nodes)
    unit = ca.MX.sym("unit", stages.m)
    row_unit = ca.MX.sym("row_unit", len(stages.names))
    cost_unit = ca.MX.sym("cost_unit")
    prices = ca.MX.sym("prices", *_slack_shape(task))

    trajectories = ca.horzcat(first, ca.diag(unit[:n]) @ states)
    state_unit = unit[: stages.nx]
    applied = layout.applied(ca.diag(unit[n:]) @ inputs, trajectories, ca.diag(state_unit) @ means, gains)
    w = ca.vertcat(trajectories, applied)
    values, heights, height_unit, pieces, measure = node_values(task, substeps, w, data, lifts=lifts)
    gaps = ca.diag(1 / unit[:n]) @ values[:n, : nodes - count] - states
    mean_gaps = ca.diag(1 / state_unit) @ layout.true_means(trajectories, data[-1, :count].T) - means
    rows = ca.diag(1 / row_unit) @ values[stages.rows, :]
    cost = ca.sum2(values[-1, :])
    if soft:
        rows[soft, :] -= slacks if has_recourse else slacks[:, (np.arange(nodes) // count).tolist()]
        cost += ca.dot(prices, slacks)

    variables = ca.veccat(states, inputs, slacks, heights, means)
    given = ca.veccat(first, data, unit, row_unit, cost_unit, height_unit, prices, gains)
    constraints = ca.densify(ca.veccat(gaps, mean_gaps, pieces, rows))
    nlp = {"x": variables, "p": given, "f": cost / cost_unit, "g": constraints}
    solver = ca.nlpsol("scenarios", "ipopt", nlp, dict(options))
    return IpoptProgram(solver, ca.Function("expand", [variables, given], [w]), measure)


def program_arguments(start: Iterate, units: Units, heights: Array) -> dict[str, Array]:
    """What `IpoptProgram.solver` is called with."""
    task = start.task
    stages = task.stages
    n = stages.n
    states = start.point[:n, task.count :]
    layout = InputLayout(task)
    inputs, means = layout.free(start.w)
    slack_shape = _slack_shape(task)

    def variables(
        state: Array | float, action: Array | float, slack: float, height: Array | float, mean: Array | float
    ) -> Array:
        return _stacked(
            np.broadcast_to(state, states.shape) / units.w[:n, None],
            np.broadcast_to(action, inputs.shape) / units.w[n:, None],
            np.full(slack_shape, slack),
            height / units.heights,
            np.broadcast_to(mean, means.shape) / units.w[: stages.nx, None],
        )

    lower = -np.inf if stages.bound_rows else stages.problem.input_lower[:, None]
    upper = np.inf if stages.bound_rows else stages.problem.input_upper[:, None]
    gaps = np.zeros(states.size + means.size)
    pieces = np.zeros(2 * len(heights))
    return {
        "x0": variables(states, inputs, 0.0, heights, means),
        "lbx": variables(-np.inf, lower, 0.0, -np.inf, -np.inf),
        "ubx": variables(np.inf, upper, np.inf, np.inf, np.inf),
        "p": _stacked(
            start.point[:n, : task.count],
            start.point[stages.m :],
            *units,
            _slack_prices(start, units),
            layout.gains,
        ),
        "lbg": _stacked(gaps, pieces - np.inf, np.full(start.shift.shape, -np.inf)),
        "ubg": _stacked(gaps, pieces, -start.shift / units.rows),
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
