"""The sparse product on (entry, node) arrays, for Python to call. It runs along the scenarios of one step.

Indices are cast to `uintp` so that Numba leaves out its test for negative ones, which stops a loop from vectorising.
"""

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
    v = uintp(at)
    s = uintp(source_at)
    t = uintp(target_at)
    for index in range(len(pattern)):
        entry = uintp(pattern[index, 0])
        i = uintp(pattern[index, 1])
        j = uintp(pattern[index, 2])
        for node in range(uintp(count)):
            target[i, t + node] += values[entry, v + node] * source[j, s + node]
