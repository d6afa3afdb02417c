"""Finds the rows of a log that the fit has had. A controller does well on those, so they are no evidence."""

from dataclasses import dataclass

import numpy as np
import scipy

from drmpc._shared.types import Array, Mask
from drmpc.fitting.process.process import Filtered
from drmpc.fitting.replay import Run
from drmpc.fitting.sources.source import Reading, Source
from drmpc.risk.statistics.serial import ranks_of

# Two white series agree this well over so many rows at one shift in a million. The same rows agree less than fully
# where one log has begun, since its running averages start at rest.
_SAME_ROWS = 0.95
_LEAST_ROWS = 12
_ROUND_OFF = 1e-9  # Of a Fourier transform, as a share of the largest sum


@dataclass(frozen=True, eq=False)
class FittedRows:
    """What is kept of the fitted log to know it again.

    Attributes:
        is_used: The rows that gave a value of a disturbance, held out or not.
        innovations: Those of the first disturbance at every row, with NaN in the gaps.
    """

    is_used: Mask
    innovations: Array

    @classmethod
    def of(cls, source: Source, reading: Reading, filtered: Filtered) -> "FittedRows":
        is_used = np.asarray(np.isfinite(list(reading.values.values())).any(axis=0))
        if source.needs_states:  # A step's value comes from the readings at its end too.
            is_used[1:] |= is_used[:-1]
        return cls(is_used, _first_innovations(filtered))

    def within(self, run: Run) -> Mask:
        """Which rows of another log they are: by its times, or without any, by its values."""
        first = round(run.series.clock[0]) if run.is_timed else self._shift(_first_innovations(run.filtered))
        if first is None:
            return np.zeros(run.table.length, bool)
        return np.isin(first + np.arange(run.table.length), np.flatnonzero(self.is_used))

    def _shift(self, innovations: Array) -> int | None:
        """The fitted row at which another log begins, if at some shift their innovations are the same."""
        fitted = _scores(self.innovations)
        other = _scores(innovations)
        has_fitted = np.isfinite(self.innovations).astype(float)
        has_other = np.isfinite(innovations).astype(float)
        agreement = _by_shift(fitted, other)
        sizes = _by_shift(fitted**2, has_other) * _by_shift(has_fitted, other**2)
        is_long = _by_shift(has_fitted, has_other).round() >= _LEAST_ROWS
        is_same = (
            is_long & (sizes > _ROUND_OFF * sizes.max()) & (agreement > _SAME_ROWS * np.sqrt(np.abs(sizes)))
        )
        if not is_same.any():
            return None
        return int(np.where(is_same, agreement, 0.0).argmax()) - (len(other) - 1)


def _first_innovations(filtered: Filtered) -> Array:
    return next(iter(filtered.innovations.values()))


def _scores(values: Array) -> Array:
    """Ranks around 0, so that no outlier decides, and 0 in the gaps."""
    scores = np.zeros(len(values))
    is_seen = np.isfinite(values)
    if is_seen.any():
        scores[is_seen] = ranks_of(values[None, is_seen])[0]
    return scores


def _by_shift(first: Array, second: Array) -> Array:
    """Σ first[k + shift] × second[k], for every shift from 1 − len(second) on."""
    return scipy.signal.correlate(first, second, method="fft")
