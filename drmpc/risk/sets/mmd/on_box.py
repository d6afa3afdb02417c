"""The kernel moment problem on a box, which may be unbounded."""

import math
from typing import NamedTuple

import numpy as np

from drmpc._shared.types import Array
from drmpc.risk.kernels import _evaluate
from drmpc.risk.kernels.compression import coarse, compress_within, kernel_scales
from drmpc.risk.kernels.kernels import Kernel
from drmpc.risk.losses.losses import FunctionLoss, Loss
from drmpc.risk.losses.regions import Box
from drmpc.risk.losses.samples import Samples, shrink
from drmpc.risk.search.branch_and_bound import prove_excess
from drmpc.risk.search.exchange import RestrictedProgram, Round, exchange
from drmpc.risk.search.loss_maximum import Peak, directions
from drmpc.risk.sets.base import Witness
from drmpc.risk.sets.mmd.dual_function import ROUNDING, Expansion
from drmpc.risk.sets.mmd.on_points import MOST_ATOMS, Atoms, Ball

_CLOUD = 1000
_LEAST_RADIUS = 1e-5  # A smaller one is solved as this, and the answers are scaled back.
_MOST_PROVEN = 6  # In more dimensions branch and bound ends with nothing to show.


class Cloud(NamedTuple):
    """Real points that stand for the far atom: far from the samples, and from each other."""

    points: Array
    loss: float
    norm: float  # Of their mean embedding, squared


class KernelProgram(RestrictedProgram):
    def __init__(self, ball: Ball, loss: Loss, gap: float, far: tuple[float, float] = (-np.inf, 0.0)) -> None:
        self.ball, self.loss, self.gap, self.far = ball, loss, gap, far
        self.anchors, self.scales = ball.centre.points, kernel_scales(ball.kernel, ball.centre)
        self._kept = self.anchors[:: len(self.anchors) // MOST_ATOMS + 1]
        self._embedding = ball.embedding(self._kept)

    def solve(self, fresh: Array, previous: Round | None) -> Round:
        if previous is None or not len(previous.atoms.points):
            start = self.ball.seeds()
            held = self.anchors[start.chosen]
            start = Atoms(np.arange(len(held)), start.weights)
        else:
            held, weights = previous.atoms
            start = Atoms(np.arange(len(held)), weights + 1e-300, gain=1.0)
        added = np.concatenate([held, fresh])
        points = np.concatenate([added, self._kept])
        if self.far[0] > -np.inf:
            rest = max(1 - start.weights.sum(), 0.0) if start.gain else 0.0
            start = Atoms(
                np.append(start.chosen[: MOST_ATOMS - 1], len(points)),
                np.append(start.weights[: MOST_ATOMS - 1], rest),
                start.gain,
            )
        losses, embedding = self.loss(points), np.concatenate([self.ball.embedding(added), self._embedding])
        found = self.ball.solve(points, embedding, losses, start, self.gap, self.far)

        real = (found.chosen < len(points)) & (found.weights > 0)
        atoms, losses = Samples(points[found.chosen[real]], found.weights[real]), losses[found.chosen[real]]
        far_value = found.weights[found.chosen == len(points)].sum() * max(self.far[0], -1e300)
        value = float(atoms.weights @ losses + far_value)
        dual = self.ball.dual(atoms, found.gain, self.scales)
        return Round(atoms, dual, value - float(atoms.weights @ dual(atoms.points)), value)


def solve_continuous(
    kernel: Kernel, samples: Samples, loss: Loss, support: Box, peak: Peak, radius: float, slack: float
) -> tuple[Witness, float, Samples]:
    """A witness, its bound, and a distribution in the ball. With `slack` the distribution is just the samples."""
    table, witness, distribution = kernel.table(samples.dimension), Witness.constant(peak.upper), samples
    prove = table is not None and loss.provable and samples.dimension <= _MOST_PROVEN and peak.upper < np.inf
    upper, lower = peak.upper, float(samples.weights @ loss(samples.points))
    if upper <= lower or (slack and not prove):
        return witness, upper, distribution

    gap, most = _effort(table, samples.dimension, bool(slack))
    fine, error = compress_within(kernel, samples, 1e-3 * (radius + slack))
    centre = coarse(fine, kernel_scales(kernel, samples), most)
    centre = Samples(support.clip(centre.points), centre.weights)
    norm = float(centre.weights @ kernel.expand(centre.points, *centre))
    spare = 0.999 if len(centre.points) < len(fine.points) else 1.0
    inner = max(spare * (radius + slack - error), 0.5 * radius, _LEAST_RADIUS * math.sqrt(norm))
    ball = Ball(kernel, centre, inner, norm)
    if table is not None and not table[:, _evaluate.RATE].any() and samples.dimension == 1:
        gap *= np.clip(inner / math.sqrt(norm) / 0.015, 0.1, 1.0)  # A small risk needs a small gap.
    tolerance = gap * (peak.value - loss(centre.points).min())

    # The far atom stands in for the many atoms that a large support needs. On a bounded one they can do better.
    cloud = _far_cloud(kernel, centre, loss, support, peak)
    for far in [cloud] if cloud is None or not support.bounded else [cloud, None]:
        program = KernelProgram(ball, loss, 0.03 * gap, (-np.inf if far is None else far.loss, 0.0))
        answer = exchange(program, loss, support, tolerance, peak.point[None], prove)
        assert answer is not None
        last, dual, offset = answer
        if isinstance(dual, Expansion) and offset < np.inf:
            proven = _witness(dual, offset, support, radius)
            on_cells = error <= 0.01 * radius and len(samples.points) > 20 * len(fine.points)
            bound = proven.bound(fine) + error * dual.norm if on_cells else proven.bound(samples)
            if bound < upper:
                witness, upper = proven, bound
        if slack:
            break
        found = _realise(program, last, far)
        found = shrink(samples, found, distance(kernel, found, fine) + error, radius)
        if (value := float(found.weights @ loss(found.points))) > lower:
            distribution, lower = found, value
        if upper - lower <= 10 * tolerance or not prove:
            break
    return witness, upper, distribution


def _effort(table: Array | None, dimension: int, for_fresh_samples: bool) -> tuple[float, int]:
    """The gap to aim for, as a share of the loss's range, and the number of points that shape the dual."""
    gap, most = {1: (2e-5, 600), 2: (6e-4, 1500), 3: (4e-3, 2500)}.get(dimension, (5e-3, 10_000))
    if for_fresh_samples:
        gap, most = max(gap, 3e-4), most // 5
    if table is not None and (table[:, _evaluate.RATE] > table[:, _evaluate.LINEAR]).any():
        # Under a kernel with a cusp every sample stays an atom, and the rest of the worst case is a density.
        gap, most = max(gap, 2e-3 if for_fresh_samples else 5e-4), min(most // 2, 600)
    return gap, most


def distance(kernel: Kernel, a: Samples, b: Samples, *, rounded_up: bool = True) -> float:
    """The MMD between two distributions."""
    both = Samples(np.concatenate([a.points, b.points]), np.concatenate([a.weights, -b.weights])).merged()
    difference = Expansion(kernel, *both, a.scales)
    return difference.norm if rounded_up else math.sqrt(difference.squared_norm)


def _witness(dual: Expansion, offset: float, support: Box, radius: float) -> Witness:
    def ceiling() -> float:
        highest = dual(dual.centres).max()
        zero = FunctionLoss(lambda points: 0 * points[:, 0])
        return offset + min(prove_excess(zero, dual.negated(), support, 0.1, highest)[0], dual.highest)

    return Witness(lambda points: offset + dual(points), radius * dual.norm, ceiling)


def _realise(program: KernelProgram, last: Round, cloud: Cloud | None) -> Samples:
    """The worst distribution with real points in place of the far atom, which take up some of the radius."""
    if cloud is None or last.atoms.weights.sum() > 1 - 1e-12:
        return Samples(last.atoms.points, last.atoms.weights / last.atoms.weights.sum())
    program.far = (cloud.loss, cloud.norm)
    atoms = program.solve(last.atoms.points[:0], last).atoms
    kept = atoms.weights.sum()
    return Samples(atoms.points, atoms.weights / kept).mixed(Samples.even(cloud.points), max(1 - kept, 0.0))


def _far_cloud(kernel: Kernel, centre: Samples, loss: Loss, support: Box, peak: Peak) -> Cloud | None:
    table = kernel.table(centre.dimension)
    if table is None:
        return None
    clearance, spacing = _evaluate.reach(table, 1e-9), _evaluate.reach(table, 1e-3)
    near = Box(centre.points.min(axis=0) - clearance, centre.points.max(axis=0) + clearance)
    extent = float(np.linalg.norm((near.upper - near.lower) / spacing))
    steps = np.append(np.arange(_CLOUD), min(extent, 1e12) + _CLOUD + np.arange(_CLOUD))[:, None] * spacing
    rays = directions(centre.dimension)
    options = [
        origin + steps * ray for origin in (peak.point, centre.mean) for ray in rays[:: len(rays) // 24 + 1]
    ]
    if support.bounded:
        options.append(
            np.random.default_rng(0).uniform(support.lower, support.upper, (4 * _CLOUD, centre.dimension))
        )

    floor, best = peak.value - 1e-3 * (peak.value - loss(centre.points).min()), centre.points[:0]
    for option in options:
        points = option[support.contains(option) & ~near.contains(option)]
        points = points[loss(points) >= floor][:_CLOUD]
        best = max(best, points, key=len)
        if len(best) == _CLOUD:
            break
    if len(best) < 20:
        return None
    spread = Samples.even(best)
    return Cloud(
        best, float(loss(best).mean()), float(spread.weights @ kernel.expand(best, *spread)) + ROUNDING
    )
