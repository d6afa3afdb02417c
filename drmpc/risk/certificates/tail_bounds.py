"""Bounds on R(s), the worst probability that a sampled quantity g exceeds s, which hold for all s at once.

So they also hold for an s that was chosen with the samples in hand. R never rises with s, and two statements
share the δ of an entry:

- The band. R is bounded at each of a fixed number of levels, each with an equal part of the band's δ. Between
  two levels the lower one's bound holds.
- The quantile: a level q with R(q) ≤ α, the allowed risk. It is one test, and so far sharper than the band.

Where the worst case is a rising function of the probability at the centre, the levels are order statistics: the
probability beyond the (k + 1)-th largest of n samples is under Clopper–Pearson's bound for k violations. For other
sets, a third of the samples choose the levels and fit a witness for each, and the others test it. The quantile
then tests a ladder of levels from the top down to the first failure. To end too low, the first level under the
true quantile must pass, and that is one test.
"""

import math
import time
from abc import ABC, abstractmethod
from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from drmpc._shared.jit import jit
from drmpc._shared.types import Array, Indices
from drmpc.risk.certificates.evidence import Figures
from drmpc.risk.certificates.margin_table import Inflation, aim_above, far_clearance, is_counted
from drmpc.risk.certificates.requirement import Requirement
from drmpc.risk.certificates.sequential import MOST_FITTED, HasTime, can_stream, unlimited
from drmpc.risk.losses.losses import Violation
from drmpc.risk.losses.regions import Box, Polytope
from drmpc.risk.sets.base import AmbiguitySet
from drmpc.risk.sets.witness import BinnedFunction, FittedWitness
from drmpc.risk.statistics.bounds import binomial_bound

LEVELS = 128  # Of the band. At 5%, neighbours are a third of a point apart.
_QUANTILE_SHARE = 0.8  # Of an entry's δ. The band has the rest.

# For a witness, some levels are quantiles of the samples, some lie beyond them, and the others are evenly spaced.
_QUANTILE_LEVELS = 80
_FAR_LEVELS = 12
_NEAREST = 1 / 16  # Of the set's clearance: the first level beyond the samples
_TINY = 1e-9  # Of the size of the samples: stands for a spread of 0
_TESTED_PER_FITTED = 40  # A fit then takes about as long as its test, and errs no more.
_MOST_UNBINNED = 50_000  # Samples that test a witness which takes a value for each
# In standard errors from the predicted quantile. The prediction errs by under two of them.
_LADDER = np.array([8, 5, 3.5, 2.5, 1.6, 0.8, 0, -0.8, -1.6, -2.5, -3.5, -5])
_WHOLE_LINE = Box()


def has_tail_bounds(requirement: Requirement) -> bool:
    """Whether a bound on g − s can be read from one on g."""
    ambiguity = requirement.ambiguity
    is_count = is_counted(ambiguity, on_draws=requirement.space == "draws")
    return can_stream(requirement) and (is_count or ambiguity.follows_offsets)


@dataclass(frozen=True)
class TailTask:
    """What is to be proven of one entry.

    Attributes:
        allowed: α.
        delta: The probability with which any of its bounds may be false.
        kept: The most samples that the band keeps.
        unlike: The probability with which the real margin is something other than g.
    """

    allowed: float
    delta: float
    kept: int
    unlike: float = 0.0

    @property
    def level_delta(self) -> float:
        return (1 - _QUANTILE_SHARE) * self.delta / LEVELS


class Tail(ABC):
    """The bounds of one entry.

    Attributes:
        levels: Those of the band, rising.
        ordered: The samples of the band, rising.
        quantile: q, or +inf if no level passed.
        floor: What the quantile's test leaves at the highest level. It is advice, and proves nothing.
        bandwidth: That of the set's kernel; NaN where it has no single one.
        size: The samples in all.
    """

    levels: Array
    ordered: Array
    quantile: float
    floor: float
    size: int
    bandwidth = math.nan

    def __init__(self, task: TailTask) -> None:
        self.task = task

    @abstractmethod
    def risk(self, rung: int) -> float:
        """The band's bound at `levels[rung]`."""


class CountedTail(Tail):
    """For a set with an `inflate`. The `samples` must be independent."""

    def __init__(self, samples: Array, inflate: Inflation, task: TailTask) -> None:
        super().__init__(task)
        self._inflate = inflate
        self.size = len(samples)
        self.ordered = np.sort(samples[: task.kept])
        self._above = (len(self.ordered) * _tail_shares(LEVELS)).astype(np.int64)
        self.levels = self.ordered[-1 - self._above]

        def fails(above: int) -> bool:
            return self._bound(above, self.size, _QUANTILE_SHARE * task.delta) > task.allowed

        self.floor = self._bound(0, self.size, _QUANTILE_SHARE * task.delta)
        rank = self.size - bisect_left(range(math.ceil(task.allowed * self.size) + 1), True, key=fails)
        self.quantile = float(np.partition(samples, rank)[rank]) if rank < self.size else math.inf

    def risk(self, rung: int) -> float:
        return self._bound(self._above[rung], len(self.ordered), self.task.level_delta)

    def _bound(self, above: int, size: int, delta: float) -> float:
        return float(self._inflate(np.minimum(binomial_bound(above, size, delta) + self.task.unlike, 1.0)))


class WitnessedTail(Tail):
    """For any set on the margin. The `samples` must be independent, and in an order that says nothing of them."""

    def __init__(self, samples: Array, ambiguity: AmbiguitySet, task: TailTask) -> None:
        super().__init__(task)
        self._ambiguity = ambiguity
        tuning, testing = np.split(samples, [len(samples) // 3])
        witness = self._fit_on(tuning[:MOST_FITTED])
        if not isinstance(witness.function, BinnedFunction):
            tuning = tuning[: _MOST_UNBINNED // 2]
            testing = testing[:_MOST_UNBINNED]
        elif len(testing) // _TESTED_PER_FITTED > MOST_FITTED:
            witness = self._fit_on(tuning[: len(testing) // _TESTED_PER_FITTED])
        self.size = len(tuning) + len(testing)
        self.ordered = np.sort(testing[: task.kept])

        delta = _QUANTILE_SHARE * task.delta
        self.floor = self._tested(witness, self.ordered, len(testing), delta)
        self.quantile = math.inf
        for level in self._ladder(tuning, len(testing), delta):
            if self._bound(level, testing, len(testing), delta) > task.allowed:
                break
            self.quantile = level

    def risk(self, rung: int) -> float:
        return self._bound(self.levels[rung], self.ordered, len(self.ordered), self.task.level_delta)

    def _fit_on(self, samples: Array) -> FittedWitness:
        """Let these samples fix the levels and every witness. Returns that of the highest level."""
        self._fitting = np.sort(samples)[:, None]
        self.levels = _witness_levels(self._fitting[:, 0], self._ambiguity, self.task.allowed)
        witness, fitted = self._fit(self.levels[-1])
        self.bandwidth = fitted.line_bandwidth
        return witness

    def _fit(self, level: float) -> tuple[FittedWitness, AmbiguitySet]:
        return self._ambiguity.fit_witness(self._fitting, Violation(Polytope([[1.0]], [level])), _WHOLE_LINE)

    def _bound(self, level: float, samples: Array, size: int, delta: float) -> float:
        witness, _ = self._fit(level)
        return self._tested(witness, samples, size, delta)

    def _tested(self, witness: FittedWitness, samples: Array, size: int, delta: float) -> float:
        """With a `size` other than that of the `samples`, it is only a prediction."""
        tally = witness.tally(samples[:, None])._replace(size=size)
        return min(witness.bound(tally, delta, planned=size) + self.task.unlike * witness.ceiling, 1.0)

    def _ladder(self, tuning: Array, size: int, delta: float) -> list[float]:
        """Falling levels around that at which the `tuning` samples predict that a test on `size` others passes."""
        allowed = self.task.allowed
        predicted: dict[int, float] = {}

        def passes(rung: int) -> bool:
            predicted[rung] = self._bound(self.levels[rung], tuning, size, delta)
            return predicted[rung] <= allowed

        # No set lets a level pass that twice the allowed share of the samples exceed.
        lowest = np.searchsorted(
            self.levels, self._fitting[-1 - int(min(2 * allowed, 0.9) * len(self._fitting)), 0]
        )
        high = bisect_left(range(LEVELS), True, lo=int(lowest), key=passes)
        low = high - 1
        if high == LEVELS or low not in predicted:
            return list(self.levels[::-1])  # The prediction crosses nowhere, so the band's levels serve.
        length_per_risk = (self.levels[high] - self.levels[low]) / (predicted[low] - predicted[high])
        crossing = self.levels[low] + (predicted[low] - allowed) * length_per_risk
        standard_error = min(math.sqrt(allowed / size) * length_per_risk, self._fitting.std() / 2)
        return list(crossing + standard_error * _LADDER)


def _tail_shares(count: int) -> Array:
    """Falling from nearly 1 to 0. They are evenly spaced in their own standard errors."""
    return (np.arange(count)[::-1] / count) ** 2


def _witness_levels(ordered: Array, ambiguity: AmbiguitySet, allowed: float) -> Array:
    quantiles = ordered[-1 - (len(ordered) * _tail_shares(_QUANTILE_LEVELS)).astype(np.int64)]
    top = ordered[-1]
    even = np.linspace(np.median(ordered), top, LEVELS - _QUANTILE_LEVELS - _FAR_LEVELS, endpoint=False)
    spread = np.array([max(ordered.std(), _TINY * (1 + abs(top)))])
    nearest = _NEAREST * ambiguity.clearance(spread, np.array([allowed]))[0]
    beyond = np.geomspace(nearest, max(far_clearance(ambiguity, spread)[0], nearest), _FAR_LEVELS)
    return np.sort(np.concatenate([quantiles, even, top + beyond]))


class TailBounds:
    """The tails of several entries, in arrays. The band's bounds are computed as they are asked for.

    Attributes:
        floors: The risk that no level removes.
        least_delta: The least δ at which a quantile was tested.
        quantiles: The q of each entry.
        needed: The least level at which the risk is allowed, or else is near the floor.
    """

    def __init__(self, tails: Sequence[Tail]) -> None:
        self._tails = tails
        self._levels = np.array([tail.levels for tail in tails]).reshape(len(tails), LEVELS)
        self._ordered = np.concatenate([np.empty(0), *(tail.ordered for tail in tails)])
        self._starts = np.cumsum([0, *(len(tail.ordered) for tail in tails)])
        for tail, start in zip(tails, self._starts, strict=False):
            tail.ordered = self._ordered[start : start + len(tail.ordered)]  # One copy will do.
        self.quantiles = np.array([tail.quantile for tail in tails])
        self._allowed = np.array([tail.task.allowed for tail in tails])
        self._bandwidths = np.array([tail.bandwidth for tail in tails])
        self._sizes = np.array([tail.size for tail in tails], np.int64)
        # The last column is for an s under every level. A cell depends on its place alone, so threads can share it.
        self._band = np.full((len(tails), LEVELS + 1), np.nan)
        self._band[:, -1] = 1.0

        self.least_delta = _QUANTILE_SHARE * min(tail.task.delta for tail in tails)
        floors = np.array([tail.floor for tail in tails])
        self.floors = np.minimum(floors, np.where(self.quantiles < np.inf, self._allowed, 1.0))
        self.needed = np.array([self._needed(entry) for entry in range(len(tails))])
        began = time.thread_time()
        tails[0].risk(LEVELS // 2)
        self._seconds_each = time.thread_time() - began  # Of a bound of the band

    def figures(self, limits: Array, has_time: HasTime = unlimited) -> Figures:
        """Those of each entry's margin g − s, where `limits` has each s.

        Once `has_time` says no, a bound that is not yet computed gives way to the best one at a lower level.
        """
        rungs, empirical, overshoot = _look_up(self._levels, self._ordered, self._starts, limits)
        risk = self._band[np.arange(len(rungs)), rungs]
        missing = np.flatnonzero(np.isnan(risk)).tolist()[::-1]
        while missing and has_time(self._seconds_each):
            entry = missing.pop()
            risk[entry] = self._risk(entry, rungs[entry])
        if missing:
            is_lower = np.arange(LEVELS + 1) < rungs[missing, None]
            risk[missing] = np.fmin.reduce(self._band[missing], axis=1, where=is_lower, initial=1.0)
        risk = np.maximum(risk, empirical)
        # The quantile rests on more samples than `empirical` does, so it may well be under that share.
        np.minimum(risk, self._allowed, out=risk, where=limits >= self.quantiles)
        empirical = np.minimum(empirical, risk)
        return Figures(risk, self._bandwidths, empirical, overshoot, self._sizes)

    def _risk(self, entry: int, rung: int) -> float:
        if np.isnan(self._band[entry, rung]):
            self._band[entry, rung] = self._tails[entry].risk(rung)
        return float(self._band[entry, rung])

    def _needed(self, entry: int) -> float:
        if self.quantiles[entry] < np.inf:
            return float(self.quantiles[entry])
        least = self._risk(entry, LEVELS - 1)
        aim = self._allowed[entry]
        if least > aim:
            aim = aim_above(np.array(least), aim)
        rung = bisect_left(range(LEVELS - 1), True, key=lambda rung: self._risk(entry, rung) <= aim)
        return float(self._levels[entry, rung])


@jit
def _look_up(levels: Array, ordered: Array, starts: Indices, limits: Array) -> tuple[Indices, Array, Array]:
    """For each entry: its last level at or under the limit, or −1; the share of samples above; and their excess."""
    rungs = np.empty(len(limits), np.int64)
    shares = np.empty(len(limits))
    overshoots = np.empty(len(limits))
    for entry in range(len(limits)):
        samples = ordered[starts[entry] : starts[entry + 1]]
        rungs[entry] = np.searchsorted(levels[entry], limits[entry], side="right") - 1
        shares[entry] = 1 - np.searchsorted(samples, limits[entry], side="right") / len(samples)
        overshoots[entry] = max(samples[-1] - limits[entry], 0.0)
    return rungs, shares, overshoots
