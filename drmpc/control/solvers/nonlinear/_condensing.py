"""Eliminates the states from the linearised scenario program, without storing any sensitivity matrix.

The decision d is (block × nu,). A node's input changes by its block's part of d, plus its step's gain × the change
of its state. `centring` is (H, count): that weighted mean of the states' changes is taken off first, as in `blocking`.
It is empty if no step has one.
"""

import numpy as np
from numpy import uintp

from drmpc._shared.jit import jit, jit_sums
from drmpc._shared.types import Array, Indices
from drmpc.control.solvers._node_loops import accumulate


@jit
def forward(
    values: Array,
    dynamics: Indices,
    gains: Array,
    blocks: Indices,
    centring: Array,
    point: Array,
    d: Array,
    count: int,
    first: int,
    change: Array,
    moves: Array,
) -> None:
    """Fill `change` (m, node) from step `first` on. Gaps are closed too unless `point` is empty.

    `moves` (H × nu,) gets the part of each input's change that all scenarios share.
    """
    nu = gains.shape[1]
    nodes = change.shape[1]
    n = len(change) - nu
    lanes = uintp(count)
    for i in range(len(change)):
        for node in range(uintp(first * count), uintp(nodes)):
            change[uintp(i), node] = 0.0
    for i in range(n if len(point) else 0):
        for node in range(uintp(nodes - count)):
            change[uintp(i), node + lanes] = values[uintp(i), node] - point[uintp(i), node + lanes]
    for step in range(first, nodes // count - 1):
        at = uintp(step * count)
        for c in range(nu):
            row = uintp(n + c)
            planned = d[blocks[step] * nu + c]
            for j in range(gains.shape[2] if len(centring) else 0):
                for s in range(lanes):
                    planned -= gains[step, c, j] * centring[step, s] * change[uintp(j), at + s]
            moves[step * nu + c] = planned
            for s in range(lanes):
                change[row, at + s] = planned
            for j in range(gains.shape[2]):
                factor = gains[step, c, j]
                for s in range(lanes):
                    change[row, at + s] += factor * change[uintp(j), at + s]
        start = step * count
        accumulate(values, dynamics, start, change, start, change, start + count, count)


@jit
def backward(
    values: Array,
    dynamics_t: Indices,
    gains: Array,
    blocks: Indices,
    centring: Array,
    count: int,
    first: int,
    seed: Array,
    gradient: Array,
) -> None:
    """Turn the nodes' gradients in `seed` into costates, and fill `gradient` by d, from step `first` on."""
    nu = gains.shape[1]
    n = len(seed) - nu
    lanes = uintp(count)
    for i in range(blocks[first] * nu, len(gradient)):
        gradient[i] = 0.0
    for step in range(seed.shape[1] // count - 2, first - 1, -1):
        start = step * count
        accumulate(values, dynamics_t, start, seed, start + count, seed, start, count)
        at = uintp(start)
        for c in range(nu):
            row = uintp(n + c)
            total = 0.0
            for s in range(lanes):
                total += seed[row, at + s]
            gradient[blocks[step] * nu + c] += total
            for j in range(gains.shape[2]):
                factor = gains[step, c, j]
                for s in range(lanes):
                    seed[uintp(j), at + s] += factor * seed[row, at + s]
                for s in range(uintp(count if len(centring) else 0)):
                    seed[uintp(j), at + s] -= factor * centring[step, s] * total


@jit_sums
def condense(
    values: Array,
    dynamics: Indices,
    dynamics_t: Indices,
    gains: Array,
    blocks: Indices,
    centring: Array,
    entries: Array,
    pattern: Indices,
    count: int,
    change: Array,
    seed: Array,
    hessian: Array,
    moves: Array,
) -> None:
    """Fill the Hessian by d, one column at a time, from the nodes' Hessians. `change` and `seed` are scratch.

    The zeroed `moves` gets a row for each entry of d: what `forward` gives for a unit of it.
    """
    size = len(hessian)
    nodes = seed.shape[1]
    no_gaps = values[:0]
    for column in range(size - 1, -1, -1):
        first = np.searchsorted(blocks, column // gains.shape[1])
        d = hessian[column]
        start = first * count
        for i in range(size):
            d[i] = 1.0 if i == column else 0.0
        forward(values, dynamics, gains, blocks, centring, no_gaps, d, count, first, change, moves[column])
        for i in range(len(seed)):
            for node in range(uintp(start), uintp(nodes)):
                seed[uintp(i), node] = 0.0
        accumulate(entries, pattern, start, change, start, seed, start, nodes - start)
        backward(values, dynamics_t, gains, blocks, centring, count, first, seed, d)
        for i in range(column + 1, size):
            hessian[i, column] = d[i]


@jit_sums
def screen(
    values: Array,
    slopes: Indices,
    present: Array,
    change: Array,
    count: int,
    rows: Array,
    worst: Array,
    keys: Indices,
) -> None:
    """Fill `rows` with the linearised rows, and `worst` and `keys` with the largest of each group."""
    nodes = rows.shape[1]
    for row in range(len(rows)):
        for node in range(nodes):
            rows[row, node] = present[row, node]
    for index in range(len(slopes)):
        entry = slopes[index, 0]
        row = slopes[index, 1]
        j = slopes[index, 2]
        for node in range(nodes):
            rows[row, node] += values[entry, node] * change[j, node]
    flat = rows.reshape(-1)
    for group in range(len(worst)):
        key = group * count
        largest = flat[key]
        for other in range(key + 1, key + count):
            if flat[uintp(other)] > largest:
                key = other
                largest = flat[uintp(other)]
        worst[group] = largest
        keys[group] = key


@jit_sums
def row_gradients(
    values: Array,
    dynamics: Indices,
    slopes: Indices,
    gains: Array,
    count: int,
    keys: Indices,
    m: int,
    out: Array,
) -> None:
    """Fill the zeroed `out` (key, H × nu), by `forward`'s moves, in one backward pass along each key's scenario."""
    nu = gains.shape[1]
    nodes = values.shape[1]
    here = np.empty(m)
    later = np.empty(m)
    for index in range(len(keys)):
        row = keys[index] // nodes
        last = keys[index] % nodes
        for node in range(last, -1, -count):
            for j in range(m):
                later[j] = here[j]
                here[j] = 0.0
            if node == last:
                for e in range(len(slopes)):
                    if slopes[e, 1] == row:
                        here[slopes[e, 2]] = values[slopes[e, 0], node]
            else:
                for e in range(len(dynamics)):
                    here[dynamics[e, 2]] += values[dynamics[e, 0], node] * later[dynamics[e, 1]]
            step = node // count
            for c in range(nu if node < nodes - count else 0):
                out[index, step * nu + c] = here[m - nu + c]
                for j in range(gains.shape[2]):
                    here[j] += gains[step, c, j] * here[m - nu + c]
