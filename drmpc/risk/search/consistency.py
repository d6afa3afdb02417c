"""The check that a proven upper bound is not under a value that is known to be attained."""

from typing import overload

import numpy as np

from drmpc._shared.types import Array

# Of the problem's scale. A sum over millions of samples loses about this much, and no decision turns on it.
_ROUND_OFF = 1e-9
# Of the value itself, which keeps fewer digits of the scale the further it lies from 0.
_LAST_DIGITS = 1e-12


class ProofError(RuntimeError):
    """A proven upper bound came out under a value that a distribution of the ambiguity set attains.

    One of the two is wrong, so neither is returned. The fault lies in drmpc, or in an `AmbiguitySet` of your own.
    """


@overload
def checked_upper(upper: float, attained: float, *, scale: float) -> float: ...
@overload
def checked_upper(upper: Array, attained: Array | float, *, scale: Array | float) -> Array: ...
def checked_upper(upper: Array | float, attained: Array | float, *, scale: Array | float) -> Array | float:
    """The larger of `upper` and `attained`, where the second may exceed the first by round-off alone.

    Args:
        upper: The proven bound, a number or an array.
        attained: A value of the same quantity, under a distribution of the very set that `upper` covers.
        scale: The size against which round-off is judged: 1 for a probability, else the spread of the values.

    Raises:
        ProofError: If `attained` exceeds `upper` by more.
    """
    if np.any(upper < attained):
        _refuse_beyond_round_off(*np.broadcast_arrays(upper, attained, scale))
    larger = np.maximum(upper, attained)
    return larger if larger.ndim else float(larger)


def _refuse_beyond_round_off(upper: Array, attained: Array, scale: Array) -> None:
    size = np.where(np.isfinite(attained), np.abs(attained), 0.0)
    wrong = upper < attained - (_ROUND_OFF * scale + _LAST_DIGITS * size)
    if wrong.any():
        raise ProofError(
            f"a proven upper bound of {upper[wrong][0]:.12g} is under {attained[wrong][0]:.12g}, which a "
            "distribution of the ambiguity set attains, so no figure is given. If the set is your own, check its "
            "solve(). Otherwise this is a fault in drmpc: please report it, with the call and its data"
        )
