"""Argument checks that every layer shares. Each error names the argument, what arrived and the fix."""

import math
from collections.abc import Collection, Iterable
from difflib import get_close_matches
from numbers import Integral, Real
from typing import cast

import numpy as np
from numpy.typing import ArrayLike

from drmpc._shared.types import Array

_EXAMPLE_PERCENT = 5  # For the hint, when the given value is no percentage either
_FEW = 32  # Up to so many numbers, as in a state, Python adds them up faster than NumPy tests them.


def as_array(name: str, value: object) -> Array:
    """`value` as an array of floats, which may be NaN or infinite."""
    if type(value) is np.ndarray and value.dtype == float:
        return value
    if np.ma.is_masked(value):
        raise ValueError(f"{name} has masked entries; fill or remove them first")
    try:
        if np.iscomplexobj(cast(ArrayLike, value)):
            raise TypeError("complex numbers")
        return np.asarray(value, dtype=float)
    except (TypeError, ValueError) as error:
        raise TypeError(f"{name} must be an array of real numbers, got {type(value).__name__}") from error


def finite_array(name: str, value: object) -> Array:
    """`value` as an array of finite floats."""
    array = as_array(name, value)
    if array.ndim == 1 and len(array) <= _FEW and math.isfinite(sum(array.tolist())):
        return array
    if not np.isfinite(array).all():
        raise ValueError(f"{name} must be finite, got {_first_not_finite(array)}")
    return array


def _first_not_finite(array: Array) -> str:
    """The entry and its place, such as "NaN at index 3"."""
    index = tuple(int(i) for i in np.argwhere(~np.isfinite(array))[0])
    found = "NaN" if np.isnan(array[index]) else str(array[index])
    if not index:
        return found
    place = index[0] if len(index) == 1 else index
    return f"{found} at index {place}"


def number(name: str, value: object, *, least: float = -np.inf, above: float = -np.inf) -> float:
    """`value` as a finite float that is at least `least` and more than `above`."""
    if isinstance(value, bool) or not isinstance(value, Real):
        raise TypeError(f"{name} must be a number, got {value!r}")
    result = float(value)
    if not math.isfinite(result):
        raise ValueError(f"{name} must be finite, got {_first_not_finite(np.array(result))}")
    if result < least:
        raise ValueError(f"{name} must be at least {least:g}, got {result:g}")
    if result <= above:
        raise ValueError(f"{name} must be more than {above:g}, got {result:g}")
    return result


def probability(name: str, value: object) -> float:
    """`value` as a float strictly between 0 and 1."""
    result = number(name, value)
    if not 0 < result < 1:
        meant = result if 1 < result < 100 else _EXAMPLE_PERCENT
        raise ValueError(
            f"{name} must lie strictly between 0 and 1 (write {meant:g}% as {meant / 100:g}), got {result:g}"
        )
    return result


def count(name: str, value: object, *, least: int = 1, most: int | None = None) -> int:
    """`value` as an integer from `least` to the size limit `most`."""
    if isinstance(value, bool) or not isinstance(value, Integral):
        raise TypeError(f"{name} must be a whole number, got {value!r}")
    result = int(value)
    if result < least:
        raise ValueError(f"{name} must be at least {least}, got {result}")
    if most is not None and result > most:
        raise ValueError(f"{name} is limited to {most:,}, got {result:,}")
    return result


def unknown_name(name: object, known: Collection[str]) -> str:
    """The end of a message about a name that is not among `known`, with the likeliest spelling."""
    close = get_close_matches(str(name), known, n=1)
    hint = f" Did you mean {close[0]!r}?" if close else ""
    vector, bracket, _ = str(name).partition("[")
    if bracket and vector in known and not any(other.startswith(vector + bracket) for other in known):
        hint = f" Give the whole of {vector!r}, with a value for each entry."
    return f"unknown name {name!r}.{hint} Known: {', '.join(known) or 'none'}"


def known_names(argument: str, names: Iterable[object], known: Collection[str]) -> None:
    """Refuse any of `names` that is not among `known`."""
    for name in names:
        if name not in known:
            raise ValueError(f"{argument}: {unknown_name(name, known)}")
