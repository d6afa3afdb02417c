"""Mehrotra's predictor-corrector method for a QP on scenarios that share only their first input."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from drmpc._shared.types import Array, Indices
from drmpc.control.solvers._node_loops import accumulate
from drmpc.control.solvers.iterate import Hessian
from drmpc.control.solvers.nonlinear import _riccati as kernels
from drmpc.control.solvers.screened_qp import QPFailure
from drmpc.control.solvers.stages import Stages

_MAX_ITERATIONS = 100
_MAX_FLIPS = 8
_STALLED = (
    0.02  # Step lengths below this, a few times over, mean that the start was too far from the solution.
)


class Stalled(QPFailure):
    """The rows could not be met from this start."""


class NotConvex(QPFailure):
    """The Hessian stayed indefinite."""


class _Products(NamedTuple):
    """Patterns for the Riccati recursion, with F the dynamics' Jacobian, P the cost-to-go and L the inputs'
    factor.
    """

    pairs: Indices  # Cᵀ D C, as (target, row, entry, entry)
    left: Indices  # P F
    right: Indices  # Fᵀ (P F)
    cost_to_go: Indices
    lower: Indices
    lower_t: Indices


def _products(stages: Stages) -> _Products:
    if (key := ("products", len(stages.names))) in stages.problem.tapes:
        return stages.problem.tapes[key]
    m, n = stages.m, stages.n
    dynamics, rows = stages.patterns.dynamics.tolist(), stages.patterns.rows.tolist()

    def place(i: int, j: int) -> int:
        return max(i, j) * m + min(i, j)

    def table(entries: list[tuple[int, ...]], width: int = 3) -> Indices:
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


@dataclass(eq=False)
class TreeQP:
    """min ½ dᵀ H d + gᵀ d + price × max(rows + C d, 0), subject to the linearised dynamics.

    All is (entry, node).
    """

    stages: Stages
    count: int
    values: Array  # Holds the Jacobians.
    hessian: Hessian
    gradient: Array
    gaps: Array
    rows: Array
    price: Array
    row_scale: Array  # (row, 1)
    size: Array  # (m,): the scale of each variable
    unit: float  # The scale of one node's cost.
    damping: float


class InteriorPoint:
    """One run. `state` has each row's slack, multiplier, excess, and spare price, and is updated in place."""

    def __init__(self, qp: TreeQP, state: Array) -> None:
        stages, n = qp.stages, qp.stages.n
        self.qp, self.state, self.products = qp, state.reshape(4, -1), _products(stages)
        # These follow the step as it grows.
        self.gradient, self.gaps, self.rows = qp.gradient.copy(), qp.gaps.copy(), qp.rows.copy()
        reach = np.concatenate([qp.size[:n], np.maximum(qp.size[n:], stages.input_reach)])
        self.floor, self.damping = 1e-12 * qp.unit / reach**2, qp.damping * qp.unit / reach[n:, None] ** 2
        entries, pattern = qp.hessian
        self.base = np.zeros((stages.m**2, qp.values.shape[1]))
        self.base[pattern[:, 1] * stages.m + pattern[:, 2]] = entries[pattern[:, 0]]
        if qp.damping:
            self.base[(stages.m + 1) * np.arange(n, stages.m)] += self.damping
        self.scale = qp.row_scale.repeat(qp.rows.shape[1])
        self.stiffness, self.force = np.empty(qp.rows.shape), np.empty(qp.rows.shape)
        self.factors, self.product = np.empty(self.base.shape), np.empty((n * stages.m, qp.count))
        self.flips = 0
        self.exact = (
            False  # The last Newton step was negligible, so no regularisation is left in the solution.
        )

    def run(self, patience: int) -> tuple[Array, Array]:
        """The solution and its costates. It gives up after `patience` short steps."""
        qp, n, nodes = self.qp, self.qp.stages.n, self.qp.values.shape[1]
        total, direction, residual = np.zeros(qp.gradient.shape), np.empty(self.state.shape), 1.0
        looseness = 1e-3 if qp.stages.matrices is None else 0.0  # A long SQP step need not be precise.
        for _ in range(_MAX_ITERATIONS):
            level, target = self._predict(direction)
            change, to_go, moved, (length, *_) = self._direction(direction, target, refactor=False)
            length = min(1.0, max(0.995, 1 - max(level, 1e-6)) * length)
            patience -= length < _STALLED
            if not patience or not length * level >= 0:
                break
            if self.flips > _MAX_FLIPS:
                raise NotConvex("the cost is not convex")
            kernels.advance(self.state, direction, length)
            kernels.advance(total, change, length)
            residual *= 1 - length
            if residual < 1e-3 * looseness + 1e-10:
                moves = np.abs(total[n:]).max(axis=1)
                extent = np.maximum(qp.size[n:], moves)
                size, accuracy = (
                    (np.abs(change[n:]).max(axis=1) / extent).max(),
                    max(1e-7, looseness * (moves / extent).max()),
                )
                if residual < 1e-3 * accuracy and (
                    (size < accuracy and level < 1e-2 * accuracy) or level < 1e-15
                ):
                    accumulate(self.factors, self.products.cost_to_go, 0, change, 0, to_go, 0, nodes)
                    self.exact = size < 1e-6
                    return total, to_go
            kernels.advance(self.rows, moved, length)
            self.gaps *= 1 - length
            change *= length
            accumulate(*qp.hessian, 0, change, 0, self.gradient, 0, nodes)
            if qp.damping:
                self.gradient[n:] += self.damping * change[n:]
        raise (NotConvex if self.flips > 2 else Stalled)("the interior-point method did not converge")

    def _predict(self, direction: Array) -> tuple[float, float]:
        """The complementarity relative to the cost, and the target for the corrector."""
        direction[:] = 0.0
        length, now, linear, square = self._direction(direction, 0.0, refactor=True)[3]
        length, mean = min(length, 1.0), now / max(2 * direction.shape[1], 1)
        progress = (now + length * linear + length**2 * square) / now if now else 0.0
        if length < 0.3:  # The predictor's second-order terms mislead when little of it can be taken.
            direction *= np.sqrt(length)
        return mean / self.qp.unit, max(min(progress, 1.0) ** 3 * mean, 1e-17 * self.qp.unit)

    def _direction(
        self, direction: Array, target: float, *, refactor: bool
    ) -> tuple[Array, Array, Array, tuple[float, ...]]:
        values, patterns, products, count = (
            self.qp.values,
            self.qp.stages.patterns,
            self.products,
            self.qp.count,
        )
        stiffness, force, nodes = self.stiffness.ravel(), self.force.ravel(), values.shape[1]
        kernels.aim(
            self.state, direction, target, self.rows.ravel(), self.scale, self.qp.unit, stiffness, force
        )
        if refactor:
            self.factors[:] = self.base
            self.flips += (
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
                > 0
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
        return (
            change,
            gradient,
            moved,
            kernels.recover(self.state, direction, stiffness, force, moved.ravel()),
        )
