"""The program behind `KernelBackoff`. For points z_j with values c_j, of which the first n are the scenarios:

    min over h of  max_{i ≤ n} h(z_i) + ε ‖h‖    subject to    h(z_j) ≥ c_j for every j.

By duality that is the largest mean of c over the MMD balls of radius ε around all weightings of the scenarios.
Each ball gives a lower bound, and its dual function is a valid h, which gives an upper one. The weights climb by
moving mass from the scenario where that function is least to the one where it is most.
"""

import numpy as np

from drmpc._shared.types import Array
from drmpc.risk.kernels.kernels import Kernel
from drmpc.risk.losses.samples import Samples
from drmpc.risk.sets.mmd.finite_program import Ball, FiniteProgram

_MOST_SOLVES = 40
_BALL_GAP = 1e-5  # To which each ball is solved
_FIRST_STRIDE = 0.3  # The mass that a first move takes
_GROWTH = 1.5  # Of the stride, after a move that raised the mean
_SHRINKAGE = 3.0  # After one that did not
# The search ends when the gap is under this share of the back-off, plus that share of the values' range.
_RELATIVE_GAP = 0.02
_ABSOLUTE_GAP = 1e-4


def least_majorant(kernel: Kernel, points: Array, values: Array, count: int, radius: float) -> float:
    """An upper bound on the program's value that is close to it.

    Args:
        kernel: The kernel of the RKHS.
        points: z, (point, dimension).
        values: c.
        count: n.
        radius: ε.
    """
    gram = kernel.matrix(points, points)
    scenarios = np.eye(count)
    weights = best_weights = scenarios[values[:count].argmax()]
    move = np.zeros(count)
    stride = _FIRST_STRIDE
    lower = -np.inf
    upper = values.max()
    for _ in range(_MOST_SOLVES):
        mean, dual, norm_term = _worst_mean(kernel, gram, points, values, weights, radius)
        upper = min(upper, (values - dual).max() + dual[:count].max() + norm_term)
        if mean > lower:
            lower = mean
            best_weights = weights
            stride = min(_GROWTH * stride, 1.0)
            source = np.where(weights > 0, dual[:count], np.inf).argmin()
            move = scenarios[dual[:count].argmax()] - scenarios[source]
        else:
            stride = min(stride, _movable(best_weights, move)) / _SHRINKAGE
        if upper - lower <= _RELATIVE_GAP * (upper - values[:count].max()) + _ABSOLUTE_GAP * np.ptp(values):
            break
        weights = best_weights + min(stride, _movable(best_weights, move)) * move
    return float(upper)


def _movable(weights: Array, move: Array) -> float:
    """The mass on the scenario that `move` takes from."""
    return float(-weights @ np.minimum(move, 0))


def _worst_mean(
    kernel: Kernel, gram: Array, points: Array, values: Array, weights: Array, radius: float
) -> tuple[float, Array, float]:
    """For the ball around one weighting: the worst mean, its dual function h at the points, and ε ‖h‖."""
    count = len(weights)
    embedding = gram[:, :count] @ weights
    ball = Ball(kernel, Samples(points[:count], weights), radius, float(weights @ embedding[:count]))
    seeds = ball.seeds()._replace(chosen=np.flatnonzero(weights), weights=weights[weights > 0])
    atoms = FiniteProgram(ball, points, embedding, seeds).solve(values, _BALL_GAP)
    dual = atoms.gain * (gram[:, atoms.chosen] @ atoms.weights - embedding)
    return float(atoms.weights @ values[atoms.chosen]), dual, radius**2 * atoms.gain
