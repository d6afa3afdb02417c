"""Turns CasADi's scalar instructions into the interpreter's: folds constants, fuses, and assigns rows.

Folding and fusing change the last bits. So a value that feeds an edge is built exactly: with CasADi's roundings.
"""

import math
from typing import NamedTuple

import casadi as ca

from drmpc.modeling.expressions import _interpreter as ops
from drmpc.modeling.expressions._instructions import Listing, Unsupported

# The operations that have the same name and meaning in CasADi and in the interpreter.
_PLAIN_NAMES = (
    "SQRT SIN COS EXP LOG POW TANH TAN ASIN ACOS ATAN ATAN2 SINH COSH ASINH ACOSH ATANH LT LE EQ NE NOT "
    "AND OR IF_ELSE_ZERO FABS SIGN COPYSIGN FLOOR CEIL FMOD ERF LOG1P EXPM1 HYPOT FMAX"
)
_PLAIN = {getattr(ca, f"OP_{name}"): getattr(ops, name) for name in _PLAIN_NAMES.split()}
_PLAIN |= {ca.OP_CONSTPOW: ops.POW, ca.OP_DIV: ops.DIVIDE, ca.OP_FMIN: ops.FMAX}
_FACTORS = {ca.OP_NEG: -1.0, ca.OP_TWICE: 2.0}
_NONE = -1
# Constants are folded into a factor only while it stays in this range, far from overflow and underflow.
_SMALLEST_FACTOR = 1e-100
_LARGEST_FACTOR = 1e100


class _Value(NamedTuple):
    """factor × node. Without a node it is the constant `factor`."""

    factor: float
    node: int = _NONE

    @property
    def is_constant(self) -> bool:
        return self.node == _NONE

    @property
    def scales_exactly(self) -> bool:
        """Whether the factor is a moderate power of 2, which commutes with rounding."""
        size = abs(self.factor)
        return _SMALLEST_FACTOR < size < _LARGEST_FACTOR and math.frexp(size)[0] == 0.5


class Line(NamedTuple):
    """An instruction of the interpreter, without its target."""

    op: int
    a: int = _NONE
    b: int = _NONE
    c: int = _NONE
    k: float = 1.0
    m: float = -0.0  # Adding -0 changes nothing, not even the sign of a zero.


class Assembly(NamedTuple):
    """One function as instructions on the rows of the working memory."""

    lines: list[tuple[int, Line]]  # Each with the row that it writes.
    result_rows: list[int]
    rows_used: int
    origins: dict[
        int, list[int]
    ]  # By the index of an FMAX line that may pass over NaN: the fixed rows behind it.


class _Graph:
    """Nodes below `fixed` are rows that outlive the segment. Each later node is the result of one line."""

    def __init__(self, fixed: int) -> None:
        self.fixed = fixed
        self.lines: list[Line] = []
        self.known: dict[tuple[Line, float, float], int] = {}

    def emit(self, line: Line) -> int:
        """The node of this line. Equal lines share one."""
        key = (line, math.copysign(1, line.k), math.copysign(1, line.m))  # 0 and -0 compare as equal.
        node = self.known.get(key)
        if node is None:
            node = self.fixed + len(self.lines)
            self.known[key] = node
            self.lines.append(line)
        return node

    def node(self, value: _Value, *, copy: bool = False) -> int:
        """A node that holds the value, factor included. With `copy` it is none of the fixed rows."""
        factor, node = value
        if node == _NONE:
            return self.emit(Line(ops.FILL, k=factor))
        if factor == 1 and not (copy and node < self.fixed):
            return node
        return self.emit(Line(ops.SCALE_SHIFT, node, k=factor))

    def multiply(self, left: _Value, right: _Value) -> _Value:
        a, b = sorted((left.node, right.node))
        factor = left.factor * right.factor
        if a == _NONE:
            return _Value(factor, b)
        if _SMALLEST_FACTOR < abs(factor) < _LARGEST_FACTOR:
            return _Value(factor, self.emit(Line(ops.MULTIPLY, a, b)))
        return _Value(1.0, self.emit(Line(ops.MULTIPLY, self.node(left), self.node(right))))

    def add(self, left: _Value, right: _Value) -> _Value:
        if left.is_constant:
            left, right = right, left
        if left.is_constant:
            return _Value(left.factor + right.factor)
        if right.is_constant:
            return _Value(1.0, self.emit(Line(ops.SCALE_SHIFT, left.node, k=left.factor, m=right.factor)))
        # One line can scale and multiply only its left term, so the term that needs this goes left.
        if abs(right.factor) != 1 or (abs(left.factor) == 1 and self.product(right.node)):
            left, right = right, left
        sign = -1.0 if right.factor == -1 else 1.0
        addend = self.node(_Value(sign * right.factor, right.node))
        product = self.product(left.node)
        if product is None:
            line = Line(ops.SCALE_ADD, left.node, addend, k=sign * left.factor)
        else:
            line = Line(ops.MULTIPLY_ADD, product.a, product.b, addend, k=sign * left.factor * product.k)
        return _Value(sign, self.emit(line))

    def multiply_exactly(self, left: _Value, right: _Value) -> _Value:
        if left.is_constant or (left.scales_exactly and not right.is_constant):
            left, right = right, left
        if left.is_constant:
            return _Value(left.factor * right.factor)
        if right.is_constant:
            folded = _Value(left.factor * right.factor, left.node)
            is_moderate = _SMALLEST_FACTOR < abs(folded.factor) < _LARGEST_FACTOR
            if is_moderate and (left.scales_exactly or right.scales_exactly):
                return folded
            return _Value(right.factor, self.node(left))
        if not right.scales_exactly:
            right = _Value(1.0, self.node(right))
        if left.scales_exactly:
            return self.multiply(left, right)
        return _Value(right.factor, self.emit(Line(ops.MULTIPLY, left.node, right.node, k=left.factor)))

    def add_exactly(self, left: _Value, right: _Value) -> _Value:
        if left.is_constant or (not right.is_constant and self.exact_product(right)):
            left, right = right, left
        if left.is_constant:
            return _Value(left.factor + right.factor)
        product = self.exact_product(left)
        if right.is_constant:
            line = Line(ops.EXACT_SCALE_SHIFT, left.node, k=left.factor)
        elif product is None:
            line = Line(ops.EXACT_SCALE_ADD, left.node, right.node, k=left.factor)
        else:
            line = Line(ops.EXACT_MULTIPLY_ADD, product.a, product.b, right.node, k=left.factor * product.k)
        return _Value(1.0, self.emit(line._replace(m=right.factor)))

    def divide_exactly(self, value: _Value, divisor: float) -> _Value:
        product = self.product(value.node)
        if product is None or product.k != 1:
            line = Line(ops.SCALE_DIVIDE, value.node)
        else:
            line = Line(ops.MULTIPLY_DIVIDE, product.a, product.b)
        return _Value(1.0, self.emit(line._replace(k=value.factor, m=divisor)))

    def exact_product(self, value: _Value) -> Line | None:
        """The value's multiplication, if that can take in its factor without rounding."""
        return self.product(value.node) if value.scales_exactly else None

    def product(self, node: int) -> Line | None:
        """The node's line, if that is a multiplication."""
        if node < self.fixed:
            return None
        line = self.lines[node - self.fixed]
        return line if line.op == ops.MULTIPLY else None

    def apply(self, op: int, left: _Value, right: _Value, *, exact: bool) -> _Value:
        """One of CasADi's operations. With one operand, `right` repeats it."""
        multiply = self.multiply_exactly if exact else self.multiply
        add = self.add_exactly if exact else self.add
        if op in (ca.OP_MUL, ca.OP_SQ):
            return multiply(left, right)
        if op == ca.OP_ADD:
            return add(left, right)
        if op == ca.OP_SUB:
            return add(left, _Value(-right.factor, right.node))
        if op in _FACTORS:
            return _Value(_FACTORS[op] * left.factor, left.node)
        if op == ca.OP_INV:
            return self.apply(ca.OP_DIV, _Value(1.0), right, exact=exact)
        if op == ca.OP_DIV and right.is_constant and right.factor != 0:
            if exact and not left.is_constant and not right.scales_exactly:
                return self.divide_exactly(left, right.factor)
            return _Value(left.factor / right.factor, left.node)
        if op not in _PLAIN:
            raise Unsupported
        k = -1.0 if op == ca.OP_FMIN else 1.0
        return _Value(1.0, self.emit(Line(_PLAIN[op], self.node(left), self.node(right), k=k)))


def _trace(listing: Listing, exact: set[int], graph: _Graph) -> list[int]:
    """Add the instructions to the graph, and return the nodes of the results."""
    values: list[_Value] = []
    for index, (op, operands, constant, row) in enumerate(listing.instructions):
        if op == ca.OP_CONST:
            values.append(_Value(constant))
        elif op == ca.OP_INPUT:
            values.append(_Value(1.0, row))
        else:
            values.append(graph.apply(op, values[operands[0]], values[operands[-1]], exact=index in exact))
    return [graph.node(values[result], copy=True) for result in listing.results]


def _origins(lines: list[tuple[int, Line]], fixed: int) -> dict[int, list[int]]:
    """See `Assembly`. A constant NaN marks a failure, as of Newton's method, so no FMAX may pass over it."""
    if all(line.op != ops.FMAX for _, line in lines):
        return {}
    failure = 1 << fixed
    behind = {row: 1 << row for row in range(fixed)}  # Sets of rows, as bits
    origins = {}
    for index, (target, line) in enumerate(lines):
        bits = behind[line.a] | behind[line.b] | behind[line.c]
        if math.isnan(line.k) or math.isnan(line.m):
            bits |= failure
        behind[target] = bits
        if line.op == ops.FMAX and not bits & failure:
            origins[index] = [row for row in range(fixed) if bits >> row & 1]
    return origins


def assemble(listing: Listing, exact: set[int], fixed: int) -> Assembly:
    """The lines of a function that reads the rows below `fixed`. Its `exact` instructions keep their bits.

    No line writes a row that it reads, which would stop vectorisation.
    """
    graph = _Graph(fixed)
    results = _trace(listing, exact, graph)
    rows = {node: node for node in range(fixed)} | {_NONE: 0}
    free: list[int] = []
    used = fixed

    def row(node: int) -> int:
        nonlocal used
        if node not in rows:
            rows[node] = free.pop() if free else used
            used = max(used, rows[node] + 1)
        return rows[node]

    # Walking backwards, a node is live from its last use up to its line. Lines that nothing uses drop out.
    result_rows = [row(node) for node in results]
    lines = []
    for node in reversed(range(fixed, fixed + len(graph.lines))):
        if node in rows:
            op, a, b, c, k, m = graph.lines[node - fixed]
            lines.append((rows[node], Line(op, row(a), row(b), row(c), k, m)))
            free.append(rows[node])
    lines.reverse()
    return Assembly(lines, result_rows, used, _origins(lines, fixed))
