"""The worst drift and spread where the samples themselves are the draw.

A point x becomes c + s (x − c) + m σ on each axis, held inside the support. For s in an interval and |m| ≤ mean that
is a box for each point, and the mean of the losses' bounds on these boxes bounds the mean loss. One s serves all
points, so cutting its range into cells sharpens the bound.
"""

import itertools
from dataclasses import dataclass

import numpy as np

from drmpc._shared.types import Array
from drmpc.risk.losses.losses import Loss, Violation
from drmpc.risk.losses.quadratic import Quadratic
from drmpc.risk.losses.regions import Box
from drmpc.risk.losses.samples import Samples

_MOST_CELLS = 64  # On the line they leave a gap of about 1% of a loss's range.
_CLOSED_GAP = 1e-9  # As a share of the loss's range


@dataclass(frozen=True, eq=False)
class Moves:
    """The places to which points may move.

    Attributes:
        centre: c, (d,).
        drift: mean · σ, (d,).
        spread: The largest s.
        support: Where outcomes can lie.
    """

    centre: Array
    drift: Array
    spread: float
    support: Box

    def boxes(
        self, points: Array, least: Array | float = 0.0, most: Array | None = None
    ) -> tuple[Array, Array]:
        """The (n, d) lower and upper ends for s from `least` to `most`, which is by default the largest."""
        narrow = self._stretched(points, least)
        wide = self._stretched(points, self.spread if most is None else most)
        low = np.minimum(narrow, wide) - self.drift
        high = np.maximum(narrow, wide) + self.drift
        return self.support.clip(low), self.support.clip(high)

    def _stretched(self, points: Array, spread: Array | float) -> Array:
        """c + s (x − c), in a form that gives exactly x at s = 1. Else rounding could lose a violation."""
        return spread * points + (1 - spread) * self.centre

    def highest(
        self, loss: Loss, points: Array, least: Array | float = 0.0, most: Array | None = None
    ) -> Array:
        """(n,) bounds on the loss over those boxes."""
        low, high = self.boxes(points, least, most)
        centres = (low + high) / 2
        return loss.bound(Quadratic.constant(0.0, centres), centres, (high - low) / 2)[0]

    def attack(self, loss: Loss, points: Array, spread: Array) -> Array:
        """The points at this s, (d,), each drifted uphill along one axis after the other."""
        score = loss.region.margin if isinstance(loss, Violation) else loss
        moved = self.support.clip(self._stretched(points, spread))
        for axis, ends in itertools.product(range(points.shape[1]), self.boxes(points, spread, spread)):
            trial = moved.copy()
            trial[:, axis] = ends[:, axis]
            moved = np.where((score(trial) > score(moved))[:, None], trial, moved)
        return moved


def worst_moves(moves: Moves, samples: Samples, loss: Loss, share: float) -> tuple[float, Samples]:
    """A bound on the losses' sum over the worst `share` of the mass, and the moved samples that come closest."""
    points, weights = samples

    def total(values: Array) -> float:
        if not np.isfinite(values).all():
            return np.inf
        return share * Samples(values[:, None], weights).cvar(share)

    widest = np.full(samples.dimension, moves.spread)
    best = moves.attack(loss, points, widest)
    upper = total(moves.highest(loss, points))
    if upper - total(loss(best)) <= _CLOSED_GAP * np.ptp(loss(best)) or upper == np.inf:
        return upper, Samples(best, weights)

    per_axis = int(_MOST_CELLS ** (1 / samples.dimension) + _CLOSED_GAP)
    width = moves.spread / per_axis
    starts = width * np.array(list(itertools.product(range(per_axis), repeat=samples.dimension)))
    bounds = [total(moves.highest(loss, points, start, start + width)) for start in starts]
    start = starts[np.argmax(bounds)]
    attacks = [best, *(moves.attack(loss, points, spread) for spread in (start, start + width))]
    return min(upper, max(bounds)), Samples(max(attacks, key=lambda moved: total(loss(moved))), weights)
