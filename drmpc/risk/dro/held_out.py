"""Bounds a decision's risk on samples that had no say in it.

A decision fits the samples that made it, so they show too little of its risk. Half of the samples are therefore
held out. The other half fixes a sequence of ever more cautious decisions, and the first that passes on the held-out
half is taken. Each look at that half gets an equal share of 1 − confidence, so the bound holds whichever it is.
"""

import math
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

import numpy as np

from drmpc._shared.types import Array
from drmpc.risk.losses.losses import FunctionLoss, FunctionRegion, Violation
from drmpc.risk.losses.regions import Box, Region
from drmpc.risk.losses.samples import Samples
from drmpc.risk.statistics.bounds import binomial_bound
from drmpc.risk.statistics.independence import find_dependence, is_sorted
from drmpc.risk.worst_case.problem import WorstCaseProblem

if TYPE_CHECKING:
    from drmpc.risk.dro.terms import Term

# What each further decision adds to the back-off, in standard deviations of the margin. The first has none, as
# a normal margin whose CVaR is 0 violates with under 0.4 of the risk. In all they take that from 2% to 0.02%.
BACKOFFS = (0.3, 0.4, 0.8)
_LOOKS = 1 + len(BACKOFFS)

_SEED = 20201214
_GOAL_SHARE = 0.8  # Of the allowed risk, for advice. A bound right at it would fail half of the time.
_MOST_DOUBLINGS = 7
_ROUND = 50  # The advice is no finer than this.
_ON_SAMPLES_ONLY = "confidence=None proves the constraint for the set around the samples only."


@dataclass(frozen=True, eq=False)
class Split:
    """The samples in two parts.

    Attributes:
        deciding: The problem from which the held-out samples are gone.
        held_out: (n, d) points.
    """

    deciding: WorstCaseProblem
    held_out: Array


def split_samples(problem: WorstCaseProblem) -> Split:
    """Halve the samples by a fixed shuffle."""
    points = np.random.default_rng(_SEED).permutation(problem.samples.points)
    held_out, deciding = np.split(points, [len(points) // 2])
    support = problem.support
    if not isinstance(support, Box):
        # A list of points is often made from the samples, and would show the held-out ones to the decision.
        hidden = set(map(tuple, held_out)) - set(map(tuple, deciding))
        support = support[np.array([tuple(point) not in hidden for point in support], bool)]
    return Split(replace(problem, samples=Samples.even(deciding), support=support), held_out)


def obstacle(problem: WorstCaseProblem) -> str:
    """Why no number of such samples could prove a constraint with a confidence; or ""."""
    points, weights = problem.samples
    if np.ptp(weights) > 0:
        return (
            f"Samples of unequal weight are no independent draws, so none can be held out. {_ON_SAMPLES_ONLY}"
        )
    try:
        problem.ambiguity.check_confidence(problem.box)
    except ValueError as error:
        return f"No bound with a confidence can be had: {error}. {_ON_SAMPLES_ONLY}"
    dependence = find_dependence(points, "sample", ordered=not is_sorted(points))
    if dependence:
        return (
            f"The samples are not independent: {dependence.evidence}. Use each record once, and only those "
            f"that lie far enough apart in time. {_ON_SAMPLES_ONLY}"
        )
    return ""


def least_samples(risk: float, confidence: float) -> int:
    """With fewer in all, not even a held-out half without a violation proves `risk`: (1 − risk)ⁿ > δ."""
    return 2 * math.ceil(math.log((1 - confidence) / _LOOKS) / math.log1p(-risk))


def risk_bound(term: "Term", domain: Box, points: Array, confidence: float, room: float = 0.0) -> float:
    """One look: the present decision's worst risk over the set around the source of the `points`.

    Args:
        term: A chance constraint's margin.
        domain: Where the source and its shifts may lie.
        points: Independent samples.
        confidence: That of all looks together.
        room: By how much the margin is taken to be lower.

    Raises:
        ValueError: If the set can bound nothing for such a margin.
    """
    delta = (1 - confidence) / _LOOKS
    violation = Violation(_safe_region(term, room).on(domain))
    bound, _ = term.ambiguity.confident_bound(points, violation, domain, delta)
    # That no sample has left a support shows only that few outcomes do.
    seen = np.count_nonzero(~(term.expression.values(points) <= room))
    return max(float(bound), float(binomial_bound(seen, len(points), delta)))


def _safe_region(term: "Term", room: float) -> Region:
    def margin(points: Array) -> Array:
        return term.expression.values(points) - room

    if not term.expression.batched:
        return FunctionRegion(FunctionLoss(margin, term.name, provable=False))
    polytope = term.expression.polytope(term.samples, room)
    return polytope or FunctionRegion(FunctionLoss.checked(margin, term.name, term.samples.points))


def unsuitable_margin(error: ValueError) -> str:
    """The note for a margin of which `risk_bound` can bound nothing."""
    return (
        f"No bound with a confidence can be had ({error}). Write the margin as the largest of some affine "
        f"functions of the point, or take another set. {_ON_SAMPLES_ONLY}"
    )


def sample_advice(
    term: "Term", problem: WorstCaseProblem, risk: float, confidence: float, deviations: float
) -> str:
    """How many samples would prove the present decision, judged by drawing from those at hand.

    It is taken to back off by so many more standard `deviations`.
    """
    room = deviations * term.spread
    rng = np.random.default_rng(_SEED)
    given = len(problem.samples.points)
    total = _ROUND * math.ceil(max(given, least_samples(risk, confidence)) / _ROUND)
    for _ in range(_MOST_DOUBLINGS):
        total *= 2
        points = rng.choice(problem.samples.points, total // 2)
        if risk_bound(term, problem.box, points, confidence, room) <= _GOAL_SHARE * risk:
            return f"{given:,} samples are too few to prove a risk of {risk:g}; about {total:,} would do."
    return (
        f"Not even {total:,} samples would prove a risk of {risk:g} for this decision. Lessen the radius, allow "
        f"more risk, or give a narrow dr.Box as the support. {_ON_SAMPLES_ONLY}"
    )
