"""The kernel moment problem on a finite support, for any kernel, with a checked duality gap."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from drmpc._shared.types import Array, Indices
from drmpc.risk.kernels import _evaluate
from drmpc.risk.kernels.kernels import Kernel
from drmpc.risk.losses.samples import Samples, shrink
from drmpc.risk.search.conic import pivoted_factor, solve_conic
from drmpc.risk.sets.base import Witness
from drmpc.risk.sets.mmd import _active_set
from drmpc.risk.sets.mmd.dual_function import ROUNDING, Expansion

MOST_ATOMS = 2500
MOST_PAIRS = 2e11  # Samples × support points
_WORKING_SET = 3000
_GAP = 3e-8  # What the solver aims for, as a share of the loss's range
_ACCEPTED_GAP = 3e-6  # Above it the conic program takes over.


class Atoms(NamedTuple):
    """Weights on some candidates, and the factor 1/t that turns their embedding less μ̂ into the dual function."""

    chosen: Indices
    weights: Array
    gain: float = 0.0


@dataclass(frozen=True)
class Ball:
    """An MMD ball around weighted points, with the squared norm of their embedding."""

    kernel: Kernel
    centre: Samples
    radius: float
    norm: float

    def embedding(self, points: Array) -> Array:
        return self.kernel.expand(points, *self.centre)

    def seeds(self) -> Atoms:
        """A cold start, for candidates that begin with the centre's points."""
        count = len(self.centre.points)
        wanted = min(
            max(8, 3 * self.kernel.diagonal(self.centre.points[:1])[0] / self.norm), count, MOST_ATOMS - 1
        )
        chosen = np.linspace(0, count - 1, int(wanted)).astype(np.int64)
        return Atoms(chosen, self.centre.weights[chosen])

    def solve(
        self,
        points: Array,
        embedding: Array,
        losses: Array,
        start: Atoms,
        gap: float,
        far: tuple[float, float] = (-np.inf, 0.0),
    ) -> Atoms:
        """The best weights on a few thousand `points`. `far` is the far atom's loss and squared norm."""
        count, table = len(points), self.kernel.table(points.shape[1])
        least = losses.min()
        span = max(losses.max(), far[0]) - least or 1.0
        if table is None:
            rows, starts = np.ravel(self.kernel.matrix(points, points)), np.arange(count) * count
            table = np.empty((0, _evaluate.AXES))
        else:
            rows, starts = np.empty(count * count), np.full(count, -1)
        candidates = _active_set.Candidates(
            rows, starts, table, _evaluate.by_axis(points), np.append(embedding, 0.0),
            (np.append(losses, far[0]) - least) / span, self.norm, far[1],
        )  # fmt: skip
        capacity, seeds = min(count + 2, MOST_ATOMS), len(start.chosen)
        chosen, weights = np.empty(capacity, np.int64), np.empty(capacity)
        chosen[:seeds], weights[:seeds] = start.chosen, start.weights
        # Under this radius the distance is lost in rounding. The caller's check then shrinks the answer.
        radius = math.sqrt(max(self.radius**2 * (1 - 1e-9) - 50 * ROUNDING * self.norm, 1e-12 * self.norm))
        size, step = _active_set.solve(
            candidates, radius, gap, chosen, weights, seeds, 0.0 if start.gain else 0.02
        )
        weights = weights[:size] / weights[:size].sum()
        return Atoms(chosen[:size], weights, span / (step or radius))

    def dual(self, atoms: Samples, gain: float, scales: Array) -> Expansion:
        """f = gain · (embedding of `atoms` − embedding of the centre)."""
        signed = np.concatenate([atoms.weights, -self.centre.weights])
        centres, net = Samples(np.concatenate([atoms.points, self.centre.points]), signed).merged()
        return Expansion(self.kernel, centres, gain * net, scales)


class _Checked(NamedTuple):
    upper: float
    lower: float
    distribution: Samples
    excess: Array  # loss − f at every point
    atoms: Atoms
    norm: float


def solve_finite(
    kernel: Kernel, samples: Samples, points: Array, losses: Array, radius: float, slack: float
) -> tuple[float, Samples, Witness]:
    """The program on `points`, which begin with the samples: its bound, distribution and witness."""
    count = len(samples.points)
    if count * len(points) > MOST_PAIRS:
        raise ValueError(
            f"a finite support is limited to {MOST_PAIRS:.0e} pairs of a sample and a point, got {count:,} "
            f"samples and {len(points):,} points; give a dr.Box as support"
        )
    span = np.ptp(losses)
    if span == 0:
        return float(losses[0]), samples, Witness.constant(losses[0])
    embedding = kernel.expand(points, *samples)
    ball = Ball(kernel, samples, radius + slack, float(samples.weights @ embedding[:count]))

    def check(atoms: Atoms) -> _Checked:
        found = Samples(points[atoms.chosen], atoms.weights)
        shift = kernel.expand(points, *found) - embedding
        size = sum(float(part.weights @ np.sqrt(kernel.diagonal(part.points))) for part in (found, samples))
        mean = float(samples.weights @ shift[:count])
        distance = math.sqrt(max(float(atoms.weights @ shift[atoms.chosen]) - mean, 0) + ROUNDING * size**2)
        excess = losses - atoms.gain * (shift - ROUNDING * size**2)
        upper = excess.max() + atoms.gain * (mean + ball.radius * distance)
        share = min(ball.radius / distance, 1.0)
        lower = share * atoms.weights @ losses[atoms.chosen] + (1 - share) * samples.weights @ losses[:count]
        found = shrink(samples, found, distance, ball.radius)
        return _Checked(min(upper, losses.max()), float(lower), found, excess, atoms, atoms.gain * distance)

    rng, atoms = np.random.default_rng(0), ball.seeds()
    working = np.arange(len(points))
    if len(points) > _WORKING_SET:
        working = _next_working_set(atoms.chosen, rng.permutation(len(points)), rng)
        atoms = atoms._replace(chosen=np.arange(len(atoms.chosen)))
    for _ in range(200):
        atoms = ball.solve(points[working], embedding[working], losses[working], atoms, _GAP)
        best = check(atoms._replace(chosen=working[atoms.chosen]))
        violated = np.flatnonzero(best.excess > best.excess[working].max() + _GAP * span)
        if not len(violated) or len(atoms.chosen) == MOST_ATOMS:
            break
        working = _next_working_set(best.atoms.chosen, violated[np.argsort(-best.excess[violated])], rng)
        atoms = atoms._replace(chosen=np.arange(len(atoms.chosen)))

    primal = best
    if best.upper - best.lower > _ACCEPTED_GAP * span and len(points) <= _WORKING_SET:
        for other in map(check, _conic_answers(ball, points, losses)):
            primal, best = max(primal, other, key=lambda c: c.lower), min(best, other, key=lambda c: c.upper)
    return best.upper, primal.distribution, _witness(ball, points, losses, best, radius)


def _next_working_set(kept: Indices, ranked: Indices, rng: np.random.Generator) -> Indices:
    """The atoms, then the best of the `ranked` points and, since those cluster, a draw from the rest."""
    ranked = ranked[~np.isin(ranked, kept)]
    return np.concatenate([kept, ranked[:500], rng.permutation(ranked[500:])[:1000]])


def _conic_answers(ball: Ball, points: Array, losses: Array) -> list[Atoms]:
    kernel, centre = ball.kernel, ball.centre
    tolerance = 1e-14 * ball.norm
    features = pivoted_factor(
        lambda j: kernel.matrix(points[j : j + 1], points)[0], kernel.diagonal(points), tolerance, len(points)
    )
    unit, least, span = math.sqrt(ball.norm), losses.min(), np.ptp(losses)
    features, radius = features / unit, max(ball.radius / unit, 1e-6)
    answer = solve_conic(
        features, (losses - least) / span, centre.weights @ features[: len(centre.weights)], radius
    )
    if answer is None:
        return []
    weights, multipliers = answer
    chosen = np.flatnonzero(weights > 0)
    return [Atoms(chosen, weights[chosen], span * float(np.linalg.norm(multipliers)) / (radius * ball.norm))]


def _witness(ball: Ball, points: Array, losses: Array, best: _Checked, radius: float) -> Witness:
    if best.upper >= losses.max():
        return Witness.constant(losses.max())
    atoms, offset = best.atoms, best.excess.max()

    def function(where: Array) -> Array:
        shift = ball.kernel.expand(where, points[atoms.chosen], atoms.weights) - ball.embedding(where)
        return offset + atoms.gain * shift

    return Witness(function, radius * best.norm, lambda: float(function(points).max()))
