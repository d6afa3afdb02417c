"""One-sided confidence bounds on a probability or a mean, and the split of the samples that they need.

The bounds on a mean come from betting. If m is the true mean and no factor can be negative, the wealth

    W(m) = Π (1 + stake · (m − value))

has expectation 1. By Markov's inequality it reaches 1/delta with probability at most delta, and so does a
mixture of wealths over several stakes. So an m at which it does is refuted. A positive stake refutes means that
are too high, and a negative one means that are too low.
"""

import math
from functools import lru_cache

import numpy as np
import scipy
from numpy.typing import ArrayLike

from drmpc._shared.jit import helper
from drmpc._shared.types import Array, Indices

_SPLIT_SEED = 20200414
_FITTING_PART = 3  # One sample in this many fits the dual function.
_SMALL_SPLIT = 100_000  # Of larger splits only the latest is kept, for their memory.
_SLACK_SCALE = 0.5  # The sampling error of a mean embedding is of the order 1/√n.

_UNSEEN_VARIANCE = 0.5  # Over the number of samples: allows for a rare value that has not been seen yet.
_STAKE_DAMPING = 0.4  # The best stake for normal values is too bold for skewed ones.
_BOLDEST_STAKE = 0.9  # The share of the wealth that one value at the ceiling may cost.

_MOST_NEWTON_STEPS = 100
_OVERSHOOT = 1.01  # Of Newton's step, so that the search ends on the safe side.
_LEAST_STEP = 1e-9

# The mixture's bets, as shares of the most that could be staked. The boldest decides when nothing was seen.
_BETS = np.concatenate([[1 - 1e-9], 0.6 ** np.arange(1, 13)])
_BET_WEIGHTS = np.concatenate([[0.6], np.full(12, 0.4 / 12)])
_BISECTIONS = 40  # Twelve digits


def split(count: int) -> tuple[Indices, Indices]:
    """Rows that fit the dual function, and rows that test it. A shuffle keeps sorted input unbiased."""
    return _small_split(count) if count <= _SMALL_SPLIT else _large_split(count)


def _shuffled_split(count: int) -> tuple[Indices, Indices]:
    order = np.random.default_rng(_SPLIT_SEED).permutation(count)
    fitting = np.zeros(count, bool)
    fitting[order[: max(count // _FITTING_PART, 1)]] = True
    return np.flatnonzero(fitting), np.flatnonzero(~fitting)


_small_split = lru_cache(maxsize=32)(_shuffled_split)
_large_split = lru_cache(maxsize=1)(_shuffled_split)


def fitting_slack(count: int) -> float:
    """What is added to the radius while fitting on `count` samples, so that the function generalises."""
    return _SLACK_SCALE / math.sqrt(count)


def binomial_bound(violations: ArrayLike, count: int | Indices, delta: float) -> Array:
    """The Clopper–Pearson bound: the probability at which so few of `count` trials violate with chance `delta`."""
    seen = np.asarray(violations, dtype=float)
    return np.where(
        seen < count, scipy.special.betainccinv(seen + 1, np.maximum(count - seen, 1), delta), 1.0
    )


@helper
def choose_stake(
    values: Array, weights: Array, fitted: int, tested: int, ceiling: float, delta: float
) -> float:
    """The stake for `betting_bound` on `tested` values up to `ceiling`, from the `fitted` samples alone.

    For normal values the best stake is √(2 log(1/delta) / (tested · variance)).
    """
    mean = 0.0
    square = 0.0
    for i in range(len(values)):
        mean += weights[i] * values[i]
        square += weights[i] * values[i] * values[i]
    variance = max(square - mean * mean, 0.0) + _UNSEEN_VARIANCE / fitted
    normal_stake = math.sqrt(-2 * math.log(delta) / (tested * variance))
    return min(normal_stake / (1 + _STAKE_DAMPING * normal_stake * ceiling), _BOLDEST_STAKE / ceiling)


@helper
def betting_bound(values: Array, weights: Array, count: int, stake: float, delta: float) -> float:
    """An upper bound on the mean of a variable in [0, 1/stake), from `count` independent values.

    It is the m at which W(m) reaches 1/delta. The `weights` of the `values` add up to 1.
    """
    mean = 0.0
    for i in range(len(values)):
        mean += weights[i] * values[i]
    goal = -math.log(delta) / count
    bound = mean + goal / stake
    for _ in range(_MOST_NEWTON_STEPS):
        growth, slope = _growth(values, weights, stake, bound)
        if growth >= goal:
            return bound
        bound += _OVERSHOOT * (goal - growth) / slope + _LEAST_STEP
    return np.inf


def mixed_betting_lower_bound(values: Array, weights: Array, count: int, delta: float) -> float:
    """A lower bound on the mean of a variable that is never negative, from `count` independent values.

    It mixes the stakes −bet/m, so that no samples are spent on choosing one. It is plain NumPy, so that reading
    a stored study does not start Numba.
    """
    refuted = 0.0
    plausible = float(weights @ values)
    if plausible == 0:
        return 0.0
    for _ in range(_BISECTIONS):
        middle = (refuted + plausible) / 2
        growths = np.log1p(_BETS[:, None] * (values / middle - 1)) @ weights
        log_wealth = np.logaddexp.reduce(count * growths + np.log(_BET_WEIGHTS))
        if log_wealth >= -math.log(delta):
            refuted = middle
        else:
            plausible = middle
    return refuted


@helper
def _growth(values: Array, weights: Array, stake: float, mean: float) -> tuple[float, float]:
    """log W(mean) for each sample, and its derivative by the mean."""
    growth = 0.0
    slope = 0.0
    for i in range(len(values)):
        if weights[i] > 0:
            factor = 1 + stake * (mean - values[i])
            growth += weights[i] * math.log(factor)
            slope += weights[i] * stake / factor
    return growth, slope
