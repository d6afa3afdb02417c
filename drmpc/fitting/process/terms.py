"""The terms of which a disturbance's mean and the logarithm of its spread are sums.

Each is written once, for arrays and for symbols: `library` is NumPy or CasADi.
"""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from itertools import pairwise
from types import ModuleType
from typing import TypeAlias

import casadi as ca
import numpy as np

from drmpc._shared.types import Array
from drmpc.fitting.process.signals import CLOCK, Kind, State

Value: TypeAlias = "Array | ca.SX"
Signals: TypeAlias = "Mapping[str, Value]"

# Close together at the ends, where a spread that is proportional to a forecast changes fastest
_KNOT_LEVELS = (0.0, 0.02, 0.1, 0.3, 0.5, 0.7, 0.9, 0.98, 1.0)


@dataclass(frozen=True)
class Past:
    """An added state."""

    state: State

    def value(self, signals: Signals, library: ModuleType) -> Value:
        return signals[self.state.name]


@dataclass(frozen=True)
class Known:
    """A known quantity, less its `mean`."""

    label: str
    mean: float

    def value(self, signals: Signals, library: ModuleType) -> Value:
        return signals[self.label] - self.mean


@dataclass(frozen=True)
class Change:
    """How far a known quantity has moved since the step before, in either direction."""

    known: Known

    @property
    def state(self) -> State:
        return State(self.known.label, Kind.LAG, 1)

    def value(self, signals: Signals, library: ModuleType) -> Value:
        return library.fabs(self.known.value(signals, library) - signals[self.state.name])


@dataclass(frozen=True)
class Outcome:
    """What came of a forecast in the step before, if the disturbance is its error with this `sign`."""

    forecast: State
    error: State
    sign: int

    def value(self, signals: Signals, library: ModuleType) -> Value:
        return signals[self.forecast.name] + self.sign * signals[self.error.name]


Driver: TypeAlias = Past | Known | Change | Outcome


@dataclass(frozen=True)
class Wave:
    """A sine or cosine that goes round `harmonic` times in `period` steps."""

    period: float
    harmonic: int
    is_sine: bool

    def value(self, signals: Signals, library: ModuleType) -> Value:
        angle = 2 * math.pi * self.harmonic / self.period * signals[CLOCK]
        return library.sin(angle) if self.is_sine else library.cos(angle)

    def slope(self, signals: Signals) -> ca.SX:
        """Its change in a step, at a clock that is a symbol."""
        return ca.jacobian(self.value(signals, ca), signals[CLOCK])


@dataclass(frozen=True)
class Curve:
    """A Legendre polynomial in a term's rank, which runs from −1 to 1. It is flat beyond the logged range.

    Attributes:
        of: The term.
        degree: The polynomial's.
        knots: Rising values of the term.
        ranks: Their ranks, between which it interpolates.
    """

    of: Driver
    degree: int
    knots: tuple[float, ...]
    ranks: tuple[float, ...]

    @classmethod
    def up_to(cls, degree: int, of: Driver, signals: Mapping[str, Array]) -> list["Curve"]:
        """The curves of degree 1 to `degree`, or as many as the term's distinct values allow."""
        values = of.value(signals, np)
        knots, places = np.unique(np.nanquantile(values, _KNOT_LEVELS), return_inverse=True)
        ranks = 2 * np.bincount(places, _KNOT_LEVELS) / np.bincount(places) - 1
        degrees = range(1, min(degree + 1, len(knots)))
        return [cls(of, degree, tuple(knots.tolist()), tuple(ranks.tolist())) for degree in degrees]

    def value(self, signals: Signals, library: ModuleType) -> Value:
        given = self.of.value(signals, library)
        rank = self.ranks[0]
        for (left, right), rise in zip(pairwise(self.knots), np.diff(self.ranks).tolist(), strict=True):
            rank = rank + rise / (right - left) * (library.fmin(library.fmax(given, left), right) - left)
        # fmin and fmax pass over a NaN, which marks a gap.
        return self.at_rank(rank) + 0 * given

    def at_rank(self, rank: Value) -> Value:
        lower: Value | float = 1.0
        polynomial = rank
        for degree in range(1, self.degree):  # Bonnet's recursion
            higher = ((2 * degree + 1) * rank * polynomial - degree * lower) / (degree + 1)
            lower = polynomial
            polynomial = higher
        return polynomial


Term: TypeAlias = Driver | Wave | Curve


def columns_of(terms: Iterable[Term], signals: Mapping[str, Array]) -> Array:
    """Those of a regression, (column, row): a constant, followed by the `terms`."""
    return np.array([np.ones(len(signals[CLOCK])), *(term.value(signals, np) for term in terms)])


def lag_of(term: Term) -> int:
    """How many steps old a past value is, or 0 for any other term."""
    return term.state.steps if isinstance(term, Past) and term.state.kind is Kind.LAG else 0


def states_of(term: Term) -> list[State]:
    """The added states that a term reads."""
    if isinstance(term, Curve):
        return states_of(term.of)
    if isinstance(term, Outcome):
        return [term.forecast, term.error]
    return [term.state] if isinstance(term, Past | Change) else []


def sources_of(term: Term) -> list[str]:
    """The labels of the disturbances and known quantities that a term reads."""
    if isinstance(term, Curve):
        return sources_of(term.of)
    return [term.label] if isinstance(term, Known) else [state.source for state in states_of(term)]


@dataclass(frozen=True)
class Sum:
    """constant + Σ weight × term."""

    constant: float
    weights: Mapping[Term, float]

    @classmethod
    def of(cls, terms: Iterable[Term], weights: Array) -> "Sum":
        """From the constant followed by each term's weight. Terms whose weight is 0 are left out."""
        constant, *others = weights.tolist()
        return cls(constant, {term: weight for term, weight in zip(terms, others, strict=True) if weight})

    def value(self, signals: Signals, library: ModuleType) -> Value:
        total = self.constant + 0 * signals[CLOCK]
        for term, weight in self.weights.items():
            total = total + weight * term.value(signals, library)
        return total
