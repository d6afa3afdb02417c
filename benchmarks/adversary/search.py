"""Looks for the points on which a distribution of the set does the most harm."""

import numpy as np
from scipy.spatial.distance import cdist

from benchmarks.adversary.sets import Cloud, Mmd, Wasserstein

_CLOUD = 1000
_STRIDES = (0.25, 0.05)  # Of the local search in each round, in the case's unit


class Search:
    """Maximises a mean loss over `ball` around the case's source. With `jumps` the loss is 0 or 1."""

    def __init__(self, case, ball, loss, jumps, rng):
        self.case = case
        self.ball = ball
        self.loss = loss
        self.jumps = jumps
        self.rng = rng
        self.centre = case.source
        self.dimension = case.source.points.shape[1]
        self.size = 90 if isinstance(ball, Mmd) else 300  # Fresh points in a pool
        self.cloud = self._cloud()

    def run(self, rounds=2):
        """A first pool, then `rounds` pools around the best distribution so far."""
        if self.case.extra is not None:
            return self.ball.best(self.centre, self.case.extra, self.loss, None)
        survey = scatter(self.case, 1500, self.rng)
        values = self.loss(survey)
        self.peaks = survey[np.argsort(-values, kind="stable")[: np.count_nonzero(values > values.min())]]
        found = self._best([survey[: self.size], self.peaks[:8]])
        for stride in _STRIDES[:rounds]:
            found = self.improve(found, stride)
        return found

    def improve(self, found, stride, hints=None):
        if self.case.extra is not None:
            return found
        atoms = self._atoms(found if hints is None else found.mixed(hints, 0.5))
        origins = np.vstack([atoms, self.peaks[:3]])
        origins = origins[self.rng.integers(len(origins), size=self.size)]
        steps = self.rng.normal(size=origins.shape) * self.rng.lognormal(0, 1, (self.size, 1))
        better = self._best([atoms, origins + stride * self.case.unit * steps])
        return max(found, better, key=lambda some: some.weights @ self.loss(some.points))

    def _atoms(self, found):
        points = found.merged().points
        if self.cloud:
            points = points[np.abs(points - self.centre.points[0]).max(axis=1) < self._far / 10]
        return self._some(points, self.size)

    def _some(self, points, most):
        return points if len(points) <= most else points[self.rng.choice(len(points), most, replace=False)]

    def _best(self, parts):
        pool = np.clip(
            np.vstack([self._some(self.centre.points, 45), *parts]), self.case.lower, self.case.upper
        )
        if self.jumps:
            pool = np.vstack([pool, self._edges(pool)])
        return self.ball.best(self.centre, np.unique(pool, axis=0), self.loss, self.cloud)

    def _edges(self, pool):
        """Points just past the limit, between safe points and their nearest unsafe ones."""
        unsafe = self.loss(pool) > 0
        inner = pool[~unsafe]
        outer = np.vstack([pool[unsafe], self.peaks[self.loss(self.peaks) > 0]])
        if not len(inner) or not len(outer):
            return pool[:0]
        inner = inner if isinstance(self.ball, Wasserstein) else self._some(inner, 10 * self.dimension)
        outer = outer[cdist(inner, outer).argmin(axis=1)]
        for _ in range(32):
            middle = (inner + outer) / 2
            crossed = (self.loss(middle) > 0)[:, None]
            inner = np.where(crossed, inner, middle)
            outer = np.where(crossed, middle, outer)
        return outer

    def _cloud(self):
        if not isinstance(self.ball, Mmd) or self.ball.width is None or self.case.extra is not None:
            return None
        spacing = 1e3 * max(self.ball.width, self.case.unit)
        self._far = 1e3 * spacing
        axes = np.vstack([np.eye(self.dimension), self.rng.normal(size=(4, self.dimension))])
        lengths = self._far + spacing * np.arange(_CLOUD)[:, None]
        clouds = []
        for ray in np.vstack([axes, -axes]):
            points = self.centre.points[0] + lengths * ray / np.linalg.norm(ray)
            if ((points >= self.case.lower) & (points <= self.case.upper)).all():
                clouds.append(Cloud(points, self.loss(points).mean()))
        return max(clouds, key=lambda cloud: cloud.loss, default=None)


def scatter(case, count, rng):
    """Points of the support: near the samples, far from them, and on its faces and corners."""
    points = case.source.points
    origins = points[rng.integers(len(points), size=count)]
    lengths = np.where(
        rng.random(count) < 0.9, rng.uniform(0.2, 3, count), 10 ** rng.uniform(0.5, 2.5, count)
    )
    moved = origins + case.unit * lengths[:, None] * rng.normal(size=origins.shape)
    return np.clip(moved, case.lower, case.upper)


def grid(case, rng):
    """A dense set of points of the support, for checking a dual function."""
    if case.extra is not None:
        return case.extra
    points = case.source.points
    dimension = case.source.points.shape[1]
    low = np.maximum(np.median(points, axis=0) - 15 * case.unit, case.lower)
    high = np.minimum(np.median(points, axis=0) + 15 * case.unit, case.upper)
    axes = np.linspace(low, high, int(8000 ** (1 / dimension))).T
    mesh = np.stack(np.meshgrid(*axes), axis=-1).reshape(-1, dimension)
    return np.vstack([mesh, scatter(case, 2000, rng)])
