"""A study's verdict in words.

`max_risk` is per step, so each step is judged, and so is their mean. `max_joint_risk` is per episode.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from drmpc._shared.text import confidence_level, percent
from drmpc.results import withheld
from drmpc.results.excess import explanation
from drmpc.results.simulation import Simulation
from drmpc.results.study import StudyData
from drmpc.results.summary import CONFIDENCE, account_summaries, share_interval
from drmpc.risk.statistics.intervals import Interval, event_rate

_OUTCOMES = ("no target", "within", "undecided", "exceeds")  # From the least to the most alarming


@dataclass(frozen=True)
class Finding:
    """The verdict on one controller, by the constraint that stands worst against its allowed risk.

    Attributes:
        controller: Its name in the study.
        outcome: "within" if independent episodes show the violation rate to be under the allowed risk, overall
            and at every step. "exceeds" if they show it to be above, overall or at one step. Else "undecided",
            or "no target" if no risk was set. With `max_joint_risk`, the share of episodes with any violation is
            judged too, and the worse outcome counts. An approximate interval can give "exceeds", but never "within".
        text: The verdict in sentences, with any failed solves, lost episodes and uncertified plans.
    """

    controller: str
    outcome: str
    text: str


class _WorstStep(NamedTuple):
    """The step at which most episodes violate, counted from 1.

    That some step exceeds is one claim among as many as there are steps, so the lower end of `rate` shares its
    confidence among them. That every step is within is false only if the truly worst one's bound is.
    """

    step: int
    rate: Interval

    @classmethod
    def of(cls, simulation: Simulation, constraint: str, confidence: float) -> "_WorstStep":
        violated = simulation.violated(constraint)
        if not simulation.has_evidence:
            step = int(violated.sum(axis=0).argmax())
            return cls(step + 1, Interval(violated[:, step].mean(), 0.0, 1.0))
        violated = violated[simulation.held_out]
        confidence = simulation.at_each_look(confidence)
        step = int(violated.sum(axis=0).argmax())
        shared = event_rate(violated[:, step], 1 - (1 - confidence) / simulation.steps)
        return cls(step + 1, event_rate(violated[:, step], confidence)._replace(lower=shared.lower))


class _Standing(NamedTuple):
    """How a constraint's violation rate stands against its allowed risk."""

    constraint: str
    rate: Interval
    exact_rate: Interval  # Over episodes, also where `rate` is by blocks
    worst: _WorstStep
    allowed: float | None
    is_independent: bool
    is_backtest: bool

    @property
    def outcome(self) -> str:
        if self.allowed is None:
            return "no target"
        if self.rate.lower > self.allowed:
            return "exceeds"
        return _outcome([self.exact_rate, self.worst.rate], self.allowed, self.is_independent)

    def severity(self) -> tuple[int, float]:
        return _OUTCOMES.index(self.outcome), self.rate.value / (self.allowed or 1.0)

    def comparison(self) -> str:
        """The end of a sentence that has stated the rate."""
        if self.allowed is None:
            return "."
        allowed = f"the allowed {percent(self.allowed)}"
        step, rate = self.worst
        at_step = f"at step {step} it violates in {percent(rate.value)} of episodes ({share_interval(rate)})"
        if self.outcome == "within":
            return f", within {allowed} at every step."
        if self.rate.lower > self.allowed:
            return f", more than {allowed}."
        if self.outcome == "exceeds":
            return f", but {at_step}, more than {allowed}."
        if self.rate.is_approximate or self.is_backtest:
            return _of_one_run(self.rate, self.allowed)
        if not self.is_independent or self.rate.upper > self.allowed:
            return _doubt(self.rate, self.allowed, self.is_independent)
        return f". That is under {allowed} on average, but {at_step}: it takes more episodes to be sure."


def _outcome(rates: Sequence[Interval], allowed: float, is_independent: bool) -> str:
    """How some rates stand, all of which must be within what is `allowed`."""
    if max(rate.lower for rate in rates) > allowed:
        return "exceeds"
    is_under = max(rate.upper for rate in rates) <= allowed
    return "within" if is_under and is_independent else "undecided"


def _doubt(rate: Interval, allowed: float, is_independent: bool) -> str:
    """The end of a sentence that has stated an undecided rate."""
    side = "above" if rate.value > allowed else "under"
    stated = f". That is {side} the allowed {percent(allowed)}"
    if is_independent:
        return f"{stated}, but it takes more episodes to be sure."
    return (
        f"{stated} on these records, but the episodes reuse them or depend on each other, so it takes more "
        "independent records to be sure."
    )


def _of_one_run(rate: Interval, allowed: float) -> str:
    """The end of a sentence that has stated the undecided rate of a backtest, or one by blocks."""
    limit = f"the allowed {percent(allowed)}"
    if rate.is_approximate and rate.upper <= allowed:
        return f". That interval lies under {limit}, but it is approximate and of the average step, so it is no proof."
    side = "above" if rate.value > allowed else "under"
    return f". That is {side} {limit}, but it takes a longer run to tell them apart."


def findings(study: StudyData, confidence: float = CONFIDENCE) -> list[Finding]:
    """The verdict on each controller."""
    return [_finding(study, name, confidence) for name in study]


def _finding(study: StudyData, name: str, confidence: float) -> Finding:
    """What the episodes say of the constraint that stands worst against its allowed risk."""
    simulation = study[name]
    troubles = _troubles(simulation) + explanation(study, name)
    if "backtest" in study.settings and name in study.settings["backtest"]["coverage"]:
        troubles.append(study.settings["backtest"]["coverage"][name])
    if not simulation.rows:
        return Finding(name, "no target", " ".join(["It has no constraint to violate.", *troubles]))
    is_independent = not (simulation.reuses_records or simulation.dependence)
    standings = [
        _Standing(
            constraint=row,
            rate=simulation.violation_rate(row, confidence=confidence),
            exact_rate=simulation.violation_rate(row, confidence=confidence, exact=True),
            worst=_WorstStep.of(simulation, row, confidence),
            allowed=study.allowed(name, row),
            is_independent=is_independent,
            is_backtest="backtest" in study.settings,
        )
        for row in simulation.rows
    ]
    worst = max(standings, key=_Standing.severity)
    if simulation.violated().any():
        fact = f"It violates “{worst.constraint}” at {percent(worst.rate.value)} of steps"
    else:
        fact = "It violates no constraint"
    interval = f"{confidence_level(confidence)} interval"
    if worst.rate.is_approximate:
        interval = f"approximate {interval} by blocks,"
    sentence = f"{fact} ({interval} {share_interval(worst.rate)}){worst.comparison()}"
    allowed = study.settings.get("max_joint_risk")
    if allowed is None:
        beside = _beside_steps(simulation, confidence)
        return Finding(name, worst.outcome, " ".join([sentence, *beside, *troubles]))
    outcome, on_episodes = _whole_episodes(simulation, allowed, is_independent, confidence)
    worse = max(outcome, worst.outcome, key=_OUTCOMES.index)
    return Finding(name, worse, " ".join([sentence, on_episodes, *troubles]))


def _beside_steps(simulation: Simulation, confidence: float) -> list[str]:
    """A sentence on whole episodes where nothing judges them, lest the risk of a step be taken for theirs."""
    if min(simulation.episodes, simulation.steps) == 1 or not simulation.violated().any():
        return []
    rate = simulation.episode_rate(confidence=confidence)
    return [f"Over all {simulation.steps:,} steps, {_of_episodes(rate)}."]


def _of_episodes(rate: Interval) -> str:
    return f"{percent(rate.value)} of episodes have a violation ({share_interval(rate)})"


def _whole_episodes(
    simulation: Simulation, allowed: float, is_independent: bool, confidence: float
) -> tuple[str, str]:
    """The outcome for the risk of any violation in an episode, and a sentence on it."""
    rate = simulation.episode_rate(confidence=confidence)
    outcome = _outcome([rate], allowed, is_independent)
    fact = _of_episodes(rate)
    if outcome == "undecided":
        return outcome, fact + _doubt(rate, allowed, is_independent)
    relation = "within" if outcome == "within" else "more than"
    return outcome, f"{fact}, {relation} the allowed {percent(allowed)}."


def _troubles(simulation: Simulation) -> list[str]:
    """Sentences on failed solves, lost episodes and plans that were not certified."""
    sentences = list(simulation.caveats)
    failed = int(simulation.failed.sum())
    if failed:
        sentences.append(f"{failed:,} of {np.count_nonzero(simulation.statuses):,} solves failed.")
    lost = int((~simulation.completed).sum())
    if lost:
        sentences.append(
            f"{lost:,} of {simulation.episodes:,} episodes diverged or were stopped; "
            "their remaining steps count as violations and their cost is left out."
        )
    verdicts = simulation.verdict_counts()
    unmet = {verdict: count for verdict, count in verdicts.items() if verdict not in ("met", "no plan")}
    if unmet:
        share = sum(unmet.values()) / sum(verdicts.values())
        reasons = ", ".join(f"{verdict}: {count:,}" for verdict, count in unmet.items())
        sentences.append(f"{percent(share)} of its plans were not certified to the allowed risk ({reasons}).")
    if simulation.late_rows:
        sentences.append(
            f"Not judged, since plans impose them only after their reach: {', '.join(simulation.late_rows)}. "
            "To judge them, pass a problem= that imposes them at every step."
        )
    return sentences + withheld.sentences(simulation.withheld) + _on_accounts(simulation)


def _on_accounts(simulation: Simulation) -> list[str]:
    """Sentences on what the account of an `AdaptiveMPC` bounds, and on the violations that it leaves out."""
    summaries = account_summaries(simulation)
    if not summaries:
        return []
    sentences = [
        "Its account bounds a rate over many steps, not each step's risk, and each episode starts it cold."
    ]
    for summary in summaries:
        row = f"“{summary.constraint}”"
        if summary.apart:
            sentences.append(
                f"Of {summary.violations:,} violations of {row}, {summary.apart:,} are counted apart."
            )
        if (summary.true_violations or 0) > summary.violations:
            sentences.append(
                f"The states and parameters that it knew show only {summary.violations:,} of the "
                f"{summary.true_violations:,} violations of {row}, and the rest are not bounded."
            )
    return sentences
