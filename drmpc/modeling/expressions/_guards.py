"""Rewrites a function that CasADi evaluates, so that no operation hides a lost sample.

A value is sound if nothing that it stems from has failed or run away. `fmin` and `fmax` pass over a NaN only
among sound values, as in machine code.
"""

import math
from typing import NamedTuple

import casadi as ca

from drmpc.modeling.expressions.native.vectors import RUNAWAY


class _Value(NamedTuple):
    expression: ca.SX
    conditions: frozenset[int] = frozenset()  # It is sound if these of the rewriter's conditions hold.


def with_guards(function: ca.Function) -> ca.Function:
    """An SX function with one input and one output, but NaN where it would hide a loss."""
    memory = ca.SX.sym("memory", function.numel_in(0))
    nodes = function.instructions_sx()
    rewriter = _Rewriter()
    values: dict[int, _Value] = {}
    results = ca.SX.zeros(function.nnz_out(0))
    for index in range(function.n_instructions()):
        op = function.instruction_id(index)
        reads = function.instruction_input(index)
        writes = function.instruction_output(index)
        if op == ca.OP_OUTPUT:
            results[writes[1]] = values[reads[0]].expression
        elif op == ca.OP_CONST:
            values[writes[0]] = _Value(ca.SX(function.instruction_constant(index)))
        elif op == ca.OP_INPUT:
            symbol = memory[reads[1]]
            values[writes[0]] = _Value(symbol, rewriter.require(ca.fabs(symbol) < RUNAWAY))
        elif op == ca.OP_CALL:
            returned = rewriter.call(nodes[index].which_function(), [values[read] for read in reads])
            values.update(zip(writes, returned, strict=True))
        else:
            values[writes[0]] = rewriter.apply(op, [values[read] for read in reads])
    return ca.Function("guarded", [memory], [results])


class _Rewriter:
    """Builds operations anew, and keeps the conditions under which their values are sound."""

    def __init__(self) -> None:
        self._conditions: list[ca.SX] = []

    def require(self, condition: ca.SX) -> frozenset[int]:
        self._conditions.append(condition)
        return frozenset({len(self._conditions) - 1})

    def apply(self, op: int, operands: list[_Value]) -> _Value:
        conditions = _inherited(operands)
        left = operands[0].expression
        right = operands[-1].expression
        result = ca.SX.unary(op, left) if len(operands) == 1 else ca.SX.binary(op, left, right)
        if op == ca.OP_IF_ELSE_ZERO and right.is_constant() and math.isnan(float(right)):
            # A constant NaN marks a failure, as of Newton's method.
            conditions |= self.require(ca.logic_not(left))
        if op in (ca.OP_FMIN, ca.OP_FMAX):
            has_no_nan = ca.logic_or(left <= right, right < left)
            is_sound = _all([self._conditions[index] for index in sorted(conditions)])
            result = ca.if_else(ca.logic_or(has_no_nan, is_sound), result, math.nan)
        return _Value(result, conditions)

    def call(self, function: ca.Function, operands: list[_Value]) -> list[_Value]:
        """The nonzeros of all results. They are NaN if the call fails, or an argument is NaN or has run away."""
        arguments = ca.vertcat(ca.SX(0, 1), *(operand.expression for operand in operands))
        varying = [index for index, operand in enumerate(operands) if not operand.expression.is_constant()]
        checks = [ca.fabs(arguments[index]) < RUNAWAY for index in varying]
        # A table cannot fail, and is faster without a wrapper.
        if "Interpolant" in function.class_name():
            results = _flat_call(function, arguments)
        else:
            results, echo, one = _echoing(function)(arguments)
            checks += [one == 1, *(echo[index] == arguments[index] for index in varying)]
        has_worked = _all(checks)
        conditions = _inherited(operands) | self.require(has_worked)
        return [_Value(ca.if_else(has_worked, entry, math.nan), conditions) for entry in results.nonzeros()]


def _inherited(operands: list[_Value]) -> frozenset[int]:
    return frozenset[int]().union(*(operand.conditions for operand in operands))


def _all(conditions: list[ca.SX]) -> ca.SX:
    return ca.logic_all(ca.vertcat(ca.SX(1), *conditions))


def _flat_call(function: ca.Function, nonzeros: ca.SX | ca.MX) -> ca.SX | ca.MX:
    """The nonzeros of all results, from those of all arguments."""
    arguments = []
    start = 0
    for index in range(function.n_in()):
        stop = start + function.nnz_in(index)
        arguments.append(ca.sparsity_cast(nonzeros[start:stop, 0], function.sparsity_in(index)))
        start = stop
    results = function.call(arguments)
    return ca.vertcat(*(ca.sparsity_cast(result, ca.Sparsity.dense(result.nnz(), 1)) for result in results))


def _echoing(function: ca.Function) -> ca.Function:
    """The flat arguments -> (the flat results, the arguments, 1).

    An SX function ignores that a call reports failure, as a singular `solve` does, and goes on with what an
    earlier call left in its memory. The echo is written after the results, so it is then stale too.
    """
    arguments = ca.MX.sym("arguments", function.nnz_in())
    outputs = [_flat_call(function, arguments), arguments, ca.MX(1)]
    return ca.Function("echoing", [arguments], outputs, {"never_inline": True})
