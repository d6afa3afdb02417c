"""The one rule for a margin by which a solver ended a hair off an active limit."""

import numpy as np
from numba.extending import register_jitable

from drmpc._shared.types import Array, Mask
from drmpc.modeling.problem import ControlProblem

_NEGLIGIBLE = 1e-4  # Of two sizes, one that is under this share of the other does not count.


def round_off_tolerances(problem: ControlProblem) -> Array:
    """For each row, the largest margin that can be round-off. It is 0 where the user gave a tolerance."""
    return np.where(problem.tolerance_given, 0.0, problem.tolerances)


@register_jitable
def is_negligible(effect: Array, tolerance: Array) -> Mask:
    """Whether what the uncertainty does to a margin, its `effect`, is lost in the row's `tolerance`."""
    return effect <= _NEGLIGIBLE * tolerance


@register_jitable
def is_round_off(margin: Array, effect: Array, tolerance: Array) -> Mask:
    """Whether a margin counts as exactly 0. The arguments are broadcast.

    The tolerance alone would hide real risk at a large limit with a small spread. So the margin must also owe
    nothing to the uncertainty: that either has no effect, or a far larger one.

    Args:
        margin: The margin.
        effect: How far the uncertainty moves it.
        tolerance: From `round_off_tolerances`.
    """
    size = np.abs(margin)
    return (size <= tolerance) & (is_negligible(effect, tolerance) | (size <= _NEGLIGIBLE * effect))
