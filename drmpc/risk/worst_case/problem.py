"""The arguments that all worst-case functions share, and the checked result that each returns."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

from drmpc._shared import checks
from drmpc._shared.types import Array
from drmpc.risk.losses.losses import Loss, Violation
from drmpc.risk.losses.regions import Box, Region, Support
from drmpc.risk.losses.samples import Samples, read_points, read_samples
from drmpc.risk.search.consistency import checked_upper
from drmpc.risk.sets.base import AmbiguitySet, Bracket, as_ambiguity
from drmpc.risk.statistics.independence import FALSE_ALARM, find_plain_reuse
from drmpc.risk.worst_case.result import WorstCase

# A bracket is tight if its gap is at most one of these:
_TIGHT_SHARE_OF_UNIT = 0.01
_TIGHT_SHARE_OF_RISE = 0.1  # Of the worst case over the samples' own value


@dataclass(frozen=True)
class WorstCaseProblem:
    """The checked arguments of a worst-case function."""

    samples: Samples
    ambiguity: AmbiguitySet
    support: Support
    confidence: float | None
    flat: bool  # Whether the samples came with shape (n,)

    @classmethod
    def read(
        cls,
        samples: ArrayLike,
        ambiguity: AmbiguitySet,
        support: Box | ArrayLike | None,
        weights: ArrayLike | None,
        confidence: float | None = None,
    ) -> "WorstCaseProblem":
        data = read_samples(samples, weights)
        domain = read_support(support, data.points)
        ambiguity = as_ambiguity(ambiguity)
        if confidence is not None:
            confidence = checks.probability("confidence", confidence)
            _check_sampling(data, domain)
            ambiguity.check_confidence(domain)
        return cls(data, ambiguity, domain, confidence, flat=np.ndim(samples) == 1)

    @property
    def box(self) -> Box:
        """The support, or the whole space if it is finite."""
        if isinstance(self.support, Box):
            return self.support
        return Box().sized(self.samples.dimension, "support")

    def need_margins(self, advice: str) -> None:
        if self.samples.dimension != 1:
            raise ValueError(f"samples must have shape (n,), got {self.samples.points.shape}; {advice}")

    def confident_margin_bound(self, limit: float, delta: float) -> tuple[float, AmbiguitySet]:
        """The bound with confidence on P(sample > limit), and the set that it covers."""
        points = self.samples.points
        if not isinstance(self.support, Box):
            loss = Violation.above(limit, self.box)
            return self.ambiguity.confident_bound(points, loss, self.support, delta)
        ends = np.array([[self.support.lower[0], self.support.upper[0]]])
        bounds = self.ambiguity.margin_bounds(points.T, np.array([limit]), ends, delta)
        return bounds.risk[0], self.ambiguity.fit_margins(points[:, 0], bounds.bandwidth[0])

    def answer(
        self,
        quantity: str,
        bracket: Bracket,
        measure: Callable[[Samples], float],
        *,
        unit: float,
        scale: float,
        confident: float | None = None,
        loss: Loss | None = None,
    ) -> WorstCase:
        """The result, once the proof has been checked against what is attained.

        Args:
            quantity: Its name.
            bracket: For the set around the samples.
            measure: The quantity under a distribution.
            unit: The size against which the gap is judged.
            scale: The size against which round-off is judged.
            confident: The bound for the set around the source of the samples, to be reported as `upper`.
            loss: Kept for plots.
        """
        empirical = measure(self.samples)
        worst = bracket.distribution
        lower = measure(worst)
        if lower < empirical:
            worst = self.samples
            lower = empirical
        upper = checked_upper(bracket.upper, lower, scale=scale)
        tight = upper - lower <= max(_TIGHT_SHARE_OF_UNIT * unit, _TIGHT_SHARE_OF_RISE * (lower - empirical))
        if confident is not None:
            # This bound is for another centre, so it may be under `lower` by chance. The larger covers both.
            upper = float(max(confident, lower))
        return WorstCase(
            quantity=quantity,
            upper=upper,
            lower=lower,
            empirical=empirical,
            points=worst.points[:, 0] if self.flat else worst.points,
            weights=worst.weights,
            ambiguity=bracket.ambiguity,
            support=self.support,
            confidence=self.confidence,
            samples=self.samples,
            tight=bool(tight),
            note=bracket.note,
            loss=loss,
            dual=None if bracket.witness is None else bracket.witness.function,
        )


def read_support(support: Box | ArrayLike | None, points: Array, what: str = "a sample") -> Support:
    """The user's `support`, checked against the `points`, each of which an error calls `what`."""
    dimension = points.shape[1]
    if support is None:
        return Box().sized(dimension, "support")
    if isinstance(support, Box):
        box = support.sized(dimension, "support")
        inside = box.contains(points)
        if not inside.all():
            raise ValueError(
                f"{what} is {points[np.argmin(inside)].squeeze()}, outside the support {support}; widen it"
            )
        return box
    if isinstance(support, Region) or (isinstance(support, tuple) and len(support) == 2):
        raise TypeError(f"support must be a dr.Box(lower, upper) or an array of points, got {support!r}")
    extra = read_points("support", support) if np.size(support) else points[:0]
    if extra.shape[1] != dimension:
        raise ValueError(
            f"support has points of dimension {extra.shape[1]}, but the samples have {dimension}"
        )
    return extra


def _check_sampling(samples: Samples, support: Support) -> None:
    if samples.weights.min() != samples.weights.max():
        raise ValueError("confidence needs independent draws of equal weight; pass the draws themselves")
    if evidence := find_plain_reuse(np.ascontiguousarray(samples.points.T), FALSE_ALARM):
        raise ValueError(
            f"in samples, {evidence}, but a confidence needs independent draws. Use each record once"
        )
    if len(samples.points) < 2:
        raise ValueError("confidence needs at least 2 samples, got 1")
    if not isinstance(support, Box):
        both = np.unique(np.concatenate([support, samples.points]), axis=0)
        if len(both) > len(np.unique(support, axis=0)):
            raise ValueError(
                "with confidence, an array as support must list every possible outcome, "
                "but some samples are not in it; give a dr.Box or no support"
            )
