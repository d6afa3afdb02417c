"""`read_log`: a plant's log as one even series."""

from collections.abc import Sequence
from datetime import timedelta
from typing import TYPE_CHECKING, Literal

import numpy as np

from drmpc.io.logs.arrays import Arrays
from drmpc.io.logs.dates import duration
from drmpc.io.logs.grid import Grid, on_grid
from drmpc.io.logs.options import Options
from drmpc.io.logs.readings import read_rows
from drmpc.io.logs.sources import Log, open_source
from drmpc.io.logs.spacing import ROUND_OFF
from drmpc.io.logs.tags import find_tags

if TYPE_CHECKING:
    import pandas as pd


def read_log(
    source: Log,
    *,
    columns: Sequence[str] | None = None,
    time: str | Literal[False] | None = None,
    interval: str | float | timedelta | None = None,
    timezone: str | None = None,
    dayfirst: bool | None = None,
    time_format: str | None = None,
    tag: str | None = None,
    value: str | None = None,
    good: Sequence[str | float] | None = None,
    sentinels: Sequence[float] | None = None,
    sheet: str | None = None,
    decimal: str | None = None,
    encoding: str = "utf-8-sig",
) -> "pd.DataFrame":
    """A log as float columns on an even time grid, with NaN for every gap or bad cell.

    Each value is one that was logged: none is averaged, interpolated or carried forward. The options are for
    what a file leaves open, and an error names the one that is needed.

    Args:
        source: A text, Excel, Parquet, NumPy or MATLAB file, a DataFrame, or arrays by name.
        columns: The columns or tags to read, in any letter case; by default all that hold numbers.
        time: The column of times, if it holds no dates and has no usual name. False goes by the rows.
        interval: The step of the grid, such as "10min", or a number in the unit of numeric times. Each step
            takes the reading nearest to it. By default the log's own step.
        timezone: That of local times, such as "Europe/Berlin".
        dayfirst: Whether 01/02/2024 is the first of February.
        time_format: A pattern such as "%d.%m.%Y %H:%M", or for numbers "excel", "unix" or "unix_ms".
        tag: In a table with one reading in each row, the column that names it.
        value: In such a table, the column of values.
        good: The codes by which a quality column marks good readings, such as [0].
        sentinels: The numbers that stand for no reading. By default -9999 and its like, where they lie apart.
        sheet: The name of a workbook's sheet.
        decimal: The decimal mark, "." or ",".
        encoding: That of a text file, such as "cp1252" or "utf-16".

    Returns:
        The columns under the names asked for. The index holds dates or numeric times, and is a RangeIndex where
        there are none. `attrs["notes"]` is a tuple of sentences on what was done to the log. Reading the result
        again changes nothing.

    Raises:
        FileNotFoundError: If there is no such file.
        TypeError: If `source` or an option is of another type.
        ValueError: If the log cannot be read, could be read in several ways, or is past a size limit.

    Example:
        >>> log = {"Time": ["31.01.2024 08:00", "31.01.2024 08:10", "31.01.2024 08:30"], "Level": [0.5, "Bad", 0.7]}
        >>> dr.read_log(log, columns=["level"])["level"].tolist()
        [0.5, nan, nan, 0.7]
    """
    import pandas as pd

    if columns is not None and (isinstance(columns, str) or not len(columns)):
        raise TypeError(f"columns must be a list of one or more names, got {columns!r}")
    names = None if columns is None else [str(name) for name in columns]
    options = Options(
        time=time,
        interval=interval,
        timezone=timezone,
        dayfirst=dayfirst,
        time_format=time_format,
        tag=tag,
        value=value,
        good=good,
        sentinels=sentinels,
        sheet=sheet,
        decimal=decimal,
        encoding=encoding,
    )
    table = open_source(source, names or (), options)
    if isinstance(table, Arrays):
        table = table.table(table.find(names or ()), decimal)
    tags = find_tags(table, names or (), options)
    grid = on_grid(read_rows(table, tags, names, options, needs_calendar=True), options)

    notes = list(grid.notes)
    if grid.left_out:
        notes.append(f"Each step takes the reading nearest to it. Others are left out: {grid.left_out:,}.")
    frame = pd.DataFrame({name: array[0] for name, array in grid.values.items()}, _index(grid), copy=False)
    frame.attrs["notes"] = tuple(dict.fromkeys(notes))
    return frame


def _index(grid: Grid) -> "pd.Index":
    import pandas as pd

    clock = grid.readings.clock
    steps = grid.lengths[0]
    if clock is None or clock.counts_steps:
        return pd.RangeIndex(steps)
    name = "time" if clock.name in grid.values else clock.name  # pandas needs the two apart.
    if clock.origin is not None:
        start, step = duration(np.array([grid.start, grid.step]))
        return pd.date_range(clock.origin + start, periods=steps, freq=step, unit="us", name=name)
    times = grid.start + grid.step * np.arange(steps)
    # The log's own 0.3 is found in the index, as 3 × 0.1 would not be.
    is_exact = np.abs(times[grid.cells] - clock.values) <= ROUND_OFF * grid.step
    times[grid.cells[is_exact]] = clock.values[is_exact]
    return pd.Index(times, name=name)
