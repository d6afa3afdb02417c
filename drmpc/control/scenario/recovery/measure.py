"""How much a plan violates, in terms that do not depend on any unit.

    violation = Σ over hard rows r and held steps k of  2^(-k/H) × max(margin_rk + back-off_rk, 0) / scale_r

A row's scale is how far the inputs, over their range, can move it within the horizon.
"""

from dataclasses import replace

import numpy as np

from drmpc._shared.types import Array, Mask
from drmpc.control.solvers.gains import finite, first_scenario, input_gains
from drmpc.control.solvers.stages import INPUT_FLOOR, Stages
from drmpc.control.solvers.task import Task

# Beside the first step's. Of two equal violations the later one can still be planned away.
_LAST_WEIGHT = 0.5
_ACTUATOR_WEIGHT = 1e3  # Where rows on the inputs alone cannot be kept, they still give way last.
_LEAST_SCALE = 1e-4  # A share of a row's distance from its limit, for one that the inputs hardly move here.
_LOST = 1e100  # The violation of an entry that is not finite, so that a plan which diverges later is better.


class Measure:
    """The violation of one task, and the programs that minimise it.

    Attributes:
        on_inputs: (row,), the hard rows that involve no state: input bounds, rate limits and the like.
        weights: (row, H + 1), of each entry's excess. 0 for the rows that the user made soft.
    """

    def __init__(self, task: Task, substeps: int) -> None:
        stages = task.stages
        self._task = task
        self._substeps = substeps
        here = first_scenario(task, task.constant_guess(), substeps)
        row_gains, state_gains = input_gains(here)
        distance = np.where(here.shift > -np.inf, np.abs(here.values[stages.rows] + here.shift), 0.0)
        distance = finite(distance.max(axis=1))
        self._input_span = _input_span(stages, row_gains, distance)
        self._span = np.concatenate([state_gains @ self._input_span, self._input_span])
        scale = np.maximum(row_gains @ self._input_span, _LEAST_SCALE * distance)
        self._scale = np.where(scale > 0, scale, 1.0)

        self.on_inputs = stages.hard & ~_involves_state(stages)
        priority = np.where(self.on_inputs, _ACTUATOR_WEIGHT, 1.0) * stages.hard
        discount = _LAST_WEIGHT ** (np.arange(stages.horizon + 1) / stages.horizon)
        self.weights = np.outer(priority / self._scale, discount)

    def by_row(self, excess: Array) -> Array:
        """Each row's part in the violation, from the entries' `excess` over their limits, (row, H + 1)."""
        parts = np.where(self.weights > 0, self.weights * excess, 0.0)
        return np.fmin(parts, _LOST).sum(axis=1)

    def cost_scale(self, w: Array) -> float:
        """How far the inputs, over their range, move the cost of one step near `w`, soft penalties included."""
        stages = self._task.stages
        values = first_scenario(self._task, w, self._substeps).values
        entry, row, column = stages.patterns.hessian.T
        slope = np.abs(values[stages.gradient]).sum(axis=1) @ self._span
        curvature = np.abs(values[entry]).sum(axis=1) @ (self._span[row] * self._span[column])
        penalty = (stages.penalties * self._scale[:, None])[~stages.hard].sum()
        return float(slope + curvature + penalty) / stages.horizon

    def program(self, kept: Mask, price: float, *, has_cost: bool) -> Task:
        """Minimise `price` × violation, and with `has_cost` the cost too, while the `kept` rows stay hard."""
        task = self._task
        stages = task.stages
        is_priced = stages.hard & ~kept
        penalties = np.where(is_priced[:, None], price * self.weights, stages.penalties)
        shift = stages.shift.copy()
        if not has_cost:  # The user's soft rows are part of the cost.
            penalties[~stages.hard] = np.inf
            shift[~stages.hard] = -np.inf
        base = Stages.of(stages.problem, task.policy, has_cost=has_cost)
        return replace(task, stages=base.priced(penalties, shift, INPUT_FLOOR * self._input_span))


def _input_span(stages: Stages, row_gains: Array, distance: Array) -> Array:
    """Each input's range. For one without, how much of it moves a typical row by its `distance` from the limit."""
    span = stages.input_range.copy()
    for entry in np.flatnonzero(np.isinf(span)):
        is_moved = (row_gains[:, entry] > 0) & (distance > 0)
        span[entry] = np.median(distance[is_moved] / row_gains[is_moved, entry]) if is_moved.any() else 1.0
    return span


def _involves_state(stages: Stages) -> Mask:
    """(row,)"""
    involves = np.zeros(len(stages.names), dtype=bool)
    moved = stages.problem.influence.of_state(np.ones(stages.problem.model.nx, dtype=bool), 1, feedback=False)
    involves[: stages.own_rows] = moved[:, 0] | (stages.problem.offsets == 1)
    return involves
