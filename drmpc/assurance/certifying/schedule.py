"""Divides the time of one step between solving, tightening and certifying.

The clock may depend on the samples, so it never decides when a bound is read off them. It only

- fixes the size of a table before that is drawn, from samples that no earlier table had;
- chooses among sizes that divide δ, where recorded rows are used again;
- ends a sequence of looks, whose bounds all hold together;
- takes a lower level of a calibration's band, which holds at all levels at once.
"""

import math
import time

from drmpc.assurance.certifying.calibration import CalibratedPlan
from drmpc.assurance.certifying.certifier import Certifier, HoldoutOf, Hurry
from drmpc.assurance.certifying.notes import FEWER_SAMPLES
from drmpc.assurance.certifying.pace import Level, Pace
from drmpc.assurance.certifying.verdict import judge, judge_excess
from drmpc.control import Plan, verdict
from drmpc.control.verdict import Verdict
from drmpc.risk.certificates.certificate import Certificate

_LEAST_SOLVE_SHARE = 0.5  # Of the limit, for the first solve, however long the smallest certificate takes


class Schedule:
    """That of a step without a time limit.

    Attributes:
        certifier: Has the samples that tightening aims at.
        due: When tightening must end, by `time.perf_counter`.
        is_limited: Whether there is a limit.
    """

    due = math.inf
    is_limited = False

    def __init__(self, certifier: Certifier) -> None:
        self.certifier = certifier

    def allows_solve(self) -> bool:
        """Whether one more fits."""
        return True

    def allows_trial(self) -> bool:
        """Whether a plan can be judged on the tuning samples."""
        return True

    def allows_search(self) -> bool:
        """Whether it can on the many samples of a precise search too."""
        return True

    def allows_retry(self) -> bool:
        """Whether one more round and its certificate fit."""
        return True

    def note_trial(self, seconds: float) -> None:
        """Learn from a trial that had no precise search."""

    def certify(
        self,
        plan: Plan,
        holdout: HoldoutOf | None,
        attempt: int,
        share: float,
        calibrated: CalibratedPlan | None,
    ) -> Certificate:
        """`Certifier.certify`, with as many samples as fit."""
        return self.certifier.certify(plan, holdout, attempt, share, calibrated)

    def is_under_floor(self, certificate: Certificate) -> bool:
        """Whether no back-off can meet the allowed risk."""
        return certificate.is_under_floor

    def judge(self, plan: Plan, certificate: Certificate | None, obstacle: str, refusal: str = "") -> Verdict:
        """The verdict on a plan; see `judge`."""
        return judge(plan, certificate, obstacle, refusal)


class TimedSchedule(Schedule):
    """That of a step which must end by `deadline`, and has `limit` seconds in all.

    Attributes:
        first_due: When its first solve must end. A plan matters more than a sharp certificate.
    """

    is_limited = True

    def __init__(self, pace: Pace, deadline: float, limit: float) -> None:
        self._pace = pace
        self._deadline = deadline
        self._levels = pace.levels[pace.choose(limit) :]
        self._level = self._levels[0]
        super().__init__(self._level.certifier)
        least = min(pace.reserve(pace.levels[-1], limit), (1 - _LEAST_SOLVE_SHARE) * limit)
        self.first_due = deadline - least
        self.due = deadline - pace.reserve(self._level, limit)
        # Where a trial and a certificate do not both fit, they take turns. Else the back-offs would never move.
        self._trial_due = deadline if pace.is_untried else self.due
        pace.is_untried = True
        self._is_short = False

    def allows_solve(self) -> bool:
        return time.perf_counter() + self._pace.solve.value <= self.due

    def allows_trial(self) -> bool:
        pace = self._pace
        if time.perf_counter() + pace.trials.value * self._level.trial > self._trial_due:
            return False
        self._trial_due = self.due
        pace.is_untried = False
        return True

    def allows_search(self) -> bool:
        pace = self._pace
        return time.perf_counter() + pace.tables.value * self._level.search + pace.solve.value <= self.due

    def allows_retry(self) -> bool:
        pace = self._pace
        return time.perf_counter() + pace.trials.value * self._level.trial + pace.solve.value <= self.due

    def note_solve(self, seconds: float) -> None:
        """Learn from a solve."""
        self._pace.solve.follow(seconds)

    def note_trial(self, seconds: float) -> None:
        if self._level.trial:
            self._pace.trials.follow(seconds / self._level.trial)

    def certify(
        self,
        plan: Plan,
        holdout: HoldoutOf | None,
        attempt: int,
        share: float,
        calibrated: CalibratedPlan | None,
    ) -> Certificate:
        pace = self._pace
        began = time.perf_counter()
        fitting = (level for level in self._levels if began + pace.certifying(level) <= self._deadline)
        fit = next(fitting, None)
        level = fit or self._levels[-1]
        certifier = level.certifier
        hurry = Hurry(next(pace.serials), self._has_time, may_sample=fit is not None)
        certificate = certifier.certify(plan, holdout, attempt, share * level.share, calibrated, hurry)
        if calibrated is not None and calibrated.covers(certificate.listed):
            return certificate
        if fit is None:
            self._is_short = True
            return certificate
        if calibrated is None:
            self._note_certificate(level, certificate, time.perf_counter() - began)
        self._is_short |= not level.is_full
        return certificate.with_notes(FEWER_SAMPLES) if self._is_short else certificate

    def _has_time(self, seconds: float) -> bool:
        has_time = time.perf_counter() + seconds <= self._deadline
        self._is_short |= not has_time
        return has_time

    def _note_certificate(self, level: Level, certificate: Certificate, seconds: float) -> None:
        further = max(certificate.counts.max() - level.certifier.sizes.first, 0)
        if further or level.certifier.requirement.max_joint_risk is None or not level.per_sample:
            self._pace.tables.follow(seconds / (level.table + further * level.per_sample))

    def is_under_floor(self, certificate: Certificate) -> bool:
        """Finding a floor costs as much as a certificate, so that of the rehearsed plan stands for all."""
        return self._pace.floor is not None

    def judge(self, plan: Plan, certificate: Certificate | None, obstacle: str, refusal: str = "") -> Verdict:
        if certificate is None or certificate.holds:
            return judge(plan, certificate, obstacle)
        if self._pace.floor is not None:
            return self._pace.floor
        was_seen = any(
            shares.max() > certificate.allowed[name] for name, shares in certificate.empirical.items()
        )
        if self._is_short and (obstacle == verdict.MET or (obstacle == verdict.EXCEEDED and not was_seen)):
            obstacle = verdict.OUT_OF_TIME
        return judge_excess(plan, certificate, obstacle, refusal)
