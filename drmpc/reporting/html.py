"""The report: one HTML file with no script, and nothing to fetch."""

import hashlib
import json
from pathlib import Path

from drmpc.io.files import Location, check_free, write_atomically
from drmpc.reporting import assumptions, tables
from drmpc.reporting.audit_sections import AuditData, audit_sections
from drmpc.reporting.section import Section
from drmpc.reporting.study_sections import study_sections
from drmpc.results.findings import Finding, findings
from drmpc.results.storage import fingerprint
from drmpc.results.study import StudyData

_MOST_ROWS = 200  # Of a table on the page
_OF_EPISODES = (
    "The verdict is of the worst case in the ambiguity set. The sections from the summary on show the episodes as "
    "they were drawn, with no further shift. Nothing covers the steps after an episode's last."
)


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
        *study_sections(study),
        Section("Assumptions", items=assumptions.assumptions(study)),
        Section("How to reproduce it", tables=[assumptions.record(study)], code=assumptions.command(study)),
    ]
    page = _render(
        "report.html",
        title="Backtest" if "backtest" in study.settings else "Closed-loop study",
        subtitle=tables.headline(study),
        scope=assumptions.scope(study),
        findings=findings(study),
        sections=sections,
        fingerprint=fingerprint(study),
    )
    return write_atomically(path, page.encode(), overwrite=overwrite)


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
    page = _render(
        "report.html",
        title="Audit",
        subtitle=audit.name,
        scope="" if audit.study is None else _OF_EPISODES,
        findings=[Finding("", audit.outcome, audit.verdict)],
        sections=audit_sections(audit),
        fingerprint=hashlib.sha256(json.dumps(audit.to_dict()).encode()).hexdigest(),
    )
    return write_atomically(path, page.encode(), overwrite=overwrite)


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


def _render(template: str, **values: object) -> str:
    import jinja2

    loader = jinja2.PackageLoader("drmpc.reporting")
    environment = jinja2.Environment(loader=loader, autoescape=True, undefined=jinja2.StrictUndefined)
    return environment.get_template(template).render(most_rows=_MOST_ROWS, **values)
