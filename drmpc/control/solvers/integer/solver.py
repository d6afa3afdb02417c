"""The solver "auto" where inputs are integers. It takes the first of these searches that settles the task.

1. DAQP or HiGHS, if the plant is linear.
2. Enumeration, if every input is an integer.
3. Bonmin.
4. HiGHS without the cost, if there is still no plan and only the cost is not linear.

If none does, the cheapest plan that any of them found is FEASIBLE, or else the start if it meets the constraints.
"""

import math
import time
from collections.abc import Iterator
from functools import partial

from drmpc.control.plan import Status
from drmpc.control.solvers.budget import RAN_OUT, Budget
from drmpc.control.solvers.default import SqpSolver
from drmpc.control.solvers.integer.bonmin import BonminSearch
from drmpc.control.solvers.integer.enumeration import enumerate_few, enumerate_sequences
from drmpc.control.solvers.integer.linear_search import linear_feasibility, linear_search
from drmpc.control.solvers.integer.sequences import checked, moves_near, replayed
from drmpc.control.solvers.iterate import Iterate
from drmpc.control.solvers.protocol import Start, Structure
from drmpc.control.solvers.refinement import refined
from drmpc.control.solvers.solution import Solution
from drmpc.control.solvers.task import Task
from drmpc.modeling.integrators import MAX_SUBSTEPS

DEFAULT_SECONDS = 5.0  # A search can take exponentially long, so it has a limit even if the user gave none.
# A share of the time. Where branch and bound is cut short, a beam search often has the better plan.
_KEPT_FOR_BEAM = 0.2
_BONMIN_SECONDS = 1.0  # It looks at the clock seldom, so with less time a plan at hand is preferred.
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
            w = task.constant_guess()
        search = partial(self._search, budget=budget)
        solution = refined(task, w, start.substeps, search, cold=start.w is None)
        while _rests_on_rough_steps(task, solution):
            solution = refined(task, w, 2 * solution.substeps, search, cold=False)
        return solution

    def _search(self, first: Iterate, budget: Budget) -> Solution:
        deadline = budget.deadline if budget.deadline < math.inf else time.perf_counter() + DEFAULT_SECONDS
        share = Budget(deadline, budget.iterations, budget.used)
        unsettled: list[Solution] = []
        for solution in self._outcomes(first, share, unsettled):
            budget.used = share.used
            if solution is None:
                continue
            if solution.status is not Status.SOLVED and not solution.conclusive:
                unsettled.append(solution)
            elif not any(_refutes(earlier, solution) for earlier in unsettled):
                return solution

        start = checked(replayed(first, moves_near(first.task, first.w)), Status.FEASIBLE, "start")
        plans = [solution for solution in (*unsettled, start) if solution.usable]
        if plans:
            best = min(plans, key=lambda plan: plan.cost)
            return best._replace(message=_why_unproven(budget, deadline, unsettled))
        if unsettled and share.allows():
            return unsettled[-1]
        limit = "the budget" if budget.limited else f"the default time limit of {DEFAULT_SECONDS:g} s"
        message = f"{limit} ran out before any plan met the constraints"
        return start._replace(status=Status.OUT_OF_BUDGET, message=message)

    def _outcomes(
        self, first: Iterate, budget: Budget, unsettled: list[Solution]
    ) -> Iterator[Solution | None]:
        """Of each search in turn, or None where it does not apply. The caller collects the `unsettled` ones."""
        stages = first.task.stages
        # A kink takes a variable in each scenario, which makes a linear search slower than a short enumeration.
        if stages.has_epigraph and budget.allows():
            yield enumerate_few(first, budget)
        if budget.allows():
            kept = _KEPT_FOR_BEAM * budget.seconds_left() if stages.problem.model.integer_mask.all() else 0.0
            sooner = Budget(budget.deadline - kept, budget.iterations, budget.used)
            solution = linear_search(first, sooner)
            budget.used = sooner.used
            yield solution
        if budget.allows():
            yield enumerate_sequences(first, budget)
        has_plan = any(solution.usable for solution in unsettled)
        if budget.allows(seconds_each=_BONMIN_SECONDS if has_plan else 0.0):
            yield self._bonmin.solve(first, budget)
        if budget.allows() and not any(solution.usable for solution in unsettled):
            yield linear_feasibility(first, budget)


def _rests_on_rough_steps(task: Task, solution: Solution) -> bool:
    """A rough discretisation can rule out the only sequence that fits, where a continuous input would adapt."""
    model = task.stages.problem.model
    is_rough = model.refines and solution.error > model.accuracy
    return solution.status is Status.INFEASIBLE and is_rough and solution.substeps < MAX_SUBSTEPS


def _refutes(earlier: Solution, final: Solution) -> bool:
    """Whether a plan that was found earlier shows that a search has missed it."""
    return earlier.usable and (not final.usable or earlier.cost < final.cost - _CHEAPER * abs(final.cost))


def _why_unproven(budget: Budget, deadline: float, unsettled: list[Solution]) -> str:
    had_time = time.perf_counter() + _BONMIN_SECONDS < deadline
    if had_time and budget.allows():
        causes = [solution.message for solution in unsettled if solution.message]
        return "; ".join(["no search could show that this plan is the best", *causes[-1:]])
    if budget.limited:
        return RAN_OUT
    return f"the search was stopped after {DEFAULT_SECONDS:g} s; set time_limit, or shorten it with blocks"
