"""A constraint on the states as a safe set, in a form that the risk layer can prove bounds for."""

import operator
from collections.abc import Callable

import casadi as ca
import numpy as np

from drmpc._shared.types import Array
from drmpc.risk.losses.losses import FunctionLoss, FunctionRegion
from drmpc.risk.losses.regions import Ellipsoid, Polytope, Region

_DEFINITE = 1e-12  # The least eigenvalue of an ellipsoid's Hessian, as a share of its largest entry

_PLAIN = {ca.OP_INPUT, ca.OP_OUTPUT, ca.OP_CONST}
_ARITHMETIC: dict[int, Callable[..., Array]] = {
    ca.OP_ADD: operator.add,
    ca.OP_SUB: operator.sub,
    ca.OP_MUL: operator.mul,
    ca.OP_DIV: operator.truediv,
    ca.OP_NEG: operator.neg,
    ca.OP_SQ: np.square,
    ca.OP_TWICE: lambda x: 2 * x,
}
# The operations that the risk layer can follow with intervals
_NUMPY: dict[int, Callable[..., Array]] = {
    **_ARITHMETIC,
    ca.OP_POW: operator.pow,
    ca.OP_CONSTPOW: operator.pow,
    ca.OP_INV: lambda x: 1 / x,
    ca.OP_SQRT: np.sqrt,
    ca.OP_EXP: np.exp,
    ca.OP_LOG: np.log,
    ca.OP_SIN: np.sin,
    ca.OP_COS: np.cos,
    ca.OP_TANH: np.tanh,
    ca.OP_ATAN: np.arctan,
    ca.OP_FABS: np.abs,
    ca.OP_FMAX: np.maximum,
    ca.OP_FMIN: np.minimum,
    ca.OP_HYPOT: np.hypot,
}


class StateConstraint:
    """A `margin` in the states `x` and the known parameters `p`, which is violated above `tolerance`."""

    def __init__(self, margin: ca.SX, x: ca.SX, p: ca.SX, tolerance: float) -> None:
        hessian, gradient = ca.hessian(margin, x)
        self._margin = ca.Function("margin", [x, p], [margin - tolerance])
        self._expansion = ca.Function("expansion", [x, p], [margin - tolerance, gradient, hessian])
        operations = {self._margin.instruction_id(k) for k in range(self._margin.n_instructions())} - _PLAIN
        if not operations <= _NUMPY.keys():
            raise ValueError(
                'space="state" cannot prove a bound for a constraint with such operations; use space="margin"'
            )
        self._is_quadratic = operations <= _ARITHMETIC.keys() and not ca.depends_on(hessian, x)

    def region(self, known: Array, shift: float, points: Array) -> Region:
        """Where the margin is at most `shift`. The (n, nx) `points` say where its digits matter."""
        shape = self._shape(known, shift, np.median(points, axis=0)) if self._is_quadratic else None
        if shape is not None:
            return shape
        margin = FunctionLoss.checked(lambda x: self._evaluate(x, known) - shift, "a constraint", points)
        return FunctionRegion(margin)

    def _shape(self, known: Array, shift: float, centre: Array) -> Region | None:
        """value + gradient·δ + δᵀ hessian δ / 2 ≤ 0, with δ = x − centre, as a half-space or an ellipsoid."""
        value, gradient, hessian = (part.full() for part in self._expansion(centre, known))
        value = value.item() - shift
        gradient = gradient.ravel()
        if not hessian.any() and gradient.any():
            return Polytope(gradient[None], [gradient @ centre - value])
        if np.linalg.eigvalsh(hessian)[0] <= _DEFINITE * np.abs(hessian).max():
            return None
        step = np.linalg.solve(hessian, gradient)
        depth = gradient @ step / 2 - value  # Of the least margin under 0
        if not depth > 0:
            return None
        inverse = np.linalg.inv(hessian)
        return Ellipsoid(centre - step, depth * (inverse + inverse.T))

    def _evaluate(self, points: Array, known: Array) -> Array:
        """The margin in NumPy operations, so that intervals can stand for the points."""
        function = self._margin
        work: dict[int, Array] = {}
        for k in range(function.n_instructions()):
            operation = function.instruction_id(k)
            sources = function.instruction_input(k)
            if operation == ca.OP_OUTPUT:
                return work[sources[0]] + np.zeros(len(points))
            if operation == ca.OP_INPUT:
                argument, index = sources
                value = points[:, index] if argument == 0 else known[index]
            elif operation == ca.OP_CONST:
                value = function.instruction_constant(k)
            else:
                value = _NUMPY[operation](*(work[source] for source in sources))
            work[function.instruction_output(k)[0]] = value
        return np.zeros(len(points))
