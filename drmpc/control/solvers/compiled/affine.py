"""A step of the screened QP for rows whose gradients are at hand, as those of a linear plant are."""

from drmpc._shared.jit import jit_bare
from drmpc._shared.lanes import LANES, fma, load, spread, store, total
from drmpc._shared.structs import Matrix, Struct, Vector, call
from drmpc._shared.types import Array
from drmpc.control.solvers.compiled.active_set import INFEASIBLE, OPTIMAL
from drmpc.control.solvers.compiled.outcomes import NO_LEAST_VIOLATION, NOT_CONVEX, PROPOSED, QP_BROKE_DOWN
from drmpc.control.solvers.compiled.screened import ScreenedQP
from drmpc.control.solvers.compiled.trajectories import copy_nodes
from drmpc.control.solvers.compiled.waking import wake


class AffineQP(Struct):
    """The rows are `present` + `slopes` @ d, and each is a group. `fill_worst` and `gather` are the QP's hooks."""

    qp: ScreenedQP
    slopes: Matrix
    hessian: Matrix
    is_definite: bool
    has_factor: bool  # Of that Hessian as it is
    present: Vector
    _hessian_of: object  # Where Python took the matrices from.


@jit_bare
def fill_worst(affine: AffineQP, is_zero: int) -> int:
    qp = affine.qp
    size = 0 if is_zero else qp.dense.size
    for group in range(len(affine.present)):
        sums = spread(0.0)
        for j in range(0, size, LANES):
            sums = fma(load(affine.slopes, (group, j), size - j), load(qp.d, j), sums)
        qp.worst_values[group] = affine.present[group] + total(sums)
        qp.worst_keys[group] = group
    return 0


@jit_bare
def gather(affine: AffineQP, first: int) -> int:
    qp = affine.qp
    size = qp.dense.size
    for row in range(first, qp.taken):
        qp.bound[row] = affine.present[qp.keys[row]]
        for j in range(0, size, LANES):
            store(qp.dense.matrix, (row, j), load(affine.slopes, (qp.keys[row], j), size - j))
    return 0


@jit_bare
def step(affine: AffineQP, gradient: Array, box: Array, scale: Array, input_floor: Array) -> int:
    """Solve the QP, or else find the least violation. `box` has the two bounds of d and its unit."""
    qp = affine.qp
    dense = qp.dense
    for j in range(dense.size):
        qp.gradient[j] = gradient[j]
        dense.lower[j] = box[0, j]
        dense.upper[j] = box[1, j]
        dense.unit[j] = box[2, j]
    for row in range(len(scale)):
        qp.scale[row] = scale[row]
    outcome = OPTIMAL
    for is_woken in range(2):
        call(qp.begin, 0)
        if not affine.has_factor:
            for j in range(dense.size):
                copy_nodes(affine.hessian, j, 0, qp.hessian, j, 0, j + 1)
            if not (affine.is_definite or call(qp.regularise, 0)) or not call(qp.factorise, 0):
                return NOT_CONVEX
            affine.has_factor = affine.is_definite
        outcome = call(qp.solve, 0)
        if outcome != OPTIMAL or affine.is_definite or is_woken or not wake(qp, gradient, input_floor):
            break
    if outcome == INFEASIBLE:
        return PROPOSED if call(qp.least_violation, 0) == OPTIMAL else NO_LEAST_VIOLATION
    return PROPOSED if outcome == OPTIMAL else QP_BROKE_DOWN
