"""The worst-case probability and expectation."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np
from numpy.typing import ArrayLike

from drmpc._shared import checks
from drmpc._shared.types import Array
from drmpc.risk.losses.losses import FunctionLoss, FunctionRegion, Loss, Violation
from drmpc.risk.losses.regions import Box, Polytope, Region
from drmpc.risk.losses.samples import HUGE, Samples
from drmpc.risk.sets.base import AmbiguitySet
from drmpc.risk.worst_case.problem import WorstCaseProblem
from drmpc.risk.worst_case.result import WorstCase

SafeSet = Box | Region | Callable[[Array], ArrayLike]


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

    Raises:
        ValueError: If a sample lies outside the support, or the set has no valid bound for these options.
        ProofError: If the proof contradicts a distribution of the set.

    Example:
        >>> margins = np.random.default_rng(0).normal(-2.5, 1, 500)
        >>> worst = dr.worst_case_probability(margins, dr.MMDBall(0.01))
        >>> worst.empirical < worst.lower <= worst.upper < 0.05
        True
    """
    problem = WorstCaseProblem.read(samples, ambiguity, support, weights, confidence)
    loss = Violation(_read_region(safe, problem))
    confident = None
    if problem.confidence is not None:
        delta = 1 - problem.confidence
        if safe is None:
            confident, ambiguity = problem.confident_margin_bound(0.0, delta)
        else:
            confident, ambiguity = ambiguity.confident_bound(
                problem.samples.points, loss, problem.support, delta
            )
    bracket = ambiguity.solve(problem.samples, loss, problem.support)
    return problem.answer(
        "probability",
        replace(bracket, upper=min(bracket.upper, 1.0)),
        lambda distribution: min(_mean(distribution, loss), 1.0),
        unit=1.0,
        scale=1.0,
        confident=confident,
        loss=loss,
    )


def worst_case_expectation(
    samples: ArrayLike,
    ambiguity: AmbiguitySet,
    *,
    loss: Callable[[Array], ArrayLike],
    support: Box | ArrayLike | None = None,
    weights: ArrayLike | None = None,
) -> WorstCase:
    """The largest mean of a loss over the distributions in `ambiguity`.

    Args:
        samples: (n,) or (n, d) points.
        ambiguity: The set of distributions, centred on the samples.
        loss: Maps (n, d) points to (n,) values. On a continuous support `upper` is finite only if it is written
            in plain NumPy operations, which can be followed with intervals.
        support: Where outcomes can lie: anywhere, in a `Box`, or at the samples and an array of more points.
        weights: (n,) weights of the samples.

    Raises:
        ValueError: If a sample lies outside the support, or the loss is not finite at one.
        ProofError: If the proof contradicts a distribution of the set.

    Example:
        >>> ball = dr.WassersteinBall(0.5)
        >>> round(dr.worst_case_expectation([1.0, 3.0], ball, loss=lambda x: 2 * x[:, 0]).upper, 6)
        5.0
    """
    problem = WorstCaseProblem.read(samples, ambiguity, support, weights)
    function = FunctionLoss.checked(loss, "loss", problem.samples.points)
    values = function(problem.samples.points)
    # A `FunctionLoss` has clipped infinite values.
    checks.finite_array("loss on the samples", np.where(np.abs(values) < HUGE, values, np.inf))
    bracket = ambiguity.solve(problem.samples, function, problem.support)
    unit = float(np.ptp(values))
    worst = bracket.distribution
    return problem.answer(
        "expectation",
        bracket,
        lambda distribution: _mean(distribution, function),
        unit=unit,
        scale=unit + float(worst.weights @ np.abs(function(worst.points) - values[0])),
        loss=function,
    )


def _mean(distribution: Samples, loss: Loss) -> float:
    values = loss(distribution.points)
    if np.ptp(distribution.weights) == 0:
        return float(values.mean())  # Gives a count over n exactly, which a sum of weights does not.
    return float(distribution.weights @ values)


def _read_region(safe: SafeSet | None, problem: WorstCaseProblem) -> Region:
    if safe is None:
        problem.need_margins(
            "for points, say what is safe with safe=, and for (sample, step) margins use certify"
        )
        safe = Polytope([[1.0]], [0.0])
    if isinstance(safe, Box):
        safe = safe.sized(problem.samples.dimension, "safe").as_polytope()
    if not isinstance(safe, Region):
        safe = FunctionRegion(FunctionLoss.checked(safe, "safe", problem.samples.points))
    return safe.on(problem.box)
