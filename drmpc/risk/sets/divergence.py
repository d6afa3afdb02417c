"""Balls in total variation and in Kullback–Leibler divergence. They see only the values of a loss."""

import math
from abc import abstractmethod
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from drmpc._shared.jit import jit
from drmpc._shared.types import Array, Indices
from drmpc.risk.kernels.kernels import GaussianKernel, Kernel
from drmpc.risk.losses.losses import Loss, Violation
from drmpc.risk.losses.regions import Support
from drmpc.risk.losses.samples import Samples
from drmpc.risk.search.loss_maximum import find_peak
from drmpc.risk.sets.base import AmbiguitySet, Bracket, Form, MarginBounds, RadiusBall, centre_only
from drmpc.risk.sets.covered_shifts import CoveredShifts, size_at
from drmpc.risk.sets.dual_forms import DualForms
from drmpc.risk.sets.witness import Witness
from drmpc.risk.statistics.bounds import binomial_bound

_CLEARANCE = 0.01  # In standard deviations. Only the side of the limit on which a sample lies matters.
_BISECTIONS = 45  # They place a probability to 3e-14.
_LOG_SHARPNESS = 40.0  # Beyond exp(±40), a tilt is no tilt, or all mass on the top, to the last digit.
_TILT_ACCURACY = 1e-11


class DivergenceBall(RadiusBall):
    """A ball whose worst probability of an event is a rising function of its probability at the centre."""

    @abstractmethod
    def inflate(self, probability: Array, draws: Indices | int = 1) -> Array:
        """The worst probability of an event that the support allows.

        Args:
            probability: That of the event at the centre.
            draws: How many independent draws decide the event, each of which may shift within the ball.
        """

    @property
    @abstractmethod
    def _variation(self) -> float:
        """A bound on the total variation between the centre and any member."""

    @abstractmethod
    def _worst_mean(self, samples: Samples, loss: Loss, support: Support) -> Bracket:
        """`solve`, for a radius above 0 and without a witness."""

    @property
    def scale_free(self) -> bool:
        return True

    @property
    def counts_violations(self) -> bool:
        return True

    def clearance(self, spread: Array, risk: Array) -> Array:
        return _CLEARANCE * spread

    def solve(self, samples: Samples, loss: Loss, support: Support, slack: float = 0.0) -> Bracket:
        if self.is_point:
            return centre_only(self, samples, loss, slack)
        bracket = self._worst_mean(samples, loss, support)
        if slack and isinstance(loss, Violation):
            return replace(bracket, witness=Witness(loss, self._variation, lambda: 1.0))
        return bracket

    def confident_bound(
        self, points: Array, loss: Violation, support: Support, delta: float
    ) -> tuple[float, AmbiguitySet]:
        possible = find_peak(loss, Samples.even(points), support).upper
        at_source = binomial_bound(loss(points).sum(), len(points), delta)
        return min(float(self.inflate(at_source)), possible), self

    def margin_bounds(self, margins: Array, limits: Array, ends: Array, delta: float | None) -> MarginBounds:
        return self.composed_bounds(margins, limits, ends, delta, np.ones(len(margins), np.int64))

    @property
    def composes(self) -> bool:
        return True

    def composed_bounds(
        self, margins: Array, limits: Array, ends: Array, delta: float | None, draws: Indices
    ) -> MarginBounds:
        count = margins.shape[1]
        violations = np.count_nonzero(margins > limits[:, None], axis=1)
        at_centre = violations / count if delta is None else binomial_bound(violations, count, delta)
        risk = np.where(ends[:, 1] > limits, self.inflate(at_centre, draws), 0.0)
        return MarginBounds(risk, np.full(len(risk), np.nan))

    def enclosing_ball(self, samples: Samples) -> tuple[Kernel, float]:
        # Gaussian features have norm 1 and no negative products, so any two are at most √2 apart.
        return GaussianKernel("per_axis").fit(samples), math.sqrt(2) * self._variation


@dataclass(frozen=True)
class TotalVariationBall(DivergenceBall):
    """All distributions that differ from the centre by moving a share `radius` of its mass anywhere.

    Attributes:
        radius: The share of arbitrary outliers that is covered.

    Example:
        >>> round(dr.worst_case_probability([-3.0, -2.0, -1.0, 1.0], dr.TotalVariationBall(0.1)).upper, 6)
        0.35
    """

    @property
    def _variation(self) -> float:
        return self.radius

    def inflate(self, probability: Array, draws: Indices | int = 1) -> Array:
        # Coupled step by step, the shifted draws all agree with the unshifted ones with this probability.
        agree = (1 - min(self.radius, 1.0)) ** draws
        return np.minimum(probability + np.where(draws == 1, self.radius, 1 - agree), 1.0)

    def covered_shifts(self, samples: Samples) -> CoveredShifts:
        from scipy.special import ndtr, ndtri

        # For a normal distribution, since moved samples share no point with the old ones.
        def variation(growth: float) -> float:
            crossing = math.sqrt(2 * math.log1p(growth) / ((1 + growth) ** 2 - 1))  # Of the two densities
            return 2 * (ndtr(crossing * (1 + growth)) - ndtr(crossing))

        share = min(self.radius, 1.0)
        return CoveredShifts(float(2 * ndtri((1 + share) / 2)), size_at(variation, self.radius), share)

    def dual_form(self, forms: DualForms[Form]) -> Form:
        return forms.total_variation(self.radius)

    def _worst_mean(self, samples: Samples, loss: Loss, support: Support) -> Bracket:
        """Move the share `radius` with the least loss to the peak."""
        share = min(self.radius, 1.0)
        peak = find_peak(loss, samples, support)
        values = loss(samples.points)
        order = np.argsort(values)
        kept = np.clip(np.cumsum(samples.weights[order]) - share, 0, samples.weights[order])
        upper = float(kept @ values[order]) + share * peak.upper

        points = np.concatenate([samples.points[order], peak.point[None]])
        weights = np.append(kept, share)
        note = peak.note(loss) if peak.upper > peak.value else ""
        return Bracket(upper, Samples(points[weights > 0], weights[weights > 0]), self, note=note)


@jit
def _kl_inverse(probabilities: Array, radii: Array) -> Array:
    """For each p and r, the largest q with q ln(q/p) + (1 − q) ln((1 − q)/(1 − p)) ≤ r, rounded up."""
    worst = probabilities.copy()
    for i in range(len(worst)):
        p = probabilities[i]
        if not 0 < p < 1 or radii[i] == 0:
            continue
        low = p
        high = 1.0
        for _ in range(_BISECTIONS):
            q = (low + high) / 2
            if q * math.log(q / p) + (1 - q) * math.log((1 - q) / (1 - p)) > radii[i]:
                high = q
            else:
                low = q
        worst[i] = high
    return worst


class _Tilt(NamedTuple):
    weights: Array
    divergence: float  # Of the weights from the centre's
    dual: float  # The bound on the worst mean that this sharpness proves


@dataclass(frozen=True)
class KLBall(DivergenceBall):
    """All Q with KL(Q ‖ centre) ≤ `radius`.

    Q can only reweight what the centre holds. Around samples that never violate the worst case is therefore
    0; use `confidence` to cover what has not been seen.

    Attributes:
        radius: In nats.

    Example:
        >>> round(dr.worst_case_probability([-3.0, -2.0, -1.0, 1.0], dr.KLBall(0.01)).upper, 3)
        0.313
    """

    @property
    def _variation(self) -> float:
        return math.sqrt(self.radius / 2)  # Pinsker's inequality

    def inflate(self, probability: Array, draws: Indices | int = 1) -> Array:
        radius = np.full(np.shape(probability), self.radius) * draws  # The chain rule
        return _kl_inverse(np.ravel(probability).astype(float), np.ravel(radius)).reshape(
            np.shape(probability)
        )

    def covered_shifts(self, samples: Samples) -> CoveredShifts:
        # For a normal distribution, since moved samples share no point with the old ones.
        def divergence(growth: float) -> float:
            return ((1 + growth) ** 2 - 1) / 2 - math.log1p(growth)

        return CoveredShifts(math.sqrt(2 * self.radius), size_at(divergence, self.radius), outlier_share=0.0)

    def dual_form(self, forms: DualForms[Form]) -> Form:
        return forms.kl(self.radius)

    def _worst_mean(self, samples: Samples, loss: Loss, support: Support) -> Bracket:
        """Every sharpness s > 0 proves the bound (radius + log E exp(s · loss)) / s.

        It is attained by the weights tilted by exp(s · loss), at the s where their divergence is the radius.
        """
        from scipy.optimize import brentq

        values = loss(samples.points)
        top = values.max()
        span = np.ptp(values)
        if span == 0:
            return Bracket(float(samples.weights @ values), samples, self)
        scaled = (values - top) / span

        def excess(log_sharpness: float) -> float:
            return self._tilt(samples.weights, scaled, log_sharpness).divergence - self.radius

        if excess(_LOG_SHARPNESS) <= 0:
            best = _LOG_SHARPNESS
        elif excess(-_LOG_SHARPNESS) >= 0:
            best = -_LOG_SHARPNESS
        else:
            root = brentq(excess, -_LOG_SHARPNESS, _LOG_SHARPNESS, xtol=_TILT_ACCURACY)
            best = root - 10 * _TILT_ACCURACY  # Keeps the weights inside the ball.
        weights, _, dual = self._tilt(samples.weights, scaled, best)
        distribution = Samples(samples.points[weights > 0], weights[weights > 0])
        return Bracket(min(top + span * dual, top), distribution, self)

    def _tilt(self, centre: Array, losses: Array, log_sharpness: float) -> _Tilt:
        """For `losses` from −1 to 0."""
        sharpness = np.exp(log_sharpness)
        weights = centre * np.exp(sharpness * losses)
        log_total = np.log(weights.sum())
        if sharpness < 1:  # The total is then so near 1 that its logarithm has lost digits.
            log_total = np.log1p(centre @ np.expm1(sharpness * losses))
        weights /= weights.sum()
        return _Tilt(weights, sharpness * weights @ losses - log_total, (self.radius + log_total) / sharpness)
