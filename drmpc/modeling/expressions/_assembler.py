"""Turns CasADi's scalar instructions into the interpreter's: folds constants, fuses, and assigns rows."""

from typing import NamedTuple

import casadi as ca

from drmpc.modeling.expressions import _interpreter as ops

_PLAIN_NAMES = (
    "SQRT SIN COS EXP LOG POW TANH TAN ASIN ACOS ATAN ATAN2 SINH COSH ASINH ACOSH ATANH LT LE EQ NE NOT "
    "AND OR "
    "IF_ELSE_ZERO FABS SIGN COPYSIGN FLOOR CEIL FMOD ERF LOG1P EXPM1 HYPOT FMAX"
)
_PLAIN = {getattr(ca, f"OP_{name}"): getattr(ops, name) for name in _PLAIN_NAMES.split()}
_PLAIN |= {ca.OP_CONSTPOW: ops.POW, ca.OP_DIV: ops.DIVIDE, ca.OP_FMIN: ops.FMAX}
_FACTORS = {ca.OP_NEG: -1.0, ca.OP_TWICE: 2.0}
_NONE = -1

# A value is factor × node. Without a node it is the constant `factor`.
Value = tuple[float, int]


class Unsupported(Exception):
    """The function holds an operation, such as a lookup table, that only CasADi can evaluate."""


class Line(NamedTuple):
    op: int
    a: int = _NONE
    b: int = _NONE
    c: int = _NONE
    k: float = 1.0
    shift: float = 0.0


class _Graph:
    """Nodes below `fixed` are rows that outlive the segment. Each later node is the result of one line."""

    def __init__(self, fixed: int) -> None:
        self.fixed = fixed
        self.lines: list[Line] = []
        self.known: dict[Line, int] = {}

    def emit(self, line: Line) -> int:
        node = self.known.get(line)
        if node is None:
            node = self.known[line] = self.fixed + len(self.lines)
            self.lines.append(line)
        return node

    def node(self, value: Value, *, copy: bool = False) -> int:
        factor, node = value
        if node == _NONE:
            return self.emit(Line(ops.FILL, k=factor))
        if factor == 1 and not (copy and node < self.fixed):
            return node
        return self.emit(Line(ops.SCALE_SHIFT, node, k=factor))

    def multiply(self, left: Value, right: Value) -> Value:
        a, b = sorted((left[1], right[1]))
        factor = left[0] * right[0]
        if a != _NONE and not 1e-100 < abs(factor) < 1e100:
            return 1.0, self.emit(Line(ops.MULTIPLY, self.node(left), self.node(right)))
        return factor, b if a == _NONE else self.emit(Line(ops.MULTIPLY, a, b))

    def add(self, left: Value, right: Value) -> Value:
        if left[1] == _NONE:
            left, right = right, left
        if left[1] == _NONE:
            return left[0] + right[0], _NONE
        if right[1] == _NONE:
            return 1.0, self.emit(Line(ops.SCALE_SHIFT, left[1], k=left[0], shift=right[0]))
        if abs(right[0]) != 1 or (abs(left[0]) == 1 and self.product(right[1])):
            left, right = right, left
        sign = -1.0 if right[0] == -1 else 1.0
        other = self.node((sign * right[0], right[1]))
        if product := self.product(left[1]):
            return sign, self.emit(Line(ops.MULTIPLY_ADD, product.a, product.b, other, sign * left[0]))
        return sign, self.emit(Line(ops.SCALE_ADD, left[1], other, k=sign * left[0]))

    def product(self, node: int) -> Line | None:
        line = self.lines[node - self.fixed] if node >= self.fixed else None
        return line if line and line.op == ops.MULTIPLY else None

    def apply(self, op: int, left: Value, right: Value) -> Value:
        if op in (ca.OP_MUL, ca.OP_SQ):
            return self.multiply(left, right)
        if op == ca.OP_ADD:
            return self.add(left, right)
        if op == ca.OP_SUB:
            return self.add(left, (-right[0], right[1]))
        if op in _FACTORS:
            return _FACTORS[op] * left[0], left[1]
        if op == ca.OP_INV:
            op, left = ca.OP_DIV, (1.0, _NONE)
        if op == ca.OP_DIV and right[1] == _NONE and right[0] != 0:
            return left[0] / right[0], left[1]
        if op not in _PLAIN:
            raise Unsupported
        k = -1.0 if op == ca.OP_FMIN else 1.0
        return 1.0, self.emit(Line(_PLAIN[op], self.node(left), self.node(right), k=k))


def _trace(function: ca.Function, graph: _Graph) -> list[int]:
    """Add the function's instructions to the graph, and return the nodes of its results."""
    values: dict[int, Value] = {}
    results = [_NONE] * function.nnz_out(0)
    operation, reads, writes = (
        function.instruction_id,
        function.instruction_input,
        function.instruction_output,
    )
    for index in range(function.n_instructions()):
        op = operation(index)
        if op == ca.OP_CALL:
            raise Unsupported
        if op == ca.OP_CONST:
            values[writes(index)[0]] = (function.instruction_constant(index), _NONE)
        elif op == ca.OP_INPUT:
            values[writes(index)[0]] = (1.0, reads(index)[1])
        elif op == ca.OP_OUTPUT:
            results[writes(index)[1]] = graph.node(values[reads(index)[0]], copy=True)
        else:
            operands = reads(index)
            values[writes(index)[0]] = graph.apply(op, values[operands[0]], values[operands[-1]])
    return results


def assemble(function: ca.Function, fixed: int) -> tuple[list[tuple[int, Line]], list[int], int]:
    """Lines as (target row, line on rows), the rows of the results, and the number of rows used.

    The function reads rows below `fixed`. No line writes a row that it reads, which would stop vectorisation.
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
    code = []
    for node in range(fixed + len(graph.lines) - 1, fixed - 1, -1):
        if node in rows:
            op, a, b, c, k, shift = graph.lines[node - fixed]
            code.append((rows[node], Line(op, row(a), row(b), row(c), k, shift)))
            free.append(rows[node])
    return code[::-1], result_rows, used
