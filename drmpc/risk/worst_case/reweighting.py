"""The worst weights on fixed points, for losses that change from call to call, as they do in an optimiser."""

from typing import NamedTuple

import numpy as np

from drmpc._shared.types import Array, Indices
from drmpc.risk.losses.losses import FunctionLoss
from drmpc.risk.losses.samples import Samples
from drmpc.risk.sets.base import AmbiguitySet
from drmpc.risk.worst_case.levels import LevelSearch, share_of_low

_MOST_LEVELS = 60
_TIE_BREAK = 1e-4  # A trace of slope under the level, which breaks ties in favour of the larger values
# As shares of the range of the values:
_GAP = 1e-5
_JUST_UNDER = 1e-9


class _Trial(NamedTuple):
    """The worst weights for (value − level)₊."""

    level: float
    weights: Array
    mass_above: float


class Reweighting:
    """The distributions of `ambiguity` on (N, d) `points`, around the one with (N,) `weights`.

    A weight of 0 marks a point that is no sample, but to which mass may move. A call may start from the answer
    to the last one, so each plan has a `Reweighting` of its own.
    """

    def __init__(self, ambiguity: AmbiguitySet, points: Array, weights: Array) -> None:
        self.points = np.ascontiguousarray(points)
        self.weights = weights / weights.sum()
        self._samples = Samples(self.points[weights > 0], self.weights[weights > 0])
        self.ambiguity = ambiguity.fit(self._samples)
        self._reweighter = self.ambiguity.reweighter(self.points, self.weights)

    def mean_weights(self, losses: Array) -> Array:
        """The (N,) weights under which the mean of the (N,) `losses` is largest."""
        if self._reweighter is not None:
            return self._reweighter(losses)
        # Of equal points, the one with the largest loss stands for all.
        places = {self.points[index].tobytes(): index for index in np.argsort(losses)}

        def indices(points: Array) -> list[int]:
            return [places[point.tobytes()] for point in points]

        loss = FunctionLoss(lambda points: losses[indices(points)], provable=False)
        worst = self.ambiguity.solve(self._samples, loss, self.points[self.weights == 0]).distribution
        return np.bincount(indices(worst.points), worst.weights, len(losses)).astype(float)

    def tail_weights(self, values: Array, risk: float) -> Array:
        """(N,) weights that add up to 1 and whose product with `values` is the worst CVaR at level `risk`.

        For any other values the same product is at most their worst CVaR, so it is a valid cut.
        The search is for t in  min over t of  t + sup E[(value − t)₊] / risk.
        """
        order = np.argsort(-values)
        span = np.ptp(values)
        best = _tail(self.weights, order, risk)
        upper = values.max()

        low = _Trial(values.min() - _JUST_UNDER * span, self.weights, 1.0)
        high = _Trial(values.max(), self.weights, 0.0)
        search = LevelSearch(
            Samples(values[:, None], self.weights).merged(), risk, low.level, high.level, 0.0
        )
        for _ in range(_MOST_LEVELS):
            if upper - best @ values <= _GAP * span or search.is_within(_JUST_UNDER * span):
                break
            level = search.propose(_JUST_UNDER * span)
            middle = self._trial(values, level)
            search.record(level, middle.mass_above)
            if middle.mass_above > risk:
                low = middle
            else:
                high = middle
            share = share_of_low(risk, low.mass_above, high.mass_above)
            mixture = high.weights + share * (low.weights - high.weights)
            candidates = [best, _tail(middle.weights, order, risk), _tail(mixture, order, risk)]
            best = max(candidates, key=lambda weights: weights @ values)
            upper = min(upper, level + middle.weights @ np.maximum(values - level, 0) / risk)
        return best

    def _trial(self, values: Array, level: float) -> _Trial:
        weights = self.mean_weights(np.maximum(values - level, _TIE_BREAK * (values - level)))
        return _Trial(level, weights, float(weights @ (values > level)))


def _tail(weights: Array, order: Indices, risk: float) -> Array:
    """The first share `risk` of the weights in that `order`, scaled to add up to 1."""
    tail = np.zeros(len(weights))
    tail[order] = np.diff(np.minimum(np.cumsum(weights[order]) / risk, 1.0), prepend=0.0)
    return tail
