"""What a certificate is asked to show."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from drmpc._shared import checks
from drmpc._shared.frozen import FrozenDict
from drmpc._shared.types import Array
from drmpc.risk.losses.regions import Box
from drmpc.risk.sets.base import AmbiguitySet, as_ambiguity

SCOPES = ("plan", "first_step", "closed_loop")
MOST_MARGINS = 200_000_000  # 1.6 GB of floats, of which certifying makes a copy


@dataclass(frozen=True)
class Requirement:
    """What a certificate is asked to show, and for which distributions. Its mappings refuse edits.

    Attributes:
        ambiguity: The set of distributions that is covered.
        allowed: By constraint, the probability of a violation that is allowed at each step.
        support: By constraint, the interval in which its margin can lie.
        confidence: The probability with which each bound must hold. None centres the set on the samples.
        scope: What the margins are of: "plan", "closed_loop", or "first_step", which judges only that step.
        space: Where the set sits: on each "margin", on each of the "draws" behind it, or on the "state".
        max_joint_risk: The probability that is allowed of any violation at any judged step, if there is a limit.
    """

    ambiguity: AmbiguitySet
    allowed: Mapping[str, float]
    support: Mapping[str, Box]
    confidence: float | None
    scope: str
    space: str = "margin"
    max_joint_risk: float | None = None

    def __post_init__(self) -> None:
        object.__setattr__(self, "allowed", FrozenDict(self.allowed))
        object.__setattr__(self, "support", FrozenDict(self.support))

    @classmethod
    def read(
        cls,
        names: Sequence[str],
        ambiguity: AmbiguitySet,
        max_risk: float | Mapping[str, float] | None,
        confidence: float | None,
        support: Box | Mapping[str, Box] | None,
        scope: str,
        max_joint_risk: float | None = None,
    ) -> "Requirement":
        """The requirement that a user's arguments state, once they are checked.

        Args:
            names: The constraints.
            ambiguity: The set of distributions that each margin may have.
            max_risk: One number for all constraints, or one for each by name. None allows each step the joint risk.
            confidence: The probability with which each bound must hold, or None.
            support: One interval for all constraints, or some by name. The others get the whole line.
            scope: "plan", "first_step" or "closed_loop".
            max_joint_risk: The probability that is allowed of any violation at all, or None.

        Raises:
            TypeError: If an argument is of the wrong kind, or neither risk is given.
            ValueError: If a name is unknown, a probability is not between 0 and 1, or the set can prove nothing
                on a support.
        """
        checks.known_names("scope", [scope], SCOPES)
        if max_joint_risk is not None:
            max_joint_risk = checks.probability("max_joint_risk", max_joint_risk)
        elif max_risk is None:
            raise TypeError("give max_risk, for each step, or max_joint_risk, for any violation at all")
        allowed = _read_allowed(max_joint_risk if max_risk is None else max_risk, names)
        supports = _read_supports(support, names)
        ambiguity = as_ambiguity(ambiguity)
        for box in supports.values():
            ambiguity.check_provable(box)
            if confidence is not None:
                ambiguity.check_confidence(box)
        if confidence is not None:
            confidence = checks.probability("confidence", confidence)
        return cls(ambiguity, allowed, supports, confidence, scope, max_joint_risk=max_joint_risk)

    @property
    def delta(self) -> float | None:
        """The probability with which a bound may be false: 1 − `confidence`, or None without one."""
        return None if self.confidence is None else 1 - self.confidence

    @property
    def least_allowed(self) -> float:
        """The smallest of the allowed risks, the joint one included."""
        return min(*self.allowed.values(), self.max_joint_risk or 1.0)

    def ends(self, lengths: Mapping[str, int]) -> Array:
        """The lower and upper end of each entry's support, (entry, 2), listed constraint by constraint.

        Args:
            lengths: By constraint, the number of its entries.
        """
        ends = [(self.support[name].lower[0], self.support[name].upper[0]) for name in lengths]
        return np.repeat(ends, list(lengths.values()), axis=0)


def _read_allowed(max_risk: object, names: Sequence[str]) -> dict[str, float]:
    given = _by_name("max_risk", max_risk, names)
    missing = [name for name in names if name not in given]
    if missing:
        raise ValueError(f"max_risk must name every constraint, but lacks {missing}")
    return {name: checks.probability("max_risk", given[name]) for name in names}


def _read_supports(support: object, names: Sequence[str]) -> dict[str, Box]:
    given = {} if support is None else _by_name("support", support, names)
    supports = dict.fromkeys(names, Box())
    for name, box in given.items():
        if not isinstance(box, Box) or box.lower.size != 1:
            raise TypeError(f"support must be an interval of margins, dr.Box(lower, upper), got {box!r}")
        supports[name] = box
    return supports


def _by_name(argument: str, value: object, names: Sequence[str]) -> Mapping[str, object]:
    """A mapping as it is, once its names are checked. Any other value applies to every name."""
    if not isinstance(value, Mapping):
        return dict.fromkeys(names, value)
    checks.known_names(argument, value, names)
    return value
