"""Wakes an input without bounds whose size is only round-off.

That size is its unit in a QP. Beside another input with a real slope, the proximal term then keeps its step as small
as round-off too, which would pass for convergence. The sign is that this term alone balances what pulls on the input:

    weight × the steepest slope × |d / unit|  ≈  (|gradient| + |the rows' gradients|ᵀ |multipliers|) × unit
"""

from drmpc._shared.jit import helper
from drmpc._shared.types import Array
from drmpc.control.solvers.compiled.screened import ScreenedQP
from drmpc.control.solvers.compiled.tolerances import PROXIMAL

_ASLEEP = 1e-8  # A pull relative to the steepest slope. With more, the step is too long to end a solve.
_AWAKE = 1e-4  # The relative pull that a woken input gets.
_HELD_BACK = 0.5  # The share of the pull from which curvature and rows have no say in a step.


@helper
def wake(qp: ScreenedQP, gradient: Array, input_floor: Array) -> bool:
    """Enlarge the units of the inputs that the proximal term held back in the solved `qp`. True if there were any."""
    dense = qp.dense
    unit = dense.unit
    nu = len(input_floor)
    steepest = 0.0
    for j in range(dense.size if nu > 1 else 0):
        steepest = max(steepest, abs(gradient[j]) * unit[j])
    any_woken = False
    for c in range(nu if nu > 1 else 0):
        strongest = 0.0
        is_held = False
        for j in range(c, 0 if input_floor[c] else dense.size, nu):
            pull = abs(gradient[j])
            for place in range(dense.actives):
                row = dense.active[place]
                pull += dense.multipliers[place] * abs(dense.matrix[row, j]) if row >= 0 else 0.0
            pull *= unit[j]
            strongest = max(strongest, pull)
            is_held |= 0 < _HELD_BACK * pull < (PROXIMAL + qp.damping) * steepest * abs(qp.d[j] / unit[j])
        if is_held and strongest < _ASLEEP * steepest:
            any_woken = True
            for j in range(c, dense.size, nu):
                unit[j] *= _AWAKE * steepest / strongest
    return any_woken
