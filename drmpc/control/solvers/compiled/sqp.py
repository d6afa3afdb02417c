"""Sequential quadratic programming with multiple shooting and a filter line search.

Where costs or rows have convex kinks, a QP on their present pieces is a relaxation. Its step stands as long as it
reaches no other piece. From the first that does, or that a kink holds up, the run is lifted: the heights join the QP.
"""

import math

from drmpc._shared.jit import helper, helper_inline, jit_bare
from drmpc._shared.structs import call
from drmpc._shared.types import Array
from drmpc.control.solvers.compiled.budget import (
    clear_room,
    keep,
    lands_inside,
    may_solve,
    now,
    out_of_budget,
)
from drmpc.control.solvers.compiled.convergence import converged, may_converge
from drmpc.control.solvers.compiled.hessian_choice import choose_hessian, has_changed
from drmpc.control.solvers.compiled.line_search import ensure_costate, infeasibility
from drmpc.control.solvers.compiled.measure import extent, fill_outcome
from drmpc.control.solvers.compiled.nodes import (
    COST_HESSIAN,
    EXACT_HESSIAN,
    KEPT_HESSIAN,
    MEAN_COST_HESSIAN,
    MEAN_EXACT_HESSIAN,
    WHOLE,
    evaluate,
)
from drmpc.control.solvers.compiled.outcomes import PROPOSED
from drmpc.control.solvers.compiled.run import (
    AT_KINK,
    FEASIBLE_IN_BUDGET,
    GOES_ON,
    LEAST_VIOLATION,
    NO_BOTTOM,
    NO_CONVERGENCE,
    NO_STEP,
    RECENT,
    SOLVED,
    STALLED,
    START_NOT_FINITE,
    TOO_COARSE,
    Run,
    is_trusted,
    largest_move,
)
from drmpc.control.solvers.compiled.tolerances import PROXIMAL, UNBOUNDED
from drmpc.control.solvers.compiled.trajectories import conform, copy_nodes, error_bound

MAX_ITERATIONS = 150
_CHECKS = (5, 20)  # The iterations at which slow progress has the discretisation checked.
_NEAR_ITERATIONS = 10  # After a longer run, the next tries the mean scenario's curvature again.
_NANOSECONDS = 1e9

_UNJUDGED_STEP = 1e-6  # Round-off would have the line search judge it at random.

# Damping adds curvature to the QP, relative to its gradient, as in Levenberg and Marquardt's method.
_SHORT = 0.3  # After a step cut below this share, the next is damped.
_DAMPING_AFTER_SHORT = 1e-3  # At least this, and this many times the last.
_GROWTH_AFTER_SHORT = 4
_DAMPING_AFTER_REJECTED = 1e-2
_GROWTH_AFTER_REJECTED = 100
_DECAY_AFTER_FULL = 8
_STALLED_IF_SHORT = 1e5  # With more damping than this, the run gives up.
_STALLED_IF_REJECTED = 1e3
_STALLED_AT_KINK = 1e2  # Sooner, since the run would zigzag across a kink for good.
_KINK_DAMPING = 0.1  # Steps that are small only under more than this show no optimum.

_MOST_DOUBTS = 3  # An optimum on the very edge of a piece changes sides with each step.
_SETTLED = 0.01  # An elastic step that changes the violation by less than this share has found the least.


@helper_inline
def _may_lift(run: Run) -> bool:
    return run.has_epigraph and not run.is_lifted


@helper
def _lift(run: Run) -> None:
    """Go on with the heights in the QP. What the steps so far have shown was due to the kinks."""
    run.is_lifted = True
    run.search.takes_sums = False
    run.search.entries = 0
    run.has_step = False
    run.last_size = math.inf
    run.step.damping = 0.0


@helper
def _propose(run: Run) -> int:
    step = run.step
    has_multipliers = run.has_step and not step.remaining
    is_curved = run.curved and has_multipliers
    if run.hessian == KEPT_HESSIAN and has_changed(run.nodes, step.origin, run.iterate):
        run.hessian = MEAN_COST_HESSIAN
    step.origin = run.iterate
    if not run.is_lifted:
        failure = NO_STEP
        if run.hessian == KEPT_HESSIAN:
            failure = call(run.propose, KEPT_HESSIAN)
        elif is_curved or (run.mean_steps >= 0 and has_multipliers):
            step.has_costate &= run.nodes.scenarios.has_recourse
            ensure_costate(run.search)
            call(run.differentiate if is_curved else run.differentiate_mean, 0)
            failure = call(run.propose, EXACT_HESSIAN if is_curved else MEAN_EXACT_HESSIAN)
            run.mean_steps += not is_curved
        if failure:  # Far from a solution the exact Hessian can be too indefinite. The cost's own is safer.
            failure = call(run.propose, COST_HESSIAN if run.curved else max(run.hessian, MEAN_COST_HESSIAN))
        if not run.has_epigraph or (not failure and not call(run.crosses_kink, 0)):
            return failure
        _lift(run)
        is_curved = False
    return call(run.propose_lifted, is_curved)


@helper
def _at_rest(run: Run) -> int:
    """The outcome once the steps have died out, unless the heights may take the run further."""
    if PROXIMAL < run.step.damping <= _KINK_DAMPING and run.doubts < _MOST_DOUBTS:
        run.doubts += 1  # Beside a steep slope, even a little damping stops the other inputs.
        run.step.damping = 0.0
        run.last_size = math.inf
        run.hessian = COST_HESSIAN
        return GOES_ON
    may_straddle = run.curved and not run.is_smooth and not run.is_lifted
    if may_straddle:
        ensure_costate(run.search)
    if run.step.damping <= _KINK_DAMPING and not (may_straddle and call(run.straddles_kink, 0)):
        return SOLVED
    if not _may_lift(run):
        return AT_KINK
    _lift(run)
    return GOES_ON


@helper
def _is_on_new_piece(run: Run) -> bool:
    """Whether a last, short step has left a stiff piece, such as that of max(a, 0)², so that the next may be long."""
    if run.is_smooth or run.is_lifted or run.doubts == _MOST_DOUBTS:
        return False
    is_new = has_changed(run.nodes, run.step.origin, run.iterate)
    run.doubts += is_new
    return is_new


@helper
def _adapt(run: Run, size: float, state_move: float) -> None:
    """Choose the next step's Hessian and damping from how this one went."""
    step = run.step
    length = run.search.length
    choose_hessian(run, size, state_move)
    if length < _SHORT:
        step.damping = max(_GROWTH_AFTER_SHORT * step.damping, _DAMPING_AFTER_SHORT)
    elif length == 1:
        step.damping /= _DECAY_AFTER_FULL
    run.last_size = math.inf if step.remaining else size


@helper
def _take(run: Run) -> int:
    """Move along the step. Return the outcome if that ends the run, and else adapt to how it went."""
    nodes = run.nodes
    step = run.step
    search = run.search
    size = largest_move(run, nodes.n, run.iterate.input_size, nodes.m)
    search.may_end = run.is_smooth and may_converge(
        run, size, largest_move(run, 0, run.iterate.size, nodes.n)
    )
    call(run.search_line, is_trusted(run) or size < _UNJUDGED_STEP)
    length = search.length
    if length:
        run.iterate = search.trial
        search.trial = step.origin
    if length < _SHORT and _may_lift(run):
        _lift(run)
        return GOES_ON
    most_damping = (
        (_STALLED_IF_SHORT if length else _STALLED_IF_REJECTED) if run.is_smooth else _STALLED_AT_KINK
    )
    if length < _SHORT and step.damping > most_damping:
        return STALLED
    if not length:
        run.hessian = COST_HESSIAN
        step.damping = max(_GROWTH_AFTER_REJECTED * step.damping, _DAMPING_AFTER_REJECTED)
        return GOES_ON
    for input_size in run.iterate.input_size:
        if input_size > UNBOUNDED:
            return NO_BOTTOM
    keep(run, run.kept % RECENT)
    run.kept += 1
    size = largest_move(run, nodes.n, run.iterate.input_size, nodes.m)
    state_move = largest_move(run, 0, run.iterate.size, nodes.n)
    if not step.remaining and converged(run, size, state_move) and not _is_on_new_piece(run):
        return _at_rest(run)
    _adapt(run, size, state_move)
    return GOES_ON


@helper
def _violation_is_least(run: Run) -> bool:
    remaining = run.step.remaining
    gap, violation = infeasibility(run.search, run.iterate, run.iterate, run.iterate)
    run.violation = violation
    return violation != 0 and not max(gap, abs(violation - remaining)) > _SETTLED * remaining


@helper
def _iterate(run: Run) -> int:
    step = run.step
    time = 0.0
    is_last = False
    for turn in range(MAX_ITERATIONS):
        began = time
        time = now(run)
        duration = time - began if turn else 0.0
        if turn + 1 > run.most_iterations or time + duration >= run.deadline:
            return out_of_budget(run, run.has_step and not is_last)
        if run.refines and turn in _CHECKS and call(run.is_rough, 0):
            return TOO_COARSE
        is_last = turn + 2 > run.most_iterations or time + 2 * duration >= run.deadline
        run.failure = _propose(run)
        if run.failure != PROPOSED:
            return NO_STEP
        run.has_step = True
        run.iterations += 1
        if step.remaining:
            run.first_shortfall = run.first_shortfall if run.elastic_steps else step.remaining
            run.elastic_steps += 1
            if _violation_is_least(run):
                return LEAST_VIOLATION
        for i in range(run.nodes.m):
            run.moves[i] = extent(step.change, i)
        if is_last and not may_solve(run) and lands_inside(run, False):
            return FEASIBLE_IN_BUDGET
        if run.failure != PROPOSED:
            return NO_STEP
        outcome = _take(run)
        if outcome != GOES_ON:
            return outcome
        if run.search.may_end:
            evaluate(run.nodes, run.iterate, WHOLE)
    return NO_CONVERGENCE


@helper
def _take_guess(run: Run, guess: Array) -> None:
    """Give each point the nodes' data, and the iterate this w."""
    data = run.nodes.scenarios.data
    variables, nodes = guess.shape
    for point in (run.iterate, run.spare, run.search.trial):
        for row in range(len(data)):
            copy_nodes(data, row, 0, point.point, variables + row, 0, nodes)
    for i in range(variables):
        copy_nodes(guess, i, 0, run.iterate.point, i, 0, nodes)


@helper
def _begin(run: Run) -> None:
    keep(run, RECENT)
    clear_room(run)
    run.search.takes_sums = run.nodes.scenarios.has_recourse
    run.search.entries = run.iterations = run.elastic_steps = run.kept = run.doubts = 0
    run.has_step = run.went_back = run.curved = run.is_lifted = False
    run.step.damping = run.largest_input = 0.0
    run.last_size = math.inf
    run.hessian = MEAN_COST_HESSIAN
    run.mean_steps = -1
    evaluate(run.nodes, run.iterate, WHOLE)


@jit_bare
def solve(
    run: Run,
    guess: Array,
    conforms: bool,
    x: Array,
    last_input: Array,
    substeps: int,
    expects_curvature: bool,
    deadline: float,
    most_iterations: float,
    w: Array,
    margins: Array,
    sums: Array,
) -> tuple[int, int, float, float, bool]:
    """Run from a `guess`, (m, node). The arguments before `w` are those of the task, start and budget.

    If it ends with a plan, `w`, `margins` and the zeroed `sums` are filled as in `fill_outcome`.

    Returns:
        How it ended, its iterations, and the `cost`, `error` and `curved` of a `Solution`.
    """
    nodes = run.nodes
    step = run.step
    nodes.substeps = substeps
    run.expects_curvature = expects_curvature
    run.deadline = deadline * _NANOSECONDS
    run.most_iterations = most_iterations
    _take_guess(run, guess)
    if not conforms:
        conform(nodes.scenarios, x, last_input, run.iterate.point)
    _begin(run)
    outcome = _iterate(run) if abs(run.iterate.cost) < math.inf else START_NOT_FINITE

    end = run.iterate
    error = math.inf
    if outcome <= FEASIBLE_IN_BUDGET:
        actives = step.actives if run.has_step else 0
        keys = step.keys[:actives]
        fill_outcome(
            end.point,
            end.values,
            end.summary,
            nodes.n,
            nodes.offsets,
            nodes.kept,
            keys,
            step.multipliers,
            w,
            margins,
            sums,
        )
        if run.refines:
            error = error_bound(nodes.scenarios, end.point, end.values, substeps)
    curved = run.curved and (run.iterations <= _NEAR_ITERATIONS or not run.has_mean)
    return outcome, run.iterations, end.cost, error, curved
