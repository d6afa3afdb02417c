"""What a certificate is asked to show."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from drmpc._shared import checks
from drmpc._shared.types import Array
from drmpc.risk.losses.regions import Box
from drmpc.risk.sets.base import AmbiguitySet, as_ambiguity

SCOPES = ("plan", "first_step", "closed_loop")
MOST_MARGINS = 200_000_000


@dataclass(frozen=True)
class Requirement:
    """What a certificate is asked to show, and for which distributions."""

    ambiguity: AmbiguitySet
    allowed: Mapping[str, float]
    support: Mapping[str, Box]
    confidence: float | None
    scope: str

    @classmethod
    def read(
        cls,
        names: Sequence[str],
        ambiguity: AmbiguitySet,
        max_risk: Any,
        confidence: float | None,
        support: Any,
        scope: str,
    ) -> "Requirement":
        checks.known_names("scope", [scope], SCOPES)
        allowed = {
            name: checks.probability("max_risk", value)
            for name, value in _for_each("max_risk", max_risk, names).items()
        }
        supports = _for_each("support", {} if support is None else support, names, Box())
        for box in supports.values():
            if not isinstance(box, Box) or box.lower.size != 1:
                raise TypeError(f"support must be an interval of margins, dr.Box(lower, upper), got {box!r}")
            as_ambiguity(ambiguity).check_provable(box)
            if confidence is not None:
                ambiguity.check_confidence(box)
        confidence = None if confidence is None else checks.probability("confidence", confidence)
        return cls(as_ambiguity(ambiguity), allowed, supports, confidence, scope)

    @property
    def delta(self) -> float | None:
        return None if self.confidence is None else 1 - self.confidence

    def ends(self, lengths: Mapping[str, int]) -> Array:
        """The supports of entries listed constraint by constraint, (entry, 2)."""
        ends = [(self.support[name].lower[0], self.support[name].upper[0]) for name in lengths]
        return np.repeat(ends, list(lengths.values()), axis=0)


def _for_each(argument: str, value: Any, names: Sequence[str], default: Any = None) -> dict[str, Any]:
    if not isinstance(value, Mapping):
        return dict.fromkeys(names, value)
    checks.known_names(argument, value, names)
    if default is None and (missing := [name for name in names if name not in value]):
        raise ValueError(f"{argument} must name every constraint, but lacks {missing}")
    return {name: value.get(name, default) for name in names}
