"""What is known when a step begins, by name: the added states, the known quantities and the clock.

Each added state is 0 at rest. The same names hold arrays over a log, and CasADi symbols in a model.
"""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from enum import Enum
from typing import NamedTuple

import numpy as np
import scipy

from drmpc._shared.types import Array, Indices, Mask

CLOCK = "cycle_clock"  # The steps since the first row of the fitted log


class Kind(Enum):
    """What an added state holds of its source."""

    LAG = "lag"  # Its value `steps` steps ago, less its mean
    AVERAGE = "average"  # A running average of that, over about so many steps
    SIZE = "size"  # A running average of its surprises' size over their usual size, less 1
    SIGN = "sign"  # A running average of tanh(surprise / spread)
    STRENGTH = "strength"  # A running average of the absolute value of that, less a half


class State(NamedTuple):
    """An added state. Its `source` is a disturbance or a known quantity."""

    source: str
    kind: Kind
    steps: int

    @property
    def name(self) -> str:
        return f"{stem(self.source)}_{self.kind.value}{self.steps}"


@dataclass(frozen=True)
class Series:
    """Columns over the same steps, with NaN in the gaps.

    Attributes:
        disturbances: By label, what is modelled. A row holds the value that acts from its time to the next.
        known: By label, what is known when that step begins.
        clock: The steps since the first row of the fitted log.
    """

    disturbances: Mapping[str, Array]
    known: Mapping[str, Array]
    clock: Array

    def __getitem__(self, rows: slice) -> "Series":
        return Series(
            {label: values[rows] for label, values in self.disturbances.items()},
            {label: values[rows] for label, values in self.known.items()},
            self.clock[rows],
        )

    def from_step(self, first: float) -> "Series":
        """The same rows, with the clock at `first` in the first of them."""
        return replace(self, clock=first + np.arange(len(self.clock), dtype=float))

    def signals(self, states: Iterable[State], means: Mapping[str, float]) -> dict[str, Array]:
        """The known quantities, the clock, and those of the `states` that are lags or averages."""
        states = [state for state in states if state.kind in (Kind.LAG, Kind.AVERAGE)]
        columns = {**self.disturbances, **self.known}
        longest = max((state.steps for state in states if state.kind is Kind.LAG), default=0)
        before = np.full(longest, np.nan)
        padded = {
            label: np.concatenate([before, columns[label] - means[label]])
            for label in {state.source for state in states}
        }
        signals = {**self.known, CLOCK: self.clock}
        for state in states:
            values = padded[state.source]
            if state.kind is Kind.LAG:
                signals[state.name] = values[longest - state.steps : -state.steps]
            else:
                signals[state.name] = average_before(values[longest:], state.steps)
        return signals


def stem(label: str) -> str:
    """A label such as "w[0]" as the start of a name."""
    return label.replace("[", "_").replace("]", "")


def runs_of(is_seen: Mask) -> Indices:
    """For each step, how many in a row have been seen up to and including it."""
    steps = np.arange(len(is_seen))
    return steps - np.maximum.accumulate(np.where(is_seen, -1, steps))


def running_average(values: Array, steps: int) -> Array:
    """a⁺ = a + (value − a) / steps along the last axis, from a = 0. Each entry is a before its own value."""
    return np.asarray(scipy.signal.lfilter([0, 1 / steps], [1, 1 / steps - 1], values))


def average_before(values: Array, steps: int) -> Array:
    """The `running_average` of values with gaps, over which it stands still."""
    is_seen = np.isfinite(values)
    averages = running_average(np.append(values[is_seen], 0.0), steps)
    return averages[np.cumsum(is_seen) - is_seen]
