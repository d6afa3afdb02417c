"""Inner loops on (entry, node) arrays that every policy needs. They run along the scenarios of one step."""

import numpy as np
from numpy import uintp

from drmpc._shared.jit import jit
from drmpc._shared.types import Array, Indices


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
    v, s, t = uintp(at), uintp(source_at), uintp(target_at)
    for index in range(len(pattern)):
        entry, i, j = uintp(pattern[index, 0]), uintp(pattern[index, 1]), uintp(pattern[index, 2])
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
    separate: bool,
    out: Array,
    size: Array,
    input_size: Array,
) -> float:
    """Return the cost with soft penalties, or NaN, and fill `size` (m,) with each variable's scale.

    `input_size` gets each input's largest value, but at least `floor`: steps are measured against it.

    `out` is (3, n + row): the largest gap or hard violation, their sum, and the scale of each. A soft row
    costs its worst scenario's violation, or if `separate` their weighted mean. Slopes of rows that do not
    hold are zeroed.
    """
    nodes, n = values.shape[1], out.shape[1] - len(shift)
    cost = 0.0
    for node in range(nodes):
        cost += values[n + len(shift), node]
    for j in range(len(size)):
        largest = 0.0
        for node in range(nodes):
            largest = max(largest, abs(point[j, node]))
        size[j] = largest
        if j >= n:
            # An input at rest says nothing about how far it may have to move.
            input_size[j - n] = max(largest, floor[j - n]) if largest + floor[j - n] > 0 else 1.0
            size[j] = largest if largest > floor[j - n] else reach[j - n] if reach[j - n] > 0 else 1.0
    for i in range(out.shape[1]):
        largest = total = 0.0
        if i < n:
            for node in range(nodes - count):
                gap = abs(values[i, node] - point[i, node + count])
                largest, total = max(largest, gap), total + gap
        else:
            for first in range(0, nodes, count):
                worst = mean = 0.0
                for node in range(first, first + count):
                    excess = values[i, node] + shift[i - n, node]
                    if shift[i - n, node] > -np.inf and not excess <= 0:
                        worst, total, mean = (
                            max(worst, excess),
                            total + excess,
                            mean + excess * point[-1, node],
                        )
                largest = max(largest, worst)
                if penalties[i - n] < np.inf:
                    cost += penalties[i - n] * (mean if separate else worst)
        cost += 0.0 * total
        hard = i < n or penalties[i - n] == np.inf
        out[0, i], out[1, i], out[2, i] = (
            largest if hard else 0.0,
            total if hard else 0.0,
            0.0 if i < n else largest,
        )
    for index in range(len(dynamics)):
        out[2, dynamics[index, 1]] += 1e-3 * abs(values[dynamics[index, 0], 0]) * size[dynamics[index, 2]]
    for i in range(n):
        size[i] = out[2, i] = max(size[i], out[2, i], out[0, i])
    for index in range(len(slopes)):
        entry, row, largest = slopes[index, 0], slopes[index, 1], 0.0
        for node in range(nodes):
            if shift[row, node] == -np.inf:
                values[entry, node] = 0.0
            largest = max(largest, abs(values[entry, node]))
        out[2, n + row] += largest * size[slopes[index, 2]]
    for i in range(out.shape[1]):
        if not out[2, i] > 0:
            out[2, i] = 1e-30 if i < n else 1.0
    return cost
