"""Reads dates and times of day from text. Day and month are told apart only where the log shows their order."""

from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from drmpc._shared.types import Array
from drmpc.io.logs.options import Options
from drmpc.io.spelling import DATE, WEEKDAY

if TYPE_CHECKING:
    import pandas as pd

MINUTE = 60
HOUR = 3600
DAY = 86400
_MONTHS = 12
_LONGEST_STEP = 1.5  # In usual steps. A longer jump leaves a gap.

# With one space between the fields. Where a month is a number, the first letters tell the order.
_DAY_FIRST = ("%d %m %Y", "%d %m %y")
_MONTH_FIRST = ("%m %d %Y", "%m %d %y")
_SHORT_YEAR_FIRST = ("%y %m %d",)
_PLAIN = ("%Y %m %d", "%Y %b %d", "%d %b %Y", "%d %b %y", "%d %B %Y", "%b %d %Y", "%b %d %y", "%B %d %Y")
_SPACE = "[ \u00a0\u202f]*"
_TIME_OF_DAY = (
    r"^(?:(?P<days>\d+) days?,? )?"
    r"(?:(?P<hours>\d+)(?::(?P<minutes>[0-5]\d)(?::(?P<seconds>[0-5]\d(?:[.,]\d+)?))?)?)?"
    rf"{_SPACE}(?:(?P<half>[AaPp])\.?[Mm]\.?)?{_SPACE}"
    r"(?P<zone>Z|[A-Z]{3,4})?(?:(?P<sign>[-+])(?P<zone_hours>\d\d?):?(?P<zone_minutes>\d\d)?)?$"
)
_PLAIN_ISO = r"\d{4}-\d\d-\d\d[T ](?:[01]\d|2[0-3]):[\d:.]+|\d{8}[T ][\d:]+"


class AmbiguousDates(ValueError):
    """The dates can be read in several ways."""


class TimesOfDay(NamedTuple):
    """Seconds from midnight, which are NaN where unreadable, and the seconds ahead of UTC, NaN where not said."""

    seconds: Array
    offsets: Array


def read_dates(texts: "pd.Series", options: Options, *, needs_calendar: bool) -> "pd.DatetimeIndex":
    """Dates with or without a time of day; NaT where unreadable, and in UTC if they have an offset.

    Without `needs_calendar` only their differences matter, so one day's date need not be settled.
    """
    import pandas as pd

    if options.time_format:
        is_aware = "%z" in options.time_format.lower()
        return pd.DatetimeIndex(
            pd.to_datetime(texts, format=options.time_format, utc=is_aware, errors="coerce")
        )
    if texts.str.fullmatch(_PLAIN_ISO).all():
        return pd.DatetimeIndex(pd.to_datetime(texts, format="ISO8601", errors="coerce"))

    seconds, offsets = read_times_of_day(texts.str.replace(rf"^{WEEKDAY}(?:{DATE})[T,:_ ]*", "", regex=True))
    codes, dates = pd.factorize(texts.str.replace(rf"^{WEEKDAY}({DATE}).*", r"\1", regex=True))
    readings = _readings(dates, options.dayfirst)
    if len(readings) > 1 and (needs_calendar or len(dates) > 1):
        readings = [days for days in readings if _is_seamless(days, codes, seconds)]
        if len(readings) != 1:
            raise AmbiguousDates
    seconds[seconds > DAY] = np.nan
    is_aware = not np.isnan(offsets[0])
    if is_aware:
        seconds -= offsets
    else:
        seconds[~np.isnan(offsets)] = np.nan
    times = readings[0][codes] + duration(seconds)
    return times.tz_localize("UTC") if is_aware else times


def duration(seconds: Array) -> "pd.TimedeltaIndex":
    import pandas as pd

    return pd.TimedeltaIndex(np.round(seconds * 1e6).astype("timedelta64[us]"))


def read_times_of_day(texts: "pd.Series") -> TimesOfDay:
    """Such as 13:05, 1:05:00 PM, 13:05:00.250+01:00 and 2 days 13:05:00. No text means midnight."""
    import pandas as pd
    import pyarrow as pa

    codes, distinct = pd.factorize(texts)
    fields = pd.Series(distinct, dtype=pd.ArrowDtype(pa.string())).str.extract(_TIME_OF_DAY)
    is_readable = fields["hours"].notna().to_numpy()
    fields = fields.fillna("")

    def numbers(name: str) -> Array:
        return fields[name].str.replace(",", ".").replace("", "0").astype("float64[pyarrow]").to_numpy(float)

    def is_one_of(name: str, *values: str) -> np.ndarray:
        return fields[name].isin(values).to_numpy(bool)

    hours = numbers("hours")
    hours = np.where(is_one_of("half", ""), hours, hours % 12 + 12 * is_one_of("half", "P", "p"))
    seconds = numbers("days") * DAY + hours * HOUR + numbers("minutes") * MINUTE + numbers("seconds")
    offsets = numbers("zone_hours") * HOUR + numbers("zone_minutes") * MINUTE
    offsets[is_one_of("sign", "-")] *= -1
    # A zone's short name, such as CST, can mean several. Such times count as local.
    # So does GMT where it takes turns with a summer time.
    is_utc = is_one_of("zone", "Z", "UTC") | is_one_of("zone", "GMT").all()
    offsets[is_one_of("sign", "") & ~is_utc] = np.nan
    return TimesOfDay(np.where(is_readable, seconds, np.nan)[codes], offsets[codes])


def _readings(dates: "pd.Index", dayfirst: bool | None) -> list["pd.DatetimeIndex"]:
    """Each different way to read all the dates. If there is none, the one that reads most."""
    import pandas as pd

    if dayfirst is None and dates.str.fullmatch(r"\d\d?\.\d\d?\.\d{4}").all():
        dayfirst = True  # No country writes the month first between dots.
    orders = {None: _DAY_FIRST + _MONTH_FIRST + _SHORT_YEAR_FIRST, True: _DAY_FIRST, False: _MONTH_FIRST}
    spaced = dates.str.replace(r"([A-Za-z]+)", r" \1 ", regex=True).str.replace(r"[-/., ]+", " ", regex=True)
    tried = [
        pd.to_datetime(spaced.str.strip(), format=form, errors="coerce") for form in _PLAIN + orders[dayfirst]
    ]
    whole = {tuple(days): days for days in tried if not days.hasnans}
    return list(whole.values()) or [max(tried, key=lambda days: days.notna().sum())]


def _is_seamless(days: "pd.DatetimeIndex", codes: np.ndarray, seconds: Array) -> bool:
    """Whether the log runs on from one date to the next, if these are its dates."""
    day_numbers = (days - days.min()).days.to_numpy()
    times = np.unique(day_numbers[codes] * DAY + np.nan_to_num(seconds))
    jumps = np.diff(times)
    is_overnight = np.diff(times // DAY) > 0
    if is_overnight.all():  # The first of each month looks like twelve days in a row.
        return len(days) > _MONTHS and bool((np.diff(times // DAY) == 1).all())
    is_one_step = jumps[is_overnight] <= _LONGEST_STEP * np.median(jumps[~is_overnight])
    return is_one_step.sum() > len(is_one_step) / 2
