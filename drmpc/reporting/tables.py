"""Tables of text, for the terminal and for the report."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import zip_longest
from typing import TYPE_CHECKING

from drmpc._shared.text import columns, confidence_level, percent, round_down, round_up
from drmpc.results.findings import findings
from drmpc.results.study import StudyData
from drmpc.results.summary import (
    CONFIDENCE,
    AccountSummary,
    ConstraintSummary,
    ControllerSummary,
    account_summaries,
    constraint_summaries,
    controller_summaries,
    ends_in_words,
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


def _number(value: float, plus: str = "") -> str:
    """`plus` stands before a positive number."""
    if math.isnan(value):
        return BLANK
    digits = f"{value:,.0f}" if _is_written_out(value) else f"{value:.{_DIGITS}g}"
    return plus + digits if value > 0 else digits


def _end(value: float, rounded: Callable[[float, int], float], plus: str) -> str:
    """An interval's end, `rounded` outwards to the digits that are printed."""
    digits = len(str(int(abs(value)))) if _is_written_out(value) else _DIGITS
    return _number(rounded(value, digits), plus)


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
    value = _number(mean.value, plus)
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


def _constraint_cells(summary: ConstraintSummary) -> dict[str, str]:
    return {
        "controller": summary.controller,
        "constraint": summary.constraint,
        "steps violating": _rate(summary.violation_rate),
        "episodes violating": _rate(summary.episode_rate),
        "allowed": _share(summary.allowed),
        "certified, mean": _share(summary.certified_risk),
        "certified, most": _share(summary.certified_risk_max),
        "overshoot, mean": _number(summary.overshoot_mean),
        "overshoot, most": _number(summary.overshoot_max),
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
        "back-off, mean": _number(summary.backoff_mean),
        "debt, most": f"{summary.debt_max:.1f}",
    }


def _timing_cells(summary: ControllerSummary) -> dict[str, str]:
    return {
        "controller": summary.controller,
        "median": _duration(summary.time_median),
        "99th percentile": _duration(summary.time_p99),
        "longest": _duration(summary.time_max),
    }


def _table(title: str, cells: Iterable[Mapping[str, str]], labels: int = 1) -> Table:
    """From each row's cells by header. Columns of figures in which nothing stands are left out."""
    rows = list(cells)
    names = list(rows[0]) if rows else []
    header = names[:labels] + [name for name in names[labels:] if any(row[name] != BLANK for row in rows)]
    return Table(title, header, [[row[name] for name in header] for row in rows], labels)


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
    return _table("Controllers", _for_episodes(study, (_controller_cells(one, first) for one in summaries)))


def constraint_table(study: StudyData) -> Table:
    """Violations and certified risk, by controller and constraint."""
    cells = map(_constraint_cells, constraint_summaries(study, CONFIDENCE))
    return _table("Constraints", _for_episodes(study, cells), labels=2)


def account_table(study: StudyData) -> Table:
    """The accounts of adaptive controllers, by constraint. It has no rows if there are none."""
    summaries = [summary for simulation in study.values() for summary in account_summaries(simulation)]
    return _table("Accounts", map(_account_cells, summaries), labels=2)


def timing_table(study: StudyData) -> Table:
    """Each controller's time per step."""
    return _table("Time per step", map(_timing_cells, controller_summaries(study, CONFIDENCE)))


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
    return _number(value) if isinstance(value, float) else str(value)


def headline(study: StudyData) -> str:
    """The study's size and seed, on one line."""
    settings = study.settings
    intervals = f"{confidence_level(CONFIDENCE)} intervals"
    if any(simulation.by_blocks for simulation in study.values()):
        intervals = f"approximate {intervals} by blocks"
    if "backtest" in settings:
        return f"{settings['backtest']['span']}, {intervals}"
    noun = "episodes" if settings["episodes"] > 1 else "episode"
    return f"{settings['episodes']:,} {noun} of {settings['steps']:,} steps, seed {settings['seed']}, {intervals}"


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
