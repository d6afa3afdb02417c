"""The solvers "sqp" and "auto": the cheapest method that works, and a safeguard for each way that it can fail.

1. One condensed QP of nominal size, if the problem is linear-quadratic.
2. SQP from up to three starts.
3. If the program is that of one scenario, the same by a Riccati recursion, which stands any instability. Where that
   is less work than condensing, as for long horizons, it comes first.
4. Under "auto" and without a budget, IPOPT.
5. If the problem is not smooth, a descent among plans that meet every constraint.

Whatever ends INFEASIBLE is tried again with other scales, and so is a penalty that round-off may have caused.
Where the SQP stalls on a kink of the model that is as good as the optimum, step 5 follows at once.
"""

from collections.abc import Iterator
from functools import partial
from itertools import chain

from drmpc._shared.types import Array
from drmpc.control.plan import Status
from drmpc.control.solvers import work
from drmpc.control.solvers.budget import Budget
from drmpc.control.solvers.confirmation import confirmed, confirmed_penalty, may_miss_penalty
from drmpc.control.solvers.iterate import Iterate
from drmpc.control.solvers.linear.solver import LinearSolver
from drmpc.control.solvers.locks import symbolic_property
from drmpc.control.solvers.mean_program import MeanProgram
from drmpc.control.solvers.nonlinear.descent import descend
from drmpc.control.solvers.nonlinear.ipopt import IpoptFallback
from drmpc.control.solvers.nonlinear.sqp import NO_BOTTOM, SQP
from drmpc.control.solvers.protocol import Start, Structure
from drmpc.control.solvers.refinement import refined_after, stable_substeps
from drmpc.control.solvers.solution import Solution
from drmpc.control.solvers.task import Task

_SAME_VIOLATION = 0.1  # Relative. Two starts whose least violations are this close found the same one.
_CHEAPER = 1e-6  # Relative. A second optimum that gains less than this is the same one.
_NEARBY = 1e-2  # Relative, in gaps, violations and cost.
_OPTIONAL_ITERATIONS = 60  # A run that takes more wanders, and seldom gains anything.


class SqpSolver:
    """All steps but IPOPT."""

    @staticmethod
    def refusal(structure: Structure) -> str | None:
        if structure.policy.has_recourse and structure.has_mixtures:
            return "robust_cost and robust_cvar cannot be combined with policy='recourse'"
        if structure.policy.has_recourse or _may_condense(structure):
            return None
        if MeanProgram(structure).applies and not structure.stages.problem.model.integer:
            return None
        decisions = structure.stages.blocking.decisions
        return (
            f"horizon × inputs is limited to {work.MAX_DECISIONS:,}, got {decisions:,}; "
            "with ControlProblem(blocks=), each block counts as one step. There is no such limit for continuous "
            "inputs and a cost that is not robust, with one scenario or with additive noise on a linear plant"
        )

    def __init__(self, structure: Structure) -> None:
        stages = structure.stages
        self._structure = structure
        self._mean = MeanProgram(structure)
        self._fallback: IpoptFallback | None = None
        self._may_miss_penalty = may_miss_penalty(stages)
        self._riccati_first = work.prefers_riccati(stages) and self._mean.applies
        _ = stages.on_tree() if self._riccati_first else self._linear  # The first plan need not build these.

    @symbolic_property
    def _linear(self) -> LinearSolver | None:
        return None if LinearSolver.refusal(self._structure) else LinearSolver(self._structure)

    def solve(self, task: Task, start: Start, budget: Budget) -> Solution:
        solution = self._solve(task, start, budget)
        if solution.status is Status.SOLVED and not self._may_miss_penalty:
            return solution
        attempt = partial(self._solve, budget=budget)
        if solution.status is Status.SOLVED:
            return confirmed_penalty(solution, task, budget, attempt)
        solution = confirmed(solution, task, budget, attempt)
        if not _may_descend(task, solution):
            return solution
        starts = [solution.w, start.guess(task), *_cold_guesses(task, solution.substeps)]
        return descend(task, [w for w in starts if w is not None], budget) or solution

    def _solve(self, task: Task, start: Start, budget: Budget) -> Solution:
        if self._riccati_first:
            solution = self._mean.solve(task, start, partial(self._solve_nonlinear, budget=budget))
            if solution.status is not Status.FAILED or not _may_condense(self._structure):
                return solution
        if self._linear is not None:
            solution = self._linear.solve(task, start, budget)
            if solution.status is not Status.FAILED:
                return solution
        return self._solve_nonlinear(task, start, budget)

    def _solve_nonlinear(self, task: Task, start: Start, budget: Budget) -> Solution:
        warm = None if start.w is None else _run(task, start, budget)
        if warm is not None and (warm.usable or warm.status is Status.OUT_OF_BUDGET):
            return warm
        solution, is_final = self._multistart(task, warm, start, budget)
        if is_final:
            return solution
        broke_down = solution.status is Status.FAILED
        if broke_down and not task.policy.has_recourse and not self._riccati_first and self._mean.applies:
            return self._mean.solve(task, start, partial(self._solve_nonlinear, budget=budget))
        if self._fallback is None or budget.limited:
            return solution
        last = self._fallback.attempt(task, Start(None, start.substeps), budget)
        if last.usable or (broke_down and last.status is Status.INFEASIBLE):
            return last
        if broke_down and last.message != solution.message:
            return solution._replace(message=f"{solution.message}; {last.message}")
        return solution

    def _multistart(
        self, task: Task, warm: Solution | None, start: Start, budget: Budget
    ) -> tuple[Solution, bool]:
        """The most telling outcome of SQP from each start, and whether no other method need be tried.

        `warm` is the outcome from the start's own w, if it has one.
        """
        colds = (
            _run(task, _cold_start(task, w, start.substeps, start.curved), budget)
            for w in _cold_guesses(task, start.substeps)
        )
        best: Solution | None = None
        for solution in colds if warm is None else chain([warm], colds):
            solution = _settled_nearby(task, solution, budget) or solution
            if solution.usable and warm is None and best is None and start.may_restart:
                return self._cheaper_of_two(task, solution, budget), True
            if solution.usable or solution.conclusive or not budget.allows():
                return solution, True
            is_infeasible = solution.status is Status.INFEASIBLE
            if is_infeasible and not start.may_restart:
                return solution, True
            if best is not None and _agree(task, best, solution):
                return best, True
            if best is None or (best.status is Status.FAILED and is_infeasible):
                best = solution
        assert best is not None
        return best, False

    def _cheaper_of_two(self, task: Task, first: Solution, budget: Budget) -> Solution:
        """A cold start may end on a saddle or in a poor valley, so one more is tried unless time is short."""
        if budget.limited or first.conclusive or task.stages.is_convex_quadratic:
            return first
        start = _cold_start(task, task.off_centre(first.substeps), first.substeps, first.curved)
        second = _run(task, start._replace(is_optional=True), budget)
        is_cheaper = second.usable and second.cost < first.cost - _CHEAPER * abs(first.cost)
        return second if is_cheaper and second.status in (Status.SOLVED, first.status) else first


class AutoSolver(SqpSolver):
    """All steps, wherever IPOPT takes the problem."""

    def __init__(self, structure: Structure) -> None:
        super().__init__(structure)
        if IpoptFallback.refusal(structure) is None:
            self._fallback = IpoptFallback(structure)


def _may_condense(structure: Structure) -> bool:
    return structure.stages.blocking.decisions <= work.MAX_DECISIONS


def _may_descend(task: Task, solution: Solution) -> bool:
    """Whether the solve has failed, and a jump, a kink or a root may be the cause."""
    if solution.status is not Status.FAILED or NO_BOTTOM in solution.message:
        return False
    return task.stages.has_roots or not task.stages.is_smooth


def _settled_nearby(task: Task, solution: Solution, budget: Budget) -> Solution | None:
    """A plan that costs what a stalled run was heading for. Other starts would only stall at the same kink."""
    if not _may_descend(task, solution):
        return None
    end = Iterate.at(task, solution.w, solution.substeps)
    if not end.is_feasible(_NEARBY, _NEARBY):
        return None
    found = descend(task, [solution.w], budget)
    return found if found is not None and found.cost <= end.cost + _NEARBY * abs(end.cost) else None


def _run(task: Task, start: Start, budget: Budget) -> Solution:
    """SQP from one start, with as many substeps as its solution needs."""

    def attempt(start: Start) -> Solution:
        share = budget.at_most(_OPTIONAL_ITERATIONS) if start.is_optional else budget
        solution = SQP.of(task).run(start, share)
        budget.used = share.used
        return solution

    return refined_after(attempt(start), task, start, attempt)


def _cold_start(task: Task, w: Array, substeps: int, curved: bool) -> Start:
    return Start(w, stable_substeps(task, w, substeps), curved, conforms=True)


def _cold_guesses(task: Task, substeps: int) -> Iterator[Array]:
    yield task.constant_guess()
    yield task.off_centre(substeps)


def _agree(task: Task, first: Solution, second: Solution) -> bool:
    """Whether two starts found the same least violation of limits that leave no other side to try."""
    if first.status is not Status.INFEASIBLE or second.status is not Status.INFEASIBLE:
        return False
    if first.culprit is None or second.culprit is None:
        return False
    difference = abs(first.culprit.size - second.culprit.size)
    return task.stages.rows_are_linear and difference < _SAME_VIOLATION * first.culprit.size
