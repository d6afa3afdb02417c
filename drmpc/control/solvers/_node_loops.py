"""Inner loops on (entry, node) arrays that every policy needs. They run along the scenarios of one step.

Indices are cast to `uintp` so that Numba leaves out its test for negative ones, which stops a loop from vectorising.
"""

import numpy as np
from numpy import uintp

from drmpc._shared.jit import jit, jit_inline
from drmpc._shared.types import Array, Indices

_LARGEST, _TOTAL, _SCALE = range(3)  # The rows of a summary.
_COUPLING = 1e-3  # A state's scale is at least this share of how far one step of the others moves it.
_LEAST_STATE_SCALE = 1e-30  # For a state that is 0 and that nothing moves.


@jit
def accumulate(
    values: Array,
    pattern: Indices,
    at: int,
    source: Array,
    source_at: int,
    target: Array,
    target_at: int,
    count: int,
) -> None:
    """target += matrix @ source at `count` nodes, from the three first nodes given."""
    v = uintp(at)
    s = uintp(source_at)
    t = uintp(target_at)
    for index in range(len(pattern)):
        entry = uintp(pattern[index, 0])
        i = uintp(pattern[index, 1])
        j = uintp(pattern[index, 2])
        for node in range(uintp(count)):
            target[i, t + node] += values[entry, v + node] * source[j, s + node]


@jit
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
    cost = 0.0
    for node in range(nodes):
        cost += values[n + len(shift), node]
    for i in range(n):
        largest = 0.0
        total = 0.0
        for node in range(nodes - count):
            gap = abs(values[i, node] - point[i, node + count])
            largest = max(largest, gap)
            total += gap
        cost += 0.0 * total  # NaN, if anything is not finite.
        summary[_LARGEST, i] = largest
        summary[_TOTAL, i] = total
        summary[_SCALE, i] = 0.0
    for row in range(len(shift)):
        is_hard = penalties[row, 0] == np.inf
        largest = 0.0
        total = 0.0
        for first in range(0, nodes, count):
            worst = 0.0
            mean = 0.0
            for node in range(first, first + count):
                excess = values[n + row, node] + shift[row, node]
                if shift[row, node] > -np.inf and not excess <= 0:
                    worst = max(worst, excess)
                    total += excess
                    mean += excess * point[-1, node]
            largest = max(largest, worst)
            if not is_hard:
                cost += penalties[row, first // count] * (mean if has_recourse else worst)
        cost += 0.0 * total
        summary[_LARGEST, n + row] = largest if is_hard else 0.0
        summary[_TOTAL, n + row] = total if is_hard else 0.0
        summary[_SCALE, n + row] = largest
    _fill_sizes(point, floor, reach, size, input_size)
    _fill_scales(values, shift, dynamics, slopes, summary, size)
    return cost


@jit_inline
def _fill_sizes(point: Array, floor: Array, reach: Array, size: Array, input_size: Array) -> None:
    for j in range(len(size)):
        largest = 0.0
        for node in range(point.shape[1]):
            largest = max(largest, abs(point[j, node]))
        size[j] = largest
    n = len(size) - len(input_size)
    for c in range(len(input_size)):
        largest = size[n + c]
        input_size[c] = max(largest, floor[c]) if largest + floor[c] > 0 else 1.0
        if not largest > floor[c]:  # An input at rest says nothing about how far it may have to move.
            size[n + c] = reach[c] if reach[c] > 0 else 1.0


@jit_inline
def _fill_scales(
    values: Array, shift: Array, dynamics: Indices, slopes: Indices, summary: Array, size: Array
) -> None:
    """A row's scale is its violation, plus how far variables of their own size move it."""
    n = summary.shape[1] - len(shift)
    for index in range(len(dynamics)):
        slope = values[dynamics[index, 0], 0]
        summary[_SCALE, dynamics[index, 1]] += _COUPLING * abs(slope) * size[dynamics[index, 2]]
    for i in range(n):
        size[i] = max(size[i], summary[_SCALE, i], summary[_LARGEST, i])
        summary[_SCALE, i] = size[i]
    for index in range(len(slopes)):
        entry = slopes[index, 0]
        row = slopes[index, 1]
        steepest = 0.0
        for node in range(values.shape[1]):
            if shift[row, node] == -np.inf:
                values[entry, node] = 0.0
            steepest = max(steepest, abs(values[entry, node]))
        summary[_SCALE, n + row] += steepest * size[slopes[index, 2]]
    for i in range(summary.shape[1]):
        if not summary[_SCALE, i] > 0:
            summary[_SCALE, i] = _LEAST_STATE_SCALE if i < n else 1.0
