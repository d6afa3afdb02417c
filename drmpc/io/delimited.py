"""Text tables, as loggers and spreadsheets save them."""

import csv
import io
import re
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from functools import cached_property, partial
from pathlib import Path
from typing import IO, TYPE_CHECKING

import numpy as np

from drmpc._shared.types import Mask
from drmpc.io.csv_dialect import find_header
from drmpc.io.limits import MAX_UNPACKED_TEXT, check_size
from drmpc.io.names import folded
from drmpc.io.spelling import SWITCHES, is_data, lacks_value
from drmpc.io.table import HEAD_ROWS, Kind, Table

if TYPE_CHECKING:
    import pandas as pd

COMPRESSED = {".gz", ".bz2", ".xz", ".zip"}
_HEAD_CHARACTERS = 10_000_000  # Room for a header of 100,000 names and some rows
_CHUNK_CELLS = 500_000  # Bounds the memory of columns that are not asked for.
# Earlier versions of pandas drop digits unless asked not to, and later ones warn if asked.
_EXACT_FLOATS_FROM = (3, 1)
_SUMMARY = re.compile(r"(?:total|totals|sum|mean|average|min|max|minimum|maximum|count):?", re.IGNORECASE)

Opener = Callable[[], AbstractContextManager[IO[bytes]]]


def open_text(path: Path, expected: Iterable[str], decimal: str | None, encoding: str) -> "Delimited":
    """The table in a file, which may be compressed."""
    check_size(path)
    if path.suffix.lower() in COMPRESSED:
        _check_archive(path)
    return Delimited(str(path), partial(_unpacked, path), expected, decimal, encoding)


@contextmanager
def _unpacked(path: Path) -> Iterator[IO[bytes]]:
    from pandas.io.common import get_handle  # What read_csv opens files with

    with get_handle(path, "rb", compression="infer", is_text=False) as handles:
        yield handles.handle


def _check_archive(path: Path) -> None:
    try:
        with _unpacked(path) as file:
            file.seek(MAX_UNPACKED_TEXT)
            is_too_large = bool(file.read(1))
    except Exception as error:  # Each kind of archive has its own errors.
        raise ValueError(f"{path} cannot be unpacked to one table: {error}") from None
    if is_too_large:
        raise ValueError(
            f"{path} unpacks to more than the limit of {MAX_UNPACKED_TEXT:,} bytes; unpack it first"
        )


class Delimited(Table):
    """A text table whose header has been found. `expected` names help to tell that from a title."""

    row_word = "line"

    def __init__(
        self, label: str, opener: Opener, expected: Iterable[str], decimal: str | None, encoding: str
    ) -> None:
        self.label = label
        self._opener = opener
        self._encoding = encoding
        with self._open() as file:
            self.header = find_header(self._first_lines(file), {folded(name) for name in expected})
        names = self.header.names
        if not names:
            raise ValueError(f"{label} is empty")
        if all(map(is_data, names)):
            raise ValueError(f"{label} has no header: add a first row that names the columns")
        super().__init__(label, names, decimal, index=None if names[0] else 0)
        self.commas_separate = self.header.separator == ","
        self._body_line = max([self.header.line, *self.header.units]) + 1
        for line, cells in self.header.units.items():
            self.notes.append(
                f"Line {line} holds units or the like, and is skipped: {' '.join(cells)[:80].strip()}."
            )

    def _first_lines(self, file: IO[str]) -> list[str]:
        text = file.read(_HEAD_CHARACTERS)
        lines = text.split("\n", HEAD_ROWS)
        if len(text) == _HEAD_CHARACTERS or len(lines) > HEAD_ROWS:
            lines.pop()
        if not lines:
            raise ValueError(f"{self.label} has a line past the limit of {_HEAD_CHARACTERS:,} characters")
        return [f"{line}\n" for line in lines]

    @cached_property
    def _head(self) -> np.ndarray:
        first = next(self._parsed(dtype=object, nrows=HEAD_ROWS))
        return first.fillna("").to_numpy()

    def head(self, place: int) -> list[str]:
        return [cell.strip() for cell in self._head[:, place] if cell]

    def texts(self, first: Sequence[int]) -> Iterator[tuple[int, "pd.Series"]]:
        for chunk in self._parsed(dtype=object):
            yield from ((place, chunk[place].dropna().astype("str")) for place in first)
            others = (place for place in chunk if place not in first and self.kind(place) is Kind.NUMBERS)
            yield from ((place, chunk[place].dropna().astype("str")) for place in others)

    def chunks(self, numbers: Sequence[int], labels: Sequence[int], decimal: str) -> Iterator["pd.DataFrame"]:
        skipped: list[int] = []
        last = None
        for chunk in self._parsed(dtype=dict.fromkeys(labels, "str"), decimal=decimal):
            is_remark = self._remarks(chunk)
            if is_remark.any():
                skipped += chunk.index[is_remark].tolist()
                chunk = chunk[~is_remark]
            if not len(chunk):
                continue
            if len(self.names) == 1:  # In a table of one column, an empty row is an empty cell.
                chunk = chunk.reindex(
                    range(chunk.index[0] if last is None else last[0] + 1, chunk.index[-1] + 1)
                )
            last = chunk.index[-1], str(chunk[0].iloc[-1]).strip()
            yield chunk
        if last is not None and _SUMMARY.fullmatch(last[1]):
            raise self.refusal(last[0], f"{last[1]!r} looks like a summary, not a record; delete that row")
        if skipped:
            self.notes.append(
                f"Comments, totals and repeated headers are skipped: {len(skipped):,}, the first on line {skipped[0]}."
            )

    def _remarks(self, chunk: "pd.DataFrame") -> Mask:
        """The rows that are no records: comments, totals, footers and repeated headers."""
        is_remark = np.zeros(len(chunk), bool)
        for cells in (self.names, *self.header.units.values()):  # Where exports were joined
            is_remark |= _rows_like(chunk, cells)
        if chunk[0].dtype.kind in "fiub":
            return is_remark
        first = chunk[0].astype("str").str.strip()
        is_remark |= first.str.startswith(("# ", "```")).to_numpy()
        words = first[first.str.match(r"[^\d.,+−-]")]
        if words.empty or self.kind(0) is Kind.TEXT:  # Among labels, any word may be one.
            return is_remark
        is_alone = chunk.iloc[:, 1:].isna().all(axis=1) & (len(self.names) > 1)
        is_prose = first.isin([word for word in words[is_alone].unique() if _is_prose(word)]) & is_alone
        is_footer = is_prose[::-1].cummin()[::-1]
        is_summary = first.str.fullmatch(_SUMMARY)
        return is_remark | (is_footer | is_summary).to_numpy()

    def _parsed(self, **options: object) -> Iterator["pd.DataFrame"]:
        """The rows that are not empty, by line number, with columns by position."""
        import pandas as pd

        if tuple(map(int, pd.__version__.split(".")[:2])) < _EXACT_FLOATS_FROM:
            options["float_precision"] = "round_trip"
        width = len(self.names)
        with self._open() as file:
            for _ in range(self._body_line - 1):
                file.readline()
            reader = pd.read_csv(
                file,
                sep=r"\s+" if self.header.separator == " " else self.header.separator,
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
            )
            for chunk in _strictly(reader):
                chunk.index += self._body_line
                line = chunk.pop(width).first_valid_index()
                if line is not None:
                    raise self.refusal(line, self._too_wide)
                yield chunk.dropna(how="all")

    @property
    def _too_wide(self) -> str:
        hint = ". Decimal commas need quotes or another separator" if self.commas_separate else ""
        return f"more cells than the {len(self.names)} of the header{hint}"

    @contextmanager
    def _open(self) -> Iterator[IO[str]]:
        """The text. Errors of decoding and parsing become ones that name the file and the fix."""
        from pandas.errors import ParserError, ParserWarning

        try:
            with self._opener() as raw, io.TextIOWrapper(raw, self._encoding) as file:
                yield file
        except UnicodeError:
            raise ValueError(
                f"{self.label} is not {self._encoding.removesuffix('-sig')} text. Save it as CSV in UTF-8, or "
                "set encoding, such as cp1252 or utf-16"
            ) from None
        except (ParserError, ParserWarning, csv.Error) as error:
            place = re.search(r"fields in line (\d+)", str(error))
            if place:
                raise self.refusal(int(place[1]) + self._body_line - 1, self._too_wide) from None
            if isinstance(error, ParserWarning):
                raise ValueError(f"{self.label}: a row has {self._too_wide}") from None
            raise ValueError(f"{self.label} is no CSV table: {str(error).strip()}") from None


def _is_prose(cell: str) -> bool:
    return not (is_data(cell) or lacks_value(cell) or cell.casefold() in SWITCHES)


def _rows_like(chunk: "pd.DataFrame", cells: list[str]) -> Mask:
    """The rows that have the words among these cells."""
    words = {place: cell for place, cell in enumerate(cells) if _is_prose(cell)}
    is_like = np.full(len(chunk), bool(words))
    for place, word in words.items():
        if not is_like.any() or place not in chunk or chunk[place].dtype.kind in "fiub":
            return np.zeros(len(chunk), bool)
        is_like &= (chunk[place].astype("str").str.strip(" \ufeff") == word).to_numpy()
    return is_like


def _strictly(reader: Iterator["pd.DataFrame"]) -> Iterator["pd.DataFrame"]:
    """pandas only warns when it cuts a row that is too long."""
    from pandas.errors import ParserWarning

    while True:
        with warnings.catch_warnings(action="error", category=ParserWarning):
            chunk = next(reader, None)
        if chunk is None:
            return
        yield chunk
