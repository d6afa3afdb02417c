"""The drift and spread that take one period's distribution to another's.

Pair the two by their ranks, so that x = Q(u) becomes Q′(u) for a uniform u, and call the share `outliers` of the most
extreme ranks outliers. A set then holds the later distribution if, for some s and all other ranks,

    |Q′(u) − c − s (Q(u) − c)| ≤ mean · σ.

With a confidence, Q and Q′ are known only within bands. An order statistic of rank k is under the quantile u with the
probability that a binomial count of n trials at u reaches k. A union bound over a grid of levels gives the bands, and
between two levels a quantile function is monotone.
"""

from collections.abc import Mapping
from typing import cast

import numpy as np
import scipy
from numpy.typing import ArrayLike

from drmpc._shared.text import round_up
from drmpc._shared.types import Array
from drmpc.risk.losses.samples import read_points
from drmpc.risk.sets.shift_sizes import Size

Period = ArrayLike | Mapping[str, ArrayLike]

_LEVELS = 60  # Evenly spaced in normal quantiles. Finer cells gain less than their union bound costs.
_BOUNDS_PER_LEVEL = 4  # From both sides, in both periods
_SPREAD_ACCURACY = 1e-6
_DIGITS = 3
_UNNAMED = ""  # No quantity has this name.


def covering_sizes(before: Period, after: Period, outliers: float, delta: float | None) -> tuple[Size, Size]:
    """The `mean` and the `spread` of `ShiftSet.covering`. They go by name if the periods do."""
    pairs = _read_periods(before, after)
    if delta is not None:
        delta /= sum(old.shape[1] for old, _ in pairs.values())
    means = {}
    spreads = {}
    for name, (old, new) in pairs.items():
        share = outliers / old.shape[1]  # An outlier in any entry is one of the whole draw.
        sizes = [_entry_sizes(*pair, share, delta) for pair in zip(old.T, new.T, strict=True)]
        means[name] = [round_up(mean, _DIGITS) for mean, _ in sizes]
        spreads[name] = [round_up(spread, _DIGITS) for _, spread in sizes]
    if _UNNAMED in pairs:
        return max(means[_UNNAMED]), max(spreads[_UNNAMED])
    return means, spreads


def _by_name(period: Period) -> dict[str, ArrayLike]:
    if isinstance(period, Mapping) or hasattr(period, "columns"):  # The second is a DataFrame.
        return dict(cast(Mapping[str, ArrayLike], period).items())
    return {_UNNAMED: period}


def _read_periods(before: Period, after: Period) -> dict[str, tuple[Array, Array]]:
    """By name, the (n, size) draws of both."""
    old, new = map(_by_name, (before, after))
    if not old or old.keys() != new.keys():
        raise ValueError(f"before and after must have the same names, got {list(old)} and {list(new)}")
    pairs = {name: (read_points("before", old[name]), read_points("after", new[name])) for name in old}
    for first, second in pairs.values():
        if first.shape[1] != second.shape[1]:
            raise ValueError(
                f"before and after must have draws of one size, got {first.shape} and {second.shape}"
            )
    return pairs


def _entry_sizes(before: Array, after: Array, outliers: float, delta: float | None) -> tuple[float, float]:
    """The least `mean`, and the `spread` that goes with it, for (n,) samples of both periods.

    Raises:
        ValueError: If `before` does not vary, or the samples are too few for the bands.
    """
    if not np.ptp(before):
        raise ValueError(
            "before does not vary, so there is no standard deviation in which to measure a shift"
        )
    periods = [np.sort((values - before.mean()) / before.std()) for values in (before, after)]
    if delta is None:
        ranks = _cell_middles(len(before), len(after), outliers)
        quantiles = [values[(ranks * len(values)).astype(int)] for values in periods]
        bands = [(values, values) for values in quantiles]
    else:
        bands = [_band(values, outliers, delta) for values in periods]
    (old_low, old_high), (new_low, new_high) = bands

    def drift(spread: float) -> float:
        return float(max((new_high - spread * old_low).max(), (spread * old_high - new_low).max()))

    # The drift is convex in s, and only grows once the stretched band is wider than the new one.
    widest = 2 * (new_high[-1] - new_low[0]) / (old_high[-1] - old_low[0] or 1.0) + 1
    found = scipy.optimize.minimize_scalar(
        drift, bounds=(0, widest), method="bounded", options={"xatol": _SPREAD_ACCURACY}
    )
    spread = min((1.0, float(found.x)), key=drift)
    return drift(spread), max(spread, 1.0)


def _cell_middles(first: int, second: int, outliers: float) -> Array:
    """A rank in each stretch on which the quantile functions of so many samples are both constant."""
    jumps = np.concatenate([np.arange(first + 1) / first, np.arange(second + 1) / second])
    edges = np.unique(np.clip(jumps, outliers / 2, 1 - outliers / 2))
    return (edges[:-1] + edges[1:]) / 2


def _band(ordered: Array, outliers: float, delta: float) -> tuple[Array, Array]:
    """For each cell of the grid, bounds on the source's quantiles there."""
    from scipy.stats import binom

    share = delta / (_BOUNDS_PER_LEVEL * _LEVELS)
    if (1 - outliers / 2) ** len(ordered) >= share:
        enough = 2 * (1 - share ** (1 / len(ordered)))
        raise ValueError(
            f"{len(ordered):,} samples cannot show how the tails have moved. With this confidence, let outliers "
            f"stand for a share above {enough:.2g}, or record more; or set confidence=None"
        )
    edge = -scipy.special.ndtri(outliers / 2)
    levels = scipy.special.ndtr(np.linspace(-edge, edge, _LEVELS + 1))
    # The levels are symmetric about a half, and so are the ranks.
    under = binom.ppf(share, len(ordered), levels[:-1]).astype(int) - 1
    return ordered[under], ordered[-1 - under[::-1]]
