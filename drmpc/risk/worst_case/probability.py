"""The worst-case probability and expectation."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from drmpc._shared import checks
from drmpc._shared.types import Array
from drmpc.risk.losses.losses import FunctionLoss, FunctionRegion, Loss, Violation
from drmpc.risk.losses.regions import Box, Polytope, Region, Support
from drmpc.risk.losses.samples import Samples, read_points, read_samples
from drmpc.risk.sets.base import AmbiguitySet, Bracket, as_ambiguity
from drmpc.risk.worst_case.result import WorstCase

SafeSet = Box | Region | Callable[[Any], Any]


@dataclass(frozen=True)
class WorstCaseProblem:
    """The checked arguments that all worst-case functions share."""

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
        if confidence is not None:
            confidence = checks.probability("confidence", confidence)
            _check_sampling(data, domain)
            as_ambiguity(ambiguity).check_confidence(domain)
        return cls(data, as_ambiguity(ambiguity), domain, confidence, np.ndim(samples) == 1)

    @property
    def box(self) -> Box:
        """The support, or the whole space if it is finite."""
        return (
            self.support if isinstance(self.support, Box) else Box().sized(self.samples.dimension, "support")
        )

    def need_margins(self, advice: str) -> None:
        if self.samples.dimension != 1:
            raise ValueError(f"samples must have shape (n,), got {self.samples.points.shape}; {advice}")

    def confident_bound(
        self, loss: Violation, limit: float | None, delta: float
    ) -> tuple[float, AmbiguitySet]:
        """The bound with confidence, and the set that it covers. `limit` says that `loss` is margin > limit."""
        points, ambiguity, support = self.samples.points, self.ambiguity, self.support
        if limit is None or not isinstance(support, Box):
            return ambiguity.confident_bound(points, loss, support, delta)
        ends = np.array([[support.lower[0], support.upper[0]]])
        bounds = ambiguity.margin_bounds(points.T, np.array([limit]), ends, delta)
        return bounds.risk[0], ambiguity.fit_margins(points[:, 0], bounds.bandwidth[0])

    def answer(
        self,
        quantity: str,
        solution: Bracket,
        upper: float,
        measure: Callable[[Samples], float],
        unit: float,
        loss: Loss | None = None,
    ) -> WorstCase:
        """The result, with `measure` applied to the samples and to the solution's distribution."""
        points, weights = solution.distribution
        lower, empirical = measure(solution.distribution), measure(self.samples)
        if lower < empirical:
            (points, weights), lower = self.samples, empirical
        tight = solution.upper - lower <= max(0.01 * unit, 0.1 * (lower - empirical))
        return WorstCase(
            quantity, float(max(upper, lower)), lower, empirical, points[:, 0] if self.flat else points, weights,
            solution.ambiguity, self.support, self.confidence, self.samples, bool(tight), solution.note, loss,
            None if solution.witness is None else solution.witness.function,
        )  # fmt: skip


def worst_case_probability(
    samples: ArrayLike,
    ambiguity: AmbiguitySet,
    *,
    safe: SafeSet | None = None,
    support: Box | ArrayLike | None = None,
    weights: ArrayLike | None = None,
    confidence: float | None = None,
) -> WorstCase:
    """The largest probability of an unsafe outcome over the distributions in `ambiguity`.

    Args:
        samples: (n,) margins, of which those above 0 are unsafe; or, with `safe`, (n, d) points.
        ambiguity: The set of distributions, such as `MMDBall(radius=0.01)`.
        safe: A `Box`, `Polytope` or `Ellipsoid`, or a function from (n, d) points to (n,) margins.
        support: Where outcomes can lie: anywhere, in a `Box`, or at the samples and an array of more points.
        weights: (n,) weights of the samples.
        confidence: Centres the set on the source of the samples, which must be independent draws. `upper`
            then holds with this probability. Without it the set is centred on the samples themselves.
    """
    question = WorstCaseProblem.read(samples, ambiguity, support, weights, confidence)
    loss, data, domain = Violation(_read_region(safe, question)), question.samples, question.support
    if question.confidence is None:
        solution = ambiguity.solve(data, loss, domain)
        upper = solution.upper
    else:
        upper, fitted = question.confident_bound(loss, 0.0 if safe is None else None, 1 - question.confidence)
        solution = fitted.solve(data, loss, domain)
    return question.answer(
        "probability", solution, min(upper, 1.0), lambda s: min(_mean(s, loss), 1.0), 1.0, loss
    )


def worst_case_expectation(
    samples: ArrayLike,
    ambiguity: AmbiguitySet,
    *,
    loss: Callable[[Any], Any],
    support: Box | ArrayLike | None = None,
    weights: ArrayLike | None = None,
) -> WorstCase:
    """The largest mean of `loss`, which maps (n, d) points to (n,) values, over `ambiguity`.

    The other arguments are those of `worst_case_probability`. On a continuous support `upper` is finite only
    for a loss written in plain NumPy operations, which can be followed with intervals.
    """
    question = WorstCaseProblem.read(samples, ambiguity, support, weights)
    function = FunctionLoss.checked(loss, "loss", question.samples.points)
    values = function(question.samples.points)
    checks.finite_array("loss on the samples", np.where(np.abs(values) < 1e300, values, np.inf))
    solution = ambiguity.solve(question.samples, function, question.support)
    unit = float(np.ptp(values))
    return question.answer(
        "expectation", solution, solution.upper, lambda s: _mean(s, function), unit, function
    )


def _mean(distribution: Samples, loss: Loss) -> float:
    values, weights = loss(distribution.points), distribution.weights
    return float(values.mean() if weights.min() == weights.max() else weights @ values)


def read_support(support: Box | ArrayLike | None, points: Array, what: str = "a sample") -> Support:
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


def _read_region(safe: SafeSet | None, question: WorstCaseProblem) -> Region:
    if safe is None:
        question.need_margins(
            "for points, say what is safe with safe=, and for (sample, step) margins use certify"
        )
        safe = Polytope([[1.0]], [0.0])
    if isinstance(safe, Box):
        safe = safe.sized(question.samples.dimension, "safe").as_polytope()
    if not isinstance(safe, Region):
        safe = FunctionRegion(FunctionLoss.checked(safe, "safe", question.samples.points))
    return safe.on(question.box)


def _check_sampling(samples: Samples, support: Support) -> None:
    if samples.weights.min() != samples.weights.max():
        raise ValueError(
            "confidence needs independent draws of equal weight; repeat samples in place of weights"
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
