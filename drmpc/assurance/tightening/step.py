"""One step of a tightened controller: plan, tighten and certify; or do the same for the plan that violates least."""

import time
from typing import NamedTuple

from drmpc._shared.frozen import with_fields
from drmpc._shared.types import Array, Parameters, Values
from drmpc.assurance.certifying.calibrator import Calibrator
from drmpc.assurance.certifying.schedule import Schedule
from drmpc.assurance.certifying.verdict import exceeds_within_control
from drmpc.assurance.tightening.rules import BackoffRule
from drmpc.assurance.tightening.samples import StepSamples
from drmpc.assurance.tightening.tightener import Tightener, Tightness
from drmpc.control import BaseController, Plan, Status, verdict
from drmpc.control.deadline import Due
from drmpc.control.planning_data import PlanningData
from drmpc.risk.certificates.certificate import Certificate


class _Attempt(NamedTuple):
    """One round of tightening, and the certificate that follows it."""

    share: float  # Of delta. The shares of a step add up to 1, so the union bound keeps the confidence.
    caution: float  # Standard errors that tightening keeps in hand


_ATTEMPTS = (_Attempt(share=0.9, caution=2.2), _Attempt(share=0.1, caution=4.5))
# A certificate that draws more near the limit has little error of its own to allow for.
_SEQUENTIAL_ATTEMPTS = (_Attempt(share=0.9, caution=1.6), _Attempt(share=0.1, caution=4.0))
# Recorded data gives one attempt, because a second would let the certifying rows choose the plan.
_ONLY_ATTEMPT = (_Attempt(share=1.0, caution=2.6),)


class _Memory(NamedTuple):
    """What a tightened plan hands to the next step, and the two fields that the wrapped controller had set."""

    tightness: Tightness
    inner_memory: object
    inner_data: PlanningData


def as_planned(plan: Plan) -> Plan:
    """A tightened plan with what the wrapped controller had set. Any other is returned as it is."""
    memory = plan.memory
    if not isinstance(memory, _Memory):
        return plan
    return with_fields(plan, memory=memory.inner_memory, planning_data=memory.inner_data)


class TightenedStep:
    """The work of one call of `CertifiedMPC.plan`.

    Args:
        controller: What is tightened.
        schedule: Says what there is time for, and gives the samples and the certificates.
        calibrator: Has the calibrations.
        rule: Says how far margins must come down.
        max_rounds: How often the back-offs may change in each attempt.
        previous: The plan of the step before.
        earlier: The plan whose back-offs come first: `previous`, or else one that was made before the run.
    """

    def __init__(
        self,
        controller: BaseController,
        schedule: Schedule,
        calibrator: Calibrator,
        rule: BackoffRule,
        max_rounds: int,
        previous: Plan | None,
        earlier: Plan | None,
    ) -> None:
        self._controller = controller
        self._schedule = schedule
        self._certifier = schedule.certifier
        self._rule = rule
        self._max_rounds = max_rounds
        self._start: Tightness | None = None
        self._previous = as_planned(previous) if isinstance(previous, Plan) else previous
        self._samples = StepSamples(
            schedule, calibrator, rule, earlier if isinstance(earlier, Plan) else None
        )
        if isinstance(earlier, Plan) and isinstance(earlier.memory, _Memory):
            self._start = earlier.memory.tightness

    def plan(self, x: Values, parameters: Parameters | None, fixed: Array) -> Plan:
        """The tightened plan from `x`, whose back-offs are added to the `fixed` ones."""

        def solve(extra: Array, guess: Plan | None) -> Plan:
            backoff = fixed + extra
            if guess is None:
                plan = self._controller.plan(
                    x, previous=self._previous, parameters=parameters, backoff=backoff
                )
            else:
                plan = self._controller.replan(
                    guess, x, previous=self._previous, parameters=parameters, backoff=backoff
                )
            self._samples.add(plan)
            # Another tool's program fails on a limit that is already lost. Its recovery then meets all the others.
            is_beyond_control = plan.recovery is not None and plan.recovery.status is Status.SOLVED
            return plan.recovery if plan.recovery and is_beyond_control else plan

        def recover(extra: Array, guess: Plan | None) -> Plan:
            plan = solve(extra, None)
            # A recovery that ran out of time is no better than the one at hand.
            is_rushed = time.perf_counter() >= self._schedule.due
            return plan if is_rushed else plan.recovery or plan

        schedule = self._schedule
        tightener = Tightener(solve, self._samples.demand, schedule, self._start, fixed)
        if tightener.plan.solved:
            return self._certified(tightener)
        failed = tightener.plan
        if failed.recovery is None:
            return self._finished(failed, tightener, None, verdict.NO_PLAN)
        # Left alone, the plan that violates least would run right on every limit that it can still keep.
        start, first = (tightener.tightness, failed.recovery) if schedule.is_limited else (self._start, None)
        tightener = Tightener(recover, self._samples.demand, schedule, start, fixed, first)
        recovery = self._certified(tightener)
        return self._finished(with_fields(failed, recovery=recovery), tightener, None, verdict.NO_PLAN)

    def _certified(self, tightener: Tightener) -> Plan:
        """Tighten and certify. If only bad luck with the samples stands in the way, do both once more."""
        aims_at_risk = self._rule.aims_at_risk
        may_retry = aims_at_risk and not self._certifier.uncertainty.row_counts
        attempts = _SEQUENTIAL_ATTEMPTS if self._certifier.sizes.is_sequential else _ATTEMPTS
        first, *retries = attempts if may_retry else _ONLY_ATTEMPT
        plan, certificate, obstacle = self._attempt(tightener, 0, first)
        for number, attempt in enumerate(retries, start=1):
            if certificate.holds or obstacle != verdict.MET or self._schedule.is_under_floor(certificate):
                break
            if not exceeds_within_control(plan, certificate):
                break
            if not self._schedule.allows_retry():
                obstacle = verdict.OUT_OF_TIME
                break
            again = self._attempt(tightener, number, attempt)
            # Both certificates hold together, so the first will do where the time ran out on the second.
            if self._schedule.is_limited and _excess(again[1]) > _excess(certificate):
                obstacle = again[2]
            else:
                plan, certificate, obstacle = again
        if obstacle == verdict.MET and not aims_at_risk:
            obstacle = verdict.EXCEEDED
        return self._finished(plan, tightener, certificate, obstacle)

    def _attempt(self, tightener: Tightener, number: int, attempt: _Attempt) -> tuple[Plan, Certificate, str]:
        """A plan, its certificate, and the kind of verdict with which tightening ended."""
        with Due(self._schedule.due):
            obstacle = tightener.run(attempt.caution, self._max_rounds)
        return tightener.plan, self._samples.certify(tightener.plan, number, attempt.share), obstacle

    def _finished(
        self, plan: Plan, tightener: Tightener, certificate: Certificate | None, obstacle: str
    ) -> Plan:
        return with_fields(
            plan,
            certificate=certificate,
            verdict=self._schedule.judge(plan, certificate, obstacle, tightener.refusal),
            planning_data=self._samples.planning_data,
            memory=_Memory(tightener.tightness, plan.memory, plan.planning_data),
        )


def _excess(certificate: Certificate) -> float:
    """The largest ratio of a judged risk to what is allowed."""
    name, _, risk = certificate.worst
    limit = certificate.max_joint_risk
    return max(risk / certificate.allowed[name], 0.0 if limit is None else certificate.joint / limit)
