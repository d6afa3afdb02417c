"""Applies a cvxpy expression of one point to many points at once.

cvxpy spends milliseconds on each expression, so a loss is called once, on a parameter, and its tree is then
walked with an extra leading axis. A node that depends on the point becomes an (n, size) array, flattened in C
order. The same walk gives a cvxpy expression in the variables, or numbers or intervals at their values.

Atoms are known by the names of their classes, most of which cvxpy does not export.
"""

import functools
import operator
from collections.abc import Callable
from typing import TypeAlias

import cvxpy as cp
import numpy as np
from numpy.typing import ArrayLike
from scipy.sparse import issparse

from drmpc._shared.types import Array

Batch: TypeAlias = cp.Expression | Array  # Traced intervals can stand in for the array.

_SEMIDEFINITE = 1e-10  # A negative eigenvalue within this share of the largest is round-off.

# Atoms that only rearrange entries
_SELECTIONS = {
    "index",
    "special_index",
    "reshape",
    "transpose",
    "Promote",
    "broadcast_to",
    "Hstack",
    "Vstack",
    "Concatenate",
}
# Atoms that act entry by entry, in NumPy operations: on one argument, and on two or more
_UNARY: dict[str, Callable[[Array], Array]] = {
    "NegExpression": np.negative,
    "abs": np.abs,
    "exp": np.exp,
    "log": np.log,
    "log1p": np.log1p,
    "logistic": functools.partial(np.logaddexp, 0),
}
_BINARY: dict[str, np.ufunc] = {
    "AddExpression": np.add,
    "multiply": np.multiply,
    "DivExpression": np.divide,
    "maximum": np.maximum,
    "minimum": np.minimum,
}
_ELEMENTWISE = {*_UNARY, *_BINARY, "power", "huber"}
_NORMS = {"norm1": 1, "norm_inf": np.inf}
# Classes whose names differ between the releases of cvxpy that we support
_SYNONYMS = {"Power": "power", "PowerApprox": "power", "PnormApprox": "Pnorm", "HuberAtom": "huber"}


class UnknownAtom(Exception):
    """The expression holds an operation that cannot be batched."""


def evaluate(expression: cp.Expression, point: cp.Parameter, points: Array, *, symbolic: bool) -> Batch:
    """The (n,) values of a scalar `expression` with each of the (n, d) `points` in place of `point`.

    With `symbolic` the variables stay variables. Without it they take their present values.
    """
    count = len(points)
    done: dict[int, Batch | None] = {point.id: points}

    def walk(node: cp.Expression) -> Batch | None:
        """None for a node that does not depend on the point."""
        key = node.id if isinstance(node, cp.Parameter) else id(node)
        if key not in done:
            batches = [walk(argument) for argument in node.args]
            varies = any(batch is not None for batch in batches)
            done[key] = _Node(node, batches, count, symbolic).apply() if varies else None
        return done[key]

    values = walk(expression)
    if values is None:
        return (expression if symbolic else expression.value) * np.ones(count)
    return _reshape(values, count)


def _is_symbolic(*values: Batch) -> bool:
    return any(isinstance(value, cp.Expression) for value in values)


def _reshape(value: Batch, *shape: int) -> Batch:
    return cp.reshape(value, shape, order="C") if _is_symbolic(value) else value.reshape(*shape)


def _pick(batch: Batch, columns: ArrayLike) -> Batch:
    """The given columns, in C order. Picking all of them adds no node to an expression."""
    flat = np.ravel(columns).astype(int)
    return batch if np.array_equal(flat, np.arange(batch.shape[1])) else batch[:, flat]


def _repeated(row: Batch, count: int) -> Batch:
    return np.ones((count, 1)) @ row if _is_symbolic(row) else np.repeat(row, count, axis=0)


def _transposed(batch: Batch, rows: int, columns: int) -> Batch:
    """The transpose of each point's (rows, columns) matrix."""
    return _pick(batch, np.arange(rows * columns).reshape(rows, columns).T)


class _Node:
    """One atom whose arguments are `batches`, or are the same for all points where those are None."""

    def __init__(self, node: cp.Expression, batches: list[Batch | None], count: int, symbolic: bool) -> None:
        self.node = node
        self.batches = batches
        self.count = count
        self.symbolic = symbolic
        name = type(node).__name__
        self.name = _SYNONYMS.get(name, name)

    def apply(self) -> Batch:
        if self.name in _SELECTIONS:
            return self._select()
        if self.name in _ELEMENTWISE:
            return self._elementwise()
        if self.name == "MulExpression":
            return self._product()
        first, *others = self.batches
        to_scalar = getattr(self.node, "axis", None) is None  # Not every cvxpy atom has an axis.
        if to_scalar and all(batch is None for batch in others):
            return _reshape(self._reduce(first), self.count, 1)
        raise UnknownAtom(self.name)

    def _shared(self, index: int) -> Batch:
        """An argument that is the same for all points, in its own shape."""
        argument = self.node.args[index]
        if self.symbolic and not argument.is_constant():
            return argument
        value = argument.value
        return value.toarray() if issparse(value) else np.asarray(value, dtype=float)

    def _spread(self, index: int, shape: tuple[int, ...]) -> Batch:
        """An argument broadcast to `shape`, for every point."""
        argument = self.node.args[index]
        batch = self.batches[index]
        if batch is None:
            row = _reshape(self._shared(index), 1, argument.size)
            batch = _repeated(row, self.count)
        return _pick(batch, np.broadcast_to(np.arange(argument.size).reshape(argument.shape), shape))

    def _elementwise(self) -> Batch:
        operands = [self._spread(index, self.node.shape) for index in range(len(self.batches))]
        if _is_symbolic(*operands):
            return self.node.copy([cp.Expression.cast_to_const(operand) for operand in operands])
        if self.name in _BINARY:
            return functools.reduce(_BINARY[self.name], operands)
        [x] = operands
        if self.name == "power":
            return x ** float(self.node.p.value)
        if self.name == "huber":
            inner = np.minimum(np.abs(x), self.node.M.value)
            return inner * (2 * np.abs(x) - inner)
        return _UNARY[self.name](x)

    def _select(self) -> Batch:
        """Run the atom on the numbers of its arguments' entries, and pick the columns that come out."""
        labels = []
        parts = []
        start = 0
        for index, argument in enumerate(self.node.args):
            labels.append(start + np.arange(argument.size).reshape(argument.shape))
            parts.append(self._spread(index, argument.shape))
            start += argument.size
        hstack = cp.hstack if _is_symbolic(*parts) else np.hstack
        joined = parts[0] if len(parts) == 1 else hstack(parts)
        return _pick(joined, self.node.numeric(labels))

    def _product(self) -> Batch:
        """A (rows, inner) matrix times an (inner, columns) one, for every point."""
        left, right = self.node.args
        first, second = self.batches
        if left.ndim not in (1, 2) or right.ndim not in (1, 2):
            raise UnknownAtom("a product of such shapes")
        count = self.count
        inner = left.shape[-1]
        rows = left.size // inner
        columns = right.size // inner
        if second is None:  # The points' left factors stack into one tall matrix.
            product = _reshape(first, count * rows, inner) @ _reshape(self._shared(1), inner, columns)
            return _reshape(product, count, rows * columns)

        turned = _transposed(second, inner, columns)
        if first is None:  # Likewise for the transposed product
            product = _reshape(turned, count * columns, inner) @ _reshape(self._shared(0), rows, inner).T
            return _transposed(_reshape(product, count, rows * columns), columns, rows)

        row, column, step = np.indices((rows, columns, inner))
        from_left = _pick(first, row * inner + step)
        from_right = _pick(turned, column * inner + step)
        multiply = cp.multiply if _is_symbolic(from_left, from_right) else operator.mul
        terms = _reshape(multiply(from_left, from_right), count * rows * columns, inner)
        return _reshape(terms.sum(axis=1), count, rows * columns)

    def _reduce(self, batch: Batch) -> Batch:
        """An atom that turns its first argument into a scalar."""
        name = self.name
        symbolic = _is_symbolic(batch)
        norm = cp.norm if symbolic else np.linalg.norm
        if name == "Sum":
            return batch.sum(axis=1)
        if name == "max":
            return batch.max(axis=1)
        if name == "min":
            return batch.min(axis=1)
        if name in _NORMS:
            return norm(batch, _NORMS[name], axis=1)
        if name == "Pnorm" and self.node.p == 2:
            return norm(batch, 2, axis=1)
        if name == "log_sum_exp":
            if symbolic:
                return cp.log_sum_exp(batch, axis=1)
            return functools.reduce(np.logaddexp, (batch[:, i] for i in range(batch.shape[1])))
        if name in ("quad_over_lin", "QuadForm") and self.node.args[1].is_constant():
            other = self._shared(1)
            rooted = batch / np.sqrt(other) if name == "quad_over_lin" else batch @ _root(other)
            return cp.square(norm(rooted, 2, axis=1)) if symbolic else (rooted**2).sum(axis=1)
        raise UnknownAtom(name)


def _root(matrix: Array) -> Array:
    """R with R Rᵀ = matrix."""
    values, vectors = np.linalg.eigh(matrix)
    if values[0] < -_SEMIDEFINITE * abs(values[-1]):
        raise UnknownAtom("an indefinite quadratic form")
    return vectors * np.sqrt(np.maximum(values, 0))
