"""Puts the outcome of certifying and tightening into words."""

from functools import partial

import numpy as np

from drmpc._shared.text import percent
from drmpc.control import Plan
from drmpc.control.verdict import (
    EXCEEDED,
    FLOOR,
    INFEASIBLE,
    MET,
    NO_EFFECT,
    NO_PLAN,
    OUT_OF_ROUNDS,
    OUT_OF_TIME,
    Verdict,
)
from drmpc.risk.certificates.certificate import Certificate

_ADVICE = {
    EXCEEDED: "tighten=True would back off by as much as it takes.",
    INFEASIBLE: "The back-off that it needs leaves no feasible plan ({refusal}), so only part of it is "
    'applied. Feedback, a shorter horizon or scope="first_step" lessens the spread.',
    NO_EFFECT: "The controller does not follow the back-off: the constraint may be soft, or not imposed "
    "at that step.",
    OUT_OF_ROUNDS: "The back-offs did not settle; raise max_rounds.",
    OUT_OF_TIME: "The time limit left too few rounds of tightening, or too few samples.",
    MET: "The samples that set the back-offs were milder than those that certify; more samples would help.",
}
_BEYOND_CONTROL = "No input can move that step any more."
_RECOVERING = "The solve failed, and this plan stands in for it."


def judge(plan: Plan, certificate: Certificate | None, obstacle: str, refusal: str = "") -> Verdict:
    """The verdict on a plan.

    Args:
        plan: The plan.
        certificate: Its certificate, or None if the solve failed.
        obstacle: The kind of verdict with which tightening ended on its own samples.
        refusal: The solver's word on a back-off that it could not meet.
    """
    if certificate is None:
        return Verdict(NO_PLAN, f"the solve ended as {plan.status.value}. {plan.message}".strip())
    if certificate.holds:
        return Verdict(MET, partial(_caveats, certificate))
    if certificate.is_under_floor:
        return Verdict(FLOOR, partial(_floor_advice, certificate))
    return judge_excess(plan, certificate, obstacle, refusal)


def judge_excess(plan: Plan, certificate: Certificate, obstacle: str, refusal: str) -> Verdict:
    """`judge`, for a certificate that does not hold, and not for its floor."""
    fact = _excess(certificate)
    if plan.is_recovery:
        return Verdict(OUT_OF_TIME if obstacle == OUT_OF_TIME else INFEASIBLE, f"{fact} {_RECOVERING}")
    if not exceeds_within_control(plan, certificate):
        return Verdict(EXCEEDED, f"{fact} {_BEYOND_CONTROL}")
    kind = OUT_OF_ROUNDS if obstacle == MET else obstacle
    return Verdict(kind, f"{fact} {_ADVICE[obstacle].format(refusal=refusal)}")


def _excess(certificate: Certificate) -> str:
    if certificate.max_joint_risk is not None and not certificate.exceeded:
        subject = "any violation"
        risk = certificate.joint
        allowed = certificate.max_joint_risk
    else:
        name, step, risk = certificate.worst
        subject = f"{name!r} at step {step}"
        allowed = certificate.allowed[name]
    return f"the risk of {subject} is up to {percent(risk)}, and {percent(allowed)} is allowed."


def exceeds_within_control(plan: Plan, certificate: Certificate) -> bool:
    """Whether a judged risk is too high at a step that an input can still move."""
    problem = plan.problem
    for name, steps in certificate.exceeded.items():
        row = problem.rows.index(name)
        if problem.controllable[row, np.asarray(steps) - problem.offsets[row]].any():
            return True
    return certificate.joint_exceeded and not certificate.exceeded


def _caveats(certificate: Certificate) -> str:
    return " ".join(certificate.caveats)


def _floor_advice(certificate: Certificate) -> str:
    return certificate.floor_advice
