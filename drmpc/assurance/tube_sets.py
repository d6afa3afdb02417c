"""The linear algebra of a tube: the plant's matrices, a steady state, and an invariant set around it."""

from typing import NamedTuple

import casadi as ca
import numpy as np

from drmpc._shared.types import Array
from drmpc.control.solvers.locks import IPOPT_LOCK
from drmpc.modeling import ControlProblem, Uncertainty
from drmpc.modeling.expressions.symbols import SYMBOLIC_LOCK

_MOST_STEPS = 300


class Affine(NamedTuple):
    """on_state · x + on_input · u + offset, at the nominal parameters."""

    on_state: Array
    on_input: Array
    offset: Array

    def __call__(self, x: Array, u: Array) -> Array:
        return self.on_state @ x + self.on_input @ u + self.offset


def linear_parts(problem: ControlProblem, uncertainty: Uncertainty) -> tuple[Affine, Affine]:
    """The step and the margins, after a check of every assumption that the tube's guarantee needs."""
    model = problem.model
    x, u, p, z = model.symbols()
    failures = {
        "the state is measured exactly, so there is no initial_state uncertainty": bool(
            uncertainty.initial_state
        ),
        "nothing has a profile": bool(problem.profiles),
        "there are no algebraic variables and no input rates": z.numel() > 0 or problem.uses_previous,
        "every constraint is hard and holds at every step": not (
            problem.enforced.all() and np.isinf(problem.penalties).all()
        ),
        "the plant is linear": model.method not in ("discrete", "exact"),
    }
    for assumption, fails in failures.items():
        if fails:
            raise ValueError(f"TubeMPC assumes that {assumption}; use CertifiedMPC for this problem")
    drawn = ca.vertcat(
        ca.SX(0, 1), *(p[model.parameters[name]] for name in (*uncertainty.constant, *uncertainty.per_step))
    )
    step, margins = model.step_function()(x, u, p), problem.row_function(x, u, p, z, u)
    if ca.depends_on(margins, drawn):
        raise ValueError(
            "TubeMPC assumes that no constraint involves an uncertain parameter; make it a state"
        )

    def affine(expression: ca.SX, what: str) -> Affine:
        slopes = [ca.jacobian(expression, part) for part in (x, u)]
        function = ca.Function("parts", [x, u, p], [*slopes, expression])
        found = [part.full() for part in function(0, 0, model.nominal)]
        parts, probe = (
            Affine(found[0], found[1], found[2].ravel()),
            1e3 * np.cos(np.arange(1, 1 + model.nx + model.nu)),
        )
        # A jump has no slope, so values are compared too.
        again = function(probe[: model.nx], probe[model.nx :], model.nominal)[2].full().ravel()
        if ca.depends_on(ca.horzcat(*slopes), ca.vertcat(x, u, drawn)) or not np.allclose(
            again, parts(probe[: model.nx], probe[model.nx :]), rtol=1e-9
        ):
            raise ValueError(f"TubeMPC assumes that {what}; use CertifiedMPC for this problem")
        return parts

    return affine(step, "the plant is linear and its disturbances additive"), affine(
        margins, "the constraints are linear"
    )


def steady_state(problem: ControlProblem, step: Affine, limits: Affine) -> tuple[Array, Array]:
    """The cheapest equilibrium among those that keep a twentieth of the largest possible clearance."""
    from scipy.optimize import linprog

    model, normals = problem.model, np.hstack(limits[:2])
    balance, sizes = (
        np.hstack([step.on_state - np.eye(model.nx), step.on_input]),
        np.linalg.norm(normals, axis=1),
    )
    deepest = linprog(
        -np.eye(model.nx + model.nu + 1)[-1],
        np.c_[normals, sizes],
        -limits.offset,
        np.c_[balance, np.zeros(model.nx)],
        -step.offset,
        bounds=[(None, None)] * (model.nx + model.nu) + [(None, np.abs(limits.offset / sizes).max())],
    )
    if not deepest.success or deepest.x[-1] <= 0:
        raise ValueError(
            "after the back-offs no steady state meets the constraints: the disturbance is too large for them. "
            "Allow more risk, lessen the radius, or give a stronger gain"
        )
    x, u, _, z = model.symbols()
    both = ca.vertcat(x, u)
    program = {
        "x": both,
        "f": problem.stage_function(x, u, model.nominal, z, u),
        "g": ca.vertcat(balance @ both, normals @ both),
    }
    with IPOPT_LOCK, SYMBOLIC_LOCK:
        solver = ca.nlpsol(
            "steady", "ipopt", program, {"ipopt.print_level": 0, "ipopt.sb": "yes", "print_time": 0}
        )
        upper = np.concatenate([-step.offset, -limits.offset - 0.05 * deepest.x[-1] * sizes])
        best = (
            solver(x0=deepest.x[:-1], lbg=np.append(-step.offset, np.full(len(sizes), -np.inf)), ubg=upper)[
                "x"
            ]
            .full()
            .ravel()
        )
        best = best if solver.stats()["success"] else deepest.x[:-1]
    best -= np.linalg.lstsq(balance, balance @ best + step.offset)[0]  # An equilibrium to rounding
    return best[: model.nx], best[model.nx :]


def invariant_set(closed_loop: Array, normals: Array, room: Array) -> tuple[Array, Array]:
    """The largest set {e : H e ≤ h} that `closed_loop` never leaves, within normals · e ≤ `room`."""
    from scipy.optimize import linprog

    faces, offsets = normals, room
    for _ in range(_MOST_STEPS):
        normals = normals @ closed_loop
        reach = [linprog(-normal, faces, offsets, bounds=(None, None)) for normal in normals]
        cuts = np.array(
            [not found.success or -found.fun > limit for found, limit in zip(reach, room, strict=True)]
        )
        if not cuts.any():
            return faces, offsets
        # A face that is implied now stays implied at every later step.
        normals, room = normals[cuts], room[cuts]
        faces, offsets = np.vstack([faces, normals]), np.append(offsets, room)
    raise ValueError("no terminal set was found; bound every state from both sides, or give a faster gain")
