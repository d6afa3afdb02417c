"""A task on a linear plant as one `MixedProgram`.

Its variables are the changes from a base of each block's inputs and of the heights, and then a slack for each soft
row and step. Every node's variables are linear in them, y = base + sensitivity z, which eliminates the states.
"""

import functools
from typing import NamedTuple

import numpy as np

from drmpc._shared.types import Array, Indices, Mask
from drmpc.control.solvers.compiled.tolerances import USABLE_TOLERANCE
from drmpc.control.solvers.growth import amplification
from drmpc.control.solvers.integer.linear_node import Expansion, LinearNode
from drmpc.control.solvers.integer.mixed_program import MixedProgram
from drmpc.control.solvers.integer.sequences import trajectories
from drmpc.control.solvers.integer.units import Units, units_of
from drmpc.control.solvers.task import Task
from drmpc.modeling.step_gains import step_gains

_MAX_ENTRIES = 20_000_000  # Of one dense array: 160 MB. Bonmin's sparse program takes what is larger.
_MAX_GROWTH = 1e3  # Of a deviation over the horizon. Its square comes off the digits that tell plans apart.
_UNUSED = -1  # The column of a height that nothing at its step depends on.


class Condensed(NamedTuple):
    """A program, and the way back from its variables."""

    program: MixedProgram
    base: Array  # (block, nu)
    input_unit: Array  # (nu,)
    base_cost: float  # Without soft penalties.
    cost_unit: float

    def moves(self, z: Array) -> Array:
        """The inputs of a point, (block, nu)."""
        whole = np.where(self.program.integer, np.rint(z), z)
        return self.base + whole[: self.base.size].reshape(self.base.shape) * self.input_unit


class _Lines(NamedTuple):
    """The lines that the program holds: matrix z + values <= 0."""

    matrix: Array
    values: Array
    step: Indices
    line: Indices


def condensed(node: LinearNode, task: Task, base: Array, substeps: int) -> Condensed | None:
    """The program around the inputs `base`, (block, nu), or None if it is too large, unstable or not finite."""
    nodes = node.expand(task, trajectories(task, base, substeps))
    steps, copies, lines, size = nodes.slopes.shape
    if steps * copies * max(lines, size) * base.size > _MAX_ENTRIES:
        return None
    transition = functools.reduce(np.matmul, nodes.dynamics[-2::-1, 0, :, : task.stages.n])
    if amplification(transition) > _MAX_GROWTH:
        return None
    values = _shifted(task, nodes.lines)
    by_moves = _sensitivity(task, nodes, base.size)
    slopes = nodes.slopes[..., : task.stages.m] @ by_moves
    sensitivity = by_moves
    height_of_column = np.empty(0, dtype=int)
    if node.heights:
        columns, height_of_column = _height_columns(task, nodes, values, slopes)
        width = base.size + len(height_of_column)
        if max(steps * task.count * max(lines, size), width) * width > _MAX_ENTRIES:
            return None
        sensitivity = _with_heights(by_moves, columns, len(height_of_column))

    hessian, gradient = _cost(task, nodes, sensitivity)
    held = _distinct(nodes.slopes @ sensitivity, values)
    if not all(np.isfinite(part).all() for part in (hessian, gradient, held.matrix, held.values)):
        return None
    units = units_of(task, nodes, values, slopes, hessian, gradient, height_of_column)
    program = _with_slacks(_scaled(task, base, hessian, gradient, held, units), task, held, units)
    base_cost = float(nodes.cost.sum(axis=0) @ task.weights)
    return Condensed(program, base, units.variables[: task.stages.nu], base_cost, units.cost)


def _shifted(task: Task, lines: Array) -> Array:
    """The lines with their back-offs, and -inf where a row does not hold, (step, scenario, line)."""
    shift = task.node_shift().T.reshape(*lines.shape[:2], -1)
    rows = shift.shape[2]
    values = lines.copy()
    values[..., :rows] = np.where(shift > -np.inf, lines[..., :rows] + shift, -np.inf)
    return values


def _sensitivity(task: Task, nodes: Expansion, decisions: int) -> Array:
    """The derivative of w by the blocks' inputs, (step, scenario, m, decision)."""
    stages = task.stages
    n = stages.n
    nu = stages.nu
    steps, copies = nodes.dynamics.shape[:2]
    sensitivity = np.zeros((steps, copies, stages.m, decisions))
    gains = None if task.gain is None else step_gains(task.gain, stages.horizon)
    identity = np.eye(nu)
    for step, block in enumerate(stages.problem.block_of_step.tolist()):
        here = sensitivity[step]
        here[:, n:, block * nu : (block + 1) * nu] = identity
        # Where all scenarios have the same matrices, no input changes their distance from the mean.
        if gains is not None and copies > 1:
            states = here[:, : gains.shape[2]]
            here[:, n:] += gains[step] @ (states - np.tensordot(task.weights, states, 1))
        sensitivity[step + 1, :, :n] = nodes.dynamics[step] @ here
    sensitivity[-1, :, n:] = sensitivity[-2, :, n:]
    return sensitivity


def _height_columns(task: Task, nodes: Expansion, values: Array, slopes: Array) -> tuple[Indices, Indices]:
    """Each height's column among the heights, (step, scenario, height), and the height of each column.

    The pieces of a height that is unused at a step become -inf in `values`. Scenarios share a height whose pieces
    are the same in all of them, as those of a cost on switching are.
    """
    m = task.stages.m
    steps, count, _ = values.shape
    heights = nodes.gradient.shape[2] - m
    pieces = len(task.stages.names) + np.arange(2 * heights).reshape(heights, 2)
    involves = np.abs(nodes.slopes[..., m:]).max(axis=1) > 0  # (step, line, height)
    has_cost = (
        np.abs(nodes.gradient[..., m:]).max(axis=1) + np.abs(nodes.hessian[..., m:]).max(axis=(1, 2)) > 0
    )
    is_used = np.zeros((steps, heights), dtype=bool)
    for height in reversed(range(heights)):  # Only later heights have this one in their pieces.
        is_held = values.max(axis=1) > -np.inf
        is_held[:, pieces[height]] = False
        is_used[:, height] = has_cost[:, height] | (is_held & involves[:, :, height]).any(axis=1)
        values[np.ix_(~is_used[:, height], np.arange(count), pieces[height])] = -np.inf

    is_alike = _is_alike(values[..., None]) & _is_alike(slopes) & _is_alike(nodes.slopes)
    is_shared = np.ones((steps, heights), dtype=bool)
    for height in range(heights):
        rests_on_own = (involves[:, pieces[height]] & ~is_shared[:, None]).any(axis=(1, 2))
        is_shared[:, height] = is_alike[:, pieces[height]].all(axis=1) & ~rests_on_own

    is_new = is_used[:, None] & (~is_shared[:, None] | (np.arange(count) == 0)[:, None])
    columns = np.full(is_new.shape, _UNUSED)
    columns[is_new] = np.arange(np.count_nonzero(is_new))
    return np.where(is_shared[:, None], columns[:, :1], columns), is_new.nonzero()[2]


def _is_alike(by_line: Array) -> Mask:
    """Whether a line's entries, (step, scenario, line, entry), are the same in all scenarios, (step, line)."""
    return np.asarray((by_line == by_line[:, :1]).all(axis=(1, 3)))


def _with_heights(by_moves: Array, columns: Indices, added: int) -> Array:
    """The derivative of y by the inputs and the heights, (step, scenario, y, variable)."""
    m, decisions = by_moves.shape[2:]
    sensitivity = np.zeros((*columns.shape[:2], m + columns.shape[2], decisions + added))
    sensitivity[:, :, :m, :decisions] = by_moves
    step, scenario, height = np.nonzero(columns != _UNUSED)
    sensitivity[step, scenario, m + height, decisions + columns[step, scenario, height]] = 1.0
    return sensitivity


def _cost(task: Task, nodes: Expansion, sensitivity: Array) -> tuple[Array, Array]:
    """The Hessian and the gradient of the mean cost."""
    gradients = nodes.gradient * task.weights[:, None]
    curved = nodes.hessian @ sensitivity
    if sensitivity.shape[1] == 1:
        gradients = gradients.sum(axis=1)
    else:
        curved *= task.weights[:, None, None]
    stacked = sensitivity.reshape(-1, sensitivity.shape[3])
    hessian = stacked.T @ curved.reshape(stacked.shape)
    return 0.5 * (hessian + hessian.T), gradients.ravel() @ stacked


def _distinct(slopes: Array, values: Array) -> _Lines:
    """The lines that hold. Of those with the same slopes in every scenario, the worst stands for all."""
    is_alike = _is_alike(slopes)
    worst = values.max(axis=1)
    values = np.where(is_alike[:, None], -np.inf, values)
    values[:, 0] = np.where(is_alike, worst, values[:, 0])
    step, scenario, line = np.nonzero(values != -np.inf)
    return _Lines(slopes[step, scenario, line], values[step, scenario, line], step, line)


def _scaled(
    task: Task, base: Array, hessian: Array, gradient: Array, held: _Lines, units: Units
) -> MixedProgram:
    """The program in which every line is hard."""
    stages = task.stages
    problem = stages.problem
    unit = units.variables
    size = len(unit)
    integer = np.zeros(size, dtype=bool)
    integer[: base.size] = np.tile(problem.model.integer_mask, len(base))
    lower = np.full(size, -np.inf)
    upper = np.full(size, np.inf)
    lower[: base.size] = (problem.input_lower - base).ravel() / unit[: base.size]
    upper[: base.size] = (problem.input_upper - base).ravel() / unit[: base.size]

    pieces = np.zeros(len(units.lines) - len(stages.names))
    softness = np.concatenate([stages.softness * stages.hard, pieces])
    room = np.concatenate([USABLE_TOLERANCE * stages.tolerances * stages.hard, pieces]) / units.lines
    return MixedProgram(
        hessian=hessian * np.outer(unit, unit / units.cost),
        gradient=gradient * unit / units.cost,
        matrix=held.matrix * unit / units.lines[held.line, None],
        bound=-held.values / units.lines[held.line],
        lower=lower,
        upper=upper,
        integer=integer,
        is_slack=np.zeros(size, dtype=bool),
        softness=softness[held.line],
        room=room[held.line],
        start=np.zeros(size),
    )


def _with_slacks(program: MixedProgram, task: Task, held: _Lines, units: Units) -> MixedProgram:
    """With one slack for each soft row and step, which pays for the worst scenario."""
    stages = task.stages
    soft = np.flatnonzero(np.isin(held.line, np.flatnonzero(~stages.hard)))
    if not len(soft):
        return program
    steps = stages.horizon + 1
    groups, column = np.unique(held.line[soft] * steps + held.step[soft], return_inverse=True)
    added = len(groups)
    takes_up = np.zeros((len(program.bound), added))
    takes_up[soft, column] = -1.0
    prices = stages.penalties.ravel()[groups] * units.lines[groups // steps] / units.cost
    violations = (takes_up * program.bound[:, None]).max(axis=0, initial=0.0)
    return program._replace(
        hessian=np.pad(program.hessian, (0, added)),
        gradient=np.concatenate([program.gradient, prices]),
        matrix=np.hstack([program.matrix, takes_up]),
        lower=np.pad(program.lower, (0, added)),
        upper=np.pad(program.upper, (0, added), constant_values=np.inf),
        integer=np.pad(program.integer, (0, added)),
        is_slack=np.pad(program.is_slack, (0, added), constant_values=True),
        start=np.concatenate([program.start, violations]),
    )
