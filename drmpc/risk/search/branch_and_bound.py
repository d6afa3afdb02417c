"""Proves how far a loss can exceed a function anywhere on a continuous support, by branch and bound.

The quantity to bound is  sup (loss − f)  over the support, for a dual function f. The support is covered by

- a bounded root box, which is cut into equal boxes, level by level. On each, f gives a quadratic above −f, and
  the loss bounds its sum with that quadratic;
- slabs outside the root, each of which f bounds as a whole.

A box is cut further while its bound is above a value that is known to be attained. Any other box is settled,
and its bound is kept. The result is the largest bound over a cover of the support. So it holds whichever boxes
were cut, and whenever the work stops: the constants here only decide how tight it is.
"""

import itertools
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence

import numpy as np

from drmpc._shared.types import Array, Indices
from drmpc.risk.losses.losses import Loss
from drmpc.risk.losses.quadratic import Quadratic
from drmpc.risk.losses.regions import Box
from drmpc.risk.losses.samples import Samples, thinned
from drmpc.risk.search.consistency import checked_upper

_WORK = 5e9  # The budget of one proof, in kernel values
_BOX_COST = 100  # What handling a box costs besides the dual function, in kernel values
_LEVEL_PARTS = 3  # One level may spend a third of what is left of the budget.
_MOST_VALUES = 1_500_000  # Boxes × dimension on one level, which limits the memory
_MOST_LEVELS = 60
_FULL_LEVEL_CUTS = 8  # A level of fewer than 2⁸ boxes takes no less time, so few boxes are cut more finely.
_MOST_PLAIN_CUTS = 3  # Otherwise a box is halved along this many sides at most.
_SMALLEST_BOX = 1e-12  # As a share of its centre. A smaller one is lost in round-off.
_LEADS = 48  # Open boxes on each level in which a point is tried
_FLAT_WINDOW = 1e6  # In standard deviations

LocalModel = Callable[[Array, Array], Quadratic]


class Dual(ABC):
    """A function f that is meant to lie above the loss, up to a constant."""

    scales: Array  # Lengths over which it changes
    cost: int  # Of one evaluation, in kernel values
    rounding: float = 0.0  # What its models allow for rounding errors

    @abstractmethod
    def __call__(self, points: Array) -> Array: ...

    def descent(self, points: Array) -> Array:
        """The direction in which f falls fastest, where that is cheap to find."""
        return np.zeros_like(points)

    @abstractmethod
    def models(self) -> Sequence[LocalModel]:
        """Ways to bound −f from above on boxes, given their centres and half widths; the cheapest first."""

    @abstractmethod
    def window(self) -> Box:
        """A bounded box outside which `beyond` applies."""

    @abstractmethod
    def beyond(self, loss: Loss, slab: Box) -> float:
        """An upper bound on loss − f over a box outside the window."""


class Flat(Dual):
    """f = 0, for bounding a loss alone."""

    cost = 1

    def __init__(self, samples: Samples) -> None:
        self.scales = samples.scales
        self._points = samples.points

    def __call__(self, points: Array) -> Array:
        return np.zeros(len(points))

    def models(self) -> Sequence[LocalModel]:
        return [lambda centres, half: Quadratic.constant(0.0, centres)]

    def window(self) -> Box:
        return Box().around(self._points, _FLAT_WINDOW * self.scales)

    def beyond(self, loss: Loss, slab: Box) -> float:
        return loss.envelope(slab)[0]


class _Incumbent:
    """The largest loss − f so far, and the points that came near it."""

    def __init__(self, loss: Loss, dual: Dual, support: Box, tolerance: float, value: float) -> None:
        self.value = value
        self.leads = [np.empty((0, len(dual.scales)))]
        self._loss = loss
        self._dual = dual
        self._support = support
        self._tolerance = tolerance
        self._seen = -np.inf  # At points of the support. The caller's `value` may be an estimate.
        self._size = tolerance  # Of the terms, against which round-off is judged

    @property
    def good_enough(self) -> float:
        """A box whose bound is no higher needs no cutting."""
        return self.value + self._tolerance

    def try_points(self, points: Array) -> None:
        points = self._support.clip(points)
        points = np.concatenate([points, self._loss.attract(points, self._support)])
        losses = self._loss(points)
        heights = self._dual(points)
        excess = losses - heights
        self.leads.append(points[excess > self.value - self._tolerance])
        self.value = max(self.value, excess.max())
        self._seen = max(self._seen, excess.max())
        self._size = max(self._size, (np.abs(losses) + np.abs(heights)).max())

    def checked(self, bound: float) -> float:
        return checked_upper(bound, self._seen, scale=self._size)


def prove_excess(
    loss: Loss, dual: Dual, support: Box, tolerance: float, attained: float
) -> tuple[float, Array]:
    """An upper bound on loss − f over `support`, and points at which it is large.

    The work ends once the bound is within `tolerance` of `attained`, or of a higher value that it comes across.
    """
    tolerance = max(tolerance, 2 * dual.rounding)  # The models cannot come nearer.
    best = _Incumbent(loss, dual, support, tolerance, attained)
    window = dual.window()
    root = Box(support.clip(window.lower), support.clip(window.upper))
    # The largest bound on the part of the support that the present boxes leave out
    settled = max((dual.beyond(loss, slab) for slab in _slabs(root, support)), default=-np.inf)

    half = (root.upper - root.lower) / 2
    centres, half = _subdivide((root.lower + half)[None], half, dual.scales, _FULL_LEVEL_CUTS)
    dimension = len(half)
    plain_cuts = min(dimension, _MOST_PLAIN_CUTS)
    boxes_left = _WORK / ((dual.cost + _BOX_COST) * (2 + dimension))

    for level in range(_MOST_LEVELS + 1):
        enough = max(best.good_enough, settled)
        bounds, offsets = _bound_boxes(loss, dual, centres, half, enough)
        boxes_left -= len(centres)
        unsettled = _highest_first(bounds, enough)
        if not len(unsettled):
            break
        tried = np.append(unsettled[: _LEADS // 2], thinned(unsettled, _LEADS))
        best.try_points(centres[tried] + offsets[tried])

        # If not all can be cut, the highest are.
        room = int(min(boxes_left / _LEVEL_PARTS, _MOST_VALUES / dimension)) >> plain_cuts
        unsettled = unsettled[bounds[unsettled] > best.good_enough][: max(room, 0)]
        if not len(unsettled) or level == _MOST_LEVELS:
            break
        if (half <= _SMALLEST_BOX * np.abs(centres[unsettled]).min(axis=0)).all():
            break
        settled = max(settled, np.delete(bounds, unsettled).max(initial=-np.inf))
        cuts = max(plain_cuts, _FULL_LEVEL_CUTS - len(unsettled).bit_length())
        centres, half = _subdivide(centres[unsettled], half, dual.scales, cuts)

    # The last level's boxes and the settled ones cover the support.
    return best.checked(max(settled, bounds.max())), np.concatenate(best.leads)


def _highest_first(bounds: Array, enough: float) -> Indices:
    """The boxes whose bound is above `enough`."""
    above = np.flatnonzero(bounds > enough)
    return above[np.argsort(-bounds[above])]


def _bound_boxes(loss: Loss, dual: Dual, centres: Array, half: Array, enough: float) -> tuple[Array, Array]:
    """Bounds on loss − f, and the offsets at which they may be reached. Each model takes what is unsettled."""
    bounds = np.full(len(centres), np.inf)
    offsets = np.zeros_like(centres)
    unsettled = np.arange(len(centres))
    for model in dual.models():
        values, where = loss.bound(model(centres[unsettled], half), centres[unsettled], half)
        better = values < bounds[unsettled]  # A NaN is not, so it settles nothing.
        bounds[unsettled[better]] = values[better]
        offsets[unsettled[better]] = where[better]
        unsettled = unsettled[bounds[unsettled] > enough]
        if not len(unsettled):
            break
    return bounds, offsets


def _subdivide(centres: Array, half: Array, scales: Array, cuts: int) -> tuple[Array, Array]:
    """Halve the longest side `cuts` times. Returns the centres and the half widths of the pieces."""
    pieces = np.ones(len(half), int)
    for _ in range(cuts):
        pieces[np.argmax(half / pieces / scales)] *= 2
    pieces[half == 0] = 1
    # The centres of n pieces lie at −(n − 1), −(n − 3), …, n − 1 of their own half widths.
    steps = np.array(list(itertools.product(*(range(1 - count, count, 2) for count in pieces))))
    half = half / pieces
    return (centres[:, None] + steps * half).reshape(-1, len(half)), half


def _slabs(root: Box, support: Box) -> list[Box]:
    """Boxes that cover the support outside `root`."""
    slabs = []
    for axis in np.eye(root.lower.size, dtype=bool):
        if (support.lower < root.lower)[axis]:
            slabs.append(Box(support.lower, np.where(axis, root.lower, support.upper)))
        if (support.upper > root.upper)[axis]:
            slabs.append(Box(np.where(axis, root.upper, support.lower), support.upper))
    return slabs
