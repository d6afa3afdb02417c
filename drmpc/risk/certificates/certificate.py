"""Certificates: the worst-case risk of each constraint at each step."""

import copy
import textwrap
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from drmpc._shared.frozen import FrozenDict
from drmpc._shared.text import LINE_WIDTH, json_record, percent
from drmpc._shared.types import Array, Indices, Json, Mask
from drmpc.risk.certificates import advice, coverage, text
from drmpc.risk.certificates.evidence import Between, Evidence, Figures, KeptSamples, LaterFigures
from drmpc.risk.certificates.layout import Layout, Selection, read_only_view
from drmpc.risk.certificates.margin_table import ONLY_ENTRY, MarginTable
from drmpc.risk.certificates.requirement import Requirement
from drmpc.risk.losses.regions import Box
from drmpc.risk.sets.base import AmbiguitySet

_RECORD_VERSION = 1  # Of `to_dict`. Keys may be added within a version.


@dataclass(frozen=True, repr=False, eq=False)
class Certificate:
    """Proven upper bounds on the probability of violating each constraint at each step. Print it for a table.

    Each figure holds with the stated `confidence`, and so does a true `holds`. The mappings go from a
    constraint's name to an array over its `steps`. Neither they nor those arrays can be edited.

    Attributes:
        holds: Whether every judged risk is at most what is allowed, and `joint` too if it has a limit.
        steps: The steps at which each constraint is imposed.
        premises: What else the figures rest on, in sentences.
        requirement: What was asked for.
        evidence: Gives the `entries`, and the figures that are computed on first use.
        figures: Those of the `listed` entries, in flat arrays.
        layout: Where each constraint's figures stand among them.
        known_joint: `joint`, if it was computed along with the other figures.
        peaks: Samples the largest margins within each step, for a plan of a continuous plant.

    Example:
        >>> margins = np.random.default_rng(0).normal([-4, -1], 1, size=(2000, 2))
        >>> certificate = dr.certify({"wall": margins}, dr.TotalVariationBall(0.01), max_risk=0.05)
        >>> certificate.holds, certificate.worst[:2]
        (False, ('wall', 2))
        >>> certificate.risk["wall"].round(2)
        array([0.01, 0.19])
    """

    holds: bool
    steps: Mapping[str, Indices]
    premises: tuple[str, ...]
    requirement: Requirement
    evidence: Evidence
    figures: Figures | LaterFigures
    layout: Layout
    known_joint: float | None = None
    peaks: Callable[[], MarginTable] | None = None

    def __post_init__(self) -> None:
        if self.steps is not self.layout.steps:
            steps = {name: read_only_view(labels) for name, labels in self.steps.items()}
            object.__setattr__(self, "steps", FrozenDict(steps))

    @classmethod
    def assess(
        cls,
        entries: MarginTable,
        steps: Mapping[str, Indices],
        requirement: Requirement,
        delta: float | None,
        selection: Selection | None = None,
        *,
        notes: Sequence[str] = (),
    ) -> "Certificate":
        """The certificate of sampled margins. `drmpc.certify` checks its arguments and then calls this.

        Args:
            entries: The margins, constraint by constraint in the order of `steps`.
            steps: By constraint, the step of each of its entries.
            requirement: What is to be shown.
            delta: The probability with which each bound may be false. None centres the set on the samples.
            selection: The entries to list and to judge. By default all that the scope allows.
            notes: Sentences that the certificate repeats.

        Raises:
            ProofError: If a set that is centred on the samples gives less than the share of them that violate.
        """
        selection = selection or Selection.whole(steps, requirement.scope)
        figures = Figures.of(entries, requirement.ambiguity, np.flatnonzero(selection.listed), delta)
        evidence = KeptSamples(entries, delta)
        layout = Layout(steps, selection)
        joined = _joined(layout, requirement)
        joint = evidence.joint(requirement.ambiguity, layout.listed[joined], figures.risk[joined])
        return cls.of(figures._replace(joint=joint), evidence, layout, requirement, notes=notes)

    @classmethod
    def of(
        cls,
        figures: Figures | LaterFigures,
        evidence: Evidence,
        layout: Layout,
        requirement: Requirement,
        *,
        notes: Sequence[str] = (),
        peaks: Callable[[], MarginTable] | None = None,
    ) -> "Certificate":
        """The certificate of figures that are proven already.

        Args:
            figures: Those of the listed entries.
            evidence: Gives the figures that are asked for later.
            layout: Which entries are listed and judged.
            requirement: What is to be shown.
            notes: Sentences that the certificate repeats.
            peaks: Gives a table like that of the `evidence`, of the largest margins within each step.
        """
        if isinstance(figures, LaterFigures):
            return cls(True, layout.steps, tuple(notes), requirement, evidence, figures, layout, peaks=peaks)
        risks = figures.risk
        judged = layout.judged
        joined = _joined(layout, requirement)
        joint = None if figures.joint is None else max(figures.joint, float(risks[joined].max()))
        holds = bool((risks <= _allowances(requirement, layout.steps))[judged].all())
        if requirement.max_joint_risk is not None:
            if joint is None:
                joint = evidence.joint(requirement.ambiguity, layout.listed[judged], risks[judged])
            holds = holds and joint <= requirement.max_joint_risk
        return cls(holds, layout.steps, tuple(notes), requirement, evidence, figures, layout, joint, peaks)

    @cached_property
    def risk(self) -> Mapping[str, Array]:
        """The proven bounds."""
        return self.layout.by_name(self._risks)

    @cached_property
    def empirical(self) -> Mapping[str, Array]:
        """The share of samples that violate.

        Of a calibration only up to 20,000 count here and in `overshoot`. Where those show more than all of them have
        proven, it is the `risk`.
        """
        return self.layout.by_name(self._flat.empirical)

    @cached_property
    def overshoot(self) -> Mapping[str, Array]:
        """The largest sampled margin: 0 if none violates, and infinite if a run diverged."""
        return self.layout.by_name(self._flat.overshoot)

    @cached_property
    def bandwidth(self) -> Mapping[str, Array]:
        """That of the set's kernel; NaN where the set has no single one."""
        return self.layout.by_name(self._flat.bandwidth)

    @cached_property
    def first_step(self) -> Mapping[str, float]:
        """The risk at the first step that the applied input can move, of the constraints that are imposed there.

        With dead time that is a later step than 1.
        """
        return FrozenDict(zip(self.layout.first_names, self._risks[self.first].tolist(), strict=True))

    @property
    def counts(self) -> Indices:
        """For each figure, constraint by constraint, the independent samples behind it."""
        return self._flat.counts

    @property
    def listed(self) -> Indices:
        """For each figure, its row in `entries`."""
        return self.layout.listed

    @property
    def judged(self) -> Indices:
        """The places in `listed` that `holds` speaks of: with the scope "first_step", those of `first_step`."""
        return self.layout.judged

    @property
    def first(self) -> Indices:
        """The places in `listed` of `first_step`."""
        return self.layout.first

    @property
    def entries(self) -> MarginTable:
        """Sampled margins of every entry. A plan's certificate does not keep them, and draws them on each use."""
        return self.evidence.table()

    @property
    def delta(self) -> float | None:
        """The probability with which a bound from `entries` may be false. It is at most 1 − `confidence`."""
        return self.evidence.delta

    @cached_property
    def joint(self) -> float:
        """The risk of any violation at any of the `steps`; with a `max_joint_risk`, at any judged one."""
        if self.known_joint is not None:
            return self.known_joint
        return self.evidence.joint(self.ambiguity, self.listed, self._risks)

    @property
    def ambiguity(self) -> AmbiguitySet:
        """The set of distributions that the bounds cover."""
        return self.requirement.ambiguity

    @property
    def confidence(self) -> float | None:
        """The probability with which each bound holds; None if the set is centred on the samples themselves."""
        return self.requirement.confidence

    @property
    def max_joint_risk(self) -> float | None:
        """What is allowed of `joint`; None if `holds` does not judge it."""
        return self.requirement.max_joint_risk

    @property
    def joint_exceeded(self) -> bool:
        """Whether `joint` is judged and too high."""
        return self.max_joint_risk is not None and self.joint > self.max_joint_risk

    @property
    def scope(self) -> str:
        """Which risk the figures are: "plan", "first_step" or "closed_loop"."""
        return self.requirement.scope

    @property
    def space(self) -> str:
        """Where the set sits: on each "margin", on each of the "draws" behind it, or on the "state"."""
        return self.requirement.space

    @cached_property
    def draws(self) -> Mapping[str, Indices]:
        """By constraint, how many independent draws reach it at each step. Empty if only margins were given."""
        if self.evidence.draws is None:
            return FrozenDict()
        return self.layout.by_name(self.evidence.draws.per_entry[self.listed])

    @cached_property
    def between(self) -> Mapping[str, Array]:
        """By constraint, the risk of a violation at any time in the step to which each of its `steps` belongs.

        It is computed on first use, from ten instants inside each step, and `holds` does not judge it. It is empty
        unless this is the certificate of a plan for a continuous plant.
        """
        return FrozenDict() if self._between is None else self.layout.by_name(self._between.risk)

    @cached_property
    def exceeded(self) -> Mapping[str, Indices]:
        """By constraint, the judged steps at which the risk is too high. Those that have none are left out."""
        judged = self._judged_by_name
        steps = {
            name: self.steps[name][judged[name] & (risk > self.allowed[name])]
            for name, risk in self.risk.items()
        }
        return FrozenDict({name: found for name, found in steps.items() if len(found)})

    @cached_property
    def caveats(self) -> tuple[str, ...]:
        """A sentence for each risk that is above what is allowed, although `holds` does not judge it."""
        suspected = {} if self._between is None else self.layout.by_name(self._between.suspected)
        judged = self._judged_by_name
        return tuple(text.caveats(self.requirement, self._figures(), judged, self.between, suspected))

    @property
    def notes(self) -> tuple[str, ...]:
        """What a reader should know besides the figures: the `caveats` and the `premises`."""
        return self.caveats + self.premises

    @cached_property
    def covers(self) -> str:
        """Where the set sits, and which shifts of the draws that covers, in plain words."""
        name, _, _ = self.worst
        last = int(self.layout.by_name(np.arange(len(self.listed)))[name][self._judged_by_name[name]][-1])
        step = int(np.concatenate(list(self.steps.values()))[last])
        return coverage.describe(self.requirement, self.entries, int(self.listed[last]), name, step)

    @cached_property
    def allowed(self) -> Mapping[str, float]:
        """By constraint, the probability of a violation that is allowed at each step."""
        return FrozenDict({name: self.requirement.allowed[name] for name in self.steps})

    @cached_property
    def support(self) -> Mapping[str, Box]:
        """By constraint, the interval in which its margin was said to lie."""
        return FrozenDict({name: self.requirement.support[name] for name in self.steps})

    @property
    def samples(self) -> int:
        """The number of independent samples; the least one, where the steps differ."""
        return int(self.counts.min())

    @property
    def worst(self) -> tuple[str, int, float]:
        """The constraint, step and risk that come closest to what is allowed, or exceed it most."""
        risks = self._judged_risks
        place = int(np.argmax(risks / self._judged_allowances))
        labels = [(name, int(step)) for name, steps in self.steps.items() for step in steps]
        name, step = labels[self.judged[place]]
        return name, step, float(risks[place])

    @property
    def floor(self) -> float:
        """The least risk that backing off could reach, of those that are judged. It is computed on first use."""
        return max(float(self._floors.max(initial=0.0)), self._joint_floor)

    @cached_property
    def is_under_floor(self) -> bool:
        """Whether the allowed risk is under the floor, so that no back-off can meet it."""
        if self.holds:
            return False
        return self._is_under_joint_floor or bool((self._floors > self._judged_allowances).any())

    @cached_property
    def floor_advice(self) -> str:
        """If the allowed risk is under the floor, that fact and what would mend it; else an empty string."""
        if not self.is_under_floor:
            return ""
        largest = (
            self.evidence.largest(self.ambiguity, self._judged_entries)
            if self._is_under_joint_floor
            else None
        )
        if largest is not None and self.max_joint_risk is not None:
            entries, ambiguity = largest
            return advice.floor_advice(
                entries,
                0,
                ambiguity,
                self.max_joint_risk,
                self._joint_floor,
                self.delta,
                self.listed[:0],
                "max_joint_risk",
            )
        allowed = self._judged_allowances
        place = int(np.argmax(self._floors / allowed))
        entry = self._judged_entries[place]
        may_shorten = self.scope == "plan" and self.evidence.draws is not None
        first_entries = self.listed[self.first] if may_shorten else self.listed[:0]
        remedies = advice.floor_advice(
            self.entries,
            entry,
            self.ambiguity,
            allowed[place],
            self._floors[place],
            self.delta,
            first_entries,
            "max_joint_risk" if allowed[place] == self.max_joint_risk else "max_risk",
        )
        return f"{remedies} {text.steps_met(self.steps, self.exceeded)}".strip()

    def largest_radius(self) -> float | None:
        """The largest radius at which these margins are certified, within 1%.

        Returns:
            The radius, or None if not even 0 is certified.

        Raises:
            ValueError: If the ambiguity set has no radius, or moves the draws themselves.
        """
        if self.space == "draws" and self.ambiguity.shift_sizes is not None:
            raise ValueError(
                "these margins are the worst ones under the present sizes, so they say nothing of others; certify "
                "the plan with each set"
            )
        allowed = self._judged_allowances

        def holds(ambiguity: AmbiguitySet) -> bool:
            risks = self.evidence.risks(ambiguity, self._judged_entries)
            if not (risks <= allowed).all():
                return False
            limit = self.max_joint_risk
            return limit is None or self.evidence.joint(ambiguity, self._judged_entries, risks) <= limit

        radius = advice.largest_radius(self.ambiguity, holds)
        if self.holds:  # Its own figures may rest on more samples than the `entries`.
            return max(radius or 0.0, self.ambiguity.radius or 0.0)
        return radius

    def with_notes(self, *notes: str) -> "Certificate":
        """A copy with more notes.

        Args:
            *notes: Sentences to put after its own.
        """
        return replace(self, premises=self.premises + notes)

    def with_evidence(self, evidence: Evidence) -> "Certificate":
        """A copy that goes back to other samples. A failing one first finds its floor, which its verdict needs.

        Args:
            evidence: Gives the figures that are asked for later.
        """
        is_under_floor = self.is_under_floor
        certificate = copy.copy(self)
        vars(certificate).update(evidence=evidence, is_under_floor=is_under_floor)
        return certificate

    def to_dict(self) -> dict[str, Json]:
        """The certificate in plain JSON types. None stands for a figure that is infinite or does not apply."""
        constraints = {}
        for name, figures in self._figures().items():
            box = self.support[name]
            asked = {"max_risk": self.allowed[name], "support": [box.lower[0], box.upper[0]]}
            further = {"draws": self.draws.get(name), "between": self.between.get(name)}
            constraints[name] = asked | figures._asdict() | further
        return json_record(
            {
                "version": _RECORD_VERSION,
                "holds": self.holds,
                "scope": self.scope,
                "space": self.space,
                "covers": self.covers,
                "joint": self.joint,
                "max_joint_risk": self.max_joint_risk,
                "floor": self.floor,
                "confidence": self.confidence,
                "samples": self.samples,
                "ambiguity": repr(self.ambiguity),
                "constraints": constraints,
                "notes": self.notes,
            }
        )

    def __repr__(self) -> str:
        figures = self._figures()
        lines = [
            text.headline(self.requirement, self.holds, self.worst, self.joint),
            *(line for caveat in self.caveats for line in textwrap.wrap(caveat, LINE_WIDTH)),
            "",
            *text.table(self.requirement, figures, self._judged_by_name),
            "",
            f"Any violation at {text.step_span(self._joined_steps)}: at most {percent(self.joint)}. "
            f"Floor: {percent(self.floor)}.",
        ]
        assumptions = text.assumptions(self.requirement, figures, self.samples, self.counts.max())
        for paragraph in (assumptions, self.covers, self.floor_advice, *self.premises):
            lines += textwrap.wrap(paragraph, LINE_WIDTH)
        return "\n".join(lines)

    @cached_property
    def _flat(self) -> Figures:
        return self.figures.look_up() if isinstance(self.figures, LaterFigures) else self.figures

    @cached_property
    def _between(self) -> Between | None:
        if self.peaks is None:
            return None
        return self.evidence.between(self.peaks(), self.ambiguity, self.listed, self._risks)

    @property
    def _joined_steps(self) -> Mapping[str, Indices]:
        """Those that `joint` is about."""
        if self.max_joint_risk is None:
            return self.steps
        return {name: steps[self._judged_by_name[name]] for name, steps in self.steps.items()}

    @cached_property
    def _judged_by_name(self) -> Mapping[str, Mask]:
        return self.layout.by_name(np.isin(np.arange(len(self.listed)), self.judged))

    def _figures(self) -> dict[str, text.StepFigures]:
        return {
            name: text.StepFigures(
                steps, self.risk[name], self.empirical[name], self.overshoot[name], self.bandwidth[name]
            )
            for name, steps in self.steps.items()
        }

    @property
    def _judged_entries(self) -> Indices:
        return self.listed[self.judged]

    @property
    def _risks(self) -> Array:
        return self._flat.risk

    @property
    def _judged_risks(self) -> Array:
        return self._risks[self.judged]

    @property
    def _judged_allowances(self) -> Array:
        return _allowances(self.requirement, self.steps)[self.judged]

    @cached_property
    def _floors(self) -> Array:
        """Of the judged figures. The present risk is reached without any back-off, so no floor is above it."""
        floors = self.evidence.floors(self.ambiguity, self._judged_entries)
        return np.minimum(floors, self._judged_risks)

    @cached_property
    def _joint_floor(self) -> float:
        """0 if `joint` is not judged."""
        if self.max_joint_risk is None:
            return 0.0
        floor = self._floors.max()
        largest = self.evidence.largest(self.ambiguity, self._judged_entries)
        if largest is not None:
            entries, ambiguity = largest
            floor = max(floor, entries.floors(ambiguity, ONLY_ENTRY, self.delta)[0])
        return min(float(floor), self.joint)

    @property
    def _is_under_joint_floor(self) -> bool:
        return self._joint_floor > (self.max_joint_risk or 1.0)


def _joined(layout: Layout, requirement: Requirement) -> Indices | slice:
    """The places among the listed entries of those that `joint` is about."""
    return slice(None) if requirement.max_joint_risk is None else layout.judged


def _allowances(requirement: Requirement, steps: Mapping[str, Indices]) -> Array:
    """The allowed risk for each figure."""
    allowed = [requirement.allowed[name] for name in steps]
    return np.repeat(allowed, [len(labels) for labels in steps.values()])
