"""Plans that might serve as the recovery, each with its violation and its true cost."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from drmpc._shared.types import Array
from drmpc.control.plan import Status
from drmpc.control.scenario.recovery.measure import Measure
from drmpc.control.scenario.robust import Robust
from drmpc.control.solvers.protocol import Start
from drmpc.control.solvers.solution import Solution
from drmpc.control.solvers.task import Task
from drmpc.modeling import Policy, Rollout
from drmpc.modeling.integer import rounded


class Candidate(NamedTuple):
    """A plan, judged on the task that failed.

    Attributes:
        policy: Its inputs, which are finite and within their bounds.
        solution: With every scenario in `w`, and the task's own `margins` and `cost`.
        excess: (row, H + 1), by how much each held entry is over its limit, back-off included.
        violation: Of the `Measure`.
    """

    policy: Policy
    solution: Solution
    excess: Array
    violation: float


class Judge:
    """Makes candidates for one task."""

    def __init__(self, task: Task, measure: Measure, robust: Robust | None) -> None:
        self._task = task
        self._measure = measure
        self._robust = robust

    def of_solution(self, solution: Solution) -> Candidate:
        """From a usable solution of one of the measure's programs."""
        task = self._task
        if solution.w.shape[2] < task.count:  # The linear solver gives the mean alone.
            guess = Start(solution.w, solution.substeps).guess(task)
            assert guess is not None
            solution = solution._replace(w=task.simulated(guess, solution.substeps))
        _, policy = task.mean_policy(solution.w)
        return self._judged(policy, solution)

    def of_policy(self, policy: Policy, substeps: int, solver: str = "") -> Candidate:
        """From a replay of `policy` on the scenarios, in which feedback saturates."""
        task = self._task
        stages = task.stages
        model = stages.problem.model
        x, in_transit = np.split(task.x, [model.nx])
        rollout = Rollout(
            stages.problem, x, policy, task.draws, task.known, task.last_input, substeps, in_transit
        )
        w = task.constant_guess()
        inputs = rollout.inputs.transpose(1, 0, 2)
        w[: model.nx] = rollout.states.transpose(1, 0, 2)
        w[model.nx : stages.nx] = model.dead_time.transit_along(in_transit, inputs)
        w[stages.n :, :-1] = inputs
        w[stages.n :, -1] = inputs[:, -1]
        if stages.problem.uses_previous:
            w[stages.nx : stages.n, 1:] = inputs
        return self._judged(policy, Solution(Status.RECOVERY, solver, w, substeps))

    def rough_violation(self, policy: Policy, substeps: int) -> float:
        """That of `of_policy`, but at these very substeps and without saturation, which is many times quicker."""
        task = self._task
        stages = task.stages
        if policy.reference is None:
            w = task.following(policy.inputs, substeps)
        else:
            w = task.constant_guess()
            w[: stages.nx, 1 : stages.horizon] = policy.reference[1 : stages.horizon].T[:, :, None]
            w[stages.n :, :-1] = policy.inputs.T[:, :, None]
            w = task.simulated(w, substeps)
        return self._judged(policy, Solution(Status.RECOVERY, "", w, substeps)).violation

    def _judged(self, policy: Policy, solution: Solution) -> Candidate:
        task = self._task
        stages = task.stages
        rows, costs = self._evaluate(solution)
        rows[: stages.own_rows, :, list(task.discarded)] = -np.inf
        if self._robust is None:
            worst = rows.max(axis=2)
            cost = float(task.weights @ costs)
        else:
            worst, cost = self._robust.worst_case(task, rows, costs)

        shift = task.step_shift()
        if task.policy.has_recourse:  # As for a soft row, each scenario pays for its own violation.
            is_counted = task.weights > 0
            excess = _excess(rows[:, :, is_counted], shift[:, :, None]) @ task.weights[is_counted]
        else:
            excess = _excess(worst, shift)
        cost += float(np.vdot(stages.penalties[~stages.hard], excess[~stages.hard]))
        margins = worst.take(stages.entries) if solution.margins is None else solution.margins
        violation = float(self._measure.by_row(excess).sum())
        return Candidate(policy, solution._replace(cost=cost, margins=margins), excess, violation)

    def _evaluate(self, solution: Solution) -> tuple[Array, Array]:
        """The rows at every node, (row, H + 1, count), with +inf for NaN, and each scenario's cost."""
        task = self._task
        stages = task.stages
        point = np.concatenate([solution.w, task.node_data])
        point[-1] = 1.0  # The scenarios' weights.
        values = stages.value_tape.evaluate(point.reshape(len(point), -1), solution.substeps)
        values = values.reshape(len(values), -1, task.count)
        stage_costs, terminal_costs = values[stages.cost :]
        rows = values[stages.rows]
        return np.where(np.isfinite(rows), rows, np.inf), stage_costs[:-1].sum(axis=0) + terminal_costs[-1]


def inputs_at_hand(task: Task, earlier: Policy | None, iterates: list[Array]) -> Iterator[tuple[str, Policy]]:
    """Policies that take no solve, each with its description. Among equals the first is the best."""
    problem = task.stages.problem
    lower = problem.input_lower
    upper = problem.input_upper
    held = np.clip(task.last_input, lower, upper)

    def constant(u: Array) -> Policy:
        return Policy(np.tile(np.where(np.isfinite(u), u, held), (problem.horizon, 1)))

    if earlier is not None:
        yield "the earlier plan", _padded(earlier, task)
    yield "the last input", constant(held)
    for w in iterates:
        if np.isfinite(w).all():
            yield "the last iterate", task.mean_policy(w)[1]
    yield "the inputs' lower bounds", constant(lower)
    yield "the inputs' upper bounds", constant(upper)


def _padded(policy: Policy, task: Task) -> Policy:
    """`policy` as the task allows it, with the last step repeated. It may be another controller's."""
    problem = task.stages.problem
    steps = np.arange(problem.horizon)
    inputs = np.clip(policy.inputs.take(steps, axis=0, mode="clip"), problem.input_lower, problem.input_upper)
    inputs = rounded(task.stages.blocking.held(inputs), problem.model.integer_mask)
    if task.gain is None or policy.reference is None:
        return Policy(inputs)
    return Policy(inputs, task.gain.copy(), policy.reference.take(steps, axis=0, mode="clip"))


def _excess(rows: Array, shift: Array) -> Array:
    return np.where(shift > -np.inf, np.maximum(rows + shift, 0.0), 0.0)
