"""IPOPT on plain multiple shooting: the fallback, and a reference."""

import time
from typing import Any

import casadi as ca
import numpy as np

from drmpc._shared.types import Array
from drmpc.control.plan import Status
from drmpc.control.solvers.iterate import ROUND_OFF, Iterate, Step
from drmpc.control.solvers.task import Solution, Task

_FALLBACK_SECONDS, _FALLBACK_SECONDS_EACH = 5.0, 0.1  # The second is for each scenario.
_FALLBACK_SUBSTEPS = 64  # IPOPT's program has every substep written out.
_OPTIONS = {
    "print_time": False,
    "show_eval_warnings": False,
    "calc_lam_p": False,
    "ipopt.print_level": 0,
    "ipopt.sb": "yes",
    "ipopt.tol": 1e-10,
    "ipopt.constr_viol_tol": 1e-10,
    "ipopt.acceptable_constr_viol_tol": 1e-10,
    "ipopt.bound_relax_factor": 0.0,
    "ipopt.max_iter": 500,
}


class Ipopt:
    """Builds its program on first use, and keeps the last one."""

    def __init__(self, last_resort: bool) -> None:
        self.last_resort = last_resort
        self._built: tuple[tuple, ca.Function, ca.Function] | None = None

    def __reduce__(self) -> tuple:
        return Ipopt, (self.last_resort,)

    def solve(self, task: Task, start: Iterate) -> Solution:
        stages, budget, n, m = task.stages, task.budget, task.stages.n, task.stages.m
        if self.last_resort and (
            not start.is_finite or start.substeps > max(_FALLBACK_SUBSTEPS, stages.problem.model.substeps)
        ):
            return start.solution(Status.FAILED, "ipopt", message="IPOPT could not start from here")
        key, built = (start.substeps, None if task.gain is None else task.gain.tobytes()), self._built
        if built is None or built[0] != key or budget.limited:
            built = self._built = (key, *_build(task, start.substeps, self.last_resort))
        _, solver, expand = built

        # IPOPT's tolerances are absolute, so variables, rows and the cost's slopes are all scaled to about 1.
        unit, row_unit = _units(start), start.scale[n:, None]
        cost_unit = np.nan_to_num(np.abs(start.values[stages.gradient]).max(axis=1) @ unit, posinf=0.0) or 1.0
        given = (start.point[:n, : task.count], start.point[m:], unit, row_unit, cost_unit)
        data = np.concatenate([np.ravel(part, order="F") for part in given])
        gaps = np.zeros(n * stages.horizon * task.count)
        found = solver(
            p=data,
            lbg=np.append(gaps, np.full(start.shift.size, -np.inf)),
            ubg=np.append(gaps, (-start.shift / row_unit).ravel(order="F")),
            **_variables(task, start, unit),
        )
        statistics = solver.stats()
        if statistics["return_status"] == "NonIpopt_Exception_Thrown":
            raise KeyboardInterrupt  # CasADi turns Ctrl-C into this status.
        budget.used += statistics.get("iter_count", 0)
        change = expand(found["x"], data).full() - start.point[:m]
        end = start.moved(change)
        if statistics["success"] and end.is_feasible(1e-7, ROUND_OFF):
            duals = found["lam_g"].full().ravel()[len(gaps) :].reshape(start.shift.shape, order="F")
            keys = np.flatnonzero(end.values[stages.rows] + end.shift > -1e-6 * row_unit)
            multipliers = np.abs(cost_unit * duals / row_unit).ravel()[keys]
            return end.solution(Status.SOLVED, "ipopt", Step(change, keys, multipliers, 0.0))
        reason = statistics["return_status"]
        status = Status.INFEASIBLE if reason == "Infeasible_Problem_Detected" else Status.FAILED
        if budget.limited and not budget.allows():
            status = Status.OUT_OF_BUDGET
        return end.solution(status, "ipopt", message=f"IPOPT ended with {reason}")


def _units(start: Iterate) -> Array:
    """Each variable's scale. A state's is at least how far one step of the others moves it."""
    stages, n = start.task.stages, start.task.stages.n
    unit = np.where(start.size > 1e-20, start.size, 1.0)
    unit[n:] = np.maximum(unit[n:], stages.input_reach)
    entry, row, column = stages.patterns.dynamics.T
    moves = np.nan_to_num(np.abs(start.values[entry, 0]), posinf=0.0) * unit[column]
    unit[:n] = np.maximum(unit[:n], np.bincount(row, moves, n))
    return unit


def _variables(task: Task, start: Iterate, unit: Array) -> dict[str, Array]:
    """The start and the bounds of the scaled states, inputs and slacks."""
    stages, problem, n = task.stages, task.stages.problem, task.stages.n
    states, inputs = start.point[:n, task.count :], _decisions(task, start.point[: stages.m])

    def flat(state: Any, action: Any, slack: float) -> Array:
        parts = (
            np.broadcast_to(state, states.shape) / unit[:n, None],
            np.broadcast_to(action, inputs.shape) / unit[n:, None],
        )
        return np.concatenate(
            [*(part.ravel(order="F") for part in parts), np.full(_slack_count(task), slack)]
        )

    lower, upper = (
        (-np.inf, np.inf)
        if stages.bound_rows
        else (problem.input_lower[:, None], problem.input_upper[:, None])
    )
    return {
        "x0": flat(states, inputs, 0.0),
        "lbx": flat(-np.inf, lower, 0.0),
        "ubx": flat(np.inf, upper, np.inf),
    }


def _decisions(task: Task, w: Array) -> Array:
    """The free inputs in `w`, (nu, decision)."""
    stages, count = task.stages, task.count
    if task.policy == "recourse":
        return w[stages.n :, count - 1 : -count]
    inputs = w[stages.n :, :-count:count].copy()
    if task.gain is not None:
        inputs[:, 1:] -= task.gain @ w[: stages.nx, count:-count:count]
    return inputs


def _slack_count(task: Task) -> int:
    soft = int((~task.stages.hard).sum())
    return soft * (task.stages.horizon + 1) * (task.count if task.policy == "recourse" else 1)


def _build(task: Task, substeps: int, last_resort: bool) -> tuple[ca.Function, ca.Function]:
    """The solver, and the function from its variables to w at every node."""
    stages, count, horizon, n = task.stages, task.count, task.stages.horizon, task.stages.n
    nodes, separate = (horizon + 1) * count, task.policy == "recourse"
    scaled_states = ca.MX.sym("states", n, nodes - count)
    scaled_inputs = ca.MX.sym("inputs", stages.nu, 1 + (horizon - 1) * count if separate else horizon)
    soft = np.flatnonzero(~stages.hard).tolist()
    slacks = ca.MX.sym("slacks", len(soft), nodes if separate else horizon + 1)
    first, data = ca.MX.sym("first", n, count), ca.MX.sym("data", stages.value_tape.sizes[1], nodes)
    unit, row_unit = ca.MX.sym("unit", stages.m), ca.MX.sym("row_unit", len(stages.names))

    cost_unit = ca.MX.sym("cost_unit")
    node = np.arange(nodes - count)
    states = ca.horzcat(first, ca.diag(unit[:n]) @ scaled_states)
    decision = np.maximum(node - count + 1, 0) if separate else node // count
    inputs = (ca.diag(unit[n:]) @ scaled_inputs)[:, decision.tolist()]
    if task.gain is not None and horizon > 1:
        inputs += ca.horzcat(
            ca.MX(stages.nu, count), ca.DM(task.gain) @ states[: stages.nx, count : nodes - count]
        )
    w = ca.vertcat(states, ca.horzcat(inputs, inputs[:, nodes - 2 * count :]))

    # Each part is mapped over just the nodes where it is defined, so that nothing unused can give NaN.
    whole, ends = stages.value_tape.function(substeps), []
    point = whole.sx_in()
    result = whole(*point)
    for steps, keep in (
        (slice(0, count), 0),
        (slice(count, nodes - count), None),
        (slice(nodes - count, nodes), 1),
    ):
        if steps.start < steps.stop:
            rows = [
                result[n + row] if keep in (None, offset) else 0 for row, offset in enumerate(stages.offsets)
            ]
            following, cost = (ca.SX.zeros(n), result[-1]) if keep == 1 else (result[:n], result[-2])
            part = ca.Function("part", point, [ca.vertcat(following, *rows, cost)])
            ends.append(part.map(steps.stop - steps.start)(w[:, steps], data[:, steps]))
    values = ca.horzcat(*ends)
    gaps = ca.diag(1 / unit[:n]) @ values[:n, : nodes - count] - scaled_states
    rows, cost = ca.diag(1 / row_unit) @ values[stages.rows, :], ca.sum2(values[-1, :])
    if soft:
        spread = slacks if separate else slacks[:, (np.arange(nodes) // count).tolist()]
        rows[soft, :] -= spread
        amount = slacks @ data[-1, :].T if separate else ca.sum2(slacks)
        cost += ca.dot(stages.penalties[soft] * row_unit[soft], amount)

    variables, given = (
        ca.veccat(scaled_states, scaled_inputs, slacks),
        ca.veccat(first, data, unit, row_unit, cost_unit),
    )
    options: dict[str, object] = dict(_OPTIONS)
    if task.budget.iterations < np.inf:
        options["ipopt.max_iter"] = max(int(task.budget.iterations) - task.budget.used, 0)
    if last_resort:
        options["ipopt.max_cpu_time"] = _FALLBACK_SECONDS + _FALLBACK_SECONDS_EACH * count
    if task.budget.deadline < np.inf:
        options["ipopt.max_wall_time"] = max(task.budget.deadline - time.perf_counter(), 1e-6)
    program = {"x": variables, "p": given, "f": cost / cost_unit, "g": ca.densify(ca.veccat(gaps, rows))}
    return ca.nlpsol("fallback", "ipopt", program, options), ca.Function("expand", [variables, given], [w])
