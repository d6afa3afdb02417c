"""Finds the columns that tell the time of each row."""

import re
from collections.abc import Collection
from itertools import pairwise
from typing import NamedTuple

from drmpc.io.logs.dates import HOUR, MINUTE
from drmpc.io.logs.options import Options
from drmpc.io.names import folded, listed, matches
from drmpc.io.table import Kind, Table

TIME_NAMES = ("time", "timestamp", "time_stamp", "datetime", "date_time", "date", "zeit", "datum")
_UNIT = r"(?:_?[\[(/].*|_(?:ms|s|sec|seconds|min|minutes|h|hr|hours|d|days|utc))?"  # As in t [s] and time_s
_NUMERIC_TIME = re.compile(rf"(?:{'|'.join(TIME_NAMES)}|times|t|tout|elapsed|elapsed_time){_UNIT}")
# These may be quantities too, as a residence time is.
_POSSIBLE_TIME = re.compile(rf"(?:.*time|ts|epoch|seconds?|secs?|minutes?|hours?|days?){_UNIT}")
_CALENDAR = ("year", "month", "day")
PARTS_OF_DAY = {"hour": HOUR, "minute": MINUTE, "second": 1}  # In seconds


class TimeColumns(NamedTuple):
    """The positions of the columns that together tell the time. Any may be absent.

    Attributes:
        main: Times of any kind, or only their dates.
        time_of_day: The rest of such dates.
        parts: By "year", "month", "day", "hour", "minute" and "second".
        counts_steps: Whether `main` only numbers the rows.
        is_guess: Whether it tells the time only if it rises throughout.
    """

    main: int | None = None
    time_of_day: int | None = None
    parts: tuple[tuple[str, int], ...] = ()
    counts_steps: bool = False
    is_guess: bool = False

    @property
    def places(self) -> list[int]:
        whole = [place for place in (self.main, self.time_of_day) if place is not None]
        return whole + [place for _, place in self.parts]


def find_time_columns(
    table: Table, options: Options, quantities: Collection[int], *, has_runs: bool, has_tags: bool
) -> TimeColumns:
    """Those that the user named, else those that hold dates, else one with a usual name, else an index."""
    if options.time is False:
        return TimeColumns()
    is_named = options.time and (not table.is_clean or matches(options.time, table.names))
    if options.time and is_named:
        return _completed(table, table.position(options.time))
    if table.is_clean and table.index is not None:
        return TimeColumns(table.index, counts_steps=_counts(table, table.index))
    if table.is_clean:
        return _dated(table)
    counter = TimeColumns(table.position("step"), counts_steps=True) if matches("step", table.names) else None
    if counter and has_runs:
        return counter

    for found in (_dated(table), _from_parts(table), _numeric(table, quantities)):
        is_precise = found.time_of_day is not None or "hour" in dict(found.parts)
        is_precise |= found.main is not None and table.kind(found.main) is not Kind.DATES
        # The day of a row, or the start of its run, stands in many rows and does not order them.
        may_repeat = has_tags or (is_precise and not has_runs)
        if found.places and (may_repeat or not _mostly_repeats(table, found.places)):
            return found
    return counter or (TimeColumns() if has_runs else _guess(table))


def _guess(table: Table) -> TimeColumns:
    """A column that rises and has a name that a time may have, or else the index, whose holes show dropped rows."""
    import pandas as pd

    places = [place for place, name in enumerate(table.names) if _POSSIBLE_TIME.fullmatch(folded(name))]
    if table.index is not None:
        places.append(table.index)
    for place in places:
        numbers = pd.to_numeric([cell.replace(",", ".") for cell in table.head(place)], errors="coerce")
        if all(earlier < later for earlier, later in pairwise(numbers)) and table.kind(place) is Kind.NUMBERS:
            return TimeColumns(place, counts_steps=_counts(table, place), is_guess=True)
    return TimeColumns()


def _counts(table: Table, place: int) -> bool:
    return not table.names[place] and all(cell.isdigit() for cell in table.head(place))


def _of_kind(table: Table, kind: Kind) -> list[int]:
    return [place for place in range(len(table.names)) if table.kind(place) is kind]


def _dated(table: Table) -> TimeColumns:
    for kind in (Kind.DATES_AND_TIMES, Kind.DATES, Kind.TIMES_OF_DAY):
        places = _of_kind(table, kind)
        if places:
            return _completed(table, _only(table, places))
    return TimeColumns()


def _only(table: Table, places: list[int]) -> int:
    """The one to go by, among columns of one kind."""
    if table.index in places:
        return table.index
    in_utc = [place for place in places if "utc" in folded(table.names[place])]
    if len(in_utc) == 1 and len(places) == 2:  # The other is the local time.
        return in_utc[0]
    names = [folded(table.names[place]) for place in places]
    for place, name in zip(places, names, strict=True):
        # Beside Time, a column Time2 belongs to another tag, and one named updated does not.
        if name in TIME_NAMES and sum(name in other for other in names) == 1:
            return place
    if any(table.head(place) != table.head(places[0]) for place in places):
        shown = listed([table.names[place] for place in places])
        raise ValueError(f"{table.label}: the time of a row could be in any of {shown}; set time to one")
    return places[0]


def _completed(table: Table, place: int) -> TimeColumns:
    """A column of times, with the other half if the date and the time of day stand apart."""
    kind = table.kind(place)
    if kind is Kind.TIMES_OF_DAY:
        dates = _of_kind(table, Kind.DATES)
        return TimeColumns(_only(table, dates), place) if dates else TimeColumns(place)
    if kind is not Kind.DATES or table.is_clean:
        return TimeColumns(place)
    times_of_day = _of_kind(table, Kind.TIMES_OF_DAY)
    if times_of_day:
        return TimeColumns(place, _only(table, times_of_day))
    return TimeColumns(place, parts=_parts(table, PARTS_OF_DAY))


def _parts(table: Table, names: Collection[str]) -> tuple[tuple[str, int], ...]:
    return tuple((name, table.position(name)) for name in names if matches(name, table.names))


def _from_parts(table: Table) -> TimeColumns:
    calendar = _parts(table, _CALENDAR)
    if len(calendar) < len(_CALENDAR):
        return TimeColumns()
    return TimeColumns(parts=calendar + _parts(table, PARTS_OF_DAY))


def _numeric(table: Table, quantities: Collection[int]) -> TimeColumns:
    for place, name in enumerate(table.names):
        is_short = re.match(r"t(?![a-z])", folded(name))
        is_temperature = is_short and (name[0] == "T" or place in quantities)
        if _NUMERIC_TIME.fullmatch(folded(name)) and not is_temperature:
            return TimeColumns(place)
    return TimeColumns()


def _mostly_repeats(table: Table, places: list[int]) -> bool:
    times = list(zip(*(table.head(place) for place in places), strict=False))
    return sum(earlier == later for earlier, later in pairwise(times)) > len(times) / 2
