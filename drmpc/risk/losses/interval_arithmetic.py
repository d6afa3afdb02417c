"""Interval arithmetic on arrays. Each result holds every value that its operands allow."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from drmpc._shared.types import Array


@dataclass(frozen=True)
class Enclosure:
    low: Array
    high: Array

    @classmethod
    def exactly(cls, value: Any) -> "Enclosure":
        array = np.asarray(value, dtype=float)
        return cls(array, array)

    def rising(self, function: Callable[..., Array], *others: "Enclosure") -> "Enclosure":
        """The image under a function that never falls in any entry of any argument."""
        operands = (self, *others)
        return Enclosure(function(*(x.low for x in operands)), function(*(x.high for x in operands)))

    def __add__(self, other: "Enclosure") -> "Enclosure":
        return self.rising(np.add, other)

    def __neg__(self) -> "Enclosure":
        return Enclosure(-self.high, -self.low)

    def __abs__(self) -> "Enclosure":
        return Enclosure(np.maximum(np.maximum(self.low, -self.high), 0), np.maximum(-self.low, self.high))

    def __mul__(self, other: "Enclosure") -> "Enclosure":
        ends = [(a, b) for a in (self.low, self.high) for b in (other.low, other.high)]
        products = [np.where((a == 0) | (b == 0), 0.0, a * b) for a, b in ends]  # 0 · ∞ is 0 here.
        return Enclosure(np.minimum.reduce(products), np.maximum.reduce(products))

    def __pow__(self, power: float) -> "Enclosure":
        if power == 0:
            return Enclosure.exactly(np.ones_like(self.low))
        if power < 0:
            base = self**-power
            pole = (base.low < 0) & (base.high >= 0)
            inverse = Enclosure(1 / base.high, 1 / np.where(base.low == 0, 0.0, base.low))
            return inverse.unless(pole, EVERYTHING)
        if power % 2 == 0:
            return abs(self).rising(lambda x: x**power)
        return self.rising(lambda x: x**power if power % 2 == 1 else np.maximum(x, 0) ** power)

    def unless(self, condition: Any, other: "Enclosure") -> "Enclosure":
        return Enclosure(np.where(condition, other.low, self.low), np.where(condition, other.high, self.high))

    def hull(self, other: "Enclosure") -> "Enclosure":
        return Enclosure(np.minimum(self.low, other.low), np.maximum(self.high, other.high))

    def wave(self, phase: float) -> "Enclosure":
        """cos(x − phase)."""
        low, high = (self.low - phase) / (2 * np.pi), (self.high - phase) / (2 * np.pi)
        ends = np.cos(self.low - phase), np.cos(self.high - phase)
        crest, trough = np.ceil(low) <= high, np.ceil(low - 0.5) <= high - 0.5
        return Enclosure(np.where(trough, -1.0, np.minimum(*ends)), np.where(crest, 1.0, np.maximum(*ends)))


ONE = Enclosure.exactly(1.0)
ZERO = Enclosure.exactly(0.0)
EVERYTHING = Enclosure(np.array(-np.inf), np.array(np.inf))
