"""How certifying and tightening a plan ended."""

from collections.abc import Callable
from functools import cached_property

MET = "met"
EXCEEDED = "exceeded"
FLOOR = "floor"
INFEASIBLE = "infeasible"
NO_EFFECT = "no effect"
OUT_OF_ROUNDS = "out of rounds"
OUT_OF_TIME = "out of time"
NO_PLAN = "no plan"
EXPIRED = "expired"


class Verdict(str):
    """A string that equals its `kind`, so `plan.verdict == "met"` works. Printing it adds the `reason`.

    Args:
        kind: One of
            "met": every judged risk is at most what is allowed.
            "exceeded": a risk is too high, and no tightening aimed at it or no input can move it.
            "floor": what is allowed is under the floor, which no back-off can lower.
            "infeasible": the back-off that is needed leaves no feasible plan.
            "no effect": the controller does not follow the back-off.
            "out of rounds": the back-offs did not settle.
            "out of time": the time limit left too few rounds of tightening, or too few samples.
            "no plan": the solve failed.
            "expired": the plan's certificate holds, but a tube's run has outlasted its `steps`.
        reason: What stood in the way, and what would mend it. For "met", any risk that is too high but not
            judged. A function gives it when it is first read.
    """

    _reason: str | Callable[[], str]

    def __new__(cls, kind: str, reason: str | Callable[[], str] = "") -> "Verdict":
        verdict = super().__new__(cls, kind)
        verdict._reason = reason
        return verdict

    def __reduce__(self) -> tuple[type, tuple[str, str]]:
        return Verdict, (self.kind, self.reason)

    @cached_property
    def reason(self) -> str:
        """The verdict's explanation, or an empty string."""
        return self._reason() if callable(self._reason) else self._reason

    @property
    def kind(self) -> str:
        """The verdict without its reason."""
        return str.__str__(self)

    def __str__(self) -> str:
        return f"{self.kind}: {self.reason}" if self.reason else self.kind

    def __repr__(self) -> str:
        return repr(str(self))
