"""Hands the error of a state estimate to a certified controller."""

from collections.abc import Callable, Mapping
from dataclasses import replace

import numpy as np
from numpy.typing import ArrayLike

from drmpc._shared.types import Array
from drmpc.modeling import Draws, Model, Uncertainty
from drmpc.modeling.recorded import Key

ErrorSource = Callable[[np.random.Generator, int], Array]  # (rng, count) -> (nx, count)


class WithStateError(Uncertainty):
    """`base` with its initial-state error replaced by one that may be correlated across states."""

    def __init__(self, base: Uncertainty, error: ErrorSource) -> None:
        super().__init__(
            constant=base.constant,
            per_step=base.per_step,
            initial_state=base.initial_state,
            period=base.period,
        )
        self._base = base
        self._error = error

    def _with_records(self, change: Callable[[Key, Array], Array], period: int | None) -> Uncertainty:
        return WithStateError(self._base._with_records(change, period), self._error)

    def draw(
        self,
        model: Model,
        count: int,
        steps: int,
        rng: np.random.Generator | int | None = None,
        *,
        rows: Mapping[str, ArrayLike] | None = None,
    ) -> Draws:
        rng = np.random.default_rng(rng)
        draws = self._base.draw(model, count, steps, rng, rows=rows)
        return replace(draws, initial_state=self._error(rng, count))


def gaussian(covariance: Array) -> ErrorSource:
    """Normal errors. The covariance may be singular."""
    values, vectors = np.linalg.eigh(covariance)
    factor = vectors * np.sqrt(np.maximum(values, 0.0))
    return lambda rng, count: factor @ rng.standard_normal((len(factor), count))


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

    def at(self, step: int) -> ErrorSource:
        """Errors of this step's size."""
        scale = self.scales[step, :, None]
        shapes = self.shapes
        return lambda rng, count: scale * shapes[:, rng.integers(shapes.shape[1], size=count)]
