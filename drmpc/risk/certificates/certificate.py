"""Certificates: the worst-case risk of each constraint at each step."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from drmpc._shared.types import Array, Indices
from drmpc.risk.certificates import advice, text
from drmpc.risk.certificates.margin_table import MarginTable
from drmpc.risk.certificates.requirement import Requirement
from drmpc.risk.losses.regions import Box
from drmpc.risk.sets.base import AmbiguitySet


@dataclass(frozen=True, repr=False, eq=False)
class Certificate:
    """Proven upper bounds on the probability of violating each constraint at each step.

    The mappings go from a constraint's name to an array over the `steps` at which it is imposed.
    Each figure holds with the stated
    `confidence`, and so does a true `holds`.
    """

    holds: bool  # Whether every judged risk is at most what is allowed
    risk: dict[str, Array]
    empirical: dict[str, Array]  # The share of samples that violate
    overshoot: dict[str, Array]  # The largest sampled margin, or 0
    bandwidth: dict[str, Array]  # NaN where the ambiguity set has no single one
    steps: dict[str, Indices]
    first_step: dict[str, float]  # Of the constraints that are imposed there
    joint: float  # The risk of any violation at any step
    notes: tuple[str, ...]
    requirement: Requirement
    entries: MarginTable
    listed: Indices  # The entry behind each figure, constraint by constraint
    judged: Indices  # Among the figures, those that `holds` speaks of
    delta: float | None

    @classmethod
    def assess(
        cls,
        entries: MarginTable,
        steps: dict[str, Indices],
        requirement: Requirement,
        delta: float | None,
        imposed: NDArray[np.bool_] | None = None,
        notes: Sequence[str] = (),
    ) -> "Certificate":
        """Bound the `entries`, which come in the order of `steps`. Those not `imposed` are left out."""
        listed = np.arange(len(entries.values)) if imposed is None else np.flatnonzero(imposed)
        summary, bounds = (
            entries.summary,
            entries.bounds(requirement.ambiguity, listed, np.zeros(len(listed)), delta),
        )
        risks, observed = np.maximum(bounds.risk, summary.violated[listed]), summary.violated[listed]
        overshoot = np.where(summary.diverged > 0, np.inf, np.maximum(summary.top, 0))[listed]

        firsts: dict[str, int] = {}
        places, kept, start = {}, {}, 0
        for name, labels in steps.items():
            low, high = np.searchsorted(listed, (start, start + len(labels))).tolist()
            if high > low:
                places[name], kept[name] = slice(low, high), labels[listed[low:high] - start]
                firsts |= {name: low} if listed[low] == start else {}
            start += len(labels)
        judged = (
            np.array(list(firsts.values())) if requirement.scope == "first_step" else np.arange(len(listed))
        )

        def by_name(figures: Array) -> dict[str, Array]:
            return {name: figures[place] for name, place in places.items()}

        return cls(
            holds=bool((risks <= _allowances(requirement, kept))[judged].all()),
            risk=by_name(risks),
            empirical=by_name(observed),
            overshoot=by_name(overshoot),
            bandwidth=by_name(bounds.bandwidth),
            steps=kept,
            first_step={name: float(risks[place]) for name, place in firsts.items()},
            joint=float(max(entries.joint_risk(requirement.ambiguity, listed, delta), risks.max())),
            notes=tuple(notes),
            requirement=requirement,
            entries=entries,
            listed=listed,
            judged=judged,
            delta=delta,
        )

    @property
    def ambiguity(self) -> AmbiguitySet:
        return self.requirement.ambiguity

    @property
    def confidence(self) -> float | None:
        return self.requirement.confidence

    @property
    def scope(self) -> str:
        """Which risk the figures are: "plan", "first_step" or "closed_loop"."""
        return self.requirement.scope

    @property
    def allowed(self) -> dict[str, float]:
        return {name: self.requirement.allowed[name] for name in self.steps}

    @property
    def support(self) -> dict[str, Box]:
        return {name: self.requirement.support[name] for name in self.steps}

    @property
    def samples(self) -> int:
        """The number of independent samples; the least one, where the steps differ."""
        return int(self.entries.counts[self.listed].min())

    @property
    def worst(self) -> tuple[str, int, float]:
        """The constraint, step and risk that come closest to what is allowed, or exceed it most."""
        risks, allowed = np.concatenate(list(self.risk.values())), _allowances(self.requirement, self.steps)
        entry = int(self.judged[np.argmax((risks / allowed)[self.judged])])
        labels = [(name, int(step)) for name, steps in self.steps.items() for step in steps]
        return (*labels[entry], float(risks[entry]))

    @cached_property
    def _floors(self) -> Array:
        risks = np.concatenate(list(self.risk.values()))[self.judged]
        return np.minimum(self.entries.floors(self.ambiguity, self.listed[self.judged], self.delta), risks)

    @property
    def floor(self) -> float:
        """The least `max_risk` that backing off could reach. It is computed on first use."""
        return float(self._floors.max(initial=0.0))

    @cached_property
    def floor_advice(self) -> str:
        """If the allowed risk is under the floor, that fact and what would mend it; else an empty string."""
        if self.holds:
            return ""
        allowed = _allowances(self.requirement, self.steps)[self.judged]
        worst = int(np.argmax(self._floors / allowed))
        if self._floors[worst] <= allowed[worst]:
            return ""
        return advice.floor_advice(
            self.entries,
            self.listed[self.judged[worst]],
            self.ambiguity,
            allowed[worst],
            self._floors[worst],
            self.delta,
        )

    def largest_radius(self) -> float | None:
        """The largest radius at which these margins are certified, within 1%; None if not even 0 is."""
        allowed, chosen = _allowances(self.requirement, self.steps)[self.judged], self.listed[self.judged]
        return advice.largest_radius(
            self.ambiguity,
            lambda ball: bool(
                (self.entries.bounds(ball, chosen, np.zeros(len(chosen)), self.delta).risk <= allowed).all()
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
        return text.render(self)


def _allowances(requirement: Requirement, steps: Mapping[str, Indices]) -> Array:
    return np.repeat(
        [requirement.allowed[name] for name in steps], [len(labels) for labels in steps.values()]
    )
