"""The shifts of mean and spread that fit into a ball."""

import math
from collections.abc import Callable
from typing import NamedTuple

from drmpc.risk.losses.samples import Samples

_NEGLIGIBLE = 1e-7  # A size under this counts as 0.
_BRACKETS = (1.0, 1e4)  # Tried in turn, since distances between far points cost more to compute
ROOT_ACCURACY = 1e-5  # Relative


class CoveredShifts(NamedTuple):
    """Three shifts of a distribution on the line that a set covers, each on its own.

    Attributes:
        mean_shift: In standard deviations.
        spread_growth: As a share of the standard deviation.
        outlier_share: Of the outcomes, which may then be anything.
    """

    mean_shift: float
    spread_growth: float
    outlier_share: float


def shifts_within(radius: float, samples: Samples, distance: Callable[[Samples], float]) -> CoveredShifts:
    """How far `samples` can be moved, and stretched, before their `distance` from the original is `radius`."""
    points, weights = samples

    def moved(size: float) -> float:
        return distance(Samples(points + size * samples.spread, weights))

    def stretched(size: float) -> float:
        return distance(Samples(points + size * (points - samples.mean), weights))

    return CoveredShifts(size_at(moved, radius), size_at(stretched, radius), outlier_share=0.0)


def size_at(rising: Callable[[float], float], level: float) -> float:
    """The size at which a `rising` function reaches `level`; infinite if it never does."""
    from scipy.optimize import brentq

    def excess(log_size: float) -> float:
        return rising(math.exp(log_size)) - level

    if rising(_NEGLIGIBLE) >= level:
        return 0.0
    for high in _BRACKETS:
        if rising(high) > level:
            return math.exp(brentq(excess, math.log(_NEGLIGIBLE), math.log(high), xtol=ROOT_ACCURACY))
    return math.inf
