"""The solvers "sqp" and "auto": the cheapest method that works, and a safeguard for each way that it can fail.

1. One QP of nominal size, if the problem is linear-quadratic.
2. SQP from up to three starts.
3. With a single scenario, the same on the scenario tree, whose Riccati recursion stands any instability.
4. Under "auto" and without a budget, IPOPT.
"""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from drmpc._shared.types import Array
from drmpc.control.plan import Status
from drmpc.control.solvers.budget import Budget
from drmpc.control.solvers.iterate import Iterate
from drmpc.control.solvers.linear.solver import LinearSolver
from drmpc.control.solvers.nonlinear.ipopt import IpoptFallback
from drmpc.control.solvers.nonlinear.sqp import SQP
from drmpc.control.solvers.policies import RECOURSE
from drmpc.control.solvers.protocol import Start, Structure
from drmpc.control.solvers.refinement import refined
from drmpc.control.solvers.solution import Solution
from drmpc.control.solvers.task import Task

MAX_DECISIONS = 2_000  # The condensed QP is dense in them.
_SAME_VIOLATION = 0.1  # Relative. Two starts whose least violations are this close found the same one.
# The last start is off centre, so that a symmetric problem such as an obstacle straight ahead has a side to choose.
_OFF_CENTRE = 0.55  # A share of a bounded input's range.
_NUDGE = 0.01  # Added to an input without bounds.
_ROUND_OFF = 1e-9  # An input this small, in its own units or beside a violation, may be meant as 0.


class SqpSolver:
    """Steps 1 to 3."""

    @staticmethod
    def refusal(structure: Structure) -> str | None:
        if structure.policy.has_recourse and structure.has_mixtures:
            return "robust_cost and robust_cvar cannot be combined with policy='recourse'"
        decisions = structure.stages.horizon * structure.stages.nu
        if not structure.policy.has_recourse and decisions > MAX_DECISIONS:
            return f"horizon × inputs is limited to {MAX_DECISIONS:,}, got {decisions:,}"
        return None

    def __init__(self, structure: Structure) -> None:
        self._linear = None if LinearSolver.refusal(structure) else LinearSolver(structure)
        self._fallback: IpoptFallback | None = None

    def solve(self, task: Task, start: Start, budget: Budget) -> Solution:
        solution = self._solve(task, start, budget)
        if solution.status is not Status.INFEASIBLE or not budget.allows():
            return solution
        at_rest = _without_round_off(task, solution)
        if at_rest is None:
            return solution
        again = self._solve(task, start._replace(w=at_rest, conforms=False), budget)
        return again if again.usable else solution

    def _solve(self, task: Task, start: Start, budget: Budget) -> Solution:
        if self._linear is not None:
            solution = self._linear.solve(task, start, budget)
            if solution.status is not Status.FAILED:
                return solution
        return self._solve_nonlinear(task, start.guess(task), start, budget)

    def _solve_nonlinear(self, task: Task, guess: Array | None, start: Start, budget: Budget) -> Solution:
        solution, is_final = _multistart(task, guess, start, budget)
        if is_final:
            return solution
        broke_down = solution.status is Status.FAILED
        if broke_down and task.count == 1 and not task.policy.has_recourse:
            # With one scenario the policies coincide.
            tree = replace(task, stages=task.stages.on_tree(), policy=RECOURSE, gain=None)
            return self._solve_nonlinear(tree, guess, start, budget)
        if self._fallback is None or budget.limited:
            return solution
        last = self._fallback.solve(task, Start(None, start.substeps), budget)
        if last.usable or (broke_down and last.status is Status.INFEASIBLE):
            return last
        if broke_down and last.message != solution.message:
            return solution._replace(message=f"{solution.message}; {last.message}")
        return solution


class AutoSolver(SqpSolver):
    """All four steps, wherever IPOPT takes the problem."""

    def __init__(self, structure: Structure) -> None:
        super().__init__(structure)
        if IpoptFallback.refusal(structure) is None:
            self._fallback = IpoptFallback(structure)


def _without_round_off(task: Task, solution: Solution) -> Array | None:
    """Its `w` with 0 for the unbounded inputs that are only round-off, or None if there are none.

    Such an input's size is its only scale, so it would seem to move no row at all.
    """
    stages = task.stages
    size = np.abs(solution.w[stages.n :]).max(axis=(1, 2))
    violation = 0.0 if solution.culprit is None else solution.culprit.size
    is_round_off = (stages.input_floor == 0) & (size > 0) & (size < _ROUND_OFF * max(violation, 1.0))
    if not is_round_off.any():
        return None
    w = solution.w.copy()
    w[stages.n :][is_round_off] = 0.0
    return w


def _multistart(task: Task, guess: Array | None, start: Start, budget: Budget) -> tuple[Solution, bool]:
    """The most telling outcome of SQP from each start, and whether no other method need be tried."""

    def run(first: Iterate) -> Solution:
        return SQP(first, budget, start.curved).run()

    best: Solution | None = None
    for w in _starts(task, guess, start.substeps):
        solution = refined(task, w, start.substeps, run, cold=w is not guess)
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


def _starts(task: Task, guess: Array | None, substeps: int) -> Iterator[Array]:
    if guess is not None:
        yield guess
    yield task.constant_guess(task.last_input)
    with np.errstate(invalid="ignore"):
        inside = task.stages.problem.input_lower + _OFF_CENTRE * task.stages.input_range
    inputs = np.where(np.isfinite(inside), inside, task.last_input + _NUDGE)
    yield task.simulated(task.constant_guess(inputs), substeps)


def _agree(task: Task, first: Solution, second: Solution) -> bool:
    """Whether two starts found the same least violation of limits that leave no other side to try."""
    if first.status is not Status.INFEASIBLE or second.status is not Status.INFEASIBLE:
        return False
    if first.culprit is None or second.culprit is None:
        return False
    difference = abs(first.culprit.size - second.culprit.size)
    return task.stages.rows_are_linear and difference < _SAME_VIOLATION * first.culprit.size
