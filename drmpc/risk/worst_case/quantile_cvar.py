"""The worst-case quantile and CVaR of a margin."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np
from numpy.typing import ArrayLike

from drmpc._shared import checks
from drmpc.risk.losses.losses import FunctionLoss, Violation
from drmpc.risk.losses.regions import Box
from drmpc.risk.losses.samples import Samples
from drmpc.risk.sets.base import AmbiguitySet, Bracket
from drmpc.risk.statistics.bounds import split
from drmpc.risk.worst_case.probability import WorstCaseProblem
from drmpc.risk.worst_case.result import WorstCase

_ON_THE_LINE = "apply your constraint or loss to the points first"
_PRECISION = 1e-4  # Of a quantile, in standard deviations


def worst_case_quantile(
    samples: ArrayLike,
    ambiguity: AmbiguitySet,
    *,
    risk: float,
    support: Box | ArrayLike | None = None,
    weights: ArrayLike | None = None,
    confidence: float | None = None,
) -> WorstCase:
    """The least level that (n,) `samples` exceed with probability at most `risk`, over all of `ambiguity`.

    For margins it is the back-off that meets `risk`. `upper` is infinite when `risk` is under the floor.
    The other arguments are those of `worst_case_probability`.
    """
    question, risk = (
        WorstCaseProblem.read(samples, ambiguity, support, weights, confidence),
        checks.probability("risk", risk),
    )
    question.need_margins(_ON_THE_LINE)
    data, domain, note = question.samples, question.support, ""
    if question.confidence is None:
        upper, fitted = None, ambiguity.fit(data)
    else:
        upper, fitted = _confident_quantile(question, risk, 1 - question.confidence)

    solutions: list[Bracket] = []

    def bound(level: float) -> float:
        solutions.append(fitted.solve(data, Violation.above(level, question.box), domain))
        return solutions[-1].upper

    centred = _least_level(bound, question, fitted, risk)
    unit = data.scales[0]
    # Just under the bound, a distribution that is nearly the worst may not yet exceed the risk.
    for retreat in (1e-3, 1e-2, 0.1, 1) if centred < np.inf else ():
        if max(solution.distribution.quantile(risk) for solution in solutions) < centred - 2 * retreat * unit:
            bound(centred - retreat * unit)
    best = max(solutions, key=lambda solution: solution.distribution.quantile(risk))
    upper = centred if upper is None else upper
    if upper == np.inf:
        note = best.note or (
            f"A risk of {risk:g} is under the floor: so much mass may lie beyond any level. "
            "Give a bounded support, a smaller radius or, with a confidence, more samples."
        )
    solution = replace(best, upper=centred, witness=None, note=note)
    return question.answer(
        "quantile", solution, upper, lambda distribution: distribution.quantile(risk), unit
    )


def _least_level(
    bound: Callable[[float], float], question: WorstCaseProblem, ambiguity: AmbiguitySet, risk: float
) -> float:
    """By bisection, a level at which `bound` has been seen to be at most `risk`."""
    data, support = question.samples, question.support
    outcomes = np.unique(data.points if isinstance(support, Box) else np.concatenate([data.points, support]))
    unit, end = data.scales[0], question.box.upper[0] if isinstance(support, Box) else outcomes[-1]
    clearance = float(ambiguity.clearance(data.spread, np.array([risk]))[0]) or unit
    low = outcomes[0] - unit
    for reach in (1, 8, 1e3, 1e6):
        high = min(outcomes[-1] + reach * clearance, end)
        if bound(high) <= risk * (1 + 1e-12) or high == end:
            break
    else:
        return np.inf
    for _ in range(200):
        # The bound can jump at an outcome, so those come first.
        between = outcomes[np.searchsorted(outcomes, low, "right") : np.searchsorted(outcomes, high)]
        level = between[len(between) // 2] if len(between) else (low + high) / 2
        if not len(between) and (
            high - low <= _PRECISION * unit or not isinstance(support, Box) or not low < level < high
        ):
            break
        low, high = (low, level) if bound(level) <= risk * (1 + 1e-12) else (level, high)
    return float(high)


def _confident_quantile(question: WorstCaseProblem, risk: float, delta: float) -> tuple[float, AmbiguitySet]:
    """Test levels in an order that the first part of the samples fixes, from the top down to the first failure.

    To end under the true quantile, the first level under it must pass, and that is one test.
    """
    ambiguity, points, support = question.ambiguity, question.samples.points, question.support

    def bound(limit: float) -> tuple[float, AmbiguitySet]:
        return question.confident_bound(Violation.above(limit, question.box), limit, delta)

    if (
        ambiguity.counts_violations or ambiguity.is_point
    ):  # Then the bound is monotone, and bisection is that test.
        return _least_level(lambda limit: bound(limit)[0], question, ambiguity, risk), ambiguity
    first = Samples.even(points[split(len(points))[0]])
    unit = max(first.scales[0], ambiguity.clearance(first.spread, np.array([risk]))[0] / 10)
    levels = first.quantile(risk / 2) + 0.25 * unit * np.sinh(0.05 * np.arange(180, -60, -1))
    end = question.box.upper[0] if isinstance(support, Box) else support.max()
    passed, fitted = end, ambiguity
    for limit in np.concatenate([levels[:100:5], levels[100:]]):
        if limit < end:
            worst, fitted = bound(limit)
            if worst > risk:
                break
            passed = limit
    return float(passed), fitted


def worst_case_cvar(
    samples: ArrayLike,
    ambiguity: AmbiguitySet,
    *,
    risk: float,
    support: Box | ArrayLike | None = None,
    weights: ArrayLike | None = None,
) -> WorstCase:
    """The largest mean of the worst share `risk` of (n,) `samples`, over all of `ambiguity`.

    It is the minimum over t of t + sup E[(x − t)₊] / risk. The other arguments are those of
    `worst_case_probability`.
    """
    question, risk = (
        WorstCaseProblem.read(samples, ambiguity, support, weights),
        checks.probability("risk", risk),
    )
    question.need_margins(_ON_THE_LINE)
    data = question.samples
    solution = ambiguity.cvar(data, risk, question.support) or _search_cvar(question, risk)
    return question.answer(
        "CVaR", solution, solution.upper, lambda distribution: distribution.cvar(risk), data.scales[0]
    )


def _search_cvar(question: WorstCaseProblem, risk: float) -> Bracket:
    """Bisect on t by the worst distribution's mass above it, and mix the two distributions that bracket it."""
    data, support = question.samples, question.support
    fitted, upper, gap = question.ambiguity.fit(data), np.inf, 0.0

    def solve(level: float) -> tuple[Bracket, float]:
        nonlocal upper, gap
        loss = FunctionLoss(lambda x: np.maximum(x[:, 0] - level, 0.0))
        solution = fitted.solve(data, loss, support)
        points, weights = solution.distribution
        upper, gap = (
            min(upper, level + solution.upper / risk),
            (solution.upper - float(weights @ loss(points))) / risk,
        )
        return solution, float(weights @ (points[:, 0] > level))

    def mixture() -> Samples:
        share = np.clip((risk - above[1]) / (below[1] - above[1]), 0, 1) if below[1] > above[1] else 0.0
        return above[0].distribution.mixed(below[0].distribution, float(share)).merged()

    unit = data.scales[0]
    low, high = data.points.min() - unit, data.points.max()
    above = solve(high)
    if upper == np.inf:
        return above[0]
    below = solve(low)
    for _ in range(40):
        if (
            upper - mixture().cvar(risk) <= 1e-6 * unit + min(2 * gap, 0.01 * unit)
            or high - low <= 1e-7 * unit
        ):
            break
        if above[1] > risk:
            (low, below), high = (high, above), high + 2 * (high - low)
            above = solve(high)
        elif (middle := solve((low + high) / 2))[1] > risk:
            low, below = (low + high) / 2, middle
        else:
            high, above = (low + high) / 2, middle
    return Bracket(upper, mixture(), above[0].ambiguity, note=above[0].note)
