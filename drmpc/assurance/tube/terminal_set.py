"""Where each horizon ends: a steady state, and an invariant set around it."""

import casadi as ca
import numpy as np
import scipy

from drmpc._shared.types import Array
from drmpc.assurance.tube.linear_plant import Affine, LinearPlant
from drmpc.control.solvers.locks import IPOPT_LOCK
from drmpc.control.solvers.nlp_calls import QUIET_CASADI, QUIET_IPOPT, raise_if_interrupted
from drmpc.modeling import ControlProblem
from drmpc.modeling.expressions.symbols import SYMBOLIC_LOCK

_KEPT_CLEARANCE = (
    0.05  # Of the largest possible one. A steady state on a limit has no invariant set around it.
)
_MOST_STEPS = 300  # Each adds faces to the QP, and a stable loop within bounded limits needs far fewer.


def steady_state(plant: LinearPlant, limits: Affine) -> tuple[Array, Array]:
    """The state and the input of the cheapest equilibrium that keeps some clearance from `limits` ≤ 0.

    With y = (x, u), an equilibrium has balance · y = drift, and the limits are normals · y ≤ room.
    """
    step = plant.step
    nx = plant.problem.model.nx
    balance = np.hstack([step.on_state - np.eye(nx), step.on_input])
    drift = -step.offset
    normals = np.hstack([limits.on_state, limits.on_input])
    room = -limits.offset

    deepest, clearance = _deepest(balance, drift, normals, room)
    kept = _KEPT_CLEARANCE * clearance * np.linalg.norm(normals, axis=1)
    best = _cheapest(plant.problem, balance, drift, normals, room - kept, deepest)
    best = best - np.linalg.lstsq(balance, balance @ best - drift)[0]  # An equilibrium to rounding
    return best[:nx], best[nx:]


def _deepest(balance: Array, drift: Array, normals: Array, room: Array) -> tuple[Array, float]:
    """The y and r of: maximise r, subject to balance · y = drift and normals · y + r ‖normal‖ ≤ room."""
    sizes = np.linalg.norm(normals, axis=1)
    unknowns = balance.shape[1]
    largest = np.abs(room / sizes).max()  # Limits on one side only would leave r unbounded.
    found = scipy.optimize.linprog(
        np.append(np.zeros(unknowns), -1.0),
        A_ub=np.column_stack([normals, sizes]),
        b_ub=room,
        A_eq=np.column_stack([balance, np.zeros(len(balance))]),
        b_eq=drift,
        bounds=[(None, None)] * unknowns + [(None, largest)],
    )
    if not found.success or found.x[-1] <= 0:
        raise ValueError(
            "after the back-offs no steady state meets the constraints: the disturbance is too large for them. "
            "Allow more risk, lessen the radius or the steps, or give a stronger gain"
        )
    return found.x[:-1], found.x[-1]


def _cheapest(
    problem: ControlProblem, balance: Array, drift: Array, normals: Array, room: Array, start: Array
) -> Array:
    """The y of least stage cost with balance · y = drift and normals · y ≤ room; or `start`, if IPOPT fails."""
    lower = np.append(drift, np.full(len(room), -np.inf))
    upper = np.append(drift, room)
    with IPOPT_LOCK, SYMBOLIC_LOCK:
        x, u, _, z = problem.model.symbols()
        y = ca.vertcat(x, u)
        program = {
            "x": y,
            "f": problem.stage_function(x, u, problem.model.nominal, z, u),
            "g": ca.vertcat(balance @ y, normals @ y),
        }
        solver = ca.nlpsol("steady", "ipopt", program, QUIET_CASADI | {"ipopt": QUIET_IPOPT})
        found = solver(x0=start, lbg=lower, ubg=upper)
        raise_if_interrupted(solver.stats())
        return found["x"].full().ravel() if solver.stats()["success"] else start


def invariant_set(closed_loop: Array, normals: Array, room: Array) -> tuple[Array, Array]:
    """H and h of the largest set {e : H e ≤ h} that `closed_loop` never leaves, within normals · e ≤ `room`.

    It has the faces normals · closed_loopᵏ · e ≤ room for k = 0, 1, …, until the earlier ones imply them.
    """
    faces = normals
    offsets = room
    for _ in range(_MOST_STEPS):
        normals = normals @ closed_loop
        cuts = np.array([_support(faces, offsets, normal) for normal in normals]) > room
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
    # With no integers this is `linprog`'s solver, at half the overhead.
    found = scipy.optimize.milp(-direction, constraints=(faces, -np.inf, offsets), bounds=(-np.inf, np.inf))
    return -found.fun if found.success else np.inf
