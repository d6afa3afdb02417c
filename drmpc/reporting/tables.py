"""Tables of text, for the terminal and for the report."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import zip_longest
from typing import TYPE_CHECKING

import numpy as np

from drmpc._shared.text import columns, confidence_level, counted, percent, round_down, round_up
from drmpc.results.findings import findings
from drmpc.results.simulation import Simulation
from drmpc.results.study import StudyData
from drmpc.results.summary import (
    CONFIDENCE,
    AccountSummary,
    ConstraintSummary,
    ControllerSummary,
    account_summaries,
    certified_by_step,
    constraint_summaries,
    controller_summaries,
    ends_in_words,
    mean_backoff,
    share_interval,
)
from drmpc.risk.statistics.intervals import Interval

if TYPE_CHECKING:
    import pandas as pd

BLANK = "-"
_DIGITS = 4
_WRITTEN_OUT = (1e4, 1e9)  # Numbers of this size get all their whole digits in place of an exponent.
_TIME_UNITS = {"s": 1.0, "ms": 1e-3}
_ALMOST_ONE = 0.9995  # From here three digits round to 1, and the next smaller unit would print 1e+03.


@dataclass(frozen=True)
class Table:
    """Cells of text. A cell may have a second line, which holds its interval.

    Attributes:
        title: What the table shows.
        header: The columns' names.
        rows: The cells, row by row.
        labels: How many leading columns hold names, and are set flush left.
    """

    title: str
    header: Sequence[str]
    rows: Sequence[Sequence[str]]
    labels: int = 1

    def lines(self) -> list[str]:
        """The table for a terminal, with a rule under the header."""
        header = _spread_over_lines(self.header)
        body = [line for row in self.rows for line in _spread_over_lines(row)]
        lines = columns([*header, *body], labels=self.labels)
        lines.insert(len(header), "─" * max(map(len, lines)))
        return lines


def _spread_over_lines(row: Sequence[str]) -> list[tuple[str, ...]]:
    return list(zip_longest(*(cell.split("\n") for cell in row), fillvalue=""))


def _share(value: float) -> str:
    return BLANK if math.isnan(value) else percent(value)


def _is_written_out(value: float) -> bool:
    least, most = _WRITTEN_OUT
    return least <= abs(value) < most


def number(value: float, plus: str = "") -> str:
    """A figure as it stands in a table. `plus` stands before a positive number."""
    if math.isnan(value):
        return BLANK
    digits = f"{value:,.0f}" if _is_written_out(value) else f"{value:.{_DIGITS}g}"
    return plus + digits if value > 0 else digits


def _end(value: float, rounded: Callable[[float, int], float], plus: str) -> str:
    """An interval's end, `rounded` outwards to the digits that are printed."""
    digits = len(str(int(abs(value)))) if _is_written_out(value) else _DIGITS
    return number(rounded(value, digits), plus)


def _duration(seconds: float) -> str:
    if math.isnan(seconds):
        return BLANK
    for unit, size in _TIME_UNITS.items():
        if seconds >= _ALMOST_ONE * size:
            return f"{seconds / size:.3g} {unit}"
    return f"{1e6 * seconds:.3g} us"


def _rate(rate: Interval) -> str:
    return f"{percent(rate.value)}\n{share_interval(rate)}"


def _mean(mean: Interval, plus: str = "") -> str:
    value = number(mean.value, plus)
    if math.isnan(mean.lower) or math.isnan(mean.upper):
        return value
    ends = ends_in_words(mean, _end(mean.lower, round_down, plus), _end(mean.upper, round_up, plus))
    return f"{value}\n{ends}"


def _controller_cells(summary: ControllerSummary, first: str) -> dict[str, str]:
    return {
        "controller": summary.controller,
        "steps violating": _rate(summary.violation_rate),
        "episodes violating": _rate(summary.episode_rate),
        "certified risk": _share(summary.certified_risk),
        "cost": _mean(summary.cost),
        f"cost over {first}": BLANK if summary.controller == first else _mean(summary.cost_difference, "+"),
        "failed solves": f"{summary.failed_solves:,}",
        "median step": _duration(summary.time_median),
    }


def _constraint_cells(simulation: Simulation, summary: ConstraintSummary) -> dict[str, str]:
    return {
        "controller": summary.controller,
        "constraint": summary.constraint,
        "steps violating": _rate(summary.violation_rate),
        "allowed": _share(summary.allowed),
        "certified, mean": _share(summary.certified_risk),
        "certified, most": _share(summary.certified_risk_max),
        "back-off, mean": number(mean_backoff(simulation, summary.constraint)),
        "overshoot, mean": number(summary.overshoot_mean),
        "overshoot, most": number(summary.overshoot_max),
        "unit": simulation.unit(f"margin:{summary.constraint}") or BLANK,
    }


def _episode_cells(study: StudyData, name: str, constraint: str | None) -> dict[str, str]:
    """Of one constraint, or of any."""
    simulation = study[name]
    certified = certified_by_step(simulation, constraint)
    is_all = constraint is None or len(simulation.rows) == 1
    allowed = study.settings.get("max_joint_risk") if is_all else None
    return {
        "controller": name,
        "constraint": "any of them" if constraint is None else constraint,
        "a step, observed": _rate(simulation.violation_rate(constraint, confidence=CONFIDENCE)),
        "a step, certified": _share(float(np.minimum(certified.mean(), 1.0))),
        "an episode, observed": _rate(simulation.episode_rate(constraint, confidence=CONFIDENCE)),
        "an episode, certified": _share(float(np.minimum(certified.sum(), 1.0))),
        "an episode, allowed": BLANK if allowed is None else percent(allowed),
    }


def _account_cells(summary: AccountSummary) -> dict[str, str]:
    return {
        "controller": summary.controller,
        "constraint": summary.constraint,
        "steps": f"{summary.steps:,}",
        "true violations": BLANK if summary.true_violations is None else f"{summary.true_violations:,}",
        "violations seen": f"{summary.violations:,}",
        "counted apart": f"{summary.apart:,}",
        "bound on the rest": f"{summary.bound:,}",
        "misses": f"{summary.misses:,}",
        "back-off, mean": number(summary.backoff_mean),
        "debt, most": f"{summary.debt_max:.1f}",
    }


def _timing_cells(summary: ControllerSummary) -> dict[str, str]:
    return {
        "controller": summary.controller,
        "median": _duration(summary.time_median),
        "99th percentile": _duration(summary.time_p99),
        "longest": _duration(summary.time_max),
    }


def table_of(title: str, cells: Iterable[Mapping[str, str]], labels: int = 1) -> Table:
    """From each row's cells by header. Columns in which nothing stands are left out."""
    rows = list(cells)
    names = list(dict.fromkeys(name for row in rows for name in row))
    header = names[:1] + [name for name in names[1:] if any(row.get(name, BLANK) != BLANK for row in rows)]
    body = [[row.get(name, BLANK) for name in header] for row in rows]
    return Table(title, header, body, len(set(names[:labels]).intersection(header)))


def _for_episodes(study: StudyData, cells: Iterable[dict[str, str]]) -> Iterable[dict[str, str]]:
    """Of one long run, the share of episodes that violate says nothing."""
    is_long_run = any(simulation.is_long_run for simulation in study.values())
    if "backtest" not in study.settings and not (is_long_run and study.settings["episodes"] == 1):
        return cells
    return (row | {"episodes violating": BLANK} for row in cells)


def controller_table(study: StudyData) -> Table:
    """Each controller's violations, certified risk and cost."""
    first = next(iter(study))
    summaries = controller_summaries(study, CONFIDENCE)
    return table_of("Controllers", _for_episodes(study, (_controller_cells(one, first) for one in summaries)))


def constraint_table(study: StudyData) -> Table:
    """Violations and certified risk, by controller and constraint."""
    cells = [_constraint_cells(study[one.controller], one) for one in constraint_summaries(study, CONFIDENCE)]
    return table_of("Constraints", cells, labels=2)


def episode_table(study: StudyData, constraints: Sequence[str]) -> Table:
    """The risk of a step beside that of an episode, for any constraint and for each of these."""
    cells = []
    for name, simulation in study.items():
        if len(simulation.rows) > 1:
            cells.append(_episode_cells(study, name, None))
        shown = [row for row in simulation.rows if row in constraints or len(simulation.rows) == 1]
        cells += [_episode_cells(study, name, row) for row in shown]
    return table_of("A step and an episode", cells, labels=2)


def account_table(study: StudyData) -> Table:
    """The accounts of adaptive controllers, by constraint. It has no rows if there are none."""
    summaries = [summary for simulation in study.values() for summary in account_summaries(simulation)]
    return table_of("Accounts", map(_account_cells, summaries), labels=2)


def timing_table(study: StudyData) -> Table:
    """Each controller's time per step."""
    return table_of("Time per step", map(_timing_cells, controller_summaries(study, CONFIDENCE)))


def frame_table(title: str, frame: "pd.DataFrame") -> Table:
    """A pandas table, without its index. A column named "risk" is shown in percent, and so rounded up."""
    header = [str(column) for column in frame.columns]
    values = frame.to_numpy(dtype=object, na_value=None)
    rows = [[_frame_cell(name, value) for name, value in zip(header, row, strict=True)] for row in values]
    return Table(title, header, rows)


def _frame_cell(column: str, value: object) -> str:
    if value is None:
        return BLANK
    if column == "risk" and isinstance(value, int | float):
        return percent(value)
    return number(value) if isinstance(value, float) else str(value)


def headline(study: StudyData) -> str:
    """The study's size and seed, on one line."""
    settings = study.settings
    intervals = f"{confidence_level(CONFIDENCE)} intervals"
    if any(simulation.by_blocks for simulation in study.values()):
        intervals = f"approximate {intervals} by blocks"
    if "backtest" in settings:
        return f"{settings['backtest']['span']}, {intervals}"
    size = f"{counted(settings['episodes'], 'episode')} of {counted(settings['steps'], 'step')}"
    return f"{size}, seed {settings['seed']}, {intervals}"


def _narrow_lines(table: Table) -> list[str]:
    return replace(table, header=[name.replace(" ", "\n", 1) for name in table.header]).lines()


def study_text(study: StudyData) -> str:
    """The summary table and the verdicts, as `print(study)` shows them.

    Under each figure stands its 95% interval. Risks and rates are rounded up, and intervals outwards.

    Args:
        study: The result of `drmpc.simulate` or `drmpc.load`.
    """
    lines = _narrow_lines(controller_table(study))
    accounts = account_table(study)
    if accounts.rows:
        lines += ["", *_narrow_lines(accounts)]
    verdicts = [f"{finding.controller}: {finding.text}" for finding in findings(study)]
    if "backtest" in study.settings:
        backtest = study.settings["backtest"]
        verdicts += ["", *backtest["notes"], *backtest["leads"], *backtest["change"]]
    return "\n".join([headline(study), "", *lines, "", *verdicts])
