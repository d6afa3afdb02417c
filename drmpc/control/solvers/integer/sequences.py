"""From a sequence of inputs to its trajectories, and from those to a `Solution`."""

import numpy as np

from drmpc._shared.types import Array
from drmpc.control.plan import Status
from drmpc.control.solvers.compiled.tolerances import ROUND_OFF
from drmpc.control.solvers.iterate import Iterate
from drmpc.control.solvers.solution import Solution, scenario_mean
from drmpc.control.solvers.task import Task
from drmpc.modeling.integer import rounded
from drmpc.modeling.step_gains import step_gains


def mean_moves(task: Task, w: Array) -> Array:
    """The scenarios' mean inputs in a `Solution.w`, one for each block, (block, nu)."""
    return scenario_mean(w[task.stages.n :], task.weights).T[task.stages.blocking.starts]


def moves_near(task: Task, w: Array) -> Array:
    """The `mean_moves`, made whole and brought within their bounds."""
    problem = task.stages.problem
    moves = mean_moves(task, w)
    moves = np.where(np.isfinite(moves), moves, task.last_input)
    return rounded(np.clip(moves, problem.input_lower, problem.input_upper), problem.model.integer_mask)


def trajectories(task: Task, moves: Array, substeps: int) -> Array:
    """w under these mean inputs, (block, nu), and the policy's feedback."""
    stages = task.stages
    n = stages.n
    gains = None if task.gain is None else step_gains(task.gain, stages.horizon)
    points = np.concatenate([task.constant_guess(moves[0]), task.node_data]).transpose(1, 0, 2).copy()
    for step, block in enumerate(stages.problem.block_of_step.tolist()):
        point = points[step]
        point[n : stages.m] = moves[block, :, None]
        if gains is not None:
            states = point[: gains.shape[2]]
            point[n : stages.m] += gains[step] @ (states - (states @ task.weights)[:, None])
        points[step + 1, :n] = stages.value_tape.evaluate(point, substeps)[:n]
    points[-1, n : stages.m] = points[-2, n : stages.m]
    return points[:, : stages.m].transpose(1, 0, 2)


def replayed(first: Iterate, moves: Array) -> Iterate:
    """The iterate of these inputs in the task of `first`."""
    return Iterate.at(first.task, trajectories(first.task, moves, first.substeps), first.substeps)


def checked(end: Iterate, status: Status, solver: str) -> Solution:
    """A plan that a search has found, or a failure if the user's own functions refute it."""
    if not end.is_feasible(ROUND_OFF, ROUND_OFF):
        return end.solution(
            Status.FAILED, solver, message=f"the plan of {solver} does not meet the constraints"
        )
    return end.solution(status, solver)._replace(multiplier_sums=_hindrance(end))


def _hindrance(end: Iterate) -> Array:
    """How much each scenario stands in the way. An integer program has no multipliers to tell that.

    A plan may stay clear of a limit that still rules out a cheaper one. So the worst scenario of each row and step
    counts, by the share of the room there that dropping it would add.
    """
    task = end.task
    own = task.stages.own_rows
    rows = (end.values[task.stages.rows][:own] + end.shift[:own]).reshape(-1, task.count)
    is_held = np.isfinite(rows).any(axis=1)
    if task.count == 1:
        return np.array([float(is_held.any())])
    rows = rows[is_held]
    second, worst = np.sort(rows, axis=1)[:, -2:].T
    freed = worst - second
    shares = np.nan_to_num(1 / (1 + np.maximum(-worst, 0.0) / freed))
    return np.bincount(rows.argmax(axis=1), shares, task.count).astype(float)
