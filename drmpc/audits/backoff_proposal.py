"""Fixed back-offs for a design: found on some episodes, and validated on others.

The search keeps one back-off b for each constraint, and repeats the same episodes with

    b ← b + gain · need(b),

where need(b) is how far that constraint's margins must still come down at its worst step. A back-off does nothing
until it passes the distance that the design keeps by itself, so the gain doubles after a round without effect.
"""

from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

import numpy as np

from drmpc._shared.text import percent, round_down, round_up
from drmpc._shared.types import Array, Json
from drmpc.assurance.backed_off import BackedOff
from drmpc.assurance.tightening.quantile_rule import needed_shifts
from drmpc.audits.evidence import Judged, any_step, each_step
from drmpc.audits.trials import Trials
from drmpc.control import BaseController, Controller, verdict
from drmpc.control.verdict import Verdict
from drmpc.results.simulation import Simulation
from drmpc.risk.certificates.certificate import Certificate
from drmpc.risk.certificates.requirement import Requirement
from drmpc.risk.statistics.intervals import Interval
from drmpc.studies.study import Study

if TYPE_CHECKING:
    import pandas as pd

_ROUNDS = 5  # Each runs all the episodes again.
_CAUTION = 3.0  # Standard errors to spare, because the fresh episodes must pass at every step at once
_SETTLED = 0.1  # A need this small, as a share of the first, is within what the caution has to spare.
_PROGRESS = 0.75  # A round has an effect if it leaves at most this share of the need.
_DIGITS = 3  # The user pastes the back-offs into a design, so those very numbers are tried.
BEFORE = "as it is"
AFTER = "backed off"


@dataclass(frozen=True, eq=False)
class Proposal:
    """Fixed back-offs for a design with too much risk, and how they fared on fresh episodes: `audit.proposal`.

    Attributes:
        backoff: By row name, the distance to keep from the limit.
        verdict: "met", "infeasible", "no effect", "floor" or "out of rounds". Printing it adds the reason.
        before: The certificate of the fresh episodes without the back-offs.
        after: The one with them.
        cost: The mean cost of an episode with the back-offs less that without, with its 95% interval.
        study: The fresh episodes, of the controllers "as it is" and "backed off".
        controller: The design with the back-offs. Later certificates hold out the recorded rows that found them.
        code: Lines to paste into the design. Empty unless the verdict is "met".
    """

    backoff: dict[str, float]
    verdict: Verdict
    before: Certificate
    after: Certificate
    cost: Interval
    study: Study
    controller: Controller
    code: str

    @property
    def finding(self) -> str:
        """The outcome in plain sentences."""
        if self.verdict != verdict.MET:
            return f"Fixed back-offs do not mend it ({self.verdict})."
        risk = self.after.worst[2] if self.after.max_joint_risk is None else self.after.joint
        usual = self.study[BEFORE].cost().value
        change = self.cost
        return (
            f"Fixed back-offs mend it: on {self.after.samples:,} fresh episodes the risk is at most "
            f"{percent(risk)}. They change an episode's cost of {usual:.4g} by {change.value:+.3g} "
            f"(95% interval {round_down(change.lower, 3):+.3g} to {round_up(change.upper, 3):+.3g})."
        )

    def to_frame(self) -> "pd.DataFrame":
        """Each back-off, and the largest risk over the steps of the fresh episodes."""
        import pandas as pd

        figures = {
            "risk before": self.before.risk,
            "risk after": self.after.risk,
            "observed before": self.before.empirical,
            "observed after": self.after.empirical,
        }
        rows = [
            [name, size, *(percent(by_row[name].max()) for by_row in figures.values())]
            for name, size in self.backoff.items()
        ]
        return pd.DataFrame(rows, columns=["constraint", "back-off", *figures])

    def to_dict(self) -> dict[str, Json]:
        """Its part of the audit's JSON record."""
        return {
            "backoff": self.backoff,
            "verdict": self.verdict.kind,
            "reason": self.verdict.reason,
            "code": self.code,
            "cost_change": self.cost._asdict(),
            "seed": self.study.settings["seed"],
            "failed_solves": int(self.study[AFTER].failed.sum()),
            "certificate": self.after.to_dict(),
        }


def propose(
    controller: BaseController, audited: Simulation, certificate: Certificate, trials: Trials
) -> Proposal | None:
    """Search for back-offs on the audited episodes, and validate them. None if the allowed risk is under the floor.

    The design's own `audited` run and its `certificate` serve the search too, unless its size was open.
    """
    if audited.looks > 1:
        audited, certificate = _tried(controller, trials)
    if certificate.is_under_floor:
        return None
    backoff, obstacle = _search(controller, audited, certificate, trials)
    backed_off = BackedOff(controller, backoff, trials.audited_rows)
    study, certificates = trials.judge({BEFORE: controller, AFTER: backed_off}, trials.fresh)
    after = certificates[AFTER]
    outcome = _outcome(after, int(study[AFTER].failed.sum()), obstacle)
    return Proposal(
        backoff=backoff,
        verdict=outcome,
        before=certificates[BEFORE],
        after=after,
        cost=study.cost_difference(AFTER, BEFORE),
        study=study,
        controller=backed_off,
        code=controller.backoff_code(backoff) if outcome == verdict.MET else "",
    )


def _tried(controller: BaseController, trials: Trials) -> tuple[Simulation, Certificate]:
    """Its audited episodes, and their certificate."""
    study, certificates = trials.judge({"tried": controller}, trials.audited)
    return study["tried"], certificates["tried"]


def _needs(certificate: Certificate) -> Array:
    """For each constraint, how far its margins must come down at the worst step."""
    shifts = _shifts(each_step(certificate), certificate.requirement)
    largest = any_step(certificate)
    if largest is not None and largest.units is not None:
        # The largest margin comes down by s if each comes down by s units. Those that are far off may stay.
        needed = _shifts(largest, certificate.requirement) * largest.units
        shifts = np.maximum(shifts, np.where(shifts > -np.inf, needed, 0.0))
    return np.maximum(shifts.reshape(len(certificate.steps), -1).max(axis=1), 0)


def _shifts(judged: Judged, requirement: Requirement) -> Array:
    """How far each margin must come down; −inf for those that are far from their limit."""
    table, _, allowed, ambiguity, _ = judged
    near = table.summary.top + ambiguity.clearance(table.summary.spread, allowed) > 0
    shifts, _ = needed_shifts(table, near, replace(requirement, ambiguity=ambiguity), allowed, _CAUTION, None)
    return shifts


def _search(
    controller: BaseController, first: Simulation, first_certificate: Certificate, trials: Trials
) -> tuple[dict[str, float], str]:
    """The back-offs, and the verdict to give should the fresh episodes fail with them."""
    first_needs = _needs(first_certificate)
    needs = first_needs
    amounts = np.zeros(len(needs))
    gains = np.ones(len(needs))
    for _ in range(_ROUNDS):
        amounts = np.array([float(f"{amount:.{_DIGITS}g}") for amount in amounts + gains * needs])
        backoff = {name: amount for name, amount in zip(first.rows, amounts.tolist(), strict=True) if amount}
        trial, certificate = _tried(BackedOff(controller, backoff), trials)
        if trial.failed.sum() > first.failed.sum():
            return backoff, verdict.INFEASIBLE
        earlier_needs = needs
        needs = _needs(certificate)
        if certificate.holds and (needs <= _SETTLED * np.maximum(first_needs, amounts)).all():
            return backoff, verdict.OUT_OF_ROUNDS
        without_effect = (earlier_needs > 0) & (needs > _PROGRESS * earlier_needs)
        gains = np.where(without_effect, 2 * gains, 1.0)
    twice_without_effect = (gains > 2).any()
    return backoff, verdict.NO_EFFECT if twice_without_effect else verdict.OUT_OF_ROUNDS


def _outcome(after: Certificate, failures: int, obstacle: str) -> Verdict:
    if failures:
        return Verdict(verdict.INFEASIBLE, f"with them, {failures:,} solves of the fresh episodes failed")
    if after.holds:
        return Verdict(verdict.MET)
    if after.floor_advice:
        return Verdict(verdict.FLOOR, after.floor_advice.removesuffix("."))
    name, step, risk = after.worst
    left = f"the risk of {name!r} at step {step} stays at up to {percent(risk)}"
    if after.joint_exceeded:
        left = f"the risk of any violation in an episode stays at up to {percent(after.joint)}"
    if obstacle == verdict.NO_EFFECT:
        causes = "the limit may be soft, out of the inputs' reach, or unknown to the controller"
        return Verdict(obstacle, f"{left}; {causes}")
    return Verdict(obstacle, f"{left}; more episodes would make the search surer")
