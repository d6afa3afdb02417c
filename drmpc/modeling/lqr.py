"""The linear-quadratic regulator around an operating point: a feedback gain, and a terminal cost."""

from dataclasses import dataclass
from typing import Any

import casadi as ca
import numpy as np
import scipy

from drmpc._shared.types import Array
from drmpc.modeling.expressions.layout import by_name
from drmpc.modeling.expressions.symbols import call, closed_function, stack
from drmpc.modeling.expressions.tape import Program, Tape
from drmpc.modeling.model import Model

_RECURSION_STEPS = 500


@dataclass(frozen=True, kw_only=True)
class Riccati:
    """As `terminal_cost`: what the unconstrained regulator costs from the last state on, (x - state)ᵀ P (x -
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
    nx, dynamics, weights = model.nx, np.hstack(linearise(model, x, u, p)), _curvature(model, stage, x, u, p)
    if not np.isfinite(dynamics).all() or not np.isfinite(weights).all():
        advice = "give the operating point as Riccati(state=, input=)" if exact else "pass gain="
        raise ValueError(
            f"the model or the stage cost has no finite derivative at the state {x} and the input {u}; "
            f"{advice}"
        )
    # A few steps of the recursion give every state and input a cost, and so a unit in which to solve.
    unit = _units(_recursion(dynamics, weights, nx))
    dynamics, weights = unit[:nx, None] * dynamics / unit, weights / unit / unit[:, None]
    try:
        P = scipy.linalg.solve_discrete_are(
            *np.hsplit(dynamics, [nx]), weights[:nx, :nx], weights[nx:, nx:], s=weights[:nx, nx:]
        )
        total = weights + dynamics.T @ P @ dynamics
    except (np.linalg.LinAlgError, ValueError):
        if exact:
            raise ValueError(
                f"terminal_cost: the Riccati equation has no stabilising solution at the state {x}. "
                "The inputs must reach every unstable state there, and the stage cost must weigh them"
            ) from None
        total = _recursion(dynamics, weights, _RECURSION_STEPS)
    P, K = _minimise(total, nx)
    return P * unit[:nx] * unit[:nx, None], np.ascontiguousarray(K * unit[:nx] / unit[nx:, None])


def _curvature(model: Model, stage: ca.Function, x: Array, u: Array, p: Array) -> Array:
    """Half the stage cost's Hessian by (x, u), without any negative part."""
    program, (state, action, parameters, _) = Program(), model.symbols()
    # The previous input is held, so a cost on the input's rate counts as a cost on the input.
    before = ca.SX.sym("previous", model.nu)
    cost = stage(
        state, action, parameters, model.dynamics.algebraic(program, state, action, parameters), before
    )
    hessian = ca.vec(ca.densify(ca.hessian(cost, ca.vertcat(state, action))[0]))
    weights = 0.5 * Tape([state, action, parameters, before], hessian, program)(x, u, p, u).reshape(
        model.nx + model.nu, -1
    )
    if np.isfinite(weights).all():
        units = np.outer(_units(weights), _units(weights))
        spectrum, vectors = np.linalg.eigh(weights / units)
        if spectrum[0] < -1e-12:
            weights = (vectors * np.maximum(spectrum, 0.0)) @ vectors.T * units
    return 0.5 * (weights + weights.T)


def _units(quadratic: Array) -> Array:
    root = np.sqrt(np.abs(quadratic.diagonal()))
    return np.where(root > 0, root, 1.0)


def _minimise(total: Array, nx: int) -> tuple[Array, Array]:
    """The least value of a quadratic in (x, u) over u, and the gain that attains it."""
    root = _units(total)[nx:, None]
    gain = -np.linalg.lstsq(total[nx:, nx:] / root / root.T, total[nx:, :nx] / root, rcond=None)[0] / root
    value = total[:nx, :nx] + total[:nx, nx:] @ gain
    return 0.5 * (value + value.T), gain


def _recursion(dynamics: Array, weights: Array, steps: int) -> Array:
    """The cost of (x, u) with this many optimal steps to follow."""
    total = weights
    for _ in range(steps):
        longer = weights + dynamics.T @ _minimise(total, len(dynamics))[0] @ dynamics
        if np.abs(longer).max() > 1e100 or np.array_equal(longer, total):
            break
        total = longer
    return total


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
