"""The worst weights on fixed points, for losses that change from call to call, as they do in an optimiser."""

from typing import Any

import numpy as np

from drmpc._shared.types import Array
from drmpc.risk.losses.losses import FunctionLoss
from drmpc.risk.losses.samples import Samples
from drmpc.risk.sets.base import AmbiguitySet
from drmpc.risk.sets.mmd.ball import MMDBall
from drmpc.risk.sets.mmd.on_points import MOST_ATOMS, Ball


class Reweighting:
    """The distributions of `ambiguity` on (N, d) `points`, around the one with (N,) `weights`.

    A weight of 0 marks a point that is no sample, but to which mass may move.
    """

    def __init__(self, ambiguity: AmbiguitySet, points: Array, weights: Array) -> None:
        self.points, self.weights = np.ascontiguousarray(points), weights / weights.sum()
        self._samples = Samples(self.points[weights > 0], self.weights[weights > 0])
        self.ambiguity, self._ball = ambiguity.fit(self._samples), None
        if isinstance(self.ambiguity, MMDBall) and self.ambiguity.radius > 0 and len(points) < MOST_ATOMS:
            kernel = self.ambiguity.kernel
            self._embedding = kernel.expand(self.points, *self._samples)
            self._ball = Ball(
                kernel, self._samples, self.ambiguity.radius, float(self.weights @ self._embedding)
            )
            seeds = self._ball.seeds()
            self._seeds = seeds._replace(chosen=np.flatnonzero(weights > 0)[seeds.chosen])

    def mean_weights(self, losses: Array) -> Array:
        """The (N,) weights under which the mean of the (N,) `losses` is largest."""
        found = np.zeros(len(losses))
        if self._ball is not None:
            atoms = self._ball.solve(self.points, self._embedding, losses, self._seeds, 1e-7)
            found[atoms.chosen] = atoms.weights
            return found
        # Of equal points, the one with the largest loss stands for all.
        places = {self.points[index].tobytes(): index for index in np.argsort(losses)}

        def indices(points: Any) -> list[int]:
            return [places[point.tobytes()] for point in points]

        loss = FunctionLoss(lambda points: losses[indices(points)], provable=False)
        worst = self.ambiguity.solve(self._samples, loss, self.points[self.weights == 0]).distribution
        np.add.at(found, indices(worst.points), worst.weights)
        return found

    def tail_weights(self, values: Array, risk: float) -> Array:
        """(N,) weights that add up to 1 and whose product with `values` is the worst CVaR at level `risk`.

        For any other values the same product is at most their worst CVaR, so it is a valid cut.
        """
        order = np.argsort(-values)
        ranked = values[order]

        def tail(weights: Array) -> Array:
            share = np.zeros(len(values))
            share[order] = np.diff(np.minimum(np.cumsum(weights[order]) / risk, 1.0), prepend=0.0)
            return share

        def above(level: float) -> tuple[Array, float]:
            # A trace of slope under the level breaks ties in favour of the larger values.
            weights = self.mean_weights(np.maximum(values - level, 1e-4 * (values - level)))
            return weights, float(weights @ (values > level))

        # The worst case's own quantile lies between the centre's and the largest value.
        low = ranked[min(int(np.searchsorted(np.cumsum(self.weights[order]), risk)) + 1, len(values) - 1)]
        low, high = low - 1e-9 * np.ptp(values), ranked[0]
        under, over = above(low), (self.weights, 0.0)
        best = tail(under[0])
        for _ in range(30):
            inside = ranked[(ranked > low) & (ranked < high)]
            level = inside[len(inside) // 2] if len(inside) else (low + high) / 2
            middle = above(level)
            if middle[1] > risk:
                low, under = level, middle
            else:
                high, over = level, middle
            share = np.clip((risk - over[1]) / max(under[1] - over[1], 1e-300), 0, 1)
            best = max(
                best, tail(middle[0]), tail(over[0] + share * (under[0] - over[0])), key=lambda w: w @ values
            )
            upper = min(level + middle[0] @ np.maximum(values - level, 0) / risk, ranked[0])
            if upper - best @ values <= 1e-5 * np.ptp(values):
                break
        return best
