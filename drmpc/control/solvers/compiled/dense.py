"""Dense linear algebra on rows that are padded to whole panels."""

import math

from drmpc._shared.jit import helper, helper_inline
from drmpc._shared.lanes import LANES, PANEL, fma, load, load_panel, spread, spread_panel, store, total
from drmpc._shared.types import Array


@helper_inline
def dot(matrix: Array, row: int, vector: Array, length: int) -> float:
    """Whole vectors are multiplied, so one of the two must be 0 from `length` on."""
    sums = spread(0.0)
    for j in range(0, length, LANES):
        sums = fma(load(matrix, (row, j)), load(vector, j), sums)
    return total(sums)


@helper
def combine(matrix: Array, first: int, stop: int, weights: Array, length: int, out: Array) -> None:
    """out = Σ weights[k] × matrix[k], over the rows from `first` to before `stop`."""
    for j in range(0, length, PANEL):
        sums = spread_panel(0.0)
        for k in range(first, stop):
            sums = fma(weights[k], load_panel(matrix, (k, j)), sums)
        store(out, j, sums)


@helper
def factorise(hessian: Array, size: int, factor: Array, inverse: Array) -> bool:
    """Fill the lower triangle L of `factor`, with LᵀL = `hessian`, and `inverse` with L⁻ᵀ. False if it is not definite.

    Only the lower triangle of `hessian` counts. The last variable is eliminated first, as in a Riccati recursion.
    """
    for i in range(size - 1, -1, -1):
        own = i - i % PANEL
        scale = 0.0
        for j in range(own, -1, -PANEL):
            sums = spread_panel(0.0)
            for k in range(i + 1, size):
                sums = fma(factor[k, i], load_panel(factor, (k, j)), sums)
            row = load_panel(hessian, (i, j)) - sums
            if j == own:
                store(factor, (i, j), row)
                if not 0 < factor[i, i] < math.inf:
                    return False
                scale = 1 / math.sqrt(factor[i, i])
            store(factor, (i, j), scale * row)
        store(factor, (i, i + 1), spread_panel(0.0), own + PANEL - i - 1)
        for j in range(own, size, PANEL):
            sums = spread_panel(0.0)
            for k in range(i + 1, min(size, j + PANEL)):
                sums = fma(factor[k, i], load_panel(inverse, (k, j)), sums)
            store(inverse, (i, j), -scale * sums)
        inverse[i, i] = scale
    return True
