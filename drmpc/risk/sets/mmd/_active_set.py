"""The solver of the finite kernel moment problem.

    maximise lᵀα   subject to   αᵀKα − 2 bᵀα + c ≤ ε²,   α in the simplex

On a fixed set of atoms the optimum minimises ½ αᵀKα − αᵀ(b + t l) for the t that meets ε, and both are in
closed form. The method steps towards that point, drops an atom whose weight reaches zero, and adds the
candidates with the best reduced costs. While the atoms cannot reach the ball t is 0, which makes it Wolfe's
minimum-norm method. The dual function is f = (Σ α_i φ(z_i) − μ̂) / t.

The atoms' block of K + c 11ᵀ is kept as its Cholesky factor L. Adding c 11ᵀ changes nothing on the simplex, and
keeps the matrix definite when the far atom has norm 0. `solved` holds L⁻¹1, L⁻¹b and L⁻¹l.

Candidate number N, one past the last, is the far atom: mass spread thinly where the kernel sees no sample.
"""

import math
from typing import NamedTuple

import numpy as np

from drmpc._shared.jit import helper, helper_allocating, jit
from drmpc._shared.types import Array, Indices
from drmpc.risk.kernels._evaluate import dot, fill_row

# Lets nearly equal points enter. It overstates the distance, so answers stay inside the ball.
_RIDGE = 2e-14
_LARGEST_STEP = 1e9  # Caps t when the ball does not bind. Losses have a range of about 1.
_EQUAL_LOSSES = 1e-22  # A smaller squared spread of the atoms' losses is round-off.
_COST_ROUNDING = 1e-15  # Of a reduced cost, as a share of c
_BARRED_LOSS = -1e3  # Stands for −inf, whose product with t = 0 would be NaN.
# An atom can enter and leave several times. These limits stop a cycle that round-off may cause.
_TURNS_PER_ATOM = 30
_SPARE_TURNS = 200
# Finding the costs of all candidates takes far longer than entering one. So for every so many atoms, one more enters.
_ATOMS_PER_ENTRY = 64

# The rows of `solved`: three right-hand sides, then work space for rotations
_ONES, _EMBEDDING, _LOSS, _COSINE, _SINE = range(5)
_SIDES = 3
_ROWS = 5


class Candidates(NamedTuple):
    """The program's data. Row j of K is rows[start[j]:][:N]. Where start[j] < 0 it is made on demand."""

    rows: Array
    start: Indices
    columns: Array  # (d, N)
    embedding: Array  # b, (N + 1,)
    loss: Array  # l, (N + 1,); −inf bars a candidate
    sample_norm: float  # c
    far_norm: float  # The far atom's entry of K


@helper
def combine_rows(rows: Array, start: Indices, atoms: Indices, weights: Array, size: int, out: Array) -> None:
    """Add Σ weights[i] · (row atoms[i] of K) to `out`."""
    count = len(start)
    for i in range(size):
        if atoms[i] < count:
            weight = weights[i]
            row = rows[start[atoms[i]] :]
            for j in range(count):
                out[j] += weight * row[j]


@helper
def _extend_sides(data: Candidates, atom: int, place: int, factor: Array, solved: Array) -> None:
    """One step of forward substitution, for the `atom` whose row of the factor is number `place`."""
    line = factor[place]
    solved[_ONES, place] = 1.0
    solved[_EMBEDDING, place] = data.embedding[atom]
    solved[_LOSS, place] = data.loss[atom]
    for side in range(_SIDES):
        solved[side, place] = (solved[side, place] - dot(line, solved[side], place)) / line[place]


@helper
def _append(data: Candidates, atoms: Indices, size: int, factor: Array, solved: Array) -> float:
    """Extend the Cholesky factor of K + c 11ᵀ by atoms[size]. Returns its pivot as a share of its diagonal."""
    new = atoms[size]
    far = len(data.start)
    line = factor[size]
    diagonal = data.sample_norm + (data.far_norm if new == far else data.rows[data.start[new] + new])
    for i in range(size):
        entry = 0.0 if new == far or atoms[i] == far else data.rows[data.start[new] + atoms[i]]
        line[i] = (entry + data.sample_norm - dot(factor[i], line, i)) / factor[i, i]
    pivot = max(diagonal - dot(line, line, size), 0.0) + _RIDGE * diagonal
    line[size] = math.sqrt(pivot)
    _extend_sides(data, new, size, factor, solved)
    return pivot / diagonal


@helper
def _remove(leaving: int, atoms: Indices, weights: Array, size: int, factor: Array, solved: Array) -> None:
    """Delete an atom, and restore the factor by Givens rotations."""
    cosine = solved[_COSINE]
    sine = solved[_SINE]
    for i in range(leaving, size - 1 + _SIDES):
        # The three solved right-hand sides turn as further rows of the factor would.
        inside = i < size - 1
        source = factor[i + 1] if inside else solved[i - size + 1]
        target = factor[i] if inside else source
        for j in range(leaving):
            target[j] = source[j]
        carried = source[leaving]
        for j in range(leaving, min(i, size - 1)):
            following = source[j + 1]
            target[j] = cosine[j] * carried + sine[j] * following
            carried = cosine[j] * following - sine[j] * carried
        if inside:
            length = math.sqrt(carried * carried + source[i + 1] * source[i + 1])
            cosine[i] = carried / length
            sine[i] = source[i + 1] / length
            target[i] = length
            atoms[i] = atoms[i + 1]
            weights[i] = weights[i + 1]


@helper
def _aim(norm: float, radius: float, size: int, factor: Array, solved: Array, target: Array) -> float:
    """Set `target` to the best weights on the atoms, of either sign. Returns t.

    In the coordinates Lᵀα the distance is Euclidean. The optimum is the point nearest to the centre whose
    weights add up to 1, plus t times the part of the loss that is orthogonal to that constraint.
    """
    ones = solved[_ONES]
    embedding = solved[_EMBEDDING]
    loss = solved[_LOSS]
    total = dot(ones, ones, size)
    shift = (1 - dot(ones, embedding, size)) / total
    mean_loss = dot(ones, loss, size) / total
    nearest = shift * shift * total - dot(embedding, embedding, size)  # Least squared distance; c cancels.
    gain = 0.0
    for i in range(size):
        target[i] = loss[i] - mean_loss * ones[i]
        gain += target[i] * target[i]
    room = radius * radius - nearest
    step = min(math.sqrt(room / gain), _LARGEST_STEP * norm) if room > 0 else 0.0
    slope = step if gain * norm > _EQUAL_LOSSES else 0.0
    for i in range(size):
        target[i] = embedding[i] + shift * ones[i] + slope * target[i]
    for i in range(size - 1, -1, -1):  # Back substitution with Lᵀ
        line = factor[i]
        value = target[i] / line[i]
        target[i] = value
        for j in range(i):
            target[j] -= value * line[j]
    return step


@helper
def _first_to_vanish(weights: Array, target: Array, size: int) -> int:
    """Move `weights` towards `target` until one is 0. Returns its place, or −1 on arrival."""
    share = 1.0
    leaving = -1
    for i in range(size):
        if target[i] < 0 and weights[i] <= share * (weights[i] - target[i]):
            share = weights[i] / (weights[i] - target[i])
            leaving = i
    for i in range(size):
        weights[i] = max(weights[i] + share * (target[i] - weights[i]), 0.0)
    return leaving


@helper_allocating
def _make_row(data: Candidates, table: Array, candidate: int, place: int, work: Array) -> None:
    """Compute the candidate's row of K, and keep it as row number `place` of `data.rows`."""
    point = np.empty(len(data.columns))
    for axis in range(len(point)):
        point[axis] = data.columns[axis, candidate]
    data.start[candidate] = place * len(data.start)
    fill_row(table, point, data.columns, data.rows[data.start[candidate] :], work)


@helper
def _entering(
    data: Candidates,
    atoms: Indices,
    weights: Array,
    size: int,
    step: float,
    tolerance: float,
    barrier: Array,
    cost: Array,
    most: int,
) -> int:
    """Put the candidates with the least costs Kα − b − t l after the atoms, `most` at most, and count them.

    None is taken unless its cost is under the atoms' by t · `tolerance`.
    """
    far = len(data.start)
    for j in range(far + 1):
        cost[j] = -data.embedding[j] - step * max(data.loss[j], _BARRED_LOSS)
    combine_rows(data.rows, data.start, atoms, weights, size, cost)
    level = 0.0
    for i in range(size):
        if atoms[i] == far:
            cost[far] += weights[i] * data.far_norm
        level += weights[i] * cost[atoms[i]]
    enough = level - max(tolerance * step, _COST_ROUNDING * data.sample_norm)
    for entered in range(most):
        best = -1
        least = enough
        for j in range(far + 1):
            if cost[j] + barrier[j] < least:
                best = j
                least = cost[j]
        if best < 0:
            return entered
        atoms[size + entered] = best
        cost[best] = np.inf
    return most


@helper_allocating
def optimise(
    data: Candidates,
    table: Array | None,
    radius: float,
    tolerance: float,
    atoms: Indices,
    weights: Array,
    seeds: int,
    novelty: float,
    factor: Array,
    factored: int,
) -> tuple[int, float]:
    """Optimise in place, from the first `seeds` atoms and weights, until the gap is under `tolerance`.

    A seed is skipped unless the share `novelty` of its feature is new. The length of `atoms` limits their
    number. Returns that number and t. Callers check the answer: nothing here is taken on trust.

    `factor` is square, of that length. It may hold L for the first `factored` seeds, which are not all of them.
    `table` is the kernel's, for rows that are made on demand. With None, no code for that is compiled.
    """
    count = len(data.start)
    capacity = len(atoms)
    solved = np.empty((_ROWS, capacity))
    target = np.empty(capacity)
    cost = np.empty(count + 1)
    barrier = np.zeros(count + 1)  # inf for a candidate that may not enter: an atom, or a barred one
    rows_made = 0
    for j in range(count + 1):
        if data.loss[j] == -np.inf:
            barrier[j] = np.inf
        if j < count and data.start[j] >= 0:
            rows_made += 1

    total = 0.0
    for i in range(factored):
        _extend_sides(data, atoms[i], i, factor, solved)
        total += weights[i]
        barrier[atoms[i]] = np.inf

    size = factored
    step = 0.0
    entering = 0
    waiting = 0
    for turn in range(factored, seeds + _TURNS_PER_ATOM * capacity + _SPARE_TURNS):
        seeding = turn < seeds
        new = atoms[turn] if seeding else atoms[size]
        if table is not None and new < count and data.start[new] < 0:
            _make_row(data, table, new, rows_made, cost)
            rows_made += 1
        atoms[size] = new
        weights[size] = weights[turn] if seeding else 0.0
        if _append(data, atoms, size, factor, solved) > novelty or not seeding:
            total += weights[size]
            barrier[new] = np.inf
            size += 1
        waiting -= 1
        if turn < seeds - 1 or waiting > 0:
            continue
        for i in range(size):
            weights[i] /= total
        total = 1.0

        older = size - entering
        while True:
            step = _aim(data.sample_norm, radius, size, factor, solved, target)
            leaving = _first_to_vanish(weights, target, size)
            if leaving < 0:
                break
            # One that enters alone and leaves at once came by rounding, and stays barred.
            if atoms[leaving] != new or entering != 1:
                barrier[atoms[leaving]] = 0.0
            _remove(leaving, atoms, weights, size, factor, solved)
            size -= 1
            older -= leaving < older

        # If all that entered have left again, rounding decides, and they are tried one at a time.
        most = 1 if entering and size == older else 1 + size // _ATOMS_PER_ENTRY
        entering = _entering(
            data, atoms, weights, size, step, tolerance, barrier, cost, min(most, capacity - size)
        )
        if entering == 0:
            break
        waiting = entering
    return size, step


solve = jit(optimise)  # For Python to call
