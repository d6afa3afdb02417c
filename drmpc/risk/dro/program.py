"""The convex program behind `minimize_worst_case`, and the exchange of points that solves it."""

import warnings
from collections.abc import Sequence

import cvxpy as cp
import numpy as np

from drmpc.risk.dro.decision import ChanceConstraint, PointFunction, RobustDecision
from drmpc.risk.dro.terms import Term
from drmpc.risk.losses.regions import Box, Support
from drmpc.risk.losses.samples import Samples
from drmpc.risk.search.consistency import checked_upper
from drmpc.risk.worst_case.problem import WorstCaseProblem

_MOST_ROUNDS = 100  # A set's own dual takes under ten; cutting planes take some tens.
_SMALL_PROGRAM = 400  # In variables. Clarabel's default factorisation pays off only on larger ones.
# Clarabel stalls on about one in ten programs with hundreds of exponential cones. Shorter steps get through.
_SHORT_STEPS = {"max_step_fraction": 0.5, "max_iter": 500}
_SOLVER_ACCURACY = 1e-2  # Relative and absolute; well beyond what a first-order solver calls optimal.


class InfeasibleError(ValueError):
    """No decision meets the constraints."""


class Program:
    """A user's loss and constraints over the set around the samples of `problem`."""

    def __init__(
        self,
        loss: "PointFunction | cp.Expression",
        problem: WorstCaseProblem,
        constraints: Sequence[cp.Constraint | ChanceConstraint],
        tolerance: float,
        solver: str,
    ) -> None:
        self.problem = problem
        self.tolerance = tolerance
        self.solver = solver
        self.chances = tuple(each for each in constraints if isinstance(each, ChanceConstraint))
        self.plain = [each for each in constraints if not isinstance(each, ChanceConstraint)]
        if not all(isinstance(each, cp.Constraint) and each.is_dcp() for each in self.plain):
            raise ValueError("constraints must be convex cvxpy constraints (DCP) or dr.ChanceConstraint")
        self.margins = [
            Term(chance.margin, "a chance constraint's margin", problem, chance.risk)
            for chance in self.chances
        ]
        self.objective: Term | cp.Expression
        if not isinstance(loss, cp.Expression):
            self.objective = Term(loss, "loss", problem)
            self.terms = [self.objective, *self.margins]
        elif loss.is_convex() and loss.size == 1 and self.chances:
            self.objective = loss
            self.terms = self.margins
        else:
            raise ValueError(
                "a plain expression as loss must be a convex scalar, and needs a dr.ChanceConstraint"
            )
        self.rounds = 0
        self.lower = -np.inf  # The best value of a relaxation
        self.surely_lower = -np.inf  # The same, less all that the solver could be wrong by
        self.variables: list[cp.Variable] = []

    def solve(self) -> None:
        """Solve a relaxation and let each term add what it left out, until none has anything to add."""
        for _ in range(_MOST_ROUNDS):
            goal, needs = (
                self.objective.program() if isinstance(self.objective, Term) else (self.objective, [])
            )
            needs = [*self.plain, *needs, *(each for term in self.margins for each in term.constraints())]
            relaxation = cp.Problem(cp.Minimize(goal), needs)
            self.variables = relaxation.variables()
            relaxed = _solve(relaxation, self.solver)
            self.rounds += 1
            if not any(term.backoff for term in self.margins):  # With a back-off it is no relaxation.
                self.lower = max(self.lower, relaxed)
                if relaxation.status == cp.OPTIMAL:
                    size = 1 + abs(relaxed) + sum(_size(term) for term in self.terms)
                    self.surely_lower = max(self.surely_lower, relaxed - _SOLVER_ACCURACY * size)
            refined = [term.refine(relaxed, self.tolerance) for term in self.terms]
            if all(refined):
                return

    def back_off(self, deviations: float) -> bool:
        """Solve again, with so many standard deviations more of room in each constraint that has a confidence.

        Returns whether there is such a decision. If not, the variables keep their values.
        """
        before = [(variable, variable.value) for variable in self.variables]
        for chance, term in zip(self.chances, self.margins, strict=True):
            if chance.confidence is not None:
                term.backoff += deviations * term.spread
        try:
            self.solve()
        except (InfeasibleError, cp.SolverError):  # A solver often fails on the edge of feasibility.
            for variable, value in before:
                variable.save_value(value)
            return False
        return True

    def examine(self, support: Support) -> None:
        """Find each term's worst case anew, at the variables' values. A list of points may have grown."""
        for term in self.terms:
            if not isinstance(support, Box):
                term.support = support
            term.examine()

    def decision(self) -> RobustDecision:
        """What is proven around the samples, for the decision that was last examined."""
        objective = self.objective
        upper = _checked_upper(objective) if isinstance(objective, Term) else float(objective.value)
        # A relaxation may exceed the proof by the solver's error, and then it is `lower` that gives way.
        checked_upper(upper, self.surely_lower, scale=0.0)
        worst = self.terms[0].worst
        points, shares = worst.distribution
        cvar = tuple(_checked_upper(term) for term in self.margins)
        return RobustDecision(
            upper=upper,
            lower=min(self.lower, upper),
            cvar=cvar,
            points=points[:, 0] if self.problem.flat else points,
            weights=shares,
            ambiguity=worst.ambiguity,
            rounds=self.rounds,
            note=" ".join(dict.fromkeys(term.worst.note for term in self.terms if term.worst.note)),
            chances=self.chances,
            risk=tuple(
                chance.risk if chance.confidence is None and value <= 0 else 1.0
                for chance, value in zip(self.chances, cvar, strict=True)
            ),
            samples=len(self.problem.samples.points),
        )


def _size(term: Term) -> float:
    """The mean size of a term's function on the samples, at the present decision."""
    points, weights = term.samples
    return float(weights @ np.abs(term.expression.values(points)))


def _checked_upper(term: Term) -> float:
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


def _solve(program: cp.Problem, solver: str) -> float:
    options = {}
    if solver == cp.CLARABEL and sum(variable.size for variable in program.variables()) < _SMALL_PROGRAM:
        options["direct_solve_method"] = "qdldl"
    with warnings.catch_warnings(action="ignore"):  # An inaccurate answer shows as a gap.
        try:
            program.solve(solver=solver, ignore_dpp=True, **options)
        except cp.SolverError:
            if solver != cp.CLARABEL:
                raise
            program.solve(solver=solver, ignore_dpp=True, warm_start=False, **options, **_SHORT_STEPS)
    if program.status in (cp.INFEASIBLE, cp.INFEASIBLE_INACCURATE):
        raise InfeasibleError(
            "no decision meets the constraints; allow more risk, or lessen the radius or the support"
        )
    if program.status in (cp.UNBOUNDED, cp.UNBOUNDED_INACCURATE):
        raise ValueError(
            "the objective is unbounded below on the samples; add constraints that bound the variables"
        )
    if program.status not in (cp.OPTIMAL, cp.OPTIMAL_INACCURATE):
        raise cp.SolverError(f"{solver} ended with the status {program.status}")
    return float(program.value)
