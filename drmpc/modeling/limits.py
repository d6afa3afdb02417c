"""What can be read off a row's two sides: whether it is a plain limit, and how much overshoot is round-off."""

from collections.abc import Mapping

import casadi as ca
import numpy as np

from drmpc._shared.types import Array
from drmpc.modeling.constraints import Row
from drmpc.modeling.expressions.layout import entry_labels

_RELATIVE = 1e-8
_AT_ZERO = 1e-12  # A limit of 0 gives no scale, so the solvers aim a little inside it instead.
_PINNED_AT_ZERO = 1e-9  # With both limits at 0 there is no inside.


def plain_limits(rows: list[Row], values: Mapping[str, ca.SX]) -> dict[str, tuple[str, str, float]]:
    """Row name -> (label, side, value), for the rows that are a constant bound on one quantity."""
    labels: dict[int, str] = {}
    for name, value in values.items():
        for label, entry in zip(entry_labels(name, value.numel()), value.nonzeros(), strict=True):
            labels.setdefault(entry.element_hash(), label)
    limits = {}
    for row in rows:
        for side, quantity, limit in (("upper", row.left, row.right), ("lower", row.right, row.left)):
            if limit.is_constant() and quantity.element_hash() in labels:
                limits[row.name] = (labels[quantity.element_hash()], side, float(limit))
    return limits


def tolerances(rows: list[Row], symbols: list[ca.SX], parameters: Array) -> Array:
    """Each row's own tolerance, or a share of its limit, or of the other limit of a pair when its own is 0."""
    sides = ca.vertcat(ca.SX(0, 1), *(ca.fmax(ca.fabs(row.left), ca.fabs(row.right)) for row in rows))
    at_rest = ca.Function("sizes", symbols, [sides])(0, 0, parameters, 0, 0).full().ravel()
    sizes = np.nan_to_num(at_rest, posinf=0.0)
    stems = np.array([row.name.replace("_lower", "_upper") for row in rows])
    result = np.empty(len(rows))
    for index, row in enumerate(rows):
        limits = [abs(float(side)) for side in (row.left, row.right) if side.is_constant()]
        pair = sizes[stems == stems[index]]
        size = min([sizes[index], *(limit for limit in limits if limit)]) or pair.max()
        default = _RELATIVE * size or (_PINNED_AT_ZERO if len(pair) == 2 and limits else _AT_ZERO)
        result[index] = default if row.options.tolerance is None else row.options.tolerance
    return result
