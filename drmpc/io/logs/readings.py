"""The readings in a table, each with its run and its time, in the order of the file."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from drmpc._shared.types import Array, Indices
from drmpc.io.logs.clock import Clock, ClockReader, numeric_places
from drmpc.io.logs.flags import Flag, find_flags
from drmpc.io.logs.options import Options
from drmpc.io.logs.quantities import QuantityReader
from drmpc.io.logs.tags import Tags
from drmpc.io.logs.time_columns import TimeColumns, find_time_columns
from drmpc.io.names import folded, listed
from drmpc.io.table import Cells, Kind, Table


class Quantity(NamedTuple):
    """Its values, with NaN for a gap, and the rows that they stand in. In a plain table those are all."""

    values: Array
    rows: Indices


@dataclass(frozen=True, eq=False)
class Readings:
    """What a table holds.

    Attributes:
        label: What errors call it.
        quantities: By name.
        runs: The number of each row's run.
        run_names: What the log calls each run; none if it has no column for that.
        clock: The time of each row, if the log tells it.
        notes: What was done to the table.
    """

    label: str
    quantities: dict[str, Quantity]
    runs: Indices
    run_names: Sequence[object]
    clock: Clock | None
    notes: tuple[str, ...] = ()


def read_rows(
    table: Table,
    tags: Tags | None,
    names: Sequence[str] | None,
    options: Options,
    *,
    run: str | None = None,
    needs_calendar: bool,
) -> Readings:
    """The quantities of these `names`, or all. Without `needs_calendar`, only the time between rows matters."""
    if tags is None:
        places = {name: table.position(name) for name in names or ()}
    else:
        places = dict.fromkeys(tags.names if names is None else names, tags.value)
    asked = set(places.values())
    times = find_time_columns(table, options, asked, has_runs=run is not None, has_tags=tags is not None)
    flags = find_flags(table, asked)
    if names is None and tags is None:
        places = _all_columns(table, times, flags)
    flags = [flag for flag in flags if flag.subject is None or flag.subject in places.values()]

    time_numbers = numeric_places(table, times, options)
    run_places = [table.position(run)] if run else []
    labels = [*run_places, *(flag.place for flag in flags), *set(times.places).difference(time_numbers)]
    cells = table.read([*places.values(), *time_numbers], labels)
    reader = QuantityReader(table, cells, flags, options)
    every_row = np.arange(len(cells.lines))
    rows_of = {name: every_row if tags is None else tags.rows(name) for name in places}
    if names is None:
        rows_of = _without_text_and_flags(table, reader, places, rows_of)
    values = {name: reader.read(name, places[name], rows) for name, rows in rows_of.items()}

    runs, run_names = _run_codes(table, cells, run_places)
    rows = every_row
    sequences = runs
    if tags is not None:  # The rows of other tags do not count.
        rows = np.unique(np.concatenate(list(rows_of.values())))
        rows_of = {name: np.searchsorted(rows, own) for name, own in rows_of.items()}
        sequences = (runs * len(tags.names) + tags.codes)[rows]
    clock = ClockReader(table, cells, rows, sequences, options).read(times, needs_calendar=needs_calendar)
    _check_time_options(table, clock, options)

    notes = [*table.notes, *reader.gaps.notes]
    if tags is not None and (others := tags.look_alikes(names or ())):
        notes.append(
            f"These tags count as others, and are not read: {listed(others)}. If they are not, spell them alike."
        )
    if clock is not None:
        notes += clock.notes
    elif run is None and options.time is None and not table.is_clean:
        notes.append("No column tells the time, so the rows count in order, and an outage would not show.")
        if (np.diff(cells.lines) > 1).any():
            notes.append("Empty rows are skipped, though they may have been gaps.")
    quantities = {name: Quantity(values[name], rows) for name, rows in rows_of.items()}
    readings = Readings(table.label, quantities, runs[rows], run_names, clock, tuple(dict.fromkeys(notes)))
    return readings if tags is None else _by_moment(readings, sequences)


def _all_columns(table: Table, times: TimeColumns, flags: Sequence[Flag]) -> dict[str, int]:
    """Those that have a name and may hold numbers, except the time."""
    of_time = [table.index] if table.is_clean or times.is_guess else times.places
    named = {place: name for place, name in enumerate(table.names) if name and place not in of_time}
    flagged = {flag.place for flag in flags}
    numeric = [place for place in named if table.kind(place) is Kind.NUMBERS]
    _note_unread(
        table, [name for place, name in named.items() if place not in numeric and place not in flagged]
    )
    # Only quality columns may share a name.
    return {named[place]: place if place in flagged else table.position(named[place]) for place in numeric}


def _without_text_and_flags(
    table: Table, reader: QuantityReader, places: dict[str, int], rows_of: dict[str, Indices]
) -> dict[str, Indices]:
    """The rows of each quantity, without those that only their cells show to be none."""
    flagged = {flag.place for flag in reader.bad_rows}
    texts = [name for name, rows in rows_of.items() if reader.holds_text(places[name], rows)]
    _note_unread(table, texts)
    kept = {name: rows for name, rows in rows_of.items() if name not in texts and places[name] not in flagged}
    if not kept:
        raise ValueError(f"{table.label} has no column of numbers beside its times")
    return kept


def _note_unread(table: Table, names: Sequence[str]) -> None:
    if names:
        table.notes.append(f"These hold no numbers, and are not read: {listed(names)}.")


def _run_codes(table: Table, cells: Cells, places: list[int]) -> tuple[Indices, list[object]]:
    """The number of each row's run, and the names of the runs."""
    import pandas as pd

    if not places:
        return np.zeros(len(cells.lines), np.int64), []
    codes, names = pd.factorize(cells.labels[places[0]])
    if (codes < 0).any():
        raise table.refusal(cells.lines[codes.argmin()], f"{table.names[places[0]]!r} has no value")
    if len({folded(str(name)) for name in names}) < len(names):
        raise ValueError(
            f"{table.label}: some runs' names differ only in letter case or spaces; spell each one way"
        )
    return codes, list(names)


def _check_time_options(table: Table, clock: Clock | None, options: Options) -> None:
    for name in ("interval", "time_format"):
        if vars(options)[name] is not None and clock is None:
            raise ValueError(f"{table.label}: {name} needs a column of times; set time to its name")
    if options.timezone is not None and (clock is None or clock.origin is None):
        raise ValueError(
            f"{table.label}: timezone needs a column of dates; set time to its name, or time_format"
        )


def _by_moment(readings: Readings, sequences: Indices) -> Readings:
    """Joins the rows in which different tags were read at one time."""
    import pandas as pd

    clock = readings.clock
    keys = pd.DataFrame({"run": readings.runs, "time": 0.0 if clock is None else clock.values})
    keys["repeat"] = keys.groupby([sequences, keys["time"]], sort=False).cumcount()
    moments = keys.groupby(list(keys), sort=False).ngroup().to_numpy()
    first_rows = np.unique(moments, return_index=True)[1]
    return replace(
        readings,
        quantities={
            name: Quantity(values, moments[rows]) for name, (values, rows) in readings.quantities.items()
        },
        runs=readings.runs[first_rows],
        clock=None if clock is None else replace(clock, values=clock.values[first_rows]),
    )
