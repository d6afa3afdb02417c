"""The worst mean of a loss on some points, written as a convex minimum that cvxpy can nest in a larger one."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass

import cvxpy as cp
import numpy as np
from scipy import sparse

from drmpc._shared.types import Array
from drmpc.risk.kernels.kernels import Kernel
from drmpc.risk.losses.losses import FunctionLoss
from drmpc.risk.losses.samples import Samples
from drmpc.risk.search.conic import pivoted_factor
from drmpc.risk.sets.base import AmbiguitySet
from drmpc.risk.sets.mmd.ball import MMDBall
from drmpc.risk.sets.polynomials import Monomials
from drmpc.risk.sets.transport import best_moves, best_targets, move_costs

DualProgram = tuple[cp.Expression, list[cp.Constraint]]

_NEW_POINTS = 300  # In a round, or as many as there are samples. More only slow the conic solver.
# The Gram matrix is factored to the larger of:
_SHARE_OF_RADIUS = 1e-7  # this share of the squared radius,
_SHARE_OF_NORM = 1e-14  # and the round-off in the centre's squared norm.


class DualForm(ABC):
    """`points` are those at which the dual constraint is imposed. More of them can only raise the value."""

    def __init__(self, samples: Samples) -> None:
        self.samples = samples
        self.points = samples.points

    @abstractmethod
    def program(self, losses: cp.Expression) -> DualProgram:
        """The value and its constraints, for the (m,) `losses` at `points`."""

    def extend(self, worst: Samples, loss: Callable[[Array], Array]) -> bool:
        """Take in the points of a `worst` distribution. Returns whether anything is new."""
        heaviest = worst.points[np.argsort(-worst.weights)]
        return self._add_points(heaviest, most=max(len(self.samples.points), _NEW_POINTS))

    def _add_points(self, points: Array, most: int) -> bool:
        known = {point.tobytes() for point in self.points}
        fresh = [index for index, point in enumerate(points) if point.tobytes() not in known]
        self.points = np.concatenate([self.points, points[fresh[:most]]])
        return bool(fresh)


class _Average(DualForm):
    def program(self, losses: cp.Expression) -> DualProgram:
        return self.samples.weights @ losses, []


class _CuttingPlanes(DualForm):
    """max over the distributions Q found so far of E_Q[loss]. Each is in the set, so this is a relaxation."""

    def __init__(self, samples: Samples) -> None:
        super().__init__(samples)
        self.members = sparse.csr_array(samples.weights[None])  # Each one's weights on `points`

    def program(self, losses: cp.Expression) -> DualProgram:
        return cp.max(self.members @ losses), []

    def extend(self, worst: Samples, loss: Callable[[Array], Array]) -> bool:
        self._add_points(worst.points, most=len(worst.points))
        places = {point.tobytes(): index for index, point in enumerate(self.points)}
        indices = [places[point.tobytes()] for point in worst.points]
        weights = np.bincount(indices, worst.weights, len(self.points))
        self.members.resize((self.members.shape[0], len(self.points)))
        values = loss(self.points)
        if weights @ values <= (self.members @ values).max():
            return False
        self.members = sparse.vstack([self.members, sparse.csr_array(weights[None])], format="csr")
        return True


class _Kernel(DualForm):
    """min f0 + ⟨f, μ̂⟩ + radius · ‖f‖ subject to loss ≤ f0 + f, with f in the span of the points' features."""

    def __init__(self, samples: Samples, radius: float, kernel: Kernel, hints: Array) -> None:
        super().__init__(samples)
        self.kernel = kernel
        self.radius = radius
        self.norm = float(samples.weights @ kernel.expand(samples.points, *samples))
        if np.ptp(samples.points.sum(axis=1)) > 0:
            # A few points that hold a distribution well inside the ball keep the program bounded.
            any_loss = FunctionLoss(lambda points: points.sum(axis=1))
            self.points = MMDBall(radius / 2, kernel).solve(samples, any_loss, hints[:0]).distribution.points
        self.extend(Samples.even(hints), np.zeros_like)

    def program(self, losses: cp.Expression) -> DualProgram:
        features = self._centred_features()
        offset = cp.Variable()
        weights = cp.Variable(features.shape[1])
        return offset + self.radius * cp.norm(weights), [losses <= offset + features @ weights]

    def _centred_features(self) -> Array:
        """Coordinates of φ(point) − μ̂. The centre is one more column of the factor, so it is projected too."""
        points = self.points
        embedding = np.append(self.kernel.expand(points, *self.samples), self.norm)

        def column(j: int) -> Array:
            if j == len(points):
                return embedding
            return np.append(self.kernel.matrix(points[j : j + 1], points)[0], embedding[j])

        diagonal = np.append(self.kernel.diagonal(points), self.norm)
        tolerance = max(_SHARE_OF_RADIUS * self.radius**2, _SHARE_OF_NORM * self.norm)
        features = pivoted_factor(column, diagonal, tolerance, len(diagonal))
        return features[:-1] - features[-1]


class _Moments(DualForm):
    """min the centre's mean of a polynomial that lies above the loss."""

    def __init__(self, samples: Samples, order: int) -> None:
        super().__init__(samples)
        self.monomials = Monomials(samples, order, 0.0)

    def program(self, losses: cp.Expression) -> DualProgram:
        centred = self.monomials(self.points) - self.samples.weights @ self.monomials(self.samples.points)
        offset = cp.Variable()
        return offset, [losses <= offset + centred @ cp.Variable(centred.shape[1])]


class _TotalVariation(DualForm):
    """share · max loss + (1 − share) · the CVaR of the samples' losses at the level 1 − share."""

    def __init__(self, samples: Samples, radius: float) -> None:
        super().__init__(samples)
        self.share = min(radius, 1.0)

    def program(self, losses: cp.Expression) -> DualProgram:
        weights = self.samples.weights
        level = cp.Variable()
        excess = weights @ cp.pos(losses[: len(weights)] - level)
        return self.share * cp.max(losses) + (1 - self.share) * level + excess, []


class _KullbackLeibler(DualForm):
    """min η + T · (radius − 1) + E[T · exp((loss − η) / T)] over the level η and the temperature T ≥ 0."""

    def __init__(self, samples: Samples, radius: float) -> None:
        super().__init__(samples)
        self.radius = radius

    def program(self, losses: cp.Expression) -> DualProgram:
        weights = self.samples.weights
        level = cp.Variable()
        temperature = cp.Variable(nonneg=True)
        above = cp.Variable(len(weights))
        tilted = cp.Variable(len(weights))
        cone = cp.ExpCone(above - level, temperature * np.ones(len(weights)), tilted)
        value = level + temperature * (self.radius - 1) + weights @ tilted
        return value, [losses[: len(weights)] <= above, cone]


class _Transport(DualForm):
    """min λ · budget + mean s_i subject to loss(z) ≤ s_i + λ · cost(x_i, z), for the moves found so far."""

    def __init__(self, samples: Samples, radius: float, order: int) -> None:
        super().__init__(samples)
        self.order = order
        self.budget = radius**order
        self.price = cp.Variable(nonneg=True)
        self.moves = {(index, index) for index in range(len(samples.points))}

    def program(self, losses: cp.Expression) -> DualProgram:
        sources, targets = np.array(sorted(self.moves)).T
        costs = np.linalg.norm(self.samples.points[sources] - self.points[targets], axis=1) ** self.order
        gains = cp.Variable(len(self.samples.points))
        value = self.price * self.budget + self.samples.weights @ gains
        return value, [losses[targets] <= gains[sources] + self.price * costs]

    def extend(self, worst: Samples, loss: Callable[[Array], Array]) -> bool:
        super().extend(worst, loss)
        costs = move_costs(self.samples.points, self.points[None], self.order)
        gains = loss(self.points)[None]
        best = best_moves(gains, costs, self.samples.weights, self.budget)
        at_price = best_targets(gains, costs, float(self.price.value))
        known = len(self.moves)
        for targets in (best.near, best.far, at_price):
            self.moves.update(enumerate(targets.tolist()))
        return len(self.moves) > known


@dataclass(frozen=True)
class _Forms:
    """The `DualForms` around one centre."""

    samples: Samples
    hints: Array

    def cutting_planes(self) -> DualForm:
        return _CuttingPlanes(self.samples)

    def mmd(self, radius: float, kernel: Kernel) -> DualForm:
        return _Kernel(self.samples, radius, kernel, self.hints)

    def wasserstein(self, radius: float, order: int) -> DualForm:
        return _Transport(self.samples, radius, order)

    def kl(self, radius: float) -> DualForm:
        return _KullbackLeibler(self.samples, radius)

    def total_variation(self, radius: float) -> DualForm:
        return _TotalVariation(self.samples, radius)

    def moments(self, order: int) -> DualForm:
        return _Moments(self.samples, order)


def dual_form(ambiguity: AmbiguitySet, samples: Samples, hints: Array) -> DualForm:
    """For a fitted `ambiguity` around merged `samples`. `hints` are points that the worst case may use."""
    if ambiguity.is_point:
        return _Average(samples)
    return ambiguity.dual_form(_Forms(samples, hints))
