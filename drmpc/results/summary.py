"""A study's figures as tidy tables."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np

from drmpc._shared.text import percent, percent_down
from drmpc._shared.types import Array
from drmpc.results.simulation import Simulation
from drmpc.results.study import StudyData
from drmpc.risk.statistics.intervals import Interval

CONFIDENCE = 0.95  # Of the intervals in printed tables and reports
_MARK = "_approximate"
_NO_INTERVAL = Interval(np.nan, np.nan, np.nan)


class ControllerSummary(NamedTuple):
    """One controller's figures. NaN stands for one that does not apply."""

    controller: str
    violation_rate: Interval
    episode_rate: Interval
    # The mean over all steps, for the constraint where it is highest. NaN if one has none.
    certified_risk: float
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


class AccountSummary(NamedTuple):
    """The accounts that one controller kept of one constraint. Counts are sums over the episodes."""

    controller: str
    constraint: str
    steps: int
    violations: int  # By the states that the controller was given
    true_violations: int | None  # In the same steps. None if the study judges no such constraint.
    apart: int
    bound: int
    misses: int
    backoff_mean: float
    debt_max: float


def controller_summaries(study: StudyData, confidence: float) -> list[ControllerSummary]:
    """One for each controller."""
    return [_controller_summary(study, name, confidence) for name in study]


def _controller_summary(study: StudyData, name: str, confidence: float) -> ControllerSummary:
    simulation = study[name]
    first = next(iter(study))
    cost_difference = _NO_INTERVAL
    if simulation.cost_class == study[first].cost_class:
        cost_difference = study.cost_difference(name, first, confidence=confidence)
    certified = [simulation.certified_risk(row).mean() for row in simulation.rows]
    verdicts = simulation.verdict_counts()
    return ControllerSummary(
        controller=name,
        violation_rate=simulation.violation_rate(confidence=confidence),
        episode_rate=simulation.episode_rate(confidence=confidence),
        certified_risk=float(np.max(certified)) if certified else np.nan,
        met=verdicts.get("met", 0) / sum(verdicts.values()) if verdicts else np.nan,
        cost=simulation.cost(confidence=confidence),
        cost_difference=cost_difference,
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


def certified_by_step(simulation: Simulation, constraint: str | None = None) -> Array:
    """A bound on the expected number of violations at each step, as a mean over the episodes, (step,).

    Without a constraint it is the sum over all, and NaN unless each has a certified risk.
    """
    rows = simulation.rows if constraint is None else [constraint]
    if not rows:
        return np.full(simulation.steps, np.nan)
    return np.sum([simulation.certified_risk(row).mean(axis=0) for row in rows], axis=0)


def mean_backoff(simulation: Simulation, constraint: str) -> float:
    """That of the certified plans at the constraint's reach, or NaN."""
    if simulation.backoffs is None or constraint not in simulation.planned_rows:
        return np.nan
    return _skipping_nan(np.mean, simulation.backoffs[:, :, simulation.planned_rows.index(constraint)])


def account_summaries(simulation: Simulation) -> list[AccountSummary]:
    """One for each constraint that has an account."""
    return [_account_summary(simulation, row) for row in simulation.accounted_rows]


def _account_summary(simulation: Simulation, constraint: str) -> AccountSummary:
    log = simulation.account(constraint)
    totals = log.totals
    true_violations = None
    if constraint in simulation.rows:
        is_judged = np.diff(log.steps, axis=1) > 0
        true_violations = int(simulation.violated(constraint)[:, :-1][is_judged].sum())
    return AccountSummary(
        controller=simulation.name,
        constraint=constraint,
        steps=int(np.nansum(totals.steps)),
        violations=int(np.nansum(totals.violations)),
        true_violations=true_violations,
        apart=int(np.nansum(totals.apart)),
        bound=int(np.nansum(np.floor(totals.bound))),
        misses=int(np.nansum(totals.misses)),
        backoff_mean=_skipping_nan(np.mean, log.backoff),
        debt_max=_skipping_nan(np.max, log.debt),
    )


def _skipping_nan(statistic: Callable[[Array], float], values: Array) -> float:
    """Unlike NumPy's nanmean and its kin, this gives NaN without a warning where nothing is left."""
    values = values[~np.isnan(values)]
    return float(statistic(values)) if len(values) else np.nan


def controller_rows(study: StudyData, confidence: float) -> list[dict[str, object]]:
    """The rows of `Study.to_frame("controller")`."""
    return _marked([_flattened(summary) for summary in controller_summaries(study, confidence)])


def constraint_rows(study: StudyData, confidence: float) -> list[dict[str, object]]:
    """The rows of `Study.to_frame("constraint")`."""
    return _marked([_flattened(summary) for summary in constraint_summaries(study, confidence)])


def account_rows(study: StudyData) -> list[dict[str, object]]:
    """The rows of `Study.to_frame("account")`."""
    return [summary._asdict() for simulation in study.values() for summary in account_summaries(simulation)]


def _marked(rows: list[dict[str, object]]) -> list[dict[str, object]]:
    """Without the columns that mark no interval as approximate."""
    used = {name for row in rows for name, value in row.items() if not name.endswith(_MARK) or value}
    return [{name: value for name, value in row.items() if name in used} for row in rows]


def _flattened(summary: ControllerSummary | ConstraintSummary) -> dict[str, object]:
    """An interval becomes three columns, and a fourth that says whether it is approximate."""
    row: dict[str, object] = {}
    for name, figure in summary._asdict().items():
        if isinstance(figure, Interval):
            row |= {name: figure.value, f"{name}_lower": figure.lower, f"{name}_upper": figure.upper}
            row[name + _MARK] = figure.is_approximate
        else:
            row[name] = figure
    return row


def share_interval(rate: Interval) -> str:
    """The ends of a rate's interval, rounded outwards."""
    return ends_in_words(rate, percent_down(rate.lower), percent(rate.upper))


def ends_in_words(interval: Interval, lower: str, upper: str) -> str:
    """Every printed interval passes through here, so that none hides that it is approximate."""
    return f"{'about ' if interval.is_approximate else ''}{lower} to {upper}"
