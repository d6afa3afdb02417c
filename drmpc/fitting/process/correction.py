"""Takes out what a mean and a spread leave in z = surprise / spread: memory, and a skew that varies.

Real series follow one law when they are calm and another when they are not. A fit of the mean and the spread goes
by the large values, and leaves the many small ones correlated, which a test on ranks finds. And near a bound, such as
a wind farm's capacity, all large surprises lie on one side, so one law for all steps would put too little risk there.

Shift, stretch and skew are M-estimates with bounded scores. With w for the innovation, they make tanh w, |tanh w| and
tanh(w / TAIL) uncorrelated with each term. A Newton step for each is a regression of its score, divided by the
score's mean slope.
"""

from collections.abc import Mapping

import numpy as np

from drmpc._shared.types import Array
from drmpc.fitting.process.process import Correction, bend, unskewed
from drmpc.fitting.process.regression import choose, least_squares
from drmpc.fitting.process.terms import Sum, Term, columns_of

NO_CORRECTION = Correction(Sum(0.0, {}), Sum(0.0, {}), Sum(0.0, {}))
TAIL = 3.0  # In mean absolute innovations: about where a risk of 1% begins
_NEWTON_STEPS = 4
# Of either tail. Beyond this the steps have run away, as they do where values are tied.
_MOST_LOG_STRETCH = 5.0
# Some term must gain this much more than its penalty, and more still if a linear plant would become nonlinear.
_FURTHER_PENALTY = 5.0
_FURTHER_PENALTY_IF_LINEAR = 18.0
# For each of its terms. Its score is noisy, so one that enters by chance does harm.
_FURTHER_PENALTY_OF_SKEW = 6.0
# Normal noise has 0.06. Values that are all of one size have none, and show no skew.
_LEAST_SKEW_SLOPE = 1e-3


def fit_correction(
    z: Array, signals: Mapping[str, Array], terms: Mapping[Term, float], *, is_linear: bool
) -> Correction:
    """The correction from candidate `terms` with their penalties as in `choose`, or `NO_CORRECTION`."""
    if not terms:
        return NO_CORRECTION
    columns = columns_of(terms, signals)
    penalties = np.array([-np.inf, *terms.values()])
    # A constant skew is the innovations' own.
    skew_penalties = np.array([np.inf, *terms.values()]) + _FURTHER_PENALTY_OF_SKEW
    further = _FURTHER_PENALTY_IF_LINEAR if is_linear else _FURTHER_PENALTY
    trials = zip((*_newton_steps(z), skew_step(z)), (penalties, penalties, skew_penalties), strict=True)
    if not any(choose(columns, step, own + further)[1:].any() for step, own in trials):
        return NO_CORRECTION

    shift, log_stretch, skew = np.zeros((3, len(columns)))
    for _ in range(_NEWTON_STEPS):
        stretch = np.exp(log_stretch @ columns)
        w = unskewed((z - shift @ columns) / stretch, skew @ columns, np)
        shift_step, stretch_step = _newton_steps(w)
        shift = _stepped(shift, columns / stretch, shift_step, penalties)
        log_stretch = _stepped(log_stretch, columns, stretch_step, penalties)
        skew = _stepped(skew, columns, skew_step(w), skew_penalties)
        if (np.abs(log_stretch @ columns) + np.abs(skew @ columns)).max() > _MOST_LOG_STRETCH:
            return NO_CORRECTION
    return Correction(Sum.of(terms, shift), Sum.of(terms, log_stretch), Sum.of(terms, skew))


def _newton_steps(w: Array) -> tuple[Array, Array]:
    """For each row, the step in shift / stretch and in log stretch."""
    sign = np.tanh(w)
    slope = 1 - sign**2
    strength = np.abs(sign)
    return sign / slope.mean(), (strength - strength.mean()) / np.mean(slope * np.abs(w))


def skew_step(w: Array) -> Array:
    """For each row, the Newton step in the skew. Its score is less a multiple of the shift's, so no shift moves it."""
    narrow = np.tanh(w)
    wide = np.tanh(w / TAIL)
    narrow_slope = 1 - narrow**2
    wide_slope = (1 - wide**2) / TAIL
    multiple = wide_slope.mean() / narrow_slope.mean()
    score = wide - multiple * narrow
    slope = np.mean((wide_slope - multiple * narrow_slope) * bend(w, np))
    return np.asarray((score - score.mean()) / slope) if slope > _LEAST_SKEW_SLOPE else np.zeros(len(w))


def _stepped(weights: Array, columns: Array, step: Array, penalties: Array) -> Array:
    target = weights @ columns + step
    chosen = choose(columns, target, penalties, weights != 0)
    following = np.zeros(len(weights))
    if chosen.any():
        following[chosen] = least_squares(columns[chosen], target)
    return following
