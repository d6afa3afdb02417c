"""Linear-quadratic problems with shared inputs or feedback: one QP of nominal size."""

import math

import numpy as np
import scipy

from drmpc._shared.types import Array, Indices
from drmpc.control.plan import Status
from drmpc.control.solvers.budget import RAN_OUT, Budget
from drmpc.control.solvers.dense_qp import QPFailure
from drmpc.control.solvers.iterate import ROUND_OFF
from drmpc.control.solvers.linear._scales import fill_scales
from drmpc.control.solvers.linear.affine_map import AffineMap
from drmpc.control.solvers.protocol import Start, Structure
from drmpc.control.solvers.screened_qp import (
    DIAGONAL_ROUND_OFF,
    FLAT,
    LEAST_DAMPING,
    MAX_GROWTH,
    NO_KEYS,
    NO_ROOM,
    PROXIMAL,
    TINY,
    UNBOUNDED,
    QPSolution,
    ScreenedQP,
)
from drmpc.control.solvers.solution import NO_MULTIPLIERS, Culprit, Solution, most_to_blame, step_multipliers
from drmpc.control.solvers.task import Task
from drmpc.control.solvers.waking import woken_units

_NAME = "qp"
_MAX_ITERATIONS = 100
_MAX_SHRINKING = 1e3  # Inputs that end this much smaller than they began lack digits.
_STEP_TOLERANCE = 1e-7  # Relative to the inputs' size.
# The least violation has been found once a step moves the inputs by less than this share, or after so many steps.
_SETTLED = 0.5
_MAX_ELASTIC_STEPS = 5
# A nearly linear cost has its free minimiser so far away that round-off closes a narrow band. This brings it near.
_STIFFENING = 1e5


class LinearSolver:
    """It fails on a problem that is too ill-conditioned or not convex, and so is only ever tried first."""

    @staticmethod
    def refusal(structure: Structure) -> str | None:
        if structure.policy.has_recourse or structure.has_mixtures:
            return "it takes neither recourse nor a robust program"
        if not structure.stages.is_linear_quadratic:
            return "it takes only linear plants with additive uncertainty and a quadratic cost"
        return None

    def __init__(self, structure: Structure) -> None:
        self.map = AffineMap(structure.stages)
        self.keys = np.arange(self.map.rows.stop)

    def solve(self, task: Task, start: Start, budget: Budget) -> Solution:
        try:
            return _CondensedQP(self, task, start.w).solve(budget)
        except QPFailure as failure:
            return Solution(Status.FAILED, _NAME, task.constant_guess(task.last_input), message=str(failure))


class _CondensedQP:
    """The QP around a point z of the affine map. It is also the `Rows` that the screened solver asks for."""

    count = 1
    change: Array  # Of `vector`, under the last d that `worst` was given.
    present: Array  # The rows at z, with their shift.

    def __init__(self, solver: LinearSolver, task: Task, guess: Array | None) -> None:
        stages = task.stages
        self.solver = solver
        self.stages = stages
        self.kinds = stages.kinds
        self.map = solver.map
        self.slopes = self.map.slopes(task.gain)
        if self.slopes.growth > MAX_GROWTH:
            raise QPFailure("the plant is too unstable to be condensed over this horizon")
        self.offsets = self.map.offsets(task, self.slopes)
        self.shift = task.step_shift().ravel()

        decisions = self.map.decisions
        previous_input = task.last_input[: stages.n - stages.nx]
        profiles = task.known.take(self.map.profiled, axis=1).ravel()
        self.z = np.concatenate([self._decision(task, guess), task.x, previous_input, profiles])
        self.v = self.z[:decisions]
        self.state = self.z[decisions : decisions + stages.n]
        self.size = np.empty(stages.nu)
        self.scale = np.empty(len(stages.names))
        self.box = np.empty((3, decisions))
        self._evaluate()
        if guess is None:
            self._scale_rows_at_rest()

    def _decision(self, task: Task, guess: Array | None) -> Array:
        """The v of a guess, or of holding the last input."""
        stages = self.stages
        starts = self.map.blocking.starts
        if guess is None:
            v = np.tile(task.last_input, (len(starts), 1))
            states = task.x
        else:
            nodes = guess[:, :, 0].T.take(starts, axis=0)
            v = nodes[:, stages.n :]
            states = nodes[:, : stages.nx]
        if self.slopes.on_mean is not None:
            v = v - (self.slopes.on_mean @ states[..., None])[:, :, 0]
        return v.ravel()

    def _scale_rows_at_rest(self) -> None:
        """A row that is 0 throughout has the scale 1, which is too coarse if the inputs move it far less."""
        shape = self.stages.penalties.shape
        is_at_rest = ~self.vector[self.map.rows].reshape(shape).any(axis=1)
        moves = (np.abs(self.slopes.by_decision[self.map.rows]) @ self.box[2]).reshape(shape).max(axis=1)
        np.minimum(self.scale, moves, out=self.scale, where=is_at_rest & (moves > 0))

    def worst(self, d: Array) -> tuple[Array, Indices]:
        self.change = self.slopes.by_decision @ d
        return self.present + self.change[self.map.rows], self.solver.keys

    def gather(self, keys: Indices) -> tuple[Array, Array]:
        return self.slopes.by_decision.take(keys, axis=0), self.present[keys]

    def solve(self, budget: Budget) -> Solution:
        """One QP is enough unless it has proximal terms, which vanish as the steps are repeated."""
        keys = NO_KEYS
        penalty = math.inf
        for turn in range(1, _MAX_ITERATIONS + 1):
            before = self.size.tolist()
            result = self._step(keys)
            budget.used += 1
            is_exact = self.slopes.definite and not result.softened
            if is_exact and not result.slack and (turn > 1 or self._kept_scale(before)):
                return self._solution(Status.SOLVED, result)
            moved = (np.abs(result.d).reshape(-1, self.stages.nu) / (self.size + TINY)).max()
            is_flat = False
            if not self.stages.has_cost and not result.slack:
                penalty_before = penalty
                penalty = self._penalty()
                is_flat = penalty >= (1 - FLAT) * penalty_before
            if result.slack:
                if moved < _SETTLED or turn >= _MAX_ELASTIC_STEPS or not budget.allows():
                    return self._infeasible(result)
            elif moved < _STEP_TOLERANCE or is_flat:
                return self._solution(Status.SOLVED, result)
            elif not budget.allows():
                if is_exact:
                    return self._solution(Status.SOLVED, result)
                return self._solution(Status.FEASIBLE, result)._replace(message=RAN_OUT)
            keys = result.keys
            self._evaluate()  # A long step leaves round-off in what was updated.
        raise QPFailure(f"no convergence in {_MAX_ITERATIONS} iterations")

    def _evaluate(self) -> None:
        self.vector = self.offsets.vector + self.slopes.matrix @ self.z
        self._measure()

    def _measure(self) -> None:
        rows = self.vector[self.map.rows]
        slopes = self.map.matrices.rows
        total = fill_scales(
            rows, self.state, self.v, slopes, self.stages.input_scales, self.size, self.scale, self.box
        )
        if not total < UNBOUNDED:
            raise QPFailure("the inputs or the rows are not finite")
        self.present = rows + self.shift

    def _kept_scale(self, before: list[float]) -> bool:
        """Whether the inputs' sizes before the step were fit to measure its result."""
        sizes = zip(before, self.size.tolist(), strict=True)
        return all(0 < old < _MAX_SHRINKING * new for old, new in sizes)

    def _step(self, keys: Indices) -> QPSolution:
        lower = self.box[0]
        upper = self.box[1]
        unit = self.box[2]
        hessian = self.slopes.by_decision[self.map.decision_gradient]
        gradient = self.vector[self.map.decision_gradient]
        if not self.slopes.definite:
            proximal = (PROXIMAL * np.abs(gradient * unit).max() or 1.0) / unit**2
            hessian = hessian + np.diag(proximal + DIAGONAL_ROUND_OFF * hessian.diagonal())
            if scipy.linalg.lapack.dpotrf(hessian, lower=True)[1]:
                raise QPFailure("the cost is not convex")
        program = ScreenedQP(self, lower, upper, unit, (self.present, self.solver.keys), keys)
        result = program.solve(hessian, gradient)
        if result is None and not self.slopes.definite:
            result = program.solve(hessian + np.diag(_STIFFENING * proximal), gradient)
        if result is not None and not self.slopes.definite:
            woken = woken_units(self.stages, program, gradient, result, PROXIMAL)
            if woken is not None:
                unit[:] = woken
                return self._step(keys)
        if result is None:
            result = program.least_violation(LEAST_DAMPING)
        self.v += result.d
        self.vector += self.change
        self._measure()
        return result

    def _nodes(self) -> Array:
        """The scenarios' mean w, (m, H + 1, 1)."""
        w = self.vector[self.map.gradient.stop :].reshape(self.stages.m, -1, 1)
        w[self.stages.n :, -1] = w[self.stages.n :, -2]
        return w

    def _infeasible(self, result: QPSolution) -> Solution:
        keys = result.keys[self.present[result.keys] > 0]
        if not len(keys) or not self._violates(self._excess()):
            raise QPFailure(NO_ROOM)
        rows = keys // self.kinds.steps
        violation = self.present[keys] / self.scale[rows]
        apart = self.offsets.apart[keys] / self.scale[rows]
        key = int(keys[most_to_blame(violation, apart, rows < self.stages.own_rows)])
        row, step = divmod(key, self.kinds.steps)
        culprit = Culprit(row, step, int(self.offsets.scenario[key]), float(self.present[key]))
        return Solution(Status.INFEASIBLE, _NAME, self._nodes(), culprit=culprit, conclusive=True)

    def _solution(self, status: Status, result: QPSolution) -> Solution:
        # A quadratic rises by the mean of its gradients at both ends, times the distance.
        gradients = self.offsets.vector[self.map.gradient] + self.vector[self.map.gradient]
        cost = self.offsets.cost + 0.5 * float(self.z @ gradients)
        if np.count_nonzero(self.present > 0):  # On so few rows this is quicker than `max` or `any`.
            cost += self._penalty()
        if not math.isfinite(cost):
            raise QPFailure("the cost is not finite")
        margins = self.vector.take(self.stages.entries)
        sums = self._multiplier_sums(result)
        multipliers = step_multipliers(self.stages, result.keys, result.multipliers)
        return Solution(status, _NAME, self._nodes(), 1, cost, margins, sums, multipliers=multipliers)

    def _excess(self) -> Array:
        return np.maximum(self.present, 0.0).reshape(self.stages.penalties.shape)

    def _violates(self, excess: Array) -> bool:
        """Whether a hard row is exceeded by more than round-off."""
        is_violated = excess.max(axis=1) > self.stages.tolerances + ROUND_OFF * self.scale
        return bool(is_violated[self.stages.hard].any())

    def _penalty(self) -> float:
        """What the soft rows cost. The hard ones are checked on the way."""
        stages = self.stages
        excess = self._excess()
        if self._violates(excess):
            raise QPFailure("the QP's solution violates a row")
        return float(np.vdot(stages.penalties[~stages.hard], excess[~stages.hard]))

    def _multiplier_sums(self, result: QPSolution) -> Array:
        if not len(result.keys):
            return NO_MULTIPLIERS
        rows = result.keys // self.kinds.steps
        scaled = result.multipliers * self.scale[rows] * (rows < self.stages.own_rows)
        return np.bincount(self.offsets.scenario[result.keys], scaled).astype(float, copy=False)
