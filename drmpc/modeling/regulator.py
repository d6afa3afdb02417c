"""The linear-quadratic regulator around an operating point: a feedback gain, and a terminal cost."""

from dataclasses import dataclass
from typing import Any

import casadi as ca
import numpy as np
from scipy.linalg import solve_discrete_are

from drmpc._checks import Array
from drmpc.modeling.layout import by_name
from drmpc.modeling.model import Model
from drmpc.modeling.symbols import call, closed_function, stack
from drmpc.modeling.tape import Program, Tape

_RECURSION_STEPS = 500


@dataclass(frozen=True, kw_only=True)
class Riccati:
    """As `terminal_cost`: the cost of the unconstrained regulator from the last state on, (x - state)ᵀ P (x -
    state).

    P solves the Riccati equation for the model and the stage cost at the equilibrium (`state`, `input`). Each
    is an array or a mapping by name, and is 0 where it is left out. `state` may also be a function of v that
    returns such a mapping, so that the cost follows a reference; P is then taken at the reference's nominal
    value.
    """

    state: Any = None
    input: Any = None


def linearise(model: Model, x: Array, u: Array, p: Array) -> tuple[Array, Array]:
    """The Jacobians A and B of one step."""
    both = model.jacobian_tape(x, u, p, substeps=model.substeps_for(x, u, p)).reshape(-1, model.nx).T
    return both[:, : model.nx], both[:, model.nx :]


def regulator(
    model: Model, stage: ca.Function, x: Array, u: Array, p: Array, *, exact: bool = False
) -> tuple[Array, Array]:
    """P and K such that u = K x is optimal and costs xᵀ P x, for the stage cost's curvature at this point.

    Unless `exact`, a model with no stabilising solution gets the gain of a long finite horizon.
    """
    nx = model.nx
    transition, effect = linearise(model, x, u, p)
    program, (x_, u_, p_, _) = Program(), model.symbols()
    # The previous input is held, so a cost on the input's rate counts as a cost on the input.
    before = ca.SX.sym("previous", model.nu)
    cost = stage(x_, u_, p_, model.dynamics.algebraic(program, x_, u_, p_), before)
    tape = Tape([x_, u_, p_, before], ca.vec(ca.densify(ca.hessian(cost, ca.vertcat(x_, u_))[0])), program)
    weights = 0.5 * tape(x, u, p, u).reshape(nx + model.nu, -1)
    if not all(np.isfinite(matrix).all() for matrix in (transition, effect, weights)):
        raise ValueError(
            f"the model or the stage cost has no finite derivative at the state {x} and the input {u}"
        )
    unit = np.sqrt(np.abs(weights.diagonal()))
    unit[unit == 0] = 1.0
    spectrum, vectors = np.linalg.eigh(weights / unit / unit[:, None])
    if spectrum[0] < -1e-12:
        weights = (vectors * np.maximum(spectrum, 0.0)) @ vectors.T * unit * unit[:, None]
    weights = 0.5 * (weights + weights.T)
    Q, S, R = weights[:nx, :nx], weights[:nx, nx:], weights[nx:, nx:]

    def gain(P: Array) -> Array:
        curvature, slope = R + effect.T @ P @ effect, effect.T @ P @ transition + S.T
        root = np.sqrt(np.abs(curvature.diagonal()))[:, None]
        root[root == 0] = 1.0
        return -np.linalg.lstsq(curvature / root / root.T, slope / root, rcond=None)[0] / root

    try:
        P = solve_discrete_are(transition, effect, Q, R, s=S)
    except (np.linalg.LinAlgError, ValueError) as error:
        if exact:
            raise ValueError(
                f"terminal_cost: the Riccati equation has no stabilising solution at the state {x} "
                f"({error}). The inputs "
                "must reach every unstable state there, and the stage cost must weigh them"
            ) from None
        P = Q
        for _ in range(_RECURSION_STEPS):
            later = Q + transition.T @ P @ transition + (transition.T @ P @ effect + S) @ gain(P)
            if np.abs(later).max() > 1e100:
                break
            P = 0.5 * (later + later.T)
    return P, np.ascontiguousarray(gain(P))


def riccati_cost(
    options: Riccati, model: Model, stage: ca.Function, symbols: list[ca.SX], values: dict[str, Any]
) -> ca.SX:
    """The terminal cost in the symbols (x, u, p, ...), whose quantities by name are `values`."""
    x, _, p = symbols[:3]
    state: Any = {} if options.state is None else options.state
    given: Any = {} if options.input is None else options.input
    u = model.inputs.flatten("Riccati(input=)", given, default=np.zeros(model.nu))
    if callable(state):
        rest = {name: np.zeros(model.states.width(name)) for name in model.states}
        returned = by_name("what Riccati(state=) returns", call("Riccati(state=)", state, values))
        target = stack("Riccati(state=)", rest | returned, model.states)
    else:
        target = ca.SX(model.states.flatten("Riccati(state=)", state, default=np.zeros(model.nx)))
    nominal = closed_function("Riccati(state=)", [p], target)(model.nominal).full().ravel()
    return ca.bilin(ca.DM(regulator(model, stage, nominal, u, model.nominal, exact=True)[0]), x - target)
