"""A `MixedProgram` with a quadratic cost, by DAQP's branch and bound.

DAQP takes binary variables only, and needs a definite Hessian. So

- an integer is its lower bound + Σ 2ⁱ bitᵢ;
- each bit gets λ bit (bit − 1), which is 0 at every whole point. λ is the least that leaves the Hessian definite,
  since that gives the closest relaxation. It makes a product of two on/off inputs convex too;
- continuous variables that lack curvature get so little that the optimum moves by about `_BIAS` of the cost's unit.
"""

from importlib import metadata

import daqp
import numpy as np
import scipy

from drmpc._shared.types import Array
from drmpc.control.plan import Status
from drmpc.control.solvers.budget import Budget
from drmpc.control.solvers.compiled.active_set import PRIMAL_TOLERANCE
from drmpc.control.solvers.integer.mixed_program import Found, MixedProgram

_NAME = "daqp"
_MAX_RANGE = 2**16  # Of an integer. With more bits, the lowest is lost in the round-off of the highest.
_BIAS = 1e-6  # The free minimiser lies 1 / this away, which costs as many digits.
_PROXIMAL = 1e-3  # Relative to the slope. It loses few digits, and still lets the step undo most of the bias.
_DEFINITE = 1e-4  # The least eigenvalue that the bits are given, relative to their own cost.
# Of a bit. With less curvature than a slack, it would hide that slack in a row.
_LEAST_COST = _BIAS / _DEFINITE
_MOST_CONCAVE = 1e3  # A lower eigenvalue comes from a product with a continuous input, which no λ mends.
_MOST_PRICE = 1e3  # Relative to the cost's unit. At 1e4 and more, DAQP was seen to cut off the optimum.
_OUTGROWN = 10.0  # A cost's unit is fit for penalties within this factor.
_MAX_ROUNDS = 4
_TOLERANCE = 1e-8  # On rows and whole numbers. Nearer to the round-off, a branch can seem infeasible.
_BINARY = 16  # DAQP's `sense`.
_STATUSES = {1: Status.SOLVED, 5: Status.FEASIBLE, -1: Status.INFEASIBLE, -7: Status.OUT_OF_BUDGET}
# The search of 0.8.3 can miss the optimum, and up to 0.9.1 it can corrupt memory. Other searches then take over.
DAQP_CAN_SEARCH = [int(part) for part in metadata.version("daqp").split(".")[:2]] >= [0, 12]


def solve_quadratic(program: MixedProgram, budget: Budget) -> Found:
    """FAILED if DAQP is too old, an integer's range too wide, or the cost not convex in the continuous variables."""
    if not DAQP_CAN_SEARCH or not ((program.upper - program.lower)[program.integer] < _MAX_RANGE).all():
        return Found(Status.FAILED, _NAME)
    bits, offset, weights = _in_bits(program)
    if _is_definite(bits.hessian[np.ix_(~bits.integer, ~bits.integer)]):
        found = _search(bits, budget)
    else:
        found = _search_with_curvature(bits, budget)
    return found if found.z is None else found._replace(z=_polished(program, offset + weights @ found.z))


def _polished(program: MixedProgram, z: Array) -> Array:
    """`z` after a proximal step of its continuous variables, which puts it on the rows that it misses by round-off."""
    free = ~program.integer
    if not free.any():
        return z
    gradient = (program.gradient + program.hessian @ z)[free]
    moved = program.matrix[:, free].any(axis=1)
    step, _, flag, _ = daqp.solve(
        program.hessian[np.ix_(free, free)] + np.diag(_PROXIMAL * np.maximum(np.abs(gradient), 1.0)),
        gradient,
        np.ascontiguousarray(program.matrix[np.ix_(moved, free)]),
        np.concatenate([(program.upper - z)[free], (program.bound - program.matrix @ z)[moved]]),
        np.concatenate([(program.lower - z)[free], np.full(moved.sum(), -np.inf)]),
        primal_tol=PRIMAL_TOLERANCE,
        eps_prox=0,
    )
    polished = z.copy()
    if flag > 0:  # The plan is checked in any case.
        polished[free] = np.clip(z[free] + step, program.lower[free], program.upper[free])
    return polished


def _in_bits(program: MixedProgram) -> tuple[MixedProgram, Array, Array]:
    """The program in new variables, and the map back: z = offset + weights @ new."""
    integer = program.integer
    offset = np.where(integer, program.lower, 0.0)
    ranges = np.where(integer, program.upper - program.lower, 1.0)
    counts = np.frexp(ranges)[1]
    source = np.repeat(np.arange(len(counts)), counts)
    # The highest bit comes first, since DAQP branches in the order of the variables.
    worth = 2.0 ** (np.cumsum(counts)[source] - 1 - np.arange(len(source)))
    weights = np.zeros((len(counts), len(source)))
    weights[source, np.arange(len(source))] = worth

    is_bit = integer[source]
    is_capped = ranges < 2.0**counts - 1
    start = (program.start - offset)[source]
    bits = program._replace(
        hessian=weights.T @ program.hessian @ weights,
        gradient=(program.gradient + program.hessian @ offset) @ weights,
        matrix=np.vstack([program.matrix @ weights, weights[is_capped]]),
        bound=np.concatenate([program.bound - program.matrix @ offset, ranges[is_capped]]),
        lower=np.where(is_bit, 0.0, program.lower[source]),
        upper=np.where(is_bit, 1.0, program.upper[source]),
        integer=is_bit,
        is_slack=program.is_slack[source],
        start=np.where(is_bit, start // worth % 2, start),
    )
    return bits, offset, weights


def _is_definite(hessian: Array) -> bool:
    return not len(hessian) or bool(np.linalg.eigvalsh(hessian)[0] > _BIAS)


def _search_with_curvature(program: MixedProgram, budget: Budget) -> Found:
    """A variable with the slope g gets the curvature `_BIAS` g² / C, where C is the cost's unit.

    No good plan spends more than C on it, so the bias stays under `_BIAS` C. C must include the penalties that are
    paid, so the search is repeated until it fits them and its centre. A soft row's price is capped, and a plan that
    does not pay a capped price is optimal at the full one too.
    """
    is_free = ~program.integer & ~program.is_slack
    for _ in range(_MAX_ROUNDS):
        centre = np.where(is_free, program.start, 0.0)
        unit = 1.0 + program.penalty(program.start)
        is_capped = program.is_slack & (program.gradient > _MOST_PRICE * unit)
        hessian = program.hessian / unit
        gradient = np.where(is_capped, _MOST_PRICE, program.gradient / unit)
        curvature = _BIAS * np.maximum((gradient + hessian @ centre) ** 2, 1.0) * ~program.integer
        curved = program._replace(
            hessian=hessian + np.diag(curvature), gradient=gradient - curvature * centre
        )
        found = _search(curved, budget)
        if found.z is None or found.status is not Status.SOLVED:
            return found
        needed = (1.0 + program.penalty(found.z)) / unit
        bias = 0.5 * curvature @ (found.z - centre) ** 2
        is_fit = _OUTGROWN * needed > 1 and bias < _OUTGROWN * _BIAS * needed
        if is_fit and not (found.z[is_capped] > _TOLERANCE).any():
            return found
        program = program._replace(start=found.z)
    return found._replace(status=Status.FEASIBLE)


def _search(program: MixedProgram, budget: Budget) -> Found:
    added = _curvature_of_bits(program)
    if added is None:
        return Found(Status.FAILED, _NAME)
    size = len(added)
    sense = np.zeros(size + len(program.bound), dtype=np.intc)
    sense[:size][program.integer] = _BINARY
    is_start_feasible = (program.matrix @ program.start <= program.bound + _TOLERANCE).all()
    z, _, flag, _ = daqp.solve(
        program.hessian + np.diag(added),
        program.gradient - 0.5 * added,
        program.matrix,
        np.concatenate([program.upper, program.bound]),
        np.concatenate([program.lower, np.full(len(program.bound), -np.inf)]),
        sense,
        primal_tol=_TOLERANCE,
        eps_prox=0,
        presolve=0,  # In 0.12.1 it can cut the optimum off.
        time_limit=budget.seconds_left(),
        primal_start=program.start if is_start_feasible else None,
    )
    status = _STATUSES.get(flag, Status.FAILED)
    if flag < 0 or status is Status.FAILED:
        return Found(status, _NAME)
    return Found(status, _NAME, np.where(program.integer, np.rint(z), z))


def _curvature_of_bits(program: MixedProgram) -> Array | None:
    """2 λ for each variable, or None if no λ makes the Hessian definite."""
    bits = program.integer
    hessian = program.hessian
    added = np.zeros(len(bits))
    reduced = hessian[np.ix_(bits, bits)]
    if not bits.all():  # What remains once the continuous variables are minimised out.
        factor, failed = scipy.linalg.lapack.dpotrf(hessian[np.ix_(~bits, ~bits)], lower=True)
        if failed:
            return None
        coupling = scipy.linalg.solve_triangular(factor, hessian[np.ix_(~bits, bits)], lower=True)
        reduced = reduced - coupling.T @ coupling
    if not bits.any():
        return added
    own = np.maximum(np.abs(hessian.diagonal()) + np.abs(program.gradient), _LEAST_COST)[bits]
    least = np.linalg.eigvalsh(reduced / np.sqrt(np.outer(own, own)))[0]
    added[bits] = (_DEFINITE - least) * own
    return added if least > -_MOST_CONCAVE else None
