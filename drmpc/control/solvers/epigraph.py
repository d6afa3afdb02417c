"""Kinks as smooth inequalities.

Where an output that is to be small rises with max(a, b), a new variable can take the kink's place:

    minimise f(max(a, b))    becomes    minimise f(t)  subject to  a <= t, b <= t

The variable t is a height, and a and b are its pieces. |a| is max(a, -a), and min(a, b) is -max(-a, -b).
Heights may equal their kinks, so the new program is always a relaxation. Its solution solves the original
wherever it meets the original rows at the same cost.
"""

from typing import NamedTuple

import casadi as ca

from drmpc.control.solvers.smoothness import KINKS
from drmpc.modeling.expressions.symbols import concatenated

_RISING = frozenset({ca.OP_TWICE, ca.OP_EXP, ca.OP_EXPM1, ca.OP_SQRT, ca.OP_LOG, ca.OP_LOG1P})
_POWERS = frozenset({ca.OP_POW, ca.OP_CONSTPOW})
_ARITHMETIC = frozenset({ca.OP_ADD, ca.OP_SUB, ca.OP_NEG, ca.OP_MUL, ca.OP_DIV, ca.OP_SQ})
_FOLLOWED = KINKS | _RISING | _POWERS | _ARITHMETIC


class Height(NamedTuple):
    symbol: ca.SX
    kink: ca.SX  # What it stands for, without any heights.
    pieces: ca.SX  # (2,). They may hold earlier heights.


class Epigraph(NamedTuple):
    outputs: ca.SX
    heights: list[Height]

    @property
    def kinks(self) -> ca.SX:
        return concatenated(height.kink for height in self.heights)


class _Estimates(NamedTuple):
    """An expression in terms of heights, from above and from below."""

    upper: ca.SX
    lower: ca.SX
    is_nonnegative: bool
    is_nonpositive: bool
    has_heights: bool = False


def epigraph(outputs: ca.SX, data: ca.SX) -> Epigraph:
    """The `outputs`, with a height for each kink that one of them rises with. `data` are no variables."""
    lifter = _Lifter(data)
    lifted = concatenated(lifter.estimates(entry).upper for entry in ca.densify(outputs).nonzeros())
    used = _symbols(lifted)
    heights = []
    for height in reversed(lifter.heights):
        if height.symbol.element_hash() in used:
            heights.append(height)
            used |= _symbols(height.pieces)
    return Epigraph(lifted, heights[::-1])


def spans(program: Epigraph, variables: ca.SX, unit: ca.SX) -> tuple[ca.SX, ca.SX]:
    """How far `variables` of this `unit` move each height and each output, with the heights at their kinks."""
    given = variables.numel()
    for height in program.heights:
        moves = ca.fabs(ca.jacobian(height.pieces, variables)) @ unit
        variables = ca.vertcat(variables, height.symbol)
        unit = ca.vertcat(unit, ca.mmax(moves))
    of_outputs = ca.fabs(ca.jacobian(program.outputs, variables)) @ unit
    of_heights, of_outputs = ca.substitute(
        [unit[given:, :], of_outputs], [variables[given:, :]], [program.kinks]
    )
    return of_heights, of_outputs


def _symbols(expression: ca.SX) -> set[int]:
    return {symbol.element_hash() for symbol in ca.symvar(ca.SX(expression))}


class _Lifter:
    def __init__(self, data: ca.SX) -> None:
        self.heights: list[Height] = []
        self._data = _symbols(data)
        self._known: dict[int, _Estimates] = {}

    def estimates(self, root: ca.SX) -> _Estimates:
        """Operands come first. A long sum is too deep for recursion."""
        known = self._known
        pending = [ca.SX(root)]
        while pending:
            node = pending.pop()
            if node.element_hash() in known:
                continue
            operands = [node.dep(index) for index in range(node.n_dep())] if node.op() in _FOLLOWED else []
            missing = [operand for operand in operands if operand.element_hash() not in known]
            if missing:
                pending += [node, *missing]
            else:
                parts = [known[operand.element_hash()] for operand in operands]
                known[node.element_hash()] = self._combined(node, parts)
        return known[ca.SX(root).element_hash()]

    def _combined(self, node: ca.SX, parts: list[_Estimates]) -> _Estimates:
        is_nonnegative = _is_nonnegative(node, parts)
        is_nonpositive = _is_nonpositive(node, parts)
        sides = None
        if node.op() in KINKS and not self._is_data(node):
            sides = self._kink(node, parts)
        elif any(part.has_heights for part in parts):
            sides = self._monotone(node, parts)
        if sides is None:
            return _Estimates(node, node, is_nonnegative, is_nonpositive)
        return _Estimates(*sides, is_nonnegative, is_nonpositive, has_heights=True)

    def _is_data(self, node: ca.SX) -> bool:
        return _symbols(node) <= self._data

    def _kink(self, node: ca.SX, parts: list[_Estimates]) -> tuple[ca.SX, ca.SX]:
        first = parts[0]
        if node.op() == ca.OP_FABS:
            return self._height(node, first.upper, -first.lower), node
        second = parts[1]
        if node.op() == ca.OP_FMAX:
            return self._height(node, first.upper, second.upper), node
        return node, -self._height(-node, -first.lower, -second.lower)

    def _height(self, kink: ca.SX, *pieces: ca.SX) -> ca.SX:
        symbol = ca.SX.sym("height")
        self.heights.append(Height(symbol, kink, ca.vertcat(*pieces)))
        return symbol

    def _monotone(self, node: ca.SX, parts: list[_Estimates]) -> tuple[ca.SX, ca.SX] | None:
        """The upper and lower estimate, if the operation only rises or only falls with each operand."""
        operation = node.op()
        first = parts[0]
        last = parts[-1]
        if operation == ca.OP_ADD:
            return first.upper + last.upper, first.lower + last.lower
        if operation == ca.OP_SUB:
            return first.upper - last.lower, first.lower - last.upper
        if operation == ca.OP_NEG:
            return -first.lower, -first.upper
        if operation in _RISING:
            return ca.SX.unary(operation, first.upper), ca.SX.unary(operation, first.lower)
        if operation == ca.OP_SQ:
            return self._square(node, first)
        if operation in _POWERS:
            exponent = node.dep(1)
            if first.is_nonnegative and exponent.is_constant() and float(exponent) > 0:
                return first.upper**exponent, node
            return None
        return self._product(node, first, last)

    def _square(self, node: ca.SX, base: _Estimates) -> tuple[ca.SX, ca.SX]:
        if base.is_nonnegative:
            return base.upper**2, node
        if base.is_nonpositive:
            return base.lower**2, node
        # a² = |a|², which rises with |a|.
        return self._height(ca.fabs(node.dep(0)), base.upper, -base.lower) ** 2, node

    def _product(self, node: ca.SX, first: _Estimates, last: _Estimates) -> tuple[ca.SX, ca.SX] | None:
        """A product or a quotient. Data in a factor, such as a price, are taken to be positive."""
        operation = node.op()
        if self._is_data(node.dep(1)):
            factor = node.dep(1)
            varying = first
        elif operation == ca.OP_MUL and self._is_data(node.dep(0)):
            factor = node.dep(0)
            varying = last
        elif operation == ca.OP_MUL and first.is_nonnegative and last.is_nonnegative:
            return first.upper * last.upper, node
        else:
            return None
        upper = ca.SX.binary(operation, varying.upper, factor)
        lower = ca.SX.binary(operation, varying.lower, factor)
        is_negative = float(ca.evalf(ca.substitute(factor, *_all_ones(factor)))) < 0
        return (lower, upper) if is_negative else (upper, lower)


def _all_ones(expression: ca.SX) -> tuple[ca.SX, ca.SX]:
    """Its symbols, and a 1 for each."""
    symbols = concatenated(ca.symvar(expression))
    return symbols, ca.SX.ones(symbols.numel(), 1)


def _is_nonnegative(node: ca.SX, parts: list[_Estimates]) -> bool:
    if node.is_constant():
        return float(node) >= 0
    operation = node.op()
    if operation in (ca.OP_FABS, ca.OP_SQ, ca.OP_SQRT, ca.OP_EXP):
        return True
    if operation == ca.OP_FMAX:
        return any(part.is_nonnegative for part in parts)
    keeps_sign = operation in (ca.OP_ADD, ca.OP_MUL, ca.OP_DIV, ca.OP_TWICE, ca.OP_FMIN, *_POWERS)
    return keeps_sign and all(part.is_nonnegative for part in parts)


def _is_nonpositive(node: ca.SX, parts: list[_Estimates]) -> bool:
    """It covers min(a, 0), whose square is the usual penalty on a shortfall."""
    if node.is_constant():
        return float(node) <= 0
    return node.op() == ca.OP_FMIN and any(part.is_nonpositive for part in parts)
