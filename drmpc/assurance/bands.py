"""Two limits on one quantity, whose back-offs have to share the room between them."""

from weakref import WeakKeyDictionary

import numpy as np

from drmpc._shared.types import Array, Indices
from drmpc.modeling import ControlProblem

_PROBES = 4  # Points at which rows are compared
_OPPOSITE = 1e-4  # Of their change between those points, by which two sides of a band may differ in round-off
FILLED = 0.98  # The share of the room there is that back-offs may take. A solver needs the rest.

_soft_bands: WeakKeyDictionary[ControlProblem, Indices] = WeakKeyDictionary()  # Each step asks for them.


def find_bands(problem: ControlProblem) -> Indices:
    """The pairs of rows that limit one quantity from both sides, (band, 2): their margins have a constant sum."""
    model = problem.model
    rng = np.random.default_rng(0)
    x, x_next = rng.uniform(0.5, 1.0, (2, model.nx, _PROBES))
    u, last_input, acting = rng.uniform(0.5, 1.0, (3, model.nu, _PROBES))
    margins = problem.margins(x, u, x_next, last_input=last_input, acting_input=acting)
    with np.errstate(invalid="ignore"):
        changes = np.diff(margins, axis=1)
        mismatches = np.abs(changes[:, None] + changes).max(axis=2)
        is_opposite = mismatches < _OPPOSITE * np.abs(changes).max(axis=1)
    return np.argwhere(np.triu(is_opposite))


def find_soft_bands(problem: ControlProblem) -> Indices:
    """The bands whose sides are soft, at the same price. In the others, the dearer side keeps its back-off."""
    if problem not in _soft_bands:
        bands = np.empty((0, 2), np.int64) if np.isinf(problem.penalties).all() else find_bands(problem)
        first, second = problem.penalties[bands.T]
        _soft_bands[problem] = bands[np.isfinite(first) & np.isclose(first, second, atol=0)]
    return _soft_bands[problem]


def within_bands(backoff: Array, margins: Array, bands: Indices) -> Array:
    """`backoff` cut to the room that a plan's `margins` show in each band. Either side can claim half of it.

    Back-offs that cross make a hard band infeasible. Between those of a soft band every point has the same
    penalty, even one outside the limits.
    """
    backoff = backoff.copy()
    for pair in bands:
        with np.errstate(invalid="ignore"):
            room = -margins[pair].sum(axis=0)
        wanted = backoff[pair]
        is_crossed = np.isfinite(room) & (wanted.sum(axis=0) > room)
        if is_crossed.any():
            usable = FILLED * np.where(is_crossed, room, np.inf)
            backoff[pair] = np.minimum(wanted, np.maximum(usable / 2, usable - wanted[::-1]))
    return backoff
