"""The fast bound on P(margin > 0) over a Gaussian MMD ball.

In units of the bandwidth every such problem lives on one lattice with the limit on a node, so all share one
Toeplitz Gram matrix and the samples enter only as a histogram. The solver proposes a function f. `_majorant`
then proves, between the nodes and beyond the window too, that F = (f − low) / (high − low) is at least 0 on
the support and at least 1 where it is unsafe. Hence risk ≤ E[F] + radius · ‖f‖ / (high − low).
"""

import math

import numpy as np

from drmpc._shared.jit import jit
from drmpc._shared.types import Array, Indices
from drmpc.risk.kernels._evaluate import AXES, dot
from drmpc.risk.kernels.bandwidth import half_tolerance, line_bandwidth
from drmpc.risk.sets.mmd._active_set import Candidates, combine_rows, solve
from drmpc.risk.statistics.bounds import betting_bound, choose_stake, fitting_slack, split

SMALLEST_RADIUS = 2e-3  # Under it the lattice is too coarse to be tight.

_PER_BANDWIDTH = 16
_SPACING = 1 / _PER_BANDWIDTH
_REACH = 26 * _PER_BANDWIDTH  # Samples farther than this from their median do not shape f.
_PADDING = 88
_MOST_NODES = 2 * (_REACH + _PADDING) + 4
_KERNEL = np.exp(-np.minimum(0.5 * (np.arange(-_MOST_NODES, _MOST_NODES + 1) * _SPACING) ** 2, 300))
_MOST_ATOMS = 160
_QUANTILES = 128  # Order statistics that stand for a large sample in the median bandwidth
_GAP = 1e-4
_ROUNDING = 1e-13  # Bounds the error of a sum of kernel values whose weights add up to 2.


def lattice_bounds(
    margins: Array,
    limits: Array,
    radius: float,
    bandwidth: float | None,
    scale: float,
    ends: Array,
    delta: float | None,
) -> tuple[Array, Array]:
    """Bounds on P(margin > limit), and bandwidths, for `margins` (entry, sample) whose supports have `ends` (entry, 2).

    Without a `bandwidth` it is `scale` times the median one. NaN marks an entry that does not suit the lattice.
    """
    if limits.any():
        margins, ends = margins - limits[:, None], ends - limits[:, None]
    if delta is None:
        fitting, testing, slack = np.sort(margins, axis=1), margins[:, :0], 0.0
    else:
        first, second = split(margins.shape[1])
        fitting, testing, slack = margins.take(first, 1), margins.take(second, 1), fitting_slack(len(first))
        fitting.sort(axis=1)
    fitting, testing = np.ascontiguousarray(fitting), np.ascontiguousarray(testing)
    bounds, bandwidths = np.full(len(margins), np.nan), np.empty(len(margins))
    for entry, ordered in enumerate(fitting):
        width = bandwidths[entry] = bandwidth or scale * _bandwidth(ordered, delta is None)
        if width > 0:
            lower, upper = ends[entry]
            bounds[entry] = _bound(
                _KERNEL, ordered, testing[entry], width, lower, upper, radius, slack, delta or 0.0
            )
    return bounds, bandwidths


@jit
def _bandwidth(ordered: Array, exact: bool) -> float:
    count = len(ordered)
    # Thinning could miss the few samples that differ from the rest.
    exact = exact or count <= 2 * _QUANTILES or ordered[count // 4] == ordered[3 * count // 4]
    size = count if exact else _QUANTILES
    points, cumulative = np.empty(size), np.zeros(size + 1)
    for i in range(size):
        points[i], cumulative[i + 1] = ordered[(2 * i + 1) * count // (2 * size)], i + 1
    return line_bandwidth(points, cumulative, half_tolerance(count) if exact else 3e-3)


@jit
def _histogram(samples: Array, origin: float, width: float, first: float, last: float, count: int) -> Array:
    """Linear binning. Samples outside nodes `first` to `last` go to one more bin, past the window."""
    weights, share, inverse = np.zeros(count + 1), 1 / len(samples), _PER_BANDWIDTH / width
    for sample in samples:
        position = (sample - origin) * inverse
        if first <= position < last:
            node = np.uint32(position)
            part = (position - node) * share
            weights[node] += share - part
            weights[node + 1] += part
        else:
            weights[count] += share
    return weights


@jit
def _bound(
    kernel: Array,
    ordered: Array,
    testing: Array,
    width: float,
    lower: float,
    upper: float,
    radius: float,
    slack: float,
    delta: float,
) -> float:
    """One entry. f is fitted to `ordered`, and averaged over `testing` if there is a `delta`."""
    spacing, median = width * _SPACING, ordered[len(ordered) // 2]
    if not abs(median) < 1e9 * width:  # Positions would lose their digits.
        return np.nan
    left, right = 0, len(ordered) - 1
    while ordered[left] < median - _REACH * spacing:
        left += 1
    while ordered[right] > median + _REACH * spacing:
        right -= 1
    ignored = left
    for i in range(right + 1, len(ordered)):
        ignored += ordered[i] <= 0
    if ignored > (0.1 * radius + slack) * len(ordered):  # Each would count as a violation.
        return np.nan

    # Nodes are numbered from the window's left end. The support is rounded outwards.
    offset = np.floor(ordered[left] / spacing) - _PADDING
    end = upper if upper <= median + _REACH * spacing else ordered[right]  # A near end tightens the bound.
    count = int(np.floor(end / spacing) - offset) + _PADDING + 2
    origin, limit = offset * spacing, -offset
    first, last = np.floor(lower / spacing - 1e-6) - offset, np.ceil(upper / spacing + 1e-6) - offset
    fitted = _histogram(ordered, origin, width, _PADDING - 0.5, count - _PADDING - 0.5, count)

    start, nodes = np.empty(count, np.int64), np.empty(count, np.int64)
    loss, embedding = np.empty(count + 1), np.zeros(count + 1)
    for j in range(count):
        start[j], nodes[j] = _MOST_NODES - j, j
        loss[j] = (1.0 if j >= limit else 0.0) if first <= j <= last else -np.inf
    loss[count] = 1.0 if last > count - 2 else 0.0 if first < 1 else -np.inf
    inner = count - 2 * _PADDING + 2
    combine_rows(kernel, start, nodes[_PADDING - 1 :], fitted[_PADDING - 1 :], inner, embedding)
    norm = dot(embedding, fitted, count)

    atoms, weights = np.empty(_MOST_ATOMS, np.int64), np.empty(_MOST_ATOMS)
    seeds = _seed(embedding, loss, limit, atoms, weights)
    data = Candidates(kernel, start, np.empty((0, AXES)), np.empty((0, 0)), embedding, loss, norm, 0.0)
    size, _ = solve(data, radius + slack, _GAP, atoms, weights, seeds, 1e-3)

    values, coefficients = np.empty(count), np.empty(count)
    for j in range(count):
        values[j], coefficients[j] = -embedding[j], -fitted[j]
    combine_rows(kernel, start, atoms, weights, size, values)
    for i in range(size):
        if atoms[i] < count:
            coefficients[atoms[i]] += weights[i]
    majorant = np.empty(count + 1)
    norm, ceiling = _majorant(kernel, values, coefficients, limit, first, last, majorant)
    if not norm < np.inf:
        return 1.0
    seen = _histogram(ordered, origin, width, 0.0, count - 1.0, count)
    if delta == 0:
        return min(dot(majorant, seen, count + 1) + radius * norm, 1.0)
    stake = choose_stake(majorant, seen, len(ordered), len(testing), ceiling, delta)
    # The logarithm is concave, so betting on the binned values is the cautious side.
    seen = _histogram(testing, origin, width, 0.0, count - 1.0, count)
    return min(betting_bound(majorant, seen, len(testing), stake, delta) + radius * norm, 1.0)


@jit
def _seed(embedding: Array, loss: Array, limit: float, atoms: Indices, weights: Array) -> int:
    """A first guess at the atoms: the limit, the far atom, and evenly spaced nodes where the mass is."""
    count, seeds, peak = len(loss) - 1, 0, 0
    for j in range(count):
        if embedding[j] > embedding[peak] and loss[j] >= 0:
            peak = j
    if loss[peak] < 0:
        while loss[peak] < 0:
            peak += 1
    for j in range(count + 1):
        spaced = j == peak or ((j - peak) % 24 == 0 and embedding[j] > 0.03 and abs(j - limit) > 12)
        if loss[j] >= 0 and (spaced or j == count or (j == limit and embedding[j] > 1e-4)):
            atoms[seeds], weights[seeds] = j, embedding[j] + 0.01
            seeds += 1
    return seeds


@jit
def _majorant(
    kernel: Array, values: Array, coefficients: Array, limit: float, first: float, last: float, out: Array
) -> tuple[float, float]:
    """Fill `out` so that its linear interpolation is at least F, and its last bin F beyond the window.

    `values` is f = Σ coefficients · φ(node) on the nodes. Returns the norm of F's RKHS part (infinite if f
    proves nothing) and a bound on `out`.
    """
    count = len(values)
    norm = math.sqrt(max(dot(values, coefficients, count), 0.0) + 2 * _ROUNDING)
    # |f''''| ≤ √105 ‖f‖. So on a cell h² f'' is within `unknown` of the second differences at its ends.
    unknown = (1 / 12 + 1 / 8) * math.sqrt(105) * norm * _SPACING**4 + 4 * _ROUNDING
    below, above = 0.0, 0.0  # Bounds on f from the second node, and the last but one, outwards
    for j in range(count):
        tail = coefficients[j] * kernel[_MOST_NODES + max(min(j - 1, count - 2 - j), 0)]
        below, above = below + min(tail, 0.0), above + max(tail, 0.0)
    low = below if first < 1 or last > count - 2 else np.inf
    high = below if last > count - 2 or (first < 1 and limit < 1) else np.inf

    for j in range(count + 1):
        out[j] = above if j < 2 or j >= count - 2 else -np.inf
    for j in range(1, count - 2):
        rise = values[j + 1] - values[j]
        bends = rise - values[j] + values[j - 1], values[j + 2] - values[j + 1] - rise
        convex, bulge = max(max(bends) + unknown, 1e-300), max(unknown - min(bends), 0.0) / 8
        out[j], out[j + 1] = max(out[j], values[j] + bulge), max(out[j + 1], values[j + 1] + bulge)
        if first <= j < last:
            where = min(max(0.5 - rise / convex, 0.0), 1.0)
            least = values[j] + where * (rise - 0.5 * convex * (1 - where))
            low = min(low, least)
            if j >= limit:
                high = min(high, least)

    low, high = low - _ROUNDING, high - _ROUNDING
    if not 1e-9 < high - low < np.inf:
        return np.inf, 1.0
    ceiling = 1.0
    for j in range(count + 1):
        out[j] = max(out[j] + _ROUNDING - low, 0.0) / (high - low)
        ceiling = max(ceiling, out[j])
    return norm / (high - low), ceiling
