"""Sums of radial kernels on the line, Σ_i coefficients[i] · k(centres[i], ·), without a visit to each pair.

They are as accurate as the sum over all pairs: the error is a few roundings of Σ |coefficients| · k(x, x).
"""

import math

import numpy as np
from numpy.polynomial.polynomial import polyval

from drmpc._shared.jit import jit
from drmpc._shared.types import Array, Indices
from drmpc.risk.kernels._evaluate import AXES, LINEAR, RATE, SQUARE, WEIGHT, add_expansion

# With fewer points or fewer centres, the sum over all pairs is faster.
_LEAST_FOR_MATERN = 64
_LEAST_FOR_GAUSSIAN = 2000
_LEAST_IN_CELL = 100

_FAR = 300.0  # In lengths of decay. The exponential has vanished, and the polynomial before it is finite.
_MOST_LEAD = 0.5  # Of a centre over the anchor, in lengths of decay. A longer one would make terms cancel.
_SERIES_TERMS = 22  # In a cell of one bandwidth, the remainder is then under 1e-16 at every distance.


def pays_on_line(table: Array, size: int) -> bool:
    """Whether `sum_on_line` is the faster way, with at least `size` points and as many centres."""
    return size >= _LEAST_FOR_GAUSSIAN or (size >= _LEAST_FOR_MATERN and bool(table[:, RATE].all()))


def sum_on_line(table: Array, points: Array, centres: Array, coefficients: Array) -> Array:
    """The sum at the (n,) `points`, for (m,) `centres`."""
    by_centre = np.argsort(centres)
    by_point = np.argsort(points)
    ordered = (points[by_point], centres[by_centre], coefficients[by_centre])
    out = np.zeros(len(points))
    for term in table:
        out[by_point] += _matern_sum(term, *ordered) if term[RATE] else _gaussian_sum(term, *ordered)
    return out


def _matern_sum(term: Array, points: Array, centres: Array, coefficients: Array) -> Array:
    """One sweep takes the centres up to each point, and one in the mirror takes those beyond it."""
    up_to = np.searchsorted(centres, points, "right")
    below = _sweep(term, points, centres, coefficients, up_to)
    beyond = len(centres) - up_to[::-1]
    above = _sweep(term, -points[::-1], -centres[::-1], coefficients[::-1].copy(), beyond)
    return term[WEIGHT] * (below + above[::-1])


@jit
def _sweep(term: Array, points: Array, centres: Array, coefficients: Array, counts: Indices) -> Array:
    """At each sorted point, the sum over the first `counts` sorted centres, which lie at or under it.

    In lengths of decay the kernel is (1 + b s + c s²) exp(−s). Split s at an anchor, into d from the centre to
    the anchor and h from there to the point. Then the centres enter only through three moments,

        M_j = Σ coefficient · dʲ exp(−d),   j = 0, 1, 2.

    The anchor moves in long steps only, so that a centre has faded before it has been rounded often.
    """
    unit = term[RATE] * term[AXES]
    linear = term[LINEAR] / term[RATE]
    square = term[SQUARE] / term[RATE] ** 2
    out = np.zeros(len(points))
    moments = np.zeros(3)
    carry = np.zeros(3)
    anchor = centres[0]
    taken = 0
    for j in range(len(points)):
        while taken < counts[j]:
            lead = min((centres[taken] - anchor) * unit, _FAR)
            if lead > _MOST_LEAD:
                moments[0], moments[1], moments[2] = _moved(moments, lead)
                carry[:] = 0.0
                anchor = centres[taken]
                lead = 0.0
            share = coefficients[taken] * math.exp(lead)
            for power in range(3):  # Kahan's sum
                added = share - carry[power]
                ahead = moments[power] + added
                carry[power] = (ahead - moments[power]) - added
                moments[power] = ahead
                share *= -lead
            taken += 1
        if taken:
            mass, first, second = _moved(moments, min((points[j] - anchor) * unit, _FAR))
            out[j] = mass + linear * first + square * second
    return out


@jit
def _moved(moments: Array, step: float) -> tuple[float, float, float]:
    """The moments about an anchor that lies `step` further on."""
    fall = math.exp(-step)
    first = moments[1] + step * moments[0]
    second = moments[2] + step * (moments[1] + first)
    return fall * moments[0], fall * first, fall * second


def _gaussian_sum(term: Array, points: Array, centres: Array, coefficients: Array) -> Array:
    """The fast Gauss transform. With u and δ the offsets of a point and a centre from the middle of a cell,

        exp(−(u − δ)² / 2) = exp(−u² / 2) · Σ_k uᵏ · exp(−δ² / 2) δᵏ / k!

    So a cell enters through the sums of the last factor. Centres in sparse cells are summed one by one.
    """
    inverse = term[AXES]
    cells = np.floor((centres - centres[len(centres) // 2]) * inverse)
    _, starts, sizes = np.unique(cells, return_index=True, return_counts=True)
    widths = (centres[starts + sizes - 1] - centres[starts]) * inverse  # Far out, rounding merges cells.
    is_dense = (sizes >= _LEAST_IN_CELL) & (widths <= 1)

    out = np.zeros(len(points))
    alone = np.repeat(~is_dense, sizes)
    add_expansion(term[None], points[None], centres[alone, None], coefficients[alone], out)
    for start, size, width in zip(starts[is_dense], sizes[is_dense], widths[is_dense], strict=True):
        cell = slice(start, start + size)
        offsets = (centres[cell] - centres[start]) * inverse - width / 2
        shares = term[WEIGHT] * coefficients[cell] * np.exp(-(offsets**2) / 2)
        series = np.empty(_SERIES_TERMS)
        for power in range(_SERIES_TERMS):
            series[power] = shares.sum()
            shares *= offsets / (power + 1)
        distances = np.clip((points - centres[start]) * inverse - width / 2, -_FAR, _FAR)
        out += np.exp(-(distances**2) / 2) * polyval(distances, series)
    return out
