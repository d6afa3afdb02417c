"""Weighted samples, and the checks on what users pass as samples."""

from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from drmpc._shared.checks import finite_array
from drmpc._shared.types import Array

DIVERGED = 1e100  # Stands for a margin of +inf, and keeps squares finite.
MOST_SAMPLES = 20_000_000
MOST_DIMENSIONS = 200


class Samples(NamedTuple):
    """A discrete distribution: `points` (n, d) and `weights` (n,) that add up to 1."""

    points: Array
    weights: Array

    @classmethod
    def even(cls, points: Array) -> "Samples":
        return cls(points, np.full(len(points), 1 / len(points)))

    @property
    def dimension(self) -> int:
        return self.points.shape[1]

    @property
    def mean(self) -> Array:
        return self.weights @ self.points

    @property
    def spread(self) -> Array:
        """The standard deviation on each axis, exactly 0 where all samples agree."""
        offsets = self.points - self.points[0]
        unit = np.abs(offsets).max(axis=0) + 1e-300  # Keeps the squares in range.
        return unit * np.sqrt(self.weights @ ((offsets - self.weights @ offsets) / unit) ** 2)

    @property
    def scales(self) -> Array:
        """A positive length for each axis."""
        spread, size = self.spread, np.abs(self.points[0])
        return np.where(spread > 0, spread, np.where(size > 0, size, 1.0))

    def merged(self, cell: Array | None = None) -> "Samples":
        """The distribution sorted, with each point once; or with one centroid per grid `cell` of that size."""
        keys = (
            self.points
            if cell is None
            else np.floor((self.points - self.points[len(self.points) // 2]) / cell)
        )
        order = np.lexsort(keys.T[::-1]) if self.dimension > 1 else np.argsort(keys[:, 0])
        keys, points, weights = keys[order], self.points[order], self.weights[order]
        first = np.append(True, (keys[1:] != keys[:-1]).any(axis=1))
        starts = np.flatnonzero(first)
        masses, centres = np.add.reduceat(weights, starts), points[starts]
        if cell is not None:
            moments = weights[:, None] * (points - centres[np.cumsum(first) - 1])
            centres = centres + np.add.reduceat(moments, starts) / masses[:, None]
        return Samples(centres, masses)

    def mixed(self, other: "Samples", share: float) -> "Samples":
        """The mixture that gives `other` the weight `share`."""
        weights = np.concatenate([(1 - share) * self.weights, share * other.weights])
        return Samples(np.concatenate([self.points, other.points])[weights > 0], weights[weights > 0])

    def quantile(self, risk: float) -> float:
        """The least value that is exceeded with probability at most `risk`, on the line."""
        points, weights = self.merged()
        beyond = np.cumsum(weights[::-1])[::-1] - weights
        return float(points[np.argmax(beyond <= risk * (1 + 1e-12)), 0])

    def cvar(self, risk: float) -> float:
        """The mean of the worst share `risk` of the outcomes, on the line."""
        level = self.quantile(risk)
        return level + float(self.weights @ np.maximum(self.points[:, 0] - level, 0)) / risk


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
    points = read_points(name, samples)
    if weights is None:
        return Samples.even(points)
    shares = finite_array("weights", weights)
    if shares.shape != (len(points),):
        raise ValueError(f"weights must have shape ({len(points)},), one per sample, got {shares.shape}")
    if shares.min() < 0 or shares.max() == 0:
        raise ValueError(f"weights must be at least 0 and not all 0, got a least weight of {shares.min():g}")
    return Samples(points[shares > 0], shares[shares > 0] / shares.sum())


def shrink(centre: Samples, candidate: Samples, distance: float, radius: float) -> Samples:
    """`candidate`, mixed with `centre` as far as it takes to bring `distance` down to `radius`."""
    return candidate if distance <= radius else centre.mixed(candidate, radius / distance).merged()
