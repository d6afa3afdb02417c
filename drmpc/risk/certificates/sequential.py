"""Bounds from as many samples as it takes, which stream through in chunks.

A first table bounds every entry. Those that it leaves undecided are looked at again after n₁ < n₂ < … further
samples, and these sizes are fixed beforehand. All looks at an entry hold together: a count has a share of δ for
each, and a bet with a fixed stake holds at all times by Ville's inequality. So one may stop at will, by the clock
too, and keep the least of the bounds.

Nothing is stored but a count of violations, or the tally of a witness that was fitted on the first table.
"""

import itertools
import math
import time
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache

import numpy as np

from drmpc._shared.types import Array, Indices, Mask
from drmpc.risk.certificates.evidence import Figures
from drmpc.risk.certificates.margin_table import ONLY_ENTRY, Inflation, MarginTable, is_counted
from drmpc.risk.certificates.requirement import Requirement
from drmpc.risk.losses.losses import Violation
from drmpc.risk.losses.regions import Box
from drmpc.risk.sets.base import AmbiguitySet
from drmpc.risk.sets.witness import BinnedFunction, Tally
from drmpc.risk.statistics.bounds import binomial_bound

MOST_FITTED = 2_000  # A witness from more samples saves about 0.01 standard deviations of back-off.
_HOPE = 0.6  # The truth may well lie under an estimate by this share of the bound's excess over it.
_BINS = 4_096  # Of a witness's values. Spreading each over two bins adds next to nothing to their variance.


HasTime = Callable[[float], bool]  # Whether so many seconds are left


def unlimited(seconds: float) -> bool:
    """The `HasTime` where there is no time limit."""
    return True


@dataclass(frozen=True)
class Looks:
    """When the bounds are computed again.

    Attributes:
        sizes: The samples in all that follow the first table, at each look.
        chunk: The most that are in memory at once.
        first_share: The part of δ for the first table. With none it decides nothing, and all samples are drawn.
    """

    sizes: tuple[int, ...]
    chunk: int
    first_share: float

    @property
    def are_optional(self) -> bool:
        """Whether an entry leaves once it is decided."""
        return self.first_share > 0


def can_stream(requirement: Requirement) -> bool:
    """Whether counts or witnesses give the bounds. A witness covers a set on the margin only."""
    if requirement.confidence is None:
        return False
    if requirement.space == "draws":
        return is_counted(requirement.ambiguity, on_draws=True)
    return requirement.space == "margin"


class _Test(ABC):
    """The running bound on one entry."""

    bandwidth = math.nan
    needs_support = True

    @abstractmethod
    def add(self, margins: Array) -> None:
        """Take in further samples."""

    @abstractmethod
    def bound(self, delta: float, sizes: tuple[int, ...]) -> float:
        """The worst probability of a violation, at one of the looks that have these `sizes` and `delta` in all."""

    @abstractmethod
    def estimate(self) -> float:
        """The same without sampling error. No proof rests on it."""


class _Count(_Test):
    def __init__(self, margins: Array, inflate: Inflation | None) -> None:
        """Without `inflate`, the support keeps every shift under the limit."""
        self._inflate: Inflation = inflate or np.asarray
        self.needs_support = inflate is None
        self._violations = 0
        self._size = 0
        self.add(margins)

    def add(self, margins: Array) -> None:
        self._violations += int(np.count_nonzero(margins > 0))
        self._size += len(margins)

    def bound(self, delta: float, sizes: tuple[int, ...]) -> float:
        return float(self._inflate(binomial_bound(self._violations, self._size, delta / len(sizes))))

    def estimate(self) -> float:
        return float(self._inflate(np.array(self._violations / self._size)))


class _WitnessTest(_Test):
    def __init__(self, margins: Array, ambiguity: AmbiguitySet, ends: Array) -> None:
        points = margins[:MOST_FITTED, None]
        self._witness, fitted = ambiguity.fit_witness(points, *_violation_on(*ends.tolist()))
        self.bandwidth = fitted.line_bandwidth
        self._tally: Tally | None = None

    def add(self, margins: Array) -> None:
        tally = self._witness.tally(margins[:, None])
        if not isinstance(self._witness.function, BinnedFunction):
            tally = _binned(tally, self._witness.ceiling)
        earlier = self._tally
        if earlier is not None and np.array_equal(earlier.values, tally.values):
            size = earlier.size + tally.size
            tally = Tally(
                tally.values, (earlier.size * earlier.weights + tally.size * tally.weights) / size, size
            )
        elif earlier is not None:
            tally = earlier.joined(tally)
        self._tally = tally

    def bound(self, delta: float, sizes: tuple[int, ...]) -> float:
        assert self._tally is not None
        return self._witness.bound(self._tally, delta, planned=sizes[len(sizes) // 3])

    def estimate(self) -> float:
        tally = self._tally or self._witness.fitted
        return float(tally.values @ tally.weights) + self._witness.price


@lru_cache
def _violation_on(lower: float, upper: float) -> tuple[Violation, Box]:
    """Building these takes as long as fitting a witness does."""
    support = Box(lower, upper)
    return Violation.above(0.0, support), support


def _binned(tally: Tally, ceiling: float) -> Tally:
    """Each value spread over two nodes with its mean. The logarithm is concave, so betting on them is cautious."""
    ceiling = max(ceiling, 1.0)
    positions = np.clip(tally.values / ceiling, 0, 1) * _BINS
    below = np.minimum(positions.astype(np.int64), _BINS - 1)
    upper_part = (positions - below) * tally.weights
    weights = np.bincount(below, tally.weights - upper_part, _BINS + 1)
    weights += np.bincount(below + 1, upper_part, _BINS + 1)
    return Tally(np.linspace(0, ceiling, _BINS + 1), weights.astype(float), tally.size)


class _Running:
    """The figures of the `chosen` entries of a stream of tables. Arrays are over those entries."""

    def __init__(
        self,
        first: MarginTable,
        ambiguity: AmbiguitySet,
        chosen: Indices,
        allowed: Array,
        looks: Looks,
        delta: float,
    ) -> None:
        self._chosen = chosen
        self._allowed = allowed
        self._looks = looks
        self._ends = first.ends
        self._delta = (1 - looks.first_share) * delta
        self.figures = Figures.of(first, ambiguity, chosen, (looks.first_share or 1.0) * delta)

        pursued: Mask = ~first.certain[chosen]
        if looks.are_optional:
            pursued &= self.figures.risk > allowed
            pursued &= self._is_within_reach(self.figures.empirical, self.figures.risk, self.figures.counts)
        else:
            self.figures.risk[pursued] = 1.0
        self.tests = {
            place: _test(first, ambiguity, chosen[place]) for place in np.flatnonzero(pursued).tolist()
        }
        self._drop_decided()

    def add(self, chunk: MarginTable) -> None:
        figures = self.figures
        size = chunk.values.shape[1]
        for place, test in list(self.tests.items()):
            entry = self._chosen[place]
            if test.needs_support and _is_wider(chunk.ends[entry], self._ends[entry]):
                figures.risk[place] = 1.0  # What was proven rests on a support that these samples refute.
                del self.tests[place]
                continue
            test.add(chunk.outcomes(entry))
            figures.counts[place] += size
            change = chunk.summary.violated[entry] - figures.empirical[place]
            figures.empirical[place] += change * size / figures.counts[place]
            figures.overshoot[place] = max(figures.overshoot[place], chunk.overshoot[entry])

    def look(self) -> None:
        figures = self.figures
        for place, test in self.tests.items():
            bound = test.bound(self._delta, self._looks.sizes)
            if bound <= figures.risk[place]:
                figures.risk[place] = bound
                figures.bandwidth[place] = test.bandwidth
        np.maximum(figures.risk, figures.empirical, out=figures.risk)
        self._drop_decided()

    def _drop_decided(self) -> None:
        if not self._looks.are_optional or not self.tests:
            return
        estimates = self.figures.risk.copy()
        estimates[list(self.tests)] = [test.estimate() for test in self.tests.values()]
        is_open = self.figures.risk > self._allowed
        is_open &= self._is_within_reach(estimates, self.figures.risk, self.figures.counts)
        self.tests = {place: test for place, test in self.tests.items() if is_open[place]}

    def _is_within_reach(self, estimates: Array, bounds: Array, counts: Indices) -> Mask:
        """Whether the last look could pass. The bound's excess over the estimate falls at least as 1/√n."""
        excess = np.maximum(bounds - estimates, 0)
        return estimates + excess * (np.sqrt(counts / self._looks.sizes[-1]) - _HOPE) <= self._allowed


def _is_wider(ends: Array, known: Array) -> bool:
    return bool(ends[0] < known[0] or ends[1] > known[1])


def _test(first: MarginTable, ambiguity: AmbiguitySet, entry: int) -> _Test:
    margins = first.outcomes(entry)
    if first.ends[entry, 1] <= 0:  # No shift passes the support, but a rollout that was not sampled might.
        return _Count(margins, None)
    inflate = first.inflation(ambiguity, entry)
    if inflate is not None:
        return _Count(margins, inflate)
    return _WitnessTest(margins, ambiguity, first.ends[entry])


def sequential_figures(
    first: MarginTable,
    more: Callable[[int, int], MarginTable],
    ambiguity: AmbiguitySet,
    chosen: Indices,
    allowed: Array,
    looks: Looks,
    delta: float,
    joint: tuple[Indices, float] | None = None,
    has_time: HasTime = unlimited,
    seconds_each: float = 0.0,
) -> Figures:
    """The figures of some entries, each of which holds with probability 1 − `delta`.

    Args:
        first: The first table.
        more: From a chunk's number and size to a table of so many new samples.
        ambiguity: The set of a requirement that `can_stream`.
        chosen: The entries.
        allowed: The risk that decides each.
        looks: When to look again.
        delta: The probability with which a figure may be false.
        joint: The entries whose largest margin is bounded too, and the risk that decides that.
        has_time: Whether so many seconds are left. A look that would take longer is given up, and ends the drawing.
        seconds_each: What a sample is expected to take, until a chunk has shown it.
    """
    own = _Running(first, ambiguity, chosen, allowed, looks, delta)
    joined, allowed_joint = joint or (chosen[:0], 1.0)
    joined = joined[~first.certain[joined]]
    largest = None
    if len(joined) > 1:
        units = first.units(ambiguity, joined, delta)
        largest = _Running(
            first.largest(joined, units), ambiguity, ONLY_ENTRY, np.array([allowed_joint]), looks, delta
        )

    streams = [own] if largest is None else [own, largest]
    chunks = (
        (start, min(start + looks.chunk, size), size)
        for drawn, size in itertools.pairwise((0, *looks.sizes))
        for start in range(drawn, size, looks.chunk)
    )
    for number, (start, stop, size) in enumerate(chunks, start=1):
        if not any(stream.tests for stream in streams) or not has_time((size - start) * seconds_each):
            break
        began = time.perf_counter()
        chunk = more(number, stop - start)
        own.add(chunk)
        if largest is not None and largest.tests:
            largest.add(chunk.largest(joined, units))
        if 2 * (stop - start) >= min(looks.chunk, looks.sizes[0]):  # A small remainder is mostly overhead.
            seconds_each = (time.perf_counter() - began) / (stop - start)
        if stop == size:
            for stream in streams:
                stream.look()
    # An unfinished look may have seen more violations than a bound allows.
    np.maximum(own.figures.risk, own.figures.empirical, out=own.figures.risk)
    if joint is None:
        return own.figures
    return own.figures._replace(joint=0.0 if largest is None else float(largest.figures.risk[0]))
