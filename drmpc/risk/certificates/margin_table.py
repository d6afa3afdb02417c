"""Sampled margins as a flat list of entries, one for each constraint and step."""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from drmpc._shared.jit import jit_sums
from drmpc._shared.types import Array, Indices
from drmpc.risk.losses.samples import DIVERGED
from drmpc.risk.sets.base import AmbiguitySet, MarginBounds
from drmpc.risk.statistics.bounds import split


class Summary(NamedTuple):
    """Of each entry. `mean`, `spread` and `top` leave out diverged samples."""

    mean: Array
    spread: Array
    top: Array
    bottom: Array
    violated: Array  # As a share of the samples
    diverged: Array


@jit_sums
def _moments(values: Array) -> Array:
    """The rows of a `Summary`, without `top` and `bottom`."""
    count, out = values.shape[1], np.empty((6, len(values)))
    for entry in range(len(values)):
        row = values[entry]
        origin = row[0] if row[0] < DIVERGED else 0.0  # Makes the spread of equal values exactly 0.
        total, square, violated, diverged = 0.0, 0.0, 0.0, 0.0
        for i in range(count):
            offset = row[i] - origin if row[i] < DIVERGED else 0.0
            total, square = total + offset, square + offset * offset
            violated, diverged = violated + (row[i] > 0), diverged + (not row[i] < DIVERGED)
        kept = max(count - diverged, 1.0)
        out[0, entry] = origin + total / kept
        out[1, entry] = math.sqrt(max(square / kept - (total / kept) ** 2, 0.0))
        out[4, entry], out[5, entry] = violated / count, diverged / count
    return out


@dataclass(frozen=True, eq=False)
class MarginTable:
    values: Array  # (entry, sample); +inf where a rollout diverged
    ends: Array  # (entry, 2): the support
    strides: Indices  # Every so-manyth sample of an entry is independent of the others taken.
    certain: NDArray[np.bool_]  # No shift can move these: their risk is what was observed.

    @cached_property
    def summary(self) -> Summary:
        out = _moments(self.values)
        out[2], out[3] = self.values.max(axis=1), self.values.min(axis=1)
        for entry in np.flatnonzero(out[5]):
            out[2, entry] = self.values[entry].max(where=self.values[entry] < DIVERGED, initial=out[0, entry])
        return Summary(*out)

    @property
    def counts(self) -> Indices:
        """The number of independent samples of each entry."""
        return self.values.shape[1] // self.strides

    def independent(self, stride: int) -> slice:
        return slice(0, self.values.shape[1] // stride * stride, stride)

    def outcomes(self, entry: int) -> Array:
        """The independent samples of what the ambiguity set is on."""
        return np.minimum(self.values[entry, self.independent(self.strides[entry])], DIVERGED)

    def on_outcomes(self, ambiguity: AmbiguitySet) -> AmbiguitySet:
        """The set as it applies to `outcomes`."""
        return ambiguity

    def bounds(
        self, ambiguity: AmbiguitySet, chosen: Indices, shifts: Array, delta: float | None
    ) -> MarginBounds:
        """The risk of the `chosen` entries if their margins were lower by `shifts`."""
        summary, strides, certain = self.summary, self.strides[chosen], self.certain[chosen]
        seen = (summary.top[chosen] > shifts) | (summary.diverged[chosen] > 0)
        bounds = MarginBounds(seen.astype(float), np.full(len(chosen), np.nan))
        for stride in set(strides[~certain].tolist()):
            group = (strides == stride) & ~certain
            found = self._uncertain_bounds(
                ambiguity, chosen[group], self.independent(stride), shifts[group], delta
            )
            bounds.risk[group], bounds.bandwidth[group] = found
        return bounds

    def _uncertain_bounds(
        self, ambiguity: AmbiguitySet, chosen: Indices, samples: slice, shifts: Array, delta: float | None
    ) -> MarginBounds:
        everything = len(chosen) == len(self.values)
        values = self.values[:, samples] if everything else self.values[chosen, samples]
        if self.summary.diverged.any():
            values = np.minimum(values, DIVERGED)
        # The support belongs to the margin, so it does not move down with the samples.
        ends = self.ends[chosen]
        ends[:, 0] += np.minimum(shifts, 0)
        ends[:, 1] += np.maximum(shifts, 0)
        return ambiguity.margin_bounds(values, shifts, ends, delta)

    def floors(self, ambiguity: AmbiguitySet, chosen: Indices, delta: float | None) -> Array:
        """The risk that is left when the limit is far beyond every sample."""
        top, spread = self.summary.top[chosen], self.summary.spread[chosen]
        clearance = 5 * ambiguity.clearance(spread, np.full(len(chosen), 1e-4))
        return self.bounds(ambiguity, chosen, np.maximum(top + clearance, 0), delta).risk

    def joint_risk(self, ambiguity: AmbiguitySet, chosen: Indices, delta: float | None) -> float:
        """The risk that any of the `chosen` is violated, from the largest of their normalised margins."""
        chosen = chosen[~self.certain[chosen] & (self.ends[chosen, 1] > 0)]
        if len(chosen) < 2:  # The caller's figure for a single entry is the joint one.
            return 0.0
        values = self.values[:, self.independent(self.strides[chosen].max())]
        units = np.ones(len(chosen))
        if ambiguity.scale_free:
            # The units are part of the function that is fitted, so the samples that test it have no say.
            fitting = slice(None) if delta is None else split(values.shape[1])[0][:500]
            units = _moments(np.ascontiguousarray(values[:, fitting]))[1, chosen]
        largest, ends = np.full(values.shape[1], -np.inf), np.full(2, -np.inf)
        for entry, unit in zip(chosen, units, strict=True):
            if unit > 0:
                np.maximum(largest, values[entry] * (1 / unit), out=largest)
                np.maximum(ends, self.ends[entry] * (1 / unit), out=ends)
            else:
                largest[values[entry] > 0] = ends[1] = np.inf
        largest = np.where(largest == -np.inf, -1.0, np.clip(largest, -DIVERGED, DIVERGED))
        return ambiguity.margin_bounds(largest[None], np.zeros(1), ends[None], delta).risk[0]
