"""Approximate intervals for the mean of one long run, whose steps depend on each other.

The run is cut into blocks that are long enough to pass as independent, and the variance of the total is read from
theirs: the method of batch means. It takes the run to be stationary, and to be much longer than its memory.

Violations are rare and come in bursts, so their count is far from normal. It gets a gamma interval with that
variance, whose upper end allows for one more burst than was seen. With bursts of one step, that is the exact interval
of a Poisson count.
"""

import math
from typing import NamedTuple

import numpy as np
import scipy

from drmpc._shared.types import Array, Mask
from drmpc.risk.statistics.intervals import ApproximateInterval, tail_of

LEAST_STEPS = 200  # Fewer give too few blocks to see whether they depend on each other.
_LEAST_TESTED_BLOCKS = 16
_BY_CHANCE = 2.0  # In standard errors: a correlation between neighbouring blocks that counts as dependence
_SAFETY = 4  # Blocks are this much longer than the longest that showed dependence, since that test is weak.
_CLOSE_CALLS = 0.1  # The share of the steps, nearest to the limit, that show how long a burst would last
# Times the root of the steps: a burst of this length may come without any warning. No data can rule out a longer one.
_UNSEEN_BURST = 0.5


class _Total(NamedTuple):
    """What blocks tell of the sum of a series."""

    variance: float
    blocks: int
    largest_excess: float  # Of a block's sum over its expectation


def block_length(series: Array) -> int:
    """At least the cube root of the steps, and longer than any doubling of that at which blocks are correlated."""
    length = math.ceil(len(series) ** (1 / 3))
    chosen = length
    while len(series) // length >= _LEAST_TESTED_BLOCKS:
        excesses = _excesses(series, length)
        if excesses[1:] @ excesses[:-1] > _BY_CHANCE * (excesses @ excesses) / math.sqrt(len(excesses)):
            chosen = _SAFETY * length
        length *= 2
    return chosen


def mean_by_blocks(series: Array, confidence: float) -> ApproximateInterval:
    """The mean of a series, with Student's interval on its blocks."""
    total = _total(series, block_length(series))
    quantile = scipy.special.stdtrit(total.blocks - 1, 1 - tail_of(confidence))
    centre = float(series.mean())
    half_width = float(quantile * math.sqrt(total.variance) / len(series))
    return ApproximateInterval(centre, centre - half_width, centre + half_width)


def rate_by_blocks(violated: Mask, margins: Array, confidence: float) -> ApproximateInterval:
    """The share of the steps that `violated`. Where few did, their `margins` tell how long a burst would be."""
    steps = len(violated)
    share = float(violated.mean())
    if share > 1 / 2:  # Then the safe steps are the rare ones.
        _, lower, upper = rate_by_blocks(~violated, -margins, confidence)
        return ApproximateInterval(share, 1 - upper, 1 - lower)

    tail = tail_of(confidence)
    count = int(violated.sum())
    bursts = int(np.count_nonzero(np.diff(violated.astype(int), prepend=0) > 0))
    # The margins show a slow drift that is lost in the noise of the violations.
    series = violated.astype(float)
    lengths = {block_length(series), block_length((margins > np.median(margins)).astype(float))}
    totals = [_total(series, length) for length in lengths]
    variance = max(count * (1 - share), *(_with_doubt(total, bursts, tail) for total in totals))
    # The more bursts were seen, the less likely a longer kind has been missed.
    missed = _burst_length(margins) / math.sqrt(1 + bursts)
    unseen = max(1.0, missed, *(total.largest_excess for total in totals))
    lower = _gamma_quantile(count, variance, tail) if count else 0.0
    upper = max(_gamma_quantile(count + unseen, variance + unseen**2, 1 - tail), count)
    return ApproximateInterval(share, lower / steps, min(upper / steps, 1.0))


def _with_doubt(total: _Total, bursts: int, tail: float) -> float:
    """The variance rests on few blocks or bursts, so it is raised as Student's quantile is over the normal one."""
    freedom = min(total.blocks - 1, bursts + 1)
    return total.variance * float(scipy.special.stdtrit(freedom, tail) / scipy.special.ndtri(tail)) ** 2


def _excesses(series: Array, length: int) -> Array:
    """Each block's sum less its expectation. The blocks share out the steps that are left over."""
    starts = np.linspace(0, len(series), len(series) // length, endpoint=False).astype(int)
    return np.add.reduceat(series - series.mean(), starts)


def _total(series: Array, length: int) -> _Total:
    excesses = _excesses(series, length)
    return _Total(len(excesses) * float(excesses.var(ddof=1)), len(excesses), float(excesses.max()))


def _burst_length(margins: Array) -> float:
    """By how much their clustering widens the variance of the close calls."""
    close = (margins > np.quantile(margins, 1 - _CLOSE_CALLS)).astype(float)
    clustering = _total(close, block_length(close)).variance / close.sum() if close.any() else 0.0
    return max(clustering, _UNSEEN_BURST * math.sqrt(len(margins)))


def _gamma_quantile(mean: float, variance: float, level: float) -> float:
    return float(scipy.special.gammaincinv(mean**2 / variance, level) * variance / mean)
