"""How far each margin has to come down: its worst-case quantile, on the samples kept for tuning."""

import math
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from drmpc._shared.types import Array
from drmpc.risk.certificates.margin_table import MarginTable
from drmpc.risk.certificates.requirement import Requirement

_BAND = 0.93  # A risk between this share of the aim and the aim is near enough.
_TAIL_SLOPE = 2.3  # Of the logarithm of a normal tail, per standard deviation
_NARROW = 0.04  # A bracket this wide, in standard deviations, ends the search.
_MOST_TRIES = 25


@dataclass(frozen=True)
class Quantiles:
    """What was last found for each entry. Margins keep their shape, so it makes the next search short."""

    deviations: Array  # The quantile's distance from the mean; NaN if never searched for
    floor: Array
    risk: Array  # Under the aim where the risk jumps at the quantile


def needed_shifts(
    entries: MarginTable,
    wanted: NDArray[np.bool_],
    requirement: Requirement,
    allowed: Array,
    caution: float,
    known: Quantiles | None,
) -> tuple[Array, Quantiles]:
    """For the `wanted` entries, how far to lower the margins so that a certificate on other samples will hold.

    That certificate errs as these samples do, so the aim is `caution` standard errors of the difference lower.
    """
    summary, ambiguity, delta = entries.summary, requirement.ambiguity, requirement.delta
    if delta is None:
        allowed = np.maximum(allowed - caution * np.sqrt(2 * allowed / entries.counts), 0.5 * allowed)
    else:
        delta = math.exp(-((math.sqrt(-2 * math.log(delta)) + caution * math.sqrt(2)) ** 2) / 2)
    if known is None or len(known.floor) != len(wanted):
        known = Quantiles(np.full(len(wanted), np.nan), np.zeros(len(wanted)), np.ones(len(wanted)))
    shifts = np.where(wanted, summary.top, -np.inf)
    open_ = np.flatnonzero(wanted & ~entries.certain)
    high = summary.top + ambiguity.clearance(summary.spread, allowed)
    unit = np.maximum(np.where(summary.spread > 0, summary.spread, high - summary.top), 1e-300)
    floor, accepted, low = known.floor.copy(), known.risk.copy(), summary.bottom - 0.1 * unit
    floor_known = np.zeros(len(shifts), bool)

    def measure_floor(chosen: NDArray[np.int64]) -> None:
        if len(chosen):
            floor[chosen], floor_known[chosen] = (
                entries.bounds(ambiguity, chosen, high[chosen], delta).risk,
                True,
            )

    cold = np.isnan(known.deviations)
    measure_floor(open_[cold[open_]])
    shifts[open_] = high[open_]  # Always the lowest shift that has been seen to do
    trial = np.clip(summary.mean + np.where(cold, 2.6, known.deviations) * unit, low, high)
    for attempt in range(_MOST_TRIES):
        if not len(open_):
            break
        if attempt == 2:  # The shape has changed, so the floor may have too.
            measure_floor(open_[~floor_known[open_]])
        at, base = trial[open_], floor[open_]
        risk = entries.bounds(ambiguity, open_, at, delta).risk
        # Near the floor more back-off buys nothing, so the aim stays a little above it.
        aim = np.maximum(allowed[open_], base + 0.1 * np.minimum(base, allowed[open_]))
        enough = risk <= aim
        shifts[open_[enough]], low[open_[~enough]] = at[enough], at[~enough]
        goal = aim - (1 - _BAND) * np.minimum(aim, 3 * (aim - base))
        near = enough & (risk >= np.minimum(goal, _BAND * accepted[open_]))
        narrow = shifts[open_] - low[open_] <= _NARROW * unit[open_]
        accepted[open_[narrow]] = np.where(enough, risk, accepted[open_])[narrow]

        ratio = np.maximum(risk - base, 0.02 * (aim - base)) / ((aim + goal) / 2 - base)
        newton = at + np.log(ratio) / _TAIL_SLOPE * unit[open_] * 2.0 ** max(attempt - 1, 0)
        inside = (low[open_] < newton) & (newton < shifts[open_])
        trial[open_] = np.where(inside, newton, (low[open_] + shifts[open_]) / 2)
        open_ = open_[~(near | narrow)]

    searched = wanted & ~entries.certain & (summary.spread > 0)
    deviations = np.where(searched, (np.where(searched, shifts, 0) - summary.mean) / unit, known.deviations)
    return shifts, Quantiles(deviations, floor, accepted)
