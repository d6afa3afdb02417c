"""The statistics of sampled margins that every certificate needs, from one pass over them."""

import math
from typing import NamedTuple

import numpy as np

from drmpc._shared.jit import helper, helper_inline, jit
from drmpc._shared.lanes import LANES, Lanes, if_above, larger, largest, load, spread, total
from drmpc._shared.types import Array
from drmpc.risk.losses.samples import DIVERGED

_PLACES = np.arange(float(LANES))


class Summary(NamedTuple):
    """Statistics of each entry, over all its samples.

    Attributes:
        mean: The mean of the margins that did not diverge.
        spread: Their standard deviation.
        top: The largest of them.
        bottom: The least margin.
        violated: The share of samples above 0, with those that diverged.
        diverged: The share of samples that diverged.
    """

    mean: Array
    spread: Array
    top: Array
    bottom: Array
    violated: Array
    diverged: Array


def summarise(values: Array) -> Summary:
    """Of (entry, sample) `values`."""
    return Summary(*_summarise(np.require(values, float, ["C", "W"])))  # Other kinds would be compiled for.


@jit
def _summarise(values: Array) -> Array:
    out = np.empty((6, len(values)))
    for entry in range(len(values)):
        found = statistics(values[entry])
        for field in range(len(found)):
            out[field, entry] = found[field]
    return out


@helper
def statistics(margins: Array) -> tuple[float, float, float, float, float, float]:
    """The fields of a `Summary`, for the contiguous `margins` of one entry."""
    count = len(margins)
    origin = 0.0  # One of the margins, which makes the spread of equal ones exactly 0
    for i in range(count):
        if margins[i] < DIVERGED:
            origin = margins[i]
            break
    limit = spread(DIVERGED)
    sums = spread(0.0)
    squares = spread(0.0)
    tops = spread(-np.inf)
    bottoms = spread(np.inf)
    violations = spread(0.0)
    survivors = spread(0.0)
    for start in range(0, count, LANES):
        lanes = _padded(margins, start)
        offsets = if_above(limit, lanes, lanes - origin, 0.0)
        sums += offsets
        squares += offsets * offsets
        tops = larger(if_above(limit, lanes, lanes, -np.inf), tops)
        bottoms = if_above(bottoms, lanes, lanes, bottoms)
        violations += if_above(lanes, 0.0, 1.0, 0.0)
        survivors += if_above(limit, lanes, 1.0, 0.0)

    kept = total(survivors)
    offset = total(sums) / max(kept, 1.0)
    deviation = math.sqrt(max(total(squares) / max(kept, 1.0) - offset**2, 0.0))
    top = largest(tops) if kept else origin
    bottom = -largest(-1.0 * bottoms)
    return origin + offset, deviation, top, bottom, total(violations) / count, (count - kept) / count


@helper_inline
def _padded(margins: Array, start: int) -> Lanes:
    """The lanes from `start` on. Those past the end are NaN, which fails every comparison."""
    left = len(margins) - start
    if left >= LANES:
        return load(margins, start)
    return if_above(spread(float(left)), load(_PLACES, 0), load(margins, start, left), np.nan)
