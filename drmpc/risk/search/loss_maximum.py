"""The largest value of a loss on a support, and whether it has one."""

from typing import NamedTuple

import numpy as np

from drmpc._shared.types import Array
from drmpc.risk.losses.losses import Loss, Violation
from drmpc.risk.losses.regions import Box, Support
from drmpc.risk.losses.samples import HUGE, Samples, thinned
from drmpc.risk.search.branch_and_bound import Flat, prove_excess
from drmpc.risk.search.consistency import checked_upper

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

_MOST_SAMPLES = 500  # At which the loss is tried
_RANDOM_DIRECTIONS = 8
# Distances from the mean at which the loss is tried, in standard deviations
_NEAR = np.geomspace(1, 1e3, 13)
_MIDDLE = np.geomspace(1e4, 1e6, 3)
_FAR = np.array([1e12])
# A loss counts as unbounded if it rises from the middle to far out by this share of its rise from near to the
# middle. A logarithm does, and a loss that levels off does not. A wrong yes only gives an infinite bound.
_STILL_RISING = 0.5
# The gap to aim for, as a share of the loss's range
_GAP_ON_LINE = 1e-7
_GAP_IN_SPACE = 1e-4


class Peak(NamedTuple):
    """The supremum of a loss lies between `value` and `upper`."""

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
        diagonal = np.ones((1, dimension))
        random = np.random.default_rng(0).normal(size=(_RANDOM_DIRECTIONS, dimension))
        some = np.concatenate([some, diagonal, random])
    some /= np.linalg.norm(some, axis=1, keepdims=True)
    return np.concatenate([some, -some])


def along_rays(origin: Array, scales: Array, lengths: Array) -> Array:
    """Points at each of the `lengths` from `origin` in each of the `directions`, in units of `scales`."""
    steps = np.multiply.outer(lengths, directions(len(origin)) * scales)
    return origin + steps.reshape(-1, len(origin))


def find_peak(loss: Loss, samples: Samples, support: Support) -> Peak:
    """Bracket the supremum of `loss` over the support, to which the samples belong."""
    if isinstance(support, Box):
        return _peak_on_box(loss, samples, support)
    points = np.concatenate([samples.points, support])
    values = loss(points)
    return Peak(values.max(), values.max(), points[values.argmax()])


def _peak_on_box(loss: Loss, samples: Samples, support: Box) -> Peak:
    some = thinned(samples.points, _MOST_SAMPLES)
    mean = samples.mean
    scales = samples.scales
    near = support.clip(along_rays(mean, scales, _NEAR))
    middle = support.clip(along_rays(mean, scales, _MIDDLE))
    points = np.concatenate([some, loss.attract(some, support), near, middle])
    values = loss(points)
    value = values.max()
    point = points[values.argmax()]

    if isinstance(loss, Violation):
        if value == 1 or not loss.region.reaches(support):
            return Peak(value, value, point)
    elif not support.bounded:
        far = support.clip(along_rays(mean, scales, _FAR))
        if _keeps_rising(loss(near).max(), loss(middle).max(), loss(far).max()):
            return Peak(np.inf, value, point, unbounded=True)

    upper = loss.envelope(support)[0]
    if loss.provable and upper > value:
        gap = _GAP_ON_LINE if samples.dimension == 1 else _GAP_IN_SPACE
        bound, leads = prove_excess(loss, Flat(samples), support, gap * (np.ptp(values) or 1.0), value)
        upper = min(upper, bound)
        points = np.concatenate([point[None], leads])
        at_leads = loss(points)
        value = at_leads.max()
        point = points[at_leads.argmax()]
    if upper < value:
        # The loss far out would make any fault look small, so round-off is judged around the samples.
        nearest = near[: len(near) // len(_NEAR)]
        scale = np.abs(loss(np.concatenate([some, nearest, point[None]]))).max()
        upper = checked_upper(upper, value, scale=scale)
    return Peak(upper, value, point)


def _keeps_rising(near: float, middle: float, far: float) -> bool:
    return far >= HUGE or far - middle > _STILL_RISING * (middle - near) > 0
