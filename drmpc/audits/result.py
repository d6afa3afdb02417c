"""What an audit of a design or of a log found."""

import json
import textwrap
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, cast

import numpy as np

from drmpc._shared.text import LINE_WIDTH, json_record, percent
from drmpc._shared.types import Json
from drmpc.audits.backoff_proposal import Proposal
from drmpc.audits.evidence import is_undecided
from drmpc.audits.weak_spots import weak_spot
from drmpc.audits.weak_start import start_words
from drmpc.io.files import Location, versions, write_atomically
from drmpc.modeling.statement import Statement
from drmpc.reporting import audit_report
from drmpc.reporting.tables import frame_table
from drmpc.risk.certificates.certificate import Certificate
from drmpc.risk.certificates.requirement import Requirement
from drmpc.risk.certificates.text import SCOPE_WORDS
from drmpc.studies.study import Study

if TYPE_CHECKING:
    import pandas as pd

FORMAT = "drmpc-audit"
VERSION = 1
_OUTCOMES = ("holds", "undecided", "fails")  # From the best to the worst
_SHOWN_PLACES = 5
_START_COLUMN = "x0: "  # Before a state's name in the tables


@dataclass(frozen=True, eq=False, repr=False)
class Audit:
    """The result of `audit` or `certify_log`. Print it for the verdict and its tables.

    Attributes:
        kind: What the samples are: closed-loop "episodes", plans at single "states", or the runs of a "log".
        certificate: That of the closed loop or the log, or of the weakest state. None if no solve succeeded.
        limits: By constraint, what the record says of it: its bound, steps and tolerance, or for a log its text.
        requirement: The ambiguity set, allowed risk and confidence that were asked for.
        settings: The seed, sizes and options, for the record.
        places: One record for each state or episode, the weakest first. Its "x0" is the state by name.
        failed_solves: How many solves gave no plan.
        notes: What else the verdict rests on, besides the notes of the certificate.
        study: The episodes, if it ran in closed loop.
        proposal: Fixed back-offs, if the closed loop has too much risk and they were searched for.
        name: The controller's name in a design file.
        caveats: What the verdict adds about the starts or states, besides the caveats of the certificate.
        statement: The design's equations, units, costs and constraints, for the report. None for a log.

    Example:
        >>> levels = np.random.default_rng(0).normal(0.5, 0.1, size=(400, 3))
        >>> audit = dr.certify_log({"level": levels}, "level <= 1", ambiguity=dr.KLBall(0.01), max_risk=0.05)
        >>> audit.holds, audit.kind
        (True, 'log')
    """

    kind: str
    certificate: Certificate | None
    limits: Mapping[str, Mapping[str, Json]]
    requirement: Requirement
    settings: dict[str, Any]
    places: Sequence[Mapping[str, object]] = ()
    failed_solves: int = 0
    notes: Sequence[str] = ()
    study: Study | None = None
    proposal: Proposal | None = None
    name: str = ""
    caveats: Sequence[str] = ()
    statement: Statement | None = None

    @property
    def holds(self) -> bool:
        """Whether every risk is allowed and every solve succeeded."""
        return self.certificate is not None and self.certificate.holds and not self.failed_solves

    @cached_property
    def outcome(self) -> str:
        """One of "holds", "fails" and "undecided". The last says that the samples are too few to tell."""
        if self.holds:
            return "holds"
        if self.certificate is None or self.failed_solves or not is_undecided(self.certificate):
            return "fails"
        return "undecided"

    @property
    def verdict(self) -> str:
        """The finding in plain sentences, with what it does not cover."""
        sentences = [self._headline()]
        if self.certificate is not None:
            figures = [self._weakness(self.certificate), *self._joint_risk(self.certificate)]
            sentences += figures if self.certificate.max_joint_risk is None else figures[::-1]
            sentences += [*self.caveats, *self.certificate.caveats, self.certificate.covers]
        if self.proposal is not None:
            sentences.append(self.proposal.finding)
        return " ".join(sentences)

    def _headline(self) -> str:
        subject = "log" if self.kind == "log" else "design"
        if self.failed_solves:
            return f"The design is not certified: {self.failed_solves:,} of its solves failed."
        if self.holds:
            return f"The {subject} meets the allowed risk."
        if self.certificate is None or self.outcome == "fails":
            return f"The {subject} does not meet the allowed risk."
        samples = "episodes" if self.kind == "episodes" else "samples"
        return (
            f"Undecided: {self.certificate.samples:,} {samples} are too few to tell whether the {subject} meets "
            "the allowed risk."
        )

    def _joint_risk(self, certificate: Certificate) -> list[str]:
        """A sentence on the risk of any violation, lest that of one step be taken for it."""
        if certificate.max_joint_risk is None and len(certificate.listed) == 1:
            return []
        bound = f"The risk of any violation {self._span(certificate)} is at most {percent(certificate.joint)}"
        if certificate.max_joint_risk is None:
            return [f"{bound}, which is not judged."]
        return [f"{bound}, and {percent(certificate.max_joint_risk)} is allowed."]

    def _span(self, certificate: Certificate) -> str:
        """The steps that the joint risk covers. That of a longer stretch can be far higher."""
        if self.kind == "episodes":
            return "in an episode"
        if self.kind == "log":
            window = self.settings["window"]
            return "in a run" if window is None else f"in a window of {window:,} steps"
        if certificate.scope == "first_step":
            return "at the first step that the weakest plan's input can move"
        return "in the weakest plan"

    def _weakness(self, certificate: Certificate) -> str:
        spot = weak_spot(certificate)
        where = f"{spot.constraint!r} at step {spot.step}"
        if self.kind == "states":
            weakest = next(place for place in self.places if place["holds"] is not None)
            where += f" from {start_words(_start(weakest))}"
        if spot.room is not None and np.isfinite(spot.room):
            where += f", {spot.room:.3g} standard deviations from the limit"
        return (
            f"It is weakest on {where}: the {SCOPE_WORDS[certificate.scope]} risk there is at most "
            f"{percent(spot.risk)}, and {percent(certificate.allowed[spot.constraint])} is allowed."
        )

    def tables(self) -> dict[str, "pd.DataFrame"]:
        """The five weakest places and the proposed back-offs, by title, where there are any."""
        tables = {}
        if self.places:
            tables[f"The weakest {self.kind}"] = self.to_frame().head(_SHOWN_PLACES).rename(columns=_heading)
        if self.proposal is not None:
            tables["Proposed back-offs"] = self.proposal.to_frame()
        return tables

    def to_frame(self) -> "pd.DataFrame":
        """One row for each audited state or episode, the weakest first. The columns "x0: <state>" give its start."""
        import pandas as pd

        figures = [{key: value for key, value in place.items() if key != "x0"} for place in self.places]
        starts = pd.DataFrame([_start(place) for place in self.places]).add_prefix(_START_COLUMN)
        return pd.concat([pd.DataFrame(figures).convert_dtypes(), starts], axis=1)

    def to_dict(self) -> dict[str, Json]:
        """Everything in plain JSON types. None stands for a figure that is infinite or does not apply."""
        asked = {
            "ambiguity": repr(self.requirement.ambiguity),
            "radius": self.requirement.ambiguity.radius,
            "max_risk": self.requirement.allowed,
            "max_joint_risk": self.requirement.max_joint_risk,
            "confidence": self.requirement.confidence,
        }
        return json_record(
            {
                "name": self.name,
                "kind": self.kind,
                "holds": self.holds,
                "outcome": self.outcome,
                "verdict": self.verdict,
                "failed_solves": self.failed_solves,
                "limits": self.limits,
                "settings": asked | self.settings,
                "versions": versions(),
                "notes": self.notes,
                "certificate": None if self.certificate is None else self.certificate.to_dict(),
                "places": self.places,
                "proposal": None if self.proposal is None else self.proposal.to_dict(),
            }
        )

    def save(self, path: Location, *, overwrite: bool = False) -> Path:
        """Write the JSON record, as `drmpc certify --out` does.

        Args:
            path: The file to write. Missing folders are made.
            overwrite: Replace that file if it exists.

        Returns:
            The path that was written.

        Raises:
            FileExistsError: If the file exists and is not to be overwritten.
        """
        return write_atomically(path, to_json([self]).encode(), overwrite=overwrite)

    def report(self, path: Location, *, overwrite: bool = False) -> Path:
        """Write the report, one self-contained HTML file.

        Args:
            path: The file to write. Missing folders are made.
            overwrite: Replace that file if it exists.

        Returns:
            The path that was written.

        Raises:
            FileExistsError: If the file exists and is not to be overwritten.
        """
        return audit_report(self, path, overwrite=overwrite)

    def __repr__(self) -> str:
        verdict = f"{self.name}: {self.verdict}" if self.name else self.verdict
        parts = [textwrap.fill(verdict, LINE_WIDTH)]
        if self.certificate is not None:
            parts.append(str(self.certificate))
        for title, frame in self.tables().items():
            parts.append("\n".join([f"{title}:", *frame_table(title, frame).lines()]))
        if self.proposal is not None and self.proposal.code:
            parts.append(self.proposal.code)
        parts += [textwrap.fill(note, LINE_WIDTH) for note in self.notes]
        return "\n\n".join(parts)


def overall_outcome(audits: Sequence[Audit]) -> str:
    """The worst of their outcomes."""
    return max((audit.outcome for audit in audits), key=_OUTCOMES.index)


def to_json(audits: Sequence[Audit]) -> str:
    """The versioned record of one command."""
    record = {
        "format": FORMAT,
        "version": VERSION,
        "holds": all(audit.holds for audit in audits),
        "outcome": overall_outcome(audits),
        "audits": [audit.to_dict() for audit in audits],
    }
    return json.dumps(record, indent=1, allow_nan=False) + "\n"


def count_in(path: Path) -> int:
    """How many audits the record in this file holds; 0 if there is no such record."""
    try:
        return len(json.loads(path.read_bytes())["audits"])
    except (FileNotFoundError, ValueError, KeyError, TypeError):
        return 0


def _start(place: Mapping[str, object]) -> Mapping[str, float]:
    """A place's first state, by name."""
    return cast("Mapping[str, float]", place["x0"])


def _heading(column: str) -> str:
    """The names of states are the user's own, and keep their underscores."""
    return column if column.startswith(_START_COLUMN) else column.replace("_", " ")
