"""Applies a cvxpy expression of one point to many points at once.

cvxpy spends milliseconds on each expression, so a loss is called once, on a parameter, and its tree is then
walked with an extra leading axis. A node that depends on the point becomes an (n, size) array, flattened in C
order. The same walk gives a cvxpy expression in the variables, or numbers or intervals at their values.
"""

import functools
import operator
from typing import Any

import cvxpy as cp
import numpy as np

from drmpc._shared.types import Array

_SELECTIONS = {
    "index", "special_index", "reshape", "transpose", "Promote", "broadcast_to", "Hstack", "Vstack", "Concatenate",
}  # fmt: skip
_ELEMENTWISE: dict[str, Any] = {
    "AddExpression": lambda node, *terms: functools.reduce(operator.add, terms),
    "NegExpression": lambda node, x: -x,
    "multiply": lambda node, x, y: x * y,
    "DivExpression": lambda node, x, y: x / y,
    "abs": lambda node, x: np.abs(x),
    "maximum": lambda node, *terms: functools.reduce(np.maximum, terms),
    "minimum": lambda node, *terms: functools.reduce(np.minimum, terms),
    "exp": lambda node, x: np.exp(x),
    "log": lambda node, x: np.log(x),
    "log1p": lambda node, x: np.log1p(x),
    "logistic": lambda node, x: np.logaddexp(0, x),
    "Power": lambda node, x: x ** float(node.p.value),
    "HuberAtom": lambda node, x: (inner := np.minimum(np.abs(x), node.M.value)) * (2 * np.abs(x) - inner),
}
_NORMS = {"norm1": 1, "norm_inf": np.inf}


class UnknownAtom(Exception):
    """The expression holds an operation that cannot be batched."""


def evaluate(expression: cp.Expression, point: cp.Parameter, points: Any, *, symbolic: bool) -> Any:
    """The (n,) values of a scalar `expression` with each of the (n, d) `points` in place of `point`."""
    count, done = len(points), {point.id: points}

    def walk(node: Any) -> Any:
        """None for a node that does not depend on the point."""
        key = node.id if isinstance(node, cp.Parameter) else id(node)
        if key not in done:
            batches = [walk(argument) for argument in node.args]
            done[key] = (
                _Node(node, batches, count, symbolic).apply() if any(b is not None for b in batches) else None
            )
        return done[key]

    values = walk(expression)
    if values is None:
        return (expression if symbolic else expression.value) * np.ones(count)
    return _reshape(values, count)


def _is_symbolic(*values: Any) -> bool:
    return any(isinstance(value, cp.Expression) for value in values)


def _reshape(value: Any, *shape: int) -> Any:
    return cp.reshape(value, shape, order="C") if _is_symbolic(value) else value.reshape(*shape)


def _pick(batch: Any, columns: Any) -> Any:
    columns = np.ravel(columns).astype(int)
    return batch if np.array_equal(columns, np.arange(batch.shape[1])) else batch[:, columns]


class _Node:
    """One atom whose arguments are `batches`, or are the same for all points where those are None."""

    def __init__(self, node: Any, batches: list[Any], count: int, symbolic: bool) -> None:
        self.node, self.batches, self.count, self.symbolic = node, batches, count, symbolic
        self.name = type(node).__name__.removesuffix("Approx")

    def apply(self) -> Any:
        if self.name in _SELECTIONS:
            return self._select()
        if self.name in _ELEMENTWISE:
            operands = [self._spread(index, self.node.shape) for index in range(len(self.batches))]
            if _is_symbolic(*operands):
                return self.node.copy([cp.Expression.cast_to_const(operand) for operand in operands])
            return _ELEMENTWISE[self.name](self.node, *operands)
        if self.name == "MulExpression":
            return self._product()
        if getattr(self.node, "axis", None) is None and all(batch is None for batch in self.batches[1:]):
            return _reshape(self._reduce(self.batches[0]), self.count, 1)
        raise UnknownAtom(self.name)

    def _shared(self, index: int) -> Any:
        argument = self.node.args[index]
        if self.symbolic and not argument.is_constant():
            return argument
        value = argument.value
        return value.toarray() if hasattr(value, "toarray") else np.asarray(value, dtype=float)

    def _spread(self, index: int, shape: tuple[int, ...]) -> Any:
        """An argument broadcast to `shape`, for every point."""
        argument, batch = self.node.args[index], self.batches[index]
        if batch is None:
            row = _reshape(self._shared(index), 1, argument.size)
            batch = (
                np.ones((self.count, 1)) @ row if _is_symbolic(row) else np.repeat(row, self.count, axis=0)
            )
        return _pick(batch, np.broadcast_to(np.arange(argument.size).reshape(argument.shape), shape))

    def _select(self) -> Any:
        arguments = self.node.args
        starts = np.cumsum([0, *(argument.size for argument in arguments)])
        labels = [
            start + np.arange(a.size).reshape(a.shape) for start, a in zip(starts, arguments, strict=False)
        ]
        parts = [self._spread(index, argument.shape) for index, argument in enumerate(arguments)]
        joined = parts[0] if len(parts) == 1 else (cp.hstack if _is_symbolic(*parts) else np.hstack)(parts)
        return _pick(joined, self.node.numeric(labels))

    def _product(self) -> Any:
        (left, right), (first, second), count = self.node.args, self.batches, self.count
        if max(left.ndim, right.ndim) > 2 or 0 in (left.ndim, right.ndim):
            raise UnknownAtom("a product of such shapes")
        inner = left.shape[-1]
        rows, columns = left.size // inner, right.size // inner
        if second is None:
            product = _reshape(first, count * rows, inner) @ _reshape(self._shared(1), inner, columns)
            return _reshape(product, count, rows * columns)
        turned = _pick(second, np.arange(right.size).reshape(inner, columns).T)
        if first is None:
            product = _reshape(turned, count * columns, inner) @ _reshape(self._shared(0), rows, inner).T
            return _pick(
                _reshape(product, count, rows * columns), np.arange(rows * columns).reshape(columns, rows).T
            )
        row, column, step = np.indices((rows, columns, inner))
        factors = _pick(first, row * inner + step), _pick(turned, column * inner + step)
        terms = cp.multiply(*factors) if _is_symbolic(*factors) else factors[0] * factors[1]
        return _reshape(_reshape(terms, count * rows * columns, inner).sum(axis=1), count, rows * columns)

    def _reduce(self, batch: Any) -> Any:
        name, symbolic = self.name, _is_symbolic(batch)
        norm = cp.norm if symbolic else np.linalg.norm
        if name == "Sum":
            return batch.sum(axis=1)
        if name in ("max", "min"):
            return getattr(batch, name)(axis=1)
        if name in _NORMS or (name == "Pnorm" and self.node.p == 2):
            return norm(batch, _NORMS.get(name, 2), axis=1)
        if name == "log_sum_exp":
            return (
                cp.log_sum_exp(batch, axis=1)
                if symbolic
                else functools.reduce(np.logaddexp, (batch[:, i] for i in range(batch.shape[1])))
            )
        if name in ("quad_over_lin", "QuadForm") and self.node.args[1].is_constant():
            other = self._shared(1)
            rooted = batch / np.sqrt(other) if name == "quad_over_lin" else batch @ _root(other)
            return cp.square(norm(rooted, 2, axis=1)) if symbolic else (rooted**2).sum(axis=1)
        raise UnknownAtom(name)


def _root(matrix: Array) -> Array:
    values, vectors = np.linalg.eigh(matrix)
    if values[0] < -1e-10 * abs(values[-1]):
        raise UnknownAtom("an indefinite quadratic form")
    return vectors * np.sqrt(np.maximum(values, 0))
