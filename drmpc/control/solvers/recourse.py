"""The SQP subproblem under recourse: an interior-point method whose work is linear in scenarios and steps."""

from typing import NamedTuple

import numpy as np

from drmpc._checks import Array
from drmpc.control.solvers import _riccati as kernels
from drmpc.control.solvers._kernels import accumulate
from drmpc.control.solvers.iterate import ROUND_OFF, Hessian, Iterate, Step
from drmpc.control.solvers.qp import INSIDE, QPFailure
from drmpc.control.solvers.stages import Stages
from drmpc.control.solvers.task import Task
from drmpc.modeling._interpreter import Integers

_MAX_ITERATIONS = 80
_HARD_PRICE = (
    1e4  # Relative to the whole cost. A hard row that is still violated at this price cannot be met.
)


class _Products(NamedTuple):
    """Patterns for the Riccati recursion, with F the dynamics' Jacobian, P the cost-to-go and L the inputs'
    factor.
    """

    pairs: Integers  # Cᵀ D C, as (target, row, entry, entry)
    left: Integers  # P F
    right: Integers  # Fᵀ (P F)
    cost_to_go: Integers
    lower: Integers
    lower_t: Integers


def _products(stages: Stages) -> _Products:
    if (key := ("products", len(stages.names))) in stages.problem.tapes:
        return stages.problem.tapes[key]
    m, n = stages.m, stages.n
    dynamics, rows = stages.patterns.dynamics.tolist(), stages.patterns.rows.tolist()

    def place(i: int, j: int) -> int:
        return max(i, j) * m + min(i, j)

    def table(entries: list[tuple[int, ...]], width: int = 3) -> Integers:
        return np.array(entries, dtype=np.int64).reshape(-1, width)

    lower: list[tuple[int, ...]] = [(j * m + i, j, i) for j in range(n, m) for i in range(j)]
    stages.problem.tapes[key] = _Products(
        table(
            [(place(i, j), r, a, b) for a, r, i in rows for b, other, j in rows if r == other and j <= i], 4
        ),
        table([(e, i * m + j, place(i, k)) for e, k, j in dynamics for i in range(n)]),
        table([(e, i * m + j, k * m + j) for e, k, i in dynamics for j in range(i + 1)]),
        table([(place(i, j), i, j) for i in range(n) for j in range(n)]),
        table(lower),
        table([(e, i, j) for e, j, i in reversed(lower)]),
    )
    return stages.problem.tapes[key]


class Recourse:
    """Proposes steps by Mehrotra's predictor-corrector method on the linearised scenario tree."""

    def __init__(self, task: Task) -> None:
        self.task, self.stages, self.count = task, task.stages, task.count
        self.patterns, self.products = task.stages.patterns, _products(task.stages)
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
        """The QP's step, with rows tightened by `room` (row,). Rows that cannot be met are violated least."""
        stages, values, nodes = self.stages, iterate.values, iterate.shift.shape[1]
        scale, (entries, pattern) = iterate.scale[stages.n :, None], hessian
        size = np.where(iterate.size > 0, iterate.size, 1.0)
        slopes, bends = (
            np.abs(values[stages.gradient]).mean(axis=1),
            np.abs(values[self.patterns.hessian[:, 0]]).mean(axis=1),
        )
        unit = (
            slopes @ size + 1e-2 * bends @ size[self.patterns.hessian[:, 1:]].prod(axis=1) or 1 / nodes
        )  # Of one node's cost.
        if not np.isfinite(unit):
            raise QPFailure("the derivatives are not finite")
        holds = iterate.shift > -np.inf
        tightening = INSIDE * scale + (0.0 if room is None else room[:, None])
        rows = np.where(holds, values[stages.rows] + iterate.shift + tightening, -scale)
        base = np.zeros((stages.m**2, nodes))
        base[pattern[:, 1] * stages.m + pattern[:, 2]] = entries[pattern[:, 0]]
        gaps = values[: stages.n] - np.roll(iterate.point[: stages.n], -self.count, axis=1)
        newton = _Newton(
            self,
            values,
            base,
            values[stages.gradient].copy(),
            gaps,
            rows,
            hessian,
            size,
            unit,
            scale,
            damping,
        )
        state = self._start(rows, scale, unit)
        change, costate = newton.run(state)

        slack, multiplier, excess, _ = state.reshape(4, *rows.shape)
        excess = np.where(holds & stages.hard[:, None], excess, 0.0)
        infeasible = (excess > stages.tolerances[:, None] + ROUND_OFF * scale).any()
        self.multipliers = None if infeasible else multiplier
        self.last_size = float((np.abs(change[stages.n :]).max(axis=1) / size[stages.n :]).max())
        keys = np.flatnonzero(holds & (multiplier * scale**2 > slack * unit))
        bent = np.zeros(change.shape)
        accumulate(entries, pattern, 0, change, 0, bent, 0, nodes)
        remaining = float((excess / scale).sum() / nodes) if infeasible else 0.0
        return Step(
            change,
            keys,
            multiplier.ravel()[keys],
            float(np.vdot(bent, change)),
            remaining,
            costate,
            newton.exact,
        )

    def _start(self, rows: Array, scale: Array, unit: float) -> Array:
        """Slack, multiplier, excess and spare on the central path, near the last QP's multipliers if there
        are any.
        """
        stages, nodes = self.stages, rows.shape[1]
        hard = _HARD_PRICE * unit * nodes / scale
        hard[len(self.task.backoff) :] *= 1e3  # Input bounds give way last.
        weights = np.tile(np.maximum(self.task.weights, 1e-9 / self.count), stages.horizon + 1)
        price = np.where(stages.hard[:, None], hard, stages.penalties[:, None] * weights)
        closeness = 0.1 if self.multipliers is None else min(max(0.1 * self.last_size, 1e-4), 0.1)
        target, guess = unit * closeness**2, unit * closeness / scale
        if self.multipliers is not None:
            guess = np.maximum(guess, self.multipliers)
        slack = np.maximum(np.abs(rows), target / guess)
        multiplier = np.minimum(np.where(rows > -0.1 * closeness * scale, guess, target / slack), 0.5 * price)
        spare = price - multiplier
        return np.stack([slack, multiplier, target / spare, spare]).reshape(4, -1)


class _Newton:
    """The interior-point iterations on one QP. `gradient`, `gaps` and `rows` follow the step as it grows."""

    def __init__(
        self,
        owner: Recourse,
        values: Array,
        base: Array,
        gradient: Array,
        gaps: Array,
        rows: Array,
        hessian: Hessian,
        size: Array,
        unit: float,
        scale: Array,
        damping: float,
    ) -> None:
        stages = self.stages = owner.stages
        self.count, self.patterns, self.products = owner.count, owner.patterns, owner.products
        self.values, self.base, self.hessian = values, base, hessian
        self.gradient, self.gaps, self.rows = gradient, gaps, rows
        self.unit, self.input_size = unit, size[stages.n :, None]
        size = np.concatenate([size[: stages.n], np.maximum(size[stages.n :], stages.input_reach)])
        self.floor = 1e-12 * unit / size**2
        self.damping = damping * unit / size[stages.n :, None] ** 2
        base[(stages.m + 1) * np.arange(stages.n, stages.m)] += self.damping
        self.softness = np.repeat(
            1e-11 * scale**2 / unit, rows.shape[1]
        )  # Caps the barrier, which keeps it solvable.
        self.exact = False
        self.stiffness, self.force = np.empty(rows.shape), np.empty(rows.shape)
        self.factors, self.product = np.empty(base.shape), np.empty((stages.n * stages.m, owner.count))

    def run(self, state: Array) -> tuple[Array, Array]:
        """The QP's solution and costates. `state` is updated in place."""
        total, direction = np.zeros(self.gradient.shape), np.zeros(state.shape)
        residual, pairs, n, nodes = 1.0, max(2 * state.shape[1], 1), self.stages.n, self.values.shape[1]
        for _ in range(_MAX_ITERATIONS):
            direction[:] = 0.0
            change, _, _, (length, now, linear, square) = self._direction(
                state, direction, 0.0, refactor=True
            )
            length = min(length, 1.0)
            progress = (now + length * linear + length**2 * square) / now if now else 0.0
            target = max(min(progress, 1.0) ** 3 * now / pairs, 1e-16 * self.unit)
            if length < 0.3:  # The predictor's second-order terms mislead when little of it can be taken.
                direction *= np.sqrt(length)
            change, to_go, moved, (length, *_) = self._direction(state, direction, target, refactor=False)
            level = now / pairs / self.unit
            length = min(1.0, max(0.995, 1 - max(level, 1e-6)) * length)
            if not np.isfinite(length + level):
                break
            direction *= length
            state += direction
            change *= length
            total += change
            residual *= 1 - length
            extent = np.maximum(self.input_size, np.abs(total[n:]).max(axis=1, keepdims=True))
            size = (np.abs(change[n:]) / extent).max() / length
            accuracy = max(1e-7, 1e-3 * (np.abs(total[n:]) / extent).max() * (self.stages.matrices is None))
            if residual < 1e-3 * accuracy and (
                (size < accuracy and level < 1e-2 * accuracy) or level < 1e-14
            ):
                accumulate(self.factors, self.products.cost_to_go, 0, change, 0, to_go, 0, nodes)
                self.exact = size < 1e-6
                return total, to_go
            self.rows += length * moved
            self.gaps *= 1 - length
            accumulate(*self.hessian, 0, change, 0, self.gradient, 0, nodes)
            self.gradient[n:] += self.damping * change[n:]
        raise QPFailure("the interior-point method did not converge")

    def _direction(
        self, state: Array, direction: Array, target: float, *, refactor: bool
    ) -> tuple[Array, Array, Array, tuple[float, ...]]:
        values, patterns, products, count = self.values, self.patterns, self.products, self.count
        stiffness, force, nodes = self.stiffness.ravel(), self.force.ravel(), values.shape[1]
        kernels.aim(state, direction, target, self.rows.ravel(), self.softness, stiffness, force)
        if refactor:
            self.factors[:] = self.base
            kernels.factorise(
                values,
                products.pairs,
                self.stiffness,
                products.left,
                products.right,
                self.floor,
                count,
                self.product,
                self.factors,
            )
        gradient, change, moved = (
            self.gradient.copy(),
            np.zeros(self.gradient.shape),
            np.zeros(self.rows.shape),
        )
        accumulate(values, patterns.rows_t, 0, self.force, 0, gradient, 0, nodes)
        kernels.substitute(
            *(
                values,
                patterns.dynamics,
                patterns.dynamics_t,
                self.factors,
                products.cost_to_go,
                products.lower,
                products.lower_t,
            ),
            *(self.gaps, count, gradient, change),
        )
        accumulate(values, patterns.rows, 0, change, 0, moved, 0, nodes)
        return change, gradient, moved, kernels.recover(state, direction, stiffness, force, moved.flatten())
