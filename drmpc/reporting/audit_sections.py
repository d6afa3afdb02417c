"""The sections of a report on an audit."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Protocol

from drmpc._shared.types import Json
from drmpc.modeling.statement import Statement
from drmpc.reporting import assumptions, tables
from drmpc.reporting.plant_sections import statement_section
from drmpc.reporting.risk_plots import plot_certificate
from drmpc.reporting.section import Section
from drmpc.reporting.study_sections import WHAT_A_SET_IS, by_constraint, study_sections
from drmpc.results.study import StudyData
from drmpc.risk.certificates.certificate import Certificate

if TYPE_CHECKING:
    import pandas as pd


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
    @property
    def statement(self) -> Statement | None: ...
    def tables(self) -> Mapping[str, "pd.DataFrame"]: ...
    def to_dict(self) -> Mapping[str, Json]: ...


def audit_sections(audit: AuditData) -> list[Section]:
    """The certificate, the weakest places, and for a closed loop its study."""
    record = audit.to_dict()
    sections = [] if audit.certificate is None else [_certificate_section(audit.certificate)]
    for title, frame in audit.tables().items():
        sections.append(Section(title, tables=[tables.frame_table(title, frame)]))
    proposal = record["proposal"]
    if isinstance(proposal, Mapping) and proposal["verdict"] == "met":
        sections.append(Section("How to apply them", code=str(proposal["code"])))
    elif isinstance(proposal, Mapping):  # Its table is the last, and may well show a low risk.
        sections[-1] = replace(sections[-1], text=f"Do not apply them: {proposal['reason']}.")
    notes = list(audit.notes)
    if audit.study is not None:
        sections += study_sections(audit.study)
        notes += assumptions.assumptions(audit.study)
    elif audit.statement is not None:
        sections.append(statement_section(audit.statement))
    settings = assumptions.settings_table([(key, record[key]) for key in ("settings", "limits", "versions")])
    return [*sections, Section("Assumptions", items=notes), Section("How to reproduce it", tables=[settings])]


def _certificate_section(certificate: Certificate) -> Section:
    riskiest = sorted(certificate.risk, key=lambda row: -certificate.risk[row].max())
    drawn = [row for row in riskiest if len(certificate.steps[row]) > 1]
    text = (
        f"{WHAT_A_SET_IS} The worst case is that bound, and “observed” is the share of the samples that violate. Each "
        "is of one constraint at one step. “Any violation” bounds all those steps together."
    )
    return Section(
        "The certificate", text, by_constraint(plot_certificate, certificate, drawn), code=str(certificate)
    )
