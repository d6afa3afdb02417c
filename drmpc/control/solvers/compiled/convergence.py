"""When the SQP has converged.

A step's size is its largest move of an input, relative to that input's size, and the rate is the ratio of two sizes
in a row. The error that remains is about size × rate / (1 - rate).
"""

import math

from drmpc._shared.jit import helper
from drmpc.control.solvers.compiled.run import (
    Run,
    adopt_simulation,
    is_trusted,
    meets_constraints,
    simulated,
)
from drmpc.control.solvers.compiled.tolerances import FLAT, ROUND_OFF

_STEP_TOLERANCE = 1e-5  # On that error.
_GAP_TOLERANCE = 1e-10
_FIRST_RATE = 0.5  # Assumed until there are two steps.
_SLOWEST_RATE = 0.9
_LEAST_REMAINDER = 0.03  # However fast the rate, this share of the last step is taken to remain.
_NEGLIGIBLE_STEP = 1e-9
_NEGLIGIBLE_EFFECT = 1e-15  # Relative to the cost.
# An optimum at exactly 0 has no scale: each step only leaves the round-off of the one before, in the gaps too.
_VANISHED = 1e-50  # Relative to the largest input so far.
_SAME_COST = 1e-6  # Relative.
# The weight of the cost's real change, which has round-off in it, beside the predicted one.
_SEEN_EFFECT = 0.1
_WAKING = 1e3  # An input that grows by this factor was round-off, and its size alone kept the step short.
_FAR_MOVE = 1e-4  # Relative. States that move further may meet other slopes, even if the inputs stayed.
LONGEST_LAST_STEP = _STEP_TOLERANCE / _LEAST_REMAINDER


@helper
def _settle_on_simulation(run: Run) -> bool:
    """Close the gaps by a simulation, if that meets the constraints at the same cost."""
    true = simulated(run, run.iterate.point)
    is_dearer = true.cost - run.iterate.cost > _SAME_COST * abs(run.iterate.cost)
    if is_dearer or not meets_constraints(run, true, ROUND_OFF, ROUND_OFF):
        return False
    adopt_simulation(run)
    return True


@helper
def converged(run: Run, size: float, state_move: float) -> bool:
    """Whether the iterate is feasible, and steps that shrink at this rate leave little to go."""
    step = run.step
    iterate = run.iterate
    before = step.origin
    largest = 0.0
    is_waking = False
    for c in range(len(iterate.input_size)):
        largest = max(largest, iterate.input_size[c])
        is_waking |= iterate.input_size[c] > _WAKING * before.input_size[c]
    run.largest_input = max(run.largest_input, largest)
    if largest < _VANISHED * run.largest_input:
        return _settle_on_simulation(run)
    if not is_trusted(run) and state_move > _FAR_MOVE:
        return False
    solves_all = step.exact and is_trusted(run) and not step.damping
    effect = max(abs(step.curvature), _SEEN_EFFECT * abs(iterate.cost - before.cost))
    is_idle = effect <= (_NEGLIGIBLE_EFFECT if run.has_cost else FLAT) * abs(before.cost)
    if is_idle and is_waking:
        return False
    if solves_all or size < _NEGLIGIBLE_STEP or is_idle:
        if meets_constraints(run, iterate, ROUND_OFF, ROUND_OFF):
            return True
        # A lifted step's gaps are small beside its units, which 0 is not.
        return solves_all and run.is_lifted and _settle_on_simulation(run)
    return _leaves_little(run, size) and meets_constraints(run, iterate, _GAP_TOLERANCE, 0.0)


@helper
def _leaves_little(run: Run, size: float) -> bool:
    rate = min(size / run.last_size, _SLOWEST_RATE) if 0 < run.last_size < math.inf else _FIRST_RATE
    return size * max(rate / (1 - rate), _LEAST_REMAINDER) <= _STEP_TOLERANCE


@helper
def may_converge(run: Run, size: float, state_move: float) -> bool:
    """Whether a step of this size is likely to be the last."""
    return not run.step.remaining and state_move < _FAR_MOVE and _leaves_little(run, size)
