"""The time axis of a run. In a backtest it has the log's own times, and its lines break at long gaps."""

import math
from itertools import pairwise
from typing import TYPE_CHECKING

import numpy as np

from drmpc._shared.types import Array, Indices, Mask
from drmpc.reporting.style import labelled, literal
from drmpc.results.simulation import Simulation

if TYPE_CHECKING:
    from matplotlib.axes import Axes

MOST_POINTS = 1_000  # Of a line over time: about one for each pixel
_LONG_GAP = 0.01  # Of the whole span. A shorter one is hardly seen.
_SKIPS_A_STEP = 1.5  # In steps: between one and two, so that round-off decides nothing
_DAYS = 2  # Their place among the formats of Matplotlib's dates
_MOST_DATE_TICKS = 6  # More would touch on a narrow panel.


class Timeline:
    """Cuts a run into windows of equal length, none of which spans a long gap, and places them on the x axis.

    Args:
        simulation: The run.
        axes: Their x axis is set up for its times.
        points: How many steps are drawn. The state at the end counts as one more.
        most: The number of windows, before those that gaps add.

    Attributes:
        starts: The first step of each window.
    """

    def __init__(self, simulation: Simulation, axes: "Axes", points: int, most: int) -> None:
        self._times = times_on(axes, simulation)
        jumps = np.diff(self._times[:points])
        span = self._times[-1] - self._times[0]
        is_long = (jumps > _LONG_GAP * span) & _is_gap(self._times)[: len(jumps)]
        self._resumed = np.flatnonzero(is_long) + 1
        length = math.ceil(points / most)
        # The windows share out what is left over: a short one at the end would show a rate that is mostly noise.
        parts = [
            np.linspace(start, stop, math.ceil((stop - start) / length), endpoint=False).astype(int)
            for start, stop in pairwise([0, *self._resumed.tolist(), points])
        ]
        self.starts: Indices = np.concatenate(parts)
        self._stops = np.append(self.starts[1:], points)

    def line(self, values: Array, offset: int = 0) -> tuple[Array, Array]:
        """The x and y of one value for each window, at its start or `offset` steps later."""
        breaks = np.searchsorted(self.starts, self._resumed)
        return _broken(self._times[self.starts + offset], values, breaks)

    def levels(self, values: Array) -> tuple[Array, Array]:
        """Likewise, with each value held over its window."""
        breaks = 2 * np.searchsorted(self.starts, self._resumed)
        x = self._times[np.column_stack([self.starts, self._stops - 1]).ravel()]
        return _broken(x, np.repeat(values, 2), breaks)


def _broken(x: Array, y: Array, breaks: Indices) -> tuple[Array, Array]:
    """A line that is not drawn up to these of its points."""
    return np.insert(x, breaks, x[breaks - 1]), np.insert(y, breaks, np.nan)


def times_on(axes: "Axes", simulation: Simulation) -> Array:
    """When each step begins and the last one ends, as these axes take them, (step + 1,)."""
    from matplotlib import dates

    if simulation.log_times is None:
        axes.set_xlabel(literal(labelled("time", simulation.time_unit)))
        return np.arange(simulation.steps + 1, dtype=np.float64) * simulation.dt
    times = simulation.log_times
    if times.dtype.kind == "M":
        times = dates.date2num(simulation.step_times.tz_localize(None))
        locator = dates.AutoDateLocator(minticks=2, maxticks=_MOST_DATE_TICKS)
        axes.xaxis.set_major_locator(locator)
        formatter = dates.ConciseDateFormatter(locator)
        # The corner names only the last tick's month, so each day gets its own.
        formatter.formats[_DAYS] = formatter.zero_formats[_DAYS] = "%d %b"
        formatter.offset_formats[_DAYS] = "%Y"
        axes.xaxis.set_major_formatter(formatter)
        axes.set_xlabel("")
    return np.append(times, times[-1] + _usual_step(times))


def means_from(starts: Indices, values: Array | Mask) -> Array:
    """The mean of (episode, step) values in each window that begins at one of the `starts`, skipping NaN."""
    sums = np.add.reduceat(np.nan_to_num(values).sum(axis=0), starts)
    counts = np.add.reduceat((~np.isnan(values)).sum(axis=0), starts)
    return sums / np.where(counts, counts, np.nan)


def _usual_step(times: Array) -> float:
    return float(np.median(np.diff(times))) if len(times) > 1 else 0.0


def _is_gap(times: Array) -> Mask:
    return np.diff(times) > _SKIPS_A_STEP * _usual_step(times)
