"""Minimises a worst-case expectation, under worst-case chance constraints, over a user's cvxpy variables."""

import warnings
from collections.abc import Callable, Iterable
from dataclasses import KW_ONLY, dataclass
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from drmpc._shared import checks
from drmpc._shared.types import Array
from drmpc.risk.losses.regions import Box
from drmpc.risk.sets.base import AmbiguitySet
from drmpc.risk.worst_case.probability import WorstCaseProblem

_MOST_ROUNDS = 40
_MOST_SAMPLES = 100_000


@dataclass(frozen=True)
class ChanceConstraint:
    """Keeps `margin` at or under 0 with probability 1 − `risk` for every distribution of the ambiguity set.

    `margin` maps one point to a convex cvxpy expression. The constraint is imposed in its convex and more
    cautious form: the worst CVaR at level `risk` is at most 0.
    """

    margin: Callable[[Any], Any]
    _: KW_ONLY
    risk: float

    def __post_init__(self) -> None:
        checks.probability("risk", self.risk)


@dataclass(frozen=True, repr=False, eq=False)
class RobustDecision:
    """The outcome of `minimize_worst_case`. The decision itself is in the cvxpy variables."""

    upper: float  # Proven bound on the worst-case objective of this decision
    lower: float  # No feasible decision has a worst case under it, up to the conic solver's accuracy.
    cvar: tuple[float, ...]  # For each chance constraint, a proven bound on its worst CVaR
    points: Array  # The distribution that is worst for the decision
    weights: Array
    ambiguity: AmbiguitySet
    rounds: int
    note: str = ""

    @property
    def gap(self) -> float:
        return self.upper - self.lower

    @property
    def proven(self) -> bool:
        """Whether `upper` is finite and every chance constraint is proven to hold."""
        return self.upper < np.inf and all(value <= 0 for value in self.cvar)

    def __repr__(self) -> str:
        lines = [
            f"Worst-case objective over {self.ambiguity!r}, after {self.rounds} rounds",
            f"  upper  {self.upper:<12.7g} proven for this decision",
            f"  lower  {self.lower:<12.7g} no decision does better",
        ]
        for index, value in enumerate(self.cvar):
            verdict = "proven" if value <= 0 else "NOT PROVEN"
            lines.append(f"  chance constraint {index}: worst CVaR at most {value:.3g}, {verdict}")
        return "\n".join([*lines, self.note] if self.note else lines)


def minimize_worst_case(
    loss: Any,
    samples: ArrayLike,
    ambiguity: AmbiguitySet,
    *,
    support: Box | ArrayLike | None,
    constraints: Iterable[Any] = (),
    weights: ArrayLike | None = None,
    tolerance: float = 1e-6,
    solver: str = "CLARABEL",
) -> RobustDecision:
    """Kernel DRO: minimise over the cvxpy variables θ the largest E[loss(θ, ξ)] over `ambiguity`.

    For an `MMDBall` that is (Zhu, Jitkrittum, Diehl and Schölkopf, 2020)

        min over θ, f0, f of  f0 + mean f(ξ_i) + radius · ‖f‖   subject to  loss(θ, ξ) ≤ f0 + f(ξ) on the support.

    It is solved on a few points. The worst case of that decision adds those at which the constraint fails,
    until none is left.

    Args:
        loss: Maps one point, of shape (d,), to a convex cvxpy expression. Or such an expression itself, if
            only the constraints are uncertain.
        samples: (n,) or (n, d).
        support: A `Box`, bounded unless the loss is; or an array of points besides the samples.
        constraints: cvxpy constraints and `ChanceConstraint`s.
        tolerance: The relative gap at which the search for points ends.
        solver: The conic solver that cvxpy calls.
    """
    import cvxpy as cp

    from drmpc.risk.dro.terms import Term

    question, constraints = WorstCaseProblem.read(samples, ambiguity, support, weights), list(constraints)
    checks.count("the number of samples", len(question.samples.points), most=_MOST_SAMPLES)
    tolerance = checks.number("tolerance", tolerance, above=0)
    plain = [each for each in constraints if not isinstance(each, ChanceConstraint)]
    chances = [
        Term(each.margin, "a chance constraint's margin", question, each.risk)
        for each in constraints
        if isinstance(each, ChanceConstraint)
    ]
    objective = None if isinstance(loss, cp.Expression) else Term(loss, "loss", question)
    if not all(isinstance(each, cp.Constraint) and each.is_dcp() for each in plain):
        raise ValueError("constraints must be convex cvxpy constraints (DCP) or dr.ChanceConstraint")
    if objective is None and not (loss.is_convex() and loss.size == 1 and chances):
        raise ValueError(
            "a plain expression as loss must be a convex scalar, and needs a dr.ChanceConstraint"
        )

    terms = chances if objective is None else [objective, *chances]
    lower, rounds, settled = -np.inf, 0, False
    while not settled and rounds < _MOST_ROUNDS:
        goal, needs = (loss, []) if objective is None else objective.program()
        needs = [*plain, *needs, *(each for term in chances for each in term.constraints())]
        relaxed, rounds = _solve(cp.Problem(cp.Minimize(goal), needs), solver), rounds + 1
        if not any(term.backoff for term in chances):
            lower = max(lower, relaxed)
        settled = all([term.refine(relaxed, tolerance) for term in terms])  # noqa: C419 - each must run

    worst = terms[0].worst
    upper, (points, shares) = float(loss.value) if objective is None else worst.upper, worst.distribution
    return RobustDecision(
        upper=upper,
        lower=min(lower, upper),
        cvar=tuple(term.worst.upper for term in chances),
        points=points[:, 0] if question.flat else points,
        weights=shares,
        ambiguity=worst.ambiguity,
        rounds=rounds,
        note=" ".join(dict.fromkeys(term.worst.note for term in terms if term.worst.note)),
    )


def _solve(problem: Any, solver: str) -> float:
    import cvxpy as cp

    # Clarabel's default factorisation pays off only on large programs.
    small = solver == cp.CLARABEL and sum(variable.size for variable in problem.variables()) < 400
    with warnings.catch_warnings(action="ignore"):  # An inaccurate answer shows as a gap.
        problem.solve(solver=solver, ignore_dpp=True, **{"direct_solve_method": "qdldl"} if small else {})
    if problem.status in (cp.INFEASIBLE, cp.INFEASIBLE_INACCURATE):
        raise ValueError(
            "no decision meets the constraints; allow more risk, or lessen the radius or the support"
        )
    if problem.status in (cp.UNBOUNDED, cp.UNBOUNDED_INACCURATE):
        raise ValueError(
            "the objective is unbounded below on the samples; add constraints that bound the variables"
        )
    if problem.status not in (cp.OPTIMAL, cp.OPTIMAL_INACCURATE):
        raise cp.SolverError(f"{solver} ended with the status {problem.status}")
    return float(problem.value)
