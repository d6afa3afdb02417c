"""The linear-quadratic regulator around an operating point: a feedback gain, and a terminal cost."""

from collections.abc import Mapping
from dataclasses import dataclass

import casadi as ca
import numpy as np
import scipy

from drmpc._shared.types import Array, Values
from drmpc.modeling.expressions.compiled import symbolic
from drmpc.modeling.expressions.symbols import NamedSymbols, UserFunction, call, closed_function, stack
from drmpc.modeling.expressions.tape import Program, Tape
from drmpc.modeling.model import Model

_RECURSION_STEPS = 500  # The horizon that stands in for infinity where no solution stabilises.
_DIVERGED = 1e100  # The recursion stops at this cost, well before it overflows.
_NEGATIVE_CURVATURE = -1e-12  # An eigenvalue of the scaled Hessian above this is round-off.


@dataclass(frozen=True, kw_only=True)
class Riccati:
    """As `terminal_cost`: what the unconstrained regulator costs from the last state on.

    That is (x - state)ᵀ P (x - state), where P solves the Riccati equation for the model and the stage cost
    at an equilibrium. `ControlProblem` raises a ValueError if it has no stabilising solution. Under dead time
    the inputs in transit count as states.

    Args:
        state: The equilibrium's state: an array or a mapping by name, and 0 where it is left out. With a
            function of `v` that returns such a mapping, the cost follows a reference. P is then taken at the
            reference's nominal value.
        input: The equilibrium's input: an array or a mapping by name, and 0 where it is left out.

    Attributes:
        state: As given, like `input`.

    Example:
        >>> model = dr.Model.linear(A=1, B=1)
        >>> problem = dr.ControlProblem(model, 5, stage_cost=lambda v: v.x**2 + v.u**2, terminal_cost=dr.Riccati())
        >>> round(float(problem.terminal_cost([1.0])), 3)
        1.618
    """

    state: Values | UserFunction | None = None
    input: Values | None = None


def linearise(model: Model, x: Array, u: Array, p: Array) -> tuple[Array, Array]:
    """The Jacobians A and B of one step of the whole state: x, and the inputs in transit, which all equal `u`."""
    return model.dead_time.whole_step(*linearise_acting(model, x, u, p))


def linearise_acting(model: Model, x: Array, u: Array, p: Array) -> tuple[Array, Array]:
    """The Jacobians of the model's own step, by x and by the input that acts."""
    columns = model.jacobian_tape(x, u, p, substeps=model.substeps_for(x, u, p))
    both = columns.reshape(-1, model.nx).T
    return both[:, : model.nx], both[:, model.nx :]


def regulator(
    model: Model, stage: ca.Function, x: Array, u: Array, p: Array, *, exact: bool = False
) -> tuple[Array, Array]:
    """P and K such that u = K x is optimal and costs xᵀ P x, for the stage cost's curvature at this point.

    With the dynamics F = [A B] and the weights W = [[Q, S], [Sᵀ, R]],

        xᵀ P x = min over u of (x, u)ᵀ (W + Fᵀ P F) (x, u).

    Under dead time they are for the whole state, as in `linearise`. Unless `exact`, a model with no stabilising
    solution gets the gain of a long finite horizon, and integer inputs are held: their rows of K are 0.
    """
    nx = model.nx + model.dead_time.size
    dynamics = np.hstack(linearise(model, x, u, p))
    weights = _curvature(model, stage, x, u, p)
    if not np.isfinite(dynamics).all() or not np.isfinite(weights).all():
        advice = "give the operating point as Riccati(state=, input=)" if exact else "pass gain="
        raise ValueError(
            f"the model or the stage cost has no finite derivative at the state {x} and the input {u}; "
            f"{advice}"
        )
    is_free = ~model.integer_mask | exact
    kept = np.append(np.ones(nx, dtype=bool), is_free)
    dynamics = dynamics[:, kept]
    weights = weights[kept][:, kept]
    # A few steps of the recursion give every state and input a cost, and so a unit in which to solve.
    unit = _units(_recursion(dynamics, weights, nx))
    dynamics = unit[:nx, None] * dynamics / unit
    weights = weights / unit / unit[:, None]
    A, B = np.hsplit(dynamics, [nx])
    try:
        P = scipy.linalg.solve_discrete_are(A, B, weights[:nx, :nx], weights[nx:, nx:], s=weights[:nx, nx:])
        total = weights + dynamics.T @ P @ dynamics
    except (np.linalg.LinAlgError, ValueError):
        if exact:
            raise ValueError(
                f"terminal_cost: the Riccati equation has no stabilising solution at the state {x}. "
                "The inputs must reach every unstable state there, and the stage cost must weigh them"
            ) from None
        total = _recursion(dynamics, weights, _RECURSION_STEPS)
    P, K = _minimise(total, nx)
    P = P * unit[:nx] * unit[:nx, None]
    gain = np.zeros((model.nu, nx))
    gain[is_free] = K * unit[:nx] / unit[nx:, None]
    return P, gain


def _curvature(model: Model, stage: ca.Function, x: Array, u: Array, p: Array) -> Array:
    """Half the stage cost's Hessian by the whole state and u, without any negative part."""
    # The previous input is held, so a cost on the input's rate counts as a cost on the input.
    hessian = _hessian_tape(model, stage)(x, u[model.dead_time.entries], u, p, u)
    weights = 0.5 * hessian.reshape(model.nx + model.dead_time.size + model.nu, -1)
    return without_negative_curvature(weights) if np.isfinite(weights).all() else weights


def without_negative_curvature(weights: Array) -> Array:
    """The positive part of a symmetric matrix, or of each in a stack. It does not depend on the variables' units."""
    unit = _units(weights)
    units = unit[..., None] * unit[..., None, :]
    spectrum, vectors = np.linalg.eigh(weights / units)
    if spectrum.min() < _NEGATIVE_CURVATURE:
        weights = (vectors * np.maximum(spectrum, 0.0)[..., None, :]) @ vectors.swapaxes(-1, -2) * units
    return 0.5 * (weights + weights.swapaxes(-1, -2))


@symbolic
def _hessian_tape(model: Model, stage: ca.Function) -> Tape:
    """(x, in transit, u, p, previous input) -> the stage cost's Hessian by the first three."""
    program = Program()
    x, u, p, _ = model.symbols()
    previous = ca.SX.sym("previous", model.nu)
    in_transit = ca.SX.sym("in_transit", model.dead_time.size)
    z = model.dynamics.algebraic(program, x, model.dead_time.acting(in_transit, u), p)
    cost = stage(x, u, p, z, ca.vertcat(previous, in_transit))
    hessian, _ = ca.hessian(cost, ca.vertcat(x, in_transit, u))
    return Tape([x, in_transit, u, p, previous], ca.vec(ca.densify(hessian)), program)


def _units(quadratic: Array) -> Array:
    root = np.sqrt(np.abs(quadratic.diagonal(axis1=-2, axis2=-1)))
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
        if np.abs(longer).max() > _DIVERGED or np.array_equal(longer, total):
            break
        total = longer
    return total


def riccati_cost(
    options: Riccati, model: Model, stage: ca.Function, symbols: list[ca.SX], values: NamedSymbols
) -> ca.SX:
    """The terminal cost in the symbols (x, u, p, z, earlier inputs), whose quantities by name are `values`."""
    x, _, p, _, earlier = symbols
    given_input = {} if options.input is None else options.input
    u = model.inputs.flatten("Riccati(input=)", given_input, default=np.zeros(model.nu))
    target = _target(options, model, values)
    nominal_target = closed_function("Riccati(state=)", [p], target)(model.nominal).full().ravel()
    P, _ = regulator(model, stage, nominal_target, u, model.nominal, exact=True)
    deviation = x - target
    if model.dead_time.size:
        holding = _holding_input(model, target, nominal_target, u)
        deviation = ca.vertcat(deviation, earlier[model.nu :] - holding[model.dead_time.entries.tolist(), :])
    return ca.bilin(ca.DM(P), deviation)


def _holding_input(model: Model, target: ca.SX, x: Array, u: Array) -> ca.SX:
    """The input nearest to `u` that holds the plant, linearised at (x, u), at the `target`.

    Inputs in transit are measured from it, so it must be right even if the user left it out or the target moves.
    """
    by_state, by_input = linearise_acting(model, x, u, model.nominal)
    drift = model.step(x, u) + ca.DM(by_state) @ (target - x) - target
    return u - ca.DM(np.linalg.pinv(by_input)) @ drift


def _target(options: Riccati, model: Model, values: NamedSymbols) -> ca.SX:
    argument = "Riccati(state=)"
    if not callable(options.state):
        given = {} if options.state is None else options.state
        return ca.SX(model.states.flatten(argument, given, default=np.zeros(model.nx)))
    returned = call(argument, options.state, values)
    if not isinstance(returned, Mapping):
        raise TypeError(f"what {argument} returns must be a mapping by name, got {type(returned).__name__}")
    zeros = {name: np.zeros(width) for name, width in model.states.widths().items()}
    return stack(argument, {**zeros, **returned}, model.states)
