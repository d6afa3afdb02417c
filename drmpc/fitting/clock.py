"""A log's times as a model's steps."""

from dataclasses import dataclass
from datetime import timedelta
from numbers import Real
from typing import TYPE_CHECKING

from drmpc._shared.checks import number

if TYPE_CHECKING:
    import pandas as pd

# Each with the ways in which a model's `units` may name it
_USUAL_UNITS = {
    "1ms": ("ms", "millisecond", "milliseconds"),
    "1s": ("s", "sec", "second", "seconds"),
    "1min": ("min", "minute", "minutes"),
    "1h": ("h", "hr", "hour", "hours"),
    "1D": ("d", "day", "days"),
}
_CALENDAR = ("1D", "7D")
_SAME_STEP = 1e-3  # Relative. It allows for a dt such as 0.1667 for ten minutes.
_ON_GRID = 0.25  # In steps: how late or early a reading may be taken


@dataclass(frozen=True)
class Clock:
    """Counts steps from the first row of the fitted log.

    Attributes:
        origin: That row's time. None if the log has no times.
        step: The time between rows.
        rows: How many rows the log has.
        dt: The model's.
    """

    origin: "pd.Timestamp | float | None"
    step: "pd.Timedelta | float"
    rows: int
    dt: float

    @classmethod
    def of(cls, index: "pd.Index", dt: float, time_unit: str | timedelta | None, label: str = "") -> "Clock":
        """The clock of a log from `read_log`, once its sampling period has been checked against `dt`.

        The `label` that the model gives to its time stands in for a missing `time_unit`, if it names a usual unit.
        """
        import pandas as pd

        if isinstance(index, pd.DatetimeIndex):
            step = index[1] - index[0]
            if time_unit is None:
                time_unit = next(
                    (unit for unit, names in _USUAL_UNITS.items() if label.lower() in names), None
                )
            units = list(_USUAL_UNITS) if time_unit is None else [time_unit]
            if not any(_is_same(step / _duration("time_unit", unit), dt) for unit in units):
                unit = "in any usual unit of time" if time_unit is None else f"in units of {time_unit}"
                raise ValueError(
                    f"the log has a row every {step.to_pytimedelta()}, which is not the model's dt = {dt:g} {unit}. "
                    "Give the model the log's step, or read the log at the model's with dr.read_log(log, "
                    f"interval=...). If dt does mean that long, pass time_unit='{(step / dt).total_seconds():g}s'"
                )
            return cls(index[0], step, len(index), dt)
        if time_unit is not None:
            raise ValueError(
                "time_unit is for a log with dates. Times that are numbers are in the unit of dt"
            )
        if isinstance(index, pd.RangeIndex):
            return cls(None, dt, len(index), dt)
        step = float(index[-1] - index[0]) / (len(index) - 1)
        if not _is_same(step, dt):
            raise ValueError(
                f"the log's times are {step:g} apart, but the model's dt is {dt:g}. Write them in the model's unit, "
                f"give the model the log's step, or read the log with dr.read_log(log, interval={dt:g})"
            )
        return cls(float(index[0]), step, len(index), dt)

    @property
    def has_dates(self) -> bool:
        return isinstance(self.step, timedelta)

    @property
    def calendar(self) -> list[float]:
        """A day and a week in steps, if the log has dates."""
        return [self.length("cycles", period) for period in _CALENDAR] if self.has_dates else []

    def length(self, argument: str, duration: object) -> float:
        """In steps, a duration such as "1D", or a number in the unit of dt."""
        if isinstance(duration, str | timedelta):
            if not self.has_dates:
                raise ValueError(f"{argument}: the log has no dates, so give {duration!r} in the unit of dt")
            return float(_duration(argument, duration) / self.step)
        return number(argument, duration, above=0) / self.dt

    def time(self, steps: float) -> "pd.Timestamp | float":
        """The time at a count of steps."""
        return (self.origin or 0.0) + steps * self.step

    def steps(self, argument: str, time: object) -> float:
        """The count of steps at a time, which need not be whole."""
        import pandas as pd

        if not self.has_dates:
            if isinstance(time, str | pd.Timestamp):
                raise ValueError(f"{argument} is a date, but the times of the fitted log were numbers")
            return (number(argument, time) - (self.origin or 0.0)) / self.step
        if isinstance(time, Real):
            raise ValueError(f"{argument} is a number, but the times of the fitted log were dates")
        try:
            return float((pd.Timestamp(time) - self.origin) / self.step)
        except TypeError:
            raise ValueError(
                f"{argument} is {time}, and the fitted log began at {self.origin}. Give both with a time zone or "
                "neither: dr.read_log takes timezone="
            ) from None

    def first_step(self, index: "pd.Index") -> float | None:
        """The count at the first row of another log, or None if either log has no times."""
        import pandas as pd

        if isinstance(index, pd.RangeIndex):
            return None
        if self.origin is None:
            Clock.of(index, self.dt, None)
            return None
        first = self.steps("the log's first time", index[0])
        step = (self.steps("the log's last time", index[-1]) - first) / max(len(index) - 1, 1)
        if len(index) > 1 and not _is_same(step, 1.0):
            raise ValueError(
                f"this log's rows are {step:g} times as far apart as those of the fitted one. Read it at the same "
                "step, with dr.read_log(log, interval=...)"
            )
        return first

    def check_due(self, time: object, due: float) -> None:
        """Refuse a time that is not at the count `due`."""
        late = self.steps("time", time) - due
        if abs(late) > _ON_GRID:
            raise ValueError(
                f"the next step is due at {self.time(due)}, but time is {time}, {late:+.3g} steps from it. The past "
                "that the added states hold would be wrong. After a gap, call fit.start again with the latest log"
            )

    def describe(self, steps: float) -> str:
        """A number of steps as a duration."""
        if self.has_dates:
            return f"{steps:.6g} steps ({steps / self.length('', '1h'):.6g} h)"
        return f"{steps:.6g} steps"


def _is_same(step: float, dt: float) -> bool:
    return abs(step - dt) <= _SAME_STEP * dt


def _duration(argument: str, value: object) -> "pd.Timedelta":
    import pandas as pd

    try:
        if not isinstance(value, str | timedelta):
            raise ValueError
        duration = pd.Timedelta(f"1{value}" if isinstance(value, str) and value.isalpha() else value)
    except ValueError:
        raise ValueError(
            f"{argument} must be a duration such as '15min', '1h' or '1D', got {value!r}"
        ) from None
    if not duration > timedelta(0):
        raise ValueError(f"{argument} must be a positive duration, got {value!r}")
    return duration
