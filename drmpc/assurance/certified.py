"""A controller whose every plan is certified, and tightened if asked."""

import inspect
import math
import warnings
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from drmpc import _checks
from drmpc._checks import Array
from drmpc.assurance import verdict
from drmpc.assurance.evidence import margin_entries
from drmpc.assurance.holdout import LEAST_SAMPLES, Holdout, SampleSet
from drmpc.assurance.overlap import PlanningData
from drmpc.assurance.state_space import StateSpace
from drmpc.assurance.tightening import Tightener, Tightness
from drmpc.control import Controller, Plan
from drmpc.modeling import ControlProblem, Uncertainty
from drmpc.risk.ambiguity import AmbiguitySet
from drmpc.risk.certificate import MOST_MARGINS, Certificate, Standard
from drmpc.risk.entries import Entries
from drmpc.risk.radius import covering_radius
from drmpc.risk.regions import Box

# For each attempt: its share of the chance of a false certificate, and the caution with which it tightens.
# Recorded data gives one attempt, because a second would let the certifying rows choose the plan.
_ATTEMPTS = ((0.9, 2.2), (0.1, 4.5))
_ONLY_ATTEMPT = ((1.0, 2.6),)


@dataclass(frozen=True)
class _Memory:
    tightness: Tightness
    inner: Any  # The wrapped controller's own


class CertifiedMPC:
    """Wraps any controller, and bounds the risk of each of its plans when the uncertainty shifts.

    Args:
        controller: Anything with `problem` and `plan`.
        uncertainty: What the certificate samples. Recorded rows that the controller plans with are held out.
        ambiguity: The shifts that are covered, such as `MMDBall(radius=0.01)`.
        max_risk: The probability of violation that is allowed at each step; one, or one per constraint.
        samples: Rollouts for each certificate; fewer if recorded data runs out.
        confidence: The probability with which each bound holds. None centres the set on the samples.
        tighten: Back off from the limits and solve again until the risk is allowed. Without it the
            controller's plan is untouched.
        scope: "plan" replays the planned policy over the horizon. "first_step" covers the input that is
            applied. By default the controller's plans say which suits them.
        space: "margin" puts the set on each margin. "state" puts it on the state at each step.
        support: The interval in which a margin can lie, for all constraints or by name.
        max_rounds: Solves that may be spent on finding back-offs, those that fail aside.
    """

    def __init__(
        self,
        controller: Controller,
        uncertainty: Uncertainty,
        *,
        ambiguity: AmbiguitySet,
        max_risk: float | Mapping[str, float],
        samples: int = 5000,
        confidence: float | None = 0.95,
        tighten: bool = False,
        scope: str | None = None,
        space: str = "margin",
        support: Box | Mapping[str, Box] | None = None,
        max_rounds: int = 8,
        seed: int = 0,
    ) -> None:
        if not isinstance(getattr(controller, "problem", None), ControlProblem) or not hasattr(
            controller, "plan"
        ):
            raise TypeError(
                f"controller must have `problem` and `plan`, got {type(controller).__name__}; "
                "wrap other tools with dr.from_do_mpc or dr.from_policy"
            )
        if not isinstance(uncertainty, Uncertainty):
            raise TypeError(f"uncertainty must be a dr.Uncertainty, got {type(uncertainty).__name__}")
        problem = controller.problem
        if not problem.enforced.any():
            raise ValueError(
                "the controller's problem has no constraint to certify; add one with constraints="
            )
        _checks.known_names("space", [space], ["margin", "state"])
        _checks.known_names("scope", [scope or "plan"], ["plan", "first_step"])
        self.controller, self.uncertainty, self.ambiguity, self.max_risk = (
            controller,
            uncertainty,
            ambiguity,
            max_risk,
        )
        self.confidence, self.tighten, self.scope, self.space, self.support = (
            confidence,
            tighten,
            scope,
            space,
            support,
        )
        self.samples = _checks.count(
            "samples", samples, least=LEAST_SAMPLES, most=MOST_MARGINS // problem.enforced.size
        )
        self.max_rounds, self.seed = (
            _checks.count("max_rounds", max_rounds),
            _checks.count("seed", seed, least=0),
        )

        self._standard = Standard.read(
            problem.rows,
            ambiguity,
            self._by_row("max_risk", max_risk),
            confidence,
            self._by_row("support", support),
            "plan",
        )
        self._states = StateSpace(problem, uncertainty, self._standard) if space == "state" else None
        self._options = inspect.signature(controller.plan).parameters
        if tighten and not (
            "backoff" in self._options or any(p.kind is p.VAR_KEYWORD for p in self._options.values())
        ):
            raise TypeError(
                "tighten=True needs a controller whose plan() takes backoff=, a (row, horizon) array"
            )
        self._holdouts: dict[int, Holdout] = {}
        holdout = self._holdout(scope or "first_step")
        _checks.known_names(
            "uncertainty", [*uncertainty.constant, *uncertainty.per_step], problem.model.parameters
        )
        _checks.known_names("initial_state", uncertainty.initial_state, problem.model.states)
        for note in holdout.notes:
            warnings.warn(note, stacklevel=2)

    @property
    def problem(self) -> ControlProblem:
        return self.controller.problem

    @property
    def planning_data(self) -> PlanningData:
        """The recorded rows that can influence a plan."""
        inner = getattr(self.controller, "planning_data", ())
        return (*inner, (self.uncertainty, self._holdout("first_step").tuning_rows))

    def replace(self, **changes: Any) -> "CertifiedMPC":
        """A copy with other arguments."""
        arguments = {name: getattr(self, name) for name in _ARGUMENTS}
        _checks.known_names("replace", changes, arguments)
        return CertifiedMPC(**arguments | changes)

    def __repr__(self) -> str:
        options = f"{self.ambiguity!r}, max_risk={self.max_risk}, tighten={self.tighten}"
        return f"CertifiedMPC({self.controller!r}, {options})"

    def plan(
        self,
        x: Any,
        *,
        previous: Plan | None = None,
        parameters: Mapping[str, Any] | None = None,
        backoff: Any = None,
    ) -> Plan:
        """The controller's plan with `certificate` and `verdict`. Tightening adds to a given `backoff`."""
        options = {} if parameters is None else {"parameters": parameters}
        memory = getattr(previous, "memory", None)
        if self.tighten and previous is not None and isinstance(memory, _Memory):
            previous = replace(previous, memory=memory.inner)
        if not self.tighten:
            plan = self.controller.plan(
                x, previous=previous, **options, **{} if backoff is None else {"backoff": backoff}
            )
            return self._judged(plan, self.certify(plan) if plan.solved else None, verdict.EXCEEDED)

        fixed = self.problem.backoff_array(backoff)

        def solve(extra: Array, guess: Plan | None) -> Plan:
            warm: dict[str, Any] = {"guess": guess} if guess is not None and "guess" in self._options else {}
            return self.controller.plan(x, previous=previous, backoff=fixed + extra, **options, **warm)

        return self._tightened(solve, memory.tightness if isinstance(memory, _Memory) else None)

    def certify(self, plan: Plan) -> Certificate:
        """The certificate of a solved plan, as it stands."""
        return self._certificate(plan, 0, 1.0)

    def covering_radius(self, plan: Plan, shifted: Uncertainty, *, confidence: float | None = None) -> float:
        """The radius that covers a change from our uncertainty to `shifted`, as the margins of `plan` feel it.

        It is the largest `dr.covering_radius` over the constraints and steps.
        """
        scope, other = self.scope or plan.scope, self.replace(uncertainty=shifted, seed=self.seed + 1)
        before, after = (
            side._entries(plan, side._holdout(scope).certifying(plan, 0)) for side in (self, other)
        )
        steps = self._holdout(scope).steps
        chosen = np.flatnonzero(self.problem.enforced[:, :steps].ravel() & ~(before.certain & after.certain))
        radii = (
            covering_radius(
                before.outcomes(entry),
                after.outcomes(entry),
                before.on_outcomes(self.ambiguity),
                confidence=confidence,
            )
            for entry in chosen.tolist()
        )
        return max(radii, default=0.0)

    def _tightened(self, solve: Any, start: Tightness | None) -> Plan:
        def observe(plan: Plan) -> Entries:
            return self._entries(plan, self._holdout(self.scope or plan.scope).tuning)

        tightener = Tightener(solve, observe, self._standard, start, self.problem)
        certificate, obstacle = None, verdict.NO_PLAN
        if tightener.plan.solved:
            attempts = _ATTEMPTS if self._holdout("first_step").renewable else _ONLY_ATTEMPT
            for attempt, (share, caution) in enumerate(attempts):
                obstacle = tightener.run(caution, self.max_rounds)
                certificate = self._certificate(tightener.plan, attempt, share)
                if certificate.holds or obstacle != verdict.MET or certificate.floor_advice:
                    break
        plan = tightener.plan
        memory = _Memory(tightener.tightness, plan.memory)
        return self._judged(plan, certificate, obstacle, tightener.refusal, memory=memory)

    def _holdout(self, scope: str) -> Holdout:
        steps = 1 if scope == "first_step" else self.problem.horizon
        if steps not in self._holdouts:
            planning_data = getattr(self.controller, "planning_data", ())
            self._holdouts[steps] = Holdout(
                self.uncertainty,
                self.problem.model,
                steps,
                self.samples,
                self.seed,
                planning_data,
                self.tighten,
            )
        return self._holdouts[steps]

    def _entries(self, plan: Plan, samples: SampleSet) -> Entries:
        entries, rollout = margin_entries(plan, samples, self._standard)
        return entries if self._states is None else self._states.entries(entries, plan, rollout)

    def _certificate(self, plan: Plan, attempt: int, share: float) -> Certificate:
        scope, problem = self.scope or plan.scope, self.problem
        holdout, standard = self._holdout(scope), replace(self._standard, scope=scope)
        entries = self._entries(plan, holdout.certifying(plan, attempt))
        steps = {
            row: np.arange(holdout.steps) + offset
            for row, offset in zip(problem.rows, problem.offsets, strict=True)
        }
        enforced = problem.enforced[:, : holdout.steps]
        notes = [*holdout.notes, *getattr(self.controller, "notes", lambda plan: ())(plan)]
        if not enforced.any(axis=1).all():
            absent = [row for row, mask in zip(problem.rows, enforced, strict=True) if not mask.any()]
            notes.append(f"Not imposed at these steps, and so not certified: {', '.join(absent)}.")
        if self.support is not None and not np.array_equal(
            entries.ends, standard.ends(dict.fromkeys(steps, holdout.steps))
        ):
            notes.append("Rollouts left the given support, so it was widened to infinity on that side.")
        if self._states is not None:
            notes.append("The set is on the state at each step; the joint risk has it on the largest margin.")
        level = None if standard.surprise is None else standard.surprise - math.log(share)
        return Certificate.assess(entries, steps, standard, level, enforced.ravel(), notes)

    def _judged(
        self, plan: Plan, certificate: Certificate | None, obstacle: str, refusal: str = "", **fields: Any
    ) -> Plan:
        return replace(
            plan,
            certificate=certificate,
            verdict=verdict.judge(plan, certificate, obstacle, refusal),
            **fields,
        )

    def _by_row(self, argument: str, value: Any) -> Any:
        """A mapping by constraint name as one by row; a vector or two-sided constraint has several."""
        if not isinstance(value, Mapping):
            return value
        rows, groups = self.problem.rows, self.problem.groups
        _checks.known_names(argument, value, dict.fromkeys(rows + groups))
        return {
            row: value.get(row, value.get(group))
            for row, group in zip(rows, groups, strict=True)
            if row in value or group in value
        }


_ARGUMENTS = tuple(inspect.signature(CertifiedMPC).parameters)
