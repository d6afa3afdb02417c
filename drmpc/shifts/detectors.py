"""The sequential tests behind `ShiftMonitor`, and the choice of one for a set."""

from typing import Protocol

import numpy as np

from drmpc._shared.types import Array
from drmpc.risk.kernels.kernels import Kernel
from drmpc.risk.losses.losses import Violation
from drmpc.risk.losses.regions import Box, Polytope
from drmpc.risk.losses.samples import Samples
from drmpc.risk.sets.base import AmbiguitySet
from drmpc.shifts.sequential_test import ShiftTest

# The samples that shape a test are this share of all, up to a number that is ample for a bandwidth.
_SHAPING_SHARE = 0.25
_MOST_SHAPING = 2000

# Shares of the samples beyond the levels that are watched. The largest sees a spread that shrinks.
_TAIL_SHARES = (0.02, 0.15, 0.5, 0.7)
_SAMPLING_SHARE = 0.2  # Of the false alarms, for reference samples that misrepresent their source
_STAKES = np.array([0.02, 0.06, 0.2, 0.6])  # Shares of the wealth; the best is near the excess frequency.
_PATIENCE = 500.0  # Half of the wealth has joined after this many steps.
_MOST_WEALTH = 1e200  # Keeps the products finite.


class Detector(Protocol):
    """While a stream stays inside the set, its evidence ever reaches 1 with at most the chance of a false alarm."""

    @property
    def blind_spot(self) -> float:
        """As in `ShiftMonitor`."""

    def update(self, points: Array) -> Array:
        """The evidence after each of the (n, d) next points."""


def detector_for(ambiguity: AmbiguitySet, shuffled: Array, false_alarm: float) -> Detector:
    """For the set around the source of (n, d) independent samples in random order."""
    shaping, reference = np.split(shuffled, [min(int(_SHAPING_SHARE * len(shuffled)), _MOST_SHAPING)])
    ball = ambiguity.enclosing_ball(Samples.even(shaping))
    if ball is None:
        return TailDetector(ambiguity, shaping, reference, false_alarm)
    kernel, radius = ball
    return KernelDetector(kernel, radius, shaping, reference, false_alarm)


class KernelDetector:
    """Bets that the stream has left an MMD ball."""

    def __init__(
        self, kernel: Kernel, radius: float, shaping: Array, reference: Array, false_alarm: float
    ) -> None:
        if kernel.table(shaping.shape[1]) is None:
            raise ValueError(
                f"the monitor needs a bounded radial kernel, such as the Gaussian, got {kernel!r}"
            )
        self._test = ShiftTest(kernel, radius, shaping, reference, false_alarm)

    @property
    def blind_spot(self) -> float:
        return 0.0 if self._test.is_paired else float(self._test.allowance)

    def update(self, points: Array) -> Array:
        return self._test.update(points) / self._test.threshold


class TailDetector:
    """Bets that a tail of some axis is hit more often than the set allows. It suits any set.

    The set bounds the probability of each tail by some b, with confidence. Inside it, the factor
    1 + stake · (hit / b − 1) has a mean of at most 1, so by Ville's inequality the wealth ever reaches 1 / α with
    probability at most α. Wealth joins over time, 1 in all, so that a late change is found too.
    """

    blind_spot = np.nan

    def __init__(self, ambiguity: AmbiguitySet, shaping: Array, reference: Array, false_alarm: float) -> None:
        dimension = shaping.shape[1]
        space = Box().sized(dimension, "support")
        ambiguity.check_confidence(space)
        directions = np.concatenate([np.eye(dimension), -np.eye(dimension)])
        normals = np.tile(directions, (len(_TAIL_SHARES), 1))
        levels = np.quantile(shaping @ directions.T, 1 - np.array(_TAIL_SHARES), axis=0).ravel()
        delta = _SAMPLING_SHARE * false_alarm / len(levels)
        bounds = np.array(
            [
                ambiguity.confident_bound(reference, Violation(Polytope([normal], [level])), space, delta)[0]
                for normal, level in zip(normals, levels, strict=True)
            ]
        )
        useful = bounds < 1
        if not useful.any():
            raise ValueError(
                f"{ambiguity!r} bounds the probability of no tail, so the monitor could never raise its alarm; "
                "give a smaller set or more samples, and let a set of your own return a witness from solve()"
            )
        self._normals = normals[useful]
        self._levels = levels[useful]
        self._bounds = np.maximum(bounds[useful], np.finfo(float).eps)
        self._threshold = 1 / ((1 - _SAMPLING_SHARE) * false_alarm)
        self._wealth = np.zeros((len(self._bounds), len(_STAKES)))
        self._waiting = 1.0  # The wealth that has yet to join
        self._steps = 0

    def update(self, points: Array) -> Array:
        wealth = np.empty(len(points))
        for index, hits in enumerate(points @ self._normals.T > self._levels):
            self._steps += 1
            joining = self._waiting - _PATIENCE / (_PATIENCE + self._steps)
            self._waiting -= joining
            factors = 1 + np.outer(hits / self._bounds - 1, _STAKES)
            self._wealth = np.minimum((self._wealth + joining) * factors, _MOST_WEALTH)
            wealth[index] = self._wealth.mean() + self._waiting
        return wealth / self._threshold
