"""`read_table` and `TextTable`: the columns of a text table, row by row as they stand in the file."""

from collections.abc import Iterable, Sequence
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from drmpc._shared.frozen import Frozen
from drmpc.io.delimited import open_text
from drmpc.io.spelling import BLANKS, NUMBER
from drmpc.io.table import Cells

if TYPE_CHECKING:
    import pandas as pd


def read_table(
    path: str | PathLike[str],
    columns: Sequence[str] | None = None,
    *,
    labels: Sequence[str] = (),
    blanks: bool = False,
    decimal: str | None = None,
    encoding: str = "utf-8-sig",
) -> "pd.DataFrame":
    """Columns of a CSV file, as a logger or a spreadsheet saved it.

    The separator, the decimal mark, a title and a row of units are recognised, empty rows are skipped, and
    names match in any letter case. For a series in time, use `read_log`.

    Args:
        path: The file.
        columns: The names to read as finite floats; by default all that are not `labels`.
        labels: The names to read as text.
        blanks: Whether a cell of `columns` that is empty or holds NaN, NA, null or inf is NaN, and no error.
        decimal: The decimal mark, "." or ",", for files in which 1,234 could mean either.
        encoding: That of the file, such as "cp1252" or "utf-16".

    Returns:
        The labels and then the columns, indexed by line number.

    Raises:
        FileNotFoundError: If there is no such file.
        TypeError: If `columns` or `labels` is one string.
        ValueError: If the file is no table or lacks a name, or a cell is missing or no number. The error
            names the line.

    Example:
        >>> import pathlib, tempfile
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     path = pathlib.Path(folder, "log.csv")
        ...     _ = path.write_text("Batch;Level\\nA;0,5\\nB;0,75\\n")
        ...     dr.read_table(path, ["level"], labels=["batch"])["level"].tolist()
        [0.5, 0.75]
    """
    if isinstance(columns, str) or isinstance(labels, str):
        raise TypeError("columns and labels must be lists of names, not one string")
    table = TextTable(path, [*(columns or ()), *labels], decimal=decimal, encoding=encoding)
    if columns is None:
        taken = {table.position(label) for label in labels}
        columns = [name for index, name in enumerate(table.names) if name and index not in taken]
    return table.read(columns, labels, blanks=blanks)


class TextTable(Frozen):
    """A CSV file whose header has been found, so that its names can be seen before its columns are read.

    Args:
        path: The file.
        expected: Names that it may have. They help to tell the header from a title.
        decimal: The decimal mark, "." or ",", for files in which 1,234 could mean either.
        encoding: That of the file, such as "cp1252" or "utf-16".

    Attributes:
        path: The file.
        names: The names in the header, in order.
        separator: The character between cells. A space stands for any white space.
        decimal: The decimal mark that was given, if any.
        encoding: That of the file.

    Raises:
        FileNotFoundError: If there is no such file.
        ValueError: If the file is too large, is empty, has no header or is not in this encoding.
    """

    def __init__(
        self,
        path: str | PathLike[str],
        expected: Iterable[str] = (),
        *,
        decimal: str | None = None,
        encoding: str = "utf-8-sig",
    ) -> None:
        self.path = Path(path)
        self.decimal = decimal
        self.encoding = encoding
        self._table = open_text(self.path, expected, decimal, encoding)
        self.separator = self._table.header.separator
        self.names = list(self._table.names)
        self._freeze()

    def position(self, name: str) -> int:
        """The index of a column.

        Args:
            name: Its name, in any letter case. An exact spelling wins.

        Raises:
            ValueError: If no column has this name, or several have.
        """
        return self._table.position(name)

    def is_text(self, name: str) -> bool:
        """Whether a column starts with something other than a number.

        Args:
            name: Its name, in any letter case.

        Raises:
            ValueError: If no column has this name, or several have.
        """
        cells = self._table.head(self.position(name))
        return len(cells) > 0 and not NUMBER.fullmatch(cells[0])

    def read(
        self, columns: Sequence[str], labels: Sequence[str] = (), *, blanks: bool = False
    ) -> "pd.DataFrame":
        """Some of the columns.

        Args:
            columns: The names to read as finite floats.
            labels: The names to read as text.
            blanks: Whether a cell of `columns` that is empty or holds NaN, NA, null or inf is NaN, and no error.

        Returns:
            The labels and then the columns, indexed by line number.

        Raises:
            ValueError: If a name is unknown, or a cell is missing or no number. The error names the line.
        """
        import pandas as pd

        label_places = {name: self.position(name) for name in labels}
        number_places = {name: self.position(name) for name in columns}
        cells = self._table.read(list(number_places.values()), list(label_places.values()))
        data = {name: self._labels(name, place, cells) for name, place in label_places.items()}
        data |= {name: self._numbers(name, place, cells, blanks) for name, place in number_places.items()}
        return pd.DataFrame(data, pd.Index(cells.lines, name="line"))

    def _labels(self, name: str, place: int, cells: Cells) -> np.ndarray:
        labels = cells.labels[place]
        if labels.isna().any():
            raise self._table.refusal(cells.lines[labels.isna().argmax()], f"{name!r} has no value")
        return labels.to_numpy()

    def _numbers(self, name: str, place: int, cells: Cells, blanks: bool) -> np.ndarray:
        values = cells.numbers[place]
        words = cells.words.get(place, {})
        for row in np.flatnonzero(~np.isfinite(values)):
            cell = words.get(row, "" if np.isnan(values[row]) else str(values[row]))
            if blanks and cell.casefold() in BLANKS:
                continue
            if cell:
                problem = (
                    f"{name!r} holds {cell!r}, which is no finite number with decimal mark {cells.decimal!r}"
                )
            elif len(self.names) == 1:
                problem = "an empty row in one column is a missing value"
            else:
                problem = f"{name!r} has no value. Set blanks to read it as NaN"
            raise self._table.refusal(cells.lines[row], problem)
        return np.where(np.isfinite(values), values, np.nan)
