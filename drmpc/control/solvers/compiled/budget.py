"""How an SQP run ends under a budget: with a plan that meets every constraint when it is really simulated.

Curvature leaves each iterate a little outside the limits, so the last step aims inside them.
"""

import math

from drmpc._shared.jit import helper, helper_inline
from drmpc._shared.structs import call
from drmpc.control.solvers.compiled.convergence import LONGEST_LAST_STEP
from drmpc.control.solvers.compiled.line_search import move
from drmpc.control.solvers.compiled.measure import LARGEST
from drmpc.control.solvers.compiled.nodes import (
    COST_HESSIAN,
    KEPT_HESSIAN,
    evaluate_near,
)
from drmpc.control.solvers.compiled.run import (
    FEASIBLE_IN_BUDGET,
    OUT_OF_BUDGET,
    RECENT,
    Run,
    adopt_simulation,
    is_trusted,
    largest_move,
    meets_constraints,
    simulated,
)
from drmpc.control.solvers.compiled.tolerances import ROUND_OFF
from drmpc.control.solvers.compiled.trajectories import copy_nodes, simulate

_MOST_CORRECTIONS = 3
_ROOM_PER_MISS = 2.0


@helper_inline
def now(run: Run) -> float:
    """The time, if it matters."""
    return float(call(run.clock, 0)) if run.deadline < math.inf else 0.0


@helper
def keep(run: Run, place: int) -> None:
    """Put the iterate's w into `recent`, if there is a budget."""
    for i in range(run.nodes.m if min(run.deadline, run.most_iterations) < math.inf else 0):
        copy_nodes(run.iterate.point, i, 0, run.recent[place], i, 0, run.recent.shape[2])


@helper
def clear_room(run: Run) -> None:
    for row in range(len(run.step.room)):
        run.step.room[row] = 0.0


@helper
def _propose_again(run: Run) -> int:
    if run.is_lifted:
        return call(run.propose_lifted, 0)
    return call(run.propose, KEPT_HESSIAN if run.step.may_keep else COST_HESSIAN)


@helper
def lands_inside(run: Run, was_cut: bool) -> bool:
    """Whether the whole step gives a plan, which then is the iterate. Otherwise the step stays as it was.

    Where its simulation misses a row, the QP is solved again with that row further inside. That needs no new
    derivatives, and the miss is of second order. The plan must be no dearer than the step's origin if that is one
    too, or if the step `was_cut` by the line search.
    """
    nodes = run.nodes
    step = run.step
    origin = step.origin
    if step.remaining:
        return False
    corrections = 0
    while True:
        move(step, 1.0, run.aim)
        true = run.spare
        simulate(nodes.scenarios, run.aim, nodes.substeps, true.point)
        evaluate_near(nodes, true, origin)
        if meets_constraints(run, true, ROUND_OFF, 0.0):
            if true.cost > origin.cost and (was_cut or meets_constraints(run, origin, ROUND_OFF, 0.0)):
                break
            adopt_simulation(run)
            return True
        is_late = not step.may_keep and now(run) > run.deadline  # With its Hessian kept, a QP is quick.
        if corrections == _MOST_CORRECTIONS or is_late or not abs(true.cost) < math.inf:
            break
        for row in range(len(step.room)):
            step.room[row] += _ROOM_PER_MISS * true.summary[LARGEST, nodes.n + row]
        corrections += 1
        if _propose_again(run) or step.remaining:
            break
    if corrections:
        clear_room(run)
        run.failure = _propose_again(run)
    return False


@helper
def may_solve(run: Run) -> bool:
    """Whether the step may end the run as solved."""
    nodes = run.nodes
    size = largest_move(run, nodes.n, run.iterate.input_size, nodes.m)
    return size < LONGEST_LAST_STEP or is_trusted(run)


@helper
def out_of_budget(run: Run, may_land: bool) -> int:
    """Go to the latest iterate that gives a plan. If the last step `may_land`, that is tried first."""
    if may_land and lands_inside(run, run.search.length < 1):
        return FEASIBLE_IN_BUDGET
    earlier = min(run.kept, RECENT)
    for age in range(earlier + 1):
        true = simulated(run, run.recent[(run.kept - 1 - age) % RECENT if age < earlier else RECENT])
        is_met = meets_constraints(run, true, ROUND_OFF, 0.0)
        if is_met or (age == 0 and abs(true.cost) < math.inf):
            adopt_simulation(run)
        if is_met:
            run.went_back = age > 0
            return FEASIBLE_IN_BUDGET
    return OUT_OF_BUDGET
