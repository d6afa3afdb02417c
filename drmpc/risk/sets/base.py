"""What every ambiguity set provides, and the finite-sample guarantee that most of them share."""

import dataclasses
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, ClassVar, NamedTuple, Self

import numpy as np

from drmpc._shared.checks import number
from drmpc._shared.types import Array
from drmpc.risk.losses.losses import Loss, Violation
from drmpc.risk.losses.regions import Box, Support
from drmpc.risk.losses.samples import Samples
from drmpc.risk.statistics.bounds import betting_bound, binomial_bound, choose_stake, fitting_slack, split


@dataclass(frozen=True)
class Witness:
    """A function proven to lie above the loss on the support.

    Within the set, its mean exceeds that at the centre by at most `price`, whatever the centre is.
    """

    function: Callable[[Array], Array]
    price: float
    ceiling: Callable[[], float]  # Proves an upper bound on the function over the support

    @classmethod
    def constant(cls, value: float) -> "Witness":
        return cls(lambda points: np.full(len(points), value), 0.0, lambda: value)

    def bound(self, samples: Samples) -> float:
        return float(samples.weights @ self.function(samples.points)) + self.price


@dataclass(frozen=True)
class Bracket:
    """A proven bound on the worst mean loss, and a distribution of the set that comes close to it."""

    upper: float
    distribution: Samples
    ambiguity: "AmbiguitySet"  # With what was left open, such as a bandwidth, fixed
    witness: Witness | None = None
    note: str = ""


class MarginBounds(NamedTuple):
    risk: Array
    bandwidth: Array  # NaN where the set has no single bandwidth


class _NoRadius:
    """None on an instance, and absent on the class, where a dataclass would take it for its field's default."""

    def __get__(self, instance: object, owner: type) -> None:
        if instance is None:
            raise AttributeError("radius")


class AmbiguitySet(ABC):
    """The distributions around the samples that a bound must cover."""

    if TYPE_CHECKING:
        radius: float | None
    else:
        radius = _NoRadius()

    # Whether the bound with confidence depends on the samples through the count of violations alone
    counts_violations: ClassVar[bool] = False

    @abstractmethod
    def solve(self, samples: Samples, loss: Loss, support: Support, slack: float = 0.0) -> Bracket:
        """The worst mean of `loss` around `samples`.

        With `slack`, the sampling error of the samples, only a witness that suits fresh samples is asked for.
        """

    @abstractmethod
    def clearance(self, spread: Array, risk: Array) -> Array:
        """The distance past the largest margin beyond which moving the limit gains little, or is not needed."""

    def with_radius(self, radius: float) -> Self:
        """The same kind of set with another radius. A dataclass with a `radius` field needs no code for it.

        Args:
            radius: The new radius.

        Raises:
            ValueError: If the set has no radius.
        """
        if self.radius is None:
            raise ValueError(f"{self!r} has no radius to vary")
        if not dataclasses.is_dataclass(self):
            raise TypeError(f"{type(self).__name__} must be a dataclass, or define with_radius(radius)")
        return dataclasses.replace(self, radius=radius)

    @property
    def is_point(self) -> bool:
        """Whether the set holds its centre alone."""
        return False

    @property
    def scale_free(self) -> bool:
        """Whether the set follows a change of the samples' units."""
        return True

    def fit(self, samples: Samples) -> "AmbiguitySet":
        """The set with what was left open, such as a bandwidth, fixed from `samples`."""
        return self

    def check_provable(self, support: Support) -> None:
        """Refuse a support on which only the trivial bound can be proven."""
        return

    def check_confidence(self, support: Support) -> None:
        """Refuse a support on which samples cannot give a bound with confidence."""
        return

    def cvar(self, samples: Samples, risk: float, support: Support) -> Bracket | None:
        """The worst CVaR, where it has a closed form."""
        return None

    def distance(self, reference: Samples, shifted: Samples) -> float:
        """The least radius at which the set around `reference` holds `shifted`."""
        raise ValueError(
            f"{type(self).__name__} gives no useful distance between two samples, whose points differ; "
            "use an MMDBall or a WassersteinBall"
        )

    def confident_bound(
        self, points: Array, loss: Violation, support: Support, delta: float
    ) -> tuple[float, "AmbiguitySet"]:
        """A bound for the set around the unknown source of `points`, which fails with probability `delta`."""
        if isinstance(support, Box) and not loss.region.reaches(support):
            return 0.0, self
        if self.is_point:
            return float(binomial_bound(loss(points).sum(), len(points), delta)), self
        first, second = (Samples.even(points[rows]) for rows in split(len(points)))
        fitted = self.solve(first, loss, support, fitting_slack(len(first.points)))
        witness = fitted.witness
        ceiling = np.inf if witness is None else witness.ceiling()
        if witness is None or not ceiling < np.inf:
            return 1.0, fitted.ambiguity
        if ceiling <= 0:
            return 0.0, fitted.ambiguity
        sizes = len(first.points), len(second.points)
        stake = choose_stake(witness.function(first.points), first.weights, *sizes, ceiling, delta)
        mean = betting_bound(witness.function(second.points), second.weights, sizes[1], stake, delta)
        return min(mean + witness.price, 1.0), fitted.ambiguity

    def margin_bounds(self, margins: Array, limits: Array, ends: Array, delta: float | None) -> MarginBounds:
        """Bounds on P(margin > limit) for `margins` (entry, sample) whose supports have `ends` (entry, 2)."""
        bounds = MarginBounds(np.empty(len(margins)), np.empty(len(margins)))
        for entry, (row, limit, (lower, upper)) in enumerate(zip(margins, limits, ends, strict=True)):
            support = Box(lower, upper)
            loss, points = Violation.above(limit, support), row[:, None]
            if delta is None:
                solution = self.solve(Samples.even(points), loss, support)
                risk, fitted = min(solution.upper, 1.0), solution.ambiguity
            else:
                risk, fitted = self.confident_bound(points, loss, support, delta)
            bounds.risk[entry], bounds.bandwidth[entry] = risk, fitted.line_bandwidth
        return bounds

    @property
    def line_bandwidth(self) -> float:
        return np.nan

    def fit_margins(self, margins: Array, bandwidth: float) -> "AmbiguitySet":
        """The very set that `margin_bounds` covered with confidence, given the `bandwidth` that it reported."""
        return self.fit(Samples.even(margins[split(len(margins))[0], None]))


@dataclass(frozen=True)
class RadiusBall(AmbiguitySet):
    """The distributions within `radius` of the centre, by some distance."""

    radius: float

    def __post_init__(self) -> None:
        object.__setattr__(self, "radius", number("radius", self.radius, least=0))

    @property
    def is_point(self) -> bool:
        return self.radius == 0


def as_ambiguity(value: object) -> AmbiguitySet:
    if not isinstance(value, AmbiguitySet):
        raise TypeError(f"ambiguity must be a set such as dr.MMDBall(radius=0.01), got {value!r}")
    return value


def with_radius(ambiguity: AmbiguitySet, radius: float) -> AmbiguitySet:
    return ambiguity.with_radius(radius)
