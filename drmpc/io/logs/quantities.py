"""The values of a table's quantities, with NaN for each cell that holds no reading."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np

from drmpc._shared.types import Array, Indices, Mask
from drmpc.io.logs.flags import Flag, judge
from drmpc.io.logs.gaps import Gaps
from drmpc.io.logs.options import Options
from drmpc.io.spelling import SWITCHES, lacks_value
from drmpc.io.table import Cells, Table

if TYPE_CHECKING:
    import pandas as pd


class QuantityReader:
    """Judges the cells of a table by their content and by its quality columns.

    Attributes:
        gaps: The cells that have become gaps so far.
        bad_rows: For each of the `flags` that does tell quality, the rows that it marks.
    """

    def __init__(self, table: Table, cells: Cells, flags: Sequence[Flag], options: Options) -> None:
        self._table = table
        self._cells = cells
        self._sentinels = options.sentinels
        self.gaps = Gaps(table.row_word)
        verdicts = {flag: judge(table, flag, cells.labels[flag.place], options.good) for flag in flags}
        self.bad_rows = {flag: is_bad for flag, is_bad in verdicts.items() if is_bad is not None}
        if options.good is not None and not self.bad_rows and not table.is_clean:
            raise ValueError(
                f"{table.label} has no quality column, such as 'T_quality', for good to apply to"
            )

    def holds_text(self, place: int, rows: Indices) -> bool:
        """Whether these rows have words of their own and no number, as those of a batch's name do."""
        if place not in self._cells.words or not np.isnan(self._cells.numbers[place][rows]).all():
            return False
        words = self._words(place, rows).str.lower().unique()
        return not any(word in SWITCHES for word in words) and not all(map(lacks_value, words))

    def _words(self, place: int, rows: Indices) -> "pd.Series":
        """Indexed by their place among `rows`."""
        words = self._cells.words[place]
        words = words[words.index.isin(rows)]
        return words.set_axis(np.searchsorted(rows, words.index))

    def read(self, name: str, place: int, rows: Indices) -> Array:
        """The column at `place`, in these rows."""
        values = self._cells.numbers[place][rows]
        lines = self._cells.lines[rows]
        is_noted = self._read_words(name, place, rows, values)
        if not self._table.is_clean:
            self.gaps.add("Empty cells", ~np.isfinite(values) & ~is_noted, lines, f"{name!r} has no value")
        values[np.isinf(values)] = np.nan
        for flag, is_bad in self.bad_rows.items():
            if flag.subject in (None, place):
                is_gap = is_bad[rows] & ~np.isnan(values)
                code = self._cells.labels[flag.place].iloc[rows[is_gap.argmax()]]
                fact = f"{self._table.names[flag.place]!r} of {name!r} is {str(code)!r}"
                self.gaps.add("Readings of bad quality", is_gap, lines, fact)
                values[is_gap] = np.nan
        if self._table.is_clean and self._sentinels is None:
            return values
        return self.gaps.without_sentinels(name, values, lines, self._sentinels)

    def _read_words(self, name: str, place: int, rows: Indices, values: Array) -> Mask:
        """Writes on and off as 1 and 0 into `values` that have no numbers. Returns where other words stand."""
        is_word = np.zeros(len(rows), bool)
        if place not in self._cells.words:
            return is_word
        words = self._words(place, rows)
        if np.isnan(values).all():
            values[words.index] = words.str.lower().map(SWITCHES).to_numpy(float)
        is_text = self.holds_text(place, rows)
        lines = self._cells.lines[rows]
        for row, word in words.drop_duplicates().items():
            # "12 kg" and "(12.5)" are readings. As gaps they would bend the figures.
            if not lacks_value(word) and (is_text or any(map(str.isdigit, word))):
                problem = (
                    f"{name!r} holds {word!r}, which is no number with decimal mark {self._cells.decimal!r}"
                )
                raise self._table.refusal(lines[row], problem)
        is_word[words.index] = np.isnan(values[words.index])
        self.gaps.add("Words", is_word, lines, f"{name!r} holds {words.get(is_word.argmax())!r}")
        return is_word
