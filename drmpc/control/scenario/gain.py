"""The gain of the feedback policy."""

from typing import Any

import numpy as np

from drmpc._shared.checks import finite_array
from drmpc._shared.types import Array
from drmpc.modeling import ControlProblem
from drmpc.modeling.lqr import linearise, regulator


def checked_gain(problem: ControlProblem, gain: Any) -> Array:
    """A user's gain as a (nu, nx) array of its own."""
    matrix, shape = np.atleast_2d(finite_array("gain", gain)), (problem.model.nu, problem.model.nx)
    if matrix.shape != shape:
        raise ValueError(f"gain must have shape (inputs, states) = {shape}, got {matrix.shape}")
    return np.array(matrix, order="C")


def gain_at(problem: ControlProblem, given: Array | None, x: Array, u: Array, p: Array) -> Array:
    """The gain for a run that starts here: the LQR gain, or the given one once its sign has been checked."""
    if given is None:
        return regulator(problem.model, problem.stage_function, x, u, p)[1]
    transition, effect = linearise(problem.model, x, u, p)
    if np.isfinite(transition).all() and np.isfinite(effect).all():
        plus, minus = (
            np.abs(np.linalg.eigvals(transition + sign * effect @ given)).max() for sign in (1, -1)
        )
        if minus < 1 < plus:
            raise ValueError(
                "gain makes the plant unstable, while its negative makes it stable. The input is "
                "v + gain (x - mean x), so pass -K for a K from python-control's lqr or dlqr"
            )
    return given
