"""Compiled evaluation of radial kernels.

A kernel is a table with one row per term: weight, rate, linear, square, then 1 / bandwidth for each axis.
With r the distance in bandwidths, a term of rate 0 is weight · exp(−r² / 2). Any other is of the Matérn
family: weight · (1 + linear · r + square · r²) · exp(−rate · r).
"""

import math

import numpy as np

from drmpc._shared.jit import helper, jit, jit_inline
from drmpc._shared.types import Array

WEIGHT, RATE, LINEAR, SQUARE, AXES = range(5)

_BLOCK = 512  # Points whose running sums stay in the processor's cache
_FAR = 300.0  # exp(−300) is as good as 0, and keeps later products clear of slow subnormal numbers.
_DEGREE = 13  # Of the Taylor polynomial of exp, which is then exact to rounding within ±ln 2 / 2
_TAYLOR = tuple(1 / math.factorial(power) for power in range(_DEGREE, -1, -1))
_EXPONENT_BIAS = 1023  # Of a float64
_MANTISSA_BITS = 52
_LN2_HIGH = 0.693145751953125  # Few enough bits that its multiples are exact.
_LN2_LOW = 1.4286068203094173e-06  # The rest of ln 2


@jit_inline
def decay(x: float) -> float:
    """exp(−x) for x ≥ 0, to rounding. Unlike a call to the C library, it vectorises.

    With n the whole number nearest to x / ln 2, it is 2⁻ⁿ exp(n ln 2 − x). The bits of 2⁻ⁿ are set directly.
    """
    x = x if x < _FAR else _FAR
    halvings = np.floor(x * (1 / math.log(2)) + 0.5)
    rest = (halvings * _LN2_HIGH - x) + halvings * _LN2_LOW
    series = 0.0
    for coefficient in _TAYLOR:
        series = series * rest + coefficient
    exponent = _EXPONENT_BIAS - np.int64(np.int32(halvings))  # The step through 32 bits vectorises.
    bits = np.int64(exponent << _MANTISSA_BITS)
    return series * bits.view(np.float64)


@jit_inline
def matern(rate: float, linear: float, square: float, distance: float) -> float:
    distance = distance if distance < _FAR else _FAR
    return (1 + distance * (linear + square * distance)) * decay(rate * distance)


@jit
def fill_row(table: Array, point: Array, columns: Array, row: Array, squared: Array) -> None:
    """Set `row` to k(point, column) for `columns` of shape (d, n). `squared` is work space."""
    size = columns.shape[1]
    for i in range(size):
        row[i] = 0.0
    for term in range(len(table)):
        for i in range(size):
            squared[i] = 0.0
        for axis in range(len(point)):
            centre = point[axis]
            inverse = table[term, AXES + axis]
            line = columns[axis]
            for i in range(size):
                offset = (line[i] - centre) * inverse
                squared[i] += offset * offset
        weight = table[term, WEIGHT]
        rate = table[term, RATE]
        if rate == 0:
            for i in range(size):
                row[i] += weight * decay(0.5 * squared[i])
        else:
            linear = table[term, LINEAR]
            square = table[term, SQUARE]
            for i in range(size):
                row[i] += weight * matern(rate, linear, square, math.sqrt(squared[i]))


@helper
def dot(a: Array, b: Array, size: int) -> float:
    """Σ a[i] b[i] over i < size.

    Four running sums are fast and, unlike a sum that the compiler reorders, always give the same bits.
    """
    first = second = third = fourth = 0.0
    for block in range(size >> 2):
        i = 4 * block
        first += a[i] * b[i]
        second += a[i + 1] * b[i + 1]
        third += a[i + 2] * b[i + 2]
        fourth += a[i + 3] * b[i + 3]
    for i in range(size & 3):
        first += a[size - 1 - i] * b[size - 1 - i]
    return (first + second) + (third + fourth)


@jit
def fill_matrix(table: Array, points: Array, columns: Array, out: Array) -> None:
    """Set out[j, i] to k(points[j], column i)."""
    squared = np.empty(columns.shape[1])
    for j in range(len(points)):
        fill_row(table, points[j], columns, out[j], squared)


@jit
def add_expansion(table: Array, columns: Array, centres: Array, coefficients: Array, out: Array) -> None:
    """Add Σ_i coefficients[i] · k(centres[i], column) to `out`, in blocks that stay in the cache."""
    dimension, count = columns.shape
    row = np.empty(_BLOCK)
    squared = np.empty(_BLOCK)
    for start in range(0, count, _BLOCK):
        size = min(_BLOCK, count - start)
        block = np.empty((dimension, size))
        sums = out[start:]
        carry = np.zeros(size)
        for axis in range(dimension):
            for j in range(size):
                block[axis, j] = columns[axis, start + j]
        for i in range(len(centres)):
            fill_row(table, centres[i], block, row, squared)
            coefficient = coefficients[i]
            for j in range(size):  # Kahan's sum: the terms cancel, and the proofs allow for little rounding.
                term = coefficient * row[j] - carry[j]
                ahead = sums[j] + term
                carry[j] = (ahead - sums[j]) - term
                sums[j] = ahead


def by_axis(points: Array) -> Array:
    """(n, d) points as the (d, n) columns that these functions take."""
    return np.array(points.T, order="C")


def reach(table: Array, share: float) -> Array:
    """For each axis, about the distance at which the kernel has fallen to `share` of its peak."""
    fall = -math.log(share)
    rate = table[:, RATE]
    of_gaussian = math.sqrt(2 * fall)
    of_matern = (fall + 2 * table[:, LINEAR]) / np.maximum(rate, 1)  # The polynomial factor delays the fall.
    bandwidths = np.where(rate == 0, of_gaussian, of_matern)
    return (bandwidths[:, None] / table[:, AXES:]).max(axis=0)


def peak(table: Array) -> float:
    """k(x, x)."""
    return table[:, WEIGHT].sum()


def is_gaussian(table: Array) -> bool:
    """Whether every term is."""
    return not table[:, RATE].any()


def has_cusp(table: Array) -> bool:
    """Whether some term has a slope at distance 0, as the Laplace kernel does."""
    return bool((table[:, RATE] > table[:, LINEAR]).any())
