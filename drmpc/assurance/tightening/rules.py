"""Rules that say how far a plan's margins must come down."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
from numpy.typing import NDArray

from drmpc._shared.types import Array
from drmpc.assurance.tightening.quantile_rule import needed_shifts
from drmpc.control import Plan
from drmpc.risk.certificates.margin_table import MarginTable
from drmpc.risk.certificates.requirement import Requirement


@dataclass(frozen=True)
class Trial:
    """A solved plan, replayed on samples that do not certify it. Flat arrays list (row, step) row by row."""

    plan: Plan
    rollout: Any  # With `margins` (row, step, sample), `states`, `inputs` and `draws`
    entries: MarginTable
    requirement: Requirement
    backoff: Array  # Flat: what the plan was solved with
    caution: float  # Standard errors of sampling to keep in hand
    memory: Any  # What the rule returned last time, or None

    @property
    def steps(self) -> int:
        return len(self.backoff) // len(self.plan.problem.rows)

    def within_reach(self, reach: Array) -> NDArray[np.bool_]:
        """The imposed entries that could need a back-off if they must clear their largest margin by `reach`."""
        problem, summary = self.plan.problem, self.entries.summary
        imposed = problem.enforced[:, : self.steps].ravel() & (self.entries.ends[:, 1] > 0)
        if (
            self.steps < problem.horizon
        ):  # The first step's back-off serves the later ones, however far it is.
            return imposed
        room = -summary.top - reach
        return imposed & ((room < 0) | ((self.backoff > 0) & (room <= summary.spread)))


class BackoffRule(ABC):
    """Pass one as `tighten=`. Whatever the rule, the plan is then certified on other samples."""

    # Whether trials replay the controller's own scenarios, if it has any, and not the many tuning samples
    on_scenarios: ClassVar[bool] = False

    @abstractmethod
    def shifts(self, trial: Trial) -> tuple[Array, Any]:
        """For each entry, by how much its margins are too high; −inf if it needs no back-off. And a memory."""


@dataclass(frozen=True)
class QuantileBackoff(BackoffRule):
    """The default: the worst-case quantile of the margin, which is the least back-off that meets `max_risk`."""

    def shifts(self, trial: Trial) -> tuple[Array, Any]:
        requirement = trial.requirement
        allowed = np.repeat([requirement.allowed[row] for row in trial.plan.problem.rows], trial.steps)
        wanted = trial.within_reach(requirement.ambiguity.clearance(trial.entries.summary.spread, allowed))
        return needed_shifts(trial.entries, wanted, requirement, allowed, trial.caution, trial.memory)
