"""A sequential test of whether a stream has left an MMD ball, by betting.

While the stream y is within MMD r of the source of the reference samples x, any function f of RKHS norm at most 1
that was chosen in advance has E[f(y) − f(x) − r] ≤ 0. Wealth staked on that payoff is a supermartingale, so by
Ville's inequality it ever reaches 1 / α with probability at most α, however long it is watched. A little fresh
wealth joins at each step, 1 in all, so that a late change is found almost as quickly as an early one.
"""

import numpy as np

from drmpc._shared.types import Array
from drmpc.risk.kernels.kernels import Kernel

_MEMORIES = np.array([20.0, 150.0, 1_000.0, 8_000.0])[:, None]  # f follows the stream over this many steps.
_STAKES = 0.9 * 0.45 ** np.arange(6)
_PATIENCE = 500.0  # Half of the wealth has joined after this many steps.
_SAMPLING_SHARE = 0.2  # Of the false alarms, for reference samples that misrepresent their source.
_PLENTY = 20_000  # With more reference samples than this, each step uses several.
_LANDMARKS = 48
_CHUNK = 10_000


class ShiftTest:
    """`first` samples have fixed the bounded `kernel`. The `reference` samples are others, in random order."""

    def __init__(
        self, kernel: Kernel, radius: float, first: Array, reference: Array, false_alarm: float
    ) -> None:
        self._kernel, self._radius = kernel, radius
        near = first[:_LANDMARKS]
        centre = first.mean(axis=0)
        self._landmarks = np.concatenate(
            [near, *(centre + factor * (near[::2] - centre) for factor in (2.5, 6.0))]
        )
        # Features are a projection of the kernel's own, so a unit vector of them is a function of norm 1.
        values, vectors = np.linalg.eigh(kernel.matrix(self._landmarks, self._landmarks))
        kept = values > 1e-7 * values[-1]
        self._basis = vectors[:, kept] / np.sqrt(values[kept])
        self._reference, self._used, self._batch = reference, 0, max(1, len(reference) // _PLENTY)
        chunks = np.array_split(reference, len(reference) // _CHUNK + 1)
        self._reference_mean = sum(self._features(chunk).sum(axis=0) for chunk in chunks) / len(reference)
        self._seen_sum, self._seen = self._features(first).sum(axis=0), len(first)
        bound = float(kernel.diagonal(first[:1])[0])
        # McDiarmid: how far the mean embedding of the reference samples can be from that of their source.
        self.allowance = np.sqrt(bound / len(reference)) * (
            1 + np.sqrt(-np.log(_SAMPLING_SHARE * false_alarm))
        )
        self._stakes = _STAKES / (np.sqrt(2 * bound) + radius + self.allowance)
        self._directions = np.zeros((len(_MEMORIES), self._basis.shape[1]))
        self._wealth = np.zeros((len(_MEMORIES), len(_STAKES)))
        self.threshold, self.steps = 1 / ((1 - _SAMPLING_SHARE) * false_alarm), 0

    def _features(self, points: Array) -> Array:
        return self._kernel.matrix(points, self._landmarks) @ self._basis

    @property
    def is_paired(self) -> bool:
        """Whether unused reference samples are left. After them, the `allowance` is added to the radius."""
        return self._used + self._batch <= len(self._reference)

    def update(self, points: Array) -> Array:
        """The wealth after each of the (n, d) points."""
        wealth = np.empty(len(points))
        for start in range(0, len(points), _CHUNK):
            features = self._features(points[start : start + _CHUNK])
            pairs = min(len(features), (len(self._reference) - self._used) // self._batch)
            partners = self._features(self._reference[self._used : self._used + pairs * self._batch])
            partners = partners.reshape(pairs, self._batch, features.shape[1]).mean(axis=1)
            self._used += pairs * self._batch
            for index, feature in enumerate(features):
                wealth[start + index] = self._bet(feature, partners[index] if index < pairs else None)
        return wealth

    def _bet(self, feature: Array, partner: Array | None) -> float:
        centre, excess = (self._reference_mean, self.allowance) if partner is None else (partner, 0.0)
        norms = np.sqrt((self._directions**2).sum(axis=1))
        payoffs = self._directions @ (feature - centre) / np.maximum(norms, 1e-300) - self._radius - excess
        before, after = (_PATIENCE / (_PATIENCE + steps) for steps in (self.steps, self.steps + 1))
        self._wealth = np.minimum(
            (self._wealth + before - after) * (1 + payoffs[:, None] * self._stakes), 1e300
        )
        if partner is not None:
            self._seen_sum, self._seen = self._seen_sum + self._batch * partner, self._seen + self._batch
        self._directions += (feature - self._seen_sum / self._seen - self._directions) / _MEMORIES
        self.steps += 1
        return float(self._wealth.mean()) + after
