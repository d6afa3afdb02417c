"""The median heuristic: bandwidth = median distance between distinct samples / √2.

Equal samples are left out of the median. A weight of 2 then equals a duplicate, and samples that take few
values still get a positive bandwidth.
"""

import math

import numpy as np

from drmpc._shared.jit import helper, jit
from drmpc._shared.types import Array
from drmpc.risk.losses.samples import weighted_only

_MOST_POINTS = 3000  # For all pairwise distances in several dimensions
_MOST_EXACT = 20_000  # Points on the line whose median distance is found exactly
_EXACT = 1e-14  # Round-off in a share of the pairs
_NEAR_ENOUGH = 1e-7  # Far under the sampling error of that share
_MEDIAN_PER_IQR = 0.7  # Of normal samples: their median distance over their interquartile range
_SECANT_TURNS = 8  # After so many, every other step is a bisection, which is sure to end.
_BOTH_MIDDLES = (0.5 - 1e-12, 0.5 + 1e-12)  # Quantiles that differ where the median falls between two values


@helper
def _pairs_within(ordered: Array, cumulative: Array, distance: float) -> tuple[float, float, float]:
    """The weight of the pairs at most `distance` apart, the largest such distance, and the next one."""
    weight = 0.0
    below = 0.0
    above = np.inf
    j = 0  # The last point within `distance` of point i
    for i in range(len(ordered)):
        while j + 1 < len(ordered) and ordered[j + 1] - ordered[i] <= distance:
            j += 1
        weight += (cumulative[i + 1] - cumulative[i]) * (cumulative[j + 1] - cumulative[i + 1])
        below = max(below, ordered[j] - ordered[i])
        if j + 1 < len(ordered):
            above = min(above, ordered[j + 1] - ordered[i])
    return weight, below, above


@helper
def half_tolerance(count: int) -> float:
    """How near to half the pairs the median must be: exactly, unless there are too many for that to matter."""
    return _EXACT if count <= _MOST_EXACT else _NEAR_ENOUGH


@helper
def line_bandwidth(ordered: Array, cumulative: Array, tolerance: float) -> float:
    """The bandwidth of sorted points on the line, or 0 if all are equal, without listing their pairs.

    `cumulative[i]` is the weight before point i. The share of the pairs within a distance rises with it, and
    a secant search keeps low ≤ median ≤ high until that share is within `tolerance` of a half.
    """
    count = len(ordered)
    high = ordered[count - 1] - ordered[0]
    if high == 0:
        return 0.0
    ties, _, low = _pairs_within(ordered, cumulative, 0.0)
    pairs = _pairs_within(ordered, cumulative, high)[0] - ties
    guess = _MEDIAN_PER_IQR * (ordered[3 * count // 4] - ordered[count // 4])
    last_guess = 0.0
    last_share = 0.0
    turn = 0
    while low < high:
        if (turn > _SECANT_TURNS and turn % 2 == 1) or not low <= guess < high:
            guess = math.sqrt(low) * math.sqrt(high)
            guess = guess if low <= guess < high else low
        weight, below, above = _pairs_within(ordered, cumulative, guess)
        share = (weight - ties) / pairs
        if abs(share - 0.5) <= tolerance:
            return 0.5 * (below + above) / math.sqrt(2)
        if share > 0.5:
            high = below
        else:
            low = above
        secant = guess + (0.5 - share) * (guess - last_guess) / (share - last_share)
        last_guess = guess
        last_share = share
        guess = secant
        turn += 1
    return low / math.sqrt(2)


_compiled_line_bandwidth = jit(line_bandwidth)  # For Python to call


def median_bandwidth(points: Array, weights: Array) -> float:
    """The bandwidth of (n, d) points; in several dimensions, of at most 3,000 of them."""
    points, weights = weighted_only(points, weights)
    weights = weights / weights.max()
    if points.shape[1] == 1:
        order = np.argsort(points[:, 0])
        cumulative = np.append(0.0, np.cumsum(weights[order]))
        return _compiled_line_bandwidth(points[order, 0], cumulative, half_tolerance(len(order)))
    return _median_distance(points, weights) / math.sqrt(2)


def _median_distance(points: Array, weights: Array) -> float:
    from scipy.spatial.distance import pdist

    if len(points) > _MOST_POINTS:
        distinct = np.flatnonzero((points != points[0]).any(axis=1))[:1]  # Keeps a rare second value in.
        chosen = np.random.default_rng(0).choice(len(points), _MOST_POINTS, replace=False)
        chosen = np.union1d(chosen, np.append(distinct, 0))
        points = points[chosen]
        weights = weights[chosen]
    distances = pdist(points)
    apart = distances > 0
    if not apart.any():
        return 0.0
    if weights.min() == weights.max():
        return float(np.median(distances[apart]))
    pairs = np.outer(weights, weights)[np.triu_indices(len(points), 1)][apart]
    middle = np.quantile(distances[apart], _BOTH_MIDDLES, weights=pairs, method="inverted_cdf")
    return float(middle.mean())
