"""A controller's discretisation of one step: equal substeps, checked by doubling them."""

import numpy as np

from drmpc._shared.types import Array, Mask
from drmpc.modeling.adaptive import AdaptiveIntegrator
from drmpc.modeling.expressions.tape import Tape
from drmpc.modeling.integrators import MAX_SUBSTEPS, misfit

# A fixed explicit step may have met a pole if a state grows by this factor, with a roughness of this share of it.
_SUSPECT_GROWTH = 2.0
_SUSPECT_ROUGHNESS = 0.01
_VERDICT_TOLERANCE = 1e-6  # Enough to tell whether a sample runs away


def is_too_coarse(
    integrator: AdaptiveIntegrator, points: Array, coarse: Array, fine: Array, accuracy: float
) -> Mask:
    """For which of `points` (entry, n) the next states `coarse` differ from `fine` by more than `accuracy`."""
    start = points[: len(coarse)]
    differs = misfit(start, coarse, fine, noise=0.0) > accuracy
    if not differs.any():
        return differs
    return misfit(start, coarse, fine, noise=integrator.step_noise(points)) > accuracy


def refine(
    step: Tape, integrator: AdaptiveIntegrator, points: Array, substeps: int, accuracy: float
) -> tuple[Array, int, Mask]:
    """One step from each point, whose substeps are doubled until doubling changes it by at most `accuracy`.

    Args:
        step: (x, u, p) -> the next state.
        integrator: Of the same equations.
        points: Those arguments in one array, (entry, n).
        substeps: The number to start from.
        accuracy: The largest `misfit` to accept.

    Returns:
        The next states, (nx, n); the most substeps that a point needed; and the points for which doubling proves
        nothing, because it did not settle or may have passed over growth.
    """
    result = step.evaluate(points, substeps)
    coarse = result
    pending = np.arange(points.shape[1])
    in_doubt = np.ones(points.shape[1], dtype=bool)
    while substeps < MAX_SUBSTEPS:
        fine, roughness = integrator.with_substeps(points, 2 * substeps)
        goes_on = is_too_coarse(integrator, points, coarse, fine, accuracy)
        in_doubt[pending] = goes_on | np.isnan(roughness).any(axis=0)
        if goes_on.any():
            goes_on &= np.isfinite(points).all(axis=0)  # No number of substeps helps a lost sample.
        if not goes_on.any():
            break
        pending = pending[goes_on]
        points = points.compress(goes_on, axis=1)
        coarse = fine[:, goes_on]
        result[:, pending] = coarse
        substeps *= 2
    return result, substeps, in_doubt


def refined_step(
    step: Tape, integrator: AdaptiveIntegrator, points: Array, substeps: int, accuracy: float
) -> Array:
    """The states from `refine`. Where one is in doubt and the adaptive integrator refutes it, that one's."""
    result, _, in_doubt = refine(step, integrator, points, substeps, accuracy)
    if in_doubt.any():
        points = points.compress(in_doubt, axis=1)
        found = result[:, in_doubt]
        true = integrator.step(points)
        result[:, in_doubt] = np.where(is_too_coarse(integrator, points, found, true, accuracy), true, found)
    return result


def fixed_step(integrator: AdaptiveIntegrator, points: Array, substeps: int) -> Array:
    """The states after so many substeps, however inaccurate, but NaN where the plant runs away."""
    result, roughness = integrator.with_substeps(points, substeps)
    size = np.abs(result)
    with np.errstate(all="ignore"):
        has_grown = size > _SUSPECT_GROWTH * np.abs(points[: len(result)])
        is_rough = np.sqrt(roughness) > _SUSPECT_ROUGHNESS * size
    suspects = ((has_grown & is_rough) | np.isnan(roughness)).any(axis=0)
    if suspects.any():
        true = integrator.step(points.compress(suspects, axis=1), tolerance=_VERDICT_TOLERANCE)
        result[:, suspects] = np.where(np.isnan(true), np.nan, result[:, suspects])
    return result
