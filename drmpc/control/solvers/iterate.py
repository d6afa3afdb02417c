"""An evaluated guess, and the step from it that a subproblem proposes."""

import math
from functools import cached_property
from typing import NamedTuple

import numpy as np

from drmpc._shared.types import Array, Indices
from drmpc.control.plan import Status
from drmpc.control.solvers._node_loops import accumulate, measure
from drmpc.control.solvers.solution import (
    NO_MULTIPLIERS,
    USABLE,
    Culprit,
    Solution,
    most_to_blame,
    step_multipliers,
)
from drmpc.control.solvers.task import Task

ROUND_OFF = 1e-9  # Relative to a row's scale.
_DIFFERENCE = 1e-6  # The finite difference, relative to a variable's scale.
_KINK_CHANGE = 0.5  # Over half the difference, curvature stays. That of a kink doubles or vanishes.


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

    Attributes:
        point: w, and below it the nodes' data, (entry, node).
        shift: The task's `node_shift`.
        values: What `Stages.evaluate` gives.
        cost: With soft penalties. NaN if anything could not be evaluated.
        largest: The largest gap of each entry of ξ, and then the largest violation of each hard row.
        total: Their sums over the nodes, in the same order.
        scale: What each of those is measured against.
        size: Each variable's scale, (m,).
        input_size: What a step of each input is measured against, (nu,).
    """

    def __init__(self, task: Task, point: Array, shift: Array, substeps: int) -> None:
        stages = task.stages
        count = task.count
        self.task = task
        self.point = point
        self.shift = shift
        self.substeps = substeps
        self.values = stages.evaluate(point, count, substeps)
        self.size = np.empty(stages.m)
        self.input_size = np.empty(stages.nu)
        summary = np.empty((3, stages.rows.stop))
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
            summary,
            self.size,
            self.input_size,
        )
        self.largest = summary[0]
        self.total = summary[1]
        self.scale = summary[2]
        if task.mixtures is not None and self.is_finite:
            excess = self.mixed_excess()
            soft = ~stages.hard
            penalty = np.vdot(stages.penalties[soft], excess[soft])
            self.largest[stages.n :] = excess.max(axis=1) * stages.hard
            self.cost = float((task.mixtures.costs @ self.scenario_costs).max() + penalty)

    @classmethod
    def at(cls, task: Task, w: Array, substeps: int) -> "Iterate":
        """The iterate of `w`, (m, H + 1, count)."""
        point = np.concatenate([w, task.node_data])
        return cls(task, point.reshape(len(point), -1), task.node_shift(), substeps)

    def moved(self, change: Array) -> "Iterate":
        """The iterate of w + `change`, (m, node)."""
        point = self.point.copy()
        point[: len(change)] += change
        return Iterate(self.task, point, self.shift, self.substeps)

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
        stages = self.task.stages
        allowed = self.scale * round_off
        allowed[: stages.n] = gaps * self.scale[: stages.n]
        allowed[stages.n :] += stages.tolerances
        return self.is_finite and bool((self.largest <= allowed).all())

    def cost_gradient(self, values: Array, mixture: Array | None) -> Array:
        """A new array of the cost's gradient at each node."""
        gradient = values[self.task.stages.gradient]
        if mixture is None:
            return gradient.copy()
        return gradient * np.tile(mixture, self.task.stages.horizon + 1)

    def row_gradient(self, step: Step, values: Array) -> Array:
        """The gradient of cost + multipliers × rows at each node."""
        multipliers = np.zeros(self.shift.shape)
        multipliers.ravel()[step.keys] = step.multipliers
        gradient = self.cost_gradient(values, step.mixture)
        accumulate(values, self.task.stages.patterns.rows_t, 0, multipliers, 0, gradient, 0, values.shape[1])
        return gradient

    def lagrangian(self, step: Step, costate: Array) -> float:
        """cost + costate × gaps + multipliers × rows"""
        stages = self.task.stages
        cost = self.scenario_costs.sum() if step.mixture is None else self.scenario_costs @ step.mixture
        gaps = np.vdot(costate[: stages.n, self.task.count :], self.gaps())
        rows = self.values[stages.rows].ravel()[step.keys] @ step.multipliers
        return float(cost + gaps + rows)

    def exact_hessian(self, step: Step, costate: Array, difference: float = _DIFFERENCE) -> Hessian:
        """The Lagrangian's Hessian by differences of exact gradients, which needs no second-order tape.

        Its entries are a square matrix in `Stages.involved`, row after row.
        """
        stages = self.task.stages
        count = self.task.count
        involved = stages.involved
        m = len(involved)
        moving_nodes = self.values.shape[1] - count

        def gradient(values: Array) -> Array:
            result = self.row_gradient(step, values)
            accumulate(values, stages.patterns.dynamics_t, 0, costate, count, result, 0, moving_nodes)
            return result if m == stages.m else result[involved]

        base = gradient(self.values)
        point = self.point.copy()
        columns = np.empty((m, *base.shape))
        with np.errstate(all="ignore"):
            for column, j in enumerate(involved.tolist()):
                distance = difference * (self.size[j] or 1.0)
                point[j] += distance
                columns[column] = (gradient(stages.evaluate(point, count, self.substeps)) - base) / distance
                point[j] = self.point[j]
            entries = (0.5 * (columns + columns.transpose(1, 0, 2))).reshape(m * m, -1)
        entries[~np.isfinite(entries)] = 0.0
        used = np.flatnonzero(entries.any(axis=1))
        return Hessian(entries, np.column_stack([used, involved[used // m], involved[used % m]]))

    def straddles_kink(self, step: Step, costate: Array) -> bool:
        """Whether `exact_hessian` takes a jump of the gradient for curvature, which would make any step tiny."""
        stages = self.task.stages
        size = self.size[stages.involved]
        units = np.outer(size, size)[:, :, None]
        wide = self.exact_hessian(step, costate).entries.reshape(len(size), len(size), -1) * units
        narrow = self.exact_hessian(step, costate, _DIFFERENCE / 2).entries.reshape(wide.shape) * units
        change = np.abs(wide - narrow)
        first = slice(self.task.count)  # The states of these nodes are given.
        change[: -stages.nu, :, first] = 0.0
        change[:, : -stages.nu, first] = 0.0
        slope = np.abs(self.row_gradient(step, self.values) * self.size[:, None]).max()
        return bool((change > _KINK_CHANGE * np.abs(wide) + slope).any())

    def solution(
        self,
        status: Status,
        solver: str,
        step: Step | None = None,
        message: str = "",
        *,
        curved: bool = False,
    ) -> Solution:
        """This iterate as an outcome. The multipliers of `step` tell which scenarios and rows matter."""
        if status not in USABLE:
            culprit = self._culprit(step)
            return Solution(
                status, solver, self.w, self.substeps, culprit=culprit, message=message, curved=curved
            )
        margins = self.task.worst_margins(self.values[self.task.stages.rows])
        sums = NO_MULTIPLIERS
        multipliers = NO_MULTIPLIERS
        if step is not None:
            sums = self._multiplier_sums(step)
            multipliers = step_multipliers(self.task.stages, step.keys // self.task.count, step.multipliers)
        return Solution(
            status,
            solver,
            self.w,
            self.substeps,
            self.cost,
            margins,
            sums,
            message=message,
            curved=curved,
            multipliers=multipliers,
        )

    def _multiplier_sums(self, step: Step) -> Array:
        if not len(step.keys):
            return NO_MULTIPLIERS
        stages = self.task.stages
        rows = step.keys // self.shift.shape[1]
        scaled = step.multipliers * self.scale[stages.n + rows] * (rows < stages.own_rows)
        return np.bincount(step.keys % self.task.count, scaled).astype(float, copy=False)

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
            keys = step.keys[violation[step.keys] > 0]
            rows = keys // nodes
            typical = np.median(excess.reshape(-1, count)[keys // count], axis=1)
            apart = (excess.ravel()[keys] - typical) / scale[rows]
            key = int(keys[most_to_blame(violation[keys], apart, rows < stages.own_rows)])
        row, node = divmod(key, nodes)
        return Culprit(row, node // count, node % count, float(excess[row, node]))
