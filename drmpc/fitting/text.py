"""A fitted process in words, and what in a log may have spoilt it."""

from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING

import numpy as np

from drmpc._shared.types import Array
from drmpc.fitting.clock import Clock
from drmpc.fitting.process.process import Channel, Filtered
from drmpc.fitting.process.signals import Kind
from drmpc.fitting.process.terms import Term, Wave, sources_of, states_of

if TYPE_CHECKING:
    import pandas as pd

_MOST_REPEATS = 0.2  # The share of steps that repeat the value before, from which that is the likely cause
# In mean absolute innovations. Student's law with 3 degrees of freedom gets there once in 16,000.
_GLITCH = 30.0


def suspects(series: Mapping[str, Array], filtered: Filtered, times: "pd.Index") -> list[str]:
    """Causes of a refusal that no other term would mend, each with its way forward."""
    lines = []
    for label, values in series.items():
        changes = np.diff(values)
        repeats = np.mean(changes[np.isfinite(changes)] == 0)
        if repeats > _MOST_REPEATS:
            lines.append(
                f"{label} keeps its value in {repeats:.0%} of the steps, which no mean and spread describe. If the log "
                "holds each reading for several rows, read it at a longer interval=. If these are spells, as of dry "
                "weather, pass whole days as trajectories to dr.Uncertainty."
            )
        sizes = np.abs(filtered.innovations[label])
        if np.nanmax(sizes) > _GLITCH * np.nanmean(sizes):
            lines.append(
                f"At {times[np.nanargmax(sizes)]}, {label} has {np.nanmax(sizes) / np.nanmean(sizes):.0f} times its "
                "usual surprise. If that is a bad reading, make it and its like gaps."
            )
    return lines


def channel_lines(label: str, channel: Channel, clock: Clock) -> list[str]:
    """What its mean and its spread follow."""
    mean = _drivers(label, channel.mean.weights, clock)
    spread = _drivers(label, channel.spread.log_usual.weights, clock)
    if channel.spread.sizes:
        spread.append("the size of its recent surprises")
    lines = [
        f"{label}: the mean " + (f"follows {', '.join(mean)}" if mean else "is constant"),
        f"{label}: the spread " + (f"follows {', '.join(spread)}" if spread else "is constant"),
    ]
    correction = channel.correction
    if correction.shift.weights or correction.log_stretch.weights:
        lines.append(f"{label}: both are corrected for the memory that is left in the small surprises")
    if correction.skew.weights:
        skew = _drivers(label, correction.skew.weights, clock) or ["its recent surprises"]
        lines.append(f"{label}: the skew follows {', '.join(skew)}")
    return lines


def _drivers(label: str, terms: Iterable[Term], clock: Clock) -> list[str]:
    terms = list(terms)
    own = [state for term in terms for state in states_of(term) if state.source == label]
    lags = sorted({state.steps for state in own if state.kind is Kind.LAG})
    drivers = [f"its lag{'s' * (len(lags) > 1)} {' '.join(map(str, lags))}"] if lags else []
    drivers += [f"its average over {state.steps} steps" for state in own if state.kind is Kind.AVERAGE]
    drivers += [source for term in terms for source in sources_of(term) if source != label]
    drivers += [f"a cycle of {clock.describe(term.period)}" for term in terms if isinstance(term, Wave)]
    return list(dict.fromkeys(drivers))
