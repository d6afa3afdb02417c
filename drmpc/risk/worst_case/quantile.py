"""The worst-case quantile of a margin."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np
from numpy.typing import ArrayLike

from drmpc._shared import checks
from drmpc.risk.losses.losses import Violation
from drmpc.risk.losses.regions import Box
from drmpc.risk.losses.samples import Samples
from drmpc.risk.search.consistency import checked_upper
from drmpc.risk.sets.base import AmbiguitySet, Bracket
from drmpc.risk.statistics.bounds import split
from drmpc.risk.worst_case.levels import LevelSearch
from drmpc.risk.worst_case.problem import WorstCaseProblem
from drmpc.risk.worst_case.result import WorstCase

_PRECISION = 1e-4  # Of a quantile, in standard deviations
_ROUND_OFF = 1e-12  # A bound that equals the risk, as a sum of weights, must pass.
_REACHES = (1, 8, 1e3, 1e6)  # In clearances past the largest outcome: where a level that passes is sought
_MOST_LEVELS = 400
# Where a worse distribution is sought: in multiples of the expected gap under the bound
_RETREATS = (1.2, 2.5, 6, 20, 100, 1e3, 1e4)
_WORTH_A_SOLVE = 1.5  # A retreat is tried while the bracket is this many times as wide.

# The levels of a test with confidence, in units from a first guess and from the top down. They are about 0.0125
# apart near the guess, ever wider far from it, and five times as sparse from 1,000 units down to 7.
_STEPS = np.concatenate([np.arange(180, 80, -5), np.arange(80, -60, -1)])
_LADDER = 0.25 * np.sinh(0.05 * _STEPS)
_UNITS_IN_CLEARANCE = 10  # At most, so that the ladder also spans a set that is much wider than the samples


def worst_case_quantile(
    samples: ArrayLike,
    ambiguity: AmbiguitySet,
    *,
    risk: float,
    support: Box | ArrayLike | None = None,
    weights: ArrayLike | None = None,
    confidence: float | None = None,
) -> WorstCase:
    """The least level that is exceeded with probability at most `risk`, over all of `ambiguity`.

    For margins it is the back-off that meets `risk`. `upper` is infinite when `risk` is under the floor.

    Args:
        samples: (n,) values.
        ambiguity: The set of distributions, such as `MMDBall(radius=0.01)`.
        risk: The probability with which the level may be exceeded.
        support: Where outcomes can lie: anywhere, in a `Box`, or at the samples and an array of more points.
        weights: (n,) weights of the samples.
        confidence: Centres the set on the source of the samples, which must be independent draws. `upper`
            then holds with this probability. Without it the set is centred on the samples themselves.

    Raises:
        ValueError: If a sample lies outside the support, or the set has no valid bound for these options.
        ProofError: If the proof contradicts a distribution of the set.

    Example:
        >>> dr.worst_case_quantile(np.arange(1.0, 101.0), dr.TotalVariationBall(0.02), risk=0.1).upper
        92.0
    """
    problem = WorstCaseProblem.read(samples, ambiguity, support, weights, confidence)
    risk = checks.probability("risk", risk)
    problem.need_margins("apply your constraint or loss to the points first")
    if problem.confidence is None:
        confident = None
        fitted = ambiguity.fit(problem.samples)
    else:
        confident, fitted = _confident_quantile(problem, risk, 1 - problem.confidence)
    bracket = _centred_quantile(problem, fitted, risk)

    note = ""
    if (bracket.upper if confident is None else confident) == np.inf:
        note = bracket.note or (
            f"A risk of {risk:g} is under the floor: so much mass may lie beyond any level. "
            "Give a bounded support, a smaller radius or, with a confidence, more samples."
        )
    unit = problem.samples.scales[0]
    return problem.answer(
        "quantile",
        replace(bracket, note=note),
        lambda distribution: distribution.quantile(risk),
        unit=unit,
        scale=unit,
        confident=confident,
    )


def _centred_quantile(problem: WorstCaseProblem, fitted: AmbiguitySet, risk: float) -> Bracket:
    """The worst quantile in the set around the samples."""
    samples = problem.samples
    found: list[tuple[float, Bracket]] = []  # With the quantile that each attains
    # What is attained above a level, and that level
    masses = [(1.0, samples.points.min() - samples.scales[0])]

    def bound(level: float) -> float:
        bracket = fitted.solve(samples, Violation.above(level, problem.box), problem.support)
        points, weights = bracket.distribution
        found.append((bracket.distribution.quantile(risk), bracket))
        masses.append((float(weights @ (points[:, 0] > level)), level))
        return bracket.upper

    upper = _least_level(bound, problem, fitted, risk)
    if upper < np.inf:
        # Just under the bound, a distribution that is nearly the worst may not yet exceed the risk.
        expected = np.interp(risk, *np.transpose(sorted(masses)))
        gap = max(upper - expected, _PRECISION * samples.scales[0])
        for retreat in gap * np.array(_RETREATS):
            if max(quantile for quantile, _ in found) < upper - _WORTH_A_SOLVE * retreat:
                bound(upper - retreat)
    lower, best = max(found, key=lambda pair: pair[0])

    # A quantile jumps with the last digit of a weight, so the proof is checked as a probability.
    for points, weights in (best.distribution, samples):
        checked_upper(risk, float(weights @ (points[:, 0] > upper)), scale=1.0)
    return replace(best, upper=max(upper, lower, samples.quantile(risk)), witness=None)


def _least_level(
    bound: Callable[[float], float], problem: WorstCaseProblem, ambiguity: AmbiguitySet, risk: float
) -> float:
    """A level at which `bound` has been seen to be at most `risk`, just above one at which it is not."""
    samples = problem.samples
    unit = samples.scales[0]
    if isinstance(problem.support, Box):
        outcomes = samples.merged()
        end = problem.support.upper[0]
        precision = _PRECISION * unit
    else:
        points = np.concatenate([samples.points, problem.support])
        outcomes = Samples(points, np.append(samples.weights, np.zeros(len(problem.support)))).merged()
        end = points.max()
        precision = np.inf  # Nothing lies between two outcomes.

    allowed = risk * (1 + _ROUND_OFF)
    clearance = float(ambiguity.clearance(samples.spread, np.array([risk]))[0]) or unit
    for reach in _REACHES:
        high = min(outcomes.points.max() + reach * clearance, end)
        mass = bound(high)
        if mass <= allowed or high == end:
            break
    else:
        return np.inf

    search = LevelSearch(outcomes, allowed, outcomes.points.min() - unit, high, mass)
    for _ in range(_MOST_LEVELS):
        if search.is_within(precision):
            break
        level = search.propose(precision)
        search.record(level, bound(level))
    return float(search.high)


def _confident_quantile(problem: WorstCaseProblem, risk: float, delta: float) -> tuple[float, AmbiguitySet]:
    """Test levels in an order that the first part of the samples fixes, from the top down to the first failure.

    To end under the true quantile, the first level under it must pass, and that is one test.
    """
    ambiguity = problem.ambiguity
    if ambiguity.counts_violations or ambiguity.is_point:
        # Then the bound is monotone in the level, and the search for the least level is that test.
        def bound(level: float) -> float:
            return problem.confident_margin_bound(level, delta)[0]

        return _least_level(bound, problem, ambiguity, risk), ambiguity

    fitting, _ = split(len(problem.samples.points))
    first = Samples.even(problem.samples.points[fitting])
    clearance = ambiguity.clearance(first.spread, np.array([risk]))[0]
    levels = first.quantile(risk / 2) + max(first.scales[0], clearance / _UNITS_IN_CLEARANCE) * _LADDER
    end = problem.support.upper[0] if isinstance(problem.support, Box) else problem.support.max()
    passed = end
    fitted = ambiguity
    for level in levels[levels < end]:
        worst, fitted = problem.confident_margin_bound(level, delta)
        if worst > risk:
            break
        passed = level
    return float(passed), fitted
