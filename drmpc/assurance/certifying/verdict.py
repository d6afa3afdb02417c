"""How certifying and tightening ended."""

from typing import Any

from drmpc._shared.text import percent
from drmpc.control import Plan
from drmpc.risk.certificates.certificate import Certificate

MET = "met"
EXCEEDED = "exceeded"  # The risk is too high, and no tightening aimed at it.
FLOOR = "floor"
INFEASIBLE = "infeasible"
NO_EFFECT = "no effect"
OUT_OF_ROUNDS = "out of rounds"
NO_PLAN = "no plan"
EXPIRED = "expired"  # A tube has run for longer than it was certified.

_ADVICE = {
    EXCEEDED: "tighten=True would back off by as much as it takes.",
    INFEASIBLE: "The back-off that it needs leaves no feasible plan ({refusal}), so only part of it is "
    'applied. Feedback, a shorter horizon or scope="first_step" lessens the spread.',
    NO_EFFECT: "The controller does not follow the back-off: the constraint may be soft, or not imposed "
    "at that step.",
    OUT_OF_ROUNDS: "The back-offs did not settle; raise max_rounds.",
    MET: "The samples that set the back-offs were milder than those that certify; more samples would help.",
}


class Verdict(str):
    """Equal to its `kind`, so `plan.verdict == "met"` works. Printing it adds the `reason`."""

    reason: str

    def __new__(cls, kind: str, reason: str = "") -> "Verdict":
        verdict = super().__new__(cls, kind)
        verdict.reason = reason
        return verdict

    def __getnewargs__(self) -> tuple[Any, ...]:
        return self.kind, self.reason

    @property
    def kind(self) -> str:
        return str.__str__(self)

    def __str__(self) -> str:
        return f"{self.kind}: {self.reason}" if self.reason else self.kind

    def __repr__(self) -> str:
        return repr(str(self))


def judge(plan: Plan, certificate: Certificate | None, obstacle: str, refusal: str) -> Verdict:
    """`obstacle` is how tightening ended on its own samples, and `refusal` the solver's last complaint."""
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
