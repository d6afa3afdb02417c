"""The tapes that evaluate a model on many samples. Each takes (x, u, p), and finds the algebraic variables itself."""

from collections.abc import Iterable

import casadi as ca

from drmpc.modeling.dynamics import Dynamics
from drmpc.modeling.expressions.tape import Program, Tape


def symbols(sizes: Iterable[int]) -> list[ca.SX]:
    """Fresh symbols x, u, p and z of these sizes."""
    return [ca.SX.sym(name, size) for name, size in zip("xupz", sizes, strict=True)]


def _point(dynamics: Dynamics) -> tuple[Program, ca.SX, ca.SX, ca.SX, ca.SX]:
    """A new program, the symbols x, u and p, and the z that they determine."""
    program = Program()
    x, u, p, _ = symbols(map(dynamics.f.numel_in, range(dynamics.f.n_in())))
    return program, x, u, p, dynamics.algebraic(program, x, u, p)


def step(dynamics: Dynamics) -> Tape:
    """The next state."""
    program, x, u, p, z = _point(dynamics)
    return Tape([x, u, p], dynamics.advance(program, x, u, p, z), program)


def jacobian(dynamics: Dynamics) -> Tape:
    """The step's Jacobian by (x, u)."""
    program, x, u, p, z = _point(dynamics)
    x_next = dynamics.advance(program, x, u, p, z)
    return Tape([x, u, p], program.jacobian(x_next, ca.vertcat(x, u)), program)


def rate(dynamics: Dynamics) -> Tape:
    """The states' rates."""
    program, x, u, p, z = _point(dynamics)
    return Tape([x, u, p], dynamics.f(x, u, p, z), program)


def outputs(dynamics: Dynamics, function: ca.Function) -> Tape:
    """The results of a `function` of (x, u, p, z), followed by z."""
    program, x, u, p, z = _point(dynamics)
    return Tape([x, u, p], ca.vertcat(function(x, u, p, z), z), program)
