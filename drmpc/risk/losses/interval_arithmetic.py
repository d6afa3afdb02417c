"""Interval arithmetic on arrays. Each result holds every value that its operands allow."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from drmpc._shared.types import Array


@dataclass(frozen=True)
class Interval:
    low: Array
    high: Array

    @classmethod
    def exactly(cls, value: Any) -> "Interval":
        array = np.asarray(value, dtype=float)
        return cls(array, array)

    def rising(self, function: Callable[..., Array], *others: "Interval") -> "Interval":
        """The image under a function that never falls in any entry of any argument."""
        operands = (self, *others)
        return Interval(function(*(x.low for x in operands)), function(*(x.high for x in operands)))

    def __add__(self, other: "Interval") -> "Interval":
        return self.rising(np.add, other)

    def __neg__(self) -> "Interval":
        return Interval(-self.high, -self.low)

    def __abs__(self) -> "Interval":
        return Interval(np.maximum(np.maximum(self.low, -self.high), 0), np.maximum(-self.low, self.high))

    def __mul__(self, other: "Interval") -> "Interval":
        ends = [(a, b) for a in (self.low, self.high) for b in (other.low, other.high)]
        products = [np.where((a == 0) | (b == 0), 0.0, a * b) for a, b in ends]  # 0 · ∞ is 0 here.
        return Interval(np.minimum.reduce(products), np.maximum.reduce(products))

    def __pow__(self, power: float) -> "Interval":
        if power == 0:
            return Interval.exactly(np.ones_like(self.low))
        if power < 0:
            base = self**-power
            pole = (base.low < 0) & (base.high >= 0)
            inverse = Interval(1 / base.high, 1 / np.where(base.low == 0, 0.0, base.low))
            return inverse.unless(pole, EVERYTHING)
        if power % 2 == 0:
            return abs(self).rising(lambda x: x**power)
        return self.rising(lambda x: x**power if power % 2 == 1 else np.maximum(x, 0) ** power)

    def unless(self, condition: Any, other: "Interval") -> "Interval":
        return Interval(np.where(condition, other.low, self.low), np.where(condition, other.high, self.high))

    def hull(self, other: "Interval") -> "Interval":
        return Interval(np.minimum(self.low, other.low), np.maximum(self.high, other.high))

    def wave(self, phase: float) -> "Interval":
        """cos(x − phase)."""
        low, high = (self.low - phase) / (2 * np.pi), (self.high - phase) / (2 * np.pi)
        ends = np.cos(self.low - phase), np.cos(self.high - phase)
        crest, trough = np.ceil(low) <= high, np.ceil(low - 0.5) <= high - 0.5
        return Interval(np.where(trough, -1.0, np.minimum(*ends)), np.where(crest, 1.0, np.maximum(*ends)))


ONE = Interval.exactly(1.0)
ZERO = Interval.exactly(0.0)
EVERYTHING = Interval(np.array(-np.inf), np.array(np.inf))
