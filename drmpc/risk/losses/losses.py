"""What a worst case is taken of: the indicator of leaving a safe set, or a user's function."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from drmpc._shared.checks import as_array
from drmpc._shared.types import Array
from drmpc.risk.losses.regions import Box, Polytope, Region
from drmpc.risk.losses.tracing import trace


class Quadratic(NamedTuple):
    """For each of n boxes, value + Σ_a (slope_a δ_a + curve_a δ_a²) in the offset δ from its centre."""

    value: Array
    slope: Array
    curve: Array

    def plus(self, value: Array, slope: Array) -> "Quadratic":
        return Quadratic(self.value + value, self.slope + slope, self.curve)

    def maximum(self, half: Array) -> tuple[Array, Array]:
        """The largest value over |δ| ≤ half, and the δ that gives it."""
        inside = np.abs(self.slope) < -2 * self.curve * half
        offsets = np.divide(self.slope, -2 * self.curve, out=np.copysign(half, self.slope), where=inside)
        return self.value + np.einsum("ij,ij->i", offsets, self.slope + self.curve * offsets), offsets


class Loss(ABC):
    provable = True  # Whether anything is known of it between the points at which it is evaluated

    @abstractmethod
    def __call__(self, points: Array) -> Array:
        """(n,) losses of (n, d) points."""

    @abstractmethod
    def bound(self, model: Quadratic, centres: Array, half: Array) -> tuple[Array, Array]:
        """An upper bound on loss + model over each box, and the offset at which it may be reached."""

    @abstractmethod
    def envelope(self, box: Box) -> tuple[float, Array]:
        """Upper bounds on the loss and on the size of its gradient over a box that may be unbounded."""

    def attract(self, points: Array, support: Box) -> Array:
        """Points near the given ones at which the loss jumps up."""
        return points[:0]


@dataclass(frozen=True)
class FunctionLoss(Loss):
    """A function from (n, d) points to (n,) values. It is provable as far as `trace` can follow it."""

    function: Callable[[Any], Any]
    name: str = "loss"
    provable: bool = True

    @classmethod
    def checked(cls, function: Callable[[Any], Any], name: str, points: Array) -> "FunctionLoss":
        if not callable(function):
            raise TypeError(f"{name} must be a function from (n, d) points to (n,) values, got {function!r}")
        some = points[np.arange(max(7, points.shape[1] + 1)) % len(points)]
        values, traced = cls(function, name)(some), trace(function, some, some)
        return cls(
            function, name, traced is not None and np.allclose(traced[0], values, rtol=1e-9, atol=1e-300)
        )

    def __call__(self, points: Array) -> Array:
        if not len(points):
            return np.empty(0)
        with np.errstate(all="ignore"):
            values = as_array(f"the result of {self.name}", self.function(points.copy()))
        if values.shape not in ((len(points),), (len(points), 1)):
            raise ValueError(
                f"{self.name} must map {points.shape} points to shape ({len(points)},), got {values.shape}"
            )
        if np.isnan(values).any():
            point = points[np.argmax(np.isnan(values))].tolist()
            raise ValueError(
                f"{self.name} is NaN at {point}; define it there, or give a support that leaves it out"
            )
        return np.clip(values.reshape(-1), -1e300, 1e300)

    def linear_bound(self, centres: Array, half: Array) -> tuple[Array, Array, Array]:
        """(highest, value, slope): on each box the function is under `highest` and under value + slope·δ."""
        traced = trace(self.function, centres - half, centres + half) if self.provable else None
        if traced is None:
            return np.full(len(centres), np.inf), np.full(len(centres), np.inf), np.zeros_like(centres)
        highest, gradient = traced
        steep = ~np.all((gradient.low > -1e150) & (gradient.high < 1e150), axis=1)
        low, high = (np.where(steep[:, None], 0.0, end) for end in (gradient.low, gradient.high))
        return highest, np.where(steep, highest, self(centres) + (high - low) @ half / 2), (high + low) / 2

    def bound(self, model: Quadratic, centres: Array, half: Array) -> tuple[Array, Array]:
        highest, value, slope = self.linear_bound(centres, half)
        bounds, offsets = model.plus(value, slope).maximum(half)
        return np.minimum(bounds, highest + model.maximum(half)[0]), offsets

    def envelope(self, box: Box) -> tuple[float, Array]:
        traced = trace(self.function, box.lower[None], box.upper[None]) if self.provable else None
        if traced is None:
            return np.inf, np.full(box.lower.size, np.inf)
        return float(traced[0][0]), abs(traced[1]).high[0]


@dataclass(frozen=True)
class FunctionRegion(Region):
    """The safe set of a user's margin function."""

    function: FunctionLoss

    def margin(self, points: Array) -> Array:
        return self.function(points)

    def on(self, support: Box) -> Region:
        return self

    def faces(self, centres: Array, half: Array) -> list[tuple[Array, Array]]:
        highest, value, slope = self.function.linear_bound(centres, half)
        return [(np.where(highest > 0, np.minimum(value, 1e150), -1.0), slope * (highest > 0)[:, None])]

    def reaches(self, box: Box) -> bool:
        return self.function.envelope(box)[0] > 0


class Violation(Loss):
    """1 outside the safe `region`, and 0 in it."""

    def __init__(self, region: Region) -> None:
        self.region = region
        self.provable = not isinstance(region, FunctionRegion) or region.function.provable

    @classmethod
    def above(cls, limit: float, support: Box) -> "Violation":
        """Of a margin on the line."""
        return cls(Polytope([[1.0]], [limit]).on(support))

    def __call__(self, points: Array) -> Array:
        return (self.region.margin(points) > 0).astype(float)

    def bound(self, model: Quadratic, centres: Array, half: Array) -> tuple[Array, Array]:
        anywhere, offsets = model.maximum(half)
        bounds = anywhere
        for value, slope in self.region.faces(centres, half):
            # On the face's unsafe side, adding any positive multiple of its margin only raises the model.
            pull = -(model.slope * slope * half**2).sum(axis=-1) / (
                ((slope * half) ** 2).sum(axis=-1) + 1e-300
            )
            pull = np.clip(pull, 0, 1e100)
            unsafe, there = model.plus(pull * value, pull[:, None] * slope).maximum(half)
            unsafe = np.where(value + np.abs(slope) @ half > 0, 1 + np.fmin(unsafe, anywhere), -np.inf)
            bounds, offsets = np.maximum(bounds, unsafe), np.where((unsafe > bounds)[:, None], there, offsets)
        return bounds, offsets

    def envelope(self, box: Box) -> tuple[float, Array]:
        return float(self.region.reaches(box)), np.full(box.lower.size, np.inf)

    def attract(self, points: Array, support: Box) -> Array:
        unsafe = self.region.margin(points) > 0
        exits = self.region.exits(points[~unsafe], support)
        if exits is not None:
            return exits[1]
        if unsafe.all() or not unsafe.any():
            return points[:0]
        from scipy.spatial import KDTree

        scaled = (points - points[0]) / (np.ptp(points, axis=0) + 1e-300)
        inner, outer = points[~unsafe], points[unsafe][KDTree(scaled[unsafe]).query(scaled[~unsafe])[1]]
        for _ in range(20):
            middle = (inner + outer) / 2
            crossed = (self.region.margin(middle) > 0)[:, None]
            inner, outer = np.where(crossed, inner, middle), np.where(crossed, middle, outer)
        return outer
