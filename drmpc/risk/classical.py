"""Classical bounds on a violation probability, for comparison. None of them covers a shift."""

import math

import numpy as np
from numpy.typing import ArrayLike

from drmpc import _checks
from drmpc.risk.confidence import binomial_bound, surprise
from drmpc.risk.samples import read_samples


def clopper_pearson_bound(violations: int, samples: int, *, confidence: float = 0.95) -> float:
    """The exact one-sided bound on a probability, from `violations` among independent `samples`."""
    samples = _checks.count("samples", samples)
    violations = _checks.count("violations", violations, least=0, most=samples)
    return float(binomial_bound(violations, samples, surprise(_checks.probability("confidence", confidence))))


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
    scenarios = _checks.count("scenarios", scenarios)
    return clopper_pearson_bound(
        min(_checks.count("decisions", decisions) - 1, scenarios), scenarios, confidence=confidence
    )


def scenario_posterior_bound(scenarios: int, support: int, *, confidence: float = 0.95) -> float:
    """The risk of any scenario program whose solution is fixed by k = `support` of its N `scenarios`.

    It is 1 − (β / (N · C(N, k)))^(1 / (N − k)), with β = 1 − confidence.
    """
    scenarios = _checks.count("scenarios", scenarios)
    support = _checks.count("support", support, least=0, most=scenarios)
    level = surprise(_checks.probability("confidence", confidence))
    if support == scenarios:
        return 1.0
    choices = math.lgamma(scenarios + 1) - math.lgamma(support + 1) - math.lgamma(scenarios - support + 1)
    return float(-np.expm1(-(level + math.log(scenarios) + choices) / (scenarios - support)))
