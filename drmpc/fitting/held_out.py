"""Which rows of a log are held out. Fitted and held-out stretches take turns, so that both meet every season."""

import numpy as np

from drmpc._shared.types import Mask
from drmpc.fitting.table import Table

# Shorter stretches make the two halves more alike, but each fitted one loses its first rows to the lags.
_ROWS_PER_PAIR = 400
_LEAST_PAIRS = 2
_MOST_PAIRS = 20
# Pairs of one length could keep time with a cycle, and leave the fit only the mornings. These stray by half.
_LENGTHS = np.random.default_rng(0).uniform(0.5, 1.5, _MOST_PAIRS)


def held_out_rows(table: Table) -> Mask:
    """The second half of each pair of stretches. Empty rows do not count, so an outage takes from both halves."""
    has_value = np.zeros(table.length, bool)
    for values in table.columns.values():
        has_value |= np.isfinite(values)
    total = int(has_value.sum())
    pairs = min(max(total // _ROWS_PER_PAIR, _LEAST_PAIRS), _MOST_PAIRS)
    ends = np.repeat(_LENGTHS[:pairs], 2).cumsum()
    return np.searchsorted(ends * total / ends[-1], np.cumsum(has_value) - 0.5) % 2 == 1
