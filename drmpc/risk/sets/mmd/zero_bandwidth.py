"""The MMD ball around samples that have no spread, where the median bandwidth is 0.

The kernel is then 1 for equal points and else 0, so the MMD is the Euclidean distance between the vectors of
point masses. With x the commonest point and U a bound on the loss,

    U − (U − loss(x)) k(x, ·)

lies above the loss. The mass at x changes by at most min(ε, 1), which gives its price. Moving a mass w from
x evenly to m other points costs w √(1 + 1/m), so a cloud of points at the loss's peak nearly attains that.
"""

import numpy as np

from drmpc._shared.types import Array
from drmpc.risk.kernels.kernels import Kernel
from drmpc.risk.losses.losses import Loss
from drmpc.risk.losses.regions import Box
from drmpc.risk.losses.samples import Samples, weighted_only
from drmpc.risk.search.loss_maximum import Peak
from drmpc.risk.sets.witness import Witness

NO_SPREAD = "The samples that set the bandwidth are all equal, so it is 0: the kernel tells all points apart."

# Steps past the peak, as shares of its distance from the samples
_CLOUD = np.linspace(0, 1e-3, 1000)[:, None]


class PointKernel(Kernel):
    """1 for equal points and else 0: the limit of a radial kernel as its bandwidth vanishes."""

    def matrix(self, a: Array, b: Array) -> Array:
        return (a[:, None] == b).all(axis=2).astype(float)

    def __repr__(self) -> str:
        return "PointKernel()"


def solve_pointwise(
    samples: Samples, loss: Loss, support: Box, peak: Peak, radius: float
) -> tuple[Witness, Samples]:
    """A witness, and a distribution in the ball."""
    points, weights = samples.merged()
    common = int(weights.argmax())
    point = points[common]
    value = loss(points)[common]
    witness = Witness(
        lambda where: np.where((where == point).all(axis=1), value, peak.upper),
        min(radius, 1.0) * (peak.upper - value),
        lambda: peak.upper,
    )

    cloud = support.clip(peak.point + _CLOUD * (peak.point - point))
    cloud = np.unique(np.concatenate([peak.point[None], cloud[loss(cloud) >= peak.value]]), axis=0)
    moved = min(radius / np.sqrt(1 + 1 / len(cloud)), weights[common])
    weights[common] -= moved
    weights = np.append(weights, np.full(len(cloud), moved / len(cloud)))
    return witness, weighted_only(np.concatenate([points, cloud]), weights)
