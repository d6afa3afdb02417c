"""Known parameter values over time."""

from collections.abc import Callable

import numpy as np
from numpy.typing import ArrayLike

from drmpc._shared.checks import finite_array
from drmpc._shared.types import Array, Indices
from drmpc.modeling.expressions.layout import spread
from drmpc.modeling.read_only import read_only

Profile = Array | Callable[[float], ArrayLike]


def as_profile(argument: str, value: object, size: int) -> Profile:
    """A function of time as it is, and anything else as a read-only (step, size) array of its own."""
    if callable(value):
        return value
    array = finite_array(argument, value)
    is_one_value = array.ndim == 0 or (size > 1 and array.shape == (size,))
    if is_one_value:
        return read_only(np.full((1, size), array))
    is_by_step = array.shape[1:] == (size,) or (array.ndim == 1 and size == 1)
    if is_by_step and array.size:
        return read_only(array.reshape(-1, size).copy())
    shapes = "(step,)" if size == 1 else f"({size},) or (step, {size})"
    raise ValueError(
        f"{argument} must be a number, a function of time or of shape {shapes}, got {array.shape}"
    )


def look_up(argument: str, profile: Profile, steps: Indices, dt: float, target: Array) -> None:
    """Write the values at these steps into `target` (step, size).

    An array keeps its last value past its end.
    """
    if not callable(profile):
        target[:] = profile.take(steps, axis=0, mode="clip")
        return
    values = [profile(time) for time in (steps * dt).tolist()]
    if all(isinstance(value, int | float) for value in values):
        target[:] = finite_array(argument, values)[:, None]
    else:
        target[:] = finite_array(argument, [spread(argument, value, target.shape[1]) for value in values])
