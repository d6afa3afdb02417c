"""Tag-and-value tables, which have one reading in each row: its time, the name of its tag, and its value."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from drmpc._shared.checks import unknown_name
from drmpc._shared.types import Indices
from drmpc.io.logs.options import Options
from drmpc.io.names import NAMES_SHOWN, folded, matches
from drmpc.io.table import Kind, Table

# The earlier name wins.
TAG_NAMES = (
    *("tag", "tagname", "tag_name", "tagpath", "variable", "varname", "signal", "point", "sensor", "channel"),
    *("item", "parameter", "metric", "_field", "name"),
)
VALUE_NAMES = ("value", "varvalue", "_value", "val", "reading")


class Tags(NamedTuple):
    """The tags of such a table.

    Attributes:
        label: What errors call the table.
        names: The tags, in the order in which they first occur.
        codes: The number of each row's tag, or -1 if it has none.
        value: The position of the column of values.
    """

    label: str
    names: list[str]
    codes: Indices
    value: int

    def rows(self, name: str) -> Indices:
        found = matches(name, self.names)
        if not found:
            raise ValueError(f"{self.label}, among its tags: {unknown_name(name, self.names[:NAMES_SHOWN])}")
        return np.flatnonzero(np.isin(self.codes, found))

    def look_alikes(self, asked: Sequence[str]) -> list[str]:
        """The tags that are not read, and differ from an `asked` one only in letter case or a final full stop."""
        read = {place for name in asked for place in matches(name, self.names)}
        spellings = {folded(name).rstrip(".") for name in asked}
        unread = (name for place, name in enumerate(self.names) if place not in read)
        return [name for name in unread if folded(name).rstrip(".") in spellings]


def find_tags(table: Table, asked: Sequence[str], options: Options) -> Tags | None:
    """The tags, if the table has such columns and no column of its own for any of the `asked` names."""
    import pandas as pd

    if table.is_clean:
        return None
    tag = table.position(options.tag) if options.tag else _first_named(table, TAG_NAMES)
    value = table.position(options.value) if options.value else _first_named(table, VALUE_NAMES)
    is_given = bool(options.tag or options.value)
    if tag is None or value is None:
        if is_given:
            raise ValueError(f"{table.label}: a tag-and-value table needs both columns; set tag and value")
        return None
    has_own_column = any(matches(name, table.names) for name in asked)
    if not is_given and (has_own_column or table.kind(tag) is not Kind.TEXT):
        return None
    codes, names = pd.factorize(table.read([], [tag]).labels[tag])
    return Tags(table.label, [str(name) for name in names], codes, value)


def _first_named(table: Table, names: Sequence[str]) -> int | None:
    places = {folded(name): place for place, name in enumerate(table.names)}
    return next((places[name] for name in names if name in places), None)
