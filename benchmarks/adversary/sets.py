"""The adversary's own ambiguity sets.

Each has `best(centre, pool, losses, cloud)`, its member with the largest mean loss on a pool of points, and
`overshoot(centre, other)`, which is at most 0 for a member and else the share by which it lies outside.
"""

import itertools
from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple

import numpy as np
from scipy import optimize, sparse, special
from scipy.linalg.lapack import dpstrf
from scipy.spatial.distance import cdist

RADIAL = {
    "gaussian": lambda r: np.exp(-np.minimum(r * r / 2, 200)),
    "laplace": lambda r: np.exp(-np.minimum(r, 200)),
    "matern 1.5": lambda r: (1 + 3**0.5 * r) * np.exp(-np.minimum(3**0.5 * r, 200)),
    "matern 2.5": lambda r: (1 + 5**0.5 * r + 5 / 3 * r * r) * np.exp(-np.minimum(5**0.5 * r, 200)),
    "custom": lambda r: (1 + r * r / 4) ** -2.0,
    "point": lambda r: 1.0 * (r == 0),
}


@dataclass(frozen=True, eq=False)
class Distribution:
    points: np.ndarray  # (n, d)
    weights: np.ndarray

    def mixed(self, other, share):
        weights = np.append((1 - share) * self.weights, share * other.weights)
        return Distribution(np.vstack([self.points, other.points])[weights > 0], weights[weights > 0])

    def merged(self):
        points, index = np.unique(self.points, axis=0, return_inverse=True)
        return Distribution(points, np.bincount(index.ravel(), self.weights))


class Cloud(NamedTuple):
    """Points so far from everything, and from each other, that a radial kernel sees no overlap."""

    points: np.ndarray
    loss: float


class Term(NamedTuple):
    weight: float
    kind: str
    size: object  # The bandwidths, or the degree of a polynomial


@dataclass(frozen=True, eq=False)
class Mmd:
    radius: float
    terms: tuple

    def gram(self, a, b):
        total = np.zeros((len(a), len(b)))
        for weight, kind, size in self.terms:
            if kind == "polynomial":
                total += weight * (1 + a @ b.T) ** size
            else:
                # Scaling the points first would blur those that lie 1e14 bandwidths away.
                distances = cdist(a, b, "seuclidean", V=np.broadcast_to(size, a.shape[1]) ** 2)
                total += weight * RADIAL[kind](distances)
        return total

    @property
    def width(self):
        """The longest bandwidth; None if the kernel does not fade."""
        fades = all(term.kind != "polynomial" for term in self.terms)
        return max(np.max(term.size) for term in self.terms) if fades else None

    def overshoot(self, centre, other):
        signed = np.append(centre.weights, -other.weights)
        both = Distribution(np.vstack([centre.points, other.points]), signed).merged()
        gram = self.gram(both.points, both.points)
        rounding = 1e-14 * (np.abs(both.weights) @ np.sqrt(np.diag(gram))) ** 2
        return max(both.weights @ gram @ both.weights - rounding, 0) ** 0.5 / self.radius - 1

    def best(self, centre, pool, losses, cloud):
        """Candidates are the pool, the centre itself and the cloud, as embeddings less the centre's."""
        count = len(pool)
        norm = _squared_norm(self, centre)
        inner = np.append(self.gram(pool, centre.points) @ centre.weights, [norm, 0.0])
        gram = np.zeros((count + 2, count + 2))
        gram[:count, :count] = self.gram(pool, pool)
        gram[count] = gram[:, count] = inner
        gram[-1, -1] = gram[0, 0] / len(cloud.points) if cloud else 1.0
        lengths = np.sqrt(np.diag(gram) + norm)
        gram += norm - inner - inner[:, None]
        gains = np.append(losses(pool), centre.weights @ losses(centre.points))
        gains = np.append(gains, cloud.loss) if cloud else gains
        gram = gram[: len(gains), : len(gains)]
        lengths = lengths[: len(gains)]
        shares = _trade_off(gram, lengths, gains, self.radius)
        length = np.sqrt(max(shares @ gram @ shares, 0) + 1e-14 * (shares @ lengths) ** 2)
        shares *= min(self.radius / length, 1.0)
        shares[count] += max(1 - shares.sum(), 0)
        points = [pool, centre.points]
        weights = [shares[:count], shares[count] * centre.weights]
        if cloud:
            points.append(cloud.points)
            weights.append(np.full(len(cloud.points), shares[-1] / len(cloud.points)))
        weights = np.concatenate(weights)
        return Distribution(np.vstack(points)[weights > 0], weights[weights > 0])


@lru_cache(maxsize=1)
def _squared_norm(ball, centre):
    return centre.weights @ ball.gram(centre.points, centre.points) @ centre.weights


def _trade_off(gram, lengths, gains, radius):
    """Non-negative least squares trades distance against gain; the price is set so as to use up the radius."""
    factor, order, rank, _ = dpstrf(gram / np.outer(lengths, lengths), tol=1e-13)
    features = np.empty((rank, len(gram)))
    features[:, order - 1] = np.triu(factor[:rank])
    unit = lengths.min()
    regret = (gains.max() - gains) / (np.ptp(gains) or 1)
    target = np.append(np.zeros(rank + 1), 1.0)

    @lru_cache
    def shares(log_price):
        rows = np.vstack([features, np.exp(log_price) * regret * unit / lengths, unit / lengths])
        found = optimize.nnls(rows, target, maxiter=30 * len(gram))[0] / lengths
        return found / found.sum()

    def slack(log_price):
        found = shares(log_price)
        return np.log(max(found @ gram @ found / radius**2, 1e-6))

    low = high = 0.5 * np.log(radius / unit)
    while slack(high) < 0 and high < 8:
        low = high
        high = high + 1
    while slack(low) > 0 and low > -15:
        low, high = low - 1, low
    if slack(low) * slack(high) >= 0:
        return shares(high).copy()
    return shares(optimize.brentq(slack, low, high, xtol=3e-4)).copy()


@dataclass(frozen=True)
class Wasserstein:
    radius: float
    order: int

    def overshoot(self, centre, other):
        a = centre.merged()
        b = other.merged()
        if a.points.shape[1] == 1:  # Quantiles are paired from the far end, where tiny weights may lie.
            tails = [np.cumsum(side.weights[::-1]) for side in (a, b)]
            levels = np.unique(np.concatenate([[0], *tails]))
            ends = [
                side.points[::-1, 0][np.searchsorted(tail[:-1], levels[:-1], "right")]
                for side, tail in zip((a, b), tails, strict=True)
            ]
            widths = np.where(np.diff(levels) > 1e-14, np.diff(levels), 0)
            return (widths @ np.abs(ends[0] - ends[1]) ** self.order) ** (1 / self.order) / self.radius - 1
        n = len(a.points)
        m = len(b.points)
        sums = sparse.vstack([sparse.kron(sparse.eye(n), np.ones(m)), sparse.kron(np.ones(n), sparse.eye(m))])
        costs = (cdist(a.points, b.points) / self.radius) ** self.order
        plan = optimize.linprog(costs.ravel(), A_eq=sums, b_eq=1e3 * np.append(a.weights, b.weights))
        return max(plan.fun / 1e3, 0) ** (1 / self.order) - 1

    def best(self, centre, pool, losses, cloud):
        """At a price per distance each sample takes its best move. Two such plans are mixed to fit the budget."""
        targets = np.vstack([centre.points, pool])
        gains = losses(targets)
        costs = (cdist(centre.points, targets) / self.radius) ** self.order
        rows = np.arange(len(costs))
        unit = np.ptp(gains) or 1.0
        plans = {False: (rows, 0.0)}
        low = -60.0
        high = 20.0
        for _ in range(28):
            choice = (gains - unit * np.exp((low + high) / 2) * costs).argmax(axis=1)
            spent = centre.weights @ costs[rows, choice]
            plans[spent > 1] = choice, spent
            low, high = ((low + high) / 2, high) if spent > 1 else (low, (low + high) / 2)
        (near, cheap), (far, dear) = plans[False], plans.get(True, (rows, np.inf))
        near, far = (Distribution(targets[choice], centre.weights) for choice in (near, far))
        return near.mixed(far, (1 - cheap) / (dear - cheap))


def _aligned(centre, other):
    """The weights of both on the union of their points."""
    points = np.vstack([centre.points, other.points])
    index = np.unique(points, axis=0, return_inverse=True)[1].ravel()
    parts = zip(np.split(index, [len(centre.points)]), (centre, other), strict=True)
    return [np.bincount(part, side.weights, index.max() + 1) for part, side in parts]


@dataclass(frozen=True)
class KullbackLeibler:
    radius: float

    def overshoot(self, centre, other):
        return special.rel_entr(*_aligned(centre, other)[::-1]).sum() / self.radius - 1

    def best(self, centre, pool, losses, cloud):
        values = losses(centre.points)
        best = centre.weights
        low = -20.0
        high = 30.0
        values = (values - values.max()) / (np.ptp(values) or 1)
        for _ in range(40):
            weights = centre.weights * np.exp(np.exp((low + high) / 2) * values)
            weights /= weights.sum()
            if special.rel_entr(weights, centre.weights).sum() <= self.radius:
                best = weights
                low = (low + high) / 2
            else:
                high = (low + high) / 2
        return Distribution(centre.points, best)


@dataclass(frozen=True)
class TotalVariation:
    radius: float

    def overshoot(self, centre, other):
        return np.abs(np.subtract(*_aligned(centre, other))).sum() / 2 / self.radius - 1

    def best(self, centre, pool, losses, cloud):
        weights = centre.weights.copy()
        left = min(self.radius, 1.0)
        for index in np.argsort(losses(centre.points)):
            taken = min(weights[index], left)
            weights[index], left = weights[index] - taken, left - taken
        pool = np.vstack([centre.points, pool])
        points = np.vstack([centre.points, pool[losses(pool).argmax()]])
        return Distribution(points, np.append(weights, min(self.radius, 1.0) - left))


@dataclass(frozen=True)
class Moments:
    order: int

    def features(self, centre, points):
        offsets = centre.points - centre.points[0]
        mean = centre.weights @ offsets
        spread = np.sqrt(centre.weights @ (offsets - mean) ** 2)
        size = np.abs(centre.points[0])
        z = (points - centre.points[0] - mean) / np.where(spread > 0, spread, np.where(size > 0, size, 1))
        products = itertools.combinations_with_replacement(range(z.shape[1] + 1), self.order)
        return np.column_stack([np.ones(len(z)), z])[:, list(products)].prod(axis=2)

    def overshoot(self, centre, other):
        wanted, found = (side.weights @ self.features(centre, side.points) for side in (centre, other))
        return np.max(np.abs(found - wanted) / (1 + np.abs(wanted)))

    def best(self, centre, pool, losses, cloud):
        pool = np.vstack([centre.points, pool])
        features = self.features(centre, pool)
        gains = losses(pool)
        sizes = np.abs(features).max(axis=1)
        wanted = centre.weights @ features[: len(centre.points)]
        gains = gains / sizes
        plan = optimize.linprog(-gains / (np.ptp(gains) or 1), A_eq=features.T / sizes, b_eq=wanted)
        if plan.x is None:
            return centre
        found = Distribution(pool[plan.x > 0], (plan.x / sizes)[plan.x > 0])
        return found if self.overshoot(centre, found) < 1e-11 else centre
