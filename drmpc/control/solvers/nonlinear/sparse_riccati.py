"""Newton steps from lists of sparse products, with the scenarios side by side, which suits few states.

F is the dynamics' Jacobian, C the rows', D their stiffness, P the cost-to-go and L the inputs' factor. Where an input
is held, S is the cost-to-go's block of that input and the state. Each pattern is one for `accumulate`, on the
`factors` that `_riccati` lays out.
"""

from typing import NamedTuple

import numpy as np

from drmpc._shared.types import Array, Indices
from drmpc.control.solvers._node_loops import accumulate
from drmpc.control.solvers.nonlinear._riccati import factorise, substitute
from drmpc.control.solvers.nonlinear.tree_qp import TreeQP
from drmpc.control.solvers.stages import Stages


class _Products(NamedTuple):
    pairs: Indices  # Cᵀ D C, as (target, row, entry, entry)
    left: Indices  # P F
    right: Indices  # Fᵀ (P F)
    cost_to_go: Indices  # P
    lower: Indices  # L
    lower_t: Indices  # Lᵀ, in the order of a backward substitution
    across: Indices  # S F and its transpose, in the inputs' rows
    coupling: Indices  # S
    coupling_t: Indices  # Sᵀ


class SparseRiccati:
    """A `Recursion` whose products are listed once for each problem."""

    def __init__(self, qp: TreeQP) -> None:
        stages = qp.stages
        n = stages.n
        m = stages.m
        key = ("riccati patterns", stages.bound_rows, stages.has_cost)
        self._qp = qp
        self._products = stages.problem.compiled(key, lambda: _list_products(stages))
        self._continues = stages.blocking.continues
        entries, pattern = qp.hessian
        self._hessian = np.zeros((m * m, qp.values.shape[1]))  # Laid out as `factors` is.
        self._hessian[pattern[:, 1] * m + pattern[:, 2]] = entries[pattern[:, 0]]
        if qp.damping:
            self._hessian[(m + 1) * np.arange(n, m)] += qp.input_damping
        self._factors = np.empty(self._hessian.shape)
        self._scratch = np.empty((n * m, qp.count))

    def factorise(self, stiffness: Array) -> int:
        qp = self._qp
        products = self._products
        self._factors[:] = self._hessian
        return factorise(
            qp.values,
            products.pairs,
            stiffness,
            products.left,
            products.right,
            products.across,
            self._continues,
            qp.least_pivots,
            qp.count,
            self._scratch,
            self._factors,
        )

    def substitute(self, gaps: Array, gradient: Array) -> Array:
        qp = self._qp
        patterns = qp.stages.patterns
        products = self._products
        change = np.zeros(gradient.shape)
        substitute(
            qp.values,
            patterns.dynamics,
            patterns.dynamics_t,
            self._factors,
            products.cost_to_go,
            products.lower,
            products.lower_t,
            products.coupling,
            self._continues,
            gaps,
            qp.count,
            gradient,
            change,
        )
        return change

    def complete(self, gradient: Array, change: Array) -> None:
        count = self._qp.count
        products = self._products
        accumulate(self._factors, products.cost_to_go, 0, change, 0, gradient, 0, change.shape[1])
        for start in (self._continues.nonzero()[0] * count).tolist():
            accumulate(self._factors, products.coupling_t, start, change, start, gradient, start, count)


def _list_products(stages: Stages) -> _Products:
    m = stages.m
    n = stages.n
    dynamics = stages.patterns.dynamics.tolist()
    slopes = stages.patterns.rows.tolist()

    def place(i: int, j: int) -> int:
        """Where entry (i, j) of a symmetric matrix is kept."""
        return max(i, j) * m + min(i, j)

    pairs = [
        (place(i, j), row, first, second)
        for first, row, i in slopes
        for second, other_row, j in slopes
        if row == other_row and j <= i
    ]
    left = [(entry, i * m + j, place(i, k)) for entry, k, j in dynamics for i in range(n)]
    right = [(entry, i * m + j, k * m + j) for entry, k, i in dynamics for j in range(i + 1)]
    cost_to_go = [(place(i, j), i, j) for i in range(n) for j in range(n)]
    lower = [(j * m + i, j, i) for j in range(n, m) for i in range(j)]
    lower_t = [(entry, i, j) for entry, j, i in reversed(lower)]
    inputs = range(n, m)
    across = [(entry, place(i, j), place(i, k)) for entry, k, j in dynamics for i in inputs]
    # The product and its transpose meet on the diagonal.
    across += [(entry, place(j, j), place(j, k)) for entry, k, j in dynamics if j in inputs]
    coupling = [(place(i, j), i, j) for i in inputs for j in range(n)]
    coupling_t = [(entry, j, i) for entry, i, j in coupling]
    products = (left, right, cost_to_go, lower, lower_t, across, coupling, coupling_t)
    triples = [np.array(rows, dtype=np.int64).reshape(-1, 3) for rows in products]
    return _Products(np.array(pairs, dtype=np.int64).reshape(-1, 4), *triples)
