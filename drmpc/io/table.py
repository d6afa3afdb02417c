"""What every kind of table offers to its readers."""

import re
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from enum import Enum, auto
from functools import cached_property
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from drmpc._shared.checks import unknown_name
from drmpc._shared.types import Array, Indices
from drmpc.io import spelling
from drmpc.io.limits import check_values
from drmpc.io.names import NAMES_SHOWN, matches

if TYPE_CHECKING:
    import pandas as pd

HEAD_ROWS = 200  # These tell where the header is, and what each column holds.
_PADDING = re.compile(r"[\s'’−]")  # What says nothing about the decimal mark.


class Kind(Enum):
    """What the first cells of a column hold. One without any value counts as numbers."""

    NUMBERS = auto()
    DATES = auto()
    TIMES_OF_DAY = auto()
    DATES_AND_TIMES = auto()
    TEXT = auto()


class Cells(NamedTuple):
    """Some columns of a table, each under its position.

    Attributes:
        lines: What the table calls each row.
        numbers: The columns that were read as numbers. NaN stands for a cell that is empty or no number.
        words: For those of them that have any, the cells that are no numbers, indexed by row.
        labels: The columns that were read as they are.
        decimal: The decimal mark of the numbers.
    """

    lines: Indices
    numbers: dict[int, Array]
    words: dict[int, "pd.Series"]
    labels: dict[int, "pd.Series"]
    decimal: str


class Table(ABC):
    """Columns of one length, whose names are known and whose cells are read on demand.

    Attributes:
        label: What errors call it.
        names: Those of its columns, in order. Some may be empty or occur twice.
        decimal: The decimal mark that the user gave, if any.
        index: The position of the column that a DataFrame had as its index, if any.
        notes: What has been skipped or chosen in reading it.
        is_clean: Whether it is a result of `read_log`, whose cells have been judged.
    """

    row_word = "row"
    commas_separate = False

    def __init__(self, label: str, names: list[str], decimal: str | None, index: int | None) -> None:
        if decimal not in (None, ".", ","):
            raise ValueError(f"decimal must be '.' or ',', got {decimal!r}")
        self.label = label
        self.names = names
        self.decimal = decimal
        self.index = index
        self.notes: list[str] = []
        self.is_clean = False

    @abstractmethod
    def head(self, place: int) -> list[str]:
        """The cells of a column in the first rows that are not empty, as text."""

    @abstractmethod
    def chunks(self, numbers: Sequence[int], labels: Sequence[int], decimal: str) -> Iterator["pd.DataFrame"]:
        """At least these columns, by position. Those of `numbers` may be text still."""

    @abstractmethod
    def texts(self, first: Sequence[int]) -> Iterator[tuple[int, "pd.Series"]]:
        """Cells that may show the decimal mark, with their column, and the `first` columns ahead of others."""

    @cached_property
    def _exact(self) -> dict[str, list[int]]:
        places: dict[str, list[int]] = {}
        for place, name in enumerate(self.names):
            places.setdefault(name, []).append(place)
        return places

    def position(self, name: str) -> int:
        found = self._exact.get(name) or matches(name, self.names)
        if len(found) > 1:
            raise ValueError(f"{self.label}: {len(found)} columns are named {name!r}; rename all but one")
        if not found:
            known = [name for name in self.names if name][:NAMES_SHOWN]
            raise ValueError(f"{self.label}: {unknown_name(name, known)}")
        return found[0]

    def kind(self, place: int) -> Kind:
        cells = [cell for cell in self.head(place) if not spelling.lacks_value(cell)]
        first = next(filter(spelling.is_data, cells), None)
        if first is None:
            is_switch = all(cell.casefold() in spelling.SWITCHES for cell in cells)
            return Kind.NUMBERS if is_switch else Kind.TEXT
        if not spelling.is_time(first):
            return Kind.NUMBERS
        if spelling.TIME_ALONE.fullmatch(first):
            return Kind.TIMES_OF_DAY
        are_dates = all(map(spelling.DATE_ALONE.fullmatch, filter(spelling.is_time, cells)))
        return Kind.DATES if are_dates else Kind.DATES_AND_TIMES

    def refusal(self, line: int, problem: str) -> ValueError:
        return ValueError(f"{self.label}, {self.row_word} {line}: {problem}")

    def read(self, numbers: Sequence[int], labels: Sequence[int] = ()) -> Cells:
        """The columns at these positions."""
        import pandas as pd

        decimal = self.decimal or self._decimal_mark(numbers)
        lines = []
        number_parts: dict[int, list[Array]] = {place: [] for place in numbers}
        word_parts: dict[int, list[pd.Series]] = {}
        label_parts: dict[int, list[pd.Series]] = {place: [] for place in labels}
        rows = 0
        for chunk in self.chunks(list(number_parts), list(label_parts), decimal):
            check_values(self.label, (rows + len(chunk)) * len(number_parts))
            lines.append(chunk.index.to_numpy())
            chunk.index = pd.RangeIndex(rows, rows + len(chunk))
            rows += len(chunk)
            for place, parts in label_parts.items():
                parts.append(_stripped(chunk[place]))
            for place, values, words in _numbers(chunk[list(number_parts)], decimal):
                number_parts[place].append(values)
                if words is not None:
                    word_parts.setdefault(place, []).append(words)
        if not rows:
            raise ValueError(f"{self.label} has no rows under its header")
        return Cells(
            np.concatenate(lines),
            {place: np.concatenate(number_parts.pop(place)) for place in list(number_parts)},
            {place: pd.concat(parts) for place, parts in word_parts.items()},
            {place: pd.concat(parts) for place, parts in label_parts.items()},
            decimal,
        )

    def _decimal_mark(self, places: Sequence[int]) -> str:
        """The mark of the first numbers that can be read in one way only."""
        doubt = None
        for place, cells in self.texts(places) if places else ():
            marked = cells[cells.str.contains("[.,]")].drop_duplicates()
            for line, padded in marked.items():
                cell = _PADDING.sub("", padded)
                # Where commas separate cells, a point does not group digits.
                is_ambiguous = spelling.EITHER.fullmatch(cell) and not (self.commas_separate and "." in cell)
                fraction = spelling.FRACTION.fullmatch(cell)
                if fraction and not is_ambiguous:
                    return fraction["mark"]
                if is_ambiguous and doubt is None and place in places:
                    problem = f"{cell!r} could be a fraction or a thousand; set decimal to '.' or ','"
                    doubt = self.refusal(line, problem)
        if doubt is not None:
            raise doubt
        return "."


def _stripped(cells: "pd.Series") -> "pd.Series":
    return cells.str.strip() if cells.dtype == "str" else cells


def _numbers(chunk: "pd.DataFrame", decimal: str) -> Iterator[tuple[int, Array, "pd.Series | None"]]:
    """Each column's position, its numbers, and its cells that are no numbers."""
    is_plain = np.array([kind.kind in "fiu" for kind in chunk.dtypes], dtype=bool)
    plain = chunk.loc[:, is_plain]  # All at once, since a wide table has thousands.
    for place, values in zip(plain, plain.to_numpy(float, na_value=np.nan).T, strict=True):
        yield place, values.copy(), None
    for place, cells in chunk.loc[:, ~is_plain].items():
        texts = cells.astype("str").str.strip()
        values = spelling.parse_numbers(texts, decimal)
        yield place, values, texts[np.isnan(values) & (texts.str.len() > 0)]
