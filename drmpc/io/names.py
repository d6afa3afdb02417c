"""How the names that a user gives are matched with those in a file."""

import re
import unicodedata
from collections.abc import Sequence

NAMES_SHOWN = 30  # In a message. A wide table can have thousands.


def folded(name: str) -> str:
    """A name without its letter case, and with one kind of gap and of accent."""
    return re.sub(r"[\s_]+", "_", unicodedata.normalize("NFKC", name).strip().casefold())


def matches(name: str, names: Sequence[str]) -> list[int]:
    """Where `name` stands among `names`. An exact spelling wins, since T and t can both be columns."""
    exact = [index for index, other in enumerate(names) if other == name]
    return exact or [index for index, other in enumerate(names) if folded(other) == folded(name)]


def listed(names: Sequence[str]) -> str:
    shown = ", ".join(map(repr, names[:NAMES_SHOWN]))
    return shown if len(names) <= NAMES_SHOWN else f"{shown} and {len(names) - NAMES_SHOWN:,} more"
