"""What can be read off a row's two sides: whether it is a plain limit, and how much overshoot is round-off."""

from collections.abc import Mapping
from typing import NamedTuple

import casadi as ca
import numpy as np

from drmpc._shared.types import Array
from drmpc.modeling.constraints import Row
from drmpc.modeling.expressions.layout import entry_labels
from drmpc.modeling.expressions.symbols import concatenated

_RELATIVE = 1e-8  # Of the limit: about the square root of the machine precision.
_AT_ZERO = 1e-12  # A limit of 0 gives no scale, so the solvers aim a little inside it instead.
_PINNED_AT_ZERO = 1e-9  # With both limits at 0 there is no inside.


class PlainLimit(NamedTuple):
    """A constant bound on one quantity.

    Attributes:
        quantity: Its label, such as "level" or "x[0]".
        side: "lower" or "upper".
        value: The bound.
    """

    quantity: str
    side: str
    value: float


def plain_limits(rows: list[Row], values: Mapping[str, ca.SX]) -> dict[str, PlainLimit]:
    """By name, the rows that are a constant bound on one of the quantities in `values`."""
    labels: dict[int, str] = {}
    for name, value in values.items():
        for label, entry in zip(entry_labels(name, value.numel()), value.nonzeros(), strict=True):
            labels.setdefault(entry.element_hash(), label)
    limits = {}
    for row in rows:
        for side, quantity, limit in (("upper", row.left, row.right), ("lower", row.right, row.left)):
            if limit.is_constant() and quantity.element_hash() in labels:
                limits[row.name] = PlainLimit(labels[quantity.element_hash()], side, float(limit))
    return limits


def tolerances(rows: list[Row], symbols: list[ca.SX], parameters: Array) -> Array:
    """Each row's own tolerance, or a share of its limit, or of the other limit of a pair when its own is 0."""
    sides = concatenated(ca.fmax(ca.fabs(row.left), ca.fabs(row.right)) for row in rows)
    at_rest = ca.Function("sizes", symbols, [sides])(0, 0, parameters, 0, 0).full().ravel()
    sizes = np.nan_to_num(at_rest, posinf=0.0)
    stems = np.array([row.name.replace("_lower", "_upper") for row in rows])
    result = np.empty(len(rows))
    for index, row in enumerate(rows):
        if row.options.tolerance is None:
            result[index] = _round_off(row, sizes[index], pair=sizes[stems == stems[index]])
        else:
            result[index] = row.options.tolerance
    return result


def _round_off(row: Row, size: float, pair: Array) -> float:
    """The default tolerance, from the row's `size` at rest, and that of each row of its `pair`."""
    limits = [abs(float(side)) for side in (row.left, row.right) if side.is_constant()]
    scale = min([size, *(limit for limit in limits if limit)])
    if scale == 0:
        scale = pair.max()
    if _RELATIVE * scale > 0:
        return _RELATIVE * scale
    return _PINNED_AT_ZERO if len(pair) == 2 and limits else _AT_ZERO
