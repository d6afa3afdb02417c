"""Confidence intervals over independent episodes. Steps within an episode may depend on each other."""

from typing import NamedTuple

import numpy as np

from drmpc._shared.checks import probability
from drmpc._shared.types import Array

# A bet stakes this share of the most that it could. The boldest decides when nothing was seen.
_BETS = np.concatenate([[1 - 1e-9], 0.6 ** np.arange(1, 13)])
_PRIOR = np.concatenate([[0.6], np.full(12, 0.4 / 12)])
_BISECTIONS = 40


class Interval(NamedTuple):
    """An estimate with the ends of its two-sided confidence interval."""

    value: float
    lower: float
    upper: float


def event_rate(happened: np.ndarray, confidence: float) -> Interval:
    """The share of episodes with an event, with the exact interval of Clopper and Pearson."""
    from scipy.special import betaincinv

    tail, count, total = (1 - probability("confidence", confidence)) / 2, int(happened.sum()), len(happened)
    lower = betaincinv(count, total - count + 1, tail) if count else 0.0
    upper = betaincinv(count + 1, total - count, 1 - tail) if count < total else 1.0
    return Interval(count / total, float(lower), float(upper))


def mean_share(shares: Array, confidence: float) -> Interval:
    """The mean of one number in [0, 1] per episode. The interval holds for any distribution and any count.

    If the mean is m, then Π(1 + λ (share / m − 1)) has expectation 1 for each λ in [0, 1], and so has a mixture
    over λ. By Markov's inequality, an m under which that mixture reaches 2 / (1 − confidence) is too low.
    """
    tail = (1 - probability("confidence", confidence)) / 2
    values, counts = np.unique(shares, return_counts=True)
    return Interval(float(shares.mean()), _least(values, counts, tail), 1 - _least(1 - values, counts, tail))


def _least(values: Array, counts: np.ndarray, tail: float) -> float:
    low, high = 0.0, float(values @ counts / counts.sum())
    for _ in range(_BISECTIONS if high else 0):
        middle = (low + high) / 2
        wealth = np.log1p(_BETS[:, None] * (values / middle - 1)) @ counts
        refuted = np.logaddexp.reduce(wealth + np.log(_PRIOR)) >= -np.log(tail)
        low, high = (middle, high) if refuted else (low, middle)
    return low


def mean(values: Array, confidence: float) -> Interval:
    """The mean of the finite values, with Student's interval."""
    from scipy.special import stdtrit

    tail, values = (1 - probability("confidence", confidence)) / 2, values[np.isfinite(values)]
    if len(values) < 2:
        return Interval(float(values[0]) if len(values) else np.nan, np.nan, np.nan)
    with np.errstate(over="ignore", invalid="ignore"):
        centre = float(values.mean())
        half = float(stdtrit(len(values) - 1, 1 - tail) * values.std(ddof=1) / np.sqrt(len(values)))
    return Interval(centre, centre - half, centre + half)
