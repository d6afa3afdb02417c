"""The Gaussian MMD on the line, in time linear in the number of samples."""

import math

import numpy as np

from drmpc.risk.kernels import _evaluate
from drmpc.risk.kernels.kernels import Kernel
from drmpc.risk.losses.samples import Samples

_REACH = 9.0  # Standard deviations at which a Gaussian is under rounding
_MOST_SPAN = 1000.0  # In bandwidths


def line_distance(kernel: Kernel, a: Samples, b: Samples) -> float | None:
    """The MMD to rounding, or None unless the kernel is Gaussian and the points are on a short line.

    Its square is the mean of |φ_a − φ_b|² over normal frequencies, where φ is the characteristic function.
    The trapezoid rule gives that for a kernel that repeats, and the period is longer than the points' span.
    """
    table = kernel.table(a.dimension)
    if a.dimension > 1 or table is None or len(table) > 1 or table[0, _evaluate.RATE]:
        return None
    # The kernel does not reach across a wide gap, so an outlier is moved in until it just does not.
    places, index = np.unique(np.append(a.points, b.points), return_inverse=True)
    points = np.cumsum(np.minimum(np.diff(places, prepend=places[0]) * table[0, _evaluate.AXES], _REACH))[
        index
    ]
    if not points.max() <= _MOST_SPAN:
        return None
    spacing = 2 * math.pi / (points.max() + _REACH)
    turn, terms, total = np.exp(1j * spacing * points), np.append(a.weights, -b.weights) + 0j, 0.0
    for frequency in np.arange(spacing, _REACH, spacing):
        terms *= turn
        difference = terms[: len(a.points)].sum() + terms[len(a.points) :].sum()
        total += math.exp(-(frequency**2) / 2) * abs(difference) ** 2
    return math.sqrt(table[0, _evaluate.WEIGHT] * total * spacing * math.sqrt(2 / math.pi))
