"""The bookkeeping around each QP. On arrays this small, NumPy's calls would cost more than the QP itself."""

import math

import numpy as np

from drmpc._shared.jit import jit
from drmpc._shared.types import Array, Indices

INSIDE = 1e-12  # Rows are met with this relative room, so that round-off does not show as a violation.
_IMMOVABLE = 1e-12


@jit
def pick(
    values: Array, keys: Indices, allowed: Array, margin: float, scale: Array, taken: Indices, out: Indices
) -> int:
    """Put into `out` the keys, not yet `taken`, of the groups above their relative `allowed` + `margin`."""
    found = 0
    for group in range(len(values)):
        if values[group] > (allowed[group] + margin) * scale[group * len(scale) // len(values)]:
            new = True
            for key in taken:
                new &= key != keys[group]
            out[found] = keys[group]
            found += new
    return found


@jit
def scale_rows(
    matrix: Array, bound: Array, keys: Indices, nodes: int, scale: Array, tolerances: Array, unit: Array
) -> None:
    """Turn gradients and values into matrix @ (d / unit) <= bound, relative to each row's scale, in place."""
    for index in range(len(keys)):
        row, largest = keys[index] // nodes, 0.0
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
    """Fill `out` with the Hessian and, below it, the gradient by d / unit.

    Return what they were divided by.
    """
    least, most = np.inf, 0.0
    for i in range(len(unit)):
        entry = hessian[i, i] * unit[i] * unit[i]
        least, most = min(least, entry), max(most, entry)
    cost_unit = math.sqrt(least) * math.sqrt(most)
    for i in range(len(unit)):
        factor = unit[i] / cost_unit
        out[len(unit), i] = gradient[i] * factor
        for j in range(len(unit)):
            out[i, j] = hessian[i, j] * factor * unit[j]
    return cost_unit


@jit
def pack(matrix: Array, bound: Array, lower: Array, upper: Array, stretched: Array, ends: Array) -> None:
    """Fill DAQP's rows and `ends`: the upper ends, the lower ends, and how much each row was stretched.

    DAQP would take a short row for a zero one.
    """
    size = len(lower)
    for j in range(size):
        ends[0, j], ends[1, j], ends[2, j] = upper[j], lower[j], 1.0
    for index in range(len(bound)):
        largest = 0.0
        for j in range(size):
            largest = max(largest, abs(matrix[index, j]))
        stretch = 1.0 / largest if 0 < largest < 1 else 1.0
        ends[0, size + index], ends[1, size + index], ends[2, size + index] = (
            bound[index] * stretch,
            -np.inf,
            stretch,
        )
        for j in range(size):
            stretched[index, j] = matrix[index, j] * stretch


@jit
def unpack(x: Array, duals: Array, matrix: Array, bound: Array, ends: Array) -> float:
    """Put `x` exactly on its active bounds, undo the stretch, and return the largest error of an active row."""
    size, error = len(x), 0.0
    for j in range(size):
        x[j] = (
            ends[0, j]
            if duals[j] > 0
            else ends[1, j]
            if duals[j] < 0
            else min(max(x[j], ends[1, j]), ends[0, j])
        )
    for index in range(len(bound)):
        if duals[size + index] != 0:
            duals[size + index] *= ends[2, size + index]
            value = -bound[index]
            for j in range(size):
                value += matrix[index, j] * x[j]
            error = max(error, abs(value))
    return error


@jit
def frame(
    values: Array, state: Array, v: Array, slopes: Array, inputs: Array, size: Array, scale: Array, box: Array
) -> float:
    """The scales of a linear problem at the decision `v`. Return their sum, to be checked for NaN.

    `inputs` has each input's lower and upper bound, least size, and reach. It fills each input's `size`, each
    row's `scale`, and `box`: the lower and upper bounds of a step, and its unit.
    """
    nu, total = len(size), 0.0
    for c in range(nu):
        size[c] = inputs[2, c]
        for j in range(c, len(v), nu):
            size[c] = max(size[c], abs(v[j]))
            total += abs(v[j])
        for j in range(c, len(v), nu):
            box[0, j], box[1, j] = inputs[0, c] - v[j], inputs[1, c] - v[j]
            box[2, j] = max(size[c], inputs[3, c]) if size[c] > 0 else 1.0
    for row in range(len(scale)):
        steps, largest = len(values) // len(scale), 0.0
        for group in range(row * steps, (row + 1) * steps):
            largest = max(largest, abs(values[group]))
            total += 0.0 * values[group]
        for j in range(len(state) + nu):
            largest += abs(slopes[row, j] * (state[j] if j < len(state) else size[j - len(state)]))
        scale[row] = largest if largest > 0 else 1.0
    return total
