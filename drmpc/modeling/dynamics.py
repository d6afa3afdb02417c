"""A model's equations and their discretisation, as building blocks for tapes."""

import copy

import casadi as ca
import numpy as np

from drmpc._shared.frozen import Frozen
from drmpc._shared.types import Array
from drmpc.modeling import integrators
from drmpc.modeling.expressions.noise import round_off
from drmpc.modeling.expressions.tape import SUBSTEPS, Program, Tape
from drmpc.modeling.read_only import read_only

METHODS = ("auto", "rk4", "implicit")

_STIFF = 20.0  # Fastest rate × dt from which the implicit method is cheaper than explicit substeps.
_STIFF_ACCURACY = 1e-4  # The accuracy at which that holds.
# Beyond this multiple, explicit substeps come near their limit for stability alone.
_MOST_STIFF_FACTOR = 25.0
_GRADING = 3  # Implicit substep i of n ends at (i / n)³ of the step.

_NEWTON_TURNS = 20
# Newton's method has converged if one more step is this small: relative to the root and the guess, and absolute.
_NEWTON_RELATIVE = 1e-7
_NEWTON_ABSOLUTE = 1e-14

JUMPS = frozenset(
    {
        ca.OP_SIGN,
        ca.OP_LT,
        ca.OP_LE,
        ca.OP_EQ,
        ca.OP_NE,
        ca.OP_NOT,
        ca.OP_AND,
        ca.OP_OR,
        ca.OP_FLOOR,
        ca.OP_CEIL,
        ca.OP_FMOD,
        ca.OP_REMAINDER,
        ca.OP_COPYSIGN,
        ca.OP_IF_ELSE_ZERO,
        ca.OP_CALL,
    }
)


class Dynamics(Frozen):
    """x' = f or x⁺ = f, with 0 = g for the algebraic variables z.

    Args:
        f: A function of (x, u, p, z).
        g: Likewise.
        guess: Where Newton's method for z starts.
        dt: The length of a step.
        method: "discrete", or one of `METHODS`.
        nominal: The parameters at which "auto" probes the stiffness.
        accuracy: The relative error that a step may have.
        increment: For a continuous plant, what is added to the state when a step ends, as a function of
            (x, u, p) at its start. So states of a sampled system, whose rate is 0, stand beside continuous ones.

    Attributes:
        method: "discrete", "exact" (linear in the state), "rk4" or "implicit".
        algebraic_inputs: Which algebraic variables depend directly on an input.
        jacobian: The derivative of the rates by the states, a function of (x, u, p, z).
        has_jumps: Whether an operation in the equations can jump.
    """

    def __init__(
        self,
        f: ca.Function,
        g: ca.Function,
        guess: Array,
        dt: float,
        method: str,
        nominal: Array,
        accuracy: float,
        increment: ca.Function | None = None,
    ) -> None:
        self.increment = increment
        self.f = f
        self.g = g
        self.guess = read_only(guess)
        self.dt = dt
        symbols = f.sx_in()
        x, u, _, z = symbols
        rate = f(*symbols)
        jacobian = ca.jacobian(rate, x)
        algebraic_inputs = np.zeros(len(guess), dtype=bool)
        if len(guess):
            residual = g(*symbols)
            slope = ca.jacobian(residual, z)
            _check_index_one(slope)
            self._linear_in_z = not ca.depends_on(slope, z) and has_no_jumps(g)
            self._newton = ca.Function("newton", symbols, [z - ca.solve(slope, residual)])
            # By the implicit function theorem, dz/dx = -(dg/dz)⁻¹ dg/dx, and likewise dz/du.
            jacobian -= ca.jacobian(rate, z) @ ca.solve(slope, ca.jacobian(residual, x))
            z_by_u = ca.solve(slope, ca.jacobian(residual, u))
            algebraic_inputs[:] = [not z_by_u[row, :].is_zero() for row in range(len(guess))]
        self.algebraic_inputs = read_only(algebraic_inputs)
        self.jacobian = ca.Function("jacobian", symbols, [jacobian])
        self.has_jumps = not (has_no_jumps(f) and has_no_jumps(g))

        if method != "auto":
            self.method = method
        elif not len(guess) and not ca.symvar(jacobian) and not self.has_jumps:
            self.method = "exact"
            self._matrix = ca.evalf(jacobian).full()
        else:
            self.method = "implicit" if self._is_stiff(nominal, accuracy) else "rk4"
        self._freeze()

    def _is_stiff(self, nominal: Array, accuracy: float) -> bool:
        """Judged at two probes. It affects speed only, since either method is refined until it is accurate."""
        probes = [self.jacobian(level, level, nominal, self.guess).full() for level in (0.0, 1.0)]
        rates = [np.abs(np.linalg.eigvals(probe)).max() for probe in probes if np.isfinite(probe).all()]
        # The implicit method has the lower order, so it pays later the more accuracy is asked for.
        factor = min(max(1.0, (_STIFF_ACCURACY / accuracy) ** 0.5), _MOST_STIFF_FACTOR)
        return bool(min(rates, default=0.0) * self.dt > _STIFF * factor)

    def resampled(self, dt: float) -> "Dynamics":
        """The same rates and method, with another length of step and no increment."""
        dynamics = copy.copy(self)
        vars(dynamics).update(dt=dt, increment=None)
        return dynamics

    def algebraic(self, program: Program, x: ca.SX, u: ca.SX, p: ca.SX) -> ca.SX:
        """The algebraic variables by Newton's method from their guess, or NaN where it does not converge."""
        size = len(self.guess)
        if not size:
            return ca.SX(0, 1)
        if self._linear_in_z:
            return self._newton(x, u, p, ca.SX.zeros(size))
        guess = ca.SX(self.guess)
        root = program.loop(guess, lambda z: self._newton(x, u, p, z), _NEWTON_TURNS, constant=size)
        # At a root, one more Newton step has the derivative of the implicit function.
        z = self._newton(x, u, p, root)
        converged = ca.fabs(z - root) <= _NEWTON_RELATIVE * (ca.fabs(z) + ca.fabs(guess)) + _NEWTON_ABSOLUTE
        return z + ca.if_else(converged, 0, np.nan)

    def follow(self, x: ca.SX, u: ca.SX, p: ca.SX, z_near: ca.SX) -> ca.SX:
        """The algebraic variables, from those of a state nearby."""
        if not z_near.numel():
            return z_near
        if self._linear_in_z:
            return self._newton(x, u, p, ca.SX.zeros(z_near.numel()))
        return self._newton(x, u, p, self._newton(x, u, p, z_near))

    def rate_noise(self, x: ca.SX, u: ca.SX, p: ca.SX, z: ca.SX) -> ca.SX:
        """A bound on the round-off in each state's rate."""
        symbols = self.f.sx_in()
        z_noise = ca.SX(0, 1)
        if z.numel():
            residual = self.g(*symbols)
            residual_noise = round_off(residual, symbols[-1], ca.SX.zeros(z.numel()))
            z_noise = ca.fabs(ca.solve(ca.jacobian(residual, symbols[-1]), residual_noise))
        noise = round_off(self.f(*symbols), symbols[-1], z_noise)
        return ca.Function("noise", symbols, [noise])(x, u, p, z)

    def advance(self, program: Program, x: ca.SX, u: ca.SX, p: ca.SX, z: ca.SX) -> ca.SX:
        """The state one time step later, given the algebraic variables `z` at its start."""
        if self.method == "discrete":
            return self.f(x, u, p, z)
        if self.method == "exact":
            transition, gain = integrators.exponential(self._matrix, self.dt)
            forcing = self.f(ca.SX.zeros(x.numel()), u, p, z)
            end = ca.densify(ca.sparsify(ca.DM(transition)) @ x + ca.sparsify(ca.DM(gain)) @ forcing)
            return self._incremented(end, x, u, p)
        return self.integrate(program, [x, u, p, z], ca.SX(0, 1))[0]

    def integrate(self, program: Program, point: list[ca.SX], roughness: ca.SX) -> tuple[ca.SX, ca.SX]:
        """The state after the program's substeps, and how rough they were.

        Args:
            program: Takes the loop.
            point: (x, u, p, z) at the start.
            roughness: For each state, a sum to which each substep adds the square of its own. It becomes NaN
                if an implicit substep may have passed over growth. An empty one spares that work.
        """
        x, u, p, z = point
        implicit = self.method == "implicit"
        done = ca.SX.zeros(1 if implicit else 0)  # The share of the substeps
        parts = (x, z, roughness, done)
        offsets = np.cumsum([0, *(part.numel() for part in parts)]).tolist()

        def substep(carried: ca.SX) -> ca.SX:
            start, z_start, total, done = ca.vertsplit(carried, offsets)

            def rate(state: ca.SX) -> ca.SX:
                return self.f(state, u, p, z_start if state is start else self.follow(state, u, p, z_start))

            later = done + program.fraction
            if implicit:
                # Fast modes are excited when the input jumps, so substeps start short and grow.
                h = self.dt * (later**_GRADING - done**_GRADING)
                jacobian = self.jacobian(start, u, p, z_start)
                end, rough = integrators.rosenbrock(rate, jacobian, start, h)
                if total.numel():
                    rough += ca.if_else(integrators.grows_slowly(jacobian, h), 0, np.nan)
            else:
                end, rough = integrators.runge_kutta(rate, start, self.dt * program.fraction)
            if total.numel():
                total += rough**2
            return ca.vertcat(end, self.follow(end, u, p, z_start), total, later)

        constant = roughness.numel() + done.numel()
        carried = program.loop(ca.vertcat(*parts), substep, SUBSTEPS, constant=constant)
        end, _, total, _ = ca.vertsplit(carried, offsets)
        return self._incremented(end, x, u, p), total

    def _incremented(self, end: ca.SX, x: ca.SX, u: ca.SX, p: ca.SX) -> ca.SX:
        return end if self.increment is None else end + self.increment(x, u, p)

    def checked_tape(self) -> Tape:
        """(x, u, p) -> the next state and each state's roughness, as from `integrate`."""
        program = Program()
        x, u, p, _ = self.f.sx_in()
        point = [x, u, p, self.algebraic(program, x, u, p)]
        return Tape([x, u, p], ca.vertcat(*self.integrate(program, point, ca.SX.zeros(x.numel()))), program)


def has_no_jumps(function: ca.Function) -> bool:
    """Whether no operation can jump. A jump has a zero derivative, so derivatives alone would miss it."""
    return not any(function.instruction_id(index) in JUMPS for index in range(function.n_instructions()))


def _check_index_one(slope: ca.SX) -> None:
    if ca.sprank(slope.sparsity()) < slope.size2():
        raise ValueError(
            "the algebraic equations do not determine the algebraic variables, so the model's index is "
            "above 1. Differentiate the equations that hold no algebraic variable"
        )
