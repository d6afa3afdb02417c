"""Turns CasADi's scalar instructions into the interpreter's: folds constants, fuses, and assigns rows."""

from typing import NamedTuple

import casadi as ca

from drmpc.modeling.expressions import _interpreter as ops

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


class Unsupported(Exception):
    """The function holds an operation, such as a lookup table, that only CasADi can evaluate."""


class Line(NamedTuple):
    """An instruction of the interpreter, without its target."""

    op: int
    a: int = _NONE
    b: int = _NONE
    c: int = _NONE
    k: float = 1.0
    shift: float = 0.0


class Assembly(NamedTuple):
    """One function as instructions on the rows of the working memory."""

    lines: list[tuple[int, Line]]  # Each with the row that it writes.
    result_rows: list[int]
    rows_used: int


class _Graph:
    """Nodes below `fixed` are rows that outlive the segment. Each later node is the result of one line."""

    def __init__(self, fixed: int) -> None:
        self.fixed = fixed
        self.lines: list[Line] = []
        self.known: dict[Line, int] = {}

    def emit(self, line: Line) -> int:
        """The node of this line. Equal lines share one."""
        node = self.known.get(line)
        if node is None:
            node = self.fixed + len(self.lines)
            self.known[line] = node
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
            return _Value(1.0, self.emit(Line(ops.SCALE_SHIFT, left.node, k=left.factor, shift=right.factor)))
        # One line can scale and multiply only its left term, so the term that needs this goes left.
        if abs(right.factor) != 1 or (abs(left.factor) == 1 and self.product(right.node)):
            left, right = right, left
        sign = -1.0 if right.factor == -1 else 1.0
        addend = self.node(_Value(sign * right.factor, right.node))
        product = self.product(left.node)
        if product is None:
            line = Line(ops.SCALE_ADD, left.node, addend, k=sign * left.factor)
        else:
            line = Line(ops.MULTIPLY_ADD, product.a, product.b, addend, k=sign * left.factor)
        return _Value(sign, self.emit(line))

    def product(self, node: int) -> Line | None:
        """The node's line, if that is a multiplication."""
        if node < self.fixed:
            return None
        line = self.lines[node - self.fixed]
        return line if line.op == ops.MULTIPLY else None

    def apply(self, op: int, left: _Value, right: _Value) -> _Value:
        """One of CasADi's operations. With one operand, `right` repeats it."""
        if op in (ca.OP_MUL, ca.OP_SQ):
            return self.multiply(left, right)
        if op == ca.OP_ADD:
            return self.add(left, right)
        if op == ca.OP_SUB:
            return self.add(left, _Value(-right.factor, right.node))
        if op in _FACTORS:
            return _Value(_FACTORS[op] * left.factor, left.node)
        if op == ca.OP_INV:
            return self.apply(ca.OP_DIV, _Value(1.0), right)
        if op == ca.OP_DIV and right.is_constant and right.factor != 0:
            return _Value(left.factor / right.factor, left.node)
        if op not in _PLAIN:
            raise Unsupported
        k = -1.0 if op == ca.OP_FMIN else 1.0
        return _Value(1.0, self.emit(Line(_PLAIN[op], self.node(left), self.node(right), k=k)))


def _trace(function: ca.Function, graph: _Graph) -> list[int]:
    """Add the function's instructions to the graph, and return the nodes of its results."""
    values: dict[int, _Value] = {}
    results = [_NONE] * function.nnz_out(0)
    operation = function.instruction_id
    reads = function.instruction_input
    writes = function.instruction_output
    for index in range(function.n_instructions()):
        op = operation(index)
        if op == ca.OP_CALL:
            raise Unsupported
        if op == ca.OP_CONST:
            values[writes(index)[0]] = _Value(function.instruction_constant(index))
        elif op == ca.OP_INPUT:
            values[writes(index)[0]] = _Value(1.0, reads(index)[1])
        elif op == ca.OP_OUTPUT:
            results[writes(index)[1]] = graph.node(values[reads(index)[0]], copy=True)
        else:
            operands = reads(index)
            values[writes(index)[0]] = graph.apply(op, values[operands[0]], values[operands[-1]])
    return results


def assemble(function: ca.Function, fixed: int) -> Assembly:
    """The instructions of a function that reads the rows below `fixed`.

    No line writes a row that it reads, which would stop vectorisation.
    """
    graph = _Graph(fixed)
    results = _trace(function, graph)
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
            op, a, b, c, k, shift = graph.lines[node - fixed]
            lines.append((rows[node], Line(op, row(a), row(b), row(c), k, shift)))
            free.append(rows[node])
    return Assembly(lines[::-1], result_rows, used)
