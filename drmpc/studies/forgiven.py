"""Margins of a closed loop that count as 0: the solver or the integrator left them, and no uncertainty did."""

from typing import NamedTuple

import numpy as np

from drmpc._shared.types import Array, Indices, Mask
from drmpc.modeling.integrators import misfit
from drmpc.modeling.model import LENIENCE
from drmpc.modeling.round_off import is_negligible, is_round_off, round_off_tolerances
from drmpc.studies.plant import Plant, inputs_before


class Steps(NamedTuple):
    """The steps of some episodes. Each array is (entry, step, episode)."""

    x: Array  # At the start
    u: Array  # As commanded
    acting: Array
    x_next: Array
    p: Array
    p_next: Array
    told_x: Array  # What the controller knew of `x`
    told_p: Array  # Likewise of `p`


def drop_round_off(plant: Plant, margins: Array, steps: Steps) -> None:
    """Set to 0, in place, the `margins` (row, step, episode) by which a solver ended a hair off an active limit."""
    tolerances = round_off_tolerances(plant.problem)[plant.judged, None]
    at_limit = np.asarray(((margins != 0) & (np.abs(margins) <= tolerances[:, :, None])).any(axis=0))
    if not at_limit.any():
        return
    found = margins[:, at_limit]
    margins[:, at_limit] = np.where(
        is_round_off(found, _effect(plant, steps, at_limit), tolerances), 0.0, found
    )


def drop_discretisation(plant: Plant, margins: Array, steps: Steps, substeps: Indices | None) -> None:
    """Set to 0, in place, the violations that are nothing but the controller's own integration error.

    Such a step keeps the limit by the controller's integration, that integration has the model's accuracy, and
    nothing uncertain moves the margin. Where something does, the error shifts real risk, and so it counts.

    Args:
        plant: The true one.
        margins: (row, step, episode).
        steps: Those that gave them.
        substeps: The integrator's in each step's plan, (step, episode). None if no plan integrates.
    """
    if not (plant.is_integrated and plant.is_designed):
        return
    violates = (margins > 0) & np.isfinite(margins)
    chosen = np.asarray(violates.any(axis=0))
    if not chosen.any():
        return
    problem = plant.problem
    tolerances = round_off_tolerances(problem)[plant.judged, None]
    x = steps.x[:, chosen]
    u = steps.u[:, chosen]
    acting = steps.acting[:, chosen]
    p = steps.p[:, chosen]
    foreseen = steps.x_next.copy()
    foreseen[:, chosen] = _planned_step(plant, x, acting, p, None if substeps is None else substeps[chosen])
    before = inputs_before(problem, steps.u)[:, chosen]
    p_next = steps.p_next[:, chosen]
    planned = problem.margins(x, u, foreseen[:, chosen], p, p_next, before, acting)[plant.judged]

    forgiven = np.zeros_like(violates)
    forgiven[:, chosen] = (planned <= tolerances) & (tolerances > 0)
    forgiven &= violates
    forgiven &= misfit(steps.x, foreseen, steps.x_next, along=1) <= LENIENCE * plant.model.accuracy
    left = np.asarray(forgiven.any(axis=0))
    if left.any():
        forgiven[:, left] &= is_negligible(_effect(plant, steps, left), tolerances)
        margins[forgiven] = 0.0


def _planned_step(plant: Plant, x: Array, u: Array, p: Array, substeps: Indices | None) -> Array:
    if substeps is None:
        return plant.model.step(x, u, p)
    result = np.empty_like(x)
    for count in set(substeps.tolist()):
        same = substeps == count
        result[:, same] = plant.model.step(x[:, same], u[:, same], p[:, same], substeps=count)
    return result


def _effect(plant: Plant, steps: Steps, chosen: Mask) -> Array:
    """How far what the controller did not know moved the margins of the `chosen` steps, (row, chosen)."""
    u = steps.u[:, chosen]
    acting = steps.acting[:, chosen]

    def margins_from(x: Array, p: Array) -> Array:
        x = x[:, chosen]
        p = p[:, chosen]
        return plant.problem.margins(x, u, plant.model.step(x, acting, p), p, p, u, acting)[plant.judged]

    return np.abs(margins_from(steps.x, steps.p) - margins_from(steps.told_x, steps.told_p))
