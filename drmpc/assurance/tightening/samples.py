"""The samples of one tightened step, and the account of those that had a say in its plan."""

import time
from dataclasses import replace
from functools import cache, partial
from typing import NamedTuple

import numpy as np

from drmpc._shared.types import Array, Mask
from drmpc.assurance.certifying.calibration import CalibratedPlan, Shortfall
from drmpc.assurance.certifying.calibrator import Calibrator
from drmpc.assurance.certifying.certifier import Certifier, Observation
from drmpc.assurance.certifying.coverage import Coverage
from drmpc.assurance.certifying.estimated import with_state_error
from drmpc.assurance.certifying.schedule import Schedule
from drmpc.assurance.holdout.holdout import Holdout, SampleSet
from drmpc.assurance.tightening.rules import BackoffRule, QuantileBackoff, Trial
from drmpc.control import Plan
from drmpc.control.planning_data import PlanningData, merged
from drmpc.risk.certificates.certificate import Certificate
from drmpc.risk.certificates.margin_table import MarginTable


class _Latitude(NamedTuple):
    """In standard deviations of a margin. Both spare solves, where the need moves with the plan."""

    cushion: float  # Is added to a back-off
    excess: float  # An active back-off that is too large by more is relaxed.


_CALIBRATED = _Latitude(cushion=0.003, excess=0.015)  # The need is known, and does not move.
_SEQUENTIAL = _Latitude(cushion=0.01, excess=0.02)  # Their sum can add to the sampling error of the need.
_FIXED = _Latitude(cushion=0.04, excess=0.2)  # A fixed number of samples errs by more than this.


class Demand(NamedTuple):
    """What a trial plan needs. Arrays list the flat entries of its `coverage`.

    Attributes:
        latitude: A `_Latitude` in each row: one for each entry, or one for all.
        memory: What the rule returned.
    """

    shortfall: Shortfall
    latitude: Array
    coverage: Coverage
    memory: object


class StepSamples:
    """Judges each trial plan of a step, and certifies the final one on samples that none of them has seen.

    Entries that are calibrated need no samples for either.

    Args:
        schedule: Says what there is time for, and has the certifier that draws the samples.
        calibrator: Has the calibrations.
        rule: Says how far margins must come down.
        previous: The plan of the step before, or one that was made before the run.

    Attributes:
        planning_data: All that has had a say so far.
    """

    def __init__(
        self, schedule: Schedule, calibrator: Calibrator, rule: BackoffRule, previous: Plan | None
    ) -> None:
        self._schedule = schedule
        self._certifier = schedule.certifier
        self._calibrator = calibrator
        self._rule = rule
        self._previous = previous
        # The state and the back-offs follow from earlier plans, so what those rest on is held out too.
        self.planning_data: PlanningData = () if previous is None else previous.planning_data
        self._is_default = isinstance(rule, QuantileBackoff)
        self._latest: tuple[Plan, CalibratedPlan | None] | None = None

    def add(self, plan: Plan) -> None:
        """Enter a trial plan. Even a failed one steers the search."""
        self.planning_data = merged(plan.planning_data, self.planning_data)

    def demand(self, plan: Plan, backoff: Array, caution: float, memory: object) -> Demand | None:
        """What a trial plan needs, which has this (row, horizon) `backoff`; None if there is no time to tell.

        The other arguments are as in `Trial`.
        """
        coverage = self._certifier.coverage(plan)
        calibrated = self._calibrated(plan) if self._is_default else None
        if calibrated is not None:
            self.planning_data = merged(
                (*plan.planning_data, calibrated.calibration.rows), self.planning_data
            )
            if calibrated.covers(coverage.adjustable_entries):
                return Demand(calibrated.shortfall, np.array([_CALIBRATED]), coverage, memory)
        if not self._schedule.allows_trial():
            return None

        latitude = _SEQUENTIAL if self._is_default and self._certifier.sizes.is_sequential else _FIXED
        left = coverage.adjustable.ravel()
        if calibrated is None:
            shortfall, memory = self.by_rule(plan, backoff, left, caution, memory)
            return Demand(shortfall, np.array([latitude]), coverage, memory)
        covered = calibrated.covered
        sampled, memory = self.by_rule(plan, backoff, left & ~covered, caution, memory)
        shortfall = Shortfall(*np.where(covered, calibrated.shortfall, sampled))
        return Demand(shortfall, np.where(covered[:, None], _CALIBRATED, latitude), coverage, memory)

    def certify(self, plan: Plan, attempt: int, share: float) -> Certificate:
        """The certificate of the final plan. The arguments are those of `Certifier.certify`."""
        calibrated = self._calibrated(plan)
        return self._schedule.certify(plan, partial(self.holdout, plan), attempt, share, calibrated)

    def holdout(self, plan: Plan, certifier: Certifier) -> Holdout:
        """The samples with which a `certifier` may certify a trial plan."""
        tuning = self._needs_tuning(plan)
        return certifier.holdout(plan.planning_data, tuning=tuning, also_used=self.planning_data)

    def _calibrated(self, plan: Plan) -> CalibratedPlan | None:
        if self._latest is None or self._latest[0] is not plan:
            # A run that began by splitting the rows goes on so, since it could not go back.
            is_first = self._previous is None or not self._previous.solved
            may_use_rows = self._is_default and is_first
            placed = self._calibrator.place(
                plan,
                other=self._previous,
                may_use_rows=may_use_rows,
                may_calibrate=not self._schedule.is_limited,
            )
            self._latest = (plan, placed)
        return self._latest[1]

    def by_rule(
        self, plan: Plan, backoff: Array, adjustable: Mask, caution: float, memory: object
    ) -> tuple[Shortfall, object]:
        """What the `adjustable` entries need by the tuning samples, and what the rule returned with that."""
        began = time.perf_counter()
        sizes = self._certifier.sizes
        is_tracked = self._is_default and sizes.few is not None
        entries, rollout, coverage = self.observe(plan, sizes.few if is_tracked else None)

        @cache
        def many() -> MarginTable:
            # A search on the few samples keeps more in hand, and so errs on the cautious side.
            has_time = self._schedule.allows_search()
            return sizes.marked(self.observe(plan, sizes.precise).entries if has_time else entries)

        precise = many if is_tracked else None
        own = backoff[:, : coverage.steps].ravel()
        trial = Trial(
            plan, rollout, entries, self._certifier.requirement, own, adjustable, caution, memory, precise
        )
        shifts, memory = self._rule.shifts(trial)
        if not many.cache_info().currsize:
            self._schedule.note_trial(time.perf_counter() - began)
        return Shortfall(shifts, entries.summary.mean, entries.summary.spread), memory

    def observe(self, plan: Plan, count: int | None) -> Observation:
        """A trial plan on its tuning samples: `count` of them, or the usual number."""
        certifier = self._certifier
        steps = certifier.coverage(plan).steps
        holdout = certifier.holdout(plan.planning_data, tuning=self._needs_tuning(plan))
        self.planning_data = merged((*plan.planning_data, holdout.tuning_data), self.planning_data)
        if plan.draws is None or not self._rule.on_scenarios:
            samples = with_state_error(plan, holdout.tuning(plan.step, steps, count))
            return certifier.observe(plan, samples, keeps_rollout=not self._is_default)
        draws = replace(plan.draws, per_step=plan.draws.per_step[:steps])
        return certifier.observe(
            plan, SampleSet(holdout.uncertainty, draws, strides=np.ones(steps, np.int64)), keeps_rollout=True
        )

    def _needs_tuning(self, plan: Plan) -> bool:
        return plan.draws is None or not self._rule.on_scenarios
