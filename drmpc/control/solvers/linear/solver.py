"""Linear-quadratic problems with shared inputs or feedback: one QP of nominal size."""

import math

import numpy as np
import scipy

from drmpc._shared.types import Array, Indices
from drmpc.control.plan import Status
from drmpc.control.solvers._screening import frame
from drmpc.control.solvers.iterate import ROUND_OFF
from drmpc.control.solvers.linear.affine_map import AffineMap, Slopes
from drmpc.control.solvers.screened_qp import (
    MAX_GROWTH,
    NO_KEYS,
    PROXIMAL,
    UNBOUNDED,
    QPFailure,
    Result,
    ScreenedQP,
)
from drmpc.control.solvers.stages import Stages
from drmpc.control.solvers.task import Culprit, Solution, Task, most_to_blame

_MAX_ITERATIONS = 100


class Linear:
    def __init__(self, stages: Stages) -> None:
        self.stages, self.map = stages, AffineMap(stages)
        problem, free = stages.problem, np.full(stages.nu, np.inf)
        bounds = (-free, free) if stages.bound_rows else (problem.input_lower, problem.input_upper)
        self.inputs = np.stack([*bounds, stages.input_floor, stages.input_reach])
        self.keys = np.arange(self.map.rows.stop)

    def solve(self, task: Task, guess: Array | None) -> Solution | None:
        """The solution, or None if the problem is too ill-conditioned or not convex.

        `guess` is (m, H + 1, 1).
        """
        slopes = self.map.slopes(task.gain)
        try:
            return None if slopes.growth > MAX_GROWTH else _CondensedQp(self, task, slopes, guess).solve()
        except QPFailure:
            return None


class _CondensedQp:
    """The QP around a point z, which is also the `Rows` that the screened solver asks for."""

    count = 1

    def __init__(self, linear: Linear, task: Task, slopes: Slopes, guess: Array | None) -> None:
        stages = self.stages = task.stages
        self.linear, self.map, self.task, self.slopes = linear, linear.map, task, slopes
        self.offsets = self.map.offsets(task, slopes)
        inputs = (
            np.tile(task.last_input, stages.horizon)
            if guess is None
            else guess[stages.n :, :-1, 0].T.flatten()
        )
        if task.gain is not None:
            states = (
                np.tile(task.x, (stages.horizon - 1, 1)) if guess is None else guess[: stages.nx, 1:-1, 0].T
            )
            inputs[stages.nu :] -= (states @ task.gain.T).ravel()
        profiles = task.known.take(self.map.profiled, axis=1).ravel()
        self.z = np.concatenate([inputs, task.x, task.last_input[: stages.n - stages.nx], profiles])
        self.vector = self.offsets.vector + slopes.matrix @ self.z
        self.shift, self.v = task.step_shift().ravel(), self.z[: len(inputs)]
        self.size, self.scale, self.box = (
            np.empty(stages.nu),
            np.empty(len(stages.names)),
            np.empty((3, len(inputs))),
        )
        self._measure()

    def _measure(self) -> None:
        rows, state = self.vector[self.map.rows], self.z[len(self.v) : len(self.v) + self.stages.n]
        if (
            not frame(
                rows, state, self.v, self.map.matrices[1], self.linear.inputs, self.size, self.scale, self.box
            )
            < UNBOUNDED
        ):
            raise QPFailure
        self.present = rows + self.shift

    def worst(self, d: Array) -> tuple[Array, Indices]:
        self.change = self.slopes.by_decision @ d
        return self.present + self.change[self.map.rows], self.linear.keys

    def gather(self, keys: Indices) -> tuple[Array, Array]:
        return self.slopes.by_decision.take(keys, axis=0), self.present[keys]

    def _step(self, keys: Indices) -> Result:
        (lower, upper, unit), first = self.box, self.map.gradient.start
        hessian, gradient = (
            self.slopes.by_decision[first : first + len(unit)],
            self.vector[first : first + len(unit)],
        )
        if not self.slopes.definite:
            proximal = (PROXIMAL * np.abs(gradient * unit).max() or 1.0) / unit**2
            hessian = hessian + np.diag(proximal + 1e-13 * hessian.diagonal())
            if scipy.linalg.lapack.dpotrf(hessian, lower=True)[1]:
                raise QPFailure
        program = ScreenedQP(self, lower, upper, unit, (self.present, self.linear.keys), keys)
        result = program.solve(hessian, gradient) or program.least_violation(1e-6)
        self.v += result.d
        self.vector += self.change
        self._measure()
        return result

    def solve(self) -> Solution:
        """One QP is enough unless it has proximal terms, which vanish as the steps are repeated."""
        budget, keys = self.task.budget, NO_KEYS
        for turn in range(_MAX_ITERATIONS):
            if turn:  # A long first step leaves round-off in what was updated.
                self.vector = self.offsets.vector + self.slopes.matrix @ self.z
                self._measure()
            before = self.size.tolist()
            result = self._step(keys)
            budget.used += 1
            keys = result.keys
            # Inputs that end far smaller than they began, or began with no scale at all, lack digits.
            scaled = turn or all(
                0 < old < 1e3 * new for old, new in zip(before, self.size.tolist(), strict=True)
            )
            if self.slopes.definite and scaled and not result.softened and not result.slack:
                return self._solution(Status.SOLVED, result)
            moved = (np.abs(result.d).reshape(-1, self.stages.nu) / (self.size + 1e-300)).max()
            if result.slack:
                if moved < 0.5 or turn > 3 or not budget.allows():
                    return self._infeasible(result)
            elif moved < 1e-7 or not budget.allows():
                exact = moved < 1e-7 or (self.slopes.definite and not result.softened)
                return self._solution(Status.SOLVED if exact else Status.FEASIBLE, result)
        raise QPFailure

    def _nodes(self) -> Array:
        w = self.vector[self.map.gradient.stop :].reshape(self.stages.m, -1, 1)
        w[self.stages.n :, -1] = w[self.stages.n :, -2]
        return w

    def _infeasible(self, result: Result) -> Solution:
        keys = result.keys[self.present[result.keys] > 0]
        if not len(keys):
            raise QPFailure
        rows = keys // (self.stages.horizon + 1)
        violation, apart = self.present[keys] / self.scale[rows], self.offsets.apart[keys] / self.scale[rows]
        key = int(keys[most_to_blame(violation, apart, rows < len(self.task.backoff))])
        row, step = divmod(key, self.stages.horizon + 1)
        culprit = Culprit(row, step, int(self.offsets.scenario[key]), float(self.present[key]))
        return Solution(Status.INFEASIBLE, "qp", self._nodes(), culprit=culprit, conclusive=True)

    def _solution(self, status: Status, result: Result) -> Solution:
        stages, offsets, gradient = self.stages, self.offsets, self.map.gradient
        cost = offsets.cost + 0.5 * float(self.z @ (offsets.vector[gradient] + self.vector[gradient]))
        if len(self.present) and self.present.max() > 0:
            excess = np.maximum(self.present, 0.0).reshape(len(self.scale), -1)
            if (excess.max(axis=1) > stages.tolerances + ROUND_OFF * self.scale)[stages.hard].any():
                raise QPFailure
            cost += float(stages.penalties[~stages.hard] @ excess[~stages.hard].sum(axis=1))
        if not math.isfinite(cost):
            raise QPFailure
        solution = Solution(status, "qp", self._nodes(), cost=cost, margins=self.vector.take(stages.entries))
        if len(result.keys):
            rows = result.keys // (stages.horizon + 1)
            weights = result.multipliers * self.scale[rows] * (rows < len(self.task.backoff))
            solution.multiplier_sums = np.bincount(offsets.scenario[result.keys], weights).astype(
                float, copy=False
            )
        if status is Status.FEASIBLE:
            solution.message = "the budget ran out before the optimum"
        return solution
