"""One substep of each integration method as a CasADi expression, and the test of its accuracy."""

from collections.abc import Callable

import casadi as ca
import numpy as np
import scipy

from drmpc._shared.types import Array

Rate = Callable[[ca.SX], ca.SX]
MAX_SUBSTEPS = 1024


def runge_kutta(rate: Rate, x: ca.SX, h: ca.SX) -> ca.SX:
    """The classical explicit method, of order 4."""
    half = h / 2
    k1 = rate(x)
    k2 = rate(x + half * k1)
    k3 = rate(x + half * k2)
    k4 = rate(x + h * k3)
    return x + h * (k1 + k4 + 2 * (k2 + k3)) / 6


def rosenbrock(rate: Rate, jacobian: ca.SX, x: ca.SX, h: ca.SX) -> ca.SX:
    """RODAS3: linearly implicit, L-stable, stiffly accurate, of order 3, and free of iterations."""
    inverse = 1 / h
    solve = _factorise(2 * inverse * ca.SX.eye(x.numel()) - jacobian)
    start = rate(x)
    k1 = solve(start)
    k2 = solve(start + 4 * inverse * k1)
    k3 = solve(rate(x + 2 * k1) + inverse * (k1 - k2))
    last = x + 2 * k1 + k3
    return last + solve(rate(last) + inverse * (k1 - k2 - 8 / 3 * k3))


def _factorise(matrix: ca.SX) -> Rate:
    """Sparse LU on the diagonal, which dominates as the substep shrinks.

    Unlike QR it ignores the states' units.
    """
    size = matrix.size1()
    rows: list[dict[int, ca.SX]] = [{} for _ in range(size)]
    for i, j, entry in zip(*matrix.sparsity().get_triplet(), matrix.nonzeros(), strict=True):
        rows[i][j] = entry
    for k, pivot in enumerate(rows):
        pivot[k] = 1 / pivot[k]
        for row in rows[k + 1 :]:
            if k in row:
                row[k] = row[k] * pivot[k]
                for j in (j for j in pivot if j > k):
                    row[j] = row.get(j, 0) - row[k] * pivot[j]

    def solve(right: ca.SX) -> ca.SX:
        y = ca.vertsplit(right)
        for i in range(size):
            y[i] = y[i] - sum(entry * y[j] for j, entry in rows[i].items() if j < i)
        for i in reversed(range(size)):
            y[i] = (y[i] - sum(entry * y[j] for j, entry in rows[i].items() if j > i)) * rows[i][i]
        return ca.vertcat(*y)

    return solve


def exponential(matrix: Array, dt: float) -> tuple[Array, Array]:
    """(Φ, Γ) such that x' = A x + g with constant g gives x(dt) = Φ x(0) + Γ g."""
    size = len(matrix)
    balanced, (scale, _) = scipy.linalg.matrix_balance(matrix, permute=False, separate=True)
    both = scipy.linalg.expm(np.block([[balanced * dt, np.eye(size)], [np.zeros((size, 2 * size))]]))
    units = scale[:, None] / scale
    return both[:size, :size] * units, both[:size, size:] * units * dt


def misfit(start: Array, coarse: Array, fine: Array, *, along: int | tuple[int, ...] = ()) -> Array:
    """The largest relative error of `coarse` over the states, which are the first axis. NaN gives infinity.

    An error is relative to the state's size or, for a state far from zero such as a temperature, to its
    movement. Both are the largest along the axes `along`.
    """
    with np.errstate(all="ignore"):
        size = np.fmax.reduce(np.maximum(np.abs(start), np.abs(fine)), axis=along, keepdims=True)
        movement = np.fmax.reduce(np.abs(fine - start), axis=along, keepdims=True)
        scale = np.minimum(size, 10 * movement + 0.01 * size) + 1e-10 * size.max(axis=0) + 1e-300
        error = (np.abs(coarse - fine) / scale).max(axis=0)
    return np.where(np.isnan(error), np.inf, error)
