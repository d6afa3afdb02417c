"""Tests whether a stream of residuals has left an ambiguity set."""

from typing import NamedTuple

import numpy as np

from drmpc._shared.types import Array, Indices
from drmpc.risk.losses.samples import Samples
from drmpc.risk.sets.base import AmbiguitySet
from drmpc.risk.sets.mmd.ball import MMDBall
from drmpc.shifts.kernel_bets import KernelBets
from drmpc.shifts.reference import Reference
from drmpc.shifts.tail_bets import TailBets
from drmpc.shifts.wealth import Wealth

# The samples that shape the bets are this share of all, up to a number that is ample for a bandwidth.
_SHAPING_SHARE = 0.25
_MOST_SHAPING = 2000
_SAMPLING_SHARE = 0.2  # Of the false alarms, for reference samples that misrepresent their source
_COLUMNS_SHARE = 0.5  # Of the rest, for a change at some hours only
_KINDS = 2  # Of bets: by a kernel, and on tails
_CHUNK = 500  # Bounds the memory of the factors.


class View(NamedTuple):
    """A quantity that is held to the set.

    Attributes:
        subject: Names it in a sentence.
        matrix: (d, size), which takes a residual to it.
        name: That of the draw that it is, if the set sits on the draws.
    """

    subject: str
    matrix: Array
    name: str | None = None


class ResidualTest:
    """Bets that one view of the residuals has left the set around its source.

    A ball of a kernel that holds the set shows shifts of every shape, but may be far wider than the set. Tails show
    fewer shapes, but are held to the set itself. Each column of the clock has its own bets. They are staked from a
    common wealth, which is quick if all columns change, and from the column's own, which the others cannot lose.

    Args:
        view: What is watched.
        reference: Samples of the residuals.
        ambiguity: The set.
        false_alarm: The chance that the evidence ever reaches 1 while the view, given the past, stays in the set.
        seed: Of the order in which the samples are used.

    Raises:
        ValueError: If no bet against the set could ever win.
        TypeError: If the set is a `MomentSet`.
    """

    def __init__(
        self, view: View, reference: Reference, ambiguity: AmbiguitySet, false_alarm: float, seed: int
    ) -> None:
        self.view = view
        self._reference = reference
        self._ambiguity = ambiguity if view.name is None else ambiguity.on_draw(view.name)
        self._seed = seed
        self._delta = _SAMPLING_SHARE * false_alarm / (_KINDS * reference.columns)
        first = self._new_bets(0)
        if all(isinstance(bets, TailBets) and not bets.can_win for bets in first):
            raise ValueError(
                f"{ambiguity!r} bounds the probability of no tail, so the monitor could never raise its alarm; "
                "give a smaller set or more samples, and let a set of your own return a witness from solve()"
            )
        self._bets = {0: first}
        for_bets = (1 - _SAMPLING_SHARE) * false_alarm / len(first)
        for_columns = 0.0 if reference.columns == 1 else _COLUMNS_SHARE * for_bets
        self._common = [Wealth(for_bets - for_columns) for _ in first]
        self._own = [
            [Wealth(for_columns / reference.columns) for _ in first] for _ in range(reference.columns)
        ]

    @property
    def blind_spot(self) -> float:
        """As in `ShiftMonitor`."""
        spots = [bets.blind_spot for bets in self._bets[0] if isinstance(bets, KernelBets)]
        return max(spots, default=np.nan)

    def update(self, residuals: Array, columns: Indices) -> Array:
        """The evidence after each of the (n, d) next residuals, which belong to these columns of the clock."""
        points = residuals @ self.view.matrix
        changes = np.flatnonzero(np.diff(columns)) + 1
        starts = np.union1d(changes, np.arange(0, len(points), _CHUNK))
        parts = zip(np.split(points, starts[1:]), columns[starts].tolist(), strict=True)
        return np.concatenate([self._evidence(part, column) for part, column in parts])

    def _evidence(self, points: Array, column: int) -> Array:
        """All wealths are supermartingales over the same past, so their sum is one. This is a part of that sum."""
        if column not in self._bets:
            self._bets[column] = self._new_bets(column)
        evidence = np.zeros(len(points))
        for bets, common, own in zip(self._bets[column], self._common, self._own[column], strict=True):
            factors = bets.factors(points)
            evidence += common.update(factors) + own.update(factors)
        return evidence

    def _new_bets(self, column: int) -> list[KernelBets | TailBets]:
        samples = self._reference.samples(column) @ self.view.matrix
        shuffled = np.random.default_rng(self._seed).permutation(samples)
        shaping, others = np.split(shuffled, [min(int(_SHAPING_SHARE * len(shuffled)), _MOST_SHAPING)])
        ball = self._ambiguity.enclosing_ball(Samples.even(shaping))
        if ball is None:
            return [TailBets(self._ambiguity, shaping, others, self._delta)]
        # Columns share the rows of a flat record, and a row that is paired twice is no fresh sample.
        kernel_bets = KernelBets(*ball, shaping, others, self._delta, pairs=self._reference.columns == 1)
        # That ball is an MMD ball's own, and the proofs for its tails are slow and loose in several dimensions.
        if samples.shape[1] > 1 and isinstance(
            self._ambiguity.underlying(Samples.even(shaping[:2])), MMDBall
        ):
            return [kernel_bets]
        return [kernel_bets, TailBets(self._ambiguity, shaping, others, self._delta)]
