"""Known parameters that differ by episode, and how far ahead a controller is told of them."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

from drmpc._shared.checks import finite_array
from drmpc._shared.types import Array, Indices
from drmpc.modeling.expressions.layout import by_name
from drmpc.modeling.problem import MAX_HORIZON


@dataclass(frozen=True, eq=False)
class Forecast:
    """One parameter of each episode. Past the end, a gap or the `lead`, a controller is told the last value before.

    Attributes:
        values: What the plant meets, (episode, time, size), with NaN in the gaps.
        lead: How many steps ahead a controller is told those.
        issued: What it is told for the steps after the `lead`, as it stood at each time: (episode, time, step, size).
    """

    values: Array
    lead: int = MAX_HORIZON
    issued: Array | None = None

    def told(self, episode: int, time: int, horizon: int) -> Array:
        """What a controller knows at this time, (horizon + 1, size)."""
        known = self.values[episode, time : time + min(self.lead, horizon) + 1]
        if self.issued is not None:
            known = np.concatenate([known, self.issued[episode, time]])
        is_gap = np.isnan(known).any(axis=1)
        usable = is_gap.argmax() if is_gap.any() else len(known)
        return known[np.minimum(np.arange(horizon + 1), usable - 1)]

    def met(self, episodes: range, times: Indices) -> tuple[Array, Array]:
        """The values when the steps at these times begin, and when they end. Each is (size, step, episode)."""
        values = self.values[episodes.start : episodes.stop]
        start = values[:, times]
        end = values.take(times + 1, axis=1, mode="clip")
        return start.T, np.where(np.isnan(end), start, end).T


def read_forecasts(given: Mapping[str, ArrayLike] | None, episodes: int, steps: int) -> dict[str, Forecast]:
    """The argument `forecasts` of `simulate`."""
    forecasts = {}
    for name, array in by_name("forecasts", given).items():
        argument = f"forecasts[{name!r}]"
        values = finite_array(argument, array)
        if values.ndim not in (2, 3) or len(values) != episodes or values.shape[1] < steps:
            raise ValueError(
                f"{argument} must be (episode, step) or (episode, step, size), with {episodes} episodes and at least "
                f"{steps} steps, got {values.shape}. One that all episodes share is a profile of the problem"
            )
        forecasts[name] = Forecast(np.atleast_3d(values).copy())
    return forecasts
