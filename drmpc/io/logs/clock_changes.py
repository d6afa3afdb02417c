"""Local times across the start and the end of summer time."""

from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from drmpc._shared.types import Indices, Mask
from drmpc.io.logs.dates import HOUR

if TYPE_CHECKING:
    import pandas as pd

# One zone for each rule by which clocks change. The hour that a log repeats tells its rule, but not its zone.
_RULES = (
    *("Europe/Berlin", "Europe/London", "Europe/Helsinki", "America/New_York", "Australia/Sydney"),
    *("Pacific/Auckland", "America/Santiago", "Asia/Jerusalem", "Africa/Cairo"),
)
_JITTER = 300  # Seconds by which a skipped hour may seem longer or shorter


class Succession(NamedTuple):
    """The order in which rows were logged.

    Attributes:
        rows: Each sequence's rows in turn, oldest first.
        follows: For all of those but the first, whether it is of the same sequence as the one before.
    """

    rows: Indices
    follows: Mask

    @classmethod
    def of(cls, times: np.ndarray, sequences: Indices) -> "Succession":
        """A sequence is one tag in one run. The file has it oldest first or newest first."""
        rows = np.argsort(sequences, kind="stable")
        follows = np.diff(sequences[rows]) == 0
        if np.sign(np.diff(times[rows])[follows]).sum() < 0:
            return cls(rows[::-1], follows[::-1])
        return cls(rows, follows)


def in_zone(times: "pd.DatetimeIndex", zone: str, succession: Succession) -> "pd.DatetimeIndex":
    """NaT for a time that the zone skips. In the hour that it repeats, the later rows are in winter time."""
    import pandas as pd

    rows = succession.rows
    sequences = np.concatenate([[0], np.cumsum(~succession.follows)])
    twice = _occur_twice(times, zone)[rows]
    hour = pd.DataFrame({"sequence": sequences[twice], "time": times[rows[twice]]})
    passes = [hour["sequence"], hour["time"].dt.normalize()]
    goes_back = hour["time"].groupby(passes).diff() <= pd.Timedelta(0)
    # A file that is sorted by local time has the two passes in turns.
    is_in_turns = goes_back.groupby(passes).transform("sum") > 1
    is_summer = np.ones(len(times), bool)
    is_summer[rows[twice]] = np.where(
        is_in_turns, ~hour.duplicated(), goes_back.groupby(passes).cumsum() == 0
    )
    return times.tz_localize(zone, ambiguous=is_summer, nonexistent="NaT")


def without_zone(times: "pd.DatetimeIndex", succession: Succession) -> tuple["pd.DatetimeIndex", list[str]]:
    """Times of an unknown zone, and notes. If the clocks went back, they become standard time throughout."""
    ordered = times[succession.rows]
    goes_back = np.flatnonzero((np.diff(ordered.asi8) <= 0) & succession.follows)
    for zone in _RULES if len(goes_back) else ():
        is_change = _occur_twice(ordered[goes_back], zone) & _occur_twice(ordered[goes_back + 1], zone)
        if is_change.sum() < len(goes_back) / 2:  # Rows that are doubled or shuffled go back at all hours.
            continue
        aware = in_zone(times, zone, succession)
        if aware.hasnans:
            continue
        day = ordered[goes_back[is_change.argmax()]].date()
        note = (
            f"The clocks went back on {day}, so summer times are moved to standard time. "
            "Set timezone to keep the local times."
        )
        return aware.tz_convert(None) + (aware[0].utcoffset() - aware[0].dst()), [note]
    return times, _skipped_hour(ordered, succession.follows)


def _occur_twice(times: "pd.DatetimeIndex", zone: str) -> Mask:
    return times.tz_localize(zone, ambiguous="NaT", nonexistent="shift_forward").isna()


def _skipped_hour(ordered: "pd.DatetimeIndex", follows: Mask) -> list[str]:
    """Only a note, since an outage of that hour looks the same."""
    jumps = (ordered[1:] - ordered[:-1]).total_seconds().to_numpy()
    if not follows.any():
        return []
    rows = np.flatnonzero(follows & (np.abs(jumps - np.median(jumps[follows]) - HOUR) < _JITTER))
    middles = ordered[rows] + (ordered[rows + 1] - ordered[rows]) / 2
    for zone in _RULES if len(rows) else ():
        is_skipped = middles.tz_localize(zone, ambiguous=np.ones(len(rows), bool), nonexistent="NaT").isna()
        if is_skipped.any():
            return [
                f"The hour after {ordered[rows[is_skipped.argmax()]]} is a gap. If the clocks went forward then, "
                f"set timezone, such as {zone!r}."
            ]
    return []
