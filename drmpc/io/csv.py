"""The one reader of text tables, as loggers and spreadsheets save them."""

import csv
import re
import warnings
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from itertools import islice
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from drmpc._shared.checks import unknown_name
from drmpc.io.csv_dialect import EITHER, FRACTION, NUMBER, find_header, folded, matches, parse_numbers

if TYPE_CHECKING:
    import pandas as pd

MAX_BYTES = 2_000_000_000
_HEAD_LINES = 200
_CHUNK_CELLS = 500_000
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
    """The `columns` of a CSV file as finite floats and its `labels` as text, indexed by line number.

    The separator, the decimal mark and a title above the header are recognised, empty rows are skipped, and
    names match in any letter case. `columns` defaults to all that are not `labels`. A cell that is missing or
    no number is an error that names its line. `decimal` settles files in which 1,234 could mean either.
    With `blanks`, a cell that is empty or holds NaN, NA, null or inf is NaN instead.
    """
    if isinstance(columns, str) or isinstance(labels, str):
        raise TypeError("columns and labels must be lists of names, not one string")
    table = TextTable(path, [*(columns or ()), *labels], decimal=decimal, encoding=encoding)
    if columns is None:
        taken = {table.position(label) for label in labels}
        columns = [name for index, name in enumerate(table.names) if name and index not in taken]
    return table.read(columns, labels, blanks=blanks)


class TextTable:
    """A file whose header has been found. `expected` names help to tell the header from a title."""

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
        self.path, self.decimal, self.encoding = Path(path), decimal, encoding
        check_size(self.path)
        with self._explained(), self.path.open(encoding=encoding) as file:
            lines = list(islice(file, _HEAD_LINES))
            found = find_header(lines, {folded(name) for name in expected})
        self.separator, self._header_line, self.names = found
        if not self.names:
            raise ValueError(f"{self.path} is empty")
        if all(NUMBER.fullmatch(name) for name in self.names):
            raise ValueError(f"{self.path} has no header: add a first row that names the columns")
        self._exact: dict[str, list[int]] = {}
        for index, name in enumerate(self.names):
            self._exact.setdefault(name, []).append(index)

    def position(self, name: str) -> int:
        """The index of the one column with this name."""
        found = self._exact.get(name) or matches(name, self.names)
        if len(found) > 1:
            raise ValueError(f"{self.path}: {len(found)} columns are named {name!r}; rename all but one")
        if not found:
            problem = unknown_name(name, [name for name in self.names if name][:30])
            raise ValueError(f"{self.path}, header on line {self._header_line}: {problem}")
        return found[0]

    def is_text(self, name: str) -> bool:
        """Whether the column starts with something other than a number."""
        with self._explained():
            cells = next(self._chunks(dtype=object, nrows=_HEAD_LINES))[self.position(name)].dropna()
        return len(cells) > 0 and not NUMBER.fullmatch(cells.iloc[0].strip())

    def read(
        self, columns: Sequence[str], labels: Sequence[str] = (), *, blanks: bool = False
    ) -> "pd.DataFrame":
        """See `read_table`."""
        import pandas as pd

        places = {name: self.position(name) for name in (*labels, *columns)}
        parts, last = [], None
        with self._explained():
            decimal = self.decimal or self._decimal_mark([places[name] for name in columns])
            text = {places[label]: object for label in labels}
            for chunk in self._chunks(dtype=text, decimal=decimal):
                part = {name: self._labels(name, chunk[places[name]]) for name in labels}
                numbers = self._numbers(chunk[[places[name] for name in columns]], columns, decimal, blanks)
                parts.append(pd.concat([pd.DataFrame(part, index=chunk.index), numbers], axis=1))
                last = chunk.iloc[-1] if len(chunk) else last
        if last is None:
            raise ValueError(f"{self.path} has no rows under its header")
        if folded(str(last[0])).rstrip(":") in ("total", "totals", "sum", "mean", "average"):
            raise self._refusal(last.name, f"{last[0]!r} looks like a summary, not a record; delete that row")
        table = pd.concat(parts).rename_axis("line")
        if len(self.names) > 1:
            return table
        if len(jumps := np.flatnonzero(np.diff(table.index) > 1)) and not blanks:
            raise self._refusal(table.index[jumps[0]] + 1, "an empty row in one column is a missing value")
        return table.reindex(range(table.index[0], table.index[-1] + 1))

    def _chunks(self, **options: Any) -> Iterator["pd.DataFrame"]:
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
                if (line := chunk[width].first_valid_index()) is not None:
                    raise self._refusal(line, self._too_wide)
                yield chunk.dropna(how="all")

    def _decimal_mark(self, places: list[int]) -> str:
        """The mark of the first numbers that can be read in one way only."""
        doubt = None
        for chunk in self._chunks(dtype=object):
            for place in dict.fromkeys([*places, *chunk]):
                for line, cell in chunk[place].dropna().drop_duplicates().items():
                    cell = re.sub(r"[\s'’−]", "", cell)
                    if EITHER.fullmatch(cell) and not (self.separator == "," and "." in cell):
                        doubt = doubt or ((line, cell) if place in places else None)
                    elif fraction := FRACTION.fullmatch(cell):
                        return fraction[2]
        if doubt:
            raise self._refusal(
                doubt[0], f"{doubt[1]!r} could be a fraction or a thousand; set decimal to '.' or ','"
            )
        return "."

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
        for column in np.flatnonzero(wrong.any(axis=0)) if blanks else ():
            at = wrong[:, column].copy()
            wrong[at, column] = [
                str(cell).strip().casefold() not in _BLANKS for cell in cells.iloc[at, column]
            ]
        if not wrong.any():
            return pd.DataFrame(values, cells.index, list(names))
        row, column = np.argwhere(wrong)[0]
        line, name, cell = cells.index[row], names[column], cells.iloc[row, column]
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
            if place := re.search(r"fields in line (\d+)", str(error)):
                raise self._refusal(int(place[1]) + self._header_line, self._too_wide) from None
            if isinstance(error, ParserWarning):
                raise ValueError(f"{self.path}: a row has {self._too_wide}") from None
            raise ValueError(f"{self.path} is no CSV table: {str(error).strip()}") from None


def check_size(path: Path) -> None:
    """Refuse a file that is missing or past the size limit."""
    if not path.is_file():
        raise FileNotFoundError(
            f"{path} is a folder, not a file" if path.is_dir() else f"no such file: {path}"
        )
    if path.stat().st_size > MAX_BYTES:
        raise ValueError(f"{path} has {path.stat().st_size:,} bytes; files are limited to {MAX_BYTES:,}")
