"""An evaluated guess, and the step from it that a subproblem proposes."""

import math
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from drmpc._shared.types import Array, Indices
from drmpc.control.plan import Status
from drmpc.control.solvers._node_loops import accumulate, measure
from drmpc.control.solvers.task import Culprit, Solution, Task, most_to_blame

ROUND_OFF = 1e-9  # Relative to a row's scale.
_DIFFERENCE = 1e-6

Hessian = tuple[Array, Indices]  # Entries by node, and their pattern.


@dataclass(eq=False)
class Step:
    change: Array  # (m, node)
    keys: Indices  # The rows with a multiplier, as flat indices into (row, node).
    multipliers: Array
    curvature: float  # changeᵀ H change
    remaining: float = (
        0.0  # Above 0 if no step meets the linearised rows: the infeasibility that this one leaves.
    )
    costate: Array | None = None
    exact: bool = False  # The QP was solved without any regularisation left in it.
    mixture: Array | None = None  # The weights of the scenarios' costs, in a program on mixtures.


class Iterate:
    """Values and derivatives at `point`, which stacks w and the nodes' data."""

    def __init__(self, task: Task, point: Array, shift: Array, substeps: int) -> None:
        stages = task.stages
        self.task, self.point, self.shift, self.substeps = task, point, shift, substeps
        self.values = stages.evaluate(point, task.count, substeps)
        summary, self.size = np.empty((3, stages.rows.stop)), np.empty(stages.m)
        self.input_size = np.empty(stages.nu)
        patterns, separate = stages.patterns, task.policy == "recourse"
        self.cost = measure(
            self.values, point, shift, patterns.dynamics, patterns.rows, stages.penalties, stages.input_floor,
            stages.input_reach, task.count, separate, summary, self.size, self.input_size,
        )  # fmt: skip
        # Gaps come first and rows follow.
        self.largest, self.total, self.scale = summary[0], summary[1], summary[2]
        if task.mixtures is not None and self.is_finite:
            excess, soft = self.mixed_excess(), ~stages.hard
            self.largest[stages.n :] = excess.max(axis=1) * stages.hard
            penalty = stages.penalties[soft] @ excess[soft].sum(axis=1)
            self.cost = float((task.mixtures.costs @ self.scenario_costs).max() + penalty)

    @classmethod
    def at(cls, task: Task, w: Array, substeps: int) -> "Iterate":
        point = np.concatenate([w, task.node_data])
        return cls(task, point.reshape(len(point), -1), task.node_shift(), substeps)

    @property
    def w(self) -> Array:
        return self.point[: self.task.stages.m].reshape(self.task.stages.m, -1, self.task.count)

    @property
    def is_finite(self) -> bool:
        return math.isfinite(self.cost)

    @cached_property
    def scenario_costs(self) -> Array:
        return self.values[self.task.stages.cost].reshape(-1, self.task.count).sum(axis=0)

    def mixed_excess(self) -> Array:
        """(row, H + 1): the largest violation among the scenarios and mixtures in which each row is held."""
        assert self.task.mixtures is not None
        shift = self.shift[:, :: self.task.count]
        extended = self.task.mixtures.extend(self.values[self.task.stages.rows], shift > -np.inf)
        return np.maximum(extended.max(axis=2) + shift, 0.0)

    def cost_gradient(self, values: Array, mixture: Array | None) -> Array:
        """A new array of the cost's gradient at each node."""
        gradient = values[self.task.stages.gradient]
        return (
            gradient.copy() if mixture is None else gradient * np.tile(mixture, self.task.stages.horizon + 1)
        )

    def moved(self, change: Array) -> "Iterate":
        point = self.point.copy()
        point[: len(change)] += change
        return Iterate(self.task, point, self.shift, self.substeps)

    def is_feasible(self, gaps: float, round_off: float = 0.0) -> bool:
        """Whether the relative gaps are below `gaps`, and rows within their tolerance or relative
        `round_off`.
        """
        stages = self.task.stages
        allowed = self.scale * round_off
        allowed[: stages.n] = gaps * self.scale[: stages.n]
        allowed[stages.n :] += stages.tolerances
        return bool((self.largest <= allowed).all()) and self.is_finite

    def row_gradient(self, step: Step, values: Array) -> Array:
        """The gradient of cost + multipliers × rows at each node."""
        stages = self.task.stages
        multipliers = np.zeros(self.shift.shape)
        multipliers.ravel()[step.keys] = step.multipliers
        gradient = self.cost_gradient(values, step.mixture)
        accumulate(values, stages.patterns.rows_t, 0, multipliers, 0, gradient, 0, values.shape[1])
        return gradient

    def lagrangian(self, step: Step, costate: Array) -> float:
        stages, count = self.task.stages, self.task.count
        gaps = self.values[: stages.n, :-count] - self.point[: stages.n, count:]
        rows = self.values[stages.rows].ravel()[step.keys] @ step.multipliers
        cost = self.scenario_costs.sum() if step.mixture is None else self.scenario_costs @ step.mixture
        return float(cost + np.vdot(costate[: stages.n, count:], gaps) + rows)

    def exact_hessian(self, step: Step, costate: Array) -> Hessian:
        """The Lagrangian's Hessian by differences of exact gradients, which needs no second-order tape."""
        stages, count, m = self.task.stages, self.task.count, self.task.stages.m

        def gradient(values: Array) -> Array:
            result = self.row_gradient(step, values)
            accumulate(
                values, stages.patterns.dynamics_t, 0, costate, count, result, 0, values.shape[1] - count
            )
            return result

        base, point = gradient(self.values), self.point.copy()
        columns = np.empty((m, *base.shape))
        with np.errstate(all="ignore"):
            for j in range(m):
                distance = _DIFFERENCE * (self.size[j] or 1.0)
                point[j] += distance
                columns[j] = (gradient(stages.evaluate(point, count, self.substeps)) - base) / distance
                point[j] = self.point[j]
            entries = (0.5 * (columns + columns.transpose(1, 0, 2))).reshape(m * m, -1)
        entries[~np.isfinite(entries)] = 0.0
        used = np.flatnonzero(entries.any(axis=1))
        return entries, np.column_stack([used, used // m, used % m])

    def solution(self, status: Status, solver: str, step: Step | None = None, message: str = "") -> Solution:
        """This iterate as an outcome. The multipliers of `step` tell which scenarios and rows matter."""
        task, stages = self.task, self.task.stages
        result = Solution(status, solver, self.w, self.substeps, message=message)
        nodes = self.shift.shape[1]
        if result.usable:
            result.cost, result.margins = self.cost, task.worst_margins(self.values[stages.rows])
            if step is not None:
                rows = step.keys // nodes
                weight = step.multipliers * self.scale[stages.n + rows] * (rows < len(task.backoff))
                result.multiplier_sums = np.bincount(step.keys % task.count, weight, task.count).astype(float)
        elif self.largest[stages.n :].any() and self.is_finite:
            excess = np.where(
                stages.hard[:, None] & (self.shift > -np.inf), self.values[stages.rows] + self.shift, 0
            )
            blame = (excess / self.scale[stages.n :, None]).ravel()
            key = int(blame.argmax())
            if step is not None and step.remaining and (blame[step.keys] > 0).any():
                keys = step.keys[blame[step.keys] > 0]
                groups = excess.reshape(-1, task.count)[keys // task.count]
                apart = (excess.ravel()[keys] - np.median(groups, axis=1)) / self.scale[
                    stages.n + keys // nodes
                ]
                key = int(keys[most_to_blame(blame[keys], apart, keys // nodes < len(task.backoff))])
            row, node = divmod(key, nodes)
            result.culprit = Culprit(row, node // task.count, node % task.count, float(excess[row, node]))
        return result
