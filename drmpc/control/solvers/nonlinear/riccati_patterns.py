"""The sparse products of the Riccati recursion, listed once for each problem.

F is the dynamics' Jacobian, C the rows', D their stiffness, P the cost-to-go and L the inputs' factor. Where an input
is held, S is the cost-to-go's block of that input and the state. Each pattern is one for `accumulate`, on the
`factors` that `_riccati` lays out.
"""

from typing import NamedTuple

import numpy as np

from drmpc._shared.types import Indices
from drmpc.control.solvers.stages import Stages


class RiccatiPatterns(NamedTuple):
    pairs: Indices  # Cᵀ D C, as (target, row, entry, entry)
    left: Indices  # P F
    right: Indices  # Fᵀ (P F)
    cost_to_go: Indices  # P
    lower: Indices  # L
    lower_t: Indices  # Lᵀ, in the order of a backward substitution
    across: Indices  # S F and its transpose, in the inputs' rows
    coupling: Indices  # S
    coupling_t: Indices  # Sᵀ


def riccati_patterns(stages: Stages) -> RiccatiPatterns:
    key = ("riccati patterns", stages.bound_rows, stages.has_cost)
    return stages.problem.compiled(key, lambda: _list_products(stages))


def _list_products(stages: Stages) -> RiccatiPatterns:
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
    return RiccatiPatterns(np.array(pairs, dtype=np.int64).reshape(-1, 4), *triples)
