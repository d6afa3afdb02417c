"""Finds the separator and the header of a text table."""

import csv
import re
from collections import Counter
from typing import NamedTuple

from drmpc.io.names import folded
from drmpc.io.spelling import NO_VALUE, NUMBER, is_data, lacks_value

_SEPARATORS = ("\t", ";", ",", "|")  # On a tie the earlier wins: a comma may be a decimal mark.
_LONGEST_CELL = 10_000
_COMMENT = re.compile(r"[#%] +|#(?=[^\W\d]\w+[\s,;]|[^\W\d][\s,;])")  # Ahead of a header, as by np.savetxt
_MOST_UNIT_ROWS = 3  # Loggers add a description, a unit and a statistic.

Rows = dict[int, list[str]]  # By line number: the cells up to the last that is not empty


class Header(NamedTuple):
    """The header that a table has if one separator is assumed.

    Attributes:
        separator: That separator.
        line: The number of the header's last line.
        names: Its cells.
        units: The rows of units or descriptions under it.
        known: How many of its names were expected.
        regular_rows: How many rows under it have its width. Negative if the separator cuts through numbers.
    """

    separator: str
    line: int
    names: list[str]
    units: Rows
    known: int
    regular_rows: int

    def fit(self) -> tuple[int, int]:
        return self.known, self.regular_rows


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
        return Header(separator, line=0, names=[], units={}, known=0, regular_rows=0)
    # The body is the longest run of rows with one width; on a tie the later, since titles come first.
    body_width = Counter(len(cells) for cells in reversed(rows.values())).most_common(1)[0][0]
    known = {line: _known(cells, wanted) for line, cells in rows.items()}

    def likeness(line: int) -> tuple[int, bool, bool]:
        return known[line], len(rows[line]) >= body_width, _is_all_names(rows[line])

    line = max(rows, key=likeness)
    names = rows[line]
    regular_rows = 0
    if line > min(rows) and all(NUMBER.fullmatch(name) for name in names):
        regular_rows = -1  # One column with decimal commas, cut at those commas.
    elif len(names) > 1:
        regular_rows = sum(len(names) in (len(rows[at]), full_widths[at]) for at in rows if at > line)
    return Header(separator, line, names, _unit_rows(rows, line), known[line], regular_rows)


def _known(cells: list[str], wanted: set[str]) -> int:
    """A record may hold a wanted name too, such as its tag, but beside a number or a time."""
    count = len(wanted & {folded(cell) for cell in cells})
    return 0 if count and any(map(is_data, cells)) else count


def _is_all_names(cells: list[str]) -> bool:
    """Unlike a row of details, of groups or of gaps. The column of an index may have no name."""
    if is_data(cells[0]) or len(set(cells)) == 1 < len(cells):
        return False
    return not any(is_data(cell) or lacks_value(cell) for cell in cells[1:] or cells)


def _unit_rows(rows: Rows, header_line: int) -> Rows:
    """The rows right under the header that have only words, where later rows have numbers."""
    below = [line for line in rows if line > header_line]
    units = {}
    for index, line in enumerate(below[:_MOST_UNIT_ROWS]):
        cells = rows[line]
        if any(is_data(cell) or NO_VALUE.fullmatch(cell) for cell in cells):
            break
        are_dashes = set(cells) <= {"", "-"}
        worded = [place for place, cell in enumerate(cells) if are_dashes or not lacks_value(cell)]
        later = (rows[other] for other in below[index + 1 :])
        if not any(is_data(row[place]) for row in later for place in worded if place < len(row)):
            break
        units[line] = cells
    return units


def _rows(lines: list[str], separator: str) -> tuple[Rows, dict[int, int]]:
    """The rows, and by line number the count of all their cells."""
    # In a wide table the wrong separator makes one cell of a line, which is more than the csv module takes.
    lines = [line if separator in line else line[:_LONGEST_CELL] for line in lines]
    lines = [_uncommented(line, separator) for line in lines]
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


def _uncommented(line: str, separator: str) -> str:
    """A header in a comment is typed by hand, and so may have another separator than the rows."""
    comment = _COMMENT.match(line)
    if comment is None:
        return line
    text = line[comment.end() :].strip()
    if separator != " " and separator in text:
        return text
    return re.sub(r"[\s,;]+", separator, text)
