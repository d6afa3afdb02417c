"""Choosing a radius, and saying what one means."""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from drmpc._shared import checks
from drmpc._shared.text import percent
from drmpc._shared.types import Array
from drmpc.risk.kernels.compression import compress_within
from drmpc.risk.kernels.kernels import Kernel, as_kernel
from drmpc.risk.losses.samples import Samples, read_samples
from drmpc.risk.search.conic import pivoted_factor
from drmpc.risk.sets.base import AmbiguitySet, RadiusBall, as_ambiguity
from drmpc.risk.sets.divergence import KLBall, TotalVariationBall
from drmpc.risk.sets.mmd.ball import MMDBall
from drmpc.risk.worst_case.probability import worst_case_probability
from drmpc.risk.worst_case.result import WorstCase

_MOST_RANK = 1000


def _read_pair(a: ArrayLike, b: ArrayLike, names: tuple[str, str]) -> tuple[Samples, Samples]:
    first, second = read_samples(a, name=names[0]), read_samples(b, name=names[1])
    if first.dimension != second.dimension:
        raise ValueError(
            f"{' and '.join(names)} must have one dimension, got {first.dimension} and {second.dimension}"
        )
    return first, second


def mmd(a: ArrayLike, b: ArrayLike, kernel: Kernel | None = None) -> float:
    """The maximum mean discrepancy between two samples, (n,) or (n, d) each.

    A bandwidth that is left open comes from `a`, as it does for an `MMDBall` around `a`. So the result is the
    least radius at which that ball holds `b`.
    """
    return MMDBall(0.0, kernel).distance(*_read_pair(a, b, ("a", "b")))


def concentration_radius(samples: int, *, confidence: float = 0.95, kernel_bound: float = 1.0) -> float:
    """A proven MMD radius around so many `samples` that holds their source: √(C/n) (1 + √(2 ln 1/δ)).

    C is `kernel_bound`, the largest k(x, x). `confidence=` in the worst-case functions is far tighter.
    """
    level = -math.log1p(-checks.probability("confidence", confidence))
    scale = checks.number("kernel_bound", kernel_bound, above=0) / checks.count("samples", samples)
    return math.sqrt(scale) * (1 + math.sqrt(2 * level))


def bootstrap_radius(
    samples: ArrayLike,
    kernel: Kernel | None = None,
    *,
    confidence: float = 0.95,
    resamples: int = 1000,
    seed: int = 0,
) -> float:
    """An estimate, not a proof, of the MMD radius around `samples` that holds their source."""
    data, confidence = read_samples(samples), checks.probability("confidence", confidence)
    resamples = checks.count("resamples", resamples, most=100_000)
    errors = _resampled_errors(as_kernel(kernel).fit(data), [data], resamples, np.random.default_rng(seed))
    return float(np.quantile(errors, confidence))


def _resampled_errors(
    kernel: Kernel, parts: list[Samples], resamples: int, rng: np.random.Generator
) -> Array:
    """Draws of the norm of the summed change in the parts' embeddings when each is resampled."""
    cells = [compress_within(kernel, part, 1e-5)[0] for part in parts]
    points = np.concatenate([part.points for part in cells])
    diagonal = kernel.diagonal(points)
    rank = min(len(points), _MOST_RANK, max(30_000_000 // len(points), 1))
    features = pivoted_factor(
        lambda j: kernel.matrix(points[j : j + 1], points)[0], diagonal, 1e-5 * diagonal.mean(), rank
    )
    rest = np.maximum(
        diagonal - (features**2).sum(axis=1), 0
    )  # What the factor misses is nearly uncorrelated.
    squares = []
    for batch in np.array_split(np.arange(resamples), resamples * len(points) // 2_000_000 + 1):
        changes = np.concatenate(
            [
                rng.multinomial(len(part.points), cell.weights / cell.weights.sum(), len(batch))
                / len(part.points)
                - cell.weights
                for part, cell in zip(parts, cells, strict=True)
            ],
            axis=1,
        )
        squares.append(((changes @ features) ** 2).sum(axis=1) + changes**2 @ rest)
    return np.sqrt(np.concatenate(squares))


def covering_radius(
    reference: ArrayLike,
    shifted: ArrayLike,
    ambiguity: AmbiguitySet | None = None,
    *,
    confidence: float | None = None,
    seed: int = 0,
) -> float:
    """The radius at which `ambiguity` around `reference` holds `shifted`. Its own radius is ignored.

    The default is an `MMDBall`; a `WassersteinBall` works too. With `confidence`, a bootstrap estimate of the
    sampling error of both data sets is added, so that the radius covers the shift between their sources.
    """
    ball = MMDBall(0.0) if ambiguity is None else as_ambiguity(ambiguity)
    first, second = _read_pair(reference, shifted, ("reference", "shifted"))
    radius = ball.distance(first, second)
    if confidence is None:
        return radius
    confidence, rng = checks.probability("confidence", confidence), np.random.default_rng(seed)
    if isinstance(ball, MMDBall):
        errors = _resampled_errors(ball.fit(first).kernel, [first, second], 500, rng)
        return radius + float(np.quantile(errors, confidence))
    again = [
        ball.distance(*(Samples.even(rng.choice(s.points, len(s.points))) for s in (first, second)))
        for _ in range(200)
    ]
    return radius + float(np.quantile(np.abs(np.array(again) - radius), confidence))


@dataclass(frozen=True, eq=False)
class RiskCurve:
    """Worst-case probabilities at several radii."""

    radii: Array
    results: tuple[WorstCase, ...]

    @property
    def upper(self) -> Array:
        return np.array([result.upper for result in self.results])

    @property
    def lower(self) -> Array:
        return np.array([result.lower for result in self.results])


def risk_curve(
    samples: ArrayLike, ambiguity: AmbiguitySet, radii: Iterable[float], **options: Any
) -> RiskCurve:
    """`worst_case_probability` with its `options`, at each of the `radii` in place of the set's own."""
    ball, sizes = _as_ball(ambiguity), checks.finite_array("radii", list(radii))
    return RiskCurve(
        sizes, tuple(worst_case_probability(samples, replace(ball, radius=r), **options) for r in sizes)
    )


@dataclass(frozen=True)
class RadiusMeaning:
    """Three shifts that a ball covers, each on its own."""

    ambiguity: AmbiguitySet
    mean_shift: float  # In standard deviations
    spread_growth: float  # As a share of the standard deviation
    outlier_share: float  # Of outcomes that may be anything

    def __str__(self) -> str:
        return (
            f"{self.ambiguity!r} covers a shift of the mean by {self.mean_shift:.3g} standard deviations, or a "
            f"spread that is {100 * self.spread_growth:.3g}% larger, "
            f"or {percent(self.outlier_share)} of arbitrary outliers."
        )


def explain_radius(ambiguity: AmbiguitySet, samples: ArrayLike | None = None) -> RadiusMeaning:
    """Translate a radius, for (n,) `samples` or by default a standard normal distribution.

    KL and total-variation balls are always translated for a normal distribution.
    """
    from scipy.special import ndtr, ndtri

    ball = _as_ball(ambiguity)
    data = read_samples(ndtri((np.arange(1000) + 0.5) / 1000) if samples is None else samples)
    if data.dimension != 1 or not data.spread.any():
        raise ValueError(f"samples must have shape (n,) and not all be equal, got shape {data.points.shape}")
    if isinstance(ball, KLBall):
        growth = _largest(lambda g: ((1 + g) ** 2 - 1) / 2 - math.log1p(g), ball.radius)
        return RadiusMeaning(ball, math.sqrt(2 * ball.radius), growth, 0.0)
    if isinstance(ball, TotalVariationBall):

        def variation(growth: float) -> float:
            crossing = math.sqrt(2 * math.log1p(growth) / ((1 + growth) ** 2 - 1))  # Of the two densities
            return 2 * (ndtr(crossing * (1 + growth)) - ndtr(crossing))

        share = min(ball.radius, 1.0)
        return RadiusMeaning(ball, float(2 * ndtri((1 + share) / 2)), _largest(variation, ball.radius), share)

    fitted, (points, weights) = _as_ball(ball.fit(data)), data
    shift = _largest(
        lambda s: fitted.distance(data, Samples(points + s * data.spread, weights)), fitted.radius
    )
    growth = _largest(
        lambda g: fitted.distance(data, Samples(points + g * (points - data.mean), weights)), fitted.radius
    )
    outliers = 0.0
    if isinstance(fitted, MMDBall) and fitted.kernel.table(1) is not None:
        far = Samples.even(
            data.mean[None] + 1e9 * data.spread
        )  # One far point is the costliest place for them.
        outliers = min(fitted.radius / fitted.distance(data, far), 1.0)
    return RadiusMeaning(ball, shift, growth, outliers)


def _largest(distance: Callable[[float], float], radius: float) -> float:
    from scipy.optimize import brentq

    if distance(1e-7) >= radius:
        return 0.0
    high = next((size for size in (1.0, 1e4) if distance(size) > radius), None)  # Far points cost more.
    if high is None:
        return np.inf
    return math.exp(
        brentq(lambda x: distance(math.exp(x)) - radius, math.log(1e-7), math.log(high), xtol=1e-5)
    )


def _as_ball(ambiguity: AmbiguitySet) -> RadiusBall:
    if not isinstance(ambiguity, RadiusBall):
        raise ValueError(f"{as_ambiguity(ambiguity)!r} has no radius")
    return ambiguity
