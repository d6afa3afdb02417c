"""The numbered columns of a wide table, and those that look as if they belonged with them."""

import re
from collections.abc import Collection, Mapping, Sequence

from drmpc.io.names import folded, listed
from drmpc.io.table import Table

_NUMBER = r"[\s_.]*[\[(]?(\d+(?:[.,]\d+)?)[\])]?"  # The end of T_3, T.3, T3, T[3], T(3) and T_0.5
_ANY_QUANTITY = ("", "run", "step", "episode")  # Stems of numbered columns that stand for the only quantity.
_ENDS = "(?:initial|init|start|first|final|end|last)"  # What stands in place of a step's number
_WORD = r"(?<![^\W_]){}(?![^\W\d_])"  # T in T_ref, final T and T2b, but not in Tank

Numbered = dict[float, str]  # The columns of one quantity, by their number.


def numbered_columns(table: Table, quantity: str, alone: bool) -> Numbered:
    """The quantity's columns, if it has several. One that is `alone` need not be named in them."""
    for stem in (quantity, *_ANY_QUANTITY) if alone else (quantity,):
        found = with_stem(stem, table.names)
        if len(found) > 1:
            columns = dict(sorted(found))
            if len(columns) < len(found):
                raise ValueError(f"{table.label}: two columns of {quantity!r} have the same number")
            return columns
    return {}


def with_stem(stem: str, names: Sequence[str]) -> list[tuple[float, str]]:
    """The names that are `stem` and a number. An exact spelling wins, since T and t can both be quantities."""
    boundary = r"(?!\d)" if stem[-1:].isdigit() else ""  # T12 is no column of T1.
    for spelling in (str, folded):
        pattern = re.compile(re.escape(spelling(stem)) + boundary + _NUMBER)
        parts = [(pattern.fullmatch(spelling(name)), name) for name in names]
        found = [(float(part[1].replace(",", ".")), name) for part, name in parts if part]
        if found:
            return found
    return []


def check_unread(table: Table, columns: Mapping[str, Numbered], used: Collection[str]) -> list[str]:
    """Refuse a column that may be one more of a quantity, and return a note on all others that are not read.

    Args:
        table: A wide table.
        columns: The numbered columns of each quantity.
        used: The names of the other columns that are read.
    """
    read = {name for numbered in columns.values() for name in numbered.values()}
    taken = {folded(name) for name in used}
    unread = [name for name in table.names if name and name not in read and folded(name) not in taken]
    for quantity, numbered in columns.items():
        strays = _strays(quantity, numbered, unread, table.names)
        if strays:
            raise ValueError(
                f"{table.label}: {listed(strays)} may hold values of {quantity!r}, which would not be judged. "
                f"Number each like {next(iter(numbered.values()))!r}; or, if it is something else, remove it "
                "or give it another name"
            )
    return [f"These columns are not read: {listed(unread)}."] if unread else []


def _strays(quantity: str, numbered: Numbered, unread: list[str], names: Sequence[str]) -> list[str]:
    stem = re.escape(folded(quantity))
    related = re.compile(f"{_WORD.format(stem)}|^{stem}{_ENDS}|^{_ENDS}(?:{stem})?$")
    candidates = {name for name in unread if related.search(folded(name))}
    if not with_stem(quantity, list(numbered.values())):
        # The columns do not name their quantity, so only labels ahead of them are plainly something else.
        first = min(names.index(name) for name in numbered.values())
        return [name for name in unread if name in candidates or names.index(name) > first]
    candidates -= _of_other_quantities(unread, list(numbered))
    candidates.discard(quantity.swapcase())  # The time t beside the temperature T
    return [name for name in unread if name in candidates]


def _of_other_quantities(unread: list[str], numbers: list[float]) -> set[str]:
    """The columns of quantities such as T_ref, which have one for each of the `numbers` too."""
    last = re.compile(rf"(.*?)[\s_.]*[\[(]?0*{numbers[-1]:g}(?:\.0+)?[\])]?")
    stems = {part[1] for part in map(last.fullmatch, unread) if part}
    families = (dict(with_stem(stem, unread)) for stem in stems)
    return {name for family in families if set(family) >= set(numbers) for name in family.values()}
