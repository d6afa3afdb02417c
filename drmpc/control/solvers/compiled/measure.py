"""What is read off evaluated nodes: cost, gaps, violations, scales and margins."""

import math

from drmpc._shared.jit import helper, jit_bare
from drmpc._shared.lanes import LANES, if_above, larger, largest, load, spread, store, total
from drmpc._shared.types import Array, Indices

LARGEST, TOTAL, SCALE = range(3)  # The rows of a summary.
_COUPLING = 1e-3  # A state's scale is at least this share of how far one step of the others moves it.
_LEAST_STATE_SCALE = 1e-30  # For a state that is 0 and that nothing moves.


@helper
def extent(array: Array, row: int) -> float:
    """The largest magnitude in a row."""
    nodes = array.shape[1]
    most = spread(0.0)
    for node in range(0, nodes, LANES):
        most = larger(abs(load(array, (row, node), nodes - node)), most)
    return largest(most)


@jit_bare
def measure(
    values: Array,
    point: Array,
    shift: Array,
    dynamics: Indices,
    slopes: Indices,
    penalties: Array,
    floor: Array,
    reach: Array,
    count: int,
    has_recourse: bool,
    summary: Array,
    size: Array,
    input_size: Array,
) -> float:
    """Return an iterate's `cost`. Fill its `size` and `input_size`, and `summary` with `largest`, `total`, `scale`.

    A soft row costs its worst scenario's violation, or under recourse their weighted mean. In `values`, the slopes
    of rows that do not hold are zeroed.
    """
    nodes = values.shape[1]
    n = summary.shape[1] - len(shift)
    costs = spread(0.0)
    for node in range(0, nodes, LANES):
        costs += load(values, (n + len(shift), node), nodes - node)
    cost = total(costs)
    for i in range(n):
        most = spread(0.0)
        sums = spread(0.0)
        for node in range(0, nodes - count, LANES):
            left = nodes - count - node
            gap = abs(load(values, (i, node), left) - load(point, (i, node + count), left))
            most = larger(gap, most)
            sums += gap
        summary[LARGEST, i] = largest(most)
        summary[TOTAL, i] = total(sums)
        summary[SCALE, i] = 0.0
        cost += 0.0 * summary[TOTAL, i]  # NaN, if anything is not finite.
    for row in range(len(shift)):
        is_hard = penalties[row, 0] == math.inf
        summary[SCALE, n + row] = 0.0
        summary[TOTAL, n + row] = 0.0
        group = nodes if is_hard else count
        for first in range(0, nodes, group):
            most = spread(0.0)
            sums = spread(0.0)
            weighted = spread(0.0)
            for node in range(first, first + group, LANES):
                left = first + group - node
                shifts = load(shift, (row, node), left)
                margin = load(values, (n + row, node), left) + shifts
                excess = if_above(shifts, -math.inf, larger(spread(0.0), margin), 0.0)
                most = larger(excess, most)
                sums += excess
                weighted += excess * load(point, (len(point) - 1, node), left)
            summary[SCALE, n + row] = max(summary[SCALE, n + row], largest(most))
            cost += 0.0 * total(sums)
            if is_hard:
                summary[TOTAL, n + row] = total(sums)
            else:
                cost += penalties[row, first // count] * (total(weighted) if has_recourse else largest(most))
        summary[LARGEST, n + row] = summary[SCALE, n + row] if is_hard else 0.0
    _fill_sizes(point, floor, reach, size, input_size)
    _fill_scales(values, shift, dynamics, slopes, summary, size)
    return cost


@helper
def _fill_sizes(point: Array, floor: Array, reach: Array, size: Array, input_size: Array) -> None:
    for j in range(len(size)):
        size[j] = extent(point, j)
    n = len(size) - len(input_size)
    for c in range(len(input_size)):
        most = size[n + c]
        input_size[c] = max(most, floor[c]) if most + floor[c] > 0 else 1.0
        if not most > floor[c]:  # An input at rest says nothing about how far it may have to move.
            size[n + c] = reach[c] if reach[c] > 0 else 1.0


@helper
def _fill_scales(
    values: Array, shift: Array, dynamics: Indices, slopes: Indices, summary: Array, size: Array
) -> None:
    """A row's scale is its violation, plus how far variables of their own size move it."""
    nodes = values.shape[1]
    n = summary.shape[1] - len(shift)
    for index in range(len(dynamics)):
        slope = values[dynamics[index, 0], 0]
        summary[SCALE, dynamics[index, 1]] += _COUPLING * abs(slope) * size[dynamics[index, 2]]
    for i in range(n):
        size[i] = max(size[i], summary[SCALE, i], summary[LARGEST, i])
        summary[SCALE, i] = size[i]
    for index in range(len(slopes)):
        entry = slopes[index, 0]
        row = slopes[index, 1]
        for node in range(0, nodes, LANES):
            left = nodes - node
            held = if_above(load(shift, (row, node), left), -math.inf, load(values, (entry, node), left), 0.0)
            store(values, (entry, node), held, left)
        summary[SCALE, n + row] += extent(values, entry) * size[slopes[index, 2]]
    for i in range(summary.shape[1]):
        if not summary[SCALE, i] > 0:
            summary[SCALE, i] = _LEAST_STATE_SCALE if i < n else 1.0


@jit_bare
def is_feasible(cost: float, summary: Array, tolerances: Array, gaps: float, round_off: float) -> bool:
    """Whether the relative gaps are below `gaps`, and rows within their tolerance plus relative `round_off`."""
    n = summary.shape[1] - len(tolerances)
    for i in range(summary.shape[1]):
        allowed = gaps * summary[SCALE, i] if i < n else round_off * summary[SCALE, i] + tolerances[i - n]
        if not summary[LARGEST, i] <= allowed:
            return False
    return abs(cost) < math.inf


@jit_bare
def fill_outcome(
    point: Array,
    values: Array,
    summary: Array,
    n: int,
    offsets: Indices,
    kept: Indices,
    keys: Indices,
    multipliers: Array,
    w: Array,
    margins: Array,
    sums: Array,
) -> None:
    """Fill the `w`, `margins` and zeroed `multiplier_sums` of a `Solution`, from an iterate and the step to it.

    Margins are the worst among the `kept` scenarios. `multipliers` may be longer than `keys`.
    """
    count = len(sums)
    for i in range(len(w)):
        for step in range(w.shape[1]):
            for s in range(0, count, LANES):
                store(w, (i, step, s), load(point, (i, step * count + s), count - s), count - s)
    for row in range(len(margins)):
        for entry in range(margins.shape[1]):
            first = (entry + offsets[row]) * count
            worst = -math.inf
            for scenario in kept:
                margin = values[n + row, first + scenario]
                worst = margin if margin > worst or margin != margin else worst
            margins[row, entry] = worst
    for index in range(len(keys)):
        row = keys[index] // values.shape[1]
        if row < len(margins):
            sums[keys[index] % count] += multipliers[index] * summary[SCALE, n + row]
