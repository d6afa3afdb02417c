"""A study's figures as tidy tables, and its verdict in words."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from drmpc._shared.types import Array
from drmpc.results.simulation import Simulation
from drmpc.results.study import StudyData
from drmpc.risk.statistics.intervals import Interval

TableRow = dict[str, Any]


def _spread(name: str, interval: Interval) -> TableRow:
    return {name: interval.value, f"{name}_lower": interval.lower, f"{name}_upper": interval.upper}


def _of(function: Any, values: Array) -> float:
    values = values[~np.isnan(values)]
    return float(function(values)) if len(values) else np.nan


def _rates(simulation: Simulation, constraint: str | None, confidence: float) -> TableRow:
    by_step = simulation.violation_rate(constraint, confidence=confidence)
    by_episode = simulation.episode_rate(constraint, confidence=confidence)
    return _spread("violation_rate", by_step) | _spread("episode_rate", by_episode)


def controller_rows(study: StudyData, confidence: float) -> list[TableRow]:
    rows, first = [], next(iter(study))
    for name, simulation in study.items():
        comparable = simulation.cost_class == study[first].cost_class
        difference = study.cost_difference(name, first, confidence=confidence) if comparable else None
        certified = [_of(np.mean, simulation.certified_risk(row)) for row in simulation.rows]
        verdicts = simulation.verdict_counts()
        rows.append(
            {"controller": name}
            | _rates(simulation, None, confidence)
            | {
                "certified_risk": _of(np.max, np.array(certified)),
                "met": verdicts.get("met", 0) / sum(verdicts.values()) if verdicts else np.nan,
            }
            | _spread("cost", simulation.cost(confidence=confidence))
            | _spread("cost_difference", difference or Interval(np.nan, np.nan, np.nan))
            | {
                "failed_solves": int(simulation.failed.sum()),
                "lost_episodes": int((~simulation.completed).sum()),
                "time_median": _of(np.median, simulation.times),
                "time_p99": _of(lambda times: np.quantile(times, 0.99), simulation.times),
                "time_max": _of(np.max, simulation.times),
            }
        )
    return rows


def constraint_rows(study: StudyData, confidence: float) -> list[TableRow]:
    rows = []
    for name, simulation in study.items():
        for constraint in simulation.rows:
            certified, overshoots = simulation.certified_risk(constraint), simulation.overshoots(constraint)
            allowed = study.allowed(name, constraint)
            rows.append(
                {"controller": name, "constraint": constraint}
                | _rates(simulation, constraint, confidence)
                | {
                    "allowed": np.nan if allowed is None else allowed,
                    "certified_risk": _of(np.mean, certified),
                    "certified_risk_max": _of(np.max, certified),
                    "overshoot_mean": _of(np.mean, overshoots),
                    "overshoot_max": _of(np.max, overshoots),
                }
            )
    return rows


@dataclass(frozen=True)
class Finding:
    """`outcome` is "within", "exceeds" or "undecided" against the allowed risk, or "no target"."""

    controller: str
    outcome: str
    text: str


def percent(share: float) -> str:
    if 0 < share < 1e-6:
        return "<0.0001%"
    return f"{100 * share:.2g}%" if share < 0.01 else "100%" if share == 1 else f"{share:.1%}"


def findings(study: StudyData, confidence: float = 0.95) -> list[Finding]:
    """The verdict on each controller."""
    return [finding(study, name, confidence) for name in study]


def finding(study: StudyData, name: str, confidence: float) -> Finding:
    """What the episodes say of the constraint that stands worst against its allowed risk."""
    simulation = study[name]
    if not simulation.rows:
        return Finding(name, "no target", "It has no constraint to violate." + _troubles(simulation))
    judged = []
    for row in simulation.rows:
        rate, allowed = simulation.violation_rate(row, confidence=confidence), study.allowed(name, row)
        rank = 0 if allowed is None else 3 if rate.lower > allowed else 2 if rate.upper > allowed else 1
        judged.append((rank, rate.value / (allowed or 1.0), row, rate, allowed or 0.0))
    rank, _, row, rate, allowed = max(judged, key=lambda entry: entry[:2])
    text = f"It violates “{row}” at {percent(rate.value)} of steps"
    text = text if simulation.violated().any() else "It violates no constraint"
    text += f" ({confidence * 100:g}% interval {percent(rate.lower)} to {percent(rate.upper)})"
    side = "above" if rate.value > allowed else "under"
    text += (
        ".",
        f", within the allowed {percent(allowed)}.",
        f". That is {side} the allowed {percent(allowed)}, but it takes more episodes to be sure.",
        f", more than the allowed {percent(allowed)}.",
    )[rank]
    return Finding(name, ("no target", "within", "undecided", "exceeds")[rank], text + _troubles(simulation))


def _troubles(simulation: Simulation) -> str:
    text, verdicts = "", simulation.verdict_counts()
    if failed := int(simulation.failed.sum()):
        text += f" {failed:,} of {np.count_nonzero(simulation.statuses):,} solves failed."
    if lost := int((~simulation.completed).sum()):
        text += f" {lost:,} of {simulation.episodes:,} episodes diverged or were stopped;"
        text += " their remaining steps count as violations and their cost is left out."
    if unmet := {verdict: count for verdict, count in verdicts.items() if verdict not in ("met", "no plan")}:
        reasons = ", ".join(f"{verdict}: {count:,}" for verdict, count in unmet.items())
        text += f" {percent(sum(unmet.values()) / sum(verdicts.values()))} of its plans were not certified"
        text += f" to the allowed risk ({reasons})."
    return text
