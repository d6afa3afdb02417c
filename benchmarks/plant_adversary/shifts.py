"""The most harmful shifts that we can prove to be covered: of the draws, and of a margin as a whole."""

from dataclasses import replace

import numpy as np
from scipy import special

from benchmarks.plant_adversary.claims import DRIFT_PER_MMD, OUTLIERS_PER_MMD
from benchmarks.plant_adversary.truth import DOUBTS, counted

# An outlier's seed, which is about its size in standard deviations.
OUTLIER = 40.0
# The move of a seed that measures its influence.
PROBE = 1.5
# A relative radius counts the standard deviation of drmpc's samples, which may be this far under the true one.
SPREAD_ALLOWANCE = 0.85
THRESHOLDS = np.linspace(-6, 6, 241)


def kl_worst(p, radius):
    """The largest q with KL(Bernoulli q ‖ Bernoulli p) ≤ radius, from below."""
    low = np.array(p, float)
    high = np.ones_like(low)
    for _ in range(30):
        q = (low + high) / 2
        inside = special.rel_entr(q, p) + special.rel_entr(1 - q, 1 - p) <= radius
        low = np.where(inside, q, low)
        high = np.where(inside, high, q)
    return low


def tilt_past(seeds, thresholds, radius):
    """Standard normal seeds, with as much mass beyond each one's own threshold as a KL ball allows."""
    index = np.clip(np.searchsorted(THRESHOLDS, thresholds), 0, len(THRESHOLDS) - 1)
    tails = special.ndtr(-THRESHOLDS)
    p = tails[index]
    q = kl_worst(tails, radius)[index]
    rank = special.ndtr(-seeds)
    return -special.ndtri(np.where(rank < q, rank * p / q, p + (rank - q) * (1 - p) / (1 - q + 1e-300)))


def with_outliers(seeds, share, size=OUTLIER):
    """Standard normal seeds, of which the most harmless `share` have become outliers."""
    return np.where(seeds < special.ndtri(share), size, seeds)


def transported(margins, cost, budget):
    """The truth when the nearest safe mass moves just past the limit, at a mean `cost(distance)` within `budget`.

    Bernstein's inequality covers the sampling error of that mean.
    """
    count = len(margins)
    costs = cost(np.sort(-margins[margins <= 0]))
    level = -np.log(DOUBTS[0])
    spent = np.cumsum(costs) + np.sqrt(2 * level * np.cumsum(costs**2)) + level * costs
    return counted(count - len(costs) + np.count_nonzero(spent <= budget * count), count)


class Adversary:
    """Samples a future as it is, and under shifts of its draws that aim at some of its margins."""

    def __init__(self, future, ball, rng, count=None):
        self.future = future
        self.ball = ball
        self.rng = rng
        self.shape = (future.steps + 2, count or future.case.plant.samples)
        self.unshifted = future.margins(rng.standard_normal(self.shape))
        self.shifted = []
        self.drifted = {}

    def is_random(self, key):
        margins = self.unshifted[key]
        return margins.min() < margins.max()

    def influence(self, key):
        """The margin as level + slopes · seeds, with the level that gives its true risk."""
        moves = PROBE * np.eye(self.shape[0])
        probes = self.future.margins(np.hstack([moves, -moves]))[key]
        finite = probes[np.isfinite(probes)]
        probes = np.minimum(probes, 2 * np.abs(finite).max(initial=1e-300))
        up, down = np.split(probes, 2)
        slopes = (up - down) / (2 * PROBE)
        risk = np.mean(self.unshifted[key] > 0)
        level = special.ndtri(risk) * np.linalg.norm(slopes) if 0 < risk < 1 else probes.mean()
        return level, slopes

    def drift_and_widen(self, seeds):
        """The seeds' margins at the largest spread of a `ShiftSet`, with its drift in either direction."""
        case = self.future.case
        for drift in (self.ball.mean, -self.ball.mean):
            source = replace(case.source, drift=drift, spread=self.ball.spread)
            self.shifted.append(replace(self.future, case=replace(case, source=source)).margins(seeds))

    def aim_at(self, key):
        """Shift each draw that reaches this margin, as far as the manual says is covered."""
        if not (self.ball.per_draw(1) or self.ball.mean) or not self.is_random(key):
            return
        level, slopes = self.influence(key)
        draws = [draw for draw in self.future.case.source.draws(self.future.steps) if slopes[draw].any()]
        size = self.ball.per_draw(len(draws))
        seeds = self.rng.standard_normal(self.shape)
        for draw in draws:
            slope = np.linalg.norm(slopes[draw])
            direction = slopes[draw] / slope
            along = direction @ seeds[draw]
            if self.ball.kind != "KL":
                moved = with_outliers(along, size)
            elif draw is draws[-1]:
                # The earlier draws have decided how large the last one must be.
                moved = tilt_past(along, -level / slope, size)
            else:
                moved = along + np.sqrt(2 * size)
            seeds[draw] += np.outer(direction, moved - along)
            level = level + slope * moved
        self.shifted.append(self.future.margins(seeds))
        if self.ball.kind == "shifts":
            self.drift_and_widen(seeds)

    def drift_at(self, key):
        """The drift that an MMD ball covers in each draw of a margin that is linear and normal."""
        _, slopes = self.influence(key)
        drift = DRIFT_PER_MMD * self.ball.radius / np.sqrt(max(np.count_nonzero(slopes), 1))
        seeds = self.rng.standard_normal(self.shape) + drift * np.sign(slopes)[:, None]
        self.drifted[key] = self.future.margins(seeds)

    def share(self, margins, keys):
        """The truth of a violation at any of the `keys`."""
        allowances = [0 if self.is_random(key) else self.future.round_off(key[0]) for key in keys]
        violated = np.any(
            [margins[key] > allowed for key, allowed in zip(keys, allowances, strict=True)], axis=0
        )
        return counted(np.count_nonzero(violated), len(violated))

    def on_margin(self, keys, bandwidth):
        """The truths under shifts of the margin as a whole."""
        ball = self.ball
        unshifted = self.share(self.unshifted, keys)
        margins = self.unshifted[keys[0]]
        if ball.kind == "KL" and ball.space:
            yield kl_worst(unshifted, ball.radius)
        if ball.kind == "total variation" and ball.space:
            yield np.minimum(unshifted + ball.radius, 1)
        if ball.kind == "MMD":
            yield np.minimum(unshifted + ball.radius * OUTLIERS_PER_MMD, 1)
        if ball.kind == "MMD" and bandwidth > 0 and ball.space != "state":
            # Moving a unit of mass changes the mean feature by the distance of the two features.
            yield transported(
                margins, lambda gap: np.sqrt(-2 * np.expm1(-((gap / bandwidth) ** 2) / 2)), ball.radius
            )
        if ball.kind == "Wasserstein" and len(keys) == 1:
            radius = ball.radius * (SPREAD_ALLOWANCE * margins.std() if ball.relative else 1)
            yield transported(margins, lambda gap: gap**ball.order, radius**ball.order)

    def truth(self, keys, bandwidth=np.nan):
        """The largest risk of a violation at any of the `keys`, over all the shifts that were tried."""
        truths = [self.share(margins, keys) for margins in (self.unshifted, *self.shifted)]
        if len(keys) == 1 and keys[0] in self.drifted:
            truths.append(self.share(self.drifted[keys[0]], keys))
        if self.ball.radius and any(self.is_random(key) for key in keys):
            truths.extend(self.on_margin(keys, bandwidth))
        return np.max(truths, axis=0)
