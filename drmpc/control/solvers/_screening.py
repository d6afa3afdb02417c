"""The bookkeeping around each QP. On arrays this small, NumPy's calls would cost more than the QP itself."""

import math

import numpy as np

from drmpc._shared.jit import jit
from drmpc._shared.types import Array, Indices

INSIDE = 1e-12  # Rows are met with this relative room, so that round-off does not show as a violation.
_IMMOVABLE = 1e-12  # A relative slope that is only round-off.
_UPPER, _LOWER, _STRETCH = range(3)  # The rows of `ends`.


@jit
def pick(
    values: Array, keys: Indices, allowed: Array, margin: float, scale: Array, taken: Indices, out: Indices
) -> int:
    """Put into `out` the keys, not yet `taken`, of the groups above their relative `allowed` + `margin`."""
    found = 0
    for group in range(len(values)):
        row = group * len(scale) // len(values)
        if values[group] > (allowed[group] + margin) * scale[row]:
            is_new = True
            for key in taken:
                is_new &= key != keys[group]
            out[found] = keys[group]
            found += is_new
    return found


@jit
def scale_rows(
    matrix: Array,
    bound: Array,
    keys: Indices,
    keys_per_row: int,
    scale: Array,
    tolerances: Array,
    unit: Array,
) -> None:
    """Turn gradients and values into matrix @ (d / unit) <= bound, relative to each row's scale, in place."""
    for index in range(len(keys)):
        row = keys[index] // keys_per_row
        largest = 0.0
        for j in range(len(unit)):
            matrix[index, j] *= unit[j] / scale[row]
            largest = max(largest, abs(matrix[index, j]))
        bound[index] = -bound[index] / scale[row] - INSIDE
        if largest <= _IMMOVABLE:  # What the inputs cannot move need only be within its tolerance.
            bound[index] += INSIDE + tolerances[row] / scale[row]
            for j in range(len(unit)):
                matrix[index, j] = 0.0


@jit
def scale_cost(hessian: Array, gradient: Array, unit: Array, out: Array) -> float:
    """Fill `out` with the Hessian and, below it, the gradient by d / unit. Return what they were divided by."""
    least = np.inf
    most = 0.0
    for i in range(len(unit)):
        entry = hessian[i, i] * unit[i] * unit[i]
        least = min(least, entry)
        most = max(most, entry)
    cost_unit = math.sqrt(least) * math.sqrt(most)
    for i in range(len(unit)):
        factor = unit[i] / cost_unit
        out[len(unit), i] = gradient[i] * factor
        for j in range(len(unit)):
            out[i, j] = hessian[i, j] * factor * unit[j]
    return cost_unit


@jit
def pack(matrix: Array, bound: Array, lower: Array, upper: Array, stretched: Array, ends: Array) -> None:
    """Fill DAQP's rows and their `ends`. Short rows are stretched, since DAQP would take them for zero ones."""
    size = len(lower)
    for j in range(size):
        ends[_UPPER, j] = upper[j]
        ends[_LOWER, j] = lower[j]
        ends[_STRETCH, j] = 1.0
    for index in range(len(bound)):
        largest = 0.0
        for j in range(size):
            largest = max(largest, abs(matrix[index, j]))
        stretch = 1.0 / largest if 0 < largest < 1 else 1.0
        ends[_UPPER, size + index] = bound[index] * stretch
        ends[_LOWER, size + index] = -np.inf
        ends[_STRETCH, size + index] = stretch
        for j in range(size):
            stretched[index, j] = matrix[index, j] * stretch


@jit
def unpack(x: Array, duals: Array, matrix: Array, bound: Array, ends: Array) -> float:
    """Put `x` exactly on its active bounds, undo the stretch, and return the largest error of an active row."""
    size = len(x)
    for j in range(size):
        if duals[j] > 0:
            x[j] = ends[_UPPER, j]
        elif duals[j] < 0:
            x[j] = ends[_LOWER, j]
        else:
            x[j] = min(max(x[j], ends[_LOWER, j]), ends[_UPPER, j])
    error = 0.0
    for index in range(len(bound)):
        if duals[size + index] != 0:
            duals[size + index] *= ends[_STRETCH, size + index]
            value = -bound[index]
            for j in range(size):
                value += matrix[index, j] * x[j]
            error = max(error, abs(value))
    return error
