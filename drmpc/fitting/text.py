"""A fitted process in words."""

from collections.abc import Iterable

from drmpc.fitting.process.process import Channel
from drmpc.fitting.process.signals import Kind
from drmpc.fitting.process.terms import Term, Wave, source_of, state_of
from drmpc.fitting.table import Clock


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
    if channel.correction.terms:
        lines.append(f"{label}: both are corrected for the memory that is left in the small surprises")
    return lines


def _drivers(label: str, terms: Iterable[Term], clock: Clock) -> list[str]:
    terms = list(terms)
    own = [state for term in terms if (state := state_of(term)) and state.source == label]
    lags = sorted({state.steps for state in own if state.kind is Kind.LAG})
    drivers = [f"its lag{'s' * (len(lags) > 1)} {' '.join(map(str, lags))}"] if lags else []
    drivers += [f"its average over {state.steps} steps" for state in own if state.kind is Kind.AVERAGE]
    drivers += [source_of(term) for term in terms if not isinstance(term, Wave) and source_of(term) != label]
    drivers += [f"a cycle of {clock.describe(term.period)}" for term in terms if isinstance(term, Wave)]
    return list(dict.fromkeys(drivers))
