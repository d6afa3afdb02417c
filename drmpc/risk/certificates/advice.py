"""What would make a certificate hold: a smaller radius, or more samples."""

import math
from collections.abc import Callable

import numpy as np

from drmpc._shared.text import percent, round_down
from drmpc._shared.types import Indices
from drmpc.risk.certificates.margin_table import MarginTable
from drmpc.risk.certificates.requirement import MOST_MARGINS
from drmpc.risk.sets.base import AmbiguitySet

_FIRST_RADIUS = 0.01  # Where the search starts for a set whose own radius is 0
_GROWTH = 4  # Of the radius, until both sides of the answer are known
_ACCURACY = 1.01
_MOST_TRIALS = 40

_GOAL_SHARE = 0.9  # Of the allowed risk. A floor right at it would leave no room to back off.
_ROOM = 1.1  # Likewise, of the floor
_LEAST_GAIN = 1.5  # Advice to take fewer samples more than this would be lost in the noise.
# With no violation among n samples, a bound with confidence is a few times ln(1/δ) / n above the set's own.
_AMPLE_SAMPLES = 20
_MODERATE_SAMPLES = 10
_DIGITS = 2  # Of a figure that is advised
_WITHOUT_FLOOR = "a set that has no floor, such as a KLBall or a ShiftSet without outliers"


def largest_radius(ambiguity: AmbiguitySet, holds: Callable[[AmbiguitySet], bool]) -> float | None:
    """The largest radius, within 1%, for which `holds`; None if there is none."""
    if ambiguity.radius is None:
        raise ValueError(f"{ambiguity!r} has no radius")
    if not holds(ambiguity.with_radius(0.0)):
        return None
    low = 0.0
    high = np.inf
    radius = ambiguity.radius or _FIRST_RADIUS
    for _ in range(_MOST_TRIALS):
        if holds(ambiguity.with_radius(radius)):
            low = radius
        else:
            high = radius
        if high <= _ACCURACY * low:
            return low
        if high == np.inf:
            radius = _GROWTH * low
        elif low == 0:
            radius = high / _GROWTH
        else:
            radius = math.sqrt(low * high)
    return low if high < np.inf else np.inf


def floor_advice(
    entries: MarginTable,
    entry: int,
    ambiguity: AmbiguitySet,
    allowed: float,
    floor: float,
    delta: float | None,
    first_entries: Indices,
    argument: str,
) -> str:
    """Say that `allowed` is under the `floor` of an entry, and name settings that leave room to back off.

    `first_entries` are those that the scope "first_step" would judge, if a user can choose it. `argument` is the
    one that gave `allowed`.
    """
    fact = (
        f"{argument} {percent(allowed)} is under the floor of {percent(floor)}, which no back-off can lower."
    )
    diverged = entries.summary.diverged[entry]
    if diverged > allowed / 2:
        return f"{fact} {percent(diverged)} of the rollouts diverged."

    chosen = np.array([entry])
    goal = _GOAL_SHARE * allowed
    options = []
    if ambiguity.radius is not None and not (entries.on_draws and ambiguity.shift_sizes):
        radius = largest_radius(ambiguity, lambda ball: entries.floors(ball, chosen, delta)[0] <= goal)
        if radius:
            options.append(f"a radius of at most {round_down(radius, _DIGITS):g}")
    if delta is not None:
        set_floor = entries.floors(ambiguity, chosen, None)[0]  # Without the sampling error
        if set_floor < goal:
            options += _more_samples(entries, entry, floor - set_floor, goal - set_floor, delta)
        elif not options and ambiguity.radius is not None:
            radius = round_down(ambiguity.radius * goal / set_floor / 2, _DIGITS)
            samples = _round_up(-_MODERATE_SAMPLES * math.log(delta) / goal)
            if _is_accepted(entries, samples):
                options.append(f"a radius of {radius:g} with about {samples:,} samples")
    if entries.floors(ambiguity, chosen, None)[0] >= goal:
        outliers = ambiguity.shift_sizes.outliers if ambiguity.shift_sizes else 0.0
        options.append(
            f"outliers of at most {round_down(outliers * goal / floor, _DIGITS):g}"
            if outliers
            else _WITHOUT_FLOOR
        )
    if len(first_entries) and entries.floors(ambiguity, first_entries, delta).max() <= goal:
        samples = entries.planned or entries.counts[first_entries].min()
        options.append(f'one step alone (scope="first_step"), which has {samples:,} samples')
    if _ROOM * floor < 1:
        options.append(f"a {argument} of {percent(_ROOM * floor)} or more")
    options.append("a support that ends at or under the limit, if the margin truly cannot pass it")
    return f"{fact} What would do: {'; or '.join(options)}."


def _more_samples(entries: MarginTable, entry: int, error: float, room: float, delta: float) -> list[str]:
    """The sampling `error` of an entry falls at least as fast as 1/√n, and must fit into `room`."""
    count = entries.planned or entries.counts[entry]
    needed = min(count * (error / room) ** 2, -_AMPLE_SAMPLES * math.log(delta) / room)
    enough = _round_up(max(needed, _LEAST_GAIN * count))
    if not _is_accepted(entries, enough):
        return []
    return [f"about {enough:,} samples in place of {count:,} ({_round_up(enough / count):,} times the data)"]


def _is_accepted(entries: MarginTable, samples: int) -> bool:
    """Whether so many samples are within the size limit."""
    return samples <= (entries.most_samples or MOST_MARGINS // len(entries.values))


def _round_up(value: float) -> int:
    """To `_DIGITS` digits, and a whole number."""
    unit = 10 ** max(math.floor(math.log10(value)) + 1 - _DIGITS, 0)
    return math.ceil(value / unit) * unit
