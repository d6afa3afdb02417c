"""Opens a log of any format."""

import sys
from collections.abc import Mapping, Sequence
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, TypeAlias

from drmpc.io.delimited import open_text
from drmpc.io.frames import ARROW_FORMATS, Frame, open_arrow
from drmpc.io.limits import check_size
from drmpc.io.logs.arrays import ARRAY_FILES, Arrays, open_arrays
from drmpc.io.logs.options import Options
from drmpc.io.logs.tags import TAG_NAMES, VALUE_NAMES
from drmpc.io.logs.time_columns import TIME_NAMES
from drmpc.io.table import Table
from drmpc.io.workbooks import WORKBOOKS, open_workbook

if TYPE_CHECKING:
    import pandas as pd

Log: TypeAlias = "str | PathLike[str] | pd.DataFrame | pd.Series | Mapping[str, object]"

_IN_MEMORY = "the log"
_PICKLES = {".pkl", ".pickle"}
_UNREAD = {".h5", ".hdf5"}


def open_source(log: Log, expected: Sequence[str], options: Options) -> Table | Arrays:
    """`expected` names help to find a header and a sheet."""
    pandas = sys.modules.get("pandas")  # Whoever has a DataFrame has imported it.
    if pandas is not None and isinstance(log, pandas.DataFrame | pandas.Series):
        return _from_pandas(pandas.DataFrame(log), log.attrs.get("notes"), options)
    if isinstance(log, Mapping):
        if pandas is not None and log and all(isinstance(values, pandas.Series) for values in log.values()):
            return _from_pandas(pandas.DataFrame(dict(log)), None, options)  # Their index may tell the time.
        return Arrays(_IN_MEMORY, log)
    if not isinstance(log, str | PathLike):
        raise TypeError(f"log must be a path, a DataFrame or arrays by name, got {type(log).__name__}")
    given = [name for name in (options.time, options.tag, options.value) if name]
    return _from_file(Path(log), [*expected, *given, *TIME_NAMES, *TAG_NAMES, *VALUE_NAMES], options)


def _from_pandas(frame: "pd.DataFrame", notes: object, options: Options) -> Table:
    table = Frame(_IN_MEMORY, frame, options.decimal)
    if isinstance(notes, tuple):
        table.is_clean = True
        table.notes += notes
    return table


def _from_file(path: Path, expected: Sequence[str], options: Options) -> Table | Arrays:
    check_size(path)
    suffix = path.suffix.lower()
    if suffix in WORKBOOKS:
        return open_workbook(path, expected, options.sheet, options.decimal)
    if options.sheet is not None:
        raise ValueError(f"sheet is for workbooks, but {path} is none")
    if suffix in _PICKLES:
        raise ValueError(
            f"{path} is a pickle, which can run code, so it is not opened. Save it as CSV or .npz"
        )
    if suffix in _UNREAD:
        raise ValueError(f"{path}: {suffix} files are not read. Save it as CSV, Parquet, .npz or .mat")
    if suffix in ARROW_FORMATS:
        return open_arrow(path, options.decimal)
    if suffix in ARRAY_FILES:
        return open_arrays(path)
    return open_text(path, expected, options.decimal, options.encoding)
