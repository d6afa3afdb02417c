"""Named quantities inside flat vectors."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np

from drmpc._shared.checks import as_array, count, finite_array, known_names
from drmpc._shared.types import Array

Names = Iterable[str] | Mapping[str, int]
MAX_SIZE = 1_000


class Layout(Mapping[str, slice]):
    """Maps each name to its slice of a flat vector. `labels` names the flat entries: "x", "v[0]"."""

    def __init__(self, argument: str, names: Names) -> None:
        if isinstance(names, str | set | frozenset) or not isinstance(names, Iterable):
            raise TypeError(
                f"{argument} must be a list of names or a mapping from name to size, got {names!r}"
            )
        self.kind = argument
        self._slices: dict[str, slice] = {}
        labels: list[str] = []
        for name, size in names.items() if isinstance(names, Mapping) else ((name, 1) for name in names):
            if not isinstance(name, str) or not name:
                raise TypeError(f"{argument}: a name must be a non-empty string, got {name!r}")
            if name in self._slices:
                raise ValueError(f"{argument}: {name!r} appears twice")
            size = count(f"{argument}: the size of {name!r}", size, most=MAX_SIZE)
            self._slices[name] = slice(len(labels), len(labels) + size)
            labels += entry_labels(name, size)
        self.labels = tuple(labels)
        self.size = len(labels)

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

    def in_order(self, argument: str, value: Any) -> Any:
        """A pandas row with named entries as a list in this layout's order. Anything else stays as it is."""
        if (
            not hasattr(value, "iloc")
            or value.ndim != 1
            or not any(isinstance(key, str) for key in value.index)
        ):
            return value
        if missing := [label for label in self.labels if label not in value.index]:
            raise ValueError(
                f"{argument} has named entries, but none for {', '.join(missing)}. "
                "Rename them, or pass .to_numpy() to go by position"
            )
        return [value[label] for label in self.labels]

    def samples(self, argument: str, values: Mapping[str, Any], default: Array | None) -> Array:
        """As `flatten`, and (size, n) if a scalar has (n,) samples or a vector (its size, n)."""
        known_names(argument, values, self)
        arrays = {name: as_array(f"{argument}[{name!r}]", value) for name, value in values.items()}
        sampled = {k: a for k, a in arrays.items() if a.ndim == 2 or (a.size > 1 and self.width(k) == 1)}
        flat = self.flatten(argument, arrays | dict.fromkeys(sampled, 0.0), default=default)
        if not sampled:
            return flat
        batch = np.repeat(flat[:, None], max(array.shape[-1] for array in sampled.values()), axis=1)
        for name, array in sampled.items():
            if np.atleast_2d(array).shape != (shape := batch[self[name]].shape):
                raise ValueError(f"{argument}[{name!r}] must have shape {shape}, got {array.shape}")
            batch[self[name]] = array
        return batch

    def flatten(self, argument: str, value: Any, *, default: Array | None = None) -> Array:
        """A new flat, finite vector from an array or a mapping by name. `default` fills omitted names."""
        value = self.in_order(argument, value)
        if not isinstance(value, Mapping):
            flat = finite_array(argument, value)
            if flat.size != self.size or flat.size not in (1, *flat.shape):
                raise ValueError(
                    f"{argument} must have {self.size} entries ({', '.join(self.labels)}), "
                    f"got shape {flat.shape}"
                )
            return flat.flatten()
        known_names(argument, value, self)
        missing = [name for name in self if name not in value]
        if missing and default is None:
            raise ValueError(f"{argument} lacks a value for {', '.join(missing)}")
        flat = np.empty(self.size) if default is None else default.copy()
        for name, entry in value.items():
            label = f"{argument}[{name!r}]"
            flat[self[name]] = spread(label, finite_array(label, entry), self.width(name))
        return flat


def entry_labels(name: str, size: int) -> list[str]:
    """The name of a scalar, or one label for each entry of a vector."""
    return [name] if size == 1 else [f"{name}[{index}]" for index in range(size)]


def spread(argument: str, value: Any, size: int) -> Array:
    """One number for all `size` entries, or one for each, as a vector."""
    array = as_array(argument, value)
    if array.size != 1 and (array.size != size or size not in array.shape):
        wanted = "a number" if size == 1 else f"a number or {size} numbers"
        raise ValueError(f"{argument} must be {wanted}, got shape {array.shape}")
    return np.full(size, array.ravel())


def interval(argument: str, bounds: Any, size: int) -> tuple[Array, Array]:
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


def by_name(argument: str, value: Any) -> dict[str, Any]:
    """An optional mapping as a dict of its own."""
    if value is None:
        return {}
    if not isinstance(value, Mapping):
        raise TypeError(f"{argument} must be a mapping by name, got {type(value).__name__}")
    return dict(value)
