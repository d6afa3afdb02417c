"""Sequential quadratic programming with multiple shooting and a filter line search.

Where costs or rows have convex kinks, a QP on their present pieces is a relaxation. Its step stands as long as it
reaches no other piece. From the first that does, or that a kink holds up, the heights join the QP.
"""

import time
from contextlib import suppress

import numpy as np

from drmpc._shared.types import Array
from drmpc.control.plan import Status
from drmpc.control.solvers.budget import RAN_OUT, Budget
from drmpc.control.solvers.dense_qp import QPFailure
from drmpc.control.solvers.iterate import ROUND_OFF, Hessian, Iterate, Step
from drmpc.control.solvers.nonlinear.condensed import Condensed
from drmpc.control.solvers.nonlinear.kinks.lifted import Lifted
from drmpc.control.solvers.nonlinear.kinks.node import LiftedNode
from drmpc.control.solvers.nonlinear.line_search import LineSearch
from drmpc.control.solvers.nonlinear.minimax import Minimax
from drmpc.control.solvers.nonlinear.recourse import Recourse
from drmpc.control.solvers.nonlinear.subproblem import Merit, Subproblem
from drmpc.control.solvers.refinement import ROUGH
from drmpc.control.solvers.screened_qp import FLAT, NO_ROOM, UNBOUNDED
from drmpc.control.solvers.solution import Solution
from drmpc.control.solvers.task import Task

NO_BOTTOM = "the cost falls without end; bound the inputs or give them a cost"
_NAME = "sqp"
_MAX_ITERATIONS = 150
_CHECKS = (5, 20)  # The iterations at which slow progress has the discretisation checked.

# Convergence. A step's size is its largest move of an input, relative to that input's size, and the rate is the
# ratio of two sizes in a row. The error that remains is about size × rate / (1 - rate).
_STEP_TOLERANCE = 1e-5  # On that error.
_GAP_TOLERANCE = 1e-10
_FIRST_RATE = 0.5  # Assumed until there are two steps.
_SLOWEST_RATE = 0.9
_LEAST_REMAINDER = 0.03  # However fast the rate, this share of the last step is taken to remain.
_NEGLIGIBLE_STEP = 1e-9
_NEGLIGIBLE_EFFECT = 1e-15  # Relative to the cost.
# An optimum at exactly 0 has no scale: each step only leaves the round-off of the one before, in the gaps too.
_VANISHED = 1e-50  # Relative to the largest input so far.
_SAME_COST = 1e-6  # Relative.
_SEEN_EFFECT = (
    0.1  # The weight of the cost's real change, which has round-off in it, beside the predicted one.
)
_WAKING = 1e3  # An input that grows by this factor was round-off, and its size alone kept the step short.
_SLOW_RATE = 0.4  # Above this the exact Hessian takes over.
_SLOW_RATE_IF_EXPECTED = 0.1  # The same, if the solve before needed it.

# Damping adds curvature to the QP, relative to its gradient, as in Levenberg and Marquardt's method.
_SHORT = 0.3  # After a step cut below this share, the next is damped.
_DAMPING_AFTER_SHORT = 1e-3  # At least this, and this many times the last.
_GROWTH_AFTER_SHORT = 4
_DAMPING_AFTER_REJECTED = 1e-2
_GROWTH_AFTER_REJECTED = 100
_DECAY_AFTER_FULL = 8
_STALLED_IF_SHORT = 1e5  # With more damping than this, the run gives up.
_STALLED_IF_REJECTED = 1e3
_STALLED_AT_KINK = (
    1e2  # Sooner where the problem is not smooth, since the run would zigzag across a kink for good.
)
_KINK_DAMPING = 0.1  # Steps that are small only under more than this show no optimum.
_FAR_MOVE = 1e-4  # Relative. States that move further may meet other slopes, even if the inputs stayed.

# Infeasibility.
_SETTLED = 0.01  # An elastic step that changes the violation by less than this share has found the least.
_FORESEEN_STEPS = 4  # The first elastic step foresaw the end if it came within so many steps, and this share.
_FORESEEN_SHARE = 0.5


class SQP:
    """One run from one start. It uses the cost's Hessian until steps stop halving, and then the Lagrangian's."""

    def __init__(self, start: Iterate, budget: Budget, expects_curvature: bool) -> None:
        self.task = start.task
        self.start = start
        self.budget = budget
        self.slow_rate = _SLOW_RATE_IF_EXPECTED if expects_curvature else _SLOW_RATE
        self.smooth = smooth_subproblem(self.task)
        self.lifted: Lifted | None = None  # Once there is one, it makes every step.
        self.may_lift = self.task.stages.has_epigraph
        self.subproblem: Merit = self.smooth
        self.search = LineSearch(self.subproblem)
        self.iterate = start
        self.step: Step | None = None
        self.last_size = np.inf
        self.largest_input = 0.0  # That any step has led to.
        self.curved = False
        self.damping = 0.0
        self.shortfalls: list[float] = []  # What each elastic step expected to leave.
        self.recent: list[Iterate] = []  # Under a budget, an earlier iterate may be the last feasible one.

    def run(self) -> Solution:
        if not self.start.is_finite:
            message = "the model, a cost or a constraint is not finite at the start; check the units of x"
            return self._end(Status.FAILED, message)
        try:
            return self._iterate()
        except (QPFailure, np.linalg.LinAlgError) as failure:
            return self._end(Status.FAILED, str(failure))

    def _end(self, status: Status, message: str = "") -> Solution:
        return self.iterate.solution(status, _NAME, self.step, message, curved=self.curved)

    def _iterate(self) -> Solution:
        budget = self.budget
        seconds = 0.0
        for turn in range(_MAX_ITERATIONS):
            if not budget.allows(1, seconds):
                return self._out_of_budget()
            if turn in _CHECKS and self._is_rough():
                return self._end(Status.FAILED, "the discretisation is too coarse")
            began = time.perf_counter()
            # Curvature leaves each iterate a little outside the limits. The last one must be inside.
            is_last = turn > 0 and not budget.allows(2, seconds)
            room = self._room() if is_last else None
            step = self._propose(room)
            self.step = step
            budget.used += 1
            if step.remaining:
                self.shortfalls.append(step.remaining)
                if self._violation_is_least(step):
                    return self._infeasible(step)
            outcome = self._take(step, tightened=room is not None and bool(room.any()))
            if outcome is not None:
                return outcome
            seconds = time.perf_counter() - began
        return self._end(Status.FAILED, f"no convergence in {_MAX_ITERATIONS} iterations")

    def _propose(self, room: Array | None) -> Step:
        if self.lifted is not None:
            # Differences across a kink of the model would pass for curvature.
            is_curved = self.curved and self.lifted.node.has_smooth_dynamics
            curved = self._ordinary_step() if is_curved else None
            return self.lifted.step(self.iterate, curved, room, self.damping)
        if not self.may_lift:
            return self._smooth_step(room)
        with suppress(QPFailure):
            step = self._smooth_step(room)
            if not LiftedNode.of(self.task.stages).crosses_kink(self.iterate, step.change):
                return step
        self._lift()
        return self._propose(room)

    def _lift(self) -> None:
        """Go on with the heights in the QP. What the steps so far have shown was due to the kinks."""
        self.lifted = Lifted(self.task)
        self.may_lift = False
        self.subproblem = self.lifted
        self.search = LineSearch(self.lifted)
        self.step = None
        self.last_size = np.inf
        self.damping = 0.0

    def _ordinary_step(self) -> Step | None:
        """The last step, unless it was elastic."""
        return None if self.step is None or self.step.remaining else self.step

    def _smooth_step(self, room: Array | None) -> Step:
        iterate = self.iterate
        last = self._ordinary_step()
        if self.curved and last is not None:
            exact = iterate.exact_hessian(last, self.smooth.costate(iterate, last))
            try:
                return self.smooth.step(iterate, exact, room, self.damping)
            except QPFailure:
                pass  # Far from a solution the exact Hessian can be too indefinite. The cost's own is safer.
        of_cost = Hessian(iterate.values, self.task.stages.patterns.hessian)
        return self.smooth.step(iterate, of_cost, room, self.damping)

    def _take(self, step: Step, *, tightened: bool) -> Solution | None:
        """Move along the step. Return the outcome if that ends the run, and else adapt to how it went."""
        stages = self.task.stages
        before = self.iterate
        moves = np.abs(step.change[stages.n :]).max(axis=1)
        is_trusted = stages.is_linear_quadratic or (self.lifted is not None and step.exact)
        self.iterate, length = self.search.run(self.iterate, step, moves, is_trusted=is_trusted)
        if length < _SHORT and self.may_lift:
            self._lift()
            return None
        if length < _SHORT and self.damping > self._most_damping(length):
            return self._end(Status.FAILED, "the line search stalled")
        if not length:
            self.damping = max(_GROWTH_AFTER_REJECTED * self.damping, _DAMPING_AFTER_REJECTED)
            return None
        if max(self.iterate.input_size.tolist()) > UNBOUNDED:
            return self._end(Status.FAILED, NO_BOTTOM)
        if self.budget.limited:
            self.recent = [self.iterate, *self.recent[:1]]
        size = float((moves / self.iterate.input_size).max())
        if not step.remaining and not tightened and self._converged(step, size, before, is_trusted):
            return self._at_rest(before, step)
        if not step.remaining and size > self.slow_rate * self.last_size:
            self.curved = not stages.is_linear_quadratic
        if length < _SHORT:
            self.damping = max(_GROWTH_AFTER_SHORT * self.damping, _DAMPING_AFTER_SHORT)
        elif length == 1:
            self.damping /= _DECAY_AFTER_FULL
        self.last_size = np.inf if step.remaining else size
        return None

    def _most_damping(self, length: float) -> float:
        if not self.task.stages.is_smooth:
            return _STALLED_AT_KINK
        return _STALLED_IF_SHORT if length else _STALLED_IF_REJECTED

    def _at_rest(self, before: Iterate, step: Step) -> Solution | None:
        """The outcome once the steps have died out, or None if the heights may take the run further."""
        if self.damping <= _KINK_DAMPING and not self._is_at_kink(before, step):
            return self._end(Status.SOLVED)._replace(conclusive=self._is_convex())
        if not self.may_lift:
            return self._end(Status.FEASIBLE, "steps stalled, as they do at a kink such as fabs or fmax")
        self._lift()
        return None

    def _is_convex(self) -> bool:
        return self.lifted is not None and self.lifted.is_convex

    def _is_at_kink(self, iterate: Iterate, step: Step) -> bool:
        if not self.curved or self.task.stages.is_smooth or self.lifted is not None:
            return False
        return iterate.straddles_kink(step, self.subproblem.costate(iterate, step))

    def _room(self) -> Array:
        """By how much the next iterate may miss each row, judged by what this one misses."""
        iterate = self.iterate
        n = self.task.stages.n
        gap = (iterate.largest[:n] / iterate.scale[:n]).max()
        return (2 * iterate.largest[n:] + gap * iterate.scale[n:]) * self.task.stages.hard

    def _is_rough(self) -> bool:
        """Whether slow progress may be due to a discretisation that will have to be refined anyway."""
        model = self.task.stages.problem.model
        if not model.refines:
            return False
        return self.task.discretisation_error(self.iterate.w, self.iterate.substeps) > ROUGH * model.accuracy

    def _converged(self, step: Step, size: float, before: Iterate, is_trusted: bool) -> bool:
        """Whether the iterate is feasible, and steps that shrink at this rate leave little to go."""
        iterate = self.iterate
        cost_before = before.cost
        if self._inputs_vanished():
            return self._settle_on_simulation()
        if not is_trusted and self._moved_states(step):
            return False
        solves_all = step.exact and is_trusted and not self.damping
        effect = max(abs(step.curvature), _SEEN_EFFECT * abs(iterate.cost - cost_before))
        negligible = _NEGLIGIBLE_EFFECT if self.task.stages.has_cost else FLAT
        is_idle = effect <= negligible * abs(cost_before)
        if is_idle and (iterate.input_size > _WAKING * before.input_size).any():
            return False
        if solves_all and self.lifted is not None:  # Its gaps are small beside its units, which 0 is not.
            return iterate.is_feasible(ROUND_OFF, ROUND_OFF) or self._settle_on_simulation()
        if solves_all or size < _NEGLIGIBLE_STEP or is_idle:
            return iterate.is_feasible(ROUND_OFF, ROUND_OFF)
        rate = min(size / self.last_size, _SLOWEST_RATE) if 0 < self.last_size < np.inf else _FIRST_RATE
        remainder = size * max(rate / (1 - rate), _LEAST_REMAINDER)
        return remainder <= _STEP_TOLERANCE and iterate.is_feasible(_GAP_TOLERANCE)

    def _inputs_vanished(self) -> bool:
        size = max(self.iterate.input_size.tolist())
        self.largest_input = max(self.largest_input, size)
        return size < _VANISHED * self.largest_input

    def _settle_on_simulation(self) -> bool:
        """Close the gaps by a simulation, if that meets the constraints at the same cost."""
        true = self._simulated(self.iterate)
        is_dearer = true.cost - self.iterate.cost > _SAME_COST * abs(self.iterate.cost)
        if is_dearer or not true.is_feasible(ROUND_OFF, ROUND_OFF):
            return False
        self.iterate = true
        return True

    def _simulated(self, iterate: Iterate) -> Iterate:
        return Iterate.at(self.task, self.task.simulated(iterate.w, iterate.substeps), iterate.substeps)

    def _moved_states(self, step: Step) -> bool:
        n = self.task.stages.n
        return bool((np.abs(step.change[:n]).max(axis=1) > _FAR_MOVE * self.iterate.size[:n]).any())

    def _violation_is_least(self, step: Step) -> bool:
        gap, violation = self.subproblem.infeasibility(self.iterate, self.iterate.scale)
        is_moving = max(gap, abs(violation - step.remaining)) > _SETTLED * step.remaining
        return bool(violation) and not is_moving

    def _infeasible(self, step: Step) -> Solution:
        stages = self.task.stages
        if self.iterate.is_feasible(ROUND_OFF, ROUND_OFF):
            return self._end(Status.FAILED, NO_ROOM)
        _, violation = self.subproblem.infeasibility(self.iterate, self.iterate.scale)
        # Where the first linearisation foresaw the outcome, the problem is as good as linear and so convex.
        is_close = abs(self.shortfalls[0] - violation) < _FORESEEN_SHARE * violation
        was_foreseen = is_close and len(self.shortfalls) <= _FORESEEN_STEPS
        # So it is where only the first step is in conflict, whatever the plant does later.
        steps = step.keys % self.iterate.shift.shape[1] // self.task.count
        is_immediate = bool((steps <= 1).all())
        is_convex = stages.is_linear_quadratic or self._is_convex()
        conclusive = is_convex or ((was_foreseen or is_immediate) and stages.rows_are_linear)
        return self._end(Status.INFEASIBLE)._replace(conclusive=conclusive)

    def _out_of_budget(self) -> Solution:
        """The latest iterate that meets every constraint when it is really simulated."""
        for earlier in (*self.recent, self.start):
            true = self._simulated(earlier)
            if true.is_feasible(ROUND_OFF):
                self.iterate = true
                return self._end(Status.FEASIBLE, RAN_OUT)
            if earlier is self.iterate and true.is_finite:
                self.iterate = true
        return self._end(Status.OUT_OF_BUDGET, "the budget ran out before any plan met the constraints")


def smooth_subproblem(task: Task) -> Subproblem:
    """The QP that takes each kink for its present piece."""
    if task.policy.has_recourse:
        return Recourse(task)
    if task.mixtures is not None:
        return Minimax(task, task.mixtures)
    return Condensed(task)
