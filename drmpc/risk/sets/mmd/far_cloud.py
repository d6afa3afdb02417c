"""Real points that stand for the far atom: far from the samples, and from each other.

Mass on m points that the kernel tells apart has an embedding of squared norm k(x, x) / m. So a worst case
spreads what it moves over as many points of high loss as it can find. The far atom is the limit of that, with
norm 0, and a cloud turns it back into a distribution. No upper bound rests on the cloud.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from drmpc._shared.types import Array
from drmpc.risk.kernels import _evaluate
from drmpc.risk.kernels.kernels import Kernel
from drmpc.risk.losses.losses import Loss
from drmpc.risk.losses.regions import Box
from drmpc.risk.losses.samples import Samples, thinned
from drmpc.risk.search.loss_maximum import Peak, directions
from drmpc.risk.sets.mmd.dual_function import ROUNDING

_MOST_POINTS = 1000
_LEAST_POINTS = 20  # Fewer are better left to the search, as ordinary atoms.
_TO_SAMPLES = 1e-9  # The kernel between a point and a sample, as a share of its peak
_TO_NEIGHBOUR = 1e-3  # And between two points
_UNDER_PEAK = 1e-3  # How far under the largest loss a point may be, as a share of the loss's range
_MOST_RAYS = 24
_MOST_STEPS = 1e12  # Along a ray. Farther out, floats cannot keep the points apart.
_DRAWS = 4 * _MOST_POINTS  # Across a bounded support


class Cloud(NamedTuple):
    points: Array
    loss: float  # Their mean loss
    norm: float  # Of their mean embedding, squared


def far_cloud(kernel: Kernel, centre: Samples, loss: Loss, support: Box, peak: Peak) -> Cloud | None:
    """None if the kernel does not fall with distance, or the support has no room for a cloud."""
    table = kernel.table(centre.dimension)
    if table is None:
        return None
    near = Box().around(centre.points, _evaluate.reach(table, _TO_SAMPLES))
    spacing = _evaluate.reach(table, _TO_NEIGHBOUR)
    least_loss = peak.value - _UNDER_PEAK * (peak.value - loss(centre.points).min())

    best = centre.points[:0]
    for layout in _layouts([peak.point, centre.mean], near, spacing, support):
        points = layout[support.contains(layout) & ~near.contains(layout)]
        points = points[loss(points) >= least_loss][:_MOST_POINTS]
        best = max(best, points, key=len)
        if len(best) == _MOST_POINTS:
            break
    if len(best) < _LEAST_POINTS:
        return None
    cloud = Samples.even(best)
    norm = float(cloud.weights @ kernel.expand(best, *cloud)) + ROUNDING
    return Cloud(best, float(loss(best).mean()), norm)


def _layouts(origins: list[Array], near: Box, spacing: Array, support: Box) -> Iterator[Array]:
    """Points at even steps along one ray after another, and last, points all over a bounded support."""
    across = float(np.linalg.norm((near.upper - near.lower) / spacing))
    first_run = np.arange(_MOST_POINTS)
    second_run = min(across, _MOST_STEPS) + _MOST_POINTS + first_run  # It starts past the samples.
    steps = np.append(first_run, second_run)[:, None] * spacing
    rays = thinned(directions(len(spacing)), _MOST_RAYS)
    for origin in origins:
        for ray in rays:
            yield origin + steps * ray
    if support.bounded:
        yield np.random.default_rng(0).uniform(support.lower, support.upper, (_DRAWS, len(spacing)))
