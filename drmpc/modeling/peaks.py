"""Margins between sampling instants, where a plan's constraints say nothing."""

import numpy as np

from drmpc._shared.checks import count
from drmpc._shared.types import Array
from drmpc.modeling.rollout import Rollout
from drmpc.modeling.rollout_steps import Stepper, Twins, twin_margins

MAX_POINTS = 1_000


def peak_margins(rollout: Rollout, points: int) -> Array:
    """The largest margin in each step, (row, step, sample), from the row's own instant and `points` between."""
    return peaks_and_errors(rollout, points)[0]


def peaks_and_errors(rollout: Rollout, points: int) -> tuple[Array, Array]:
    """The `peak_margins`, and bounds on their integration error in the same shape."""
    problem = rollout.problem
    points = count("points", points, most=MAX_POINTS)
    stepper = Stepper(problem.model.between_instants(problem.model.dt / (points + 1)))
    run = rollout.stepped
    peaks = rollout.margins.copy()
    upper = peaks + rollout.errors
    previous = Twins(rollout.last_input, rollout.last_input)
    for step, (x, u, acting) in enumerate(zip(run.starts, run.inputs, run.acting, strict=True)):
        p = rollout.draws.parameters(rollout.known[step], step)
        for _ in range(points):
            x = stepper.advance(x, acting, p)
            margins, errors = twin_margins(problem, (x, u, x, previous, acting), p, p)
            margins[:, ~np.isfinite(x.best).all(axis=0)] = np.inf
            np.maximum(peaks[:, step], margins, out=peaks[:, step])
            np.maximum(upper[:, step], margins + errors, out=upper[:, step])
        previous = u
    return peaks, np.subtract(upper, peaks, out=np.zeros_like(peaks), where=np.isfinite(peaks))
