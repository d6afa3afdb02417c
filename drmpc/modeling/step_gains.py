"""A feedback gain is one matrix for all steps, (nu, state), or one for each, (step, nu, state)."""

import numpy as np

from drmpc._shared.types import Array


def step_gains(gain: Array, steps: int) -> Array:
    """A new (steps, nu, state) array of the gain that acts at each step. The first input has no feedback."""
    gains = np.empty((steps, *gain.shape[-2:]))
    gains[:] = gain if gain.ndim == 2 else gain[:steps]
    gains[0] = 0.0
    return gains


def by_column(gains: Array) -> Array:
    """Each step's gain as one row, in the order of `casadi.vec`."""
    return gains.transpose(0, 2, 1).reshape(len(gains), -1)
