"""Minimises a worst-case expectation, under worst-case chance constraints, over a user's cvxpy variables."""

from collections.abc import Iterable
from dataclasses import replace
from typing import TYPE_CHECKING

from numpy.typing import ArrayLike

from drmpc._shared import checks
from drmpc._shared.types import Array
from drmpc.risk.dro import held_out
from drmpc.risk.dro.decision import ChanceConstraint, PointFunction, RobustDecision
from drmpc.risk.losses.regions import Box
from drmpc.risk.sets.base import AmbiguitySet
from drmpc.risk.worst_case.problem import WorstCaseProblem

if TYPE_CHECKING:
    import cvxpy as cp

    from drmpc.risk.dro.program import Program

_MOST_SAMPLES = 100_000
_ANYWHERE = (
    "The risk covers outcomes anywhere, since a list of points need not hold all that the source gives."
)


def minimize_worst_case(
    loss: "PointFunction | cp.Expression",
    samples: ArrayLike,
    ambiguity: AmbiguitySet,
    *,
    support: Box | ArrayLike | None,
    constraints: Iterable["cp.Constraint | ChanceConstraint"] = (),
    weights: ArrayLike | None = None,
    tolerance: float = 1e-6,
    solver: str = "CLARABEL",
) -> RobustDecision:
    """Kernel DRO: minimise over the cvxpy variables θ the largest E[loss(θ, ξ)] over `ambiguity`.

    For an `MMDBall` that is (Zhu, Jitkrittum, Diehl and Schölkopf, 2020)

        min over θ, f0, f of  f0 + mean f(ξ_i) + radius · ‖f‖   subject to  loss(θ, ξ) ≤ f0 + f(ξ) on the support.

    It is solved on a few points. The worst case of that decision adds those at which the constraint fails,
    until none is left.

    With a `ChanceConstraint` that has a confidence, half of the samples make the decision and the others check it.
    If they are too few for that, weighted or not independent, all make the decision, and it is not `proven`.

    Args:
        loss: Maps one point, of shape (d,), to a convex cvxpy expression. Or such an expression itself, if
            only the constraints are uncertain.
        samples: (n,) or (n, d).
        ambiguity: The set of distributions. It is centred on the samples that make the decision, and for the risk
            of a chance constraint with a confidence, on their source.
        support: A `Box`, bounded unless the loss is; or an array of points besides the samples.
        constraints: Each a cvxpy constraint or a `ChanceConstraint`.
        weights: (n,) weights of the samples.
        tolerance: The relative gap at which the search for points ends.
        solver: The conic solver that cvxpy calls.

    Raises:
        ValueError: If the program is not convex, has no feasible decision, or has no finite value.
        ProofError: If a proof contradicts a distribution of the set.

    Example:
        >>> import cvxpy as cp
        >>> theta = cp.Variable()
        >>> decision = dr.minimize_worst_case(
        ...     lambda point: cp.square(theta - point[0]), [0.0, 2.0], dr.TotalVariationBall(0.1), support=[]
        ... )
        >>> round(float(theta.value), 3), round(decision.upper, 3)
        (1.0, 1.0)
    """
    from drmpc.risk.dro.program import Program

    problem = WorstCaseProblem.read(samples, ambiguity, support, weights)
    count = checks.count("the number of samples", len(problem.samples.points), most=_MOST_SAMPLES)
    tolerance = checks.number("tolerance", tolerance, above=0)
    constraints = list(constraints)
    needed = [
        held_out.least_samples(each.risk, each.confidence)
        for each in constraints
        if isinstance(each, ChanceConstraint) and each.confidence is not None
    ]
    obstacle = held_out.obstacle(problem) if needed else ""
    if needed and not obstacle and count >= max(needed):
        split = held_out.split_samples(problem)
        program = Program(loss, split.deciding, constraints, tolerance, solver)
        return _checked_decision(program, problem, split.held_out)

    program = Program(loss, problem, constraints, tolerance, solver)
    program.solve()
    decision = program.decision()
    return _with_notes(decision, obstacle or _advice(program, problem, decision))


def _checked_decision(program: "Program", problem: WorstCaseProblem, points: Array) -> RobustDecision:
    """The first of the program's ever more cautious decisions that the held-out `points` prove, or else the last.

    All constraints back off together. To pick those that failed would give the points a say in the decision.
    """
    program.solve()
    try:
        risks = _look(program, problem, points)
    except ValueError as error:
        program.examine(problem.support)
        return _with_notes(program.decision(), held_out.unsuitable_margin(error))
    for deviations in held_out.BACKOFFS:
        is_proven = all(risk <= program.chances[index].risk for index, risk in risks.items())
        if is_proven or not program.back_off(deviations):
            break
        risks = _look(program, problem, points)

    program.examine(problem.support)
    decision = program.decision()
    risk = tuple(risks.get(index, around_samples) for index, around_samples in enumerate(decision.risk))
    decision = replace(decision, risk=risk, held_out=len(points))
    domain = "" if isinstance(problem.support, Box) else _ANYWHERE
    return _with_notes(decision, domain, _advice(program, problem, decision))


def _look(program: "Program", problem: WorstCaseProblem, points: Array) -> dict[int, float]:
    """The risk of each chance constraint that has a confidence, by its index."""
    # For a list of points it is the whole space, since the list need not hold all outcomes of the source.
    domain = problem.box
    return {
        index: held_out.risk_bound(program.margins[index], domain, points, chance.confidence)
        for index, chance in enumerate(program.chances)
        if chance.confidence is not None
    }


def _advice(program: "Program", problem: WorstCaseProblem, decision: RobustDecision) -> str:
    """What would prove the strictest of the constraints with a confidence that are not proven."""
    unproven = [
        (chance.risk, chance.confidence, index)
        for index, chance in enumerate(decision.chances)
        if chance.confidence is not None and decision.risk[index] > chance.risk
    ]
    if not unproven:
        return ""
    risk, confidence, index = min(unproven)
    deviations = 0.0 if decision.held_out else sum(held_out.BACKOFFS)  # Those that it has yet to take
    try:
        return held_out.sample_advice(program.margins[index], problem, risk, confidence, deviations)
    except ValueError as error:
        return held_out.unsuitable_margin(error)


def _with_notes(decision: RobustDecision, *notes: str) -> RobustDecision:
    return replace(decision, note=" ".join(filter(None, (decision.note, *notes))))
