"""A fitted process. Each disturbance d follows

    d = mean + spread × z,   spread = usual spread × (1 + Σ weight × size state),
    z = shift + stretch × (sinh(arsinh(innovation) + skew) − sinh(skew)).

The mean, the shift, the skew and the logarithms of the usual spread and the stretch are sums of terms that are known
when the step begins. The first line is an autoregression with regressors, and an absolute-value GARCH model with
several rates. The second takes out what memory and varying skew are left in z, which is mostly none.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from types import ModuleType
from typing import NamedTuple

import casadi as ca
import numpy as np

from drmpc._shared.types import Array, Mask
from drmpc.fitting.process.signals import CLOCK, Kind, Series, State, average_before, stem
from drmpc.fitting.process.terms import Signals, Sum, Term, Value, Wave, sources_of, states_of

_USUAL_STRENGTH = 0.5  # About the mean of |tanh z|, so that the strength states rest near 0


@dataclass(frozen=True)
class Spread:
    """The mean absolute surprise that is expected at a step.

    Attributes:
        log_usual: Its logarithm while the size states are at rest.
        sizes: The weight of each size state. They add up to less than 1, so the spread stays positive.
    """

    log_usual: Sum
    sizes: Mapping[State, float]

    def usual(self, signals: Signals, library: ModuleType) -> Value:
        return library.exp(self.log_usual.value(signals, library))

    def at(self, signals: Signals, library: ModuleType) -> Value:
        """The spread, where `signals` has the size states."""
        return self.usual(signals, library) * self.factor(signals)

    def factor(self, signals: Signals) -> Value:
        """The spread over the usual one."""
        return 1 + sum(weight * signals[state.name] for state, weight in self.sizes.items())

    def over(self, surprises: Array, signals: dict[str, Array]) -> Array:
        """The spread at each step of a log. It adds the size states to `signals`."""
        usual = self.usual(signals, np)
        for state in self.sizes:
            signals[state.name] = average_before(np.abs(surprises) / usual - 1, state.steps)
        return usual * self.factor(signals)


@dataclass(frozen=True)
class Correction:
    """Turns an innovation into z, by Jones and Pewsey's sinh-arcsinh transformation.

    Attributes:
        shift: The z of an innovation of 0.
        log_stretch: The logarithm of what both tails are stretched by.
        skew: Added to that for the upper tail, and taken from it for the lower.
    """

    shift: Sum
    log_stretch: Sum
    skew: Sum

    @property
    def terms(self) -> list[Term]:
        return [*self.shift.weights, *self.log_stretch.weights, *self.skew.weights]

    def z(self, innovation: ca.SX, signals: Signals) -> ca.SX:
        skewed = innovation
        if self.skew.weights:
            skew = self.skew.value(signals, ca)
            skewed = innovation * ca.cosh(skew) + bend(innovation, ca) * ca.sinh(skew)
        return self.shift.value(signals, ca) + ca.exp(self.log_stretch.value(signals, ca)) * skewed

    def innovation(self, z: Value, signals: Signals, library: ModuleType) -> Value:
        """The inverse of `z`."""
        skewed = (z - self.shift.value(signals, library)) * library.exp(
            -self.log_stretch.value(signals, library)
        )
        return unskewed(skewed, self.skew.value(signals, library), library) if self.skew.weights else skewed


def bend(innovations: Value, library: ModuleType) -> Value:
    """What a small skew adds to them, for each unit of it."""
    return library.sqrt(1 + innovations**2) - 1


def unskewed(values: Value, skew: Value, library: ModuleType) -> Value:
    """The innovations that a `skew` turns into these `values`."""
    return library.sinh(library.asinh(values + library.sinh(skew)) - skew)


def bounded(kind: Kind, z: Value, library: ModuleType) -> Value:
    """What a sign or strength state averages. Like a rank, it gives an outlier no more say than a large value."""
    sign = library.tanh(z)
    return sign if kind is Kind.SIGN else library.fabs(sign) - _USUAL_STRENGTH


@dataclass(frozen=True)
class Channel:
    """The model of one disturbance.

    Attributes:
        mean: What is expected of it.
        spread: How far it strays from that.
        correction: The memory that those two leave.
        is_mean_exact: Whether the mean is a value that the disturbance often has, and so no estimate.
    """

    mean: Sum
    spread: Spread
    correction: Correction
    is_mean_exact: bool = False

    @property
    def terms(self) -> list[Term]:
        return [*self.mean.weights, *self.spread.log_usual.weights, *self.correction.terms]


class Filtered(NamedTuple):
    """A process run over a log. All arrays are by step.

    Attributes:
        states: The added states when each step begins, by name.
        innovations: By label. They are NaN where `is_whole` is not set.
        is_whole: The steps at which all states and disturbances are known.
    """

    states: dict[str, Array]
    innovations: dict[str, Array]
    is_whole: Mask

    def added(self, rows: slice) -> Array:
        """The states at these rows, (step, state)."""
        return (
            np.array([values[rows] for values in self.states.values()])
            .reshape(len(self.states), len(self.is_whole[rows]))
            .T
        )


@dataclass(frozen=True)
class Process:
    """The models of all disturbances.

    Attributes:
        channels: By label.
        means: The mean of each disturbance and known quantity, from which its lags and averages count.
        fitted_count: How many rows went into every weight.
        keeps_last: Whether each disturbance's last value is a state, even if no term reads it.
    """

    channels: Mapping[str, Channel]
    means: Mapping[str, float]
    fitted_count: int
    keeps_last: bool = False

    @cached_property
    def terms(self) -> list[Term]:
        return [term for channel in self.channels.values() for term in channel.terms]

    @cached_property
    def states(self) -> list[State]:
        """The added states. A lag needs all the shorter ones, through which its value travels."""
        states = {state for term in self.terms for state in states_of(term)}
        states.update(state for channel in self.channels.values() for state in channel.spread.sizes)
        if self.keeps_last:
            states.update(State(label, Kind.LAG, 1) for label in self.channels)
        for state in [state for state in states if state.kind is Kind.LAG]:
            states.update(state._replace(steps=steps) for steps in range(1, state.steps))
        sources = list(self.means)
        kinds = list(Kind)
        return sorted(states, key=lambda one: (sources.index(one.source), kinds.index(one.kind), one.steps))

    @cached_property
    def known(self) -> list[str]:
        """The labels of the known quantities that it reads."""
        read = {label for term in self.terms for label in sources_of(term)}
        return [label for label in self.means if label in read and label not in self.channels]

    @cached_property
    def periods(self) -> list[float]:
        """Those of its cycles, in steps."""
        return sorted({term.period for term in self.terms if isinstance(term, Wave)})

    @property
    def longest_lag(self) -> int:
        return max((state.steps for state in self.states if state.kind is Kind.LAG), default=0)

    @property
    def longest_average(self) -> int:
        return max((state.steps for state in self.states if state.kind is not Kind.LAG), default=0)

    def deviance(self, series: Series) -> float:
        """Twice the negative log-likelihood of a log, up to a constant, if the innovations were Laplace's."""
        signals = series.signals(self.states, self.means)
        total = 0.0
        for label, channel in self.channels.items():
            surprises = series.disturbances[label] - channel.mean.value(signals, np)
            spreads = channel.spread.over(surprises, signals)
            total += 2 * np.nansum(np.log(spreads) + np.abs(surprises) / spreads)
        return total

    def filter(self, series: Series) -> Filtered:
        """Run over a log. After a gap the lags are unknown, and the running averages go on where they stood."""
        signals = series.signals(self.states, self.means)
        innovations = {}
        for label, channel in self.channels.items():
            surprises = series.disturbances[label] - channel.mean.value(signals, np)
            z = surprises / channel.spread.over(surprises, signals)
            for state in self.states:
                if state.source == label and state.kind in (Kind.SIGN, Kind.STRENGTH):
                    signals[state.name] = average_before(bounded(state.kind, z, np), state.steps)
            innovations[label] = channel.correction.innovation(z, signals, np)
        states = {state.name: signals[state.name] for state in self.states}
        is_whole = np.ones(len(series.clock), bool)
        for values in (*states.values(), *innovations.values()):
            is_whole &= ~np.isnan(values)
        for values in innovations.values():
            values[~is_whole] = np.nan
        return Filtered(states, innovations, is_whole)

    def innovations(self, values: Signals, signals: Signals) -> dict[str, ca.SX]:
        """By parameter name, those that give the disturbances these `values`, from symbols."""
        signals = {CLOCK: ca.SX(0), **signals}
        innovations = {}
        for label, channel in self.channels.items():
            z = (values[label] - channel.mean.value(signals, ca)) / channel.spread.at(signals, ca)
            innovations[innovation_name(label)] = channel.correction.innovation(z, signals, ca)
        return innovations

    def step(self, signals: Signals) -> tuple[dict[str, ca.SX], dict[str, ca.SX]]:
        """The disturbances by label and the next states by name, from symbols that include the innovations."""
        signals = {CLOCK: ca.SX(0), **signals}
        disturbances = {}
        standardised = {}
        for label, channel in self.channels.items():
            z = channel.correction.z(signals[innovation_name(label)], signals)
            disturbances[label] = channel.mean.value(signals, ca) + channel.spread.at(signals, ca) * z
            standardised[label] = z

        following = {}
        for state in self.states:
            if state.kind in (Kind.LAG, Kind.AVERAGE):
                latest = {**signals, **disturbances}[state.source] - self.means[state.source]
            elif state.kind is Kind.SIZE:
                factor = self.channels[state.source].spread.factor(signals)
                latest = factor * ca.fabs(standardised[state.source]) - 1
            else:
                latest = bounded(state.kind, standardised[state.source], ca)
            if state.steps == 1:
                following[state.name] = latest
            elif state.kind is Kind.LAG:
                following[state.name] = signals[state._replace(steps=state.steps - 1).name]
            else:
                following[state.name] = signals[state.name] + (latest - signals[state.name]) / state.steps
        return disturbances, following


def innovation_name(label: str) -> str:
    """The parameter that a disturbance's innovation is drawn on."""
    return f"{stem(label)}_innovation"
