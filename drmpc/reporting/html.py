"""The report: one HTML file with no script, and nothing to fetch."""

import base64
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Protocol, TypeVar

from drmpc._shared.types import Json
from drmpc.io.files import Location, check_free, write_atomically
from drmpc.reporting import assumptions, figures, plots, selection, tables
from drmpc.reporting.account_plots import plot_account, plot_adaptive_backoff
from drmpc.reporting.backtest_plots import plot_innovation_quantiles, plot_innovations, plot_violations_so_far
from drmpc.reporting.risk_plots import plot_certificate
from drmpc.reporting.selection import MOST_PANELS
from drmpc.reporting.tables import Table
from drmpc.results.findings import Finding, findings
from drmpc.results.study import StudyData
from drmpc.risk.certificates.certificate import Certificate

if TYPE_CHECKING:
    import pandas as pd
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

_MOST_ROWS = 200  # Of a table on the page
Subject = TypeVar("Subject")


class AuditData(Protocol):
    """What a report reads of a `drmpc.Audit`, which lives in a layer above this one."""

    @property
    def name(self) -> str: ...
    @property
    def outcome(self) -> str: ...
    @property
    def verdict(self) -> str: ...
    @property
    def notes(self) -> Sequence[str]: ...
    @property
    def certificate(self) -> Certificate | None: ...
    @property
    def study(self) -> StudyData | None: ...
    def tables(self) -> Mapping[str, "pd.DataFrame"]: ...
    def to_dict(self) -> Mapping[str, Json]: ...


@dataclass(frozen=True)
class Section:
    """A heading and what stands under it. One that has only its `text` is false, and is left out."""

    title: str
    text: str = ""
    figure: "Figure | None" = None
    tables: Sequence[Table] = ()
    items: Sequence[str] = ()
    code: str = ""

    @property
    def image(self) -> str:
        """The figure as a PNG in base 64."""
        return "" if self.figure is None else base64.b64encode(figures.png(self.figure)).decode()

    def __bool__(self) -> bool:
        return self.figure is not None or bool(self.tables or self.items or self.code)


def study_report(study: StudyData, path: Location, *, overwrite: bool = False) -> Path:
    """Write the report of a closed-loop study, as `Study.report` does.

    Args:
        study: The result of `drmpc.simulate` or `drmpc.load`.
        path: The HTML file to write. Missing folders are made.
        overwrite: Replace that file if it exists.

    Returns:
        The path that was written.

    Raises:
        FileExistsError: If the file exists and is not to be overwritten.
    """
    _check_place(Path(path), overwrite)
    sections = [
        *_study_sections(study),
        Section("Assumptions", items=assumptions.assumptions(study)),
        Section("How to reproduce it", tables=[assumptions.record(study)], code=assumptions.command(study)),
    ]
    title = "Backtest" if "backtest" in study.settings else "Closed-loop study"
    page = _page(title, tables.headline(study), findings(study), sections)
    return write_atomically(path, page, overwrite=overwrite)


def audit_report(audit: AuditData, path: Location, *, overwrite: bool = False) -> Path:
    """Write the report of an audit, as `Audit.report` does.

    Args:
        audit: The result of `drmpc.audit` or `drmpc.certify_log`.
        path: The HTML file to write. Missing folders are made.
        overwrite: Replace that file if it exists.

    Returns:
        The path that was written.

    Raises:
        FileExistsError: If the file exists and is not to be overwritten.
    """
    _check_place(Path(path), overwrite)
    finding = Finding("", audit.outcome, audit.verdict)
    page = _page("Audit", audit.name, [finding], _audit_sections(audit))
    return write_atomically(path, page, overwrite=overwrite)


def study_fragment(study: StudyData) -> str:
    """The verdict and the summary as a piece of HTML, which is how a notebook shows a study.

    Args:
        study: The result of `drmpc.simulate` or `drmpc.load`.
    """
    table = tables.controller_table(study)
    return _render("fragment.html", subtitle=tables.headline(study), findings=findings(study), table=table)


def _check_place(path: Path, overwrite: bool) -> None:
    """Before the plots, which take seconds. A report replaces only a report, and never its own study."""
    check_free(path, overwrite)
    if path.suffix.lower() not in (".html", ".htm") and (path.exists() or path.suffix == ".npz"):
        raise ValueError(f"{path} is no place for a report; name a file that ends in .html")


def _study_sections(study: StudyData) -> list[Section]:
    certified = selection.planned_constraints(study, plots.PLANNED_RISK)
    backed_off = selection.planned_constraints(study, plots.PLANNED_BACKOFF)
    spread = "The spread over episodes" if study.settings["episodes"] > 1 else "The run"
    paired = "by episode" if study.settings["episodes"] > 1 else "by step"
    return [
        Section(
            "Summary",
            f"Under each figure stands its interval. Cost differences are paired {paired}. The certified risk "
            "is the mean over all steps, for the constraint where it is highest; a step without a certificate counts "
            "100%.",
            tables=[tables.controller_table(study)],
        ),
        Section("Trajectories", f"{spread}, against the limits.", figures.trajectories(study)),
        _risk_section(study),
        _change_section(study),
        Section(
            "Risk over the horizon",
            "What the certificates foresaw: the worst case in the ambiguity set, and the rate on their samples.",
            _by_constraint(plots.plot_risk_over_horizon, study, certified),
        ),
        Section(
            "Back-offs",
            "How far each limit was tightened, in its own units, as a mean over all plans.",
            _by_constraint(plots.plot_backoffs, study, backed_off),
        ),
        _account_section(study),
        Section(
            "Cost against risk",
            "Lower and further left is better.",
            figures.grid([partial(plots.plot_cost_against_risk, study)]),
        ),
        Section(
            "Timing",
            "Wall time in the controller, with certification and tightening.",
            figures.grid([partial(plots.plot_times, study)]),
            [tables.timing_table(study)],
        ),
    ]


def _risk_section(study: StudyData) -> Section:
    risky = selection.risky_constraints(study)
    title = "Risk by step and constraint"
    text = "Solid lines are what happened. Dotted lines are what each step was certified for."
    drawn = [plots.plot_risk_by_step]
    if selection.is_long_run(study):
        title = "Risk over time"
        text += " On the left are their means in windows of steps, and on the right their sums."
        drawn.append(plot_violations_so_far)
    most = MOST_PANELS // len(drawn)
    if len(risky) > most:
        text += f" The {most} most critical are drawn."
    figure = figures.grid([partial(plot, study, row) for row in risky[:most] for plot in drawn])
    return Section(title, text, figure, [tables.constraint_table(study)] if risky else [])


def _change_section(study: StudyData) -> Section:
    title = "The later period against the fitted one"
    if "backtest" not in study.settings:
        return Section(title)
    backtest = study.settings["backtest"]
    pair = (plot_innovations, plot_innovation_quantiles)
    names = list(backtest["innovations"])[: MOST_PANELS // len(pair)]
    coverage = [f"{name}: {sentence}" for name, sentence in backtest["coverage"].items()]
    return Section(
        title,
        "Innovations are what the fit leaves unexplained, and what certificates sample. They are drawn in standard "
        "deviations of the fitted period's.",
        figures.grid([partial(plot, study, name) for name in names for plot in pair]),
        items=[*backtest["change"], *coverage],
    )


def _account_section(study: StudyData) -> Section:
    pair = (plot_adaptive_backoff, plot_account)
    rows = selection.accounted_constraints(study)[: MOST_PANELS // len(pair)]
    table = tables.account_table(study)
    return Section(
        "Adaptive back-offs",
        "Back-offs are medians over the episodes, with their middle 90%. Violations are those of the episode that has "
        "most. The bound holds for any disturbances. It leaves out the steps whose back-off the plant could not "
        "keep, and errors that more than doubled in an alarm. The table adds up all episodes.",
        figures.grid([partial(plot, study, row) for row in rows for plot in pair]),
        [table] if table.rows else [],
    )


def _audit_sections(audit: AuditData) -> list[Section]:
    record = audit.to_dict()
    sections = []
    certificate = audit.certificate
    if certificate is not None:
        riskiest = sorted(certificate.risk, key=lambda row: -certificate.risk[row].max())
        figure = _by_constraint(plot_certificate, certificate, riskiest)
        sections.append(Section("Risk where it is highest", figure=figure, code=str(certificate)))
    for title, frame in audit.tables().items():
        sections.append(Section(title, tables=[tables.frame_table(title, frame)]))
    proposal = record["proposal"]
    if isinstance(proposal, Mapping):
        sections.append(Section("How to apply them", code=str(proposal["code"])))
    notes = list(audit.notes)
    if audit.study is not None:
        sections += _study_sections(audit.study)
        notes += assumptions.assumptions(audit.study)
    settings = assumptions.settings_table([(key, record[key]) for key in ("settings", "limits", "versions")])
    return [*sections, Section("Assumptions", items=notes), Section("How to reproduce it", tables=[settings])]


def _by_constraint(
    plot: Callable[[Subject, str, "Axes"], "Axes"], subject: Subject, constraints: Sequence[str]
) -> "Figure | None":
    """One panel for each of the first constraints."""
    return figures.grid([partial(plot, subject, constraint) for constraint in constraints[:MOST_PANELS]])


def _page(title: str, subtitle: str, verdicts: Sequence[Finding], sections: Sequence[Section]) -> bytes:
    return _render(
        "report.html", title=title, subtitle=subtitle, findings=verdicts, sections=sections
    ).encode()


def _render(template: str, **values: object) -> str:
    import jinja2

    loader = jinja2.PackageLoader("drmpc.reporting")
    environment = jinja2.Environment(loader=loader, autoescape=True, undefined=jinja2.StrictUndefined)
    return environment.get_template(template).render(most_rows=_MOST_ROWS, **values)
