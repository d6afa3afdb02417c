"""The sparse products of the Riccati recursion, listed once for each problem.

F is the dynamics' Jacobian, C the rows', D their stiffness, P the cost-to-go and L the inputs' factor. Each pattern
is one for `accumulate`, on the `factors` that `_riccati` lays out.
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
    triples = [
        np.array(rows, dtype=np.int64).reshape(-1, 3) for rows in (left, right, cost_to_go, lower, lower_t)
    ]
    return RiccatiPatterns(np.array(pairs, dtype=np.int64).reshape(-1, 4), *triples)
