"""Margins between sampling instants, where a plan's constraints say nothing."""

import numpy as np

from drmpc._shared.checks import count
from drmpc._shared.types import Array
from drmpc.modeling.rollout import Rollout

MAX_POINTS = 1_000


def peak_margins(rollout: Rollout, points: int) -> Array:
    """The largest margin in each step, (row, step, sample), from the row's own instant and `points` between."""
    problem, draws = rollout.problem, rollout.draws
    points = count("points", points, most=MAX_POINTS)
    fine = problem.model.resampled(problem.model.dt / (points + 1))
    peaks, before = rollout.margins.copy(), rollout.last_input
    for step, u in enumerate(rollout.inputs):
        x, p = rollout.states[step], draws.parameters(rollout.known[step], step)
        for _ in range(points):
            x = fine.step(x, u, p)
            np.maximum(peaks[:, step], problem.margins(x, u, x, p, p, before), out=peaks[:, step])
        before = u
    return peaks
