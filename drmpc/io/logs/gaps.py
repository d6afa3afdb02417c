"""Sentinels, and the notes on all cells that become gaps."""

from collections.abc import Sequence

import numpy as np

from drmpc._shared.types import Array, Indices, Mask

# What loggers write for no reading: rows of nines, and the ends of the integer types
_SENTINELS = (
    *(-999, -999.25, -999.9, -999.99, -9999, -9999.9, -9999.99, -99999, -999999, -32767, -32768, -(2**31)),
    *(999.9, 9999, 9999.9, 99999, 999999, 32767, 65535, 2**31 - 1, 2**32 - 1),
)
_LEAST_SENTINEL = 999  # In size
_FILL_VALUES = 1e30  # From here on, as 9.9e37 and the largest float32
_APART = 0.25  # A sentinel lies this far outside the readings, as a share of their range,
_FREQUENT = 10  # or is negative and occurs this many times as often as they do.


def are_sentinels(values: Array, given: Sequence[float] | None) -> Mask:
    """Those that are `given`. By default the usual ones, unless they could be readings like the others."""
    if given is not None:
        return _are_among(values, given)
    is_usual = np.abs(values) >= _LEAST_SENTINEL
    if not is_usual.any():
        return is_usual
    large = values[is_usual]
    is_usual[is_usual] = _are_among(large, _SENTINELS) | (
        np.isfinite(large) & (np.abs(large) >= _FILL_VALUES)
    )
    readings = values[np.isfinite(values) & ~is_usual]
    if not is_usual.any() or not len(readings):
        return is_usual
    candidates, counts = np.unique(values[is_usual], return_counts=True)
    outside = np.maximum(readings.min() - candidates, candidates - readings.max())
    is_apart = outside > _APART * np.ptp(readings)
    # A sensor that saturates gives its highest value often, and that is a reading.
    usual_count = np.median(np.unique(readings, return_counts=True)[1])
    is_frequent = (candidates < 0) & (counts >= _FREQUENT * usual_count)
    return np.isin(values, candidates[is_apart | is_frequent])


def _are_among(values: Array, numbers: Sequence[float]) -> Mask:
    """Also as single floats, which many loggers store."""
    return np.isin(values, [*numbers, *np.array(numbers, np.float32)])


class Gaps:
    """Counts the cells that become gaps, for one note on each cause."""

    def __init__(self, row_word: str) -> None:
        self._row_word = row_word
        self._counts: dict[str, int] = {}
        self._examples: dict[str, str] = {}

    def add(self, cause: str, is_gap: Mask, lines: Indices, fact: str) -> None:
        """`lines` names the rows of `is_gap`, and `fact` says what is wrong in the first gap."""
        if is_gap.any():
            row = np.unravel_index(is_gap.argmax(), is_gap.shape)[0]
            self._counts[cause] = self._counts.get(cause, 0) + int(is_gap.sum())
            self._examples.setdefault(cause, f"{self._row_word} {lines[row]}: {fact}")

    def without_sentinels(
        self, name: str, values: Array, lines: Indices, given: Sequence[float] | None
    ) -> Array:
        is_sentinel = are_sentinels(values, given)
        if not is_sentinel.any():
            return values
        advice = ". If that is a reading, set sentinels to an empty list" if given is None else ""
        self.add("Sentinels", is_sentinel, lines, f"{name!r} holds {values[is_sentinel][0]:g}{advice}")
        return np.where(is_sentinel, np.nan, values)

    @property
    def notes(self) -> list[str]:
        return [
            f"{cause} are gaps: {count:,}, such as on {self._examples[cause]}."
            for cause, count in self._counts.items()
        ]
