"""The SQP subproblem under recourse, whose work is linear in scenarios and steps.

Hard rows get a high price too. If the step still violates them, a QP without the cost tells whether it has to.
"""

import math
from dataclasses import replace

import numpy as np

from drmpc._shared.types import Array
from drmpc.control.solvers._node_loops import accumulate
from drmpc.control.solvers.compiled.outcomes import QPFailure
from drmpc.control.solvers.compiled.tolerances import INSIDE, ROUND_OFF
from drmpc.control.solvers.derivatives import dense_matrices
from drmpc.control.solvers.gains import faint_inputs
from drmpc.control.solvers.iterate import Hessian, Iterate, Step
from drmpc.control.solvers.nonlinear.convexify import without_negative_curvature
from drmpc.control.solvers.nonlinear.interior_point import InteriorPoint, NotConvex, Stalled
from drmpc.control.solvers.nonlinear.tree_qp import TreeQP
from drmpc.control.solvers.task import Task

_HARD_PRICE = 1e4  # Relative to the whole cost. A price that proves too low rises by the same factor.
_PRICES_TRIED = 3
_LEAST_WEIGHT = 1e-9  # Relative to equal weights. The method needs a price above 0 for every soft row.
_CURVATURE_SHARE = 1e-2  # The Hessian's part in the cost's scale. It matters where the gradient vanishes.
# The short steps that a run may take, from a near start and from a safe one.
_QUICK = 4
_PATIENT = 100
# A solution is expected at this share of the last step's size, within these ends.
_CONTRACTION = 0.03
_NEAREST = 1e-4
_FARTHEST = 0.1
_ELASTIC_DAMPING = 1e-5
_OUT_OF_REACH = 1e3  # In scales: an elastic step finds the soft rows this far inside their limits.
_MAX_SHRINKING = 1e3  # Inputs that end this much smaller than their assumed scale lack digits.
_MAX_GROWTH = 1e3  # And those that end this much larger were held back by the least pivot.


class Recourse:
    """Proposes steps from the linearised scenario tree."""

    def __init__(self, task: Task) -> None:
        self.stages = task.stages
        self.count = task.count
        self.multipliers: Array | None = None  # Of the last QP, to start the next from.
        self.last_size = 1.0

    def step(self, iterate: Iterate, hessian: Hessian, room: Array | None, damping: float) -> Step:
        qp = self._program(iterate, hessian, room, damping)
        try:
            return self._solve(iterate, qp)
        except NotConvex:
            return self._solve(iterate, replace(qp, hessian=_convex(hessian, qp.size)))

    def _program(self, iterate: Iterate, hessian: Hessian, room: Array | None, damping: float) -> TreeQP:
        stages = self.stages
        values = iterate.values
        nodes = values.shape[1]
        scale = iterate.scale[stages.n :, None]
        size = self._sizes(iterate)
        unit = (self._cost_scale(values, size) or self._penalty_scale(scale) or 1.0) / nodes
        if not math.isfinite(unit):
            raise QPFailure("the derivatives are not finite")
        if not unit:
            raise QPFailure("the cost's scale is too small to compute with")
        tightening = INSIDE * scale
        if room is not None:
            tightening += room[:, None]
        rows = np.where(iterate.shift > -np.inf, values[stages.rows] + iterate.shift + tightening, -scale)
        price = _HARD_PRICE * unit * nodes / scale / stages.softness[:, None]
        if not stages.hard.all():
            weights = np.maximum(iterate.point[-1], _LEAST_WEIGHT / self.count)
            price = np.where(
                stages.hard[:, None], price, stages.penalties.repeat(self.count, axis=1) * weights
            )
        return TreeQP(
            stages=stages,
            count=self.count,
            values=values,
            hessian=hessian,
            gradient=values[stages.gradient],
            gaps=iterate.gaps(),
            rows=rows,
            price=price,
            row_scale=scale,
            size=size,
            unit=unit,
            damping=damping,
        )

    def _sizes(self, iterate: Iterate) -> Array:
        """An input without bounds that is too small to move any state is round-off, and says nothing of its scale."""
        size = np.where(iterate.size > 0, iterate.size, 1.0)
        for free, effect in faint_inputs(iterate, size, ROUND_OFF):
            size[free] = max(size[free], min(size[free] / effect, 1.0))
        return size

    def _cost_scale(self, values: Array, size: Array) -> float:
        """How far variables of their own `size` move the whole cost."""
        pattern = self.stages.patterns.hessian
        slopes = np.abs(values[self.stages.gradient]).sum(axis=1)
        curvatures = np.abs(values[pattern[:, 0]]).sum(axis=1)
        areas = size[pattern[:, 1]] * size[pattern[:, 2]]
        return float(slopes @ size + _CURVATURE_SHARE * curvatures @ areas)

    def _penalty_scale(self, row_scale: Array) -> float:
        """What the soft rows cost when each is violated by its scale."""
        return float((self.stages.penalties * row_scale)[~self.stages.hard].sum())

    def _solve(self, iterate: Iterate, qp: TreeQP) -> Step:
        distance = _FARTHEST
        if self.multipliers is not None:
            distance = min(max(_CONTRACTION * self.last_size, _NEAREST), _FARTHEST)
        try:
            step = self._run(iterate, qp, qp.near_start(distance, self.multipliers), _QUICK)
            if not step.remaining:
                return step
        except Stalled:
            pass
        elastic = _without_cost(qp)
        step = self._run(iterate, elastic, elastic.safe_start(), _PATIENT)
        self.multipliers = None  # They are of another cost.
        if step.remaining:
            return step
        # The rows can be met, so a step that violates them has priced them too low.
        for _ in range(_PRICES_TRIED):
            step = self._run(iterate, qp, qp.safe_start(), _PATIENT)
            if not step.remaining:
                return step
            qp = replace(qp, price=np.where(self.stages.hard[:, None], _HARD_PRICE * qp.price, qp.price))
        raise QPFailure("the rows' multipliers grow without end")

    def _run(self, iterate: Iterate, qp: TreeQP, state: Array, patience: int) -> Step:
        stages = self.stages
        nodes = qp.rows.shape[1]
        scale = qp.row_scale
        change, costate, is_exact = InteriorPoint(qp, state).run(patience)
        slack, multiplier, excess, _ = state

        holds = iterate.shift > -np.inf
        violation = np.maximum(excess - slack, 0.0) * (holds & stages.hard[:, None])
        is_infeasible = (violation > stages.tolerances[:, None] + ROUND_OFF * scale).any()
        remaining = float((violation / scale).sum() / nodes) if is_infeasible else 0.0
        keys = np.flatnonzero(holds & (multiplier * scale**2 > slack * qp.unit))
        bent = np.zeros(change.shape)
        accumulate(*qp.hessian, 0, change, 0, bent, 0, nodes)
        curvature = float(np.vdot(bent, change))

        moves = change[stages.n :]
        input_scale = qp.size[stages.n :]
        ends = np.abs(iterate.point[stages.n : stages.m] + moves).max(axis=1)
        kept_scale = np.maximum(ends, _MAX_SHRINKING * stages.input_floor) > input_scale / _MAX_SHRINKING
        kept_scale &= ends < _MAX_GROWTH * np.maximum(input_scale, stages.input_reach)
        self.multipliers = None if is_infeasible else multiplier
        self.last_size = float((np.abs(moves).max(axis=1) / input_scale).max())
        is_exact = is_exact and bool(kept_scale.all())
        return Step(change, keys, multiplier.ravel()[keys], curvature, remaining, costate, is_exact)


def _without_cost(qp: TreeQP) -> TreeQP:
    """The QP of an elastic step, which minimises the relative violation of the hard rows."""
    hard = qp.stages.hard[:, None]
    nodes = qp.rows.shape[1]
    return replace(
        qp,
        hessian=Hessian(qp.values, qp.hessian.pattern[:0]),
        gradient=np.zeros(qp.gradient.shape),
        rows=np.where(hard, qp.rows, -_OUT_OF_REACH * qp.row_scale),
        price=np.where(hard, qp.price / (_HARD_PRICE * qp.unit * nodes), 1 / qp.row_scale),
        unit=1.0,
        damping=_ELASTIC_DAMPING + qp.damping,
    )


def _convex(hessian: Hessian, size: Array) -> Hessian:
    """Each node's Hessian without its negative curvature."""
    entries, pattern = hessian
    m = len(size)
    units = size * size[:, None]
    blocks = dense_matrices(entries, pattern, m, m)
    blocks = without_negative_curvature(blocks * units)[0] / units
    index = np.arange(m * m)
    return Hessian(blocks.reshape(-1, m * m).T.copy(), np.column_stack([index, index // m, index % m]))
