"""A log as one episode. Its gaps are cut out, so the episode has only steps that were recorded."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from drmpc._shared.types import Array, Indices


@dataclass(frozen=True, eq=False)
class ReplayedLog:
    """Where the steps of the episode lie in the log. It meets the rows of its uncertainty in their order.

    The plant stands still in a gap. Only its last states, which remember the disturbances, are read anew.

    Attributes:
        clock: Each step's count on the clock that profiles and forecasts follow, (step,).
        resumed: By the first step after each gap, those last states.
        times: When each step begins, as numbers or as `datetime64`, (step,).
        timezone: That of the log, if it has one. `times` are then in UTC.
    """

    clock: Indices
    resumed: Mapping[int, Array]
    times: np.ndarray
    timezone: str

    def resume(self, step: int, x: Array) -> None:
        """Bring up to date, in place, the states (nx, n) with which the first step after a gap begins."""
        logged = self.resumed[step]
        x[len(x) - len(logged) :] = np.where(np.isfinite(x).all(axis=0), logged[:, None], np.nan)
