"""Moment problems on a continuous support: solve on some points, add those where the dual fails, then prove."""

from abc import ABC, abstractmethod
from typing import NamedTuple

import numpy as np

from drmpc._shared.types import Array
from drmpc.risk.losses.losses import Loss
from drmpc.risk.losses.regions import Box
from drmpc.risk.losses.samples import Samples
from drmpc.risk.search.branch_and_bound import Dual, prove_excess

_MOST_ROUNDS = 60
_MOST_PROOFS = 4
_MOST_SPREAD = 600  # Atoms besides the anchors. More cost much and add little.
_STRIDES = (0.6, 0.2, 0.06, 0.02)  # Of the local search, in the dual's length scales


class Round(NamedTuple):
    atoms: Samples  # Its weights add up to less than 1 when the far atom holds the rest.
    dual: Dual
    level: float  # loss − f at the atoms
    value: float


class RestrictedProgram(ABC):
    """A moment problem that can be solved on any finite set of points."""

    anchors: Array  # Points that keep the program feasible
    scales: Array

    @abstractmethod
    def solve(self, fresh: Array, previous: Round | None) -> Round | None:
        """The optimum on the anchors, the previous atoms and the `fresh` points; None if the solver fails."""


def exchange(
    program: RestrictedProgram, loss: Loss, support: Box, tolerance: float, hints: Array, prove: bool
) -> tuple[Round, Dual, float] | None:
    """The best round found, a dual function f, and a proven bound on loss − f (infinite without `prove`)."""
    rng = np.random.default_rng(0)
    current = program.solve(_scatter(program, loss, support, hints, rng), None)
    if current is None:
        return None
    best, least_gap, leads = (current.dual, np.inf), np.inf, hints
    for _ in range(_MOST_PROOFS):
        tolerance = max(tolerance, 10 * current.dual.rounding)
        current, attained = _search(program, current, loss, support, tolerance, leads, rng)
        if not prove:
            break
        offset, leads = prove_excess(loss, current.dual, support, 0.6 * tolerance, attained)
        if offset - current.level <= least_gap:
            best, least_gap = (current.dual, offset), offset - current.level
        missed = (loss(leads) - current.dual(leads)).max(initial=-np.inf)
        if least_gap <= 1.5 * tolerance or missed <= max(attained, current.level + 0.5 * tolerance):
            break
    return current, *best


def _search(
    program: RestrictedProgram,
    current: Round,
    loss: Loss,
    support: Box,
    tolerance: float,
    pool: Array,
    rng: np.random.Generator,
) -> tuple[Round, float]:
    """Exchange points until none is found to violate the dual. Also returns the largest loss − f seen."""
    calm, values = 0, [current.value]
    for turn in range(_MOST_ROUNDS + 1):
        points = _neighbours(current, loss, support, rng)
        if turn % 3 == 0 or calm:
            points = np.concatenate([points, _scatter(program, loss, support, current.atoms.points, rng)])
        points = np.concatenate([pool, points])
        excess = loss(points) - current.dual(points) - current.level
        attained = current.level + max(excess.max(), 0.0)
        calm = calm + 1 if excess.max() <= 0.3 * tolerance else 0
        # In many dimensions the search never runs dry, and only the attained value is of use.
        patience, progress = (8, 0.002) if len(program.scales) <= 3 else (3, 0.1)
        stalled = len(values) > patience and values[-1] - values[-1 - patience] < progress * tolerance
        stalled |= len(current.atoms.points) > len(program.anchors) + _MOST_SPREAD
        if calm == 2 or stalled or turn == _MOST_ROUNDS:
            break
        ranked = np.argsort(-excess)
        pool = points[ranked[:200]]
        if calm:
            continue
        violated = ranked[: max(np.count_nonzero(excess > 0), 200)]
        fresh = np.append(violated[:300], rng.permutation(violated[300:])[:900])
        following = program.solve(points[fresh], current)
        if following is None:
            break
        current = following
        values.append(current.value)
    return current, attained


def _with_edges(points: Array, loss: Loss, support: Box) -> Array:
    points = support.clip(points)
    return np.concatenate([points, loss.attract(points, support)])


def _neighbours(current: Round, loss: Loss, support: Box, rng: np.random.Generator) -> Array:
    """Steps of several lengths from each atom: down the dual function, and at random."""
    atoms, scales = current.atoms.points, current.dual.scales
    if not len(atoms):
        return atoms
    moves = [rng.normal(size=atoms.shape) for _ in range(1 + (len(atoms) < 100))]
    descent = current.dual.descent(atoms) * scales
    moves += [-moves[0], descent]
    units = np.stack([move / (np.linalg.norm(move, axis=1, keepdims=True) + 1e-300) for move in moves])
    lengths = np.multiply.outer(_STRIDES, rng.uniform(0.4, 1.4, size=units.shape[:2]))
    return _with_edges((atoms + lengths[..., None] * units * scales).reshape(-1, len(scales)), loss, support)


def _scatter(
    program: RestrictedProgram, loss: Loss, support: Box, hints: Array, rng: np.random.Generator
) -> Array:
    """Points around the anchors and hints, near and far, and out to the ends of the support."""
    dimension = len(program.scales)
    count = 100 * min(dimension, 4)
    origins = np.concatenate(
        [program.anchors[rng.integers(len(program.anchors), size=2 * count)], hints[:count]]
    )
    lengths = np.exp(rng.uniform(-1, 1.5, size=(len(origins), 1))) / np.sqrt(min(dimension, 3))
    points = [hints[:count], origins + lengths * program.scales * rng.normal(size=origins.shape)]
    if not support.whole:
        lower = np.where(
            np.isfinite(support.lower), support.lower, program.anchors.min(axis=0) - 3 * program.scales
        )
        upper = np.where(
            np.isfinite(support.upper), support.upper, program.anchors.max(axis=0) + 3 * program.scales
        )
        points.append(rng.uniform(lower, upper, size=(count, dimension)))
    return _with_edges(np.concatenate(points), loss, support)
