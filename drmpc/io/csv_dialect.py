"""How text tables spell their separators, headers, names and numbers."""

import csv
import re
from collections import Counter
from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

if TYPE_CHECKING:
    import pandas as pd

_SEPARATORS = ("\t", ";", ",", "|")  # On a tie the earlier wins: a comma may be a decimal mark.
NUMBER = re.compile(r"[-+]?[\d.,]*\d[.,]?([eE][-+]?\d+)?")
EITHER = re.compile(r"[-+]?[1-9]\d{0,2}[.,]\d{3}")  # 1,234 is a fraction or a thousand.
# A number with a decimal mark. Its digits may be grouped by the other mark.
FRACTION = re.compile(r"[-+]?(?:0?|[1-9]\d*|\d{1,3}(?:([.,])\d{3})+)(?!\1)(?P<mark>[.,])\d+(?:[eE][-+]?\d+)?")
_LONGEST_CELL = 10_000


class Header(NamedTuple):
    """The header that a table has if one separator is assumed.

    Attributes:
        separator: That separator.
        line: The number of the header's last line.
        names: Its cells.
        known: How many of them were expected.
        regular_rows: How many rows under it have its width. Negative if the separator cuts through numbers.
    """

    separator: str
    line: int
    names: list[str]
    known: int
    regular_rows: int

    def fit(self) -> tuple[int, int]:
        return self.known, self.regular_rows


def folded(name: str) -> str:
    """A name without its letter case and with one kind of gap."""
    return re.sub(r"[\s_]+", "_", name.strip().casefold())


def matches(name: str, names: Sequence[str]) -> list[int]:
    """Where `name` stands among `names`. An exact spelling wins, since T and t can both be columns."""
    exact = [index for index, other in enumerate(names) if other == name]
    return exact or [index for index, other in enumerate(names) if folded(other) == folded(name)]


def find_header(lines: list[str], wanted: set[str]) -> Header:
    """The header under the separator that fits best. `wanted` are folded names that it may have."""
    marked = max((_header(lines, separator, wanted) for separator in _SEPARATORS), key=Header.fit)
    spaced = _header(lines, " ", wanted)
    # Names and dates have spaces too, so those separate only where nothing else gives a table.
    if marked.regular_rows > 0 and marked.line <= spaced.line:
        return marked
    return max(marked, spaced, key=Header.fit)


def _header(lines: list[str], separator: str, wanted: set[str]) -> Header:
    rows, full_widths = _rows(lines, separator)
    if not rows:
        return Header(separator, line=0, names=[], known=0, regular_rows=0)
    # The body is the longest run of rows with one width; on a tie the later, since titles come first.
    body_width = Counter(len(cells) for cells in reversed(rows.values())).most_common(1)[0][0]
    known = {line: len(wanted & {folded(cell) for cell in cells}) for line, cells in rows.items()}
    line = max(rows, key=lambda line: (known[line], len(rows[line]) >= body_width))
    names = rows[line]

    regular_rows = 0
    if line > min(rows) and all(NUMBER.fullmatch(name) for name in names):
        regular_rows = -1  # One column with decimal commas, cut at those commas.
    elif len(names) > 1:
        regular_rows = sum(len(names) in (len(rows[at]), full_widths[at]) for at in rows if at > line)
    return Header(separator, line, names, known[line], regular_rows)


def _rows(lines: list[str], separator: str) -> tuple[dict[int, list[str]], dict[int, int]]:
    """By line number: the cells up to the last that is not empty, and the number of all cells."""
    # In a wide table the wrong separator makes one cell of a line, which is more than the csv module takes.
    lines = [line if separator in line else line[:_LONGEST_CELL] for line in lines]
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=True)
    rows = {}
    full_widths = {}
    for row in reader:
        cells = [cell.strip() for cell in row]
        full_widths[reader.line_num] = len(cells)
        while cells and not cells[-1]:
            cells.pop()
        if cells:
            rows[reader.line_num] = cells
    return rows, full_widths


def parse_numbers(cells: "pd.Series", decimal: str) -> "pd.Series":
    """Numbers with padding, a typeset minus or grouped digits. Anything else becomes NaN."""
    other_mark = "," if decimal == "." else "."
    group = rf"[{other_mark}'’\s]"
    mark = re.escape(decimal)
    valid = re.compile(rf"[-+]?(?=.*\d)(\d*|[1-9]\d{{0,2}}({group}\d{{3}})+)({mark}\d*)?([eE][-+]?\d+)?")

    def parse(cell: object) -> float:
        text = str(cell).strip().replace("−", "-")
        lacks_mantissa = text.lstrip("+-" + decimal)[:1] in "eE"
        if lacks_mantissa or not valid.fullmatch(text):
            return np.nan
        return float(re.sub(group, "", text).replace(decimal, "."))

    return cells.map(parse).astype(float)
