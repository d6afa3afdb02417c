"""Quality columns, which say for each row whether a reading can be trusted."""

import re
from collections.abc import Collection, Sequence
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from drmpc._shared.types import Mask
from drmpc.io.names import folded, listed
from drmpc.io.spelling import NO_VALUE
from drmpc.io.table import Table

if TYPE_CHECKING:
    import pandas as pd

_WORD = r"(?P<word>quality|qual|qc|status|flag)(?:_?(?:code|flag))?"
_PATTERNS = (
    re.compile(rf"(?:data_?|opc_?)?{_WORD}(?:\.\d+)?(?P<stem>)"),  # pandas numbers a name that occurs again.
    re.compile(rf"(?P<stem>.+?)[\W_]*{_WORD}[\])]?"),
    re.compile(rf"{_WORD}[\W_]+(?P<stem>.+?)[\])]?"),
)
_GOOD = re.compile(r"good.*|ok", re.IGNORECASE)
# The quality codes of OPC DA
_OPC_GOOD = {*range(192, 196), *range(216, 220)}
_OPC_CODES = {*range(32), *range(64, 92), *_OPC_GOOD}


class Flag(NamedTuple):
    """A column that may be one.

    Attributes:
        place: Its position.
        subject: That of the column whose readings it judges, or None for all.
        is_certain: Whether its name shows that. A plain `status` may as well be the plant's or a solver's.
    """

    place: int
    subject: int | None
    is_certain: bool


def find_flags(table: Table, quantities: Collection[int]) -> list[Flag]:
    """Those of all columns. What is asked for as a quantity is none."""
    if table.is_clean:
        return []
    names = [folded(name) for name in table.names]
    named = {}
    for place, name in enumerate(names):
        found = next(filter(None, (pattern.fullmatch(name) for pattern in _PATTERNS)), None)
        if found and place not in quantities:
            named[place] = found
    plain_words = [found["word"] for found in named.values() if not found["stem"]]
    flags = []
    for place, found in named.items():
        if found["stem"] in names and found["stem"]:
            subjects = [other for other, name in enumerate(names) if name == found["stem"]]
            flags.append(Flag(place, min(subjects, key=lambda other: abs(other - place)), is_certain=True))
        elif found["stem"]:
            flags.append(Flag(place, place - 1, is_certain=False))
        else:
            subject = place - 1 if plain_words.count(found["word"]) > 1 else None
            flags.append(Flag(place, subject, is_certain=found["word"] not in ("status", "flag")))
    return flags


def judge(table: Table, flag: Flag, cells: "pd.Series", good: Sequence[str | float] | None) -> Mask | None:
    """The rows that are not good, or None if the column does not tell quality. An empty cell raises no flag."""
    import pandas as pd

    codes, distinct = pd.factorize(cells)
    values = [_code(value) for value in distinct]
    bad = _bad_values(values, flag, good)
    is_state = "status" in folded(table.names[flag.place]) and all(isinstance(value, str) for value in values)
    if (
        bad is None
        and flag.is_certain
        and len(set(values)) > 1
        and all(map(_is_code, values))
        and not is_state
    ):
        raise ValueError(
            f"{table.label}: {table.names[flag.place]!r} seems to tell the quality of readings, but not which of "
            f"{listed([str(value) for value in dict.fromkeys(values)])} is good; set good to those that are"
        )
    if bad is None:
        return None
    return np.array([value in bad for value in values] + [False])[codes]


def _code(value: object) -> str | float:
    """One spelling for 192, 192.0 and "192"."""
    try:
        number = float(str(value).replace(",", "."))
    except ValueError:
        return folded(str(value))
    return int(number) if number.is_integer() else number


def _is_code(value: str | float) -> bool:
    """Unlike a measured quality, such as that of steam."""
    return not isinstance(value, float)


def _bad_values(
    values: list[str | float], flag: Flag, good: Sequence[str | float] | None
) -> set[str | float] | None:
    present = set(values)
    if good is not None:
        listed_as_good = present & {_code(value) for value in good}
        if flag.is_certain or listed_as_good:
            return present - listed_as_good
    if present & _OPC_GOOD and present <= _OPC_CODES:
        return present - _OPC_GOOD
    words = [value for value in values if isinstance(value, str)]
    if any(word.startswith("good") for word in words):
        return present - set(filter(_GOOD.fullmatch, words))
    return {word for word in words if NO_VALUE.fullmatch(word)} or None
