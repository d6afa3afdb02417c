"""Fixed back-offs for a design: found on some episodes, and validated on others."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from drmpc._shared.text import percent
from drmpc._shared.types import Array
from drmpc.assurance.tightening.quantile_rule import needed_shifts
from drmpc.control import Controller, Plan, as_controller, verdict
from drmpc.control.verdict import Verdict
from drmpc.results.simulation import Simulation
from drmpc.risk.certificates.certificate import Certificate
from drmpc.risk.statistics.intervals import Interval
from drmpc.studies.study import Study

if TYPE_CHECKING:
    import pandas as pd

_ROUNDS = 5
_CAUTION = 3.0  # Standard errors to spare, because the fresh episodes must pass at every step at once
_SETTLED = 0.1  # A need this small, as a share of the first, is within what the caution has to spare.
_PROGRESS = 0.75  # A round has an effect if it leaves at most this share of the need.
BEFORE, AFTER = "as it is", "backed off"


class BackedOff:
    """A controller that always keeps the same distance from its limits."""

    def __init__(self, controller: Controller, backoff: Mapping[str, float]) -> None:
        self.controller, self.problem = controller, controller.problem
        self.backoff = self.problem.backoff_array(backoff) * self.problem.enforced

    def plan(
        self, x: Any, *, previous: Plan | None = None, parameters: Any = None, backoff: Any = None
    ) -> Plan:
        options = {} if parameters is None else {"parameters": parameters}
        total = self.backoff + self.problem.backoff_array(backoff)
        return self.controller.plan(x, previous=previous, backoff=total, **options)


@dataclass(frozen=True, eq=False)
class Proposal:
    """`verdict` is "met", "infeasible", "no effect", "floor" or "out of rounds". Only "met" has `code`."""

    backoff: dict[str, float]
    verdict: Verdict
    before: Certificate  # Both are from the fresh episodes of `study`.
    after: Certificate
    cost: Interval  # The mean cost of an episode with the back-offs less that without
    study: Study
    controller: Controller  # With the back-offs
    code: str

    @property
    def finding(self) -> str:
        if self.verdict != verdict.MET:
            return f"Fixed back-offs do not mend it ({self.verdict})."
        cost, usual = self.cost, self.study[BEFORE].cost().value
        return (
            f"Fixed back-offs mend it: on {self.after.samples:,} fresh episodes the risk is at most "
            f"{percent(self.after.worst[2])}. They change an episode's cost of {usual:.4g} by {cost.value:+.3g} "
            f"(95% interval {cost.lower:+.3g} to {cost.upper:+.3g})."
        )

    def to_frame(self) -> "pd.DataFrame":
        """Each back-off, and the largest risk over the steps of the fresh episodes."""
        import pandas as pd

        columns = ["constraint", "back-off", "risk before", "risk after", "observed before", "observed after"]
        figures = self.before.risk, self.after.risk, self.before.empirical, self.after.empirical
        rows = [
            [name, size, *(percent(one[name].max()) for one in figures)]
            for name, size in self.backoff.items()
        ]
        return pd.DataFrame(rows, columns=columns)

    def to_dict(self) -> dict[str, Any]:
        return {
            "backoff": self.backoff,
            "verdict": self.verdict.kind,
            "reason": self.verdict.reason,
            "code": self.code,
            "cost_change": self.cost._asdict(),
            "seed": self.study.settings["seed"],
            "failed_solves": self.study[AFTER].failed.sum(),
            "certificate": self.after.to_dict(),
        }


def propose(
    controller: Controller,
    first: Simulation,
    judge: Callable[[Simulation], Certificate],
    again: Callable[[dict[str, Controller]], Study],
    fresh: Callable[[dict[str, Controller]], Study],
) -> Proposal:
    """`again` repeats the episodes of `first` with other controllers, and `fresh` runs new ones."""
    backoff, obstacle = _search(controller, first, judge, again)
    backed = BackedOff(controller, backoff)
    study = fresh({BEFORE: controller, AFTER: backed})
    before, after = judge(study[BEFORE]), judge(study[AFTER])
    outcome = _outcome(after, int(study[AFTER].failed.sum()), obstacle)
    code = as_controller("controller", controller).backoff_code(backoff) if outcome == verdict.MET else ""
    return Proposal(
        backoff, outcome, before, after, study.cost_difference(AFTER, BEFORE), study, backed, code
    )


def _needs(certificate: Certificate) -> Array:
    """For each constraint, how far its margins must come down at the worst step."""
    entries, steps = certificate.entries, len(next(iter(certificate.steps.values())))
    allowed, summary = np.repeat(list(certificate.allowed.values()), steps), entries.summary
    near = summary.top + certificate.ambiguity.clearance(summary.spread, allowed) > 0
    shifts, _ = needed_shifts(entries, near, certificate.requirement, allowed, _CAUTION, None)
    return np.maximum(shifts.reshape(-1, steps).max(axis=1), 0)


def _search(
    controller: Controller,
    first: Simulation,
    judge: Callable[[Simulation], Certificate],
    again: Callable[[dict[str, Controller]], Study],
) -> tuple[dict[str, float], str]:
    """The back-offs, and what stood in the way if they do not suffice."""
    scale = needs = _needs(judge(first))
    amounts, gains = np.zeros(len(needs)), np.ones(len(needs))
    for _ in range(_ROUNDS):
        amounts = np.array([float(f"{amount:.3g}") for amount in amounts + gains * needs])
        backoff = {name: float(amount) for name, amount in zip(first.rows, amounts, strict=True) if amount}
        trial = again({AFTER: BackedOff(controller, backoff)})[AFTER]
        if trial.failed.sum() > first.failed.sum():
            return backoff, verdict.INFEASIBLE
        certificate = judge(trial)
        earlier, needs = needs, _needs(certificate)
        if certificate.holds and (needs <= _SETTLED * scale.clip(min=amounts)).all():
            return backoff, verdict.OUT_OF_ROUNDS
        # A back-off does nothing until it passes the distance that the design keeps by itself.
        gains = np.where((earlier > 0) & (needs > _PROGRESS * earlier), 2 * gains, 1.0)
    return backoff, verdict.NO_EFFECT if (gains > 2).any() else verdict.OUT_OF_ROUNDS


def _outcome(after: Certificate, failures: int, obstacle: str) -> Verdict:
    name, step, risk = after.worst
    left = f"the risk of {name!r} at step {step} stays at up to {percent(risk)}"
    if failures:
        return Verdict(verdict.INFEASIBLE, f"with them, {failures:,} solves of the fresh episodes failed")
    if after.holds:
        return Verdict(verdict.MET)
    if after.floor_advice:
        return Verdict(verdict.FLOOR, after.floor_advice.removesuffix("."))
    if obstacle == verdict.NO_EFFECT:
        causes = "the limit may be soft, out of the inputs' reach, or unknown to the controller"
        return Verdict(obstacle, f"{left}; {causes}")
    return Verdict(obstacle, f"{left}; more episodes would make the search surer")
