"""Fewer points that stand for a large sample, as a kernel sees it."""

import math

import numpy as np

from drmpc._shared.types import Array
from drmpc.risk.kernels import _evaluate
from drmpc.risk.kernels.kernels import Kernel
from drmpc.risk.losses.samples import Samples

_MOST_EXACT = 20_000  # Points whose pairwise kernel values are all summed


def kernel_scales(kernel: Kernel, samples: Samples) -> Array:
    """For each axis, the shortest length over which the kernel changes."""
    table = kernel.table(samples.dimension)
    return samples.scales if table is None else 1 / table[:, _evaluate.AXES :].max(axis=0)


def compress_within(kernel: Kernel, samples: Samples, wanted: float) -> tuple[Samples, float]:
    """Centroids of fine cells, and a proven bound on their MMD from `samples`, near `wanted` if possible."""
    table = kernel.table(samples.dimension)
    if table is None or len(samples.points) <= 1000:
        return samples.merged(), 0.0
    scales, peak = kernel_scales(kernel, samples), table[:, _evaluate.WEIGHT].sum()
    smooth = not table[:, _evaluate.RATE].any()
    cell = math.sqrt(wanted / math.sqrt(peak) * 8 / samples.dimension) if smooth else 1e-9
    cell, spread = max(cell, 1e-9), 0.0
    while True:
        # The points of a cell lie within `cell` on each axis, so their variance is at most a quarter of its square.
        before, samples = len(samples.points), samples.merged(cell * scales)
        spread += samples.dimension * cell**2 / 4 * (len(samples.points) < before)
        if len(samples.points) <= _MOST_EXACT or cell > 0.1:
            break
        cell *= 2 if smooth or cell > 1e-5 else 100
    if smooth:  # The first-order term vanishes at a centroid, and ‖φ''‖ = √3.
        return samples, math.sqrt(3 * peak) / 2 * spread
    return samples, math.sqrt(2 * max(peak - _value_at(table, spread), 0))


def _value_at(table: Array, squared: float) -> float:
    """The kernel at a squared distance in bandwidths. It is convex in that, so this also bounds a mean."""
    unit, out = table[:, : _evaluate.AXES + 1].copy(), np.empty((1, 1))
    unit[:, _evaluate.AXES] = 1.0
    _evaluate.fill_matrix(unit, np.zeros((1, 1)), np.full((1, 1), math.sqrt(squared)), out)
    return out.item()


def coarse(samples: Samples, scales: Array, most: int) -> Samples:
    """At most `most` points for shaping a dual function. No bound rests on how close they are."""
    middle = np.median(samples.points, axis=0)
    near = (np.abs(samples.points - middle) < 1e8 * scales).all(axis=1)  # Farther out, floats are too sparse.
    if near.any():
        samples = Samples(samples.points[near], samples.weights[near])
    cell = 1 / 256
    while len(samples.points) > most and cell < 0.3:
        samples, cell = samples.merged(cell * scales), cell * 1.5
    if len(samples.points) <= most:
        return samples
    # Heavy points stay, and light ones are resampled systematically.
    points, weights = samples
    light = np.argsort(weights, kind="stable")[: len(weights) - most // 2]
    light.sort()
    share = weights[light].sum() / (most // 2)
    weights = weights.copy()
    weights[light] = share * np.diff(np.floor(np.append(0, np.cumsum(weights[light])) / share + 0.5))
    return Samples(points[weights > 0], weights[weights > 0])
