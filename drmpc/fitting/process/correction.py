"""Takes out the memory that a mean and a spread leave in z = surprise / spread.

Real series follow one law when they are calm and another when they are not. A fit of the mean and the spread goes
by the large values, and leaves the many small ones correlated, which a test on ranks finds. So shift and stretch in

    w = (z − shift) / stretch

are M-estimates with bounded scores: they make tanh w and |tanh w| uncorrelated with each term. A Newton step for
either is a regression of its score, divided by the score's mean slope.
"""

from collections.abc import Mapping

import numpy as np

from drmpc._shared.types import Array
from drmpc.fitting.process.process import Correction
from drmpc.fitting.process.regression import choose, least_squares
from drmpc.fitting.process.terms import Sum, Term

NO_CORRECTION = Correction(Sum(0.0, {}), Sum(0.0, {}))
_NEWTON_STEPS = 4
_MOST_LOG_STRETCH = 5.0  # Beyond this the steps have run away, as they do where values are tied.
# Some term must gain this much more than its penalty, and more still if a linear plant would become nonlinear.
_FURTHER_PENALTY = 5.0
_FURTHER_PENALTY_IF_LINEAR = 18.0


def fit_correction(
    z: Array, signals: Mapping[str, Array], terms: Mapping[Term, float], *, is_linear: bool
) -> Correction:
    """The correction from candidate `terms` with their penalties as in `choose`, or `NO_CORRECTION`."""
    if not terms:
        return NO_CORRECTION
    columns = np.array([np.ones(len(z)), *(term.value(signals, np) for term in terms)])
    penalties = np.array([-np.inf, *terms.values()])
    further = _FURTHER_PENALTY_IF_LINEAR if is_linear else _FURTHER_PENALTY
    if not any(choose(columns, step, penalties + further)[1:].any() for step in _newton_steps(z)):
        return NO_CORRECTION

    shift = np.zeros(len(columns))
    log_stretch = np.zeros(len(columns))
    for _ in range(_NEWTON_STEPS):
        stretch = np.exp(log_stretch @ columns)
        shift_step, stretch_step = _newton_steps((z - shift @ columns) / stretch)
        shift = _stepped(shift, columns / stretch, shift_step, penalties)
        log_stretch = _stepped(log_stretch, columns, stretch_step, penalties)
        if np.abs(log_stretch @ columns).max() > _MOST_LOG_STRETCH:
            return NO_CORRECTION
    return Correction(Sum.of(terms, shift), Sum.of(terms, log_stretch))


def _newton_steps(w: Array) -> tuple[Array, Array]:
    """For each row, the step in shift / stretch and in log stretch."""
    sign = np.tanh(w)
    slope = 1 - sign**2
    strength = np.abs(sign)
    return sign / slope.mean(), (strength - strength.mean()) / np.mean(slope * np.abs(w))


def _stepped(weights: Array, columns: Array, step: Array, penalties: Array) -> Array:
    target = weights @ columns + step
    chosen = choose(columns, target, penalties, weights != 0)
    following = np.zeros(len(weights))
    following[chosen] = least_squares(columns[chosen], target)
    return following
