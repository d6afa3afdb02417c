"""A violation, of a hard row or a soft one, stands only if a second attempt with other scales agrees.

An input without bounds has no scale but its own size. At rest that is round-off, and the input then seems to move
no row at all. The second attempt takes its scale from the violation instead.
"""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from drmpc._shared.types import Array, Indices
from drmpc.control.plan import Status
from drmpc.control.solvers.budget import RAN_OUT, Budget
from drmpc.control.solvers.compiled.tolerances import ROUND_OFF
from drmpc.control.solvers.gains import first_scenario, input_gains
from drmpc.control.solvers.protocol import Start
from drmpc.control.solvers.solution import Solution
from drmpc.control.solvers.stages import INPUT_FLOOR, Stages
from drmpc.control.solvers.task import Task

# Holding a row can take inputs that grow from step to step. On a linear plant a far start does no harm.
_LINEAR_REACH = 1e3


def confirmed(
    solution: Solution, task: Task, budget: Budget, attempt: Callable[[Task, Start], Solution]
) -> Solution:
    """`solution`, unless it is INFEASIBLE and `attempt` does not find the same."""
    if solution.status is not Status.INFEASIBLE or not budget.allows():
        return solution
    if budget.limited and np.isfinite(task.stages.input_range).all():
        return solution  # Bounds fix the scales, and the recovery needs what is left.
    rescaled = _rescaled(task, solution)
    substeps = solution.substeps
    # An unstable plant may run away from the first of these starts.
    elsewhere = Start(rescaled.off_centre(substeps), substeps, may_restart=False, conforms=True)
    for start in (elsewhere, Start(solution.w, substeps, may_restart=False)):
        again = attempt(rescaled, start)
        if again.usable:
            return again
        if again.status is Status.INFEASIBLE or not budget.allows():
            return solution
    message = (
        f"no inputs were found that meet every constraint, but a second attempt broke down: {again.message}"
    )
    return solution._replace(status=Status.FAILED, message=message, conclusive=False)


def may_miss_penalty(stages: Stages) -> bool:
    """Whether there is a soft row, and an input without a scale."""
    return not stages.hard.all() and not stages.input_floor.all()


def confirmed_penalty(
    solution: Solution, task: Task, budget: Budget, attempt: Callable[[Task, Start], Solution]
) -> Solution:
    """A SOLVED `solution`, unless it pays for a soft row while an input is round-off, and `attempt` pays less."""
    stages = task.stages
    own = stages.own_rows
    assert solution.margins is not None
    excess = (solution.margins + task.step_shift().take(stages.entries)).max(axis=1)
    violated = np.flatnonzero(~stages.hard[:own] & (excess > stages.tolerances[:own]))
    if not len(violated):
        return solution
    needed = _needed(task, solution, violated, excess[violated])
    is_round_off = (stages.input_floor == 0) & (_sizes(task, solution) < ROUND_OFF * needed)
    if not is_round_off.any():
        return solution
    if not budget.allows():
        return solution._replace(status=Status.FEASIBLE, message=RAN_OUT)
    rescaled = _with_floor(task, np.where(is_round_off, INPUT_FLOOR * needed, stages.input_floor))
    again = attempt(rescaled, Start(solution.w, solution.substeps, may_restart=False))
    return again if again.usable and again.cost < solution.cost else solution


def _sizes(task: Task, solution: Solution) -> Array:
    """Each input's largest value, (nu,)."""
    return np.abs(solution.w[task.stages.n :]).max(axis=(1, 2))


def _needed(task: Task, solution: Solution, rows: Indices, violations: Array) -> Array:
    """How much of each input it takes to remove any of the `violations` of these `rows` alone, (nu,)."""
    row_gains, _ = input_gains(first_scenario(task, solution.w, solution.substeps))
    gains = row_gains[rows]
    return np.divide(violations[:, None], gains, out=np.zeros(gains.shape), where=gains > 0).max(axis=0)


def _with_floor(task: Task, input_floor: Array) -> Task:
    stages = task.stages
    return replace(task, stages=stages.priced(stages.penalties, stages.shift, input_floor))


def _rescaled(task: Task, solution: Solution) -> Task:
    """The task in which an input's scale is at least what it would take to remove the violation alone."""
    stages = task.stages
    span = _sizes(task, solution)
    culprit = solution.culprit
    if culprit is not None:
        span = np.maximum(span, _needed(task, solution, np.array([culprit.row]), np.array([culprit.size])))
    if stages.is_linear_quadratic:
        span = _LINEAR_REACH * span
    floor = np.where(span > 0, INPUT_FLOOR * np.minimum(span, stages.input_range), stages.input_floor)
    return _with_floor(task, floor)
