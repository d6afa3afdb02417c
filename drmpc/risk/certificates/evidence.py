"""The figures of a certificate, and the samples that it can go back to for further ones."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from drmpc._shared.types import Array, Indices
from drmpc.risk.certificates.margin_table import ONLY_ENTRY, DrawCounts, MarginTable
from drmpc.risk.search.consistency import checked_upper
from drmpc.risk.sets.base import AmbiguitySet


class Figures(NamedTuple):
    """What a certificate says of some entries. The arrays are as in `Certificate`, over those entries.

    Attributes:
        counts: The independent samples behind each.
        joint: The bound on their largest margin, if it was computed along with them.
    """

    risk: Array
    bandwidth: Array
    empirical: Array
    overshoot: Array
    counts: Indices
    joint: float | None = None

    @classmethod
    def of(
        cls, entries: MarginTable, ambiguity: AmbiguitySet, chosen: Indices, delta: float | None
    ) -> "Figures":
        """Those of the `chosen` entries of one table: proven, and never under the share that was observed."""
        summary = entries.summary
        risks, bandwidths = entries.bounds(ambiguity, chosen, np.zeros(len(chosen)), delta)
        observed = summary.violated[chosen]
        if delta is None:
            # Without strides the observed share is the centre's, so a bound that reaches it needs no second count.
            doubtful = (risks < observed) | (entries.strides[chosen] > 1)
            risks[doubtful] = checked_upper(risks[doubtful], entries.centre_risk(chosen[doubtful]), scale=1.0)
        # A true bound can still be under the observed share by chance. That share also counts samples that the bound
        # leaves out: those between the strides, and with a confidence those that fit the dual function.
        return cls(
            np.maximum(risks, observed),
            bandwidths,
            observed,
            entries.overshoot[chosen],
            entries.counts[chosen],
        )

    @classmethod
    def trivial(cls, entries: int) -> "Figures":
        """Those of so many entries that have no samples. Each risk is 1."""
        nothing = np.zeros(entries)
        return cls(
            np.ones(entries), np.full(entries, np.nan), nothing, nothing, nothing.astype(np.int64), 1.0
        )

    def take(self, places: Indices) -> "Figures":
        """Those of some of the entries."""
        return Figures(
            self.risk[places],
            self.bandwidth[places],
            self.empirical[places],
            self.overshoot[places],
            self.counts[places],
        )

    def put(self, places: Indices, figures: "Figures") -> None:
        """Overwrite those of some of the entries."""
        self.risk[places] = figures.risk
        self.bandwidth[places] = figures.bandwidth
        self.empirical[places] = figures.empirical
        self.overshoot[places] = figures.overshoot
        self.counts[places] = figures.counts


@dataclass(frozen=True, eq=False)
class LaterFigures:
    """Figures that are proven, and known to be allowed, but are looked up only when they are read."""

    look_up: Callable[[], Figures]

    def __reduce__(self) -> tuple[type, Figures]:
        return Figures, self.look_up()


class Between(NamedTuple):
    """The risks of some entries at any time within their steps.

    Attributes:
        risk: Proven bounds.
        suspected: The same, less what they owe to being looser than the entries' own. Above the allowed risk, they
            get a caveat.
    """

    risk: Array
    suspected: Array


class Evidence(ABC):
    """Answers what a certificate is asked later. Its plan must not depend on the samples of `table`.

    Attributes:
        draws: The draws behind the margins, where those come from rollouts.
        delta: The probability with which a bound from `table` may be false.
    """

    draws: DrawCounts | None
    delta: float | None

    @abstractmethod
    def table(self) -> MarginTable:
        """Sampled margins of every entry."""

    def risks(self, ambiguity: AmbiguitySet, chosen: Indices) -> Array:
        """Proven bounds for the `chosen` entries, over any set."""
        return Figures.of(self.table(), ambiguity, chosen, self.delta).risk

    def floors(self, ambiguity: AmbiguitySet, chosen: Indices) -> Array:
        """The risks that no back-off removes."""
        return self.table().floors(ambiguity, chosen, self.delta)

    def between(self, peaks: MarginTable, ambiguity: AmbiguitySet, chosen: Indices, risks: Array) -> Between:
        """From the `peaks` within each step of the `chosen` entries, whose own bounds are `risks`."""
        bounds = Figures.of(peaks, ambiguity, chosen, self.delta).risk
        at_instants = Figures.of(self.table(), ambiguity, chosen, self.delta).risk
        return Between(bounds, bounds - np.maximum(at_instants - risks, 0))

    def largest(self, ambiguity: AmbiguitySet, chosen: Indices) -> tuple[MarginTable, AmbiguitySet] | None:
        """The largest margin of the uncertain ones of the `chosen` entries, and its set; None for fewer than two."""
        entries = self.table()
        chosen = chosen[~entries.certain[chosen]]
        if len(chosen) < 2:
            return None
        units = entries.units(ambiguity, chosen, self.delta)
        return entries.largest(chosen, units), entries.on_largest(ambiguity)

    def joint(self, ambiguity: AmbiguitySet, chosen: Indices, risks: Array) -> float:
        """The bound on a violation of any of the `chosen` entries, whose own bounds are `risks`.

        It has the set on another quantity, the largest margin, and leaves out the certain entries. So it may well
        be under an entry's own bound, and the larger of the two covers both.
        """
        largest = self.largest(ambiguity, chosen) if len(chosen) > 1 else None
        bound = 0.0 if largest is None else Figures.of(*largest, ONLY_ENTRY, self.delta).risk[0]
        return float(max(bound, risks.max()))


class KeptSamples(Evidence):
    """Samples that cannot be drawn again."""

    def __init__(self, entries: MarginTable, delta: float | None) -> None:
        self._entries = entries
        self.draws = entries.draws
        self.delta = delta

    def table(self) -> MarginTable:
        return self._entries


@dataclass(eq=False)
class RedrawnSamples(Evidence):
    """Samples that are drawn from their seed whenever they are needed, so that a kept plan stays small."""

    sample: Callable[[], MarginTable]
    draws: DrawCounts | None
    delta: float | None

    def table(self) -> MarginTable:
        return self.sample()

    def __reduce__(self) -> tuple[type, tuple[MarginTable, float | None]]:
        return KeptSamples, (self.table(), self.delta)  # A user's model and sources need not be picklable.
