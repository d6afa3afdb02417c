"""Proves how far a loss can exceed a function anywhere on a continuous support, by branch and bound."""

import itertools
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence

import numpy as np

from drmpc._checks import Array
from drmpc.risk.losses import Loss, Quadratic
from drmpc.risk.regions import Box
from drmpc.risk.samples import Samples

_WORK = 1.5e9  # Limits boxes × cost on one level. Past it the bound gets looser, never wrong.
_MOST_BOXES = 400_000
_LEADS = 48

Model = Callable[[Array, Array], Quadratic]


class Dual(ABC):
    """A function f that is meant to lie above the loss, up to a constant."""

    scales: Array  # Lengths over which it changes
    cost: int  # Of one evaluation, in kernel values

    @abstractmethod
    def __call__(self, points: Array) -> Array: ...

    def descent(self, points: Array) -> Array:
        """The direction in which f falls fastest, where that is cheap to find."""
        return np.zeros_like(points)

    @abstractmethod
    def models(self) -> Sequence[Model]:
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

    def models(self) -> Sequence[Model]:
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
    window = dual.window()
    root = Box(support.clip(window.lower), support.clip(window.upper))
    bound = max((dual.beyond(loss, slab) for slab in _slabs(root, support)), default=-np.inf)
    half = (root.upper - root.lower) / 2
    centres, leads = (root.lower + half)[None], [np.empty((0, len(half)))]
    centres, half = _subdivide(centres, half, dual.scales, 8)
    most = int(min(_MOST_BOXES, _WORK / (dual.cost * (2 + len(half))), 4e6 / len(half)))
    last_level = 40 * len(half) if len(half) <= 3 else 24

    for level in range(last_level + 1):
        bounds, offsets = np.full(len(centres), np.inf), np.zeros_like(centres)
        open_ = np.arange(len(centres))
        for model in dual.models():
            some = centres[open_]
            values, where = loss.bound(model(some, half), some, half)
            better = values < bounds[open_]
            bounds[open_[better]], offsets[open_[better]] = values[better], where[better]
            open_ = open_[bounds[open_] > max(attained + tolerance, bound)]
            if not len(open_):
                return max(bound, bounds.max()), np.concatenate(leads)

        open_ = open_[np.argsort(-bounds[open_])]
        tried = np.append(open_[: _LEADS // 2], open_[:: len(open_) // _LEADS + 1])
        points = support.clip(centres[tried] + offsets[tried])
        points = np.concatenate([points, loss.attract(points, support)])
        excess = loss(points) - dual(points)
        leads.append(points[excess > attained - tolerance])
        attained = max(attained, excess.max())

        open_ = open_[bounds[open_] > attained + tolerance][: most // 2 ** min(len(half), 3)]
        if (
            level == last_level
            or not len(open_)
            or (half <= 1e-11 * np.abs(centres[open_]).min(axis=0)).all()
        ):
            break
        settled = np.ones(len(centres), bool)
        settled[open_] = False
        bound = max(bound, bounds[settled].max(initial=-np.inf))
        centres, half = _subdivide(
            centres[open_],
            half,
            dual.scales,
            max(3, int(np.log2(256 / len(open_)))) if len(open_) < 32 else 0,
        )
    return max(bound, bounds.max()), np.concatenate(leads)


def _subdivide(centres: Array, half: Array, scales: Array, cuts: int) -> tuple[Array, Array]:
    """Halve the longest sides: `cuts` times, or by default once for each of up to three axes."""
    pieces = np.ones(len(half), int)
    for _ in range(cuts or min(len(half), 3)):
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
