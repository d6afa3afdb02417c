"""Spreadsheets. A sheet is read as the text table that it shows, so titles and units are found in one way."""

import io
import re
import zipfile
from collections.abc import Sequence
from functools import partial
from pathlib import Path

from drmpc._shared.checks import unknown_name
from drmpc.io.delimited import Delimited
from drmpc.io.limits import MAX_UNPACKED_WORKBOOK
from drmpc.io.names import listed, matches

WORKBOOKS = {".xlsx", ".xlsm", ".xlsb", ".xls", ".ods"}
_MAX_CELLS = 20_000_000  # Between a sheet's corners. The empty ones take memory too.
_LAST_CELL = re.compile(rb'<dimension ref="\w+:([A-Z]+)(\d+)"')
_SHEET_HEAD_BYTES = 4096  # A sheet states its corners within these.


def open_workbook(path: Path, expected: Sequence[str], sheet: str | None, decimal: str | None) -> Delimited:
    """The sheet of this name, or else the one whose header has most of the `expected` names."""
    names, texts = _sheets_as_text(path, sheet)
    tables = {}
    refusals = [ValueError(f"{path} is empty")]
    for name, text in texts.items():
        try:
            tables[name] = Delimited(
                f"{path}, sheet {name!r}", partial(io.BytesIO, text), expected, decimal, "utf-8"
            )
        except ValueError as error:  # Another sheet may hold the table.
            refusals.append(error)
    if not tables:
        raise refusals[-1]
    most = max(table.header.known for table in tables.values())
    best = [name for name, table in tables.items() if table.header.known == most]
    if len(best) > 1:
        raise ValueError(f"{path}: the table could be on any of the sheets {listed(best)}; set sheet to one")
    table = tables[best[0]]
    if len(texts) > 1:
        table.notes.append(f"Of the sheets {listed(names)}, only {best[0]!r} is read.")
    return table


def _sheets_as_text(path: Path, sheet: str | None) -> tuple[list[str], dict[str, bytes]]:
    """The names of all sheets, and as CSV those that may be meant."""
    import pandas as pd

    try:
        _check_unpacked_size(path)
        with pd.ExcelFile(path, engine="calamine") as book:
            names = book.sheet_names
            chosen = names if sheet is None else [names[place] for place in matches(sheet, names)]
            frames = pd.read_excel(book, chosen, header=None, dtype=object, na_filter=False) if chosen else {}
    except Exception as error:  # A damaged file can raise nearly anything.
        raise ValueError(f"{path} cannot be read as a workbook: {error}") from None
    if not chosen:
        raise ValueError(f"{path}, sheet: {unknown_name(sheet, names)}")
    texts = {
        name: frame.to_csv(header=False, index=False).encode() for name, frame in frames.items() if frame.size
    }
    return names, texts


def _check_unpacked_size(path: Path) -> None:
    if not zipfile.is_zipfile(path):
        return
    with zipfile.ZipFile(path) as archive:
        if sum(member.file_size for member in archive.infolist()) > MAX_UNPACKED_WORKBOOK:
            raise ValueError(
                f"it unpacks to more than the limit of {MAX_UNPACKED_WORKBOOK:,} bytes. Save it as CSV"
            )
        for member in archive.infolist():
            with archive.open(member) as file:
                corner = _LAST_CELL.search(file.read(_SHEET_HEAD_BYTES))
            if corner and _column_number(corner[1]) * int(corner[2]) > _MAX_CELLS:
                cell = (corner[1] + corner[2]).decode()
                raise ValueError(
                    f"a sheet reaches to {cell}, past the limit of {_MAX_CELLS:,} cells. Clear what is stray"
                )


def _column_number(letters: bytes) -> int:
    """1 for A, and 27 for AA."""
    return sum((letter - ord("A") + 1) * 26**place for place, letter in enumerate(reversed(letters)))
