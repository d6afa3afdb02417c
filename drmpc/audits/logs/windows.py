"""Cuts runs into windows, and tests that those can pass as independent samples of one distribution."""

import heapq
import math
from collections.abc import Mapping

import numpy as np

from drmpc._shared.types import Array
from drmpc.risk.statistics import cycles, serial
from drmpc.risk.statistics.events import Events, highest_peak, largest
from drmpc.risk.statistics.independence import FALSE_ALARM, LEAST_SAMPLES, find_dependence

MAX_STEPS = 100_000  # In one sample
IF_REUSED = "drop what was copied or exported twice, so that each stretch of operation is logged once"

# Longer windows are fewer, and in few the test sees little. So advice must pass a stricter one.
_ADVICE_FALSE_ALARM = 0.05
_MOST_TRIALS = 30  # Of window sizes, for advice
_SHARE_OF_EACH_TEST = 0.05  # Of the chance of a false alarm, for the tests of cycles and of a run's steps
_TAIL = 0.05  # Where violations are few, the largest margins show where they would be.

Margins = Mapping[str, Array]  # (run or window, step) by limit


def cut(margins: Array, size: int) -> Array:
    """(window, step). Steps left over at the end of a run are merged into its last window, whichever is worse."""
    runs, steps = margins.shape
    left_over = steps % size
    windows = margins[:, : steps - left_over].reshape(runs, -1, size).copy()
    windows[:, -1, :left_over] = np.maximum(windows[:, -1, :left_over], margins[:, steps - left_over :])
    return windows.reshape(-1, size)


def check_windows(margins: Margins, size: int) -> None:
    """Refuse windows of `size` steps that depend on each other, or average over steps of unlike risk."""
    for limit, values in margins.items():
        windows = cut(values, size)
        dependence = find_dependence(windows, "window", are_margins=True)
        worst_step = _worst_step_of_runs(windows, len(values), FALSE_ALARM)
        finding = dependence or _cycle(windows, len(values), FALSE_ALARM)
        if dependence and dependence.reused:
            evidence = dependence.evidence
            advice = IF_REUSED  # Longer windows would not line up with the copies, and so would hide them.
        elif worst_step:
            evidence = worst_step
            advice = "leave window out, so that each step of a run is judged on its own"
        elif finding:
            evidence = finding.evidence
            advice = window_advice(margins, size)
        else:
            continue
        raise ValueError(
            f"for {limit!r}, {evidence}, so windows of {size:,} steps are no independent samples of one "
            f"distribution: {advice}"
        )


def window_advice(margins: Margins, first: int = 1) -> str:
    """Names a short window that passes for all limits. From `first` on, sizes double or follow a cycle."""
    runs, steps = next(iter(margins.values())).shape
    sizes = [first]
    tried: set[int] = set()
    while sizes and len(tried) < _MOST_TRIALS:
        size = heapq.heappop(sizes)
        if size in tried or size > MAX_STEPS or runs * (steps // size) < LEAST_SAMPLES:
            continue
        tried.add(size)
        others = _sizes_to_try(margins, size)
        if not others:
            return f"set window to {size} or a multiple of it"
        for other in others:
            heapq.heappush(sizes, other)
    return (
        "no window is long enough, because the log drifts, has a cycle of no whole number of steps, or is too "
        "short for its memory. Record more, or make each cycle a run"
    )


def _sizes_to_try(margins: Margins, size: int) -> list[int]:
    """What might pass in place of `size`; none if that passes."""
    for values in margins.values():
        windows = cut(values, size)
        cycle = _cycle(windows, len(values), _ADVICE_FALSE_ALARM)
        if cycle:
            return [2 * size, cycle.steps, math.lcm(size, cycle.steps)]
        dependence = find_dependence(windows, are_margins=True, false_alarm=_ADVICE_FALSE_ALARM)
        if dependence or _worst_step_of_runs(windows, len(values), _ADVICE_FALSE_ALARM):
            return [2 * size]
    return []


def _cycle(windows: Array, runs: int, false_alarm: float) -> cycles.Cycle | None:
    level = _SHARE_OF_EACH_TEST * false_alarm
    ranks = serial.ranks_of(windows.T).T
    for series in (ranks, np.abs(ranks), (windows > 0).astype(float)):  # Level, spread and violations
        cycle = cycles.spectral_line(series, level)
        if cycle:
            return cycle
    places = np.tile(np.arange(len(windows) // runs), runs)
    for events in _events(windows):
        cycle = cycles.recurring_peak(events, places, level)
        if cycle:
            return cycle
    return None


def _worst_step_of_runs(windows: Array, runs: int, false_alarm: float) -> str:
    """Evidence that some step is worse than the others in all runs, as a start-up is; or ""."""
    if runs == 1:
        return ""
    in_each_run = len(windows) // runs
    upper_half = Events.where("margins above the median", largest(windows, 0.5))
    for events in (*_events(windows), upper_half):
        peak = highest_peak(events, events.samples % in_each_run, np.full(in_each_run, runs))
        if peak.surprise >= -math.log(_SHARE_OF_EACH_TEST * false_alarm):
            step = peak.phase * windows.shape[1] + peak.column + 1
            return (
                f"{peak.rate:.1%} of the runs have {events.name} at their step number {step:,}, against "
                f"{peak.overall:.1%} at the steps that it would be averaged with"
            )
    return ""


def _events(windows: Array) -> tuple[Events, Events]:
    return Events.where("violations", windows > 0), Events.where("high margins", largest(windows, _TAIL))
