"""Bets that a stream has left an MMD ball.

While the stream y is within MMD r of the source of the reference samples x, any function f of RKHS norm at most 1
that was chosen in advance has E[f(y) − f(x) − r] ≤ 0. So 1 + stake · (f(y) − f(x) − r) has a mean of at most 1.
"""

import numpy as np

from drmpc._shared.types import Array
from drmpc.risk.kernels.kernels import Kernel

_MEMORIES = np.array([20.0, 150.0, 1_000.0, 8_000.0])[:, None]  # f follows the stream over this many steps.
_STAKES = 0.9 * 0.45 ** np.arange(6)  # Shares of the wealth that one step can cost.
_PLENTY = 20_000  # With more reference samples than this, each step uses several.
_LANDMARKS = 48  # Samples whose kernel functions span f.
_LANDMARK_REACHES = (2.5, 6.0)  # Further landmarks lie this many times as far out, where a shift may go.
_RANK_TOLERANCE = 1e-7  # Smaller eigenvalues, relative to the largest, would magnify round-off.
_CHUNK = 10_000  # Bounds the memory of the features.
_TINY = 1e-300  # Keeps a direction of length 0 from dividing by 0.


class KernelBets:
    """Bets that a stream is further than `radius` from the reference's source.

    Args:
        kernel: A bounded radial kernel.
        radius: The MMD that the stream may have from the source.
        shaping: The (n, d) samples that have fixed the kernel.
        reference: Other samples, in random order.
        delta: The chance that those misrepresent their source, so that the bets are not fair.
        pairs: Whether each point may have reference samples of its own, which no other bets use in that way.

    Raises:
        ValueError: If the kernel is of another kind.
    """

    def __init__(
        self, kernel: Kernel, radius: float, shaping: Array, reference: Array, delta: float, *, pairs: bool
    ) -> None:
        if kernel.table(shaping.shape[1]) is None:
            raise ValueError(
                f"the monitor needs a bounded radial kernel, such as the Gaussian, got {kernel!r}"
            )
        self._kernel = kernel
        self._radius = radius
        self._landmarks = _landmarks(shaping)
        self._basis = _orthonormal_basis(kernel, self._landmarks)

        self._unused = reference if pairs else reference[:0]
        self._batch = max(1, len(reference) // _PLENTY)
        chunks = np.array_split(reference, len(reference) // _CHUNK + 1)
        self._reference_mean = sum(self._features(chunk).sum(axis=0) for chunk in chunks) / len(reference)
        # f may depend only on samples that no later payoff uses.
        self._seen_sum = self._features(shaping).sum(axis=0)
        self._seen = len(shaping)

        # McDiarmid: how far the mean embedding of the reference samples can be from that of their source.
        kernel_bound = float(kernel.diagonal(shaping[:1])[0])
        self._allowance = float(np.sqrt(kernel_bound / len(reference)) * (1 + np.sqrt(-np.log(delta))))
        greatest_loss = np.sqrt(2 * kernel_bound) + radius + self._allowance
        self._stakes = _STAKES / greatest_loss
        self._directions = np.zeros((len(_MEMORIES), self._basis.shape[1]))

    @property
    def blind_spot(self) -> float:
        """What is added to the radius. It is 0 while unused reference samples are left."""
        return 0.0 if len(self._unused) >= self._batch else self._allowance

    def factors(self, points: Array) -> Array:
        """(n, bet), for the (n, d) next points."""
        partners = self._take_partners(len(points))
        payoffs = np.empty((len(points), len(_MEMORIES)))
        for index, feature in enumerate(self._features(points)):
            payoffs[index] = self._payoffs(feature, partners[index] if index < len(partners) else None)
        return (1 + payoffs[..., None] * self._stakes).reshape(len(points), -1)

    def _features(self, points: Array) -> Array:
        return self._kernel.matrix(points, self._landmarks) @ self._basis

    def _take_partners(self, wanted: int) -> Array:
        """The mean features of the next batches of unused reference samples, while they last."""
        batches = min(wanted, len(self._unused) // self._batch)
        taken, self._unused = np.split(self._unused, [batches * self._batch])
        return self._features(taken).reshape(batches, self._batch, self._basis.shape[1]).mean(axis=1)

    def _payoffs(self, feature: Array, partner: Array | None) -> Array:
        """f(y) − f(x) − r for each f, which only then moves towards the stream."""
        if partner is None:
            gap = feature - self._reference_mean
            radius = self._radius + self._allowance
        else:
            gap = feature - partner
            radius = self._radius
            self._seen_sum += self._batch * partner
            self._seen += self._batch
        norms = np.sqrt((self._directions**2).sum(axis=1))
        payoffs = self._directions @ gap / np.maximum(norms, _TINY) - radius
        self._directions += (feature - self._seen_sum / self._seen - self._directions) / _MEMORIES
        return payoffs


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
