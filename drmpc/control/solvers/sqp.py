"""Sequential quadratic programming with multiple shooting and a filter line search."""

import time
from typing import Protocol

import numpy as np

from drmpc._checks import Array
from drmpc.control.plan import Status
from drmpc.control.solvers.condensed import Condensed
from drmpc.control.solvers.iterate import ROUND_OFF, Hessian, Iterate, Step
from drmpc.control.solvers.qp import UNBOUNDED, QPFailure
from drmpc.control.solvers.recourse import Recourse
from drmpc.control.solvers.task import Solution, Task

_MAX_ITERATIONS = 150
_STEP_TOLERANCE = 1e-5  # On the inputs' remaining error, relative to their size.
_GAP_TOLERANCE = 1e-10
_SHORTEST = 1e-4
_NEAR = 1e-2
_CHECKS = (5, 20)
ROUGH = 100.0  # This many times the model's accuracy is good enough for a guess, but no more.


class Subproblem(Protocol):
    def step(self, iterate: Iterate, hessian: Hessian, room: Array | None, damping: float) -> Step: ...

    def costate(self, iterate: Iterate, step: Step) -> Array: ...

    def infeasibility(self, iterate: Iterate, scale: Array) -> tuple[float, float]: ...


class SQP:
    """One run from one start. It uses the cost's Hessian until steps stop halving, and then the exact one."""

    def __init__(self, task: Task, start: Iterate, curved: bool) -> None:
        self.task, self.iterate, self.expects_curvature = task, start, curved
        self.subproblem: Subproblem = Recourse(task) if task.policy == "recourse" else Condensed(task)
        self.step: Step | None = None
        self.curved = False
        self.damping = 0.0
        self.filter: list[tuple[float, float]] = []  # Infeasibility and cost.
        self.shortfalls: list[float] = []  # What each elastic step expected to leave.
        self.history = [start]  # Kept under a budget, when an earlier iterate may be the best feasible one.

    def run(self) -> Solution:
        try:
            solution = self._iterate()
        except (QPFailure, np.linalg.LinAlgError) as failure:
            solution = self._end(Status.FAILED, str(failure))
        solution.curved = self.curved
        return solution

    def _end(self, status: Status, message: str = "") -> Solution:
        return self.iterate.solution(status, "sqp", self.step, message)

    def _iterate(self) -> Solution:
        stages, budget = self.task.stages, self.task.budget
        if not np.isfinite(self.iterate.cost):
            return self._end(Status.FAILED, "the model, a cost or a constraint is not finite at the start")
        before, seconds = np.inf, 0.0
        for turn in range(_MAX_ITERATIONS):
            if not budget.allows(1, seconds):
                return self._out_of_budget()
            if turn in _CHECKS and self._is_rough():
                return self._end(Status.FAILED, "the discretisation is too coarse")
            began = time.perf_counter()
            # Curvature leaves each iterate a little outside the limits. The last one must be inside.
            room = 2 * self.iterate.largest[stages.n :] if turn and not budget.allows(2, seconds) else None
            step = self.step = self._propose(room)
            budget.used += 1
            if step.remaining and (verdict := self._infeasible(step)):
                return verdict
            moves = np.abs(step.change[stages.n :]).max(axis=1)
            cost = self.iterate.cost
            length = self._search(step, (moves / self.iterate.size[stages.n :]).max())
            size = float((moves / self.iterate.size[stages.n :]).max())
            if not length:
                if self.damping > 1e3:
                    return self._end(Status.FAILED, "the line search stalled")
                self.damping = max(100 * self.damping, 1e-2)
                continue
            if self.iterate.size[stages.n :].max() > UNBOUNDED:
                return self._end(
                    Status.FAILED, "the cost falls without end; bound the inputs or give them a cost"
                )
            if budget.limited:
                self.history.append(self.iterate)
            tightened = room is not None and room.any()
            if not step.remaining and not tightened and self._converged(step, size, before, cost):
                if self.damping > 0.1:
                    return self._end(
                        Status.FEASIBLE, "steps stalled, as they do at a kink such as fabs or fmax"
                    )
                return self._end(Status.SOLVED)
            slow = before < np.inf and size > (0.1 if self.expects_curvature else 0.4) * before
            self.curved = self.curved or (slow and not step.remaining and stages.matrices is None)
            self.damping = (
                max(4 * self.damping, 1e-3)
                if length < 0.3
                else self.damping / 8
                if length == 1
                else self.damping
            )
            before, seconds = np.inf if step.remaining else size, time.perf_counter() - began
        return self._end(Status.FAILED, f"no convergence in {_MAX_ITERATIONS} iterations")

    def _is_rough(self) -> bool:
        """Whether slow progress may be due to a discretisation that will have to be refined anyway."""
        model, iterate = self.task.stages.problem.model, self.iterate
        return (
            model.refines
            and self.task.discretisation_error(iterate.w, iterate.substeps) > ROUGH * model.accuracy
        )

    def _propose(self, room: Array | None) -> Step:
        iterate = self.iterate
        if self.curved and self.step is not None and not self.step.remaining:
            exact = iterate.exact_hessian(self.step, self.subproblem.costate(iterate, self.step))
            try:
                return self.subproblem.step(iterate, exact, room, self.damping)
            except QPFailure:
                pass  # Far from a solution the exact Hessian can be too indefinite. The cost's own is safer.
        return self.subproblem.step(
            iterate, (iterate.values, self.task.stages.patterns.hessian), room, self.damping
        )

    def _converged(self, step: Step, size: float, before: float, cost: float) -> bool:
        if step.exact and self.task.stages.matrices is not None and not self.damping:
            size = 0.0  # The subproblem was the problem itself.
        rate = min(size / before, 0.9) if 0 < before < np.inf else 0.5
        settled = size < 1e-9 or max(abs(step.curvature), 0.1 * abs(self.iterate.cost - cost)) <= 1e-15 * abs(
            cost
        )
        if not settled and size * max(rate / (1 - rate), 0.03) > _STEP_TOLERANCE:
            return False
        return (
            self.iterate.is_feasible(ROUND_OFF, ROUND_OFF)
            if settled
            else self.iterate.is_feasible(_GAP_TOLERANCE)
        )

    def _infeasible(self, step: Step) -> Solution | None:
        """The verdict, once no step can reduce the violation by more than a hundredth."""
        self.shortfalls.append(step.remaining)
        gap, violation = self.subproblem.infeasibility(self.iterate, self.iterate.scale)
        if max(gap, abs(violation - step.remaining)) > 0.01 * step.remaining or not violation:
            return None
        solution = self._end(Status.INFEASIBLE)
        stages = self.task.stages
        # Where the first linearisation foresaw the outcome, the problem is as good as linear and so convex.
        foreseen = len(self.shortfalls) <= 4 and abs(self.shortfalls[0] - violation) < 0.5 * violation
        solution.conclusive = stages.matrices is not None or (foreseen and stages.rows_are_linear)
        return solution

    def _search(self, step: Step, size: float) -> float:
        """Move along the step as far as the filter allows. Return the share taken, or 0."""
        start, length = self.iterate, 1.0
        while length >= _SHORTEST:
            trial = start.moved(step.change if length == 1 else length * step.change)
            if trial.cost - trial.cost == 0 and self._accepts(start, trial, step, length, size):
                self.iterate = trial
                return length
            length *= 0.5 if length > 0.2 else 0.25
        return 0.0

    def _accepts(self, start: Iterate, trial: Iterate, step: Step, length: float, size: float) -> bool:
        measure = self.subproblem.infeasibility
        if step.remaining:
            gap, violation = measure(start, start.scale)
            expected = (1 - length) * (gap + violation) + length * step.remaining
            leeway = 0.9 * length * max(gap + violation - step.remaining, gap, 0.01 * step.remaining)
            self.filter.clear()
            gap_after = measure(trial, np.maximum(start.scale, trial.scale))[0]
            return gap_after + measure(trial, start.scale)[1] <= expected + leeway
        if size < 1e-6 or self.task.stages.matrices is not None:
            return True
        scale = np.maximum(start.scale, trial.scale)
        before, after = sum(measure(start, scale)), sum(measure(trial, scale))
        if after > max(0.1, (1 - 0.01 * length) * before):
            return False
        decrease = 1e-4 * length * abs(step.curvature) - 1e-14 * abs(start.cost)
        cheaper = trial.cost <= start.cost - decrease
        if not cheaper and not (before > 1e-11 and after <= (1 - 0.1 * length) * before):
            # Near a solution, curvature can make a good step look worse on both counts. The Lagrangian sees
            # through it.
            costate = self.subproblem.costate(start, step)
            if after > _NEAR or trial.lagrangian(step, costate) > start.lagrangian(
                step, costate
            ) - 0.1 * length * abs(step.curvature):
                return False
        if any(trial.cost > cost and after > earlier for earlier, cost in self.filter):
            return False
        if not cheaper:
            self.filter.append((before, start.cost))
        return True

    def _out_of_budget(self) -> Solution:
        """The latest iterate that meets every constraint when it is really simulated."""
        task = self.task
        for earlier in self.history[:-3:-1] + self.history[:-2][:1]:
            true = Iterate.at(task, task.simulated(earlier.w, earlier.substeps), earlier.substeps)
            if true.is_feasible(ROUND_OFF):
                return true.solution(
                    Status.FEASIBLE, "sqp", self.step, "the budget ran out before the optimum"
                )
            if earlier is self.iterate:
                self.iterate = true if np.isfinite(true.cost) else earlier
        return self._end(Status.OUT_OF_BUDGET, "the budget ran out before any plan met the constraints")
