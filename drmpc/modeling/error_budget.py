"""How much integration error a rollout's margins may carry, and how it is estimated."""

import numpy as np

from drmpc._shared.types import Array
from drmpc.modeling.problem import ControlProblem
from drmpc.modeling.round_off import is_negligible, round_off_tolerances

# On the gap between a coarse and a finer result. For a method of order 1, as any is at a jump, the error of the
# coarse one is twice that gap.
_SAFETY = 2.5
_SHARE = 0.01  # Of an entry's spread: adding that much moves a risk of 5% by a tenth of a point.
_COUNTED = 1024  # Samples that suffice to see whether more than that share is in doubt
_LEADING = 256  # Samples that suffice for a spread that serves only as a scale
_CHANCE_TIES = 2  # So many samples may lie within their error of the limit by chance, however few there are.


def error_bounds(margins: Array, others: Array) -> Array:
    """Bounds on the error of `margins`, from `others` of another accuracy. It is 0 where the sample is lost."""
    with np.errstate(all="ignore"):
        return np.where(np.isfinite(margins), _SAFETY * np.abs(margins - others), 0.0)


def leading_spread(values: Array) -> Array:
    """The standard deviation of the first finite samples, with the last axis kept. It is 0 if there is none."""
    leading = values[..., :_LEADING]
    is_finite = np.isfinite(leading)
    count = np.maximum(is_finite.sum(axis=-1, keepdims=True), 1)
    with np.errstate(all="ignore"):
        mean = leading.sum(axis=-1, keepdims=True, where=is_finite) / count
        return np.sqrt(np.square(leading - mean).sum(axis=-1, keepdims=True, where=is_finite) / count)


def is_affordable(problem: ControlProblem, margins: Array, errors: Array) -> bool:
    """Whether adding `errors` to `margins`, (row, step, sample), changes no risk to speak of.

    Each error must be small against its entry's spread, or against the margin's distance from the limit. An
    entry without spread has the row's round-off tolerance in its place. And few samples may be in doubt, which
    many are if a state rests on its limit.
    """
    limits = problem.own_tolerances
    clearance = limits[:, None] - margins.max(axis=2)
    largest = errors.max(axis=2)
    rows, steps = np.nonzero(~(largest <= _SHARE * np.maximum(clearance, 0)))
    if not len(rows):
        return True
    leading = margins[rows, steps, :_COUNTED]
    spread = leading_spread(leading)[:, 0]
    tolerance = round_off_tolerances(problem)[rows]
    is_constant = is_negligible(spread, tolerance)
    budget = _SHARE * np.where(is_constant, tolerance, spread)
    for entry in np.flatnonzero(~(largest[rows, steps] <= budget)):
        place = (rows[entry], steps[entry])
        distance = np.abs(margins[place] - limits[rows[entry]])
        if not ((errors[place] <= budget[entry]) | (errors[place] < _SHARE * distance)).all():
            return False

    is_in_doubt = np.abs(leading - limits[rows, None]) < errors[rows, steps, :_COUNTED]
    are_few = is_in_doubt.sum(axis=1) <= _SHARE * leading.shape[1] + _CHANCE_TIES
    return bool((is_constant | are_few).all())
