"""Boxes, polytopes and ellipsoids: safe sets, and in the case of a box also supports."""

from abc import ABC, abstractmethod
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

from drmpc._shared.checks import as_array, finite_array
from drmpc._shared.frozen import Frozen
from drmpc._shared.types import Array, Mask
from drmpc.risk.losses._nearest import beyond_plane, outside_ellipsoid

_PAST_FACE = 1e-12  # The relative step past a face that makes a point unsafe in spite of round-off
_LEAST_SIZE = 1e-280  # Keeps that step above 0 at the origin.
_SYMMETRY = 1e-9  # The relative round-off allowed between a matrix and its transpose


def along_axes(slopes: Array, half: Array) -> Array:
    """Σ slopes · half over the last axis. The half widths are (d,) for all boxes, or (n, d)."""
    return slopes @ half if half.ndim == 1 else (slopes * half).sum(axis=-1)


def _read_only(array: Array) -> Array:
    """A copy that neither its giver nor a later reader can edit."""
    copy = np.array(array)
    copy.setflags(write=False)
    return copy


@dataclass(frozen=True, init=False, repr=False, eq=False)
class Box:
    """The points with `lower` ≤ x ≤ `upper`, as a safe set or a support. `Box()` is the whole space.

    Args:
        lower: The lower end on each axis, which may be −inf. A scalar holds for every axis.
        upper: The upper end on each axis, which may be inf. A scalar holds for every axis.

    Attributes:
        lower: The lower ends, as a read-only array.
        upper: The upper ends, likewise and of the same length.

    Raises:
        ValueError: If an end is NaN, `lower` is above `upper`, or their lengths differ.
        TypeError: If an end is not made of real numbers.

    Example:
        >>> box = dr.Box([0.0, -1.0], 2.0)
        >>> box.contains(np.array([[1.0, 2.0], [-1.0, 0.0]])).tolist()
        [True, False]
    """

    lower: Array
    upper: Array

    def __init__(self, lower: ArrayLike = -np.inf, upper: ArrayLike = np.inf) -> None:
        low = np.atleast_1d(as_array("lower", lower))
        high = np.atleast_1d(as_array("upper", upper))
        lengths_fit = low.size == high.size or 1 in (low.size, high.size)
        if low.ndim > 1 or high.ndim > 1 or not lengths_fit:
            raise ValueError(
                f"lower and upper must be scalars or of one length, got {low.shape} and {high.shape}"
            )
        if not ((low <= high) & (low < np.inf) & (high > -np.inf)).all():
            raise ValueError(
                f"a Box needs lower <= upper and no NaN, got lower={lower!r} and upper={upper!r}"
            )
        ends = np.empty((2, max(low.size, high.size)))
        ends[0] = low
        ends[1] = high
        ends.setflags(write=False)
        object.__setattr__(self, "lower", ends[0])
        object.__setattr__(self, "upper", ends[1])

    def __repr__(self) -> str:
        ends = [end.item() if end.size == 1 else end.tolist() for end in (self.lower, self.upper)]
        return f"Box({ends[0]}, {ends[1]})"

    @property
    def bounded(self) -> bool:
        """Whether every end is finite."""
        return bool(np.isfinite(self.upper - self.lower).all())

    @property
    def whole(self) -> bool:
        """Whether no end is finite."""
        return bool(np.isinf(self.lower).all() and np.isinf(self.upper).all())

    def sized(self, dimension: int, name: str) -> "Box":
        """The box with scalar ends repeated for every axis.

        Args:
            dimension: The number of axes that the samples have.
            name: What the error calls the box, such as "support".

        Raises:
            ValueError: If the box has another dimension.
        """
        if self.lower.size == dimension:
            return self
        if self.lower.size != 1:
            raise ValueError(f"{name} has dimension {self.lower.size}, but the samples have {dimension}")
        return Box(np.repeat(self.lower, dimension), self.upper)

    def contains(self, points: Array) -> Mask:
        """Whether each point is in the box or on its boundary.

        Args:
            points: (n, d) points.
        """
        return np.all((points >= self.lower) & (points <= self.upper), axis=1)

    def clip(self, points: Array) -> Array:
        """The nearest point of the box to each point.

        Args:
            points: (n, d) points.
        """
        return np.minimum(np.maximum(points, self.lower), self.upper)

    def highest(self, slopes: Array) -> Array:
        """The support function: the (m,) suprema of slope·x over the box, which may be inf.

        Args:
            slopes: (m, d), one slope to a row.
        """
        corners = np.where(slopes > 0, self.upper, self.lower)
        corners = np.where(slopes == 0, 0.0, corners)  # 0 · ∞ would be NaN.
        return (slopes * corners).sum(axis=-1)

    def around(self, points: Array, reach: Array) -> "Box":
        """The bounded box that keeps the finite ends, and has the others a little beyond some points.

        Args:
            points: (n, d) points in the box.
            reach: How far beyond them to go, on each axis.
        """
        lower = np.where(np.isfinite(self.lower), self.lower, points.min(axis=0) - reach)
        upper = np.where(np.isfinite(self.upper), self.upper, points.max(axis=0) + reach)
        return Box(lower, upper)

    def as_polytope(self) -> "Polytope":
        """The same set, with one face for each finite end."""
        axes = np.eye(self.lower.size)
        normals = np.concatenate([axes, -axes])
        offsets = np.concatenate([self.upper, -self.lower])
        finite = offsets < np.inf
        return Polytope(normals[finite], offsets[finite])


Support = Box | Array  # A box that may be unbounded, or (m, d) points


class Region(ABC):
    """A safe set. A point is unsafe when its margin is above 0, so the boundary is safe.

    `Polytope` and `Ellipsoid` are regions, and a `Box` or a margin function given as `safe` is turned into
    one. An ambiguity set meets it as `Violation.region`. Proofs rest on `faces`, `reaches` and `exits`, so
    a subclass may err in them only towards calling more points unsafe.
    """

    @property
    def provable(self) -> bool:
        """Whether anything is known of the margin between the points at which it is evaluated."""
        return True

    @abstractmethod
    def margin(self, points: Array) -> Array:
        """The (n,) margins, which are above 0 at unsafe points.

        Args:
            points: (n, d) points.
        """

    @abstractmethod
    def on(self, support: Box) -> "Region":
        """A region with the same unsafe points in `support`, which may be simpler.

        Args:
            support: Where outcomes can lie, with one pair of ends for each axis.

        Raises:
            ValueError: If the region has another dimension.
        """

    @abstractmethod
    def faces(self, centres: Array, half: Array) -> list[tuple[Array, Array]]:
        """Half-spaces that cover the unsafe part of each of n boxes.

        Args:
            centres: The (n, d) centres of the boxes.
            half: Their half widths, (d,) or (n, d).

        Returns:
            Pairs of an (n,) value and an (n, d) or (d,) slope. If centre + δ is an unsafe point of its box,
            then value + slope·δ > 0 for one of the pairs.
        """

    @abstractmethod
    def reaches(self, box: Box) -> bool:
        """Whether a box may hold an unsafe point. False is a proof that it holds none.

        Args:
            box: It may be unbounded.
        """

    def exits(self, points: Array, support: Box) -> tuple[Array, Array] | None:
        """The shortest ways out of the region.

        Args:
            points: (n, d) safe points of `support`.
            support: Where outcomes can lie.

        Returns:
            (n,) lower bounds on the distances to the unsafe part of `support`, and (n, d) points of `support`
            that are about so far away and, where possible, unsafe. None if the region has no formula for them.
        """
        return None


def _check_dimension(dimension: int, support: Box) -> None:
    if dimension != support.lower.size:
        raise ValueError(f"safe has dimension {dimension}, but the samples have {support.lower.size}")


class Polytope(Region, Frozen):
    """The safe set of the points with A x ≤ b. Its margin is the largest entry of A x − b.

    Args:
        A: (m, d), the outward normal of one face to a row.
        b: The (m,) offsets of the faces.

    Attributes:
        A: A read-only copy of the normals.
        b: A read-only copy of the offsets.

    Raises:
        ValueError: If the shapes do not fit, an entry is not finite, or a row of `A` is zero.
        TypeError: If `A` or `b` is not made of real numbers.

    Example:
        >>> below_diagonal = dr.Polytope([[1.0, 1.0]], [1.0])
        >>> below_diagonal.margin(np.array([[0.0, 0.0], [1.0, 2.0]])).tolist()
        [-1.0, 2.0]
    """

    def __init__(self, A: ArrayLike, b: ArrayLike) -> None:
        self.A = _read_only(np.atleast_2d(finite_array("A", A)))
        self.b = _read_only(np.atleast_1d(finite_array("b", b)))
        if self.A.ndim != 2 or self.b.shape != (len(self.A),):
            raise ValueError(
                f"A must have shape (m, d) and b shape (m,), got {self.A.shape} and {self.b.shape}"
            )
        has_normal = self.A.any(axis=1)
        if not has_normal.all():
            raise ValueError(f"row {np.argmin(has_normal)} of A is zero; remove it")
        self._freeze()

    def __repr__(self) -> str:
        return f"Polytope({self.A.tolist()}, {self.b.tolist()})"

    def margin(self, points: Array) -> Array:
        return (self.A @ points.T - self.b[:, None]).max(axis=0, initial=-np.inf)

    def on(self, support: Box) -> "Polytope":
        _check_dimension(self.A.shape[1], support)
        crossed = support.highest(self.A) > self.b
        return self if crossed.all() else Polytope(self.A[crossed], self.b[crossed])

    def faces(self, centres: Array, half: Array) -> list[tuple[Array, Array]]:
        return [(centres @ normal - offset, normal) for normal, offset in zip(self.A, self.b, strict=True)]

    def reaches(self, box: Box) -> bool:
        return bool((box.highest(self.A) > self.b).any())

    def exits(self, points: Array, support: Box) -> tuple[Array, Array]:
        distances = np.full(len(points), np.inf)
        nearest = points.copy()
        for normal, offset in zip(self.A, self.b, strict=True):
            on_face = beyond_plane(points, normal, offset, support.lower, support.upper)
            lengths = np.linalg.norm(on_face - points, axis=1)
            size = np.abs(on_face) @ np.abs(normal) + np.abs(points) @ np.abs(normal) + _LEAST_SIZE
            unsafe = support.clip(on_face + np.outer(_PAST_FACE * size / (normal @ normal), normal))
            closer = lengths < distances
            distances = np.where(closer, lengths, distances)
            nearest = np.where(closer[:, None], unsafe, nearest)
        return distances, nearest


class Ellipsoid(Region, Frozen):
    """The safe set of the points with (x − center)ᵀ shape⁻¹ (x − center) ≤ 1. Its margin is that form less 1.

    Args:
        center: The (d,) centre.
        shape: A (d, d) symmetric positive definite matrix. A ball of radius r has shape r² I.

    Attributes:
        center: A read-only copy of the centre.
        shape: A read-only copy of the matrix.

    Raises:
        ValueError: If the shapes do not fit, an entry is not finite, or `shape` is not symmetric and
            positive definite.
        TypeError: If `center` or `shape` is not made of real numbers.

    Example:
        >>> disc = dr.Ellipsoid([0.0, 0.0], 4 * np.eye(2))
        >>> disc.margin(np.array([[0.0, 0.0], [2.0, 0.0]])).tolist()
        [-1.0, 0.0]
    """

    def __init__(self, center: ArrayLike, shape: ArrayLike) -> None:
        self.center = _read_only(np.atleast_1d(finite_array("center", center)))
        self.shape = _read_only(np.atleast_2d(finite_array("shape", shape)))
        if self.center.ndim != 1 or self.shape.shape != (self.center.size, self.center.size):
            raise ValueError(
                f"center must have shape (d,) and shape (d, d), got {self.center.shape} and {self.shape.shape}"
            )
        self._squares, self._axes = np.linalg.eigh(self.shape)
        if self._squares[0] <= 0 or not np.allclose(self.shape, self.shape.T, rtol=_SYMMETRY, atol=0):
            raise ValueError(f"shape must be symmetric and positive definite, got {self.shape.tolist()}")
        self._inverse = np.linalg.inv(self.shape)
        self._freeze()

    def __repr__(self) -> str:
        return f"Ellipsoid({self.center.tolist()}, {self.shape.tolist()})"

    def margin(self, points: Array) -> Array:
        offsets = points - self.center
        return np.einsum("ij,ij->i", offsets @ self._inverse, offsets) - 1

    def on(self, support: Box) -> "Ellipsoid":
        _check_dimension(self.center.size, support)
        return self

    def faces(self, centres: Array, half: Array) -> list[tuple[Array, Array]]:
        # The margin is its tangent plane plus δᵀ shape⁻¹ δ, which is at most this.
        bulge = along_axes(half @ np.abs(self._inverse), half)
        gradients = 2 * (centres - self.center) @ self._inverse
        return [(self.margin(centres) + bulge, gradients)]

    def reaches(self, box: Box) -> bool:
        if not box.bounded:
            return True
        half = (box.upper - box.lower) / 2
        [(value, slope)] = self.faces((box.lower + half)[None], half)
        return bool(value[0] + np.abs(slope[0]) @ half > 0)

    def exits(self, points: Array, support: Box) -> tuple[Array, Array]:
        # The distances ignore the support, which can only make them shorter.
        distances, nearest = outside_ellipsoid((points - self.center) @ self._axes, self._squares)
        return distances, support.clip(nearest @ self._axes.T + self.center)
