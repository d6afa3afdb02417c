"""Applies the one test of independence to recorded data."""

from drmpc.modeling import Uncertainty
from drmpc.modeling.uncertainty import STEP
from drmpc.risk.statistics.independence import Dependence, find_dependence

_IF_REUSED = "Use each record once: drop the copies, and cut a series into trajectories that do not overlap."
_IF_A_SERIES = (
    "Model the correlated part as a state and pass its innovations, or cut the series into trajectories that "
    "do not overlap and are much longer than its memory."
)
_IF_A_TABLE = "Keep only rows that lie far enough apart in time, or model what they share as a state."
_ON_ORDER = (
    "Shuffling would hide the dependence and not remove it. Independent draws that were sorted or grouped "
    "afterwards look like a drift: pass them in the order in which they were drawn."
)


def check_independent(uncertainty: Uncertainty) -> tuple[str, ...]:
    """Refuse recorded data whose rows are plainly not independent. What passes needs no note.

    Raises:
        ValueError: If there is such data. Every bound from it could be too low.
    """
    for kind, table in uncertainty.tables.items():
        for (group, name), data in table.items():
            dependence = find_dependence(data)
            if dependence:
                raise ValueError(
                    f"In {group}[{name!r}], {dependence.evidence}, but the bounds assume independent rows. "
                    f"{_advice(dependence, kind)}"
                )
    return ()


def _advice(dependence: Dependence, kind: str) -> str:
    if dependence.reused:
        return _IF_REUSED
    remedy = _IF_A_SERIES if kind == STEP else _IF_A_TABLE
    return f"{remedy} {_ON_ORDER}"
