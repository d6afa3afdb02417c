"""What one plan hands to the next solve."""

from dataclasses import dataclass

import numpy as np

from drmpc._shared.types import Array
from drmpc.control.plan import Status
from drmpc.control.scenario.robust import Cuts
from drmpc.control.solvers.task import Solution

_COARSEN = 50.0  # Half the substeps have about 16 times the error, so they still fit after this.


@dataclass(frozen=True, eq=False)
class WarmStart:
    policy: str
    w: Array | None  # (m, H + 1, scenario), or one trajectory of means
    substeps: int
    curved: bool
    gain: Array | None
    cuts: Cuts | None = None

    def shifted(self, weights: Array) -> Array | None:
        """One step on. The mean moves up, while the spread around it belongs to the distance from now."""
        if self.w is None:
            return None
        mean = self.w @ weights if self.w.shape[2] > 1 else self.w[:, :, 0]
        w = self.w.copy()
        w[:, :-1] += (mean[:, 1:] - mean[:, :-1])[:, :, None]
        return w

    def fits(self, policy: str, shape: tuple[int, int], scenarios: int) -> bool:
        """Whether a controller of this kind can use it. It may come from another one."""
        return self.policy == policy and (
            self.w is None or self.w.shape in ((*shape, scenarios), (*shape, 1))
        )

    def after(self, solution: Solution, accuracy: float) -> "WarmStart":
        """The start that a solve leaves.

        A failure leaves the one it was given, unless it only ran out of time.
        """
        unfinished = solution.status is Status.OUT_OF_BUDGET and np.isfinite(solution.w).all()
        if not solution.usable and not unfinished:
            return self
        coarser = solution.substeps > 1 and solution.error * _COARSEN < accuracy
        return WarmStart(
            self.policy,
            solution.w,
            solution.substeps // (2 if coarser else 1),
            solution.curved,
            self.gain,
            solution.cuts,
        )
