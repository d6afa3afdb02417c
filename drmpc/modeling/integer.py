"""Inputs that take whole numbers only."""

from collections.abc import Iterable

import numpy as np

from drmpc._shared.checks import known_names
from drmpc._shared.types import Mask
from drmpc.modeling.expressions.layout import Layout
from drmpc.modeling.read_only import read_only


def read_integer(integer: Iterable[str], inputs: Layout) -> tuple[tuple[str, ...], Mask]:
    """The integer inputs in the model's order, and their entries of u.

    A vector is named as a whole if all its entries are integers, and otherwise by their labels.
    """
    if isinstance(integer, str) or not isinstance(integer, Iterable):
        raise TypeError(f"integer must be a list of the inputs' names, got {integer!r}")
    given = list(integer)
    known_names("integer", given, list(dict.fromkeys([*inputs, *inputs.labels])))
    mask = np.array([label in given for label in inputs.labels], dtype=bool)
    names = []
    for name, place in inputs.items():
        mask[place] |= name in given
        if mask[place].all():
            names.append(name)
        else:
            names += [label for label in inputs.labels[place] if label in given]
    return tuple(names), read_only(mask)
