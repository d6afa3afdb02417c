"""Optimal transport from discrete distributions."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from drmpc._shared.types import Array, Indices
from drmpc.risk.losses.samples import Samples

MOST_PAIRS = 40_000_000  # A cost is stored for each pair of points: 320 MB a copy.
_BLOCK_PAIRS = 50_000  # Temporary arrays hold no more, so that they stay in the processor's cache.
_MOST_PRICES = 100  # The search ends after about ten, on a piecewise linear function.
_ROUND_OFF = 1e-12
_NO_PIVOT_LIMIT = 2**31 - 1  # At its own limit POT only warns, and returns a plan that is not optimal.


class Moves(NamedTuple):
    """Each sample sends the share `far_share` of its mass to its `far` target, and the rest to its `near` one."""

    upper: float  # On the mean gain of any moves within the budget
    near: Indices
    far: Indices
    far_share: float
    price: float  # λ, the gain from one more unit of the budget


class _Choice(NamedTuple):
    targets: Indices
    gain: float
    cost: float

    def bound(self, price: float, budget: float) -> float:
        return self.gain + price * (budget - self.cost)


def move_costs(points: Array, targets: Array, order: int, half: Array | None = None) -> Array:
    """The (n, m) values of ‖move‖^order from (n, d) `points` to their (n or 1, m, d) `targets`.

    With the (d,) half widths `half`, a move ends at the nearest point of the box around its target.
    """
    count, dimension = points.shape
    targets = np.broadcast_to(targets, (count, *targets.shape[1:]))
    costs = np.zeros(targets.shape[:2])
    for rows in _row_blocks(costs):
        for axis in range(dimension):
            offsets = targets[rows, :, axis] - points[rows, axis, None]
            if half is not None:
                offsets = np.maximum(np.abs(offsets) - half[axis], 0)
            costs[rows] += offsets**2
    costs **= order / 2
    return costs


def _row_blocks(costs: Array) -> Iterator[slice]:
    step = max(_BLOCK_PAIRS // costs.shape[1], 1)
    return (slice(start, start + step) for start in range(0, len(costs), step))


def best_targets(gains: Array, costs: Array, price: float) -> Indices:
    """For each sample, the target with the largest gain less `price` · cost. The `gains` are (n or 1, m)."""
    gains = np.broadcast_to(gains, costs.shape)
    return np.concatenate([(gains[rows] - price * costs[rows]).argmax(axis=1) for rows in _row_blocks(costs)])


def best_moves(gains: Array, costs: Array, weights: Array, budget: float) -> Moves:
    """Maximise the mean gain when sample i may go to target j at `costs[i, j]`, on a `budget` of mean cost.

    Where the mass ends is free, so this is no transport problem between two given distributions. Its dual is

        min over λ ≥ 0 of  λ · budget + Σ_i weights[i] · max_j (gains[i, j] − λ · costs[i, j]),

    which is convex and piecewise linear in the price λ. Each step tries where its two known pieces cross.
    """
    rows = np.arange(len(weights))
    gains = np.broadcast_to(gains, costs.shape)

    def choice(targets: Indices) -> _Choice:
        return _Choice(targets, float(weights @ gains[rows, targets]), float(weights @ costs[rows, targets]))

    far = choice(best_targets(gains, costs, 0.0))
    upper = far.gain
    if far.cost <= budget:
        return Moves(upper, far.targets, far.targets, 0.0, 0.0)
    near = choice(costs.argmin(axis=1))
    for _ in range(_MOST_PRICES):
        price = max(far.gain - near.gain, 0.0) / (far.cost - near.cost)
        best = choice(best_targets(gains, costs, price))
        bound = best.bound(price, budget)
        upper = min(upper, bound)
        if bound <= near.bound(price, budget) + _ROUND_OFF * abs(bound):
            break
        if best.cost > budget:
            far = best
        else:
            near = best
    return Moves(upper, near.targets, far.targets, (budget - near.cost) / (far.cost - near.cost), price)


def transport_distance(a: Samples, b: Samples, order: int) -> float:
    """The Wasserstein distance of that `order`, with the Euclidean norm."""
    cost = _cost_on_line if a.dimension == 1 else _cost_in_space
    return cost(a.merged(), b.merged(), order) ** (1 / order)


def _cost_on_line(a: Samples, b: Samples, order: int) -> float:
    """∫ |a's quantile − b's quantile|^order, for sorted samples. It spares the second that POT takes to import."""
    a_levels = np.cumsum(a.weights)
    b_levels = np.cumsum(b.weights)
    levels = np.unique(np.concatenate([[0.0], a_levels, b_levels]))
    a_quantiles = a.points[np.searchsorted(a_levels[:-1], levels[:-1], side="right"), 0]
    b_quantiles = b.points[np.searchsorted(b_levels[:-1], levels[:-1], side="right"), 0]
    return float(np.diff(levels) @ np.abs(a_quantiles - b_quantiles) ** order)


def _cost_in_space(a: Samples, b: Samples, order: int) -> float:
    import ot
    from scipy.spatial.distance import cdist

    if len(a.points) * len(b.points) > MOST_PAIRS:
        raise ValueError(
            f"the Wasserstein distance in several dimensions is limited to {MOST_PAIRS:,} pairs of points, "
            f"got {len(a.points):,} and {len(b.points):,} points"
        )
    costs = cdist(a.points, b.points) ** order  # `ot.dist` expands the square, and loses digits far from 0.
    unit = costs.max() or 1.0  # The network simplex has absolute tolerances.
    costs /= unit
    return float(unit * ot.emd2(a.weights, b.weights, costs, numItermax=_NO_PIVOT_LIMIT))
