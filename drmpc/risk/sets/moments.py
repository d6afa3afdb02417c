"""All distributions that share their first moments with the samples."""

import math
from dataclasses import dataclass, replace
from typing import NoReturn

import numpy as np

from drmpc._shared import checks
from drmpc._shared.types import Array
from drmpc.risk.losses.losses import Loss, Violation
from drmpc.risk.losses.regions import Box, Polytope, Support
from drmpc.risk.losses.samples import DIVERGED, Samples
from drmpc.risk.sets.base import AmbiguitySet, Bracket, Form, MarginBounds
from drmpc.risk.sets.dual_forms import DualForms
from drmpc.risk.sets.polynomial_dual import solve_polynomial
from drmpc.risk.sets.witness import Witness
from drmpc.risk.statistics.classical import cantelli_bound

_HIGHEST_ORDER = 12  # Higher powers leave too few digits for a proof.
# The boundary is safe, so the unsafe atom lies a little past the limit:
_PAST_LIMIT = 1e-9  # by this share of its distance from the mean,
_LIMIT_DIGITS = 1e-14  # and this share of the limit itself,
_PAST_MEAN = 1e-6  # or by so many standard deviations if the mean is not under the limit.


@dataclass(frozen=True)
class MomentSet(AmbiguitySet):
    """All distributions whose moments up to `order` are those of the centre.

    Attributes:
        order: From 1 to 12. Order 2 gives Cantelli's bound.

    Example:
        >>> round(dr.worst_case_probability([-4.0, -2.0], dr.MomentSet()).upper, 6)  # 1 / (1 + 3²)
        0.1
    """

    order: int = 2

    def __post_init__(self) -> None:
        checks.count("order", self.order, most=_HIGHEST_ORDER)

    @property
    def scale_free(self) -> bool:
        return True

    def clearance(self, spread: Array, risk: Array) -> Array:
        return spread / np.sqrt(risk)

    def check_confidence(self, support: Support) -> None:
        check_bounded(f"{self!r}", support)

    def enclosing_ball(self, samples: Samples) -> NoReturn:
        raise TypeError(
            f"{self!r} cannot be monitored, since no stream rules out a rare outcome that restores the moments; "
            "use an MMD, Wasserstein, KL or total-variation ball"
        )

    def dual_form(self, forms: DualForms[Form]) -> Form:
        return forms.moments(self.order)

    def cvar(self, samples: Samples, risk: float, support: Support) -> Bracket | None:
        if not self._is_cantelli(samples, support):
            return None
        distribution = _two_points(samples, math.sqrt((1 - risk) / risk))
        return Bracket(distribution.points[1, 0], distribution, self)

    def margin_bounds(self, margins: Array, limits: Array, ends: Array, delta: float | None) -> MarginBounds:
        risk = np.ones(len(margins))
        finite = margins.max(axis=1) < DIVERGED
        if self.order == 2 and delta is None and np.isinf(ends).all():
            risk[finite] = [cantelli_bound(row) for row in margins[finite] - limits[finite, None]]
        else:
            risk[finite] = super().margin_bounds(margins[finite], limits[finite], ends[finite], delta).risk
        return MarginBounds(risk, np.full(len(margins), np.nan))

    def solve(self, samples: Samples, loss: Loss, support: Support, slack: float = 0.0) -> Bracket:
        if self.order >= 2 and not samples.spread.any():
            return Bracket(float(loss(samples.points[:1])[0]), samples, self)
        if self._is_cantelli(samples, support) and isinstance(loss, Violation):
            region = loss.region
            if isinstance(region, Polytope) and len(region.b) == 1 and region.A[0, 0] > 0:
                return self._cantelli(samples, region.b[0] / region.A[0, 0])
        bracket = solve_polynomial(self, samples, loss, support, np.ones(self.order + 1), 0.0)
        if self.order % 2 and self.order > 1 and isinstance(support, Box) and support.whole:
            # A trace of mass far out sets an odd moment to anything, so the order below is as sharp.
            even = MomentSet(self.order - 1).solve(samples, loss, support)
            return replace(bracket, upper=even.upper, witness=even.witness)
        return bracket

    def _is_cantelli(self, samples: Samples, support: Support) -> bool:
        return self.order == 2 and samples.dimension == 1 and isinstance(support, Box) and support.whole

    def _cantelli(self, samples: Samples, limit: float) -> Bracket:
        """With the limit k standard deviations up, P(z > k) ≤ E[((k z + 1) / (k² + 1))²] = 1 / (1 + k²)."""
        mean = samples.mean[0]
        spread = samples.spread[0]
        room = max((limit - mean) / spread, 0.0)

        def parabola(points: Array) -> Array:
            return ((room * (points[:, 0] - mean) / spread + 1) / (room**2 + 1)) ** 2

        if room > 0:
            witness = Witness(parabola, 0.0, lambda: np.inf)
            unsafe = room * (1 + _PAST_LIMIT)
        else:
            witness = Witness.constant(1.0)
            unsafe = _PAST_MEAN
        distribution = _two_points(samples, unsafe + _LIMIT_DIGITS * abs(limit) / spread)
        return Bracket(1 / (1 + room**2), distribution, self, witness)


def check_bounded(what: str, support: Support) -> None:
    """Refuse a confidence for `what`, a set that fixes moments, on an unbounded support."""
    if isinstance(support, Box) and not support.bounded:
        raise ValueError(
            f"{what} cannot be combined with a confidence on an unbounded support: no sample rules out a rare "
            "outcome that dominates the moments. Pass confidence=None, or a bounded dr.Box as support"
        )


def _two_points(samples: Samples, deviations: float) -> Samples:
    """The distribution with the samples' mean and variance that has most mass so many deviations up."""
    points = samples.mean + samples.spread * np.array([[-1 / deviations], [deviations]])
    return Samples(points, np.array([deviations**2, 1.0]) / (1 + deviations**2))
