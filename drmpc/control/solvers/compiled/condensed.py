"""The SQP subproblem for policies with one decision per block of steps: shared inputs, and feedback."""

import math

from drmpc._shared.jit import helper, jit_bare
from drmpc._shared.lanes import LANES, load, spread, store
from drmpc._shared.structs import Hook, Matrix, Struct, Vector, call
from drmpc.control.solvers.compiled.active_set import INFEASIBLE, OPTIMAL
from drmpc.control.solvers.compiled.condensing import Condensing, is_of_all
from drmpc.control.solvers.compiled.dense import dot
from drmpc.control.solvers.compiled.likeness import are_alike
from drmpc.control.solvers.compiled.measure import SCALE
from drmpc.control.solvers.compiled.nodes import (
    COST_HESSIAN,
    EXACT_HESSIAN,
    KEPT_HESSIAN,
    Nodes,
    Proposal,
    fill_row_gradient,
)
from drmpc.control.solvers.compiled.outcomes import (
    NO_LEAST_VIOLATION,
    NOT_FINITE,
    PROPOSED,
    QP_BROKE_DOWN,
    TOO_UNSTABLE,
)
from drmpc.control.solvers.compiled.passes import (
    backward,
    bend,
    fill_row_gradients,
    fill_rows,
    find_worst,
    forward,
)
from drmpc.control.solvers.compiled.screened import NEAR, ScreenedQP
from drmpc.control.solvers.compiled.waking import wake

# If the first input's curvature is this many times a middle one's, the plant may be unstable.
_SUSPECT_GROWTH = 1e3
# An elastic step may be this many times longer than an ordinary one.
_ELASTIC_REACH = 3.0
_ELASTIC_REACH_UNBOUNDED = 1e3  # Without bounds, nothing tells how far an input may have to move.


class Condensed(Struct):
    """Proposes steps from a QP in the inputs alone. `fill_worst` and `gather` are that QP's hooks."""

    nodes: Nodes
    step: Proposal
    qp: ScreenedQP
    condensing: Condensing
    by_scenarios: Hook
    by_columns: Hook  # Only if it is centred.
    is_too_unstable: Hook
    convexify: Hook  # Changes the QP's cost so that it is convex.
    is_centred: bool  # A gain acts on held inputs.
    has_last: bool  # The QP has the solution of an ordinary step of this run.
    gradient: Vector
    seed: Matrix
    rows: Matrix  # Under the last d that `fill_worst` saw, (row, node)
    rows_at_zero: Matrix
    near: Vector  # From where on a row may be taken in
    scratch: Matrix


@jit_bare
def fill_worst(condensed: Condensed, is_zero: int) -> int:
    """It also fills the step's `change`."""
    nodes = condensed.nodes
    step = condensed.step
    qp = condensed.qp
    rows = condensed.rows_at_zero if is_zero else condensed.rows
    forward(nodes, step.origin, qp.d, True, 0, step.change)
    fill_rows(nodes, step, rows)
    if not nodes.has_mixtures:
        find_worst(rows, nodes.scenarios.count, condensed.near, qp.worst_values, qp.worst_keys)
    return 0


@jit_bare
def gather(condensed: Condensed, first: int) -> int:
    nodes = condensed.nodes
    qp = condensed.qp
    values = condensed.step.origin.values
    seed = condensed.seed
    end = values.shape[1]
    if not condensed.is_centred:
        fill_row_gradients(nodes, values, qp.keys, first, qp.taken, condensed.scratch, qp.dense.matrix)
    for index in range(first, qp.taken):
        row, node = divmod(qp.keys[index], end)
        qp.bound[index] = condensed.rows_at_zero[row, node]
        if condensed.is_centred:  # Then each scenario moves the others.
            for i in range(nodes.m):
                for at in range(0, end, LANES):
                    store(seed, (i, at), spread(0.0), end - at)
            for entry in range(nodes.rows.starts[row], nodes.rows.starts[row + 1]):
                seed[nodes.rows.columns[entry], node] = values[nodes.rows.entries[entry], node]
            for j in range(0, qp.dense.matrix.shape[1], LANES):
                store(qp.dense.matrix, (index, j), spread(0.0))
            backward(nodes, values, 0, seed, qp.dense.matrix[index])
    return 0


@jit_bare
def fill_costate(condensed: Condensed, _: int) -> int:
    step = condensed.step
    fill_row_gradient(condensed.nodes, step, step.origin.values, 1.0, step.costate)
    backward(condensed.nodes, step.origin.values, 0, step.costate, condensed.gradient)
    return 0


@helper
def _fill_bounds(condensed: Condensed) -> None:
    """The bounds and units of d, and the rows' scales. Under feedback the inputs' bounds are rows instead."""
    nodes = condensed.nodes
    scenarios = nodes.scenarios
    origin = condensed.step.origin
    dense = condensed.qp.dense
    nu = nodes.m - nodes.n
    for block in range(len(scenarios.block_starts) - 1):
        for c in range(nu):
            u = origin.point[nodes.n + c, scenarios.block_starts[block] * scenarios.count]
            dense.lower[block * nu + c] = -math.inf if nodes.bound_rows else scenarios.lower[c] - u
            dense.upper[block * nu + c] = math.inf if nodes.bound_rows else scenarios.upper[c] - u
            dense.unit[block * nu + c] = max(origin.size[nodes.n + c], nodes.input_reach[c])
    for row in range(len(nodes.shift)):
        condensed.qp.scale[row] = origin.summary[SCALE, nodes.n + row]
        condensed.near[row] = -NEAR * condensed.qp.scale[row]


@helper
def _fill_gradient(condensed: Condensed, is_exact: bool) -> None:
    """The gradient by d, at the step's `change`, which only closes the gaps."""
    nodes = condensed.nodes
    step = condensed.step
    values = step.origin.values
    seed = condensed.seed
    end = seed.shape[1]
    pattern = step.exact_pattern if is_exact else nodes.hessian
    bend(
        nodes,
        step,
        pattern,
        step.exact_entries if is_exact else values,
        condensed.condensing.weights,
        0,
        seed,
    )
    for i in range(nodes.m):
        row = nodes.cost_row + 1 + i
        for node in range(end if nodes.has_mixtures else 0):
            seed[i, node] += step.mixture[node % len(step.mixture)] * values[row, node]
        for at in range(0, 0 if nodes.has_mixtures else end, LANES):
            store(seed, (i, at), load(values, (row, at), end - at) + load(seed, (i, at), end - at), end - at)
    backward(nodes, values, 0, seed, condensed.gradient)
    for j in range(condensed.qp.dense.size):
        condensed.qp.gradient[j] = condensed.gradient[j]


@helper
def _factorise(condensed: Condensed, kind: int) -> int:
    qp = condensed.qp
    nodes = condensed.nodes
    if not is_of_all(kind) and not are_alike(nodes, condensed.step.origin, condensed.condensing.ones):
        kind = COST_HESSIAN
    is_coupled = condensed.is_centred and is_of_all(kind)
    call(condensed.by_columns if is_coupled else condensed.by_scenarios, kind)
    first = 0.0
    middle = 0.0
    for c in range(nodes.m - nodes.n):
        j = min(qp.dense.size // 2 + c, qp.dense.size - 1)
        first = max(first, abs(qp.hessian[c, c]))
        middle = max(middle, abs(qp.hessian[j, j]))
    if first > _SUSPECT_GROWTH * middle and call(condensed.is_too_unstable, 0):
        return TOO_UNSTABLE
    if not call(qp.regularise, 0):
        return NOT_FINITE
    condensed.step.may_keep = call(qp.factorise, 0) == 1
    if not condensed.step.may_keep and not (call(condensed.convexify, 0) and call(qp.factorise, 0)):
        return QP_BROKE_DOWN
    return PROPOSED


@jit_bare
def propose(condensed: Condensed, kind: int) -> int:
    """Fill the step: the QP's, or else the elastic one that violates the rows least. `kind` names the Hessian."""
    nodes = condensed.nodes
    step = condensed.step
    qp = condensed.qp
    dense = qp.dense
    qp.damping = step.damping
    qp.actives *= condensed.has_last
    _fill_bounds(condensed)
    outcome = OPTIMAL
    for is_woken in range(2):
        call(qp.begin, 0)
        _fill_gradient(condensed, kind == EXACT_HESSIAN)
        if kind != KEPT_HESSIAN or is_woken:
            failure = _factorise(condensed, kind)
            if failure:
                condensed.step.may_keep = False
                return failure
        outcome = call(qp.solve, 0)
        condensed.has_last = outcome == OPTIMAL
        condensed.step.may_keep &= not is_woken and not step.damping
        if outcome != OPTIMAL or is_woken or not wake(qp, condensed.gradient, nodes.input_floor):
            break
    if outcome == INFEASIBLE:
        for j in range(dense.size):
            is_bounded = nodes.input_reach[j % len(nodes.input_reach)] > 0
            dense.unit[j] *= _ELASTIC_REACH if is_bounded else _ELASTIC_REACH_UNBOUNDED
        call(qp.begin, 1)
        if call(qp.least_violation, 0) != OPTIMAL:
            return NO_LEAST_VIOLATION
    elif outcome != OPTIMAL:
        return QP_BROKE_DOWN

    step.curvature = 0.0
    for j in range(dense.size):
        step.curvature += dot(qp.factor, j, qp.d, j + 1) ** 2
    step.remaining = qp.remaining
    step.has_costate = False
    step.exact = False
    step.actives = 0 if nodes.has_mixtures else qp.actives
    for index in range(step.actives):
        step.keys[index] = qp.active_keys[index]
        step.multipliers[index] = qp.multipliers[index]
    return PROPOSED
