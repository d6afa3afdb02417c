"""Interval arithmetic on arrays. Each result holds every value that its operands allow, up to round-off."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

from drmpc._shared.types import Array, Mask


@dataclass(frozen=True)
class Enclosure:
    """An array of intervals, whose ends may be infinite."""

    low: Array
    high: Array

    @classmethod
    def exactly(cls, value: ArrayLike) -> "Enclosure":
        array = np.asarray(value, dtype=float)
        return cls(array, array)

    def rising(self, function: Callable[..., Array], *others: "Enclosure") -> "Enclosure":
        """The image under a function that never falls in any entry of any argument."""
        operands = (self, *others)
        low = function(*(x.low for x in operands))
        high = function(*(x.high for x in operands))
        return Enclosure(low, high)

    def __add__(self, other: "Enclosure") -> "Enclosure":
        return self.rising(np.add, other)

    def __neg__(self) -> "Enclosure":
        return Enclosure(-self.high, -self.low)

    def __abs__(self) -> "Enclosure":
        nearest_to_zero = np.maximum(np.maximum(self.low, -self.high), 0)
        return Enclosure(nearest_to_zero, np.maximum(-self.low, self.high))

    def __mul__(self, other: "Enclosure") -> "Enclosure":
        ends = [(a, b) for a in (self.low, self.high) for b in (other.low, other.high)]
        # An infinite end stands for ever larger numbers, so its product with 0 is 0.
        products = [np.where((a == 0) | (b == 0), 0.0, a * b) for a, b in ends]
        return Enclosure(np.minimum.reduce(products), np.maximum.reduce(products))

    def __pow__(self, power: float) -> "Enclosure":
        if power == 0:
            return Enclosure.exactly(np.ones_like(self.low))
        if power < 0:
            return (self**-power)._reciprocal()
        if power % 2 == 0:
            return abs(self).rising(lambda x: x**power)
        if power % 2 == 1:
            return self.rising(lambda x: x**power)
        return self.rising(lambda x: np.maximum(x, 0) ** power)  # A root is defined from 0 on.

    def _reciprocal(self) -> "Enclosure":
        has_pole = (self.low < 0) & (self.high >= 0)
        low = np.where(self.low == 0, 0.0, self.low)  # 1 / −0.0 would be −inf.
        return Enclosure(1 / self.high, 1 / low).unless(has_pole, EVERYTHING)

    def unless(self, condition: Mask, other: "Enclosure") -> "Enclosure":
        """These intervals, and those of `other` where `condition` holds."""
        return Enclosure(np.where(condition, other.low, self.low), np.where(condition, other.high, self.high))

    def hull(self, other: "Enclosure") -> "Enclosure":
        return Enclosure(np.minimum(self.low, other.low), np.maximum(self.high, other.high))

    def cos(self, phase: float = 0.0) -> "Enclosure":
        """cos(x − phase), which is 1 at every whole turn, −1 at every half turn, and monotone in between."""
        start = self.low - phase
        end = self.high - phase
        first_turn = start / (2 * np.pi)
        last_turn = end / (2 * np.pi)
        has_crest = np.ceil(first_turn) <= last_turn
        has_trough = np.ceil(first_turn - 0.5) <= last_turn - 0.5
        at_ends = (np.cos(start), np.cos(end))
        low = np.where(has_trough, -1.0, np.minimum(*at_ends))
        high = np.where(has_crest, 1.0, np.maximum(*at_ends))
        return Enclosure(low, high)

    def sin(self) -> "Enclosure":
        return self.cos(np.pi / 2)


ONE = Enclosure.exactly(1.0)
ZERO = Enclosure.exactly(0.0)
EVERYTHING = Enclosure(np.array(-np.inf), np.array(np.inf))
