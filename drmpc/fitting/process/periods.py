"""Finds the periods of cycles, as lines that stand out of a spectrum's own neighbourhood."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import scipy

from drmpc._shared.types import Array, Mask

# What the log holds less often cannot be told from a drift.
_LEAST_TURNS = 12
_LEAST_CALENDAR_TURNS = 4
MOST_HARMONICS = 12  # Enough for any shape of a day in hourly data
_MOST_PERIODS = 3
_FALSE_LINE = 1e-3  # The chance of a line in a spectrum that has none
_FALSE_CALENDAR_LINE = 0.01
_NEIGHBOURS = 201  # The frequencies whose median gives a line's background
_PADDING = 2  # So that no line falls far between two frequencies
_SAME_PERIOD = 4.0  # In standard errors. Harmonics and a varying spread make the error's formula rough.
_CLIP = 5.0  # In mean absolute deviations. A few glitches would raise the whole background.


class Period(NamedTuple):
    """The length of a cycle in steps, and its standard error: 0 if it is stated, or a whole number of steps."""

    steps: float
    error: float = 0.0


def harmonics(period: float) -> range:
    """Those that have at least two steps to a turn."""
    return range(1, min(int(period / 2), MOST_HARMONICS) + 1)


def find_periods(values: Array, found: Sequence[Period], calendar: Sequence[float]) -> list[Period]:
    """The periods that are `found` already, and those of further cycles in a roughly white series with gaps.

    The `calendar` periods are looked for by themselves, so that a weaker line will do for them.
    """
    is_seen = np.isfinite(values)
    rest = np.where(is_seen, values - np.nanmean(values), 0.0)
    most = _CLIP * np.abs(rest[is_seen]).mean()
    rest = rest.clip(-most, most)
    periods = list(found)
    for period in periods:
        _remove(rest, is_seen, period.steps)
    for steps in calendar:
        if Period(steps) not in periods and harmonics(steps) and _LEAST_CALENDAR_TURNS * steps <= len(values):
            background = rest @ rest
            powers = _remove(rest, is_seen, steps) / background
            if powers.max() > math.log(len(powers) / _FALSE_CALENDAR_LINE):
                periods.append(Period(steps))

    for _ in range(_MOST_PERIODS):
        line = _strongest_line(rest)
        if line is None:
            break
        _remove(rest, is_seen, line.steps)
        periods.append(line)

    kept: list[Period] = []
    for period in sorted(set(periods), reverse=True):
        if period.steps in calendar or not any(_is_harmonic(period, longer) for longer in kept):
            kept.append(period)
    return kept


def _is_harmonic(short: Period, long: Period) -> bool:
    """Whether the harmonics of `long` include `short`, as far as their errors can tell."""
    turns = round(long.steps / short.steps)
    error = _SAME_PERIOD * math.hypot(turns * short.error, long.error)
    return turns in harmonics(long.steps) and abs(turns * short.steps - long.steps) <= error


def _remove(values: Array, is_seen: Mask, period: float) -> Array:
    """Take a cycle out, and give the power of each harmonic. Over many turns they are nearly orthogonal."""
    powers = []
    turn = np.exp(2j * np.pi / period * np.arange(len(values)))
    wave = is_seen.astype(complex)
    for harmonic in harmonics(period):
        wave *= turn
        share = 1 if 2 * harmonic == period else 2
        product = np.vdot(wave, values)
        values -= (share * product / is_seen.sum() * wave).real
        powers.append(share / 2 * abs(product) ** 2)
    return np.array(powers)


def _strongest_line(values: Array) -> Period | None:
    """Fisher's test against a local background. Without a line, power over background is exponential."""
    count = len(values)
    power = np.abs(np.fft.rfft(values, _PADDING * count)) ** 2
    medians = scipy.ndimage.median_filter(power, _PADDING * _NEIGHBOURS, mode="mirror")
    ratios = math.log(2) * power / np.maximum(medians, np.finfo(float).tiny)
    ratios[: _PADDING * _LEAST_TURNS] = 0.0
    ratios[-1] /= 2  # A wave of two steps has no sine, so its power is chi-square.
    peak = int(ratios.argmax())
    if ratios[peak] < math.log(len(power) / _FALSE_LINE):
        return None

    phases = -2j * np.pi * np.arange(count) / (_PADDING * count)
    best = scipy.optimize.minimize_scalar(
        lambda offset: -abs(values @ np.exp((peak + offset) * phases)), bounds=(-1, 1), method="bounded"
    )
    steps = max(_PADDING * count / float(peak + best.x), 2.0)
    # The Cramér–Rao bound on the frequency of a sinusoid, in turns for each step
    error = math.sqrt(6 / ratios[peak]) / (2 * math.pi * count) * steps**2
    if abs(steps - round(steps)) <= _SAME_PERIOD * error:
        return Period(float(round(steps)))
    return Period(steps, error)
