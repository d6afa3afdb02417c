"""Finds the recorded rows that a controller plans with, be it from the same array, a copy or a part of it."""

from collections import Counter
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from drmpc._shared.types import Array, Indices, Mask
from drmpc.modeling import Uncertainty

PlanningData = Iterable[tuple[Uncertainty, Mapping[str, Any]]]

_TELLING_ROWS = 10  # So many rare rows in common, and none apart, do not happen by chance.


def used_rows(uncertainty: Uncertainty, kind: str, planning_data: PlanningData) -> Mask:
    table, used = uncertainty.tables[kind], np.zeros(uncertainty.row_counts[kind], bool)
    for other, rows_by_kind in planning_data:
        for other_kind, rows in rows_by_kind.items():
            theirs, rows = other.tables[other_kind], np.unique(rows)
            pairs = [_flat(table[key], theirs[key], key[0] == "per_step") for key in table if key in theirs]
            if pairs and len(rows):
                used |= _matching_rows(pairs, rows)
    return used


def _flat(mine: Array, theirs: Array, per_step: bool) -> tuple[Array, Array]:
    """Both as (row, value) arrays. Trajectories are cut to the steps that both have."""
    if per_step and min(mine.ndim, theirs.ndim) > 1:
        mine, theirs = mine[:, : theirs.shape[1]], theirs[:, : mine.shape[1]]
    return mine.reshape(len(mine), -1), theirs.reshape(len(theirs), -1)


def _matching_rows(pairs: list[tuple[Array, Array]], rows: Indices) -> Mask:
    """By whole rows if they match, else by any one name that tells."""
    whole = np.hstack([mine for mine, _ in pairs]), np.hstack([theirs for _, theirs in pairs])
    for mine, theirs in [whole, *(pair for pair in pairs if np.ptp(pair[0]) and len(pairs) > 1)]:
        for method in (_as_a_run, _by_value):
            found = method(mine, theirs, rows)
            if found is not None and found.any():
                return found
    return _by_count(*whole, rows)


def _as_a_run(mine: Array, theirs: Array, rows: Indices) -> Mask | None:
    """If one array, read row by row, is a stretch of the other."""
    short, long = sorted((mine, theirs), key=np.size)
    start = long.tobytes().find(short.tobytes())
    if start < 0 or start % long.itemsize:
        return None
    places = rows[:, None] * theirs.shape[1] + np.arange(theirs.shape[1])
    places += start // long.itemsize * (1 if long is mine else -1)
    return np.isin(np.arange(len(mine)), places[(places >= 0) & (places < mine.size)] // mine.shape[1])


def _by_value(mine: Array, theirs: Array, rows: Indices) -> Mask | None:
    """Unrounded numbers are equal only if they are the same measurement."""
    values, counts = np.unique(mine, return_counts=True)
    if np.count_nonzero(counts == 1) < 0.98 * mine.size:
        return None
    return np.any(np.isin(mine, np.intersect1d(values[counts == 1], theirs[rows])), axis=1)


def _by_count(mine: Array, theirs: Array, rows: Indices) -> Mask:
    """Rounded rows also agree by chance, and removing those would bias what is left. So more must agree."""
    own, found = [row.tobytes() for row in mine], np.zeros(len(mine), bool)
    short, long = sorted((Counter(own), Counter(row.tobytes() for row in theirs)), key=Counter.total)
    if short == long or (short <= long and sum(long[row] == 1 for row in short) >= _TELLING_ROWS):
        wanted = Counter(row.tobytes() for row in theirs[rows])
        for index in np.random.default_rng(0).permutation(len(own)):
            found[index] = wanted[own[index]] > 0
            wanted[own[index]] -= 1
    return found
