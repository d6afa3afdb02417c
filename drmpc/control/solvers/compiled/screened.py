"""A dense QP whose many rows are screened: only the worst scenario of each step and constraint is taken in.

    minimise ½ dᵀ H d + gᵀ d + soft penalties   subject to   lower ≤ d ≤ upper,   rows ≤ 0

Rows are added until none is violated, so the result is exact. A group is one constraint at one step, and a key is
group × members + scenario. Whoever owns the rows supplies them through two hooks.
"""

import math

import numpy as np

from drmpc._shared.jit import helper, helper_inline, jit_bare
from drmpc._shared.lanes import (
    LANES,
    PANEL,
    larger,
    largest,
    load,
    load_panel,
    padded,
    spread,
    spread_panel,
    store,
)
from drmpc._shared.structs import Hook, Integers, Matrix, Struct, Vector, bound, call
from drmpc.control.solvers.compiled.active_set import (
    BROKE_DOWN,
    INFEASIBLE,
    OPTIMAL,
    PRIMAL_TOLERANCE,
    ActiveSet,
    add_slack,
    enlarge,
    restart,
)
from drmpc.control.solvers.compiled.dense import factorise
from drmpc.control.solvers.compiled.tolerances import (
    DIAGONAL_ROUND_OFF,
    INSIDE,
    LEAST_DAMPING,
    PROXIMAL,
    ROUND_OFF,
    TINY,
    USABLE_TOLERANCE,
)

_IMMOVABLE = 1e-12  # A relative slope that is only round-off.
NEAR = 0.01  # Rows within this share of their scale from the limit are in the first QP.
_MAX_ROUNDS = 200
_FLAT_PROXIMAL = 1e-12  # Relative to the Hessian, where there is no gradient to measure against.
# A slack needs curvature. It is this share of the cost's own along the row, within these shares of the price.
_SLACK_CURVATURE = 1e-5
_LEAST_SLACK_CURVATURE = 1e-8
_MOST_SLACK_CURVATURE = 1e-3
# How far a hard row may be violated: not, by its tolerance, by a slack.
_STRICT, _TOLERANT, _ELASTIC = range(3)


class ScreenedQP(Struct):
    """One QP after another. The rows taken in so far are `dense.matrix` @ d ≤ `bound`, each relative to its scale.

    The owner fills the cost, `dense.lower`, `dense.upper`, `dense.unit` and `scale`, and calls `begin`. Then it calls
    `factorise`, unless the Hessian is that of the QP before, and `solve`, and if that is infeasible `least_violation`.

    Args:
        size: The number of decisions.
        rows: The number of constraints.
        steps: The groups of each.
    """

    worst: Hook  # Fills `worst_values` and `worst_keys` with each group's largest row at `d`, which is 0 if given 1.
    # Fills `dense.matrix` and `bound` with the gradients and values at 0, from the given row on.
    gather: Hook
    begin: Hook  # Takes in the rows that are near at 0, those that were active before, and if given 1 all so far.
    # Adds to the Hessian's diagonal, for a linear cost and for `damping`. 0 if it is not finite.
    regularise: Hook
    factorise: Hook  # 0 if the Hessian is not definite.
    solve: Hook
    least_violation: Hook
    make_room: Hook
    dense: ActiveSet
    members: int
    steps: int
    hessian: Matrix  # Its lower triangle
    gradient: Vector
    damping: float
    floor: float  # The relative curvature that `regularise` added for a linear cost.
    factor: Matrix
    inverse: Matrix
    # By constraint
    scale: Vector
    tolerances: Vector
    softness: Vector
    # By group
    penalties: Vector
    worst_values: Vector
    worst_keys: Integers
    at_zero: Vector
    slack_of_group: Integers
    # By row taken in
    taken: int
    keys: Integers
    bound: Vector
    # The solution
    d: Vector
    actives: int
    active_keys: Integers
    multipliers: Vector
    remaining: float  # The relative violation that no d avoids.
    softened: bool  # A soft row is violated, before or after the step.

    def __init__(self, size: int, rows: int, steps: int) -> None:
        groups = rows * steps
        super().__init__(dense=ActiveSet(size), steps=steps, make_room=self._make_room)
        self.begin = bound(_begin, self)
        self.regularise = bound(_regularise, self)
        self.factorise = bound(_factorise, self)
        self.solve = bound(_solve, self)
        self.least_violation = bound(_least_violation, self)
        enlarge(self, ("hessian", "factor", "inverse"), (size, padded(size)))
        enlarge(self, ("gradient", "d"), (padded(size),))
        enlarge(self, ("scale",), (rows,))
        enlarge(self, ("worst_values", "at_zero"), (groups,))
        enlarge(self, ("worst_keys", "slack_of_group"), (groups,), np.int64)
        self._resize_rows()

    def _make_room(self, _: int) -> int:
        self.dense.make_room(0)
        self._resize_rows()
        return 0

    def _resize_rows(self) -> None:
        enlarge(self, ("bound", "multipliers"), self.dense.limit.shape)
        enlarge(self, ("keys", "active_keys"), self.dense.limit.shape, np.int64)


@helper_inline
def _take(qp: ScreenedQP, key: int) -> None:
    for row in range(qp.taken):
        if qp.keys[row] == key:
            return
    if qp.taken == len(qp.keys):
        call(qp.make_room, 0)
    qp.keys[qp.taken] = key
    qp.taken += 1


@helper
def _gather(qp: ScreenedQP, first: int) -> None:
    """Get the rows from `first` on, and make each relative to its scale."""
    if first == qp.taken:
        return
    call(qp.gather, first)
    dense = qp.dense
    matrix = dense.matrix
    for row in range(first, qp.taken):
        constraint = qp.keys[row] // (qp.members * qp.steps)
        relative = 1 / qp.scale[constraint]
        steepest = spread(0.0)
        for j in range(0, dense.size, LANES):
            steepest = larger(abs(load(matrix, (row, j)) * load(dense.unit, j)), steepest)
        length = largest(steepest) * relative
        is_movable = length > _IMMOVABLE
        # What the inputs cannot move need only be within its tolerance.
        room = -INSIDE if is_movable else qp.tolerances[constraint] * relative
        qp.bound[row] = room - qp.bound[row] * relative
        dense.length[row] = min(length, 1.0) if is_movable else 1.0
        for j in range(0, dense.size, LANES):
            store(matrix, (row, j), load(matrix, (row, j)) * (relative if is_movable else 0.0))


@jit_bare
def _begin(qp: ScreenedQP, keeps_rows: int) -> int:
    if not keeps_rows:
        qp.taken = 0
        for place in range(qp.actives):
            _take(qp, qp.active_keys[place])
    for j in range(0, qp.dense.size, PANEL):
        store(qp.d, j, spread_panel(0.0))
    call(qp.worst, 1)
    for constraint in range(len(qp.scale)):
        near = -NEAR * qp.scale[constraint]
        for group in range(constraint * qp.steps, (constraint + 1) * qp.steps):
            qp.at_zero[group] = qp.worst_values[group]
            if qp.at_zero[group] > near:
                _take(qp, qp.worst_keys[group])
    _gather(qp, 0)
    return 0


@jit_bare
def _regularise(qp: ScreenedQP, _: int) -> int:
    dense = qp.dense
    unit = dense.unit
    slope = 0.0
    curvature = 0.0
    health = 0.0
    for j in range(dense.size):
        slope = max(slope, abs(qp.gradient[j] * unit[j]))
        curvature = max(curvature, abs(qp.hessian[j, j]) * unit[j] * unit[j])
        health += qp.gradient[j] * unit[j] + qp.hessian[j, j]
    for row in range(qp.taken if slope == 0 else 0):  # Then only the soft rows' penalties pull.
        group = qp.keys[row] // qp.members
        price = qp.penalties[group] * qp.scale[group // qp.steps]
        for j in range(dense.size if price < math.inf else 0):
            slope = max(slope, abs(price * dense.matrix[row, j] * unit[j]))
    qp.floor = PROXIMAL * slope if PROXIMAL * slope > 0 else _FLAT_PROXIMAL * curvature
    if qp.floor == 0:
        qp.floor = 1.0
    for j in range(dense.size):
        added = (qp.floor + qp.damping * slope) / (unit[j] * unit[j])
        qp.hessian[j, j] += added + DIAGONAL_ROUND_OFF * abs(qp.hessian[j, j])
    return 1 if abs(health) < math.inf else 0


@jit_bare
def _factorise(qp: ScreenedQP, _: int) -> int:
    return 1 if factorise(qp.hessian, qp.dense.size, qp.factor, qp.inverse) else 0


@helper_inline
def _room(qp: ScreenedQP, constraint: int, leeway: int) -> float:
    """A plant that rides a limit with saturated inputs may end a round-off beyond it."""
    if leeway != _TOLERANT:
        return 0.0
    return USABLE_TOLERANCE * qp.tolerances[constraint] / qp.scale[constraint] + INSIDE


@helper
def _soft_slack(qp: ScreenedQP, row: int, group: int) -> int:
    """A new slack for the group, whose first row this is."""
    dense = qp.dense
    scale = qp.scale[group // qp.steps]
    price = qp.penalties[group] * scale
    reach = 0.0
    for j in range(dense.size):
        reach += dense.matrix[row, j] * dense.matrix[row, j] / qp.hessian[j, j]
    curvature = max(_SLACK_CURVATURE / (reach + TINY), _LEAST_SLACK_CURVATURE * price)
    curvature = min(curvature, _MOST_SLACK_CURVATURE * price)
    # The curvature is centred on the slack's present value, so leaves no bias.
    return add_slack(dense, curvature, price - curvature * max(qp.at_zero[group] / scale, 0.0))


@helper
def _hand_over(qp: ScreenedQP, leeway: int) -> None:
    """Give the dense QP the rows that it lacks."""
    dense = qp.dense
    for row in range(dense.rows, qp.taken):
        group = qp.keys[row] // qp.members
        constraint = group // qp.steps
        is_soft = qp.penalties[group] < math.inf
        dense.limit[row] = qp.bound[row] + _room(qp, constraint, leeway)
        dense.is_met[row] = 0
        dense.slack[row] = 0
        dense.give[row] = 0.0
        if leeway == _ELASTIC:
            dense.slack[row] = dense.size
            dense.give[row] = qp.softness[constraint]
            dense.limit[row] = math.inf if is_soft else qp.bound[row]
        elif is_soft:
            if not qp.slack_of_group[group]:
                qp.slack_of_group[group] = _soft_slack(qp, row, group)
            dense.slack[row] = qp.slack_of_group[group]
            dense.give[row] = 1.0
    dense.rows = qp.taken


@helper
def _take_violated(qp: ScreenedQP, leeway: int) -> None:
    """Take in the worst row of each group that `d` violates by more than it may."""
    x = qp.dense.x
    for constraint in range(len(qp.scale)):
        room = _room(qp, constraint, leeway) + PRIMAL_TOLERANCE
        if leeway == _ELASTIC:
            room += x[qp.dense.size] * qp.softness[constraint]
        for group in range(constraint * qp.steps, (constraint + 1) * qp.steps):
            given = x[qp.slack_of_group[group]] if qp.slack_of_group[group] else 0.0
            is_ignored = leeway == _ELASTIC and qp.penalties[group] < math.inf
            if qp.worst_values[group] > (room + given) * qp.scale[constraint] and not is_ignored:
                _take(qp, qp.worst_keys[group])


@helper
def _screen(qp: ScreenedQP, leeway: int) -> int:
    """Solve and add rows in turn. The dense QP must be at its start."""
    dense = qp.dense
    for group in range(len(qp.slack_of_group)):
        qp.slack_of_group[group] = 0
    for _ in range(_MAX_ROUNDS):
        _hand_over(qp, leeway)
        outcome = call(dense.minimise, 0)
        if outcome != OPTIMAL:
            return outcome
        for j in range(dense.size):
            qp.d[j] = dense.x[j]
        call(qp.worst, 0)
        _take_violated(qp, leeway)
        if qp.taken == dense.rows:
            _report(qp, leeway)
            return OPTIMAL
        _gather(qp, dense.rows)
    return BROKE_DOWN


@helper
def _report(qp: ScreenedQP, leeway: int) -> None:
    """Fill the keys of the rows with a multiplier, and those multipliers in the problem's own units."""
    dense = qp.dense
    qp.actives = 0
    # A row that only keeps an elastic step short is in no conflict.
    least = ROUND_OFF * dense.x[dense.size] if leeway == _ELASTIC else 0.0
    for place in range(dense.actives):
        row = dense.active[place]
        if row >= 0 and dense.multipliers[place] > least:
            key = qp.keys[row]
            qp.active_keys[qp.actives] = key
            qp.multipliers[qp.actives] = dense.multipliers[place] / qp.scale[key // (qp.members * qp.steps)]
            qp.actives += 1
    qp.softened = False
    for group in range(len(qp.slack_of_group) if dense.variables > dense.size else 0):
        slack = qp.slack_of_group[group]
        if slack and (dense.x[slack] > 0 or qp.at_zero[group] > 0):
            qp.softened = True


@jit_bare
def _solve(qp: ScreenedQP, _: int) -> int:
    dense = qp.dense
    qp.remaining = 0.0
    for leeway in range(_ELASTIC):
        for k in range(dense.size):
            for j in range(0, dense.size, PANEL):
                store(dense.basis, (k, j), load_panel(qp.inverse, (k, j)))
        restart(dense, qp.gradient)
        outcome = _screen(qp, leeway)
        if outcome != INFEASIBLE:
            return outcome
    return INFEASIBLE


@jit_bare
def _least_violation(qp: ScreenedQP, _: int) -> int:
    """min t² + damping ‖d / unit‖², where every hard row may be violated by t × its softness × its scale."""
    dense = qp.dense
    for k in range(dense.size):
        for j in range(0, dense.size, PANEL):
            store(dense.basis, (k, j), spread_panel(0.0))
        dense.basis[k, k] = dense.unit[k] / math.sqrt(LEAST_DAMPING + qp.damping)
        qp.d[k] = 0.0
    restart(dense, qp.d)
    slack = add_slack(dense, 1.0, 0.0)
    outcome = _screen(qp, _ELASTIC)
    qp.remaining = max(dense.x[slack], INSIDE)
    return outcome
