"""The disturbance that explains one measured step of a plant, and the margins of that step."""

import numpy as np

from drmpc._shared.types import Array
from drmpc.control import Plan
from drmpc.modeling import Model, Uncertainty

_NEWTON_STEPS = 20
_TYPICAL_SAMPLES = 1000  # Enough for a first guess and a step size
_NUDGE = 1e-4  # Of a finite difference, in standard deviations
_SETTLED = 1e-2  # In nudges
_RANK_TOLERANCE = 1e-9


def revealed_disturbance(plan: Plan, x_next: Array, uncertainty: Uncertainty, samples: Array) -> Array:
    """The per-step disturbance w that minimises ‖step(x, u, w) − x_next‖, by Gauss–Newton.

    The (n, d) `samples` of w give the first guess and the scale.
    """
    if uncertainty.initial_state or uncertainty.constant:
        raise ValueError(
            "with an uncertain state or constant, a step does not reveal its disturbance; estimate it and "
            "call observe"
        )
    model = plan.problem.model
    entries = _drawn_entries(model, uncertainty)
    u = plan.acting_input
    typical = samples[:_TYPICAL_SAMPLES]
    nudges = _NUDGE * np.where(np.ptp(typical, axis=0) > 0, typical.std(axis=0), 1.0)
    offsets = np.column_stack([np.zeros(len(nudges)), np.diag(nudges)])
    parameters = np.repeat(plan.parameters[0][:, None], offsets.shape[1], axis=1)

    found = typical.mean(axis=0)
    for _ in range(_NEWTON_STEPS):
        parameters[entries] = found[:, None] + offsets
        reached = model.step_tape(plan.x, u, parameters, substeps=plan.substeps)
        slopes = reached[:, 1:] - reached[:, :1]
        change, _, rank, _ = np.linalg.lstsq(slopes, x_next - reached[:, 0], rcond=_RANK_TOLERANCE)
        if rank < len(entries):
            raise ValueError(
                "the next state does not tell the disturbances apart; estimate them and call observe"
            )
        found = found + change * nudges
        if np.abs(change).max() < _SETTLED:
            break
    return found


def realised_margins(plan: Plan, x_next: Array, uncertainty: Uncertainty, disturbance: Array) -> Array:
    """The (row,) margins of the step. As in a rollout, the `disturbance` holds at both of its ends."""
    parameters = plan.parameters[:2].copy()
    parameters[:, _drawn_entries(plan.problem.model, uncertainty)] = disturbance
    at_start, at_end = parameters
    u = plan.u if plan.applied_input is None else plan.applied_input
    return plan.problem.margins(plan.x, u, x_next, at_start, at_end, plan.last_input, plan.acting_input)


def _drawn_entries(model: Model, uncertainty: Uncertainty) -> list[int]:
    return model.parameters.entries(uncertainty.per_step)
