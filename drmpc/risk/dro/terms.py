"""One worst case inside a convex program: its relaxation, and the search for what that leaves out."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import cvxpy as cp
import numpy as np

from drmpc._shared.types import Array
from drmpc.risk.dro.duals import DualProgram, dual_form
from drmpc.risk.dro.expressions import PointExpression
from drmpc.risk.losses.losses import FunctionLoss
from drmpc.risk.losses.regions import Box
from drmpc.risk.search.loss_maximum import UNBOUNDED, directions
from drmpc.risk.sets.base import Bracket
from drmpc.risk.worst_case.probability import WorstCaseProblem

_NOT_FOLLOWED = (
    "The {name} cannot be followed symbolically, so nothing is proven between the points that were tried. "
    "Apply only cvxpy operations to the point, or give an array of points as the support."
)


class Term:
    """The worst mean of a function; with `risk`, its worst CVaR: min over t of t + sup E(function − t)₊ / risk."""

    worst: Bracket  # Of the last decision that was examined

    def __init__(
        self, function: Callable[[Any], Any], name: str, question: WorstCaseProblem, risk: float | None = None
    ) -> None:
        self.samples, self.risk, self.name = question.samples.merged(), risk, name
        self.expression = PointExpression(function, name, self.samples.points)
        self.ambiguity, self.support = question.ambiguity.fit(question.samples), question.support
        self.level, self.note, self.backoff = cp.Variable(), "", 0.0
        if isinstance(self.support, Box) and not self.expression.batched:
            self.support, self.note = self._spread_points(500), _NOT_FOLLOWED.format(name=name)
        self.form = dual_form(
            self.ambiguity, self.samples, self._spread_points(20 + 20 * min(self.samples.dimension, 3))
        )

    def _spread_points(self, count: int) -> Array:
        """Points across the support, its ends among them."""
        if not isinstance(self.support, Box):
            return (
                self.support[:: len(self.support) // count + 1]
                if len(self.support)
                else self.samples.points[:1]
            )
        points, reach = self.samples.points, 3 * self.samples.scales
        lower = np.where(np.isfinite(self.support.lower), self.support.lower, points.min(axis=0) - reach)
        upper = np.where(np.isfinite(self.support.upper), self.support.upper, points.max(axis=0) + reach)
        if len(lower) == 1:
            return np.linspace(lower, upper, count)
        corners = np.where(directions(len(lower))[-20:] > 0, upper, lower)
        return np.concatenate(
            [np.unique(corners, axis=0), np.random.default_rng(0).uniform(lower, upper, (count, len(lower)))]
        )

    def program(self) -> DualProgram:
        losses = self.expression.symbolic(self.form.points)
        if self.risk is None:
            return self.form.program(losses)
        value, constraints = self.form.program(cp.pos(losses - self.level))
        return self.level + value / self.risk, constraints

    def constraints(self) -> list[cp.Constraint]:
        """That the worst CVaR is at most 0."""
        value, constraints = self.program()
        return [*constraints, value <= -self.backoff]

    def _loss(self, points: Any) -> Any:
        values = self.expression.values(points)
        return values if self.risk is None else np.maximum(values - float(self.level.value), 0.0)

    def refine(self, relaxed: float, tolerance: float) -> bool:
        """Examine the decision of a program whose value is `relaxed`. Returns whether nothing is left to add."""
        attained = self._examine()
        is_new = self.form.extend(self.worst.distribution, self._loss)
        spread = float(np.ptp(self.expression.values(self.samples.points)))
        if self.risk is None:
            return not is_new or attained - relaxed <= tolerance * max(abs(attained), 1e-3 * spread)
        size = abs(float(self.level.value)) + spread
        if is_new and attained > tolerance * size - self.backoff:
            return False
        if 0 < self.worst.upper < np.inf:  # Keep clear of what the proof cannot rule out.
            self.backoff += 1.5 * self.worst.upper + 1e-9 * size
            return False
        return True

    def _examine(self) -> float:
        """Find the worst case at the variables' values. Returns the value that its distribution attains."""
        loss = FunctionLoss(self._loss, self.name, provable=False)
        if isinstance(self.support, Box):
            loss = FunctionLoss.checked(self._loss, self.name, self.samples.points)
        solution = self.ambiguity.solve(self.samples, loss, self.support)
        if solution.note == UNBOUNDED and solution.upper == np.inf:
            raise ValueError(
                f"the worst case of {self.name} is infinite: it grows without bound on the support, and some "
                "mass can go anywhere. Give a bounded support, dr.Box(lower, upper)"
            )
        points, weights = solution.distribution
        values = np.array([np.inf if self.note else solution.upper, weights @ loss(points)])
        upper, attained = values if self.risk is None else float(self.level.value) + values / self.risk
        self.worst = replace(solution, upper=float(upper), note=self.note or solution.note)
        return float(attained)
