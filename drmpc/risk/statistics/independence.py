"""Cuts long logs into windows, and tests that windows or runs can pass as independent samples.

The tests work on ranks, so that heavy tails and infinite margins do not sway them.
"""

import math

import numpy as np

from drmpc._shared.types import Array

LEAST_WINDOWS = 20
_WEAK, _STRONG = (
    0.1,
    0.3,
)  # Correlations: the most that windows may have, and the least that runs are refused for
_LEAST_INFLATION, _FALSE_ALARM = 1.5, 1e-5


def windows(margins: Array, lengths: np.ndarray, size: int) -> Array:
    """(window, step). Steps left over at the end of a run are merged into its last window, worst first."""
    parts = []
    for series, length in zip(margins, lengths, strict=True):
        whole = length // size * size
        part = series[:whole].reshape(-1, size).copy()
        np.maximum(part[-1, : length - whole], series[whole:length], out=part[-1, : length - whole])
        parts.append(part)
    return np.concatenate(parts)


def window_dependence(cut: Array) -> str:
    """Evidence that these windows are too short to be independent, or ""."""
    # Here the burden of proof is on the log: a time series is dependent unless it shows otherwise.
    pooled = max(_correlation(_ranks(cut)), _correlation(np.abs(_ranks(cut)) - 0.25))
    if pooled > max(_WEAK, 2.5 / math.sqrt(cut.size)):
        return f"margins one window apart have a correlation of {pooled:.2f}"
    return _drift(cut, "windows")


def run_dependence(margins: Array) -> str:
    """Evidence that these runs are not independent, or ""."""
    found = max(_correlation(series) for series in _summaries(margins))
    if found > max(_STRONG, 4 / math.sqrt(len(margins))):
        return f"neighbouring runs have a correlation of {found:.2f}"
    return _drift(margins, "runs")


def shortest_window(margins: list[Array], lengths: np.ndarray, least: int = 1) -> int | None:
    """A window from `least` up that passes for all these margins, if the log is long enough for one."""
    size = least
    while size <= lengths.min() and (lengths // size).sum() >= LEAST_WINDOWS:
        if not any(window_dependence(windows(one, lengths, size)) for one in margins):
            return size
        size *= 2
    return None


def _drift(samples: Array, what: str) -> str:
    """A correlation too weak to see between neighbours still matters if it lasts: means of batches scatter."""
    from scipy.special import chdtri

    for series in _summaries(samples):
        size = 4
        while series.var() > 0 and (batches := len(series) // size) >= 8:
            means = series[: batches * size].reshape(batches, size).mean(axis=1)
            inflation = size * means.var(ddof=1) / series.var()
            if inflation > max(_LEAST_INFLATION, chdtri(batches - 1, _FALSE_ALARM) / (batches - 1)):
                return f"means of {size} {what} in a row vary {inflation:.1f} times as much as chance allows"
            size *= 4
    return ""


def _summaries(samples: Array) -> list[Array]:
    """The level and the peak of each sample, as (sample, 1) centred ranks."""
    return [_ranks(values[:, None]) for values in (_ranks(samples).mean(axis=1), samples.max(axis=1))]


def _ranks(samples: Array) -> Array:
    """Within each column, from -0.5 to 0.5."""
    import pandas as pd

    return (pd.DataFrame(samples).rank().to_numpy() - 0.5) / len(samples) - 0.5


def _correlation(samples: Array) -> float:
    """Between each row and the next, over all columns."""
    centred = samples - samples.mean(axis=0)
    total = float(np.square(centred).sum())
    return float((centred[1:] * centred[:-1]).sum()) / total if total > 1e-18 else 0.0


def row_dependence(rows: Array) -> str:
    """Evidence that these recorded `rows`, (row, value), are not independent, or "". Sorted rows give none."""
    rises = np.diff(rows[:, 0])
    if (rises >= 0).all() or (rises <= 0).all():
        return ""
    pairs = [(rows[:-1, last], rows[1:, 0]) for last in (0, -1)]
    found = max((np.corrcoef(a, b)[0, 1] for a, b in pairs if np.ptp(a) and np.ptp(b)), key=abs, default=0.0)
    if abs(found) > max(_STRONG, 4 / math.sqrt(len(rows))):
        return f"neighbouring rows have a correlation of {found:.2f}"
    return ""
