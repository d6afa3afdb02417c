"""Boxes, polytopes and ellipsoids: safe sets, and in the case of a box also supports."""

from abc import ABC, abstractmethod
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike, NDArray

from drmpc._shared.checks import as_array, finite_array
from drmpc._shared.types import Array

_NUDGE = 1e-12  # The relative step past a boundary that makes a point unsafe


class Region(ABC):
    """A safe set. A point is unsafe when its margin is above 0, so the boundary is safe."""

    @abstractmethod
    def margin(self, points: Array) -> Array:
        """(n,) margins of (n, d) points."""

    @abstractmethod
    def on(self, support: "Box") -> "Region":
        """The region as it matters on `support`, after a check of its dimension."""

    @abstractmethod
    def faces(self, centres: Array, half: Array) -> list[tuple[Array, Array]]:
        """Pairs (value, slope): an unsafe centre + δ, |δ| ≤ half, has value + slope·δ > 0 for one of them."""

    @abstractmethod
    def reaches(self, box: "Box") -> bool:
        """Whether `box`, which may be unbounded, can hold an unsafe point."""

    def exits(self, points: Array, support: "Box") -> tuple[Array, Array] | None:
        """For each point, a lower bound on its distance to the unsafe part of `support`, and a point there."""
        return None


@dataclass(frozen=True, init=False, repr=False, eq=False)
class Box:
    """The points with `lower` ≤ x ≤ `upper`. Ends may be infinite, and a scalar end holds for every axis."""

    lower: Array
    upper: Array

    def __init__(self, lower: ArrayLike = -np.inf, upper: ArrayLike = np.inf) -> None:
        low, high = np.atleast_1d(as_array("lower", lower)), np.atleast_1d(as_array("upper", upper))
        if low.ndim > 1 or high.ndim > 1 or (low.size != high.size and 1 not in (low.size, high.size)):
            raise ValueError(
                f"lower and upper must be scalars or of one length, got {low.shape} and {high.shape}"
            )
        if not ((low <= high) & (low < np.inf) & (high > -np.inf)).all():
            raise ValueError(
                f"a Box needs lower <= upper and no NaN, got lower={lower!r} and upper={upper!r}"
            )
        zeros = np.zeros(max(low.size, high.size))
        object.__setattr__(self, "lower", low + zeros)
        object.__setattr__(self, "upper", high + zeros)

    def __repr__(self) -> str:
        ends = [end.item() if end.size == 1 else end.tolist() for end in (self.lower, self.upper)]
        return f"Box({ends[0]}, {ends[1]})"

    @property
    def bounded(self) -> bool:
        return bool(np.isfinite(self.upper - self.lower).all())

    @property
    def whole(self) -> bool:
        return bool(np.isinf(self.lower).all() and np.isinf(self.upper).all())

    def sized(self, dimension: int, name: str) -> "Box":
        if self.lower.size not in (1, dimension):
            raise ValueError(f"{name} has dimension {self.lower.size}, but the samples have {dimension}")
        return self if self.lower.size == dimension else Box(self.lower + np.zeros(dimension), self.upper)

    def contains(self, points: Array) -> NDArray[np.bool_]:
        return np.all((points >= self.lower) & (points <= self.upper), axis=1)

    def clip(self, points: Array) -> Array:
        return np.minimum(np.maximum(points, self.lower), self.upper)

    def highest(self, slopes: Array) -> Array:
        """The supremum over the box of slope·x, for each row of `slopes`."""
        return (slopes * np.where(slopes > 0, self.upper, np.where(slopes < 0, self.lower, 0.0))).sum(axis=-1)

    def as_polytope(self) -> "Polytope":
        normals = np.concatenate([np.eye(self.lower.size), -np.eye(self.lower.size)])
        offsets = np.concatenate([self.upper, -self.lower])
        return Polytope(normals[offsets < np.inf], offsets[offsets < np.inf])


class Polytope(Region):
    """The points with A x ≤ b."""

    def __init__(self, A: ArrayLike, b: ArrayLike) -> None:
        self.A, self.b = np.atleast_2d(finite_array("A", A)), np.atleast_1d(finite_array("b", b))
        if self.A.ndim != 2 or self.b.shape != (len(self.A),):
            raise ValueError(
                f"A must have shape (m, d) and b shape (m,), got {self.A.shape} and {self.b.shape}"
            )
        if not self.A.any(axis=1).all():
            raise ValueError(f"row {np.argmin(self.A.any(axis=1))} of A is zero; remove it")

    def __repr__(self) -> str:
        return f"Polytope({self.A.tolist()}, {self.b.tolist()})"

    def margin(self, points: Array) -> Array:
        return (self.A @ points.T - self.b[:, None]).max(axis=0, initial=-np.inf)

    def on(self, support: Box) -> "Polytope":
        if self.A.shape[1] != support.lower.size:
            raise ValueError(
                f"safe has dimension {self.A.shape[1]}, but the samples have {support.lower.size}"
            )
        crossed = support.highest(self.A) > self.b
        return self if crossed.all() else Polytope(self.A[crossed], self.b[crossed])

    def faces(self, centres: Array, half: Array) -> list[tuple[Array, Array]]:
        return [(centres @ normal - offset, normal) for normal, offset in zip(self.A, self.b, strict=True)]

    def reaches(self, box: Box) -> bool:
        return bool((box.highest(self.A) > self.b).any())

    def exits(self, points: Array, support: Box) -> tuple[Array, Array]:
        distances, nearest = np.full(len(points), np.inf), points.copy()
        for normal, offset in zip(self.A, self.b, strict=True):
            moved = _project(points, normal, offset, support)
            lengths = np.linalg.norm(moved - points, axis=1)
            closer = lengths < distances
            size = np.abs(moved) @ np.abs(normal) + np.abs(points) @ np.abs(normal) + 1e-280
            moved = support.clip(moved + np.outer(_NUDGE * size / (normal @ normal), normal))
            distances, nearest = (
                np.where(closer, lengths, distances),
                np.where(closer[:, None], moved, nearest),
            )
        return distances, nearest


def _project(points: Array, normal: Array, offset: float, support: Box) -> Array:
    """The nearest points of `support` with normal·x ≥ offset: slide along the normal, less each blocked axis."""
    moved, wall = points, np.where(normal > 0, support.upper, support.lower)
    for _ in range(1 if support.whole else np.count_nonzero(normal)):
        direction = np.where(moved == wall, 0.0, normal)
        length = np.maximum(offset - moved @ normal, 0) / np.maximum(direction @ normal, 1e-300)
        moved = support.clip(moved + np.minimum(length, 1e300)[:, None] * direction)
    return moved


class Ellipsoid(Region):
    """The points with (x − center)ᵀ shape⁻¹ (x − center) ≤ 1. A ball of radius r has shape r² I."""

    def __init__(self, center: ArrayLike, shape: ArrayLike) -> None:
        self.center = np.atleast_1d(finite_array("center", center))
        self.shape = np.atleast_2d(finite_array("shape", shape))
        if self.center.ndim != 1 or self.shape.shape != 2 * self.center.shape:
            raise ValueError(
                f"center must have shape (d,) and shape (d, d), got {self.center.shape} and {self.shape.shape}"
            )
        self._squares, self._axes = np.linalg.eigh(self.shape)
        if self._squares[0] <= 0 or not np.allclose(self.shape, self.shape.T, rtol=1e-9, atol=0):
            raise ValueError(f"shape must be symmetric and positive definite, got {self.shape.tolist()}")
        self._inverse = np.linalg.inv(self.shape)

    def __repr__(self) -> str:
        return f"Ellipsoid({self.center.tolist()}, {self.shape.tolist()})"

    def margin(self, points: Array) -> Array:
        offsets = points - self.center
        return np.einsum("ij,ij->i", offsets @ self._inverse, offsets) - 1

    def on(self, support: Box) -> "Ellipsoid":
        if self.center.size != support.lower.size:
            raise ValueError(
                f"safe has dimension {self.center.size}, but the samples have {support.lower.size}"
            )
        return self

    def faces(self, centres: Array, half: Array) -> list[tuple[Array, Array]]:
        bulge = half @ np.abs(self._inverse) @ half
        return [(self.margin(centres) + bulge, 2 * (centres - self.center) @ self._inverse)]

    def reaches(self, box: Box) -> bool:
        if not box.bounded:
            return True
        half = (box.upper - box.lower) / 2
        [(value, slope)] = self.faces((box.lower + half)[None], half)
        return bool(value[0] + np.abs(slope[0]) @ half > 0)

    def exits(self, points: Array, support: Box) -> tuple[Array, Array]:
        # In the principal axes the nearest boundary point is x · squares / (squares − μ), with μ under the
        # least square. Every such μ bounds the squared distance from below by its Lagrangian.
        local, squares = (points - self.center) @ self._axes, self._squares
        excess, low, high = squares - squares[0], np.full(len(points), -30.0), np.zeros(len(points))
        for _ in range(45):  # Bisection on the logarithm of 1 − μ / least square
            middle = (low + high) / 2
            outside = (local**2 * squares / (excess + squares[0] * np.exp(middle)[:, None]) ** 2).sum(
                axis=1
            ) > 1
            low, high = np.where(outside, middle, low), np.where(outside, high, middle)
        room = excess + squares[0] * np.exp(high)[:, None]
        multiplier = -squares[0] * np.expm1(high)
        squared = multiplier * (1 - (local**2 / room).sum(axis=1))
        moved = local * squares / room
        missing = np.maximum(1 + 1e3 * _NUDGE - (moved**2 / squares).sum(axis=1), 0)
        moved[:, 0] = np.copysign(np.sqrt(moved[:, 0] ** 2 + missing * squares[0]), local[:, 0])
        return np.sqrt(np.maximum(squared, 0)), support.clip(moved @ self._axes.T + self.center)


Support = Box | Array  # A box that may be unbounded, or (m, d) points
