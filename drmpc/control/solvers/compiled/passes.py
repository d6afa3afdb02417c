"""Passes through the linearised scenarios, which eliminate the states without storing any sensitivity.

The decision d is (block × nu,). A node's input changes by its block's part of d, plus its step's gain × the change
of its state. Where an input is held, the scenarios' mean change is taken off first, as in `blocking`.
"""

import math

from drmpc._shared.jit import helper, jit_bare
from drmpc._shared.lanes import LANES, fma, larger, largest, load, spread, store, total
from drmpc._shared.types import Array, Indices
from drmpc.control.solvers.compiled.nodes import Nodes, Point, Proposal
from drmpc.control.solvers.compiled.sparse import Sparse, add_product, add_step_product
from drmpc.control.solvers.compiled.trajectories import is_held, mean_at


@helper
def forward(nodes: Nodes, origin: Point, d: Array, closes_gaps: bool, first: int, change: Array) -> None:
    """Fill `change` (m, node) from step `first` on."""
    scenarios = nodes.scenarios
    count = scenarios.count
    gains = scenarios.gains
    values = origin.values
    dynamics = nodes.dynamics
    n = nodes.n
    nu = nodes.m - n
    here = nodes.two_steps[0]
    later = nodes.two_steps[1]
    for s in range(0, count, LANES):
        for i in range(nodes.m):
            store(here, (i, s), spread(0.0))
            store(change, (i, (first if i < n else scenarios.horizon) * count + s), spread(0.0), count - s)
    for step in range(first, scenarios.horizon):
        for c in range(nu):
            planned = d[scenarios.block_of_step[step] * nu + c]
            for j in range(gains.shape[2] if gains.shape[2] and is_held(scenarios, step) else 0):
                planned -= gains[step, c, j] * mean_at(here, j, 0, scenarios.weights)
            for s in range(0, count, LANES):
                sums = spread(planned)
                for j in range(gains.shape[2]):
                    sums = fma(gains[step, c, j], load(here, (j, s)), sums)
                store(here, (n + c, s), sums)
                store(change, (n + c, step * count + s), sums, count - s)
        for s in range(0, count, LANES):
            at = step * count + s
            left = count - s
            for i in range(n):
                sums = spread(0.0)
                if closes_gaps:
                    sums = load(values, (i, at), left) - load(origin.point, (i, at + count), left)
                sums = add_step_product(sums, dynamics, i, values, at, here, s, left)
                store(later, (i, s), sums)
                store(change, (i, at + count), sums, left)
        here, later = later, here


@jit_bare
def backward(nodes: Nodes, values: Array, first: int, seed: Array, gradient: Array) -> None:
    """Turn the states' gradients in `seed` into costates, and fill `gradient` by d, from step `first` on."""
    scenarios = nodes.scenarios
    count = scenarios.count
    gains = scenarios.gains
    dynamics_t = nodes.dynamics_t
    n = nodes.n
    nu = nodes.m - n
    here = nodes.two_steps[0]
    later = nodes.two_steps[1]
    for j in range(scenarios.block_of_step[first] * nu, (len(scenarios.block_starts) - 1) * nu):
        gradient[j] = 0.0
    for s in range(0, count, LANES):
        for i in range(n):
            store(later, (i, s), load(seed, (i, scenarios.horizon * count + s), count - s))
    for step in range(scenarios.horizon - 1, first - 1, -1):
        for s in range(0, count, LANES):
            at = step * count + s
            left = count - s
            for i in range(nodes.m):
                store(
                    here,
                    (i, s),
                    add_step_product(load(seed, (i, at), left), dynamics_t, i, values, at, later, s, left),
                )
        for c in range(nu):
            sums = spread(0.0)
            for s in range(0, count, LANES):
                sums += load(here, (n + c, s))
            pull = total(sums)
            gradient[scenarios.block_of_step[step] * nu + c] += pull
            for s in range(0, count if gains.shape[2] else 0, LANES):
                centred = pull if is_held(scenarios, step) else 0.0
                own = fma(-centred, load(scenarios.weights, s, count - s), load(here, (n + c, s)))
                for j in range(gains.shape[2]):
                    store(here, (j, s), fma(gains[step, c, j], own, load(here, (j, s))))
        for s in range(0, count, LANES):
            for i in range(n):
                store(seed, (i, step * count + s), load(here, (i, s)), count - s)
        here, later = later, here


@helper
def bend(
    nodes: Nodes, step: Proposal, hessian: Sparse, entries: Array, weights: Array, first: int, seed: Array
) -> None:
    """Fill `seed` from step `first` on with each node's Hessian × the step's change, times its scenario's weight."""
    count = nodes.scenarios.count
    end = seed.shape[1]
    for i in range(nodes.m):
        for at in range(first * count, end, LANES):
            store(
                seed,
                (i, at),
                add_product(spread(0.0), hessian, i, entries, at, step.change, at, end - at),
                end - at,
            )
        for node in range(first * count, end if nodes.has_mixtures else 0):
            seed[i, node] *= weights[node % count]


@helper
def fill_rows(nodes: Nodes, step: Proposal, rows: Array) -> None:
    """Fill `rows` (row, node) with the linearised rows after the step's change, with their shift and room."""
    values = step.origin.values
    end = rows.shape[1]
    for row in range(len(rows)):
        for at in range(0, end, LANES):
            left = end - at
            present = load(values, (nodes.n + row, at), left) + load(nodes.shift, (row, at), left)
            sums = larger(present, spread(-math.inf)) + step.room[row]  # That drops NaN.
            store(
                rows, (row, at), add_product(sums, nodes.rows, row, values, at, step.change, at, left), left
            )


@helper
def find_worst(rows: Array, count: int, least: Array, values: Array, keys: Indices) -> None:
    """Fill each group's largest value, and its key where that value is at or above the row's `least`."""
    steps = rows.shape[1] // count
    tail = count - LANES
    for row in range(len(rows)):
        for step in range(steps):
            first = step * count
            worst = rows[row, first]
            if tail >= 0:
                most = load(rows, (row, first + tail))
                for s in range(0, tail, LANES):
                    most = larger(load(rows, (row, first + s)), most)
                worst = largest(most)
            for s in range(1, count if tail < 0 else 0):
                worst = max(worst, rows[row, first + s])
            member = 0
            while worst >= least[row] and member < count - 1 and rows[row, first + member] != worst:
                member += 1
            values[row * steps + step] = worst
            keys[row * steps + step] = row * rows.shape[1] + first + member


@helper
def fill_row_gradients(
    nodes: Nodes, values: Array, keys: Indices, first: int, stop: int, scratch: Array, out: Array
) -> None:
    """Fill these rows of `out` with the gradients by d of the rows that have these `keys`, where no gain is centred.

    Rows of one scenario share a backward pass, each in a lane. `scratch` is (2 m + 1, LANES).
    """
    scenarios = nodes.scenarios
    count = scenarios.count
    gains = scenarios.gains
    m = nodes.m
    nu = m - nodes.n
    end = values.shape[1]
    places = scratch[2 * m]
    for index in range(first, stop):
        for j in range(0, out.shape[1], LANES):
            store(out, (index, j), spread(0.0))
        out[index, -1] = 1.0  # In the padding: it is still to do.
    for index in range(first, stop):
        if not out[index, -1]:
            continue
        lanes = 0
        last = 0
        for other in range(index, stop):
            if lanes < LANES and out[other, -1] and (keys[other] - keys[index]) % count == 0:
                out[other, -1] = 0.0
                places[lanes] = other
                lanes += 1
                last = max(last, keys[other] % end)
        here = 0
        for node in range(last, -1, -count):
            later = here
            here = m - later
            matrix = nodes.dynamics_t
            for i in range(m):
                sums = spread(0.0)
                for e in range(matrix.starts[i], matrix.starts[i + 1] if node < last else matrix.starts[i]):
                    source = load(scratch, (later + int(matrix.columns[e]), 0))
                    sums = fma(values[matrix.entries[e], node], source, sums)
                store(scratch, (here + i, 0), sums)
            for lane in range(lanes):
                key = keys[int(places[lane])]
                if key % end == node:
                    for e in range(nodes.rows.starts[key // end], nodes.rows.starts[key // end + 1]):
                        scratch[here + int(nodes.rows.columns[e]), lane] = values[nodes.rows.entries[e], node]
            step = node // count
            for c in range(nu if step < scenarios.horizon else 0):
                for lane in range(lanes):
                    out[int(places[lane]), scenarios.block_of_step[step] * nu + c] += scratch[
                        here + m - nu + c, lane
                    ]
                pull = load(scratch, (here + m - nu + c, 0))
                for j in range(gains.shape[2]):
                    store(scratch, (here + j, 0), fma(gains[step, c, j], pull, load(scratch, (here + j, 0))))
