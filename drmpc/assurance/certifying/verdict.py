"""Puts the outcome of certifying and tightening into words."""

from drmpc._shared.text import percent
from drmpc.control import Plan
from drmpc.control.verdict import EXCEEDED, FLOOR, INFEASIBLE, MET, NO_EFFECT, NO_PLAN, OUT_OF_ROUNDS, Verdict
from drmpc.risk.certificates.certificate import Certificate

_ADVICE = {
    EXCEEDED: "tighten=True would back off by as much as it takes.",
    INFEASIBLE: "The back-off that it needs leaves no feasible plan ({refusal}), so only part of it is "
    'applied. Feedback, a shorter horizon or scope="first_step" lessens the spread.',
    NO_EFFECT: "The controller does not follow the back-off: the constraint may be soft, or not imposed "
    "at that step.",
    OUT_OF_ROUNDS: "The back-offs did not settle; raise max_rounds.",
    MET: "The samples that set the back-offs were milder than those that certify; more samples would help.",
}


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
        return Verdict(MET)
    if certificate.floor_advice:
        return Verdict(FLOOR, certificate.floor_advice)
    name, step, risk = certificate.worst
    return Verdict(
        OUT_OF_ROUNDS if obstacle == MET else obstacle,
        f"the risk of {name!r} at step {step} is up to {percent(risk)}, and "
        f"{percent(certificate.allowed[name])} is allowed. {_ADVICE[obstacle].format(refusal=refusal)}",
    )
