"""All distributions that share their first moments with the samples."""

import math
from dataclasses import dataclass, replace

import numpy as np

from drmpc._shared import checks
from drmpc._shared.types import Array
from drmpc.risk.losses.losses import Loss, Violation
from drmpc.risk.losses.regions import Box, Polytope, Support
from drmpc.risk.losses.samples import DIVERGED, Samples
from drmpc.risk.sets.base import AmbiguitySet, Bracket, MarginBounds, Witness
from drmpc.risk.sets.polynomial_dual import solve_polynomial
from drmpc.risk.statistics.classical import cantelli_bound


@dataclass(frozen=True)
class MomentSet(AmbiguitySet):
    """All distributions whose moments up to `order` are those of the centre. Order 2 gives Cantelli's bound."""

    order: int = 2

    def __post_init__(self) -> None:
        checks.count("order", self.order, most=12)

    def clearance(self, spread: Array, risk: Array) -> Array:
        return spread / np.sqrt(risk)

    def check_confidence(self, support: Support) -> None:
        check_bounded(f"{self!r}", support)

    def cvar(self, samples: Samples, risk: float, support: Support) -> Bracket | None:
        if not self._is_cantelli(samples, support):
            return None
        distribution = _two_points(samples, math.sqrt((1 - risk) / risk))
        return Bracket(distribution.points[1, 0], distribution, self)

    def margin_bounds(self, margins: Array, limits: Array, ends: Array, delta: float | None) -> MarginBounds:
        risk, finite = np.ones(len(margins)), margins.max(axis=1) < DIVERGED
        if self.order == 2 and delta is None and np.isinf(ends).all():
            risk[finite] = [
                cantelli_bound(row - limit)
                for row, limit in zip(margins[finite], limits[finite], strict=True)
            ]
        else:
            risk[finite] = super().margin_bounds(margins[finite], limits[finite], ends[finite], delta).risk
        return MarginBounds(risk, np.full(len(margins), np.nan))

    def solve(self, samples: Samples, loss: Loss, support: Support, slack: float = 0.0) -> Bracket:
        if self.order >= 2 and not samples.spread.any():
            return Bracket(float(loss(samples.points[:1])[0]), samples, self)
        region = loss.region if isinstance(loss, Violation) else None
        if (
            self._is_cantelli(samples, support)
            and isinstance(region, Polytope)
            and len(region.b) == 1
            and region.A[0, 0] > 0
        ):
            mean, spread, limit = samples.mean[0], samples.spread[0], region.b[0] / region.A[0, 0]
            room = max((limit - mean) / spread, 0.0)
            distribution = _two_points(
                samples, room * (1 + 1e-9) + 1e-6 * (room == 0) + 1e-14 * abs(limit) / spread
            )
            witness = Witness.constant(1.0)
            if room > 0:
                witness = Witness(
                    lambda x: ((room * (x[:, 0] - mean) / spread + 1) / (room**2 + 1)) ** 2,
                    0.0,
                    lambda: np.inf,
                )
            return Bracket(1 / (1 + room**2), distribution, self, witness)
        solution = solve_polynomial(self, samples, loss, support, np.ones(self.order + 1), 0.0)
        if self.order % 2 and self.order > 1 and isinstance(support, Box) and support.whole:
            # A trace of mass far out sets an odd moment to anything, so the order below is as sharp.
            even = MomentSet(self.order - 1).solve(samples, loss, support)
            return replace(solution, upper=even.upper, witness=even.witness)
        return solution

    def _is_cantelli(self, samples: Samples, support: Support) -> bool:
        return self.order == 2 and samples.dimension == 1 and isinstance(support, Box) and support.whole


def check_bounded(what: str, support: Support) -> None:
    if isinstance(support, Box) and not support.bounded:
        raise ValueError(
            f"{what} cannot be combined with a confidence on an unbounded support: no sample rules out a rare "
            "outcome that dominates the moments. Pass confidence=None, or a bounded dr.Box as support"
        )


def _two_points(samples: Samples, deviations: float) -> Samples:
    """The distribution with the samples' mean and variance that has most mass so many deviations up."""
    points = samples.mean + samples.spread * np.array([[-1 / deviations], [deviations]])
    return Samples(points, np.array([deviations**2, 1.0]) / (1 + deviations**2))
