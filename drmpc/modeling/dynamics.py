"""A model's equations and their discretisation, as building blocks for tapes."""

import casadi as ca
import numpy as np

from drmpc.modeling import integrators
from drmpc.modeling.expressions.tape import SUBSTEPS, Program

METHODS = ("auto", "rk4", "implicit")
_STIFF = 20.0  # Fastest rate × dt from which the implicit method is cheaper than explicit substeps.
_NEWTON_TURNS = 20
_GRADING = 3


class Dynamics:
    """x' = f or x⁺ = f, with 0 = g for the algebraic variables. `f` and `g` are functions of (x, u, p, z).

    `method` is "discrete", "exact" (linear in the state), "rk4" or "implicit".
    """

    def __init__(self, f: ca.Function, g: ca.Function, guess: np.ndarray, dt: float, method: str) -> None:
        self.f, self.g, self.guess, self.dt, self.method = f, g, guess, dt, method
        x, u, _, z = symbols = f.sx_in()
        rate, residual = f(*symbols), g(*symbols)
        jacobian = ca.jacobian(rate, x)
        self.algebraic_inputs = np.zeros(len(guess), dtype=bool)
        if len(guess):
            slope = ca.jacobian(residual, z)
            if ca.sprank(slope.sparsity()) < len(guess):
                raise ValueError(
                    "the algebraic equations do not determine the algebraic variables, so the model's "
                    "index is "
                    "above 1. Differentiate the equations that hold no algebraic variable"
                )
            self._linear_in_z = not ca.depends_on(slope, z) and has_no_jumps(g)
            self._newton = ca.Function("newton", symbols, [z - ca.solve(slope, residual)])
            jacobian -= ca.jacobian(rate, z) @ ca.solve(slope, ca.jacobian(residual, x))
            reach = ca.solve(slope, ca.jacobian(residual, u))
            self.algebraic_inputs[[i for i in range(len(guess)) if not reach[i, :].is_zero()]] = True
        self._jacobian = ca.Function("jacobian", symbols, [jacobian])
        if method == "auto" and not len(guess) and _is_linear(f, jacobian):
            self.method = "exact"
            self.matrix = ca.evalf(jacobian).full()

    def choose_method(self, nominal: np.ndarray, accuracy: float) -> None:
        """Settle "auto" from the stiffness at two probes. Either choice is refined until it is accurate."""
        if self.method == "auto":
            probes = [self._jacobian(level, level, nominal, self.guess).full() for level in (0.0, 1.0)]
            rates = [np.abs(np.linalg.eigvals(probe)).max() for probe in probes if np.isfinite(probe).all()]
            # The implicit method has the lower order, so it pays later the more accuracy is asked for.
            threshold = _STIFF * min(max(1.0, (1e-4 / accuracy) ** 0.5), 25.0)
            self.method = "implicit" if min(rates, default=0.0) * self.dt > threshold else "rk4"

    def algebraic(self, program: Program, x: ca.SX, u: ca.SX, p: ca.SX) -> ca.SX:
        """The algebraic variables by Newton's method from their guess, or NaN where it does not converge."""
        if not len(self.guess):
            return ca.SX(0, 1)
        guess = ca.SX(self.guess)
        if self._linear_in_z:
            return self._newton(x, u, p, ca.SX.zeros(len(self.guess)))
        root = program.loop(
            guess, lambda z: self._newton(x, u, p, z), _NEWTON_TURNS, constant=len(self.guess)
        )
        # At a root, one more Newton step has the derivative of the implicit function.
        z = self._newton(x, u, p, root)
        converged = ca.fabs(z - root) <= 1e-7 * (ca.fabs(z) + ca.fabs(guess)) + 1e-14
        return z + ca.if_else(converged, 0, np.nan)

    def advance(self, program: Program, x: ca.SX, u: ca.SX, p: ca.SX, z: ca.SX) -> ca.SX:
        """The state one time step later, given the algebraic variables `z` at its start."""
        if self.method == "discrete":
            return self.f(x, u, p, z)
        if self.method == "exact":
            transition, gain = integrators.exponential(self.matrix, self.dt)
            forcing = self.f(ca.SX.zeros(x.numel()), u, p, z)
            return ca.densify(ca.sparsify(ca.DM(transition)) @ x + ca.sparsify(ca.DM(gain)) @ forcing)
        return self.integrate(program, x, u, p, z)

    def integrate(self, program: Program, x: ca.SX, u: ca.SX, p: ca.SX, z: ca.SX) -> ca.SX:
        """The state after the program's substeps."""
        size, implicit = x.numel(), self.method == "implicit"

        def substep(carried: ca.SX) -> ca.SX:
            start, near, done = ca.vertsplit(carried, [0, size, size + z.numel(), carried.numel()])

            def follow(state: ca.SX) -> ca.SX:
                if state is start or not near.numel():
                    return near
                if self._linear_in_z:
                    return self.algebraic(program, state, u, p)
                return self._newton(state, u, p, self._newton(state, u, p, near))

            def rate(state: ca.SX) -> ca.SX:
                return self.f(state, u, p, follow(state))

            if not implicit:
                end = integrators.runge_kutta(rate, start, self.dt * program.fraction)
                return ca.vertcat(end, follow(end))
            # Fast modes are excited when the input jumps, so substeps start short and grow.
            later = done + program.fraction
            h = self.dt * (later**_GRADING - done**_GRADING)
            end = integrators.rosenbrock(rate, self._jacobian(start, u, p, near), start, h)
            return ca.vertcat(end, follow(end), later)

        return program.loop(
            ca.vertcat(x, z, ca.SX.zeros(int(implicit))), substep, SUBSTEPS, constant=int(implicit)
        )[:size]


def has_no_jumps(function: ca.Function) -> bool:
    """Whether no operation can jump. A jump has a zero derivative, so derivatives alone would miss it."""
    jumps = {ca.OP_SIGN, ca.OP_LT, ca.OP_LE, ca.OP_EQ, ca.OP_NE, ca.OP_NOT, ca.OP_AND, ca.OP_OR}
    jumps |= {
        ca.OP_FLOOR,
        ca.OP_CEIL,
        ca.OP_FMOD,
        ca.OP_REMAINDER,
        ca.OP_COPYSIGN,
        ca.OP_IF_ELSE_ZERO,
        ca.OP_CALL,
    }
    return not any(function.instruction_id(index) in jumps for index in range(function.n_instructions()))


def _is_linear(f: ca.Function, jacobian: ca.SX) -> bool:
    return not ca.symvar(jacobian) and has_no_jumps(f)
