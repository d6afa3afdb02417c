"""Turns plans into certificates, on samples that had no part in them."""

import zlib
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

import numpy as np

from drmpc._shared.cache import Cache
from drmpc.assurance.certifying.coverage import Coverage
from drmpc.assurance.certifying.estimated import check_estimated, estimated_constants, with_state_error
from drmpc.assurance.certifying.forecasts import check_known_values, check_profiles
from drmpc.assurance.certifying.margins import MarginReader
from drmpc.assurance.certifying.on_state import StateSpace
from drmpc.assurance.holdout.dependence import check_independent
from drmpc.assurance.holdout.holdout import Holdout, SampleSet
from drmpc.control import Plan
from drmpc.control.planning_data import Ledger, Look, PlanningData, declare_look
from drmpc.modeling import ControlProblem, Rollout, Uncertainty
from drmpc.modeling.peaks import peaks_and_errors
from drmpc.risk.certificates.certificate import Certificate, Selection
from drmpc.risk.certificates.margin_table import MarginTable
from drmpc.risk.certificates.requirement import Requirement
from drmpc.risk.worst_case.radius import covering_radius

# One controller needs two or three of each. A wrapper that switches, and trajectories that end, need more.
_KEPT = 64
_ATTEMPTS_PER_DEPTH = 1_000  # More than any certifier makes, so each depth has streams of its own.
_INSTANTS = 10  # Inside each step, for the risk between the sampling instants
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


class Certifier:
    """Certifies the plans of one problem.

    Args:
        problem: What the plans are about.
        uncertainty: What is sampled.
        requirement: What the certificates must show.
        scope: "plan" or "first_step". None leaves it to each plan.
        samples: Rollouts for each certificate.
        seed: Fixes all draws.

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
        samples: int,
        seed: int,
    ) -> None:
        self.problem = problem
        self.uncertainty = uncertainty
        self.requirement = requirement
        self.scope = scope
        self.samples = samples
        self.seed = seed
        self._states = StateSpace(problem, uncertainty, requirement) if requirement.space == "state" else None
        check_profiles(problem, uncertainty)
        check_independent(uncertainty)
        self._margins = MarginReader(requirement, uncertainty)
        self._coverages: Cache[tuple[object, ...], Coverage] = Cache(_KEPT)
        self._holdouts: Cache[tuple[object, ...], Holdout] = Cache(_KEPT)

    def coverage(self, plan: Plan) -> Coverage:
        """The entries of `plan` that a certificate is about."""
        problem = plan.problem
        most_steps = problem.horizon
        if self.uncertainty.trajectories:
            to_reach = int((problem.reach - problem.offsets).max()) + 1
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
                samples=self.samples,
                seed=self.seed,
                tuning=tuning,
                also_used=(*also_used, *self._margins.set_aside),
            ),
        )

    def observe(self, plan: Plan, samples: SampleSet) -> Observation:
        """The plan's margins on `samples`, which cover the steps of its `coverage`."""
        draws = samples.draws
        check_estimated(estimated_constants(plan), self.uncertainty, self.requirement.space)
        check_known_values(plan, self.uncertainty, draws)
        if plan.replay is not None and (self.scope or plan.scope) == "first_step" and draws.steps > 1:
            plan = replace(
                plan, replay=None
            )  # No later input moves these steps, so a slow policy is not asked.
        with Ledger() as ledger:
            rollout = plan.rollout(draws, steps=draws.steps)
        if draws.rows and any(use.rows and use not in plan.planning_data for use in ledger.data):
            raise ValueError(_LATE_ROWS)
        entries = self._margins.read(plan, samples, rollout.margins, rollout.errors)
        if self._states is not None:
            entries = self._states.entries(entries, plan, rollout)
        return Observation(entries, rollout, self.coverage(plan))

    def _fresh_samples(self, plan: Plan, holdout: Holdout, attempt: int) -> SampleSet:
        key = (zlib.crc32(plan.x.tobytes()), attempt + _ATTEMPTS_PER_DEPTH * plan.certificate_depth)
        return with_state_error(plan, holdout.certifying(plan.step, self.coverage(plan).steps, key))

    def certify(
        self, plan: Plan, holdout: Holdout | None = None, attempt: int = 0, share: float = 1.0
    ) -> Certificate:
        """The certificate of a plan that has inputs.

        Args:
            plan: The plan.
            holdout: Samples that had no part in it. By default all that its `planning_data` leaves.
            attempt: Numbers the certificates of one step, each of which gets new samples.
            share: This attempt's part of delta, the allowed chance of a false bound.
        """
        holdout = holdout or self.holdout(plan.planning_data, tuning=False)
        declare_look(Look(holdout.certifying_data, plan.certificate_depth))
        draw = partial(self._fresh_samples, plan, holdout, attempt)
        entries, _, coverage = self.observe(plan, draw())
        requirement = replace(self.requirement, scope=self.scope or plan.scope)
        delta = None if requirement.delta is None else share * requirement.delta
        is_continuous = plan.problem.model.method != "discrete"
        return Certificate.assess(
            entries,
            coverage.labels,
            requirement,
            delta,
            Selection(coverage.listed.ravel(), coverage.judged.ravel(), coverage.first.ravel()),
            notes=self._notes(plan, entries, coverage),
            peaks=_Peaks(self._margins, plan, draw) if is_continuous else None,
        )

    def _notes(self, plan: Plan, entries: MarginTable, coverage: Coverage) -> list[str]:
        problem = plan.problem
        steps = coverage.steps
        notes = list(plan.notes)
        if absent := [row for row, at in zip(problem.rows, coverage.judged, strict=True) if not at.any()]:
            notes.append(f"Not imposed at these steps, and so not certified: {', '.join(absent)}.")
        if (self.scope or plan.scope) == "plan" and steps < problem.horizon:
            notes.append(
                f"The recorded trajectories end after {steps} steps, so later ones are not certified."
            )
        if not np.array_equal(entries.ends, self.requirement.ends(dict.fromkeys(problem.rows, steps))):
            notes.append("Rollouts left the given support, so it was widened to infinity on that side.")
        if plan.state_error is not None:
            notes.append(
                "The error of the state is one draw, taken as it was given. A shift that lasts, or noise that is not "
                "normal, changes a filter's true error, and that is not covered."
            )
        if entries.certain.all():
            notes.append("Nothing uncertain reaches any constraint, so each risk is 0 or 1.")
        if lasting := dict.fromkeys((*self.uncertainty.lasting, *estimated_constants(plan))):
            notes.append(
                f"The figures take {', '.join(lasting)} as drawn anew for this plan. A running loop keeps meeting "
                "the same draw, so they do not add up to its rate: certify its episodes with dr.audit."
            )
        return notes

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
        holdout = self.holdout(plan.planning_data, tuning=False)
        return self.observe(plan, self._fresh_samples(plan, holdout, attempt)).entries


@dataclass(frozen=True)
class _Peaks:
    """The largest margins within each step. They cost ten rollouts, so they are sampled only when asked for."""

    margins: MarginReader
    plan: Plan
    draw: Callable[[], SampleSet]

    def __call__(self) -> MarginTable:
        samples = self.draw()
        rollout = self.plan.rollout(samples.draws, steps=samples.draws.steps)
        return self.margins.read(self.plan, samples, *peaks_and_errors(rollout, _INSTANTS), whole_steps=True)
