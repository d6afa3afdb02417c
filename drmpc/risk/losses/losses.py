"""What a worst case is taken of: the indicator of leaving a safe set, or a user's function."""

from abc import ABC, abstractmethod
from dataclasses import dataclass

import numpy as np

from drmpc._shared.checks import as_array
from drmpc._shared.frozen import Frozen
from drmpc._shared.types import Array, Mask
from drmpc.risk.losses.quadratic import Quadratic
from drmpc.risk.losses.regions import Box, Polytope, Region, along_axes
from drmpc.risk.losses.samples import HUGE, TINY
from drmpc.risk.losses.tracing import PointFunction, trace

_LEAST_PROBES = 7  # Points at which a function's trace is compared with its values
_AGREEMENT = 1e-9  # The relative round-off allowed between the two
_LARGE = 1e150  # The most that a slope or a margin may be in a local model, so that its square is finite
_MOST_MULTIPLIER = 1e100  # Its product with such a margin is finite.
_END_ROUNDING = 1e-12  # The relative error in the ends of a box that has been cut many times
_BISECTIONS = 20  # They bring a point within a millionth of its first distance from the boundary.


class Loss(ABC):
    """A function of the outcome, whose worst mean an ambiguity set bounds.

    drmpc passes one to `AmbiguitySet.solve`. It is a `Violation` when a probability is asked for. On a finite
    support a set only needs to call it. `envelope` and `bound` serve proofs on a continuous support.

    Attributes:
        provable: Whether anything is known of the loss between the points at which it is evaluated.
    """

    provable = True

    @abstractmethod
    def __call__(self, points: Array) -> Array:
        """The (n,) losses.

        Args:
            points: (n, d) points.

        Raises:
            ValueError: If a user's function gives NaN or the wrong shape.
        """

    @abstractmethod
    def bound(self, model: Quadratic, centres: Array, half: Array) -> tuple[Array, Array]:
        """Bound the sum of the loss and a quadratic over each of n boxes.

        Args:
            model: For each box, a separable quadratic in the offset from its centre.
            centres: The (n, d) centres of the boxes.
            half: Their half widths, (d,) or (n, d).

        Returns:
            The (n,) upper bounds, and the (n, d) offsets at which they may be reached.
        """

    @abstractmethod
    def envelope(self, box: Box) -> tuple[float, Array]:
        """Bound the loss over one box.

        Args:
            box: It may be unbounded, and has one pair of ends for each axis.

        Returns:
            Upper bounds on the loss, and on the size of its slope along each axis. Either may be inf.
        """

    def attract(self, points: Array, support: Box) -> Array:
        """Points at which the loss has just jumped up. A worst case puts its mass there.

        Args:
            points: (n, d) points near which to look.
            support: Where outcomes can lie.

        Returns:
            (m, d) points of `support`, perhaps none. They guide a search, and no proof rests on them.
        """
        return points[:0]


@dataclass(frozen=True)
class FunctionLoss(Loss):
    """A function from (n, d) points to (n,) values. It is provable as far as `trace` can follow it."""

    function: PointFunction
    name: str = "loss"
    provable: bool = True

    @classmethod
    def checked(cls, function: PointFunction, name: str, points: Array) -> "FunctionLoss":
        """A user's function, which is provable if its trace gives its values at some of the `points`."""
        if not callable(function):
            raise TypeError(f"{name} must be a function from (n, d) points to (n,) values, got {function!r}")
        # With more probes than axes, a function that mixes the two up gives the wrong shape.
        count = max(_LEAST_PROBES, points.shape[1] + 1)
        probes = points[np.arange(count) % len(points)]
        values = cls(function, name)(probes)
        traced = trace(function, probes, probes)
        provable = traced is not None and np.allclose(traced[0], values, rtol=_AGREEMENT, atol=TINY)
        return cls(function, name, provable)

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
        return np.clip(values.reshape(-1), -HUGE, HUGE)

    def linear_bound(self, centres: Array, half: Array) -> tuple[Array, Array, Array]:
        """(highest, value, slope): on each box the function is under `highest` and under value + slope·δ.

        With its gradient in [low, high], the mean value theorem gives

            f(centre + δ) ≤ f(centre) + half·(high − low) / 2 + δ·(high + low) / 2.

        Where the gradient is unbounded, the plane is level at `highest`.
        """
        traced = trace(self.function, centres - half, centres + half) if self.provable else None
        if traced is None:
            return np.full(len(centres), np.inf), np.full(len(centres), np.inf), np.zeros_like(centres)
        highest, gradient = traced
        steep = ~np.all((gradient.low > -_LARGE) & (gradient.high < _LARGE), axis=1)
        low = np.where(steep[:, None], 0.0, gradient.low)
        high = np.where(steep[:, None], 0.0, gradient.high)
        value = np.where(steep, highest, self(centres) + along_axes(high - low, half) / 2)
        return highest, value, (high + low) / 2

    def bound(self, model: Quadratic, centres: Array, half: Array) -> tuple[Array, Array]:
        highest, value, slope = self.linear_bound(centres, half)
        under_plane, offsets = model.plus(value, slope).maximum(half)
        under_highest = highest + model.maximum(half)[0]
        return np.minimum(under_plane, under_highest), offsets

    def envelope(self, box: Box) -> tuple[float, Array]:
        traced = trace(self.function, box.lower[None], box.upper[None]) if self.provable else None
        if traced is None:
            return np.inf, np.full(box.lower.size, np.inf)
        highest, gradient = traced
        return float(highest[0]), abs(gradient).high[0]


NO_LOSS = FunctionLoss(lambda points: 0 * points[:, 0])  # For bounding a dual function alone


@dataclass(frozen=True)
class FunctionRegion(Region):
    """The safe set of a user's margin function."""

    function: FunctionLoss

    @property
    def provable(self) -> bool:
        return self.function.provable

    def margin(self, points: Array) -> Array:
        return self.function(points)

    def on(self, support: Box) -> Region:
        return self

    def faces(self, centres: Array, half: Array) -> list[tuple[Array, Array]]:
        highest, value, slope = self.function.linear_bound(centres, half)
        may_be_unsafe = highest > 0
        # A box that is safe throughout gets the empty half-space −1 > 0.
        value = np.where(may_be_unsafe, np.minimum(value, _LARGE), -1.0)
        return [(value, slope * may_be_unsafe[:, None])]

    def reaches(self, box: Box) -> bool:
        return self.function.envelope(box)[0] > 0


class Violation(Loss, Frozen):
    """The loss that is 1 at an unsafe point and 0 at a safe one. Its mean is the probability of a violation.

    Args:
        region: The safe set.

    Attributes:
        region: The safe set.
        provable: Whether anything is known of its margin between the points at which it is evaluated.

    Example:
        >>> loss = dr.Violation(dr.Polytope([[1.0]], [2.0]))
        >>> loss(np.array([[1.0], [2.0], [3.0]])).tolist()
        [0.0, 0.0, 1.0]
    """

    def __init__(self, region: Region) -> None:
        self.region = region
        self.provable = region.provable
        self._freeze()

    @classmethod
    def above(cls, limit: float, support: Box) -> "Violation":
        """The violation of x ≤ `limit` on the line.

        Args:
            limit: The largest safe value.
            support: The interval in which outcomes lie.
        """
        return cls(Polytope([[1.0]], [limit]).on(support))

    def __call__(self, points: Array) -> Array:
        return self._is_unsafe(points).astype(float)

    def _is_unsafe(self, points: Array) -> Mask:
        return self.region.margin(points) > 0

    def bound(self, model: Quadratic, centres: Array, half: Array) -> tuple[Array, Array]:
        # At a safe point the sum is the model q. An unsafe one has m(δ) = value + slope·δ > 0 for some face,
        # so there the sum is at most 1 + q + λ m, for any multiplier λ ≥ 0.
        anywhere, offsets = model.maximum(half)
        bounds = anywhere
        for value, slope in self.region.faces(centres, half):
            # The λ that best cancels the model's slope, by least squares
            overlap = (model.slope * slope * half**2).sum(axis=-1)
            size = ((slope * half) ** 2).sum(axis=-1)
            multiplier = np.clip(-overlap / (size + TINY), 0, _MOST_MULTIPLIER)
            lagrangian, there = model.plus(multiplier * value, multiplier[:, None] * slope).maximum(half)

            # The boxes' ends are rounded, so a face may cut off a sliver of the support that none of them holds.
            sliver = _END_ROUNDING * (np.abs(slope) * (np.abs(centres) + half)).sum(axis=-1)
            crosses_box = value + along_axes(np.abs(slope), half) > -sliver
            unsafe = np.where(crosses_box, 1 + np.fmin(lagrangian, anywhere), -np.inf)
            offsets = np.where((unsafe > bounds)[:, None], there, offsets)
            bounds = np.maximum(bounds, unsafe)
        return bounds, offsets

    def envelope(self, box: Box) -> tuple[float, Array]:
        return float(self.region.reaches(box)), np.full(box.lower.size, np.inf)

    def attract(self, points: Array, support: Box) -> Array:
        unsafe = self._is_unsafe(points)
        exits = self.region.exits(points[~unsafe], support)
        if exits is not None:
            return exits[1]
        if unsafe.all() or not unsafe.any():
            return points[:0]
        return self._bisect_to_boundary(points, unsafe)

    def _bisect_to_boundary(self, points: Array, unsafe: Mask) -> Array:
        """A barely unsafe point between each safe point and its nearest unsafe one."""
        from scipy.spatial import KDTree

        scaled = (points - points[0]) / (np.ptp(points, axis=0) + TINY)
        _, nearest = KDTree(scaled[unsafe]).query(scaled[~unsafe])
        inner = points[~unsafe]
        outer = points[unsafe][nearest]
        for _ in range(_BISECTIONS):
            middle = (inner + outer) / 2
            crossed = self._is_unsafe(middle)[:, None]
            inner = np.where(crossed, inner, middle)
            outer = np.where(crossed, middle, outer)
        return outer
