"""Solves again with more substeps, until the discretisation fits the solution."""

from collections.abc import Callable

import numpy as np

from drmpc._shared.types import Array
from drmpc.control.plan import Status
from drmpc.control.solvers.iterate import Iterate
from drmpc.control.solvers.protocol import Start
from drmpc.control.solvers.solution import Solution
from drmpc.control.solvers.task import Task
from drmpc.modeling.integrators import MAX_SUBSTEPS

ROUGH = 100.0  # This many times the model's accuracy is good enough for a guess, but no more.
_MAX_FAILURES = 2  # After these, a coarse discretisation is no longer taken for the cause.
_TOO_ROUGH = (
    f"the model cannot be integrated to its accuracy in {MAX_SUBSTEPS} substeps. It may jump or blow up there; "
    "pass method='implicit', a larger accuracy=, or a fixed substeps= to Model.continuous"
)


def refined(
    task: Task, w: Array, substeps: int, solve: Callable[[Iterate], Solution], *, cold: bool
) -> Solution:
    """What `solve` gives from the guess `w`, with at least `substeps`. A `cold` guess is no earlier solution."""
    start = Start(w, stable_substeps(task, w, substeps) if cold else substeps, conforms=True)

    def attempt(start: Start) -> Solution:
        assert start.w is not None
        return solve(Iterate.at(task, start.w, start.substeps))

    return refined_after(attempt(start), task, start, attempt)


def stable_substeps(task: Task, w: Array, substeps: int) -> int:
    """A cold guess only has to be integrated stably. The result decides how many substeps accuracy takes."""
    model = task.stages.problem.model
    if not model.refines:
        return substeps
    return enough_substeps(task, w, substeps, ROUGH * model.accuracy) or substeps


def refined_after(
    solution: Solution, task: Task, start: Start, attempt: Callable[[Start], Solution]
) -> Solution:
    """The `solution` that `attempt` gave from `start`, or if its substeps were too few, that of further attempts."""
    model = task.stages.problem.model
    failures = 0
    while model.refines and not solution.error <= model.accuracy:
        if not solution.usable:
            failures += solution.status is Status.FAILED
            if solution.status is Status.OUT_OF_BUDGET or failures > _MAX_FAILURES:
                break
        error = task.discretisation_error(solution.w, start.substeps)
        allowed = model.accuracy if solution.usable else ROUGH * model.accuracy
        if error <= allowed:
            return solution._replace(error=error)
        finer = enough_substeps(task, solution.w, 2 * start.substeps, model.accuracy)
        if finer is None:
            message = solution.message if solution.status is Status.FAILED else _TOO_ROUGH
            return Solution(Status.FAILED, solution.solver, solution.w, start.substeps, message=message)
        if solution.usable:
            start = start._replace(w=solution.w, conforms=True)
        start = start._replace(substeps=finer)
        solution = attempt(start)
    return solution


def enough_substeps(task: Task, w: Array, substeps: int, accuracy: float) -> int | None:
    """The first doubling of `substeps` that integrates `w` to this accuracy, if there is one."""
    while substeps <= MAX_SUBSTEPS and np.isfinite(w).all():
        if task.discretisation_error(w, substeps) <= accuracy:
            return substeps
        substeps *= 2
    return None
