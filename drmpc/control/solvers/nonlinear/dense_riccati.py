"""Newton steps from dense blocks, which suits many states."""

from typing import NamedTuple

import numpy as np
import scipy

from drmpc._shared.types import Array, Indices, Mask
from drmpc.control.solvers.nonlinear._dense_riccati import factorise, substitute
from drmpc.control.solvers.nonlinear.tree_qp import TreeQP

# BLAS squares a row faster than a list of products does, if it has over this share of the variables.
_WIDE = 0.1
_NARROW = 4  # Up to so many variables a row is never wide.


class _Pairs(NamedTuple):
    """The products of two slopes of one row, whose sum is Cᵀ D C."""

    rows: Indices
    first: Indices  # The two variables
    second: Indices
    values: Array  # (node, pair)


class DenseRiccati:
    """A `Recursion` whose work is cubic in the states, whatever the pattern of the dynamics."""

    def __init__(self, qp: TreeQP) -> None:
        stages = qp.stages
        n = stages.n
        m = stages.m
        nodes = qp.values.shape[1]
        blocking = stages.blocking
        carried = m if blocking.holds else n
        self._qp = qp
        self._continues = blocking.continues

        entry, row, column = stages.patterns.dynamics.T
        self._transposed = np.zeros((nodes, m, carried))
        self._transposed[:, column, row] = qp.values[entry].T
        self._transposed[:, n:carried, n:] = np.eye(carried - n)

        slopes = stages.patterns.rows
        lengths = np.bincount(slopes[:, 1], minlength=len(qp.rows))
        is_wide = lengths > max(_WIDE * m, _NARROW)
        entry, row, column = slopes[is_wide[slopes[:, 1]]].T
        self._wide = np.flatnonzero(is_wide)
        self._wide_rows = np.zeros((nodes, len(self._wide), m))
        self._wide_rows[:, np.searchsorted(self._wide, row), column] = qp.values[entry].T
        self._pairs = _pairs(qp, slopes[~is_wide[slopes[:, 1]]])

        # The entries of each node's matrix: the pairs', which change with the stiffness, then the Hessian's.
        entries, pattern = qp.hessian
        pattern = pattern[_is_kept(n, pattern[:, 1], pattern[:, 2])]
        inputs = np.arange(n, m)
        first = np.concatenate([self._pairs.first, pattern[:, 1], inputs])
        second = np.concatenate([self._pairs.second, pattern[:, 2], inputs])
        self._places = np.where(first < n, first * n, n * n + (first - n) * m) + second
        damping = np.broadcast_to(qp.input_damping.T, (nodes, stages.nu))
        self._entries = np.ascontiguousarray(
            np.hstack([self._pairs.values, entries[pattern[:, 0]].T, damping])
        )

        self._cost_to_go = np.zeros((nodes, carried, carried))
        self._factors = np.zeros((nodes, stages.nu, m))
        self._gaps = np.zeros((nodes - qp.count, carried))

    def factorise(self, stiffness: Array) -> int:
        pairs = self._pairs
        np.multiply(pairs.values, stiffness[pairs.rows].T, out=self._entries[:, : len(pairs.rows)])
        wide_rows = self._wide_rows * np.sqrt(stiffness[self._wide].T)[:, :, None]
        return factorise(
            self._transposed,
            self._places,
            self._entries,
            np.ascontiguousarray(wide_rows),
            self._continues,
            self._qp.least_pivots,
            self._qp.count,
            self._cost_to_go,
            self._factors,
        )

    def substitute(self, gaps: Array, gradient: Array) -> Array:
        self._gaps[:, : len(gaps)] = gaps.T
        by_node = gradient.T.copy()
        change = np.zeros(by_node.shape)
        substitute(
            self._transposed,
            self._cost_to_go,
            self._factors,
            self._continues,
            self._gaps,
            self._qp.count,
            by_node,
            change,
        )
        gradient[:] = by_node.T
        return change.T.copy()

    def complete(self, gradient: Array, change: Array) -> None:
        n = self._qp.stages.n
        carried = self._cost_to_go.shape[1]
        gradient[:n] += np.einsum("kij,jk->ik", self._cost_to_go[:, :n], change[:carried])


def _pairs(qp: TreeQP, slopes: Indices) -> _Pairs:
    """From these `slopes` of the rows' pattern."""
    entry, row, column = slopes.T
    count = len(slopes)
    in_row = scipy.sparse.csr_array((np.ones(count), (np.arange(count), row)), shape=(count, len(qp.rows)))
    first, second = (in_row @ in_row.T).nonzero()
    is_kept = _is_kept(qp.stages.n, column[first], column[second])
    first = first[is_kept]
    second = second[is_kept]
    values = qp.values[entry[first]] * qp.values[entry[second]]
    return _Pairs(row[first], column[first], column[second], values.T.copy())


def _is_kept(n: int, row: Indices, column: Indices) -> Mask:
    """A node's matrix is symmetric, and is kept without the block of states by inputs."""
    return (row >= n) | (column < n)
