"""Logs as arrays by name: in memory, or in NumPy's and MATLAB's files."""

import re
import zipfile
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path

import numpy as np

from drmpc._shared.checks import unknown_name
from drmpc.io.frames import Frame
from drmpc.io.limits import MAX_BYTES
from drmpc.io.names import NAMES_SHOWN, matches

ARRAY_FILES = {".npy", ".npz", ".mat"}
_LONE = ""  # The name of a file's only array. It stands for whichever one quantity is asked for.
_INDEXED = re.compile(r"(.+)\[(\d+)\]")
_FLOAT_BYTES = 8


def open_arrays(path: Path) -> "Arrays":
    suffix = path.suffix.lower()
    is_matlab = suffix == ".mat"
    try:
        return Arrays(str(path), _matlab(path) if is_matlab else _numpy(path), is_matlab=is_matlab)
    except NotImplementedError:
        raise ValueError(f"{path} is a MATLAB v7.3 file. Save it with save(..., '-v7')") from None
    except Exception as error:  # A damaged file can raise nearly anything.
        raise ValueError(f"{path} cannot be read as a {suffix} file of numbers: {_reason(error)}") from None


class Arrays:
    """Arrays by name. A function in place of an array loads it.

    Attributes:
        label: What errors call them.
        names: Theirs, with a struct's name and a dot ahead of its fields.
        is_matlab: Whether they come from a MATLAB file.
    """

    def __init__(self, label: str, arrays: Mapping[str, object], *, is_matlab: bool = False) -> None:
        self.label = label
        self.is_matlab = is_matlab
        self._arrays = dict(_flattened(arrays))
        self.names = list(self._arrays)

    def find(self, names: Sequence[str]) -> dict[str, np.ndarray]:
        """The arrays of these names. Among mere vectors, which make a table, a name may also be a tag or a stem."""
        if self.names == [_LONE] and len({name.partition("[")[0] for name in names}) > 1:
            raise ValueError(f"{self.label} holds one array, but {', '.join(names)} are asked for")
        present = [name for name in names if self._places(name) or self._places(name.partition("[")[0])]
        is_table = len(present) < len(names) and len(self.with_axes(1)) == len(self.names)
        return {name: self.array(name) for name in (present if is_table else names)}

    def array(self, name: str) -> np.ndarray:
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

    def is_cell_array(self, name: str) -> bool:
        """Whether an `array` was a cell array or an array of structs, which have one run in each element."""
        (place,) = self._places(name) or self._places(name.partition("[")[0])
        stored = self._arrays[self.names[place]]
        return self.is_matlab and (isinstance(stored, list) or np.asarray(stored).dtype == object)

    def with_axes(self, axes: int) -> dict[str, np.ndarray]:
        """All that have so many, without a struct's prefix where that is not needed."""
        fields = field_names(self.names)
        counts = Counter(fields)
        found = {}
        for name, field in zip(self.names, fields, strict=True):
            with suppress(ValueError):  # What is not asked for need not be readable.
                array = self._load(name).squeeze()
                if array.ndim == axes:
                    found[field if counts[field] == 1 else name] = array
        return found

    def table(self, found: Mapping[str, np.ndarray], decimal: str | None) -> Frame:
        """The vectors that were `found`, and all others of their length. With none found, matrices' columns too."""
        import pandas as pd

        shapes = {name: array.shape for name, array in found.items()}
        if len(set(shapes.values())) > 1 or any(len(shape) > 1 for shape in shapes.values()):
            raise ValueError(
                f"{self.label}: columns must be vectors of one length, but their shapes are {shapes}. "
                "Write x[0] for the first entry along the last axis"
            )
        vectors = self.with_axes(1)
        matrices = {} if found else self.with_axes(2)
        lengths = Counter(map(len, (found or vectors or matrices).values()))
        if not lengths:
            raise ValueError(f"{self.label} holds no vector")
        length = lengths.most_common(1)[0][0]
        for name, matrix in matrices.items():
            if len(matrix) == length:
                vectors |= {f"{name}[{entry}]": column for entry, column in enumerate(matrix.T)}
        names = list(vectors)
        taken = {names[place] for name in found for place in matches(name, names)}
        columns = {
            name: vectors[name] for name in names if len(vectors[name]) == length and name not in taken
        }
        return Frame(self.label, pd.DataFrame(columns | dict(found), copy=False), decimal)

    def _places(self, name: str) -> list[int]:
        if self.names == [_LONE]:
            return [0]
        return matches(name, self.names) or matches(name, field_names(self.names))

    def _load(self, name: str) -> np.ndarray:
        places = self._places(name)
        if not places:
            raise ValueError(f"{self.label}: {unknown_name(name, self.names[:NAMES_SHOWN])}")
        if len(places) > 1:
            raise ValueError(
                f"{self.label}: {name!r} could be any of {[self.names[place] for place in places]}"
            )
        stored = self._arrays[self.names[places[0]]]
        try:
            array = np.asanyarray(_stacked(stored() if callable(stored) else stored))
            if array.dtype.kind == "c":
                raise ValueError(f"it must hold real numbers, got {array.dtype}")
            if np.ma.is_masked(array):
                return np.ma.filled(array.astype(float), np.nan)
            return np.asarray(array)
        except Exception as error:  # A damaged member of an archive can raise nearly anything.
            raise ValueError(f"{self.label}: {name!r} is no array of numbers: {_reason(error)}") from None


def field_names(names: Sequence[str]) -> list[str]:
    """The names without the prefix of their struct, which a user need not write."""
    return [name.rpartition(".")[2] for name in names]


def _stacked(value: object) -> object:
    """A list or a cell array with one run in each cell, as one array. NaN stands after the end of a run."""
    is_cell_array = isinstance(value, np.ndarray) and value.dtype == object
    cells = np.asarray(value).tolist() if is_cell_array else value
    if not isinstance(cells, list) or not any(isinstance(cell, list | np.ndarray) for cell in cells):
        return value
    runs = [np.atleast_1d(np.asarray(cell, dtype=float)) for cell in cells]
    longest = max(runs, key=len)
    stacked = np.full((len(runs), *longest.shape), np.nan)
    for row, run in zip(stacked, runs, strict=True):
        row[: len(run)] = run
    return stacked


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
        elif isinstance(value, np.ndarray) and _has_header(value):
            value = dict(zip(value[0], value[1:].T, strict=True))
        if isinstance(value, Mapping):
            yield from _flattened(value, f"{prefix}{name}.")
        else:
            yield f"{prefix}{name}", value


def _has_header(cells: np.ndarray) -> bool:
    """Whether it is a cell array with the names of its columns in the first row, as `readcell` gives."""
    if cells.dtype != object or cells.ndim != 2 or len(cells) < 2:
        return False
    return all(isinstance(cell, str) for cell in cells[0]) and len(set(cells[0])) == cells.shape[1]
