"""The affine form of each of CasADi's operations, and so of a whole listing."""

import math
import operator
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from typing import TypeAlias

import casadi as ca
import numpy as np

from drmpc.modeling.expressions.affine_form import AffineForm, hull
from drmpc.modeling.expressions.native.listing import Instruction, Listing
from drmpc.modeling.expressions.native.tables import Table, Unsupported

# What does not depend on a variable stays a plain expression.
Term: TypeAlias = AffineForm | ca.SX


def followed(listing: Listing, memory: Mapping[int, Term]) -> list[Term]:
    """The results of a listing, from the rows of the `memory` that it reads.

    Raises:
        Unsupported: If it calls anything but a linear table of one argument, or a variable reaches an operation
            that has no rule, or a check that may fail, as that of Newton's method.
    """
    instructions = listing.instructions
    terms: list[Term] = []
    for instruction in instructions:
        op = instruction.op
        branches = _branches(instruction, instructions)
        operands = [terms[index] for index in branches or instruction.operands]
        if op == ca.OP_CONST:
            terms.append(ca.SX(instruction.constant))
        elif op == ca.OP_INPUT:
            terms.append(memory[instruction.row])
        elif instruction.table is not None:
            terms.append(_looked_up(instruction.table, instruction.row, operands[0]))
        elif all(isinstance(operand, ca.SX) for operand in operands):
            terms.append(ca.if_else(*operands) if branches else _applied(op, *operands))
        elif branches:
            terms.append(AffineForm.select(*_as_forms(operands)))
        else:
            terms.append(_with_fixed(op, *operands) or _rule(op)(*_as_forms(operands)))
    return [terms[index] for index in listing.results]


def _as_forms(terms: list[Term]) -> list[AffineForm]:
    some = next(term for term in terms if isinstance(term, AffineForm))
    return [term if isinstance(term, AffineForm) else some.exactly(term) for term in terms]


def _applied(op: int, *operands: ca.SX) -> ca.SX:
    return ca.SX.unary(op, *operands) if len(operands) == 1 else ca.SX.binary(op, *operands)


def _branches(instruction: Instruction, instructions: list[Instruction]) -> tuple[int, int, int] | None:
    """The condition and the branches of an `if_else`. CasADi writes it as a sum, whose terms would each jump."""
    if instruction.op != ca.OP_ADD:
        return None
    first, second = (instructions[index] for index in instruction.operands)
    if not first.op == second.op == ca.OP_IF_ELSE_ZERO:
        return None
    for plain, negated in ((first, second), (second, first)):
        if instructions[negated.operands[0]] == Instruction(ca.OP_NOT, plain.operands[:1]):
            return plain.operands[0], plain.operands[1], negated.operands[1]
    return None


def _with_fixed(op: int, left: Term, right: Term | None = None) -> AffineForm | None:
    """The result, where an operand that is fixed allows a better rule."""
    if (
        isinstance(left, ca.SX)
        and isinstance(right, AffineForm)
        and op in (ca.OP_MUL, ca.OP_FMIN, ca.OP_FMAX)
    ):
        return _with_fixed(op, right, left)
    if not isinstance(left, AffineForm) or not isinstance(right, ca.SX):
        return None
    if op == ca.OP_MUL:
        return left.scaled(right)
    if op == ca.OP_DIV:
        return left.scaled(1 / right)
    if op in (ca.OP_POW, ca.OP_CONSTPOW):
        return _power(left, right)
    if op == ca.OP_IF_ELSE_ZERO and right.is_constant() and math.isnan(float(right)):
        raise Unsupported
    if op in (ca.OP_FMIN, ca.OP_FMAX):
        is_no_bound = ca.is_equal(right, ca.inf if op == ca.OP_FMIN else -ca.inf)
        return left if is_no_bound else _RULES[op](left, left.exactly(right))
    return None


def _by_tangent(function: Callable[[ca.SX], ca.SX], x: AffineForm, *, symmetric: bool) -> AffineForm:
    """f(x), by its tangent at the middle m of the range.

    The gap to the tangent is extreme at an end, or where f′ = f′(m). If f is convex or concave, that is at m alone.
    If it is `symmetric`, so that f′ is even or odd and monotone on each side of 0, it may be at −m too, and f may
    turn at 0.
    """
    low, high = x.ends
    middle = (low + high) / 2
    symbol = ca.SX.sym("x")
    derivative = ca.substitute(ca.jacobian(function(symbol), symbol), symbol, middle)
    slope = ca.if_else(high > low, derivative, 0)  # At a single point the derivative need not exist.
    points = [low, high, middle]
    if symmetric:
        points += [ca.fmin(ca.fmax(point, low), high) for point in (-middle, 0)]
    values = [function(point) for point in points]
    offsets = [value - slope * (point - middle) for value, point in zip(values, points, strict=True)]
    return x.linearised(slope, middle, offsets, hull(values))


def _looked_up(table: Table, row: int, x: Term) -> Term:
    """The gap between a linear table and its chord is extreme at an end or at a knot."""
    if table.kind != "linear" or len(table.axes) > 1:
        raise Unsupported
    knots = table.axes[0].knots
    heights = table.coefficients[row :: table.outputs]
    slopes = np.diff(heights) / np.diff(knots)

    def value(point: ca.SX) -> ca.SX:
        bends = ca.dot(np.diff(slopes), ca.fmax(point - knots[1:-1], 0)) if len(slopes) > 1 else 0
        return heights[0] + slopes[0] * (point - knots[0]) + bends

    if isinstance(x, ca.SX):
        return value(x)
    low, high = x.ends
    first = value(low)
    last = value(high)
    chord = ca.if_else(high > low, (last - first) / (high - low), 0)
    is_inside = ca.logic_and(low < knots, high > knots)
    offsets = ca.if_else(is_inside, heights - chord * (ca.SX(knots) - low), first)
    values = ca.vertsplit(ca.if_else(is_inside, heights, first))
    return x.linearised(chord, low, [first, *ca.vertsplit(offsets)], hull([first, last, *values]))


def _square(x: AffineForm) -> AffineForm:
    low, high = x.ends
    middle = (low + high) / 2
    ends = (ca.fmin(ca.fmax(0, low), high) ** 2, ca.fmax(-low, high) ** 2)
    return x.linearised(2 * middle, middle, [middle**2, middle**2 + (high - middle) ** 2], ends)


def _holds_zero(x: AffineForm) -> ca.SX:
    return ca.logic_not(x.truth().low)


def _inverse(x: AffineForm) -> AffineForm:
    return _by_tangent(lambda value: 1 / value, x, symmetric=False).undefined_where(_holds_zero(x))


def _power(x: AffineForm, exponent: ca.SX) -> AffineForm:
    power = _by_tangent(lambda value: value**exponent, x, symmetric=True)
    return power.undefined_where(ca.logic_and(exponent < 0, _holds_zero(x)))


def _wave(
    function: Callable[[ca.SX], ca.SX], derivative: Callable[[ca.SX], ca.SX], x: AffineForm
) -> AffineForm:
    """For sine and cosine, f(m + t) − f′(m) t = f(m) cos t + f′(m) (sin t − t)."""
    low, high = x.ends
    middle = (low + high) / 2
    half = high - middle
    value = function(middle)
    slope = derivative(middle)
    least, most = hull([value, value * ca.fmax(1 - half**2 / 2, -1)])
    cubic = ca.fabs(slope) * half**3 / 6
    rise = ca.fabs(slope) * ca.fmin(half, 1)
    ends = (ca.fmax(least - rise, -1), ca.fmin(most + rise, 1))
    return x.linearised(slope, middle, [least - cubic, most + cubic], ends)


def _sine(x: AffineForm) -> AffineForm:
    return _wave(ca.sin, ca.cos, x)


def _cosine(x: AffineForm) -> AffineForm:
    return _wave(ca.cos, lambda value: -ca.sin(value), x)


def _angle(y: AffineForm, x: AffineForm) -> AffineForm:
    """atan2, as the angle of the centre plus that from it. Around the origin or across ±π it may be anything."""
    angle = ca.atan2(y.centre, x.centre)
    along = x.scaled(ca.cos(angle)) + y.scaled(ca.sin(angle))
    across = y.scaled(ca.cos(angle)) - x.scaled(ca.sin(angle))
    smooth = x.exactly(angle) + _RULES[ca.OP_ATAN](across * _inverse(along))
    is_smooth = ca.logic_and(along.ends[0] > 0, ca.fmax(-smooth.ends[0], smooth.ends[1]) < math.pi)
    return x.exactly(is_smooth).select(smooth, (x + y).jumping(ca.SX(-math.pi), ca.SX(math.pi)))


def _absolute(x: AffineForm) -> AffineForm:
    size = x.maximum(-x)
    return replace(size, low=ca.fmax(size.low, 0))


def _staircase(op: int, x: AffineForm) -> AffineForm:
    return x.jumping(*(_applied(op, end) for end in x.ends))


def _comparison(op: int, left: AffineForm, right: AffineForm) -> AffineForm:
    gap = right - left
    return gap.jumping(*(_applied(op, ca.SX(0), end) for end in gap.ends))


def _negation(x: AffineForm) -> AffineForm:
    return x.exactly(1) - x.truth()


def _connective(pick: Callable[[ca.SX, ca.SX], ca.SX], left: AffineForm, right: AffineForm) -> AffineForm:
    first = left.truth()
    second = right.truth()
    return (first + second).jumping(pick(first.low, second.low), pick(first.high, second.high))


_CONVEX_OR_CONCAVE = (ca.OP_EXP, ca.OP_EXPM1, ca.OP_LOG, ca.OP_LOG1P, ca.OP_SQRT, ca.OP_ACOSH)
_HYPERBOLIC = (ca.OP_SINH, ca.OP_COSH, ca.OP_TANH, ca.OP_ASINH, ca.OP_ATANH)
_SYMMETRIC = (*_HYPERBOLIC, ca.OP_ERF, ca.OP_ASIN, ca.OP_ACOS, ca.OP_ATAN)

_RULES: dict[int, Callable[..., AffineForm]] = {
    ca.OP_ADD: operator.add,
    ca.OP_SUB: operator.sub,
    ca.OP_MUL: operator.mul,
    ca.OP_NEG: operator.neg,
    ca.OP_TWICE: lambda x: x + x,
    ca.OP_SQ: _square,
    ca.OP_INV: _inverse,
    ca.OP_DIV: lambda x, y: x * _inverse(y),
    ca.OP_POW: lambda x, y: _RULES[ca.OP_EXP](y * _RULES[ca.OP_LOG](x)),
    ca.OP_HYPOT: lambda x, y: _RULES[ca.OP_SQRT](_square(x) + _square(y)),
    ca.OP_SIN: _sine,
    ca.OP_COS: _cosine,
    ca.OP_TAN: lambda x: _sine(x) * _inverse(_cosine(x)),
    ca.OP_ATAN2: _angle,
    ca.OP_FABS: _absolute,
    ca.OP_FMAX: AffineForm.maximum,
    ca.OP_FMIN: lambda x, y: -(-x).maximum(-y),
    ca.OP_NE: lambda x, y: (x - y).truth(),
    ca.OP_EQ: lambda x, y: _negation(x - y),
    ca.OP_NOT: _negation,
    ca.OP_AND: partial(_connective, ca.fmin),
    ca.OP_OR: partial(_connective, ca.fmax),
    ca.OP_IF_ELSE_ZERO: lambda condition, x: condition.select(x, x.exactly(0)),
    **{op: partial(_comparison, op) for op in (ca.OP_LT, ca.OP_LE)},
    **{op: partial(_staircase, op) for op in (ca.OP_SIGN, ca.OP_FLOOR, ca.OP_CEIL)},
    **{op: partial(_by_tangent, partial(_applied, op), symmetric=False) for op in _CONVEX_OR_CONCAVE},
    **{op: partial(_by_tangent, partial(_applied, op), symmetric=True) for op in _SYMMETRIC},
}


def _rule(op: int) -> Callable[..., AffineForm]:
    if op not in _RULES:
        raise Unsupported
    return _RULES[op]
