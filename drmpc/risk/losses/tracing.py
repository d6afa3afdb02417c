"""Bounds on a user's NumPy function over boxes, found by calling it on intervals in place of numbers.

`Traced` looks like an array to the function, and hands each operation to its rule in `jets`. An operation
that is not listed here raises, and the function then counts as a black box.
"""

from collections.abc import Callable
from contextvars import copy_context
from typing import Any, NoReturn, TypeAlias, cast

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin
from numpy.typing import ArrayLike

from drmpc._shared.types import Array
from drmpc.risk.losses import jets
from drmpc.risk.losses.interval_arithmetic import EVERYTHING, Enclosure
from drmpc.risk.losses.jets import Jet

PointFunction = Callable[[Array], ArrayLike]  # From (n, d) points to (n,) values
Operand: TypeAlias = "Traced | ArrayLike"


class Traced(NDArrayOperatorsMixin):
    """A jet with the interface of a NumPy array."""

    def __init__(self, jet: Jet) -> None:
        self.jet = jet
        # Whether NumPy would share its memory with another array. An edit in place would then change both.
        self._aliased = False

    def __array_ufunc__(
        self, ufunc: np.ufunc, method: str, *inputs: Operand, out: tuple[object, ...] = (), **options: object
    ) -> "Traced":
        if method != "__call__" or options:
            return NotImplemented
        if out and (out[0] is not self or self._aliased):
            return NotImplemented
        result = _UFUNCS[ufunc](*map(self.jet_of, inputs))
        if not out:
            return Traced(result)
        self.jet = result if self.jet.logical else result.as_float()
        return self

    def __array_function__(
        self, function: Callable[..., Array], types: object, args: tuple[Any, ...], options: dict[str, Any]
    ) -> "Traced":
        """`args` and `options` are whatever the user passed to the NumPy `function`."""
        first, *rest = args
        if function in (np.stack, np.column_stack, np.concatenate, np.hstack):
            parts = map(self.jet_of, first)
            return Traced(jets.linear(lambda *ends: function(ends, *rest, **options), *parts))
        if function in (np.zeros_like, np.ones_like):
            prototype = np.empty(self.shape, bool if self.jet.logical else float)
            return Traced(self.jet_of(function(prototype, *rest, **options)))
        if function is np.where:
            return Traced(jets.where(*map(self.jet_of, args)))
        array = first if isinstance(first, Traced) else Traced(self.jet_of(first))
        return _METHODS[function](array, *rest, **options)

    def __array__(self, *args: object, **options: object) -> NoReturn:
        raise TypeError("intervals cannot be turned into numbers")

    def __bool__(self) -> NoReturn:
        raise TypeError("intervals cannot be branched on")

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, key: Any) -> "Traced":
        return self._view(lambda x: x[key])

    def jet_of(self, operand: Operand) -> Jet:
        return operand.jet if isinstance(operand, Traced) else self.jet.constant_like(operand)

    def _view(self, function: Callable[[Array], Array]) -> "Traced":
        view = Traced(jets.linear(function, self.jet))
        view._aliased = True
        self._aliased = True
        return view

    @property
    def shape(self) -> tuple[int, ...]:
        return self.jet.shape

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def T(self) -> "Traced":
        return self._view(np.transpose)

    def reshape(self, *shape: int) -> "Traced":
        return self._view(lambda x: x.reshape(*shape))

    def ravel(self) -> "Traced":
        return self.reshape(-1)

    def squeeze(self, axis: int | None = None) -> "Traced":
        return self._view(lambda x: x.squeeze(axis))

    def flatten(self) -> "Traced":
        return Traced(jets.linear(np.ravel, self.jet))

    def copy(self) -> "Traced":
        return Traced(self.jet)

    def astype(self, kind: type) -> "Traced":
        if kind is not float:
            raise TypeError("only a cast to float keeps the values")
        return Traced(self.jet.as_float())

    def sum(self, axis: int, *, keepdims: bool = False) -> "Traced":
        return Traced(jets.total(self.jet, axis, keepdims))

    def mean(self, axis: int) -> "Traced":
        return self.sum(axis) / self.shape[axis]

    def prod(self, axis: int) -> "Traced":
        return Traced(jets.fold(jets.multiply, self.jet.as_float(), axis))

    def max(self, axis: int) -> "Traced":
        return Traced(jets.fold(jets.maximum, self.jet, axis))

    def min(self, axis: int) -> "Traced":
        return Traced(jets.fold(jets.minimum, self.jet, axis))

    def any(self, axis: int) -> "Traced":
        return Traced(jets.fold(jets.maximum, self.jet.as_condition(), axis))

    def all(self, axis: int) -> "Traced":
        return Traced(jets.fold(jets.minimum, self.jet.as_condition(), axis))

    def clip(self, low: "Operand | None", high: "Operand | None") -> "Traced":
        jet = self.jet
        if low is not None:
            jet = jets.maximum(jet, self.jet_of(low))
        if high is not None:
            jet = jets.minimum(jet, self.jet_of(high))
        return Traced(jet)

    def dot(self, other: Operand) -> "Traced":
        return Traced(jets.matmul(self.jet, self.jet_of(other)))


def _norm(x: Traced, ord: float | None = None, axis: int | None = None) -> Traced:
    return Traced(jets.norm(x.jet, ord, axis))


_METHODS: dict[object, Callable[..., Traced]] = {
    np.reshape: Traced.reshape,
    np.ravel: Traced.ravel,
    np.squeeze: Traced.squeeze,
    np.copy: Traced.copy,
    np.astype: Traced.astype,
    np.sum: Traced.sum,
    np.mean: Traced.mean,
    np.prod: Traced.prod,
    np.max: Traced.max,
    np.min: Traced.min,
    np.any: Traced.any,
    np.all: Traced.all,
    np.clip: Traced.clip,
    np.dot: Traced.dot,
    np.linalg.norm: _norm,
}

_UFUNCS: dict[np.ufunc, Callable[..., Jet]] = {
    np.add: jets.add,
    np.subtract: jets.subtract,
    np.negative: jets.negative,
    np.multiply: jets.multiply,
    np.divide: jets.divide,
    np.matmul: jets.matmul,
    np.power: jets.raise_to,
    np.square: lambda x: jets.power(x, 2.0),
    np.sqrt: lambda x: jets.power(x, 0.5),
    np.hypot: jets.hypot,
    np.absolute: jets.absolute,
    np.maximum: jets.maximum,
    np.minimum: jets.minimum,
    np.exp: jets.exp,
    np.log: jets.log,
    np.log1p: lambda x: jets.log(jets.add(x, x.constant_like(1.0))),
    np.logaddexp: jets.logaddexp,
    np.tanh: jets.tanh,
    np.arctan: jets.arctan,
    np.sin: jets.sin,
    np.cos: jets.cos,
    np.greater: lambda x, y: jets.compare(np.greater, x, y),
    np.greater_equal: lambda x, y: jets.compare(np.greater_equal, x, y),
    np.less: lambda x, y: jets.compare(np.greater, y, x),
    np.less_equal: lambda x, y: jets.compare(np.greater_equal, y, x),
    np.logical_not: jets.logical_not,
    np.invert: jets.logical_not,
    np.logical_or: jets.logical_or,
    np.bitwise_or: jets.logical_or,
    np.logical_and: jets.logical_and,
    np.bitwise_and: jets.logical_and,
}


def trace(function: PointFunction, lower: Array, upper: Array) -> tuple[Array, Enclosure] | None:
    """Over each of the (n, d) boxes, an upper bound on `function` and the range of its (n, d) gradient.

    Returns None for a black box.
    """
    unit_slopes = [Enclosure.exactly(axis) for axis in np.eye(lower.shape[1])]
    points = Traced(Jet(Enclosure(lower, upper), unit_slopes))
    try:
        with np.errstate(all="ignore"):
            returned = copy_context().run(function, cast(Array, points))
            result = jets.linear(lambda x: x.reshape(len(lower)), points.jet_of(returned))
    except Exception:  # The function has already run on numbers, so the fault lies with the intervals.
        return None
    first, *rest = result.slopes
    gradient = first.rising(lambda *axes: np.stack(axes, axis=1), *rest)
    # A NaN, as from ∞ − ∞, says that nothing is known.
    unknown = np.isnan(gradient.low) | np.isnan(gradient.high)
    highest = np.where(np.isnan(result.value.high), np.inf, result.value.high)
    return highest, gradient.unless(unknown, EVERYTHING)
