"""The gain of the feedback policy."""

import numpy as np
from numpy.typing import ArrayLike

from drmpc._shared.checks import finite_array
from drmpc._shared.types import Array
from drmpc.control.solvers.screened_qp import amplification
from drmpc.modeling import ControlProblem
from drmpc.modeling.lqr import linearise, regulator


def checked_gain(problem: ControlProblem, gain: ArrayLike) -> Array:
    """A user's gain as a (nu, nx) array of its own."""
    matrix = np.atleast_2d(finite_array("gain", gain))
    shape = (problem.model.nu, problem.model.nx)
    if matrix.shape != shape:
        raise ValueError(f"gain must have shape (inputs, states) = {shape}, got {matrix.shape}")
    return np.array(matrix, order="C")


def gain_at(problem: ControlProblem, given: Array | None, x: Array, u: Array, p: Array) -> Array:
    """A new array for a run that starts here: the LQR gain, or the given one once its sign has been checked."""
    if given is None:
        _, gain = regulator(problem.model, problem.stage_function, x, u, p)
        return gain
    transition, effect = linearise(problem.model, x, u, p)
    with np.errstate(invalid="ignore"):  # A model without a derivative here passes the check.
        as_given = amplification(transition + effect @ given)
        negated = amplification(transition - effect @ given)
    if negated < 1 < as_given:
        raise ValueError(
            "gain makes the plant unstable, while its negative makes it stable. The input is "
            "v + gain (x - mean x), so pass -K for a K from python-control's lqr or dlqr"
        )
    return given.copy()
