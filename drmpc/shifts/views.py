"""What a monitor holds to a controller's ambiguity set, by where that set sits."""

from dataclasses import replace

import numpy as np

from drmpc._shared.types import Array
from drmpc.assurance.certified import CertifiedMPC
from drmpc.assurance.certifying.requirement import read_space
from drmpc.control import Plan
from drmpc.modeling import ControlProblem, Uncertainty
from drmpc.modeling.integer import rounded
from drmpc.shifts.residual_test import View

# The sizes of the states and inputs at which gains are compared. They are positive, as roots and logarithms need.
_PROBE_SIZES = (0.3, 3.0)
_GAIN_TOLERANCE = 0.01  # Gains that differ by less are one unit, for the purpose of a radius.


def space_of(controller: CertifiedMPC) -> str:
    """Where its set sits."""
    return read_space(controller.space, controller.ambiguity)


def controller_views(controller: CertifiedMPC, samples: Array) -> list[View]:
    """The views of the per-step disturbances, of which there are (n, d) `samples`.

    Raises:
        ValueError: If the set has units that do not carry over to the disturbances.
    """
    identity = np.eye(samples.shape[1])
    space = space_of(controller)
    if space == "draws":
        # Each name has a radius of its own, so all of them together may be further off.
        names = list(controller.uncertainty.per_step)
        widths = [controller.problem.model.parameters.width(name) for name in names]
        matrices = np.split(identity, np.cumsum(widths)[:-1], axis=1)
        return [
            View(f"the draws of {name!r}", matrix, name) for name, matrix in zip(names, matrices, strict=True)
        ]
    if controller.ambiguity.scale_free:
        return [View("the disturbances", identity)]

    views = _margin_views(controller, samples) if space == "margin" else []
    if not views:
        raise ValueError(
            f"{controller.ambiguity!r} is in the units of the {space}, and no fixed gain takes the disturbances "
            "there. Use a set that is scale_free, or ShiftMonitor(samples, ambiguity) with a set in their units"
        )
    return views


def _margin_views(controller: CertifiedMPC, samples: Array) -> list[View]:
    """For each row, what the disturbance of one step adds to its margin. None if that depends on the state."""
    problem = controller.problem
    first, second = (_gains(problem, controller.uncertainty, samples, size) for size in _PROBE_SIZES)
    if not np.isfinite([first, second]).all():
        return []
    spread = samples.std(axis=0)
    misfit = np.linalg.norm((first - second) * spread, axis=1)
    if (misfit > _GAIN_TOLERANCE * np.linalg.norm(first * spread, axis=1)).any():
        return []
    return [
        View(f"the disturbances' effects on {row!r}", gain[:, None])
        for row, gain in zip(problem.rows, first, strict=True)
        if gain.any()
    ]


def _gains(problem: ControlProblem, uncertainty: Uncertainty, samples: Array, size: float) -> Array:
    """(row, d): the slopes of each margin at its reach, by the disturbance of the step that moves it most."""
    model = problem.model
    at_reach = problem.lags
    steps = int(at_reach.max()) + 1
    width = samples.shape[1]
    spread = samples.std(axis=0)
    nudges = size * np.where(np.ptp(samples, axis=0) > 0, spread, 1.0)

    # One sample for each step and entry, which is nudged there, and a last one at the mean
    offsets = np.eye(steps * width, steps * width + 1).reshape(steps, width, -1) * nudges[:, None]
    draws = Uncertainty().draw(model, offsets.shape[-1], steps, 0)
    draws = replace(
        draws,
        per_step=samples.mean(axis=0)[:, None] + offsets,
        per_step_index=uncertainty.draw(model, 1, 0, 0).per_step_index,
    )
    rng = np.random.default_rng(0)
    x = size * rng.uniform(0.5, 1, model.nx)
    inputs = size * rng.uniform(0.5, 1, (problem.horizon, model.nu))
    inputs = rounded(np.clip(inputs, problem.input_lower, problem.input_upper), model.integer_mask)
    known = np.tile(model.nominal, (problem.horizon + 1, 1))
    rows = np.arange(len(problem.rows))
    margins = Plan.create(problem, x, inputs, known=known).rollout(draws, steps=steps).margins[rows, at_reach]

    with np.errstate(invalid="ignore"):  # A lost run gives NaN, which the caller refuses.
        slopes = (margins[:, :-1] - margins[:, -1:]).reshape(len(rows), steps, width) / nudges
        strongest = np.linalg.norm(slopes * spread, axis=2).argmax(axis=1)
    return slopes[rows, strongest]
