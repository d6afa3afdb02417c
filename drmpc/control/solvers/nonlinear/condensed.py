"""The SQP subproblem for policies with one decision per step: shared inputs, and feedback."""

import functools

import numpy as np
import scipy

from drmpc._shared.types import Array, Indices
from drmpc.control.solvers._node_loops import accumulate
from drmpc.control.solvers.iterate import Hessian, Iterate, Step
from drmpc.control.solvers.nonlinear import _condensing as kernels
from drmpc.control.solvers.screened_qp import (
    MAX_GROWTH,
    NO_KEYS,
    PROXIMAL,
    QPFailure,
    Result,
    Rows,
    ScreenedQP,
    amplification,
)
from drmpc.control.solvers.task import Task


class Condensed:
    """Proposes steps from a QP in the inputs alone."""

    def __init__(self, task: Task) -> None:
        self.task, self.stages, self.count = task, task.stages, task.count
        stages = task.stages
        self.gain = np.empty((stages.nu, 0)) if task.gain is None else task.gain
        self.patterns = stages.patterns
        self.screened: Rows = self
        self.mixture: Array | None = None
        self.last: Result | None = None
        self._input = np.arange(stages.horizon * stages.nu) % stages.nu
        self._zero = np.zeros(len(self._input))

    def infeasibility(self, iterate: Iterate, scale: Array) -> tuple[float, float]:
        """The largest relative gap and violation, which is the norm that an elastic step reduces."""
        n, relative = self.stages.n, iterate.largest / scale
        if self.last is None and self.stages.bound_rows:  # The step is elastic.
            relative[n:] /= self.stages.softness
        return max(relative[:n].tolist()), max(relative[n:].tolist(), default=0.0)

    def costate(self, iterate: Iterate, step: Step) -> Array:
        seed = iterate.row_gradient(step, iterate.values)
        kernels.backward(
            iterate.values, self.patterns.dynamics_t, self.gain, self.count, 0, seed, self._zero.copy()
        )
        return seed

    def worst(self, d: Array) -> tuple[Array, Indices]:
        iterate, groups = self.iterate, len(self.present) * (self.stages.horizon + 1)
        self.change, self.rows = (
            np.empty((self.stages.m, self.present.shape[1])),
            np.empty(self.present.shape),
        )
        worst, keys = np.empty(groups), np.empty(groups, dtype=np.int64)
        kernels.forward(
            iterate.values, self.patterns.dynamics, self.gain, iterate.point, d, self.count, 0, self.change
        )
        kernels.screen(
            iterate.values, self.patterns.rows, self.present, self.change, self.count, self.rows, worst, keys
        )
        return worst, keys

    def gather(self, keys: Indices) -> tuple[Array, Array]:
        gradients, patterns = np.zeros((len(keys), len(self._zero))), self.patterns
        kernels.row_gradients(
            self.iterate.values,
            patterns.dynamics,
            patterns.rows,
            self.gain,
            self.count,
            keys,
            self.stages.m,
            gradients,
        )
        return gradients, self.rows_at_zero[keys]

    def step(self, iterate: Iterate, hessian: Hessian, room: Array | None, damping: float) -> Step:
        """The QP's step, with rows tightened by `room` (row,), or else the one that violates them least."""
        stages, problem = self.stages, self.stages.problem
        self.iterate, self.scale = iterate, iterate.scale[stages.n :]
        self.present = np.fmax(iterate.values[stages.rows] + iterate.shift, -np.inf)
        if room is not None:
            self.present += room[:, None]
        start = self.screened.worst(self._zero)
        self.rows_at_zero = self.rows.ravel()
        matrix, gradient = self._condense(hessian)
        if self.task.gain is None:
            inputs = iterate.point[stages.n : stages.m, : -self.count : self.count].T
            lower, upper = (problem.input_lower - inputs).ravel(), (problem.input_upper - inputs).ravel()
        else:
            lower, upper = self._zero - np.inf, self._zero + np.inf
        unit = np.maximum(iterate.size[stages.n :], stages.input_reach)[self._input]
        keys = NO_KEYS if self.last is None else self.last.keys
        program = ScreenedQP(self.screened, lower, upper, unit, start, keys)
        matrix, gradient = self._convexify(matrix, gradient, program, damping)
        result = self.last = program.solve(matrix, gradient)
        if result is None:
            unit = unit * np.where(stages.input_reach > 0, 3.0, 1e3)[self._input]
            result = ScreenedQP(self.screened, lower, upper, unit, start, program.keys).least_violation(
                1e-6 + damping
            )
        return Step(
            self.change, result.keys, result.multipliers, float(result.d @ matrix @ result.d), result.slack
        )

    def _condense(self, hessian: Hessian) -> tuple[Array, Array]:
        values, patterns, size = self.iterate.values, self.patterns, len(self._zero)
        matrix, gradient, seed = (
            np.empty((size, size)),
            np.empty(size),
            self.iterate.cost_gradient(values, self.mixture),
        )
        accumulate(*hessian, 0, self.change, 0, seed, 0, values.shape[1])
        kernels.backward(values, patterns.dynamics_t, self.gain, self.count, 0, seed, gradient)
        kernels.condense(
            values,
            patterns.dynamics,
            patterns.dynamics_t,
            self.gain,
            *hessian,
            self.count,
            self.change,
            seed,
            matrix,
        )
        first, last = matrix.diagonal()[: self.stages.nu], matrix.diagonal()[size // 2 :][: self.stages.nu]
        if np.abs(first).max() > 1e3 * np.abs(last).max() and self._growth() > MAX_GROWTH:
            raise QPFailure("the plant is too unstable to be condensed over this horizon")
        return matrix, gradient

    def _growth(self) -> float:
        """How much a deviation grows along the first scenario."""
        stages, (entry, row, column) = self.stages, self.patterns.dynamics.T
        steps = np.zeros((stages.horizon, stages.n, stages.m))
        steps[:, row, column] = self.iterate.values[entry, : -self.count : self.count].T
        steps[1:, :, : self.gain.shape[1]] += steps[1:, :, stages.n :] @ self.gain
        return amplification(functools.reduce(np.matmul, steps[::-1, :, : stages.n]))

    def _convexify(
        self, matrix: Array, gradient: Array, program: ScreenedQP, damping: float
    ) -> tuple[Array, Array]:
        """A positive definite Hessian that, where it can, gives the same step on the last active set."""
        unit, diagonal = program.unit, matrix.ravel()[:: len(matrix) + 1]
        pull = float(np.abs(gradient * unit).max())
        if not np.isfinite(pull + diagonal.sum()):
            raise QPFailure("the derivatives are not finite")
        floor = PROXIMAL * pull or 1e-12 * np.abs(diagonal * unit**2).max() or 1.0
        diagonal += (floor + damping * pull) / unit**2 + 1e-13 * np.abs(diagonal)
        if not scipy.linalg.lapack.dpotrf(matrix, lower=True)[1]:
            return matrix, gradient
        units = unit * unit[:, None]
        matrix, gradient = matrix * units, gradient * unit
        if self.last is not None:
            # Penalising the distance from the active rows adds curvature only where they block the step
            # anyway.
            active, pinned = (
                np.isin(program.keys, self.last.keys),
                np.flatnonzero(self.last.bound_multipliers),
            )
            active &= self.screened.stages.group_hard[program.keys // self.screened.count]
            normals = np.concatenate([program.matrix[active], np.eye(len(unit))[pinned]])
            ends = np.where(self.last.bound_multipliers > 0, program.upper, program.lower)[pinned]
            lengths = np.linalg.norm(normals, axis=1) + 1e-300
            normals, targets = (
                normals / lengths[:, None],
                np.concatenate([program.bound[active], ends]) / lengths,
            )
            blocked, lowest = normals.T @ normals, -np.linalg.eigvalsh(matrix)[0]
            for weight in lowest * np.array([2.0, 20.0, 200.0]):
                if not scipy.linalg.lapack.dpotrf(matrix + weight * blocked, lower=True)[1]:
                    return (matrix + 2 * weight * blocked) / units, (
                        gradient - 2 * weight * targets @ normals
                    ) / unit
        spectrum, vectors = np.linalg.eigh(matrix)
        spectrum = np.maximum(np.abs(spectrum), max(floor, 1e-10 * np.abs(spectrum).max()))
        return (vectors * spectrum) @ vectors.T / units, gradient / unit
