"""Takes independent samples from a log: its runs, or windows cut from them."""

from collections.abc import Mapping

import numpy as np

from drmpc._shared.types import Array, Indices
from drmpc.risk.statistics.independence import LEAST_SAMPLES, find_dependence

MAX_STEPS = 100_000  # In one sample

# Longer windows are fewer, and in few the test sees little. So advice must pass a stricter one.
_ADVICE_FALSE_ALARM = 0.05
_IF_REUSED = "drop what was copied or exported twice, so that each stretch of operation is logged once"

Margins = Mapping[str, Array]  # (run or window, step) by limit


def runs_as_samples(margins: Margins, lengths: Indices, *, tested: bool, vouched: bool) -> str:
    """Check that each run can be one sample, and return the certificate's note on that.

    Args:
        margins: Those of each run.
        lengths: The steps of each run.
        tested: Whether to test independence, which only a confidence needs.
        vouched: Whether the user says that the runs are independent and their order means nothing.
    """
    if len(lengths) == 1:
        raise _needs_windows(f"one run of {lengths[0]:,} steps is", margins, lengths)
    if lengths.max() > MAX_STEPS:
        raise _needs_windows(f"runs past the limit of {MAX_STEPS:,} steps are", margins, lengths)
    if tested:
        for limit, values in margins.items():
            _check_runs(limit, values, vouched)
    return "Each logged run is one sample."


def windows_as_samples(margins: Margins, lengths: Indices, size: int, *, tested: bool) -> tuple[Margins, str]:
    """The margins of windows of `size` steps, and the certificate's note on them."""
    if size > lengths.min():
        raise ValueError(f"a window of {size:,} steps is longer than a run of {lengths.min():,}")
    total = _window_count(lengths, size)
    if tested and total < LEAST_SAMPLES:
        raise ValueError(
            f"a window of {size:,} steps leaves {total} samples, but {LEAST_SAMPLES} are needed to "
            f"test their independence: {_window_advice(margins, lengths)}"
        )

    windows = {limit: _cut(values, lengths, size) for limit, values in margins.items()}
    note = f"The log is cut into {total:,} windows of {size:,} steps, and steps count from a window's start."
    if tested:
        _check_windows(windows, margins, lengths, size)
        note += " The windows show no dependence, and the confidence assumes that they have none."
    left_over = int((lengths % size).sum())
    if left_over:
        note += f" The {left_over:,} steps left over are merged into the last window, whichever is worse."
    return windows, note


def _needs_windows(subject: str, margins: Margins, lengths: Indices) -> ValueError:
    return ValueError(
        f"{subject} no set of independent samples. If it holds several runs, set run to their column. "
        f"Otherwise cut it into windows: {_window_advice(margins, lengths)}"
    )


def _check_runs(limit: str, margins: Array, vouched: bool) -> None:
    dependence = find_dependence(margins, "run", ordered=not vouched)
    if dependence is None:
        return
    advice = (
        "if the rows are steps, set rows to 'steps'. If the runs are pieces of one series, join them and set "
        "window. Only if they were made independently and sorted afterwards, set independent"
    )
    if dependence.reused:
        advice = _IF_REUSED
    raise ValueError(f"for {limit!r}, {dependence.evidence}, so they are no independent samples: {advice}")


def _check_windows(windows: Margins, margins: Margins, lengths: Indices, size: int) -> None:
    for limit, values in windows.items():
        dependence = find_dependence(values, "window")
        if dependence is None:
            continue
        # Longer windows would not line up with the copies, and so would hide them.
        advice = _IF_REUSED if dependence.reused else _window_advice(margins, lengths, least=2 * size)
        raise ValueError(
            f"for {limit!r}, {dependence.evidence}, so windows of {size:,} steps are no independent samples: "
            f"{advice}"
        )


def _window_advice(margins: Margins, lengths: Indices, least: int = 1) -> str:
    """Names the shortest window, doubling from `least`, that passes for all limits."""
    size = least
    while size <= min(lengths.min(), MAX_STEPS) and _window_count(lengths, size) >= LEAST_SAMPLES:
        findings = (
            find_dependence(_cut(values, lengths, size), false_alarm=_ADVICE_FALSE_ALARM)
            for values in margins.values()
        )
        if not any(findings):
            return f"set window to {size} or more"
        size *= 2
    return "no window is long enough, because the log drifts, has a cycle or is too short for its memory"


def _window_count(lengths: Indices, size: int) -> int:
    return int((lengths // size).sum())


def _cut(margins: Array, lengths: Indices, size: int) -> Array:
    """(window, step). Steps left over at the end of a run are merged into its last window, whichever is worse."""
    parts = []
    for series, length in zip(margins, lengths, strict=True):
        whole = length // size * size
        windows = series[:whole].reshape(-1, size).copy()
        left_over = series[whole:length]
        windows[-1, : len(left_over)] = np.maximum(windows[-1, : len(left_over)], left_over)
        parts.append(windows)
    return np.concatenate(parts)
