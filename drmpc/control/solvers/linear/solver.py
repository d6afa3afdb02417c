"""Linear-quadratic problems with shared inputs or feedback: one QP of nominal size."""

import math

import numpy as np

from drmpc._shared.per_thread import PerThread
from drmpc._shared.structs import bound
from drmpc._shared.types import Array, Indices
from drmpc.control.plan import Status
from drmpc.control.solvers.budget import RAN_OUT, Budget
from drmpc.control.solvers.compiled import affine
from drmpc.control.solvers.compiled.affine import AffineQP
from drmpc.control.solvers.compiled.outcomes import CAUSES, NO_ROOM, PROPOSED, TOO_UNSTABLE, QPFailure
from drmpc.control.solvers.compiled.screened import ScreenedQP
from drmpc.control.solvers.compiled.tolerances import (
    FLAT,
    MAX_GROWTH,
    ROUND_OFF,
    TINY,
    UNBOUNDED,
)
from drmpc.control.solvers.linear._scales import fill_scales
from drmpc.control.solvers.linear.affine_map import AffineMap, Slopes
from drmpc.control.solvers.protocol import Start, Structure
from drmpc.control.solvers.solution import (
    NO_MULTIPLIERS,
    Culprit,
    Solution,
    most_to_blame,
    step_multipliers,
)
from drmpc.control.solvers.stages import Stages
from drmpc.control.solvers.task import Task

_NAME = "qp"
_MAX_ITERATIONS = 100
_MAX_SHRINKING = 1e3  # Inputs that end this much smaller than they began lack digits.
_STEP_TOLERANCE = 1e-7  # Relative to the inputs' size.
# The least violation has been found once a step moves the inputs by less than this share, or after so many steps.
_SETTLED = 0.5
_MAX_ELASTIC_STEPS = 5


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
        self._qps = PerThread[AffineQP]()

    def solve(self, task: Task, start: Start, budget: Budget) -> Solution:
        try:
            return _CondensedQP(self, task, start.w).solve(budget)
        except QPFailure as failure:
            return Solution(Status.FAILED, _NAME, task.constant_guess(), message=str(failure))

    def compiled_qp(self, stages: Stages, slopes: Slopes) -> AffineQP:
        """This thread's, with no active rows yet. It keeps the Hessian's factor while the `slopes` stay."""
        program = self._qps.kept.get(None) or self._qps.keep(None, _new_qp(stages, self.map.decisions))
        if program._hessian_of is not slopes:
            program.slopes = slopes.by_decision[self.map.rows]
            program.hessian = slopes.by_decision[self.map.decision_gradient]
            program.is_definite = slopes.definite
            program.has_factor = False
            program._hessian_of = slopes
        qp = program.qp
        if qp.penalties is not stages.flat_penalties:
            qp.penalties = stages.flat_penalties
        qp.actives = 0
        return program


def _new_qp(stages: Stages, decisions: int) -> AffineQP:
    qp = ScreenedQP(decisions, *stages.shift.shape)
    program = AffineQP(qp=qp, present=np.zeros(stages.shift.size), _hessian_of=None)
    qp.members = 1
    qp.penalties = stages.flat_penalties
    qp.tolerances = stages.tolerances
    qp.softness = stages.softness
    qp.worst = bound(affine.fill_worst, program)
    qp.gather = bound(affine.gather, program)
    return program


class _CondensedQP:
    """The QP around a point z of the affine map."""

    def __init__(self, solver: LinearSolver, task: Task, guess: Array | None) -> None:
        stages = task.stages
        self.stages = stages
        self.steps = stages.horizon + 1
        self.map = solver.map
        self.slopes = self.map.slopes(task.gain)
        if self.slopes.growth > MAX_GROWTH:
            raise QPFailure(CAUSES[TOO_UNSTABLE])
        self.program = solver.compiled_qp(stages, self.slopes)
        self.qp = self.program.qp
        self.present = self.program.present  # The rows at z, with their shift.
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

    def solve(self, budget: Budget) -> Solution:
        """One QP is enough unless it has proximal terms, which vanish as the steps are repeated."""
        qp = self.qp
        penalty = math.inf
        for turn in range(1, _MAX_ITERATIONS + 1):
            before = self.size.tolist()
            d = self._step()
            budget.used += 1
            is_exact = self.slopes.definite and not qp.softened
            if is_exact and not qp.remaining and (turn > 1 or self._kept_scale(before)):
                return self._solution(Status.SOLVED)
            moved = (np.abs(d).reshape(-1, self.stages.nu) / (self.size + TINY)).max()
            is_flat = False
            if not self.stages.has_cost and not qp.remaining:
                penalty_before = penalty
                penalty = self._penalty()
                is_flat = penalty >= (1 - FLAT) * penalty_before
            if qp.remaining:
                if moved < _SETTLED or turn >= _MAX_ELASTIC_STEPS or not budget.allows():
                    return self._infeasible()
            elif moved < _STEP_TOLERANCE or is_flat:
                return self._solution(Status.SOLVED)
            elif not budget.allows():
                if is_exact:
                    return self._solution(Status.SOLVED)
                return self._solution(Status.FEASIBLE)._replace(message=RAN_OUT)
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
        np.add(rows, self.shift, out=self.present)

    def _kept_scale(self, before: list[float]) -> bool:
        """Whether the inputs' sizes before the step were fit to measure its result."""
        sizes = zip(before, self.size.tolist(), strict=True)
        return all(0 < old < _MAX_SHRINKING * new for old, new in sizes)

    def _step(self) -> Array:
        """Move z by the QP's solution, which is returned."""
        gradient = self.vector[self.map.decision_gradient]
        outcome = affine.step(self.program, gradient, self.box, self.scale, self.stages.input_floor)
        if outcome != PROPOSED:
            raise QPFailure(CAUSES[outcome])
        d = self.qp.d[: len(gradient)]
        self.v += d
        self.vector += self.slopes.by_decision @ d
        self._measure()
        return d

    def _nodes(self) -> Array:
        """The scenarios' mean w, (m, H + 1, 1)."""
        w = self.vector[self.map.gradient.stop :].reshape(self.stages.m, -1, 1)
        w[self.stages.n :, -1] = w[self.stages.n :, -2]
        return w

    def _infeasible(self) -> Solution:
        keys = self.qp.active_keys[: self.qp.actives]
        keys = np.sort(keys[self.present[keys] > 0])
        if not len(keys) or not self._violates(self._excess()):
            raise QPFailure(NO_ROOM)
        rows = keys // self.steps
        violation = self.present[keys] / self.scale[rows]
        apart = self.offsets.apart[keys] / self.scale[rows]
        key = int(keys[most_to_blame(violation, apart, rows < self.stages.own_rows)])
        row, step = divmod(key, self.steps)
        culprit = Culprit(row, step, int(self.offsets.scenario[key]), float(self.present[key]))
        return Solution(Status.INFEASIBLE, _NAME, self._nodes(), culprit=culprit, conclusive=True)

    def _solution(self, status: Status) -> Solution:
        # A quadratic rises by the mean of its gradients at both ends, times the distance.
        gradients = self.offsets.vector[self.map.gradient] + self.vector[self.map.gradient]
        cost = self.offsets.cost + 0.5 * float(self.z @ gradients)
        if np.count_nonzero(self.present > 0):  # On so few rows this is quicker than `max` or `any`.
            cost += self._penalty()
        if not math.isfinite(cost):
            raise QPFailure("the cost is not finite")
        margins = self.vector.take(self.stages.entries)
        sums = NO_MULTIPLIERS
        multipliers = NO_MULTIPLIERS
        if self.qp.actives:
            keys = self.qp.active_keys[: self.qp.actives]
            own = self.qp.multipliers[: len(keys)]
            sums = self._multiplier_sums(keys, own)
            multipliers = step_multipliers(self.stages, keys, 1, own)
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

    def _multiplier_sums(self, keys: Indices, multipliers: Array) -> Array:
        rows = keys // self.steps
        scaled = multipliers * self.scale[rows] * (rows < self.stages.own_rows)
        return np.bincount(self.offsets.scenario[keys], scaled).astype(float, copy=False)
