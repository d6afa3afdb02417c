"""Fits and proves a witness for P(margin > 0) over a Gaussian MMD ball.

In units of the bandwidth every such problem lives on one lattice with the limit on a node, so all share one
Toeplitz Gram matrix and the samples enter only as a histogram. The solver proposes a function f. `_majorant`
then proves, between the nodes and beyond the window too, that F = (f − low) / (high − low) is at least 0 on
the support and at least 1 where it is unsafe. Hence risk ≤ E[F] + radius · ‖f‖ / (high − low).
"""

import math
from typing import NamedTuple

import numpy as np

from drmpc._shared.jit import helper, helper_allocating
from drmpc._shared.types import Array, Indices
from drmpc.risk.kernels._evaluate import dot
from drmpc.risk.kernels.bandwidth import half_tolerance, line_bandwidth
from drmpc.risk.sets.mmd._active_set import Candidates, combine_rows, optimise

PER_BANDWIDTH = 16
SPACING = 1 / PER_BANDWIDTH
REACH = 26 * PER_BANDWIDTH  # Samples farther than this from their median do not shape f.
_PADDING = 88  # Nodes on each side of the samples. Across them the kernel falls to 3e-7.
_MOST_NODES = 2 * (REACH + _PADDING) + 4
_LEAST_LOG = -300  # Keeps products of kernel values clear of subnormal numbers, which are slow.
KERNEL = np.exp(np.maximum(-0.5 * (np.arange(-_MOST_NODES, _MOST_NODES + 1) * SPACING) ** 2, _LEAST_LOG))
_FARTHEST = 1e9  # In bandwidths from the limit. Beyond it positions would lose their digits.
_IGNORED_SHARE = 0.1  # Of the radius: the share of samples that may be written off as violations
_OUTWARDS = 1e-6  # In nodes. Rounding must not move an end of the support inwards.

# A histogram goes through so many stretches in turn, since sorted samples would each wait for the same bin.
_STRETCHES = 4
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


class Window(NamedTuple):
    """A stretch of the lattice. Its nodes are numbered from 0 at the left."""

    origin: float  # The margin at node 0
    bandwidth: float
    size: int  # The number of nodes; 0 if the samples do not suit the lattice
    limit: float  # The node at the margin 0, which may lie outside the window
    first: float  # The ends of the support as nodes, rounded outwards
    last: float


class Table(NamedTuple):
    """A witness: the linear interpolation of `values` on the window's nodes, and the last value beyond them."""

    window: Window
    values: Array
    price: float
    ceiling: float


@helper_allocating
def histogram(samples: Array, window: Window, first: float, last: float) -> Array:
    """Linear binning. Samples outside nodes `first` to `last` go to one more bin, past the window."""
    count = len(samples)
    density = PER_BANDWIDTH / window.bandwidth
    nodes = np.empty(count, np.uint32)
    parts = np.empty(count)
    for i in range(count):  # On its own, this loop vectorises.
        position = (samples[i] - window.origin) * density
        position = position if (first <= position) & (position < last) else float(window.size)
        nodes[i] = np.uint32(position)
        parts[i] = position - nodes[i]

    totals = np.zeros(window.size + 1)
    passed_on = np.zeros(window.size + 1)  # To the next node
    stretch = count // _STRETCHES + 1
    for start in range(stretch):
        for number in range(_STRETCHES):
            sample = np.uintp(start + number * stretch)
            if sample < np.uintp(count):
                totals[nodes[sample]] += 1.0
                passed_on[nodes[sample]] += parts[sample]
    received = 0.0
    for node in range(len(totals)):
        totals[node] = (totals[node] - passed_on[node] + received) / count
        received = passed_on[node]
    return totals


@helper_allocating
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


@helper_allocating
def window_around(ball: LatticeBall, ordered: Array, lower: float, upper: float, slack: float) -> Window:
    """The nodes that span the bulk of the `ordered` margins, whose support is [lower, upper]."""
    bandwidth = ball.bandwidth or ball.scale * _median_bandwidth(ordered, slack == 0)
    unsuited = Window(0.0, bandwidth, 0, 0.0, 0.0, 0.0)
    median = ordered[len(ordered) // 2]
    if not abs(median) < _FARTHEST * bandwidth:
        return unsuited

    spacing = bandwidth * SPACING
    left = 0
    while ordered[left] < median - REACH * spacing:
        left += 1
    right = len(ordered) - 1
    while ordered[right] > median + REACH * spacing:
        right -= 1
    ignored = left  # Safe samples outside the window, each of which would count as a violation
    for i in range(right + 1, len(ordered)):
        ignored += ordered[i] <= 0
    if ignored > (_IGNORED_SHARE * ball.radius + slack) * len(ordered):
        return unsuited

    offset = np.floor(ordered[left] / spacing) - _PADDING
    end = upper if upper <= median + REACH * spacing else ordered[right]  # A near end tightens the bound.
    size = int(np.floor(end / spacing) - offset) + _PADDING + 2
    first = np.floor(lower / spacing - _OUTWARDS) - offset
    last = np.ceil(upper / spacing + _OUTWARDS) - offset
    return Window(offset * spacing, bandwidth, size, -offset, first, last)


@helper_allocating
def fit_table(kernel: Array, ordered: Array, window: Window, radius: float, slack: float) -> Table:
    """f is the embedding of the worst distribution on the nodes, less that of the samples."""
    size = window.size
    centre = histogram(ordered, window, _PADDING - 0.5, size - _PADDING - 0.5)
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
    program = Candidates(kernel, rows, np.empty((0, 0)), embedding, loss, norm, 0.0)
    factor = np.empty((_MOST_ATOMS, _MOST_ATOMS))
    used, _ = optimise(program, None, radius + slack, _GAP, atoms, weights, seeds, _FIRST_STEP, factor, 0)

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


@helper_allocating
def _losses(window: Window) -> Array:
    """At each node, and last for the far atom, which stands for all beyond the window. −inf bars a place."""
    loss = np.empty(window.size + 1)
    for j in range(window.size):
        loss[j] = j >= window.limit if window.first <= j <= window.last else -np.inf
    if window.last > window.size - 2:
        loss[window.size] = 1.0
    elif window.first < 1:
        loss[window.size] = 0.0
    else:
        loss[window.size] = -np.inf
    return loss


@helper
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


@helper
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


@helper_allocating
def _majorant(kernel: Array, window: Window, values: Array, coefficients: Array, radius: float) -> Table:
    """A table that lies above F; the constant 1 if f proves nothing.

    `values` is f = Σ coefficients · φ(node) on the nodes. `low` bounds f from below on the support, and `high`
    on its unsafe part.
    """
    size = window.size
    norm = math.sqrt(max(dot(values, coefficients, size), 0.0) + 2 * _ROUNDING)
    # |f''''| ≤ √105 ‖f‖. So on a cell h² f'' is within `unknown` of the second differences at its ends.
    unknown = (1 / 12 + 1 / 8) * math.sqrt(105) * norm * SPACING**4 + 4 * _ROUNDING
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
        for j in range(size + 1):
            table[j] = 1.0
        return Table(window, table, 0.0, 1.0)
    ceiling = 1.0
    for j in range(size + 1):
        table[j] = max(table[j] + _ROUNDING - low, 0.0) / (high - low)
        ceiling = max(ceiling, table[j])
    return Table(window, table, radius * (norm / (high - low)), ceiling)
