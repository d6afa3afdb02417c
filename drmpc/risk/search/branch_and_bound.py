"""Proves how far a loss can exceed a function anywhere on a continuous support, by branch and bound."""

import itertools
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence

import numpy as np

from drmpc._shared.types import Array
from drmpc.risk.losses.losses import Loss, Quadratic
from drmpc.risk.losses.regions import Box
from drmpc.risk.losses.samples import Samples

_WORK = 5e9  # Limits boxes × cost. Past it the bound gets looser, never wrong.
_MOST_VALUES = 1_500_000  # Boxes × dimension on one level
_MOST_LEVELS = 60
_LEADS = 48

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

    def __init__(self, samples: Samples) -> None:
        self.scales, self.cost, self._points = samples.scales, 1, samples.points

    def __call__(self, points: Array) -> Array:
        return np.zeros(len(points))

    def models(self) -> Sequence[LocalModel]:
        return [
            lambda centres, half: Quadratic(self(centres), np.zeros_like(centres), np.zeros_like(centres))
        ]

    def window(self) -> Box:
        return Box(self._points.min(axis=0) - 1e6 * self.scales, self._points.max(axis=0) + 1e6 * self.scales)

    def beyond(self, loss: Loss, slab: Box) -> float:
        return loss.envelope(slab)[0]


def prove_excess(
    loss: Loss, dual: Dual, support: Box, tolerance: float, attained: float
) -> tuple[float, Array]:
    """An upper bound on loss − f over `support`, and points at which it is large.

    The work ends once the bound is within `tolerance` of a value that is known to be `attained`.
    """
    window, tolerance = dual.window(), max(tolerance, 2 * dual.rounding)
    root = Box(support.clip(window.lower), support.clip(window.upper))
    settled = max((dual.beyond(loss, slab) for slab in _slabs(root, support)), default=-np.inf)
    half = (root.upper - root.lower) / 2
    centres, half = _subdivide((root.lower + half)[None], half, dual.scales, 8)
    cuts, leads = min(len(half), 3), [centres[:0]]
    budget = _WORK / ((dual.cost + 100) * (2 + len(half)))

    for level in range(_MOST_LEVELS + 1):
        bounds, offsets = _bound_boxes(loss, dual, centres, half, max(attained + tolerance, settled))
        budget -= len(centres)
        open_ = np.flatnonzero(bounds > max(attained + tolerance, settled))
        if len(open_):
            open_ = open_[np.argsort(-bounds[open_])]
            tried = np.append(open_[: _LEADS // 2], open_[:: len(open_) // _LEADS + 1])
            points = support.clip(centres[tried] + offsets[tried])
            points = np.concatenate([points, loss.attract(points, support)])
            excess = loss(points) - dual(points)
            leads.append(points[excess > attained - tolerance])
            attained = max(attained, excess.max())
            # If not all can be refined, the worst are.
            room = int(min(budget / 3, _MOST_VALUES / len(half))) >> cuts
            open_ = open_[bounds[open_] > attained + tolerance][: max(room, 0)]
        if not len(open_) or level == _MOST_LEVELS or (half <= 1e-12 * np.abs(centres[open_]).min(0)).all():
            break
        bounds[open_] = -np.inf
        settled = max(settled, bounds.max())
        centres, half = _subdivide(centres[open_], half, dual.scales, max(cuts, 8 - len(open_).bit_length()))
    return max(settled, bounds.max()), np.concatenate(leads)


def _bound_boxes(loss: Loss, dual: Dual, centres: Array, half: Array, enough: float) -> tuple[Array, Array]:
    """Bounds on loss − f, and the offsets at which they may be reached. Each model takes what is still open."""
    bounds, offsets, open_ = np.full(len(centres), np.inf), np.zeros_like(centres), np.arange(len(centres))
    for model in dual.models():
        if len(open_):
            values, where = loss.bound(model(centres[open_], half), centres[open_], half)
            better = values < bounds[open_]
            bounds[open_[better]], offsets[open_[better]] = values[better], where[better]
            open_ = open_[bounds[open_] > enough]
    return bounds, offsets


def _subdivide(centres: Array, half: Array, scales: Array, cuts: int) -> tuple[Array, Array]:
    """Halve the longest sides `cuts` times."""
    pieces = np.ones(len(half), int)
    for _ in range(cuts):
        pieces[np.argmax(half / pieces / scales)] *= 2
    pieces[half == 0] = 1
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
