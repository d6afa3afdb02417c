"""Figures as text and as JSON. A bound is rounded outwards, so that what is printed still holds."""

import math
from collections.abc import Mapping, Sequence
from decimal import ROUND_CEILING, ROUND_FLOOR, Context, Decimal

import numpy as np

from drmpc._shared.types import Json

LINE_WIDTH = 110  # Where paragraphs for the terminal are wrapped
_PERCENT_DIGITS = 3
# Later digits are round-off. Without this cut, 1 - 0.95 would round up to 5.01%.
_TRUSTED_DIGITS = 12
_COLUMN_GAP = "  "


def percent(share: float) -> str:
    """Three digits, rounded up, so that a risk or an interval's upper end never prints too low."""
    return _as_percent(round_up(share, _PERCENT_DIGITS))


def percent_down(share: float) -> str:
    """Three digits, rounded down, so that an interval's lower end never prints too high."""
    return _as_percent(round_down(share, _PERCENT_DIGITS))


def _as_percent(share: float) -> str:
    return "0%" if share <= 0 else f"{100 * share:.{_PERCENT_DIGITS}g}%"


def confidence_level(confidence: float) -> str:
    """A confidence as a percentage with all its digits, so that none short of 1 prints as 100%."""
    return f"{100 * confidence:.{_TRUSTED_DIGITS}g}%"


def counted(number: int, noun: str) -> str:
    """Such as "1 step" or "1,200 steps"."""
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def round_up(value: float, digits: int) -> float:
    """The least number of `digits` significant digits that is not under `value`."""
    return _rounded(value, digits, ROUND_CEILING)


def round_down(value: float, digits: int) -> float:
    """The greatest number of `digits` significant digits that is not over `value`."""
    return _rounded(value, digits, ROUND_FLOOR)


def _rounded(value: float, digits: int, direction: str) -> float:
    trusted = Decimal(f"{value:.{_TRUSTED_DIGITS}g}")
    return float(Context(prec=digits, rounding=direction).plus(trusted))


def columns(rows: Sequence[Sequence[str]], *, labels: int = 1) -> list[str]:
    """One line for each row, with the first `labels` columns flush left and the others flush right."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = []
    for row in rows:
        cells = [
            cell.ljust(width) if index < labels else cell.rjust(width)
            for index, (cell, width) in enumerate(zip(row, widths, strict=True))
        ]
        lines.append(_COLUMN_GAP.join(cells).rstrip())
    return lines


def json_record(record: Mapping[str, object]) -> dict[str, Json]:
    """`record` in plain JSON types. JSON has no infinity and no NaN, so those become None."""
    return {str(key): _json_value(value) for key, value in record.items()}


def _json_value(value: object) -> Json:
    if isinstance(value, np.ndarray | np.generic):
        value = value.tolist()
    if isinstance(value, Mapping):
        return json_record(value)
    if isinstance(value, list | tuple):
        return [_json_value(entry) for entry in value]
    if isinstance(value, float):
        return value if math.isfinite(value) else None
    if value is None or isinstance(value, int | str):
        return value
    raise TypeError(f"a JSON record cannot hold a {type(value).__name__}: {value!r}")
