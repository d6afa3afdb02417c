"""The samples that had a say in a plan. A certificate must not be drawn from them."""

import hashlib
from collections.abc import Mapping
from contextvars import ContextVar
from typing import NamedTuple

import numpy as np

from drmpc._shared.types import Indices
from drmpc.modeling import Uncertainty


class UsedRows:
    """One use of an uncertainty, to plan or to tighten. Two uses of the same recorded rows are equal.

    Args:
        uncertainty: What was sampled.
        rows: For each kind of its recorded tables, the rows that were used. Empty if nothing is recorded.
    """

    def __init__(self, uncertainty: Uncertainty, rows: Mapping[str, Indices]) -> None:
        self.rows = {kind: np.unique(used) for kind, used in rows.items() if len(used)}
        self.tables = {kind: uncertainty.tables[kind] for kind in self.rows}
        digest = hashlib.sha256()
        for kind, used in self.rows.items():
            for key, data in self.tables[kind].items():
                digest.update(repr((kind, key, data.shape)).encode())
                digest.update(used.tobytes())
                digest.update(data[used].tobytes())
        self._digest = digest.digest()

    def __eq__(self, other: object) -> bool:
        return isinstance(other, UsedRows) and self._digest == other._digest

    def __hash__(self) -> int:
        return hash(self._digest)

    def __repr__(self) -> str:
        counts = ", ".join(f"{kind}: {len(used)}" for kind, used in self.rows.items())
        return f"UsedRows({counts})"


# Its length also numbers the random streams, so that a wrapper never draws the samples of one inside it.
PlanningData = tuple[UsedRows, ...]


def merged(data: PlanningData, other: PlanningData) -> PlanningData:
    """`data`, followed by the uses of `other` that it lacks."""
    added = list(other)
    for use in data:
        if use in added:
            added.remove(use)
    return (*data, *added)


class Look(NamedTuple):
    """A certificate that was made.

    Attributes:
        rows: The recorded rows that it sampled.
        depth: The `certificate_depth` of its plan.
    """

    rows: UsedRows
    depth: int


_OPEN_LEDGER: ContextVar["Ledger | None"] = ContextVar("ledger", default=None)


class Ledger:
    """Collects, in `data`, the planning data of every plan that is made inside its `with` block.

    A user's wrapper may drop the plan and keep only its inputs, as `lambda x: mpc.plan(x).u` does. Those inputs
    still rest on the same rows. `looks` has the certificates that were made directly inside the block.
    """

    def __init__(self) -> None:
        self.data: PlanningData = ()
        self.looks: list[Look] = []

    def __enter__(self) -> "Ledger":
        self._token = _OPEN_LEDGER.set(self)
        return self

    def __exit__(self, *error: object) -> None:
        _OPEN_LEDGER.reset(self._token)
        declare(self.data)


def declare(data: PlanningData) -> PlanningData:
    """Enter `data` in the ledger that is open in this thread, if there is one, and return it."""
    if data and (ledger := _OPEN_LEDGER.get()) is not None:
        ledger.data = merged(ledger.data, data)
    return data


def declare_look(look: Look) -> None:
    """Enter a certificate in the ledger that is open in this thread, if there is one."""
    if (ledger := _OPEN_LEDGER.get()) is not None:
        ledger.looks.append(look)
