"""Dual functions of an MMD ball, f = Σ c_i k(x_i, ·), and their bounds on boxes."""

import math
from collections.abc import Sequence
from functools import cached_property, partial

import numpy as np

from drmpc._shared.types import Array
from drmpc.risk.kernels import _evaluate
from drmpc.risk.kernels._evaluate import AXES, RATE, WEIGHT
from drmpc.risk.kernels.kernels import Kernel
from drmpc.risk.losses.losses import Loss
from drmpc.risk.losses.quadratic import Quadratic
from drmpc.risk.losses.regions import Box
from drmpc.risk.search.branch_and_bound import Dual, LocalModel
from drmpc.risk.sets.mmd._local_models import add_taylor, add_termwise

ROUNDING = 4e-15  # Bounds the error of a kernel value, and of a compensated sum, relative to k(x, x).

# A local model's sums are not compensated. It is allowed so many `ROUNDING`s, and one more per so many centres.
_MODEL_ROUNDINGS = 4
_CENTRES_PER_ROUNDING = 100
_THIRD_MOMENT = 15  # ‖φ'''‖² for the Gaussian kernel at bandwidth 1: the sixth moment of a standard normal
_GRADIENT_BOX = 1e-4  # The slope of a model on a box this small, in length scales, is the gradient.
_MOST_FOR_TAYLOR_SLOPE = 6  # Dimensions. In more, Taylor's mixed terms would take most of a gradient's time.
_NEGLIGIBLE = 1e-8  # Outside the window |f| is about this at most.


class Expansion(Dual):
    """f = Σ coefficients[i] · kernel(centres[i], ·). It evaluates for any kernel. Its bounds need a radial one."""

    def __init__(self, kernel: Kernel, centres: Array, coefficients: Array, scales: Array) -> None:
        self.kernel = kernel
        self.centres = centres
        self.coefficients = coefficients
        self.scales = scales
        self.cost = len(centres) * len(kernel.parts) + 1
        lengths = np.sqrt(kernel.diagonal(centres))
        self._size = float(np.abs(coefficients) @ lengths)  # Rounding errors scale with it.
        roundings = _MODEL_ROUNDINGS + len(centres) / _CENTRES_PER_ROUNDING
        self.rounding = roundings * ROUNDING * self._size * lengths.max()

    def __call__(self, points: Array) -> Array:
        return self.kernel.expand(points, self.centres, self.coefficients)

    @cached_property
    def table(self) -> Array:
        table = self.kernel.table(len(self.scales))
        assert table is not None
        return table

    @cached_property
    def squared_norm(self) -> float:
        """cᵀKc, which only round-off can make negative."""
        return max(math.fsum(self.coefficients * self(self.centres)), 0.0)

    @property
    def norm(self) -> float:
        """An upper bound on the RKHS norm."""
        return math.sqrt(self.squared_norm + ROUNDING * self._size**2)

    @property
    def highest(self) -> float:
        """An upper bound on f anywhere, by the Cauchy–Schwarz inequality."""
        return self.norm * math.sqrt(_evaluate.peak(self.table))

    def negated(self) -> "Expansion":
        return Expansion(self.kernel, self.centres, -self.coefficients, self.scales)

    def descent(self, points: Array) -> Array:
        if self.kernel.table(len(self.scales)) is None:
            return super().descent(points)
        taylor = len(self.scales) <= _MOST_FOR_TAYLOR_SLOPE
        return self._model(points, _GRADIENT_BOX * self.scales, taylor=taylor).slope

    def models(self) -> Sequence[LocalModel]:
        # Taylor's model sees that terms cancel, so it wins on small boxes. The termwise one wins on large ones.
        termwise = partial(self._model, taylor=False)
        if (self.table[:, RATE] == 0).any():
            return [partial(self._model, taylor=True), termwise]
        return [termwise]

    def _model(self, centres: Array, half: Array, *, taylor: bool) -> Quadratic:
        """A quadratic above −f on each box. With `taylor`, Gaussian terms get their Taylor polynomial."""
        model = Quadratic.constant(self.rounding, centres)
        columns = _evaluate.by_axis(self.centres)
        for term in self.table:
            signed = -term[WEIGHT] * self.coefficients
            if taylor and term[RATE] == 0:
                add_taylor(term[AXES:], columns, signed, centres, half, *model)
                # Lagrange's remainder. By Cauchy–Schwarz, a third derivative is at most ‖φ'''‖ ‖f‖.
                third_derivative = math.sqrt(_THIRD_MOMENT * term[WEIGHT]) * self.norm
                to_corner = np.linalg.norm(half * term[AXES:])
                model.value[:] += third_derivative * to_corner**3 / math.factorial(3)
            else:
                add_termwise(term, columns, signed, centres, half, *model)
        return model

    def window(self) -> Box:
        # The share is at most 1 / e, so that the reach is positive.
        share = _NEGLIGIBLE / max(self._size, _NEGLIGIBLE * math.e)
        return Box().around(self.centres, _evaluate.reach(self.table, share))

    def beyond(self, loss: Loss, slab: Box) -> float:
        # Only negative coefficients raise −f, and each does so most at the slab's nearest point to its centre.
        gaps = slab.clip(self.centres) - self.centres
        nearest = self.kernel.matrix(np.zeros_like(gaps[:1]), gaps)[0]
        return loss.envelope(slab)[0] - float(np.minimum(self.coefficients, 0) @ nearest)
