"""The gain of the feedback policy."""

import numpy as np
from numpy.typing import ArrayLike

from drmpc._shared.checks import finite_array
from drmpc._shared.types import Array
from drmpc.control.solvers.screened_qp import amplification
from drmpc.modeling import ControlProblem
from drmpc.modeling.lqr import linearise, linearise_acting, regulator
from drmpc.modeling.predictor import on_whole_state


def checked_gain(problem: ControlProblem, gain: ArrayLike) -> Array:
    """A user's gain as a (nu, nx) array of its own. Under dead time it may have columns for the inputs in transit."""
    matrix = np.atleast_2d(finite_array("gain", gain))
    shape = (problem.model.nu, problem.model.nx)
    whole = (problem.model.nu, problem.model.nx + problem.model.dead_time.size)
    if matrix.shape not in (shape, whole):
        other = "" if whole == shape else f", or {whole} with the inputs in transit"
        raise ValueError(f"gain must have shape (inputs, states) = {shape}{other}, got {matrix.shape}")
    return np.array(matrix, order="C")


def gain_at(problem: ControlProblem, given: Array | None, x: Array, u: Array, p: Array) -> Array:
    """A new array for a run that starts here: the LQR gain, or the given one once its sign has been checked."""
    if given is None:
        _, gain = regulator(problem.model, problem.stage_function, x, u, p)
        return gain
    jacobians = linearise_acting if given.shape[1] == problem.model.nx else linearise
    transition, effect = jacobians(problem.model, x, u, p)
    with np.errstate(invalid="ignore"):  # A model without a derivative here passes the check.
        as_given = amplification(transition + effect @ given)
        negated = amplification(transition - effect @ given)
    if negated < 1 < as_given:
        raise ValueError(
            "gain makes the plant unstable, while its negative makes it stable. The input is "
            "v + gain (x - mean x), so pass -K for a K from python-control's lqr or dlqr"
        )
    return on_whole_state(problem.model, given, x, u, p)
