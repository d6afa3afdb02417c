"""Runs a fit, frozen, over another log."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from drmpc._shared.types import Array, Mask
from drmpc.fitting.clock import Clock
from drmpc.fitting.process.process import Filtered, Process, innovation_name
from drmpc.fitting.process.signals import CLOCK, Series
from drmpc.fitting.sources.source import Reading, Source
from drmpc.fitting.table import Table
from drmpc.modeling import ControlProblem

if TYPE_CHECKING:
    import pandas as pd

_PHASE_ROWS = 2_000
_PHASES = 48
_OTHER_PHASE = 20.0  # In twice the log-likelihood: by so much another phase must fit better to refute one.


@dataclass(frozen=True, eq=False)
class Stretch:
    """Steps of a log that follow each other without a gap, as `fit.problem` sees them.

    From `added[k]`, with `parameters` and `innovations` from row k on, the model gives the log's disturbances.

    Attributes:
        times: When each step begins.
        parameters: By name, the known values that the log holds and the cycles' clock, (step + H + 1, size). Past
            the log's end or a gap in them, they keep their last value, as a profile does.
        added: The added states when each step begins, (step, added).
        own: The user's own states then, (step, nx). NaN where the log does not tell them.
        innovations: By parameter name, (step,).
    """

    times: "pd.Index"
    parameters: Mapping[str, Array]
    added: Array
    own: Array
    innovations: Mapping[str, Array]

    def __len__(self) -> int:
        return len(self.times)


@dataclass(frozen=True, eq=False)
class Run:
    """A log, and all that the fit makes of it. `is_timed` says whether its times set the clock."""

    index: "pd.Index"
    table: Table
    reading: Reading
    series: Series
    filtered: Filtered
    is_timed: bool


@dataclass(frozen=True, eq=False)
class Replay:
    """What is frozen of a fit.

    Attributes:
        problem: With the added states.
        source: Gives a log's series.
        process: Gives its added states and innovations.
        clock: That of the fitted log.
        needed: The labels of the parameters that a log must hold.
    """

    problem: ControlProblem
    source: Source
    process: Process
    clock: Clock
    needed: Sequence[str]

    def run(self, frame: "pd.DataFrame") -> Run:
        table = Table.of(frame, self.source.model, self.process.known)
        table.require(self.needed, "the fitted model reads it")
        reading = self.source.read(table)
        known = {label: table.columns[label] for label in self.process.known}
        series = Series(reading.values, known, np.arange(table.length, dtype=float))
        first = self.clock.first_step(frame.index)
        series = series.from_step(self._guessed_first_step(series) if first is None else first)
        return Run(frame.index, table, reading, series, self.process.filter(series), first is not None)

    def _guessed_first_step(self, series: Series) -> float:
        """A log without times follows the fitted one or is that one, unless its cycles show that it is neither."""
        if not self.process.periods:
            return self.clock.rows
        head = series[:_PHASE_ROWS]
        others = np.linspace(0, max(self.process.periods), _PHASES, endpoint=False)
        best = min(self.process.deviance(head.from_step(first)) for first in others)
        for first in (self.clock.rows, 0):
            if self.process.deviance(head.from_step(first)) <= best + _OTHER_PHASE:
                return first
        raise ValueError(
            "without times, this log is taken to follow the fitted one directly, but its cycles are at another "
            "phase. Give both logs a column 'time'"
        )

    def stretches(self, frame: "pd.DataFrame") -> list[Stretch]:
        run = self.run(frame)
        parameters = self.problem.model.parameters
        is_whole = run.filtered.is_whole.copy()
        known = {}
        for name, place in parameters.items():
            if all(label in run.table for label in parameters.labels[place]):
                known[name] = np.column_stack(
                    [run.table.columns[label] for label in parameters.labels[place]]
                )
                is_whole &= np.isfinite(known[name]).all(axis=1)
        edges = np.flatnonzero(np.diff(is_whole, prepend=False, append=False))
        return [self._stretch(run, known, start, stop) for start, stop in edges.reshape(-1, 2).tolist()]

    def _stretch(self, run: Run, known: Mapping[str, Array], start: int, stop: int) -> Stretch:
        rows = slice(start, stop)
        length = stop - start + self.problem.horizon + 1
        parameters = {name: _held(values[start : start + length], length) for name, values in known.items()}
        if self.process.periods:
            parameters[CLOCK] = run.series.clock[start] + np.arange(length, dtype=float)[:, None]
        innovations = {
            innovation_name(label): values[rows] for label, values in run.filtered.innovations.items()
        }
        return Stretch(
            run.index[rows], parameters, run.filtered.added(rows), run.reading.states[:, rows].T, innovations
        )


def _held(values: Array, length: int) -> Array:
    """The (step, size) `values` up to their first gap, and then the last of those."""
    is_gap: Mask = np.append(~np.isfinite(values).all(axis=1), True)
    return values[np.minimum(np.arange(length), is_gap.argmax() - 1)]
