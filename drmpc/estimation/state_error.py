"""The error of an estimator that states no covariance, as trial episodes show it."""

import numpy as np

from drmpc._shared.types import Array
from drmpc.modeling.state_error import StateError


class PilotErrors:
    """The errors seen in trial episodes, (episode, step, nx), for estimators that state no covariance.

    Few episodes cannot show one step's tails, so shapes are pooled over the steps and scaled to each.

    Attributes:
        scales: The root mean square error, (step, nx).
        shapes: The errors in units of their step's scale, (nx, sample).
    """

    def __init__(self, errors: Array) -> None:
        seen = np.isfinite(errors).all(axis=2)
        if not seen.any(axis=0).all():
            raise ValueError("every trial episode diverged, so the error of the estimate cannot be measured")
        self.scales = np.sqrt(np.nanmean(errors**2, axis=0))
        self.shapes = (errors / np.where(self.scales > 0, self.scales, 1.0))[seen].T.copy()

    def at(self, step: int) -> StateError:
        """Errors of this step's size."""
        scale = self.scales[step, :, None]
        shapes = self.shapes
        return StateError(lambda rng, count: scale * shapes[:, rng.integers(shapes.shape[1], size=count)])
