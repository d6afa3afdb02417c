"""Finds rare events, such as violations, that come in bursts or at one phase.

A few bursts can be all of the risk and still hardly move a correlation of ranks. Among independent samples the
events of a column fall on any samples alike, whatever their number. The counts below are then those of drawing
without replacement, whose tails are lighter than the binomial ones by which they are judged.
"""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import scipy

from drmpc._shared.types import Array, Indices, Mask

_GAPS = (1, 4, 16)  # In samples. A burst need not be an event at every one.
_LEAST_EXCESS = 0.1  # The share of the events that follow another beyond chance. Fewer hardly matter.
_LEAST_RATIO = 1.2  # Of the rate at one phase to the overall rate. Long logs show far less beyond chance.
_CHUNK_VALUES = 1_000_000  # Bounds the memory of temporary arrays.


class Events(NamedTuple):
    """Where something happened in a (sample, column) table, ordered by column and then by sample.

    Attributes:
        name: What the evidence calls them.
        samples: The row of each event.
        columns: Its column.
        totals: (column,), how many events each has.
        length: The number of samples.
    """

    name: str
    samples: Indices
    columns: Indices
    totals: Indices
    length: int

    @classmethod
    def where(cls, name: str, happened: Mask) -> "Events":
        columns, samples = np.nonzero(happened.T)
        return cls(name, samples, columns, happened.sum(axis=0), len(happened))


class Peak(NamedTuple):
    """The phase at which events are hardest to put down to chance.

    Attributes:
        surprise: −log of a bound on the chance of such a peak at any phase and column.
        phase: Its label.
        column: Its column.
        rate: The share of events there.
        overall: Their share in the whole column.
    """

    surprise: float
    phase: int
    column: int
    rate: float
    overall: float


def largest(rows: Array, share: float) -> Mask:
    """The values above all but a `share` of their column. Ties at the threshold are left out."""
    place = len(rows) - 1 - int(share * len(rows))
    return rows > np.concatenate([np.partition(part, place, axis=0)[place] for part in _column_chunks(rows)])


def bursts(events: Events, noun: str, level: float) -> str:
    """Evidence that events follow each other closely, or "". By chance, in at most about `level` of all tables."""
    width = len(events.totals)
    in_one_column = np.diff(events.columns) == 0
    gaps = np.diff(events.samples)[in_one_column]
    columns = events.columns[1:][in_one_column]
    trials = np.maximum(events.totals - 1, 0)
    for gap in _GAPS:
        close = np.bincount(columns[gaps <= gap], minlength=width)
        chance = 1 - (1 - events.totals / events.length) ** gap
        tails = scipy.special.bdtrc(close - 1, trials, chance)
        found = (tails * width * len(_GAPS) <= level) & (close > (chance + _LEAST_EXCESS) * trials)
        if found.any():
            column = found.argmax()
            distance = f"in the {noun} after" if gap == 1 else f"within {gap} {noun}s of"
            return (
                f"the {events.name} come in bursts: {close[column]:,} of {events.totals[column]:,} are "
                f"{distance} another, where chance gives {chance[column] * trials[column]:.1f}"
            )
    return ""


def highest_peak(events: Events, phases: Indices, sizes: Indices) -> Peak:
    """Compare the rate of events at each phase with that at all phases, by Hoeffding's bound exp(−n KL).

    Args:
        events: What is counted.
        phases: The phase of each event.
        sizes: (phase,), the number of samples at each.
    """
    width = len(events.totals)
    counts = np.bincount(phases * width + events.columns)
    cells = np.flatnonzero(counts > 1)  # One event makes no peak.
    phase, column = np.divmod(cells, width)
    rate = counts[cells] / sizes[phase]
    overall = events.totals[column] / events.length
    divergence = scipy.special.rel_entr(rate, overall) + scipy.special.rel_entr(1 - rate, 1 - overall)
    exponents = np.where(rate >= _LEAST_RATIO * overall, sizes[phase] * divergence, 0.0)
    if not exponents.any():
        return Peak(-np.inf, 0, 0, 0.0, 0.0)
    best = exponents.argmax()
    surprise = exponents[best] - math.log(len(sizes) * width)
    return Peak(surprise, int(phase[best]), int(column[best]), rate[best], overall[best])


def _column_chunks(rows: Array) -> Iterator[Array]:
    chunk = max(_CHUNK_VALUES // len(rows), 1)
    for start in range(0, rows.shape[1], chunk):
        yield rows[:, start : start + chunk]
