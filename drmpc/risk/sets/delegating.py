"""A set that stands for another one."""

from abc import abstractmethod
from collections.abc import Callable
from dataclasses import dataclass

from drmpc._shared.types import Array, Indices
from drmpc.risk.kernels.kernels import Kernel
from drmpc.risk.losses.losses import Loss, Violation
from drmpc.risk.losses.regions import Support
from drmpc.risk.losses.samples import Samples
from drmpc.risk.sets.base import AmbiguitySet, Bracket, Form, MarginBounds
from drmpc.risk.sets.covered_shifts import CoveredShifts
from drmpc.risk.sets.dual_forms import DualForms
from drmpc.risk.sets.shift_sizes import ShiftSizes
from drmpc.risk.sets.witness import FittedWitness


class DelegatingSet(AmbiguitySet):
    """A set of your own that is an existing set under another name, or with other settings.

    Define `stands_for` alone. Every question goes to that set, at its speed. Your `radius` may be in any units,
    if a larger one gives a larger set: functions that vary or return a radius use yours.

    Raises:
        TypeError: If a subclass defines `solve`, which the short cuts of the other set would bypass.

    Example:
        >>> from dataclasses import dataclass
        >>> @dataclass(frozen=True)
        ... class Outliers(dr.DelegatingSet):
        ...     radius: float  # In percent
        ...     def stands_for(self):
        ...         return dr.TotalVariationBall(self.radius / 100)
        >>> round(dr.worst_case_probability([-2.0, -1.0], Outliers(3)).upper, 6)
        0.03
    """

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        if cls.solve is not DelegatingSet.solve:
            raise TypeError(
                f"{cls.__name__} defines solve, which certificates on a DelegatingSet would bypass; "
                "derive it from dr.AmbiguitySet"
            )

    @abstractmethod
    def stands_for(self) -> AmbiguitySet:
        """The set that answers for this one."""

    # `distance` and `distance_errors` are in the other set's radius, so they are reached through `underlying`.

    def underlying(self, samples: Samples) -> AmbiguitySet:
        return self.stands_for()

    def on_states(self) -> AmbiguitySet:
        return _OnStates(self, self.radius)

    def on_margins(self) -> AmbiguitySet:
        return self.stands_for().on_margins()

    def on_draw(self, name: str) -> AmbiguitySet:
        return self.stands_for().on_draw(name)

    def solve(self, samples: Samples, loss: Loss, support: Support, slack: float = 0.0) -> Bracket:
        return self.stands_for().solve(samples, loss, support, slack)

    def clearance(self, spread: Array, risk: Array) -> Array:
        return self.stands_for().clearance(spread, risk)

    @property
    def is_point(self) -> bool:
        return self.stands_for().is_point

    @property
    def follows_offsets(self) -> bool:
        return self.stands_for().follows_offsets

    @property
    def scale_free(self) -> bool:
        return self.stands_for().scale_free

    @property
    def counts_violations(self) -> bool:
        return self.stands_for().counts_violations

    @property
    def line_bandwidth(self) -> float:
        return self.stands_for().line_bandwidth

    def fit(self, samples: Samples) -> AmbiguitySet:
        return self.stands_for().fit(samples)

    def check_provable(self, support: Support) -> None:
        self.stands_for().check_provable(support)

    def check_confidence(self, support: Support) -> None:
        self.stands_for().check_confidence(support)

    def fit_witness(
        self, points: Array, loss: Violation, support: Support
    ) -> tuple[FittedWitness, AmbiguitySet]:
        return self.stands_for().fit_witness(points, loss, support)

    def confident_bound(
        self, points: Array, loss: Violation, support: Support, delta: float
    ) -> tuple[float, AmbiguitySet]:
        return self.stands_for().confident_bound(points, loss, support, delta)

    def margin_bounds(self, margins: Array, limits: Array, ends: Array, delta: float | None) -> MarginBounds:
        return self.stands_for().margin_bounds(margins, limits, ends, delta)

    @property
    def composes(self) -> bool:
        return self.stands_for().composes

    def composed_bounds(
        self, margins: Array, limits: Array, ends: Array, delta: float | None, draws: Indices
    ) -> MarginBounds:
        return self.stands_for().composed_bounds(margins, limits, ends, delta, draws)

    def inflate(self, probability: Array, draws: Indices | int = 1) -> Array | None:
        return self.stands_for().inflate(probability, draws)

    @property
    def shift_sizes(self) -> ShiftSizes | None:
        return self.stands_for().shift_sizes

    def enclosed_bounds(
        self, lowest: Array, highest: Array, limits: Array, ends: Array, delta: float | None, draws: Indices
    ) -> MarginBounds:
        return self.stands_for().enclosed_bounds(lowest, highest, limits, ends, delta, draws)

    def fit_margins(self, margins: Array, bandwidth: float) -> AmbiguitySet:
        return self.stands_for().fit_margins(margins, bandwidth)

    def cvar(self, samples: Samples, risk: float, support: Support) -> Bracket | None:
        return self.stands_for().cvar(samples, risk, support)

    def covered_shifts(self, samples: Samples) -> CoveredShifts | None:
        return self.stands_for().covered_shifts(samples)

    def enclosing_ball(self, samples: Samples) -> tuple[Kernel, float] | None:
        return self.stands_for().enclosing_ball(samples)

    def reweighter(self, points: Array, weights: Array) -> Callable[[Array], Array] | None:
        return self.stands_for().reweighter(points, weights)

    def dual_form(self, forms: DualForms[Form]) -> Form:
        return self.stands_for().dual_form(forms)


@dataclass(frozen=True)
class _OnStates(DelegatingSet):
    """A delegating set on states, which keeps the radius in its own units."""

    original: DelegatingSet
    radius: float | None

    def stands_for(self) -> AmbiguitySet:
        sized = self.original if self.radius is None else self.original.with_radius(self.radius)
        return sized.stands_for().on_states()
