"""Finds a cycle that the windows of a series do not line up with.

Such windows average over the cycle's phases, so their risk is under that of the worst phase. A cycle that fits
a whole number of times into a window is harmless: each of its phases has its own columns, and is judged there.

A smooth cycle shows as a line in the spectrum. A spike at one phase spreads over many lines, and shows when the
series is folded at its period.
"""

import math
from typing import NamedTuple

import numpy as np

from drmpc._shared.types import Array, Indices
from drmpc.risk.statistics.events import Events, highest_peak

_LEAST_AMPLITUDE = 0.05  # In standard deviations. At its peak such a cycle adds a tenth to a risk of 5%.
_LEAST_CYCLES = 3  # What happens less often is a drift or a burst.
_ALL_PERIODS_UP_TO = 200  # In windows. Of longer periods, those are tried that a clock would give:
_WEEK = 7 * 24 * 3600  # its divisors, for steps of a whole number of seconds, minutes or hours.
_MOST_VALUES = 4_000_000  # A spectrum of more takes much memory, and shows nothing more that matters.


class Cycle(NamedTuple):
    """Evidence of a cycle.

    Attributes:
        evidence: What was found, as a clause.
        steps: A whole number of steps after which it repeats, as far as the series can tell.
    """

    evidence: str
    steps: int


def spectral_line(windows: Array, level: float) -> Cycle | None:
    """Rayleigh's test, at every frequency, on the consecutive (window, step) `windows` of one series.

    Let Y_i(f) be the part of the series' Fourier transform that comes from window i, with each column centred.
    If the windows are independent, then whatever happens within each,

        |Σ Y_i(f)|² / Σ |Y_i(f)|²

    is about exponential. Where all the Y_i lie on one line it is chi-square, and half of it is taken.
    """
    size = windows.shape[1]
    windows = windows[: _MOST_VALUES // size]
    centred = windows - windows.mean(axis=0)
    if not centred.any():
        return None
    count = len(centred)
    length = 2 * centred.size  # Padded, so that no line falls far between two frequencies.
    power = np.square(np.abs(np.fft.rfft(centred.ravel(), length)))
    within = np.square(np.abs(np.fft.rfft(centred, 2 * size))).sum(axis=0)
    covariances = np.fft.irfft(within)[:size]
    by_chance = 2 * np.fft.rfft(covariances, length).real - covariances[0]
    by_chance[::count] *= 2

    # A line of amplitude a in n values has the power (a n / 2)².
    least_power = _LEAST_AMPLITUDE**2 * covariances[0] * centred.size / 4
    found = power > np.maximum(math.log(len(power) / level) * by_chance, least_power)
    found[: 2 * _LEAST_CYCLES] = False
    if not found.any():
        return None
    frequency = int(np.argmax(power * found)) / length
    return Cycle(f"there is a cycle of about {1 / frequency:,.1f} steps", _whole_period(frequency, length))


def recurring_peak(events: Events, places: Indices, level: float) -> Cycle | None:
    """Fold the windows at each period, and look for a phase with too many `events`.

    Args:
        events: In the (window, step) table.
        places: The number of each window within its run.
        level: The chance of a finding in independent windows.
    """
    periods = _periods((places.max() + 1) // _LEAST_CYCLES)
    if not len(periods) or not len(events.samples):
        return None
    at_place = np.bincount(places)
    event_places = places[events.samples]
    peaks = [highest_peak(events, event_places % period, _folded(at_place, period)) for period in periods]
    best = int(np.argmax([peak.surprise for peak in peaks]))
    peak = peaks[best]
    if peak.surprise < math.log(len(periods) / level):
        return None
    steps = int(periods[best]) * len(events.totals)
    return Cycle(
        f"the {events.name} recur every {steps:,} steps: {peak.rate:.1%} at one phase and "
        f"{peak.overall:.1%} overall",
        steps,
    )


def _periods(longest: int) -> Indices:
    periods = np.arange(2, min(longest, _WEEK) + 1)
    return periods[(periods <= _ALL_PERIODS_UP_TO) | (_WEEK % periods == 0)]


def _folded(counts: Indices, period: int) -> Indices:
    """The sum of the `counts` at each phase."""
    whole = len(counts) // period * period
    sums = counts[:whole].reshape(-1, period).sum(axis=0)
    sums[: len(counts) - whole] += counts[whole:]
    return sums


def _whole_period(frequency: float, length: int) -> int:
    """The fewest steps that hold a whole number of cycles, for a `frequency` that is known to 1/`length`."""
    cycles = np.arange(1, math.ceil(frequency * length) + 1)
    steps = np.round(cycles / frequency)
    return int(steps[np.argmax(np.abs(cycles / steps - frequency) <= 1 / length)])
