"""The Riccati recursion of `_riccati` for many states: one scenario at a time, in dense blocks that BLAS multiplies.

Arrays are (node, ...). With F the dynamics' Jacobian, P the next node's cost-to-go and H this node's Hessian,

    M = H + Fᵀ P F,    Rᵀ R = M_uu,    Y = R⁻ᵀ M_ux,    cost-to-go = M_xx - Yᵀ Y.

`transposed` holds Fᵀ, and `factors` the rows (Y, R). Where blocks hold inputs, F also passes the input on, and the
cost-to-go is of all of w. Its input rows are 0 unless the step `continues` a block.
"""

import math

import numpy as np
from numpy import uintp

from drmpc._shared.jit import jit, jit_inline
from drmpc._shared.types import Array, Indices, Mask


@jit_inline
def _subtract(target: Array, factor: float, source: Array, start: int, stop: int) -> None:
    for i in range(uintp(start), uintp(stop)):
        target[i] -= factor * source[i]


@jit_inline
def _add_block(target: Array, source: Array, first_row: int, first_column: int) -> None:
    """target += the block of `source` that begins there."""
    for i in range(target.shape[0]):
        for j in range(uintp(target.shape[1])):
            target[i, j] += source[first_row + i, uintp(first_column) + j]


@jit
def _eliminate(rows: Array, floor: Array) -> int:
    """Turn (M_ux, M_uu) into (Y, R). Each pivot is at least `floor`. Return how many were negative, and so flipped."""
    nu, m = rows.shape
    n = m - nu
    column = np.empty(nu)
    earlier = np.empty(m)
    flipped = 0
    for j in range(nu):
        row = rows[j]
        if j:
            for i in range(j):
                column[i] = rows[i, n + j]
            np.dot(column[:j], rows[:j], earlier)
            _subtract(row, 1.0, earlier, 0, m)
        pivot = row[n + j]
        flipped += pivot < -floor[n + j]
        root = math.sqrt(abs(pivot) + floor[n + j])
        inverse = 1.0 / root
        for i in range(uintp(m)):
            row[i] *= inverse
        row[n : n + j] = 0.0
        row[n + j] = root
    return flipped


@jit
def factorise(
    transposed: Array,
    places: Indices,
    hessian: Array,
    wide_rows: Array,
    continues: Mask,
    floor: Array,
    count: int,
    cost_to_go: Array,
    factors: Array,
) -> int:
    """Fill `cost_to_go` and `factors`, last step first. Return the number of flipped pivots.

    M is kept flat, as M_xx and then the inputs' rows. H is the sum of `hessian` (node, entry) at these `places`, and
    Cᵀ C for the `wide_rows` C. The first step's states are given, and `factors[0]` is for the input that is shared.
    """
    nodes, nu, m = factors.shape
    n = m - nu
    carried = cost_to_go.shape[1]
    matrix = np.empty(n * n + nu * m)
    of_states = matrix[: n * n].reshape(n, n)
    of_inputs = matrix[n * n :].reshape(nu, m)
    product = np.empty((m, carried))
    coupling = np.empty((nu, n))
    wide_square = np.empty((m, m))
    coupling_square = np.empty((n, n))
    flipped = 0
    factors[0] = 0.0
    for node in range(nodes - 1, -1, -1):
        is_last = node >= nodes - count
        if is_last:
            matrix[:] = 0.0
        else:
            np.dot(transposed[node], cost_to_go[node + count], product)
            np.dot(product[:n], transposed[node, :n].T, of_states)
            np.dot(product[n:], transposed[node].T, of_inputs)
        for index in range(len(places)):
            matrix[uintp(places[index])] += hessian[node, index]
        if wide_rows.shape[1]:
            np.dot(wide_rows[node].T, wide_rows[node], wide_square)
            _add_block(of_states, wide_square, 0, 0)
            _add_block(of_inputs, wide_square, n, 0)
        if node < count:
            _add_block(factors[0], of_inputs, 0, 0)
            continue
        ahead = cost_to_go[node]
        if continues[node // count]:
            for j in range(nu):
                for i in range(n + j + 1):
                    ahead[n + j, i] = of_inputs[j, i]
                    ahead[i, n + j] = of_inputs[j, i]
        elif not is_last:
            flipped += _eliminate(of_inputs, floor)
            for j in range(nu):
                for i in range(uintp(m)):
                    factors[node, j, i] = of_inputs[j, i]
                for i in range(uintp(n)):
                    coupling[j, i] = of_inputs[j, i]
            np.dot(coupling.T, coupling, coupling_square)
            _subtract(matrix, 1.0, coupling_square.reshape(-1), 0, n * n)
        # An unstable plant would amplify any asymmetry from step to step.
        for i in range(uintp(n)):
            for j in range(uintp(n)):
                ahead[i, j] = 0.5 * (of_states[i, j] + of_states[j, i])
    return flipped + _eliminate(factors[0], floor)


@jit_inline
def _solve_transposed(rows: Array, vector: Array) -> None:
    """The inputs' part of `vector` becomes y = R⁻ᵀ of it, and the states' part loses Yᵀ y."""
    nu, m = rows.shape
    n = m - nu
    for j in range(nu):
        vector[n + j] /= rows[j, n + j]
        _subtract(vector, vector[n + j], rows[j], n + j + 1, m)
        _subtract(vector, vector[n + j], rows[j], 0, n)


@jit_inline
def _solve_inputs(rows: Array, y: Array, change: Array) -> None:
    """Fill the zeroed inputs of `change` with -R⁻¹ (y + Y × its states)."""
    nu, m = rows.shape
    n = m - nu
    known = np.dot(rows, change)
    for j in range(nu - 1, -1, -1):
        total = y[n + j] + known[j]
        for i in range(n + j + 1, m):
            total += rows[j, i] * change[i]
        change[n + j] = -total / rows[j, n + j]


@jit
def substitute(
    transposed: Array,
    cost_to_go: Array,
    factors: Array,
    continues: Mask,
    gaps: Array,
    count: int,
    gradient: Array,
    change: Array,
) -> None:
    """Fill the zeroed `change` with the Newton step. `gradient` becomes the cost-to-go's.

    The `gaps` have a 0 for each input that F passes on.
    """
    nodes, nu, m = factors.shape
    n = m - nu
    carried = cost_to_go.shape[1]
    ahead = np.empty(carried)
    pulled = np.empty(m)
    for node in range(nodes - count - 1, -1, -1):
        later = node + count
        np.dot(cost_to_go[later], gaps[node], ahead)
        _subtract(ahead, -1.0, gradient[later], 0, m if continues[later // count] else n)
        np.dot(transposed[node], ahead, pulled)
        _subtract(gradient[node], -1.0, pulled, 0, m)
        if 0 < node < count:
            _subtract(gradient[0], -1.0, gradient[node], n, m)
        elif not continues[node // count]:
            _solve_transposed(factors[node], gradient[node])
    for node in range(nodes - count):
        if 0 < node < count:
            _subtract(change[node], -1.0, change[0], n, m)
        elif not continues[node // count]:
            _solve_inputs(factors[node], gradient[node], change[node])
        later = node + count
        np.dot(change[node], transposed[node], ahead)
        for i in range(m if continues[later // count] else n):
            change[later, i] = ahead[i] + gaps[node, i]
