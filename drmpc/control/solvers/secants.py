"""Differences in place of the derivatives that do not exist, as that of √x or of a norm at 0."""

import numpy as np

from drmpc._shared.types import Array, Indices
from drmpc.modeling.expressions.tape import Tape

_DIFFERENCE = 1e-6  # Relative to a variable's largest value.


@np.errstate(all="ignore")
def fill_with_secants(values: Array, tape: Tape, point: Array, substeps: int, slopes: Indices) -> None:
    """Replace the `slopes` that are not finite in `values`, which the tape gave at `point`.

    `slopes` has rows of (entry, the entry that it is a derivative of, variable). A difference is central,
    or one-sided at the edge of a function's domain.
    """
    entry, output, variable = slopes.T
    is_missing = ~np.isfinite(values[entry]) & np.isfinite(values[output])
    for column in np.unique(variable[is_missing.any(axis=1)]):
        distance = _DIFFERENCE * (np.abs(point[column]).max() or 1.0)
        moved = point.copy()
        moved[column] += distance
        forward = (tape.evaluate(moved, substeps) - values) / distance
        moved[column] = point[column] - distance
        backward = (values - tape.evaluate(moved, substeps)) / distance
        one_sided = np.where(np.isfinite(forward), forward, backward)
        central = (forward + backward) / 2
        secants = np.where(np.isfinite(central), central, one_sided)
        own = variable == column
        values[entry[own]] = np.where(is_missing[own], secants[output[own]], values[entry[own]])
