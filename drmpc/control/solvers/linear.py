"""Linear plants with additive uncertainty and a quadratic cost: one QP of nominal size.

Each scenario is the mean plus a deviation that no input changes, so a row is offset by its worst scenario.
All is affine in z = (ξ₀, v), where u_k = v_k + gain x_k from step 1 on.
"""

from typing import NamedTuple

import casadi as ca
import numpy as np
from scipy.linalg.lapack import dpotrf

from drmpc._checks import Array
from drmpc.control.plan import Status
from drmpc.control.solvers.qp import MAX_GROWTH, UNBOUNDED, QPFailure, Result, ScreenedQP, amplification
from drmpc.control.solvers.stages import Stages
from drmpc.control.solvers.task import Culprit, Solution, Task
from drmpc.modeling._interpreter import PER_BOTH, PER_SAMPLE, PER_STEP, Integers
from drmpc.modeling.tape import Tape

_MAX_ITERATIONS = 100
_MAX_CONDITION = 1e12
_NO_KEYS = np.empty(0, dtype=np.int64)


class _Condensed(NamedTuple):
    key: bytes
    nodes: Array  # (m × (H + 1), z): the change of every node's w
    rows: Array  # (row × (H + 1), z)
    hessian: Array  # (z, z)
    decision_rows: Array
    reach: Array  # (row, m): the sizes of the rows' slopes
    definite: bool
    growth: float


class _Offsets(NamedTuple):
    """The scenarios at z = 0."""

    key: tuple
    nodes: Array  # The mean w.
    rows: Array  # The worst scenario's value, and its index.
    scenario: Integers
    gradient: Array
    cost: float


class Linear:
    """Keeps the condensed matrices and the scenarios' offsets for as long as what they depend on stays the
    same.
    """

    def __init__(self, stages: Stages) -> None:
        self.stages = stages
        self._condensed: _Condensed | None = None
        self._offsets: _Offsets | None = None
        program, w, data, following, rows, costs = stages.expressions()
        gain, state = ca.SX.sym("gain", stages.nu, stages.nx), w[: stages.n]
        outputs = ca.vertcat(following, w, rows, *(ca.vertcat(cost, ca.gradient(cost, w)) for cost in costs))
        closed = ca.substitute(
            outputs, w[stages.n :], gain @ w[: stages.nx] if stages.bound_rows else ca.SX.zeros(stages.nu)
        )
        self._tape = Tape([state, ca.vec(gain), data], closed, program)
        kinds = (PER_SAMPLE, PER_STEP, PER_BOTH)
        self._sources = np.array(
            [(k, i) for k, size in zip(kinds, self._tape.sizes, strict=True) for i in range(size)]
        )

    def _condense(self, gain: Array | None) -> _Condensed:
        key, known, stages = b"" if gain is None else gain.tobytes(), self._condensed, self.stages
        if known is not None and known.key == key:
            return known
        assert stages.matrices is not None
        dynamics, slopes, stage, terminal = stages.matrices
        n, nu, horizon = stages.n, stages.nu, stages.horizon
        nodes = np.zeros((horizon + 1, stages.m, n + horizon * nu))
        nodes[0, :n, :n] = np.eye(n)
        for step in range(horizon):
            nodes[step, n:, n + step * nu : n + (step + 1) * nu] = np.eye(nu)
            if step and gain is not None:
                nodes[step, n:] += gain @ nodes[step, : stages.nx]
            nodes[step + 1, :n] = dynamics @ nodes[step]
        size, growth = nodes.shape[2], amplification(nodes[-1, :n, :n])
        weighted = np.concatenate([stage @ nodes[:-1], terminal @ nodes[-1:]])
        hessian = nodes.reshape(-1, size).T @ weighted.reshape(-1, size)
        rows = (slopes @ nodes).transpose(1, 0, 2).reshape(-1, size)
        factor, failed = dpotrf(hessian[n:, n:], lower=True)
        definite = not failed and (factor.diagonal() ** 2 * _MAX_CONDITION > hessian.diagonal()[n:]).all()
        flat = nodes.transpose(1, 0, 2).reshape(-1, size)
        self._condensed = known = _Condensed(
            key, flat, rows, hessian, rows[:, n:].copy(), np.abs(slopes), bool(definite), growth
        )
        return known

    def _simulate(self, task: Task, condensed: _Condensed) -> _Offsets:
        key, known, stages = (
            (task.draws, task.known.tobytes(), condensed.key, task.discarded),
            self._offsets,
            self.stages,
        )
        if known is not None and known.key == key:
            return known
        m, steps, rows = stages.m, stages.horizon + 1, len(stages.names)
        gains, first = np.zeros((steps, stages.nu * stages.nx)), np.zeros((stages.n, task.count))
        if task.gain is not None:
            gains[1:] = task.gain.ravel(order="F")
        first[: stages.nx] = task.draws.initial_state
        out = np.empty((self._tape.size - stages.n, steps, task.count))
        self._tape.scan(
            self._sources, gains, first, task.node_data.transpose(1, 0, 2).copy(), out, carried=stages.n
        )
        values, costs = out[m : m + rows], out[m + rows :].sum(axis=2)
        values[: len(task.backoff), :, list(task.discarded)] = -np.inf
        costs[: m + 1, -1] = costs[m + 1 :, -1]
        mean, gradient = (out[:m] @ task.weights).ravel(), costs[1 : m + 1].ravel() @ condensed.nodes
        worst = values.max(axis=2).ravel(), values.argmax(axis=2).ravel()
        self._offsets = known = _Offsets(key, mean, *worst, gradient, float(costs[0].sum()))
        return known

    def solve(self, task: Task, guess: Array | None) -> Solution | None:
        """The solution, or None if the problem is too ill-conditioned or not convex.

        `guess` is (m, H + 1, 1).
        """
        condensed = self._condense(task.gain)
        if condensed.growth > MAX_GROWTH:
            return None
        try:
            return _Program(task, condensed, self._simulate(task, condensed), guess).solve()
        except QPFailure:
            return None


class _Program:
    """The QP around a point z, which is also the `Rows` that the screened solver asks for."""

    count = 1

    def __init__(self, task: Task, condensed: _Condensed, offsets: _Offsets, guess: Array | None) -> None:
        stages = self.stages = task.stages
        self.task, self.condensed, self.offsets = task, condensed, offsets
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
        self.z = np.concatenate([task.x, task.last_input[: stages.n - stages.nx], inputs])
        self.shift, self.keys = task.step_shift().ravel(), np.arange(len(offsets.rows))
        self.input = np.arange(len(inputs)) % stages.nu

    def worst(self, d: Array) -> tuple[Array, Integers]:
        return self.present + self.condensed.decision_rows @ d, self.keys

    def gather(self, keys: Integers) -> tuple[Array, Array]:
        return self.condensed.decision_rows[keys], self.present[keys]

    def _sizes(self) -> Array:
        stages = self.stages
        return np.maximum(np.abs(self.z[stages.n :]).reshape(-1, stages.nu).max(axis=0), stages.input_floor)

    def _step(self, keys: Integers) -> Result:
        stages, problem, condensed, n = self.stages, self.stages.problem, self.condensed, self.stages.n
        v, values = self.z[n:], self.offsets.rows + condensed.rows @ self.z
        self.present = values + self.shift
        size = self._sizes()
        unit = np.where(size > 0, np.maximum(size, stages.input_reach), 1.0)[self.input]
        self.scale = np.abs(values).reshape(-1, stages.horizon + 1).max(
            axis=1
        ) + condensed.reach @ np.concatenate([np.abs(self.z[:n]), size])
        self.scale[self.scale == 0] = 1.0
        lower, upper = problem.input_lower[self.input] - v, problem.input_upper[self.input] - v
        if self.task.gain is not None:
            lower[:], upper[:] = -np.inf, np.inf
        hessian, gradient = (
            condensed.hessian[n:, n:],
            self.offsets.gradient[n:] + condensed.hessian[n:] @ self.z,
        )
        if not np.isfinite(gradient.sum() + self.scale.sum()) or size.max() > UNBOUNDED:
            raise QPFailure
        if not condensed.definite:
            hessian = hessian + np.diag(
                (1e-7 * np.abs(gradient * unit).max() or 1.0) / unit**2 + 1e-13 * hessian.diagonal()
            )
            if dpotrf(hessian, lower=True)[1]:
                raise QPFailure
        program = ScreenedQP(self, lower, upper, unit, (self.present, self.keys), keys)
        return program.solve(hessian, gradient) or program.least_violation(1e-6)

    def solve(self) -> Solution:
        """One QP is enough unless it has proximal terms, which vanish as the steps are repeated."""
        stages, budget, keys = self.stages, self.task.budget, _NO_KEYS
        known_units = self._sizes().all()
        for turn in range(_MAX_ITERATIONS):
            result = self._step(keys)
            budget.used += 1
            self.z[stages.n :] += result.d
            keys, size = result.keys, np.abs(result.d / (self._sizes() + 1e-300)[self.input]).max()
            scaled = turn or (known_units and size < 1e3)  # Else the units were a guess.
            if result.slack:
                if size < 0.5 or turn > 3 or not budget.allows():
                    return self._solution(Status.INFEASIBLE, result)
            elif size < 1e-7 or (self.condensed.definite and not result.softened and scaled):
                return self._solution(Status.SOLVED, result)
            elif not budget.allows():
                return self._solution(Status.FEASIBLE, result)
        raise QPFailure

    def _solution(self, status: Status, result: Result) -> Solution:
        stages, offsets, condensed, z = self.stages, self.offsets, self.condensed, self.z
        steps = stages.horizon + 1
        w = (offsets.nodes + condensed.nodes @ z).reshape(stages.m, steps, 1)
        w[stages.n :, -1] = w[stages.n :, -2]
        values = offsets.rows + condensed.rows @ z
        excess, rows = (values + self.shift).reshape(-1, steps), result.keys // steps
        weight = result.multipliers * self.scale[rows]
        if status is Status.INFEASIBLE:
            key = int(result.keys[(weight + (weight > 0) * (rows < len(self.task.backoff))).argmax()])
            culprit = Culprit(*divmod(key, steps), int(offsets.scenario[key]), float(excess.ravel()[key]))
            return Solution(status, "qp", w, culprit=culprit, conclusive=True)
        worst = excess.max(axis=1, initial=0.0)
        if not (worst <= stages.tolerances + 1e-9 * self.scale)[stages.hard].all():
            raise QPFailure
        cost = offsets.cost + z @ (offsets.gradient + 0.5 * (condensed.hessian @ z))
        if stages.any_soft:
            cost += stages.penalties[~stages.hard] @ np.maximum(excess[~stages.hard], 0.0).sum(axis=1)
        pressure = np.bincount(
            offsets.scenario[result.keys], weight * (rows < len(self.task.backoff)), self.task.count
        )
        message = "" if status is Status.SOLVED else "the budget ran out before the optimum"
        margins = values.reshape(-1, steps)[stages.entries]
        return Solution(
            status,
            "qp",
            w,
            cost=float(cost),
            margins=margins,
            pressure=pressure.astype(float),
            message=message,
        )
