"""The error of an estimator that states no covariance, as trial episodes show it."""

import numpy as np

from drmpc._shared.types import Array
from drmpc.modeling.state_error import StateError

_ROUND_OFF = 1e-9  # A spread of this share of an error's size is none.


class PilotErrors:
    """The errors seen in trial episodes, (episode, step, nx), for estimators that state no covariance.

    Few episodes cannot show one step's tails, so the steps share their shapes. Each has its own mean and spread.
    """

    def __init__(self, errors: Array) -> None:
        self._is_seen = np.asarray(np.isfinite(errors).all(axis=2))
        if not self._is_seen.any(axis=0).all():
            raise ValueError("every trial episode diverged, so the error of the estimate cannot be measured")
        errors = np.where(self._is_seen[:, :, None], errors, np.nan)
        self._means = np.nanmean(errors, axis=0)
        spreads = np.nanstd(errors, axis=0)
        self._varies = spreads > _ROUND_OFF * np.abs(self._means)
        self._spreads = np.where(self._varies, spreads, 0.0)
        self._shapes = (errors - self._means) / np.where(self._varies, spreads, np.inf)

    def at(self, step: int) -> StateError:
        """Errors of this step's mean and spread."""
        # A step in which a state's error is always the same, as the first often is, would thin out its tails.
        has_shape = self._varies[:, self._varies[step]].all(axis=1)
        episodes, steps = np.nonzero(self._is_seen & has_shape)

        def sample(rng: np.random.Generator, count: int) -> Array:
            chosen = rng.integers(len(steps), size=count)
            errors = self._means[step] + self._spreads[step] * self._shapes[episodes[chosen], steps[chosen]]
            return np.ascontiguousarray(errors.T)

        return StateError(sample)
