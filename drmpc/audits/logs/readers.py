"""The named columns of a log: a text table, NumPy or MATLAB arrays, or data in memory."""

import re
import zipfile
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from os import PathLike
from pathlib import Path
from typing import Any, Protocol

import numpy as np

from drmpc._shared.checks import unknown_name
from drmpc.io.csv import MAX_BYTES, TextTable, check_size
from drmpc.io.csv_dialect import matches

_BINARY = {".xlsx", ".xls", ".ods", ".parquet", ".h5", ".hdf5"}


class Source(Protocol):
    label: str
    names: list[str]
    is_table: bool  # Every column is a vector of the same length.

    def read(self, quantities: Sequence[str], run: str | None, step: str | None) -> dict[str, np.ndarray]:
        """Quantities as floats, with NaN where a value is missing. `run` and `step` may be text."""
        ...


def open_source(
    log: Any, expected: Sequence[str], *, gaps: bool, decimal: str | None, encoding: str
) -> Source:
    """`expected` names help to find a header. Without `gaps`, a table refuses a missing value by its line."""
    if hasattr(log, "columns") and hasattr(log, "iloc"):
        columns = {str(name): log[name].to_numpy() for name in log.columns}
        return Arrays("the log", columns, is_table=True)
    if isinstance(log, Mapping):
        return Arrays("the log", dict(_flattened(log)))
    if not isinstance(log, str | PathLike):
        raise TypeError(f"log must be a path, a DataFrame or arrays by name, got {type(log).__name__}")
    path = Path(log)
    check_size(path)
    suffix = path.suffix.lower()
    if suffix in (".pkl", ".pickle"):
        raise ValueError(
            f"{path} is a pickle, which can run code, so it is not opened. Save it as CSV or .npz"
        )
    if suffix in _BINARY:
        raise ValueError(f"{path}: {suffix} files are not read. Save it as CSV, .npz or .mat")
    if suffix not in (".npy", ".npz", ".mat"):
        return Text(TextTable(path, expected, decimal=decimal, encoding=encoding), gaps)
    try:
        return Arrays(str(path), dict(_flattened(_matlab(path) if suffix == ".mat" else _numpy(path))))
    except NotImplementedError:
        raise ValueError(f"{path} is a MATLAB v7.3 file. Save it with save(..., '-v7')") from None
    except Exception as error:  # A damaged file can raise nearly anything.
        raise ValueError(f"{path} cannot be read as a {suffix} file of numbers: {_reason(error)}") from None


class Text:
    is_table = True

    def __init__(self, table: TextTable, gaps: bool) -> None:
        self.table, self.gaps, self.label, self.names = table, gaps, str(table.path), table.names

    def read(self, quantities: Sequence[str], run: str | None, step: str | None) -> dict[str, np.ndarray]:
        labels = [name for name in (run, step if step and self.table.is_text(step) else None) if name]
        numbers = [name for name in dict.fromkeys([*quantities, step]) if name and name not in labels]
        frame = self.table.read(numbers, labels, blanks=self.gaps)
        return {name: frame[name].to_numpy() for name in frame}


class Arrays:
    """A lone array has the name "", and stands for whichever one quantity the limits mention."""

    def __init__(self, label: str, arrays: dict[str, Any], *, is_table: bool = False) -> None:
        self.label, self.arrays, self.names, self.is_table = label, arrays, list(arrays), is_table

    def read(self, quantities: Sequence[str], run: str | None, step: str | None) -> dict[str, np.ndarray]:
        if self.names == [""] and len({name.partition("[")[0] for name in quantities}) > 1:
            raise ValueError(f"{self.label} holds one array, but the limits name {', '.join(quantities)}")
        found = {name: self._array(name) for name in (*quantities, run, step) if name}
        for name in quantities:
            if found[name].dtype.kind not in "fiub":
                raise ValueError(f"{self.label}: {name!r} must hold real numbers, got {found[name].dtype}")
            found[name] = found[name].astype(float, copy=False)
        return found

    def _array(self, name: str) -> np.ndarray:
        stem, entry = name, None
        if not matches(name, self.names) and (indexed := re.fullmatch(r"(.+)\[(\d+)\]", name)):
            stem, entry = indexed[1], int(indexed[2])
        fields = [other.rpartition(".")[2] for other in self.names]  # A struct's field needs no prefix.
        places = [0] if self.names == [""] else matches(stem, self.names) or matches(stem, fields)
        if len(places) != 1:
            twice = f"{stem!r} could be any of {[self.names[place] for place in places]}"
            raise ValueError(f"{self.label}: {twice if places else unknown_name(stem, self.names[:30])}")
        stored = self.arrays[self.names[places[0]]]
        try:
            array = stored() if callable(stored) else stored
            array = np.ma.filled(array.astype(float), np.nan) if np.ma.is_masked(array) else np.asarray(array)
        except Exception as error:
            raise ValueError(f"{self.label}: {stem!r} is no array of numbers: {_reason(error)}") from None
        if entry is not None and (array.ndim < 2 or entry >= array.shape[-1]):
            raise ValueError(f"{self.label}: {stem!r} has shape {array.shape}, so there is no {name}")
        return np.atleast_1d((array if entry is None else array[..., entry]).squeeze())


def _reason(error: Exception) -> str:
    return "it holds pickled objects, which can run code" if "pickle" in str(error) else str(error)


def _numpy(path: Path) -> Mapping[str, Any]:
    if not zipfile.is_zipfile(path):
        array = np.load(path, allow_pickle=False)
        return {name: array[name] for name in array.dtype.names} if array.dtype.names else {"": array}
    with zipfile.ZipFile(path) as archive:
        members = archive.infolist()
    if sum(member.file_size for member in members) > MAX_BYTES:
        raise ValueError(f"it unpacks to more than the limit of {MAX_BYTES:,} bytes")
    names = [member.filename.removesuffix(".npy") for member in members]
    return {"" if names == ["arr_0"] else name: partial(_member, path, name) for name in names}


def _member(path: Path, name: str) -> np.ndarray:
    with np.load(path, allow_pickle=False) as archive:
        return archive[name]


def _matlab(path: Path) -> Mapping[str, Any]:
    from scipy.io import loadmat, whosmat

    if 8 * sum(np.prod(shape, dtype=float) for _, shape, _ in whosmat(path)) > MAX_BYTES:
        raise ValueError(f"it unpacks to more than the limit of {MAX_BYTES:,} bytes")
    return {name: value for name, value in loadmat(path, simplify_cells=True).items() if name[:2] != "__"}


def _flattened(values: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """A struct's fields under dotted names. An array of structs has one run in each."""
    for name, value in values.items():
        if isinstance(value, list) and value and all(isinstance(entry, Mapping) for entry in value):
            value = {field: [entry[field] for entry in value] for field in value[0]}
        if isinstance(value, Mapping):
            yield from _flattened(value, f"{prefix}{name}.")
        else:
            yield f"{prefix}{name}", value
