"""Classical bounds on a violation probability, for comparison. None of them covers a shift."""

import math

import numpy as np
import scipy
from numpy.typing import ArrayLike

from drmpc._shared import checks
from drmpc._shared.checks import count, probability
from drmpc.risk.losses.samples import read_samples
from drmpc.risk.statistics.bounds import binomial_bound


def clopper_pearson_bound(violations: int, samples: int, *, confidence: float = 0.95) -> float:
    """The exact one-sided bound on a probability, from `violations` among independent `samples`."""
    samples = checks.count("samples", samples)
    violations = checks.count("violations", violations, least=0, most=samples)
    return float(binomial_bound(violations, samples, 1 - checks.probability("confidence", confidence)))


def cantelli_bound(margins: ArrayLike) -> float:
    """The largest P(margin > 0) for the mean and variance of the (n,) `margins`: variance / (variance + mean²)."""
    samples = read_samples(margins, name="margins")
    if samples.dimension != 1:
        raise ValueError(f"margins must have shape (n,), got {samples.points.shape}")
    mean, spread = samples.mean[0], samples.spread[0]
    if spread == 0:
        return float(samples.points[0, 0] > 0)
    return float(1 / (1 + (min(mean, 0) / spread) ** 2))


def scenario_prior_bound(scenarios: int, decisions: int, *, confidence: float = 0.95) -> float:
    """The risk that a convex scenario program is known to stay under before it is solved.

    It is the α at which Σ_{i < decisions} C(N, i) αⁱ (1 − α)^(N − i) = 1 − confidence, for N `scenarios`.
    """
    scenarios = checks.count("scenarios", scenarios)
    return clopper_pearson_bound(
        min(checks.count("decisions", decisions) - 1, scenarios), scenarios, confidence=confidence
    )


def scenario_posterior_bound(scenarios: int, support: int, *, confidence: float = 0.95) -> float:
    """The risk of any scenario program whose solution is fixed by k = `support` of its N `scenarios`.

    It is 1 − (β / (N · C(N, k)))^(1 / (N − k)), with β = 1 − confidence.
    """
    scenarios = checks.count("scenarios", scenarios)
    support = checks.count("support", support, least=0, most=scenarios)
    level = -math.log1p(-checks.probability("confidence", confidence))
    if support == scenarios:
        return 1.0
    choices = math.lgamma(scenarios + 1) - math.lgamma(support + 1) - math.lgamma(scenarios - support + 1)
    return float(-np.expm1(-(level + math.log(scenarios) + choices) / (scenarios - support)))


def scenario_count(*, risk: float, confidence: float, decisions: int, discard: int = 0) -> int:
    """The fewest scenarios N for which a convex program's solution has at most `risk`, with `confidence`.

    With d decisions and k discarded scenarios: C(k+d-1, k) Σ_{i<k+d} C(N,i) riskⁱ (1-risk)^(N-i) ≤ 1 -
    confidence.
    """
    risk, doubt = probability("risk", risk), 1 - probability("confidence", confidence)
    needed = count("decisions", decisions) + count("discard", discard, least=0)
    allowed = math.exp(math.log(doubt) - math.log(math.comb(needed - 1, discard)))

    def suffices(total: int) -> bool:
        return bool(scipy.special.betainc(total - needed + 1, needed, 1 - risk) <= allowed)

    low, high = needed - 1, needed
    while not suffices(high):
        low, high = high, 2 * high
    while high - low > 1:
        middle = (low + high) // 2
        low, high = (low, middle) if suffices(middle) else (middle, high)
    return high
