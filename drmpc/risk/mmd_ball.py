"""The ball in maximum mean discrepancy, and the choice of method for each kernel and support."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import ArrayLike

from drmpc._checks import Array
from drmpc.risk.ambiguity import AmbiguitySet, MarginBounds, RadiusBall, Solution, Support, Witness
from drmpc.risk.compression import faithful
from drmpc.risk.continuous import distance, solve_continuous
from drmpc.risk.finite import shrink, solve_finite
from drmpc.risk.kernels import (
    CustomKernel,
    GaussianKernel,
    Kernel,
    KernelSum,
    PolynomialKernel,
    RadialKernel,
    as_kernel,
)
from drmpc.risk.lattice import SMALLEST_RADIUS, lattice_bounds
from drmpc.risk.losses import Loss, Violation
from drmpc.risk.moment_set import check_bounded
from drmpc.risk.peak import Peak, find_peak
from drmpc.risk.polynomials import solve_polynomial
from drmpc.risk.projection import bump_witnesses
from drmpc.risk.regions import Box
from drmpc.risk.samples import Samples

_NO_SPREAD = "The samples are all equal, so the bandwidth is 0: the kernel tells all points apart."
_OWN_KERNEL = "Nothing is known of this kernel between points. Give an array of points as the support."


class _PointKernel(Kernel):
    """1 for equal points and else 0: the limit of a radial kernel as its bandwidth vanishes."""

    def matrix(self, a: Array, b: Array) -> Array:
        return (a[:, None] == b).all(axis=2).astype(float)

    def __repr__(self) -> str:
        return "(bandwidth 0)"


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
            isinstance(part, RadialKernel | _PointKernel) for _, part in self.kernel.parts
        )

    @property
    def scale_free(self) -> bool:
        return all(isinstance(part, RadialKernel) and part.is_open for _, part in self.kernel.parts)

    def check_confidence(self, support: Support) -> None:
        parts = [part for _, part in self.kernel.parts]
        if all(isinstance(part, PolynomialKernel) for part in parts):
            check_bounded(f"{self.kernel!r}", support)
        elif all(isinstance(part, CustomKernel) for part in parts) and isinstance(support, Box):
            raise ValueError(
                f"a kernel of your own cannot be combined with a confidence on a continuous support. {_OWN_KERNEL}"
            )

    @property
    def line_bandwidth(self) -> float:
        if isinstance(self.kernel, RadialKernel) and isinstance(self.kernel.bandwidth, float):
            return self.kernel.bandwidth
        return 0.0 if isinstance(self.kernel.parts[0][1], _PointKernel) else np.nan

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
        return distance(
            kernel, faithful(kernel, reference, 1e-7)[0], faithful(kernel, shifted, 1e-7)[0], rounded_up=False
        )

    def margin_bounds(
        self, margins: Array, limits: Array, ends: Array, surprise: float | None
    ) -> MarginBounds:
        (weight, kernel), *others = self.kernel.parts
        radius = self.radius / math.sqrt(weight)
        coarse_enough = radius >= SMALLEST_RADIUS or (radius > 0 and surprise is not None)
        if others or not isinstance(kernel, GaussianKernel) or not coarse_enough:
            return super().margin_bounds(margins, limits, ends, surprise)
        width = None if kernel.is_open else 1 / kernel.table(1)[0, -1]
        bounds = MarginBounds(*lattice_bounds(margins, limits, radius, width, kernel.scale, ends, surprise))
        bounds.risk[ends[:, 1] <= limits] = 0.0
        rest = np.isnan(bounds.risk)
        if rest.any():
            bounds.risk[rest] = super().margin_bounds(margins[rest], limits[rest], ends[rest], surprise).risk
        return bounds

    def fit_margins(self, margins: Array, bandwidth: float) -> AmbiguitySet:
        (weight, part), *others = self.kernel.parts
        if others or not isinstance(part, RadialKernel) or not bandwidth > 0:
            return super().fit_margins(margins, bandwidth)
        part = replace(part, bandwidth=bandwidth, scale=1.0)
        return replace(self, kernel=part if weight == 1 else weight * part)

    def fit(self, samples: Samples) -> "MMDBall":
        if self.scale_free and not samples.spread.any():
            return replace(self, kernel=sum(weight for weight, _ in self.kernel.parts) * _PointKernel())
        return replace(self, kernel=self.kernel.fit(samples))

    def solve(self, samples: Samples, loss: Loss, support: Support, slack: float = 0.0) -> Solution:
        fitted = self.fit(samples)
        kernel, radius, parts = fitted.kernel, self.radius, [part for _, part in fitted.kernel.parts]
        if fitted.is_point:
            return Solution(float(samples.weights @ loss(samples.points)), samples, fitted)
        slack *= math.sqrt(kernel.diagonal(samples.points[:1000]).mean())
        if all(isinstance(part, PolynomialKernel) for part in parts) and (
            isinstance(support, Box) or radius == 0
        ):
            return solve_polynomial(fitted, samples, loss, support, _coefficients(kernel), radius)
        if not isinstance(support, Box):
            merged = samples.merged()
            points = np.concatenate([merged.points, support])
            upper, distribution, witness = solve_finite(kernel, merged, points, loss(points), radius, slack)
            return Solution(upper, distribution, fitted, witness)

        peak = find_peak(loss, samples, support)
        if isinstance(kernel.parts[0][1], _PointKernel):
            return fitted._solve_pointwise(samples, loss, support, peak)
        if peak.unbounded:
            outlier = Samples.even(peak.point[None])
            distribution = shrink(
                samples,
                outlier,
                math.sqrt(kernel.diagonal(outlier.points)[0])
                + math.sqrt(samples.weights @ kernel.diagonal(samples.points)),
                radius,
            )
            witness = Witness.constant(np.inf)
        else:
            witness, distribution = solve_continuous(kernel, samples, loss, support, peak, radius, slack)
        witnesses = [witness, *fitted._further_witnesses(samples, loss, support, slack)]
        bounds = [witness.bound(samples) for witness in witnesses]
        upper, note = min(bounds), peak.note(loss)
        if any(isinstance(part, CustomKernel) for part in parts):
            note = _OWN_KERNEL
        return Solution(upper, distribution, fitted, witnesses[bounds.index(upper)], note)

    def _further_witnesses(self, samples: Samples, loss: Loss, support: Box, slack: float) -> list[Witness]:
        """For cases in which branch and bound cannot work."""
        found: list[Witness | None] = []
        (weight, part), *others = self.kernel.parts
        if (
            samples.dimension > 3
            and isinstance(part, GaussianKernel)
            and not others
            and isinstance(loss, Violation)
        ):
            radius = self.radius / math.sqrt(weight)

            def solve_line(line: Samples, limit: float, factor: float) -> Witness | None:
                ball = MMDBall(radius * factor, GaussianKernel(1.0))
                return ball.solve(line, Violation.above(limit, Box()), Box(), slack).witness

            found += bump_witnesses(
                samples, loss.region, np.asarray(part.bandwidth) + 0 * samples.mean, radius, solve_line
            )
        # Leaving terms out of a kernel makes the ball larger.
        for kind in (RadialKernel, PolynomialKernel):
            terms = tuple(term for term in self.kernel.parts if isinstance(term[1], kind))
            if 0 < len(terms) < len(self.kernel.parts):
                found.append(
                    MMDBall(self.radius, KernelSum(terms)).solve(samples, loss, support, slack).witness
                )
        return [witness for witness in found if witness is not None]

    def _solve_pointwise(self, samples: Samples, loss: Loss, support: Box, peak: Peak) -> Solution:
        """Mass that leaves the commonest point, and spreads out, costs as much MMD as it weighs."""
        share, (points, weights) = self.radius / math.sqrt(self.kernel.parts[0][0]), samples.merged()
        common = int(weights.argmax())
        point, value = points[common], loss(points)[common]
        cloud = support.clip(peak.point + np.linspace(0, 1e-3, 1000)[:, None] * (peak.point - point))
        cloud = np.unique(cloud[loss(cloud) >= peak.value], axis=0)
        moved = min(share / math.sqrt(1 + 1 / len(cloud)), weights[common])
        weights[common] -= moved
        weights = np.append(weights, np.full(len(cloud), moved / len(cloud)))
        distribution = Samples(np.concatenate([points, cloud])[weights > 0], weights[weights > 0])
        witness = Witness(
            lambda where: np.where((where == point).all(axis=1), value, peak.upper),
            min(share, 1.0) * (peak.upper - value),
            lambda: peak.upper,
        )
        return Solution(
            min(witness.bound(samples), peak.upper),
            distribution,
            self,
            witness,
            peak.note(loss) or _NO_SPREAD,
        )


def _coefficients(kernel: Kernel) -> Array:
    """c with k(x, y) = Σ_j c[j] (x·y)^j."""
    degrees = [(weight, part.degree) for weight, part in kernel.parts if isinstance(part, PolynomialKernel)]
    top = max(degree for _, degree in degrees)
    return np.array(
        [sum(weight * math.comb(degree, j) for weight, degree in degrees) for j in range(top + 1)]
    )
