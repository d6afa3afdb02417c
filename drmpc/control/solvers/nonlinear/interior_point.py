"""Mehrotra's predictor-corrector method for a `TreeQP`."""

from typing import NamedTuple

import numpy as np

from drmpc._shared.types import Array
from drmpc.control.solvers._node_loops import accumulate
from drmpc.control.solvers.compiled.outcomes import QPFailure
from drmpc.control.solvers.nonlinear._riccati import advance, aim, recover
from drmpc.control.solvers.nonlinear.recursion import recursion_for
from drmpc.control.solvers.nonlinear.tree_qp import TreeQP

_MAX_ITERATIONS = 100
_MAX_FLIPS = 8  # Factorisations with a negative pivot, before the QP counts as not convex.
_SUSPECT_FLIPS = 2  # More than these explain a run that does not converge.
# Step lengths below this, a few times over, mean that the start was too far from the solution.
_STALLED = 0.02
_SHORT_PREDICTOR = 0.3  # The predictor's second-order terms mislead when less than this can be taken.
_LEAST_TARGET = 1e-17  # Relative to the cost.
# A step goes at least this share of the way to the boundary, and stops at least this share short of it.
_TO_BOUNDARY = 0.995
_FROM_BOUNDARY = 1e-6

# A run ends when the last Newton step, relative to the inputs, is under its accuracy.
_ACCURACY = 1e-7
# A long SQP step on a nonlinear problem needs only this accuracy, relative to its own length.
_LOOSENESS = 1e-3
_RESIDUAL_SHARE = 1e-3  # The share of the accuracy that is left to the residual, and to the complementarity.
_COMPLEMENTARITY_SHARE = 1e-2
_NO_COMPLEMENTARITY = 1e-15  # Under this, further steps are round-off.
_LAST_TRIES = 3  # Even so, a few may still make the solution exact, which spares the SQP a whole QP.
_EXACT = 1e-6  # After a Newton step under this, no regularisation is left in the solution.


class Stalled(QPFailure):
    """The rows could not be met from this start."""


class NotConvex(QPFailure):
    """The Hessian stayed indefinite."""


class TreeSolution(NamedTuple):
    change: Array  # (m, node)
    costate: Array
    exact: bool


class InteriorPoint:
    """One run. `state` is one of the QP's starts, and is updated in place."""

    def __init__(self, qp: TreeQP, state: Array) -> None:
        self.qp = qp
        self.nodes = qp.values.shape[1]
        self.state = state.reshape(len(state), -1)
        self.direction = np.empty(self.state.shape)
        self.recursion = recursion_for(qp)
        self.flips = 0
        self.last_tries = _LAST_TRIES if qp.stages.is_linear_quadratic else 0
        # These follow the step as it grows.
        self.gradient = qp.gradient.copy()
        self.gaps = qp.gaps.copy()
        self.rows = qp.rows.copy()

        self.scale = qp.row_scale.repeat(self.nodes)
        self.stiffness = np.empty(qp.rows.shape)
        self.force = np.empty(qp.rows.shape)
        self._flat = (self.stiffness.ravel(), self.force.ravel(), self.rows.ravel())  # Views.

    def run(self, patience: int) -> TreeSolution:
        """It gives up after `patience` short steps."""
        total = np.zeros(self.gradient.shape)
        residual = 1.0  # The share of the first gaps and gradient that is left.
        for _ in range(_MAX_ITERATIONS):
            complementarity, target = self._predict()
            change, costate, moved, (to_boundary, _, _, _) = self._newton(target, refactor=False)
            share = max(_TO_BOUNDARY, 1 - max(complementarity, _FROM_BOUNDARY))
            length = min(1.0, share * to_boundary)
            patience -= length < _STALLED
            if not patience or not length * complementarity >= 0:
                break
            if self.flips > _MAX_FLIPS:
                raise NotConvex("the cost is not convex")
            advance(self.state, self.direction, length)
            advance(total, change, length)
            residual *= 1 - length
            size = self._final_size(total, change, residual, complementarity)
            if size is not None:
                self.recursion.complete(costate, change)
                return TreeSolution(total, costate, size < _EXACT)
            self._follow(change, moved, length)
        failure = NotConvex if self.flips > _SUSPECT_FLIPS else Stalled
        raise failure("the interior-point method did not converge")

    def _final_size(
        self, total: Array, change: Array, residual: float, complementarity: float
    ) -> float | None:
        """The relative size of the Newton step `change` if it ends the run, and else None."""
        stages = self.qp.stages
        looseness = 0.0 if stages.is_linear_quadratic else _LOOSENESS
        # The same test as below, at its loosest.
        if not residual < _RESIDUAL_SHARE * (looseness + _ACCURACY):
            return None
        moves = np.abs(total[stages.n :]).max(axis=1)
        extent = np.maximum(self.qp.size[stages.n :], moves)
        size = float((np.abs(change[stages.n :]).max(axis=1) / extent).max())
        accuracy = max(_ACCURACY, looseness * (moves / extent).max())
        is_accurate = size < accuracy and complementarity < _COMPLEMENTARITY_SHARE * accuracy
        if not residual < _RESIDUAL_SHARE * accuracy:
            return None
        if complementarity < _NO_COMPLEMENTARITY:
            self.last_tries -= 1
            is_accurate = is_accurate or size < _EXACT or self.last_tries < 0
        return size if is_accurate else None

    def _follow(self, change: Array, moved: Array, length: float) -> None:
        """Move the QP's origin by `length` × `change`, which moves the rows by `length` × `moved`."""
        qp = self.qp
        advance(self.rows, moved, length)
        self.gaps *= 1 - length
        change *= length
        accumulate(*qp.hessian, 0, change, 0, self.gradient, 0, self.nodes)
        if qp.damping:
            self.gradient[qp.stages.n :] += qp.input_damping * change[qp.stages.n :]

    def _predict(self) -> tuple[float, float]:
        """The mean complementarity relative to the cost, and the target for the corrector."""
        self.direction.fill(0.0)
        _, _, _, (to_boundary, now, linear, square) = self._newton(0.0, refactor=True)
        length = min(to_boundary, 1.0)
        mean = now / max(2 * self.direction.shape[1], 1)
        progress = (now + length * linear + length**2 * square) / now if now else 0.0
        if length < _SHORT_PREDICTOR:
            self.direction *= np.sqrt(length)
        centring = min(progress, 1.0) ** 3  # Mehrotra's rule.
        return mean / self.qp.unit, max(centring * mean, _LEAST_TARGET * self.qp.unit)

    def _newton(
        self, target: float, *, refactor: bool
    ) -> tuple[Array, Array, Array, tuple[float, float, float, float]]:
        """Fill `direction`. Return the change of w, the cost-to-go's gradient, the rows' change, and `recover`'s."""
        qp = self.qp
        patterns = qp.stages.patterns
        stiffness, force, rows = self._flat
        aim(self.state, self.direction, target, rows, self.scale, qp.unit, stiffness, force)
        if refactor:
            self.flips += self.recursion.factorise(self.stiffness) > 0
        gradient = self.gradient.copy()
        moved = np.zeros(self.rows.shape)
        accumulate(qp.values, patterns.rows_t, 0, self.force, 0, gradient, 0, self.nodes)
        change = self.recursion.substitute(self.gaps, gradient)
        accumulate(qp.values, patterns.rows, 0, change, 0, moved, 0, self.nodes)
        return change, gradient, moved, recover(self.state, self.direction, stiffness, force, moved.ravel())
