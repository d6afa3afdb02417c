"""The operating range as states to start from."""

import numpy as np

from drmpc._shared.types import Array
from drmpc.modeling.expressions.layout import Layout
from drmpc.risk.losses.regions import Box
from drmpc.studies.starts import Starts, state_rows

OperatingRange = Box | Starts
_DEFAULT_STATES = 100


def random_starts(x0: OperatingRange, layout: Layout) -> Starts:
    """`x0` for a study. Starts are drawn at random, which makes the episodes samples of one distribution."""
    if isinstance(x0, Box):
        _check_bounded(x0)
        return lambda rng: rng.uniform(x0.lower, x0.upper)
    rows = state_rows(x0, layout)
    if rows is None:
        return x0
    return lambda rng: rows[rng.integers(len(rows))]


def spread_over(x0: OperatingRange, layout: Layout, count: int | None, seed: int) -> list[Array]:
    """States that cover the range: `count` of a box or a function, or else those that are given."""
    rng = np.random.default_rng(seed)
    if isinstance(x0, Box):
        return [layout.flatten("x0", state) for state in _cover(x0, count or _DEFAULT_STATES, rng)]
    if callable(x0):
        return [layout.flatten("x0", x0(rng)) for _ in range(count or _DEFAULT_STATES)]
    rows = state_rows(x0, layout)
    states = [x0] if rows is None else list(rows)
    if count not in (None, len(states)):
        raise ValueError(
            f"{count} states need a range as x0, a dr.Box or a function, but it has {len(states)}"
        )
    return [layout.flatten("x0", state) for state in states]


def _cover(box: Box, count: int, rng: np.random.Generator) -> Array:
    """The corners if they are at most half of the points, and a Latin hypercube."""
    from scipy.stats import qmc

    _check_bounded(box)
    varying = np.flatnonzero(box.upper > box.lower)
    corners = 2 ** len(varying)
    shares = np.zeros((count, len(box.lower)))
    if corners <= count // 2:
        shares[:corners, varying] = (np.arange(corners)[:, None] >> np.arange(len(varying))) & 1
    else:
        corners = 0
    # In the middle of their cells, so that none is spent right beside a corner
    hypercube = qmc.LatinHypercube(len(varying), scramble=False, rng=rng)
    shares[corners:, varying] = hypercube.random(count - corners)
    return box.lower + shares * (box.upper - box.lower)


def _check_bounded(box: Box) -> None:
    if not box.bounded:
        raise ValueError(f"x0 must be a bounded box, got {box!r}")
