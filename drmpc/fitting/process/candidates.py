"""The terms among which a fit chooses, each with the penalty that it must outweigh.

A term enters if it raises twice the log-likelihood by its penalty. One of many alike, such as a long lag, a high
harmonic or another disturbance, pays twice the logarithm of its number on top, so that few enter by chance however
many are tried.
"""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

from drmpc._shared.types import Array
from drmpc.fitting.process.periods import Period, harmonics
from drmpc.fitting.process.signals import Kind, State
from drmpc.fitting.process.terms import Change, Curve, Driver, Known, Outcome, Past, Term, Wave, lag_of

# What a spread can follow, besides known quantities
TIME = "time"
RECENT = "recent"
LEVEL = "level"

STATED = -math.inf
PENALTY = 6.0  # By chance, 1.4% of terms gain as much.
_NONLINEAR_PENALTY = 12.0  # For a curve where a line would do, or in a state. By chance, 0.05% gain as much.
_CORRECTION_PENALTY = 3.0  # Once a correction is needed at all, a further term costs little.
_MOST_KNOWN_LAGS = 8  # A forecast's error needs as many lags of the forecast as the quantity has memory.
_SHORT_MEMORY = 2
_DEGREE = 4
_CHANGE_DEGREE = 2

# The lengths of the running averages, in steps. Those of the values stand in for moving-average terms and drift.
_AVERAGES = (4, 16, 64, 256)
_SIZES = (1, 4, 16, 64, 256)
_CORRECTIONS = (1, 2, 3, 6, 16, 64)
_ROWS_PER_AVERAGE = 8  # In lengths of the average


@dataclass(frozen=True)
class Structure:
    """What the user states. None leaves it to the data.

    Attributes:
        memory: The number of lags.
        periods: Those of the cycles, in steps.
        spread: What the spread follows: `TIME`, `RECENT`, `LEVEL` or the labels of known quantities.
        calendar: The periods that are tried first if `periods` is None.
    """

    memory: int | None = None
    periods: Sequence[float] | None = None
    spread: Sequence[str] | None = None
    calendar: Sequence[float] = ()


@dataclass(frozen=True)
class Candidates:
    """The candidates for each part of a disturbance's model.

    Attributes:
        structure: What the user states.
        labels: The disturbances.
        known: The known quantities.
        longest: The longest lag that the log allows.
        rows: How many rows are fitted.
    """

    structure: Structure
    labels: Sequence[str]
    known: Sequence[Known]
    longest: int
    rows: int

    @cached_property
    def past(self) -> list[State]:
        """The lags and averages that any candidate reads."""
        lags = range(1, max(self.longest, 1) + 1)
        states = [State(label, Kind.LAG, steps) for label in self.labels for steps in lags]
        states += [
            State(one.label, Kind.LAG, steps) for one in self.known for steps in lags[:_MOST_KNOWN_LAGS]
        ]
        return states + [
            state for label in self.labels for state in self._averages(label, Kind.AVERAGE, _AVERAGES)
        ]

    @cached_property
    def remembered(self) -> list[State]:
        """Those that a stated memory leaves to the mean."""
        stated = self.structure.memory
        if stated is None:
            return self.past
        return [state for state in self.past if state.kind is Kind.LAG and state.steps <= stated]

    def others(self, label: str) -> dict[Term, float]:
        """The terms of the mean that read another disturbance."""
        least = coupling_penalty(len(self.labels))
        sources = set(self.labels) - {label}
        return {
            Past(state): _penalty(state.steps, least) for state in self.remembered if state.source in sources
        }

    def memory(self, label: str, listed: Mapping[Term, float], *, short: bool = False) -> dict[Term, float]:
        """The linear terms of the mean, with those of the `others` that are `listed`.

        A `short` memory is one that cannot take in a cycle.
        """
        sources = {label, *(one.label for one in self.known)}
        terms: dict[Term, float] = dict.fromkeys(self.known, PENALTY)
        for state in self.remembered:
            if state.source in sources:
                is_stated = self.structure.memory is not None and state.source == label
                terms[Past(state)] = STATED if is_stated else _penalty(state.steps)
        terms |= listed
        return {term: one for term, one in terms.items() if not short or lag_of(term) <= _SHORT_MEMORY}

    def mean(
        self,
        label: str,
        listed: Mapping[Term, float],
        signals: Mapping[str, Array],
        periods: Sequence[Period],
    ) -> dict[Term, float]:
        terms = self.memory(label, listed) | waves(periods, is_stated=self.structure.periods is not None)
        curved: list[Known | Past] = list(self.known)
        if self.structure.memory is None:
            curved.append(Past(State(label, Kind.LAG, 1)))
        for term in curved:
            terms |= dict.fromkeys(Curve.up_to(_DEGREE, term, signals), _NONLINEAR_PENALTY)
        return terms

    def spread(
        self, label: str, signals: Mapping[str, Array], periods: Sequence[Period]
    ) -> dict[Term, float]:
        """The terms of the usual spread's logarithm."""
        is_stated = self.structure.spread is not None
        terms = waves(periods, is_stated=is_stated) if self._follows(TIME) else {}
        for known in self.known:
            if self._follows(known.label):
                terms |= _curves(known, signals, PENALTY, is_stated=is_stated)
                terms |= dict.fromkeys(
                    Curve.up_to(_CHANGE_DEGREE, Change(known), signals), _NONLINEAR_PENALTY
                )
                terms |= _outcome_curves(known, label, signals)
        if self._follows(LEVEL):
            terms |= _curves(
                Past(State(label, Kind.LAG, 1)), signals, _NONLINEAR_PENALTY, is_stated=is_stated
            )
        return terms

    def sizes(self, label: str) -> dict[State, float]:
        if not self._follows(RECENT):
            return {}
        penalty = _NONLINEAR_PENALTY if self.structure.spread is None else PENALTY
        return dict.fromkeys(self._averages(label, Kind.SIZE, _SIZES), penalty)

    def correcting_states(self, label: str) -> list[State]:
        """None if the user has stated a memory or a spread, which the correction would add to."""
        if self.structure.memory is not None or not self._follows(RECENT):
            return []
        return self._averages(label, Kind.SIGN, _CORRECTIONS) + self._averages(
            label, Kind.STRENGTH, _CORRECTIONS
        )

    def correction(self, label: str, spread: Iterable[Term]) -> dict[Term, float]:
        """Its own states, and the candidates of the `spread`, whose fit went by the large surprises."""
        terms: dict[Term, float] = {
            Past(state): _CORRECTION_PENALTY for state in self.correcting_states(label)
        }
        return terms | dict.fromkeys(spread, PENALTY) if terms else terms

    def _follows(self, name: str) -> bool:
        return self.structure.spread is None or name in self.structure.spread

    def _averages(self, label: str, kind: Kind, lengths: Iterable[int]) -> list[State]:
        return [State(label, kind, steps) for steps in lengths if _ROWS_PER_AVERAGE * steps <= self.rows]


def coupling_penalty(disturbances: int) -> float:
    """The penalty of another disturbance's last value, or `PENALTY` if there is none."""
    return _penalty(max(disturbances - 1, 1))


def _penalty(number: int, least: float = PENALTY) -> float:
    return least + 2 * math.log(number)


def waves(periods: Sequence[Period], *, is_stated: bool) -> dict[Term, float]:
    terms: dict[Term, float] = {}
    for period in periods:
        for harmonic in harmonics(period.steps):
            penalty = STATED if is_stated and harmonic == 1 else _penalty(harmonic)
            terms[Wave(period.steps, harmonic, is_sine=False)] = penalty
            if 2 * harmonic < period.steps:  # A wave of two steps has no sine.
                terms[Wave(period.steps, harmonic, is_sine=True)] = penalty
    return terms


def _outcome_curves(known: Known, label: str, signals: Mapping[str, Array]) -> dict[Term, float]:
    """Near its bounds a quantity cannot stray far, whatever was forecast. An error is logged with either sign."""
    terms: dict[Term, float] = {}
    for sign in (1, -1):
        outcome = Outcome(State(known.label, Kind.LAG, 1), State(label, Kind.LAG, 1), sign)
        terms |= _curves(outcome, signals, _NONLINEAR_PENALTY, is_stated=False)
    return terms


def _curves(of: Driver, signals: Mapping[str, Array], least: float, *, is_stated: bool) -> dict[Term, float]:
    return {
        curve: STATED if is_stated and curve.degree == 1 else _penalty(curve.degree, least)
        for curve in Curve.up_to(_DEGREE, of, signals)
    }
