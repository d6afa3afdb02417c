"""A user's function from one point to a cvxpy expression, for many points."""

from collections.abc import Callable
from typing import TypeAlias

import cvxpy as cp
import numpy as np

from drmpc._shared.types import Array
from drmpc.risk.dro.batching import evaluate
from drmpc.risk.dro.faces import safe_polytope
from drmpc.risk.losses.regions import Polytope
from drmpc.risk.losses.samples import Samples

# From a (d,) point, given as numbers or as a cvxpy parameter, to a scalar expression in the variables
ExpressionOfPoint: TypeAlias = Callable[[Array | cp.Parameter], cp.Expression]

# For the variables: clear of 0, where a fault could hide, and in most atoms' domains
_TRIAL_VALUES = (0.5, 1.5)
# The round-off allowed between the batched form and the function
_RELATIVE_ERROR = 1e-9
_ABSOLUTE_ERROR = 1e-12


class PointExpression:
    """`batched` says whether the function could be followed on a parameter. If not, it is called per point."""

    def __init__(self, function: ExpressionOfPoint, name: str, samples: Array) -> None:
        if not callable(function):
            raise TypeError(
                f"{name} must be a function from one point to a cvxpy expression, got {function!r}"
            )
        self.function = function
        self.name = name
        self._made: dict[bytes, cp.Expression] = {}
        probes = samples[[0, -1]]
        direct = [self._at(point) for point in probes]
        self.variables = {variable.id: variable for each in direct for variable in each.variables()}
        self._point = cp.Parameter(samples.shape[1])
        try:
            self._template = function(self._point)
            self.batched = self._agrees(probes, direct)
        except Exception:  # The function has already run on numbers, so the fault lies with the parameter.
            self.batched = False

    def _at(self, point: Array) -> cp.Expression:
        key = point.tobytes()
        if key not in self._made:
            made = self.function(point.copy())
            if not isinstance(made, cp.Expression) or made.size != 1:
                found = f"shape {made.shape}" if isinstance(made, cp.Expression) else type(made).__name__
                raise TypeError(
                    f"{self.name} must give one cvxpy expression for a point, got {found}; sum it if need be"
                )
            self._made[key] = cp.reshape(made, (1,), order="C")
        return self._made[key]

    def _agrees(self, probes: Array, direct: list[cp.Expression]) -> bool:
        """Whether the batched form gives what the function gives, at some values of the variables."""
        rng = np.random.default_rng(0)
        before = [(variable, variable.value) for variable in self.variables.values()]
        try:
            for variable in self.variables.values():
                variable.value = variable.project(rng.uniform(*_TRIAL_VALUES, variable.shape))
            with np.errstate(all="ignore"):
                values = evaluate(self._template, self._point, probes, symbolic=False)
                expected = [each.value[0] for each in direct]
                return np.allclose(values, expected, _RELATIVE_ERROR, _ABSOLUTE_ERROR, equal_nan=True)
        finally:
            for variable, value in before:
                variable.save_value(value)

    def symbolic(self, points: Array) -> cp.Expression:
        """The (n,) expression, checked to be convex."""
        if self.batched:
            batch = cp.Expression.cast_to_const(evaluate(self._template, self._point, points, symbolic=True))
            if batch.is_convex():  # If not, it may have lost signs that hold point by point.
                return batch
        for point in points:
            if not self._at(point).is_convex():
                raise ValueError(
                    f"{self.name} is not convex in the variables at the point {point.tolist()}, by cvxpy's "
                    "rules (DCP). Write it with convex atoms such as cp.square, cp.abs or cp.pos, and "
                    "multiply no variable by another"
                )
        return cp.hstack([self._at(point) for point in points])

    def polytope(self, samples: Samples, shift: float) -> Polytope | None:
        """The points at which the function is at most `shift`, at the variables' present values; if a polytope."""
        if not self.batched:
            return None
        point = cp.Variable(self._point.size)
        leaves = {id(variable): cp.Constant(variable.value) for variable in self._template.variables()}
        margin = self._template.tree_copy({**leaves, id(self._point): point})
        return safe_polytope(margin - shift, point, samples)

    def values(self, points: Array) -> Array:
        """(n,) values at the variables' present values. If `batched`, `trace` can follow this method."""
        if self.batched:
            return evaluate(self._template, self._point, points, symbolic=False)
        return np.concatenate([self._at(point).value for point in np.asarray(points)])
