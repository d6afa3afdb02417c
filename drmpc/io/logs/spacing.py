"""Finds the step of a log, and the step that each of its times belongs to."""

from typing import NamedTuple

import numpy as np

from drmpc._shared.types import Array, Indices, Mask

# In steps
ROUND_OFF = 1e-6
_JITTER = 0.25  # A jump this near to whole steps is regular.
_SHORT_JUMP = 0.6  # An extra row between two steps makes at least one jump that is shorter.
# As shares of the jumps
_REGULAR = 0.8  # With fewer regular ones a log has no step of its own. Random times have under half.
_NEARLY_ALL = 0.9
_ERRORS = 6  # Median deviations of a median, by which the step may differ from a round number
_LAST_BITS = 4  # Of the largest time, which a difference of two times may be off by


class Uneven(ValueError):
    """The times have no step of their own."""

    def __init__(self, jumps: Array) -> None:
        self.jumps = jumps


class Spacing(NamedTuple):
    """An even grid under the times of a log.

    Attributes:
        step: Its step.
        start: The time of its first step, in the run that starts first.
        places: The step of each time within its run, as floats, since a jump can be too long for an integer.
        offsets: How far each time lies after that step, in steps.
    """

    step: float
    start: float
    places: Array
    offsets: Array


def find_spacing(runs: Indices, times: Array, sets_pace: Mask, interval: float | None) -> Spacing:
    """The grid of distinct times, sorted by run and time. Those that `sets_pace` marks tell its step."""
    starts = np.flatnonzero(np.diff(runs, prepend=-1))
    within_run = np.diff(runs) == 0
    jumps = np.diff(times)[within_run]
    pace = np.diff(times[sets_pace])[np.diff(runs[sets_pace]) == 0]
    if not len(pace):
        pace = jumps
    if not len(jumps):
        return Spacing(interval or 1.0, times.min(), np.zeros(len(times)), np.zeros(len(times)))
    step = interval or _usual_step(pace, np.abs(times).max())
    if interval is None and _are_shared(times, len(starts)):
        return Spacing(
            step, times.min(), np.arange(len(times), dtype=float) - starts[runs], np.zeros(len(times))
        )

    misfits = np.abs(pace / step - np.maximum(np.round(pace / step), 1))
    if interval is None and np.mean(misfits <= _JITTER) < _REGULAR:
        raise Uneven(pace)
    jitter = np.quantile(misfits, _NEARLY_ALL, method="lower")
    origins = _origins(times[starts], step, jitter)
    if interval is None and jitter > ROUND_OFF and jumps.min() > _SHORT_JUMP * step:
        # A logger's pace wanders, so that only each jump tells how many steps have passed.
        elapsed = np.concatenate([[0], np.cumsum(np.round(np.diff(times) / step) * within_run)])
        places = elapsed - elapsed[starts][runs]
        advances = np.round(jumps / step).sum()
        if abs(jumps.sum() / step - advances) > len(starts) / 2:
            step = jumps.sum() / advances
    else:
        places = _nearest((times - origins[runs]) / step)
    offsets = (times - origins[runs]) / step - places

    # If runs mostly start together, a late one lacks its first steps. Otherwise the clock is the calendar's.
    delays = np.round((origins - origins.min()) / step)
    if (delays == 0).sum() >= max(len(starts) / 2, 2):
        places += delays[runs]
    return Spacing(step, origins.min(), places, offsets)


def _nearest(steps: Array) -> Array:
    """Times halfway between two steps all go to the later, whatever their round-off."""
    return np.floor(steps + 0.5 + ROUND_OFF)


def _are_shared(times: Array, runs: int) -> bool:
    """Whether all runs have the same times, which may then be uneven. Whole numbers count steps."""
    return runs > 1 and bool((times % 1).any()) and len(np.unique(times)) * runs == len(times)


def _usual_step(jumps: Array, largest_time: float) -> float:
    """The median jump, as a round number if their jitter allows one."""
    step = np.quantile(jumps, 0.5, method="lower")
    short = np.quantile(jumps, 1 - _NEARLY_ALL, method="lower")
    if short < _SHORT_JUMP * step and np.abs(jumps / short - np.round(jumps / short)).max() < ROUND_OFF:
        step = short  # Most rows are missing.
    single = jumps[np.round(jumps / step) == 1]
    step = np.quantile(single, 0.5, method="lower")
    error = np.median(np.abs(single - step)) / np.sqrt(len(single))
    tolerance = _ERRORS * error + _LAST_BITS * np.spacing(largest_time)
    rounded = (float(f"{step:.{digits}g}") for digits in (1, 2, 3))
    return next((number for number in rounded if abs(number - step) <= tolerance), float(step))


def _origins(firsts: Array, step: float, jitter: float) -> Array:
    """The time of each run's first step: a whole number of steps, if its first row is only jitter from that."""
    whole = _nearest(firsts / step) * step
    return np.where(np.abs(whole - firsts) <= jitter * step, whole, firsts)
