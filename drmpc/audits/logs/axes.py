"""Tells which axis of an array holds the runs.

A (step, run) array that is read as (run, step) averages the risk over time, so one bad step among many is lost.
A vector beside the arrays may settle it. Otherwise the rows are taken as runs only if the columns follow each other
as steps do, or if all rows are alike, so that no bad step can hide among them.
"""

from collections.abc import Sequence
from enum import Enum, auto

import numpy as np
import scipy

from drmpc._shared.types import Array, Mask
from drmpc.audits.logs.windows import Margins
from drmpc.io.logs.arrays import Arrays, field_names
from drmpc.io.names import folded, matches
from drmpc.risk.statistics.independence import FALSE_ALARM
from drmpc.risk.statistics.serial import OF_SAMPLES, ranks_of

# What the vectors beside an array are called, when they number its steps and when they number its runs
_CLOCKS = {"t", "time", "times", "tout", "tspan", "timestamp", "k", "step", "steps"}
_RUN_LABELS = {"run", "runs", "batch", "episode", "trial", "seed", "seeds", "id"}

_CORNER = 1_000  # So many rows and columns show an order as well as all do.
_CHUNK_VALUES = 500_000  # Bounds the memory of temporary arrays.
_TOP_SHARES = (0.5, 0.1, 0.01)  # A row stands out if it has too many of the columns' highest margins.
_RANK_VARIANCE = 1 / 3  # Of ranks from −1 to 1. Ties only lower it.


class Guess(Enum):
    """Why the rows are taken as runs, where nothing says that they are."""

    BY_CONVENTION = auto()
    AGAINST_CONVENTION = auto()  # MATLAB has time down the rows.


def rows_by_vectors(source: Arrays, shape: Sequence[int], run: str | None, step: str | None) -> str | None:
    """What the rows of arrays of this `shape` are, "runs" or "steps", if the vectors beside them tell.

    Args:
        source: Holds them all.
        shape: That of the arrays.
        run: The name of a vector that numbers the runs, if the user gave one.
        step: Likewise for the steps.

    Raises:
        ValueError: If a vector may be either.
    """
    if not step and matches("step", field_names(source.names)):
        step = "step"
    clocks = {folded(step)} if step else _CLOCKS
    run_labels = {folded(name) for name in field_names([run])} if run else _RUN_LABELS
    vectors = source.with_axes(1)
    rising = {name: vector for name, vector in vectors.items() if _rises(vector)}
    lengths = dict(zip(field_names(list(rising)), map(len, rising.values()), strict=True))
    if step and source.array(step).ndim == 1:  # It may stand in any order.
        lengths[step] = len(source.array(step))
    down = {name for name, length in lengths.items() if length == shape[0]}
    across = {name for name, length in lengths.items() if length == shape[1]}
    clock_is_down = any(folded(name) in clocks for name in down)
    clock_is_across = any(folded(name) in clocks for name in across)
    if clock_is_down != clock_is_across:
        return "steps" if clock_is_down else "runs"
    doubtful = sorted(name for name in down if folded(name) not in run_labels)
    if doubtful:
        raise ValueError(
            f"{source.label}: the arrays are {tuple(shape)}, and {doubtful[0]!r} may be the time of each row. "
            "Set rows to 'steps' if it is, and otherwise to 'runs'"
        )
    if down - across:
        return "runs"
    return "steps" if any(folded(name) in run_labels for name in across - down) else None


def _rises(vector: np.ndarray) -> bool:
    return vector.dtype.kind in "fiumMU" and bool((vector[1:] > vector[:-1]).all())


def check_guess(guess: Guess, margins: Margins, *, is_joint: bool) -> str:
    """Check that the rows may be taken as runs, and return the certificate's note on that.

    Args:
        guess: Why they were.
        margins: (row, column), by limit.
        is_joint: Whether a risk over a whole run is asked for, which grows with the number of steps.

    Raises:
        ValueError: If the rows may be steps, and the risk would then be higher.
    """
    rows, columns = next(iter(margins.values())).shape
    is_shown = any(map(_has_steps_across, margins.values()))
    if not is_shown and (doubt := _doubt(guess, margins, is_joint)):
        raise ValueError(
            f"the arrays are {(rows, columns)}, and nothing shows which axis is time. {doubt}. "
            f"Set rows to 'steps' for {columns:,} runs of {rows:,} steps, or to 'runs' for {rows:,} runs"
        )
    return (
        f"The rows are taken as {rows:,} runs of {columns:,} steps. If they are steps, set rows to 'steps'."
    )


def _doubt(guess: Guess, margins: Margins, is_joint: bool) -> str:
    if guess is Guess.AGAINST_CONVENTION:
        return "MATLAB mostly has it down the rows"
    if is_joint:
        return "The risk of a whole run depends on that"
    for limit, values in margins.items():
        if _rows_differ(values, FALSE_ALARM / len(margins)):
            return (
                f"Some rows come nearer to {limit!r} than others, and as steps they would have a higher risk"
            )
    return ""


def _has_steps_across(margins: Array) -> bool:
    """Whether neighbouring columns are tied to each other beyond chance, and more than neighbouring rows are."""
    corner = margins[:_CORNER, :_CORNER]
    across, standard_error = _memory(corner)
    down, _ = _memory(corner.T)
    return across > max(-scipy.special.ndtri(FALSE_ALARM / 2) * standard_error, OF_SAMPLES.correlation, down)


def _memory(values: Array) -> tuple[float, float]:
    """How far von Neumann's ratio along the rows is from 1, and its standard error if the columns have no order.

    The ratio compares the differences between neighbours with those between any two. It takes the ranks within each
    column, so that a level of a column's own, as a run may have, counts for nothing.
    """
    ranks = ranks_of(values.T)
    of_any_two = 2 * ranks.var(axis=0, ddof=1)
    if not of_any_two.any():
        return 0.0, np.inf
    of_neighbours = np.square(np.diff(ranks, axis=0)).mean(axis=0)
    total = of_any_two.sum()
    standard_error = np.sqrt(of_any_two @ of_any_two / len(ranks)) / total
    return float(abs(1 - of_neighbours.sum() / total)), float(standard_error)


def _rows_differ(margins: Array, level: float) -> bool:
    """Whether the rows' ranks scatter (Friedman's test), or one row has too many high margins or violations.

    Margins that are all independent seem to with a chance of at most about `level`.
    """
    rows, columns = margins.shape
    rank_sums = np.zeros(rows)
    counts = np.zeros((len(_TOP_SHARES) + 1, rows))
    chunk = max(_CHUNK_VALUES // rows, 1)
    for start in range(0, columns, chunk):
        part = margins[:, start : start + chunk].T
        ranks = ranks_of(part) / rows
        events: list[Mask] = [part > 0, *(ranks > 1 - 2 * share for share in _TOP_SHARES)]
        rank_sums += ranks.sum(axis=0)
        counts += np.sum(events, axis=1)

    level_of_each = level / (len(counts) + 1)
    scatter = rank_sums @ rank_sums / (columns * _RANK_VARIANCE)
    by_chance = scipy.special.chdtri(rows - 1, level_of_each)
    # Columns with rates of their own only make a count less variable than the binomial one.
    chances = scipy.stats.binom.sf(counts.max(axis=1) - 1, columns, counts.mean(axis=1) / columns)
    return bool(
        scatter > max(by_chance, OF_SAMPLES.inflation * (rows - 1)) or rows * chances.min() < level_of_each
    )
