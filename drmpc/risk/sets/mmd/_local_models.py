"""Compiled quadratic models of a sum of radial kernels, Σ_i signed[i] · k(column i, ·), on boxes.

Each function adds its model to the `value`, `slope` and `curve` of a `Quadratic`, for the boxes with the given
`centres` and `half` widths. The loops over i are kept plain, so that they vectorise.
"""

import math

import numpy as np

from drmpc._shared.jit import jit
from drmpc._shared.types import Array
from drmpc.risk.kernels._evaluate import AXES, LINEAR, RATE, SQUARE, decay, dot, matern

_LEAST_SQUARE = 1e-100  # Keeps a squared distance that divides above 0.
_FAR = 1e3  # In bandwidths. The exponential has long vanished, and the polynomial before it must stay finite.
# A kernel with a cusp has a vertical tangent at s = 0, so none is taken nearer than this share of the largest s.
_LEAST_TANGENT = 0.25


@jit
def add_taylor(
    inverse: Array,
    columns: Array,
    signed: Array,
    centres: Array,
    half: Array,
    value: Array,
    slope: Array,
    curve: Array,
) -> None:
    """Add the second-order Taylor polynomial of a sum of Gaussians, with its mixed terms at their worst.

    `inverse` holds 1 / bandwidth for each axis. With u the offset from a box's centre to a column, in
    bandwidths, g = exp(−|u|² / 2) has the gradient g u and the Hessian g (u uᵀ − I).
    """
    dimension, count = columns.shape
    offsets = np.empty((dimension, count))
    gaussians = np.empty(count)
    moment = np.empty(count)
    ones = np.ones(count)
    for box in range(len(centres)):
        gaussians[:] = 0.0  # First |u|²
        for axis in range(dimension):
            line = columns[axis]
            offset = offsets[axis]
            centre = centres[box, axis]
            unit = inverse[axis]
            for i in range(count):
                offset[i] = (line[i] - centre) * unit
                gaussians[i] += offset[i] * offset[i]
        for i in range(count):
            gaussians[i] = decay(0.5 * gaussians[i])
        level = dot(gaussians, signed, count)
        value[box] += level

        for axis in range(dimension):
            offset = offsets[axis]
            unit = inverse[axis]
            for i in range(count):
                moment[i] = gaussians[i] * offset[i] * signed[i]
            slope[box, axis] += unit * dot(moment, ones, count)
            curve[box, axis] += 0.5 * unit * unit * (dot(moment, offset, count) - level)
            for other in range(axis):
                mixed = dot(moment, offsets[other], count) * unit * inverse[other]
                value[box] += abs(mixed) * half[axis] * half[other]


@jit
def add_termwise(
    term: Array,
    columns: Array,
    signed: Array,
    centres: Array,
    half: Array,
    value: Array,
    slope: Array,
    curve: Array,
) -> None:
    """Add an upper bound on a sum of kernels, which are given by one row `term` of a kernel's table.

    Each is convex in the squared distance s. So one with a positive coefficient lies under its chord in s, and
    one with a negative coefficient under any of its tangents. Both are lines in s, and s is a quadratic in the
    offset δ: in bandwidths, s = |u|² − 2 u·δ + |δ|², with u the offset from the box's centre to the column.
    """
    dimension, count = columns.shape
    rate = term[RATE]
    linear = term[LINEAR]
    square = term[SQUARE]
    offsets = np.empty((dimension, count))
    ones = np.ones(count)
    squares = np.empty((3, count))
    middle = squares[0]  # s at the box's centre
    near = squares[1]  # The least s on the box
    far = squares[2]  # The largest
    at_middle = np.empty(count)  # Each line's height at the box's centre
    rise = np.empty(count)  # Its slope in s, times the coefficient
    for box in range(len(centres)):
        squares[:] = 0.0
        for axis in range(dimension):
            line = columns[axis]
            offset = offsets[axis]
            centre = centres[box, axis]
            unit = term[AXES + axis]
            side = half[axis] * unit
            for i in range(count):
                offset[i] = (line[i] - centre) * unit
                gap = max(abs(offset[i]) - side, 0.0)
                span = abs(offset[i]) + side
                middle[i] += offset[i] * offset[i]
                near[i] += gap * gap
                far[i] += span * span

        for i in range(count):
            # The line passes through `anchor`: the near end of the chord, or the point of tangency.
            anchor = near[i] if signed[i] > 0 else max(middle[i], _LEAST_TANGENT * far[i], _LEAST_SQUARE)
            root = math.sqrt(anchor)
            far_root = math.sqrt(far[i])
            capped = min(root, _FAR)
            fall = decay(0.5 * anchor if rate == 0 else rate * root)
            height = fall * (1 + capped * (linear + square * capped))
            end = decay(0.5 * far[i]) if rate == 0 else matern(rate, linear, square, far_root)
            chord = (end - height) / max(far[i] - anchor, _LEAST_SQUARE)
            matern_factor = (linear - rate) / root + 2 * square - rate * (linear + square * capped)
            tangent = -0.5 * fall if rate == 0 else 0.5 * fall * matern_factor
            gradient = chord if signed[i] > 0 else tangent
            rise[i] = signed[i] * gradient
            at_middle[i] = height + gradient * (middle[i] - anchor)

        value[box] += dot(at_middle, signed, count)
        bend = dot(rise, ones, count)
        for axis in range(dimension):
            unit = term[AXES + axis]
            slope[box, axis] -= 2 * unit * dot(rise, offsets[axis], count)
            curve[box, axis] += unit * unit * bend
