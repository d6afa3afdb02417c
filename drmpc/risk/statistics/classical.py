"""Classical bounds on a violation probability, for comparison. None of them covers a shift."""

import math
from bisect import bisect_left

import numpy as np
import scipy
from numpy.typing import ArrayLike

from drmpc._shared import checks
from drmpc.risk.losses.samples import read_samples
from drmpc.risk.statistics.bounds import binomial_bound


def clopper_pearson_bound(violations: int, samples: int, *, confidence: float = 0.95) -> float:
    """The exact one-sided upper bound on a probability, from counting.

    Args:
        violations: How many of the samples violate.
        samples: How many independent samples there are.
        confidence: The chance that the bound is not under the true probability.

    Raises:
        TypeError: If a count is no whole number.
        ValueError: If there are more violations than samples, or `confidence` is not between 0 and 1.

    Example:
        >>> round(dr.clopper_pearson_bound(0, 100), 4)
        0.0295
    """
    samples = checks.count("samples", samples)
    violations = checks.count("violations", violations, least=0, most=samples)
    delta = 1 - checks.probability("confidence", confidence)
    return float(binomial_bound(violations, samples, delta))


def cantelli_bound(margins: ArrayLike) -> float:
    """The largest P(margin > 0) of any distribution with the mean and variance of the samples.

    It is variance / (variance + mean²) for a negative mean. It takes both moments as exact, so it has no
    confidence.

    Args:
        margins: (n,) samples. Above 0 is a violation.

    Raises:
        ValueError: If the margins are not finite, or not one number for each sample.

    Example:
        >>> round(dr.cantelli_bound([-4.0, -2.0]), 4)
        0.1
    """
    samples = read_samples(margins, name="margins")
    if samples.dimension != 1:
        raise ValueError(f"margins must have shape (n,), got {samples.points.shape}")
    spread = samples.spread[0]
    if spread == 0:
        return float(samples.points[0, 0] > 0)
    deviations_to_limit = min(samples.mean[0], 0) / spread
    return float(1 / (1 + deviations_to_limit**2))


def scenario_prior_bound(scenarios: int, decisions: int, *, confidence: float = 0.95) -> float:
    """The risk that a convex scenario program is known to stay under before it is solved.

    It is the α at which Σ_{i < d} C(N, i) αⁱ (1 − α)^(N − i) = 1 − confidence.

    Args:
        scenarios: The number N of independent scenarios.
        decisions: The number d of decision variables.
        confidence: The chance, over the scenarios, that the solution's risk is within the bound.

    Raises:
        TypeError: If a count is no whole number.
        ValueError: If a count is under 1, or `confidence` is not between 0 and 1.

    Example:
        >>> round(dr.scenario_prior_bound(100, 2), 4)
        0.0466
    """
    scenarios = checks.count("scenarios", scenarios)
    decisions = checks.count("decisions", decisions)
    return clopper_pearson_bound(min(decisions - 1, scenarios), scenarios, confidence=confidence)


def scenario_posterior_bound(scenarios: int, support: int, *, confidence: float = 0.95) -> float:
    """The risk of any solved scenario program, convex or not.

    It is 1 − (β / (N · C(N, k)))^(1 / (N − k)), with β = 1 − confidence.

    Args:
        scenarios: The number N of independent scenarios.
        support: The number k of scenarios that alone give the same solution.
        confidence: The chance, over the scenarios, that the solution's risk is within the bound.

    Raises:
        TypeError: If a count is no whole number.
        ValueError: If `support` is more than `scenarios`, or `confidence` is not between 0 and 1.

    Example:
        >>> round(dr.scenario_posterior_bound(100, 0), 4)
        0.0732
    """
    scenarios = checks.count("scenarios", scenarios)
    support = checks.count("support", support, least=0, most=scenarios)
    log_delta = math.log1p(-checks.probability("confidence", confidence))
    others = scenarios - support
    if others == 0:
        return 1.0
    log_choices = math.lgamma(scenarios + 1) - math.lgamma(support + 1) - math.lgamma(others + 1)
    return float(-np.expm1((log_delta - math.log(scenarios) - log_choices) / others))


def scenario_count(*, risk: float, confidence: float, decisions: int, discard: int = 0) -> int:
    """The fewest scenarios for which the solution of a convex scenario program has at most a given risk.

    It is the least N with C(k + d − 1, k) Σ_{i < k + d} C(N, i) riskⁱ (1 − risk)^(N − i) ≤ 1 − confidence.

    Args:
        risk: The allowed probability of a violation.
        confidence: The chance, over the scenarios, that the solution's risk is within `risk`.
        decisions: The number d of decision variables.
        discard: The number k of scenarios that the solution may violate.

    Raises:
        TypeError: If a count is no whole number.
        ValueError: If a count is too small, or `risk` or `confidence` is not between 0 and 1.

    Example:
        >>> dr.scenario_count(risk=0.05, confidence=0.95, decisions=1)
        59
    """
    risk = checks.probability("risk", risk)
    delta = 1 - checks.probability("confidence", confidence)
    terms = checks.count("decisions", decisions) + checks.count("discard", discard, least=0)
    allowed = math.exp(math.log(delta) - math.log(math.comb(terms - 1, discard)))

    def suffices(scenarios: int) -> bool:
        return bool(scipy.special.betainc(scenarios - terms + 1, terms, 1 - risk) <= allowed)

    enough = terms
    while not suffices(enough):
        enough *= 2
    return bisect_left(range(enough), True, lo=terms, key=suffices)
