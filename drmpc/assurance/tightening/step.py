"""One step of a tightened controller: plan, tighten and certify; or do the same for the plan that violates least."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import NamedTuple

from drmpc._shared.types import Array, Parameters, Values
from drmpc.assurance.certifying.calibrator import Calibrator
from drmpc.assurance.certifying.certifier import Certifier
from drmpc.assurance.certifying.verdict import exceeds_within_control, judge
from drmpc.assurance.tightening.rules import BackoffRule
from drmpc.assurance.tightening.samples import StepSamples
from drmpc.assurance.tightening.tightener import Tightener, Tightness
from drmpc.control import BaseController, Plan, Status, verdict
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


@dataclass(frozen=True)
class _Memory:
    """What a tightened plan hands to the next step, and the two fields that the wrapped controller had set."""

    tightness: Tightness
    inner_memory: object
    inner_data: PlanningData


class TightenedStep:
    """The work of one call of `CertifiedMPC.plan`.

    Args:
        controller: What is tightened.
        certifier: Gives the samples and the certificates.
        calibrator: Has the calibrations.
        rule: Says how far margins must come down.
        max_rounds: How often the back-offs may change in each attempt.
        previous: The plan of the step before.
    """

    def __init__(
        self,
        controller: BaseController,
        certifier: Certifier,
        calibrator: Calibrator,
        rule: BackoffRule,
        max_rounds: int,
        previous: Plan | None,
    ) -> None:
        self._controller = controller
        self._certifier = certifier
        self._rule = rule
        self._max_rounds = max_rounds
        self._start: Tightness | None = None
        self._previous = previous
        self._samples = StepSamples(
            certifier, calibrator, rule, previous if isinstance(previous, Plan) else None
        )
        if isinstance(previous, Plan) and isinstance(memory := previous.memory, _Memory):
            self._start = memory.tightness
            self._previous = replace(previous, memory=memory.inner_memory, planning_data=memory.inner_data)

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
            return plan.recovery or plan

        tightener = self._tightener(solve, fixed)
        if tightener.plan.solved:
            return self._certified(tightener)
        failed = tightener.plan
        if failed.recovery is None:
            return self._finished(failed, tightener, None, verdict.NO_PLAN)
        # Left alone, the plan that violates least would run right on every limit that it can still keep.
        tightener = self._tightener(recover, fixed)
        recovery = self._certified(tightener)
        return self._finished(replace(failed, recovery=recovery), tightener, None, verdict.NO_PLAN)

    def _tightener(self, solve: Callable[[Array, Plan | None], Plan], fixed: Array) -> Tightener:
        return Tightener(solve, self._samples.demand, self._start, self._certifier.problem, fixed)

    def _certified(self, tightener: Tightener) -> Plan:
        """Tighten and certify. If only bad luck with the samples stands in the way, do both once more."""
        aims_at_risk = self._rule.aims_at_risk
        may_retry = aims_at_risk and not self._certifier.uncertainty.row_counts
        attempts = _SEQUENTIAL_ATTEMPTS if self._certifier.sizes.is_sequential else _ATTEMPTS
        for number, attempt in enumerate(attempts if may_retry else _ONLY_ATTEMPT):
            obstacle = tightener.run(attempt.caution, self._max_rounds)
            plan = tightener.plan
            certificate = self._samples.certify(plan, number, attempt.share)
            if certificate.holds or obstacle != verdict.MET or certificate.is_under_floor:
                break
            if not exceeds_within_control(plan, certificate):
                break
        if obstacle == verdict.MET and not aims_at_risk:
            obstacle = verdict.EXCEEDED
        return self._finished(plan, tightener, certificate, obstacle)

    def _finished(
        self, plan: Plan, tightener: Tightener, certificate: Certificate | None, obstacle: str
    ) -> Plan:
        return replace(
            plan,
            certificate=certificate,
            verdict=judge(plan, certificate, obstacle, tightener.refusal),
            planning_data=self._samples.planning_data,
            memory=_Memory(tightener.tightness, plan.memory, plan.planning_data),
        )
