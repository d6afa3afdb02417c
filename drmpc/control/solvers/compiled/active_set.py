"""Goldfarb and Idnani's dual active-set method for a dense QP, to which rows and slacks can be added as it runs.

    minimise ½ xᵀ H x + gᵀ x   subject to   matrix[i] x − give[i] x[slack[i]] ≤ limit[i],   lower ≤ x ≤ upper

It starts at the free minimiser, and takes in one violated constraint after another, so every iterate is optimal for
those so far. With the active normals as the columns of N, it keeps J Jᵀ = H⁻¹ and Jᵀ N = (R; 0). The first rows of
Jᵀ then move x across the active constraints, and the others along them. Only orthogonal transformations change J and R,
and nothing depends on the units of x or of the cost.

A constraint's number is its row, or −1 − j for a bound of variable j.
"""

import math

import numpy as np

from drmpc._shared.jit import helper, helper_inline, jit_bare
from drmpc._shared.lanes import (
    LANES,
    PANEL,
    aligned_zeros,
    fma,
    load,
    load_panel,
    padded,
    spread_panel,
    store,
)
from drmpc._shared.structs import Hook, Integers, Matrix, Struct, Vector, bound, call
from drmpc.control.solvers.compiled.dense import combine, dot

OPTIMAL, INFEASIBLE, BROKE_DOWN, _BLURRED = range(4)
_IMPLIED = 2  # In `side` and `is_met`: the active constraints imply this one, but for round-off.
PRIMAL_TOLERANCE = 1e-11  # Relative to `unit` and to `length`.
# A normal whose part along the active constraints is under this share of it is in their span.
_DEPENDENT = 1e-10
_ROUND_OFF = 1e-14  # Relative to the terms of a sum.
_TURNS_PER_CONSTRAINT = 20
_NONE = -(2**62)
_FIRST_ROWS = 32
_GROWTH = 2


class ActiveSet(Struct):
    """One QP and the state of its solve.

    Args:
        size: The number of variables without the slacks.
    """

    minimise: Hook
    make_room: Hook  # For one more slack if its argument is 1, and else for one more row.
    size: int
    variables: int
    rows: int
    actives: int
    any_implied: bool
    # By variable
    x: Vector
    lower: Vector
    upper: Vector
    unit: Vector
    reach: Vector  # √(H⁻¹)ⱼⱼ, which bounds the round-off in J
    side: Integers  # 1 while its upper bound is active, −1 for its lower one, else 0
    basis: Matrix  # Jᵀ
    # By row
    matrix: Matrix
    limit: Vector
    length: Vector  # How far variables of one `unit` move it, and at most 1.
    slack: Integers
    give: Vector
    is_met: Integers  # 0 unless it is active or implied
    # By active constraint
    active: Integers
    multipliers: Vector
    triangle: Matrix  # Rᵀ
    # Scratch
    image: Vector  # Jᵀ × the entering normal
    shares: Vector  # Of each active normal in it
    direction: Vector

    def __init__(self, size: int) -> None:
        super().__init__(size=size, make_room=self._make_room)
        self.minimise = bound(_minimise, self)
        self._resize_variables(size)
        self._resize_rows(_FIRST_ROWS)

    def _make_room(self, for_slack: int) -> int:
        if for_slack:
            self._resize_variables(self.variables + max(LANES, self.variables - self.size))
        else:
            self._resize_rows(_GROWTH * len(self.limit))
        return 0

    def _resize_variables(self, most: int) -> None:
        vectors = ("x", "lower", "upper", "unit", "reach", "multipliers", "image", "shares", "direction")
        enlarge(self, vectors, (padded(most),))
        enlarge(self, ("side", "active"), (most,), np.int64)
        enlarge(self, ("basis", "triangle"), (most, padded(most)))

    def _resize_rows(self, most: int) -> None:
        enlarge(self, ("limit", "length", "give"), (most,))
        enlarge(self, ("slack", "is_met"), (most,), np.int64)
        enlarge(self, ("matrix",), (most, padded(self.size)))


def enlarge(struct: Struct, names: tuple[str, ...], shape: tuple[int, ...], kind: type = np.float64) -> None:
    """Give these fields a larger shape. They keep what they hold, and are 0 elsewhere."""
    for name in names:
        larger: np.ndarray = aligned_zeros(*shape).view(kind)
        if (held := vars(struct).get(name)) is not None:
            larger[tuple(slice(length) for length in held.shape)] = held
        setattr(struct, name, larger)


@helper
def restart(qp: ActiveSet, gradient: Vector) -> None:
    """Go to the free minimiser, with no slack or row. The first rows of `basis` must hold a Jᵀ, padded with 0."""
    size = qp.size
    basis = qp.basis
    qp.variables = size
    qp.rows = 0
    qp.actives = 0
    for j in range(0, size, PANEL):
        squares = spread_panel(0.0)
        for k in range(size):
            row = load_panel(basis, (k, j))
            squares = fma(row, row, squares)
        store(qp.reach, j, squares)
    for k in range(size):
        qp.reach[k] = math.sqrt(qp.reach[k])
        qp.side[k] = 0
        qp.image[k] = -dot(basis, k, gradient, size)
    combine(basis, 0, size, qp.image, size, qp.x)


@helper
def add_slack(qp: ActiveSet, curvature: float, slope: float) -> int:
    """The index of a new variable s ≥ 0, which costs ½ curvature s² + slope s."""
    new = qp.variables
    if new == len(qp.basis):
        call(qp.make_room, 1)
    basis = qp.basis
    if new % PANEL == 0:
        store(qp.x, new, spread_panel(0.0))
        for k in range(new):
            store(basis, (k, new), spread_panel(0.0))
    # With a positive slope its bound is active at once. Its free minimiser is so far away that it would cost digits.
    place = qp.actives if slope > 0 else new
    for j in range(0, new + 1, PANEL):
        store(basis, (new, j), load_panel(basis, (place, j)))
        store(basis, (place, j), spread_panel(0.0))
    qp.reach[new] = basis[place, new] = 1 / math.sqrt(curvature)
    qp.x[new] = max(-slope / curvature, 0.0)
    qp.lower[new] = 0.0
    qp.upper[new] = math.inf
    qp.unit[new] = 1.0
    qp.side[new] = 0
    qp.variables += 1
    if slope > 0:
        for k in range(place):
            qp.triangle[place, k] = 0.0
        qp.triangle[place, place] = -qp.reach[new]
        qp.active[place] = -1 - new
        qp.multipliers[place] = slope
        qp.side[new] = -1
        qp.actives += 1
    return new


@helper_inline
def _excess(qp: ActiveSet, constraint: int, side: int) -> float:
    """By how much x violates a row, or this `side` of a bound."""
    if constraint >= 0:
        given = qp.give[constraint] * qp.x[qp.slack[constraint]]
        return dot(qp.matrix, constraint, qp.x, qp.size) - given - qp.limit[constraint]
    j = -1 - constraint
    return qp.x[j] - qp.upper[j] if side > 0 else qp.lower[j] - qp.x[j]


@helper_inline
def _mark(qp: ActiveSet, constraint: int, state: int) -> None:
    if constraint < 0:
        qp.side[-1 - constraint] = state
    else:
        qp.is_met[constraint] = state


@helper
def _most_violated(qp: ActiveSet) -> int:
    worst = PRIMAL_TOLERANCE
    found = _NONE
    for j in range(qp.variables):
        excess = max(qp.x[j] - qp.upper[j], qp.lower[j] - qp.x[j])
        if excess > worst * qp.unit[j] and not qp.side[j]:
            worst = excess / qp.unit[j]
            found = -1 - j
    for row in range(qp.rows):
        if not qp.is_met[row]:
            excess = _excess(qp, row, 0)
            if excess > worst * qp.length[row]:
                worst = excess / qp.length[row]
                found = row
    return found


@helper
def _fill_image(qp: ActiveSet, constraint: int, side: int) -> float:
    """Fill `image`, and return the largest length that it could have, of which its round-off is a share."""
    basis = qp.basis
    image = qp.image
    if constraint < 0:
        for k in range(qp.variables):
            image[k] = side * basis[k, -1 - constraint]
        return qp.reach[-1 - constraint]
    normal = qp.direction
    give = qp.give[constraint]
    slack = qp.slack[constraint]
    longest = give * qp.reach[slack]
    for j in range(0, qp.size, LANES):
        store(normal, j, load(qp.matrix, (constraint, j)))
    for j in range(qp.size):
        longest += abs(normal[j]) * qp.reach[j]
    for k in range(qp.variables):
        image[k] = dot(basis, k, normal, qp.size) - give * basis[k, slack]
    return longest


@helper
def _first_to_leave(qp: ActiveSet) -> tuple[int, float]:
    """Fill `shares`. Return which multiplier reaches 0 first, and how far the entering one has grown by then."""
    shares = qp.shares
    triangle = qp.triangle
    for j in range(0, qp.actives, LANES):
        store(shares, j, load(qp.image, j))
    leaving = -1
    soonest = math.inf
    for place in range(qp.actives - 1, -1, -1):
        share = shares[place] / triangle[place, place]
        for j in range(0, place, LANES):
            store(shares, j, fma(-share, load(triangle, (place, j), place - j), load(shares, j)))
        shares[place] = share
        if share > 0 and qp.multipliers[place] < soonest * share:
            soonest = qp.multipliers[place] / share
            leaving = place
    return leaving, soonest


@helper
def _activate(qp: ActiveSet, constraint: int, side: int, multiplier: float, along: float) -> None:
    """A Householder reflection leaves the `image`'s part `along` the others in one entry."""
    basis = qp.basis
    image = qp.image
    place = qp.actives
    signed = math.copysign(along, image[place])
    image[place] += signed
    weight = -1 / signed / image[place]
    for j in range(0, qp.variables, PANEL):
        mirrored = weight * fma(signed, load_panel(basis, (place, j)), load_panel(qp.direction, j))
        for k in range(place, qp.variables):
            store(basis, (k, j), fma(image[k], mirrored, load_panel(basis, (k, j))))
    for j in range(0, place, LANES):
        store(qp.triangle, (place, j), load(image, j))
    qp.triangle[place, place] = -signed
    qp.active[place] = constraint
    qp.multipliers[place] = multiplier
    qp.actives += 1
    _mark(qp, constraint, side)


@helper
def _release(qp: ActiveSet, place: int) -> None:
    """Take the constraint out. Givens rotations make R triangular again, and turn J and the `image` with it."""
    triangle = qp.triangle
    basis = qp.basis
    image = qp.image
    _mark(qp, qp.active[place], 0)
    for j in range(qp.variables if qp.any_implied else 0):
        qp.side[j] *= qp.side[j] != _IMPLIED
    for row in range(qp.rows if qp.any_implied else 0):
        qp.is_met[row] *= qp.is_met[row] != _IMPLIED
    qp.any_implied = False
    qp.actives -= 1
    for k in range(place, qp.actives):
        qp.active[k] = qp.active[k + 1]
        qp.multipliers[k] = qp.multipliers[k + 1]
        for j in range(0, k + 2, LANES):
            store(triangle, (k, j), load(triangle, (k + 1, j)))
    for k in range(place, qp.actives):
        length = math.hypot(triangle[k, k], triangle[k, k + 1])
        cos = triangle[k, k] / length
        sin = triangle[k, k + 1] / length
        for column in range(k, qp.actives):
            first = triangle[column, k]
            triangle[column, k] = cos * first + sin * triangle[column, k + 1]
            triangle[column, k + 1] = cos * triangle[column, k + 1] - sin * first
        first = image[k]
        image[k] = cos * first + sin * image[k + 1]
        image[k + 1] = cos * image[k + 1] - sin * first
        for j in range(0, qp.variables, PANEL):
            upper = load_panel(basis, (k, j))
            lower = load_panel(basis, (k + 1, j))
            store(basis, (k, j), fma(cos, upper, sin * lower))
            store(basis, (k + 1, j), fma(-sin, upper, cos * lower))


@helper
def _put_on_active(qp: ActiveSet) -> None:
    """A nearly linear cost has its free minimiser far away, and cancellation then blurs the active constraints."""
    errors = qp.shares
    for place in range(qp.actives):
        constraint = qp.active[place]
        error = _excess(qp, constraint, 0 if constraint >= 0 else qp.side[-1 - constraint])
        for k in range(place):
            error -= qp.triangle[place, k] * errors[k]
        errors[place] = error / qp.triangle[place, place]
    combine(qp.basis, 0, qp.actives, errors, qp.variables, qp.direction)
    for j in range(qp.variables):
        qp.x[j] -= qp.direction[j]
        if abs(qp.side[j]) == 1:
            qp.x[j] = qp.upper[j] if qp.side[j] > 0 else qp.lower[j]


@helper
def _is_round_off(qp: ActiveSet, constraint: int, excess: float) -> bool:
    """Whether the active constraints, of which this one is a sum by `shares`, can explain its `excess`."""
    terms = 0.0
    for place in range(qp.actives + 1):
        share = abs(qp.shares[place]) if place < qp.actives else 1.0
        other = qp.active[place] if place < qp.actives else constraint
        if other < 0:
            terms += share * abs(qp.x[-1 - other])
        for j in range(qp.size if other >= 0 else 0):
            terms += share * abs(qp.matrix[other, j] * qp.x[j])
    return excess <= _ROUND_OFF * terms


@helper
def _enter(qp: ActiveSet, constraint: int, is_sharp: bool) -> int:
    """Move x to the minimiser on this constraint too. If x `is_sharp`, it lies on the active ones to the last bits."""
    side = 1 if constraint < 0 and qp.x[-1 - constraint] > qp.upper[-1 - constraint] else -1
    excess = _excess(qp, constraint, side)
    longest = _fill_image(qp, constraint, side)
    multiplier = 0.0
    while True:
        square = 0.0
        for k in range(qp.actives, qp.variables):
            square += qp.image[k] * qp.image[k]
        along = math.sqrt(square)
        is_free = along > _DEPENDENT * longest
        leaving, soonest = _first_to_leave(qp)
        if not is_free and not multiplier:
            if not is_sharp:
                return _BLURRED
            if _is_round_off(qp, constraint, excess):
                _mark(qp, constraint, _IMPLIED)
                qp.any_implied = True
                return OPTIMAL
        if not is_free and leaving < 0:
            return INFEASIBLE
        full = excess / square if is_free else math.inf
        growth = min(full, soonest)
        if not growth < math.inf:
            return BROKE_DOWN
        multiplier += growth
        for place in range(qp.actives):
            qp.multipliers[place] = max(qp.multipliers[place] - growth * qp.shares[place], 0.0)
        if is_free:
            combine(qp.basis, qp.actives, qp.variables, qp.image, qp.variables, qp.direction)
            for j in range(0, qp.variables, LANES):
                store(qp.x, j, fma(-growth, load(qp.direction, j), load(qp.x, j)))
            excess -= growth * square
        if full <= soonest:
            _activate(qp, constraint, side, multiplier, along)
            return OPTIMAL
        _release(qp, leaving)


@jit_bare
def _minimise(qp: ActiveSet, _: int) -> int:
    """Go on until every constraint holds."""
    is_sharp = qp.actives == 0
    for _turn in range(_TURNS_PER_CONSTRAINT * (qp.variables + qp.rows)):
        constraint = _most_violated(qp)
        if constraint == _NONE and is_sharp:
            return _finish(qp)
        outcome = _BLURRED if constraint == _NONE else _enter(qp, constraint, is_sharp)
        is_sharp = outcome == _BLURRED
        if is_sharp:
            _put_on_active(qp)
        elif outcome != OPTIMAL:
            return outcome
    return BROKE_DOWN


@helper
def _finish(qp: ActiveSet) -> int:
    for j in range(qp.variables):
        if not abs(qp.x[j]) < math.inf:
            return BROKE_DOWN
        qp.x[j] = min(max(qp.x[j], qp.lower[j]), qp.upper[j])
    return OPTIMAL
