"""How much integration error a rollout's margins may carry, and how it is estimated."""

import math

import numpy as np

from drmpc._shared.jit import helper, jit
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
    leading = np.array(values[..., :_LEADING], float, order="C")
    return _spreads(leading.reshape(-1, leading.shape[-1])).reshape(*values.shape[:-1], 1)


@jit
def _spreads(rows: Array) -> Array:
    spreads = np.empty(len(rows))
    for row in range(len(rows)):
        spreads[row] = _spread(rows[row])
    return spreads


@helper
def _spread(values: Array) -> float:
    """`leading_spread` of one row."""
    count = 0
    total = 0.0
    for value in values[:_LEADING]:
        if math.isfinite(value):
            count += 1
            total += value
    mean = total / max(count, 1)
    squares = 0.0
    for value in values[:_LEADING]:
        if math.isfinite(value):
            squares += (value - mean) ** 2
    return math.sqrt(squares / max(count, 1))


def is_affordable(problem: ControlProblem, margins: Array, errors: Array) -> bool:
    """Whether adding `errors` to `margins`, (row, step, sample), changes no risk to speak of.

    Each error must be small against its entry's spread, or against the margin's distance from the limit. An
    entry without spread has the row's round-off tolerance in its place. And few samples may be in doubt, which
    many are if a state rests on its limit.
    """
    margins, errors = (np.require(part, float, ["C", "W"]) for part in (margins, errors))
    return _are_affordable(margins, errors, problem.own_tolerances, round_off_tolerances(problem))


@jit
def _are_affordable(margins: Array, errors: Array, limits: Array, tolerances: Array) -> bool:
    for row in range(margins.shape[0]):
        for step in range(margins.shape[1]):
            if not _is_affordable(margins[row, step], errors[row, step], limits[row], tolerances[row]):
                return False
    return True


@helper
def _is_affordable(margins: Array, errors: Array, limit: float, tolerance: float) -> bool:
    """For one entry. It has one of the `errors` for each sample, or one for all."""
    is_shared = len(errors) == 1
    if is_shared and _count_near(margins, limit, errors[0] / _SHARE) == 0:
        return True  # Most entries are far from their limit.
    spread = _spread(margins)
    is_constant = is_negligible(spread, tolerance)
    budget = _SHARE * (tolerance if is_constant else spread)
    if not (is_shared and errors[0] <= budget):
        for sample in range(len(margins)):
            error = errors[0 if is_shared else sample]
            if not (error <= budget or error < _SHARE * abs(margins[sample] - limit)):
                return False

    counted = min(len(margins), _COUNTED)
    in_doubt = 0
    for sample in range(counted):
        in_doubt += abs(margins[sample] - limit) < errors[0 if is_shared else sample]
    return is_constant or in_doubt <= _SHARE * counted + _CHANCE_TIES


@helper
def _count_near(margins: Array, limit: float, distance: float) -> int:
    count = 0
    for sample in range(len(margins)):
        count += not abs(margins[sample] - limit) > distance
    return count
