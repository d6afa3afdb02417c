"""The named columns of a log: a text table, NumPy or MATLAB arrays, or data in memory."""

import re
import sys
import zipfile
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Protocol, TypeAlias

import numpy as np

from drmpc._shared.checks import unknown_name
from drmpc.io.csv import MAX_BYTES, NAMES_SHOWN, TextTable, check_size
from drmpc.io.csv_dialect import matches

if TYPE_CHECKING:
    import pandas as pd

Log: TypeAlias = "str | PathLike[str] | pd.DataFrame | Mapping[str, object]"

_PICKLES = {".pkl", ".pickle"}
_UNREAD = {".xlsx", ".xls", ".ods", ".parquet", ".h5", ".hdf5"}
_ARRAY_FILES = {".npy", ".npz", ".mat"}
_LONE = ""  # The name of a file's only array. It stands for whichever one quantity the limits mention.
_INDEXED = re.compile(r"(.+)\[(\d+)\]")
_FLOAT_BYTES = 8


class Source(Protocol):
    """A log whose names are known, and whose values are read on demand."""

    label: str  # What errors call it.
    names: list[str]
    is_table: bool  # Every column is a vector of the same length.

    def read(self, quantities: Sequence[str], run: str | None, step: str | None) -> dict[str, np.ndarray]:
        """Quantities as floats, with NaN where a value is missing. `run` and `step` may be text."""
        ...

    def rising_vectors(self) -> dict[str, int]:
        """The length of each vector that could be a clock, by its name without a struct's prefix."""
        ...


def open_source(
    log: Log, expected: Sequence[str], *, gaps: bool, decimal: str | None, encoding: str
) -> Source:
    """`expected` names help to find a header. Without `gaps`, a table refuses a missing value by its line."""
    pandas = sys.modules.get("pandas")  # Whoever has a DataFrame has imported it.
    if pandas is not None and isinstance(log, pandas.DataFrame):
        return Frame(log)
    if isinstance(log, Mapping):
        return Arrays("the log", dict(_flattened(log)))
    if not isinstance(log, str | PathLike):
        raise TypeError(f"log must be a path, a DataFrame or arrays by name, got {type(log).__name__}")
    path = Path(log)
    check_size(path)
    suffix = path.suffix.lower()
    if suffix in _PICKLES:
        raise ValueError(
            f"{path} is a pickle, which can run code, so it is not opened. Save it as CSV or .npz"
        )
    if suffix in _UNREAD:
        raise ValueError(f"{path}: {suffix} files are not read. Save it as CSV, .npz or .mat")
    if suffix not in _ARRAY_FILES:
        return Text(TextTable(path, expected, decimal=decimal, encoding=encoding), gaps)
    load = _matlab if suffix == ".mat" else _numpy
    try:
        return Arrays(str(path), dict(_flattened(load(path))))
    except NotImplementedError:
        raise ValueError(f"{path} is a MATLAB v7.3 file. Save it with save(..., '-v7')") from None
    except Exception as error:  # A damaged file can raise nearly anything.
        raise ValueError(f"{path} cannot be read as a {suffix} file of numbers: {_reason(error)}") from None


class Text:
    """A CSV file. With `gaps`, a missing value is NaN and no error."""

    is_table = True

    def __init__(self, table: TextTable, gaps: bool) -> None:
        self.table = table
        self.gaps = gaps
        self.label = str(table.path)
        self.names = list(table.names)

    def read(self, quantities: Sequence[str], run: str | None, step: str | None) -> dict[str, np.ndarray]:
        labels = [run] if run else []
        if step and self.table.is_text(step):
            labels.append(step)
        numbers = [name for name in dict.fromkeys([*quantities, step]) if name and name not in labels]
        frame = self.table.read(numbers, labels, blanks=self.gaps)
        return {name: frame[name].to_numpy() for name in frame}

    def rising_vectors(self) -> dict[str, int]:
        return {}  # A table has no arrays whose axes need telling apart.


class Arrays:
    """Arrays by name. A function in place of an array loads it."""

    def __init__(self, label: str, arrays: dict[str, object], *, is_table: bool = False) -> None:
        self.label = label
        self.arrays = arrays
        self.names = list(arrays)
        self.is_table = is_table

    def read(self, quantities: Sequence[str], run: str | None, step: str | None) -> dict[str, np.ndarray]:
        stems = {name.partition("[")[0] for name in quantities}
        if self.names == [_LONE] and len(stems) > 1:
            raise ValueError(f"{self.label} holds one array, but the limits name {', '.join(quantities)}")
        found = {name: self._array(name) for name in (*quantities, run, step) if name}
        for name in quantities:
            if found[name].dtype.kind not in "fiub":
                raise ValueError(f"{self.label}: {name!r} must hold real numbers, got {found[name].dtype}")
            found[name] = found[name].astype(float, copy=False)
        return found

    def rising_vectors(self) -> dict[str, int]:
        lengths = {}
        for name, field in zip(self.names, field_names(self.names), strict=True):
            try:
                vector = self._load(name).squeeze()
            except ValueError:  # What no limit names need not be readable.
                continue
            if vector.ndim == 1 and vector.dtype.kind in "fiumMU" and (vector[1:] > vector[:-1]).all():
                lengths[field] = len(vector)
        return lengths

    def _array(self, name: str) -> np.ndarray:
        """The array of this name. Failing that, x[i] is entry i along the last axis of x."""
        indexed = _INDEXED.fullmatch(name)
        if indexed is None or matches(name, self.names):
            return np.atleast_1d(self._load(name).squeeze())
        stem = indexed[1]
        entry = int(indexed[2])
        array = self._load(stem)
        if array.ndim < 2 or entry >= array.shape[-1]:
            raise ValueError(f"{self.label}: {stem!r} has shape {array.shape}, so there is no {name}")
        return np.atleast_1d(array[..., entry].squeeze())

    def _load(self, name: str) -> np.ndarray:
        stored = self.arrays[self._full_name(name)]
        try:
            array = np.asanyarray(stored() if callable(stored) else stored)
            if np.ma.is_masked(array):
                return np.ma.filled(array.astype(float), np.nan)
            return np.asarray(array)
        except Exception as error:  # A damaged member of an archive can raise nearly anything.
            raise ValueError(f"{self.label}: {name!r} is no array of numbers: {_reason(error)}") from None

    def _full_name(self, name: str) -> str:
        if self.names == [_LONE]:
            return _LONE
        places = matches(name, self.names) or matches(name, field_names(self.names))
        if not places:
            raise ValueError(f"{self.label}: {unknown_name(name, self.names[:NAMES_SHOWN])}")
        if len(places) > 1:
            raise ValueError(
                f"{self.label}: {name!r} could be any of {[self.names[place] for place in places]}"
            )
        return self.names[places[0]]


class Frame(Arrays):
    """A DataFrame. The named levels of its index are columns too, as they would be in its CSV file."""

    def __init__(self, frame: "pd.DataFrame") -> None:
        columns = [(str(name), column.to_numpy()) for name, column in frame.items()]
        levels = [
            (str(name), frame.index.get_level_values(level).to_numpy())
            for level, name in enumerate(frame.index.names)
            if name is not None and name not in frame.columns
        ]
        super().__init__("the log", dict(levels + columns), is_table=True)
        self.names = [name for name, _ in levels + columns]  # With those that occur twice

    def _full_name(self, name: str) -> str:
        count = self.names.count(name)
        if count > 1:
            raise ValueError(f"{self.label}: {count} columns are named {name!r}; rename all but one")
        return super()._full_name(name)


def field_names(names: Sequence[str]) -> list[str]:
    """The names without the prefix of their struct, which a user need not write."""
    return [name.rpartition(".")[2] for name in names]


def _reason(error: Exception) -> str:
    return "it holds pickled objects, which can run code" if "pickle" in str(error) else str(error)


def _numpy(path: Path) -> Mapping[str, object]:
    if not zipfile.is_zipfile(path):
        array = np.load(path, allow_pickle=False)
        if array.dtype.names:
            return {name: array[name] for name in array.dtype.names}
        return {_LONE: array}
    with zipfile.ZipFile(path) as archive:
        members = archive.infolist()
    _check_unpacked_size(sum(member.file_size for member in members))
    names = [member.filename.removesuffix(".npy") for member in members]
    if names == ["arr_0"]:  # What np.savez calls an array that was given no name.
        return {_LONE: partial(_member, path, names[0])}
    return {name: partial(_member, path, name) for name in names}


def _member(path: Path, name: str) -> np.ndarray:
    with np.load(path, allow_pickle=False) as archive:
        return archive[name]


def _matlab(path: Path) -> Mapping[str, object]:
    from scipy.io import loadmat, whosmat

    _check_unpacked_size(_FLOAT_BYTES * sum(np.prod(shape, dtype=float) for _, shape, _ in whosmat(path)))
    contents = loadmat(path, simplify_cells=True)
    return {name: value for name, value in contents.items() if not name.startswith("__")}


def _check_unpacked_size(size: float) -> None:
    if size > MAX_BYTES:
        raise ValueError(f"it unpacks to more than the limit of {MAX_BYTES:,} bytes")


def _flattened(values: Mapping[str, object], prefix: str = "") -> Iterator[tuple[str, object]]:
    """A struct's fields under dotted names. An array of structs has one run in each."""
    for name, value in values.items():
        if isinstance(value, list) and value and all(isinstance(entry, Mapping) for entry in value):
            value = {field: [entry[field] for entry in value] for field in value[0]}
        if isinstance(value, Mapping):
            yield from _flattened(value, f"{prefix}{name}.")
        else:
            yield f"{prefix}{name}", value
