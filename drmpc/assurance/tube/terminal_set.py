"""Where each horizon ends: a steady state, and an invariant set around it.

The solvers' tolerances are absolute, so their variables are divided by typical sizes and their rows by their lengths.
"""

from typing import NamedTuple

import casadi as ca
import numpy as np
import scipy

from drmpc._shared.types import Array
from drmpc.assurance.tube.error import UNREACHED
from drmpc.assurance.tube.linear_plant import Affine, LinearPlant
from drmpc.control.solvers.locks import IPOPT_LOCK
from drmpc.control.solvers.nlp_calls import QUIET_CASADI, QUIET_IPOPT, raise_if_interrupted
from drmpc.modeling import ControlProblem
from drmpc.modeling.expressions.symbols import SYMBOLIC_LOCK

_KEPT_CLEARANCE = 0.05  # Of the largest possible. A steady state on a limit has no invariant set around it.
_LEAST_SHARE = 1e-3  # In typical sizes, no row's clearance is under this share of another's.
_MOST_STEPS = 300  # Each adds faces to the QP, and a stable loop within bounded limits needs far fewer.


class _Equilibria(NamedTuple):
    """The y = (x, u) / unit with balance · y = drift and normals · y ≤ room. Each row has the length 1."""

    unit: Array
    balance: Array
    drift: Array
    normals: Array
    room: Array


def typical_sizes(step: Affine, peaks: Array) -> Array:
    """Of the states and then the inputs, from each state's largest error. Where that says nothing they are 1.

    An input's is the least amount that moves some state by its own size.
    """
    states = np.where(peaks > UNREACHED * peaks.max(), peaks, 1.0)
    effects = (np.abs(step.on_input) / states[:, None]).max(axis=0)
    return np.concatenate([states, 1 / np.where(effects > 0, effects, 1.0)])


def steady_state(plant: LinearPlant, limits: Affine, unit: Array) -> tuple[Array, Array]:
    """The state and the input of the cheapest equilibrium that keeps some clearance from `limits` ≤ 0.

    `unit` is from `typical_sizes`.
    """
    step = plant.step
    nx = plant.problem.model.nx
    balance = np.hstack([step.on_state - np.eye(nx), step.on_input]) * unit
    normals = np.hstack([limits.on_state, limits.on_input])
    equilibria = _Equilibria(
        unit, *_normalised(balance, -step.offset), *_normalised(normals * unit, -limits.offset)
    )

    # The clearance is one distance in the model's own units, as far as those are comparable.
    shares = np.linalg.norm(normals, axis=1) / _lengths(normals * unit)
    shares = np.maximum(shares / shares.max(), _LEAST_SHARE)
    deepest, clearance = _deepest(equilibria, shares)
    room = equilibria.room - _KEPT_CLEARANCE * clearance * shares
    best = _cheapest(plant.problem, equilibria._replace(room=room), deepest)
    imbalance = equilibria.balance @ best - equilibria.drift
    best = unit * (best - np.linalg.lstsq(equilibria.balance, imbalance)[0])  # An equilibrium to rounding
    return best[:nx], best[nx:]


def _deepest(equilibria: _Equilibria, shares: Array) -> tuple[Array, float]:
    """The y and r of: maximise r, subject to balance · y = drift and normals · y + r · shares ≤ room."""
    unit, balance, drift, normals, room = equilibria
    largest = np.abs(room / shares).max()  # Limits on one side only would leave r unbounded.
    found = scipy.optimize.linprog(
        np.append(np.zeros(len(unit)), -1.0),
        A_ub=np.column_stack([normals, shares]),
        b_ub=room,
        A_eq=np.column_stack([balance, np.zeros(len(balance))]),
        b_eq=drift,
        bounds=[(None, None)] * len(unit) + [(None, largest)],
    )
    if not found.success or found.x[-1] <= 0:
        raise ValueError(
            "after the back-offs no steady state meets the constraints: the disturbance is too large for them. "
            "Allow more risk, lessen the radius or the steps, or give a stronger gain"
        )
    return found.x[:-1], found.x[-1]


def _cheapest(problem: ControlProblem, equilibria: _Equilibria, start: Array) -> Array:
    """The y of least stage cost; or `start`, if IPOPT fails."""
    unit, balance, drift, normals, room = equilibria
    model = problem.model
    lower = np.append(drift, np.full(len(room), -np.inf))
    upper = np.append(drift, room)
    with IPOPT_LOCK, SYMBOLIC_LOCK:
        y = ca.SX.sym("y", len(unit))
        x, u = ca.vertsplit(y * unit, [0, model.nx, len(unit)])
        program = {
            "x": y,
            "f": problem.stage_function(x, u, model.nominal, ca.SX(0, 1), u),
            "g": ca.vertcat(balance @ y, normals @ y),
        }
        solver = ca.nlpsol("steady", "ipopt", program, QUIET_CASADI | {"ipopt": QUIET_IPOPT})
        found = solver(x0=start, lbg=lower, ubg=upper)
        raise_if_interrupted(solver.stats())
        return found["x"].full().ravel() if solver.stats()["success"] else start


def invariant_set(closed_loop: Array, normals: Array, room: Array, unit: Array) -> tuple[Array, Array]:
    """H and h of the largest set {e : H e ≤ h} that `closed_loop` never leaves, within normals · e ≤ `room`.

    It has the faces normals · closed_loopᵏ · e ≤ room for k = 0, 1, …, until the earlier ones imply them.
    `unit` has a typical size of each state.
    """
    faces = normals
    offsets = room
    for _ in range(_MOST_STEPS):
        normals = normals @ closed_loop
        polytope = _normalised(faces * unit, offsets)
        directions, levels = _normalised(normals * unit, room)
        cuts = np.array([_support(*polytope, direction) for direction in directions]) > levels
        if not cuts.any():
            return faces, offsets
        # A face that is implied now stays implied at every later step.
        normals = normals[cuts]
        room = room[cuts]
        faces = np.vstack([faces, normals])
        offsets = np.append(offsets, room)
    raise ValueError("no terminal set was found; bound every state from both sides, or give a faster gain")


def _support(faces: Array, offsets: Array, direction: Array) -> float:
    """The largest direction · e with faces · e ≤ offsets."""
    # With no integers this is `linprog`'s solver, with less overhead.
    found = scipy.optimize.milp(-direction, constraints=(faces, -np.inf, offsets), bounds=(-np.inf, np.inf))
    return -found.fun if found.success else np.inf


def _normalised(matrix: Array, right_side: Array) -> tuple[Array, Array]:
    """The same equations or inequalities with rows of length 1."""
    lengths = _lengths(matrix)
    return matrix / lengths[:, None], right_side / lengths


def _lengths(matrix: Array) -> Array:
    """Of the rows, and 1 for a row of zeros."""
    lengths = np.linalg.norm(matrix, axis=1)
    return np.where(lengths > 0, lengths, 1.0)
