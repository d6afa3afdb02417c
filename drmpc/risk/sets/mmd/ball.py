"""The ball in maximum mean discrepancy, and the choice of method for each kernel and support."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import ArrayLike

from drmpc._shared.types import Array
from drmpc.risk.kernels.compression import compress_within, kernel_scales
from drmpc.risk.kernels.fourier_mmd import line_distance
from drmpc.risk.kernels.kernels import (
    CustomKernel,
    GaussianKernel,
    Kernel,
    KernelSum,
    PolynomialKernel,
    RadialKernel,
    as_kernel,
)
from drmpc.risk.losses.losses import FunctionRegion, Loss, Violation
from drmpc.risk.losses.regions import Box, Support
from drmpc.risk.losses.samples import Samples, shrink
from drmpc.risk.search.loss_maximum import find_peak
from drmpc.risk.sets.base import AmbiguitySet, Bracket, MarginBounds, RadiusBall, Witness
from drmpc.risk.sets.mmd.high_dimension import bump_witnesses
from drmpc.risk.sets.mmd.on_box import distance, solve_continuous
from drmpc.risk.sets.mmd.on_lattice import SMALLEST_RADIUS, lattice_bounds
from drmpc.risk.sets.mmd.on_points import solve_finite
from drmpc.risk.sets.mmd.zero_bandwidth import NO_SPREAD, PointKernel, solve_pointwise
from drmpc.risk.sets.moments import check_bounded
from drmpc.risk.sets.polynomial_dual import solve_polynomial

_OWN_KERNEL = "Nothing is known of this kernel between points. Give an array of points as the support."


@dataclass(frozen=True, init=False)
class MMDBall(RadiusBall):
    """All P with ‖E_P φ − E_centre φ‖ ≤ `radius`, where φ is the feature map of `kernel`.

    The radius is the MMD itself, not its square. The default kernel is Gaussian with the median bandwidth.
    """

    kernel: Kernel

    def __init__(
        self, radius: float, kernel: Kernel | Callable[[Array, Array], ArrayLike] | None = None
    ) -> None:
        super().__init__(radius)
        object.__setattr__(self, "kernel", as_kernel(kernel))

    @property
    def is_point(self) -> bool:
        return self.radius == 0 and any(
            isinstance(part, RadialKernel | PointKernel) for _, part in self.kernel.parts
        )

    @property
    def scale_free(self) -> bool:
        return all(isinstance(part, RadialKernel) and part.is_open for _, part in self.kernel.parts)

    def check_provable(self, support: Support) -> None:
        if isinstance(support, Box) and all(isinstance(part, CustomKernel) for _, part in self.kernel.parts):
            raise ValueError(f"a kernel of your own cannot certify on a continuous support. {_OWN_KERNEL}")

    def check_confidence(self, support: Support) -> None:
        self.check_provable(support)
        if all(isinstance(part, PolynomialKernel) for _, part in self.kernel.parts):
            check_bounded(f"{self.kernel!r}", support)

    @property
    def line_bandwidth(self) -> float:
        (_, part), *others = self.kernel.parts
        if not others and isinstance(part, RadialKernel) and isinstance(part.bandwidth, float):
            return part.bandwidth
        return 0.0 if isinstance(part, PointKernel) else np.nan

    def clearance(self, spread: Array, risk: Array) -> Array:
        widths = [
            part.scale * spread if part.is_open else np.max(np.asarray(part.bandwidth)) + 0 * spread
            for _, part in self.kernel.parts
            if isinstance(part, RadialKernel)
        ]
        return (
            2 * np.max(widths, axis=0)
            if widths
            else np.maximum(spread, math.sqrt(self.radius)) / np.sqrt(risk)
        )

    def distance(self, reference: Samples, shifted: Samples) -> float:
        kernel = self.fit(reference).kernel
        if (quick := line_distance(kernel, reference, shifted)) is not None:
            return quick
        return distance(
            kernel,
            compress_within(kernel, reference, 1e-7)[0],
            compress_within(kernel, shifted, 1e-7)[0],
            rounded_up=False,
        )

    def _gaussian(self) -> tuple[GaussianKernel, float] | None:
        """If the kernel is a multiple of a Gaussian one: that kernel, and the radius in its MMD."""
        (weight, kernel), *others = self.kernel.parts
        return (
            (kernel, self.radius / math.sqrt(weight))
            if isinstance(kernel, GaussianKernel) and not others
            else None
        )

    def margin_bounds(self, margins: Array, limits: Array, ends: Array, delta: float | None) -> MarginBounds:
        gaussian = self._gaussian()
        if not gaussian or gaussian[1] == 0 or (gaussian[1] < SMALLEST_RADIUS and delta is None):
            return super().margin_bounds(margins, limits, ends, delta)
        kernel, radius = gaussian
        width = None if kernel.is_open else 1 / kernel.table(1)[0, -1]
        bounds = MarginBounds(*lattice_bounds(margins, limits, radius, width, kernel.scale, ends, delta))
        bounds.risk[ends[:, 1] <= limits] = 0.0
        rest = np.isnan(bounds.risk)
        if rest.any():
            others = super().margin_bounds(margins[rest], limits[rest], ends[rest], delta)
            bounds.risk[rest], bounds.bandwidth[rest] = others
        return bounds

    def fit_margins(self, margins: Array, bandwidth: float) -> AmbiguitySet:
        (weight, part), *others = self.kernel.parts
        if others or not isinstance(part, RadialKernel) or not bandwidth > 0:
            return super().fit_margins(margins, bandwidth)
        part = replace(part, bandwidth=bandwidth, scale=1.0)
        return replace(self, kernel=part if weight == 1 else weight * part)

    def fit(self, samples: Samples) -> "MMDBall":
        if self.scale_free and not samples.spread.any():
            return replace(self, kernel=sum(weight for weight, _ in self.kernel.parts) * PointKernel())
        return replace(self, kernel=self.kernel.fit(samples))

    def solve(self, samples: Samples, loss: Loss, support: Support, slack: float = 0.0) -> Bracket:
        fitted = self.fit(samples)
        kernel, radius, parts = fitted.kernel, self.radius, [part for _, part in fitted.kernel.parts]
        if fitted.is_point:
            return Bracket(float(samples.weights @ loss(samples.points)), samples, fitted)
        slack *= math.sqrt(kernel.diagonal(samples.points[:1000]).mean())
        if all(isinstance(part, PolynomialKernel) for part in parts) and (
            isinstance(support, Box) or radius == 0
        ):
            return solve_polynomial(fitted, samples, loss, support, _coefficients(kernel), radius)
        if not isinstance(support, Box):
            merged = samples.merged()
            points = np.concatenate([merged.points, support])
            upper, distribution, witness = solve_finite(kernel, merged, points, loss(points), radius, slack)
            return Bracket(upper, distribution, fitted, witness)

        return fitted._solve_on_box(samples, loss, support, slack)

    def _solve_on_box(self, samples: Samples, loss: Loss, support: Box, slack: float) -> Bracket:
        kernel, radius, peak = self.kernel, self.radius, find_peak(loss, samples, support)
        (weight, first), upper, note = kernel.parts[0], np.inf, ""
        if isinstance(first, PointKernel):
            witness, distribution = solve_pointwise(samples, loss, support, peak, radius / math.sqrt(weight))
            upper, note = witness.bound(samples), NO_SPREAD
        elif peak.unbounded:
            outlier = Samples.even(peak.point[None])
            longest = sum(
                math.sqrt(part.weights @ kernel.diagonal(part.points)) for part in (outlier, samples)
            )
            witness, distribution = Witness.constant(np.inf), shrink(samples, outlier, longest, radius)
        else:
            witness, upper, distribution = solve_continuous(
                kernel, samples, loss, support, peak, radius, slack
            )
        for other in (Witness.constant(peak.upper), *self._further_witnesses(samples, loss, support, slack)):
            if (bound := other.bound(samples)) < upper:
                witness, upper = other, bound
        lower = float(distribution.weights @ loss(distribution.points))
        loose = samples.dimension <= 3 and upper > lower + 0.002 * samples.dimension**1.5
        shape = isinstance(loss, Violation) and not isinstance(loss.region, FunctionRegion)
        if shape and loose and not support.whole and not slack:
            # A long support takes more atoms than the search finds. The bound without it holds there too.
            wide = self._solve_on_box(samples, loss, Box().sized(samples.dimension, "support"), slack)
            if wide.upper < upper and wide.witness:
                witness, upper = wide.witness, wide.upper
        if upper >= peak.upper:
            own = any(isinstance(part, CustomKernel) for _, part in kernel.parts)
            note = peak.note(loss) or (_OWN_KERNEL if own else note)
        return Bracket(upper, distribution, self, witness, note)

    def _further_witnesses(self, samples: Samples, loss: Loss, support: Box, slack: float) -> list[Witness]:
        """For cases in which branch and bound cannot work."""
        found: list[Witness | None] = []
        gaussian = self._gaussian()
        if gaussian and samples.dimension > 3 and isinstance(loss, Violation):
            kernel, radius = gaussian

            def solve_line(line: Samples, limit: float, factor: float) -> Witness | None:
                ball = MMDBall(radius * factor, GaussianKernel(1.0))
                return ball.solve(line, Violation.above(limit, Box()), Box(), slack).witness

            found += bump_witnesses(samples, loss.region, kernel_scales(kernel, samples), radius, solve_line)
        # Leaving terms out of a kernel makes the ball larger.
        # A polynomial has no ceiling on an unbounded support, which a bound with confidence needs.
        for kind in (RadialKernel,) if slack and not support.bounded else (RadialKernel, PolynomialKernel):
            terms = tuple(term for term in self.kernel.parts if isinstance(term[1], kind))
            if 0 < len(terms) < len(self.kernel.parts):
                found.append(
                    MMDBall(self.radius, KernelSum(terms)).solve(samples, loss, support, slack).witness
                )
        return [witness for witness in found if witness is not None]


def _coefficients(kernel: Kernel) -> Array:
    """c with k(x, y) = Σ_j c[j] (x·y)^j."""
    degrees = [(weight, part.degree) for weight, part in kernel.parts if isinstance(part, PolynomialKernel)]
    top = max(degree for _, degree in degrees)
    return np.array(
        [sum(weight * math.comb(degree, j) for weight, degree in degrees) for j in range(top + 1)]
    )
