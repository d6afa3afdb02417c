"""The worst mean of a loss on some points, written as a convex minimum that cvxpy can nest in a larger one."""

from abc import ABC, abstractmethod
from collections.abc import Callable

import cvxpy as cp
import numpy as np
from scipy.spatial.distance import cdist

from drmpc._shared.types import Array
from drmpc.risk.losses.losses import FunctionLoss
from drmpc.risk.losses.samples import Samples
from drmpc.risk.search.conic import pivoted_factor
from drmpc.risk.sets.base import AmbiguitySet
from drmpc.risk.sets.divergence import KLBall, TotalVariationBall
from drmpc.risk.sets.mmd.ball import MMDBall
from drmpc.risk.sets.moments import MomentSet
from drmpc.risk.sets.polynomial_dual import Monomials
from drmpc.risk.sets.transport import best_moves
from drmpc.risk.sets.wasserstein import WassersteinBall

DualProgram = tuple[cp.Expression, list[cp.Constraint]]


class DualForm(ABC):
    """`points` are those at which the dual constraint is imposed. More of them can only raise the value."""

    def __init__(self, samples: Samples) -> None:
        self.samples, self.points = samples, samples.points

    @abstractmethod
    def program(self, losses: cp.Expression) -> DualProgram:
        """The value and its constraints, for the (m,) `losses` at `points`."""

    def extend(self, worst: Samples, loss: Callable[[Array], Array]) -> bool:
        """Take in the points of a `worst` distribution. Returns whether anything is new."""
        known = {point.tobytes() for point in self.points}
        heaviest = worst.points[np.argsort(-worst.weights)]
        fresh = [point for point in heaviest if point.tobytes() not in known][
            : max(len(self.samples.points), 300)
        ]
        self.points = np.concatenate([self.points, np.reshape(fresh, (-1, self.points.shape[1]))])
        return bool(fresh)


class _Average(DualForm):
    def program(self, losses: cp.Expression) -> DualProgram:
        return self.samples.weights @ losses, []


class _Kernel(DualForm):
    """min f0 + ⟨f, μ̂⟩ + radius · ‖f‖ subject to loss ≤ f0 + f, with f in the span of the points' features."""

    def __init__(self, ball: MMDBall, samples: Samples, hints: Array) -> None:
        super().__init__(samples)
        self.kernel, self.radius = ball.kernel, ball.radius
        self.norm = float(samples.weights @ self.kernel.expand(samples.points, *samples))
        # A few points that hold a distribution well inside the ball keep the program bounded.
        inner = MMDBall(0.5 * ball.radius, ball.kernel)
        self.points = inner.solve(
            samples, FunctionLoss(lambda x: x.sum(axis=1)), hints[:0]
        ).distribution.points
        if np.ptp(samples.points.sum(axis=1)) == 0:
            self.points = samples.points
        self.extend(Samples.even(hints), np.zeros_like)

    def program(self, losses: cp.Expression) -> DualProgram:
        kernel, points = self.kernel, self.points
        # The centre's embedding is one more column of the factor, so it is projected along with the points.
        embedding = np.append(kernel.expand(points, *self.samples), self.norm)

        def column(j: int) -> Array:
            return (
                embedding
                if j == len(points)
                else np.append(kernel.matrix(points[j : j + 1], points)[0], embedding[j])
            )

        diagonal = np.append(kernel.diagonal(points), self.norm)
        features = pivoted_factor(
            column, diagonal, max(1e-7 * self.radius**2, 1e-14 * self.norm), len(diagonal)
        )
        offset, weights = cp.Variable(), cp.Variable(features.shape[1])
        return offset + self.radius * cp.norm(weights), [
            losses <= offset + (features[:-1] - features[-1]) @ weights
        ]


class _Moments(DualForm):
    def __init__(self, order: int, samples: Samples) -> None:
        super().__init__(samples)
        self.monomials = Monomials(samples, order, 0.0)

    def program(self, losses: cp.Expression) -> DualProgram:
        centred = self.monomials(self.points) - self.samples.weights @ self.monomials(self.samples.points)
        offset = cp.Variable()
        return offset, [losses <= offset + centred @ cp.Variable(centred.shape[1])]


class _Divergence(DualForm):
    def __init__(self, ball: KLBall | TotalVariationBall, samples: Samples) -> None:
        super().__init__(samples)
        self.ball = ball

    def program(self, losses: cp.Expression) -> DualProgram:
        weights, level, radius = self.samples.weights, cp.Variable(), self.ball.radius
        own = losses[: len(weights)]
        if isinstance(self.ball, TotalVariationBall):
            share = min(radius, 1.0)
            return share * cp.max(losses) + (1 - share) * level + weights @ cp.pos(own - level), []
        temperature, above, tilted = (
            cp.Variable(nonneg=True),
            cp.Variable(len(weights)),
            cp.Variable(len(weights)),
        )
        cone = cp.ExpCone(above - level, temperature * np.ones(len(weights)), tilted)
        return level + temperature * (radius - 1) + weights @ tilted, [own <= above, cone]


class _Transport(DualForm):
    """min λ · budget + mean s_i subject to loss(z) ≤ s_i + λ · cost(x_i, z), for the moves found so far."""

    def __init__(self, ball: WassersteinBall, samples: Samples) -> None:
        super().__init__(samples)
        self.ball, self.price = ball, cp.Variable(nonneg=True)
        self.moves = {(index, index) for index in range(len(samples.points))}

    def program(self, losses: cp.Expression) -> DualProgram:
        sources, targets = np.array(sorted(self.moves)).T
        costs = np.linalg.norm(self.samples.points[sources] - self.points[targets], axis=1) ** self.ball.order
        gains = cp.Variable(len(self.samples.points))
        value = self.price * self.ball.radius**self.ball.order + self.samples.weights @ gains
        return value, [losses[targets] <= gains[sources] + self.price * costs]

    def extend(self, worst: Samples, loss: Callable[[Array], Array]) -> bool:
        super().extend(worst, loss)
        costs, gains = cdist(self.samples.points, self.points) ** self.ball.order, loss(self.points)
        count, budget = len(self.moves), self.ball.radius**self.ball.order
        _, near, far, _ = best_moves(gains[None], costs, self.samples.weights, budget)
        for choice in (near, far, (gains - float(self.price.value) * costs).argmax(axis=1)):
            self.moves.update(enumerate(choice.tolist()))
        return len(self.moves) > count


def dual_form(ambiguity: AmbiguitySet, samples: Samples, hints: Array) -> DualForm:
    """For a fitted `ambiguity` around merged `samples`. `hints` are points that the worst case may use."""
    if ambiguity.is_point:
        return _Average(samples)
    if isinstance(ambiguity, MMDBall):
        return _Kernel(ambiguity, samples, hints)
    if isinstance(ambiguity, WassersteinBall):
        return _Transport(ambiguity, samples)
    if isinstance(ambiguity, KLBall | TotalVariationBall):
        return _Divergence(ambiguity, samples)
    if isinstance(ambiguity, MomentSet):
        return _Moments(ambiguity.order, samples)
    raise TypeError(f"{ambiguity!r} cannot be minimised over")
