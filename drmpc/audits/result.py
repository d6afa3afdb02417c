"""What an audit of a design or of a log found."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from drmpc._shared.text import percent
from drmpc.audits.backoff_proposal import Proposal
from drmpc.audits.weak_spots import weak_spot
from drmpc.io.files import Location, versions, write_atomically
from drmpc.reporting import audit_report
from drmpc.risk.certificates.certificate import Certificate
from drmpc.risk.certificates.requirement import Requirement
from drmpc.studies.study import Study

if TYPE_CHECKING:
    import pandas as pd

FORMAT, VERSION = "drmpc-audit", 1
_SHOWN = 5
_SCOPES = {"plan": "plan", "first_step": "first-step", "closed_loop": "closed-loop"}


@dataclass(frozen=True, eq=False, repr=False)
class Audit:
    """Print it for the verdict and its tables."""

    kind: str  # "episodes", "states" or "log"
    certificate: Certificate | None  # Of the weakest place. None if no solve succeeded.
    limits: dict[str, dict[str, Any]]
    requirement: Requirement
    settings: dict[str, Any]
    places: list[dict[str, Any]] = field(default_factory=list)  # States or episodes, the weakest first
    failed_solves: int = 0
    notes: Sequence[str] = ()  # Besides those of the certificate
    study: Study | None = None
    proposal: Proposal | None = None
    name: str = ""

    @property
    def holds(self) -> bool:
        """Whether every risk is allowed and every solve succeeded."""
        return self.certificate is not None and self.certificate.holds and not self.failed_solves

    @property
    def verdict(self) -> str:
        """The finding in plain sentences."""
        subject = "log" if self.kind == "log" else "design"
        sentences = [f"The {subject} {'meets' if self.holds else 'does not meet'} the allowed risk."]
        if self.failed_solves:
            sentences = [f"The design is not certified: {self.failed_solves:,} of its solves failed."]
        if (certificate := self.certificate) is not None:
            spot = weak_spot(certificate)
            solved = (place for place in self.places if self.kind == "states" and place["status"] == "solved")
            where = f"{spot.constraint!r} at step {spot.step}"
            where += "".join(f" from {_named(place['x0'])}" for place in list(solved)[:1])
            if spot.room is not None and np.isfinite(spot.room):
                where += f", {spot.room:.3g} standard deviations from the limit"
            sentences.append(
                f"It is weakest on {where}: the {_SCOPES[certificate.scope]} risk there is at most "
                f"{percent(spot.risk)}, and {percent(certificate.allowed[spot.constraint])} is allowed."
            )
        return " ".join([*sentences, *([self.proposal.finding] if self.proposal else [])])

    def tables(self) -> dict[str, "pd.DataFrame"]:
        """The weakest places and the proposed back-offs, by title."""
        shown = self.to_frame().head(_SHOWN).rename(columns=lambda c: c if ":" in c else c.replace("_", " "))
        found = {f"The weakest {self.kind}": shown} if self.places else {}
        return found | ({"Proposed back-offs": self.proposal.to_frame()} if self.proposal else {})

    def to_frame(self) -> "pd.DataFrame":
        """One row for each audited state or episode, the weakest first."""
        import pandas as pd

        rows = [{k: v for k, v in place.items() if k != "x0"} for place in self.places]
        starts = [{f"x0: {name}": value for name, value in place["x0"].items()} for place in self.places]
        return pd.concat([pd.DataFrame(rows).convert_dtypes(), pd.DataFrame(starts)], axis=1)

    def to_dict(self) -> dict[str, Any]:
        """Everything in plain JSON types."""
        requirement = self.requirement
        asked = {
            "ambiguity": repr(requirement.ambiguity),
            "radius": getattr(requirement.ambiguity, "radius", None),
        }
        asked |= {"max_risk": dict(requirement.allowed), "confidence": requirement.confidence}
        return _plain(
            {
                key: getattr(self, key)
                for key in ("name", "kind", "holds", "verdict", "failed_solves", "limits")
            }
            | {"settings": asked | self.settings, "versions": versions(), "notes": self.notes}
            | {"certificate": self.certificate and self.certificate.to_dict(), "places": self.places}
            | {"proposal": self.proposal and self.proposal.to_dict()}
        )

    def save(self, path: Location, *, overwrite: bool = False) -> Path:
        """Write the JSON record."""
        return write_atomically(path, to_json([self]).encode(), overwrite=overwrite)

    def report(self, path: Location, *, overwrite: bool = False) -> Path:
        """Write the report, one self-contained HTML file."""
        return audit_report(self, path, overwrite=overwrite)

    def __repr__(self) -> str:
        from textwrap import fill

        parts = [fill(f"{self.name}: {self.verdict}" if self.name else self.verdict, 110)]
        parts += [str(self.certificate)] if self.certificate else []
        for title, frame in self.tables().items():
            parts.append(
                f"{title}:\n{frame.to_string(index=False, float_format='{:.4g}'.format, na_rep='-')}"
            )
        parts += [self.proposal.code] if self.proposal and self.proposal.code else []
        return "\n\n".join([*parts, *(fill(note, 110) for note in self.notes)])


def to_json(audits: Sequence[Audit]) -> str:
    """The versioned record of one command."""
    record = {"format": FORMAT, "version": VERSION, "holds": all(audit.holds for audit in audits)}
    return (
        json.dumps(record | {"audits": [audit.to_dict() for audit in audits]}, indent=1, allow_nan=False)
        + "\n"
    )


def _named(state: Mapping[str, float]) -> str:
    return ", ".join(f"{name} = {value:.4g}" for name, value in state.items())


def _plain(value: Any) -> Any:
    """JSON has no infinity and no NaN, so those become None."""
    if isinstance(value, Mapping):
        return {str(key): _plain(entry) for key, entry in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(entry) for entry in value]
    value = value.item() if isinstance(value, np.generic) else value
    return None if isinstance(value, float) and not np.isfinite(value) else value
