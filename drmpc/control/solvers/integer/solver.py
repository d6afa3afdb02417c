"""The solver "auto" where inputs are integers. It takes the first of these searches that settles the task.

1. DAQP or HiGHS, if the plant is linear.
2. Enumeration, if every input is an integer.
3. Bonmin.

If none does, the cheapest plan that any of them found is FEASIBLE, or else the start if it meets the constraints.
"""

import math
import time

from drmpc.control.plan import Status
from drmpc.control.solvers.budget import RAN_OUT, Budget
from drmpc.control.solvers.default import SqpSolver
from drmpc.control.solvers.integer.bonmin import BonminSearch
from drmpc.control.solvers.integer.enumeration import enumerate_sequences
from drmpc.control.solvers.integer.linear_search import linear_search
from drmpc.control.solvers.integer.sequences import checked, moves_near, replayed
from drmpc.control.solvers.iterate import Iterate
from drmpc.control.solvers.protocol import Start, Structure
from drmpc.control.solvers.refinement import refined
from drmpc.control.solvers.solution import Solution
from drmpc.control.solvers.task import Task

DEFAULT_SECONDS = 5.0  # A search can take exponentially long, so it has a limit even if the user gave none.
_CHEAPER = 1e-6  # Relative. A plan that gains less than this is as good.


class IntegerSolver:
    """A search counts as one iteration."""

    @staticmethod
    def refusal(structure: Structure) -> str | None:
        if structure.policy.has_recourse:
            return "policy='recourse' takes no integer inputs; use policy='shared' or policy='feedback'"
        if structure.has_mixtures:
            return "robust_cost and robust_cvar take no integer inputs; tighten the plans with CertifiedMPC"
        return SqpSolver.refusal(structure)

    def __init__(self, structure: Structure) -> None:
        self._bonmin = BonminSearch(structure)

    def solve(self, task: Task, start: Start, budget: Budget) -> Solution:
        w = start.guess(task)
        if w is None:
            w = task.constant_guess(task.last_input)
        return refined(
            task, w, start.substeps, lambda first: self._search(first, budget), cold=start.w is None
        )

    def _search(self, first: Iterate, budget: Budget) -> Solution:
        deadline = budget.deadline if budget.deadline < math.inf else time.perf_counter() + DEFAULT_SECONDS
        share = Budget(deadline, budget.iterations, budget.used)
        outcomes: list[Solution] = []
        for search in (linear_search, enumerate_sequences, self._bonmin.solve):
            solution = search(first, share) if share.allows() else None
            budget.used = share.used
            if solution is None:
                continue
            if (
                solution.status is Status.SOLVED
                or solution.conclusive
                or solution.status is Status.INFEASIBLE
            ):
                if not any(_refutes(earlier, solution) for earlier in outcomes):
                    return solution
            else:
                outcomes.append(solution)

        plans = [
            *outcomes,
            checked(replayed(first, moves_near(first.task, first.w)), Status.FEASIBLE, "start"),
        ]
        best = min((plan for plan in plans if plan.usable), key=lambda plan: plan.cost, default=None)
        if best is not None:
            return best._replace(message=_why_unproven(budget, share))
        if share.allows():
            return outcomes[-1]
        return plans[0]._replace(status=Status.OUT_OF_BUDGET, message=_why_unproven(budget, share))


def _refutes(earlier: Solution, final: Solution) -> bool:
    """Whether a plan that was found earlier shows that a search has missed it."""
    return earlier.usable and (not final.usable or earlier.cost < final.cost - _CHEAPER * abs(final.cost))


def _why_unproven(budget: Budget, share: Budget) -> str:
    if not budget.allows():
        return RAN_OUT
    if not share.allows():
        return (
            f"the search was stopped after {DEFAULT_SECONDS:g} s; set time_limit, or shorten it with blocks"
        )
    return "no search could show that this plan is the best"
