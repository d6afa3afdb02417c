"""Applies the one test of independence to recorded data."""

import numpy as np

from drmpc._shared.types import Array
from drmpc.modeling import Uncertainty
from drmpc.modeling.recorded import STEP
from drmpc.risk.statistics.independence import Dependence, find_dependence

_IF_REUSED = "Use each record once: drop the copies, and cut a series into trajectories that do not overlap."
_IF_A_SERIES = (
    "Model the correlated part as a state and pass its innovations, or cut the series into trajectories that "
    "do not overlap and are much longer than its memory."
)
_IF_A_TABLE = "Keep only rows that lie far enough apart in time, or model what they share as a state."
_ON_ORDER = (
    "Shuffling would hide the dependence and not remove it. Independent draws that were grouped "
    "afterwards look like a drift: pass them in the order in which they were drawn."
)


def recorded_dependence(uncertainty: Uncertainty) -> str:
    """Why the recorded rows cannot pass as independent, with the way forward; or "" if they can."""
    for kind, table in uncertainty.tables.items():
        for key, data in table.items():
            dependence = find_dependence(data, ordered=not _is_sorted(data))
            if dependence:
                return (
                    f"In {key.label}, {dependence.evidence}, but the bounds assume independent rows. "
                    f"{_advice(dependence, kind)}"
                )
    return ""


def check_independent(uncertainty: Uncertainty) -> None:
    """Refuse recorded data whose rows are plainly not independent: every bound from it could be too low."""
    if complaint := recorded_dependence(uncertainty):
        raise ValueError(complaint)


def _is_sorted(data: Array) -> bool:
    """A measured disturbance does not rise without one dip, so such values were sorted, and their order is lost."""
    rises = np.diff(data.ravel())
    return data.size == len(data) and bool((rises >= 0).all() or (rises <= 0).all())


def _advice(dependence: Dependence, kind: str) -> str:
    if dependence.reused:
        return _IF_REUSED
    remedy = _IF_A_SERIES if kind == STEP else _IF_A_TABLE
    return f"{remedy} {_ON_ORDER}"
