"""The kernel moment problem on a box, which may be unbounded.

    maximise  E_P loss    subject to   ‖μ_P − μ̂‖ ≤ ε,   P on the box

The exchange method solves it around a coarse copy of the samples. That gives a function f of the RKHS, and a
proven c with loss ≤ c + f on the box. Whatever f was shaped on, every P in the ball then has

    E_P loss  ≤  c + ⟨f, μ̂⟩ + ε ‖f‖,

which is evaluated on the samples themselves. The lower bound is the mean under the atoms that were found,
mixed with the samples until their MMD is proven to be at most ε.
"""

import math
from typing import NamedTuple

import numpy as np

from drmpc._shared.types import Array
from drmpc.risk.kernels import _evaluate
from drmpc.risk.kernels.compression import coarse, compress_within, kernel_scales
from drmpc.risk.kernels.kernels import Kernel
from drmpc.risk.losses.losses import NO_LOSS, Loss
from drmpc.risk.losses.regions import Box
from drmpc.risk.losses.samples import HUGE, TINY, Samples, difference, shrink, thinned
from drmpc.risk.search.branch_and_bound import prove_excess
from drmpc.risk.search.consistency import checked_upper
from drmpc.risk.search.exchange import RestrictedProgram, Round, exchange
from drmpc.risk.search.loss_maximum import Peak
from drmpc.risk.sets.mmd.dual_function import Expansion
from drmpc.risk.sets.mmd.far_cloud import Cloud, far_cloud
from drmpc.risk.sets.mmd.finite_program import MOST_ATOMS, NO_FAR_ATOM, Atoms, Ball, FarAtom, FiniteProgram
from drmpc.risk.sets.witness import Witness


class _Effort(NamedTuple):
    gap: float  # To aim for, as a share of the loss's range
    points: int  # That shape the dual function


_EFFORT_BY_DIMENSION = {1: _Effort(2e-5, 600), 2: _Effort(6e-4, 1500), 3: _Effort(4e-3, 2500)}
_EFFORT_IN_MORE = _Effort(5e-3, 10_000)
# A witness that is tested on fresh samples need not be finer than their sampling error.
_FRESH_GAP = 3e-4
_FRESH_THINNING = 5
# Under a kernel with a cusp every sample stays an atom, and the rest of the worst case is a density.
_CUSP_EFFORT = _Effort(5e-4, 600)
_CUSP_FRESH_GAP = 2e-3
# A small risk needs a small gap. On the line it shrinks with a radius under this share of ‖μ̂‖, down to a tenth.
_SMALL_RADIUS = 0.015
_LEAST_GAP_FACTOR = 0.1

_MOST_PROVEN = 6  # In more dimensions branch and bound ends with nothing to show.
_SOLVER_SHARE = 0.03  # Of the gap, left to the finite solver
# And where only the attained value is of use, which errs by far less than the dual function
_UNPROVEN_SHARE = 1.0
_RETRY_GAPS = 10  # A bracket of more gaps than this is tried again without the far atom.
_CEILING_TOLERANCE = 0.1  # A witness's ceiling only limits a bet, so a rough one will do.
_NO_MASS = 1e-12  # The far atom's weight is round-off under this.

# Shares of the radius
_COMPRESSION_ERROR = 1e-3  # What merging close samples may cost
_CHEAP_ERROR = 0.01  # Up to this cost the bound is evaluated on the merged samples,
_WORTHWHILE = 20  # if they are so many times fewer.
_COARSE_ROOM = 0.999  # The rest is left for the distance of the coarse centre from the samples.
_LEAST_ROOM = 0.5
_LEAST_RADIUS = 1e-5  # As a share of ‖μ̂‖. A smaller one is solved as this, and the answers are scaled back.


class KernelProgram(RestrictedProgram):
    """The program on the last atoms, some fresh points, the centre's points and the far atom, in that order."""

    def __init__(self, ball: Ball, loss: Loss, gap: float, far: FarAtom = NO_FAR_ATOM) -> None:
        self.ball = ball
        self.loss = loss
        self.gap = gap
        self.far = far
        self.anchors = ball.centre.points
        self.scales = kernel_scales(ball.kernel, ball.centre)
        self._kept = thinned(self.anchors, MOST_ATOMS)
        self._embedding = ball.embedding(self._kept)

    def solve(self, fresh: Array, previous: Round | None) -> Round:
        held, start = self._start(previous)
        added = np.concatenate([held, fresh])
        points = np.concatenate([added, self._kept])
        far_index = len(points)
        if self.far.loss > -np.inf:
            start = _with_far_atom(start, far_index)
        losses = self.loss(points)
        embedding = np.concatenate([self.ball.embedding(added), self._embedding])
        found = FiniteProgram(self.ball, points, embedding, start, self.far).solve(losses, self.gap)

        is_far = found.chosen == far_index
        real = ~is_far & (found.weights > 0)
        atoms = Samples(points[found.chosen[real]], found.weights[real])
        far_value = found.weights[is_far].sum() * max(self.far.loss, -HUGE)
        value = float(atoms.weights @ losses[found.chosen[real]] + far_value)
        dual = self.ball.dual(atoms, found.gain, self.scales)
        level = value - float(atoms.weights @ dual(atoms.points))  # f is 0 at the far atom.
        return Round(atoms, dual, level, value)

    def _start(self, previous: Round | None) -> tuple[Array, Atoms]:
        """The points to start from, and their weights."""
        if previous is None or not len(previous.atoms.points):
            seeds = self.ball.seeds()
            return self.anchors[seeds.chosen], seeds.renumbered()
        held, weights = previous.atoms
        return held, Atoms(np.arange(len(held)), weights + TINY, gain=1.0)

    def without_far_atom(self, last: Round, cloud: Cloud | None) -> Samples:
        """The worst distribution with the cloud in place of the far atom, which takes up some of the radius."""
        points, weights = last.atoms
        if cloud is None or weights.sum() > 1 - _NO_MASS:
            return Samples(points, weights / weights.sum())
        with_cloud = KernelProgram(self.ball, self.loss, self.gap, FarAtom(cloud.loss, cloud.norm))
        points, weights = with_cloud.solve(points[:0], last).atoms
        kept = weights.sum()
        return Samples(points, weights / kept).mixed(Samples.even(cloud.points), max(1 - kept, 0.0))


def _with_far_atom(start: Atoms, index: int) -> Atoms:
    """In a warm start the far atom gets the weight that the others lack."""
    rest = max(1 - start.weights.sum(), 0.0) if start.gain else 0.0
    chosen = np.append(start.chosen[: MOST_ATOMS - 1], index)
    weights = np.append(start.weights[: MOST_ATOMS - 1], rest)
    return Atoms(chosen, weights, start.gain)


def solve_continuous(
    kernel: Kernel, samples: Samples, loss: Loss, support: Box, peak: Peak, radius: float, slack: float
) -> tuple[Witness, float, Samples]:
    """A witness, its bound, and a distribution in the ball. With `slack` the distribution is just the samples."""
    table = kernel.table(samples.dimension)
    prove = table is not None and loss.provable and samples.dimension <= _MOST_PROVEN and peak.upper < np.inf
    witness = Witness.constant(peak.upper)
    upper = peak.upper
    distribution = samples
    at_samples = loss(samples.points)
    lower = float(samples.weights @ at_samples)
    scale = max(abs(peak.value), np.abs(at_samples).max())
    if upper <= lower or (slack and not prove):
        return witness, checked_upper(upper, lower, scale=scale), distribution

    gap, most_points = _effort(table, samples.dimension, for_fresh_samples=bool(slack))
    fine, error = compress_within(kernel, samples, _COMPRESSION_ERROR * (radius + slack))
    centre = coarse(fine, kernel_scales(kernel, samples), most_points)
    room = _COARSE_ROOM if len(centre.points) < len(fine.points) else 1.0
    ball = _ball_on(support, kernel, centre, max(room * (radius + slack - error), _LEAST_ROOM * radius))
    if table is not None and _evaluate.is_gaussian(table) and samples.dimension == 1:
        gap *= np.clip(ball.radius / math.sqrt(ball.norm) / _SMALL_RADIUS, _LEAST_GAP_FACTOR, 1.0)
    tolerance = gap * (peak.value - loss(ball.centre.points).min())
    bound_on_fine = error <= _CHEAP_ERROR * radius and len(samples.points) > _WORTHWHILE * len(fine.points)

    solver_gap = gap * (_UNPROVEN_SHARE if samples.dimension > _MOST_PROVEN else _SOLVER_SHARE)

    # The far atom stands in for the many atoms that a large support needs. On a bounded one they can do better.
    clouds = [far_cloud(kernel, ball.centre, loss, support, peak)]
    if clouds[0] is not None and support.bounded:
        clouds.append(None)
    for cloud in clouds:
        far = NO_FAR_ATOM if cloud is None else FarAtom(cloud.loss)
        program = KernelProgram(ball, loss, solver_gap, far)
        answer = exchange(program, loss, support, tolerance, peak.point[None], prove)
        assert answer is not None  # This program's solver always answers.
        if isinstance(answer.dual, Expansion) and answer.offset < np.inf:
            proven = _witness(answer.dual, answer.offset, support, radius)
            # The mean of f differs between the samples and their merged form by at most error · ‖f‖.
            bound = proven.bound(fine) + error * answer.dual.norm if bound_on_fine else proven.bound(samples)
            if bound < upper:
                witness = proven
                upper = bound
        if slack:
            break
        found = program.without_far_atom(answer.last, cloud)
        found = shrink(samples, found, distance(kernel, found, fine) + error, radius)
        value = float(found.weights @ loss(found.points))
        if value > lower:
            distribution = found
            lower = value
        if upper - lower <= _RETRY_GAPS * tolerance or not prove:
            break
    return witness, checked_upper(upper, lower, scale=scale), distribution


def _effort(table: Array | None, dimension: int, *, for_fresh_samples: bool) -> _Effort:
    gap, points = _EFFORT_BY_DIMENSION.get(dimension, _EFFORT_IN_MORE)
    if for_fresh_samples:
        gap = max(gap, _FRESH_GAP)
        points //= _FRESH_THINNING
    if table is not None and _evaluate.has_cusp(table):
        gap = max(gap, _CUSP_FRESH_GAP if for_fresh_samples else _CUSP_EFFORT.gap)
        points = min(points // 2, _CUSP_EFFORT.points)
    return _Effort(gap, points)


def _ball_on(support: Box, kernel: Kernel, centre: Samples, radius: float) -> Ball:
    """The ball that shapes the dual function."""
    # A centroid can be rounded off the support.
    centre = Samples(support.clip(centre.points), centre.weights)
    norm = float(centre.weights @ kernel.expand(centre.points, *centre))
    return Ball(kernel, centre, max(radius, _LEAST_RADIUS * math.sqrt(norm)), norm)


def distance(kernel: Kernel, a: Samples, b: Samples, *, rounded_up: bool = True) -> float:
    """The MMD between two distributions."""
    embedding = Expansion(kernel, *difference(a, b), a.scales)
    return embedding.norm if rounded_up else math.sqrt(embedding.squared_norm)


def _witness(dual: Expansion, offset: float, support: Box, radius: float) -> Witness:
    def ceiling() -> float:
        attained = dual(dual.centres).max()
        proven, _ = prove_excess(NO_LOSS, dual.negated(), support, _CEILING_TOLERANCE, attained)
        return offset + min(proven, dual.highest)

    return Witness(lambda points: offset + dual(points), radius * dual.norm, ceiling)
