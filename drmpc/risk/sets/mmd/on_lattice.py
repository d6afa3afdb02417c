"""The fast bound on P(margin > 0) over a Gaussian MMD ball: witnesses as tables on a lattice, and their tests."""

from dataclasses import dataclass

import numpy as np

from drmpc._shared.jit import helper, helper_allocating, jit
from drmpc._shared.types import Array, Indices
from drmpc.risk.kernels._evaluate import dot
from drmpc.risk.search.consistency import checked_upper
from drmpc.risk.sets.base import MarginBounds
from drmpc.risk.sets.mmd.lattice import (
    KERNEL,
    PER_BANDWIDTH,
    REACH,
    SPACING,
    LatticeBall,
    Table,
    Window,
    fit_table,
    histogram,
    window_around,
)
from drmpc.risk.sets.mmd.normal_witnesses import looks_normal, normal_table, shelf_for
from drmpc.risk.sets.witness import BinnedFunction, Tally, Witness, tested_bound
from drmpc.risk.statistics.bounds import fitting_slack, split

SMALLEST_RADIUS = 2e-3  # Under it the lattice is too coarse to be tight.

_POINTS_PER_INTERVAL = 3
_NO_COLUMNS = np.arange(0)


@dataclass(frozen=True, eq=False)
class _TabulatedFunction(BinnedFunction):
    table: Table
    limit: float

    def __call__(self, points: Array) -> Array:
        values = self.table.values
        positions = self._positions(points[:, 0])
        is_inside = (positions >= 0) & (positions <= self.table.window.size - 1)
        positions = np.where(is_inside, positions, 0.0)
        nodes = positions.astype(np.int64)  # `np.interp` would search for each.
        return np.where(is_inside, values[nodes] + (positions - nodes) * np.diff(values)[nodes], values[-1])

    def largest(self, intervals: Array) -> Array:
        """Its largest value on each (low, high) row, which it takes at an end or at a node."""
        spans = np.ceil(np.clip(self._positions(intervals), 0, self.table.window.size)).astype(np.int64)
        at_nodes = np.maximum.reduceat(self.table.values, spans.ravel())[::2]
        at_ends = np.maximum(self(intervals[:, :1]), self(intervals[:, 1:]))
        return np.where(spans[:, 0] < spans[:, 1], np.maximum(at_nodes, at_ends), at_ends)

    def _positions(self, margins: Array) -> Array:
        window = self.table.window
        return (margins - self.limit - window.origin) * (PER_BANDWIDTH / window.bandwidth)

    def tally(self, points: Array) -> Tally:
        return _compiled_tally(self.table, points[:, 0] - self.limit)


def lattice_witness(
    ball: LatticeBall, margins: Array, limit: float, lower: float, upper: float, slack: float
) -> tuple[Witness, float] | None:
    """A witness for P(margin > limit) on the support [lower, upper], and its bandwidth; None if they do not suit."""
    table = _fitted_table(ball, np.sort(margins - limit), lower - limit, upper - limit, slack)
    if table.window.size == 0:
        return None
    witness = Witness(_TabulatedFunction(table, limit), table.price, lambda: table.ceiling)
    return witness, table.window.bandwidth


def interval_witness(ball: LatticeBall, intervals: Array, limit: float, ends: Array, slack: float) -> Witness:
    """A witness for a margin that lies anywhere in each (low, high) row. The ball must have a bandwidth.

    It is fitted to both ends and a point between them. Each of the three can be where F is largest, so each must
    weigh as much against the radius as a whole sample does.
    """
    low, high = (intervals - limit).T
    between = low + (high - low) * np.linspace(0, 1, len(low))
    ordered = np.sort(np.concatenate([low, between, high]))
    median = ordered[len(ordered) // 2]
    reach = (REACH - 1) * SPACING * ball.bandwidth
    ordered = np.clip(ordered, median - reach, median + reach)
    lower = ends[0] - limit if ends[0] - limit <= low.min() else -np.inf
    for_one_point = ball._replace(radius=ball.radius / _POINTS_PER_INTERVAL)
    table = _fitted_table(for_one_point, ordered, lower, ends[1] - limit, slack / _POINTS_PER_INTERVAL)
    if table.window.size == 0:
        return Witness.constant(1.0)
    return Witness(
        _TabulatedFunction(table, limit).largest, _POINTS_PER_INTERVAL * table.price, lambda: table.ceiling
    )


def _fitted_table(ball: LatticeBall, ordered: Array, lower: float, upper: float, slack: float) -> Table:
    """`_table`, by way of `_bounds` with nothing to test. An entry of its own would compile the solver twice."""
    shelf = shelf_for(ball.radius, slack)
    fitting = ordered[None]
    ends = np.array([[lower, upper]], float)
    *_, table = _bounds(KERNEL, shelf, ball, fitting, fitting, _NO_COLUMNS, ends, float(slack), 0.0)
    return table


def lattice_bounds(
    ball: LatticeBall, margins: Array, limits: Array, ends: Array, delta: float | None
) -> MarginBounds:
    """As `AmbiguitySet.margin_bounds`. A risk of NaN marks an entry that does not suit the lattice."""
    if limits.any():
        margins = margins - limits[:, None]
        ends = ends - limits[:, None]
    if delta is None:
        fitting = margins.copy()
        tested = np.arange(margins.shape[1])
        slack = 0.0
    else:
        fitted, tested = split(margins.shape[1])
        fitting = margins.take(fitted, axis=1)
        slack = fitting_slack(len(fitted))
    fitting.sort(axis=1)
    shelf = shelf_for(ball.radius, slack)
    margins = np.require(margins, float, ["C", "W"])  # Each other kind of array would be compiled for.
    risk, bandwidth, violated, _ = _bounds(
        KERNEL, shelf, ball, fitting, margins, tested, np.array(ends, float), slack, delta or 0.0
    )
    return MarginBounds(checked_upper(risk, violated, scale=1.0), bandwidth)


@jit
def _bounds(
    kernel: Array,
    shelf: Array,
    ball: LatticeBall,
    fitting: Array,
    margins: Array,
    tested: Indices,
    ends: Array,
    slack: float,
    delta: float,
) -> tuple[Array, Array, Array, Table]:
    """For each entry: the risk, the bandwidth, and the share of violations in the samples that it was tested on.

    `fitting` has the sorted samples that choose the witness, and `tested` the columns of the `margins` that test it.
    With a `delta` of 0 the ball is around the samples themselves, and the witness is only averaged.
    The last entry's table is returned too.
    """
    risk = np.empty(len(fitting))
    bandwidth = np.empty(len(fitting))
    violated = np.empty(len(fitting))
    testing = np.empty(len(tested))
    table = _no_table(0.0)
    for entry in range(len(fitting)):
        table = _table(kernel, shelf, ball, fitting[entry], ends[entry, 0], ends[entry, 1], slack)
        bandwidth[entry] = table.window.bandwidth
        if table.window.size == 0 or len(tested) == 0:
            risk[entry] = np.nan
            violated[entry] = 0.0
            continue
        for i in range(len(tested)):
            testing[i] = margins[entry, np.uintp(tested[i])]
        fitted = _tally(table, fitting[entry])
        if delta == 0:
            risk[entry] = min(dot(fitted.values, fitted.weights, len(fitted.values)) + table.price, 1.0)
        else:
            tally = _tally(table, testing)
            risk[entry] = tested_bound(fitted, tally, tally.size, table.ceiling, table.price, delta)
        violated[entry] = _share_between(testing, max(ends[entry, 0], 0.0), ends[entry, 1])
    return risk, bandwidth, violated, table


@helper_allocating
def _table(
    kernel: Array, shelf: Array, ball: LatticeBall, ordered: Array, lower: float, upper: float, slack: float
) -> Table:
    """For the `ordered` margins, whose support is [lower, upper]. Its window has no nodes if they do not suit."""
    window = window_around(ball, ordered, lower, upper, slack)
    if window.size == 0:
        return _no_table(window.bandwidth)
    is_standard = ball.bandwidth == 0 and ball.scale == 1 and lower == -np.inf and upper == np.inf
    if slack > 0 and is_standard and looks_normal(ordered, window.bandwidth):
        return normal_table(kernel, shelf, ball.radius, ordered[len(ordered) // 2], window.bandwidth, slack)
    return fit_table(kernel, ordered, window, ball.radius, slack)


@helper_allocating
def _no_table(bandwidth: float) -> Table:
    return Table(Window(0.0, bandwidth, 0, 0.0, 0.0, 0.0), np.empty(0), 0.0, 1.0)


@helper
def _share_between(samples: Array, lower: float, upper: float) -> float:
    inside = 0
    for i in range(len(samples)):
        inside += (samples[i] > lower) & (samples[i] <= upper)
    return inside / len(samples)


@helper_allocating
def _tally(table: Table, samples: Array) -> Tally:
    """The logarithm is concave, so betting on the binned values is the cautious side."""
    weights = histogram(samples, table.window, 0.0, table.window.size - 1.0)
    return Tally(table.values, weights, len(samples))


_compiled_tally = jit(_tally)  # For Python to call
