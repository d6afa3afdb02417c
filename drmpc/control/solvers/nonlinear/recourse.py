"""The SQP subproblem under recourse, whose work is linear in scenarios and steps."""

from dataclasses import replace

import numpy as np

from drmpc._shared.types import Array
from drmpc.control.solvers._node_loops import accumulate
from drmpc.control.solvers._screening import INSIDE
from drmpc.control.solvers.iterate import ROUND_OFF, Hessian, Iterate, Step
from drmpc.control.solvers.nonlinear.interior_point import InteriorPoint, NotConvex, Stalled, TreeQP
from drmpc.control.solvers.screened_qp import QPFailure
from drmpc.control.solvers.task import Task

_HARD_PRICE = 1e4  # Relative to the whole cost.
_QUICK, _PATIENT = 4, 100


class Recourse:
    """Proposes steps from the linearised scenario tree."""

    def __init__(self, task: Task) -> None:
        self.task, self.stages, self.count = task, task.stages, task.count
        self.multipliers: Array | None = None  # Of the last QP, to start the next from.
        self.last_size = 1.0

    def infeasibility(self, iterate: Iterate, scale: Array) -> tuple[float, float]:
        """The relative gaps and violations in the norm that an elastic step reduces: their sum, per node."""
        relative = iterate.total / scale / iterate.shift.shape[1]
        return float(relative[: self.stages.n].sum()), float(relative[self.stages.n :].sum())

    def costate(self, iterate: Iterate, step: Step) -> Array:
        assert step.costate is not None
        return step.costate

    def step(self, iterate: Iterate, hessian: Hessian, room: Array | None, damping: float) -> Step:
        """The QP's step, with rows tightened by `room` (row,), or else the one that violates them least."""
        qp = self._program(iterate, hessian, room, damping)
        try:
            return self._solve(iterate, qp)
        except NotConvex:
            return self._solve(iterate, replace(qp, hessian=_convex(hessian, qp.size)))

    def _solve(self, iterate: Iterate, qp: TreeQP) -> Step:
        try:
            step = self._run(iterate, qp, self._near_start(qp), _QUICK)
            if not step.remaining:
                return step
        except Stalled:
            pass
        hard = self.stages.hard[:, None]
        price = np.where(hard, qp.price / (_HARD_PRICE * qp.unit * qp.rows.shape[1]), 1 / qp.row_scale)
        free = replace(
            qp, hessian=(qp.values, qp.hessian[1][:0]), gradient=np.zeros(qp.gradient.shape), price=price
        )
        free = replace(
            free, rows=np.where(hard, qp.rows, -1e3 * qp.row_scale), unit=1.0, damping=1e-5 + qp.damping
        )
        step = self._run(iterate, free, _safe_start(free), _PATIENT)
        if step.remaining:
            return step
        for _ in range(3):  # The rows can be met, so a step that violates them has priced them too low.
            step = self._run(iterate, qp, _safe_start(qp), _PATIENT)
            if not step.remaining:
                return step
            qp = replace(qp, price=np.where(hard, _HARD_PRICE * qp.price, qp.price))
        raise QPFailure("the rows' multipliers grow without end")

    def _program(self, iterate: Iterate, hessian: Hessian, room: Array | None, damping: float) -> TreeQP:
        stages, values, nodes, own = (
            self.stages,
            iterate.values,
            iterate.shift.shape[1],
            self.stages.patterns.hessian,
        )
        scale, size = iterate.scale[stages.n :, None], np.where(iterate.size > 0, iterate.size, 1.0)
        slopes, bends = np.abs(values[stages.gradient]).sum(axis=1), np.abs(values[own[:, 0]]).sum(axis=1)
        unit = float(slopes @ size + 1e-2 * bends @ (size[own[:, 1]] * size[own[:, 2]]) or 1.0) / nodes
        if not np.isfinite(unit):
            raise QPFailure("the derivatives are not finite")
        tightening = INSIDE * scale + (0.0 if room is None else room[:, None])
        rows = np.where(iterate.shift > -np.inf, values[stages.rows] + iterate.shift + tightening, -scale)
        price = _HARD_PRICE * unit * nodes / scale / stages.softness[:, None]
        if stages.any_soft:
            weights = np.maximum(iterate.point[-1], 1e-9 / self.count)
            price = np.where(stages.hard[:, None], price, stages.penalties[:, None] * weights)
        gaps = values[: stages.n, : -self.count] - iterate.point[: stages.n, self.count :]
        return TreeQP(
            stages,
            self.count,
            values,
            hessian,
            values[stages.gradient],
            gaps,
            rows,
            price,
            scale,
            size,
            unit,
            damping,
        )

    def _near_start(self, qp: TreeQP) -> Array:
        """A start that trusts the present point, and the last QP's multipliers if there are any."""
        closeness = 0.1 if self.multipliers is None else min(max(0.1 * self.last_size, 1e-4), 0.1)
        target, guess = qp.unit * closeness**2, qp.unit * closeness / qp.row_scale
        if self.multipliers is not None:
            guess = np.maximum(guess, self.multipliers)
        state = np.empty((4, *qp.rows.shape))
        slack = np.maximum(np.abs(qp.rows), target / guess, out=state[0])
        multiplier = np.where(qp.rows > -0.1 * closeness * qp.row_scale, guess, target / slack)
        np.minimum(multiplier, 0.5 * qp.price, out=state[1])
        np.divide(target, np.subtract(qp.price, state[1], out=state[3]), out=state[2])
        return state

    def _run(self, iterate: Iterate, qp: TreeQP, state: Array, patience: int) -> Step:
        stages, nodes, scale, method = self.stages, qp.rows.shape[1], qp.row_scale, InteriorPoint(qp, state)
        change, costate = method.run(patience)
        slack, multiplier, excess, _ = state
        holds = iterate.shift > -np.inf
        excess = np.maximum(excess - slack, 0.0) * (holds & stages.hard[:, None])
        infeasible = (excess > stages.tolerances[:, None] + ROUND_OFF * scale).any()
        self.multipliers = None if infeasible or qp.unit == 1 else multiplier
        self.last_size = float((np.abs(change[stages.n :]).max(axis=1) / qp.size[stages.n :]).max())
        keys = np.flatnonzero(holds & (multiplier * scale**2 > slack * qp.unit))
        bent = np.zeros(change.shape)
        accumulate(*qp.hessian, 0, change, 0, bent, 0, nodes)
        remaining = float((excess / scale).sum() / nodes) if infeasible else 0.0
        # Inputs that end far smaller than their assumed scale lack digits.
        ends = np.abs(iterate.point[stages.n : stages.m] + change[stages.n :]).max(axis=1)
        exact = method.exact and bool(
            (np.maximum(ends, 1e3 * stages.input_floor) > 1e-3 * qp.size[stages.n :]).all()
        )
        return Step(
            change,
            keys,
            multiplier.ravel()[keys],
            float(np.vdot(bent, change)),
            remaining,
            costate,
            exact,
        )


def _safe_start(qp: TreeQP) -> Array:
    """A start on the central path of the rows, as far out as their prices make necessary."""
    price = np.broadcast_to(qp.price, qp.rows.shape)
    target = max(
        qp.unit,
        np.max(price * np.maximum(qp.rows, 0.0), initial=0.0),
        np.min(price * qp.row_scale, initial=np.inf) if price.size else 0,
    )
    # slack × multiplier = excess × spare = target, with excess - slack = row.
    middle, half = target / price, 0.5 * np.abs(qp.rows)
    small = middle + middle**2 / (np.hypot(middle, half) + half)
    slack, excess = small + np.maximum(-qp.rows, 0.0), small + np.maximum(qp.rows, 0.0)
    return np.stack([slack, target / slack, excess, target / excess])


def _convex(hessian: Hessian, size: Array) -> Hessian:
    """Each node's Hessian without its negative curvature."""
    (entries, pattern), m, units = hessian, len(size), size * size[:, None]
    blocks = np.zeros((entries.shape[1], m, m))
    blocks[:, pattern[:, 1], pattern[:, 2]] = entries[pattern[:, 0]].T
    spectrum, vectors = np.linalg.eigh(blocks * units)
    blocks = (vectors * np.maximum(spectrum, 0.0)[:, None]) @ vectors.transpose(0, 2, 1) / units
    index = np.arange(m * m)
    return blocks.reshape(-1, m * m).T.copy(), np.column_stack([index, index // m, index % m])
