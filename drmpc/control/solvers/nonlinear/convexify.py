"""A positive definite Hessian for a condensed QP that, where it can, gives the same step."""

import numpy as np
import scipy

from drmpc._shared.types import Array
from drmpc.control.solvers.compiled.screened import ScreenedQP
from drmpc.control.solvers.compiled.tolerances import TINY

_PENALTIES = np.array([2.0, 20.0, 200.0])  # The weights to try, as multiples of the most negative eigenvalue.
_LEAST_EIGENVALUE = 1e-10  # Relative to the largest.


def convexify(qp: ScreenedQP, *, has_last: bool) -> bool:
    """Change the cost of a QP whose Hessian is not definite, and return whether that could be done.

    If it `has_last`, it still holds the active set of the QP before.
    """
    size = qp.dense.size
    unit = qp.dense.unit[:size]
    units = unit * unit[:, None]
    lower = np.tril(qp.hessian[:, :size]) * units
    hessian = lower + np.tril(lower, -1).T
    if not np.isfinite(hessian).all():
        return False
    if has_last:
        # Penalising the distance from the active rows adds curvature only where they block the step anyway.
        normals, targets = _active_set(qp, unit)
        blocked = normals.T @ normals
        for weight in -np.linalg.eigvalsh(hessian)[0] * _PENALTIES:
            if _is_definite(hessian + weight * blocked):
                qp.hessian[:, :size] = (hessian + 2 * weight * blocked) / units
                qp.gradient[:size] -= 2 * weight * targets @ normals / unit
                return True
    spectrum, vectors = np.linalg.eigh(hessian)
    spectrum = np.maximum(np.abs(spectrum), max(qp.floor, _LEAST_EIGENVALUE * np.abs(spectrum).max()))
    qp.hessian[:, :size] = (vectors * spectrum) @ vectors.T / units
    return True


def without_negative_curvature(blocks: Array) -> tuple[Array, float]:
    """Symmetric matrices, (node, m, m), with 0 for each negative eigenvalue, and the lowest that they had."""
    spectrum, vectors = np.linalg.eigh(blocks)
    return (vectors * np.maximum(spectrum, 0.0)[:, None]) @ vectors.transpose(0, 2, 1), float(spectrum.min())


def _active_set(qp: ScreenedQP, unit: Array) -> tuple[Array, Array]:
    """The hard rows and the bounds that were active, as unit normals @ (d / unit) = targets."""
    dense = qp.dense
    size = len(unit)
    # The rows that were active have been taken in first.
    active = np.flatnonzero(np.isinf(qp.penalties[qp.keys[: qp.actives] // qp.members]))
    pinned = np.flatnonzero(np.abs(dense.side[:size]) == 1)
    ends = np.where(dense.side[:size] > 0, dense.upper[:size], dense.lower[:size]) / unit
    normals = np.concatenate([dense.matrix[active, :size] * unit, np.eye(size)[pinned]])
    targets = np.concatenate([qp.bound[active], ends[pinned]])
    lengths = np.linalg.norm(normals, axis=1) + TINY
    return normals / lengths[:, None], targets / lengths


def _is_definite(matrix: Array) -> bool:
    _, failed = scipy.linalg.lapack.dpotrf(matrix, lower=True)
    return not failed
