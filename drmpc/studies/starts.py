"""Reads the first states of a study's episodes."""

from collections.abc import Callable, Mapping

import numpy as np

from drmpc._shared.checks import finite_array
from drmpc._shared.types import Array, Values
from drmpc.modeling.expressions.layout import Layout

# One state, several as the rows of an array or a pandas table, or a function that draws one
Starts = Values | Callable[[np.random.Generator], Values]


def first_states(x0: Starts, states: Layout, episodes: int, rng: np.random.Generator) -> Array:
    """The first state of each episode, (nx, episode)."""
    if callable(x0):
        return np.column_stack([states.flatten("x0(rng)", x0(rng)) for _ in range(episodes)])
    rows = state_rows(x0, states)
    if rows is None or rows.size == states.size:
        state = states.flatten("x0", x0 if rows is None else rows)
        return np.broadcast_to(state[:, None], (states.size, episodes))
    shape = (episodes, states.size)
    if rows.shape != shape:
        raise ValueError(
            f"x0 must be one state, or one for each episode with shape {shape}, got {rows.shape}"
        )
    return rows.T.copy()


def state_rows(x0: Starts, states: Layout) -> Array | None:
    """Several states as rows, or None for anything else. do-mpc's column vector is one state."""
    if callable(x0) or isinstance(x0, Mapping):
        return None
    array = finite_array("x0", _in_order(x0, states))
    if not array.size:
        raise ValueError("x0 is empty")
    return array if array.ndim == 2 and array.shape != (states.size, 1) else None


def _in_order(x0: Values, states: Layout) -> object:
    """A pandas table or row with named entries, in the order of the states. Anything else stays as it is."""
    columns = list(getattr(x0, "columns", ()))
    if not any(isinstance(label, str) for label in columns):
        return states.in_order("x0", x0)
    if missing := [label for label in states.labels if label not in columns]:
        raise ValueError(f"x0 lacks the columns {missing}; it has {columns}")
    return np.asarray(x0)[:, [columns.index(label) for label in states.labels]]
