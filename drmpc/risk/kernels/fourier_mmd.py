"""The Gaussian MMD on the line, in time linear in the number of samples."""

import math

import numpy as np

from drmpc._shared.types import Array
from drmpc.risk.kernels import _evaluate
from drmpc.risk.kernels.kernels import Kernel
from drmpc.risk.losses.samples import Samples

_REACH = 9.0  # Standard deviations at which a Gaussian is under rounding
_MOST_SPAN = 1000.0  # In bandwidths. The number of frequencies grows with it.


def line_distance(kernel: Kernel, a: Samples, b: Samples) -> float | None:
    """The MMD to rounding, or None unless the kernel is Gaussian and the points are on a short line.

    Its square is the mean of |φ_a − φ_b|² over normal frequencies, where φ is the characteristic function.
    The trapezoid rule gives that for a kernel that repeats, and the period is longer than the points' span.
    """
    table = kernel.table(a.dimension)
    if a.dimension > 1 or table is None or len(table) > 1 or not _evaluate.is_gaussian(table):
        return None
    points = _with_gaps_closed(np.append(a.points, b.points), table[0, _evaluate.AXES])
    if not points.max() <= _MOST_SPAN:
        return None

    spacing = 2 * math.pi / (points.max() + _REACH)
    turn = np.exp(1j * spacing * points)  # Takes each term from one frequency to the next.
    terms = np.append(a.weights, -b.weights).astype(complex)
    total = 0.0
    for frequency in np.arange(spacing, _REACH, spacing):
        terms *= turn
        # Summed apart, so that equal samples give exactly 0.
        difference = terms[: len(a.points)].sum() + terms[len(a.points) :].sum()
        total += math.exp(-(frequency**2) / 2) * abs(difference) ** 2
    # The negative frequencies add as much again, and frequency 0 adds nothing.
    return math.sqrt(table[0, _evaluate.WEIGHT] * total * spacing * math.sqrt(2 / math.pi))


def _with_gaps_closed(points: Array, inverse_bandwidth: float) -> Array:
    """The points in bandwidths from the least. A gap that the kernel cannot span shrinks until it just cannot."""
    places, index = np.unique(points, return_inverse=True)
    gaps = np.diff(places, prepend=places[0]) * inverse_bandwidth
    return np.cumsum(np.minimum(gaps, _REACH))[index]
