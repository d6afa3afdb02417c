"""Newton steps for scenarios that share only their first input: one Riccati recursion each, side by side.

`factors` is (m × m, node), with entry (i, j), j <= i, of a node's matrix in row i × m + j.

At a step that `continues` a block, the input is that of the step before. It is not eliminated there, but stays in
the cost-to-go like a state, until the block's first step is reached.
"""

import numpy as np
from numpy import uintp

from drmpc._shared.jit import jit, jit_sums
from drmpc._shared.types import Array, Indices, Mask
from drmpc.control.solvers._node_loops import accumulate

_SLACK, _MULTIPLIER, _EXCESS, _SPARE = range(4)  # The rows of `state` and of `direction`; see `tree_qp`.
# Without this cap on a row's stiffness, the recursion would lose every digit as the slack vanishes.
_LEAST_SOFTNESS = 1e-11


@jit
def _share(array: Array, row: int, count: int) -> None:
    """Give every scenario's first node the sum over all of them."""
    total = 0.0
    for s in range(count):
        total += array[row, s]
    for s in range(count):
        array[row, s] = total


@jit
def _take_over(array: Array, row: int, start: int, count: int) -> None:
    """Add the next step's nodes to those from `start`."""
    for node in range(start, start + count):
        array[row, node] += array[row, node + count]


@jit_sums
def factorise(
    values: Array,
    pairs: Indices,
    stiffness: Array,
    left: Indices,
    right: Indices,
    across: Indices,
    continues: Mask,
    floor: Array,
    count: int,
    product: Array,
    factors: Array,
) -> int:
    """Add the rows' barrier to the Hessians in `factors`, and eliminate the inputs, last step first.

    What remains in the states' block is the cost-to-go. The inputs' rows hold LDLᵀ with inverted pivots, each
    at least `floor`. A negative pivot is flipped, and their number is returned.
    """
    m = len(floor)
    nodes = uintp(factors.shape[1])
    lanes = uintp(count)
    n = len(product) // m
    flipped = 0
    for index in range(len(pairs)):
        target = uintp(pairs[index, 0])
        row = uintp(pairs[index, 1])
        a = uintp(pairs[index, 2])
        b = uintp(pairs[index, 3])
        for node in range(nodes):
            factors[target, node] += stiffness[row, node] * values[a, node] * values[b, node]
    for start in range(factors.shape[1] - 2 * count, -1, -count):
        for i in range(len(product)):
            for s in range(lanes):
                product[uintp(i), s] = 0.0
        accumulate(values, left, start, factors, start + count, product, 0, count)
        accumulate(values, right, start, product, 0, factors, start, count)
        if continues[start // count + 1]:
            accumulate(values, across, start, factors, start + count, factors, start, count)
            for j in range(n, m):
                for i in range(n, j + 1):
                    _take_over(factors, j * m + i, start, count)
        if continues[start // count]:
            continue
        for j in range(n, m if start == 0 else 0):
            for i in range(n, j + 1):
                _share(factors, j * m + i, count)
        at = uintp(start)
        for j in range(m - 1, n - 1, -1):
            pivot = uintp(j * m + j)
            least = floor[j]
            for s in range(lanes):
                flipped += factors[pivot, at + s] < -least
                factors[pivot, at + s] = 1.0 / (abs(factors[pivot, at + s]) + least)
            for i in range(j - 1, -1, -1):
                ji = uintp(j * m + i)
                for s in range(lanes):
                    product[0, s] = factors[ji, at + s] * factors[pivot, at + s]
                for k in range(i + 1):
                    ik = uintp(i * m + k)
                    jk = uintp(j * m + k)
                    for s in range(lanes):
                        factors[ik, at + s] -= product[0, s] * factors[jk, at + s]
                for s in range(lanes):
                    factors[ji, at + s] = product[0, s]
    return flipped


@jit_sums
def substitute(
    values: Array,
    dynamics: Indices,
    dynamics_t: Indices,
    factors: Array,
    cost_to_go: Indices,
    lower: Indices,
    lower_t: Indices,
    coupling: Indices,
    continues: Mask,
    gaps: Array,
    count: int,
    gradient: Array,
    change: Array,
) -> None:
    """Fill the zeroed `change` with the Newton step. `gradient` becomes the cost-to-go's."""
    m = len(change)
    n = len(gaps)
    nodes = change.shape[1]
    lanes = uintp(count)
    ahead = np.zeros((n, nodes))
    accumulate(factors, cost_to_go, count, gaps, 0, ahead, count, nodes - count)
    for start in range(nodes - 2 * count, -1, -count):
        at = uintp(start + count)
        for i in range(n):
            for s in range(lanes):
                ahead[uintp(i), at + s] += gradient[uintp(i), at + s]
        accumulate(values, dynamics_t, start, ahead, start + count, gradient, start, count)
        if continues[start // count + 1]:
            accumulate(factors, coupling, start + count, gaps, start, gradient, start, count)
            for j in range(n, m):
                _take_over(gradient, j, start, count)
        for j in range(n, m if start == 0 else 0):
            _share(gradient, j, count)
        if not continues[start // count]:
            _subtract(factors, lower_t, start, gradient, count)
    for j in range(n, m):
        for node in range(uintp(nodes - count)):
            change[uintp(j), node] = -gradient[uintp(j), node] * factors[uintp(j * m + j), node]
    for i in range(n):
        for node in range(uintp(nodes - count)):
            change[uintp(i), node + lanes] = gaps[uintp(i), node]
    for start in range(0, nodes - count, count):
        if continues[start // count]:
            for j in range(n, m):
                for node in range(start, start + count):
                    change[j, node] = change[j, node - count]
        else:
            _subtract(factors, lower, start, change, count)
        accumulate(values, dynamics, start, change, start, change, start + count, count)


@jit
def _subtract(factors: Array, pattern: Indices, start: int, vector: Array, count: int) -> None:
    """A triangular solve at one step, in the order of `pattern`."""
    at = uintp(start)
    for index in range(len(pattern)):
        entry = uintp(pattern[index, 0])
        i = uintp(pattern[index, 1])
        j = uintp(pattern[index, 2])
        for s in range(uintp(count)):
            vector[i, at + s] -= factors[entry, at + s] * vector[j, at + s]


@jit
def aim(
    state: Array,
    direction: Array,
    target: float,
    rows: Array,
    scale: Array,
    unit: float,
    stiffness: Array,
    force: Array,
) -> None:
    """Eliminate the rows' own variables, so that multiplier⁺ = force + stiffness × the change of the row.

    `direction` holds the predictor's step. It becomes the parts of the corrector's that do not depend on that
    change.
    """
    for i in range(len(rows)):
        slack = state[_SLACK, i]
        multiplier = state[_MULTIPLIER, i]
        excess = state[_EXCESS, i]
        spare = state[_SPARE, i]
        slack_step = (target - direction[_SLACK, i] * direction[_MULTIPLIER, i]) / multiplier - slack
        excess_step = (target + direction[_EXCESS, i] * direction[_MULTIPLIER, i]) / spare - excess
        direction[_SLACK, i] = slack_step
        direction[_EXCESS, i] = excess_step
        softness = _LEAST_SOFTNESS * scale[i] * scale[i] / (unit + multiplier * scale[i])
        stiffness[i] = 1.0 / (slack / multiplier + excess / spare + softness)
        direction[_MULTIPLIER, i] = stiffness[i] * (rows[i] + slack - excess + slack_step - excess_step)
        force[i] = multiplier + direction[_MULTIPLIER, i]


@jit_sums
def recover(
    state: Array, direction: Array, stiffness: Array, scratch: Array, moved: Array
) -> tuple[float, float, float, float]:
    """Complete `direction`, from how far the rows have `moved`.

    Return the step length to the boundary, and the complementarity as a quadratic in the length.
    """
    worst = 0.0
    constant = 0.0
    linear = 0.0
    square = 0.0
    for i in range(len(moved)):
        slack = state[_SLACK, i]
        multiplier = state[_MULTIPLIER, i]
        excess = state[_EXCESS, i]
        spare = state[_SPARE, i]
        multiplier_step = direction[_MULTIPLIER, i] + stiffness[i] * moved[i]
        slack_step = direction[_SLACK, i] - slack * multiplier_step / multiplier
        excess_step = direction[_EXCESS, i] + excess * multiplier_step / spare
        direction[_SLACK, i] = slack_step
        direction[_MULTIPLIER, i] = multiplier_step
        direction[_EXCESS, i] = excess_step
        direction[_SPARE, i] = -multiplier_step
        primal = max(-slack_step / slack, -excess_step / excess)
        dual = max(-multiplier_step / multiplier, multiplier_step / spare)
        scratch[i] = max(primal, dual)
        constant += slack * multiplier + excess * spare
        linear += slack_step * multiplier + excess_step * spare + multiplier_step * (slack - excess)
        square += multiplier_step * (slack_step - excess_step)
    for i in range(len(moved)):
        if scratch[i] > worst:
            worst = scratch[i]
    return 1.0 / worst, constant, linear, square


@jit
def advance(array: Array, direction: Array, length: float) -> None:
    """array += length × direction, without a temporary."""
    for i in range(array.shape[0]):
        for j in range(array.shape[1]):
            array[i, j] += length * direction[i, j]
