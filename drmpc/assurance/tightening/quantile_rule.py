"""How far each margin has to come down: its worst-case quantile, on the samples kept for tuning.

For one entry with margin m, let R(s) be the certificate's bound on P(m > s). R falls as s grows, down to a
floor F that no shift removes. With α the allowed risk, the search looks for

    the least s with R(s) ≤ aim,    where aim = max(α, F + 0.1 min(F, α)).

Near the floor more back-off buys nothing, so the aim stays a little above it.

The certificate will come from other samples, and errs as these do. The difference of two such errors has √2
times the standard error of one. To keep c standard errors of it in hand, R is computed at a smaller δ′ with

    √(2 ln 1/δ′) = √(2 ln 1/δ) + c √2,

or, where no confidence is asked for, α is lowered to max(α − c √(2α/n), α/2).

The search keeps a bracket low < s ≤ high in which R(high) ≤ aim has been seen, and returns `high`. Above the
floor R falls about as a normal tail does, ln(R − F) ≈ constant − 2.3 s/σ, which gives the Newton step

    s ← s + (σ / 2.3) ln((R(s) − F) / (target − F))

towards a target just under the aim. A step that leaves the bracket is replaced by bisection. All entries are
searched together, since one call bounds many of them much faster than many calls do.

The samples may be too few to show α, where the certificate will stream many more. Then s is found for two larger
risks and carried on in a straight line against ln α, as for an exponential tail.

Nothing here has to be right for a certificate to be true. A poor search costs only back-off or a verdict.
"""

import math
import time
from dataclasses import dataclass

import numpy as np

from drmpc._shared.types import Array, Indices, Mask
from drmpc.control.deadline import deadline_after
from drmpc.risk.certificates.margin_table import MarginTable, aim_above
from drmpc.risk.certificates.requirement import Requirement
from drmpc.risk.sets.base import AmbiguitySet

_NEAR = 0.93  # A risk between this share of the aim and the aim ends the search.
_NEARER = 0.97  # The same, where the certificate can draw more samples and so tell the difference
_NEAR_FLOOR = 3.0  # Close to the floor, that band is measured on this many times the aim's height above it.
_NARROW = 0.04  # So does a bracket this wide, in standard deviations.
_TAIL_SLOPE = 2.3  # Of the logarithm of a normal tail, per standard deviation, where a few percent remain
# A risk at the floor counts as this share of the aim's height, which bounds a Newton step.
_LEAST_RATIO = 0.02
_COLD_START = 2.6  # Standard deviations above the mean at which a first search starts
_UNDER_SAMPLES = 0.1  # The first bracket starts this many standard deviations under the least margin.
_REMEASURE_AT = 2  # After so many misses the margins have changed their shape, so the floor may have too.
_MOST_TRIES = 25
_LEAST_VIOLATIONS = 20  # Samples that hold fewer at a risk do not show its quantile.
_DECADE = 10
_TINY = 1e-300  # Keeps a unit of length positive.


@dataclass(frozen=True)
class Quantiles:
    """What was last found for each entry. Margins keep their shape, so it makes the next search short.

    Attributes:
        deviations: The quantile's distance from the mean, in standard deviations. NaN if never searched for.
        floor: F.
        risk: Where R jumps at the quantile, its value just past the jump, which is then near enough. Else 1.
    """

    deviations: Array
    floor: Array
    risk: Array

    @classmethod
    def unknown(cls, entries: int) -> "Quantiles":
        """For so many entries that were never searched."""
        return cls(np.full(entries, np.nan), np.zeros(entries), np.ones(entries))


def needed_shifts(
    entries: MarginTable,
    wanted: Mask,
    requirement: Requirement,
    allowed: Array,
    caution: float,
    known: Quantiles | None,
) -> tuple[Array, Quantiles]:
    """How far to lower the margins so that a certificate on other samples will hold.

    Args:
        entries: The margins on the tuning samples.
        wanted: The entries to search. The others get −inf.
        requirement: Gives the ambiguity set and δ.
        allowed: α, for each entry.
        caution: c.
        known: What the last search found, if there was one.

    Returns:
        The shift s of each entry, and what the next search should know.
    """
    shown = np.maximum(allowed, _LEAST_VIOLATIONS / entries.counts)
    if entries.planned is None or np.array_equal(shown, allowed):
        return _searched_shifts(entries, wanted, requirement, allowed, caution, known)
    shifts, found = _searched_shifts(entries, wanted, requirement, shown, caution, known)
    nearer, _ = _searched_shifts(entries, wanted, requirement, _DECADE * shown, caution, None)
    decades = np.log10(shown / allowed)
    shifts[wanted] += decades[wanted] * np.maximum(shifts[wanted] - nearer[wanted], 0)
    return shifts, found


def _searched_shifts(
    entries: MarginTable,
    wanted: Mask,
    requirement: Requirement,
    allowed: Array,
    caution: float,
    known: Quantiles | None,
) -> tuple[Array, Quantiles]:
    delta = requirement.delta
    if delta is None:
        allowed = np.maximum(allowed - caution * np.sqrt(2 * allowed / entries.counts), allowed / 2)
    else:
        standard_errors = math.sqrt(-2 * math.log(delta)) + caution * math.sqrt(2)
        delta = math.exp(-(standard_errors**2) / 2)
    if known is None or len(known.floor) != len(wanted):
        known = Quantiles.unknown(len(wanted))

    uncertain = wanted & ~entries.certain
    search = _Search(entries, requirement.ambiguity, allowed, delta, known)
    search.run(np.flatnonzero(uncertain))

    summary = entries.summary
    shifts = np.where(wanted, np.where(uncertain, search.high, summary.top), -np.inf)
    learned = uncertain & (summary.spread > 0)
    deviations = np.where(learned, (search.high - summary.mean) / search.unit, known.deviations)
    return shifts, Quantiles(deviations, search.floor, search.risk_past_jump)


class _Search:
    """The brackets of all entries. Each array has one value for each entry of the table."""

    def __init__(
        self,
        entries: MarginTable,
        ambiguity: AmbiguitySet,
        allowed: Array,
        delta: float | None,
        known: Quantiles,
    ) -> None:
        self.entries = entries
        self.ambiguity = ambiguity
        self.allowed = allowed
        self.delta = delta
        self.near = _NEAR if entries.planned is None else _NEARER

        summary = entries.summary
        clearance = ambiguity.clearance(summary.spread, allowed)
        self.far = summary.top + clearance  # A shift at which only the floor is left
        self.unit = np.maximum(np.where(summary.spread > 0, summary.spread, clearance), _TINY)  # σ
        self.low = summary.bottom - _UNDER_SAMPLES * self.unit
        self.high = self.far.copy()
        self.has_met = np.zeros(len(allowed), bool)  # Whether any trial has met the aim

        self.is_cold = np.isnan(known.deviations)
        deviations = np.where(self.is_cold, _COLD_START, known.deviations)
        self.trial = np.clip(summary.mean + deviations * self.unit, self.low, self.high)
        self.floor = known.floor.copy()
        self.risk_past_jump = known.risk.copy()

    def run(self, searched: Indices) -> None:
        """Narrow the brackets of these entries until each is near its aim, or narrow.

        A search that is due before that ends after two tries. An entry that met its aim in neither takes the next.
        """
        due = deadline_after(None)
        self._measure_floor(searched[self.is_cold[searched]])
        for attempt in range(_MOST_TRIES):
            if not len(searched):
                return
            if attempt == _REMEASURE_AT:
                self._measure_floor(searched[~self.is_cold[searched]])
            began = time.perf_counter()
            # Tails that are heavier than a normal one need longer steps.
            searched = self._try(searched, stretch=2.0 ** max(attempt - 1, 0))
            ended = time.perf_counter()
            if attempt and ended + (ended - began) > due:
                unmet = searched[~self.has_met[searched]]
                self.high[unmet] = self.trial[unmet]
                return

    def _risk(self, chosen: Indices, shifts: Array) -> Array:
        return self.entries.bounds(self.ambiguity, chosen, shifts, self.delta).risk

    def _measure_floor(self, chosen: Indices) -> None:
        if len(chosen):
            self.floor[chosen] = self._risk(chosen, self.far[chosen])

    def _try(self, chosen: Indices, stretch: float) -> Indices:
        """Compute R at the trial shifts of the `chosen` entries, and return those that need another try."""
        trial = self.trial[chosen]
        floor = self.floor[chosen]
        allowed = self.allowed[chosen]
        unit = self.unit[chosen]
        risk = self._risk(chosen, trial)

        aim = aim_above(floor, allowed)
        enough = risk <= aim
        self.has_met[chosen] |= enough
        low = self.low[chosen] = np.where(enough, self.low[chosen], trial)
        high = self.high[chosen] = np.where(enough, trial, self.high[chosen])

        least_near = aim - (1 - self.near) * np.minimum(aim, _NEAR_FLOOR * (aim - floor))
        near = enough & (risk >= np.minimum(least_near, self.near * self.risk_past_jump[chosen]))
        narrow = high - low <= _NARROW * unit
        self.risk_past_jump[chosen[narrow & enough]] = risk[narrow & enough]

        target = (aim + least_near) / 2
        height = np.maximum(risk - floor, _LEAST_RATIO * (aim - floor))
        newton = trial + np.log(height / (target - floor)) / _TAIL_SLOPE * unit * stretch
        self.trial[chosen] = np.where((low < newton) & (newton < high), newton, (low + high) / 2)
        return chosen[~(near | narrow)]
