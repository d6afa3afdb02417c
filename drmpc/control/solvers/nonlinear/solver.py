"""Solves a task with every safeguard: a checked discretisation, other starts, and at last IPOPT."""

from collections.abc import Callable, Iterator
from dataclasses import replace

import numpy as np

from drmpc._shared.types import Array
from drmpc.control.plan import Status
from drmpc.control.solvers.iterate import Iterate
from drmpc.control.solvers.nonlinear.ipopt import Ipopt
from drmpc.control.solvers.nonlinear.sqp import ROUGH, SQP
from drmpc.control.solvers.stages import Stages
from drmpc.control.solvers.task import Solution, Task
from drmpc.modeling.integrators import MAX_SUBSTEPS

_MAX_FAILURES = 2  # After these, a coarse discretisation is no longer taken for the cause.
_TOO_ROUGH = (
    f"the model cannot be integrated to its accuracy in {MAX_SUBSTEPS} substeps. It may jump or blow up "
    "there; "
    "pass method='implicit', a larger accuracy=, or a fixed substeps= to Model.continuous"
)


class Nonlinear:
    """`method` is "auto", "sqp" (no fallback) or "ipopt"."""

    def __init__(self, method: str) -> None:
        self.method, self.ipopt = method, Ipopt(last_resort=method == "auto")

    def solve(self, task: Task, guess: Array | None, substeps: int, curved: bool, persist: bool) -> Solution:
        """Unless `persist`, a problem that is locally infeasible from `guess` gets no other start."""

        def by_ipopt(w: Array | None) -> Solution:
            w = task.constant_guess(task.last_input) if w is None else w
            return _refined(task, w, substeps, True, lambda start: self.ipopt.solve(task, start))

        if self.method == "ipopt":
            return by_ipopt(guess)
        first = None
        for w in _starts(task, guess, substeps):
            solution = _refined(
                task, w, substeps, w is not guess, lambda start: SQP(task, start, curved).run()
            )
            if solution.usable or solution.conclusive or not task.budget.allows():
                return solution
            if solution.status is Status.INFEASIBLE and not persist:
                return solution
            if first is not None and _agree(task, first, solution):
                return first
            if first is None or (first.status is Status.FAILED and solution.status is Status.INFEASIBLE):
                first = solution
        assert first is not None
        if first.status is Status.FAILED and task.count == 1 and task.policy != "recourse":
            # With one scenario the policies coincide, and a Riccati recursion stands any instability.
            tree = replace(task, stages=Stages.of(task.stages.problem, True), policy="recourse", gain=None)
            return self.solve(tree, guess, substeps, curved, persist)
        if self.method == "sqp" or task.budget.limited:
            return first
        last = by_ipopt(None)
        if last.usable or (first.status is Status.FAILED and last.status is Status.INFEASIBLE):
            return last
        if first.status is Status.FAILED and last.message != first.message:
            first.message += f"; {last.message}"
        return first


def _agree(task: Task, first: Solution, second: Solution) -> bool:
    """Whether two starts found the same least violation of limits that leave no other side to try."""
    if not (first.status is second.status is Status.INFEASIBLE and first.culprit and second.culprit):
        return False
    return (
        task.stages.rows_are_linear
        and abs(first.culprit.size - second.culprit.size) < 0.1 * first.culprit.size
    )


def _starts(task: Task, guess: Array | None, substeps: int) -> Iterator[Array]:
    if guess is not None:
        yield guess
    yield task.constant_guess(task.last_input)
    # Off centre, so that a symmetric problem such as an obstacle straight ahead has a side to choose.
    with np.errstate(invalid="ignore"):
        inside = task.stages.problem.input_lower + 0.55 * task.stages.input_range
    yield task.simulated(
        task.constant_guess(np.where(np.isfinite(inside), inside, task.last_input + 0.01)), substeps
    )


def _refined(
    task: Task, w: Array, substeps: int, cold: bool, solve: Callable[[Iterate], Solution]
) -> Solution:
    """Solve, and while the discretisation does not fit the result, double the substeps and solve again."""
    model = task.stages.problem.model
    if not model.refines:
        return solve(Iterate.at(task, w, substeps))
    if cold:
        # A guess only has to be integrated stably. The result decides how many substeps accuracy takes.
        substeps = _enough(task, w, substeps, ROUGH * model.accuracy) or substeps
    failures = 0
    while True:
        solution = solve(Iterate.at(task, w, substeps))
        failures += solution.status is Status.FAILED
        if solution.status is Status.OUT_OF_BUDGET or failures > _MAX_FAILURES:
            return solution
        solution.error = task.discretisation_error(solution.w, substeps)
        if solution.error <= (1 if solution.usable else ROUGH) * model.accuracy:
            return solution
        finer = _enough(task, solution.w, 2 * substeps, model.accuracy)
        if finer is None:
            message = (
                _TOO_ROUGH if solution.usable or solution.status is Status.INFEASIBLE else solution.message
            )
            return Solution(Status.FAILED, solution.solver, solution.w, substeps, message=message)
        w, substeps = solution.w if solution.usable else w, finer


def _enough(task: Task, w: Array, substeps: int, accuracy: float) -> int | None:
    while substeps <= MAX_SUBSTEPS and np.isfinite(w).all():
        if task.discretisation_error(w, substeps) <= accuracy:
            return substeps
        substeps *= 2
    return None
