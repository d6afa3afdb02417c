"""How a log is to be read, where it does not show that itself."""

from collections.abc import Sequence
from dataclasses import dataclass, fields
from datetime import timedelta
from typing import Literal, TypedDict
from zoneinfo import ZoneInfo, ZoneInfoNotFoundError

from drmpc._shared.checks import known_names, number
from drmpc._shared.types import Json


class LogOptions(TypedDict, total=False):
    """The keywords of `read_log`, for functions that pass them on."""

    time: str | Literal[False] | None
    interval: str | float | timedelta | None
    timezone: str | None
    dayfirst: bool | None
    time_format: str | None
    tag: str | None
    value: str | None
    good: Sequence[str | float] | None
    sentinels: Sequence[float] | None
    sheet: str | None
    decimal: str | None
    encoding: str


@dataclass(frozen=True)
class Options:
    """Those keywords, checked. `read_log` explains them."""

    time: str | Literal[False] | None = None
    interval: str | float | timedelta | None = None
    timezone: str | None = None
    dayfirst: bool | None = None
    time_format: str | None = None
    tag: str | None = None
    value: str | None = None
    good: Sequence[str | float] | None = None
    sentinels: Sequence[float] | None = None
    sheet: str | None = None
    decimal: str | None = None
    encoding: str = "utf-8-sig"

    @classmethod
    def read(cls, options: LogOptions) -> "Options":
        known_names("options", options, [field.name for field in fields(cls)])
        return cls(**options)

    def __post_init__(self) -> None:
        for name in ("timezone", "time_format", "tag", "value", "sheet"):
            if not isinstance(vars(self)[name], str | None):
                raise TypeError(f"{name} must be text, got {vars(self)[name]!r}")
        if not isinstance(self.time, str | None) and self.time is not False:
            raise TypeError(
                f"time must be the name of a column, or False to go by the rows, got {self.time!r}"
            )
        if self.dayfirst not in (None, True, False):
            raise TypeError(f"dayfirst must be True or False, got {self.dayfirst!r}")
        for name in ("good", "sentinels"):
            if not isinstance(vars(self)[name], list | tuple | None):
                raise TypeError(f"{name} must be a list, got {vars(self)[name]!r}")
        for sentinel in self.sentinels or ():
            number("sentinels", sentinel)
        try:
            ZoneInfo(self.timezone or "UTC")
        except (ZoneInfoNotFoundError, ValueError, OSError):
            raise ValueError(
                f"timezone must be a name such as 'Europe/Berlin', got {self.timezone!r}"
            ) from None
        self.step(in_seconds=True)

    def record(self) -> dict[str, Json]:
        """For an audit's settings."""
        interval = str(self.interval) if isinstance(self.interval, timedelta) else self.interval
        lists = {name: list(value) for name, value in vars(self).items() if isinstance(value, tuple)}
        return vars(self) | lists | {"interval": interval}

    def step(self, *, in_seconds: bool) -> float | None:
        """`interval` in the unit of the log's times, which are seconds or plain numbers."""
        if self.interval is None:
            return None
        if not isinstance(self.interval, str | timedelta):
            return number("interval", self.interval, above=0)
        import pandas as pd

        try:
            seconds = pd.Timedelta(self.interval) / pd.Timedelta(seconds=1)
        except ValueError:
            seconds = None
        if seconds is None or str(self.interval).replace(".", "").isdigit():
            raise ValueError(
                f"interval must be a number or a duration such as '10min', got {self.interval!r}"
            )
        if not in_seconds:
            raise ValueError(
                f"the log's times are plain numbers, so interval must be one, got {self.interval!r}"
            )
        return number("interval", seconds, above=0)
