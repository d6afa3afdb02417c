"""Turns plans into certificates, on samples that had no part in them."""

import copy
import time
import zlib
from collections.abc import Callable
from dataclasses import replace
from functools import cached_property, partial
from typing import NamedTuple

import numpy as np

from drmpc._shared.cache import Cache
from drmpc._shared.types import Array, Indices
from drmpc.assurance.certifying.calibration import CalibratedPlan
from drmpc.assurance.certifying.coverage import Coverage
from drmpc.assurance.certifying.estimated import check_estimated, estimated_constants, with_state_error
from drmpc.assurance.certifying.forecasts import check_known_values, check_profiles
from drmpc.assurance.certifying.margins import MarginReader
from drmpc.assurance.certifying.notes import NO_SAMPLES, ON_ALL_ROWS, on_plan, on_samples
from drmpc.assurance.certifying.on_demand import PartlyCalibrated, Peaks
from drmpc.assurance.certifying.on_state import StateSpace
from drmpc.assurance.certifying.sample_sizes import SampleSizes, calibration_size
from drmpc.assurance.holdout.dependence import check_independent
from drmpc.assurance.holdout.holdout import Holdout, SampleSet
from drmpc.control import Plan
from drmpc.control.planning_data import Ledger, Look, PlanningData, declare_look
from drmpc.modeling import ControlProblem, Rollout, Uncertainty
from drmpc.risk.certificates.certificate import Certificate
from drmpc.risk.certificates.evidence import Evidence, Figures, KeptSamples, LaterFigures, RedrawnSamples
from drmpc.risk.certificates.margin_table import MarginTable
from drmpc.risk.certificates.requirement import SCOPES, Requirement
from drmpc.risk.certificates.sequential import HasTime, sequential_figures, unlimited
from drmpc.risk.worst_case.radius import covering_radius

# One controller needs two or three of each. A wrapper that switches, and trajectories that end, need more.
_KEPT = 64
_ATTEMPTS_PER_DEPTH = 1_000  # More than any certifier makes, so each depth has streams of its own.
_LARGEST_REUSED = 32_000_000  # In bytes. Just under the most that glibc learns from.
_LATE_ROWS = (
    "on some samples the policy asks a controller that plans with recorded rows, but not on its undisturbed path, "
    "so those rows could not be held out. Let the policy ask that controller on every call, or certify on a "
    "distribution"
)


class Observation(NamedTuple):
    """A plan on some samples."""

    entries: MarginTable
    rollout: Rollout
    coverage: Coverage


HoldoutOf = Callable[["Certifier"], Holdout]


class Hurry(NamedTuple):
    """What a time limit asks of one certificate.

    Attributes:
        serial: Gives it samples of its own.
        has_time: Whether so many seconds are left.
        may_sample: Whether its first table fits.
    """

    serial: int
    has_time: HasTime
    may_sample: bool


class Certifier:
    """Certifies the plans of one problem.

    Args:
        problem: What the plans are about.
        uncertainty: What is sampled.
        requirement: What the certificates must show.
        scope: "plan" or "first_step". None leaves it to each plan.
        samples: Rollouts for each certificate. None takes as many as it needs.
        seed: Fixes all draws.
        tightened: Whether the plans are.

    Raises:
        ValueError: If recorded rows are not independent, or a drawn name has a profile.
    """

    def __init__(
        self,
        problem: ControlProblem,
        uncertainty: Uncertainty,
        requirement: Requirement,
        *,
        scope: str | None,
        samples: int | None,
        seed: int,
        tightened: bool = False,
    ) -> None:
        self.problem = problem
        self.uncertainty = uncertainty
        self.requirement = requirement
        self.scope = scope
        self.samples = samples
        self.seed = seed
        self.sizes = SampleSizes.choose(problem, uncertainty, requirement, samples, tightened=tightened)
        self._states = StateSpace(problem, uncertainty, requirement) if requirement.space == "state" else None
        _keep_freed_tables()
        check_profiles(problem, uncertainty)
        check_independent(uncertainty)
        self._margins = MarginReader(requirement, uncertainty)
        self.allowance = self._margins.allowance
        self._requirements = {scope: replace(requirement, scope=scope) for scope in SCOPES}
        self._coverages: Cache[tuple[object, ...], Coverage] = Cache(_KEPT)
        self._holdouts: Cache[tuple[object, ...], Holdout] = Cache(_KEPT)

    def with_samples(self, samples: int) -> "Certifier":
        """The same with a fixed number of samples. Recorded rows are split as before."""
        other = copy.copy(self)
        other.samples = samples
        other.sizes = SampleSizes(samples, samples, samples, None, self.sizes.chunk)
        other._holdouts = Cache(_KEPT)
        return other

    def coverage(self, plan: Plan) -> Coverage:
        """The entries of `plan` that a certificate is about."""
        problem = plan.problem
        most_steps = problem.horizon
        if self.uncertainty.trajectories:
            to_reach = int(problem.lags.max()) + 1
            most_steps = self.uncertainty.recorded_steps(plan.step, problem.horizon, least=to_reach)
        key = (problem, self.scope or plan.scope, most_steps)
        return self._coverages.get(key, lambda: Coverage.of(*key))

    def holdout(self, planning_data: PlanningData, *, tuning: bool, also_used: PlanningData = ()) -> Holdout:
        """The samples for plans that rest on `planning_data`; see `Holdout`."""
        return self._holdouts.get(
            (planning_data, tuning, also_used),
            lambda: Holdout(
                self.uncertainty,
                self.problem,
                planning_data,
                samples=self.sizes.usual,
                seed=self.seed,
                tuning=tuning,
                also_used=(*also_used, *self._margins.set_aside),
            ),
        )

    @cached_property
    def all_rows(self) -> Holdout:
        """The samples of a calibration. It covers plans that rest on them, so it holds out none of a controller's."""
        size = calibration_size(self.problem, self.uncertainty, self.requirement, self.problem.horizon)
        return Holdout(
            self.uncertainty,
            self.problem,
            (),
            samples=size or self.sizes.usual,
            seed=self.seed,
            tuning=False,
            also_used=self._margins.set_aside,
        )

    def rests_on_all_rows(self, planning_data: PlanningData) -> bool:
        """Whether a calibration on the recorded rows is part of `planning_data`."""
        return self.all_rows.certifying_data in planning_data

    def observe(self, plan: Plan, samples: SampleSet, *, keeps_rollout: bool = False) -> Observation:
        """The plan's margins on `samples`, which cover the steps of its `coverage`.

        Unless it `keeps_rollout` as it was, the rollout's margins may become those of the entries.
        """
        return self.observe_within(plan, samples, self.fit_limits(plan), keeps_rollout=keeps_rollout)

    def fit_limits(self, plan: Plan) -> Array | None:
        """The errors of a fit that `plan` pays for, if any."""
        return self._margins.fit_limits(plan, self.coverage(plan).steps)

    def observe_within(
        self, plan: Plan, samples: SampleSet, fit_limits: Array | None, *, keeps_rollout: bool = True
    ) -> Observation:
        """`observe`, with these errors of a fit in place of the plan's own."""
        draws = samples.draws
        check_estimated(estimated_constants(plan), self.uncertainty, self.requirement.space)
        check_known_values(plan, self.uncertainty, draws)
        if plan.replay is not None and (self.scope or plan.scope) == "first_step" and draws.steps > 1:
            # No later input moves these steps, so a slow policy is not asked.
            plan = replace(plan, replay=None)
        with Ledger() as ledger:
            rollout = plan.rollout(draws, steps=draws.steps)
            rises = self._margins.fit_rises(plan, samples, rollout.margins, fit_limits)
        if draws.rows and any(use.rows and use not in plan.planning_data for use in ledger.data):
            raise ValueError(_LATE_ROWS)
        may_overwrite = not keeps_rollout and self._states is None and plan.replay is None
        entries = self._margins.read(
            plan, samples, rollout.margins, rollout.errors, rises=rises, may_overwrite=may_overwrite
        )
        if self._states is not None:
            entries = self._states.entries(entries, plan, rollout, rises)
        return Observation(entries, rollout, self.coverage(plan))

    def _fresh_samples(
        self, plan: Plan, holdout: Holdout, stream: tuple[int, ...], chunk: int, count: int
    ) -> SampleSet:
        attempt, *serial = stream
        key = [zlib.crc32(plan.x.tobytes()), attempt + _ATTEMPTS_PER_DEPTH * plan.certificate_depth]
        if chunk or serial:
            key += [chunk, *serial]
        return with_state_error(plan, holdout.certifying(plan.step, self.coverage(plan).steps, key, count))

    def table(
        self, plan: Plan, holdout: Holdout, stream: tuple[int, ...], chunk: int, count: int
    ) -> MarginTable:
        """The margins on `count` samples. They are new for each `chunk` and `stream`: (attempt, any serial)."""
        entries = self.observe(plan, self._fresh_samples(plan, holdout, stream, chunk, count)).entries
        return self.sizes.marked(entries)

    def certify(
        self,
        plan: Plan,
        holdout_of: HoldoutOf | None = None,
        attempt: int = 0,
        share: float = 1.0,
        calibrated: CalibratedPlan | None = None,
        hurry: Hurry | None = None,
    ) -> Certificate:
        """The certificate of a plan that has inputs.

        Args:
            plan: The plan.
            holdout_of: Gives the samples that had no part in it, if any are needed. By default all
                that its `planning_data` leaves.
            attempt: Numbers the certificates of one step, each of which gets new samples.
            share: This attempt's part of delta, the allowed chance of a false bound, or of what a calibration leaves.
            calibrated: Its figures by calibration, if it has any.
            hurry: What a time limit asks, if there is one.
        """
        coverage = self.coverage(plan)
        layout = coverage.layout
        requirement = self._requirements[self.scope or plan.scope]
        notes = on_plan(plan, coverage, requirement.scope, self.uncertainty)
        if self.allowance is not None:
            notes.append(self.allowance.note)
        figures: Figures | LaterFigures
        if calibrated is not None and calibrated.evidence is not None:
            declare_look(Look(calibrated.calibration.rows, plan.certificate_depth))
            figures = _looked_up(calibrated, layout.listed, hurry)
            peaks = self._peaks(plan, partial(self.all_rows.certifying, plan.step, coverage.steps))
            notes.append(ON_ALL_ROWS)
            return Certificate.of(figures, calibrated.evidence, layout, requirement, notes=notes, peaks=peaks)

        holdout = self.holdout(plan.planning_data, tuning=False) if holdout_of is None else holdout_of(self)
        declare_look(Look(holdout.certifying_data, plan.certificate_depth))
        stream = (attempt,) if hurry is None else (attempt, hurry.serial)
        table = partial(self.table, plan, holdout, stream)
        later = partial(table, 0, self.sizes.usual)
        delta = None if requirement.delta is None else share * requirement.delta
        peaks = self._peaks(plan, partial(self._fresh_samples, plan, holdout, stream, 0, self.sizes.usual))
        may_sample = hurry is None or hurry.may_sample
        evidence: Evidence
        if calibrated is not None:
            if calibrated.covers(layout.listed):
                figures = _looked_up(calibrated, layout.listed, hurry)
            else:
                figures = self._completed(calibrated, table, coverage, delta, hurry)
                notes += [] if may_sample else [NO_SAMPLES]
            evidence = PartlyCalibrated(later, calibrated.calibration.draws, delta, calibrated)
            return Certificate.of(figures, evidence, layout, requirement, notes=notes, peaks=peaks)
        if not may_sample:
            one = self._fresh_samples(plan, holdout, stream, 0, 1)
            evidence = RedrawnSamples(later, self._margins.draw_counts(plan, one, coverage.steps), delta)
            figures = Figures.trivial(len(layout.listed))
            return Certificate.of(
                figures, evidence, layout, requirement, notes=[*notes, NO_SAMPLES], peaks=peaks
            )

        first, figures = self._sampled_figures(table, coverage, layout.listed, delta, hurry)
        notes += on_samples(first, coverage, requirement)
        certificate = Certificate.of(
            figures, KeptSamples(first, delta), layout, requirement, notes=notes, peaks=peaks
        )
        if plan.replay is not None:  # Such a policy may draw numbers of its own, or change later.
            return certificate
        evidence = RedrawnSamples(later, first.draws, delta)
        return (
            certificate.with_evidence(evidence) if hurry is None else replace(certificate, evidence=evidence)
        )

    def _peaks(self, plan: Plan, draw: Callable[[], SampleSet]) -> Peaks | None:
        return None if plan.problem.model.method == "discrete" else Peaks(self._margins, plan, draw)

    def _completed(
        self,
        calibrated: CalibratedPlan,
        table: Callable[[int, int], MarginTable],
        coverage: Coverage,
        delta: float | None,
        hurry: Hurry | None,
    ) -> Figures:
        """The figures of a calibration, and sampled ones for the entries that it leaves."""
        assert delta is not None
        listed = coverage.layout.listed
        left = listed[~calibrated.covered[listed]]
        sampled = Figures.trivial(len(left))
        if hurry is None or hurry.may_sample:
            own_delta = (1 - calibrated.calibration.share) * delta
            _, sampled = self._sampled_figures(table, coverage, left, own_delta, hurry)
        figures = calibrated.figures(unlimited if hurry is None else hurry.has_time)
        figures.put(left, sampled)
        return figures.take(listed)

    def _sampled_figures(
        self,
        table: Callable[[int, int], MarginTable],
        coverage: Coverage,
        chosen: Indices,
        delta: float | None,
        hurry: Hurry | None,
    ) -> tuple[MarginTable, Figures]:
        """The first table, and the figures of the `chosen` entries."""
        requirement = self.requirement
        looks = self.sizes.looks
        began = time.perf_counter()
        first = table(0, self.sizes.first)
        seconds_each = (time.perf_counter() - began) / self.sizes.first
        if looks is None or delta is None:
            return first, Figures.of(first, requirement.ambiguity, chosen, delta)
        allowed = np.array([requirement.allowed[row] for row in coverage.labels])[chosen // coverage.steps]
        joint = None
        if requirement.max_joint_risk is not None:
            joint = (np.flatnonzero(coverage.judged), requirement.max_joint_risk)
            allowed = np.minimum(allowed, requirement.max_joint_risk)
        elif not looks.are_optional:
            joint = (chosen, 1.0)
        has_time = unlimited if hurry is None else hurry.has_time
        return first, sequential_figures(
            first, table, requirement.ambiguity, chosen, allowed, looks, delta, joint, has_time, seconds_each
        )

    def covering_radius(self, plan: Plan, shifted: "Certifier", confidence: float | None) -> float:
        """The largest radius, over the entries, that covers the margins of `plan` under `shifted`."""
        before = self._sampled(plan, attempt=0)
        after = shifted._sampled(plan, attempt=1)
        ambiguity = before.on_outcomes(self.requirement.ambiguity)
        moved = self.coverage(plan).judged.ravel() & ~(before.certain & after.certain)
        radii = (
            covering_radius(before.outcomes(entry), after.outcomes(entry), ambiguity, confidence=confidence)
            for entry in np.flatnonzero(moved).tolist()
        )
        return max(radii, default=0.0)

    def _sampled(self, plan: Plan, attempt: int) -> MarginTable:
        # A distance between two samples bounds no risk, so it may use rows that the plan rests on.
        is_spent = self.rests_on_all_rows(plan.planning_data) and self.uncertainty.row_counts
        holdout = self.all_rows if is_spent else self.holdout(plan.planning_data, tuning=False)
        samples = self._fresh_samples(plan, holdout, (attempt,), 0, self.sizes.usual)
        return self.observe_within(plan, samples, fit_limits=None).entries


def _looked_up(calibrated: CalibratedPlan, listed: Indices, hurry: Hurry | None) -> Figures | LaterFigures:
    """The figures of entries that are all calibrated. A time limit leaves no work for later."""
    if hurry is not None:
        return calibrated.figures(hurry.has_time).take(listed)
    if calibrated.clears(listed):
        return LaterFigures(lambda: calibrated.figures().take(listed))
    return calibrated.figures().take(listed)


def _keep_freed_tables() -> None:
    """Let the memory of one table serve the next, since faulting it in anew can take as long as a rollout.

    glibc hands freed memory back to the system once it exceeds twice the largest block that it has seen freed. So it
    is shown a large one. That is never touched, and costs nothing under any allocator.
    """
    np.empty(_LARGEST_REUSED, np.uint8)
