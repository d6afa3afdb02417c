"""Estimates a quantile of the next prediction error, from the earlier ones.

    quantile = centre + spread × (that quantile of the standardised errors)

The centre and the spread follow the last few errors, and the shape of the tail follows many. Nothing here bears on
the guarantee, which rests on the debt alone: a poor estimate only costs more.
"""

import math

import numpy as np
import scipy

from drmpc._shared.types import Array
from drmpc.control.account import ErrorHistory
from drmpc.modeling.read_only import read_only

WINDOW = 150  # Errors that set the centre and the spread. After so many steps an upset has left no trace.
_LATEST = 20  # Errors that show a sudden change
_LEAST_ERRORS = 8  # Fewer say too little of the spread.
_GLITCHES = 2  # So many extremes on each side of a full window do not count in its spread.
# Chance seldom makes the spread of the latest errors so much wider, or narrower, than the window's.
_WIDER = 1.5
_NARROWER = 3.0
_CENTRE_NOISE = 0.25  # In spreads, 2.5 standard errors of a window's mean. A centre that jitters only costs.
_MOST_OVERSHOOT = 2.0  # No quantile is more than this multiple of the largest error.

# Standardised errors from -10 to 20, in steps of about 6%
_GRID = np.sinh(np.linspace(-3.0, 3.7, 108))
_TAIL_MEMORY = 2000  # Steps. The tail then holds 100 errors beyond the quantile for 5%.
_PRIOR_WEIGHT = 20.0  # A normal tail stands in for so many errors at the start.
_NORMAL_SPREAD = math.sqrt(2 / math.pi)  # The mean absolute deviation of a standard normal


def no_errors() -> ErrorHistory:
    """The history of a cold start."""
    tail = _PRIOR_WEIGHT * scipy.special.ndtr(-_GRID * _NORMAL_SPREAD)
    return ErrorHistory(read_only(np.empty(0)), read_only(tail))


def quantile(history: ErrorHistory, level: float) -> float:
    """What the next error exceeds with about the probability `level`."""
    most = _MOST_OVERSHOOT * history.largest
    if len(history.recent) < _LEAST_ERRORS:
        return most
    beyond = level * float(history.tail[0])
    # Few errors lie beyond a far quantile, so their number is taken about one standard deviation lower.
    beyond /= 1 + 1 / math.sqrt(beyond)
    standardised = float(np.interp(-beyond, -history.tail, _GRID))
    return min(history.centre + history.spread * standardised, most)


def with_error(history: ErrorHistory, error: float) -> ErrorHistory:
    """The history after an error other than 0."""
    recent = np.append(history.recent[1 - WINDOW :], error)
    centre, spread, latest_spread = _centre_and_spreads(recent)
    spread = max(spread, latest_spread / _WIDER)
    tail = history.tail
    if len(recent) >= _LATEST and spread > 0:
        # Only the errors that follow it tell an outlier, which belongs in the tail, from the start of a wider noise.
        tail = _with_score(tail, (recent.item(-_LATEST) - centre) / spread)
    spread = min(spread, _NARROWER * latest_spread)
    return ErrorHistory(read_only(recent), tail, centre, spread, max(history.largest, abs(error)))


def with_no_error(history: ErrorHistory, most_calm_steps: float) -> ErrorHistory:
    """The history after an error of 0.

    Such steps make a disturbance rare, as dry hours do rain. But a plant that has been at rest for more than
    `most_calm_steps` says nothing of the noise that it will meet, so what was learnt is kept.
    """
    if history.calm_steps >= most_calm_steps or history.spread == 0:
        return history
    tail = _with_score(history.tail, -history.centre / history.spread)
    return history._replace(tail=tail, calm_steps=history.calm_steps + 1)


def _centre_and_spreads(recent: Array) -> tuple[float, float, float]:
    """The centre, and the mean distance from it of all `recent` errors and of the latest ones."""
    count = len(recent)
    ordered = np.sort(recent)
    extremes = min(_GLITCHES, count // _LATEST)
    clipped = np.minimum(np.maximum(recent, ordered[extremes]), ordered[-1 - extremes])
    mean = float(clipped.sum()) / count
    noise = _CENTRE_NOISE * float(np.abs(clipped - mean).sum()) / count
    centre = math.copysign(max(abs(mean) - noise, 0.0), mean)
    distances = np.abs(clipped - centre)
    latest = distances[-_LATEST:]
    return centre, float(distances.sum()) / count, float(latest.sum()) / len(latest)


def _with_score(tail: Array, score: float) -> Array:
    above = max(score, _GRID[1]) > _GRID  # Every score counts in the first node.
    return read_only(tail * (1 - 1 / _TAIL_MEMORY) + above)
