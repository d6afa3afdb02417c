"""What would make a certificate hold: a smaller radius, or more samples."""

import math
from collections.abc import Callable
from dataclasses import replace

import numpy as np

from drmpc._shared.text import percent
from drmpc.risk.certificates.margin_table import MarginTable
from drmpc.risk.sets.base import AmbiguitySet, RadiusBall


def largest_radius(ambiguity: AmbiguitySet, holds: Callable[[AmbiguitySet], bool]) -> float | None:
    """The largest radius, within 1%, for which `holds`; None if there is none."""
    if not isinstance(ambiguity, RadiusBall):
        raise ValueError(f"{ambiguity!r} has no radius")
    if not holds(replace(ambiguity, radius=0.0)):
        return None
    low, high, radius = 0.0, np.inf, ambiguity.radius or 0.01
    for _ in range(40):
        low, high = (radius, high) if holds(replace(ambiguity, radius=radius)) else (low, radius)
        if high <= 1.01 * low:
            return low
        radius = 4 * low if high == np.inf else math.sqrt(low * high) or high / 4
    return low if high < np.inf else np.inf


def floor_advice(
    entries: MarginTable,
    entry: int,
    ambiguity: AmbiguitySet,
    allowed: float,
    floor: float,
    delta: float | None,
) -> str:
    """Say that `allowed` is under the `floor` of an entry, and name settings that leave room to back off."""
    chosen, goal, count = np.array([entry]), 0.9 * allowed, entries.counts[entry]
    fact = f"max_risk {percent(allowed)} is under the floor of {percent(floor)}, which no back-off can lower."
    if entries.summary.diverged[entry] > 0.5 * allowed:
        return f"{fact} {percent(entries.summary.diverged[entry])} of the rollouts diverged."
    options, shift_alone = [], entries.floors(ambiguity, chosen, None)[0]
    if isinstance(ambiguity, RadiusBall):
        radius = largest_radius(ambiguity, lambda ball: entries.floors(ball, chosen, delta)[0] <= goal)
        if radius:
            options.append(f"a radius of at most {_round_down(radius):g}")
    if delta is not None and shift_alone < goal:
        # The sampling error falls at least as fast as 1/√n.
        needed = min(
            count * ((floor - shift_alone) / (goal - shift_alone)) ** 2,
            -20 * math.log(delta) / (goal - shift_alone),
        )
        enough = _round_up(max(needed, 1.5 * count))
        options.append(
            f"about {enough:,} samples in place of {count:,} ({_round_up(enough / count):,} times the data)"
        )
        # A rollout on a recorded series uses a row at each step, so the first step has the most samples.
        richest = np.flatnonzero(entries.counts == entries.counts.max())
        if entries.counts.max() > count and entries.floors(ambiguity, richest, delta).max() <= goal:
            options.append(f'one step alone (scope="first_step"), which has {entries.counts.max():,} samples')
    if not options and delta is not None and isinstance(ambiguity, RadiusBall):
        radius = _round_down(0.5 * ambiguity.radius * goal / shift_alone)
        options.append(
            f"a radius of {radius:g} with about {_round_up(-10 * math.log(delta) / goal):,} samples"
        )
    if 1.1 * floor < 1:
        options.append(f"a max_risk of {percent(1.1 * floor)} or more")
    options.append("a support that ends at or under the limit")
    return f"{fact} What would do: {'; or '.join(options)}."


def _round_down(value: float) -> float:
    unit = 10.0 ** (math.floor(math.log10(value)) - 1)
    return math.floor(value / unit) * unit


def _round_up(value: float) -> int:
    unit = 10 ** max(math.floor(math.log10(value)) - 1, 0)
    return math.ceil(value / unit) * unit
