"""Bets that a stream hits a tail more often than its ambiguity set allows. They suit any set."""

import numpy as np

from drmpc._shared.types import Array
from drmpc.risk.losses.losses import Violation
from drmpc.risk.losses.regions import Box, Polytope
from drmpc.risk.sets.base import AmbiguitySet
from drmpc.risk.sets.mmd.ball import MMDBall
from drmpc.shifts.wealth import event_factors

# Shares of the samples beyond the levels that are watched. The largest sees a spread that shrinks.
_TAIL_SHARES = np.array([0.7, 0.5, 0.15, 0.05, 0.02, 0.005])
# A set that moves mass allows much of it just past the samples, so further levels lie these many times as far from
# the median as the level of `_FAR_SHARE`.
_FAR_REACHES = np.array([1.5, 2.0, 3.0])
_FAR_SHARE = 0.02
# Each level is raised a little, so that the error in a worked-out residual cannot lift a whole atom over it.
_CLEARANCE = 1e-3  # In standard deviations
_CONSTANT_CLEARANCE = 1e-6  # For an axis that has none
_MOST_SAMPLES = 20_000  # They bound a tail of 2% to within half a point.


class TailBets:
    """Bets on both tails of each axis, at several levels, against the set's own worst-case probabilities.

    Args:
        ambiguity: The set around the samples' source.
        shaping: (n, d) samples that place the levels.
        reference: Other samples, in random order.
        delta: The chance that those misrepresent their source, so that the bets are not fair.

    Attributes:
        can_win: Whether the set bounds the probability of any tail.
    """

    def __init__(self, ambiguity: AmbiguitySet, shaping: Array, reference: Array, delta: float) -> None:
        dimension = shaping.shape[1]
        self._directions = np.concatenate([np.eye(dimension), -np.eye(dimension)])
        self._levels = _levels(shaping @ self._directions.T)
        self._bounds = _tail_bounds(
            ambiguity,
            reference[:_MOST_SAMPLES],
            np.tile(self._directions, (len(self._levels), 1)),
            self._levels.ravel(),
            delta / self._levels.size,
        )
        self.can_win = bool((self._bounds < 1).any())

    def factors(self, points: Array) -> Array:
        """(n, bet), for the (n, d) next points."""
        hits = (points @ self._directions.T)[:, None] > self._levels
        return event_factors(hits.reshape(len(points), -1), self._bounds)


def _levels(values: Array) -> Array:
    """(level, direction), from (n, direction) samples."""
    near = np.quantile(values, 1 - _TAIL_SHARES, axis=0)
    median, edge = np.quantile(values, [0.5, 1 - _FAR_SHARE], axis=0)
    far = median + np.outer(_FAR_REACHES, edge - median)
    clearance = np.where(np.ptp(values, axis=0) > 0, _CLEARANCE * values.std(axis=0), _CONSTANT_CLEARANCE)
    return np.concatenate([near, far]) + clearance


def _tail_bounds(
    ambiguity: AmbiguitySet, points: Array, normals: Array, limits: Array, delta: float
) -> Array:
    """For each normal and limit, the worst P(normal · x > limit) in the set around the source of the points."""
    dimension = points.shape[1]
    space = Box().sized(dimension, "support")
    ambiguity.check_confidence(space)
    if dimension == 1 and isinstance(ambiguity, MMDBall):
        # A radial kernel is blind to the sign, so each tail is a margin, and those are bounded far faster.
        ends = np.tile([-np.inf, np.inf], (len(limits), 1))
        return ambiguity.margin_bounds(normals @ points.T, limits, ends, delta).risk
    tails = (Violation(Polytope([normal], [limit])) for normal, limit in zip(normals, limits, strict=True))
    return np.array([ambiguity.confident_bound(points, tail, space, delta)[0] for tail in tails])
