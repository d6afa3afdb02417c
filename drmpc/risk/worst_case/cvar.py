"""The worst-case CVaR of a margin.

    worst CVaR = min over t of  t + sup E[(x − t)₊] / risk

Every level t gives a bound. The best is where the worst distribution has the mass `risk` above t.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from drmpc._shared import checks
from drmpc.risk.losses.losses import FunctionLoss
from drmpc.risk.losses.regions import Box
from drmpc.risk.losses.samples import Samples
from drmpc.risk.sets.base import AmbiguitySet, Bracket
from drmpc.risk.worst_case.levels import LevelSearch, share_of_low
from drmpc.risk.worst_case.problem import WorstCaseProblem
from drmpc.risk.worst_case.result import WorstCase

_MOST_LEVELS = 80
_SHARE_OF_GAP = 0.1  # The search may add this share to the gap that the solves themselves leave open.
# In standard deviations:
_LEAST_GAP = 1e-6  # It may always add this much,
_MOST_GAP = 1e-3  # and never more than this.
_NARROWEST = 1e-7  # Of the interval of levels


def worst_case_cvar(
    samples: ArrayLike,
    ambiguity: AmbiguitySet,
    *,
    risk: float,
    support: Box | ArrayLike | None = None,
    weights: ArrayLike | None = None,
) -> WorstCase:
    """The largest mean of the worst share `risk` of the outcomes, over all of `ambiguity`.

    Args:
        samples: (n,) values.
        ambiguity: The set of distributions, centred on the samples.
        risk: The share of the outcomes, from the top, whose mean is taken.
        support: Where outcomes can lie: anywhere, in a `Box`, or at the samples and an array of more points.
            A set that can move mass anywhere needs an upper end for a finite answer.
        weights: (n,) weights of the samples.

    Raises:
        ValueError: If a sample lies outside the support.
        ProofError: If the proof contradicts a distribution of the set.

    Example:
        >>> round(dr.worst_case_cvar([1.0, 2.0, 3.0, 4.0], dr.WassersteinBall(0.1), risk=0.5).upper, 6)
        3.7
    """
    problem = WorstCaseProblem.read(samples, ambiguity, support, weights)
    risk = checks.probability("risk", risk)
    problem.need_margins("apply your constraint or loss to the points first")
    bracket = ambiguity.cvar(problem.samples, risk, problem.support) or _search(problem, risk)
    unit = problem.samples.scales[0]
    worst = bracket.distribution
    moved = float(worst.weights @ np.abs(worst.points[:, 0] - problem.samples.mean[0]))
    return problem.answer(
        "CVaR", bracket, lambda distribution: distribution.cvar(risk), unit=unit, scale=(unit + moved) / risk
    )


class _Trial(NamedTuple):
    """The worst case of (x − level)₊."""

    level: float
    bracket: Bracket
    upper: float  # On the worst CVaR
    gap: float  # The part of `upper` that the bracket leaves open
    mass_above: float


def _search(problem: WorstCaseProblem, risk: float) -> Bracket:
    """Search for the level, and mix the distributions on the two sides of the best one."""
    samples = problem.samples
    unit = samples.scales[0]
    fitted = problem.ambiguity.fit(samples)

    def trial(level: float) -> _Trial:
        loss = FunctionLoss(lambda points: np.maximum(points[:, 0] - level, 0.0))
        bracket = fitted.solve(samples, loss, problem.support)
        points, weights = bracket.distribution
        gap = (bracket.upper - float(weights @ loss(points))) / risk
        mass_above = float(weights @ (points[:, 0] > level))
        return _Trial(level, bracket, level + bracket.upper / risk, gap, mass_above)

    high = trial(samples.points.max())
    if high.upper == np.inf:
        return high.bracket
    upper = high.upper
    # Until a level under the best one has been tried, the samples stand for its worst case.
    low = _Trial(samples.points.min() - unit, Bracket(np.inf, samples, fitted), np.inf, 0.0, 1.0)
    for _ in range(_MOST_LEVELS):
        if high.mass_above <= risk:
            break
        higher = trial(high.level + 2 * (high.level - low.level))
        low = high
        high = higher
        upper = min(upper, high.upper)

    search = LevelSearch(samples.merged(), risk, low.level, high.level, high.mass_above)
    for _ in range(_MOST_LEVELS):
        nearest = min(low, high, key=lambda end: end.upper)
        left_open = nearest.upper - nearest.gap - _mixture(low, high, risk).cvar(risk)
        goal = np.clip(_SHARE_OF_GAP * nearest.gap, _LEAST_GAP * unit, _MOST_GAP * unit)
        if left_open <= goal or search.is_within(_NARROWEST * unit):
            break
        latest = trial(search.propose(_NARROWEST * unit))
        search.record(latest.level, latest.mass_above)
        if latest.mass_above > risk:
            low = latest
        else:
            high = latest
        upper = min(upper, latest.upper)
    return Bracket(upper, _mixture(low, high, risk), high.bracket.ambiguity, note=high.bracket.note)


def _mixture(low: _Trial, high: _Trial, risk: float) -> Samples:
    """The mixture of the two distributions whose tail has the mass `risk`."""
    share = share_of_low(risk, low.mass_above, high.mass_above)
    return high.bracket.distribution.mixed(low.bracket.distribution, share).merged()
