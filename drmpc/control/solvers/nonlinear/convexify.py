"""A positive definite Hessian for a condensed QP that, where it can, gives the same step."""

import math

import numpy as np
import scipy

from drmpc._shared.types import Array
from drmpc.control.solvers.dense_qp import QPFailure
from drmpc.control.solvers.screened_qp import DIAGONAL_ROUND_OFF, PROXIMAL, TINY, QPSolution, ScreenedQP

_FLAT_PROXIMAL = 1e-12  # Relative to the Hessian, where there is no gradient to measure against.
_PENALTIES = np.array([2.0, 20.0, 200.0])  # The weights to try, as multiples of the most negative eigenvalue.
_LEAST_EIGENVALUE = 1e-10  # Relative to the largest.


def convexify(
    hessian: Array, gradient: Array, program: ScreenedQP, last: QPSolution | None, damping: float
) -> tuple[Array, Array]:
    """The Hessian and gradient to solve `program` with. `last` solved the QP before. `hessian` is overwritten."""
    unit = program.unit
    diagonal = hessian.ravel()[:: len(hessian) + 1]
    slope = float(np.abs(gradient * unit).max()) or program.steepest_penalty()
    if not math.isfinite(slope + diagonal.sum()):
        raise QPFailure("the derivatives are not finite")
    floor = PROXIMAL * slope or _FLAT_PROXIMAL * np.abs(diagonal * unit**2).max() or 1.0
    diagonal += (floor + damping * slope) / unit**2 + DIAGONAL_ROUND_OFF * np.abs(diagonal)
    if _is_definite(hessian):
        return hessian, gradient

    units = unit * unit[:, None]
    hessian = hessian * units
    gradient = gradient * unit
    if last is not None:
        # Penalising the distance from the active rows adds curvature only where they block the step anyway.
        normals, targets = _active_set(program, last)
        blocked = normals.T @ normals
        for weight in -np.linalg.eigvalsh(hessian)[0] * _PENALTIES:
            if _is_definite(hessian + weight * blocked):
                hessian = hessian + 2 * weight * blocked
                gradient = gradient - 2 * weight * targets @ normals
                return hessian / units, gradient / unit
    spectrum, vectors = np.linalg.eigh(hessian)
    spectrum = np.maximum(np.abs(spectrum), max(floor, _LEAST_EIGENVALUE * np.abs(spectrum).max()))
    return (vectors * spectrum) @ vectors.T / units, gradient / unit


def without_negative_curvature(blocks: Array) -> tuple[Array, float]:
    """Symmetric matrices, (node, m, m), with 0 for each negative eigenvalue, and the lowest that they had."""
    spectrum, vectors = np.linalg.eigh(blocks)
    return (vectors * np.maximum(spectrum, 0.0)[:, None]) @ vectors.transpose(0, 2, 1), float(spectrum.min())


def _active_set(program: ScreenedQP, last: QPSolution) -> tuple[Array, Array]:
    """The hard rows and the bounds that were active, as unit normals @ (d / unit) = targets."""
    rows = program.rows
    active = np.isin(program.keys, last.keys) & rows.kinds.group_hard[program.keys // rows.count]
    pinned = np.flatnonzero(last.bound_multipliers)
    ends = np.where(last.bound_multipliers > 0, program.upper, program.lower)
    normals = np.concatenate([program.matrix[active], np.eye(len(program.unit))[pinned]])
    targets = np.concatenate([program.bound[active], ends[pinned]])
    lengths = np.linalg.norm(normals, axis=1) + TINY
    return normals / lengths[:, None], targets / lengths


def _is_definite(matrix: Array) -> bool:
    _, failed = scipy.linalg.lapack.dpotrf(matrix, lower=True)
    return not failed
