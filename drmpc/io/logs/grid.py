"""Puts readings on an even grid. Each value there is one that was logged: none is averaged or interpolated."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from drmpc._shared.types import Array, Indices
from drmpc.io.limits import MAX_VALUES
from drmpc.io.logs.clock import Clock
from drmpc.io.logs.options import Options
from drmpc.io.logs.readings import Quantity, Readings
from drmpc.io.logs.spacing import ROUND_OFF, Spacing, Uneven, find_spacing

_NOTED_OFFSET = 0.01  # In steps. Less is the rounding of printed times.


@dataclass(frozen=True, eq=False)
class Grid:
    """A log as one (run, step) array for each quantity.

    Attributes:
        readings: What it was made from.
        values: By quantity, the reading nearest to each step. NaN stands for a gap, and after the end of a run.
        lengths: The steps of each run.
        start: The time of the first step.
        step: The time from one step to the next.
        cells: Where each row of the readings belongs in the flattened arrays.
        is_crowded: Whether some rows share a step.
        left_out: How many readings are not in `values`, because another was nearer to their step.
        notes: What was done to the log.
    """

    readings: Readings
    values: dict[str, Array]
    lengths: Indices
    start: float
    step: float
    cells: Indices
    is_crowded: bool
    left_out: int
    notes: tuple[str, ...]

    def largest(self, function: Callable[[Mapping[str, Array]], np.ndarray]) -> np.ndarray:
        """At each step, the largest that a function of the quantities is at any of its readings."""
        largest = function(self.values)
        if self.is_crowded:
            by_row = {name: array.ravel()[self.cells] for name, array in self.values.items()}
            for name, (values, rows) in self.readings.quantities.items():
                by_row[name][rows] = values
            np.maximum.at(largest.reshape(-1), self.cells, function(by_row))
        return largest


class _Moments(NamedTuple):
    """The distinct pairs of a run and a time, sorted, and the number of each row's pair."""

    runs: Indices
    times: Array
    of_row: Indices

    @classmethod
    def of(cls, runs: Indices, times: Array) -> "_Moments":
        order = np.lexsort((times, runs))
        is_new = np.ones(len(order), bool)
        is_new[1:] = (np.diff(runs[order]) != 0) | (np.diff(times[order]) != 0)
        of_row = np.empty_like(order)
        of_row[order] = np.cumsum(is_new) - 1
        return cls(runs[order[is_new]], times[order[is_new]], of_row)


def on_grid(readings: Readings, options: Options) -> Grid:
    """Sorts the rows into runs and steps, and leaves a gap wherever the clock jumps."""
    clock = readings.clock or Clock("row", _row_numbers(readings.runs), counts_steps=True)
    interval = options.step(in_seconds=clock.in_seconds)
    moments = _Moments.of(readings.runs, clock.values)
    notes = list(readings.notes)
    repeats = len(moments.of_row) - len(moments.times)
    if repeats and interval is None:
        _check_repeats(readings, clock, moments.of_row)
        notes.append(f"Rows that repeat others are read once: {repeats:,}.")

    spacing = _spacing(readings, clock, moments, interval)
    shape = _shape(readings, clock, moments.times, spacing)
    places = spacing.places.astype(np.int64)
    lengths = np.zeros(shape[0], np.int64)
    lengths[moments.runs] = places + 1
    moment_cells = moments.runs * shape[1] + places
    cells = moment_cells[moments.of_row]
    is_crowded = bool(repeats or (np.diff(moment_cells) == 0).any())

    distances = np.abs(spacing.offsets + ROUND_OFF)[moments.of_row]  # On a tie the earlier reading is nearer.
    values = {
        name: _nearest_readings(quantity, cells, distances if is_crowded else None, shape)
        for name, quantity in readings.quantities.items()
    }
    left_out = 0
    if is_crowded:
        identities = moments.of_row if interval is None else np.arange(len(cells))  # A repeat loses nothing.
        for name, (logged, rows) in readings.quantities.items():
            left_out += len(np.unique(identities[rows[~np.isnan(logged)]])) - int(
                np.isfinite(values[name]).sum()
            )
    if shape[0] == 1:
        notes += _notes_on_series(clock, moments.times, spacing)
    furthest = np.abs(spacing.offsets).max()
    if furthest > _NOTED_OFFSET:
        shift = clock.span(furthest * spacing.step)
        notes.append(f"Rows are moved by up to {shift} onto steps of {clock.span(spacing.step)}.")
    return Grid(
        readings, values, lengths, spacing.start, spacing.step, cells, is_crowded, left_out, tuple(notes)
    )


def _spacing(readings: Readings, clock: Clock, moments: _Moments, interval: float | None) -> Spacing:
    """The quantity that is logged most often sets the pace."""
    densest = max((quantity.rows for quantity in readings.quantities.values()), key=len)
    sets_pace = np.zeros(len(moments.times), bool)
    sets_pace[moments.of_row[densest]] = True
    try:
        return find_spacing(moments.runs, moments.times, sets_pace, interval)
    except Uneven as uneven:
        raise _needs_interval(readings.label, clock, uneven.jumps) from None


def _row_numbers(runs: Indices) -> Array:
    """Counts the rows of each run from 1."""
    import pandas as pd

    return pd.Series(runs).groupby(runs).cumcount().to_numpy() + 1.0


def _check_repeats(readings: Readings, clock: Clock, moments: Indices) -> None:
    """Refuse two different readings at one time."""
    for name, (values, rows) in readings.quantities.items():
        is_read = ~np.isnan(values)
        one_reading = np.empty(len(moments))
        one_reading[moments[rows[is_read]]] = values[is_read]
        differs = is_read & (values != one_reading[moments[rows]])
        if not differs.any():
            continue
        row = rows[differs.argmax()]
        fact = f"has {clock.moment(clock.values[row])} twice, with different values of {name!r}"
        if readings.run_names:
            raise ValueError(f"{readings.label}: run {readings.run_names[readings.runs[row]]} {fact}")
        raise ValueError(
            f"{readings.label}: there is no column of runs, and it {fact}. If it holds several runs, set run or read "
            "one at a time. If it holds several tags, set tag and value. If the clocks went back, set timezone. If "
            f"{clock.name!r} is too coarse, set interval. If it is no time, name another, or "
            "set time to False to go by the rows"
        )


def _needs_interval(label: str, clock: Clock, jumps: Array) -> ValueError:
    return ValueError(
        f"{label}: the times in {clock.name!r} are uneven: rows are {clock.span(jumps.min())} to "
        f"{clock.span(jumps.max())} apart, and {clock.span(float(np.median(jumps)))} in the median. Set interval to "
        "the step that you want; one that is longer than all those leaves no gap. If they are no times, "
        "set time to False"
    )


def _shape(readings: Readings, clock: Clock, times: Array, spacing: Spacing) -> tuple[int, int]:
    count = max(len(readings.run_names), 1)
    span = spacing.places.max() + 1
    if count * span * len(readings.quantities) > MAX_VALUES:
        after = np.diff(spacing.places, prepend=0).argmax()
        raise ValueError(
            f"{readings.label}: {count:,} runs that span {span:,.0f} steps, gaps included, are more than the limit "
            f"of {MAX_VALUES:,} values. The longest jump ends at {clock.moment(times[after])}"
        )
    return count, int(span)


def _nearest_readings(
    quantity: Quantity, cells: Indices, distances: Array | None, shape: tuple[int, int]
) -> Array:
    """`distances` choose among rows that share a step. A choice by value would bend their distribution."""
    values, rows = quantity
    if distances is not None:
        farthest_first = np.argsort(-distances[rows], kind="stable")
        chosen = farthest_first[~np.isnan(values[farthest_first])]
        values = values[chosen]
        rows = rows[chosen]
    array = np.full(shape, np.nan)
    array.reshape(-1)[cells[rows]] = values  # The last one stays.
    return array


def _notes_on_series(clock: Clock, times: Array, spacing: Spacing) -> list[str]:
    notes = []
    if (np.diff(clock.values) < 0).any():
        notes.append("The rows are sorted by time.")
    missing = np.maximum(np.diff(spacing.places) - 1, 0)
    if missing.any():
        longest = missing.argmax()
        notes.append(
            f"Steps with no row are gaps: {missing.sum():,.0f}. The longest stretch has {missing[longest]:,.0f}, "
            f"between {clock.moment(times[longest])} and {clock.moment(times[longest + 1])}."
        )
    return notes
