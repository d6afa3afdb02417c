"""Turns plans into certificates, on samples that had no part in them."""

import zlib
from dataclasses import replace

import numpy as np

from drmpc._shared.cache import Cache
from drmpc.assurance.certifying.margins import MarginSampler
from drmpc.assurance.certifying.on_state import StateSpace
from drmpc.assurance.certifying.requirement import step_labels
from drmpc.assurance.holdout.dependence import check_independent
from drmpc.assurance.holdout.holdout import Holdout, SampleSet
from drmpc.control import Plan
from drmpc.control.planning_data import Ledger, PlanningData
from drmpc.modeling import ControlProblem, Rollout, Uncertainty
from drmpc.risk.certificates.certificate import Certificate
from drmpc.risk.certificates.margin_table import MarginTable
from drmpc.risk.certificates.requirement import Requirement
from drmpc.risk.worst_case.radius import covering_radius

_KEPT_HOLDOUTS = 8  # One controller needs two or three. A wrapper that switches between several needs more.
_LATE_ROWS = (
    "on some samples the policy asks a controller that plans with recorded rows, but not on its undisturbed path, "
    "so those rows could not be held out. Let the policy ask that controller on every call, or certify on a "
    "distribution"
)


class Certifier:
    """Certifies the plans of one problem.

    Args:
        problem: What the plans are about.
        uncertainty: What is sampled.
        requirement: What the certificates must show.
        scope: "plan" or "first_step". None leaves it to each plan.
        space: "margin" or "state": where the ambiguity set sits.
        samples: Rollouts for each certificate.
        seed: Fixes all draws.

    Raises:
        ValueError: If recorded rows are not independent.
    """

    def __init__(
        self,
        problem: ControlProblem,
        uncertainty: Uncertainty,
        requirement: Requirement,
        *,
        scope: str | None,
        space: str,
        samples: int,
        seed: int,
    ) -> None:
        self.problem = problem
        self.uncertainty = uncertainty
        self.requirement = requirement
        self.scope = scope
        self.samples = samples
        self.seed = seed
        self._states = StateSpace(problem, uncertainty, requirement) if space == "state" else None
        check_independent(uncertainty)
        self._margins = MarginSampler(problem, requirement)
        self._holdouts: Cache[tuple[object, ...], Holdout] = Cache(_KEPT_HOLDOUTS)

    def holdout(
        self, planning_data: PlanningData, scope: str, *, tuning: bool = False, also_used: PlanningData = ()
    ) -> Holdout:
        """The samples for plans that rest on `planning_data`. Their own `scope` counts if we have none."""
        steps = 1 if (self.scope or scope) == "first_step" else self.problem.horizon
        return self._holdouts.get(
            (planning_data, steps, tuning, also_used),
            lambda: Holdout(
                self.uncertainty,
                self.problem.model,
                planning_data,
                steps=steps,
                samples=self.samples,
                seed=self.seed,
                tuning=tuning,
                also_used=also_used,
            ),
        )

    def observe(self, plan: Plan, samples: SampleSet) -> tuple[MarginTable, Rollout]:
        """The plan's margins on `samples`, and the rollout that they come from."""
        with Ledger() as ledger:
            entries, rollout = self._margins.sample(plan, samples)
        if samples.draws.rows and any(use.rows and use not in plan.planning_data for use in ledger.data):
            raise ValueError(_LATE_ROWS)
        if self._states is not None:
            entries = self._states.entries(entries, plan, rollout)
        return entries, rollout

    def _fresh_entries(self, plan: Plan, holdout: Holdout, attempt: int) -> MarginTable:
        samples = holdout.certifying(plan.step, zlib.crc32(plan.x.tobytes()), attempt)
        return self.observe(plan, samples)[0]

    def certify(self, plan: Plan, holdout: Holdout, attempt: int = 0, share: float = 1.0) -> Certificate:
        """The certificate of a solved plan.

        Args:
            plan: The plan.
            holdout: Samples that had no part in it.
            attempt: Numbers the certificates of one step, each of which gets new samples.
            share: This attempt's part of delta, the allowed chance of a false bound.
        """
        enforced = plan.problem.enforced[:, : holdout.steps]
        if not enforced.any():
            raise ValueError('no constraint is imposed at the first step; certify with scope="plan"')
        requirement = replace(self.requirement, scope=self.scope or plan.scope)
        entries = self._fresh_entries(plan, holdout, attempt)
        delta = None if requirement.delta is None else share * requirement.delta
        steps = step_labels(plan.problem, holdout.steps)
        notes = self._notes(plan, entries, holdout.steps)
        return Certificate.assess(entries, steps, requirement, delta, enforced.ravel(), notes)

    def _notes(self, plan: Plan, entries: MarginTable, steps: int) -> list[str]:
        problem = plan.problem
        notes = list(plan.notes)
        imposed = problem.enforced[:, :steps]
        if absent := [row for row, at in zip(problem.rows, imposed, strict=True) if not at.any()]:
            notes.append(f"Not imposed at these steps, and so not certified: {', '.join(absent)}.")
        if not np.array_equal(entries.ends, self.requirement.ends(dict.fromkeys(problem.rows, steps))):
            notes.append("Rollouts left the given support, so it was widened to infinity on that side.")
        if entries.certain.all():
            notes.append("Nothing uncertain reaches any constraint, so each risk is 0 or 1.")
        if self._states is not None:
            notes.append("The set is on the state at each step; the joint risk has it on the largest margin.")
        return notes

    def covering_radius(self, plan: Plan, shifted: "Certifier", confidence: float | None) -> float:
        """The largest radius, over the entries, that covers the margins of `plan` under `shifted`."""
        holdout = self.holdout(plan.planning_data, plan.scope)
        before = self._fresh_entries(plan, holdout, attempt=0)
        after = shifted._fresh_entries(plan, shifted.holdout(plan.planning_data, plan.scope), attempt=1)
        enforced = plan.problem.enforced[:, : holdout.steps].ravel()
        ambiguity = before.on_outcomes(self.requirement.ambiguity)
        radii = (
            covering_radius(before.outcomes(entry), after.outcomes(entry), ambiguity, confidence=confidence)
            for entry in np.flatnonzero(enforced & ~(before.certain & after.certain)).tolist()
        )
        return max(radii, default=0.0)
