"""Rules that say how far a plan's margins must come down."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import ClassVar, NamedTuple

import numpy as np

from drmpc._shared.types import Array, Mask
from drmpc.assurance.tightening.joint_rule import joint_shifts
from drmpc.assurance.tightening.tracking import Tracked, tracked_shifts
from drmpc.control import Plan
from drmpc.modeling import Rollout
from drmpc.risk.certificates.margin_table import MarginTable, is_counted
from drmpc.risk.certificates.requirement import Requirement

_REACH_PER_DECADE = 0.7  # In standard deviations, which is more than a normal tail needs


@dataclass(frozen=True)
class Trial:
    """A solved plan, replayed on samples that do not certify it.

    An entry is one row of the problem at one step. Flat arrays list the entries row by row.

    Attributes:
        plan: The plan.
        rollout: Its run on the samples, with `margins` (row, step, sample), `states`, `inputs` and `draws`.
        entries: The margins as `values` (entry, sample), and their `summary`: `mean`, `spread` and `top`.
        requirement: What the certificate must show: `ambiguity`, `allowed` by row, and `confidence`.
        backoff: What tightening has added to each entry so far.
        adjustable: The entries that are judged and that an input can move. Only those get a back-off.
        caution: How many standard errors of sampling to keep in hand.
        memory: What the rule returned last time, or None.
        precise: Gives the `entries` on many more samples, where those are only a few.
    """

    plan: Plan
    rollout: Rollout
    entries: MarginTable
    requirement: Requirement
    backoff: Array
    adjustable: Mask
    caution: float
    memory: object
    precise: Callable[[], MarginTable] | None = None

    @property
    def steps(self) -> int:
        """The number of steps that are replayed."""
        return len(self.backoff) // len(self.plan.problem.rows)

    def within_reach(self, reach: Array) -> Mask:
        """The adjustable entries that could need a back-off.

        Args:
            reach: For each entry, the most by which the limit may have to clear its largest margin.
        """
        problem = self.plan.problem
        summary = self.entries.summary
        imposed = self.adjustable & (self.entries.ends[:, 1] > 0)
        if self.steps < problem.horizon:
            return imposed  # A back-off serves the later steps too, however far its own is from the limit.
        if problem.model.integer:
            return imposed  # The next plan may jump to any limit.
        room = -summary.top - reach
        is_near = room <= summary.spread
        if self.plan.margins is not None:
            # A plan that sits on its back-off would go straight back to the limit without it.
            is_near |= self.plan.margins[:, : self.steps].ravel() + self.backoff >= -summary.spread
        return imposed & ((room < 0) | ((self.backoff > 0) & is_near))


class BackoffRule(ABC):
    """How back-offs are found. Pass one as `tighten=`. Whatever the rule, other samples then certify the plan.

    Attributes:
        on_scenarios: Whether trials replay the plan's own scenarios, if it has any, and not the many tuning
            samples.
        aims_at_risk: Whether the rule aims at `max_risk`. If so, a certificate that fails all the same gets a
            second, more cautious attempt.

    Example:
        >>> class ThreeSigma(dr.BackoffRule):
        ...     def shifts(self, trial):
        ...         summary = trial.entries.summary
        ...         return summary.mean + 3 * summary.spread, None
    """

    on_scenarios: ClassVar[bool] = False
    aims_at_risk: ClassVar[bool] = False

    @abstractmethod
    def shifts(self, trial: Trial) -> tuple[Array, object]:
        """Judge a trial plan. It is called after each solve, so several times in a step.

        Args:
            trial: The plan with its margins.

        Returns:
            For each entry, by how much its margins are too high, or −inf if it needs no back-off; and
            anything that the next call should find in `trial.memory`.
        """


class _Searches(NamedTuple):
    """What the default rule last found, of each entry and of the largest margin."""

    own: Tracked | None = None
    joint: Tracked | None = None


@dataclass(frozen=True)
class QuantileBackoff(BackoffRule):
    """The default: the worst-case quantile of the margin, which is the least back-off that meets `max_risk`."""

    aims_at_risk = True

    def shifts(self, trial: Trial) -> tuple[Array, object]:
        """See `BackoffRule.shifts`.

        Args:
            trial: The plan with its margins.
        """
        requirement = trial.requirement
        allowed = np.repeat([requirement.allowed[row] for row in trial.plan.problem.rows], trial.steps)
        spread = trial.entries.summary.spread
        reach = requirement.ambiguity.clearance(spread, allowed)
        if trial.precise is not None:  # The largest of a few samples falls short, by more for a smaller risk.
            reach = reach + _REACH_PER_DECADE * -np.log10(allowed) * spread
        wanted = trial.within_reach(reach)
        known = trial.memory if isinstance(trial.memory, _Searches) else _Searches()
        entries = trial.entries
        limit = requirement.max_joint_risk
        if limit is not None and is_counted(requirement.ambiguity, entries.on_draws):
            wanted &= entries.certain | (allowed < limit)  # No entry violates more often than any does.
        shifts, own = tracked_shifts(
            entries, trial.precise, wanted, requirement, allowed, trial.caution, known.own
        )
        if limit is None:
            return shifts, _Searches(own)
        problem = trial.plan.problem
        fixed = (problem.enforced & ~problem.controllable)[:, : trial.steps].ravel()
        together, joint = joint_shifts(
            entries, trial.precise, trial.adjustable, fixed, requirement, trial.caution, known.joint
        )
        return np.maximum(shifts, together), _Searches(own, joint)
