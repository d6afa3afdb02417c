"""Turns a controller's plans into certificates, on samples that had no part in them."""

import zlib
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from drmpc._shared import checks
from drmpc.assurance.certifying.margins import margin_entries
from drmpc.assurance.certifying.on_state import StateSpace
from drmpc.assurance.holdout.holdout import Holdout, SampleSet
from drmpc.assurance.holdout.shared_rows import PlanningData
from drmpc.control import Controller, Plan
from drmpc.modeling import ControlProblem, Uncertainty
from drmpc.risk.certificates.certificate import Certificate
from drmpc.risk.certificates.margin_table import MarginTable
from drmpc.risk.certificates.requirement import Requirement
from drmpc.risk.sets.base import AmbiguitySet
from drmpc.risk.worst_case.radius import covering_radius


def by_row(problem: ControlProblem, argument: str, value: Any) -> Any:
    """A mapping by constraint as one by row; anything else unchanged. A vector constraint has several rows."""
    if not isinstance(value, Mapping):
        return value
    checks.known_names(argument, value, dict.fromkeys(problem.rows + problem.groups))
    return problem.by_row(value)


def read_requirement(
    problem: ControlProblem,
    uncertainty: Uncertainty,
    ambiguity: AmbiguitySet,
    max_risk: Any,
    confidence: float | None,
    support: Any = None,
) -> Requirement:
    """The checked arguments of a certificate."""
    if not isinstance(uncertainty, Uncertainty):
        raise TypeError(f"uncertainty must be a dr.Uncertainty, got {type(uncertainty).__name__}")
    checks.known_names(
        "uncertainty", [*uncertainty.constant, *uncertainty.per_step], problem.model.parameters
    )
    checks.known_names("initial_state", uncertainty.initial_state, problem.model.states)
    if not problem.enforced.any():
        raise ValueError("the problem has no constraint to certify; add one with constraints=")
    return Requirement.read(
        problem.rows,
        ambiguity,
        by_row(problem, "max_risk", max_risk),
        confidence,
        by_row(problem, "support", support),
        "plan",
    )


def step_labels(problem: ControlProblem, steps: int) -> dict[str, Any]:
    return {row: np.arange(steps) + offset for row, offset in zip(problem.rows, problem.offsets, strict=True)}


class Certifier:
    """`scope` None leaves it to each plan. With `tuning`, half of any recorded rows are set aside for that."""

    def __init__(
        self,
        controller: Controller,
        uncertainty: Uncertainty,
        requirement: Requirement,
        *,
        scope: str | None,
        space: str,
        samples: int,
        seed: int,
        tuning: bool,
        also_used: PlanningData = (),
    ) -> None:
        self.controller, self.requirement, self.scope = controller, requirement, scope
        self._states = StateSpace(controller.problem, uncertainty, requirement) if space == "state" else None
        self._settings, self._also_used = (uncertainty, samples, seed, tuning), also_used
        self._holdouts: dict[int, Holdout] = {}

    def holdout(self, plan: Plan | None = None) -> Holdout:
        """The samples for that plan's scope. Without a plan, those for one step: all share their rows."""
        problem, (uncertainty, samples, seed, tuning) = self.controller.problem, self._settings
        scope = self.scope or ("first_step" if plan is None else plan.scope)
        steps = 1 if scope == "first_step" else problem.horizon
        if steps not in self._holdouts:
            used = (*getattr(self.controller, "planning_data", ()), *self._also_used)
            self._holdouts[steps] = Holdout(uncertainty, problem.model, steps, samples, seed, used, tuning)
        return self._holdouts[steps]

    def observe(self, plan: Plan, samples: SampleSet) -> tuple[MarginTable, Any]:
        """The plan's margins on `samples`, and its rollout."""
        entries, rollout = margin_entries(plan, samples, self.requirement)
        return entries if self._states is None else self._states.entries(entries, plan, rollout), rollout

    def _fresh_entries(self, plan: Plan, attempt: int) -> MarginTable:
        return self.observe(
            plan, self.holdout(plan).certifying(plan.step, zlib.crc32(plan.x.tobytes()), attempt)
        )[0]

    def certify(self, plan: Plan, attempt: int = 0, share: float = 1.0) -> Certificate:
        """`share` is this attempt's part of the allowed chance of a false bound."""
        problem, holdout = plan.problem, self.holdout(plan)
        requirement, steps = (
            replace(self.requirement, scope=self.scope or plan.scope),
            step_labels(problem, holdout.steps),
        )
        entries, enforced = self._fresh_entries(plan, attempt), problem.enforced[:, : holdout.steps]
        if not enforced.any():
            raise ValueError('no constraint is imposed at the first step; certify with scope="plan"')
        notes = [*holdout.notes, *getattr(self.controller, "notes", lambda plan: ())(plan)]
        if absent := [row for row, mask in zip(problem.rows, enforced, strict=True) if not mask.any()]:
            notes.append(f"Not imposed at these steps, and so not certified: {', '.join(absent)}.")
        if not np.array_equal(entries.ends, requirement.ends(dict.fromkeys(steps, holdout.steps))):
            notes.append("Rollouts left the given support, so it was widened to infinity on that side.")
        if entries.certain.all():
            notes.append("Nothing uncertain reaches any constraint, so each risk is 0 or 1.")
        if self._states is not None:
            notes.append("The set is on the state at each step; the joint risk has it on the largest margin.")
        level = None if requirement.delta is None else requirement.delta * share
        return Certificate.assess(entries, steps, requirement, level, enforced.ravel(), notes)

    def covering_radius(self, plan: Plan, shifted: "Certifier", confidence: float | None) -> float:
        before, after = self._fresh_entries(plan, 0), shifted._fresh_entries(plan, 1)
        enforced = plan.problem.enforced[:, : self.holdout(plan).steps].ravel()
        ambiguity = before.on_outcomes(self.requirement.ambiguity)
        radii = (
            covering_radius(before.outcomes(entry), after.outcomes(entry), ambiguity, confidence=confidence)
            for entry in np.flatnonzero(enforced & ~(before.certain & after.certain)).tolist()
        )
        return max(radii, default=0.0)
