"""The exchange method, for moment problems on a continuous support.

The dual of such a problem has one constraint for each point of the support:

    minimise  c + (the most that E f can be in the set)    subject to   loss(x) ≤ c + f(x)  for all x.

It is solved on a few points, and a local search adds points at which that constraint fails. Once it finds none,
branch and bound proves a c for the last f. Any f with such a c gives a true bound, so nothing in the search
has to be right: its constants only trade time against the gap.
"""

from abc import ABC, abstractmethod
from typing import NamedTuple

import numpy as np

from drmpc._shared.types import Array, Indices
from drmpc.risk.losses.losses import Loss
from drmpc.risk.losses.regions import Box
from drmpc.risk.losses.samples import TINY, Samples
from drmpc.risk.search.branch_and_bound import Dual, prove_excess

_MOST_ROUNDS = 60
_MOST_PROOFS = 4
_MOST_SPREAD = 600  # Atoms besides the anchors. More cost much and add little.
_ABOVE_ROUNDING = 10  # The tolerance is at least this many times the dual function's rounding error.

# Shares of the tolerance
_SEARCH_SHARE = 0.3  # A smaller violation ends the search.
_PROOF_SHARE = 0.6  # What the proof may add to that
_MISSED_SHARE = 0.5  # A larger violation that the proof comes across starts another search,
_ACCEPTED_SHARE = 1.5  # unless the gap is under this.

# The search has stalled if so many rounds gained less than such a share of the tolerance. In many dimensions
# it never runs dry, and only the attained value is of use.
_FEW_DIMENSIONS = 3
_STALL_IN_FEW = (8, 0.002)
_STALL_IN_MANY = (3, 0.1)
_CALM_ROUNDS = 2  # So many in a row without a violation end it too.

_POOL = 200  # The most violated points, which are tried again in the next round
_WORST_ADDED = 300  # The most violated points, which enter the program
_DRAWN_ADDED = 900  # Those cluster, so this many of the other violated points enter too.

_STRIDES = (0.6, 0.2, 0.06, 0.02)  # Of the local search, in the dual's length scales
_STRIDE_JITTER = (0.4, 1.4)
_FEW_ATOMS = 100  # Fewer get a second random direction.

_SCATTER_EVERY = 3  # Rounds
_SCATTER_PER_AXIS = 100
_MOST_SCATTER = 400
_SCATTER_LOG_LENGTHS = (-1, 1.5)  # The range of ln(distance / length scale)
_OPEN_END = 3  # Where the support has no end, points go this many length scales beyond the anchors.


class Round(NamedTuple):
    """The optimum on a finite set of points."""

    atoms: Samples  # Its weights add up to less than 1 when the far atom holds the rest.
    dual: Dual
    level: float  # loss − f at the atoms
    value: float  # The mean loss


class Solved(NamedTuple):
    """What the exchange method ends with."""

    last: Round
    dual: Dual  # The f with the least proven gap
    offset: float  # c, a proven bound on loss − f. It is inf if no proof was asked for.


class RestrictedProgram(ABC):
    """A moment problem that can be solved on any finite set of points."""

    anchors: Array  # Points that keep the program feasible
    scales: Array

    @abstractmethod
    def solve(self, fresh: Array, previous: Round | None) -> Round | None:
        """The optimum on the anchors, the previous atoms and the `fresh` points; None if the solver fails."""


def exchange(
    program: RestrictedProgram, loss: Loss, support: Box, tolerance: float, hints: Array, prove: bool
) -> Solved | None:
    """Solve to a gap of about `tolerance`, looking first near the points `hints`. None if the solver fails."""
    search = _Search(program, loss, support)
    current = program.solve(search.scatter(hints), None)
    if current is None:
        return None
    best_dual = current.dual
    best_offset = np.inf
    least_gap = np.inf
    leads = hints
    for _ in range(_MOST_PROOFS):
        tolerance = max(tolerance, _ABOVE_ROUNDING * current.dual.rounding)
        current, attained = search.run(current, tolerance, leads)
        if not prove:
            break
        offset, leads = prove_excess(loss, current.dual, support, _PROOF_SHARE * tolerance, attained)
        if offset - current.level <= least_gap:
            best_dual = current.dual
            best_offset = offset
            least_gap = offset - current.level
        at_leads = (loss(leads) - current.dual(leads)).max(initial=-np.inf)
        nothing_new = at_leads <= max(attained, current.level + _MISSED_SHARE * tolerance)
        if nothing_new or least_gap <= _ACCEPTED_SHARE * tolerance:
            break
    return Solved(current, best_dual, best_offset)


class _Search:
    """The hunt for points at which the loss is above the dual function. It is random, with a fixed seed."""

    def __init__(self, program: RestrictedProgram, loss: Loss, support: Box) -> None:
        self._program = program
        self._loss = loss
        self._support = support
        self._dimension = len(program.scales)
        self._rng = np.random.default_rng(0)

    def run(self, current: Round, tolerance: float, pool: Array) -> tuple[Round, float]:
        """Exchange points until none is found to violate the dual. Also returns the largest loss − f seen."""
        calm_rounds = 0
        values = [current.value]
        for turn in range(_MOST_ROUNDS + 1):
            parts = [pool, self._neighbours(current)]
            if turn % _SCATTER_EVERY == 0 or calm_rounds:
                parts.append(self.scatter(current.atoms.points))
            points = np.concatenate(parts)
            violations = self._loss(points) - current.dual(points) - current.level
            attained = current.level + max(violations.max(), 0.0)  # The atoms attain the level itself.

            calm_rounds = calm_rounds + 1 if violations.max() <= _SEARCH_SHARE * tolerance else 0
            if (
                calm_rounds == _CALM_ROUNDS
                or turn == _MOST_ROUNDS
                or self._stalled(current, values, tolerance)
            ):
                break
            ranked = np.argsort(-violations)
            pool = points[ranked[:_POOL]]
            if calm_rounds:
                continue
            following = self._program.solve(points[self._entering(ranked, violations)], current)
            if following is None:
                break
            current = following
            values.append(current.value)
        return current, attained

    def _stalled(self, current: Round, values: list[float], tolerance: float) -> bool:
        if len(current.atoms.points) > len(self._program.anchors) + _MOST_SPREAD:
            return True
        rounds, share = _STALL_IN_FEW if self._dimension <= _FEW_DIMENSIONS else _STALL_IN_MANY
        return len(values) > rounds and values[-1] - values[-1 - rounds] < share * tolerance

    def _entering(self, ranked: Indices, violations: Array) -> Indices:
        violated = ranked[: max(np.count_nonzero(violations > 0), _POOL)]
        drawn = self._rng.permutation(violated[_WORST_ADDED:])[:_DRAWN_ADDED]
        return np.append(violated[:_WORST_ADDED], drawn)

    def _neighbours(self, current: Round) -> Array:
        """Steps of several lengths from each atom: down the dual function, and at random."""
        atoms = current.atoms.points
        if not len(atoms):
            return atoms
        scales = current.dual.scales
        moves = [self._rng.normal(size=atoms.shape)]
        if len(atoms) < _FEW_ATOMS:
            moves.append(self._rng.normal(size=atoms.shape))
        moves.append(-moves[0])
        moves.append(current.dual.descent(atoms) * scales)
        units = np.stack([move / (np.linalg.norm(move, axis=1, keepdims=True) + TINY) for move in moves])
        lengths = np.multiply.outer(_STRIDES, self._rng.uniform(*_STRIDE_JITTER, size=units.shape[:2]))
        points = atoms + lengths[..., None] * units * scales
        return self._with_edges(points.reshape(-1, self._dimension))

    def scatter(self, hints: Array) -> Array:
        """Points around the anchors and hints, near and far, and out to the ends of the support."""
        anchors = self._program.anchors
        scales = self._program.scales
        count = min(_SCATTER_PER_AXIS * self._dimension, _MOST_SCATTER)
        hints = hints[:count]
        origins = np.concatenate([anchors[self._rng.integers(len(anchors), size=2 * count)], hints])
        lengths = np.exp(self._rng.uniform(*_SCATTER_LOG_LENGTHS, size=(len(origins), 1)))
        lengths /= np.sqrt(min(self._dimension, _FEW_DIMENSIONS))  # A normal step grows with the dimension.
        points = [hints, origins + lengths * scales * self._rng.normal(size=origins.shape)]
        if not self._support.whole:
            box = self._support.around(anchors, _OPEN_END * scales)
            points.append(self._rng.uniform(box.lower, box.upper, size=(count, self._dimension)))
        return self._with_edges(np.concatenate(points))

    def _with_edges(self, points: Array) -> Array:
        """The points, moved into the support, and those near them at which the loss jumps."""
        points = self._support.clip(points)
        return np.concatenate([points, self._loss.attract(points, self._support)])
