"""Finds the recorded rows that a controller plans with, be it from the same array, a copy or a part of it.

Below, `mine` is the data that is searched, `theirs` is the controller's, and `rows` are those of `theirs` that
it uses. Both are (row, value) arrays.
"""

from collections import Counter

import numpy as np

from drmpc._shared.types import Array, Indices, Mask
from drmpc.control.planning_data import PlanningData
from drmpc.modeling import Uncertainty

_TELLING_ROWS = 10  # So many rare rows in common, and none apart, do not happen by chance.
_UNROUNDED_SHARE = 0.98  # Data counts as unrounded if this share of its values occur only once.


def used_rows(uncertainty: Uncertainty, kind: str, planning_data: PlanningData) -> Mask:
    """Which rows of the table `kind` of `uncertainty` are in `planning_data`."""
    table = uncertainty.tables[kind]
    used = np.zeros(uncertainty.row_counts[kind], bool)
    for use in planning_data:
        for their_kind, rows in use.rows.items():
            theirs = use.tables[their_kind]
            pairs = [_flat(table[key], theirs[key], key[0] == "per_step") for key in table if key in theirs]
            if pairs:
                used |= _matching_rows(pairs, rows)
    return used


def _flat(mine: Array, theirs: Array, per_step: bool) -> tuple[Array, Array]:
    """Both as (row, value) arrays. Trajectories are cut to the steps that both have."""
    if per_step and min(mine.ndim, theirs.ndim) > 1:
        steps = min(mine.shape[1], theirs.shape[1])
        mine = mine[:, :steps]
        theirs = theirs[:, :steps]
    return mine.reshape(len(mine), -1), theirs.reshape(len(theirs), -1)


def _matching_rows(pairs: list[tuple[Array, Array]], rows: Indices) -> Mask:
    """By whole rows if they match, else by any one name whose values vary."""
    whole = np.hstack([mine for mine, _ in pairs]), np.hstack([theirs for _, theirs in pairs])
    single_names = [pair for pair in pairs if np.ptp(pair[0])] if len(pairs) > 1 else []
    for mine, theirs in [whole, *single_names]:
        for method in (_as_a_stretch, _by_value):
            found = method(mine, theirs, rows)
            if found is not None and found.any():
                return found
    return _by_count(*whole, rows)


def _as_a_stretch(mine: Array, theirs: Array, rows: Indices) -> Mask | None:
    """If one array, read row by row, is a stretch of the other."""
    short, long = sorted((mine, theirs), key=np.size)
    first_byte = long.tobytes().find(short.tobytes())
    if first_byte < 0 or first_byte % long.itemsize:
        return None
    start = first_byte // long.itemsize
    their_places = rows[:, None] * theirs.shape[1] + np.arange(theirs.shape[1])
    places = their_places + (start if long is mine else -start)
    inside = (places >= 0) & (places < mine.size)
    return np.isin(np.arange(len(mine)), places[inside] // mine.shape[1])


def _by_value(mine: Array, theirs: Array, rows: Indices) -> Mask | None:
    """Unrounded numbers are equal only if they are the same measurement."""
    values, counts = np.unique(mine, return_counts=True)
    unique = values[counts == 1]
    if len(unique) < _UNROUNDED_SHARE * mine.size:
        return None
    return np.any(np.isin(mine, np.intersect1d(unique, theirs[rows])), axis=1)


def _by_count(mine: Array, theirs: Array, rows: Indices) -> Mask:
    """Rounded rows also agree by chance, and removing those would bias what is left. So more must agree."""
    own = [row.tobytes() for row in mine]
    found = np.zeros(len(mine), bool)
    short, long = sorted((Counter(own), Counter(row.tobytes() for row in theirs)), key=Counter.total)
    rare_in_common = sum(long[row] == 1 for row in short)
    if short == long or (short <= long and rare_in_common >= _TELLING_ROWS):
        wanted = Counter(row.tobytes() for row in theirs[rows])
        for index in np.random.default_rng(0).permutation(len(own)):
            found[index] = wanted[own[index]] > 0
            wanted[own[index]] -= 1
    return found
