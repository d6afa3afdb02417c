"""Sequential quadratic programming with multiple shooting and a filter line search."""

import time

import numpy as np

from drmpc._shared.types import Array
from drmpc.control.plan import Status
from drmpc.control.solvers.iterate import ROUND_OFF, Iterate, Step
from drmpc.control.solvers.nonlinear.condensed import Condensed
from drmpc.control.solvers.nonlinear.line_search import LineSearch, Subproblem
from drmpc.control.solvers.nonlinear.minimax import Minimax
from drmpc.control.solvers.nonlinear.recourse import Recourse
from drmpc.control.solvers.screened_qp import UNBOUNDED, QPFailure
from drmpc.control.solvers.task import Solution, Task

_MAX_ITERATIONS = 150
_STEP_TOLERANCE = 1e-5  # On the inputs' remaining error, relative to their size.
_GAP_TOLERANCE = 1e-10
_SHORT = 0.3  # After a step cut below this share, the next is damped.
_CHECKS = (5, 20)  # The iterations at which slow progress has the discretisation checked.
ROUGH = 100.0  # This many times the model's accuracy is good enough for a guess, but no more.


class SQP:
    """One run from one start. It uses the cost's Hessian until steps stop halving, and then the exact one."""

    def __init__(self, task: Task, start: Iterate, curved: bool) -> None:
        self.task, self.iterate, self.expects_curvature = task, start, curved
        kind = Recourse if task.policy == "recourse" else Condensed if task.mixtures is None else Minimax
        self.subproblem: Subproblem = kind(task)
        self.step: Step | None = None
        self.curved = False
        self.damping = 0.0
        self.search = LineSearch(self.subproblem)
        self.shortfalls: list[float] = []  # What each elastic step expected to leave.
        self.start, self.last_size = start, np.inf
        self.recent: list[Iterate] = []  # Under a budget, an earlier iterate may be the last feasible one.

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
        budget, seconds = self.task.budget, 0.0
        if not self.iterate.is_finite:
            return self._end(
                Status.FAILED,
                "the model, a cost or a constraint is not finite at the start; check the units of x",
            )
        for turn in range(_MAX_ITERATIONS):
            if not budget.allows(1, seconds):
                return self._out_of_budget()
            if turn in _CHECKS and self._is_rough():
                return self._end(Status.FAILED, "the discretisation is too coarse")
            began = time.perf_counter()
            # Curvature leaves each iterate a little outside the limits. The last one must be inside.
            room = self._room() if turn and not budget.allows(2, seconds) else None
            step = self.step = self._propose(room)
            budget.used += 1
            if outcome := (self._infeasible(step) if step.remaining else None) or self._take(step, room):
                return outcome
            seconds = time.perf_counter() - began
        return self._end(Status.FAILED, f"no convergence in {_MAX_ITERATIONS} iterations")

    def _take(self, step: Step, room: Array | None) -> Solution | None:
        """Move along the step. Return the outcome if that ends the run, and else adapt to how it went."""
        stages, cost = self.task.stages, self.iterate.cost
        moves = np.abs(step.change[stages.n :]).max(axis=1)
        self.iterate, length = self.search.run(self.iterate, step, moves)
        if length < _SHORT and self.damping > (1e5 if length else 1e3):
            return self._end(Status.FAILED, "the line search stalled")
        if not length:
            self.damping = max(100 * self.damping, 1e-2)
            return None
        if self.iterate.input_size.max() > UNBOUNDED:
            return self._end(
                Status.FAILED, "the cost falls without end; bound the inputs or give them a cost"
            )
        if self.task.budget.limited:
            self.recent = [self.iterate, *self.recent[:1]]
        size, tightened = float((moves / self.iterate.input_size).max()), room is not None and room.any()
        if not step.remaining and not tightened and self._converged(step, size, cost):
            if self.damping > 0.1:
                return self._end(Status.FEASIBLE, "steps stalled, as they do at a kink such as fabs or fmax")
            return self._end(Status.SOLVED)
        if size > (0.1 if self.expects_curvature else 0.4) * self.last_size and not step.remaining:
            self.curved = stages.matrices is None
        if length < _SHORT:
            self.damping = max(4 * self.damping, 1e-3)
        elif length == 1:
            self.damping /= 8
        self.last_size = np.inf if step.remaining else size
        return None

    def _room(self) -> Array:
        """By how much the next iterate may miss each row, judged by what this one misses."""
        iterate, n = self.iterate, self.task.stages.n
        gap = (iterate.largest[:n] / iterate.scale[:n]).max()
        return (2 * iterate.largest[n:] + gap * iterate.scale[n:]) * self.task.stages.hard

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

    def _converged(self, step: Step, size: float, cost: float) -> bool:
        """Whether the iterate is feasible, and steps that shrink at this rate leave little to go."""
        iterate = self.iterate
        whole = step.exact and self.task.stages.matrices is not None and not self.damping
        effect = max(abs(step.curvature), 0.1 * abs(iterate.cost - cost))
        if whole or size < 1e-9 or effect <= 1e-15 * abs(cost):
            return iterate.is_feasible(ROUND_OFF, ROUND_OFF)
        rate = min(size / self.last_size, 0.9) if 0 < self.last_size < np.inf else 0.5
        return size * max(rate / (1 - rate), 0.03) <= _STEP_TOLERANCE and iterate.is_feasible(_GAP_TOLERANCE)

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
        # So it is where only the first step is in conflict, whatever the plant does later.
        immediate = (step.keys % self.iterate.shift.shape[1] < 2 * self.task.count).all()
        solution.conclusive = stages.matrices is not None or (
            (foreseen or bool(immediate)) and stages.rows_are_linear
        )
        return solution

    def _out_of_budget(self) -> Solution:
        """The latest iterate that meets every constraint when it is really simulated."""
        task = self.task
        for earlier in (*self.recent, self.start):
            true = Iterate.at(task, task.simulated(earlier.w, earlier.substeps), earlier.substeps)
            if true.is_feasible(ROUND_OFF):
                return true.solution(
                    Status.FEASIBLE, "sqp", self.step, "the budget ran out before the optimum"
                )
            if earlier is self.iterate:
                self.iterate = true if np.isfinite(true.cost) else earlier
        return self._end(Status.OUT_OF_BUDGET, "the budget ran out before any plan met the constraints")
