"""The nearest point beyond a plane or outside an ellipsoid."""

import numpy as np

from drmpc._shared.types import Array
from drmpc.risk.losses.samples import HUGE, TINY

_BISECTIONS = 45  # They narrow the logarithm below to 1e-12.
_LEAST_LOG = -30.0  # Of 1 − μ / s₁. Nearer to its pole μ is lost in round-off.
_PAST_SURFACE = 1e-9  # The margin given to a point that must count as outside the ellipsoid


def beyond_plane(points: Array, normal: Array, offset: float, lower: Array, upper: Array) -> Array:
    """For each point x, the nearest y with lower ≤ y ≤ upper and normal·y ≥ offset.

    It is clip(x + λ normal) for the least λ ≥ 0 that reaches the plane. Each pass takes the step that would
    reach it if no further axis were blocked. So λ is never too large, and a pass that falls short blocks an axis.
    """
    wall = np.where(normal > 0, upper, lower)
    has_walls = np.isfinite(wall).any()
    moved = points
    for _ in range(np.count_nonzero(normal) if has_walls else 1):
        direction = np.where(moved == wall, 0.0, normal)
        missing = np.maximum(offset - moved @ normal, 0)
        step = np.minimum(missing / np.maximum(direction @ normal, TINY), HUGE)
        moved = np.minimum(np.maximum(moved + step[:, None] * direction, lower), upper)
    return moved


def outside_ellipsoid(points: Array, squares: Array) -> tuple[Array, Array]:
    """For each point x, a lower bound on its distance to Σ y_j² / s_j ≥ 1, and a point y there.

    `squares` holds the squared semi-axes s₁ ≤ s₂ ≤ …. For any multiplier 0 ≤ μ < s₁, the Lagrangian
    |y − x|² − μ (Σ y_j² / s_j − 1) is least at y_j = x_j s_j / (s_j − μ), so by weak duality

        distance² ≥ μ (1 − Σ x_j² / (s_j − μ)).

    The best μ puts y on the surface. It can lie very near s₁, so the bisection is on ln(1 − μ / s₁).
    """
    least = squares[0]
    above_least = squares - least

    def gaps(logarithm: Array) -> Array:
        """s_j − μ, without cancellation."""
        return above_least + least * np.exp(logarithm)[:, None]

    low = np.full(len(points), _LEAST_LOG)
    high = np.zeros(len(points))
    for _ in range(_BISECTIONS):
        middle = (low + high) / 2
        outside = (points**2 * squares / gaps(middle) ** 2).sum(axis=1) > 1
        low = np.where(outside, middle, low)
        high = np.where(outside, high, middle)

    multiplier = -least * np.expm1(high)
    gap = gaps(high)
    squared_distances = multiplier * (1 - (points**2 / gap).sum(axis=1))
    nearest = points * squares / gap
    # What y still lacks is made up along the shortest axis, where the surface is nearest.
    missing = np.maximum(1 + _PAST_SURFACE - (nearest**2 / squares).sum(axis=1), 0)
    nearest[:, 0] = np.copysign(np.sqrt(nearest[:, 0] ** 2 + missing * least), points[:, 0])
    return np.sqrt(np.maximum(squared_distances, 0)), nearest  # A point that is outside has distance 0.
