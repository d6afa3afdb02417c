"""Finds the plan that violates least.

1. Minimise the violation alone, with the rows on the inputs kept hard if they can be.
2. Make hard each constraint that the first input breaks only to lessen another one's violation.
3. Minimise cost + price × violation, at a price so high that the violation does not rise.

Where the first step does not finish, the best of the inputs at hand takes its place.
"""

from typing import NamedTuple

import numpy as np

from drmpc._shared.cache import Cache
from drmpc._shared.types import Array, Mask
from drmpc.control.plan import Status
from drmpc.control.scenario.diagnosis import exceeded, remark
from drmpc.control.scenario.recovery.candidates import Candidate, Judge, inputs_at_hand
from drmpc.control.scenario.recovery.measure import Measure
from drmpc.control.scenario.robust import Cuts, Robust
from drmpc.control.solvers.budget import Budget
from drmpc.control.solvers.protocol import Solver, Start, Structure
from drmpc.control.solvers.registry import built_in_solver
from drmpc.control.solvers.solution import Solution
from drmpc.control.solvers.stages import Stages
from drmpc.control.solvers.task import Task
from drmpc.modeling import Policy


class _TieBreak(NamedTuple):
    price: float  # Of a unit of violation, relative to the cost's scale.
    rise: float  # What it may add to the violation, relative to 1 + the violation.


# The first price keeps the cost's digits. The second is for inputs that move a row only weakly.
_TIE_BREAKS = (_TieBreak(price=1e3, rise=1e-8), _TieBreak(price=1e6, rise=1e-4))
_PRICE = 1e5  # Without a cost. It outweighs the proximal terms, so that few steps reach the least violation.
_NEGLIGIBLE = 1e-7  # An entry's part in the violation that is only the solvers' round-off.


class Recovered(NamedTuple):
    best: Candidate
    message: str
    next_start: Array | None  # The `w` for the next step to start from.


class Recovery:
    """The recoveries of one controller. Its solvers are built when a plan first fails."""

    def __init__(self, structure: Structure, solver: str, robust: Robust | None) -> None:
        self.robust = robust
        self._structure = structure
        self._solver_name = solver
        self._solvers: Cache[bool, Solver | None] = Cache(2)

    @np.errstate(all="ignore")  # Overflow and NaN end in a large violation.
    def find(
        self, task: Task, failed: Solution, tried: Array | None, earlier: Policy | None, budget: Budget
    ) -> Recovered:
        """The recovery of a task whose solve from `tried` has `failed`. `earlier` is the plan so far."""
        return _Search(self, task, failed, budget).run(tried, earlier)

    def solver(self, *, has_cost: bool) -> Solver | None:
        """The solver of the programs with or without the cost, if any takes them."""

        def build() -> Solver | None:
            stages = Stages.of(self._structure.stages.problem, self._structure.policy, has_cost=has_cost)
            return built_in_solver(self._solver_name, self._structure._replace(stages=stages))

        return self._solvers.get(has_cost, build)


class _Search:
    """The solves of one recovery."""

    def __init__(self, recovery: Recovery, task: Task, failed: Solution, budget: Budget) -> None:
        self.recovery = recovery
        self.task = task
        self.failed = failed
        self.budget = budget
        self.measure = Measure(task, failed.substeps)
        self.judge = Judge(task, self.measure, recovery.robust)
        self.is_bound = np.arange(len(task.stages.names)) >= task.stages.own_rows
        self.kept = self.measure.on_inputs  # The rows that stay hard.
        # Feedback can need more than an input's range. Only a linear plant shows that quickly.
        if task.policy.has_gain and not task.stages.is_linear_quadratic:
            self.kept = self.kept & ~self.is_bound
        self.latest = failed  # The outcome of the last solve.
        self.cuts: Cuts | None = None

    def run(self, tried: Array | None, earlier: Policy | None) -> Recovered:
        failed = self.failed
        has_progress = failed.status is not Status.FAILED and np.isfinite(failed.w).all()
        best = self._least(Start(failed.w if has_progress else tried, failed.substeps, may_restart=False))
        # With budget left, a solve that ends short of SOLVED has stalled at a kink, and can do no better.
        if best is not None and (best.solution.status is Status.SOLVED or self.budget.allows()):
            best = self._saturated(self._cheapest(self._keeping_more(best)))
            return Recovered(best, self._message("the plan that violates least", best), _start_from(best))

        unfinished = self.latest
        source, best = self._best_at_hand(earlier)
        cause = "did not finish" if self.budget.allows() else "had too little budget"
        lead = f"the search for the least violation {cause}, so this is the best at hand, {source}"
        # Under a small budget, progress adds up only if each step goes on from the last iterate.
        goes_on = unfinished.status is not Status.FAILED and np.isfinite(unfinished.w).all()
        return Recovered(best, self._message(lead, best), unfinished.w if goes_on else _start_from(best))

    def _least(self, start: Start) -> Candidate | None:
        """Step 1."""
        best = self._solve(self.kept, _PRICE, start, has_cost=False)
        always_possible = self.is_bound & (not self.task.policy.has_gain)
        if best is not None or np.array_equal(self.kept, always_possible):
            return best
        self.kept = always_possible
        return self._solve(self.kept, _PRICE, start, has_cost=False)

    def _keeping_more(self, best: Candidate) -> Candidate:
        """Step 2, with the least violated constraint first. The two sides of a band are one constraint."""
        stages = self.task.stages
        problem = stages.problem
        groups = np.array(problem.groups + stages.names[stages.own_rows :])
        order = np.argsort(self.measure.by_row(best.excess)[: stages.own_rows], kind="stable")
        for group in dict.fromkeys(groups[order]):
            is_member = groups == group
            is_violated = self._is_violated(best)
            at_reach = is_violated[np.arange(stages.own_rows), problem.reach]
            others = np.isin(groups, groups[is_violated.any(axis=1)]) & ~is_member & ~self.is_bound
            if not at_reach[is_member[~self.is_bound]].any() or not others.any():
                continue
            kept = np.where(self.is_bound, self.kept, stages.hard & ~others)
            found = self._solve(kept, _PRICE, _restart(best), has_cost=False)
            if found is not None:
                best = found
                self.kept = kept
        return best

    def _cheapest(self, least: Candidate) -> Candidate:
        """Step 3."""
        scale = self.measure.cost_scale(least.solution.w)
        if not 0 < scale < np.inf:
            return least
        start = _restart(least)._replace(is_optional=True)
        for price, rise in _TIE_BREAKS:
            found = self._solve(self.kept, price * scale, start, has_cost=True)
            if found is None:
                break
            if found.violation <= least.violation + rise * (1 + least.violation):
                return found
        return least

    def _saturated(self, best: Candidate) -> Candidate:
        """`best` as it will really run, if its feedback leaves the input bounds."""
        if not self._is_violated(best)[self.is_bound].any():
            return best
        return self.judge.of_policy(best.policy, best.solution.substeps, best.solution.solver)

    def _best_at_hand(self, earlier: Policy | None) -> tuple[str, Candidate]:
        iterates = [self.failed.w] if self.latest is self.failed else [self.latest.w, self.failed.w]
        substeps = self.latest.substeps
        at_hand = inputs_at_hand(self.task, earlier, iterates)
        source, policy = min(at_hand, key=lambda pair: self.judge.rough_violation(pair[1], substeps))
        return source, self.judge.of_policy(policy, substeps)

    def _solve(self, kept: Mask, price: float, start: Start, *, has_cost: bool) -> Candidate | None:
        """The solution of one of the measure's programs, if there is budget left and it gives one."""
        solver = self.recovery.solver(has_cost=has_cost) if self.budget.allows() else None
        if solver is None:
            return None
        program = self.measure.program(kept, price, has_cost=has_cost)
        robust = self.recovery.robust
        if robust is None:
            self.latest = solver.solve(program, start, self.budget)
        else:
            self.latest, self.cuts = robust.solve(solver, program, start, self.budget, self.cuts)
        return self.judge.of_solution(self.latest) if self.latest.usable else None

    def _is_violated(self, candidate: Candidate) -> Mask:
        """(row, H + 1), among the hard rows."""
        is_over = candidate.excess > self.task.stages.tolerances[:, None]
        return is_over & (self.measure.weights * candidate.excess > _NEGLIGIBLE)

    def _message(self, lead: str, best: Candidate) -> str:
        """`lead`, and each hard row's largest violation."""
        task = self.task
        stages = task.stages
        assert best.solution.margins is not None
        excess = best.solution.margins + task.backoff + stages.shift.take(stages.entries)
        parts = [lead]
        for row in np.flatnonzero(self._is_violated(best)[: stages.own_rows].any(axis=1)).tolist():
            entry = int(np.fmax(excess[row], -np.inf).argmax())  # fmax drops NaN.
            parts.append(exceeded(task, row, entry + stages.offsets[row], excess[row, entry]))
        return remark(task, best.solution._replace(message="; ".join(parts)))


def _restart(candidate: Candidate) -> Start:
    return Start(candidate.solution.w, candidate.solution.substeps, may_restart=False)


def _start_from(candidate: Candidate) -> Array | None:
    return candidate.solution.w if np.isfinite(candidate.solution.w).all() else None
