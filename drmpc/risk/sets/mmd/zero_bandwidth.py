"""The MMD ball around samples that have no spread, where the median bandwidth is 0."""

import numpy as np

from drmpc._shared.types import Array
from drmpc.risk.kernels.kernels import Kernel
from drmpc.risk.losses.losses import Loss
from drmpc.risk.losses.regions import Box
from drmpc.risk.losses.samples import Samples
from drmpc.risk.search.loss_maximum import Peak
from drmpc.risk.sets.base import Witness

NO_SPREAD = "The samples that set the bandwidth are all equal, so it is 0: the kernel tells all points apart."


class PointKernel(Kernel):
    """1 for equal points and else 0: the limit of a radial kernel as its bandwidth vanishes."""

    def matrix(self, a: Array, b: Array) -> Array:
        return (a[:, None] == b).all(axis=2).astype(float)

    def __repr__(self) -> str:
        return "PointKernel()"


def solve_pointwise(
    samples: Samples, loss: Loss, support: Box, peak: Peak, radius: float
) -> tuple[Witness, Samples]:
    """Mass that leaves the commonest point, and spreads out, costs as much MMD as it weighs."""
    points, weights = samples.merged()
    common = int(weights.argmax())
    point, value = points[common], loss(points)[common]
    cloud = support.clip(peak.point + np.linspace(0, 1e-3, 1000)[:, None] * (peak.point - point))
    cloud = np.unique(np.concatenate([peak.point[None], cloud[loss(cloud) >= peak.value]]), axis=0)
    moved = min(radius / np.sqrt(1 + 1 / len(cloud)), weights[common])
    weights[common] -= moved
    weights = np.append(weights, np.full(len(cloud), moved / len(cloud)))
    witness = Witness(
        lambda where: np.where((where == point).all(axis=1), value, peak.upper),
        min(radius, 1.0) * (peak.upper - value),
        lambda: peak.upper,
    )
    return witness, Samples(np.concatenate([points, cloud])[weights > 0], weights[weights > 0])
