"""Two-sided confidence intervals over independent episodes. Steps within an episode may depend on each other."""

from typing import NamedTuple

import numpy as np
import scipy

from drmpc._shared.checks import probability
from drmpc._shared.types import Array, Mask
from drmpc.risk.statistics.bounds import binomial_bound, mixed_betting_lower_bound


class Interval(NamedTuple):
    """An estimate with the ends of its two-sided confidence interval.

    Attributes:
        value: The estimate, a mean over episodes.
        lower: The lower end, or NaN if there are too few episodes for one.
        upper: The upper end, likewise.

    Example:
        >>> value, lower, upper = dr.Interval(0.03, 0.01, 0.06)
        >>> upper <= 0.05
        False
    """

    value: float
    lower: float
    upper: float

    @property
    def is_approximate(self) -> bool:
        """Whether it comes from the blocks of a long run, and not from independent episodes. It proves nothing."""
        return False


class ApproximateInterval(Interval):
    """An `Interval` by blocks."""

    __slots__ = ()

    @property
    def is_approximate(self) -> bool:
        return True


def event_rate(happened: Mask, confidence: float) -> Interval:
    """The share of episodes with an event, with the exact interval of Clopper and Pearson."""
    tail = tail_of(confidence)
    events = int(happened.sum())
    total = len(happened)
    lower = 1 - binomial_bound(total - events, total, tail)
    upper = binomial_bound(events, total, tail)
    return Interval(events / total, float(lower), float(upper))


def mean_share(shares: Array, confidence: float) -> Interval:
    """The mean of one number in [0, 1] per episode. The interval holds for any distribution and any count."""
    tail = tail_of(confidence)
    total = len(shares)
    values, counts = np.unique(np.asarray(shares, dtype=float), return_counts=True)
    weights = counts / total
    lower = mixed_betting_lower_bound(values, weights, total, tail)
    upper = 1 - mixed_betting_lower_bound(1 - values, weights, total, tail)
    return Interval(float(shares.mean()), lower, upper)


def mean(values: Array, confidence: float) -> Interval:
    """The mean of the finite values, with Student's interval."""
    tail = tail_of(confidence)
    finite = values[np.isfinite(values)]
    if len(finite) == 0:
        return Interval(np.nan, np.nan, np.nan)
    if len(finite) == 1:
        return Interval(float(finite[0]), np.nan, np.nan)
    quantile = scipy.special.stdtrit(len(finite) - 1, 1 - tail)
    with np.errstate(over="ignore", invalid="ignore"):
        centre = float(finite.mean())
        half_width = float(quantile * finite.std(ddof=1) / np.sqrt(len(finite)))
    return Interval(centre, centre - half_width, centre + half_width)


def tail_of(confidence: float) -> float:
    """The chance that each end may have of missing the truth."""
    return (1 - probability("confidence", confidence)) / 2
