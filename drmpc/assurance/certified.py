"""A controller whose every plan is certified, and tightened if asked."""

import time
from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from drmpc._shared import checks
from drmpc._shared.frozen import FrozenDict, with_fields
from drmpc._shared.types import Json, Parameters, Values
from drmpc.assurance.certifying.calibrator import Calibrator
from drmpc.assurance.certifying.certifier import Certifier
from drmpc.assurance.certifying.estimated import OnEstimate
from drmpc.assurance.certifying.requirement import read_requirement, recorded_settings
from drmpc.assurance.certifying.schedule import Schedule, TimedSchedule
from drmpc.assurance.holdout.rows import LEAST_SAMPLES
from drmpc.assurance.hurried import Hurried
from drmpc.assurance.rehearsal import Rehearsal, rehearse
from drmpc.assurance.tightening.rules import BackoffRule, QuantileBackoff
from drmpc.assurance.tightening.step import TightenedStep, as_planned
from drmpc.control import BaseController, Controller, Plan, as_controller, verdict
from drmpc.control.deadline import deadline_after
from drmpc.control.planning_data import Ledger, PlanningData, declare, merged
from drmpc.modeling import Uncertainty
from drmpc.modeling.description import text
from drmpc.modeling.state_error import JointCovariance, StateError, read_state_error
from drmpc.risk.certificates.certificate import Certificate
from drmpc.risk.losses.regions import Box
from drmpc.risk.sets.base import AmbiguitySet


class CertifiedMPC(BaseController):
    """Wraps any controller, and bounds the risk of each of its plans when the uncertainty shifts.

    Its arguments are read-only attributes of the same names. `replace` gives a copy with others.

    Args:
        controller: Anything with `problem` and `plan`.
        uncertainty: What the certificate samples. Recorded rows that the controller plans with are held out.
        ambiguity: The shifts that are covered, such as `MMDBall(radius=0.01)`.
        max_risk: The probability of violation that is allowed at each step; one, or one per constraint.
        max_joint_risk: The probability that is allowed of any violation at any judged step of a plan. With it
            `max_risk` may be left out.
        samples: Rollouts for each certificate; fewer if recorded data runs out. By default margins with additive
            noise are calibrated once, and others get more samples the nearer they are to their limit.
        confidence: The probability with which each bound holds. None centres the set on the samples.
        tighten: Back off from the limits and solve again until the risk is allowed. Without it the
            controller's plan is untouched. A `BackoffRule` sets the back-offs in another way.
        scope: "plan" replays the planned policy over the horizon. "first_step" covers the input that is
            applied, at the first step at which it can move each constraint. By default the controller's plans
            say which suits them.
        space: Where the set sits. "draws" lets every draw shift within it, and is the default for KL and
            total-variation balls. "margin" puts it on each margin as a whole, and is the default for the
            others. "state" puts it on the state at each step.
        support: The interval in which a margin can lie, for all constraints or by name.
        max_rounds: Solves that may be spent on finding back-offs, those that fail aside.
        time_limit: The seconds that one call of `plan` may take in all. Where they are too few, it tightens in
            fewer rounds and draws fewer samples, so that its certificate is true but looser. Call `prepare` before
            the loop, or the first plan does that and is late.
        seed: Fixes the samples, and the split of recorded rows.

    Raises:
        TypeError: If `controller` cannot plan, is to be tightened and takes no back-off, or neither risk is given.
        ValueError: If the problem has no constraint, a drawn name has a profile, or recorded rows are too few or
            not independent.

    Example:
        >>> model = dr.Model.discrete(
        ...     lambda v: {"x": v.x + v.u + v.w}, states=["x"], inputs=["u"], parameters={"w": 0.0}
        ... )
        >>> problem = dr.ControlProblem(
        ...     model, horizon=3, stage_cost=lambda v: (v.x - 2) ** 2, state_bounds={"x": (None, 1)}
        ... )
        >>> noise = dr.Uncertainty(per_step={"w": stats.norm(0, 0.1)})
        >>> safe = dr.CertifiedMPC(
        ...     dr.ScenarioMPC(problem), noise, ambiguity=dr.MMDBall(0.01), max_risk=0.05, tighten=True
        ... )
        >>> plan = safe.plan([0.0])
        >>> print(plan.verdict, plan.u.round(1))
        met [0.8]
    """

    def __init__(
        self,
        controller: Controller,
        uncertainty: Uncertainty,
        *,
        ambiguity: AmbiguitySet,
        max_risk: float | Mapping[str, float] | None = None,
        max_joint_risk: float | None = None,
        samples: int | None = None,
        confidence: float | None = 0.95,
        tighten: bool | BackoffRule = False,
        scope: str | None = None,
        space: str | None = None,
        support: Box | Mapping[str, Box] | None = None,
        max_rounds: int = 8,
        time_limit: float | None = None,
        seed: int = 0,
    ) -> None:
        inner = as_controller("controller", controller)
        problem = inner.problem
        if not isinstance(tighten, bool | np.bool_ | BackoffRule):
            raise TypeError(
                f"tighten must be True, False or a rule such as dr.GradientBackoff(0.1), got {tighten!r}"
            )
        if tighten and not inner.takes_backoff:
            raise TypeError("tighten needs a controller whose plan() takes backoff=, a (row, horizon) array")
        requirement = read_requirement(
            problem, uncertainty, ambiguity, max_risk, confidence, support, space, max_joint_risk
        )
        checks.known_names("scope", [scope or "plan"], ["plan", "first_step"])

        self.controller = controller
        self.uncertainty = uncertainty
        self.ambiguity = ambiguity
        self.max_risk = FrozenDict(max_risk) if isinstance(max_risk, Mapping) else max_risk
        self.max_joint_risk = max_joint_risk
        self.samples = None if samples is None else checks.count("samples", samples, least=LEAST_SAMPLES)
        self.confidence = confidence
        self.tighten = tighten
        self.scope = scope
        self.space = space
        self.support = FrozenDict(support) if isinstance(support, Mapping) else support
        self.max_rounds = checks.count("max_rounds", max_rounds)
        self.time_limit = None if time_limit is None else checks.number("time_limit", time_limit, above=0)
        self.seed = checks.count("seed", seed, least=0)
        self._arguments = dict(vars(self))

        self.problem = problem
        self.takes_backoff = inner.takes_backoff
        self.follows_backoff = inner.follows_backoff
        self._inner = inner
        self._rule = tighten if isinstance(tighten, BackoffRule) else QuantileBackoff()
        self._certifier = Certifier(
            problem,
            uncertainty,
            requirement,
            scope=scope,
            samples=self.samples,
            seed=self.seed,
            tightened=bool(tighten),
        )
        self._calibrator = Calibrator(self._certifier, is_hurried=time_limit is not None)
        self._unlimited = Schedule(self._certifier)
        self._rehearsal: Rehearsal | None = None
        self.planning_data = self._expected_data()
        self._freeze()

    def _expected_data(self) -> PlanningData:
        """Splits the recorded rows, so that too few are refused at once."""
        known = self._inner.planning_data
        if self.tighten and isinstance(self._rule, QuantileBackoff) and self._calibrator.may_use_rows:
            return known  # Only a plan tells whether the rows are split.
        tuning = bool(self.tighten) and not self._rule.on_scenarios
        holdout = self._certifier.holdout(known, tuning=tuning)
        return (*known, holdout.tuning_data) if self.tighten else known

    def replace(self, **changes: Any) -> "CertifiedMPC":
        """A copy with other arguments.

        Args:
            **changes: Any arguments of the constructor, by name.
        """
        checks.known_names("replace", changes, self._arguments)
        return CertifiedMPC(**self._arguments | changes)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_rehearsal": None}  # Each process has its own compiled code and pace.

    def _how_to_change(self, name: str) -> str:
        return f"use .replace({name}=...)" if name in self._arguments else super()._how_to_change(name)

    def settings(self) -> dict[str, Json]:
        """What the record of a study or an audit says of it."""
        requirement = self._certifier.requirement
        own: dict[str, Json] = {
            "max_joint_risk": requirement.max_joint_risk,
            "samples": self.samples,
            "confidence": requirement.confidence,
            "tighten": text(self.tighten) if isinstance(self.tighten, BackoffRule) else bool(self.tighten),
            "scope": self.scope,
            "space": None if requirement.space == "margin" else requirement.space,
            "time_limit": self.time_limit,
            "seed": self.seed,
            "wraps": self._inner.settings(),
        }
        shared = recorded_settings(requirement, self.uncertainty)
        return super().settings() | shared | {name: value for name, value in own.items() if value is not None}

    def __repr__(self) -> str:
        risks = {"max_risk": self.max_risk, "max_joint_risk": self.max_joint_risk}
        given = ", ".join(f"{name}={risk}" for name, risk in risks.items() if risk is not None)
        options = f"{self.ambiguity!r}, {given}, tighten={self.tighten}"
        return f"CertifiedMPC({self.controller!r}, {options})"

    def plan(
        self,
        x: Values,
        *,
        previous: Plan | None = None,
        parameters: Parameters | None = None,
        backoff: Values | None = None,
        covariance: ArrayLike | JointCovariance | StateError | None = None,
    ) -> Plan:
        """The controller's plan, with its `certificate` and `verdict`. If it failed, its `recovery` has them.

        Args:
            x: The state, as a flat array or a mapping by name.
            previous: The plan of the step before. It carries the clock, the warm start and the back-offs.
            parameters: Known values that override the problem's for this call.
            backoff: A back-off of your own, as a (row, horizon) array or by row name. Tightening adds to it.
            covariance: That of the error of `x`, (nx, nx), from your own filter. Normal errors with it take the
                place of the uncertainty's `initial_state`. If it goes on with the entries of `parameters`, those
                are estimated constants, and are drawn jointly with the state. A DataFrame goes by its labels.
                With an `ExtendedKalmanFilter`, pass its `update.covariance`.

        Raises:
            ValueError: If `covariance` has another shape, or is not symmetric and positive semi-definite.
        """
        deadline = deadline_after(self.time_limit)
        inner = self._on_estimate(covariance, parameters)
        if self.time_limit is None:
            return self._step(inner, self._unlimited, x, previous, previous, parameters, backoff)
        if self._rehearsal is None:
            self.prepare(x, parameters=parameters, backoff=backoff, covariance=covariance)
            deadline = deadline_after(self.time_limit)
        rehearsal = self._rehearsal
        assert rehearsal is not None
        schedule = TimedSchedule(rehearsal.pace, deadline, deadline - time.perf_counter())
        guess = None if previous is not None else as_planned(rehearsal.plan)
        earlier = rehearsal.plan if previous is None else previous
        return self._step(
            Hurried(inner, schedule, guess), schedule, x, previous, earlier, parameters, backoff
        )

    def prepare(
        self,
        x: Values,
        *,
        parameters: Parameters | None = None,
        backoff: Values | None = None,
        covariance: ArrayLike | JointCovariance | StateError | None = None,
    ) -> Plan:
        """Do the one-off work before a loop starts: compile, calibrate, and time the parts of a step.

        Under a `time_limit`, a plan without `previous` then starts from this one and its back-offs.

        Args:
            x: The state that the loop starts from, or one near it.
            parameters: As in `plan`. Give the same names that the loop will.
            backoff: As in `plan`.
            covariance: As in `plan`.

        Returns:
            The plan from `x`, made without a time limit. Its verdict shows what can be met when time is no object.

        Raises:
            SolverError: If there is a time limit, and the controller has neither a plan nor a recovery at `x`.
        """
        inner = self._on_estimate(covariance, parameters)
        plan = self._step(inner, self._unlimited, x, None, None, parameters, backoff)
        if self.time_limit is not None:
            rule = self._rule if self.tighten else None
            with Ledger():  # These certificates choose nothing, so no wrapper's ledger need hear of them.
                self._rehearsal = rehearse(
                    plan.recovery or plan,
                    inner,
                    parameters,
                    self._certifier,
                    self._calibrator,
                    rule,
                    self.time_limit,
                )
                # One step under the limit loads what is left.
                self.plan(x, parameters=parameters, backoff=backoff, covariance=covariance)
        return plan

    def _on_estimate(
        self, covariance: ArrayLike | JointCovariance | StateError | None, parameters: Parameters | None
    ) -> BaseController:
        error = read_state_error(self.problem.model, covariance, parameters)
        return self._inner if error is None else OnEstimate(self._inner, error)

    def _step(
        self,
        inner: BaseController,
        schedule: Schedule,
        x: Values,
        previous: Plan | None,
        earlier: Plan | None,
        parameters: Parameters | None,
        backoff: Values | None,
    ) -> Plan:
        """`plan`, on a schedule. `earlier` is `previous`, or else the prepared plan if the step starts from that."""
        if self.tighten:
            step = TightenedStep(
                inner, schedule, self._calibrator, self._rule, self.max_rounds, previous, earlier
            )
            plan = step.plan(x, parameters, self.problem.backoff_array(backoff))
        else:
            plan = inner.plan(x, previous=previous, parameters=parameters, backoff=backoff)
            plan = self._certified(plan, earlier, schedule)
        declare(plan.planning_data)
        return plan

    def certify(self, plan: Plan) -> Certificate:
        """The certificate of a plan as it stands, on samples that had no part in it.

        Args:
            plan: A solved plan of this problem, from any controller. It keeps the `covariance` that it was made with.

        Raises:
            SolverError: If its solve failed.
        """
        return self._certifier.certify(plan, calibrated=self._calibrator.place(plan) if plan.solved else None)

    def covering_radius(self, plan: Plan, shifted: Uncertainty, *, confidence: float | None = None) -> float:
        """The radius that covers a change of the uncertainty, as the margins of a plan feel it.

        It is the largest `dr.covering_radius` over the constraints and steps.

        Args:
            plan: A solved plan.
            shifted: The uncertainty after the change.
            confidence: If given, the radius also covers the sampling error with this probability.
        """
        other = self.replace(uncertainty=shifted, tighten=False)
        return self._certifier.covering_radius(plan, other._certifier, confidence)

    def _certified(self, plan: Plan, earlier: Plan | None, schedule: Schedule) -> Plan:
        # The state follows from earlier plans, so what those rest on is held out too.
        if earlier is not None:
            plan = with_fields(plan, planning_data=merged(plan.planning_data, earlier.planning_data))
        certificate = None
        if plan.solved:
            calibrated = self._calibrator.place(plan, other=earlier, may_calibrate=not schedule.is_limited)
            certificate = schedule.certify(plan, None, 0, 1.0, calibrated)
        recovery = None if plan.recovery is None else self._certified(plan.recovery, plan, schedule)
        judged = schedule.judge(plan, certificate, verdict.EXCEEDED)
        return with_fields(plan, certificate=certificate, verdict=judged, recovery=recovery)
