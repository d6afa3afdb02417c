"""Named quantities inside flat vectors. A matrix stands there by columns, as in CasADi and do-mpc."""

import copy
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import partial
from typing import TYPE_CHECKING, TypeVar, cast

import numpy as np
from numpy.typing import ArrayLike

from drmpc._shared.checks import as_array, count, finite_array, known_names
from drmpc._shared.frozen import Frozen, FrozenDict
from drmpc._shared.types import Array, Mask, Parameters

if TYPE_CHECKING:
    import pandas as pd

Names = Iterable[str] | Mapping[str, int]
Value = TypeVar("Value")
Shape = int | tuple[int, int]  # The size of a vector, or the rows and columns of a matrix
MAX_SIZE = 1_000


class Layout(Frozen, Mapping[str, slice]):
    """Maps each name to its slice of a flat vector.

    Args:
        argument: What the quantities are, such as "states". Errors begin with it.
        names: The names of scalars, or a mapping from name to size.

    Attributes:
        kind: `argument`.
        labels: The name of each flat entry: "x", "v[0]", "v[1]".
        size: The length of the flat vector.
        matrices: The rows and columns of the quantities that are matrices in another tool's model.
    """

    def __init__(self, argument: str, names: Names) -> None:
        if isinstance(names, str | set | frozenset) or not isinstance(names, Iterable):
            raise TypeError(
                f"{argument} must be a list of names or a mapping from name to size, got {names!r}"
            )
        sizes = names.items() if isinstance(names, Mapping) else [(name, 1) for name in names]
        self._slices: dict[str, slice] = {}
        labels: list[str] = []
        for name, size in sizes:
            if not isinstance(name, str) or not name:
                raise TypeError(f"{argument}: a name must be a non-empty string, got {name!r}")
            if name in self._slices:
                raise ValueError(f"{argument}: {name!r} appears twice")
            size = count(f"{argument}: the size of {name!r}", size, most=MAX_SIZE)
            self._slices[name] = slice(len(labels), len(labels) + size)
            labels += entry_labels(name, size)
        self.kind = argument
        self.labels = tuple(labels)
        self.size = len(labels)
        self.matrices: Mapping[str, tuple[int, int]] = FrozenDict()
        self._freeze()

    def __getitem__(self, name: str) -> slice:
        return self._slices[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._slices)

    def __len__(self) -> int:
        return len(self._slices)

    def __repr__(self) -> str:
        return f"Layout({', '.join(self.labels)})"

    def width(self, name: str) -> int:
        """The number of entries of one quantity."""
        return self[name].stop - self[name].start

    def mask(self, names: Iterable[str]) -> Mask:
        """The entries of some quantities."""
        mask = np.zeros(self.size, bool)
        for name in names:
            mask[self[name]] = True
        return mask

    def widths(self) -> dict[str, int]:
        """The number of entries of each quantity."""
        return {name: self.width(name) for name in self}

    def entries(self, names: Iterable[str]) -> list[int]:
        """The places of these quantities in the flat vector, in the order of `names`."""
        return [entry for name in names for entry in range(self.size)[self[name]]]

    def shape(self, name: str) -> Shape:
        """The rows and columns of a matrix, and the width of any other quantity."""
        return self.matrices.get(name) or self.width(name)

    def with_matrices(self, shapes: Mapping[str, tuple[int, int]]) -> "Layout":
        """A copy that also takes matrices of these shapes as values. Names that it lacks are skipped."""
        layout = copy.copy(self)
        vars(layout).update(matrices=FrozenDict({name: shapes[name] for name in self if name in shapes}))
        return layout

    def flat_profiles(self, argument: str, profiles: Parameters) -> Parameters:
        """Values, arrays by step or functions of time by name, with their entries in this layout's order."""
        flat = dict(profiles)
        flatten: Callable[[object], ArrayLike]
        for name, profile in profiles.items():
            if name in self.matrices:
                flatten = partial(_flat_matrices, f"{argument}[{name!r}]", self.matrices[name])
            elif hasattr(profile, "iloc") or (callable(profile) and self.width(name) > 1):
                flatten = partial(_steps_by_labels, f"{argument}[{name!r}]", self.labels[self[name]])
            else:
                continue
            flat[name] = partial(_flat_at, flatten, profile) if callable(profile) else flatten(profile)
        return flat

    def in_order(self, argument: str, value: object) -> object:
        """A pandas row or table with named entries in this layout's order, as (size,) or (size, n).

        So is a named tuple that has every label. Anything else stays as it is.
        """
        return by_labels(argument, value, self.labels)

    def samples(self, argument: str, values: Mapping[str, object], default: Array | None) -> Array:
        """As `flatten`, and (size, n) if a scalar has (n,) samples or a vector (its size, n)."""
        known_names(argument, values, self)
        arrays = {
            name: _flat_matrix(as_array(f"{argument}[{name!r}]", value), self.shape(name))
            for name, value in values.items()
        }
        sampled = {
            name: array
            for name, array in arrays.items()
            if array.ndim == 2 or (array.size > 1 and self.width(name) == 1)
        }
        shared = self.flatten(argument, arrays | dict.fromkeys(sampled, 0.0), default=default)
        if not sampled:
            return shared
        sample_count = max(array.shape[-1] for array in sampled.values())
        batch = np.repeat(shared[:, None], sample_count, axis=1)
        for name, array in sampled.items():
            shape = (self.width(name), sample_count)
            if np.atleast_2d(array).shape != shape:
                raise ValueError(f"{argument}[{name!r}] must have shape {shape}, got {array.shape}")
            batch[self[name]] = array
        return batch

    def flatten(self, argument: str, value: object, *, default: Array | None = None) -> Array:
        """A new flat, finite vector from an array or a mapping by name. `default` fills omitted names."""
        if type(value) is np.ndarray and value.shape == (self.size,):  # As at each step of a loop
            return finite_array(argument, value).copy()
        value = self.in_order(argument, value)
        if not isinstance(value, Mapping):
            flat = finite_array(argument, value)
            if flat.size != self.size or not is_vector(flat):
                raise ValueError(
                    f"{argument} must have {self.size} entries ({', '.join(self.labels)}), "
                    f"got shape {flat.shape}{matrix_advice(flat.shape, self.size)}"
                )
            return flat.flatten()
        known_names(argument, value, self)
        missing = [name for name in self if name not in value]
        if missing and default is None:
            raise ValueError(f"{argument} lacks a value for {', '.join(missing)}")
        flat = np.empty(self.size) if default is None else default.copy()
        for name, entry in value.items():
            label = f"{argument}[{name!r}]"
            if self.width(name) > 1 and name not in self.matrices:
                entry = by_labels(label, entry, self.labels[self[name]])
            flat[self[name]] = spread(label, finite_array(label, entry), self.shape(name))
        return flat


def by_labels(argument: str, value: object, labels: Sequence[str]) -> object:
    """See `Layout.in_order`."""
    if isinstance(value, tuple):
        named = dict(zip(getattr(value, "_fields", ()), value, strict=False))
        return [named[label] for label in labels] if named.keys() >= set(labels) else value
    if not hasattr(value, "iloc"):  # Pandas is recognised by this member, so that it need not be imported.
        return value
    table = cast("pd.Series | pd.DataFrame", value)
    is_row = table.ndim == 1 or table.shape[1] == 1
    has_all = set(labels) <= set(table.index)
    if table.ndim == 2 and has_names(table.columns) and not has_all:
        table = table.T
    elif not (has_all or (is_row and has_names(table.index))):
        return value
    names = list(table.index)
    if missing := [label for label in labels if label not in names]:
        raise ValueError(
            f"{argument} has named entries, but none for {', '.join(missing)}. "
            "Rename them, or pass .to_numpy() to go by position"
        )
    if repeated := [label for label in labels if names.count(label) > 1]:
        raise ValueError(f"{argument} has several entries named {', '.join(repeated)}; keep one of each")
    return table.loc[list(labels)].to_numpy()


def has_names(axis: Iterable[object]) -> bool:
    """Whether the index or the columns of a pandas object hold names, and not just numbers or times."""
    return any(isinstance(key, str) for key in axis)


def is_vector(array: Array) -> bool:
    """Whether at most one axis is longer than 1."""
    return array.size == 1 or array.size in array.shape


def entry_labels(name: str, size: int) -> list[str]:
    """The name of a scalar, or one label for each entry of a vector."""
    return [name] if size == 1 else [f"{name}[{index}]" for index in range(size)]


def size_of(shape: Shape) -> int:
    """The number of entries."""
    return math.prod(shape) if isinstance(shape, tuple) else shape


def by_columns(matrices: Array) -> Array:
    """(..., rows, columns) as (..., rows · columns)."""
    return matrices.swapaxes(-1, -2).reshape(*matrices.shape[:-2], -1)


def _flat_matrix(array: Array, shape: Shape) -> Array:
    """A matrix of this shape as a vector. Anything else stays as it is."""
    return by_columns(array) if array.shape == shape else array


def _flat_matrices(argument: str, shape: tuple[int, int], value: object) -> Array:
    array = as_array(argument, value)
    return by_columns(array) if array.shape[-2:] == shape else array


def _steps_by_labels(argument: str, labels: Sequence[str], value: object) -> ArrayLike:
    """A pandas row or table with named entries as (size,) or (step, size). Anything else stays as it is."""
    if len(labels) == 1 and np.shape(cast(ArrayLike, value))[1:] in ((), (1,)):
        return cast(ArrayLike, value)  # A single column cannot be mixed up, whatever its name.
    ordered = by_labels(argument, value, labels)
    return cast(ArrayLike, value) if ordered is value else as_array(argument, ordered).T


def _flat_at(
    flatten: Callable[[object], ArrayLike], profile: Callable[[float], ArrayLike], time: float
) -> ArrayLike:
    return flatten(profile(time))


def matrix_advice(given: tuple[int, ...], shape: Shape) -> str:
    """The end of an error about a value of the shape `given`, if that is a matrix with enough entries."""
    if len(given) != 2 or min(given) == 1 or math.prod(given) != size_of(shape):
        return ""
    if isinstance(shape, tuple):
        return f". The model's matrix has shape {shape}"
    return ". Flatten a matrix as the model reads it: CasADi and do-mpc go by columns, NumPy's order='F'"


def spread(argument: str, value: object, shape: Shape) -> Array:
    """One number for all entries, or one for each, as a vector."""
    array = _flat_matrix(as_array(argument, value), shape)
    size = size_of(shape)
    if array.size != 1 and (array.size != size or not is_vector(array)):
        wanted = "a number" if size == 1 else f"a number or {size} numbers"
        advice = matrix_advice(array.shape, shape)
        raise ValueError(f"{argument} must be {wanted}, got shape {array.shape}{advice}")
    return np.full(size, array.ravel())


def interval(argument: str, bounds: object, size: int) -> tuple[Array, Array]:
    """The two ends of (lower, upper) as vectors. None is no bound."""
    if not isinstance(bounds, tuple | list | np.ndarray) or len(bounds) != 2:
        raise TypeError(f"{argument} must be a pair (lower, upper), got {bounds!r}")
    lower = spread(argument, -np.inf if bounds[0] is None else bounds[0], size)
    upper = spread(argument, np.inf if bounds[1] is None else bounds[1], size)
    if np.isnan(lower).any() or np.isnan(upper).any():
        raise ValueError(f"{argument} holds NaN; write None or inf for no bound")
    if (lower > upper).any() or (lower == np.inf).any() or (upper == -np.inf).any():
        raise ValueError(f"{argument} is crossed: the lower bound {bounds[0]} is above the upper {bounds[1]}")
    return lower, upper


def by_name(argument: str, value: Mapping[str, Value] | None) -> dict[str, Value]:
    """An optional mapping as a dict of its own."""
    if value is None:
        return {}
    if not isinstance(value, Mapping):
        raise TypeError(f"{argument} must be a mapping by name, got {type(value).__name__}")
    return dict(value)
