"""Arrays and arguments that cannot be edited by accident."""

from collections.abc import Mapping
from typing import TypeVar

import numpy as np
from numpy.typing import NDArray

from drmpc._shared.frozen import FrozenDict

Scalar = TypeVar("Scalar", bound=np.generic)


def read_only(array: NDArray[Scalar]) -> NDArray[Scalar]:
    """A view that refuses edits. The array itself stays as it is."""
    view = array.view()
    view.setflags(write=False)
    return view


def snapshot(argument: object) -> object:
    """A user's argument as it is now: its arrays, lists and mappings become read-only copies."""
    if isinstance(argument, np.ndarray):
        return read_only(argument.copy())
    if isinstance(argument, Mapping):
        return FrozenDict({name: snapshot(value) for name, value in argument.items()})
    if isinstance(argument, list | tuple):
        return tuple(snapshot(value) for value in argument)
    return argument
