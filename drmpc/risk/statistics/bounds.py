"""Upper confidence bounds on a mean, and the split of the samples that they need."""

import math
from functools import lru_cache

import numpy as np
from numpy.typing import ArrayLike

from drmpc._shared.jit import jit
from drmpc._shared.types import Array, Indices

_SPLIT_SEED = 20200414


@lru_cache(maxsize=32)
def _split(count: int) -> tuple[Indices, Indices]:
    fitting = np.zeros(count, bool)
    fitting[np.random.default_rng(_SPLIT_SEED).permutation(count)[: max(count // 3, 1)]] = True
    return np.flatnonzero(fitting), np.flatnonzero(~fitting)


_large_split = lru_cache(maxsize=1)(_split.__wrapped__)


def split(count: int) -> tuple[Indices, Indices]:
    """Rows that fit the dual function, and rows that test it. A shuffle keeps sorted input unbiased."""
    return _split(count) if count <= 100_000 else _large_split(count)


def fitting_slack(count: int) -> float:
    """What is added to the radius while fitting on `count` samples, so that the function generalises."""
    return 0.5 / math.sqrt(count)


def binomial_bound(violations: ArrayLike, count: int, delta: float) -> Array:
    """The one-sided Clopper–Pearson bound."""
    from scipy.special import betainccinv

    seen = np.asarray(violations, dtype=float)
    return np.where(seen < count, betainccinv(seen + 1, np.maximum(count - seen, 1), delta), 1.0)


@jit
def choose_stake(
    values: Array, weights: Array, fitted: int, tested: int, ceiling: float, delta: float
) -> float:
    """The stake for `betting_bound`, from the values on the `fitted` samples of the first part alone."""
    mean, square = 0.0, 0.0
    for i in range(len(values)):
        mean += weights[i] * values[i]
        square += weights[i] * values[i] * values[i]
    variance = max(square - mean * mean, 0.0) + 0.5 / fitted  # Allows for a rare value not seen yet.
    ratio = math.sqrt(-2 * math.log(delta) / (tested * variance))
    return min(ratio / (1 + 0.4 * ratio * ceiling), 0.9 / ceiling)


@jit
def betting_bound(values: Array, weights: Array, count: int, stake: float, delta: float) -> float:
    """An upper bound on the mean of a variable in [0, 1/stake), from `count` independent values.

    At the true mean m the product of 1 + stake · (m − value) has expectation 1, so by Markov's inequality it
    exceeds 1/delta with probability at most `delta`. It grows with m, so its crossing is a bound.
    """
    mean = 0.0
    for i in range(len(values)):
        mean += weights[i] * values[i]
    goal = -math.log(delta) / count
    bound = mean + goal / stake
    for _ in range(100):
        wealth, slope = 0.0, 0.0
        for i in range(len(values)):
            if weights[i] > 0:
                factor = 1 + stake * (bound - values[i])
                wealth += weights[i] * math.log(factor)
                slope += weights[i] * stake / factor
        if wealth >= goal:
            return bound
        bound += 1.01 * (goal - wealth) / slope + 1e-9  # Overshoots Newton's step, to end on the safe side.
    return np.inf
