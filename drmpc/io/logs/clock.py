"""Turns the cells that tell the time into one number for each row."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from drmpc._shared.types import Array, Indices
from drmpc.io.logs import dates
from drmpc.io.logs.clock_changes import Succession, in_zone, without_zone
from drmpc.io.logs.dates import DAY, HOUR, MINUTE
from drmpc.io.logs.options import Options
from drmpc.io.logs.time_columns import PARTS_OF_DAY, TimeColumns
from drmpc.io.names import folded
from drmpc.io.table import Cells, Kind, Table

if TYPE_CHECKING:
    import pandas as pd

# Numbers that count from a date: that date, and their unit in seconds
_EPOCHS = {
    "excel": ("1899-12-30", DAY),
    "unix": ("1970-01-01T00:00Z", 1),
    "unix_ms": ("1970-01-01T00:00Z", 1e-3),
}
_EXCEL_DAYS = (32_874, 65_746)  # 1990 to 2080
# As fractions of a day these are no round numbers, so a log with such a step counts in days.
_USUAL_STEPS = np.outer([1, MINUTE], [1, 2, 5, 10, 15, 20, 30, 60]).ravel()
_STEP_TOLERANCE = 0.01  # Spreadsheets round such fractions.
_DIGIT_FORMATS = {8: "%Y%m%d", 10: "%Y%m%d%H", 12: "%Y%m%d%H%M", 14: "%Y%m%d%H%M%S"}


@dataclass(frozen=True, eq=False)
class Clock:
    """The time of each row.

    Attributes:
        name: What the log calls it.
        values: Seconds from `origin`, or the log's own numbers.
        origin: The midnight before the first row, if the log has dates.
        in_seconds: Whether the unit is known to be seconds.
        counts_steps: Whether the numbers only count rows.
        notes: What was done to the times.
    """

    name: str
    values: Array
    origin: "pd.Timestamp | None" = None
    in_seconds: bool = False
    counts_steps: bool = False
    notes: tuple[str, ...] = ()

    def moment(self, value: float) -> str:
        if self.origin is None:
            return f"{'step' if self.counts_steps else 'time'} {value:.12g}"
        return str(self.origin + dates.duration(np.array([value]))[0])

    def span(self, length: float) -> str:
        """As `interval` takes it."""
        for unit, seconds in (("h", HOUR), ("min", MINUTE), ("s", 0)) if self.in_seconds else ():
            if length >= seconds:
                return f"{length / max(seconds, 1):.4g}{unit}"
        return f"{length:.4g}"


def numeric_places(table: Table, columns: TimeColumns, options: Options) -> list[int]:
    """Those of the time's columns that are to be read as numbers."""
    places = [place for _, place in columns.parts]
    has_pattern = options.time_format not in (None, *_EPOCHS) and not table.is_clean
    if columns.main is not None and not has_pattern and table.kind(columns.main) is Kind.NUMBERS:
        places.append(columns.main)
    return places


class ClockReader:
    """Reads the time of some `rows` of a table. `sequences` tells the tags and runs of those rows apart."""

    def __init__(
        self, table: Table, cells: Cells, rows: Indices, sequences: Indices, options: Options
    ) -> None:
        self._table = table
        self._cells = cells
        self._rows = rows
        self._sequences = sequences
        self._options = options
        self._notes: list[str] = []

    def read(self, columns: TimeColumns, *, needs_calendar: bool) -> Clock | None:
        import pandas as pd

        if not columns.places:
            return None
        main = columns.main
        name = (
            "time" if main is None or columns.time_of_day is not None else self._table.names[main] or "time"
        )
        if main is None:
            times = self._calendar(dict(columns.parts))
        elif main in self._cells.numbers:
            if columns.is_guess and not (np.diff(self._cells.numbers[main]) > 0).all():
                return None
            times = self._numbers(main)
            if not columns.counts_steps:
                times = self._as_dates(name, times)
        else:
            times = self._labels(main, columns.time_of_day, needs_calendar)

        if isinstance(times, pd.DatetimeIndex):
            for part, place in columns.parts:
                if part in PARTS_OF_DAY:
                    times += dates.duration(self._numbers(place) * PARTS_OF_DAY[part])
            times = self._localized(times)
            origin = times.min().normalize()
            seconds = (times - origin).total_seconds().to_numpy()
            return Clock(name, seconds, origin, in_seconds=True, notes=tuple(self._notes))
        in_seconds = main not in self._cells.numbers
        return Clock(name, times, in_seconds=in_seconds, counts_steps=columns.counts_steps)

    def _numbers(self, place: int) -> Array:
        numbers = self._cells.numbers[place][self._rows]
        self._check(~np.isfinite(numbers), place, self._cells.words.get(place, {}))
        return numbers

    def _calendar(self, parts: dict[str, int]) -> "pd.DatetimeIndex":
        import pandas as pd

        fields = {part: self._numbers(place) for part, place in parts.items() if part not in PARTS_OF_DAY}
        days = pd.DatetimeIndex(pd.to_datetime(pd.DataFrame(fields), errors="coerce"))
        if days.hasnans:
            raise self._refusal(days.isna().argmax(), "its year, month and day are no date")
        return days

    def _as_dates(self, name: str, numbers: Array) -> "Array | pd.DatetimeIndex":
        """The numbers, unless they stand for dates."""
        import pandas as pd

        if self._table.is_clean:
            return numbers
        epoch = self._options.time_format
        if epoch is None and _are_excel_days(name, numbers):
            epoch = "excel"
            self._notes.append(f"The numbers in {name!r} are read as a spreadsheet's dates.")
        if epoch is not None:
            start, unit = _EPOCHS[epoch]
            return pd.Timestamp(start) + dates.duration(np.round(numbers * unit, 3))
        digits = f"{numbers[0]:.0f}"
        if digits.startswith(("19", "20")) and len(digits) in _DIGIT_FORMATS and not (numbers % 1).any():
            texts = pd.Index(numbers.astype(np.int64)).astype("str")
            times = pd.to_datetime(texts, format=_DIGIT_FORMATS[len(digits)], errors="coerce")
            if not times.hasnans:
                return times
        return numbers

    def _labels(
        self, place: int, time_of_day: int | None, needs_calendar: bool
    ) -> "Array | pd.DatetimeIndex":
        import pandas as pd

        cells = self._cells.labels[place].iloc[self._rows]
        self._check(cells.isna().to_numpy(), place, {})
        if isinstance(cells.dtype, pd.PeriodDtype):
            cells = cells.dt.to_timestamp()
        if cells.dtype.kind == "m":
            return cells.dt.total_seconds().to_numpy(float)
        if cells.dtype.kind == "M" and time_of_day is None:
            return pd.DatetimeIndex(cells)

        texts = cells.astype("str")
        if time_of_day is not None:
            rest = self._cells.labels[time_of_day].iloc[self._rows]
            self._check(rest.isna().to_numpy(), time_of_day, {})
            texts = texts.str.removesuffix(" 00:00:00") + " " + rest.astype("str")
        elif self._table.kind(place) is Kind.TIMES_OF_DAY and not self._options.time_format:
            seconds = dates.read_times_of_day(texts).seconds
            self._check(np.isnan(seconds), place, texts)
            return self._past_midnight(seconds)
        try:
            times = dates.read_dates(texts, self._options, needs_calendar=needs_calendar)
        except dates.AmbiguousDates:
            problem = (
                f"the log does not show which is the day in {texts.iloc[0]!r}; set dayfirst or time_format"
            )
            raise self._refusal(0, problem) from None
        self._check(times.isna(), place, texts)
        return times

    def _past_midnight(self, seconds: Array) -> Array:
        """Times of day with no date count on where they start again."""
        import pandas as pd

        if seconds.max() >= DAY:
            return seconds
        rows, follows = Succession.of(seconds, self._sequences)
        is_new_day = np.concatenate([[False], follows & (np.diff(seconds[rows]) < -DAY / 2)])
        seconds[rows] += DAY * pd.Series(is_new_day).groupby(self._sequences[rows]).cumsum().to_numpy()
        return seconds

    def _localized(self, times: "pd.DatetimeIndex") -> "pd.DatetimeIndex":
        zone = self._options.timezone
        if times.tz is not None:
            return times.tz_convert(zone or times.tz)
        succession = Succession.of(times.asi8, self._sequences)
        if zone is None:
            times, notes = without_zone(times, succession)
            self._notes += notes
            return times
        aware = in_zone(times, zone, succession)
        if aware.hasnans:
            row = aware.isna().argmax()
            raise self._refusal(row, f"clocks in {zone} skip {times[row]}, so set another timezone, or none")
        return aware

    def _check(self, is_unread: np.ndarray, place: int, texts: "pd.Series | dict[int, str]") -> None:
        if not is_unread.any():
            return
        row = int(is_unread.argmax())
        text = texts.get(self._rows[row])
        if text is None:
            raise self._refusal(row, f"{self._table.names[place]!r} has no value, so the row has no time")
        raise self._refusal(
            row,
            f"steps must be numbers or times, all of one form, but {self._table.names[place]!r} holds {text!r}. "
            "If that is a time, set time_format, such as '%d.%m.%Y %H:%M'",
        )

    def _refusal(self, row: int, problem: str) -> ValueError:
        return self._table.refusal(self._cells.lines[self._rows[row]], problem)


def _are_excel_days(name: str, numbers: Array) -> bool:
    if numbers.min() < _EXCEL_DAYS[0] or numbers.max() > _EXCEL_DAYS[1]:
        return False
    jumps = np.diff(np.unique(numbers))
    if "date" in folded(name) or not len(jumps):
        return "date" in folded(name)
    return bool(np.isclose(np.median(jumps) * DAY, _USUAL_STEPS, rtol=_STEP_TOLERANCE).any())
