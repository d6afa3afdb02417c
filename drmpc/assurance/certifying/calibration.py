"""One large sample that serves every plan, for margins that are f(plan) + g(draws).

The margins of a reference plan stand for g. Another plan's margins differ from them by one number for each
entry, its offset, which a rollout on a few samples gives. The bounds on g hold at all levels and for all entries
at once, so they cover a plan that was chosen by them, or by the same recorded rows.

A feedback that saturates is not linear. But it is on every sample within the range that its inputs had in the
calibration, if the plan leaves room for that range. Outcomes beyond the range are paid for in the bounds.
"""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from drmpc._shared.jit import jit
from drmpc._shared.types import Array, Indices, Mask
from drmpc.control import Plan
from drmpc.control.planning_data import UsedRows
from drmpc.modeling import ControlProblem, Draws
from drmpc.modeling.round_off import is_round_off, round_off_tolerances
from drmpc.risk.certificates.evidence import Evidence, Figures
from drmpc.risk.certificates.layout import Number
from drmpc.risk.certificates.margin_table import DrawCounts
from drmpc.risk.certificates.sequential import HasTime, unlimited
from drmpc.risk.certificates.tail_bounds import TailBounds

_AGREEMENT = 1e-3  # Of an entry's spread. Offsets that differ by more between samples are lost to round-off.

# The columns of what is known of an entry: g, which is NaN where no draw reaches, and the row's two tolerances
_MEAN, _SPREAD, _TOP, _NEEDED, _QUANTILE, _ROUND_OFF, _GIVEN = range(7)
# The rows of what is found for a plan. The last three are a `Shortfall`.
_OFFSET, _SHIFT, _PLAN_MEAN, _PLAN_SPREAD = range(4)


class Entries(NamedTuple):
    """The same entries in two numberings.

    Attributes:
        own: As flat entries of the plan's certificate.
        replayed: As flat entries of the calibration's rollouts, which may have more rows and fewer steps.
        steps: Their places along the horizon.
    """

    own: Indices
    replayed: Indices
    steps: Indices


@dataclass(frozen=True, eq=False)
class Calibration:
    """What is known of g.

    Attributes:
        problem: What is replayed: the plan's problem, with any bounds on its feedback as further rows.
        anchors: A few of the samples.
        on_anchors: The reference plan's margins on them, (replayed entry, sample).
        uncertain: The entries that have `tails`.
        tails: The bounds on g.
        mean: That of g, for the `uncertain` entries.
        spread: Its standard deviation.
        top: Its largest value.
        certain: The entries that no draw reaches.
        saturations: The entries of the bounds on the feedback, which only the rollouts have.
        reached: The largest g of each of those; +inf if it is not additive.
        draws: The draws behind every entry of the certificate.
        share: The part of δ that the calibration spends.
        rows: The recorded rows that it rests on.
        probe: Enough of the samples to show the range of the draws.
    """

    problem: ControlProblem
    anchors: Draws
    on_anchors: Array
    uncertain: Entries
    tails: TailBounds
    mean: Array
    spread: Array
    top: Array
    certain: Entries
    saturations: Entries
    reached: Array
    draws: DrawCounts
    share: float
    rows: UsedRows
    probe: Draws

    def place(self, plan: Plan) -> "CalibratedPlan":
        """A plan's figures. Its policy must be the one that was calibrated, but for its inputs and reference."""
        if plan.replay is not None or plan.problem is not self.problem:
            plan = replace(plan, replay=None, problem=self.problem)
        margins = plan.rollout(self.anchors, steps=self.anchors.steps).margins.reshape(self.on_anchors.shape)
        flat, covered, is_cleared = _place(margins, self.on_anchors, self.anchors.steps, *self._tables)
        shortfall = Shortfall(flat[_SHIFT], flat[_PLAN_MEAN], flat[_PLAN_SPREAD])
        return CalibratedPlan(self, flat[_OFFSET], shortfall, covered, is_cleared)

    @cached_property
    def _tables(self) -> tuple[Indices, Array, Indices, Array]:
        """What `_place` needs besides the margins."""
        problem = self.problem
        steps = self.anchors.steps
        replayed = np.full(len(self.draws.per_entry), -1)
        replayed[self.uncertain.own] = self.uncertain.replayed
        replayed[self.certain.own] = self.certain.replayed
        rows = replayed // steps
        known = np.full((len(replayed), _GIVEN + 1), np.nan)
        of_g = (self.mean, self.spread, self.top, self.tails.needed, self.tails.quantiles)
        known[self.uncertain.own, :_ROUND_OFF] = np.column_stack(of_g)
        known[:, _ROUND_OFF] = round_off_tolerances(problem)[rows]
        known[:, _GIVEN] = problem.own_tolerances[rows]
        return replayed, known, self.saturations.replayed, self.reached


@jit
def _place(
    margins: Array,
    on_anchors: Array,
    steps: int,
    replayed: Indices,
    known: Array,
    saturations: Indices,
    reached: Array,
) -> tuple[Array, Mask, Mask]:
    """The arrays of a `CalibratedPlan`, from its `margins` on the anchors, which run over so many `steps`.

    For each flat entry, `replayed` has its row of the `margins`, or −1 if it is not calibrated, and `known` the
    columns that are named above.
    """
    linear_steps = steps
    for place, source in enumerate(saturations):
        offset, _ = _offset(margins[source], on_anchors[source])
        if not reached[place] + offset <= 0:
            linear_steps = min(linear_steps, source % steps)

    flat = np.zeros((_PLAN_SPREAD + 1, len(replayed)))
    covered = np.zeros(len(replayed), np.bool_)
    is_cleared = np.zeros(len(replayed), np.bool_)
    for entry, source in enumerate(replayed):
        if source < 0:
            continue
        g = known[entry]
        if np.isnan(g[_QUANTILE]):
            margin = margins[source].max() - g[_GIVEN]
            if is_round_off(margin, 0.0, g[_ROUND_OFF]):
                margin = 0.0
            flat[:_PLAN_SPREAD, entry] = margin
            covered[entry] = True
            is_cleared[entry] = margin <= 0
        else:
            offset, round_off = _offset(margins[source], on_anchors[source])
            if not round_off <= _AGREEMENT * g[_SPREAD]:
                offset = np.inf
            # A solver may end a hair over a limit that the largest outcome of a bounded noise just meets.
            if is_round_off(g[_TOP] + offset, g[_SPREAD], g[_ROUND_OFF]):
                offset = -g[_TOP]
            flat[_OFFSET, entry] = offset
            flat[_SHIFT, entry] = g[_NEEDED] + offset
            flat[_PLAN_MEAN, entry] = g[_MEAN] + offset
            flat[_PLAN_SPREAD, entry] = g[_SPREAD]
            covered[entry] = source % steps < linear_steps
            is_cleared[entry] = covered[entry] and -offset >= g[_QUANTILE]
        if not flat[_SHIFT, entry] < np.inf:  # No back-off would mend a margin that diverged.
            flat[_SHIFT, entry] = -np.inf
    return flat, covered, is_cleared


@jit
def _offset(margins: Array, reference: Array) -> tuple[float, float]:
    """The most by which a plan's `margins` can exceed the `reference` plan's, and the round-off that it includes."""
    highest = -np.inf
    lowest = np.inf
    for sample in range(len(margins)):
        difference = margins[sample] - reference[sample]
        if not np.isfinite(difference):
            return np.inf, np.inf
        highest = max(highest, difference)
        lowest = min(lowest, difference)
    round_off = highest - lowest
    return highest + round_off, round_off


class Shortfall(NamedTuple):
    """What tightening needs to know of some entries.

    Attributes:
        shifts: By how much each margin is too high; −inf if it needs no back-off.
        mean: Its mean.
        spread: Its standard deviation.
    """

    shifts: Array
    mean: Array
    spread: Array


@dataclass(eq=False)
class CalibratedPlan:
    """A plan as a calibration sees it. Its arrays list the flat entries, and hold for those that are `covered`.

    Attributes:
        calibration: That calibration.
        offsets: The plan's margin less g, or all of it where no draw reaches; +inf where the rollout diverged.
        shortfall: What tightening needs to know.
        covered: The entries that need no samples. A feedback has room up to them.
        is_cleared: Those of them whose risk is allowed at first sight: they keep the distance of their quantile.
        evidence: Takes the place of fresh samples if the calibration has used all recorded rows.
    """

    calibration: Calibration
    offsets: Array
    shortfall: Shortfall
    covered: Mask
    is_cleared: Mask
    evidence: Evidence | None = None

    def covers(self, entries: Indices) -> bool:
        """Whether all these are `covered`."""
        return np.count_nonzero(self.covered[entries]) == len(entries)  # On so few, quicker than `all`

    def clears(self, entries: Indices) -> bool:
        """Whether all these are cleared."""
        return np.count_nonzero(self.is_cleared[entries]) == len(entries)

    def figures(self, has_time: HasTime = unlimited) -> Figures:
        """Those of every flat entry. They are looser once `has_time` says no."""
        calibration = self.calibration
        found = calibration.tails.figures(-self.offsets[calibration.uncertain.own], has_time)
        certain = self.offsets[calibration.certain.own]
        violated = certain > 0
        return Figures(
            self._by_entry(found.risk, violated),
            self._by_entry(found.bandwidth, np.nan),
            self._by_entry(found.empirical, violated),
            self._by_entry(found.overshoot, np.maximum(certain, 0)),
            self._by_entry(found.counts, found.counts.max()),
        )

    @property
    def floors(self) -> Array:
        """The risk that no back-off removes."""
        return self._by_entry(self.calibration.tails.floors, 0.0)

    def _by_entry(self, uncertain: NDArray[Number], certain: ArrayLike) -> NDArray[Number]:
        calibration = self.calibration
        values = np.zeros(len(calibration.draws.per_entry), uncertain.dtype)
        values[calibration.uncertain.own] = uncertain
        values[calibration.certain.own] = certain
        return values
