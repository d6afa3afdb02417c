"""Balls in total variation and in Kullback–Leibler divergence. They see only the values of a loss."""

from abc import abstractmethod
from dataclasses import dataclass

import numpy as np

from drmpc._shared.types import Array
from drmpc.risk.losses.losses import Loss, Violation
from drmpc.risk.losses.regions import Support
from drmpc.risk.losses.samples import Samples
from drmpc.risk.search.loss_maximum import find_peak
from drmpc.risk.sets.base import AmbiguitySet, Bracket, MarginBounds, RadiusBall
from drmpc.risk.statistics.bounds import binomial_bound


class DivergenceBall(RadiusBall):
    """A ball whose worst probability of an event is a rising function of its probability at the centre."""

    counts_violations = True

    @abstractmethod
    def inflate(self, probability: Array) -> Array:
        """That function, for an event that the support allows."""

    def clearance(self, spread: Array, risk: Array) -> Array:
        return 0.01 * spread

    def confident_bound(
        self, points: Array, loss: Violation, support: Support, delta: float
    ) -> tuple[float, AmbiguitySet]:
        possible = find_peak(loss, Samples.even(points), support).upper
        return min(
            float(self.inflate(binomial_bound(loss(points).sum(), len(points), delta))), possible
        ), self

    def margin_bounds(self, margins: Array, limits: Array, ends: Array, delta: float | None) -> MarginBounds:
        seen, count = np.count_nonzero(margins > limits[:, None], axis=1), margins.shape[1]
        centre = seen / count if delta is None else binomial_bound(seen, count, delta)
        return MarginBounds(
            np.where(ends[:, 1] > limits, self.inflate(centre), 0.0), np.full(len(seen), np.nan)
        )


@dataclass(frozen=True)
class TotalVariationBall(DivergenceBall):
    """All distributions that differ from the centre by moving a share `radius` of its mass anywhere."""

    def inflate(self, probability: Array) -> Array:
        return np.minimum(probability + self.radius, 1.0)

    def solve(self, samples: Samples, loss: Loss, support: Support, slack: float = 0.0) -> Bracket:
        """Move the share `radius` with the least loss to the peak."""
        values, share = loss(samples.points), min(self.radius, 1.0)
        if share == 0:
            return Bracket(float(samples.weights @ values), samples, self)
        peak, order = find_peak(loss, samples, support), np.argsort(values)
        kept = np.clip(np.cumsum(samples.weights[order]) - share, 0, samples.weights[order])
        points, weights = np.concatenate([samples.points[order], peak.point[None]]), np.append(kept, share)
        note = peak.note(loss) if peak.upper > peak.value else ""
        upper = float(kept @ values[order]) + share * peak.upper
        return Bracket(upper, Samples(points[weights > 0], weights[weights > 0]), self, note=note)


@dataclass(frozen=True)
class KLBall(DivergenceBall):
    """All Q with KL(Q ‖ centre) ≤ `radius`, in nats.

    Q can only reweight what the centre holds. Around samples that never violate the worst case is therefore
    0; use `confidence` to cover what has not been seen.
    """

    def inflate(self, probability: Array) -> Array:
        from scipy.special import rel_entr

        low, high = probability + 0.0, np.ones_like(probability)
        for _ in range(45):
            middle = (low + high) / 2
            outside = rel_entr(middle, probability) + rel_entr(1 - middle, 1 - probability) > self.radius
            low, high = np.where(outside, low, middle), np.where(outside, middle, high)
        return np.where((probability > 0) & (self.radius > 0), high, probability)

    def solve(self, samples: Samples, loss: Loss, support: Support, slack: float = 0.0) -> Bracket:
        """The worst case tilts the weights by exp(loss / temperature)."""
        from scipy.optimize import brentq

        values = loss(samples.points)
        top, span = values.max(), np.ptp(values)
        if self.radius == 0 or span == 0:
            return Bracket(float(samples.weights @ values), samples, self)
        below = (values - top) / span

        def tilt(log_sharpness: float) -> tuple[Array, float, float]:
            """The tilted weights, their divergence less the radius, and the dual bound."""
            sharpness = np.exp(log_sharpness)
            weights = samples.weights * np.exp(sharpness * below)
            log_total = (
                np.log1p(samples.weights @ np.expm1(sharpness * below))
                if sharpness < 1
                else np.log(weights.sum())
            )
            weights /= weights.sum()
            excess = sharpness * weights @ below - log_total - self.radius
            return weights, excess, top + span * (self.radius + log_total) / sharpness

        best = 40.0 if tilt(40.0)[1] <= 0 else -40.0
        if best < 0 and tilt(best)[1] < 0:
            best = brentq(lambda x: tilt(x)[1], -40.0, 40.0, xtol=1e-11) - 1e-10
        weights, _, upper = tilt(best)
        return Bracket(min(upper, top), Samples(samples.points[weights > 0], weights[weights > 0]), self)
