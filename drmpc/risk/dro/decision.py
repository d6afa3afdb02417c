"""A chance constraint, and the outcome of `minimize_worst_case`."""

from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass
from typing import TYPE_CHECKING, TypeAlias

import numpy as np

from drmpc._shared import checks
from drmpc._shared.text import percent
from drmpc._shared.types import Array
from drmpc.risk.sets.base import AmbiguitySet

if TYPE_CHECKING:
    import cvxpy as cp

PointFunction: TypeAlias = "Callable[[Array], cp.Expression]"


@dataclass(frozen=True)
class ChanceConstraint:
    """Keeps `margin` at or under 0 with probability 1 − `risk` for every distribution of the ambiguity set.

    The constraint is imposed in its convex and more cautious form: the worst CVaR at level `risk` is at most 0.

    Attributes:
        margin: Maps one point, of shape (d,), to a convex cvxpy expression.
        risk: The probability with which the margin may be above 0.
        confidence: Half of the samples are held out of the decision, and prove the constraint with this
            probability for the set around their source. None proves it only for the set around the samples
            that made the decision, and the true risk can then be far higher.
    """

    margin: PointFunction
    _: KW_ONLY
    risk: float
    confidence: float | None = 0.95

    def __post_init__(self) -> None:
        checks.probability("risk", self.risk)
        if self.confidence is not None:
            checks.probability("confidence", self.confidence)


@dataclass(frozen=True, repr=False, eq=False)
class RobustDecision:
    """The outcome of `minimize_worst_case`. The decision itself is in the cvxpy variables.

    Attributes:
        upper: A proven bound on the worst-case objective of this decision, over the set around the samples
            that made it. It has no confidence: the mean loss on new samples can be higher.
        lower: No feasible decision has a worst case under it, up to the conic solver's accuracy.
        cvar: For each chance constraint, a proven bound on its worst CVaR over that same set.
        points: Of the distribution that is worst for the decision.
        weights: Of those points.
        ambiguity: The set, with the bandwidth that was used.
        rounds: The number of convex programs that were solved.
        note: Why a bound is loose or infinite, or a constraint is not proven, and what would mend that.
        chances: The chance constraints.
        risk: For each, a bound on its probability of a violation; 1 if there is none. With a confidence it
            rests on the held-out samples, and covers the set around their source.
        samples: How many samples made the decision.
        held_out: How many others checked it.
    """

    upper: float
    lower: float
    cvar: tuple[float, ...]
    points: Array
    weights: Array
    ambiguity: AmbiguitySet
    rounds: int
    note: str = ""
    _: KW_ONLY
    chances: tuple[ChanceConstraint, ...]
    risk: tuple[float, ...]
    samples: int
    held_out: int = 0

    @property
    def gap(self) -> float:
        """`upper` − `lower`. It includes the price of any back-off that the held-out samples called for."""
        return self.upper - self.lower

    @property
    def proven(self) -> bool:
        """Whether `upper` is finite and each chance constraint's `risk` is at most what it allows."""
        pairs = zip(self.risk, self.chances, strict=True)
        return self.upper < np.inf and all(risk <= chance.risk for risk, chance in pairs)

    def __repr__(self) -> str:
        lines = [
            f"Worst-case objective over {self.ambiguity!r}, after {self.rounds} rounds",
            f"  upper  {self.upper:<12.7g} proven for this decision around the {self.samples:,} samples that "
            "made it, not around their source",
            f"  lower  {self.lower:<12.7g} no decision does better there",
            *(f"  chance constraint {index}: {self._claim(index)}" for index in range(len(self.chances))),
        ]
        return "\n".join([*lines, self.note] if self.note else lines)

    def _claim(self, index: int) -> str:
        chance = self.chances[index]
        verdict = "proven" if self.risk[index] <= chance.risk else "NOT PROVEN"
        if chance.confidence is None:
            return (
                f"worst CVaR at most {self.cvar[index]:.3g}, {verdict} around those samples only; the true "
                "risk can be higher"
            )
        if not self.held_out:
            return f"{verdict}, since no held-out samples checked it"
        return (
            f"{verdict}, risk at most {percent(self.risk[index])} of {percent(chance.risk)} allowed, around "
            f"the source, with confidence {chance.confidence:g} from {self.held_out:,} held-out samples"
        )
