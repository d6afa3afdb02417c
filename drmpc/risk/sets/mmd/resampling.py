"""The bootstrap of kernel mean embeddings."""

import numpy as np

from drmpc._shared.types import Array
from drmpc.risk.kernels.compression import compress_within
from drmpc.risk.kernels.kernels import Kernel
from drmpc.risk.losses.samples import Samples
from drmpc.risk.search.conic import pivoted_factor

_ACCURACY = 1e-5  # Of the compression and the factor: far under any sampling error
_MOST_RANK = 1000
_MOST_FEATURES = 30_000_000  # Points × rank held at once
_MOST_CHANGES = 2_000_000  # Points × resamples held at once


def resampled_errors(kernel: Kernel, parts: list[Samples], resamples: int, rng: np.random.Generator) -> Array:
    """Draws of the norm of the summed change in the parts' embeddings when each is resampled."""
    cells = [compress_within(kernel, part, _ACCURACY)[0] for part in parts]
    points = np.concatenate([part.points for part in cells])
    diagonal = kernel.diagonal(points)
    rank = min(len(points), _MOST_RANK, max(_MOST_FEATURES // len(points), 1))
    features = pivoted_factor(
        lambda j: kernel.matrix(points[j : j + 1], points)[0], diagonal, _ACCURACY * diagonal.mean(), rank
    )
    missed = np.maximum(diagonal - (features**2).sum(axis=1), 0)  # By the factor; it is nearly uncorrelated.

    squares = []
    for batch in np.array_split(np.arange(resamples), resamples * len(points) // _MOST_CHANGES + 1):
        changes = np.hstack(
            [
                _weight_changes(cell.weights, len(part.points), len(batch), rng)
                for part, cell in zip(parts, cells, strict=True)
            ]
        )
        squares.append(((changes @ features) ** 2).sum(axis=1) + changes**2 @ missed)
    return np.sqrt(np.concatenate(squares))


def _weight_changes(weights: Array, samples: int, resamples: int, rng: np.random.Generator) -> Array:
    return rng.multinomial(samples, weights / weights.sum(), resamples) / samples - weights
