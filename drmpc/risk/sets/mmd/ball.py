"""The ball in maximum mean discrepancy, and the choice of method for each kernel and support."""

import functools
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
from drmpc.risk.losses.regions import Box, Polytope, Support
from drmpc.risk.losses.samples import Samples, shrink
from drmpc.risk.search.loss_maximum import Peak, find_peak
from drmpc.risk.sets.base import AmbiguitySet, Bracket, Form, MarginBounds, RadiusBall, centre_only
from drmpc.risk.sets.covered_shifts import CoveredShifts, shifts_within
from drmpc.risk.sets.dual_forms import DualForms
from drmpc.risk.sets.mmd.finite_program import MOST_ATOMS, Ball, FiniteProgram
from drmpc.risk.sets.mmd.high_dimension import bump_witnesses
from drmpc.risk.sets.mmd.lattice import LatticeBall
from drmpc.risk.sets.mmd.on_box import distance, solve_continuous
from drmpc.risk.sets.mmd.on_lattice import SMALLEST_RADIUS, lattice_bounds, lattice_witness
from drmpc.risk.sets.mmd.on_points import solve_finite
from drmpc.risk.sets.mmd.resampling import resampled_errors
from drmpc.risk.sets.mmd.zero_bandwidth import NO_SPREAD, PointKernel, solve_pointwise
from drmpc.risk.sets.moments import check_bounded
from drmpc.risk.sets.polynomial_dual import solve_polynomial
from drmpc.risk.sets.witness import Witness

_OWN_KERNEL = "Nothing is known of this kernel between points. Give an array of points as the support."
_DISTANCE_ACCURACY = 1e-7
_RESAMPLES = 500
_FAR = 1e9  # In standard deviations: where every radial kernel has vanished
_REWEIGHTING_GAP = 1e-7  # As a share of the range of the losses
_DIAGONAL_SAMPLES = 1000  # Enough for the mean of k(x, x), which only scales the slack
_SHARP_DIMENSIONS = 3  # Up to here branch and bound closes the gap,
_SHARP_GAP = 0.002  # to this times dimension^1.5.


@dataclass(frozen=True, init=False)
class MMDBall(RadiusBall):
    """All P with ‖E_P φ − E_centre φ‖ ≤ `radius`, where φ is the feature map of `kernel`.

    Args:
        radius: The maximum mean discrepancy itself, not its square.
        kernel: A `Kernel`, or a function from (n, d) and (m, d) points to their (n, m) kernel values.
            The default is Gaussian, with the median bandwidth.

    Attributes:
        radius: As given.
        kernel: As a `Kernel`.

    Example:
        >>> margins = np.random.default_rng(0).normal(-2.5, 1, 500)
        >>> worst = dr.worst_case_probability(margins, dr.MMDBall(0.01))
        >>> worst.empirical < worst.upper < 0.05
        True
    """

    kernel: Kernel

    def __init__(
        self, radius: float, kernel: Kernel | Callable[[Array, Array], ArrayLike] | None = None
    ) -> None:
        super().__init__(radius)
        object.__setattr__(self, "kernel", as_kernel(kernel))

    @property
    def is_point(self) -> bool:
        return self.radius == 0 and any(isinstance(part, RadialKernel | PointKernel) for part in self._parts)

    @property
    def follows_offsets(self) -> bool:
        return all(isinstance(part, RadialKernel) for part in self._parts)

    @property
    def scale_free(self) -> bool:
        return all(isinstance(part, RadialKernel) and part.is_open for part in self._parts)

    @property
    def line_bandwidth(self) -> float:
        part, *others = self._parts
        if not others and isinstance(part, RadialKernel) and isinstance(part.bandwidth, float):
            return part.bandwidth
        return 0.0 if isinstance(part, PointKernel) else np.nan

    def fit(self, samples: Samples) -> "MMDBall":
        if self.scale_free and not samples.spread.any():
            return replace(self, kernel=sum(weight for weight, _ in self.kernel.parts) * PointKernel())
        return replace(self, kernel=self.kernel.fit(samples))

    def fit_margins(self, margins: Array, bandwidth: float) -> AmbiguitySet:
        part, *others = self._parts
        if others or not isinstance(part, RadialKernel) or not bandwidth > 0:
            return super().fit_margins(margins, bandwidth)
        return self.with_bandwidth(bandwidth)

    def with_bandwidth(self, bandwidth: float) -> "MMDBall":
        """The ball with another bandwidth. Its kernel must be a multiple of one radial kernel.

        Args:
            bandwidth: In the units of the samples.
        """
        [(weight, part)] = self.kernel.parts
        assert isinstance(part, RadialKernel)
        part = replace(part, bandwidth=bandwidth, scale=1.0)
        return replace(self, kernel=part if weight == 1 else weight * part)

    def on_states(self) -> "MMDBall":
        terms = []
        for weight, part in self.kernel.parts:
            if isinstance(part, RadialKernel) and part.is_open:
                part = replace(part, bandwidth="per_axis")
            terms.append((weight, part))
        return replace(self, kernel=KernelSum(tuple(terms)))

    def on_margins(self) -> "MMDBall":
        return MMDBall(self.radius)  # The kernel was chosen for states.

    def check_provable(self, support: Support) -> None:
        if isinstance(support, Box) and all(isinstance(part, CustomKernel) for part in self._parts):
            raise ValueError(f"a kernel of your own cannot certify on a continuous support. {_OWN_KERNEL}")

    def check_confidence(self, support: Support) -> None:
        self.check_provable(support)
        if self._is_polynomial:
            check_bounded(f"{self.kernel!r}", support)

    def clearance(self, spread: Array, risk: Array) -> Array:
        widths = [
            part.scale * spread if part.is_open else np.max(np.asarray(part.bandwidth)) + 0 * spread
            for part in self._parts
            if isinstance(part, RadialKernel)
        ]
        if widths:
            return 2 * np.max(widths, axis=0)
        return np.maximum(spread, math.sqrt(self.radius)) / np.sqrt(risk)  # As for moments

    def distance(self, reference: Samples, shifted: Samples) -> float:
        kernel = self.fit(reference).kernel
        on_line = line_distance(kernel, reference, shifted)
        if on_line is not None:
            return on_line
        first, _ = compress_within(kernel, reference, _DISTANCE_ACCURACY)
        second, _ = compress_within(kernel, shifted, _DISTANCE_ACCURACY)
        return distance(kernel, first, second, rounded_up=False)

    def distance_errors(self, reference: Samples, shifted: Samples, rng: np.random.Generator) -> Array:
        return resampled_errors(self.fit(reference).kernel, [reference, shifted], _RESAMPLES, rng)

    def covered_shifts(self, samples: Samples) -> CoveredShifts:
        fitted = self.fit(samples)
        shifts = shifts_within(self.radius, samples, lambda other: fitted.distance(samples, other))
        if fitted.kernel.table(1) is None:  # An unbounded kernel covers no outliers.
            return shifts
        far = Samples.even(samples.mean[None] + _FAR * samples.spread)  # One point is their costliest place.
        return shifts._replace(outlier_share=min(self.radius / fitted.distance(samples, far), 1.0))

    def enclosing_ball(self, samples: Samples) -> tuple[Kernel, float]:
        return self.kernel.fit(samples), self.radius

    def dual_form(self, forms: DualForms[Form]) -> Form:
        return forms.mmd(self.radius, self.kernel)

    def reweighter(self, points: Array, weights: Array) -> Callable[[Array], Array] | None:
        if self.radius == 0 or len(points) >= MOST_ATOMS:
            return None
        sampled = np.flatnonzero(weights > 0)
        centre = Samples(points[sampled], weights[sampled])
        embedding = self.kernel.expand(points, *centre)
        ball = Ball(self.kernel, centre, self.radius, float(weights @ embedding))
        seeds = ball.seeds()
        seeds = seeds._replace(chosen=sampled[seeds.chosen])
        return functools.partial(_worst_weights, FiniteProgram(ball, points, embedding, seeds))

    def margin_bounds(self, margins: Array, limits: Array, ends: Array, delta: float | None) -> MarginBounds:
        lattice = self.lattice()
        if lattice is None or (delta is None and lattice.radius < SMALLEST_RADIUS):
            return super().margin_bounds(margins, limits, ends, delta)
        bounds = lattice_bounds(lattice, margins, limits, ends, delta)
        bounds.risk[ends[:, 1] <= limits] = 0.0
        rest = np.isnan(bounds.risk)
        if rest.any():
            others = super().margin_bounds(margins[rest], limits[rest], ends[rest], delta)
            bounds.risk[rest] = others.risk
            bounds.bandwidth[rest] = others.bandwidth
        return bounds

    def solve(self, samples: Samples, loss: Loss, support: Support, slack: float = 0.0) -> Bracket:
        on_lattice = self._solve_on_lattice(samples, loss, support, slack) if slack else None
        return on_lattice or self.fit(samples)._solve_fitted(samples, loss, support, slack)

    @property
    def _parts(self) -> list[Kernel]:
        return [part for _, part in self.kernel.parts]

    @property
    def _is_polynomial(self) -> bool:
        return all(isinstance(part, PolynomialKernel) for part in self._parts)

    def _gaussian(self) -> tuple[GaussianKernel, float] | None:
        """If the kernel is a multiple of a Gaussian one: that kernel, and the radius in its MMD."""
        (weight, kernel), *others = self.kernel.parts
        if others or not isinstance(kernel, GaussianKernel):
            return None
        return kernel, self.radius / math.sqrt(weight)

    def lattice(self) -> LatticeBall | None:
        """The ball as the fast bound on a margin takes it. None unless it is Gaussian, with a radius above 0."""
        gaussian = self._gaussian()
        if gaussian is None or self.radius == 0:
            return None
        kernel, radius = gaussian
        bandwidth = 0.0 if kernel.is_open else float(1 / kernel.table(1)[0, -1])
        return LatticeBall(radius, bandwidth, float(kernel.scale))

    def _solve_on_lattice(
        self, samples: Samples, loss: Loss, support: Support, slack: float
    ) -> Bracket | None:
        """A witness alone, if the question is P(margin > limit) and the samples have equal weights."""
        if not isinstance(loss, Violation) or not isinstance(support, Box):
            return None
        region = loss.region
        if not isinstance(region, Polytope) or region.A.tolist() != [[1.0]] or np.ptp(samples.weights) > 0:
            return None
        lattice = self.lattice()
        if lattice is None:
            return None
        margins = samples.points[:, 0]
        found = lattice_witness(lattice, margins, region.b[0], support.lower[0], support.upper[0], slack)
        if found is None:
            return None
        witness, bandwidth = found
        return Bracket(witness.bound(samples), samples, self.fit_margins(margins, bandwidth), witness)

    def _solve_fitted(self, samples: Samples, loss: Loss, support: Support, slack: float) -> Bracket:
        if self.is_point:
            return centre_only(self, samples, loss, slack)
        if self._is_polynomial and (isinstance(support, Box) or self.radius == 0):
            return solve_polynomial(self, samples, loss, support, _coefficients(self.kernel), self.radius)
        slack *= math.sqrt(self.kernel.diagonal(samples.points[:_DIAGONAL_SAMPLES]).mean())
        if isinstance(support, Box):
            return self._solve_on_box(samples, loss, support, slack)
        merged = samples.merged()
        points = np.concatenate([merged.points, support])
        upper, worst, witness = solve_finite(self.kernel, merged, points, loss(points), self.radius, slack)
        return Bracket(upper, worst, self, witness)

    def _solve_on_box(self, samples: Samples, loss: Loss, support: Box, slack: float) -> Bracket:
        """The search's own bracket, with the best of all witnesses."""
        peak = find_peak(loss, samples, support)
        best = self._search(samples, loss, support, peak, slack)
        for witness in (
            Witness.constant(peak.upper),
            *self._further_witnesses(samples, loss, support, slack),
        ):
            upper = witness.bound(samples)
            if upper < best.upper:
                best = replace(best, upper=upper, witness=witness)
        if not slack and not support.whole and _should_be_sharper(best, loss):
            # A long support takes more atoms than the search finds. The bound without it holds there too.
            wide = self._solve_on_box(samples, loss, Box().sized(samples.dimension, "support"), slack)
            if wide.upper < best.upper and wide.witness:
                best = replace(best, upper=wide.upper, witness=wide.witness)
        if best.upper < peak.upper:
            return best
        has_own_kernel = any(isinstance(part, CustomKernel) for part in self._parts)
        return replace(best, note=peak.note(loss) or (_OWN_KERNEL if has_own_kernel else best.note))

    def _search(self, samples: Samples, loss: Loss, support: Box, peak: Peak, slack: float) -> Bracket:
        weight, first = self.kernel.parts[0]
        if isinstance(first, PointKernel):
            witness, worst = solve_pointwise(samples, loss, support, peak, self.radius / math.sqrt(weight))
            return Bracket(witness.bound(samples), worst, self, witness, NO_SPREAD)
        if peak.unbounded:
            outlier = Samples.even(peak.point[None])
            norms = [
                math.sqrt(part.weights @ self.kernel.diagonal(part.points)) for part in (outlier, samples)
            ]
            worst = shrink(samples, outlier, sum(norms), self.radius)
            return Bracket(np.inf, worst, self, Witness.constant(np.inf))
        witness, upper, worst = solve_continuous(
            self.kernel, samples, loss, support, peak, self.radius, slack
        )
        return Bracket(upper, worst, self, witness)

    def _further_witnesses(self, samples: Samples, loss: Loss, support: Box, slack: float) -> list[Witness]:
        """For cases in which branch and bound cannot work."""
        found: list[Witness | None] = []
        gaussian = self._gaussian()
        if gaussian and samples.dimension > _SHARP_DIMENSIONS and isinstance(loss, Violation):
            kernel, radius = gaussian

            def solve_line(line: Samples, limit: float, factor: float) -> Witness | None:
                # Not on the lattice, since the bumps are built from the kernel function itself.
                ball = MMDBall(radius * factor, GaussianKernel(1.0))
                return ball._solve_fitted(line, Violation.above(limit, Box()), Box(), slack).witness

            found += bump_witnesses(samples, loss.region, kernel_scales(kernel, samples), radius, solve_line)
        # Leaving terms out of a kernel makes the ball larger.
        # A polynomial has no ceiling on an unbounded support, which a bound with confidence needs.
        kinds = (RadialKernel,) if slack and not support.bounded else (RadialKernel, PolynomialKernel)
        for kind in kinds:
            terms = tuple(term for term in self.kernel.parts if isinstance(term[1], kind))
            if 0 < len(terms) < len(self.kernel.parts):
                larger = MMDBall(self.radius, KernelSum(terms))
                found.append(larger.solve(samples, loss, support, slack).witness)
        return [witness for witness in found if witness is not None]


def _worst_weights(program: FiniteProgram, losses: Array) -> Array:
    atoms = program.solve(losses, _REWEIGHTING_GAP)
    weights = np.zeros(len(losses))
    weights[atoms.chosen] = atoms.weights
    return weights


def _should_be_sharper(bracket: Bracket, loss: Loss) -> bool:
    """Whether the gap is wider than branch and bound leaves for such a problem."""
    worst = bracket.distribution
    has_shape = isinstance(loss, Violation) and not isinstance(loss.region, FunctionRegion)
    if not has_shape or worst.dimension > _SHARP_DIMENSIONS:
        return False
    return bool(bracket.upper > worst.weights @ loss(worst.points) + _SHARP_GAP * worst.dimension**1.5)


def _coefficients(kernel: Kernel) -> Array:
    """c with k(x, y) = Σ_j c[j] (x·y)^j."""
    degrees = [(weight, part.degree) for weight, part in kernel.parts if isinstance(part, PolynomialKernel)]
    top = max(degree for _, degree in degrees)
    return np.array(
        [sum(weight * math.comb(degree, j) for weight, degree in degrees) for j in range(top + 1)]
    )
