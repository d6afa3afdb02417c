"""Inputs that take whole numbers only."""

from collections.abc import Iterable

import numpy as np

from drmpc._shared.checks import known_names
from drmpc._shared.types import Array, Mask
from drmpc.modeling.expressions.layout import Layout
from drmpc.modeling.read_only import read_only

_ROUND_OFF = 1e-5  # Solvers of integer programs take a value this near a whole number for that number.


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


def rounded(inputs: Array, mask: Mask) -> Array:
    """Inputs (..., nu) with the nearest whole numbers in their integer entries."""
    return np.where(mask, np.rint(inputs) + 0.0, inputs)  # Adding 0 turns -0 into 0.


def checked_whole(argument: str, inputs: Array, mask: Mask, layout: Layout) -> Array:
    """A user's inputs (..., nu), without round-off in their integer entries. A fraction there is refused."""
    whole = rounded(inputs, mask)
    is_fraction = np.abs(inputs - whole) > _ROUND_OFF
    if is_fraction.any():
        place = tuple(np.argwhere(is_fraction)[0])
        raise ValueError(
            f"{argument} has {inputs[place]:g} for {layout.labels[place[-1]]!r}, which is an integer input; "
            "give a whole number"
        )
    return whole


def whole_bounds(lower: Array, upper: Array, mask: Mask, layout: Layout) -> tuple[Array, Array]:
    """The inputs' bounds (..., nu), where those of an integer are the outermost whole numbers within them."""
    least = rounded(np.where(mask, np.ceil(lower - _ROUND_OFF), lower), mask)
    most = rounded(np.where(mask, np.floor(upper + _ROUND_OFF), upper), mask)
    if (least > most).any():
        place = tuple(np.argwhere(least > most)[0])
        raise ValueError(
            f"input_bounds: no whole number lies between {lower[place]:g} and {upper[place]:g}, the bounds of the "
            f"integer input {layout.labels[place[-1]]!r}"
        )
    return least, most
