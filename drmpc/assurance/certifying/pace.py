"""How long the parts of a certified step take, and how many samples a time limit therefore allows.

A rehearsal times each part once. The running steps then tell by what factor that is off.
"""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass

from drmpc.assurance.certifying.certifier import Certifier
from drmpc.control.verdict import Verdict

# The most by which one measurement moves an estimate. A step that the system interrupted then does little harm.
_MOST_RISE = 1.25
_MOST_FALL = 0.9
_UNTESTED_FALL = 0.99  # In each step. Work that was left out for its cost is so tried again in the end.
_HEADROOM = 0.8  # More samples are taken up only if they need less than this share of the limit.
_SOLVES = 2  # That a tightened step allows for
_RECORDED_SHARE = 0.5  # Of the limit, for a certificate on recorded rows


@dataclass(frozen=True)
class Level:
    """One number of samples, and the seconds that it took in the rehearsal.

    Attributes:
        certifier: Draws so many.
        is_full: Whether they are as many as without a time limit.
        share: Its part of δ. It is under 1 where the same recorded rows serve all levels.
        trial: Judging a trial plan.
        search: Judging it on the many samples of a precise search.
        table: A certificate without further looks.
        per_sample: Each sample of those looks.
    """

    certifier: Certifier
    is_full: bool
    share: float
    trial: float = 0.0
    search: float = 0.0
    table: float = 0.0
    per_sample: float = 0.0


class Estimate:
    """A positive number that follows its measurements."""

    def __init__(self, value: float) -> None:
        self.value = value

    def follow(self, measured: float) -> None:
        self.value = min(max(measured, _MOST_FALL * self.value), _MOST_RISE * self.value)


class Pace:
    """What the steps of one controller know of their cost. Threads may share it, since no proof rests on it.

    Args:
        levels: With the most samples first.
        solve: The seconds of a warm solve.
        tightened: Whether the plans are.
        floor: The verdict of the rehearsed plan, if the allowed risk was under its floor.

    Attributes:
        trials: The factor on a level's `trial`.
        tables: That on its other times.
        serials: Numbers the certificates, so that none has the samples of one that was timed before.
        is_untried: Whether the last step had no time to judge its plan.
    """

    def __init__(
        self, levels: Sequence[Level], solve: float, *, tightened: bool, floor: Verdict | None
    ) -> None:
        self.levels = levels
        self.floor = floor
        self.solve = Estimate(solve)
        self.trials = Estimate(1.0)
        self.tables = Estimate(1.0)
        self.serials = itertools.count(1)
        self.is_untried = False
        self._solves = _SOLVES if tightened else 1
        self._chosen = 0

    def certifying(self, level: Level) -> float:
        """The seconds that a certificate will take, with the looks that it usually needs."""
        return self.tables.value * (level.table + level.per_sample * level.certifier.sizes.expected_looks)

    def reserve(self, level: Level, limit: float) -> float:
        """The seconds that planning leaves for the certificate.

        Recorded rows certify every step, and must have no say in a plan, not even by the time that they took.
        """
        return _RECORDED_SHARE * limit if level.certifier.uncertainty.row_counts else self.certifying(level)

    def choose(self, limit: float) -> int:
        """Begin a step: the place of the first level at which all of it fits in `limit` seconds, or else the last."""
        for factor in (self.trials, self.tables):
            factor.value = max(_UNTESTED_FALL * factor.value, min(factor.value, 1.0))
        last = len(self.levels) - 1
        fitting = (place for place in range(last) if self._fits(place, limit))
        self._chosen = next(fitting, last)
        return self._chosen

    def _fits(self, place: int, limit: float) -> bool:
        level = self.levels[place]
        planning = self._solves * self.solve.value + self.trials.value * level.trial
        if level.search:
            planning += self.tables.value * level.search
        return planning + self.reserve(level, limit) <= limit * (_HEADROOM if place < self._chosen else 1.0)
