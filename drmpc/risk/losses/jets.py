"""Forward differentiation in interval arithmetic.

A jet encloses a function's values over a box, and its derivative along each axis of the box. Each rule here
gives the jet of a result from those of its operands. At a kink the derivative's interval holds both one-sided
derivatives, and at a jump it is the whole line, so that the mean value theorem holds throughout:

    f(x) − f(y)  lies in  Σ_a slopes[a] · (x_a − y_a)    for all x and y in the box.

A rule raises `TypeError` where it cannot promise that.
"""

import functools
from collections.abc import Callable, Sequence
from contextvars import ContextVar

import numpy as np
from numpy.typing import ArrayLike

from drmpc._shared.types import Array
from drmpc.risk.losses.interval_arithmetic import EVERYTHING, ONE, ZERO, Enclosure

# Whether the running trace may have left some function's domain. Each trace has a context of its own.
_MAYBE_NAN = ContextVar("maybe_nan", default=False)


class Jet:
    """Intervals for an array's `value` and `slopes`. It is `logical` if NumPy would hold booleans."""

    def __init__(self, value: Enclosure, slopes: Sequence[Enclosure], *, logical: bool = False) -> None:
        shape = np.shape(value.low)
        self.value = value
        self.slopes = [slope.rising(lambda x: np.broadcast_to(x, shape)) for slope in slopes]
        self.logical = logical
        self.shape = shape

    def constant_like(self, value: ArrayLike) -> "Jet":
        """The jet of a constant, over the same box."""
        logical = np.asarray(value).dtype == bool
        return Jet(Enclosure.exactly(value), [ZERO] * len(self.slopes), logical=logical)

    def as_constant(self) -> Array:
        varies = any(slope.low.any() or slope.high.any() for slope in self.slopes)
        if varies or self.value.low is not self.value.high:
            raise TypeError("the operand must be constant")
        return self.value.low

    def as_float(self) -> "Jet":
        return Jet(self.value, self.slopes) if self.logical else self

    def as_condition(self) -> "Jet":
        if not self.logical:
            raise TypeError("a condition must come from a comparison")
        return self


def linear(function: Callable[..., Array], first: Jet, *others: Jet) -> Jet:
    """Apply a linear map that has no negative coefficient, such as a sum, a selection or a reshape."""
    value = first.value.rising(function, *(other.value for other in others))
    by_axis = zip(first.slopes, *(other.slopes for other in others), strict=True)
    slopes = [head.rising(function, *rest) for head, *rest in by_axis]
    return Jet(value, slopes, logical=all(operand.logical for operand in (first, *others)))


def _chain(x: Jet, value: Enclosure, derivative: Enclosure) -> Jet:
    """The chain rule, for a function with that `value` and `derivative` over the values of `x`."""
    return Jet(value, [derivative * slope for slope in x.slopes])


def _mirrored(x: Jet) -> Jet:
    """−x, still marked as logical if x is, so that mirroring twice gives x."""
    return Jet(-x.value, [-slope for slope in x.slopes], logical=x.logical)


def negative(x: Jet) -> Jet:
    return _mirrored(x.as_float())


def add(x: Jet, y: Jet) -> Jet:
    if x.logical and y.logical:
        return maximum(x, y)  # NumPy adds booleans as "or".
    return linear(np.add, x, y)


def subtract(x: Jet, y: Jet) -> Jet:
    return add(x, negative(y))


def multiply(x: Jet, y: Jet) -> Jet:
    if x is y:  # Two intervals would be taken to vary apart, and a square could come out negative.
        return x if x.logical else power(x, 2.0)
    slopes = [dx * y.value + x.value * dy for dx, dy in zip(x.slopes, y.slopes, strict=True)]
    return Jet(x.value * y.value, slopes, logical=x.logical and y.logical)


def divide(x: Jet, y: Jet) -> Jet:
    product = multiply(x, power(y, -1.0))
    # x · (1 / y) can miss x / y by its last digit, which is enough to turn a comparison the wrong way.
    with np.errstate(all="ignore"):
        quotients = [a / b for a in (x.value.low, x.value.high) for b in (y.value.low, y.value.high)]
    divided = Enclosure(np.minimum.reduce(quotients), np.maximum.reduce(quotients))
    has_pole = (y.value.low <= 0) & (y.value.high >= 0)
    return Jet(divided.unless(has_pole | np.isnan(divided.low), product.value), product.slopes)


def power(x: Jet, exponent: float) -> Jet:
    root_of_negative = exponent % 1 and (x.value.low < 0).any()
    division_by_zero = exponent < 0 and (abs(x.value).low == 0).any()
    if root_of_negative or division_by_zero:
        _MAYBE_NAN.set(True)
    derivative = Enclosure.exactly(exponent) * x.value ** (exponent - 1)
    return _chain(x, x.value**exponent, derivative)


def raise_to(base: Jet, exponent: Jet) -> Jet:
    """base ** exponent, of which one must be constant."""
    if exponent.value.low is exponent.value.high and exponent.value.low.size == 1:
        return power(base, exponent.as_constant().item())
    if (base.as_constant() <= 0).any():
        raise TypeError("a varying power needs a positive base")
    return exp(multiply(exponent, exponent.constant_like(np.log(base.as_constant()))))


def total(x: Jet, axis: int, keepdims: bool = False) -> Jet:
    return linear(lambda values: values.sum(axis, keepdims=keepdims), x.as_float())


def fold(operation: Callable[[Jet, Jet], Jet], x: Jet, axis: int) -> Jet:
    """Reduce along `axis` with a rule for two operands."""
    parts = (linear(functools.partial(np.take, indices=i, axis=axis), x) for i in range(x.shape[axis]))
    return functools.reduce(operation, parts)


def matmul(x: Jet, y: Jet) -> Jet:
    if x.shape and len(y.shape) == 1:
        terms = multiply(x, y)
        axis = -1
    elif len(x.shape) in (1, 2) and len(y.shape) == 2:
        terms = multiply(linear(lambda values: values[..., None], x), y)
        axis = -2
    else:
        raise TypeError("only products of vectors and matrices are known")
    if terms.logical:
        return fold(maximum, terms, axis)  # NumPy adds booleans as "or".
    return total(terms, axis)


def maximum(x: Jet, y: Jet) -> Jet:
    x_wins = x.value.low >= y.value.high
    y_wins = y.value.low >= x.value.high
    slopes = [
        dx.hull(dy).unless(x_wins, dx).unless(y_wins, dy) for dx, dy in zip(x.slopes, y.slopes, strict=True)
    ]
    return Jet(x.value.rising(np.maximum, y.value), slopes, logical=x.logical and y.logical)


def minimum(x: Jet, y: Jet) -> Jet:
    return _mirrored(maximum(_mirrored(x), _mirrored(y)))


def absolute(x: Jet) -> Jet:
    if x.logical:
        return x
    at_low = np.where(x.value.low >= 0, 1.0, -1.0)
    at_high = np.where(x.value.high > 0, 1.0, -1.0)
    sign = Enclosure(np.minimum(at_low, at_high), np.maximum(at_low, at_high))
    return _chain(x, abs(x.value), sign)


def norm(x: Jet, order: float | None, axis: int | None) -> Jet:
    if axis is None or order not in (None, 1, 2, np.inf):
        raise TypeError("only the 1-, 2- and maximum norm along an axis are known")
    if order == 1:
        return total(absolute(x), axis)
    if order == np.inf:
        return fold(maximum, absolute(x.as_float()), axis)
    root = power(total(power(x, 2.0), axis), 0.5)
    # The square root's slope is unbounded at 0. The norm's is at most the norm of its argument's slope.
    slopes = []
    for by_chain_rule, inner in zip(root.slopes, x.slopes, strict=True):
        steepest = np.sqrt((abs(inner).high ** 2).sum(axis))
        slopes.append(Enclosure(np.fmax(by_chain_rule.low, -steepest), np.fmin(by_chain_rule.high, steepest)))
    return Jet(root.value, slopes)


def hypot(x: Jet, y: Jet) -> Jet:
    return norm(linear(lambda a, b: np.stack(np.broadcast_arrays(a, b)), x, y), 2, axis=0)


def exp(x: Jet) -> Jet:
    value = x.value.rising(np.exp)
    return _chain(x, value, value)


def log(x: Jet) -> Jet:
    if (x.value.low <= 0).any():
        _MAYBE_NAN.set(True)
    positive = x.value.rising(lambda v: np.maximum(v, 0))
    return _chain(x, positive.rising(np.log), positive**-1)


def logaddexp(x: Jet, y: Jet) -> Jet:
    """x + softplus(y − x)."""
    difference = subtract(y, x)
    softplus = difference.value.rising(lambda v: np.logaddexp(0, v))
    logistic = difference.value.rising(lambda v: (1 + np.tanh(v / 2)) / 2)
    return add(x, _chain(difference, softplus, logistic))


def tanh(x: Jet) -> Jet:
    value = x.value.rising(np.tanh)
    return _chain(x, value, ONE + -(value**2))


def arctan(x: Jet) -> Jet:
    return _chain(x, x.value.rising(np.arctan), (ONE + x.value**2) ** -1)


def sin(x: Jet) -> Jet:
    return _chain(x, x.value.sin(), x.value.cos())


def cos(x: Jet) -> Jet:
    return _chain(x, x.value.cos(), -x.value.sin())


def compare(test: np.ufunc, x: Jet, y: Jet) -> Jet:
    """x > y or x ≥ y. Where it can go either way the result jumps, so its slope is unbounded."""
    if _MAYBE_NAN.get():
        raise TypeError("a comparison would hide a NaN")
    surely = test(x.value.low, y.value.high)
    perhaps = test(x.value.high, y.value.low) | np.isnan(x.value.high - y.value.low)
    slope = ZERO.unless(surely != perhaps, EVERYTHING)
    return Jet(Enclosure(surely.astype(float), perhaps.astype(float)), [slope] * len(x.slopes), logical=True)


def logical_not(x: Jet) -> Jet:
    opposite = subtract(x.constant_like(1.0), x.as_condition())
    return Jet(opposite.value, opposite.slopes, logical=True)


def logical_or(x: Jet, y: Jet) -> Jet:
    return maximum(x.as_condition(), y.as_condition())


def logical_and(x: Jet, y: Jet) -> Jet:
    return minimum(x.as_condition(), y.as_condition())


def where(condition: Jet, x: Jet, y: Jet) -> Jet:
    always = condition.as_condition().value.low == 1
    never = condition.value.high == 0
    value = x.value.hull(y.value).unless(always, x.value).unless(never, y.value)
    slopes = [
        EVERYTHING.unless(always, dx).unless(never, dy) for dx, dy in zip(x.slopes, y.slopes, strict=True)
    ]
    return Jet(value, slopes, logical=x.logical and y.logical)
