"""Tells which plans a calibration can serve, and keeps the calibrations."""

from dataclasses import dataclass, replace

import numpy as np

from drmpc._shared.cache import Cache
from drmpc._shared.types import Array, Indices
from drmpc.assurance.certifying.additive import DRAWS, MIXED, PLAN, Varying, margin_flags
from drmpc.assurance.certifying.calibrating import Subject, calibrate, can_calibrate, with_bounds_as_rows
from drmpc.assurance.certifying.calibration import CalibratedPlan, Calibration
from drmpc.assurance.certifying.certifier import Certifier
from drmpc.assurance.certifying.coverage import Coverage
from drmpc.assurance.certifying.forecasts import check_known_values, moved_parameters
from drmpc.control import Plan
from drmpc.risk.certificates.evidence import Between, Evidence
from drmpc.risk.certificates.margin_table import MarginTable
from drmpc.risk.sets.base import AmbiguitySet

_KEPT_FLAGS = 16
_KEPT_CALIBRATIONS = 4  # Each holds up to 16 MB. One controller needs one, or two if its gain is not fixed.
_KEPT_FROM_ROWS = 128  # Trajectories need one for each step of their period, and those are small.


class Calibrator:
    """Finds the calibration of a certifier's plans, where their margins are additive.

    Recorded rows calibrate only if they serve every entry and no gain plays a part. A plan that rests on them
    leaves none to sample, and a gain might have been fitted to them.

    A fitted spread scales the noise by the added states and the known parameters. The rows have no say in those, so
    they count as constants of a calibration that serves the plans of one step.

    Args:
        certifier: Whose plans are calibrated.
        is_hurried: Whether steps have a time limit. Recorded rows that need ever new calibrations are then split,
            unless a plan rests on them all already.
    """

    def __init__(self, certifier: Certifier, *, is_hurried: bool = False) -> None:
        self._certifier = certifier
        problem = certifier.problem
        self._is_recorded = bool(certifier.uncertainty.row_counts)
        self._is_possible = can_calibrate(certifier)
        fit_error = certifier.uncertainty.fit_error
        self._is_fitted = self._is_recorded and fit_error is not None
        self._may_take_rows = not (is_hurried and (self._is_fitted or certifier.uncertainty.trajectories))
        is_added = (
            np.zeros(problem.model.nx, bool) if fit_error is None else fit_error.is_added(problem.model)
        )
        self._within_a_step = Varying(~is_added, np.zeros(problem.model.np, bool))
        self._flags: Cache[tuple[object, ...], Indices] = Cache(_KEPT_FLAGS)
        self._unbounded: Cache[None, Certifier] = Cache(1)
        self._calibrations: Cache[tuple[object, ...], Calibration | None] = Cache(
            _KEPT_FROM_ROWS if self._is_recorded else _KEPT_CALIBRATIONS
        )
        self._of_one_step: Cache[tuple[object, ...], Calibration | None] = Cache(_KEPT_CALIBRATIONS)

    @property
    def may_use_rows(self) -> bool:
        """Whether recorded rows would calibrate the first step of a plan."""
        if not (self._is_possible and self._is_recorded and self._may_take_rows):
            return False
        problem = self._certifier.problem
        flags = self._margin_flags(self._certifier, None if self._is_fitted else (), problem.horizon, PLAN)
        return not (flags[np.arange(len(flags)), problem.lags] & MIXED).any()

    def place(
        self, plan: Plan, *, other: Plan | None = None, may_use_rows: bool = False, may_calibrate: bool = True
    ) -> CalibratedPlan | None:
        """A solved plan's figures by calibration, or None if it has none.

        Args:
            plan: The plan.
            other: An earlier plan of the same controller. If its gain is another, that is not worth calibrating.
            may_use_rows: Whether all recorded rows may be used. They also are if either plan rests on them already.
            may_calibrate: Whether there is time for a new calibration. With no rows left to sample, one is made anyway.
        """
        certifier = self._certifier
        if not self._is_possible or plan.state_error is not None or plan.problem is not certifier.problem:
            return None
        data = plan.planning_data + (() if other is None else other.planning_data)
        are_rows_spent = self._is_recorded and (certifier.rests_on_all_rows(data) or _took_all_rows(other))
        if self._is_recorded and not ((may_use_rows and self._may_take_rows) or are_rows_spent):
            return None
        coverage = certifier.coverage(plan)
        subject = self._subject(plan, coverage, other, are_rows_spent)
        if subject is None:
            return None
        key = subject.key
        kept = self._calibrations if subject.start is None else self._of_one_step
        if not (may_calibrate or are_rows_spent or key in kept):
            return None
        calibration = kept.get(key, lambda: calibrate(subject, certifier.requirement.ambiguity))
        if calibration is None:
            return None
        check_known_values(plan, certifier.uncertainty, calibration.probe)
        placed = calibration.place(plan)
        if not self._is_recorded:
            return placed
        return replace(placed, evidence=_AllRows(subject, plan, placed))

    def _subject(
        self, plan: Plan, coverage: Coverage, other: Plan | None, are_rows_spent: bool
    ) -> Subject | None:
        certifier = self._certifier
        problem = plan.problem
        # No later input moves the steps that the scope "first_step" lists.
        follows_policy = (certifier.scope or plan.scope) == "plan"
        gain = _gain(plan) if follows_policy else None
        if follows_policy and plan.replay is not None:
            return None
        later_inputs = PLAN
        if gain is not None:
            other_gain = None if other is None else _gain(other)
            is_fixed = other_gain is None or np.array_equal(gain, other_gain)
            later_inputs = PLAN | DRAWS
            if not is_fixed or self._is_recorded or problem.model.integer or problem.imported_profiles:
                later_inputs = MIXED
                gain = None

        replayer = certifier
        if gain is not None and np.isfinite([problem.input_lower, problem.input_upper]).any():
            replayer = self._unbounded.get(None, lambda: with_bounds_as_rows(certifier))
        flags = self._margin_flags(replayer, moved_parameters(plan), coverage.steps, later_inputs)
        known = None
        start = None
        if (self._is_fitted or are_rows_spent) and (flags[coverage.listed] & MIXED).any():
            # Without a fit, a parameter that scales the noise has left its nominal value, and no rows are left to
            # sample. The rows had no say in it either.
            known = plan.parameters
            start = np.where(self._within_a_step.states, np.nan, plan.x) if self._is_fitted else None
            flags = self._margin_flags(replayer, None, coverage.steps, later_inputs)
        column = certifier.uncertainty.first_column(plan.step, coverage.steps)
        has_feedback = later_inputs != PLAN
        limits = certifier.fit_limits(plan)
        return Subject(certifier, replayer, coverage, flags, gain, has_feedback, column, known, start, limits)

    def _margin_flags(
        self, replayer: Certifier, moved: tuple[int, ...] | None, steps: int, later_inputs: int
    ) -> Indices:
        """For plans whose states, profiles and `moved` parameters differ; with None, for those of one step."""

        def find() -> Indices:
            problem = replayer.problem
            varying = self._within_a_step
            if moved is not None:
                parameters = problem.model.parameters.mask(problem.profiles)
                parameters[list(moved)] = True
                varying = Varying(np.ones(problem.model.nx, bool), parameters)
            return margin_flags(problem, replayer.uncertainty, varying, steps, later_inputs)

        return self._flags.get((replayer, moved, steps, later_inputs), find)


def _took_all_rows(plan: Plan | None) -> bool:
    """Whether it did so of any record. If that has grown since, the new rows alone would be too few to sample."""
    return (
        plan is not None and plan.certificate is not None and isinstance(plan.certificate.evidence, _AllRows)
    )


def _gain(plan: Plan) -> Array | None:
    return None if plan.policy is None else plan.policy.gain


@dataclass(eq=False)
class _AllRows(Evidence):
    """The plan rests on every recorded row, so only bounds that hold for all plans at once are proven."""

    subject: Subject
    plan: Plan
    placed: CalibratedPlan

    def __post_init__(self) -> None:
        self.draws = self.placed.calibration.draws
        self.delta = self.placed.calibration.tails.least_delta

    def table(self) -> MarginTable:
        samples = self.subject.holdout.certifying(self.plan.step, self.subject.coverage.steps)
        return self.subject.certifier.observe(self.plan, samples).entries

    def risks(self, ambiguity: AmbiguitySet, chosen: Indices) -> Array:
        calibration = calibrate(self.subject, ambiguity)
        assert calibration is not None  # The set has no say in that.
        return calibration.place(self.plan).figures().risk[chosen]

    def floors(self, ambiguity: AmbiguitySet, chosen: Indices) -> Array:
        return self.placed.floors[chosen]

    def between(self, peaks: MarginTable, ambiguity: AmbiguitySet, chosen: Indices, risks: Array) -> Between:
        """The largest margin within a step is not additive, so the rows can only raise a suspicion."""
        return super().between(peaks, ambiguity, chosen, risks)._replace(risk=np.ones(len(chosen)))

    def joint(self, ambiguity: AmbiguitySet, chosen: Indices, risks: Array) -> float:
        return min(float(risks.sum()), 1.0)
