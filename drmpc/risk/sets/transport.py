"""Optimal transport between discrete distributions."""

import numpy as np

from drmpc._shared.types import Array, Indices
from drmpc.risk.losses.samples import Samples

MOST_PAIRS = 40_000_000
_MOST_FLOWS = 250_000


def best_moves(
    gains: Array, costs: Array, weights: Array, budget: float
) -> tuple[float, Indices, Indices, float]:
    """Maximise the mean gain when sample i may go to target j at `costs[i, j]`, on a `budget` of mean cost.

    At a price λ each sample takes its best gain − λ · cost, and λ · budget plus their mean is an upper bound.
    Returns that bound, the choices just above and under the best price, and the share of the second.
    """
    rows = np.arange(len(weights))
    gains = np.broadcast_to(gains, costs.shape)

    def choose(price: float) -> tuple[Indices, float, float]:
        choice = (gains - price * costs).argmax(axis=1)
        spent = float(weights @ costs[rows, choice])
        return choice, spent, float(weights @ gains[rows, choice]) + price * (budget - spent)

    far, spent_far, upper = choose(0.0)
    if spent_far <= budget:
        return upper, far, far, 0.0
    near = costs.argmin(axis=1)
    spent_near = float(weights @ costs[rows, near])
    for _ in range(100):
        # The bound is convex and piecewise linear in the price; try where its two known pieces cross.
        gain_near, gain_far = (float(weights @ gains[rows, choice]) for choice in (near, far))
        price = max(gain_far - gain_near, 0.0) / (spent_far - spent_near)
        choice, spent, bound = choose(price)
        upper = min(upper, bound)
        if bound <= gain_near + price * (budget - spent_near) + 1e-12 * abs(bound):
            break
        if spent > budget:
            far, spent_far = choice, spent
        else:
            near, spent_near = choice, spent
    return upper, near, far, (budget - spent_near) / (spent_far - spent_near)


def transport_distance(a: Samples, b: Samples, order: int) -> float:
    """The Wasserstein distance of that `order`."""
    if a.dimension == 1:
        a, b = a.merged(), b.merged()
        shares = [np.cumsum(side.weights) for side in (a, b)]
        levels = np.unique(np.concatenate([[0.0], *shares]))
        first, second = (
            side.points[np.searchsorted(share[:-1], levels[:-1], side="right"), 0]
            for side, share in zip((a, b), shares, strict=True)
        )
        return float(np.diff(levels) @ np.abs(first - second) ** order) ** (1 / order)

    from scipy import optimize, sparse, spatial

    n, m = len(a.points), len(b.points)
    paired = n == m and np.ptp(a.weights) == np.ptp(b.weights) == 0
    if n * m > (MOST_PAIRS if paired else _MOST_FLOWS):
        raise ValueError(
            f"the Wasserstein distance in several dimensions is limited to {_MOST_FLOWS:,} pairs of points, or "
            f"{MOST_PAIRS:,} for samples of equal size, got {n:,} and {m:,} points"
        )
    costs = spatial.distance.cdist(a.points, b.points) ** order
    if paired:
        return float(costs[optimize.linear_sum_assignment(costs)].mean()) ** (1 / order)
    sums = sparse.vstack([sparse.kron(sparse.eye(n), np.ones(m)), sparse.kron(np.ones(n), sparse.eye(m))])
    unit = costs.max() or 1.0
    plan = optimize.linprog(costs.ravel() / unit, A_eq=sums, b_eq=np.concatenate([a.weights, b.weights]))
    return float(max(plan.fun, 0) * unit) ** (1 / order)
