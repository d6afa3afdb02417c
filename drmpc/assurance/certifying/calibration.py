"""One large sample that serves every plan, for margins that are f(plan) + g(draws).

The margins of a reference plan stand for g. Another plan's margins differ from them by one number for each
entry, its offset, which a rollout on a few samples gives. The bounds on g hold at all levels and for all entries
at once, so they cover a plan that was chosen by them, or by the same recorded rows.

A feedback that saturates is not linear. But it is on every sample within the range that its inputs had in the
calibration, if the plan leaves room for that range. Outcomes beyond the range are paid for in the bounds.
"""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from drmpc._shared.types import Array, Indices, Mask
from drmpc.control import Plan
from drmpc.control.planning_data import UsedRows
from drmpc.modeling import ControlProblem, Draws
from drmpc.modeling.round_off import is_round_off, round_off_tolerances
from drmpc.risk.certificates.evidence import Evidence, Figures
from drmpc.risk.certificates.layout import Number
from drmpc.risk.certificates.margin_table import DrawCounts
from drmpc.risk.certificates.tail_bounds import TailBounds

_AGREEMENT = 1e-3  # Of an entry's spread. Offsets that differ by more between samples are lost to round-off.


class Entries(NamedTuple):
    """The same entries in two numberings.

    Attributes:
        own: As flat entries of the plan's certificate.
        replayed: As flat entries of the calibration's rollouts, which may have more rows and fewer steps.
        steps: Their places along the horizon.
    """

    own: Indices
    replayed: Indices
    steps: Indices


@dataclass(frozen=True, eq=False)
class Calibration:
    """What is known of g.

    Attributes:
        problem: What is replayed: the plan's problem, with any bounds on its feedback as further rows.
        anchors: A few of the samples.
        on_anchors: The reference plan's margins on them, (replayed entry, sample).
        uncertain: The entries that have `tails`.
        tails: The bounds on g.
        mean: That of g, for the `uncertain` entries.
        spread: Its standard deviation.
        top: Its largest value.
        certain: The entries that no draw reaches.
        saturations: The entries of the bounds on the feedback, which only the rollouts have.
        reached: The largest g of each of those; +inf if it is not additive.
        draws: The draws behind every entry of the certificate.
        share: The part of δ that the calibration spends.
        rows: The recorded rows that it rests on.
        probe: Enough of the samples to show the range of the draws.
    """

    problem: ControlProblem
    anchors: Draws
    on_anchors: Array
    uncertain: Entries
    tails: TailBounds
    mean: Array
    spread: Array
    top: Array
    certain: Entries
    saturations: Entries
    reached: Array
    draws: DrawCounts
    share: float
    rows: UsedRows
    probe: Draws

    def place(self, plan: Plan) -> "CalibratedPlan":
        """A plan's figures. Its policy must be the one that was calibrated, but for its inputs and reference."""
        if plan.replay is not None or plan.problem is not self.problem:
            plan = replace(plan, replay=None, problem=self.problem)
        margins = plan.rollout(self.anchors, steps=self.anchors.steps).margins.reshape(self.on_anchors.shape)
        with np.errstate(invalid="ignore"):
            differences = margins - self.on_anchors
            highest = differences.max(axis=1)
            round_off = highest - differences.min(axis=1)
            offsets = highest + round_off

        uncertain = self.uncertain
        is_sure = round_off[uncertain.replayed] <= _AGREEMENT * self.spread
        own = np.where(is_sure, offsets[uncertain.replayed], np.inf)
        # A solver may end a hair over a limit that the largest outcome of a bounded noise just meets.
        just_meets = is_round_off(self.top + own, self.spread, self._tolerances[uncertain.replayed])
        own[just_meets] = -self.top[just_meets]
        linear_steps = self.anchors.steps
        if len(self.reached):
            has_room = self.reached + offsets[self.saturations.replayed] <= 0
            linear_steps = self.saturations.steps.min(where=~has_room, initial=linear_steps)
        return CalibratedPlan(self, own, uncertain.steps < linear_steps, self._certain_margins(margins))

    @cached_property
    def _tolerances(self) -> Array:
        return np.repeat(round_off_tolerances(self.problem), self.anchors.steps)

    def _certain_margins(self, margins: Array) -> Array:
        if not len(self.certain.own):
            return np.empty(0)
        problem = self.problem
        rows = self.certain.replayed // self.anchors.steps
        values = (
            margins[self.certain.replayed].max(axis=1) - (problem.tolerances * problem.tolerance_given)[rows]
        )
        return np.where(
            is_round_off(values, np.zeros(1), self._tolerances[self.certain.replayed]), 0.0, values
        )


class Shortfall(NamedTuple):
    """What tightening needs to know of some entries.

    Attributes:
        shifts: By how much each margin is too high; −inf if it needs no back-off.
        mean: Its mean.
        spread: Its standard deviation.
    """

    shifts: Array
    mean: Array
    spread: Array


@dataclass(frozen=True, eq=False)
class CalibratedPlan:
    """A plan as a calibration sees it.

    Attributes:
        calibration: That calibration.
        offsets: For its uncertain entries, the plan's margin less g; +inf where the rollout diverged.
        is_linear: For the same entries, whether the feedback has room up to them.
        certain: The margins of its certain entries.
        evidence: Takes the place of fresh samples if the calibration has used all recorded rows.
    """

    calibration: Calibration
    offsets: Array
    is_linear: Mask
    certain: Array
    evidence: Evidence | None = None

    @property
    def covered(self) -> Mask:
        """The flat entries that need no samples. The arrays below hold for those alone."""
        return self._by_entry(self.is_linear, True)

    @property
    def figures(self) -> Figures:
        """Those of every flat entry."""
        found = self.calibration.tails.figures(-self.offsets)
        violated = self.certain > 0
        return Figures(
            self._by_entry(found.risk, violated),
            self._by_entry(found.bandwidth, np.nan),
            self._by_entry(found.empirical, violated),
            self._by_entry(found.overshoot, np.maximum(self.certain, 0)),
            self._by_entry(found.counts, found.counts.max()),
        )

    @property
    def floors(self) -> Array:
        """The risk that no back-off removes."""
        return self._by_entry(self.calibration.tails.floors, 0.0)

    @property
    def shortfall(self) -> Shortfall:
        """A margin that diverged gets no back-off, since none would mend it."""
        calibration = self.calibration
        shifts = self._by_entry(calibration.tails.needed + self.offsets, self.certain)
        mean = self._by_entry(calibration.mean + self.offsets, self.certain)
        return Shortfall(
            np.where(shifts < np.inf, shifts, -np.inf), mean, self._by_entry(calibration.spread, 0.0)
        )

    def _by_entry(self, uncertain: NDArray[Number], certain: ArrayLike) -> NDArray[Number]:
        calibration = self.calibration
        values = np.zeros(len(calibration.draws.per_entry), uncertain.dtype)
        values[calibration.uncertain.own] = uncertain
        values[calibration.certain.own] = certain
        return values
