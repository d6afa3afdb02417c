"""One call of DAQP. It keeps no workspace, so nothing carries over from one QP to the next."""

import math
from typing import NamedTuple

import daqp
import numpy as np

from drmpc._shared.types import Array
from drmpc.control.solvers._screening import INSIDE, pack, unpack

PRIMAL_TOLERANCE = 1e-11
_INFEASIBLE = -1  # DAQP's exit flag.
_DEPENDENT = 1e-9  # Active rows whose relative singular value is below this count as dependent.


class QPFailure(Exception):
    """The QP solver broke down."""


class DenseQP(NamedTuple):
    """min ½ xᵀ hessian x + gradientᵀ x, subject to matrix x <= bound and lower <= x <= upper."""

    hessian: Array
    gradient: Array
    matrix: Array
    bound: Array
    lower: Array
    upper: Array

    def solve(self) -> tuple[Array, Array] | None:
        """x and the multipliers of its bounds and then of the rows, or None if the rows cannot be met."""
        hessian, gradient, matrix, bound, lower, upper = self
        stretched = np.empty(matrix.shape)
        ends = np.empty((3, len(lower) + len(bound)))
        pack(matrix, bound, lower, upper, stretched, ends)
        x, cost, flag, info = daqp.solve(
            hessian, gradient, stretched, ends[0], ends[1], primal_tol=PRIMAL_TOLERANCE, eps_prox=0
        )
        if flag == _INFEASIBLE:
            return None
        if flag < 0 or math.isnan(cost):
            raise QPFailure(f"DAQP ended with flag {flag}")
        duals = info["lam"]
        if unpack(x, duals, matrix, bound, ends) > INSIDE:
            # A nearly linear cost puts the free minimiser far away, and cancellation then blurs the active rows.
            free = duals[: len(x)] == 0
            active = duals[len(x) :] != 0
            error = matrix[active] @ x - bound[active]
            x[free] -= np.linalg.lstsq(matrix[active][:, free], error, rcond=_DEPENDENT)[0]
            x = np.minimum(np.maximum(x, lower), upper)
        return x, duals
