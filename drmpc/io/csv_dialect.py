"""How text tables spell their separators, headers, names and numbers."""

import csv
import re
from collections import Counter
from collections.abc import Sequence
from operator import itemgetter
from typing import TYPE_CHECKING, Any

import numpy as np

if TYPE_CHECKING:
    import pandas as pd

_SEPARATORS = ("\t", ";", ",", "|", " ")  # On a tie the earlier wins: a comma may be a decimal mark.
NUMBER = re.compile(r"[-+]?[\d.,]*\d[.,]?([eE][-+]?\d+)?")
EITHER = re.compile(r"[-+]?[1-9]\d{0,2}[.,]\d{3}")  # 1,234 is a fraction or a thousand.
FRACTION = re.compile(r"[-+]?(?:0?|[1-9]\d*|\d{1,3}(?:([.,])\d{3})+)(?!\1)([.,])\d+(?:[eE][-+]?\d+)?")
_LONGEST_CELL = 10_000


def folded(name: str) -> str:
    """A name without its letter case and with one kind of gap."""
    return re.sub(r"[\s_]+", "_", name.strip().casefold())


def matches(name: str, names: Sequence[str]) -> list[int]:
    """Where `name` stands among `names`. An exact spelling wins, since T and t can both be columns."""
    exact = [index for index, other in enumerate(names) if other == name]
    return exact or [index for index, other in enumerate(names) if folded(other) == folded(name)]


def find_header(lines: list[str], wanted: set[str]) -> tuple[str, int, list[str]]:
    """The separator, the header's last line, and its names. `wanted` are folded names that it may have."""
    *marked, spaced = (_fit(lines, separator, wanted) for separator in _SEPARATORS)
    best = max(marked, key=itemgetter(0))
    # Names and dates have spaces too, so those separate only where nothing else gives a table.
    is_table = best[0][1] > 0 and best[2] <= spaced[2]
    return (best if is_table else max(best, spaced, key=itemgetter(0)))[1:]


def _fit(lines: list[str], separator: str, wanted: set[str]) -> tuple[tuple[int, ...], str, int, list[str]]:
    """How well this separator fits, the separator, the header's last line, and its names."""
    # In a wide table the wrong separator makes one cell of a line, which is more than the csv module takes.
    lines = [line if separator in line else line[:_LONGEST_CELL] for line in lines]
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=True)
    rows, padded = {}, {}
    for cells in reader:
        cells = [cell.strip() for cell in cells]
        padded[reader.line_num] = len(cells)
        while cells and not cells[-1]:
            cells.pop()
        if cells:
            rows[reader.line_num] = cells
    if not rows:
        return (0, 0), separator, 0, []
    # The body is the longest run of rows with one width; on a tie the later, since titles come first.
    width = Counter(len(cells) for cells in reversed(rows.values())).most_common(1)[0][0]

    def rank(line: int) -> tuple[int, bool]:
        names = {folded(cell) for cell in rows[line]}
        return len(wanted & names), len(rows[line]) >= width

    line = max(rows, key=rank)
    regular = sum(1 < len(rows[line]) in (len(rows[at]), padded[at]) for at in rows if at > line)
    if line > min(rows) and all(NUMBER.fullmatch(cell) for cell in rows[line]):
        regular = -1  # One column with decimal commas, cut at those commas.
    return (rank(line)[0], regular), separator, line, rows[line]


def parse_numbers(cells: "pd.Series", decimal: str) -> "pd.Series":
    """Numbers with padding, a typeset minus or grouped digits. Anything else becomes NaN."""
    group = f"[{',' if decimal == '.' else '.'}'’\\s]"
    mark = re.escape(decimal)
    valid = re.compile(rf"[-+]?(?=.*\d)(\d*|[1-9]\d{{0,2}}({group}\d{{3}})+)({mark}\d*)?([eE][-+]?\d+)?")

    def parse(cell: Any) -> float:
        text = str(cell).strip().replace("−", "-")
        if not valid.fullmatch(text) or text.lstrip("+-" + decimal)[:1] in "eE":
            return np.nan
        return float(re.sub(group, "", text).replace(decimal, "."))

    return cells.map(parse).astype(float)
