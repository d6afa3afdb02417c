"""A controller whose every plan is certified, and tightened if asked."""

import inspect
import warnings
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from drmpc._shared import checks
from drmpc._shared.types import Array
from drmpc.assurance.certifying import verdict
from drmpc.assurance.certifying.certifier import Certifier, read_requirement
from drmpc.assurance.holdout.holdout import LEAST_SAMPLES, SampleSet
from drmpc.assurance.holdout.shared_rows import PlanningData
from drmpc.assurance.tightening.rules import BackoffRule, QuantileBackoff
from drmpc.assurance.tightening.tightener import Tightener, Tightness
from drmpc.control import Controller, Plan
from drmpc.modeling import ControlProblem, Uncertainty
from drmpc.risk.certificates.certificate import Certificate
from drmpc.risk.certificates.margin_table import MarginTable
from drmpc.risk.certificates.requirement import MOST_MARGINS
from drmpc.risk.losses.regions import Box
from drmpc.risk.sets.base import AmbiguitySet

# For each attempt: its share of the chance of a false certificate, and the caution with which it tightens.
# Recorded data gives one attempt, because a second would let the certifying rows choose the plan.
_ATTEMPTS = ((0.9, 2.2), (0.1, 4.5))
_ONLY_ATTEMPT = ((1.0, 2.6),)


@dataclass(frozen=True)
class _Memory:
    tightness: Tightness
    planning_data: PlanningData  # The recorded rows that had a say in the plan
    inner: Any  # The wrapped controller's own


def takes_backoff(controller: Controller) -> bool:
    options = inspect.signature(controller.plan).parameters
    return "backoff" in options or any(option.kind is option.VAR_KEYWORD for option in options.values())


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
            controller's plan is untouched. A `BackoffRule` sets the back-offs in another way.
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
        tighten: bool | BackoffRule = False,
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
        if not isinstance(tighten, bool | np.bool_ | BackoffRule):
            raise TypeError(
                f"tighten must be True, False or a rule such as dr.GradientBackoff(0.1), got {tighten!r}"
            )
        problem = controller.problem
        requirement = read_requirement(problem, uncertainty, ambiguity, max_risk, confidence, support)
        checks.known_names("space", [space], ["margin", "state"])
        checks.known_names("scope", [scope or "plan"], ["plan", "first_step"])
        self.controller, self.uncertainty, self.ambiguity = controller, uncertainty, ambiguity
        self.max_risk, self.confidence, self.tighten = max_risk, confidence, tighten
        self.scope, self.space, self.support = scope, space, support
        most = MOST_MARGINS // problem.enforced.size
        self.samples = checks.count("samples", samples, least=LEAST_SAMPLES, most=most)
        self.max_rounds = checks.count("max_rounds", max_rounds)
        self.seed = checks.count("seed", seed, least=0)

        self._takes_guess = "guess" in inspect.signature(controller.plan).parameters
        if tighten and not takes_backoff(controller):
            raise TypeError("tighten needs a controller whose plan() takes backoff=, a (row, horizon) array")
        self._rule = tighten if isinstance(tighten, BackoffRule) else QuantileBackoff()
        self._on_scenarios = self._rule.on_scenarios and hasattr(controller, "draws")
        tuning = bool(tighten) and not self._on_scenarios
        self._certifier = Certifier(
            controller,
            uncertainty,
            requirement,
            scope=scope,
            space=space,
            samples=samples,
            seed=seed,
            tuning=tuning,
        )
        for note in self._certifier.holdout().notes:
            warnings.warn(note, stacklevel=2)

    @property
    def problem(self) -> ControlProblem:
        return self.controller.problem

    @property
    def planning_data(self) -> PlanningData:
        """The recorded rows that can influence a plan."""
        inner = getattr(self.controller, "planning_data", ())
        return (*inner, (self.uncertainty, self._certifier.holdout().tuning_rows))

    def replace(self, **changes: Any) -> "CertifiedMPC":
        """A copy with other arguments."""
        arguments = {name: getattr(self, name) for name in _ARGUMENTS}
        checks.known_names("replace", changes, arguments)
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
            certificate = self._certifier.certify(plan) if plan.solved else None
            return replace(
                plan, certificate=certificate, verdict=verdict.judge(plan, certificate, verdict.EXCEEDED, "")
            )

        fixed = self.problem.backoff_array(backoff)

        def solve(extra: Array, guess: Plan | None) -> Plan:
            warm: dict[str, Any] = {"guess": guess} if guess is not None and self._takes_guess else {}
            return self.controller.plan(x, previous=previous, backoff=fixed + extra, **options, **warm)

        return self._tightened(solve, memory.tightness if isinstance(memory, _Memory) else None)

    def certify(self, plan: Plan) -> Certificate:
        """The certificate of a solved plan, as it stands."""
        memory, certifier = plan.memory, self._certifier
        if (
            isinstance(memory, _Memory) and not certifier.holdout().renewable
        ):  # Another wrapper may have tuned it.
            certifier = Certifier(
                self.controller,
                self.uncertainty,
                certifier.requirement,
                scope=self.scope,
                space=self.space,
                samples=self.samples,
                seed=self.seed,
                tuning=False,
                also_used=memory.planning_data,
            )
        return certifier.certify(plan)

    def covering_radius(self, plan: Plan, shifted: Uncertainty, *, confidence: float | None = None) -> float:
        """The radius that covers a change from our uncertainty to `shifted`, as the margins of `plan` feel it.

        It is the largest `dr.covering_radius` over the constraints and steps.
        """
        return self._certifier.covering_radius(plan, self.replace(uncertainty=shifted)._certifier, confidence)

    def _observe(self, plan: Plan) -> tuple[MarginTable, Any]:
        holdout = self._certifier.holdout(plan)
        if not self._on_scenarios:
            return self._certifier.observe(plan, holdout.tuning)
        draws = self.controller.draws(plan.step)  # type: ignore[attr-defined]
        draws = replace(draws, per_step=draws.per_step[: holdout.steps])
        return self._certifier.observe(
            plan, SampleSet(self.uncertainty, draws, np.ones(holdout.steps, np.int64))
        )

    def _tightened(self, solve: Any, start: Tightness | None) -> Plan:
        certifier, aims_at_risk = self._certifier, isinstance(self._rule, QuantileBackoff)
        tightener = Tightener(solve, self._observe, self._rule, certifier.requirement, start, self.problem)
        certificate, obstacle = None, verdict.NO_PLAN
        if tightener.plan.solved:
            attempts = _ATTEMPTS if aims_at_risk and certifier.holdout().renewable else _ONLY_ATTEMPT
            for attempt, (share, caution) in enumerate(attempts):
                obstacle = tightener.run(caution, self.max_rounds)
                certificate = certifier.certify(tightener.plan, attempt, share)
                if certificate.holds or obstacle != verdict.MET or certificate.floor_advice:
                    break
        obstacle = verdict.EXCEEDED if obstacle == verdict.MET and not aims_at_risk else obstacle
        plan = tightener.plan
        judged = verdict.judge(plan, certificate, obstacle, tightener.refusal)
        return replace(
            plan,
            certificate=certificate,
            verdict=judged,
            memory=_Memory(tightener.tightness, self.planning_data, plan.memory),
        )


_ARGUMENTS = tuple(inspect.signature(CertifiedMPC).parameters)


def is_certified(controller: Any) -> bool:
    """Whether the controller certifies its plans on an uncertainty that can be exchanged."""
    return all(hasattr(controller, name) for name in ("ambiguity", "max_risk", "uncertainty", "replace"))
