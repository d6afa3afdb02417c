"""What one plan hands to the next solve."""

from typing import NamedTuple

import numpy as np

from drmpc._shared.types import Array
from drmpc.control.plan import Status
from drmpc.control.scenario.robust import Cuts
from drmpc.control.solvers.compiled.trajectories import shift_mean
from drmpc.control.solvers.policies import PolicyKind
from drmpc.control.solvers.solution import Solution
from drmpc.control.solvers.stages import Stages
from drmpc.control.solvers.task import Task

_COARSEN = 50.0  # Half the substeps have about 16 times the error, so they still fit after this.


class Solved(NamedTuple):
    """The task that was solved in the end, its solution, and the cuts for the next plan."""

    task: Task
    solution: Solution
    cuts: Cuts | None


class WarmStart(NamedTuple):
    """`w`, `curved` and `multipliers` are those of the last `Solution`. No array in it belongs to a controller."""

    policy: PolicyKind
    w: Array | None
    substeps: int
    curved: bool
    gain: Array | None
    cuts: Cuts | None = None
    multipliers: Array | None = None

    def fits(self, policy: PolicyKind, stages: Stages, scenarios: int) -> bool:
        """Whether a controller of this kind can use it. It may come from another one."""
        if self.policy != policy:
            return False
        if self.w is None:
            return True
        variables, steps, count = self.w.shape
        return variables == stages.m and steps == stages.horizon + 1 and count in (1, scenarios)

    def shifted(self, weights: Array) -> Array | None:
        """`w` one step on. The mean moves up, while the spread around it belongs to the distance from now."""
        if self.w is None:
            return None
        w = np.empty(self.w.shape)
        shift_mean(np.ascontiguousarray(self.w), weights, w)
        return w

    def shifted_multipliers(self) -> Array | None:
        """`multipliers` one step on. None until a solve has succeeded."""
        if self.multipliers is None or not self.multipliers.size:
            return self.multipliers
        return np.concatenate([self.multipliers[:, 1:], self.multipliers[:, -1:]], axis=1)

    def after(self, solved: Solved, tried: Array | None) -> "WarmStart":
        """The start that a solve from `tried` leaves. A failure leaves `tried`, unless it only ran out of time."""
        task, solution, cuts = solved
        if not solution.usable:
            is_unfinished = solution.status is Status.OUT_OF_BUDGET and np.isfinite(solution.w).all()
            if not is_unfinished:
                return self._replace(w=tried)
        w = solution.w if solution.progress is None else solution.progress
        substeps = solution.substeps
        if substeps > 1 and solution.error * _COARSEN < task.stages.problem.model.accuracy:
            substeps //= 2
        return WarmStart(self.policy, w, substeps, solution.curved, task.gain, cuts, solution.multipliers)
