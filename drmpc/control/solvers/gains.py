"""How far the inputs can move the rows and the states."""

from dataclasses import replace

import numpy as np

from drmpc._shared.types import Array
from drmpc.control.solvers.derivatives import dense_matrices
from drmpc.control.solvers.growth import amplification
from drmpc.control.solvers.iterate import Iterate
from drmpc.control.solvers.task import Task


def first_scenario(task: Task, w: Array, substeps: int) -> Iterate:
    """The iterate of `w` in that scenario alone."""
    alone = replace(task, draws=task.draws.select([0]), weights=np.ones(1), discarded=(), mixtures=None)
    return Iterate.at(alone, w[:, :, :1], substeps)


def input_gains(here: Iterate) -> tuple[Array, Array]:
    """How far inputs of size 1 can move each row and each entry of ξ, (row, nu) and (n, nu).

    These are the absolute sums of the linearised plant's impulse response. Unstable growth is taken out, since
    it would make a row on the unstable mode count for nothing beside the others.
    """
    stages = here.task.stages
    n = stages.n
    dynamics = dense_matrices(finite(here.values[:, 0]), stages.patterns.dynamics, n, stages.m)
    steepest = np.take_along_axis(here.values, np.abs(here.values).argmax(axis=1)[:, None], axis=1)[:, 0]
    slopes = dense_matrices(finite(steepest), stages.patterns.rows, len(stages.names), stages.m)
    transition = dynamics[:, :n] / max(amplification(dynamics[:, :n]), 1.0)
    response = dynamics[:, n:]
    row_gains = np.abs(slopes[:, n:])
    state_gains = np.zeros(response.shape)
    for _ in range(stages.horizon):
        row_gains += np.abs(slopes[:, :n] @ response)
        state_gains += np.abs(response)
        response = transition @ response
    return finite(row_gains), finite(state_gains)


def faint_inputs(here: Iterate, size: Array, least: float) -> list[tuple[int, float]]:
    """The inputs without bounds that, at their `size`, move every state by under the share `least` of its own.

    Each comes as its entry of w, and the largest such share.
    """
    stages = here.task.stages
    if all(stages.input_floor.tolist()):
        return []
    entry, row, column = stages.patterns.dynamics.T
    effects = np.abs(here.values[entry, 0]) * size[column] / size[row]
    if not any(0 < effect < least for effect in effects.tolist()):
        return []
    faint = []
    for free in (stages.n + np.flatnonzero(stages.input_floor == 0)).tolist():
        effect = float(effects[(column == free) & (row < stages.nx)].max(initial=0.0))
        if 0 < effect < least:
            faint.append((free, effect))
    return faint


def finite(values: Array) -> Array:
    """With 0 for what could not be evaluated."""
    return np.where(np.isfinite(values), values, 0.0)
