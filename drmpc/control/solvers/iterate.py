"""An evaluated guess, and the step from it that a subproblem proposes."""

import math
from functools import cached_property
from typing import NamedTuple

import numpy as np

from drmpc._shared.types import Array, Indices
from drmpc.control.plan import Status
from drmpc.control.solvers.compiled.measure import (
    LARGEST,
    SCALE,
    TOTAL,
    fill_outcome,
    is_feasible,
    measure,
)
from drmpc.control.solvers.compiled.nodes import Point
from drmpc.control.solvers.solution import (
    NO_KEYS,
    NO_MULTIPLIERS,
    USABLE,
    Culprit,
    Solution,
    most_to_blame,
    step_multipliers,
)
from drmpc.control.solvers.task import Task


class Hessian(NamedTuple):
    """A sparse matrix at each node."""

    entries: Array  # (entry, node)
    pattern: Indices  # As in `Patterns`.


class Step(NamedTuple):
    """The solution of one subproblem.

    Attributes:
        change: What it adds to w, (m, node).
        keys: The rows with a multiplier, as flat indices into (row, node).
        multipliers: One for each key.
        curvature: changeᵀ H change.
        remaining: 0, or if no step meets the linearised rows, the infeasibility that this elastic one leaves.
        costate: The multipliers of the dynamics, if the subproblem found them on its way.
        exact: Whether the QP was solved without any regularisation left in it.
        mixture: The weights of the scenarios' costs, in a program on mixtures.
    """

    change: Array
    keys: Indices
    multipliers: Array
    curvature: float
    remaining: float = 0.0
    costate: Array | None = None
    exact: bool = False
    mixture: Array | None = None


class Iterate:
    """Values and derivatives at one point. A gap is the difference between a node's next ξ and the next node's.

    It is evaluated anew, unless a compiled point is given in which it has been.

    Attributes:
        point: w, and below it the nodes' data, (entry, node).
        shift: The task's `node_shift`.
        values: What `Stages.evaluate` gives.
        cost: With soft penalties. NaN if anything could not be evaluated.
        summary: `largest`, `total` and `scale` in one array.
        size: Each variable's scale, (m,).
        input_size: What a step of each input is measured against, (nu,).
    """

    def __init__(
        self, task: Task, point: Array, shift: Array, substeps: int, evaluated: Point | None = None
    ) -> None:
        self.task = task
        self.point = point
        self.shift = shift
        self.substeps = substeps
        if evaluated is not None:
            self.values = evaluated.values
            self.summary = evaluated.summary
            self.size = evaluated.size
            self.input_size = evaluated.input_size
            self.cost = evaluated.cost
            return
        stages = task.stages
        count = task.count
        self.values = stages.evaluate(point, count, substeps)
        self.size = np.empty(stages.m)
        self.input_size = np.empty(stages.nu)
        self.summary = np.empty((3, stages.rows.stop))
        self.cost = measure(
            self.values,
            point,
            shift,
            stages.patterns.dynamics,
            stages.patterns.rows,
            stages.penalties,
            stages.input_floor,
            stages.input_reach,
            count,
            task.policy.has_recourse,
            self.summary,
            self.size,
            self.input_size,
        )
        if task.mixtures is not None and self.is_finite:
            excess = self.mixed_excess()
            soft = ~stages.hard
            penalty = np.vdot(stages.penalties[soft], excess[soft])
            self.largest[stages.n :] = excess.max(axis=1) * stages.hard
            self.cost = float((task.mixtures.costs @ self.scenario_costs).max() + penalty)

    @classmethod
    def at(cls, task: Task, w: Array, substeps: int) -> "Iterate":
        """The iterate of `w`, (m, H + 1, count)."""
        point = np.ascontiguousarray(np.concatenate([w, task.node_data]))
        return cls(task, point.reshape(len(point), -1), task.node_shift(), substeps)

    def moved(self, change: Array) -> "Iterate":
        """The iterate of w + `change`, (m, node)."""
        point = self.point.copy()
        point[: len(change)] += change
        return Iterate(self.task, point, self.shift, self.substeps)

    @property
    def largest(self) -> Array:
        """The largest gap of each entry of ξ, and then the largest violation of each hard row."""
        return self.summary[LARGEST]

    @property
    def total(self) -> Array:
        """Their sums over the nodes, in the same order."""
        return self.summary[TOTAL]

    @property
    def scale(self) -> Array:
        """What each of those is measured against."""
        return self.summary[SCALE]

    @property
    def w(self) -> Array:
        """(m, H + 1, count)"""
        m = self.task.stages.m
        return self.point[:m].reshape(m, -1, self.task.count)

    @property
    def is_finite(self) -> bool:
        return math.isfinite(self.cost)

    @cached_property
    def scenario_costs(self) -> Array:
        return self.values[self.task.stages.cost].reshape(-1, self.task.count).sum(axis=0)

    def gaps(self) -> Array:
        """(n, node), without the nodes of the last step."""
        n = self.task.stages.n
        count = self.task.count
        return self.values[:n, :-count] - self.point[:n, count:]

    def mixed_excess(self) -> Array:
        """(row, H + 1): the largest violation among the scenarios and mixtures in which each row is held."""
        assert self.task.mixtures is not None
        shift = self.shift[:, :: self.task.count]
        extended = self.task.mixtures.extend(self.values[self.task.stages.rows], shift > -np.inf)
        return np.maximum(extended.max(axis=2) + shift, 0.0)

    def is_feasible(self, gaps: float, round_off: float = 0.0) -> bool:
        """Whether the relative gaps are below `gaps`, and rows within their tolerance plus relative `round_off`."""
        return is_feasible(
            self.cost, self.summary, self.task.stages.tolerances, float(gaps), float(round_off)
        )

    def solution(
        self,
        status: Status,
        solver: str,
        step: Step | None = None,
        message: str = "",
    ) -> Solution:
        """This iterate as an outcome. The multipliers of `step` tell which scenarios and rows matter."""
        if status not in USABLE:
            return Solution(
                status, solver, self.w.copy(), self.substeps, culprit=self._culprit(step), message=message
            )
        keys, multipliers = (NO_KEYS, NO_MULTIPLIERS) if step is None else (step.keys, step.multipliers)
        task = self.task
        stages = task.stages
        w, margins, sums = task.new_outcome()
        evaluated = (self.point, self.values, self.summary, stages.n)
        fill_outcome(*evaluated, stages.offsets, task.kept(), keys, multipliers, w, margins, sums)
        by_step = step_multipliers(stages, keys, task.count, multipliers)
        return Solution(
            status, solver, w, self.substeps, self.cost, margins, sums, message=message, multipliers=by_step
        )

    def _culprit(self, step: Step | None) -> Culprit | None:
        """The most violated hard row, or after an elastic step one of those that it found in conflict."""
        stages = self.task.stages
        if not self.largest[stages.n :].any() or not self.is_finite:
            return None
        count = self.task.count
        nodes = self.shift.shape[1]
        scale = self.scale[stages.n :]
        is_held = stages.hard[:, None] & (self.shift > -np.inf)
        excess = np.where(is_held, self.values[stages.rows] + self.shift, 0)
        violation = (excess / scale[:, None]).ravel()
        key = int(violation.argmax())
        if step is not None and step.remaining and (violation[step.keys] > 0).any():
            keys = np.sort(step.keys[violation[step.keys] > 0])
            rows = keys // nodes
            typical = np.median(excess.reshape(-1, count)[keys // count], axis=1)
            apart = (excess.ravel()[keys] - typical) / scale[rows]
            key = int(keys[most_to_blame(violation[keys], apart, rows < stages.own_rows)])
        row, node = divmod(key, nodes)
        return Culprit(row, node // count, node % count, float(excess[row, node]))
