"""Fewer points that stand for a large sample, as a kernel sees it.

The points of each cell of a grid are replaced by their centroid. Let v be the mean squared distance by which
that moves them, in units of the shortest bandwidth. Cells of side h in d dimensions have v ≤ d h² / 4, and
over several passes the v add up. With φ the feature map and C = k(x, x), the MMD that this costs is at most

    √(3 C) v / 2        for Gaussian terms, since the first-order term vanishes at a centroid and ‖φ''‖ ≤ √(3 C);
    √(2 (C − k(v)))     for any radial kernel, by Jensen's inequality, since k is convex in the squared distance.
"""

import math

import numpy as np

from drmpc._shared.types import Array
from drmpc.risk.kernels import _evaluate
from drmpc.risk.kernels.kernels import Kernel
from drmpc.risk.losses.samples import Samples, weighted_only

_FEW = 1000  # So many points are left as they are.
_MOST_EXACT = 20_000  # Points whose pairwise kernel values are all summed

# Sides of cells, in bandwidths
_FINEST_CELL = 1e-9
_SMALL_CELL = 1e-5  # Under it few points merge, so the cell grows by `_FAST_GROWTH` and not by 2.
_FAST_GROWTH = 100
_WIDEST_PROVEN_CELL = 0.1
_FIRST_COARSE_CELL = 1 / 256
_WIDEST_COARSE_CELL = 0.3
_COARSE_GROWTH = 1.5

_FARTHEST = 1e8  # In bandwidths from the median. Farther out, floats are too sparse to shape a function.


def kernel_scales(kernel: Kernel, samples: Samples) -> Array:
    """For each axis, the shortest length over which the kernel changes."""
    table = kernel.table(samples.dimension)
    return samples.scales if table is None else 1 / table[:, _evaluate.AXES :].max(axis=0)


def compress_within(kernel: Kernel, samples: Samples, wanted: float) -> tuple[Samples, float]:
    """Centroids of fine cells, and a proven bound on their MMD from `samples`, near `wanted` if possible."""
    table = kernel.table(samples.dimension)
    if table is None or len(samples.points) <= _FEW:
        return samples.merged(), 0.0
    scales = kernel_scales(kernel, samples)
    peak = _evaluate.peak(table)
    gaussian = _evaluate.is_gaussian(table)
    cell = _FINEST_CELL
    if gaussian:  # The side at which √C v / 2 is `wanted`
        cell = max(math.sqrt(wanted / math.sqrt(peak) * 8 / samples.dimension), cell)

    variance = 0.0
    while True:
        before = len(samples.points)
        samples = samples.merged(cell * scales)
        if len(samples.points) < before:
            variance += samples.dimension * cell**2 / 4
        if len(samples.points) <= _MOST_EXACT or cell > _WIDEST_PROVEN_CELL:
            break
        cell *= 2 if gaussian or cell > _SMALL_CELL else _FAST_GROWTH

    if gaussian:
        return samples, math.sqrt(3 * peak) / 2 * variance
    fall = max(peak - _value_at(table, variance), 0)  # Negative by round-off only
    return samples, math.sqrt(2 * fall)


def _value_at(table: Array, squared: float) -> float:
    """The kernel at a squared distance in bandwidths."""
    on_line = table[:, : _evaluate.AXES + 1].copy()
    on_line[:, _evaluate.AXES] = 1.0
    out = np.empty((1, 1))
    _evaluate.fill_matrix(on_line, np.zeros((1, 1)), np.full((1, 1), math.sqrt(squared)), out)
    return out.item()


def coarse(samples: Samples, scales: Array, most: int) -> Samples:
    """At most `most` points for shaping a dual function. No bound rests on how close they are."""
    middle = np.median(samples.points, axis=0)
    near = (np.abs(samples.points - middle) < _FARTHEST * scales).all(axis=1)
    if near.any():
        samples = Samples(samples.points[near], samples.weights[near])
    cell = _FIRST_COARSE_CELL
    while len(samples.points) > most and cell < _WIDEST_COARSE_CELL:
        samples = samples.merged(cell * scales)
        cell *= _COARSE_GROWTH
    return samples if len(samples.points) <= most else _resampled(samples, most // 2)


def _resampled(samples: Samples, count: int) -> Samples:
    """The `count` heaviest points, and as many of the others by systematic resampling."""
    weights = samples.weights.copy()
    light = np.sort(np.argsort(weights, kind="stable")[: len(weights) - count])
    share = weights[light].sum() / count
    drawn_so_far = np.floor(np.append(0, np.cumsum(weights[light])) / share + 0.5)
    weights[light] = share * np.diff(drawn_so_far)
    return weighted_only(samples.points, weights)
