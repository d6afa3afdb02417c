"""A sparse QP that is written down entry by entry, and solved by Clarabel's interior-point method."""

from typing import NamedTuple

import clarabel
import numpy as np
import scipy

from drmpc._shared.types import Array, Indices, Mask
from drmpc.control.solvers.compiled.outcomes import QPFailure

NONE = -1  # The index of a variable or a row that does not exist. Entries there are dropped.
_TOLERANCE = 1e-11
_LEAST_ACCURACY = 1e-8  # What a run that stops making progress must have reached.


class SparseSolution(NamedTuple):
    """Each array has a last entry of 0, which is that of `NONE`."""

    x: Array
    multipliers: Array
    slacks: Array


class Entries:
    """The entries of a sparse matrix. Those in the same place add up."""

    def __init__(self) -> None:
        self._parts: list[tuple[Indices, Indices, Array]] = []

    def put(self, rows: Indices, columns: Indices, values: Array | float) -> None:
        """The arguments broadcast against each other."""
        kept = (rows != NONE) & (columns != NONE) & (values != 0)
        self._parts.append((_where(kept, rows), _where(kept, columns), _where(kept, values)))

    def triplets(self) -> list[np.ndarray]:
        return [np.concatenate(part) for part in zip(*self._parts, strict=True)]


class SparseQP:
    """min ½ xᵀ H x + gᵀ x, subject to rows of A x <= b, or = b.

    Attributes:
        matrix: The entries of A.
        size: The number of variables so far.
    """

    def __init__(self) -> None:
        self.matrix = Entries()
        self.size = 0
        self._bounds: list[Array] = []
        self._is_equation: list[Mask] = []
        self._rows = 0

    def add_variables(self, where: Mask) -> Indices:
        """The indices of new variables, and `NONE` elsewhere."""
        indices = _numbered(where, self.size)
        self.size += int(where.sum())
        return indices

    def add_rows(self, where: Mask | bool, bounds: Array, *, is_equation: Mask | bool = False) -> Indices:
        """The indices of new rows with these right sides, and `NONE` elsewhere."""
        where = where & np.ones(bounds.shape, dtype=bool)
        indices = _numbered(where, self._rows)
        self._rows += int(where.sum())
        self._bounds.append(_where(where, bounds))
        self._is_equation.append(_where(where, is_equation))
        return indices

    def solve(self, hessian: Entries, gradient: Array) -> SparseSolution | None:
        """The minimiser for a positive semidefinite Hessian, or None if none was found that meets the rows."""
        is_equation = np.concatenate(self._is_equation)
        order = np.argsort(~is_equation, kind="stable")  # Clarabel takes the equations first.
        place = np.argsort(order)
        equations = np.count_nonzero(is_equation)
        bounds = np.concatenate(self._bounds)
        # Beside a huge slack, Clarabel's regularisation stalls the run.
        scales = np.maximum(np.abs(bounds), 1.0)
        bounds = (bounds / scales)[order]
        rows, columns, values = self.matrix.triplets()
        values = values / scales[rows]
        matrix = scipy.sparse.csc_array((values, (place[rows], columns)), shape=(self._rows, self.size))
        rows, columns, values = hessian.triplets()
        upper = rows <= columns
        bends = scipy.sparse.csc_array((values[upper], (rows[upper], columns[upper])), shape=(self.size,) * 2)
        if not all(np.isfinite(part).all() for part in (matrix.data, bends.data, gradient, bounds)):
            raise QPFailure("the derivatives are not finite")

        cones = [clarabel.ZeroConeT(equations), clarabel.NonnegativeConeT(self._rows - equations)]
        found = clarabel.DefaultSolver(bends, gradient, matrix, bounds, cones, _settings()).solve()
        if found.status not in (clarabel.SolverStatus.Solved, clarabel.SolverStatus.AlmostSolved):
            return None
        # Clarabel measures residuals by the largest variable, so one that runs away would excuse every row.
        x = np.array(found.x)
        residuals = np.abs(matrix @ x + found.s - bounds)
        np.abs(matrix.data, out=matrix.data)
        if (residuals > _LEAST_ACCURACY * (1 + matrix @ np.abs(x) + np.abs(bounds))).any():
            return None
        parts = (x, np.take(found.z, place) / scales, np.take(found.s, place) * scales)
        return SparseSolution(*(np.append(part, 0.0) for part in parts))


def _where(kept: Mask, values: np.ndarray | float) -> np.ndarray:
    """The `values`, broadcast to the mask, where it is set."""
    return np.broadcast_to(values, kept.shape)[kept]


def _numbered(where: Mask, first: int) -> Indices:
    return np.where(where, first + np.cumsum(where).reshape(where.shape) - 1, NONE)


def _settings() -> clarabel.DefaultSettings:
    settings = clarabel.DefaultSettings()
    settings.verbose = False
    settings.direct_solve_method = "qdldl"  # It keeps to one thread.
    settings.equilibrate_enable = False  # The caller knows better units.
    settings.tol_gap_abs = settings.tol_gap_rel = settings.tol_feas = _TOLERANCE
    settings.reduced_tol_gap_abs = settings.reduced_tol_gap_rel = settings.reduced_tol_feas = _LEAST_ACCURACY
    return settings
