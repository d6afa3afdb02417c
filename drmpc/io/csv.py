"""The one reader of text tables, as loggers and spreadsheets save them."""

import csv
import re
import warnings
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from itertools import islice
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from drmpc._shared.checks import unknown_name
from drmpc._shared.frozen import Frozen
from drmpc.io.csv_dialect import EITHER, FRACTION, NUMBER, find_header, folded, matches, parse_numbers

if TYPE_CHECKING:
    import pandas as pd

MAX_BYTES = 2_000_000_000
NAMES_SHOWN = 30  # In an error. A wide table can have thousands.
_HEAD_LINES = 200  # The header is looked for in these.
_CHUNK_CELLS = 500_000  # Bounds the memory of columns that are not asked for.
_SUMMARIES = {"total", "totals", "sum", "mean", "average"}
_PADDING = re.compile(r"[\s'’−]")  # What says nothing about the decimal mark.
_BLANKS = {"", "-", "nan", "na", "n/a", "#n/a", "null", "none", "inf", "-inf"}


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

    The separator, the decimal mark and a title above the header are recognised, empty rows are skipped, and
    names match in any letter case.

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
        if decimal not in (None, ".", ","):
            raise ValueError(f"decimal must be '.' or ',', got {decimal!r}")
        self.path = Path(path)
        self.decimal = decimal
        self.encoding = encoding
        check_size(self.path)
        with self._explained(), self.path.open(encoding=encoding) as file:
            lines = list(islice(file, _HEAD_LINES))
            header = find_header(lines, {folded(name) for name in expected})
        self.separator = header.separator
        self.names = header.names
        self._header_line = header.line
        if not self.names:
            raise ValueError(f"{self.path} is empty")
        if all(NUMBER.fullmatch(name) for name in self.names):
            raise ValueError(f"{self.path} has no header: add a first row that names the columns")
        self._exact: dict[str, list[int]] = {}
        for index, name in enumerate(self.names):
            self._exact.setdefault(name, []).append(index)
        self._freeze()

    def position(self, name: str) -> int:
        """The index of a column.

        Args:
            name: Its name, in any letter case. An exact spelling wins.

        Raises:
            ValueError: If no column has this name, or several have.
        """
        found = self._exact.get(name) or matches(name, self.names)
        if len(found) > 1:
            raise ValueError(f"{self.path}: {len(found)} columns are named {name!r}; rename all but one")
        if not found:
            problem = unknown_name(name, [name for name in self.names if name][:NAMES_SHOWN])
            raise ValueError(f"{self.path}, header on line {self._header_line}: {problem}")
        return found[0]

    def is_text(self, name: str) -> bool:
        """Whether a column starts with something other than a number.

        Args:
            name: Its name, in any letter case.

        Raises:
            ValueError: If no column has this name, or several have.
        """
        with self._explained():
            cells = next(self._chunks(dtype=object, nrows=_HEAD_LINES))[self.position(name)].dropna()
        return len(cells) > 0 and not NUMBER.fullmatch(cells.iloc[0].strip())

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
        number_places = [self.position(name) for name in columns]
        parts = []
        last_row = None
        with self._explained():
            decimal = self.decimal or self._decimal_mark(number_places)
            for chunk in self._chunks(dtype=dict.fromkeys(label_places.values(), object), decimal=decimal):
                texts = {name: self._labels(name, chunk[place]) for name, place in label_places.items()}
                numbers = self._numbers(chunk[number_places], columns, decimal, blanks)
                parts.append(pd.concat([pd.DataFrame(texts, index=chunk.index), numbers], axis=1))
                if len(chunk):
                    last_row = chunk.iloc[-1]
        if last_row is None:
            raise ValueError(f"{self.path} has no rows under its header")
        if folded(str(last_row[0])).rstrip(":") in _SUMMARIES:
            problem = f"{last_row[0]!r} looks like a summary, not a record; delete that row"
            raise self._refusal(last_row.name, problem)
        table = pd.concat(parts).rename_axis("line")
        return table if len(self.names) > 1 else self._with_empty_rows(table, blanks)

    def _with_empty_rows(self, table: "pd.DataFrame", blanks: bool) -> "pd.DataFrame":
        """In a table of one column, an empty row is an empty cell."""
        jumps = np.flatnonzero(np.diff(table.index) > 1)
        if len(jumps) and not blanks:
            raise self._refusal(table.index[jumps[0]] + 1, "an empty row in one column is a missing value")
        return table.reindex(range(table.index[0], table.index[-1] + 1))

    def _chunks(self, **options: object) -> Iterator["pd.DataFrame"]:
        """The rows that are not empty, with columns by position."""
        import pandas as pd

        width = len(self.names)
        with self.path.open(encoding=self.encoding) as file:
            for _ in range(self._header_line):
                file.readline()
            for chunk in pd.read_csv(
                file,
                sep=r"\s+" if self.separator == " " else self.separator,
                names=range(width + 1),  # The spare column catches cells that have slipped to the right.
                index_col=False,
                skip_blank_lines=False,
                skipinitialspace=True,
                keep_default_na=False,
                na_values=[""],
                engine="c",
                low_memory=False,
                chunksize=max(1, _CHUNK_CELLS // width),
                **options,
            ):
                chunk.index += self._header_line + 1
                line = chunk[width].first_valid_index()
                if line is not None:
                    raise self._refusal(line, self._too_wide)
                yield chunk.dropna(how="all")

    def _decimal_mark(self, places: list[int]) -> str:
        """The mark of the first numbers that can be read in one way only."""
        doubt = None
        for place, line, cell in self._distinct_cells(first=places):
            # Where commas separate cells, a point does not group digits.
            is_ambiguous = EITHER.fullmatch(cell) and not (self.separator == "," and "." in cell)
            if is_ambiguous:
                if doubt is None and place in places:
                    problem = f"{cell!r} could be a fraction or a thousand; set decimal to '.' or ','"
                    doubt = self._refusal(line, problem)
                continue
            fraction = FRACTION.fullmatch(cell)
            if fraction:
                return fraction["mark"]
        if doubt is not None:
            raise doubt
        return "."

    def _distinct_cells(self, first: list[int]) -> Iterator[tuple[int, int, str]]:
        """The column, the line and the text of cells, with the `first` columns ahead of the others."""
        for chunk in self._chunks(dtype=object):
            for place in dict.fromkeys([*first, *chunk]):
                for line, cell in chunk[place].dropna().drop_duplicates().items():
                    yield place, line, _PADDING.sub("", cell)

    def _labels(self, name: str, cells: "pd.Series") -> "pd.Series":
        if cells.isna().any():
            raise self._refusal(cells.isna().idxmax(), f"{name!r} has no value")
        return cells.map({cell: cell.strip() for cell in cells.unique()})

    def _numbers(
        self, cells: "pd.DataFrame", names: Sequence[str], decimal: str, blanks: bool
    ) -> "pd.DataFrame":
        import pandas as pd

        plain = np.array([kind.kind in "fiu" for kind in cells.dtypes], dtype=bool)
        values = np.empty(cells.shape)
        values[:, plain] = cells.iloc[:, plain].to_numpy(float)
        for column in np.flatnonzero(~plain):
            values[:, column] = parse_numbers(cells.iloc[:, column], decimal)
        wrong = ~np.isfinite(values)
        values[wrong] = np.nan
        if blanks:
            for column in np.flatnonzero(wrong.any(axis=0)):
                rows = np.flatnonzero(wrong[:, column])
                wrong[rows, column] = [not _is_blank(cell) for cell in cells.iloc[rows, column]]
        if not wrong.any():
            return pd.DataFrame(values, cells.index, list(names))

        row, column = np.argwhere(wrong)[0]
        line = cells.index[row]
        name = names[column]
        cell = cells.iloc[row, column]
        if pd.isna(cell):
            raise self._refusal(line, f"{name!r} has no value. A gap could hide a violation, so fill it in")
        problem = f"{name!r} holds {str(cell)!r}, which is no finite number with decimal mark {decimal!r}"
        raise self._refusal(line, problem)

    @property
    def _too_wide(self) -> str:
        hint = ". Decimal commas need quotes or another separator" if self.separator == "," else ""
        return f"more cells than the {len(self.names)} of the header{hint}"

    def _refusal(self, line: int, problem: str) -> ValueError:
        return ValueError(f"{self.path}, line {line}: {problem}")

    @contextmanager
    def _explained(self) -> Iterator[None]:
        """Turns the errors of decoding and parsing into ones that name the file and the fix."""
        from pandas.errors import ParserError, ParserWarning

        try:
            with warnings.catch_warnings():
                warnings.simplefilter("error", ParserWarning)
                yield
        except UnicodeError:
            raise ValueError(
                f"{self.path} is not {self.encoding.removesuffix('-sig')} text. Save it as CSV in UTF-8, or "
                "set encoding, such as cp1252 or utf-16"
            ) from None
        except (ParserError, ParserWarning, csv.Error) as error:
            place = re.search(r"fields in line (\d+)", str(error))
            if place:
                raise self._refusal(int(place[1]) + self._header_line, self._too_wide) from None
            if isinstance(error, ParserWarning):
                raise ValueError(f"{self.path}: a row has {self._too_wide}") from None
            raise ValueError(f"{self.path} is no CSV table: {str(error).strip()}") from None


def _is_blank(cell: object) -> bool:
    return str(cell).strip().casefold() in _BLANKS


def check_size(path: Path) -> None:
    """Refuse a file that is missing or past the size limit."""
    if path.is_dir():
        raise FileNotFoundError(f"{path} is a folder, not a file")
    if not path.is_file():
        raise FileNotFoundError(f"no such file: {path}")
    if path.stat().st_size > MAX_BYTES:
        raise ValueError(f"{path} has {path.stat().st_size:,} bytes; files are limited to {MAX_BYTES:,}")
