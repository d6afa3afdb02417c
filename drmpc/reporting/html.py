"""The report: one HTML file with no script, and nothing to fetch."""

import base64
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

from drmpc.io.files import Location, check_free, write_atomically
from drmpc.reporting import assumptions, figures, plots
from drmpc.reporting.tables import Table, frame_table, headline, study_tables
from drmpc.results.study import StudyData
from drmpc.results.summary import Finding, findings

_MOST_ROWS = 200


@dataclass(frozen=True)
class Section:
    title: str
    text: str = ""
    figure: Any = None
    tables: list[Table] = field(default_factory=list)
    items: list[str] = field(default_factory=list)
    code: str = ""

    @property
    def image(self) -> str:
        return base64.b64encode(figures.png(self.figure)).decode()

    def __bool__(self) -> bool:
        return self.figure is not None or bool(self.tables or self.items or self.code)


def _render(template: str, **values: Any) -> str:
    import jinja2

    loader = jinja2.PackageLoader("drmpc.reporting")
    environment = jinja2.Environment(loader=loader, autoescape=True, undefined=jinja2.StrictUndefined)
    return environment.get_template(template).render(most_rows=_MOST_ROWS, **values)


def _grid(plot: Any, subject: Any, rows: list[str]) -> Any:
    return figures.grid([partial(plot, subject, row) for row in rows[: figures.MOST_PANELS]])


def _study_sections(study: StudyData) -> list[Section]:
    tables, constraints = study_tables(study), figures.risky_constraints(study)
    shown = f" The {figures.MOST_PANELS} most critical are drawn." * (len(constraints) > figures.MOST_PANELS)
    return [
        Section(
            "Summary",
            "Under each figure stands its interval. Cost differences are paired by episode. The certified risk "
            "is the mean over the applied plans, for the constraint where it is highest.",
            tables=[tables["controllers"]],
        ),
        Section("Trajectories", "The spread over episodes, against the limits.", figures.trajectories(study)),
        Section(
            "Risk by step and constraint",
            "Solid lines are what happened. Dotted lines are what the plans were certified for." + shown,
            _grid(plots.plot_risk_by_step, study, constraints),
            [tables["constraints"]] if constraints else [],
        ),
        Section(
            "Risk over the horizon",
            "What the certificates foresaw: the worst case in the ambiguity set, and the rate on their samples.",
            _grid(plots.plot_risk_over_horizon, study, figures.certified_constraints(study)),
        ),
        Section(
            "Back-offs",
            "How far each limit was tightened, in its own units, as a mean over all plans.",
            _grid(plots.plot_backoffs, study, figures.certified_constraints(study, "horizon_backoff")),
        ),
        Section(
            "Cost against risk",
            "Lower and further left is better.",
            figures.grid([partial(plots.plot_cost_against_risk, study)]),
        ),
        Section(
            "Timing",
            "Wall time in the controller, with certification and tightening.",
            figures.grid([partial(plots.plot_times, study)]),
            [tables["timing"]],
        ),
    ]


def study_report(study: StudyData, path: Location, *, overwrite: bool = False) -> Path:
    """Write the report of a closed-loop study."""
    check_free(Path(path), overwrite)
    sections = [
        *_study_sections(study),
        Section("Assumptions", items=assumptions.assumptions(study)),
        Section("How to reproduce it", tables=[assumptions.record(study)], code=assumptions.command(study)),
    ]
    values = {"title": "Closed-loop study", "subtitle": headline(study), "findings": findings(study)}
    return write_atomically(
        path, _render("report.html", sections=sections, **values).encode(), overwrite=overwrite
    )


def audit_report(audit: Any, path: Location, *, overwrite: bool = False) -> Path:
    """Write the report of an audit."""
    check_free(Path(path), overwrite)
    certificate, notes = audit.certificate, list(audit.notes)
    sections = []
    if certificate is not None:
        rows = sorted(certificate.risk, key=lambda row: -certificate.risk[row].max())
        figure = _grid(plots.plot_certificate, certificate, rows)
        sections.append(Section("Risk where it is highest", figure=figure, code=str(certificate)))
    sections += [
        Section(title, tables=[frame_table(title, frame)]) for title, frame in audit.tables().items()
    ]
    record = audit.to_dict()
    if record["proposal"]:
        sections.append(Section("How to apply them", code=record["proposal"]["code"]))
    if audit.study is not None:
        sections += _study_sections(audit.study)
        notes += assumptions.assumptions(audit.study)
    entries = [[key, assumptions.described(record[key])] for key in ("settings", "limits", "versions")]
    settings = Table("Settings", ["item", "value"], entries, labels=2)
    sections += [Section("Assumptions", items=notes), Section("How to reproduce it", tables=[settings])]
    finding = Finding("", "holds" if audit.holds else "fails", audit.verdict)
    page = _render(
        "report.html", title="Audit", subtitle=record["name"], findings=[finding], sections=sections
    )
    return write_atomically(path, page.encode(), overwrite=overwrite)


def study_fragment(study: StudyData) -> str:
    """The verdict and the summary, for a notebook."""
    table = study_tables(study)["controllers"]
    return _render("fragment.html", subtitle=headline(study), findings=findings(study), table=table)
