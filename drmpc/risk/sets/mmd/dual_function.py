"""Dual functions of an MMD ball, f = Σ c_i k(x_i, ·), and their bounds on boxes."""

import math
from collections.abc import Sequence
from functools import cached_property, partial

import numpy as np

from drmpc._shared.jit import jit
from drmpc._shared.types import Array
from drmpc.risk.kernels import _evaluate
from drmpc.risk.kernels._evaluate import AXES, LINEAR, RATE, SQUARE, WEIGHT, decay, dot, matern
from drmpc.risk.kernels.kernels import Kernel
from drmpc.risk.losses.losses import Loss, Quadratic
from drmpc.risk.losses.regions import Box
from drmpc.risk.search.branch_and_bound import Dual, LocalModel

ROUNDING = 4e-15  # Bounds the error of a kernel value, and of a compensated sum, relative to k(x, x).


class Expansion(Dual):
    """Evaluates for any kernel. Its bounds need a radial one."""

    def __init__(self, kernel: Kernel, centres: Array, coefficients: Array, scales: Array) -> None:
        self.kernel, self.centres, self.coefficients, self.scales = kernel, centres, coefficients, scales
        self.cost = len(centres) * len(kernel.parts) + 1
        lengths = np.sqrt(kernel.diagonal(centres))
        self._size = float(np.abs(coefficients) @ lengths)  # Rounding errors scale with it.
        self.rounding = (4 + len(centres) / 100) * ROUNDING * self._size * lengths.max()

    def __call__(self, points: Array) -> Array:
        return self.kernel.expand(points, self.centres, self.coefficients)

    @cached_property
    def table(self) -> Array:
        table = self.kernel.table(len(self.scales))
        assert table is not None
        return table

    @cached_property
    def squared_norm(self) -> float:
        return max(math.fsum(self.coefficients * self(self.centres)), 0.0)

    @property
    def norm(self) -> float:
        """An upper bound on the RKHS norm."""
        return math.sqrt(self.squared_norm + ROUNDING * self._size**2)

    @property
    def highest(self) -> float:
        """An upper bound on f anywhere, by the Cauchy–Schwarz inequality."""
        return self.norm * math.sqrt(self.table[:, WEIGHT].sum())

    def negated(self) -> "Expansion":
        return Expansion(self.kernel, self.centres, -self.coefficients, self.scales)

    def descent(self, points: Array) -> Array:
        if self.kernel.table(len(self.scales)) is None:
            return super().descent(points)
        return self._model(True, points, 1e-4 * self.scales).slope

    def models(self) -> Sequence[LocalModel]:
        smooth = (self.table[:, RATE] == 0).any()
        return [partial(self._model, taylor) for taylor in ((True, False) if smooth else (False,))]

    def _model(self, taylor: bool, centres: Array, half: Array) -> Quadratic:
        model = Quadratic(
            np.full(len(centres), self.rounding), np.zeros_like(centres), np.zeros_like(centres)
        )
        columns = _evaluate.by_axis(self.centres)
        for term in self.table:
            signed = -term[WEIGHT] * self.coefficients
            if taylor and term[RATE] == 0:
                _add_taylor(term[AXES:], columns, signed, centres, half, *model)
                # A third derivative is at most √15 times the norm of this term's part of f.
                reach = np.linalg.norm(half * term[AXES:])
                model.value[:] += math.sqrt(15 * term[WEIGHT]) * self.norm * reach**3 / 6
            else:
                _add_termwise(term, columns, signed, centres, half, *model)
        return model

    def window(self) -> Box:
        reach = _evaluate.reach(self.table, 1e-8 / max(self._size, 1e-8 * math.e))
        return Box(self.centres.min(axis=0) - reach, self.centres.max(axis=0) + reach)

    def beyond(self, loss: Loss, slab: Box) -> float:
        gaps = np.array(slab.clip(self.centres) - self.centres)
        nearest = self.kernel.matrix(np.zeros_like(gaps[:1]), gaps)[0]
        return loss.envelope(slab)[0] - float(np.minimum(self.coefficients, 0) @ nearest)


@jit
def _add_taylor(
    inverse: Array,
    columns: Array,
    signed: Array,
    centres: Array,
    half: Array,
    value: Array,
    slope: Array,
    curve: Array,
) -> None:
    """Add the second-order Taylor polynomial of a sum of Gaussians, with its mixed terms at their worst."""
    dimension, count = columns.shape
    offsets, terms, moment = np.empty((dimension, count)), np.empty(count), np.empty(count)
    ones = np.ones(count)
    for box in range(len(centres)):
        terms[:] = 0.0
        for axis in range(dimension):
            line, offset, centre, unit = columns[axis], offsets[axis], centres[box, axis], inverse[axis]
            for i in range(count):
                offset[i] = (line[i] - centre) * unit
                terms[i] += offset[i] * offset[i]
        for i in range(count):
            terms[i] = decay(0.5 * terms[i])
        level = dot(terms, signed, count)
        value[box] += level
        for axis in range(dimension):
            offset, unit = offsets[axis], inverse[axis]
            for i in range(count):
                moment[i] = terms[i] * offset[i] * signed[i]
            slope[box, axis] += unit * dot(moment, ones, count)
            curve[box, axis] += 0.5 * unit * unit * (dot(moment, offset, count) - level)
            for other in range(axis):
                mixed = dot(moment, offsets[other], count) * unit * inverse[other]
                value[box] += abs(mixed) * half[axis] * half[other]


@jit
def _add_termwise(
    term: Array,
    columns: Array,
    signed: Array,
    centres: Array,
    half: Array,
    value: Array,
    slope: Array,
    curve: Array,
) -> None:
    """Add an upper bound on a sum of radial kernels.

    Each is convex in the squared distance s, which is a quadratic in the offset. So a term with a positive
    coefficient lies under its chord in s, and one with a negative coefficient under any of its tangents.
    """
    dimension, count = columns.shape
    rate, linear, square = term[RATE], term[LINEAR], term[SQUARE]
    offsets, work = np.empty((dimension, count)), np.empty((4, count))
    ones = np.ones(count)
    middle, near, far, rise = work[0], work[1], work[2], work[3]
    for box in range(len(centres)):
        work[:] = 0.0
        for axis in range(dimension):
            line, offset, centre, unit = columns[axis], offsets[axis], centres[box, axis], term[AXES + axis]
            side = half[axis] * unit
            for i in range(count):
                offset[i] = (line[i] - centre) * unit
                gap, span = max(abs(offset[i]) - side, 0.0), abs(offset[i]) + side
                middle[i] += offset[i] * offset[i]
                near[i] += gap * gap
                far[i] += span * span
        for i in range(count):
            # The line passes through `anchor`: the near end of the chord, or the point of tangency.
            anchor = near[i] if signed[i] > 0 else max(middle[i], 0.25 * far[i], 1e-100)
            root, far_root = math.sqrt(anchor), math.sqrt(far[i])
            fall = decay(0.5 * anchor if rate == 0 else rate * root)
            height = fall * (1 + min(root, 1e3) * (linear + square * min(root, 1e3)))
            end = decay(0.5 * far[i]) if rate == 0 else matern(rate, linear, square, far_root)
            chord = (end - height) / max(far[i] - anchor, 1e-100)
            tangent = (linear - rate) / root + 2 * square - rate * (linear + square * min(root, 1e3))
            tangent = -0.5 * fall if rate == 0 else 0.5 * fall * tangent
            gradient = chord if signed[i] > 0 else tangent
            rise[i] = signed[i] * gradient
            near[i] = height + gradient * (middle[i] - anchor)
        value[box] += dot(near, signed, count)
        bend = dot(rise, ones, count)
        for axis in range(dimension):
            unit = term[AXES + axis]
            slope[box, axis] -= 2 * unit * dot(rise, offsets[axis], count)
            curve[box, axis] += unit * unit * bend
