"""One substep of each integration method as a CasADi expression, and the test of its accuracy."""

from collections.abc import Callable
from typing import NamedTuple, TypeVar

import casadi as ca
import numpy as np
import scipy
from numba.extending import register_jitable

from drmpc._shared.types import Array

Rate = Callable[[ca.SX], ca.SX]
Numbers = TypeVar("Numbers", float, Array)
MAX_SUBSTEPS = 1024

# An error is relative to min(size, _MOVEMENT_WEIGHT × movement + _RESTING_SHARE × size) of its state.
_MOVEMENT_WEIGHT = 10  # A state that moves by less than a tenth of its size is judged by its movement.
_RESTING_SHARE = 0.01  # So that a state at rest still has a scale.
_LAST_BITS = 2e-15  # About ten units in the last place
_TINY = 1e-300  # Avoids 0 / 0 where every state is 0.


class Substep(NamedTuple):
    """The state after a substep, and its distance from a result of order 2 that the same stages give."""

    end: ca.SX
    roughness: ca.SX


def runge_kutta(rate: Rate, x: ca.SX, h: ca.SX) -> Substep:
    """The classical explicit method, of order 4."""
    half = h / 2
    k1 = rate(x)
    k2 = rate(x + half * k1)
    k3 = rate(x + half * k2)
    k4 = rate(x + h * k3)
    outer = k1 + k4
    inner = k2 + k3
    return Substep(x + h * (outer + 2 * inner) / 6, h * (outer - inner) / 6)


def rosenbrock(rate: Rate, jacobian: ca.SX, x: ca.SX, h: ca.SX) -> Substep:
    """RODAS3: linearly implicit, L-stable, stiffly accurate, of order 3, and free of iterations.

    Each stage solves (2 / h − J) k_i = f(x + Σ a_ij k_j) + Σ c_ij k_j / h, and the numbers are its a and c.
    """
    inverse = 1 / h
    solve = factorise(2 * inverse * ca.SX.eye(x.numel()) - jacobian)
    start = rate(x)
    k1 = solve(start)
    k2 = solve(start + 4 * inverse * k1)
    k3 = solve(rate(x + 2 * k1) + inverse * (k1 - k2))
    last = x + 2 * k1 + k3
    k4 = solve(rate(last) + inverse * (k1 - k2 - 8 / 3 * k3))
    return Substep(last + k4, k4)


def grows_slowly(jacobian: ca.SX, h: ca.SX) -> ca.SX:
    """A cautious test that no mode grows by more than the factor e in the time `h`. Units play no part in it.

    An L-stable method damps a mode that grows much faster, at any number of substeps, and so steps over poles.

    Let C be J with the absolute values of its entries off the diagonal. No eigenvalue of J lies to the right of
    all of C's, and those lie left of 1 / h if all pivots of I − h C are positive. That alone would take every fast
    spring for growth, so C leaves out an entry whose only loop is a negative one between two states.
    """
    size = jacobian.size1()
    edges = list(zip(*jacobian.sparsity().get_triplet(), strict=True))
    sources = [{j for i, j in edges if i == row and j != row} for row in range(size)]
    comparison = ca.SX(jacobian)
    for i, j in edges:
        if i == j:
            continue
        comparison[i, j] = ca.fabs(jacobian[i, j])
        if i in sources[j] and not _has_longer_loop(sources, i, j):
            comparison[i, j] = ca.if_else(jacobian[i, j] * jacobian[j, i] < 0, 0, comparison[i, j])
    rows = _eliminate(ca.SX.eye(size) - h * comparison)
    return ca.mmin(ca.vertcat(*(row[k] for k, row in enumerate(rows)))) > 0


def _has_longer_loop(sources: list[set[int]], i: int, j: int) -> bool:
    """Whether state i drives state j by way of others. `sources` has the states that drive each one directly."""
    seen = {j}
    frontier = sources[j] - {i}
    while frontier and i not in frontier:
        seen |= frontier
        frontier = set().union(*(sources[state] for state in frontier)) - seen
    return i in frontier


def _eliminate(matrix: ca.SX) -> list[dict[int, ca.SX]]:
    """Sparse LU on the diagonal, which dominates as the substep shrinks. Unlike QR it ignores the states' units.

    Returns:
        Each row's entries by column: L below the diagonal, U above it, and on it the inverse pivots.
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
    return rows


def factorise(matrix: ca.SX) -> Rate:
    """The function that solves `matrix` y = right."""
    size = matrix.size1()
    rows = _eliminate(matrix)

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
    # exp([[A dt, I], [0, 0]]) = [[Φ, Γ / dt], [0, I]]. Balancing keeps it accurate whatever the states' units.
    balanced, (scale, _) = scipy.linalg.matrix_balance(matrix, permute=False, separate=True)
    with np.errstate(all="ignore"):  # A plant that overflows within a step loses every sample.
        both = scipy.linalg.expm(np.block([[balanced * dt, np.eye(size)], [np.zeros((size, 2 * size))]]))
    units = scale[:, None] / scale
    transition = both[:size, :size] * units
    gain = both[:size, size:] * units * dt
    return transition, gain


@register_jitable
def error_scale(size: Numbers, movement: Numbers) -> Numbers:
    """What the error of a state is relative to. Compiled code can call it too."""
    return np.minimum(size, _MOVEMENT_WEIGHT * movement + _RESTING_SHARE * size) + _TINY


def misfit(
    start: Array,
    coarse: Array,
    fine: Array,
    *,
    along: int | tuple[int, ...] = (),
    noise: Array | float | None = None,
) -> Array:
    """The largest relative error of `coarse` over the states, which are the first axis. NaN gives infinity.

    An error is relative to the state's own size or, for a state far from zero such as a temperature, to its
    movement. Both are the largest along the axes `along`.

    `noise` is the round-off in each value, which is no error; see `AdaptiveIntegrator.step_noise`. The values alone
    cannot tell it from a small state, so without it the last bits of the largest state stand in.
    """
    with np.errstate(all="ignore"):
        size = np.fmax.reduce(np.maximum(np.abs(start), np.abs(fine)), axis=along, keepdims=True)
        movement = np.fmax.reduce(np.abs(fine - start), axis=along, keepdims=True)
        scale = error_scale(size, movement)
        if noise is None:
            noise = _LAST_BITS * size.max(axis=0)
        error = ((np.abs(coarse - fine) - noise) / scale).max(axis=0, initial=0.0)
    return np.where(np.isnan(error), np.inf, error)
