"""The finite moment problem on explicit features, as a conic program in cvxpy."""

import warnings
from collections.abc import Callable

import numpy as np

from drmpc._shared.types import Array

_TOLERANCE = 1e-10  # The multipliers shape a dual function, which needs more digits than the default gives.


def solve_conic(
    features: Array, losses: Array, centre: Array, radius: float, metric: Array | None = None
) -> tuple[Array, Array] | None:
    """Maximise lᵀα over the simplex subject to ‖metric (featuresᵀα − centre)‖ ≤ radius.

    Returns α and the multipliers θ, with which features·θ is the dual function; None if the solver fails.
    """
    import cvxpy as cp

    # A point with large features can only take a small weight; rescaling that weight keeps its column in range.
    sizes = np.maximum(np.abs(features).max(axis=1), 1.0)
    scaled = cp.Variable(len(losses), nonneg=True)  # α · sizes
    shift = cp.Variable(len(centre))  # Of the moments, in radii
    moments = (features / sizes[:, None]).T @ scaled - centre == radius * shift
    ball = cp.norm(shift if metric is None else metric @ shift) <= 1
    total = scaled @ (1 / sizes) == 1
    problem = cp.Problem(cp.Maximize(losses / sizes @ scaled), [moments, ball, total])
    with warnings.catch_warnings(action="ignore"):  # Callers check the answer, however inaccurate.
        try:
            problem.solve(
                solver=cp.CLARABEL, tol_feas=_TOLERANCE, tol_gap_abs=_TOLERANCE, tol_gap_rel=_TOLERANCE
            )
        except cp.SolverError:
            return None
    if scaled.value is None:
        return None
    weights = np.maximum(scaled.value, 0) / sizes
    return weights / weights.sum(), np.atleast_1d(moments.dual_value)


def pivoted_factor(column: Callable[[int], Array], diagonal: Array, tolerance: float, most: int) -> Array:
    """The pivoted Cholesky factor L of a positive semidefinite matrix, given by its columns and its diagonal.

    L Lᵀ is within `tolerance` of the matrix, unless that takes more than `most` columns.
    """
    factor = np.empty((most, len(diagonal)))
    left = diagonal.copy()  # The diagonal of what L Lᵀ does not yet explain
    rank = 0
    while rank < most and left.max() > tolerance:
        pivot = int(np.argmax(left))
        factor[rank] = (column(pivot) - factor[:rank, pivot] @ factor[:rank]) / np.sqrt(left[pivot])
        left -= factor[rank] ** 2
        left[pivot] = 0.0
        rank += 1
    return factor[:rank].T
