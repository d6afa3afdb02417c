"""INFEASIBLE stands only if a second attempt, with other scales, agrees.

An input without bounds has no scale but its own size. At rest that is round-off, and the input then seems to move
no row at all. The second attempt takes its scale from the violation instead.
"""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from drmpc.control.plan import Status
from drmpc.control.solvers.budget import Budget
from drmpc.control.solvers.gains import first_scenario, input_gains
from drmpc.control.solvers.protocol import Start
from drmpc.control.solvers.solution import Solution
from drmpc.control.solvers.stages import INPUT_FLOOR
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


def _rescaled(task: Task, solution: Solution) -> Task:
    """The task in which an input's scale is at least what it would take to remove the violation alone."""
    stages = task.stages
    span = np.abs(solution.w[stages.n :]).max(axis=(1, 2))
    culprit = solution.culprit
    if culprit is not None:
        row_gains, _ = input_gains(first_scenario(task, solution.w, solution.substeps))
        gains = row_gains[culprit.row]
        needed = np.divide(culprit.size, gains, out=np.zeros(stages.nu), where=gains > 0)
        span = np.maximum(span, needed)
    if stages.is_linear_quadratic:
        span = _LINEAR_REACH * span
    floor = np.where(span > 0, INPUT_FLOOR * np.minimum(span, stages.input_range), stages.input_floor)
    return replace(task, stages=stages.priced(stages.penalties, stages.shift, floor))
