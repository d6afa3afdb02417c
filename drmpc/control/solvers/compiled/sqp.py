"""Sequential quadratic programming with multiple shooting and a filter line search.

It uses the cost's Hessian until steps stop halving, and then the Lagrangian's. While steps are short and whole, the
Hessian of the step before is kept.

Where costs or rows have convex kinks, a QP on their present pieces is a relaxation. Its step stands as long as it
reaches no other piece. From the first that does, or that a kink holds up, the run is lifted: the heights join the QP.
"""

import math

from drmpc._shared.jit import helper, helper_inline, jit_bare
from drmpc._shared.structs import Cube, Hook, Matrix, Struct, Vector, call
from drmpc.control.solvers.compiled.line_search import LineSearch, ensure_costate, infeasibility
from drmpc.control.solvers.compiled.measure import LARGEST, SCALE, extent, is_feasible
from drmpc.control.solvers.compiled.nodes import (
    COST_HESSIAN,
    EXACT_HESSIAN,
    KEPT_HESSIAN,
    MEAN_HESSIAN,
    Nodes,
    Point,
    Proposal,
    evaluate,
)
from drmpc.control.solvers.compiled.outcomes import PROPOSED
from drmpc.control.solvers.compiled.tolerances import FLAT, ROUND_OFF, UNBOUNDED
from drmpc.control.solvers.compiled.trajectories import copy_nodes, error_bound, simulate

(  # How a run ends.
    SOLVED,
    AT_KINK,
    FEASIBLE_IN_BUDGET,
    OUT_OF_BUDGET,
    LEAST_VIOLATION,
    START_NOT_FINITE,
    TOO_COARSE,
    NO_CONVERGENCE,
    STALLED,
    NO_BOTTOM,
    NO_STEP,
    _GOES_ON,
) = range(12)
MAX_ITERATIONS = 150
RECENT = 2  # Under a budget, so many earlier iterates are kept, since one may be the last that is feasible.
_CHECKS = (5, 20)  # The iterations at which slow progress has the discretisation checked.

# Convergence. A step's size is its largest move of an input, relative to that input's size, and the rate is the
# ratio of two sizes in a row. The error that remains is about size × rate / (1 - rate).
_STEP_TOLERANCE = 1e-5  # On that error.
_GAP_TOLERANCE = 1e-10
_FIRST_RATE = 0.5  # Assumed until there are two steps.
_SLOWEST_RATE = 0.9
_LEAST_REMAINDER = 0.03  # However fast the rate, this share of the last step is taken to remain.
_NEGLIGIBLE_STEP = 1e-9
_UNJUDGED_STEP = 1e-6  # Round-off would have the line search judge it at random.
_NEGLIGIBLE_EFFECT = 1e-15  # Relative to the cost.
# An optimum at exactly 0 has no scale: each step only leaves the round-off of the one before, in the gaps too.
_VANISHED = 1e-50  # Relative to the largest input so far.
_SAME_COST = 1e-6  # Relative.
_SEEN_EFFECT = (
    0.1  # The weight of the cost's real change, which has round-off in it, beside the predicted one.
)
_WAKING = 1e3  # An input that grows by this factor was round-off, and its size alone kept the step short.
_SLOW_RATE = 0.4  # Above this the exact Hessian takes over.
_SLOW_RATE_IF_EXPECTED = 0.1  # The same, if the solve before needed it.
_KEEPS_HESSIAN = 0.05  # While the inputs and states have moved by less than this share since it was made.

# Damping adds curvature to the QP, relative to its gradient, as in Levenberg and Marquardt's method.
_SHORT = 0.3  # After a step cut below this share, the next is damped.
_DAMPING_AFTER_SHORT = 1e-3  # At least this, and this many times the last.
_GROWTH_AFTER_SHORT = 4
_DAMPING_AFTER_REJECTED = 1e-2
_GROWTH_AFTER_REJECTED = 100
_DECAY_AFTER_FULL = 8
_STALLED_IF_SHORT = 1e5  # With more damping than this, the run gives up.
_STALLED_IF_REJECTED = 1e3
_STALLED_AT_KINK = (
    1e2  # Sooner where the problem is not smooth, since the run would zigzag across a kink for good.
)
_KINK_DAMPING = 0.1  # Steps that are small only under more than this show no optimum.
_FAR_MOVE = 1e-4  # Relative. States that move further may meet other slopes, even if the inputs stayed.

_SETTLED = 0.01  # An elastic step that changes the violation by less than this share has found the least.


class Run(Struct):
    """One run from one start."""

    nodes: Nodes
    step: Proposal
    search: LineSearch
    iterate: Point
    spare: Point
    # The subproblem's hooks. The first three return `PROPOSED`, or why they failed.
    propose: Hook  # It is given the kind of Hessian.
    propose_lifted: Hook  # It is given 1 if the last step's costate may give the dynamics their curvature.
    differentiate: Hook
    search_line: Hook
    crosses_kink: Hook
    straddles_kink: Hook
    is_rough: Hook  # Whether the discretisation will have to be refined anyway.
    clock: Hook  # In nanoseconds
    # Of the problem
    is_linear_quadratic: bool
    is_smooth: bool
    has_cost: bool
    has_epigraph: bool
    refines: bool
    # Of this run
    expects_curvature: bool
    deadline: float  # In nanoseconds
    most_iterations: float
    # What it has found
    iterations: int
    has_step: bool
    curved: bool
    is_lifted: bool
    failure: int  # Of the last proposal
    elastic_steps: int
    first_shortfall: float  # What the first of them expected to leave.
    violation: float  # What the last of them started from.
    error: float  # A bound on the discretisation's
    # What it goes on from
    hessian: int  # The kind for the next step, unless that is curved.
    drift: float  # How far the iterate has moved since the Hessian was made.
    last_size: float
    largest_input: float  # That any step has led to.
    moves: Vector  # Each variable's largest in the last step.
    kept: int
    recent: Cube  # Their w, and then that of the start.


@helper_inline
def _is_feasible(run: Run, point: Point, gaps: float, round_off: float) -> bool:
    return is_feasible(point.cost, point.summary, run.nodes.tolerances, gaps, round_off)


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
    is_curved = run.curved and run.has_step and not step.remaining
    step.origin = run.iterate
    if not run.is_lifted:
        failure = NO_STEP
        if is_curved:
            step.has_costate &= run.nodes.scenarios.has_recourse
            ensure_costate(run.search)
            call(run.differentiate, 0)
            failure = call(run.propose, EXACT_HESSIAN)
        if failure:  # Far from a solution the exact Hessian can be too indefinite. The cost's own is safer.
            failure = call(run.propose, COST_HESSIAN if run.curved else run.hessian)
        if not run.has_epigraph or (not failure and not call(run.crosses_kink, 0)):
            return failure
        _lift(run)
        is_curved = False
    return call(run.propose_lifted, is_curved)


@helper
def _simulated(run: Run, w: Matrix) -> Point:
    """The spare point, at the trajectories that the policy in `w` really gives."""
    simulate(run.nodes.scenarios, w, run.nodes.substeps, run.spare.point)
    evaluate(run.nodes, run.spare, 1)
    return run.spare


@helper
def _settle_on_simulation(run: Run) -> bool:
    """Close the gaps by a simulation, if that meets the constraints at the same cost."""
    true = _simulated(run, run.iterate.point)
    is_dearer = true.cost - run.iterate.cost > _SAME_COST * abs(run.iterate.cost)
    if is_dearer or not _is_feasible(run, true, ROUND_OFF, ROUND_OFF):
        return False
    run.spare = run.iterate
    run.iterate = true
    return True


@helper
def _converged(run: Run, size: float, state_move: float, is_trusted: bool) -> bool:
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
    if not is_trusted and state_move > _FAR_MOVE:
        return False
    solves_all = step.exact and is_trusted and not step.damping
    effect = max(abs(step.curvature), _SEEN_EFFECT * abs(iterate.cost - before.cost))
    is_idle = effect <= (_NEGLIGIBLE_EFFECT if run.has_cost else FLAT) * abs(before.cost)
    if is_idle and is_waking:
        return False
    if solves_all or size < _NEGLIGIBLE_STEP or is_idle:
        if _is_feasible(run, iterate, ROUND_OFF, ROUND_OFF):
            return True
        # A lifted step's gaps are small beside its units, which 0 is not.
        return solves_all and run.is_lifted and _settle_on_simulation(run)
    rate = min(size / run.last_size, _SLOWEST_RATE) if 0 < run.last_size < math.inf else _FIRST_RATE
    remainder = size * max(rate / (1 - rate), _LEAST_REMAINDER)
    return remainder <= _STEP_TOLERANCE and _is_feasible(run, iterate, _GAP_TOLERANCE, 0.0)


@helper
def _at_rest(run: Run) -> int:
    """The outcome once the steps have died out, unless the heights may take the run further."""
    may_straddle = run.curved and not run.is_smooth and not run.is_lifted
    if may_straddle:
        ensure_costate(run.search)
    if run.step.damping <= _KINK_DAMPING and not (may_straddle and call(run.straddles_kink, 0)):
        return SOLVED
    if not _may_lift(run):
        return AT_KINK
    _lift(run)
    return _GOES_ON


@helper
def _largest_move(run: Run, first: int, sizes: Vector, stop: int) -> float:
    """That of the variables from `first` to before `stop`, relative to their `sizes`."""
    largest = 0.0
    for i in range(first, stop):
        largest = max(largest, run.moves[i] / sizes[i - first] if run.moves[i] else 0.0)
    return largest


@helper
def _keep(run: Run, place: int) -> None:
    for i in range(run.nodes.m):
        copy_nodes(run.iterate.point, i, 0, run.recent[place], i, 0, run.recent.shape[2])


@helper
def _adapt(run: Run, size: float, state_move: float) -> None:
    """Choose the next step's Hessian and damping from how this one went."""
    step = run.step
    length = run.search.length
    slow_rate = _SLOW_RATE_IF_EXPECTED if run.expects_curvature else _SLOW_RATE
    is_slow = not step.remaining and size > slow_rate * run.last_size
    if is_slow and run.hessian != KEPT_HESSIAN:
        run.curved = not run.is_linear_quadratic
    run.drift = max(size, state_move) + (run.drift if run.hessian == KEPT_HESSIAN else 0.0)
    if length < 1 or run.hessian == COST_HESSIAN:
        run.hessian = COST_HESSIAN
    else:
        may_keep = run.drift < _KEEPS_HESSIAN and not is_slow and not run.expects_curvature
        run.hessian = KEPT_HESSIAN if may_keep else MEAN_HESSIAN
    if length < _SHORT:
        step.damping = max(_GROWTH_AFTER_SHORT * step.damping, _DAMPING_AFTER_SHORT)
    elif length == 1:
        step.damping /= _DECAY_AFTER_FULL
    run.last_size = math.inf if step.remaining else size


@helper
def _take(run: Run, is_tightened: bool) -> int:
    """Move along the step. Return the outcome if that ends the run, and else adapt to how it went."""
    nodes = run.nodes
    step = run.step
    search = run.search
    for i in range(nodes.m):
        run.moves[i] = extent(step.change, i)
    is_trusted = run.is_linear_quadratic or (run.is_lifted and step.exact)
    is_unjudged = _largest_move(run, nodes.n, run.iterate.input_size, nodes.m) < _UNJUDGED_STEP
    call(run.search_line, is_trusted or is_unjudged)
    length = search.length
    if length:
        run.iterate = search.trial
        search.trial = step.origin
    if length < _SHORT and _may_lift(run):
        _lift(run)
        return _GOES_ON
    most_damping = (
        (_STALLED_IF_SHORT if length else _STALLED_IF_REJECTED) if run.is_smooth else _STALLED_AT_KINK
    )
    if length < _SHORT and step.damping > most_damping:
        return STALLED
    if not length:
        run.hessian = COST_HESSIAN
        step.damping = max(_GROWTH_AFTER_REJECTED * step.damping, _DAMPING_AFTER_REJECTED)
        return _GOES_ON
    for input_size in run.iterate.input_size:
        if input_size > UNBOUNDED:
            return NO_BOTTOM
    if min(run.deadline, run.most_iterations) < math.inf:
        _keep(run, run.kept % RECENT)
        run.kept += 1
    size = _largest_move(run, nodes.n, run.iterate.input_size, nodes.m)
    state_move = _largest_move(run, 0, run.iterate.size, nodes.n)
    if not step.remaining and not is_tightened and _converged(run, size, state_move, is_trusted):
        return _at_rest(run)
    _adapt(run, size, state_move)
    return _GOES_ON


@helper
def _leave_room(run: Run, is_last: bool) -> bool:
    """Curvature leaves each iterate a little outside the limits, but the last must be inside. Return if rows moved.

    By how much the next may miss each row is judged by what this one misses.
    """
    nodes = run.nodes
    summary = run.iterate.summary
    gap = 0.0
    for i in range(nodes.n):
        gap = max(gap, summary[LARGEST, i] / summary[SCALE, i])
    is_tightened = False
    for row in range(len(nodes.shift)):
        room = 2 * summary[LARGEST, nodes.n + row] + gap * summary[SCALE, nodes.n + row]
        run.step.room[row] = room if is_last and nodes.penalties[row, 0] == math.inf else 0.0
        is_tightened |= run.step.room[row] > 0
    return is_tightened


@helper
def _violation_is_least(run: Run) -> bool:
    remaining = run.step.remaining
    gap, violation = infeasibility(run.search, run.iterate, run.iterate, run.iterate)
    run.violation = violation
    return violation != 0 and not max(gap, abs(violation - remaining)) > _SETTLED * remaining


@helper
def _out_of_budget(run: Run) -> int:
    """Go to the latest iterate that meets every constraint when it is really simulated."""
    earlier = min(run.kept, RECENT)
    for age in range(earlier + 1):
        true = _simulated(run, run.recent[(run.kept - 1 - age) % RECENT if age < earlier else RECENT])
        is_met = _is_feasible(run, true, ROUND_OFF, 0.0)
        if is_met or (age == 0 and abs(true.cost) < math.inf):
            run.spare = run.iterate
            run.iterate = true
        if is_met:
            return FEASIBLE_IN_BUDGET
    return OUT_OF_BUDGET


@helper
def _iterate(run: Run) -> int:
    step = run.step
    now = 0.0
    for turn in range(MAX_ITERATIONS):
        began = now
        now = float(call(run.clock, 0)) if run.deadline < math.inf else 0.0
        duration = now - began if turn else 0.0
        if turn + 1 > run.most_iterations or now + duration >= run.deadline:
            return _out_of_budget(run)
        if run.refines and turn in _CHECKS and call(run.is_rough, 0):
            return TOO_COARSE
        is_last = turn + 2 > run.most_iterations or now + 2 * duration >= run.deadline
        is_tightened = _leave_room(run, is_last and turn > 0)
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
        outcome = _take(run, is_tightened)
        if outcome != _GOES_ON:
            return outcome
    return NO_CONVERGENCE


@jit_bare
def solve(run: Run, w: Matrix, substeps: int) -> int:
    """Run from `w`, (m, node), and return how it ended."""
    nodes = run.nodes
    data = nodes.scenarios.data
    nodes.substeps = substeps
    for point in (run.iterate, run.spare, run.search.trial):
        for row in range(len(data)):
            copy_nodes(data, row, 0, point.point, nodes.m + row, 0, w.shape[1])
    for i in range(nodes.m):
        copy_nodes(w, i, 0, run.iterate.point, i, 0, w.shape[1])
    if min(run.deadline, run.most_iterations) < math.inf:
        _keep(run, RECENT)
    run.search.takes_sums = nodes.scenarios.has_recourse
    run.search.entries = run.iterations = run.elastic_steps = run.kept = 0
    run.has_step = run.curved = run.is_lifted = False
    run.step.damping = run.largest_input = 0.0
    run.last_size = run.error = math.inf
    run.hessian = MEAN_HESSIAN
    evaluate(nodes, run.iterate, 1)
    outcome = _iterate(run) if abs(run.iterate.cost) < math.inf else START_NOT_FINITE
    if run.refines and outcome <= FEASIBLE_IN_BUDGET:
        run.error = error_bound(nodes.scenarios, run.iterate.point, run.iterate.values, substeps)
    return outcome
