"""Margins between sampling instants, where a plan's constraints say nothing."""

import numpy as np

from drmpc._shared.checks import count
from drmpc._shared.types import Array
from drmpc.modeling.rollout import Rollout

MAX_POINTS = 1_000


def peak_margins(rollout: Rollout, points: int) -> Array:
    """The largest margin in each step, (row, step, sample), from the row's own instant and `points` between."""
    problem = rollout.problem
    points = count("points", points, most=MAX_POINTS)
    fine = problem.model.resampled(problem.model.dt / (points + 1))
    peaks = rollout.margins.copy()
    previous = rollout.last_input
    for step, u in enumerate(rollout.inputs):
        x = rollout.states[step]
        p = rollout.draws.parameters(rollout.known[step], step)
        for _ in range(points):
            x = fine.step(x, u, p)
            np.maximum(peaks[:, step], problem.margins(x, u, x, p, p, previous), out=peaks[:, step])
        previous = u
    return peaks
