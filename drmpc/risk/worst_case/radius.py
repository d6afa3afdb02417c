"""Choosing a radius, and saying what one means."""

import math
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

from drmpc._shared import checks
from drmpc._shared.text import percent_down, round_down
from drmpc._shared.types import Array
from drmpc.risk.kernels.kernels import Kernel, as_kernel
from drmpc.risk.losses.regions import Box
from drmpc.risk.losses.samples import Samples, read_samples
from drmpc.risk.sets.base import AmbiguitySet, as_ambiguity
from drmpc.risk.sets.covered_shifts import ROOT_ACCURACY, CoveredShifts, size_at
from drmpc.risk.sets.mmd.ball import MMDBall
from drmpc.risk.sets.mmd.resampling import resampled_errors
from drmpc.risk.worst_case.probability import SafeSet, worst_case_probability
from drmpc.risk.worst_case.result import WorstCase

_MOST_RESAMPLES = 100_000
_DIGITS = 3
_NORMAL_QUANTILES = 1000  # They stand for a normal distribution to three digits.


def mmd(a: ArrayLike, b: ArrayLike, kernel: Kernel | None = None) -> float:
    """The maximum mean discrepancy between two samples: the least radius at which a ball around `a` holds `b`.

    Args:
        a: (n,) or (n, d) samples. A bandwidth that is left open comes from these.
        b: (m,) or (m, d) samples.
        kernel: By default Gaussian, with the median bandwidth.

    Raises:
        ValueError: If the samples differ in dimension.

    Example:
        >>> round(dr.mmd([0.0], [1.0], dr.GaussianKernel(1.0)), 4)  # √(2 − 2 exp(−1/2))
        0.8871
    """
    return MMDBall(0.0, kernel).distance(*_read_pair(a, b, "a", "b"))


def concentration_radius(samples: int, *, confidence: float = 0.95, kernel_bound: float = 1.0) -> float:
    """A proven MMD radius around n samples that holds their source: √(C/n) (1 + √(2 ln 1/δ)).

    `confidence=` in the worst-case functions is far tighter.

    Args:
        samples: n, the number of independent samples.
        confidence: 1 − δ.
        kernel_bound: C, the largest k(x, x).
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
    """An estimate, not a proof, of the MMD radius around `samples` that holds their source.

    Args:
        samples: (n,) or (n, d) independent samples.
        kernel: By default Gaussian, with the median bandwidth.
        confidence: The share of the resamples that the radius holds.
        resamples: How many are drawn.
        seed: Of the resamples.
    """
    data = read_samples(samples)
    confidence = checks.probability("confidence", confidence)
    resamples = checks.count("resamples", resamples, most=_MOST_RESAMPLES)
    errors = resampled_errors(as_kernel(kernel).fit(data), [data], resamples, np.random.default_rng(seed))
    return float(np.quantile(errors, confidence))


def covering_radius(
    reference: ArrayLike,
    shifted: ArrayLike,
    ambiguity: AmbiguitySet | None = None,
    *,
    confidence: float | None = None,
    seed: int = 0,
) -> float:
    """The radius at which a set around one data set holds another.

    Args:
        reference: (n,) or (n, d) samples, the centre.
        shifted: (m,) or (m, d) samples.
        ambiguity: The kind of set, whose own radius is ignored. The default is an `MMDBall`.
        confidence: Adds a bootstrap estimate of the sampling error of both data sets, so that the radius covers
            the shift between their sources.
        seed: Of the bootstrap.

    Raises:
        ValueError: If the set has no radius, or no distance between samples whose points differ, as a `KLBall`.

    Example:
        >>> round(dr.covering_radius([0.0, 1.0], [0.5, 1.5], dr.WassersteinBall(0)), 6)
        0.5
    """
    ball = MMDBall(0.0) if ambiguity is None else as_ambiguity(ambiguity)
    first, second = _read_pair(reference, shifted, "reference", "shifted")
    if confidence is not None:
        confidence = checks.probability("confidence", confidence)
    return _covering_radius(ball, first, second, confidence, np.random.default_rng(seed))


def _covering_radius(
    ball: AmbiguitySet,
    reference: Samples,
    shifted: Samples,
    confidence: float | None,
    rng: np.random.Generator,
) -> float:
    radius = ball.distance(reference, shifted)
    if radius is None:
        _need_radius(ball)
        inner = _other_set(ball, reference)
        return _own_radius(
            ball, inner, _covering_radius(inner, reference, shifted, confidence, rng), reference
        )
    if confidence is None:
        return radius
    return radius + float(np.quantile(ball.distance_errors(reference, shifted, rng), confidence))


def _other_set(ambiguity: AmbiguitySet, samples: Samples) -> AmbiguitySet:
    """The set to ask in place of one that has no distance of its own."""
    inner = ambiguity.underlying(samples)
    if type(inner) is type(ambiguity):
        raise ValueError(
            f"{type(ambiguity).__name__} gives no useful distance between two samples, whose points differ; "
            "use an MMDBall or a WassersteinBall, or define distance() on a set of your own"
        )
    return inner


def _own_radius(ball: AmbiguitySet, inner: AmbiguitySet, needed: float, reference: Samples) -> float:
    """The radius of `ball` at which its underlying set is `inner` with the radius `needed`."""

    def inner_at(radius: float) -> AmbiguitySet:
        return ball.with_radius(radius).underlying(reference)

    wanted = inner.with_radius(needed)
    if inner.radius == ball.radius and inner_at(needed) == wanted:
        return needed
    radius = size_at(lambda size: inner_at(size).radius or 0.0, needed) * (1 + 2 * ROOT_ACCURACY)
    if radius < math.inf and inner_at(radius).with_radius(needed) != wanted:
        raise ValueError(
            f"the radius of {ball!r} changes more than the radius of the set that it builds on; define distance()"
        )
    return radius


@dataclass(frozen=True, eq=False)
class RiskCurve:
    """Worst-case probabilities at several radii.

    Attributes:
        radii: In the order given.
        results: The `WorstCase` at each.
    """

    radii: Array
    results: tuple[WorstCase, ...]

    @property
    def upper(self) -> Array:
        """The proven bound at each radius."""
        return np.array([result.upper for result in self.results])

    @property
    def lower(self) -> Array:
        """The probability that is attained at each radius."""
        return np.array([result.lower for result in self.results])


def risk_curve(
    samples: ArrayLike,
    ambiguity: AmbiguitySet,
    radii: Iterable[float],
    *,
    safe: SafeSet | None = None,
    support: Box | ArrayLike | None = None,
    weights: ArrayLike | None = None,
    confidence: float | None = None,
) -> RiskCurve:
    """`worst_case_probability` at several radii.

    Args:
        samples: (n,) margins; or, with `safe`, (n, d) points.
        ambiguity: The kind of set, whose own radius is ignored.
        radii: The radii to try.
        safe: As in `worst_case_probability`.
        support: As in `worst_case_probability`.
        weights: As in `worst_case_probability`.
        confidence: As in `worst_case_probability`. It holds for each radius on its own.

    Raises:
        ValueError: If the set has no radius.

    Example:
        >>> dr.risk_curve([-2.0, -1.0], dr.TotalVariationBall(0), [0.1, 0.2]).upper
        array([0.1, 0.2])
    """
    _need_radius(as_ambiguity(ambiguity))
    sizes = checks.finite_array("radii", list(radii))
    results = (
        worst_case_probability(
            samples, ball, safe=safe, support=support, weights=weights, confidence=confidence
        )
        for ball in map(ambiguity.with_radius, sizes.tolist())
    )
    return RiskCurve(sizes, tuple(results))


@dataclass(frozen=True)
class RadiusMeaning:
    """Three shifts that a set covers, each on its own. `str` gives them as a sentence.

    Attributes:
        ambiguity: The set.
        mean_shift: In standard deviations.
        spread_growth: As a share of the standard deviation.
        outlier_share: Of the outcomes, which may then be anything.
    """

    ambiguity: AmbiguitySet
    mean_shift: float
    spread_growth: float
    outlier_share: float

    def __str__(self) -> str:
        if self.ambiguity.shift_sizes is not None:
            return (
                f"{self.ambiguity!r} covers {self.ambiguity.shift_sizes.in_words()}. In a plan's certificate that is "
                "true of each draw at every step. Where only margins are given, as in logs, it is true of each "
                "margin as a whole."
            )
        shifts = (
            f"{self.ambiguity!r} covers a shift of the mean by {round_down(self.mean_shift, _DIGITS):g} standard "
            f"deviations, or a spread that is {percent_down(self.spread_growth)} larger, "
            f"or {percent_down(self.outlier_share)} of arbitrary outliers."
        )
        if self.ambiguity.composes:
            return (
                f"{shifts} In a plan's certificate that is true of each draw at every step. Where only margins are "
                "sampled, as in logs and closed-loop episodes, it is true of each margin as a whole."
            )
        return (
            f"{shifts} That is true of a margin as a whole, and so of a draw only at a step that holds one. With k "
            "draws, each gets 1/k of the outliers and 1/√k of the shift."
        )


def explain_radius(ambiguity: AmbiguitySet, samples: ArrayLike | None = None) -> RadiusMeaning:
    """Translate a radius into a shift of the mean, a growth of the spread and a share of outliers.

    Args:
        ambiguity: The set.
        samples: (n,) samples of the centre, by default of a standard normal distribution. KL and
            total-variation balls are always translated for a normal distribution.

    Raises:
        ValueError: If the set has no radius or no distance, or the samples are all equal.

    Example:
        >>> round(dr.explain_radius(dr.KLBall(0.02)).mean_shift, 6)
        0.2
    """
    from scipy.special import ndtri

    if samples is None:
        samples = ndtri((np.arange(_NORMAL_QUANTILES) + 0.5) / _NORMAL_QUANTILES)
    data = read_samples(samples)
    if data.dimension != 1 or not data.spread.any():
        raise ValueError(f"samples must have shape (n,) and not all be equal, got shape {data.points.shape}")
    return RadiusMeaning(ambiguity, *_covered_shifts(as_ambiguity(ambiguity), data))


def _covered_shifts(ambiguity: AmbiguitySet, samples: Samples) -> CoveredShifts:
    shifts = ambiguity.covered_shifts(samples)
    if shifts is not None:
        return shifts
    _need_radius(ambiguity)
    return _covered_shifts(_other_set(ambiguity, samples), samples)


def _need_radius(ambiguity: AmbiguitySet) -> None:
    if ambiguity.radius is None:
        raise ValueError(f"{ambiguity!r} has no radius")


def _read_pair(a: ArrayLike, b: ArrayLike, a_name: str, b_name: str) -> tuple[Samples, Samples]:
    first = read_samples(a, name=a_name)
    second = read_samples(b, name=b_name)
    if first.dimension != second.dimension:
        raise ValueError(
            f"{a_name} and {b_name} must have one dimension, got {first.dimension} and {second.dimension}"
        )
    return first, second
