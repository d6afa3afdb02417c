"""Reads and checks what a user gives to a `Model`."""

from collections.abc import Iterable, Mapping

import numpy as np
from numpy.typing import ArrayLike

from drmpc._shared.checks import as_array, finite_array, known_names
from drmpc._shared.frozen import FrozenDict
from drmpc._shared.types import Array, Values
from drmpc.modeling.expressions.layout import Layout, by_name, is_vector
from drmpc.modeling.read_only import read_only

TIME = "time"  # The key of the unit of `dt`


def read_batch(name: str, value: Values, layout: Layout, default: Array | None = None) -> Array:
    """One point or several of a `layout`, as (size,) or (size, n). `default` fills omitted names."""
    if isinstance(value, Mapping):
        value = layout.samples(name, value, default)
    array = np.atleast_1d(as_array(name, layout.in_order(name, value)))
    if array.ndim > 2 or len(array) != layout.size:
        raise ValueError(f"{name} must have shape ({layout.size},) or ({layout.size}, n), got {array.shape}")
    return array


def with_values(argument: str, values: Mapping[str, ArrayLike] | None) -> tuple[Layout, Array]:
    """The layout of quantities that are declared by their values, and those values as a flat vector."""
    vectors = {}
    for name, value in by_name(argument, values).items():
        array = finite_array(f"{argument}[{name!r}]", value)
        if not is_vector(array):
            raise ValueError(f"{argument}[{name!r}] must be a number or a vector, got shape {array.shape}")
        vectors[name] = array.ravel()
    layout = Layout(argument, {name: len(vector) for name, vector in vectors.items()})
    return layout, read_only(np.concatenate([np.empty(0), *vectors.values()]))


def check_distinct(names: list[str]) -> None:
    """Each quantity of a model needs a name of its own in `v`."""
    if "previous" in names:
        raise ValueError("the name 'previous' is taken: v.previous holds the inputs of the step before")
    twice = sorted({name for name in names if names.count(name) > 1})
    if twice:
        raise ValueError(f"each quantity needs its own name, but {twice} appear twice")


def read_units(units: Mapping[str, str] | None, layouts: Iterable[Layout]) -> Mapping[str, str]:
    """The units by each entry's label, from those by label or by name. An entry's own comes first."""
    labels: dict[str, tuple[str, ...]] = {TIME: (TIME,)}
    for layout in layouts:
        labels |= {name: layout.labels[place] for name, place in layout.items()}
    entries = [label for own in labels.values() for label in own]
    given = by_name("units", units)
    known_names("units", given, dict.fromkeys([*labels, *entries]))
    for name, unit in given.items():
        if not isinstance(unit, str):
            raise TypeError(f"units[{name!r}] must be a text, such as 'm/s', got {unit!r}")
    by_label = {label: unit for name, unit in given.items() for label in labels.get(name, ())}
    return FrozenDict(by_label | {label: given[label] for label in entries if label in given})
