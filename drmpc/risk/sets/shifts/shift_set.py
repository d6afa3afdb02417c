"""The ambiguity set in the words of `dr.shift`.

Couple each shifted draw with the unshifted one that it came from. Unless one of a margin's n draws is an outlier,
the margin is at most that sample's worst one over all drifts and spreads. Hence

    risk ≤ P(worst margin > limit) + 1 − (1 − outliers)ⁿ,

which is the bound of a total-variation ball on the worst margins. Code that replays a plan finds those from
`shift_sizes`. Where the samples themselves are the draw, they are found here.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import NoReturn

import numpy as np

from drmpc._shared import checks
from drmpc._shared.frozen import FrozenDict
from drmpc._shared.types import Array, Indices
from drmpc.risk.losses.losses import Loss, Violation
from drmpc.risk.losses.regions import Box, Polytope, Support
from drmpc.risk.losses.samples import Samples, without_diverged
from drmpc.risk.search.loss_maximum import find_peak
from drmpc.risk.sets.base import AmbiguitySet, Bracket, Form, MarginBounds
from drmpc.risk.sets.covered_shifts import CoveredShifts
from drmpc.risk.sets.divergence import TotalVariationBall
from drmpc.risk.sets.dual_forms import DualForms
from drmpc.risk.sets.mmd.ball import MMDBall
from drmpc.risk.sets.shift_sizes import CheckedSize, ShiftSizes, Size
from drmpc.risk.sets.shifts.covering import Period, covering_sizes
from drmpc.risk.sets.shifts.kernel_ball import ball_witness
from drmpc.risk.sets.shifts.on_samples import Moves, worst_moves
from drmpc.risk.sets.witness import FittedWitness, Witness
from drmpc.risk.statistics.bounds import fitting_slack, split

_FARTHEST = 10  # In standard deviations: few samples lie further out, where a wider spread moves them most.
_WORST_MARGINS_SPREAD = 0.5  # Worst margins spread at least about this much of what sets a ball's bandwidth.


@dataclass(frozen=True, init=False)
class ShiftSet(AmbiguitySet):
    """Every drift, change of spread and share of outliers up to these sizes, as `dr.shift` makes them.

    Each entry of each uncertain quantity shifts on its own. Its drift has either sign and may change at every
    step. Its spread may also be narrower, and is the same at all steps of one plan. Where only margins are sampled,
    as in `certify` and logs, those are what shifts.

    Args:
        mean: The largest drift, in standard deviations. One number, or by name a number or one for each entry. A
            name that is left out does not drift.
        spread: The largest factor on the deviations from the mean, at least 1. It may be given by name too.
        outliers: The probability with which each draw may be anything at all.
        ball: An `MMDBall` with a Gaussian kernel, for shifts of other shapes. It lies around each shifted
            distribution of a margin.

    Attributes:
        mean: As given, like `spread`, `outliers` and `ball`.

    Raises:
        TypeError: If a size is no number, or `ball` is another kind of set.
        ValueError: If a size is out of range.

    Example:
        >>> margins = np.arange(-101.0, 0.0)  # Their standard deviation is 29.
        >>> round(dr.worst_case_probability(margins, dr.ShiftSet(mean=0.1, outliers=0.01)).upper, 2)
        0.03
    """

    mean: CheckedSize
    spread: CheckedSize
    outliers: float
    ball: MMDBall | None

    def __init__(
        self, mean: Size = 0.0, spread: Size = 1.0, outliers: float = 0.0, ball: MMDBall | None = None
    ) -> None:
        if ball is not None and not (isinstance(ball, MMDBall) and (ball.is_point or ball.lattice())):
            raise TypeError(
                f"ball must be an MMDBall with a Gaussian kernel, such as dr.MMDBall(0.005), got {ball!r}"
            )
        vars(self).update(
            mean=_read_size("mean, which stands for either sign,", mean, least=0),
            spread=_read_size("spread, which stands for all narrower ones too,", spread, least=1),
            outliers=_read_share(outliers),
            ball=ball,
        )

    def __hash__(self) -> int:
        return hash((frozenset(self.shift_sizes.names), self.outliers))

    @classmethod
    def covering(
        cls, before: Period, after: Period, *, outliers: float = 0.01, confidence: float | None = None
    ) -> "ShiftSet":
        """The set around one period's data that holds another period's, whatever the shape of the change.

        It pairs the quantiles of each entry, so the entries must depend on each other in both periods alike.

        Args:
            before: (n,) or (n, size) draws, or a mapping or DataFrame of them by name. The sizes are in their mean
                and standard deviation.
            after: Those of the other period.
            outliers: The share of the most extreme draws that may have changed in any way. A smaller one needs a
                larger drift and, with a confidence, more samples.
            confidence: With this probability the set around the source of `before` holds the source of `after`.
                The draws must then be independent. Without it that is true of the samples themselves.

        Raises:
            ValueError: If the periods differ in names or sizes, an entry of `before` does not vary, or the samples
                are too few for the confidence.

        Example:
            >>> before = np.array([-1.0, 1.0])
            >>> dr.ShiftSet.covering(before, (4 * before + 1) / 3, outliers=0)
            ShiftSet(mean=0.334, spread=1.34, outliers=0.0, ball=None)
        """
        outliers = _read_share(outliers)
        delta = None if confidence is None else 1 - checks.probability("confidence", confidence)
        return cls(*covering_sizes(before, after, outliers, delta), outliers)

    # What kind of set it is

    @property
    def shift_sizes(self) -> ShiftSizes:
        return ShiftSizes(self.mean, self.spread, self.outliers, needs_lowest=self._ball is not None)

    @property
    def composes(self) -> bool:
        return True

    @property
    def follows_offsets(self) -> bool:
        return True

    @property
    def scale_free(self) -> bool:
        return self._ball is None or self._ball.scale_free

    @property
    def line_bandwidth(self) -> float:
        return np.nan if self._ball is None else self._ball.line_bandwidth

    def underlying(self, samples: Samples) -> AmbiguitySet:
        return self

    def on_draw(self, name: str) -> AmbiguitySet:
        if self._ball is not None:
            raise ValueError(f"the ball of {self!r} lies around the margins, so no single draw can leave it")
        mean, spread = self.shift_sizes.of(name)
        return ShiftSet(float(mean.max()), float(spread.max()), self.outliers)

    def covered_shifts(self, samples: Samples) -> CoveredShifts:
        if self.shift_sizes.names:  # No one number is true of all of them.
            return CoveredShifts(np.nan, np.nan, self.outliers)
        mean, spread = self._unnamed_sizes()
        return CoveredShifts(mean, spread - 1, self.outliers)

    def clearance(self, spread: Array, risk: Array) -> Array:
        clearance = self._outliers.clearance(spread, risk)
        if not self.shift_sizes.names:  # Then the margins may be yet to shift.
            mean, widest = self._unnamed_sizes()
            clearance = clearance + (mean + _FARTHEST * (widest - 1)) * spread
        if self._ball is not None:
            clearance = clearance + self._ball.clearance(spread / _WORST_MARGINS_SPREAD, risk)
        return clearance

    # Bounds from each sample's worst margin

    def inflate(self, probability: Array, draws: Indices | int = 1) -> Array | None:
        return self._outliers.inflate(probability, draws) if self._ball is None else None

    def composed_bounds(
        self, margins: Array, limits: Array, ends: Array, delta: float | None, draws: Indices
    ) -> MarginBounds:
        if self._ball is not None:
            raise ValueError(f"the ball of {self!r} needs both ends of each margin; use enclosed_bounds")
        return self._outliers.composed_bounds(margins, limits, ends, delta, draws)

    def enclosed_bounds(
        self, lowest: Array, highest: Array, limits: Array, ends: Array, delta: float | None, draws: Indices
    ) -> MarginBounds:
        if self._ball is None:
            return self.composed_bounds(highest, limits, ends, delta, draws)
        bounds = MarginBounds(np.zeros(len(limits)), np.full(len(limits), np.nan))
        outliers = self._outliers.inflate(np.zeros(len(limits)), draws)
        for entry in np.flatnonzero(ends[:, 1] > limits):
            intervals = np.column_stack([lowest[entry], highest[entry]])
            question = (limits[entry], ends[entry], outliers[entry])
            if delta is None:
                witness, fitted = ball_witness(self._ball, intervals, *question, slack=0.0)
                bounds.risk[entry] = min(witness.bound(Samples.even(intervals)), 1.0)
            else:
                fitting, testing = (intervals[rows] for rows in split(len(intervals)))
                witness, fitted = ball_witness(self._ball, fitting, *question, fitting_slack(len(fitting)))
                bounds.risk[entry] = FittedWitness.of(witness, fitting).test(testing, delta)
            bounds.bandwidth[entry] = fitted.line_bandwidth
        return bounds

    # Bounds where the samples themselves are the draw

    def margin_bounds(self, margins: Array, limits: Array, ends: Array, delta: float | None) -> MarginBounds:
        measured = margins
        if delta is not None:
            # The samples that are tested have no say in the set. A ball fits its witness to the others too.
            fitting, testing = split(margins.shape[1])
            measured = margins[:, fitting]
            margins = margins if self._ball else margins[:, testing]
        lowest = np.empty_like(margins)
        highest = np.empty_like(margins)
        for entry, row in enumerate(margins):
            moves = self._moves(Samples.even(measured[entry, :, None]), Box(*ends[entry]))
            low, high = moves.boxes(row[:, None])
            lowest[entry] = low[:, 0]
            highest[entry] = high[:, 0]
        return self.enclosed_bounds(lowest, highest, limits, ends, delta, np.ones(len(limits), np.int64))

    def solve(self, samples: Samples, loss: Loss, support: Support, slack: float = 0.0) -> Bracket:
        if not isinstance(support, Box):
            raise ValueError(f"{self!r} moves the samples, so it needs a dr.Box as its support, or none")
        moves = self._moves(samples, support)
        upper, moved = worst_moves(moves, samples, loss, share=1 - self.outliers)
        note = find_peak(loss, samples, support).note(loss) if upper == np.inf else ""
        if self.outliers:
            spoiled = self._outliers.solve(moved, loss, support)
            upper += self.outliers * find_peak(loss, samples, support).upper
            moved = spoiled.distribution
            note = note or spoiled.note
        if self._ball is not None:
            witness, ball = self._ball_witness(self._ball, moves, samples, loss, slack)
            return Bracket(max(witness.bound(samples), 0.0), moved, replace(self, ball=ball), witness)
        if slack and isinstance(loss, Violation):
            witness = Witness(lambda points: moves.highest(loss, points), self.outliers, lambda: 1.0)
            return Bracket(upper, moved, self, witness)
        return Bracket(upper, moved, self, note=note)

    def _ball_witness(
        self, ball: MMDBall, moves: Moves, samples: Samples, loss: Loss, slack: float
    ) -> tuple[Witness, MMDBall]:
        region = loss.region if isinstance(loss, Violation) else None
        if not isinstance(region, Polytope) or region.A.tolist() not in ([[1.0]], []):
            raise ValueError(
                f"the ball of {self!r} is proven only for the probability and the quantile of a margin. Apply your "
                "constraint to the points first, or leave the ball out"
            )
        if not len(region.b):  # The support ends before the limit.
            return Witness.constant(0.0), ball
        ends = np.concatenate([moves.support.lower, moves.support.upper])
        intervals = np.hstack(moves.boxes(samples.points))
        witness, fitted = ball_witness(ball, intervals, region.b[0], ends, self.outliers, slack)
        on_points = replace(witness, function=lambda points: witness.function(np.hstack(moves.boxes(points))))
        return on_points, fitted

    def _moves(self, samples: Samples, support: Box) -> Moves:
        """A run that diverged has no part in the mean and the standard deviation."""
        mean, spread = self._unnamed_sizes()
        finite = without_diverged(samples) or samples
        return Moves(finite.mean, mean * finite.spread, spread, support)

    # What cannot be proven, or has no meaning

    def with_radius(self, radius: float) -> NoReturn:
        raise ValueError(f"{self!r} has no radius to vary; build one for each size that you want to try")

    def distance(self, reference: Samples, shifted: Samples) -> NoReturn:
        raise ValueError("a ShiftSet has no radius; dr.ShiftSet.covering(before, after) gives its sizes")

    def on_states(self) -> NoReturn:
        raise ValueError(f'{self!r} shifts the draws, and not the state; leave out space="state"')

    def reweighter(self, points: Array, weights: Array) -> Callable[[Array], Array]:
        raise ValueError(
            f"{self!r} moves the draws, but a robust cost or CVaR only reweights the scenarios. Give those a ball, "
            "and put the ShiftSet on the constraints with dr.CertifiedMPC"
        )

    def dual_form(self, forms: DualForms[Form]) -> Form:
        raise ValueError(
            f"{self!r} has no convex program. Minimise over a WassersteinBall, and check the decision against "
            "this set with dr.worst_case_expectation or dr.worst_case_probability"
        )

    @property
    def _outliers(self) -> TotalVariationBall:
        return TotalVariationBall(self.outliers)

    @property
    def _ball(self) -> MMDBall | None:
        return None if self.ball is None or self.ball.is_point else self.ball

    def _unnamed_sizes(self) -> tuple[float, float]:
        if isinstance(self.mean, Mapping) or isinstance(self.spread, Mapping):
            raise ValueError(
                f"{self!r} has sizes by name, but these samples have no names. Give one number for each size, or "
                "put the set on a plan's draws with dr.CertifiedMPC"
            )
        return self.mean, self.spread


def _read_size(argument: str, size: Size, least: float) -> CheckedSize:
    if not isinstance(size, Mapping):
        return checks.number(argument, size, least=least)
    sizes: dict[str, float | tuple[float, ...]] = {}
    for name, value in size.items():
        label = f"for {name!r}, {argument}"
        entries = checks.finite_array(label, value).ravel(order="F").tolist()
        checks.number(label, min(entries, default=None), least=least)
        sizes[name] = entries[0] if len(entries) == 1 else tuple(entries)
    return FrozenDict(sizes)


def _read_share(outliers: object) -> float:
    share = checks.number("outliers", outliers, least=0)
    if share >= 1:
        raise ValueError(f"outliers is a share under 1 (write 1% as 0.01), got {share:g}")
    return share
