"""`read_log`: a plant's log as one even series."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np

from drmpc.io.csv_dialect import matches
from drmpc.io.logs.sources import Log, open_source

if TYPE_CHECKING:
    import pandas as pd

_TIMES = ("time", "timestamp", "datetime", "time_utc", "date")


def read_log(
    source: Log,
    *,
    columns: Sequence[str] | None = None,
    time: str | None = None,
    decimal: str | None = None,
    encoding: str = "utf-8-sig",
) -> "pd.DataFrame":
    """A log as float columns on an even time grid, with NaN for every gap.

    Args:
        source: A file, a DataFrame, or arrays by name.
        columns: The names to read, in any letter case; by default all.
        time: The column of times, if it has no usual name.
        decimal: The decimal mark of a CSV file, "." or ",", where its numbers leave that open.
        encoding: That of a CSV file.

    Returns:
        The columns, indexed by time. `attrs["notes"]` says what was done to the log.

    Raises:
        ValueError: If the log cannot be read, or its times are not on an even grid.
    """
    import pandas as pd

    notes = ()
    if isinstance(source, pd.DataFrame):
        notes = source.attrs.get("notes", ())
        if source.index.name is None and source.index.dtype.kind in "fM":
            source = source.rename_axis("time")
        if time is None and source.index.dtype.kind in "fM":
            time = source.index.name
    opened = open_source(source, [*(columns or ()), *_TIMES], gaps=True, decimal=decimal, encoding=encoding)
    time = time or next((name for name in _TIMES if matches(name, opened.names)), None)
    if columns is None:
        columns = [name for name in opened.names if name and not matches(name, [time or ""])]
    data = opened.read(columns, None, time)
    frame = pd.DataFrame({name: data[name] for name in columns})
    if time is not None:
        is_numeric = data[time].dtype.kind in "fiu"
        times = pd.Index(data[time], float) if is_numeric else pd.to_datetime(data[time], format="ISO8601")
        frame = frame.set_axis(times).sort_index()
        step = frame.index.diff().min()
        exact = np.asarray((frame.index - frame.index[0]) / step)
        places = exact.round()
        if not np.allclose(places, exact, rtol=0, atol=0.01):
            raise ValueError(f"{opened.label}: the times in {time!r} are not on an even grid")
        counts = np.arange(int(places[-1]) + 1)
        grid = pd.Index(frame.index[0] + pd.Index(counts) * step, name=time)
        frame = frame.set_axis(places.astype(int)).reindex(counts).set_axis(grid)
    frame.attrs["notes"] = tuple(notes)
    return frame
