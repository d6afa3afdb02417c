"""A log as runs of steps."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from drmpc._shared.types import Array, Indices
from drmpc.audits.logs.axes import Guess
from drmpc.io.logs.grid import Grid


@dataclass(frozen=True, eq=False)
class Runs:
    """One (run, step) array for each quantity.

    Attributes:
        values: By quantity. NaN stands where a value is missing, and after the end of a run.
        lengths: The steps of each run.
        names: What the log calls each run.
        first_step: How the log numbers the first step.
        layout: How the log was laid out, for the record.
        notes: What the certificate should say about how it was read.
        grid: What a table's rows were put on.
        guess: Why the rows of arrays are taken as runs, if nothing says that they are.
    """

    values: dict[str, Array]
    lengths: Indices
    names: Sequence[object]
    first_step: int
    layout: str
    notes: tuple[str, ...]
    grid: Grid | None = None
    guess: Guess | None = None

    @classmethod
    def on(cls, grid: Grid, layout: str, notes: Sequence[str] = ()) -> "Runs":
        notes = [*notes, *grid.notes]
        if grid.left_out:
            notes.append("Where a step has several readings, the worst counts.")
        names = grid.readings.run_names or [1]
        return cls(grid.values, grid.lengths, names, _first_step(grid), layout, tuple(notes), grid)

    def worst(self, function: Callable[[Mapping[str, Array]], np.ndarray]) -> np.ndarray:
        """(run, step): the largest that a function of the quantities is at any reading, so no peak is lost."""
        return function(self.values) if self.grid is None else self.grid.largest(function)


def _first_step(grid: Grid) -> int:
    """The log's own number for the first step if its clock counts steps, and otherwise 1."""
    clock = grid.readings.clock
    if clock is None or clock.in_seconds:
        return 1
    offsets = clock.values - grid.cells % grid.lengths.max()
    counts_steps = (offsets == np.round(offsets[0])).all()
    return int(offsets[0]) if counts_steps else 1
