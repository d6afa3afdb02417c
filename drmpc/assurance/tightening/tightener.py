"""Backs a controller off from its limits, one solve after another, within one time step.

The controller keeps its own worst prediction g of an entry a back-off b under the limit: g + b ≤ 0. A rule says
that the sampled margins are too high by s. If they move with the prediction, g has to come down to g − s, and

    b = max(s − g + cushion, 0)

makes it do so. For a linear plant with additive noise s − g does not depend on the plan, and one solve is
enough. Otherwise the spread moves with the plan, and the step is repeated until b settles.
"""

import math
import time
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from drmpc._shared.jit import jit
from drmpc._shared.types import Array, Indices, Mask
from drmpc.assurance.bands import find_soft_bands, within_bands
from drmpc.assurance.certifying.calibration import Shortfall
from drmpc.assurance.certifying.schedule import Schedule
from drmpc.assurance.tightening.samples import Demand
from drmpc.control import Plan, verdict
from drmpc.modeling import Uncertainty

_BINDING = 0.04  # A back-off binds if the prediction is within this many standard deviations of it.
_LEAST_RISE = 2e-4  # A back-off that would grow by less than this share has settled.
_MOST_IDLE_ROUNDS = 2  # After so many larger back-offs with the same inputs, the controller does not follow.
# The effort that goes into a back-off which is not feasible as a whole
_BASE_SOLVES = 8
_SOLVES_PER_HALVING = 4  # Of the horizon
_BISECTED_STEPS = 2  # So many single steps get a part of their back-off.
_BISECTIONS = 3
_NARROW_BAND = "a band is too narrow for both its sides"


class Tightness(NamedTuple):
    """What one step passes to the next.

    Attributes:
        backoff: What tightening added, (row, horizon).
        memory: What the rule returned last.
        samples: How many that rests on, where a time limit chose them.
    """

    backoff: Array
    memory: object
    samples: int | None


class _Review(NamedTuple):
    """A plan as the tuning samples see it. Each array is (row, horizon)."""

    wanted: Array  # The back-offs that it needs
    short: Mask  # Where its margins are too high
    loose: Mask  # Where a back-off binds and is larger than needed
    is_content: bool  # Whether no entry is either


class Tightener:
    """The search for one step's back-offs. Building it solves once, with those of the step before.

    Args:
        solve: Plans this step with a back-off, from an earlier plan of the same step if there is one.
        demand: Says how far a plan's margins must come down, given its back-offs, the caution and a rule's memory.
            It gives None if there is no time for that.
        schedule: Says whether there is time for a solve.
        start: What the step before passed on.
        fixed: The caller's own back-off, (row, horizon), which `solve` adds.
        first: The plan for the back-offs of `start`, if it is known already.

    Attributes:
        plan: The latest solved plan, or the failed one if even no back-off gives a plan.
        refusal: The solver's word on the first back-off that it could not meet, or that a band is too narrow.
    """

    def __init__(
        self,
        solve: Callable[[Array, Plan | None], Plan],
        demand: Callable[[Plan, Array, float, object], Demand | None],
        schedule: Schedule,
        start: Tightness | None,
        fixed: Array,
        first: Plan | None = None,
    ) -> None:
        self._solve = solve
        self._demand = demand
        self._fixed = fixed
        self._schedule = schedule
        self._soft_bands = find_soft_bands(schedule.certifier.problem)
        self._samples = schedule.certifier.samples
        if start is None or start.backoff.shape != fixed.shape:
            start = Tightness(np.zeros(fixed.shape), None, None)
        self._backoff = start.backoff
        self._memory = start.memory if start.samples == self._samples else None
        self._most_feasible: Array | float = math.inf
        self._untried: Array | None = None  # Back-offs that were wanted when the time ran out
        self._is_late = False
        self.refusal = ""

        self.plan = first or solve(self._backoff, None)
        if not self.plan.solved and self._backoff.any() and schedule.allows_solve():
            plan = solve(np.zeros(fixed.shape), None)
            if plan.solved or not self._is_overdue():
                self.plan = plan
                self._backoff = np.zeros(fixed.shape)

    @property
    def tightness(self) -> Tightness:
        """What the next step starts from."""
        backoff = self._backoff if self._untried is None else self._untried
        return Tightness(backoff, self._memory, self._samples)

    def run(self, caution: float, rounds: int) -> str:
        """Adjust the back-offs until the rule finds no margin too high on the tuning samples.

        Args:
            caution: Standard errors of sampling that the rule keeps in hand.
            rounds: How often the back-offs may change. Only the first half may merely relax them.

        Returns:
            "met", or the kind of verdict that names what stood in the way.
        """
        idle_rounds = 0
        for round_ in range(rounds + 1):
            review = self._review(caution)
            if review is None:
                return verdict.OUT_OF_TIME
            is_crossed = self._is_crossed()
            if review.is_content and not is_crossed:
                return verdict.MET
            wanted = np.minimum(review.wanted, self._most_feasible)
            # Whole numbers jump: one plan would drop the back-off that ruled out the other, and back again.
            only_rises = round_ > 0 and bool(self.plan.problem.model.integer)
            if only_rises:
                wanted = np.maximum(wanted, self._backoff)
            wanted = self._within_bands(wanted)
            must_rise = (review.short & (wanted > self._backoff * (1 + _LEAST_RISE))).any()
            may_relax = review.loose.any() and round_ < rounds // 2 and not only_rises
            if not (must_rise or may_relax or is_crossed):
                return self._outcome(review)
            if idle_rounds == _MOST_IDLE_ROUNDS:
                return verdict.NO_EFFECT
            if round_ == rounds:
                break
            inputs_before = self.plan.inputs
            self._move_to(wanted)
            if self._is_late:
                self._untried = None if self.refusal else wanted
                return verdict.INFEASIBLE if self.refusal else verdict.OUT_OF_TIME
            is_idle = np.array_equal(inputs_before, self.plan.inputs) and not self.refusal
            idle_rounds = idle_rounds + 1 if is_idle else 0
        return verdict.INFEASIBLE if self.refusal else verdict.OUT_OF_ROUNDS

    def _within_bands(self, backoff: Array) -> Array:
        """`backoff` cut to the room in each soft band, since no failed solve says that its sides cross."""
        if not len(self._soft_bands):
            return backoff
        return np.maximum(within_bands(backoff, self._imposed(), self._soft_bands), 0)

    def _is_crossed(self) -> bool:
        """Whether the present back-offs overfill a soft band."""
        if not len(self._soft_bands):
            return False
        if not _may_cross(self._imposed(), self._backoff, self._soft_bands):
            return False
        return bool((self._within_bands(self._backoff) < self._backoff).any())

    def _imposed(self) -> Array:
        """The plan's margins with the caller's back-off; −inf where they are not imposed."""
        problem = self.plan.problem
        margins = self.plan.margins
        if margins is None:
            nominal = Uncertainty().draw(problem.model, 1, problem.horizon, 0)
            margins = self.plan.rollout(nominal).margins[:, :, 0]
        return np.where(problem.enforced, margins + self._fixed, -np.inf)

    def _outcome(self, review: _Review) -> str:
        """How a search ends whose back-offs have settled."""
        if (review.short & (review.wanted > self._within_bands(review.wanted))).any():
            self.refusal = self.refusal or _NARROW_BAND
            return verdict.INFEASIBLE
        if (review.short & (review.wanted > self._most_feasible)).any():
            return verdict.INFEASIBLE
        return verdict.NO_EFFECT if review.short.any() else verdict.MET

    def _review(self, caution: float) -> _Review | None:
        plan = self.plan
        problem = plan.problem
        demand = self._demand(plan, self._backoff, caution, self._memory)
        if demand is None:
            return None
        self._memory = demand.memory
        coverage = demand.coverage
        if plan.margins is None:  # A controller that states no prediction is taken to sit on its back-off.
            backoff = self._backoff[:, : coverage.steps]
            mean = demand.shortfall.mean.reshape(backoff.shape)
            predicted = np.where(backoff > 0, -backoff, np.minimum(mean, 0))
        else:
            predicted = np.ascontiguousarray(plan.margins, float)
        # With whole numbers, a back-off that the plan stays clear of may still rule out a cheaper one.
        binding = math.inf if problem.model.integer else _BINDING
        return _Review(
            *_compare(
                demand.shortfall,
                demand.latitude,
                predicted,
                self._backoff,
                binding,
                problem.tolerances,
                problem.enforced,
                coverage.adjustable_entries,
                coverage.last_judged,
            )
        )

    def _move_to(self, wanted: Array) -> None:
        """Take on the `wanted` back-offs, or as many as are feasible, earlier steps first."""
        if self._accepts(wanted) or self._is_late:
            return
        horizon = wanted.shape[1]
        problem = self.plan.problem
        is_first = np.arange(horizon) == problem.lags[:, None]
        first_step_only = np.where(is_first, np.minimum(wanted, self._backoff), 0.0)
        self._accepts(first_step_only)

        blocks = [(0, horizon)]  # Ranges of steps that are still to be tried, the earliest last
        solves_left = _BASE_SOLVES + _SOLVES_PER_HALVING * int(math.log2(horizon))
        bisections_left = _BISECTED_STEPS
        while blocks and solves_left > 0 and not self._is_late:
            start, stop = blocks.pop()
            trial = self._backoff.copy()
            trial[:, start:stop] = wanted[:, start:stop]
            if np.array_equal(trial, self._backoff):
                continue
            solves_left -= 1
            if stop - start < horizon and self._accepts(trial):
                continue
            if stop - start > 1:
                middle = (start + stop) // 2
                blocks += [(middle, stop), (start, middle)]
            elif bisections_left:
                bisections_left -= 1
                self._approach(trial)
        self._most_feasible = np.where(self._backoff < wanted, self._backoff, self._most_feasible)

    def _approach(self, target: Array) -> None:
        """Bisect between the present back-offs, which are feasible, and a `target` that is not."""
        for _ in range(_BISECTIONS):
            middle = (self._backoff + target) / 2
            if not self._accepts(middle):
                target = middle

    def _accepts(self, backoff: Array) -> bool:
        """Solve with `backoff`, and keep the plan if there is one."""
        if np.array_equal(backoff, self._backoff):
            return True
        if self._is_late or not self._schedule.allows_solve():
            self._is_late = True
            return False
        plan = self._solve(backoff, self.plan)
        if plan.solved:
            self.plan = plan
            self._backoff = backoff
        elif self._is_overdue():
            self._is_late = True
        else:
            self.refusal = self.refusal or plan.message or plan.status.value
        return plan.solved

    def _is_overdue(self) -> bool:
        """Whether the time for tightening is up, so that a failed solve says nothing of its back-off."""
        return time.perf_counter() >= self._schedule.due


@jit
def _compare(
    shortfall: Shortfall,
    latitude: Array,
    predicted: Array,
    backoff: Array,
    binding: float,
    tolerances: Array,
    enforced: Mask,
    adjustable: Indices,
    last_judged: Indices,
) -> tuple[Array, Mask, Mask, bool]:
    """The fields of a `_Review`, by the formula above. The first two arguments are as in a `Demand`."""
    rows, horizon = backoff.shape
    steps = len(shortfall.shifts) // rows
    wanted = np.zeros((rows, horizon))
    short = np.zeros((rows, horizon), np.bool_)
    loose = np.zeros((rows, horizon), np.bool_)
    is_content = True
    for entry in adjustable:
        row, step = divmod(entry, steps)
        shift = shortfall.shifts[entry]
        spread = shortfall.spread[entry]
        cushion, excess = latitude[entry % len(latitude)]
        short[row, step] = shift > 0
        if shift > -np.inf:
            needed = shift - predicted[row, step] + cushion * spread + tolerances[row] * short[row, step]
            wanted[row, step] = max(needed, 0.0)
        binds = binding == np.inf or predicted[row, step] + backoff[row, step] >= -binding * spread
        loose[row, step] = binds and wanted[row, step] < backoff[row, step] - excess * spread
        is_content &= not (short[row, step] or loose[row, step])
    # Steps past the last judged one get its back-off, since each will be judged in its turn.
    for row in range(rows):
        for step in range(last_judged[row] + 1, horizon):
            wanted[row, step] = wanted[row, last_judged[row]] if enforced[row, step] else 0.0
    return wanted, short, loose, is_content


@jit
def _may_cross(imposed: Array, backoff: Array, bands: Indices) -> bool:
    """Whether the two back-offs of any band add up to more than its room."""
    for first, second in bands:
        for step in range(backoff.shape[1]):
            if backoff[first, step] + backoff[second, step] > -(imposed[first, step] + imposed[second, step]):
                return True
    return False
