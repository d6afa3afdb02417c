"""The options of `read_log` on the command line, for every command that reads a log."""

from contextlib import suppress
from dataclasses import asdict, dataclass
from typing import Annotated

from cyclopts import Parameter

from drmpc.cli.options import Flag, Options


@Parameter(name="*", group="Reading a log")
@dataclass(frozen=True)
class LogFlags:
    """How a log is read, where it does not show that itself.

    Parameters
    ----------
    time
        The column of times, if it holds no dates and has no usual name.
    no_time
        Go by the order of the rows.
    interval
        The step for uneven times, such as 10min, or a number in the unit of numeric times.
    timezone
        Of local times, such as Europe/Berlin.
    dayfirst
        Whether 01/02/2024 is the first of February.
    time_format
        Such as "%d.%m.%Y %H:%M", or for numbers excel, unix or unix_ms.
    tag
        In a table with one reading in each row, the column that names it.
    value
        In such a table, the column of values.
    good
        A code by which a quality column marks good readings. May be repeated.
    sentinels
        A number that stands for no reading, in place of -9999 and its like. May be repeated.
    sheet
        The name of a workbook's sheet.
    decimal
        The decimal mark, where 1,234 could mean either.
    encoding
        Of a text file that is not UTF-8.
    """

    time: str | None = None
    no_time: Flag = False
    interval: str | None = None
    timezone: str | None = None
    dayfirst: bool | None = None
    time_format: str | None = None
    tag: str | None = None
    value: str | None = None
    good: Annotated[list[str] | None, Parameter(negative=())] = None
    sentinels: Annotated[list[float] | None, Parameter(negative="--no-sentinels")] = None
    sheet: str | None = None
    decimal: str | None = None
    encoding: str | None = None

    def given(self) -> Options:
        """Those that were set, as `read_log` takes them."""
        options = {name: value for name, value in asdict(self).items() if value is not None}
        if options.pop("no_time"):
            options["time"] = False
        if self.interval is not None:
            with suppress(ValueError):  # Then it has a unit.
                options["interval"] = float(self.interval)
        return options
