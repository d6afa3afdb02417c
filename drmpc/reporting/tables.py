"""Tables of text, for the terminal and for the report."""

import math
from dataclasses import dataclass
from typing import Any

from drmpc.results.study import StudyData
from drmpc.results.summary import TableRow, constraint_rows, controller_rows, findings, percent

CONFIDENCE = 0.95
BLANK = "-"


@dataclass(frozen=True)
class Table:
    """A cell may have a second line, which holds its interval."""

    title: str
    header: list[str]
    rows: list[list[str]]
    labels: int = 1  # How many leading columns are names.


def _share(value: float) -> str:
    return BLANK if math.isnan(value) else percent(value)


def _number(value: float) -> str:
    return BLANK if math.isnan(value) else f"{value:,.0f}" if 1e4 <= abs(value) < 1e9 else f"{value:.4g}"


def _duration(seconds: float) -> str:
    unit, size = ("s", 1.0) if seconds >= 0.9995 else ("ms", 1e-3) if seconds >= 0.9995e-3 else ("us", 1e-6)
    return BLANK if math.isnan(seconds) else f"{seconds / size:.3g} {unit}"


def _rate(row: TableRow, key: str) -> str:
    return f"{_share(row[key])}\n{_share(row[key + '_lower'])} to {_share(row[key + '_upper'])}"


def _mean(row: TableRow, key: str, sign: str = "") -> str:
    half = row[key + "_upper"] - row[key]
    value = (sign if row[key] > 0 else "") + _number(row[key])
    return value if math.isnan(half) else f"{value}\n± {_number(float(f'{half:.2g}'))}"


def _table(title: str, labels: int, rows: list[TableRow], columns: dict[str, Any]) -> Table:
    """Columns in which nothing stands are left out."""
    cells = {header: [show(row) for row in rows] for header, show in columns.items()}
    kept = [h for index, h in enumerate(cells) if index < labels or any(cell != BLANK for cell in cells[h])]
    return Table(
        title, kept, [list(row) for row in zip(*(cells[header] for header in kept), strict=True)], labels
    )


def study_tables(study: StudyData) -> dict[str, Table]:
    """The tables "controllers", "constraints" and "timing"."""
    controllers, first = controller_rows(study, CONFIDENCE), next(iter(study))
    name = {"controller": lambda row: row["controller"]}
    rates = {
        "steps violating": lambda row: _rate(row, "violation_rate"),
        "episodes violating": lambda row: _rate(row, "episode_rate"),
    }
    summary = (
        name
        | rates
        | {
            "certified risk": lambda row: _share(row["certified_risk"]),
            "cost": lambda row: _mean(row, "cost"),
            f"cost over {first}": lambda row: (
                BLANK if row["controller"] == first else _mean(row, "cost_difference", "+")
            ),
            "failed solves": lambda row: f"{row['failed_solves']:,}",
            "median step": lambda row: _duration(row["time_median"]),
        }
    )
    constraints = (
        name
        | {"constraint": lambda row: row["constraint"]}
        | rates
        | {
            "allowed": lambda row: _share(row["allowed"]),
            "certified, mean": lambda row: _share(row["certified_risk"]),
            "certified, most": lambda row: _share(row["certified_risk_max"]),
            "overshoot, mean": lambda row: _number(row["overshoot_mean"]),
            "overshoot, most": lambda row: _number(row["overshoot_max"]),
        }
    )
    timing = name | {
        "median": lambda row: _duration(row["time_median"]),
        "99th percentile": lambda row: _duration(row["time_p99"]),
        "longest": lambda row: _duration(row["time_max"]),
    }
    return {
        "controllers": _table("Controllers", 1, controllers, summary),
        "constraints": _table("Constraints", 2, constraint_rows(study, CONFIDENCE), constraints),
        "timing": _table("Time per step", 1, controllers, timing),
    }


def frame_table(title: str, frame: Any) -> Table:
    """A pandas table. An index is shown if it has a name."""
    frame = frame.reset_index() if any(frame.index.names) else frame
    rows = [
        [_number(c) if isinstance(c, float) else str(c) for c in row] for row in frame.itertuples(index=False)
    ]
    return Table(title, [str(column) for column in frame.columns], rows)


def headline(study: StudyData) -> str:
    settings = study.settings
    return (
        f"{settings['episodes']:,} episode{'s' * (settings['episodes'] > 1)} of {settings['steps']:,} steps, "
        f"seed {settings['seed']}, {CONFIDENCE:.0%} intervals"
    )


def study_text(study: StudyData) -> str:
    """The summary table and the verdicts."""
    from rich import box
    from rich.console import Console
    from rich.table import Table as RichTable
    from rich.text import Text

    table = study_tables(study)["controllers"]
    grid = RichTable(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
    for index, header in enumerate(table.header):
        grid.add_column(Text(header.replace(" ", "\n", 1)), justify="right" if index else "left")
    for row in table.rows:
        grid.add_row(*map(Text, row))
    console = Console(width=10_000, color_system=None, force_jupyter=False)
    with console.capture() as captured:
        console.print(grid)
    lines = [line.rstrip() for line in captured.get().splitlines()]
    verdicts = [f"{finding.controller}: {finding.text}" for finding in findings(study, CONFIDENCE)]
    return "\n".join([headline(study), "", *lines, "", *verdicts])
