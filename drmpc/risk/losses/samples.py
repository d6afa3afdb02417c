"""Weighted samples, and the checks on what users pass as samples."""

from typing import NamedTuple, TypeVar

import numpy as np
from numpy.typing import ArrayLike

from drmpc._shared.checks import finite_array
from drmpc._shared.types import Array, Indices

Rows = TypeVar("Rows", Array, Indices)

DIVERGED = 1e100  # Stands for a margin of +inf, and keeps squares finite.
TINY = 1e-300  # Added to a divisor that may be 0
HUGE = 1e300  # Stands for an infinite loss, since its product with a weight of 0 is 0.
MOST_SAMPLES = 20_000_000
MOST_DIMENSIONS = 200

_SUM_ROUNDING = 1e-12  # The relative error allowed in a sum of weights
_FARTHEST_ORIGIN = 1e12  # In cells. Subtracting a larger number would blur which cell a point is in.


class Samples(NamedTuple):
    """A discrete distribution: the centre that an ambiguity set is given, or the worst case that it finds.

    Nothing is checked or copied here. The samples that drmpc passes to a set have been checked.

    Attributes:
        points: (n, d) outcomes. Margins have d = 1.
        weights: Their (n,) probabilities, which add up to 1.

    Example:
        >>> samples = dr.Samples.even(np.array([[0.0], [1.0], [1.0], [6.0]]))
        >>> samples.merged().weights.tolist()
        [0.25, 0.5, 0.25]
        >>> samples.cvar(0.5)
        3.5
    """

    points: Array
    weights: Array

    @classmethod
    def even(cls, points: Array) -> "Samples":
        """The distribution that gives each point the same weight.

        Args:
            points: (n, d) outcomes.
        """
        return cls(points, np.full(len(points), 1 / len(points)))

    @property
    def dimension(self) -> int:
        """d, the length of one point."""
        return self.points.shape[1]

    @property
    def mean(self) -> Array:
        """The (d,) weighted mean."""
        return self.weights @ self.points

    @property
    def spread(self) -> Array:
        """The (d,) standard deviations, exactly 0 on an axis where all samples agree."""
        offsets = self.points - self.points[0]
        unit = np.abs(offsets).max(axis=0) + TINY  # Keeps the squares in range.
        deviations = (offsets - self.weights @ offsets) / unit
        return unit * np.sqrt(self.weights @ deviations**2)

    @property
    def scales(self) -> Array:
        """A positive length for each axis: the spread, else the size of the one value there, else 1."""
        spread = self.spread
        size = np.abs(self.points[0])
        return np.where(spread > 0, spread, np.where(size > 0, size, 1.0))

    def merged(self, cell: Array | None = None) -> "Samples":
        """The distribution sorted, with each point once.

        Args:
            cell: The (d,) sides of a grid's cells. If given, the points of each cell merge into their centroid.
        """
        keys = self.points if cell is None else _cell_numbers(self.points, cell)
        order = np.lexsort(keys.T[::-1]) if self.dimension > 1 else np.argsort(keys[:, 0])
        keys = keys[order]
        points = self.points[order]
        weights = self.weights[order]

        opens_group = np.append(True, (keys[1:] != keys[:-1]).any(axis=1))
        starts = np.flatnonzero(opens_group)
        masses = np.add.reduceat(weights, starts)
        firsts = points[starts]
        if cell is None:
            return Samples(firsts, masses)
        # Measured from the first point of each cell, so that a lone point stays exactly where it is.
        moments = weights[:, None] * (points - firsts[np.cumsum(opens_group) - 1])
        return Samples(firsts + np.add.reduceat(moments, starts) / masses[:, None], masses)

    def mixed(self, other: "Samples", share: float) -> "Samples":
        """The mixture with another distribution, without points of weight 0.

        Args:
            other: A distribution of the same dimension.
            share: The weight of `other`, from 0 to 1.
        """
        points = np.concatenate([self.points, other.points])
        weights = np.concatenate([(1 - share) * self.weights, share * other.weights])
        return weighted_only(points, weights)

    def quantile(self, risk: float) -> float:
        """The least value that is exceeded with probability at most `risk`, for d = 1.

        Args:
            risk: A probability, such as 0.05 for the 95% quantile.
        """
        points, weights = self.merged()
        beyond = np.cumsum(weights[::-1])[::-1] - weights
        return float(points[np.argmax(beyond <= risk * (1 + _SUM_ROUNDING)), 0])

    def cvar(self, risk: float) -> float:
        """The conditional value at risk, for d = 1: the mean of the largest outcomes.

        Args:
            risk: The share of the outcomes that is averaged, above 0.
        """
        level = self.quantile(risk)
        return level + float(self.weights @ np.maximum(self.points[:, 0] - level, 0)) / risk


def _cell_numbers(points: Array, cell: Array) -> Array:
    """Each point's cell on a grid that passes through one of the points, unless that one lies far out."""
    origin = points[len(points) // 2]
    origin = np.where(np.abs(origin) <= _FARTHEST_ORIGIN * cell, origin, 0.0)
    return np.floor((points - origin) / cell)


def weighted_only(points: Array, weights: Array) -> Samples:
    """The points whose weight is above 0."""
    kept = weights > 0
    return Samples(points[kept], weights[kept])


def without_diverged(samples: Samples) -> Samples | None:
    """The distribution given that no entry has diverged, or None if all samples have."""
    kept = (np.abs(samples.points) < DIVERGED).all(axis=1) & (samples.weights > 0)
    if kept.all():
        return samples
    weights = samples.weights[kept]
    return Samples(samples.points[kept], weights / weights.sum()) if kept.any() else None


def difference(first: Samples, second: Samples) -> Samples:
    """The signed measure `first` − `second`, with each point once."""
    points = np.concatenate([first.points, second.points])
    weights = np.concatenate([first.weights, -second.weights])
    return Samples(points, weights).merged()


def thinned(points: Rows, most: int) -> Rows:
    """At most `most` of the points, at even steps."""
    return points[:: len(points) // most + 1]


def shrink(centre: Samples, candidate: Samples, distance: float, radius: float) -> Samples:
    """`candidate`, mixed with `centre` as far as it takes to bring `distance` down to `radius`."""
    if distance <= radius:
        return candidate
    return centre.mixed(candidate, radius / distance).merged()


def read_points(name: str, value: ArrayLike) -> Array:
    """`value`, of shape (n,) or (n, d), as finite (n, d) points."""
    points = finite_array(name, value)
    if points.ndim not in (1, 2) or points.size == 0:
        raise ValueError(f"{name} must have shape (n,) or (n, d) and not be empty, got shape {points.shape}")
    points = points.reshape(len(points), -1)
    if len(points) > MOST_SAMPLES or points.shape[1] > MOST_DIMENSIONS:
        raise ValueError(
            f"{name} is limited to {MOST_SAMPLES:,} points in {MOST_DIMENSIONS} dimensions, "
            f"got shape {points.shape}; each row is one point"
        )
    return np.ascontiguousarray(points)


def read_samples(samples: ArrayLike, weights: ArrayLike | None = None, name: str = "samples") -> Samples:
    """A user's samples, with their weights scaled to add up to 1. Those of weight 0 are left out."""
    points = read_points(name, samples)
    if weights is None:
        return Samples.even(points)
    shares = finite_array("weights", weights)
    if shares.shape != (len(points),):
        raise ValueError(f"weights must have shape ({len(points)},), one per sample, got {shares.shape}")
    if shares.min() < 0 or shares.max() == 0:
        raise ValueError(f"weights must be at least 0 and not all 0, got a least weight of {shares.min():g}")
    # Scaling by a power of 2 is exact, and keeps the sum from overflowing.
    shares = np.ldexp(shares, -np.frexp(shares.max())[1])
    return weighted_only(points, shares / shares.sum())
