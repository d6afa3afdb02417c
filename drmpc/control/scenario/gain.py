"""The gain of the feedback policy."""

import numpy as np
from numpy.typing import ArrayLike

from drmpc._shared.checks import finite_array, unknown_name
from drmpc._shared.types import Array
from drmpc.control.solvers.growth import amplification
from drmpc.modeling import ControlProblem
from drmpc.modeling.lqr import linearise, linearise_acting, regulator
from drmpc.modeling.predictor import on_whole_state

LQR = "lqr"
RICCATI = "riccati"


def checked_name(gain: str) -> str:
    if gain not in (LQR, RICCATI):
        raise ValueError(f"gain: {unknown_name(gain, (LQR, RICCATI))}")
    return gain


def checked_gain(problem: ControlProblem, gain: ArrayLike, *, may_vary: bool = False) -> Array:
    """A user's gain as an array of its own: (nu, nx), or if it `may_vary` also (H, nu, nx).

    Under dead time it may have columns for the inputs in transit, and one that varies must have them.
    """
    model = problem.model
    matrix = np.atleast_2d(finite_array("gain", gain))
    shape = (model.nu, model.nx)
    whole = (model.nu, model.nx + model.dead_time.size)
    by_step = (problem.horizon, *whole)
    if matrix.shape not in (shape, whole) and not (may_vary and matrix.shape == by_step):
        others = "" if whole == shape else f", or {whole} with the inputs in transit"
        if may_vary:
            others += f", or {by_step} with one for each step"
        raise ValueError(f"gain must have shape (inputs, states) = {shape}{others}, got {matrix.shape}")
    for entry in np.flatnonzero(model.integer_mask).tolist():
        if matrix[..., entry, :].any():
            raise ValueError(
                f"gain moves the integer input {model.inputs.labels[entry]!r}, which takes no feedback; "
                "set its row to 0"
            )
    return np.array(matrix, order="C")


def gain_at(problem: ControlProblem, given: Array | None, x: Array, u: Array, p: Array) -> Array:
    """A new array for a run that starts here: the LQR gain, or the given one once its sign has been checked."""
    if given is None:
        return _lqr_gain(problem, x, u, p)
    if given.ndim > 2:  # The plant at the first state says nothing of the sign at later steps.
        return given.copy()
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


def _lqr_gain(problem: ControlProblem, x: Array, u: Array, p: Array) -> Array:
    model = problem.model
    if model.integer_mask.all():
        return np.zeros((model.nu, model.nx + model.dead_time.size))
    _, gain = regulator(model, problem.stage_function, x, u, p)
    return gain
