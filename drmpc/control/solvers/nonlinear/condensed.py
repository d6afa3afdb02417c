"""The SQP subproblem for policies with one decision per block of steps: shared inputs, and feedback."""

import functools

import numpy as np

from drmpc._shared.types import Array, Indices
from drmpc.control.solvers._node_loops import accumulate
from drmpc.control.solvers.blocking import Blocking
from drmpc.control.solvers.dense_qp import QPFailure
from drmpc.control.solvers.iterate import Hessian, Iterate, Step
from drmpc.control.solvers.nonlinear._condensing import backward, condense, forward, row_gradients, screen
from drmpc.control.solvers.nonlinear.convexify import convexify
from drmpc.control.solvers.nonlinear.delay_shortcut import DelayShortcut
from drmpc.control.solvers.nonlinear.subproblem import largest_infeasibility
from drmpc.control.solvers.screened_qp import (
    LEAST_DAMPING,
    MAX_GROWTH,
    NO_KEYS,
    PROXIMAL,
    QPSolution,
    Rows,
    ScreenedQP,
    amplification,
)
from drmpc.control.solvers.task import Task
from drmpc.control.solvers.waking import woken_units
from drmpc.modeling.step_gains import step_gains

_SUSPECT_GROWTH = (
    1e3  # If the first input's curvature is this many times a middle one's, the plant may be unstable.
)
# An elastic step may be this many times longer than an ordinary one.
_ELASTIC_REACH = 3.0
_ELASTIC_REACH_UNBOUNDED = 1e3  # Without bounds, nothing tells how far an input may have to move.


class Condensed:
    """Proposes steps from a QP in the inputs alone. It is also the `Rows` of that QP."""

    # Of the step that is being found.
    iterate: Iterate
    scale: Array  # (row,)
    present: Array  # The rows at the iterate, with their shift and room, (row, node).
    rows_at_zero: Array  # The same once the gaps are closed, flat.
    moves: Array  # How each entry of d moves each step's inputs, (decision, H × nu).
    # Under the last d that `worst` was given.
    change: Array  # (m, node)
    rows: Array  # (row, node)

    def __init__(self, task: Task) -> None:
        stages = task.stages
        self.task = task
        self.stages = stages
        self.kinds = stages.kinds
        self.patterns = stages.patterns
        self.count = task.count
        self.blocking = Blocking.of(stages.problem)
        self.gains = np.empty((stages.horizon, stages.nu, 0))
        centring = np.empty((0, self.count))
        if task.gain is not None:
            self.gains = step_gains(task.gain, stages.horizon)
            if self.blocking.holds:
                centring = np.outer(self.blocking.is_held, task.weights)
        self._policy = (self.gains, self.blocking.of_step, centring)  # As the compiled loops take it.
        self._shortcut = DelayShortcut.of(stages) if task.gain is None else None
        self.mixture: Array | None = None  # The weights of the scenarios' costs, unless the nodes have them.
        self.last: QPSolution | None = None  # None before the first step, and after an elastic one.
        self._zero = np.zeros(self.blocking.decisions)
        self._unused_moves = np.empty(stages.horizon * stages.nu)
        self._input_of_decision = np.arange(len(self._zero)) % stages.nu

    def infeasibility(self, iterate: Iterate, scale: Array) -> tuple[float, float]:
        return largest_infeasibility(iterate, scale, is_elastic=self.last is None)

    def costate(self, iterate: Iterate, step: Step) -> Array:
        seed = iterate.row_gradient(step, iterate.values)
        self.gradient(iterate.values, seed)
        return seed

    def gradient(self, values: Array, seed: Array) -> Array:
        """The gradient by d, from the gradients at the nodes. Those in `seed` become costates."""
        gradient = np.empty(len(self._zero))
        backward(values, self.patterns.dynamics_t, *self._policy, self.count, 0, seed, gradient)
        return gradient

    def worst(self, d: Array) -> tuple[Array, Indices]:
        values = self.iterate.values
        rows, nodes = self.present.shape
        self.change = np.empty((self.stages.m, nodes))
        self.rows = np.empty((rows, nodes))
        worst = np.empty(rows * self.kinds.steps)
        keys = np.empty(len(worst), dtype=np.int64)
        forward(
            values,
            self.patterns.dynamics,
            *self._policy,
            self.iterate.point,
            d,
            self.count,
            0,
            self.change,
            self._unused_moves,
        )
        screen(values, self.patterns.rows, self.present, self.change, self.count, self.rows, worst, keys)
        return worst, keys

    def gather(self, keys: Indices) -> tuple[Array, Array]:
        values = self.iterate.values
        patterns = self.patterns
        out = np.zeros((len(keys), self.moves.shape[1]))
        row_gradients(
            values, patterns.dynamics, patterns.rows, self.gains, self.count, keys, self.stages.m, out
        )
        if self.blocking.holds:
            out = out @ self.moves.T
        return out, self.rows_at_zero[keys]

    def step(self, iterate: Iterate, hessian: Hessian, room: Array | None, damping: float) -> Step:
        return self._step(self, iterate, hessian, room, damping)

    def _step(
        self,
        rows: Rows,
        iterate: Iterate,
        hessian: Hessian,
        room: Array | None,
        damping: float,
        woken: Array | None = None,
    ) -> Step:
        """`step`, where the QP sees these `rows`, and has the `woken` units if they are given."""
        stages = self.stages
        self.iterate = iterate
        self.scale = iterate.scale[stages.n :]
        self.present = np.fmax(iterate.values[stages.rows] + iterate.shift, -np.inf)  # fmax drops NaN.
        if room is not None:
            self.present += room[:, None]
        start = rows.worst(self._zero)
        self.rows_at_zero = self.rows.ravel()
        matrix, gradient = self._condense(hessian)
        lower, upper = self._bounds()
        unit = np.maximum(iterate.size[stages.n :], stages.input_reach)[self._input_of_decision]
        if woken is not None:
            unit = woken
        likely = NO_KEYS if self.last is None else self.last.keys
        program = ScreenedQP(rows, lower, upper, unit, start, likely)
        matrix, convex_gradient = convexify(matrix, gradient, program, self.last, damping)
        result = program.solve(matrix, convex_gradient)
        if result is not None and woken is None:
            woken = woken_units(stages, program, gradient, result, PROXIMAL + damping)
            if woken is not None:
                return self._step(rows, iterate, hessian, room, damping, woken)
        self.last = result
        if result is None:
            reach = np.where(stages.input_reach > 0, _ELASTIC_REACH, _ELASTIC_REACH_UNBOUNDED)
            elastic = ScreenedQP(
                rows, lower, upper, unit * reach[self._input_of_decision], start, program.keys
            )
            result = elastic.least_violation(LEAST_DAMPING + damping)
        curvature = float(result.d @ matrix @ result.d)
        return Step(self.change, result.keys, result.multipliers, curvature, result.slack)

    def _bounds(self) -> tuple[Array, Array]:
        """The bounds of d. Under feedback the inputs' bounds are rows instead."""
        stages = self.stages
        if stages.bound_rows:
            return self._zero - np.inf, self._zero + np.inf
        inputs = self.iterate.point[stages.n : stages.m, : -self.count : self.count].T
        if self.blocking.holds:
            inputs = inputs[self.blocking.starts]
        return (stages.problem.input_lower - inputs).ravel(), (stages.problem.input_upper - inputs).ravel()

    def _condense(self, hessian: Hessian) -> tuple[Array, Array]:
        """The Hessian and the gradient by d, at the `change` that closes the gaps."""
        values = self.iterate.values
        seed = self.iterate.cost_gradient(values, self.mixture)
        accumulate(*hessian, 0, self.change, 0, seed, 0, values.shape[1])
        gradient = self.gradient(values, seed)
        matrix = self._condensed_hessian(hessian, seed)

        size = len(gradient)
        curvatures = np.abs(matrix.diagonal()).tolist()
        first = max(curvatures[: self.stages.nu])
        middle = max(curvatures[size // 2 : size // 2 + self.stages.nu])
        if first > _SUSPECT_GROWTH * middle and self._growth() > MAX_GROWTH:
            raise QPFailure("the plant is too unstable to be condensed over this horizon")
        return matrix, gradient

    def _condensed_hessian(self, hessian: Hessian, scratch: Array) -> Array:
        """It also sets `moves`."""
        values = self.iterate.values
        if self._shortcut is not None:
            self.moves = self._shortcut.moves
            return self._shortcut.condensed(values, hessian, self.count)
        size = len(self._zero)
        matrix = np.empty((size, size))
        self.moves = np.zeros((size, len(self._unused_moves)))
        plant = (values, self.patterns.dynamics, self.patterns.dynamics_t)
        condense(*plant, *self._policy, *hessian, self.count, self.change, scratch, matrix, self.moves)
        return matrix

    def _growth(self) -> float:
        """How much a deviation grows along the first scenario."""
        stages = self.stages
        entry, row, column = self.patterns.dynamics.T
        steps = np.zeros((stages.horizon, stages.n, stages.m))
        steps[:, row, column] = self.iterate.values[entry, : -self.count : self.count].T
        steps[:, :, : self.gains.shape[2]] += steps[:, :, stages.n :] @ self.blocking.on_mean(self.gains)
        return amplification(functools.reduce(np.matmul, steps[::-1, :, : stages.n]))
