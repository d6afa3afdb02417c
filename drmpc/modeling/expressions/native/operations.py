"""CasADi's scalar operations on vectors."""

from collections.abc import Callable

import casadi as ca

from drmpc.modeling.expressions.native.vectors import Truths, Vector


def _number(truths: Truths) -> Vector:
    return truths.choose(1.0, 0.0)


def _sign(a: Vector) -> Vector:
    return (abs(a) > 0.0).choose(a.body.vector(1.0).with_sign_of(a), a)


# Those that every processor rounds alike
DIRECT: dict[int, Callable[..., Vector]] = {
    ca.OP_ADD: lambda a, b: a + b,
    ca.OP_SUB: lambda a, b: a - b,
    ca.OP_MUL: lambda a, b: a * b,
    ca.OP_DIV: lambda a, b: a / b,
    ca.OP_NEG: lambda a: -a,
    ca.OP_SQ: lambda a: a * a,
    ca.OP_TWICE: lambda a: a * 2.0,
    ca.OP_INV: lambda a: a.body.vector(1.0) / a,
    ca.OP_FABS: abs,
    ca.OP_SQRT: lambda a: a.body.intrinsic("sqrt", a),
    ca.OP_FLOOR: lambda a: a.body.intrinsic("floor", a),
    ca.OP_CEIL: lambda a: a.body.intrinsic("ceil", a),
    ca.OP_SIGN: _sign,
    ca.OP_COPYSIGN: lambda a, b: a.with_sign_of(b),
    ca.OP_LT: lambda a, b: _number(a < b),
    ca.OP_LE: lambda a, b: _number(a <= b),
    ca.OP_EQ: lambda a, b: _number(a.equals(b)),
    ca.OP_NE: lambda a, b: _number(a.differs(b)),
    ca.OP_NOT: lambda a: _number(a.equals(0.0)),
    ca.OP_AND: lambda a, b: _number(a.differs(0.0) & b.differs(0.0)),
    ca.OP_OR: lambda a, b: _number(a.differs(0.0) | b.differs(0.0)),
    ca.OP_IF_ELSE_ZERO: lambda a, b: a.differs(0.0).choose(b, 0.0),
}

_LIBRARY_NAMES = (
    "sin cos tan exp log pow tanh asin acos atan atan2 sinh cosh asinh acosh atanh fmod remainder erf log1p "
    "expm1 hypot"
)
# Those of the C library, by its names
LIBRARY: dict[int, str] = {getattr(ca, f"OP_{name.upper()}"): name for name in _LIBRARY_NAMES.split()}
LIBRARY[ca.OP_CONSTPOW] = "pow"

EXTREMES = (ca.OP_FMIN, ca.OP_FMAX)


def extreme(op: int, a: Vector, b: Vector, is_sound: Truths | None) -> Vector:
    """fmin or fmax. As in CasADi it passes over a NaN, but only in lanes that are sound; in none without them."""
    is_first = a > b if op == ca.OP_FMAX else a < b
    if is_sound is None:
        return (is_first | a.is_nan()).choose(a, b)
    return is_sound.choose(b, a).is_nan().choose(a, is_first.choose(a, b))
