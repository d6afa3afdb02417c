"""Wakes an input without bounds whose size is only round-off.

That size is its unit in a QP. Beside another input with a real slope, the proximal term then keeps its step as small
as round-off too, which would pass for convergence. The sign is that this term alone balances what pulls on the input:

    weight × the steepest slope × |d / unit|  ≈  (|gradient| + |the rows' gradients|ᵀ |multipliers|) × unit
"""

import numpy as np

from drmpc._shared.types import Array
from drmpc.control.solvers.screened_qp import QPSolution, ScreenedQP
from drmpc.control.solvers.stages import Stages

_ASLEEP = 1e-8  # A pull relative to the steepest slope. With more, the step is too long to end a solve.
_AWAKE = 1e-4  # The relative pull that a woken input gets.
_HELD_BACK = 0.5  # The share of the pull from which curvature and rows have no say in a step.


def woken_units(
    stages: Stages, program: ScreenedQP, gradient: Array, result: QPSolution, weight: float
) -> Array | None:
    """Larger units for the decisions, or None if the proximal `weight` held back no input in the `result`."""
    if stages.nu == 1 or all(stages.input_floor.tolist()):
        return None
    unit = program.unit
    pulls = np.abs(gradient) * unit
    steepest = pulls.max()
    is_asleep = (pulls.reshape(-1, stages.nu).max(axis=0) < _ASLEEP * steepest) & (stages.input_floor == 0)
    if not is_asleep.any():
        return None
    if len(result.keys):
        pulls += np.abs(result.multipliers) @ np.abs(program.rows.gather(result.keys)[0]) * unit
    strongest = pulls.reshape(-1, stages.nu).max(axis=0)
    is_held = (pulls > 0) & (weight * steepest * np.abs(result.d / unit) > _HELD_BACK * pulls)
    is_asleep &= (strongest < _ASLEEP * steepest) & is_held.reshape(-1, stages.nu).any(axis=0)
    if not is_asleep.any():
        return None
    growth = np.divide(_AWAKE * steepest, strongest, out=np.ones(stages.nu), where=is_asleep)
    return unit * np.tile(growth, len(unit) // stages.nu)
