"""What every ambiguity set provides, with defaults that are sound for any set."""

import dataclasses
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple, Self, TypeVar

import numpy as np

from drmpc._shared.checks import number
from drmpc._shared.types import Array, Indices
from drmpc.risk.kernels.kernels import Kernel
from drmpc.risk.losses.losses import Loss, Violation
from drmpc.risk.losses.regions import Box, Polytope, Support
from drmpc.risk.losses.samples import Samples
from drmpc.risk.search.consistency import checked_upper
from drmpc.risk.sets.covered_shifts import CoveredShifts, shifts_within
from drmpc.risk.sets.dual_forms import DualForms
from drmpc.risk.sets.shift_sizes import ShiftSizes
from drmpc.risk.sets.witness import FittedWitness, Witness
from drmpc.risk.statistics.bounds import binomial_bound, fitting_slack, split

Form = TypeVar("Form")

_RESAMPLES = 200  # Each costs a whole distance. So many place a 95% quantile to about 1.5 points.


@dataclass(frozen=True)
class Bracket:
    """A proven bound on the worst mean loss, and a distribution of the set that comes close to it.

    Every field speaks of the whole set that was asked. A set that builds on another one's bracket must
    correct the witness and `ambiguity` as well as `upper`.

    Attributes:
        upper: No distribution of the set has a larger mean loss.
        distribution: A member of the set. The samples themselves will always do.
        ambiguity: The set, with what was left open, such as a bandwidth, fixed.
        witness: The proof of `upper`. Without one, a bound with confidence is 1.
        note: For the user: why the bound is loose or infinite.
    """

    upper: float
    distribution: Samples
    ambiguity: "AmbiguitySet"
    witness: Witness | None = None
    note: str = ""


class MarginBounds(NamedTuple):
    """The worst cases of several margins.

    Attributes:
        risk: (entry,) bounds on the probability of a violation.
        bandwidth: (entry,) kernel bandwidths; NaN where the set has no single one.
    """

    risk: Array
    bandwidth: Array


class _NoRadius:
    """None on an instance, and absent on the class, where a dataclass would take it for its field's default."""

    def __get__(self, instance: object, owner: type) -> None:
        if instance is None:
            raise AttributeError("radius")


class AmbiguitySet(ABC):
    """The distributions around a centre that a bound must cover. The centre is always one of them.

    A set of your own is a frozen dataclass that defines `solve` and `clearance`. Every other member has a sound
    default, and is overridden only for speed or sharpness. To stand for an existing set, use `DelegatingSet`.

    Attributes:
        radius: The size of the set, or None if it has none. A dataclass field of this name supplies it.

    Example:
        >>> from dataclasses import dataclass
        >>> @dataclass(frozen=True)
        ... class Doubled(dr.AmbiguitySet):
        ...     radius: float
        ...     def solve(self, samples, loss, support, slack=0.0):
        ...         return dr.TotalVariationBall(2 * self.radius).solve(samples, loss, support, slack)
        ...     def clearance(self, spread, risk):
        ...         return 0.01 * spread
        >>> round(dr.worst_case_probability([-2.0, -1.0], Doubled(0.05)).upper, 6)
        0.1
    """

    if TYPE_CHECKING:
        radius: float | None
    else:
        radius = _NoRadius()

    @abstractmethod
    def solve(self, samples: Samples, loss: Loss, support: Support, slack: float = 0.0) -> Bracket:
        """Bracket the largest mean of a loss over the set.

        Args:
            samples: The centre.
            loss: Maps (n, d) points to (n,) values. For a probability it is a `Violation`.
            support: Where mass can lie: a `Box`, or the samples and an (m, d) array of further points.
            slack: If above 0, the sampling error of the samples. Then only the witness is used, on fresh
                samples, and it should not be fitted more finely than this.
        """

    @abstractmethod
    def clearance(self, spread: Array, risk: Array) -> Array:
        """The distance past the largest margin beyond which moving the limit gains little, or is not needed.

        It starts the search for a back-off, and no proof rests on it.

        Args:
            spread: The standard deviation of each margin.
            risk: The risk that is allowed for each.
        """

    # What kind of set it is

    def with_radius(self, radius: float) -> Self:
        """The same kind of set with another radius. A dataclass with a `radius` field needs no code for it.

        Args:
            radius: The new radius.

        Raises:
            ValueError: If the set has no radius.
            TypeError: If it has one, but is no dataclass.
        """
        if self.radius is None:
            raise ValueError(f"{self!r} has no radius to vary")
        if not dataclasses.is_dataclass(self):
            raise TypeError(f"{type(self).__name__} must be a dataclass, or define with_radius(radius)")
        return dataclasses.replace(self, radius=radius)

    @property
    def is_point(self) -> bool:
        """Whether the set is known to hold its centre alone."""
        return False

    @property
    def follows_offsets(self) -> bool:
        """Whether the set is known to move along when a constant is added to the samples. Calibration needs it."""
        return False

    @property
    def scale_free(self) -> bool:
        """Whether the set is known to follow a change of the samples' units."""
        return False

    @property
    def counts_violations(self) -> bool:
        """Whether the bound with confidence depends on the samples through the count of violations alone."""
        return False

    @property
    def line_bandwidth(self) -> float:
        """The kernel bandwidth that a certificate reports; NaN if the set has no single one."""
        return np.nan

    def fit(self, samples: Samples) -> "AmbiguitySet":
        """The set with what was left open, such as a bandwidth, fixed.

        Args:
            samples: The centre.
        """
        return self

    def underlying(self, samples: Samples) -> "AmbiguitySet":
        """The set to which `solve` hands the work, as its bracket reports. It explains and chooses radii.

        Args:
            samples: The centre.
        """
        first_axis = np.eye(1, samples.dimension)
        never = Violation(Polytope(first_axis, [samples.points[:, 0].max()]))
        return self.solve(samples, never, samples.points[:0]).ambiguity

    def on_states(self) -> "AmbiguitySet":
        """The set as `space="state"` puts it on states, whose axes have unlike units."""
        return self

    def on_margins(self) -> "AmbiguitySet":
        """The set that `space="state"` puts on the largest margin, for the joint risk."""
        return self

    def on_draw(self, name: str) -> "AmbiguitySet":
        """The set to which `ShiftMonitor` holds one quantity, where the set sits on the draws.

        Args:
            name: The quantity.
        """
        return self

    def check_provable(self, support: Support) -> None:
        """Raise a `ValueError` if only the trivial bound can be proven.

        Args:
            support: As in `solve`.
        """
        return

    def check_confidence(self, support: Support) -> None:
        """Raise a `ValueError` if samples cannot give a bound with confidence.

        Args:
            support: As in `solve`.
        """
        return

    # Bounds with confidence

    def fit_witness(
        self, points: Array, loss: Violation, support: Support
    ) -> tuple[FittedWitness, "AmbiguitySet"]:
        """The first step of a bound with confidence. `FittedWitness.test` is the second.

        Args:
            points: (n, d) samples, which must not be used for the test.
            loss: The violation whose probability is wanted.
            support: As in `solve`.

        Returns:
            The witness, and the fitted set for which it holds.
        """
        bracket = self.solve(Samples.even(points), loss, support, fitting_slack(len(points)))
        return FittedWitness.of(bracket.witness, points), bracket.ambiguity

    def confident_bound(
        self, points: Array, loss: Violation, support: Support, delta: float
    ) -> tuple[float, "AmbiguitySet"]:
        """Bound the probability of a violation over the set around the unknown source of some samples.

        Args:
            points: (n, d) independent samples. A part of them fits a witness, and the rest test it.
            loss: The violation.
            support: As in `solve`.
            delta: The probability with which the bound may fail.

        Returns:
            The bound, and the fitted set that it covers.

        Raises:
            ProofError: If the bound is under the share of the tested samples that violate.
        """
        if isinstance(support, Box) and not loss.region.reaches(support):
            return 0.0, self
        if self.is_point:
            return float(binomial_bound(loss(points).sum(), len(points), delta)), self
        fitting, testing = (points.take(rows, axis=0) for rows in split(len(points)))
        witness, fitted = self.fit_witness(fitting, loss, support)
        violations = loss(testing)
        if isinstance(support, Box):
            violations = violations * support.contains(testing)  # Nothing is claimed outside it.
        return checked_upper(witness.test(testing, delta), float(violations.mean()), scale=1.0), fitted

    def margin_bounds(self, margins: Array, limits: Array, ends: Array, delta: float | None) -> MarginBounds:
        """Bound P(margin > limit) for many margins at once. Certificates spend their time here.

        Args:
            margins: (entry, sample).
            limits: (entry,).
            ends: (entry, 2), the support of each margin.
            delta: As in `confident_bound`, or None for the set around the samples themselves.
        """
        bounds = MarginBounds(np.empty(len(margins)), np.empty(len(margins)))
        for entry, row in enumerate(margins):
            points = row[:, None]
            support = Box(*ends[entry])
            loss = Violation.above(limits[entry], support)
            if delta is None:
                bracket = self.solve(Samples.even(points), loss, support)
                risk = proven_probability(bracket, loss)
                fitted = bracket.ambiguity
            else:
                risk, fitted = self.confident_bound(points, loss, support, delta)
            bounds.risk[entry] = risk
            bounds.bandwidth[entry] = fitted.line_bandwidth
        return bounds

    @property
    def composes(self) -> bool:
        """Whether the set can sit on each draw, because `composed_bounds` carries it over to a margin."""
        return False

    def composed_bounds(
        self, margins: Array, limits: Array, ends: Array, delta: float | None, draws: Indices
    ) -> MarginBounds:
        """As `margin_bounds`, when each draw behind a margin may shift within the set, whatever came before it.

        Args:
            margins: As in `margin_bounds`.
            limits: As in `margin_bounds`.
            ends: As in `margin_bounds`.
            delta: As in `margin_bounds`.
            draws: (entry,), how many independent draws each margin is a function of.

        Raises:
            ValueError: Unless the set `composes`.
        """
        raise ValueError(f'{self!r} does not carry over from draws to a margin; use space="margin"')

    def inflate(self, probability: Array, draws: Indices | int = 1) -> Array | None:
        """The worst probability of an event, if it is a rising function of that at the centre alone; else None.

        With it, samples need only be counted. Under `shift_sizes` it speaks of each sample's worst margin.

        Args:
            probability: That of the event at the centre.
            draws: How many independent draws decide the event, each of which may shift within the set.
        """
        return probability if self.is_point else None

    @property
    def shift_sizes(self) -> ShiftSizes | None:
        """How far the set moves each draw, or None. On the draws, bounds then get each sample's worst margin."""
        return None

    def enclosed_bounds(
        self, lowest: Array, highest: Array, limits: Array, ends: Array, delta: float | None, draws: Indices
    ) -> MarginBounds:
        """As `composed_bounds`, from both ends of each sample's margin over the `shift_sizes`.

        Args:
            lowest: (entry, sample).
            highest: (entry, sample).
            limits: As in `margin_bounds`.
            ends: As in `margin_bounds`.
            delta: As in `margin_bounds`.
            draws: As in `composed_bounds`.
        """
        return self.composed_bounds(highest, limits, ends, delta, draws)

    def fit_margins(self, margins: Array, bandwidth: float) -> "AmbiguitySet":
        """The very set that `margin_bounds` covered with confidence.

        Args:
            margins: (sample,), of one entry.
            bandwidth: What `margin_bounds` reported for it.
        """
        fitting, _ = split(len(margins))
        return self.fit(Samples.even(margins[fitting, None]))

    # Short cuts. Where a set returns None, the answer is worked out from `solve`.

    def cvar(self, samples: Samples, risk: float, support: Support) -> Bracket | None:
        """The worst CVaR in closed form, or None.

        Args:
            samples: The centre, on the line.
            risk: The share of the outcomes whose mean is taken.
            support: As in `solve`.
        """
        return None

    def distance(self, reference: Samples, shifted: Samples) -> float | None:
        """The least radius at which the set holds another distribution, or None.

        Args:
            reference: The centre.
            shifted: The other distribution.
        """
        return None

    def distance_errors(self, reference: Samples, shifted: Samples, rng: np.random.Generator) -> Array:
        """Bootstrap draws of the size of the sampling error in `distance`.

        Args:
            reference: Samples of equal weight.
            shifted: Likewise.
            rng: The source of the resamples.

        Raises:
            ValueError: If the set has no `distance`.
        """
        distances = np.empty(_RESAMPLES)
        for index in range(_RESAMPLES):
            again = (rng.choice(part.points, len(part.points)) for part in (reference, shifted))
            distances[index] = self._known_distance(*map(Samples.even, again))
        return np.abs(distances - self._known_distance(reference, shifted))

    def covered_shifts(self, samples: Samples) -> CoveredShifts | None:
        """What `explain_radius` reports, or None. The default needs `distance`, and claims no outliers.

        Args:
            samples: The centre, on the line.
        """
        fitted = self.fit(samples)
        if fitted.radius is None or fitted.distance(samples, samples) is None:
            return None
        return shifts_within(fitted.radius, samples, lambda other: fitted._known_distance(samples, other))

    def enclosing_ball(self, samples: Samples) -> tuple[Kernel, float] | None:
        """A bounded radial kernel and an MMD radius that hold the set around any centre, or None.

        With it `ShiftMonitor` sees shifts of every shape. Without, it watches only the tails of each axis.

        Args:
            samples: What fixes the bandwidth, and anything else that was left open.
        """
        return None

    def reweighter(self, points: Array, weights: Array) -> Callable[[Array], Array] | None:
        """A function from (N,) losses at fixed points to the worst (N,) weights on them, or None.

        `robust_cost` and `robust_cvar` ask the fitted set for a new one in each plan, and call it many times.
        So it may start from its last answer.

        Args:
            points: (N, d).
            weights: (N,), of the centre. Mass may also move to the points of weight 0.
        """
        return None

    def dual_form(self, forms: DualForms[Form]) -> Form:
        """Pick the convex program by which `minimize_worst_case` models the fitted set.

        Args:
            forms: Those that exist. Cutting planes suit every set, and take more rounds.
        """
        return forms.cutting_planes()

    def _known_distance(self, reference: Samples, shifted: Samples) -> float:
        distance = self.distance(reference, shifted)
        if distance is None:
            raise ValueError(f"{self!r} gives no distance between two samples")
        return distance


@dataclass(frozen=True)
class RadiusBall(AmbiguitySet):
    """A base for the distributions within `radius` of the centre, by some distance.

    Attributes:
        radius: At least 0. At 0 the ball holds its centre alone.
    """

    radius: float

    def __post_init__(self) -> None:
        object.__setattr__(self, "radius", number("radius", self.radius, least=0))

    @property
    def is_point(self) -> bool:
        return self.radius == 0


def proven_probability(bracket: Bracket, loss: Violation) -> float:
    """The bracket's bound as a probability, checked against what its distribution attains."""
    points, weights = bracket.distribution
    return min(checked_upper(bracket.upper, float(weights @ loss(points)), scale=1.0), 1.0)


def centre_only(ambiguity: AmbiguitySet, samples: Samples, loss: Loss, slack: float) -> Bracket:
    """`solve` for a set that holds its centre alone. There a violation is its own witness."""
    witness = Witness(loss, 0.0, lambda: 1.0) if slack and isinstance(loss, Violation) else None
    return Bracket(float(samples.weights @ loss(samples.points)), samples, ambiguity, witness)


def as_ambiguity(value: object) -> AmbiguitySet:
    if not isinstance(value, AmbiguitySet):
        raise TypeError(f"ambiguity must be a set such as dr.MMDBall(radius=0.01), got {value!r}")
    return value


def check_for_episodes(ambiguity: AmbiguitySet) -> None:
    """Refuse a set that moves the draws, where it would be taken for that but sit on the margins of episodes."""
    if as_ambiguity(ambiguity).shift_sizes is not None:
        raise ValueError(
            f"{ambiguity!r} shifts the disturbances, and closed-loop episodes cannot show what every such shift "
            "does. Run them on one, dr.shift(uncertainty, ...), and certify with a ball such as dr.KLBall(0), which "
            "on the command line is --radius 0. dr.certify puts this set on the margins themselves"
        )
