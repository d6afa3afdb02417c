"""Certificates: the worst-case risk of each constraint at each step."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from drmpc import _checks
from drmpc._checks import Array
from drmpc.risk import certificate_text, remedies
from drmpc.risk.active_set import Indices
from drmpc.risk.ambiguity import AmbiguitySet, as_ambiguity
from drmpc.risk.confidence import surprise
from drmpc.risk.entries import Entries
from drmpc.risk.regions import Box
from drmpc.risk.worst_case import read_support

SCOPES = ("plan", "first_step", "closed_loop")
MOST_MARGINS = 200_000_000


@dataclass(frozen=True)
class Standard:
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
    ) -> "Standard":
        _checks.known_names("scope", [scope], SCOPES)
        allowed = {
            name: _checks.probability("max_risk", value)
            for name, value in _for_each("max_risk", max_risk, names).items()
        }
        supports = _for_each("support", {} if support is None else support, names, Box())
        for box in supports.values():
            if not isinstance(box, Box) or box.lower.size != 1:
                raise TypeError(f"support must be an interval of margins, dr.Box(lower, upper), got {box!r}")
            as_ambiguity(ambiguity).check_provable(box)
            if confidence is not None:
                ambiguity.check_confidence(box)
        confidence = None if confidence is None else _checks.probability("confidence", confidence)
        return cls(as_ambiguity(ambiguity), allowed, supports, confidence, scope)

    @property
    def surprise(self) -> float | None:
        return None if self.confidence is None else surprise(self.confidence)

    def ends(self, lengths: Mapping[str, int]) -> Array:
        """The supports of entries listed constraint by constraint, (entry, 2)."""
        ends = [(self.support[name].lower[0], self.support[name].upper[0]) for name in lengths]
        return np.repeat(ends, list(lengths.values()), axis=0)


def _for_each(argument: str, value: Any, names: Sequence[str], default: Any = None) -> dict[str, Any]:
    if not isinstance(value, Mapping):
        return dict.fromkeys(names, value)
    _checks.known_names(argument, value, names)
    if default is None and (missing := [name for name in names if name not in value]):
        raise ValueError(f"{argument} must name every constraint, but lacks {missing}")
    return {name: value.get(name, default) for name in names}


@dataclass(frozen=True, repr=False, eq=False)
class Certificate:
    """Proven upper bounds on the probability of violating each constraint at each step.

    The mappings go from a constraint's name to an array over its `steps`. Each figure holds with the stated
    `confidence`, and so does a true `holds`.
    """

    holds: bool  # Whether every judged risk is at most what is allowed
    risk: dict[str, Array]
    empirical: dict[str, Array]  # The share of samples that violate
    overshoot: dict[str, Array]  # The largest sampled margin, or 0
    bandwidth: dict[str, Array]  # NaN where the ambiguity set has no single one
    steps: dict[str, Indices]
    joint: float  # The risk of any violation at any step
    notes: tuple[str, ...]
    standard: Standard
    entries: Entries = field(repr=False)
    judged: Indices = field(repr=False)  # The entries that `holds` speaks of
    surprise: float | None = field(repr=False)

    @classmethod
    def assess(
        cls, entries: Entries, steps: dict[str, Indices], standard: Standard, level: float | None,
        enforced: NDArray[np.bool_] | None = None, notes: Sequence[str] = (),
    ) -> "Certificate":  # fmt: skip
        """Bound the `entries`, listed in the order of `steps`. Those not `enforced` have no risk."""
        stops = np.cumsum([len(labels) for labels in steps.values()])
        places = {
            name: slice(stop - len(steps[name]), stop)
            for name, stop in zip(steps, stops.tolist(), strict=True)
        }
        chosen = np.arange(stops[-1]) if enforced is None else np.flatnonzero(enforced)
        bounds, summary = (
            entries.bounds(standard.ambiguity, chosen, np.zeros(len(chosen)), level),
            entries.summary,
        )
        figures = np.zeros((4, stops[-1]))
        figures[:, chosen] = (
            np.maximum(bounds.risk, summary.violated[chosen]),
            summary.violated[chosen],
            np.where(summary.diverged > 0, np.inf, np.maximum(summary.top, 0))[chosen],
            bounds.bandwidth,
        )
        joint = max(entries.joint_risk(standard.ambiguity, chosen, level), figures[0].max())
        if standard.scope == "first_step":
            chosen = np.intersect1d(chosen, [place.start for place in places.values()])
        risk, empirical, overshoot, bandwidth = (
            {name: row[place] for name, place in places.items()} for row in figures
        )
        holds = bool((figures[0, chosen] <= _allowances(standard, steps)[chosen]).all())
        return cls(
            holds,
            risk,
            empirical,
            overshoot,
            bandwidth,
            steps,
            float(joint),
            tuple(notes),
            standard,
            entries,
            chosen,
            level,
        )

    @property
    def ambiguity(self) -> AmbiguitySet:
        return self.standard.ambiguity

    @property
    def confidence(self) -> float | None:
        return self.standard.confidence

    @property
    def scope(self) -> str:
        """Which risk the figures are: "plan", "first_step" or "closed_loop"."""
        return self.standard.scope

    @property
    def allowed(self) -> dict[str, float]:
        return {name: self.standard.allowed[name] for name in self.steps}

    @property
    def support(self) -> dict[str, Box]:
        return {name: self.standard.support[name] for name in self.steps}

    @property
    def samples(self) -> int:
        """The number of independent samples; the least one, where the steps differ."""
        return int(self.entries.counts.min())

    @property
    def first_step(self) -> dict[str, float]:
        return {name: float(risk[0]) for name, risk in self.risk.items()}

    @property
    def worst(self) -> tuple[str, int, float]:
        """The constraint, step and risk that come closest to what is allowed, or exceed it most."""
        risks, allowed = np.concatenate(list(self.risk.values())), _allowances(self.standard, self.steps)
        entry = self.judged[np.argmax((risks / allowed)[self.judged])] if len(self.judged) else 0
        labels = [(name, int(step)) for name, steps in self.steps.items() for step in steps]
        return (*labels[entry], float(risks[entry]))

    @cached_property
    def _floors(self) -> Array:
        risks = np.concatenate(list(self.risk.values()))[self.judged]
        return np.minimum(self.entries.floors(self.ambiguity, self.judged, self.surprise), risks)

    @property
    def floor(self) -> float:
        """The least `max_risk` that backing off could reach. It is computed on first use."""
        return float(self._floors.max(initial=0.0))

    @cached_property
    def floor_advice(self) -> str:
        """If the allowed risk is under the floor, that fact and what would mend it; else an empty string."""
        if self.holds:
            return ""
        allowed = _allowances(self.standard, self.steps)[self.judged]
        worst = int(np.argmax(self._floors / allowed))
        if self._floors[worst] <= allowed[worst]:
            return ""
        return remedies.floor_advice(
            self.entries,
            self.judged[worst],
            self.ambiguity,
            allowed[worst],
            self._floors[worst],
            self.surprise,
        )

    def largest_radius(self) -> float | None:
        """The largest radius at which these margins are certified, within 1%; None if not even 0 is."""
        allowed, none = _allowances(self.standard, self.steps)[self.judged], np.zeros(len(self.judged))
        return remedies.largest_radius(
            self.ambiguity,
            lambda ball: bool(
                (self.entries.bounds(ball, self.judged, none, self.surprise).risk <= allowed).all()
            ),
        )

    def with_notes(self, *notes: str) -> "Certificate":
        return replace(self, notes=self.notes + notes)

    def to_dict(self) -> dict[str, Any]:
        """The certificate in plain JSON types. None stands for a figure that is infinite or does not apply."""

        def plain(values: Any) -> list[Any]:
            return [value if np.isfinite(value) else None for value in np.asarray(values).tolist()]

        by_step: dict[str, Mapping[str, Any]] = {
            "steps": self.steps,
            "risk": self.risk,
            "empirical": self.empirical,
            "overshoot": self.overshoot,
            "bandwidth": self.bandwidth,
        }
        constraints = {
            name: {"max_risk": self.allowed[name], "support": plain([box.lower[0], box.upper[0]])}
            | {key: plain(figure[name]) for key, figure in by_step.items()}
            for name, box in self.support.items()
        }
        facts = {
            key: getattr(self, key) for key in ("holds", "scope", "joint", "floor", "confidence", "samples")
        }
        return facts | {
            "ambiguity": repr(self.ambiguity),
            "constraints": constraints,
            "notes": list(self.notes),
        }

    def __repr__(self) -> str:
        return certificate_text.render(self)


def _allowances(standard: Standard, steps: Mapping[str, Indices]) -> Array:
    return np.repeat([standard.allowed[name] for name in steps], [len(labels) for labels in steps.values()])


def certify(
    margins: Mapping[str, ArrayLike],
    ambiguity: AmbiguitySet,
    *,
    max_risk: float | Mapping[str, float],
    confidence: float | None = 0.95,
    support: Box | Mapping[str, Box] | None = None,
    scope: str = "plan",
) -> Certificate:
    """Bound the probability that each margin is above 0, at each step, over the distributions in `ambiguity`.

    Args:
        margins: Constraint name -> (sample, step) or (sample,) margins. Samples must be independent, and must
            have had no part in choosing the design. +inf, for a run that diverged, is a violation.
        ambiguity: The set of distributions that each margin may have.
        max_risk: What is allowed at each step; one number, or one per constraint.
        confidence: The probability with which each bound covers the set around the source of the samples.
            None centres the set on the samples themselves.
        support: The interval in which a margin can lie; one for all, or by constraint.
        scope: What the margins are of: "plan", "closed_loop", or "first_step", which judges only that step.
    """
    if not isinstance(margins, Mapping):
        raise TypeError(
            f'margins must map names to arrays, as in {{"wall": margins}}, got {type(margins).__name__}'
        )
    if not margins:
        raise ValueError("margins is empty: there is no constraint to certify")
    standard = Standard.read(list(margins), ambiguity, max_risk, confidence, support, scope)
    blocks = {name: _read_margins(name, values, confidence) for name, values in margins.items()}
    if len({len(block) for block in blocks.values()}) > 1:
        counts = ", ".join(f"{name!r} has {len(block)}" for name, block in blocks.items())
        raise ValueError(f"margins must have one row per sample for every constraint, but {counts}")
    for name, block in blocks.items():
        if not standard.support[name].whole:
            read_support(
                standard.support[name], np.array([[block.min()], [block.max()]]), f"a margin of {name!r}"
            )

    lengths = {name: block.shape[1] for name, block in blocks.items()}
    values = np.empty((sum(lengths.values()), len(next(iter(blocks.values())))))
    np.concatenate([block.T for block in blocks.values()], out=values)
    entries = Entries(
        values, standard.ends(lengths), np.ones(len(values), np.int64), np.zeros(len(values), bool)
    )
    steps = {name: np.arange(1, length + 1) for name, length in lengths.items()}
    return Certificate.assess(entries, steps, standard, standard.surprise)


def _read_margins(name: str, value: ArrayLike, confidence: float | None) -> Array:
    label, least = f"margins[{name!r}]", 1 if confidence is None else 2
    block = _checks.as_array(label, value)
    if block.ndim not in (1, 2) or block.size == 0 or len(block) < least:
        raise ValueError(
            f"{label} must have shape (sample, step) with {least} or more samples, got {block.shape}"
        )
    if block.size > MOST_MARGINS:
        raise ValueError(f"{label} is limited to {MOST_MARGINS:,} values, got {block.size:,}")
    if not block.min() > -np.inf:
        _checks.finite_array(label, np.where(block == np.inf, 0.0, block))
    return block.reshape(len(block), -1)
