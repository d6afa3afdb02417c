"""Separable quadratics on boxes: the local models with which branch and bound works."""

from typing import NamedTuple

import numpy as np

from drmpc._shared.types import Array


class Quadratic(NamedTuple):
    """For each of n boxes, value + Σ_a (slope_a δ_a + curve_a δ_a²) in the offset δ from its centre.

    Attributes:
        value: (n,).
        slope: (n, d).
        curve: (n, d), of either sign.
    """

    value: Array
    slope: Array
    curve: Array

    @classmethod
    def constant(cls, value: float, centres: Array) -> "Quadratic":
        return cls(np.full(len(centres), value), np.zeros_like(centres), np.zeros_like(centres))

    def plus(self, value: Array, slope: Array) -> "Quadratic":
        """The sum with value + slope·δ."""
        return Quadratic(self.value + value, self.slope + slope, self.curve)

    def maximum(self, half: Array) -> tuple[Array, Array]:
        """The largest value over |δ| ≤ half, and the δ that gives it.

        On each axis that is the vertex of a concave parabola if it lies inside, and else the uphill end.
        """
        vertex_inside = np.abs(self.slope) < -2 * self.curve * half
        offsets = np.copysign(half, self.slope)
        np.divide(self.slope, -2 * self.curve, out=offsets, where=vertex_inside)
        rise = np.einsum("ij,ij->i", offsets, self.slope + self.curve * offsets)
        return self.value + rise, offsets
