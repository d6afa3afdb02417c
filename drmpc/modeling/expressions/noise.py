"""How much round-off an expression carries, by running error analysis."""

from functools import cache

import casadi as ca
import numpy as np

_EPSILON = float(np.finfo(float).eps)


def round_off(expressions: ca.SX, symbols: ca.SX, carried: ca.SX) -> ca.SX:
    """A first-order bound on the round-off in each of `expressions`, or 0 where that is not finite.

    An operation v = op(a, b) has the error e(v) = ε |v| + |∂v/∂a| e(a) + |∂v/∂b| e(b). So a difference of
    nearly equal terms keeps their error, while a quantity that is merely small has a small one.

    Args:
        expressions: A column.
        symbols: Those that have more than their own rounding.
        carried: How much more.
    """
    errors = {
        symbol.element_hash(): _EPSILON * ca.fabs(symbol) + more
        for symbol, more in zip(ca.vertsplit(symbols), ca.vertsplit(carried), strict=True)
    }
    results = ca.vertsplit(ca.densify(expressions))
    pending = list(results)  # A stack, since expressions can be deeper than Python's recursion limit.
    while pending:
        node = pending.pop()
        if node.element_hash() in errors:
            continue
        operands = _operands(node)
        missing = [operand for operand in operands if operand.element_hash() not in errors]
        if missing:
            pending += [node, *missing]
            continue
        error = _EPSILON * ca.fabs(node)
        slopes = _slopes(node.op(), len(operands)).call(operands) if operands else []
        for slope, operand in zip(slopes, operands, strict=True):
            if not operand.is_constant():  # Its rounding is the same at every call.
                error += ca.fabs(slope) * errors[operand.element_hash()]
        errors[node.element_hash()] = error
    bound = ca.vertcat(*(errors[result.element_hash()] for result in results))
    return ca.if_else(bound < np.inf, bound, 0)


def _operands(node: ca.SX) -> list[ca.SX]:
    """Those of a scalar operation. The result of a call, such as a lookup, counts as given."""
    if node.is_leaf() or node.is_output() or node.is_call():
        return []
    return [node.dep(index) for index in range(node.n_dep())]


@cache
def _slopes(operation: int, count: int) -> ca.Function:
    """The partial derivatives of an operation with `count` operands."""
    operands = [ca.SX.sym("operand") for _ in range(count)]
    build = ca.SX.unary if count == 1 else ca.SX.binary
    value = build(operation, *operands)
    return ca.Function("slopes", operands, [ca.densify(ca.jacobian(value, operand)) for operand in operands])
