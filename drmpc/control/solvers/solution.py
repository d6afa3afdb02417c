"""What a solver gives back."""

import math
from typing import NamedTuple

import numpy as np

from drmpc._shared.types import Array, Indices, Mask
from drmpc.control.plan import Status
from drmpc.control.solvers.stages import Stages

USABLE = (Status.SOLVED, Status.FEASIBLE)
NO_KEYS = np.empty(0, dtype=np.int64)
NO_MULTIPLIERS = np.empty(0)
# Blame is a violation relative to the largest, which is at most 1, plus these two.
_BLAME_FOR_OUTLYING = 0.05  # It only breaks ties.
_BLAME_FOR_OWN_ROW = 2  # It outweighs any violation of an input bound.
_SAME_BLAME = 1e-6
_LEAST_SPREAD = 1e-3  # Relative to the violation. Scenarios that lie closer than this are not told apart.


class Culprit(NamedTuple):
    """The constraint that a failed solve could not meet."""

    row: int  # Indexes `Stages.names`.
    step: int
    scenario: int | None  # None for the worst-case CVaR.
    size: float  # The violation, back-off included.


class Solution(NamedTuple):
    """The outcome of a solve.

    Attributes:
        status: How it ended.
        solver: The method that found it, for `Plan.solver`.
        w: Every node's variables, (m, H + 1, count), or the scenarios' mean alone, (m, H + 1, 1). A failed
            solve keeps its last iterate here.
        substeps: The integrator's substeps in each step.
        cost: With soft penalties. NaN unless it is usable.
        margins: The worst scenario's, without back-off, (row, H). None unless it is usable.
        multiplier_sums: The multipliers of the problem's rows, times their scale, summed by scenario. Scenarios
            beyond its end have none.
        culprit: The constraint to name if it failed.
        message: Why it failed or stopped early.
        conclusive: Whether another start or solver would say the same.
        error: The relative error of the discretisation, or a bound on it, if it was measured.
        curved: Whether the cost's own Hessian converged slowly, so that the Lagrangian's was used.
        multipliers: Each row's at each step, summed over the scenarios, (row, H + 1). Only `gain="riccati"`
            reads them. They may be left empty, which says that no row is active.
        progress: Under a budget, the last iterate if `w` is an earlier one. The next solve goes on from it.
    """

    status: Status
    solver: str
    w: Array
    substeps: int = 1
    cost: float = math.nan
    margins: Array | None = None
    multiplier_sums: Array = NO_MULTIPLIERS
    culprit: Culprit | None = None
    message: str = ""
    conclusive: bool = False
    error: float = math.inf
    curved: bool = False
    multipliers: Array = NO_MULTIPLIERS
    progress: Array | None = None

    @property
    def usable(self) -> bool:
        """Whether its inputs meet every constraint."""
        return self.status in USABLE


def step_multipliers(stages: Stages, keys: Indices, members: int, multipliers: Array) -> Array:
    """`Solution.multipliers`, from those of the active rows. `keys` are flat indices into (row, H + 1, members)."""
    if not stages.bound_rows or not len(keys):  # Shared inputs have no gain to read them.
        return NO_MULTIPLIERS
    sums = np.bincount(keys // members, multipliers, stages.shift.size).astype(float, copy=False)
    return sums.reshape(stages.shift.shape)


def most_to_blame(violation: Array, apart: Array, own: Mask) -> int:
    """Which of the rows in conflict to name.

    The problem's `own` rows come before input bounds, then the most violated, and among equals the one whose
    scenario lies furthest `apart` from the others, and then the first.
    """
    outlying = np.maximum(apart, 0.0) / (np.abs(apart).max() + _LEAST_SPREAD * violation.max())
    blame = violation / violation.max() + _BLAME_FOR_OUTLYING * outlying + _BLAME_FOR_OWN_ROW * own
    return int((blame >= blame.max() - _SAME_BLAME).argmax())


def scenario_mean(w: Array, weights: Array) -> Array:
    """The mean of a `Solution.w`, (m, H + 1)."""
    return w @ weights if w.shape[2] > 1 else w[:, :, 0]
