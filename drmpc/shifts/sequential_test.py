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
_STAKES = 0.9 * 0.45 ** np.arange(6)  # Shares of the wealth that one step can cost.
_PATIENCE = 500.0  # Half of the wealth has joined after this many steps.
_SAMPLING_SHARE = 0.2  # Of the false alarms, for reference samples that misrepresent their source.
_PLENTY = 20_000  # With more reference samples than this, each step uses several.
_LANDMARKS = 48  # Samples whose kernel functions span f.
_LANDMARK_REACHES = (2.5, 6.0)  # Further landmarks lie this many times as far out, where a shift may go.
_RANK_TOLERANCE = 1e-7  # Smaller eigenvalues, relative to the largest, would magnify round-off.
_CHUNK = 10_000  # Bounds the memory of the features.
_TINY = 1e-300  # Keeps a direction of length 0 from dividing by 0.
_MOST_WEALTH = 1e300  # Keeps it finite, so that it can fall again.


class ShiftTest:
    """The wealth of a bettor who claims that a stream is further than `radius` from the reference's source.

    Args:
        kernel: A bounded kernel.
        radius: The MMD that the stream may have from the source.
        first: The (n, d) samples that have fixed the kernel.
        reference: Other samples, in random order.
        false_alarm: The chance that the wealth ever reaches the threshold while the stream is within the radius.

    Attributes:
        threshold: The wealth that is an alarm.
        allowance: How far the reference samples may be from their source.
        steps: How many points of the stream have been seen.
    """

    def __init__(
        self, kernel: Kernel, radius: float, first: Array, reference: Array, false_alarm: float
    ) -> None:
        self._kernel = kernel
        self._radius = radius
        self._landmarks = _landmarks(first)
        self._basis = _orthonormal_basis(kernel, self._landmarks)

        self._reference = reference
        self._used = 0
        self._batch = max(1, len(reference) // _PLENTY)
        chunks = np.array_split(reference, len(reference) // _CHUNK + 1)
        self._reference_mean = sum(self._features(chunk).sum(axis=0) for chunk in chunks) / len(reference)
        # f may depend only on samples that no later payoff uses.
        self._seen_sum = self._features(first).sum(axis=0)
        self._seen = len(first)

        # McDiarmid: how far the mean embedding of the reference samples can be from that of their source.
        kernel_bound = float(kernel.diagonal(first[:1])[0])
        deviations = 1 + np.sqrt(-np.log(_SAMPLING_SHARE * false_alarm))
        self.allowance = np.sqrt(kernel_bound / len(reference)) * deviations
        greatest_loss = np.sqrt(2 * kernel_bound) + radius + self.allowance
        self._stakes = _STAKES / greatest_loss
        self._directions = np.zeros((len(_MEMORIES), self._basis.shape[1]))
        self._wealth = np.zeros((len(_MEMORIES), len(_STAKES)))
        self.threshold = 1 / ((1 - _SAMPLING_SHARE) * false_alarm)
        self.steps = 0

    @property
    def is_paired(self) -> bool:
        """Whether unused reference samples are left. After them, the `allowance` is added to the radius."""
        return self._used + self._batch <= len(self._reference)

    def update(self, points: Array) -> Array:
        """The wealth after each of the (n, d) points."""
        wealth = np.empty(len(points))
        for start in range(0, len(points), _CHUNK):
            features = self._features(points[start : start + _CHUNK])
            partners = self._take_partners(len(features))
            for index, feature in enumerate(features):
                wealth[start + index] = self._bet(feature, partners[index] if index < len(partners) else None)
        return wealth

    def _features(self, points: Array) -> Array:
        return self._kernel.matrix(points, self._landmarks) @ self._basis

    def _take_partners(self, wanted: int) -> Array:
        """The mean features of the next batches of unused reference samples, while they last."""
        batches = min(wanted, (len(self._reference) - self._used) // self._batch)
        end = self._used + batches * self._batch
        features = self._features(self._reference[self._used : end])
        self._used = end
        return features.reshape(batches, self._batch, self._basis.shape[1]).mean(axis=1)

    def _bet(self, feature: Array, partner: Array | None) -> float:
        """Stake on f(y) − f(x) − r, and only then move each f towards the stream. Returns all the wealth."""
        if partner is None:
            gap = feature - self._reference_mean
            radius = self._radius + self.allowance
        else:
            gap = feature - partner
            radius = self._radius
            self._seen_sum += self._batch * partner
            self._seen += self._batch
        norms = np.sqrt((self._directions**2).sum(axis=1))
        payoffs = self._directions @ gap / np.maximum(norms, _TINY) - radius

        reserve = _reserve(self.steps + 1)
        staked = self._wealth + _reserve(self.steps) - reserve
        self._wealth = np.minimum(staked * (1 + payoffs[:, None] * self._stakes), _MOST_WEALTH)

        self._directions += (feature - self._seen_sum / self._seen - self._directions) / _MEMORIES
        self.steps += 1
        return float(self._wealth.mean()) + reserve


def _reserve(steps: int) -> float:
    """The wealth that has not joined after so many steps."""
    return _PATIENCE / (_PATIENCE + steps)


def _landmarks(samples: Array) -> Array:
    near = samples[:_LANDMARKS]
    centre = samples.mean(axis=0)
    far = [centre + reach * (near[::2] - centre) for reach in _LANDMARK_REACHES]
    return np.concatenate([near, *far])


def _orthonormal_basis(kernel: Kernel, landmarks: Array) -> Array:
    """Features in it are a projection of the kernel's own, so a unit vector of them is a function of norm 1."""
    values, vectors = np.linalg.eigh(kernel.matrix(landmarks, landmarks))
    kept = values > _RANK_TOLERANCE * values[-1]
    return vectors[:, kept] / np.sqrt(values[kept])
