"""Applies the one test of independence to recorded data."""

from collections.abc import Mapping
from typing import NamedTuple

from drmpc._shared.types import Array
from drmpc.modeling import Uncertainty
from drmpc.modeling.recorded import STEP, Key
from drmpc.risk.statistics import cycles, serial
from drmpc.risk.statistics.independence import (
    FALSE_ALARM,
    LEAST_SAMPLES,
    Dependence,
    find_dependence,
    is_sorted,
)

_FURTHER_FALSE_ALARM = 0.1 * FALSE_ALARM  # Of the test for a cycle, and of that between names

_IF_REUSED = "Use each record once: drop the copies, and cut a series into trajectories that do not overlap."
_IF_A_SERIES = (
    "Model the correlated part as a state and pass its innovations, as dr.fit_disturbances does, or cut the "
    "series into trajectories that do not overlap and are much longer than its memory."
)
_IF_A_TABLE = "Keep only rows that lie far enough apart in time, or model what they share as a state."
_IF_DELAYED = "Shift one so that values that belong together share a row, and model the delay with states."
_ON_ORDER = (
    "Shuffling would hide the dependence and not remove it. Independent draws that were grouped "
    "afterwards look like a drift: pass them in the order in which they were drawn."
)


class Finding(NamedTuple):
    """That recorded rows are not independent.

    Attributes:
        evidence: What shows it, as a sentence without its full stop.
        advice: The way forward.
    """

    evidence: str
    advice: str


def recorded_dependence(uncertainty: Uncertainty) -> str:
    """Why recorded rows cannot pass as independent, with the way forward; or "" if they can.

    It is the test by which certificates refuse data. Passing it proves nothing.

    Args:
        uncertainty: Holds the recorded data, in the order in which it was measured.

    Raises:
        TypeError: If it is no `Uncertainty`.

    Example:
        >>> noise = np.random.default_rng(0).normal(size=500)
        >>> dr.recorded_dependence(dr.Uncertainty(per_step={"w": noise}))
        ''
        >>> "correlation" in dr.recorded_dependence(dr.Uncertainty(per_step={"w": noise.cumsum()}))
        True
    """
    if not isinstance(uncertainty, Uncertainty):
        raise TypeError(f"uncertainty must be a dr.Uncertainty, got {type(uncertainty).__name__}")
    finding = find_in_records(uncertainty)
    if finding is None:
        return ""
    return f"{finding.evidence}, but the bounds assume independent rows. {finding.advice}"


def find_in_records(uncertainty: Uncertainty) -> Finding | None:
    """The first thing that speaks against the independence of its recorded rows, if anything does."""
    for kind, table in uncertainty.tables.items():
        tolerance = serial.OF_STEPS if kind == STEP else serial.OF_SAMPLES
        for key, data in table.items():
            if finding := _within_one_name(key, data, kind, tolerance):
                return finding
        if evidence := _between_names(table, tolerance):
            return Finding(f"In the recorded data, {evidence}", _IF_DELAYED)
    return None


def check_independent(uncertainty: Uncertainty) -> None:
    """Refuse recorded data whose rows are plainly not independent: every bound from it could be too low."""
    if complaint := recorded_dependence(uncertainty):
        raise ValueError(complaint)


def _within_one_name(key: Key, data: Array, kind: str, tolerance: serial.Tolerance) -> Finding | None:
    ordered = not is_sorted(data)
    dependence = find_dependence(data, ordered=ordered, tolerance=tolerance)
    finding: Dependence | cycles.Cycle | None = dependence
    if not finding and ordered and kind == STEP:
        finding = cycles.spectral_line(serial.ranks_of(data[None]).T, _FURTHER_FALSE_ALARM)
    if not finding:
        return None
    remedy = _IF_A_SERIES if kind == STEP else _IF_A_TABLE
    advice = _IF_REUSED if dependence and dependence.reused else f"{remedy} {_ON_ORDER}"
    return Finding(f"In {key.label}, {finding.evidence}", advice)


def _between_names(table: Mapping[Key, Array], tolerance: serial.Tolerance) -> str:
    """Each name may be white noise on its own, while one is another that was measured further upstream."""
    columns = {
        key.label: data.ravel()
        for key, data in table.items()
        if data.size == len(data) >= LEAST_SAMPLES and not is_sorted(data)
    }
    return serial.cross_correlation(columns, _FURTHER_FALSE_ALARM, tolerance) if len(columns) > 1 else ""
