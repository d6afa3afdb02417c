"""Sorts the rows of a long table into runs and steps, and leaves a gap wherever its clock jumps."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from drmpc._shared.types import Array, Indices
from drmpc.io.csv_dialect import folded

MAX_VALUES = 50_000_000


@dataclass(frozen=True, eq=False)
class Runs:
    """A log as one (run, step) array for each quantity.

    Attributes:
        values: By quantity. NaN stands where a value is missing, and after the end of a run.
        lengths: The steps of each run.
        names: What the log calls each run.
        first_step: How the log numbers the first step.
        layout: How the log was laid out, for the record.
        notes: What the certificate should say about how it was read.
    """

    values: dict[str, Array]
    lengths: Indices
    names: Sequence[object]
    first_step: int
    layout: str
    notes: tuple[str, ...] = ()


class Column(NamedTuple):
    """The run or the step of each row."""

    name: str
    cells: np.ndarray


def from_rows(
    label: str, quantities: Mapping[str, Array], run: Column | None, step: Column | None, layout: str
) -> Runs:
    """The runs of a long table. Without `run` it is one run, and without `step` the rows count in order."""
    import pandas as pd

    count = len(next(iter(quantities.values())))
    for column in (run, step):
        if column and (column.cells.shape != (count,) or pd.isna(column.cells).any()):
            raise ValueError(f"{label}: {column.name!r} must have a value in each of the {count} rows")
    codes, names = _run_codes(label, run, count)
    clock = _clock(label, step.cells) if step else _row_numbers(codes)

    order = np.lexsort((clock, codes))
    codes = codes[order]
    clock = clock[order]
    repeats = np.flatnonzero((np.diff(codes) == 0) & (np.diff(clock) == 0))
    if len(repeats):
        row = repeats[0]
        subject = f"run {names[codes[row]]}" if run else "there is no column of runs (set run), and it"
        raise ValueError(f"{label}: {subject} has step {clock[row]:g} twice")

    places = _places(codes, clock)
    span = places.max() + 1
    if len(names) * span * len(quantities) > MAX_VALUES:
        raise ValueError(
            f"{label}: {len(names):,} runs that span {span:,.0f} steps, gaps included, are more than the "
            f"limit of {MAX_VALUES:,} values"
        )
    steps = places.astype(np.int64)
    values = {name: np.full((len(names), int(span)), np.nan) for name in quantities}
    for name, array in values.items():
        array[codes, steps] = quantities[name][order]
    last_rows = np.cumsum(np.bincount(codes)) - 1
    return Runs(values, steps[last_rows] + 1, names, _first_step(clock, places), layout)


def _run_codes(label: str, run: Column | None, count: int) -> tuple[Indices, list[object]]:
    """The number of each row's run, and the names of the runs."""
    import pandas as pd

    if run is None:
        return np.zeros(count, np.int64), [1]
    codes, names = pd.factorize(run.cells)
    if len({folded(str(name)) for name in names}) < len(names):
        raise ValueError(
            f"{label}: some runs' names differ only in letter case or spaces; spell each one way"
        )
    return codes, list(names)


def _row_numbers(codes: Indices) -> Array:
    """Counts the rows of each run from 1."""
    import pandas as pd

    return pd.Series(codes).groupby(codes).cumcount().to_numpy() + 1.0


def _clock(label: str, steps: np.ndarray) -> Array:
    """Step numbers as they are, and times as seconds from the earliest."""
    import pandas as pd

    is_numeric = steps.dtype.kind in "fiu"
    if is_numeric and np.isfinite(steps).all():
        return steps.astype(float)
    times = pd.to_datetime(pd.Series(steps), format="ISO8601", utc=True, errors="coerce")
    if is_numeric or times.isna().any():
        found = steps[times.isna().argmax()]
        raise ValueError(f"{label}: steps must be numbers or times like 2024-01-31 12:00:00, got {found!r}")
    return (times - times.min()).dt.total_seconds().to_numpy()


def _places(codes: Indices, clock: Array) -> Array:
    """The step of each sorted row within its run, as floats, since a jump can be too long for an integer."""
    starts = np.flatnonzero(np.diff(codes, prepend=-1))
    within_run = np.diff(codes) == 0
    if not within_run.any():
        return np.zeros(len(clock))
    if len(starts) > 1 and (clock % 1).any() and len(np.unique(clock)) * len(starts) == len(clock):
        return np.arange(len(clock), dtype=float) - starts[codes]  # All runs have the same uneven times.

    jumps = np.diff(clock)
    spacing = np.quantile(jumps[within_run], 0.5, method="lower")
    advances = np.where(within_run, np.maximum(np.round(jumps / spacing), 1), 0)
    elapsed = np.concatenate([[0], np.cumsum(advances)])
    places = elapsed - elapsed[starts][codes]

    # If runs mostly start together, a late one lacks its first steps. Otherwise the clock is the calendar's.
    delays = np.round((clock[starts] - clock.min()) / spacing)
    start_together = (delays == 0).sum() >= max(len(starts) / 2, 2)
    return places + delays[codes] if start_together else places


def _first_step(clock: Array, places: Array) -> int:
    """The log's own number for the first step if its clock counts steps, and otherwise 1."""
    offsets = clock - places
    counts_steps = (offsets == np.round(offsets[0])).all()
    return int(offsets[0]) if counts_steps else 1
