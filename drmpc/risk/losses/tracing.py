"""Bounds on a user's NumPy function over boxes, found by calling it on intervals in place of numbers.

A `Traced` array carries intervals for its values and for their derivatives along each axis of the input.
An operation that is not listed here raises, and the function then counts as a black box.
"""

import functools
import math
from collections.abc import Callable, Sequence
from contextvars import ContextVar, copy_context
from typing import Any

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin

from drmpc._shared.types import Array
from drmpc.risk.losses.interval_arithmetic import EVERYTHING, ONE, ZERO, Enclosure

_MAYBE_NAN = ContextVar("maybe_nan", default=False)  # Whether this call has left some function's domain


class Traced(NDArrayOperatorsMixin):
    def __init__(self, value: Enclosure, slopes: Sequence[Enclosure], *, logical: bool = False) -> None:
        shape = np.shape(value.low)
        self.value, self.shape, self.ndim, self.logical = value, shape, len(shape), logical
        self.aliased = False  # Whether NumPy would share its memory with another array
        self.slopes = [slope.rising(lambda x: np.broadcast_to(x, shape)) for slope in slopes]

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **options: Any) -> "Traced":
        (target,) = options.pop("out", (None,))
        if method != "__call__" or options or (target is not None and (target is not self or self.aliased)):
            return NotImplemented
        operands = [self.lift(operand) for operand in inputs]
        if ufunc is np.add and all(operand.logical for operand in operands):
            ufunc = np.logical_or  # As NumPy adds booleans
        result = _UFUNCS[ufunc](*operands)
        if target is None:
            return result
        self.value, self.slopes = result.value, result.slopes
        return self

    def __array_function__(
        self, function: Callable[..., Any], types: Any, args: Any, options: Any
    ) -> "Traced":
        if function in (np.stack, np.column_stack, np.concatenate, np.hstack):
            return _linear(lambda *parts: function(parts, *args[1:], **options), *map(self.lift, args[0]))
        if function in (np.zeros_like, np.ones_like):
            return self.lift(function(self.value.low, *args[1:], **options))
        if function is np.where:
            return _where(*map(self.lift, args))
        if function is np.linalg.norm:
            return _norm(*args, **options)
        return getattr(args[0], function.__name__)(*args[1:], **options)

    def __array__(self, *args: Any, **options: Any) -> Array:
        raise TypeError("intervals cannot be turned into numbers")

    def __bool__(self) -> bool:
        raise TypeError("intervals cannot be branched on")

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, key: Any) -> "Traced":
        return self._view(lambda x: x[key])

    def _view(self, function: Callable[[Array], Array]) -> "Traced":
        view = _linear(function, self)
        self.aliased = view.aliased = True
        return view

    def lift(self, operand: Any) -> "Traced":
        if isinstance(operand, Traced):
            return operand
        return Traced(
            Enclosure.exactly(operand), [ZERO] * len(self.slopes), logical=np.asarray(operand).dtype == bool
        )

    def constant(self) -> Array:
        if self.value.low is not self.value.high or any(s.low.any() or s.high.any() for s in self.slopes):
            raise TypeError("the operand must be constant")
        return self.value.low

    @property
    def T(self) -> "Traced":
        return self._view(np.transpose)

    def reshape(self, *shape: Any) -> "Traced":
        return self._view(lambda x: x.reshape(*shape))

    def ravel(self) -> "Traced":
        return self.reshape(-1)

    def flatten(self) -> "Traced":
        return _linear(np.ravel, self)

    def copy(self) -> "Traced":
        return _linear(np.copy, self)

    def squeeze(self, axis: int | None = None) -> "Traced":
        return self._view(lambda x: x.squeeze(axis))

    def sum(self, axis: int, keepdims: bool = False) -> "Traced":
        return _linear(lambda x: x.sum(axis, keepdims=keepdims), self.astype(float))

    def mean(self, axis: int) -> "Traced":
        return self.sum(axis) / self.shape[axis]

    def _fold(self, operation: Callable[["Traced", "Traced"], "Traced"], axis: int) -> "Traced":
        whole, before = self.copy(), (slice(None),) * (axis % self.ndim)
        return functools.reduce(operation, (whole[(*before, i)] for i in range(self.shape[axis])))

    def prod(self, axis: int) -> "Traced":
        return self.astype(float)._fold(_multiply, axis)

    def max(self, axis: int) -> "Traced":
        return self._fold(_maximum, axis)

    def min(self, axis: int) -> "Traced":
        return _negative(_negative(self).max(axis))

    def any(self, axis: int) -> "Traced":
        return _truth(self).max(axis)

    def all(self, axis: int) -> "Traced":
        return _truth(self).min(axis)

    def clip(self, low: Any, high: Any) -> "Traced":
        raised = self if low is None else _maximum(self, self.lift(low))
        return raised.copy() if high is None else _minimum(raised, self.lift(high))

    def dot(self, other: Any) -> "Traced":
        return self @ other

    def astype(self, kind: type) -> "Traced":
        if kind is not float:
            raise TypeError("only a cast to float keeps the values")
        return Traced(self.value, self.slopes)


def _linear(function: Callable[..., Array], first: Traced, *others: Traced) -> Traced:
    """Apply a linear map that has no negative coefficient."""
    slopes = zip(first.slopes, *(other.slopes for other in others), strict=True)
    value = first.value.rising(function, *(other.value for other in others))
    logical = all(operand.logical for operand in (first, *others))
    return Traced(value, [head.rising(function, *rest) for head, *rest in slopes], logical=logical)


def _chain(x: Traced, value: Enclosure, derivative: Enclosure) -> Traced:
    return Traced(value, [derivative * slope for slope in x.slopes])


def _negative(x: Traced) -> Traced:
    return Traced(-x.value, [-slope for slope in x.slopes], logical=x.logical)


def _multiply(x: Traced, y: Traced) -> Traced:
    if x is y:
        return x.copy() if x.logical else _power(x, 2.0)
    slopes = [dx * y.value + x.value * dy for dx, dy in zip(x.slopes, y.slopes, strict=True)]
    return Traced(x.value * y.value, slopes, logical=x.logical and y.logical)


def _power(x: Traced, power: float) -> Traced:
    if (power % 1 and (x.value.low < 0).any()) or (power < 0 and (abs(x.value).low == 0).any()):
        _MAYBE_NAN.set(True)
    derivative = Enclosure.exactly(power) * x.value ** (power - 1)
    return _chain(x, x.value**power, derivative)


def _matmul(x: Traced, y: Traced) -> Traced:
    if y.ndim == 1:
        return (x * y).sum(-1)
    if x.ndim == 1:
        return (x[:, None] * y).sum(0)
    return (x[:, :, None] * y).sum(1)


def _maximum(x: Traced, y: Traced) -> Traced:
    x_wins, y_wins = x.value.low >= y.value.high, y.value.low >= x.value.high
    slopes = [
        dx.hull(dy).unless(x_wins, dx).unless(y_wins, dy) for dx, dy in zip(x.slopes, y.slopes, strict=True)
    ]
    return Traced(x.value.rising(np.maximum, y.value), slopes, logical=x.logical and y.logical)


def _minimum(x: Traced, y: Traced) -> Traced:
    return _negative(_maximum(_negative(x), _negative(y)))


def _absolute(x: Traced) -> Traced:
    sign = Enclosure(np.where(x.value.low >= 0, 1.0, -1.0), np.where(x.value.high > 0, 1.0, -1.0))
    return _chain(x, abs(x.value), sign.hull(Enclosure(sign.high, sign.low)))


def _compare(test: np.ufunc, x: Traced, y: Traced) -> Traced:
    """x > y or x ≥ y. Where it can go either way the result jumps, so its slope is unbounded."""
    if _MAYBE_NAN.get():
        raise TypeError("a comparison would hide a NaN")
    surely, perhaps = test(x.value.low, y.value.high), test(x.value.high, y.value.low)
    perhaps = perhaps | np.isnan(x.value.high - y.value.low)
    slope = ZERO.unless(surely != perhaps, EVERYTHING)
    return Traced(
        Enclosure(surely.astype(float), perhaps.astype(float)), [slope] * len(x.slopes), logical=True
    )


def _truth(x: Traced) -> Traced:
    if not x.logical:
        raise TypeError("a condition must come from a comparison")
    return x


def _where(condition: Traced, x: Traced, y: Traced) -> Traced:
    yes, no = _truth(condition).value.low == 1, condition.value.high == 0
    slopes = [EVERYTHING.unless(yes, dx).unless(no, dy) for dx, dy in zip(x.slopes, y.slopes, strict=True)]
    return Traced(
        x.value.hull(y.value).unless(yes, x.value).unless(no, y.value),
        slopes,
        logical=x.logical and y.logical,
    )


def _norm(x: Traced, ord: float | None = None, axis: int | None = None) -> Traced:
    if axis is None or ord not in (None, 1, 2, np.inf):
        raise TypeError("only the 1-, 2- and maximum norm along an axis are known")
    if ord in (1, np.inf):
        return _absolute(x).sum(axis) if ord == 1 else _absolute(x).max(axis)
    root = _power(_power(x, 2.0).sum(axis), 0.5)
    # The square root's slope is unbounded at 0; the norm's is not.
    steepest = [np.sqrt((abs(slope).high ** 2).sum(axis)) for slope in x.slopes]
    pairs = zip(root.slopes, steepest, strict=True)
    return Traced(root.value, [Enclosure(np.fmax(s.low, -most), np.fmin(s.high, most)) for s, most in pairs])


def _raise(x: Traced, y: Traced) -> Traced:
    if y.value.low is y.value.high and y.value.low.size == 1:
        return _power(x, y.constant().item())
    if (x.constant() <= 0).any():
        raise TypeError("a varying power needs a positive base")
    return _UFUNCS[np.exp](y * np.log(x.constant()))


def _not(x: Traced) -> Traced:
    opposite = 1 - _truth(x).astype(float)
    return Traced(opposite.value, opposite.slopes, logical=True)


def _softplus(x: Traced) -> Traced:
    return _chain(
        x, x.value.rising(lambda v: np.logaddexp(0, v)), x.value.rising(lambda v: (1 + np.tanh(v / 2)) / 2)
    )


def _log(x: Traced) -> Traced:
    if (x.value.low <= 0).any():
        _MAYBE_NAN.set(True)
    positive = x.value.rising(lambda v: np.maximum(v, 0))
    return _chain(x, positive.rising(np.log), positive**-1)


_UFUNCS: dict[np.ufunc, Callable[..., Traced]] = {
    np.add: lambda x, y: _linear(np.add, x.astype(float), y),
    np.subtract: lambda x, y: _linear(np.add, x.astype(float), _negative(y)),
    np.negative: lambda x: _negative(x.astype(float)),
    np.multiply: _multiply,
    np.divide: lambda x, y: _multiply(x, _power(y, -1.0)),
    np.matmul: _matmul,
    np.power: _raise,
    np.logaddexp: lambda x, y: x + _softplus(y - x),
    np.invert: _not,
    np.logical_not: _not,
    np.square: lambda x: _power(x, 2.0),
    np.sqrt: lambda x: _power(x, 0.5),
    np.hypot: lambda x, y: _norm(np.stack([x + 0 * y, y + 0 * x]), axis=0),  # type: ignore[arg-type]
    np.absolute: _absolute,
    np.maximum: _maximum,
    np.minimum: _minimum,
    np.exp: lambda x: _chain(x, x.value.rising(np.exp), x.value.rising(np.exp)),
    np.log: _log,
    np.log1p: lambda x: _log(x + 1),
    np.tanh: lambda x: _chain(x, x.value.rising(np.tanh), ONE + -(x.value.rising(np.tanh) ** 2)),
    np.arctan: lambda x: _chain(x, x.value.rising(np.arctan), (ONE + x.value**2) ** -1),
    np.sin: lambda x: _chain(x, x.value.wave(math.pi / 2), x.value.wave(0.0)),
    np.cos: lambda x: _chain(x, x.value.wave(0.0), -x.value.wave(math.pi / 2)),
    np.greater: lambda x, y: _compare(np.greater, x, y),
    np.greater_equal: lambda x, y: _compare(np.greater_equal, x, y),
    np.less: lambda x, y: _compare(np.greater, y, x),
    np.less_equal: lambda x, y: _compare(np.greater_equal, y, x),
    np.logical_or: lambda x, y: _maximum(_truth(x), _truth(y)),
    np.bitwise_or: lambda x, y: _maximum(_truth(x), _truth(y)),
    np.logical_and: lambda x, y: _minimum(_truth(x), _truth(y)),
    np.bitwise_and: lambda x, y: _minimum(_truth(x), _truth(y)),
}


def trace(function: Callable[[Any], Any], lower: Array, upper: Array) -> tuple[Array, Enclosure] | None:
    """Over each of the (n, d) boxes, an upper bound on `function` and its (n, d) gradient's range.

    Returns None for a black box.
    """
    points = Traced(Enclosure(lower, upper), [Enclosure.exactly(axis) for axis in np.eye(lower.shape[1])])
    try:
        with np.errstate(all="ignore"):
            result = points.lift(copy_context().run(function, points)).reshape(len(lower))
    except Exception:  # The function has already run on numbers, so the fault lies with the intervals.
        return None
    first, *rest = result.slopes
    gradient = first.rising(lambda *axes: np.stack(axes, axis=1), *rest)
    unknown = np.isnan(gradient.low) | np.isnan(gradient.high)
    return np.where(np.isnan(result.value.high), np.inf, result.value.high), gradient.unless(
        unknown, EVERYTHING
    )
