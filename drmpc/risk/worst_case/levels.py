"""The search for the level above which a worst case has the mass `risk`. Each level that is tried costs a solve."""

import math

import numpy as np

from drmpc._shared.types import Array
from drmpc.risk.losses.samples import TINY, Samples

_PATIENCE = 3  # If so many trials have not halved the interval, the next one does.


def share_of_low(risk: float, low_mass: float, high_mass: float) -> float:
    """The weight of the lower level's worst case in the mixture of two whose tail has the mass `risk`."""
    if low_mass <= high_mass:
        return 0.0
    return float(np.clip((risk - high_mass) / (low_mass - high_mass), 0, 1))


class LevelSearch:
    """An interval with more than the mass `risk` above `low`, and at most that above `high`.

    The worst mass above a level is the samples' own and a part that changes slowly. So it is nearly linear in
    the samples' cumulative weight, and levels are proposed by false position in that, with the Pegasus rule.
    They are only proposals: no bound rests on them.

    Args:
        outcomes: The sorted, distinct values at which the mass can jump, with their weights at the centre.
        risk: The mass that is sought.
        low: A level under all samples.
        high: The other end.
        mass: That above `high`.
    """

    def __init__(self, outcomes: Samples, risk: float, low: float, high: float, mass: float) -> None:
        self.low = low
        self.high = high
        self._risk = risk
        self._outcomes = outcomes.points[:, 0]
        inside = (self._outcomes > low) & (self._outcomes < high)
        self._knots = np.concatenate([[low], self._outcomes[inside], [high]])
        # Every gap between two knots needs a length, so a weight of 0 counts as a small one.
        least = 1 / len(self._knots) ** 2
        self._positions = np.cumsum(np.concatenate([[0.0], outcomes.weights[inside], [0.0]]) + least)
        self._misses = {True: 1 - risk, False: max(risk - mass, 0.0)}  # By whether the end is `low`
        self._last_was_low: bool | None = None
        self._widths = [math.inf] * _PATIENCE

    def is_within(self, precision: float) -> bool:
        """Whether no outcome lies between the ends, and they are that close or as close as floats can be."""
        middle = (self.low + self.high) / 2
        is_narrow = self.high - self.low <= precision or not self.low < middle < self.high
        return is_narrow and not len(self._between())

    def propose(self, precision: float) -> float:
        """The next level. Outcomes come first, and other levels keep about `precision` from the ends."""
        start, end = np.interp([self.low, self.high], self._knots, self._positions)
        share = self._misses[True] / (self._misses[True] + self._misses[False] + TINY)
        if end - start >= self._widths[-_PATIENCE] / 2:
            share = 0.5
        self._widths.append(end - start)

        between = self._between()
        if len(between):
            level = np.interp(start + share * (end - start), self._positions, self._knots)
            return float(between[np.abs(between - level).argmin()])
        width = self.high - self.low
        margin = min(precision, width) / 2
        level = self.low + min(max(share * width, margin), width - margin)
        return level if self.low < level < self.high else self.low + width / 2

    def record(self, level: float, mass: float) -> None:
        """Move an end to `level`, above which the worst case has `mass`."""
        is_low = not mass <= self._risk
        miss = abs(min(1.0, mass) - self._risk)
        if is_low == self._last_was_low:  # The other end is stale, so it counts for less.
            self._misses[not is_low] *= self._misses[is_low] / (self._misses[is_low] + miss + TINY)
        self._misses[is_low] = miss
        self._last_was_low = is_low
        if is_low:
            self.low = level
        else:
            self.high = level

    def _between(self) -> Array:
        first = np.searchsorted(self._outcomes, self.low, "right")
        return self._outcomes[first : np.searchsorted(self._outcomes, self.high)]
