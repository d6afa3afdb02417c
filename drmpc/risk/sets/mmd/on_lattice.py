"""The fast bound on P(margin > 0) over a Gaussian MMD ball.

In units of the bandwidth every such problem lives on one lattice with the limit on a node, so all share one
Toeplitz Gram matrix and the samples enter only as a histogram. The solver proposes a function f. `_majorant`
then proves, between the nodes and beyond the window too, that F = (f − low) / (high − low) is at least 0 on
the support and at least 1 where it is unsafe. Hence risk ≤ E[F] + radius · ‖f‖ / (high − low).

`_fit` gives that witness as a table, and `_tally` prepares any samples for its test.
"""

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from drmpc._shared.jit import jit
from drmpc._shared.types import Array, Indices
from drmpc.risk.kernels._evaluate import AXES, dot
from drmpc.risk.kernels.bandwidth import half_tolerance, line_bandwidth
from drmpc.risk.search.consistency import checked_upper
from drmpc.risk.sets.base import MarginBounds
from drmpc.risk.sets.mmd._active_set import Candidates, combine_rows, solve
from drmpc.risk.sets.witness import BinnedFunction, Tally, Witness, tested_bound
from drmpc.risk.statistics.bounds import fitting_slack, split

SMALLEST_RADIUS = 2e-3  # Under it the lattice is too coarse to be tight.

_PER_BANDWIDTH = 16
_SPACING = 1 / _PER_BANDWIDTH
_REACH = 26 * _PER_BANDWIDTH  # Samples farther than this from their median do not shape f.
_PADDING = 88  # Nodes on each side of the samples. Across them the kernel falls to 3e-7.
_MOST_NODES = 2 * (_REACH + _PADDING) + 4
_LEAST_LOG = -300  # Keeps products of kernel values clear of subnormal numbers, which are slow.
_KERNEL = np.exp(np.maximum(-0.5 * (np.arange(-_MOST_NODES, _MOST_NODES + 1) * _SPACING) ** 2, _LEAST_LOG))
_FARTHEST = 1e9  # In bandwidths from the limit. Beyond it positions would lose their digits.
_IGNORED_SHARE = 0.1  # Of the radius: the share of samples that may be written off as violations
_OUTWARDS = 1e-6  # In nodes. Rounding must not move an end of the support inwards.

_POINTS_PER_INTERVAL = 3

_QUANTILES = 128  # Order statistics that stand for a large sample in the median bandwidth
_THINNED_TOLERANCE = 3e-3  # Of the median of their distances

# These steer the solver. No proof rests on them.
_MOST_ATOMS = 160
_GAP = 1e-4
_FIRST_STEP = 1e-3
_SEED_SPACING = 24  # In nodes; worst cases have an atom about every one and a half bandwidths.
_SEED_EMBEDDING = 0.03  # Under it there is too little mass near a node to seed it.
_LIMIT_EMBEDDING = 1e-4  # Likewise for the limit, which draws mass from farther away.
_SEED_WEIGHT = 0.01  # Keeps every first weight above 0.

_ROUNDING = 1e-13  # Bounds the error of a sum of kernel values whose weights add up to 2.
_LEAST_JUMP = 1e-9  # Of f across the limit. A smaller one is lost in rounding.
_TINY = 1e-300


class LatticeBall(NamedTuple):
    """A Gaussian MMD ball on the line."""

    radius: float
    bandwidth: float  # 0 for `scale` times the median one
    scale: float


class _Window(NamedTuple):
    """A stretch of the lattice. Its nodes are numbered from 0 at the left."""

    origin: float  # The margin at node 0
    bandwidth: float
    size: int  # The number of nodes; 0 if the samples do not suit the lattice
    limit: float  # The node at the margin 0, which may lie outside the window
    first: float  # The ends of the support as nodes, rounded outwards
    last: float


class _Table(NamedTuple):
    """A witness: the linear interpolation of `values` on the window's nodes, and the last value beyond them."""

    window: _Window
    values: Array
    price: float
    ceiling: float


@dataclass(frozen=True, eq=False)
class _TabulatedFunction(BinnedFunction):
    table: _Table
    limit: float

    def __call__(self, points: Array) -> Array:
        beyond = self.table.values[-1]
        nodes = np.arange(self.table.window.size)
        return np.interp(self._positions(points[:, 0]), nodes, self.table.values[:-1], beyond, beyond)

    def largest(self, intervals: Array) -> Array:
        """Its largest value on each (low, high) row, which it takes at an end or at a node."""
        spans = np.ceil(np.clip(self._positions(intervals), 0, self.table.window.size)).astype(np.int64)
        at_nodes = np.maximum.reduceat(self.table.values, spans.ravel())[::2]
        at_ends = np.maximum(self(intervals[:, :1]), self(intervals[:, 1:]))
        return np.where(spans[:, 0] < spans[:, 1], np.maximum(at_nodes, at_ends), at_ends)

    def _positions(self, margins: Array) -> Array:
        window = self.table.window
        return (margins - self.limit - window.origin) * (_PER_BANDWIDTH / window.bandwidth)

    def tally(self, points: Array) -> Tally:
        return _tally(self.table, points[:, 0] - self.limit)


def lattice_witness(
    ball: LatticeBall, margins: Array, limit: float, lower: float, upper: float, slack: float
) -> tuple[Witness, float] | None:
    """A witness for P(margin > limit) on the support [lower, upper], and its bandwidth; None if they do not suit."""
    ordered = np.sort(margins - limit)
    window = _window(ball, ordered, float(lower - limit), float(upper - limit), float(slack))
    if window.size == 0:
        return None
    table = _fit(_KERNEL, ordered, window, ball.radius, float(slack))
    return Witness(_TabulatedFunction(table, limit), table.price, lambda: table.ceiling), window.bandwidth


def interval_witness(ball: LatticeBall, intervals: Array, limit: float, ends: Array, slack: float) -> Witness:
    """A witness for a margin that lies anywhere in each (low, high) row. The ball must have a bandwidth.

    It is fitted to both ends and a point between them. Each of the three can be where F is largest, so each must
    weigh as much against the radius as a whole sample does.
    """
    low, high = (intervals - limit).T
    between = low + (high - low) * np.linspace(0, 1, len(low))
    ordered = np.sort(np.concatenate([low, between, high]))
    median = ordered[len(ordered) // 2]
    reach = (_REACH - 1) * _SPACING * ball.bandwidth
    ordered = np.clip(ordered, median - reach, median + reach)
    lower = ends[0] - limit if ends[0] - limit <= low.min() else -np.inf
    window = _window(ball, ordered, float(lower), float(ends[1] - limit), float(slack))
    if window.size == 0:
        return Witness.constant(1.0)
    table = _fit(_KERNEL, ordered, window, ball.radius / _POINTS_PER_INTERVAL, slack / _POINTS_PER_INTERVAL)
    return Witness(
        _TabulatedFunction(table, limit).largest, _POINTS_PER_INTERVAL * table.price, lambda: table.ceiling
    )


def lattice_bounds(
    ball: LatticeBall, margins: Array, limits: Array, ends: Array, delta: float | None
) -> MarginBounds:
    """As `AmbiguitySet.margin_bounds`. A risk of NaN marks an entry that does not suit the lattice."""
    if limits.any():
        margins = margins - limits[:, None]
        ends = ends - limits[:, None]
    if delta is None:
        fitting = margins.copy()
        testing = fitting
        slack = 0.0
    else:
        fitting, testing = (margins.take(rows, axis=1) for rows in split(margins.shape[1]))
        slack = fitting_slack(fitting.shape[1])
    fitting.sort(axis=1)
    risk, bandwidth, violated = _bounds(
        _KERNEL, ball, fitting, np.ascontiguousarray(testing), np.array(ends, float), slack, delta or 0.0
    )
    return MarginBounds(checked_upper(risk, violated, scale=1.0), bandwidth)


@jit
def _bounds(
    kernel: Array, ball: LatticeBall, fitting: Array, testing: Array, ends: Array, slack: float, delta: float
) -> tuple[Array, Array, Array]:
    """For each entry: the risk, the bandwidth, and the share of violations in the samples that it was tested on.

    With a `delta` of 0 the ball is around the samples themselves, and the witness is only averaged.
    """
    risk = np.full(len(fitting), np.nan)
    bandwidth = np.empty(len(fitting))
    violated = np.zeros(len(fitting))
    for entry in range(len(fitting)):
        window = _window(ball, fitting[entry], ends[entry, 0], ends[entry, 1], slack)
        bandwidth[entry] = window.bandwidth
        if window.size == 0:
            continue
        table = _fit(kernel, fitting[entry], window, ball.radius, slack)
        fitted = _tally(table, fitting[entry])
        if delta == 0:
            risk[entry] = min(dot(fitted.values, fitted.weights, len(fitted.values)) + table.price, 1.0)
        else:
            tested = _tally(table, testing[entry])
            risk[entry] = tested_bound(fitted, tested, tested.size, table.ceiling, table.price, delta)
        violated[entry] = _share_between(testing[entry], max(ends[entry, 0], 0.0), ends[entry, 1])
    return risk, bandwidth, violated


@jit
def _share_between(samples: Array, lower: float, upper: float) -> float:
    inside = 0
    for i in range(len(samples)):
        inside += (samples[i] > lower) & (samples[i] <= upper)
    return inside / len(samples)


@jit
def _tally(table: _Table, samples: Array) -> Tally:
    """The logarithm is concave, so betting on the binned values is the cautious side."""
    weights = _histogram(samples, table.window, 0.0, table.window.size - 1.0)
    return Tally(table.values, weights, len(samples))


@jit
def _histogram(samples: Array, window: _Window, first: float, last: float) -> Array:
    """Linear binning. Samples outside nodes `first` to `last` go to one more bin, past the window."""
    weights = np.zeros(window.size + 1)
    share = 1 / len(samples)
    density = _PER_BANDWIDTH / window.bandwidth
    for i in range(len(samples)):
        position = (samples[i] - window.origin) * density
        if first <= position < last:
            node = np.uint32(position)
            part = (position - node) * share
            weights[node] += share - part
            weights[node + 1] += part
        else:
            weights[window.size] += share
    return weights


@jit
def _median_bandwidth(ordered: Array, exact: bool) -> float:
    count = len(ordered)
    # Thinning could miss the few samples that differ from the rest.
    exact = exact or count <= 2 * _QUANTILES or ordered[count // 4] == ordered[3 * count // 4]
    size = count if exact else _QUANTILES
    points = np.empty(size)
    cumulative = np.zeros(size + 1)
    for i in range(size):
        points[i] = ordered[(2 * i + 1) * count // (2 * size)]
        cumulative[i + 1] = i + 1
    return line_bandwidth(points, cumulative, half_tolerance(count) if exact else _THINNED_TOLERANCE)


@jit
def _window(ball: LatticeBall, ordered: Array, lower: float, upper: float, slack: float) -> _Window:
    """The nodes that span the bulk of the `ordered` margins, whose support is [lower, upper]."""
    bandwidth = ball.bandwidth or ball.scale * _median_bandwidth(ordered, slack == 0)
    unsuited = _Window(0.0, bandwidth, 0, 0.0, 0.0, 0.0)
    median = ordered[len(ordered) // 2]
    if not abs(median) < _FARTHEST * bandwidth:
        return unsuited

    spacing = bandwidth * _SPACING
    left = 0
    while ordered[left] < median - _REACH * spacing:
        left += 1
    right = len(ordered) - 1
    while ordered[right] > median + _REACH * spacing:
        right -= 1
    ignored = left  # Safe samples outside the window, each of which would count as a violation
    for i in range(right + 1, len(ordered)):
        ignored += ordered[i] <= 0
    if ignored > (_IGNORED_SHARE * ball.radius + slack) * len(ordered):
        return unsuited

    offset = np.floor(ordered[left] / spacing) - _PADDING
    end = upper if upper <= median + _REACH * spacing else ordered[right]  # A near end tightens the bound.
    size = int(np.floor(end / spacing) - offset) + _PADDING + 2
    first = np.floor(lower / spacing - _OUTWARDS) - offset
    last = np.ceil(upper / spacing + _OUTWARDS) - offset
    return _Window(offset * spacing, bandwidth, size, -offset, first, last)


@jit
def _fit(kernel: Array, ordered: Array, window: _Window, radius: float, slack: float) -> _Table:
    """f is the embedding of the worst distribution on the nodes, less that of the samples."""
    size = window.size
    centre = _histogram(ordered, window, _PADDING - 0.5, size - _PADDING - 0.5)
    nodes = np.empty(size, np.int64)
    rows = np.empty(size, np.int64)  # Where each node's row of the Gram matrix starts in `kernel`
    for j in range(size):
        nodes[j] = j
        rows[j] = _MOST_NODES - j
    embedding = np.zeros(size + 1)
    occupied = size - 2 * _PADDING + 2
    combine_rows(kernel, rows, nodes[_PADDING - 1 :], centre[_PADDING - 1 :], occupied, embedding)

    loss = _losses(window)
    atoms = np.empty(_MOST_ATOMS, np.int64)
    weights = np.empty(_MOST_ATOMS)
    seeds = _seed(embedding, loss, window.limit, atoms, weights)
    norm = dot(embedding, centre, size)
    program = Candidates(kernel, rows, np.empty((0, AXES)), np.empty((0, 0)), embedding, loss, norm, 0.0)
    factor = np.empty((_MOST_ATOMS, _MOST_ATOMS))
    used, _ = solve(program, radius + slack, _GAP, atoms, weights, seeds, _FIRST_STEP, factor, 0)

    values = np.empty(size)
    coefficients = np.empty(size)
    for j in range(size):
        values[j] = -embedding[j]
        coefficients[j] = -centre[j]
    combine_rows(kernel, rows, atoms, weights, used, values)
    for i in range(used):
        if atoms[i] < size:
            coefficients[atoms[i]] += weights[i]
    return _majorant(kernel, window, values, coefficients, radius)


@jit
def _losses(window: _Window) -> Array:
    """At each node, and last for the far atom, which stands for all beyond the window. −inf bars a place."""
    loss = np.full(window.size + 1, -np.inf)
    for j in range(window.size):
        if window.first <= j <= window.last:
            loss[j] = j >= window.limit
    if window.last > window.size - 2:
        loss[window.size] = 1.0
    elif window.first < 1:
        loss[window.size] = 0.0
    return loss


@jit
def _seed(embedding: Array, loss: Array, limit: float, atoms: Indices, weights: Array) -> int:
    """A first guess at the atoms: the limit, the far atom, and evenly spaced nodes where the mass is."""
    far = len(loss) - 1
    peak = 0
    for j in range(far):
        if embedding[j] > embedding[peak] and loss[j] >= 0:
            peak = j
    while loss[peak] < 0:
        peak += 1
    seeds = 0
    for j in range(far + 1):
        spaced = (j - peak) % _SEED_SPACING == 0 and abs(j - limit) > _SEED_SPACING // 2
        in_bulk = spaced and embedding[j] > _SEED_EMBEDDING
        at_limit = j == limit and embedding[j] > _LIMIT_EMBEDDING
        if loss[j] >= 0 and (j in (peak, far) or in_bulk or at_limit):
            atoms[seeds] = j
            weights[seeds] = embedding[j] + _SEED_WEIGHT
            seeds += 1
    return seeds


@jit
def _beyond(kernel: Array, coefficients: Array) -> tuple[float, float]:
    """Lower and upper bounds on f from the second node, and the last but one, outwards."""
    below = 0.0
    above = 0.0
    for j in range(len(coefficients)):
        distance = max(min(j - 1, len(coefficients) - 2 - j), 0)
        tail = coefficients[j] * kernel[_MOST_NODES + distance]
        below += min(tail, 0.0)
        above += max(tail, 0.0)
    return below, above


@jit
def _majorant(kernel: Array, window: _Window, values: Array, coefficients: Array, radius: float) -> _Table:
    """A table that lies above F; the constant 1 if f proves nothing.

    `values` is f = Σ coefficients · φ(node) on the nodes. `low` bounds f from below on the support, and `high`
    on its unsafe part.
    """
    size = window.size
    norm = math.sqrt(max(dot(values, coefficients, size), 0.0) + 2 * _ROUNDING)
    # |f''''| ≤ √105 ‖f‖. So on a cell h² f'' is within `unknown` of the second differences at its ends.
    unknown = (1 / 12 + 1 / 8) * math.sqrt(105) * norm * _SPACING**4 + 4 * _ROUNDING
    below, above = _beyond(kernel, coefficients)
    open_left = window.first < 1
    open_right = window.last > size - 2
    low = below if open_left or open_right else np.inf
    high = below if open_right or (open_left and window.limit < 1) else np.inf

    table = np.empty(size + 1)
    for j in range(size + 1):
        table[j] = above if j < 2 or j >= size - 2 else -np.inf
    for j in range(1, size - 2):
        rise = values[j + 1] - values[j]
        left_bend = rise - values[j] + values[j - 1]
        right_bend = values[j + 2] - values[j + 1] - rise
        bulge = max(unknown - min(left_bend, right_bend), 0.0) / 8  # Of f over its chord
        table[j] = max(table[j], values[j] + bulge)
        table[j + 1] = max(table[j + 1], values[j + 1] + bulge)
        if window.first <= j < window.last:
            # On the cell, f lies above the parabola through its ends that has the largest curvature.
            curvature = max(max(left_bend, right_bend) + unknown, _TINY)
            where = min(max(0.5 - rise / curvature, 0.0), 1.0)
            least = values[j] + where * (rise - 0.5 * curvature * (1 - where))
            low = min(low, least)
            if j >= window.limit:
                high = min(high, least)

    low -= _ROUNDING
    high -= _ROUNDING
    if not _LEAST_JUMP < high - low < np.inf:
        table.fill(1.0)
        return _Table(window, table, 0.0, 1.0)
    ceiling = 1.0
    for j in range(size + 1):
        table[j] = max(table[j] + _ROUNDING - low, 0.0) / (high - low)
        ceiling = max(ceiling, table[j])
    return _Table(window, table, radius * (norm / (high - low)), ceiling)
