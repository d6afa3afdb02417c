"""A study's figures as tidy tables, and its verdict in words."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import numpy as np

from drmpc._shared.text import confidence_level, percent, percent_down
from drmpc._shared.types import Array
from drmpc.results import withheld
from drmpc.results.simulation import Simulation
from drmpc.results.study import StudyData
from drmpc.risk.statistics.intervals import Interval

CONFIDENCE = 0.95  # Of the intervals in printed tables and reports
_NO_INTERVAL = Interval(np.nan, np.nan, np.nan)
_OUTCOMES = ("no target", "within", "undecided", "exceeds")  # From the least to the most alarming


class ControllerSummary(NamedTuple):
    """One controller's figures. NaN stands for one that does not apply."""

    controller: str
    violation_rate: Interval
    episode_rate: Interval
    certified_risk: (
        float  # The mean over all steps, for the constraint where it is highest. NaN if one has none.
    )
    met: float  # The share of plans whose certificate holds
    cost: Interval
    cost_difference: Interval  # From the first controller, paired by episode
    failed_solves: int
    lost_episodes: int
    time_median: float
    time_p99: float
    time_max: float


class ConstraintSummary(NamedTuple):
    """One controller's figures for one constraint. NaN stands for one that does not apply."""

    controller: str
    constraint: str
    violation_rate: Interval
    episode_rate: Interval
    allowed: float
    certified_risk: float  # The mean over all steps
    certified_risk_max: float
    overshoot_mean: float
    overshoot_max: float


def controller_summaries(study: StudyData, confidence: float) -> list[ControllerSummary]:
    """One for each controller."""
    return [_controller_summary(study, name, confidence) for name in study]


def _controller_summary(study: StudyData, name: str, confidence: float) -> ControllerSummary:
    simulation = study[name]
    first = next(iter(study))
    comparable = simulation.cost_class == study[first].cost_class
    certified = [simulation.certified_risk(row).mean() for row in simulation.rows]
    verdicts = simulation.verdict_counts()
    return ControllerSummary(
        controller=name,
        violation_rate=simulation.violation_rate(confidence=confidence),
        episode_rate=simulation.episode_rate(confidence=confidence),
        certified_risk=float(np.max(certified)) if certified else np.nan,
        met=verdicts.get("met", 0) / sum(verdicts.values()) if verdicts else np.nan,
        cost=simulation.cost(confidence=confidence),
        cost_difference=study.cost_difference(name, first, confidence=confidence)
        if comparable
        else _NO_INTERVAL,
        failed_solves=int(simulation.failed.sum()),
        lost_episodes=int((~simulation.completed).sum()),
        time_median=_skipping_nan(np.median, simulation.times),
        time_p99=_skipping_nan(partial(np.quantile, q=0.99), simulation.times),
        time_max=_skipping_nan(np.max, simulation.times),
    )


def constraint_summaries(study: StudyData, confidence: float) -> list[ConstraintSummary]:
    """One for each controller and each of its constraints."""
    return [_constraint_summary(study, name, row, confidence) for name in study for row in study[name].rows]


def _constraint_summary(study: StudyData, name: str, constraint: str, confidence: float) -> ConstraintSummary:
    simulation = study[name]
    certified = simulation.certified_risk(constraint)
    overshoots = simulation.overshoots(constraint)
    allowed = study.allowed(name, constraint)
    return ConstraintSummary(
        controller=name,
        constraint=constraint,
        violation_rate=simulation.violation_rate(constraint, confidence=confidence),
        episode_rate=simulation.episode_rate(constraint, confidence=confidence),
        allowed=np.nan if allowed is None else allowed,
        certified_risk=float(certified.mean()),
        certified_risk_max=float(certified.max()),
        overshoot_mean=_skipping_nan(np.mean, overshoots),
        overshoot_max=_skipping_nan(np.max, overshoots),
    )


def _skipping_nan(statistic: Callable[[Array], float], values: Array) -> float:
    """Unlike NumPy's nanmean and its kin, this gives NaN without a warning where nothing is left."""
    values = values[~np.isnan(values)]
    return float(statistic(values)) if len(values) else np.nan


def controller_rows(study: StudyData, confidence: float) -> list[dict[str, object]]:
    """The rows of `Study.to_frame("controller")`."""
    return [_flattened(summary) for summary in controller_summaries(study, confidence)]


def constraint_rows(study: StudyData, confidence: float) -> list[dict[str, object]]:
    """The rows of `Study.to_frame("constraint")`."""
    return [_flattened(summary) for summary in constraint_summaries(study, confidence)]


def _flattened(summary: ControllerSummary | ConstraintSummary) -> dict[str, object]:
    """An interval becomes three columns."""
    row: dict[str, object] = {}
    for name, figure in summary._asdict().items():
        if isinstance(figure, Interval):
            row |= {name: figure.value, f"{name}_lower": figure.lower, f"{name}_upper": figure.upper}
        else:
            row[name] = figure
    return row


@dataclass(frozen=True)
class Finding:
    """The verdict on one controller, by the constraint that stands worst against its allowed risk.

    Attributes:
        controller: Its name in the study.
        outcome: "within" or "exceeds" if the whole interval of the violation rate is on that side of the allowed
            risk, "undecided" if it is not, and "no target" if no risk was set.
        text: The verdict in sentences, with any failed solves, lost episodes and uncertified plans.
    """

    controller: str
    outcome: str
    text: str


class _Standing(NamedTuple):
    """How a constraint's violation rate stands against its allowed risk."""

    constraint: str
    rate: Interval
    allowed: float | None

    @property
    def outcome(self) -> str:
        if self.allowed is None:
            return "no target"
        if self.rate.lower > self.allowed:
            return "exceeds"
        return "undecided" if self.rate.upper > self.allowed else "within"

    def severity(self) -> tuple[int, float]:
        return _OUTCOMES.index(self.outcome), self.rate.value / (self.allowed or 1.0)

    def comparison(self) -> str:
        """The end of a sentence that has stated the rate."""
        if self.allowed is None:
            return "."
        allowed = f"the allowed {percent(self.allowed)}"
        if self.outcome == "within":
            return f", within {allowed}."
        if self.outcome == "exceeds":
            return f", more than {allowed}."
        side = "above" if self.rate.value > self.allowed else "under"
        return f". That is {side} {allowed}, but it takes more episodes to be sure."


def findings(study: StudyData, confidence: float = CONFIDENCE) -> list[Finding]:
    """The verdict on each controller."""
    return [finding(study, name, confidence) for name in study]


def finding(study: StudyData, name: str, confidence: float) -> Finding:
    """What the episodes say of the constraint that stands worst against its allowed risk."""
    simulation = study[name]
    troubles = _troubles(simulation)
    if not simulation.rows:
        return Finding(name, "no target", " ".join(["It has no constraint to violate.", *troubles]))
    standings = [
        _Standing(row, simulation.violation_rate(row, confidence=confidence), study.allowed(name, row))
        for row in simulation.rows
    ]
    worst = max(standings, key=_Standing.severity)
    if simulation.violated().any():
        fact = f"It violates “{worst.constraint}” at {percent(worst.rate.value)} of steps"
    else:
        fact = "It violates no constraint"
    sentence = (
        f"{fact} ({confidence_level(confidence)} interval {share_interval(worst.rate)}){worst.comparison()}"
    )
    return Finding(name, worst.outcome, " ".join([sentence, *troubles]))


def share_interval(rate: Interval) -> str:
    """The ends of a rate's interval, rounded outwards."""
    return f"{percent_down(rate.lower)} to {percent(rate.upper)}"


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
    return sentences + withheld.sentences(simulation.withheld)
