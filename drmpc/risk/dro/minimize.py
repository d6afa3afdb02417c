"""Minimises a worst-case expectation, under worst-case chance constraints, over a user's cvxpy variables."""

import warnings
from collections.abc import Callable, Iterable
from dataclasses import KW_ONLY, dataclass
from typing import TYPE_CHECKING, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import ArrayLike

from drmpc._shared import checks
from drmpc._shared.types import Array
from drmpc.risk.losses.regions import Box
from drmpc.risk.losses.samples import Samples
from drmpc.risk.search.consistency import checked_upper
from drmpc.risk.sets.base import AmbiguitySet
from drmpc.risk.worst_case.problem import WorstCaseProblem

if TYPE_CHECKING:
    import cvxpy as cp

    from drmpc.risk.dro.terms import Term

PointFunction: TypeAlias = "Callable[[Array], cp.Expression]"

_MOST_ROUNDS = 100  # A set's own dual takes under ten; cutting planes take some tens.
_MOST_SAMPLES = 100_000
_SMALL_PROGRAM = 400  # In variables. Clarabel's default factorisation pays off only on larger ones.
_SOLVER_ACCURACY = 1e-2  # Relative and absolute; well beyond what a first-order solver calls optimal.


@dataclass(frozen=True)
class ChanceConstraint:
    """Keeps `margin` at or under 0 with probability 1 − `risk` for every distribution of the ambiguity set.

    The constraint is imposed in its convex and more cautious form: the worst CVaR at level `risk` is at most 0.

    Attributes:
        margin: Maps one point, of shape (d,), to a convex cvxpy expression.
        risk: The probability with which the margin may be above 0.
    """

    margin: PointFunction
    _: KW_ONLY
    risk: float

    def __post_init__(self) -> None:
        checks.probability("risk", self.risk)


@dataclass(frozen=True, repr=False, eq=False)
class RobustDecision:
    """The outcome of `minimize_worst_case`. The decision itself is in the cvxpy variables.

    Attributes:
        upper: A proven bound on the worst-case objective of this decision.
        lower: No feasible decision has a worst case under it, up to the conic solver's accuracy.
        cvar: For each chance constraint, a proven bound on its worst CVaR.
        points: Of the distribution that is worst for the decision.
        weights: Of those points.
        ambiguity: The set, with the bandwidth that was used.
        rounds: The number of convex programs that were solved.
        note: Why a bound is loose or infinite, if it is.
    """

    upper: float
    lower: float
    cvar: tuple[float, ...]
    points: Array
    weights: Array
    ambiguity: AmbiguitySet
    rounds: int
    note: str = ""

    @property
    def gap(self) -> float:
        """`upper` − `lower`."""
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

    Args:
        loss: Maps one point, of shape (d,), to a convex cvxpy expression. Or such an expression itself, if
            only the constraints are uncertain.
        samples: (n,) or (n, d).
        ambiguity: The set of distributions, centred on the samples.
        support: A `Box`, bounded unless the loss is; or an array of points besides the samples.
        constraints: cvxpy constraints and `ChanceConstraint`s.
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
    import cvxpy as cp

    from drmpc.risk.dro.terms import Term

    problem = WorstCaseProblem.read(samples, ambiguity, support, weights)
    checks.count("the number of samples", len(problem.samples.points), most=_MOST_SAMPLES)
    tolerance = checks.number("tolerance", tolerance, above=0)
    plain = []
    chances = []
    for each in constraints:
        if isinstance(each, ChanceConstraint):
            chances.append(Term(each.margin, "a chance constraint's margin", problem, each.risk))
        elif isinstance(each, cp.Constraint) and each.is_dcp():
            plain.append(each)
        else:
            raise ValueError("constraints must be convex cvxpy constraints (DCP) or dr.ChanceConstraint")
    if not isinstance(loss, cp.Expression):
        objective = Term(loss, "loss", problem)
        terms = [objective, *chances]
        search = _exchange(objective.program, plain, chances, terms, tolerance, solver)
        upper = _checked_upper(objective)
    elif loss.is_convex() and loss.size == 1 and chances:
        terms = chances
        search = _exchange(lambda: (loss, []), plain, chances, terms, tolerance, solver)
        upper = float(loss.value)
    else:
        raise ValueError(
            "a plain expression as loss must be a convex scalar, and needs a dr.ChanceConstraint"
        )

    # A relaxation may exceed the proof by the solver's error, and then it is `lower` that gives way.
    checked_upper(upper, search.surely_lower, scale=0.0)
    worst = terms[0].worst
    points, shares = worst.distribution
    return RobustDecision(
        upper=upper,
        lower=min(search.lower, upper),
        cvar=tuple(_checked_upper(term) for term in chances),
        points=points[:, 0] if problem.flat else points,
        weights=shares,
        ambiguity=worst.ambiguity,
        rounds=search.rounds,
        note=" ".join(dict.fromkeys(term.worst.note for term in terms if term.worst.note)),
    )


class _Search(NamedTuple):
    lower: float  # The best value of a relaxation
    surely_lower: float  # The same, less all that the solver could be wrong by
    rounds: int


def _exchange(
    objective: Callable[[], "tuple[cp.Expression, list[cp.Constraint]]"],
    plain: "list[cp.Constraint]",
    chances: "list[Term]",
    terms: "list[Term]",
    tolerance: float,
    solver: str,
) -> _Search:
    """Solve a relaxation and let each of the `terms` add what it left out, until none has anything to add."""
    import cvxpy as cp

    lower = -np.inf
    surely_lower = -np.inf
    rounds = 0
    settled = False
    while not settled and rounds < _MOST_ROUNDS:
        goal, needs = objective()
        needs = [*plain, *needs, *(each for term in chances for each in term.constraints())]
        program = cp.Problem(cp.Minimize(goal), needs)
        relaxed = _solve(program, solver)
        rounds += 1
        if not any(term.backoff for term in chances):  # With a back-off it is no relaxation.
            lower = max(lower, relaxed)
            if program.status == cp.OPTIMAL:
                size = 1 + abs(relaxed) + sum(_size(term) for term in terms)
                surely_lower = max(surely_lower, relaxed - _SOLVER_ACCURACY * size)
        refined = [term.refine(relaxed, tolerance) for term in terms]
        settled = all(refined)
    return _Search(lower, surely_lower, rounds)


def _size(term: "Term") -> float:
    """The mean size of a term's function on the samples, at the present decision."""
    points, weights = term.samples
    return float(weights @ np.abs(term.expression.values(points)))


def _checked_upper(term: "Term") -> float:
    """A term's proven bound at the present decision, checked against its worst distribution and the samples."""
    upper = term.worst.upper
    for points, weights in (term.worst.distribution, term.samples):
        values = np.asarray(term.expression.values(points), dtype=float)
        scale = float(weights @ np.abs(values)) + _size(term)
        if term.risk is None:
            upper = checked_upper(upper, float(weights @ values), scale=scale)
        else:
            attained = Samples(values[:, None], weights).cvar(term.risk)
            upper = checked_upper(upper, attained, scale=scale / term.risk)
    return upper


def _solve(program: "cp.Problem", solver: str) -> float:
    import cvxpy as cp

    options = {}
    if solver == cp.CLARABEL and sum(variable.size for variable in program.variables()) < _SMALL_PROGRAM:
        options["direct_solve_method"] = "qdldl"
    with warnings.catch_warnings(action="ignore"):  # An inaccurate answer shows as a gap.
        program.solve(solver=solver, ignore_dpp=True, **options)
    if program.status in (cp.INFEASIBLE, cp.INFEASIBLE_INACCURATE):
        raise ValueError(
            "no decision meets the constraints; allow more risk, or lessen the radius or the support"
        )
    if program.status in (cp.UNBOUNDED, cp.UNBOUNDED_INACCURATE):
        raise ValueError(
            "the objective is unbounded below on the samples; add constraints that bound the variables"
        )
    if program.status not in (cp.OPTIMAL, cp.OPTIMAL_INACCURATE):
        raise cp.SolverError(f"{solver} ended with the status {program.status}")
    return float(program.value)
