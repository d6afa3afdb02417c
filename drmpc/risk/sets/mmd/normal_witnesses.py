"""Witnesses that are fitted once, and serve all margins that look normal.

A witness is valid for any source, and in units of the bandwidth for any bandwidth. So margins that cannot be told
from normal ones share those that were fitted to a normal distribution, one for each distance from the limit. That
saves the fit, and on few samples it is sharper too. No proof rests on the choice, or on any number here.
"""

import math
import threading
from functools import lru_cache
from statistics import NormalDist

import numpy as np

from drmpc._shared.jit import helper, helper_allocating
from drmpc._shared.types import Array
from drmpc.risk.sets.mmd.lattice import SPACING, LatticeBall, Table, Window, fit_table, window_around

_QUANTILES = 1000  # They stand for the samples of a normal distribution.
_NORMAL = np.array([NormalDist().inv_cdf((rank + 0.5) / _QUANTILES) for rank in range(_QUANTILES)])
_NORMAL_BANDWIDTH = NormalDist().inv_cdf(0.75)  # The median one, in standard deviations
_DISTANCE_STEP = 2  # In nodes, from one witness to the next
_NEAREST = -48  # In nodes from the median up to the limit. Here 98% violate.
_DISTANCES = 112  # They end at 7 standard deviations, where the limit no longer shapes the witness.
_NORMAL_NODES = 352  # The most in a window around `_NORMAL`, with the value beyond it
_CHECKED_SHARES = np.array([0.005, 0.025, 0.1, 0.25, 0.75, 0.9, 0.975, 0.995])  # Their quantiles are compared
_CHECKED_ERRORS = 3.5  # to within so many standard errors,
_SKEW_ALLOWANCE = 0.025  # and this times the squared quantile, which costs under 2% of the bound;
_NORMAL_RANGE = 5.0  # and no sample may be more standard deviations from the median.
_LEAST_CHECKED = 30  # Fewer samples would pass as normal whatever their shape.
_KEPT_SHELVES = 32  # Each has up to 300 kB.

# The columns of a shelf. Lengths are in bandwidths.
_SIZE, _ORIGIN, _PRICE, _CEILING, _VALUES = range(5)


def shelf_for(radius: float, slack: float) -> Array:
    """Room for the witnesses. A row is filled on first use, and depends on its place alone."""
    return _shelf(radius, slack, threading.get_ident())


@lru_cache(_KEPT_SHELVES)
def _shelf(radius: float, slack: float, thread: int) -> Array:
    """Each thread has its own, so that none reads half a row."""
    return np.zeros((_DISTANCES, _VALUES + _NORMAL_NODES))


@helper
def looks_normal(ordered: Array, bandwidth: float) -> bool:
    """Whether the samples fit a normal distribution with their median and their median `bandwidth`."""
    spread = bandwidth / _NORMAL_BANDWIDTH
    count = len(ordered)
    median = ordered[count // 2]
    if count < _LEAST_CHECKED or max(median - ordered[0], ordered[-1] - median) > _NORMAL_RANGE * spread:
        return False
    for share in _CHECKED_SHARES:
        rank = int(share * count)
        exact_share = (rank + 0.5) / count
        expected = _NORMAL[int(exact_share * _QUANTILES)]
        density = math.exp(-0.5 * expected**2) / math.sqrt(2 * math.pi)
        standard_error = math.sqrt(exact_share * (1 - exact_share) / count) / density
        tolerance = _CHECKED_ERRORS * standard_error + _SKEW_ALLOWANCE * expected**2
        if abs((ordered[rank] - median) / spread - expected) > tolerance:
            return False
    return True


@helper_allocating
def normal_table(
    kernel: Array, shelf: Array, radius: float, median: float, bandwidth: float, slack: float
) -> Table:
    """The witness for normal margins with this `median` and `bandwidth`, on the whole line."""
    spacing = bandwidth * SPACING
    place = int(min(max(np.rint((-median / spacing - _NEAREST) / _DISTANCE_STEP), 0.0), _DISTANCES - 1.0))
    distance = _NEAREST + _DISTANCE_STEP * place
    row = shelf[place]
    if row[_SIZE] == 0:
        normal = np.empty(_QUANTILES)
        for i in range(_QUANTILES):
            normal[i] = _NORMAL[i] / _NORMAL_BANDWIDTH - distance * SPACING
        window = window_around(LatticeBall(radius, 1.0, 1.0), normal, -np.inf, np.inf, slack)
        table = fit_table(kernel, normal, window, radius, slack)
        row[_SIZE] = window.size
        row[_ORIGIN] = window.origin
        row[_PRICE] = table.price
        row[_CEILING] = table.ceiling
        for j in range(window.size + 1):
            row[_VALUES + j] = table.values[j]
    # Margins beyond the last distance are judged against a nearer limit, which only adds to their risk.
    limit = min(median + distance * spacing, 0.0) if place == _DISTANCES - 1 else 0.0
    size = int(row[_SIZE])
    moved = Window(limit + row[_ORIGIN] * bandwidth, bandwidth, size, np.nan, -np.inf, np.inf)
    return Table(moved, row[_VALUES : _VALUES + size + 1], row[_PRICE], row[_CEILING])
