"""The largest value of a loss on a support, and whether it has one."""

from typing import NamedTuple

import numpy as np

from drmpc._shared.types import Array
from drmpc.risk.losses.losses import Loss, Violation
from drmpc.risk.losses.regions import Box, Support
from drmpc.risk.losses.samples import Samples
from drmpc.risk.search.branch_and_bound import Flat, prove_excess

UNBOUNDED = (
    "The worst case is infinite: the loss grows without bound. Give a bounded support, dr.Box(lower, upper)."
)
UNPROVEN = (
    "No finite bound on the loss is proven over this support. Give a bounded dr.Box, or an array of points."
)
BLACK_BOX = (
    "The function is a black box, so nothing is proven between the points that were tried. Write it in plain "
    "NumPy operations, or give an array of points as the support."
)


class Peak(NamedTuple):
    upper: float  # Proven
    value: float  # Attained at `point`
    point: Array
    unbounded: bool = False

    def note(self, loss: Loss) -> str:
        """Why a bound that rests on this peak may be poor."""
        if self.unbounded:
            return UNBOUNDED
        if not loss.provable:
            return BLACK_BOX
        return UNPROVEN if self.upper == np.inf else ""


def directions(dimension: int) -> Array:
    """Unit vectors along the axes, along the diagonal, and at random, each both ways."""
    some = np.eye(dimension)
    if dimension > 1:
        some = np.concatenate(
            [some, np.ones((1, dimension)), np.random.default_rng(0).normal(size=(8, dimension))]
        )
    some /= np.linalg.norm(some, axis=1, keepdims=True)
    return np.concatenate([some, -some])


def find_peak(loss: Loss, samples: Samples, support: Support) -> Peak:
    if not isinstance(support, Box):
        points = np.concatenate([samples.points, support])
        values = loss(points)
        return Peak(values.max(), values.max(), points[values.argmax()])

    some = samples.points[:: len(samples.points) // 500 + 1]
    rays = directions(samples.dimension) * samples.scales
    near, middle, far = (
        support.clip((samples.mean + np.multiply.outer(lengths, rays)).reshape(-1, samples.dimension))
        for lengths in (np.geomspace(1, 1e3, 13), np.geomspace(1e4, 1e6, 3), np.array([1e12]))
    )
    points = np.concatenate([some, loss.attract(some, support), near, middle])
    values = loss(points)
    best = int(values.argmax())
    if isinstance(loss, Violation):
        if values[best] == 1 or not loss.region.reaches(support):
            return Peak(values[best], values[best], points[best])
    elif not support.bounded:
        heights = [loss(part).max() for part in (near, middle, far)]
        if heights[2] >= 1e300 or heights[2] - heights[1] > 0.5 * (heights[1] - heights[0]) > 0:
            return Peak(np.inf, values[best], points[best], unbounded=True)

    upper = loss.envelope(support)[0]
    if loss.provable and upper > values[best]:
        tolerance = (1e-7 if samples.dimension == 1 else 1e-4) * (np.ptp(values) or 1.0)
        bound, leads = prove_excess(loss, Flat(samples), support, tolerance, values[best])
        upper, points = min(upper, bound), np.concatenate([points[best][None], leads])
        values = loss(points)
        best = int(values.argmax())
    return Peak(max(upper, values[best]), values[best], points[best])
