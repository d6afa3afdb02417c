"""One worst case inside a convex program: its relaxation, and the search for what that leaves out.

The dual of a worst case has one constraint for each point of the support. The program holds a few of them, so
its value is a lower bound. After each solve the true worst case of the decision is computed, which gives an
upper bound and the points to add.
"""

from dataclasses import replace

import cvxpy as cp
import numpy as np

from drmpc._shared.types import Array
from drmpc.risk.dro.duals import DualProgram, dual_form
from drmpc.risk.dro.expressions import ExpressionOfPoint, PointExpression
from drmpc.risk.losses.losses import FunctionLoss
from drmpc.risk.losses.regions import Box
from drmpc.risk.losses.samples import Samples, thinned
from drmpc.risk.search.loss_maximum import UNBOUNDED, directions
from drmpc.risk.sets.base import Bracket
from drmpc.risk.worst_case.problem import WorstCaseProblem

_NOT_FOLLOWED = (
    "The {name} cannot be followed symbolically, so nothing is proven between the points that were tried. "
    "Apply only cvxpy operations to the point, or give an array of points as the support."
)

_FIRST_POINTS = {1: 40, 2: 60}  # Of the first relaxation, by dimension
_FIRST_POINTS_IN_MORE = 80
_STAND_IN_POINTS = 500  # They replace a box on which the function cannot be followed.
_MOST_CORNERS = 20
_OPEN_END = 3  # Where the support has no end, points go this many standard deviations beyond the samples.
_LEAST_SIZE = 1e-3  # A value near 0 is judged against this share of the function's range on the samples.
_OVERSHOOT = 1.5  # The back-off grows by this many times what is missing, so that one more round is enough,
_LEAST_BACKOFF = 1e-9  # and by this share of the function's size, which the solver can still resolve.


class Term:
    """The worst mean of a function; with `risk`, its worst CVaR: min over t of t + sup E(function − t)₊ / risk."""

    worst: Bracket  # Of the last decision that was examined

    def __init__(
        self, function: ExpressionOfPoint, name: str, question: WorstCaseProblem, risk: float | None = None
    ) -> None:
        self.name = name
        self.risk = risk
        self.samples = question.samples.merged()
        self.expression = PointExpression(function, name, self.samples.points)
        self.ambiguity = question.ambiguity.fit(question.samples)
        self.support = question.support
        self.level = cp.Variable()  # t
        self.backoff = 0.0  # How far under 0 the relaxation must keep the CVaR
        self.note = ""  # Why nothing is proven, if that is so
        if isinstance(self.support, Box) and not self.expression.batched:
            self.support = self._spread_points(_STAND_IN_POINTS)
            self.note = _NOT_FOLLOWED.format(name=name)
        hints = self._spread_points(_FIRST_POINTS.get(self.samples.dimension, _FIRST_POINTS_IN_MORE))
        self.form = dual_form(self.ambiguity, self.samples, hints)

    def _spread_points(self, count: int) -> Array:
        """Points across the support, its ends among them."""
        if not isinstance(self.support, Box):
            return thinned(self.support, count) if len(self.support) else self.samples.points[:1]
        box = self.support.around(self.samples.points, _OPEN_END * self.samples.scales)
        dimension = self.samples.dimension
        if dimension == 1:
            return np.linspace(box.lower, box.upper, count)
        corners = np.where(directions(dimension)[-_MOST_CORNERS:] > 0, box.upper, box.lower)
        inside = np.random.default_rng(0).uniform(box.lower, box.upper, (count, dimension))
        return np.concatenate([np.unique(corners, axis=0), inside])

    def program(self) -> DualProgram:
        """The relaxation's value, and its constraints."""
        losses = self.expression.symbolic(self.form.points)
        if self.risk is None:
            return self.form.program(losses)
        value, constraints = self.form.program(cp.pos(losses - self.level))
        return self.level + value / self.risk, constraints

    def constraints(self) -> list[cp.Constraint]:
        """That the worst CVaR is at most 0."""
        value, constraints = self.program()
        return [*constraints, value <= -self.backoff]

    @property
    def spread(self) -> float:
        """The function's standard deviation on the samples, at the variables' values."""
        points, weights = self.samples
        return float(Samples(self.expression.values(points)[:, None], weights).spread[0])

    def _loss(self, points: Array) -> Array:
        """What the worst mean is taken of, at the variables' values."""
        values = self.expression.values(points)
        return values if self.risk is None else np.maximum(values - float(self.level.value), 0.0)

    def _from_mean(self, mean: float) -> float:
        """The term's value for a mean of `_loss`. Any t gives an upper bound on the CVaR."""
        return float(mean) if self.risk is None else float(self.level.value + mean / self.risk)

    def refine(self, relaxed: float, tolerance: float) -> bool:
        """Examine the decision of a program whose value is `relaxed`. Returns whether nothing is left to add."""
        attained = self.examine()
        is_new = self.form.extend(self.worst.distribution, self._loss)
        spread = float(np.ptp(self.expression.values(self.samples.points)))
        if self.risk is None:
            return not is_new or attained - relaxed <= tolerance * max(abs(attained), _LEAST_SIZE * spread)
        size = abs(float(self.level.value)) + spread
        if is_new and attained > tolerance * size - self.backoff:
            return False
        if 0 < self.worst.upper < np.inf:  # Keep clear of what the proof cannot rule out.
            self.backoff += _OVERSHOOT * self.worst.upper + _LEAST_BACKOFF * size
            return False
        return True

    def examine(self) -> float:
        """Find the worst case at the variables' values. Returns the value that its distribution attains."""
        if isinstance(self.support, Box):
            loss = FunctionLoss.checked(self._loss, self.name, self.samples.points)
        else:
            loss = FunctionLoss(self._loss, self.name, provable=False)
        solution = self.ambiguity.solve(self.samples, loss, self.support)
        if solution.note == UNBOUNDED and solution.upper == np.inf:
            raise ValueError(
                f"the worst case of {self.name} is infinite: it grows without bound on the support, and some "
                "mass can go anywhere. Give a bounded support, dr.Box(lower, upper)"
            )
        upper = np.inf if self.note else self._from_mean(solution.upper)
        self.worst = replace(solution, upper=upper, note=self.note or solution.note)
        points, weights = solution.distribution
        return self._from_mean(float(weights @ loss(points)))
