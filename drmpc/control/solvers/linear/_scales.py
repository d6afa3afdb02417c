"""The scales of a linear problem, in one compiled call."""

from drmpc._shared.jit import jit
from drmpc._shared.types import Array

_LOWER, _UPPER, _FLOOR, _REACH = range(4)  # The rows of `inputs`.
_UNIT = 2  # The row of `box` that follows its bounds.


@jit
def fill_scales(
    values: Array, state: Array, v: Array, slopes: Array, inputs: Array, size: Array, scale: Array, box: Array
) -> float:
    """Fill each input's `size`, each row's `scale`, and `box`: the bounds of a step from `v`, and its unit.

    Return the sum of |v|, or NaN if any of the rows' `values` is not finite.
    """
    nu = len(size)
    total = 0.0
    for c in range(nu):
        size[c] = inputs[_FLOOR, c]
        for j in range(c, len(v), nu):
            size[c] = max(size[c], abs(v[j]))
            total += abs(v[j])
        for j in range(c, len(v), nu):
            box[_LOWER, j] = inputs[_LOWER, c] - v[j]
            box[_UPPER, j] = inputs[_UPPER, c] - v[j]
            box[_UNIT, j] = max(size[c], inputs[_REACH, c]) if size[c] > 0 else 1.0
    for row in range(len(scale)):
        steps = len(values) // len(scale)
        largest = 0.0
        for group in range(row * steps, (row + 1) * steps):
            largest = max(largest, abs(values[group]))
            total += 0.0 * values[group]
        for j in range(len(state)):
            largest += abs(slopes[row, j] * state[j])
        for c in range(nu):
            largest += abs(slopes[row, len(state) + c] * size[c])
        scale[row] = largest if largest > 0 else 1.0
    return total
