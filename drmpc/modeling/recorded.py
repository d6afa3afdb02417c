"""Recorded data as a source of draws: its tables, and the choice of their rows."""

import math
from collections.abc import Mapping
from typing import TYPE_CHECKING, NamedTuple, cast

import numpy as np
import scipy
from numpy.typing import ArrayLike

from drmpc._shared.checks import finite_array
from drmpc._shared.types import Array, Indices
from drmpc.modeling.expressions.layout import entry_labels
from drmpc.modeling.read_only import read_only

if TYPE_CHECKING:
    import pandas as pd

# The kinds of table. All data of one kind shares its rows.
SCENARIO = "scenario"  # One row for each scenario.
STEP = "step"  # One row for each step.

_QUANTILES = (0.01, 0.05, 0.25, 0.5, 0.75, 0.95, 0.99)  # Violations are decided in the tails.
_FALSE_ALARM = 1e-4
_TIED = 1e-6  # A gap in rank that is round-off
_BY_POSITION = "or pass .to_numpy() to go by position"
_MATRICES = (
    ". Flatten matrices as the model reads them. CasADi and do-mpc go by columns: "
    "data.reshape(*data.shape[:-2], -1, order='F')"
)


class Key(NamedTuple):
    """Names one source of an `Uncertainty`."""

    group: str
    name: str

    @property
    def label(self) -> str:
        """As the user wrote it, for errors."""
        return f"{self.group}[{self.name!r}]"


def read_records(key: Key, source: object) -> Array:
    """A checked, read-only copy of a user's data."""
    # Pandas is recognised by these members, so that it need not be imported.
    if hasattr(source, "iloc") and hasattr(source, "columns"):
        source = _ordered_columns(key, cast("pd.DataFrame", source))
    data = finite_array(key.label, source)
    most_axes = 3 if key.group == "per_step" else 2
    if not 1 <= data.ndim <= most_axes or not data.size:
        raise ValueError(
            f"{key.label} must be a distribution, a function that draws, or recorded data with one "
            f"row per sample, got shape {data.shape}{_MATRICES if data.ndim == most_axes + 1 else ''}"
        )
    return read_only(data.copy())


class RowLabels:
    """Pairs the rows of pandas data by their index. The first such data of a table sets the order."""

    def __init__(self) -> None:
        self._first: dict[str, tuple[Key, pd.Index]] = {}

    def aligned(self, key: Key, source: object, data: Array) -> Array:
        """`data`, which was read from `source`, with its rows in the order of its table."""
        if not hasattr(source, "iloc"):
            return data
        index = cast("pd.Series", source).index
        first, order = self._first.setdefault(table_kind(key, data), (key, index))
        if len(index) != len(order) or index.equals(order):  # `count_rows` refuses other lengths.
            return data
        if not (index.is_unique and order.is_unique and order.isin(index).all()):
            raise ValueError(
                f"{first.label} and {key.label} have different indexes, but their rows are drawn together. "
                f"Align them, as pd.concat(..., axis=1, join='inner') does, {_BY_POSITION}"
            )
        return read_only(data[index.get_indexer(order)])


def _ordered_columns(key: Key, frame: "pd.DataFrame") -> "pd.DataFrame | pd.Series":
    """A DataFrame's columns as the entries of a vector or the steps of a trajectory, if their labels say which."""
    columns = list(frame.columns)
    is_named = any(isinstance(column, str | tuple) for column in columns)
    if is_named and len(columns) == 1:
        return frame.iloc[:, 0]
    if len(columns) > 1 and "step" in frame.index.names and key.group == "per_step":
        raise ValueError(
            f"{key.label} has its steps in the index, but each row must be one trajectory. "
            f"Transpose or unstack it, {_BY_POSITION}"
        )
    if not is_named:
        if frame.columns.is_unique and frame.columns.is_monotonic_increasing:
            return frame
        raise ValueError(
            f"{key.label} has columns that are repeated or out of order: {columns}. Sort them, {_BY_POSITION}"
        )
    if key.group == "per_step":
        raise ValueError(
            f"{key.label} has the named columns {columns}, which would be read as the steps of a trajectory. "
            f"Pick one column, {_BY_POSITION}"
        )
    labels = entry_labels(key.name, len(columns))
    if set(columns) != set(labels):
        raise ValueError(
            f"{key.label} has the columns {columns}. Keep one for each entry and name them "
            f"{labels[0]}, {labels[1]} and so on, {_BY_POSITION}"
        )
    return frame[labels]


def table_kind(key: Key, data: Array) -> str:
    """The table that the data belongs to."""
    return STEP if key.group == "per_step" and data.ndim == 1 else SCENARIO


def is_trajectory(key: Key, data: Array) -> bool:
    """Whether each row of the data covers several steps."""
    return key.group == "per_step" and data.ndim > 1


def count_rows(kind: str, table: Mapping[Key, Array]) -> int:
    """The number of rows, on which all of a table's data must agree."""
    counts = {len(data) for data in table.values()}
    if len(counts) > 1:
        found = ", ".join(f"{key.label} has {len(data)}" for key, data in table.items())
        raise ValueError(f"recorded data with one row per {kind} must have equally many rows: {found}")
    return counts.pop()


def choose_rows(total: int, shape: tuple[int, ...], rng: np.random.Generator) -> Indices:
    """Random rows, each used once while they suffice. Exactly `total` scenarios are the rows in order."""
    if shape == (total,):
        return np.arange(total)
    if math.prod(shape) <= total:
        return rng.choice(total, shape, replace=False)
    if len(shape) == 2 and shape[1] <= total:  # The rows suffice for each step on its own.
        steps, count = shape
        return np.array([rng.choice(total, count, replace=False) for _ in range(steps)])
    return rng.integers(total, size=shape)


def given_rows(kind: str, given: ArrayLike, total: int, shape: tuple[int, ...]) -> Indices:
    """A checked copy of the rows that a caller chose."""
    rows = np.array(given)
    is_integer = rows.dtype.kind in "iu"
    if rows.shape != shape or not is_integer or ((rows < 0) | (rows >= total)).any():
        raise ValueError(f"rows[{kind!r}] must hold indices below {total} in shape {shape}")
    return rows


def values_at(key: Key, data: Array, rows: Mapping[str, Indices], steps: int, size: int) -> Array:
    """The data in these rows of its table, (steps, size, count)."""
    if key.group != "per_step":
        values = data.reshape(len(data), -1)[rows[SCENARIO]].T[None]
    elif data.ndim == 1:
        values = data[rows[STEP]][:, None]
    elif data.ndim == 3 and data.shape[2] < size == data[0].size:
        raise ValueError(
            f"{key.label} has size {size}, so its data must be (sample, step, {size}), got {data.shape}{_MATRICES}"
        )
    elif data.shape[1] < steps:
        raise ValueError(
            f"{key.label} holds trajectories of {data.shape[1]} steps, but {steps} are needed. "
            "Record longer ones, or pass a flat array for independent draws"
        )
    else:
        values = np.atleast_3d(data)[rows[SCENARIO], :steps].transpose(1, 2, 0)
    if values.shape[1] != size:
        shape = f"(sample, step, {size})" if key.group == "per_step" else f"(sample, {size})"
        raise ValueError(f"{key.label} has size {size}, so its data must be {shape}, got {data.shape}")
    return values


def is_stationary(trajectories: Array) -> bool:
    """Whether all columns of the (row, step, ...) `trajectories` can pass as samples of one distribution.

    Each column must have the share of values above each of a few pooled quantiles that the others have. The
    rows are independent, so Hoeffding's inequality in its relative-entropy form says what chance allows. Weaker
    differences in level and spread show in stretches of columns.
    """
    rows, steps = trajectories.shape[:2]
    values = trajectories.reshape(rows, steps, -1)
    thresholds = np.quantile(values, _QUANTILES, axis=(0, 1))
    most = math.log(2 * thresholds.size * steps / _FALSE_ALARM) / rows
    for threshold in thresholds:
        shares = (values > threshold).mean(axis=0)
        pooled = shares.mean(axis=0)
        divergence = scipy.special.rel_entr(shares, pooled) + scipy.special.rel_entr(1 - shares, 1 - pooled)
        if divergence.max() > most:
            return False
    ranks = scipy.stats.rankdata(values.reshape(rows * steps, -1), axis=0).reshape(values.shape)
    return all(map(_stretches_agree, (ranks, np.abs(ranks - ranks.mean(axis=(0, 1))))))


def _stretches_agree(scores: Array) -> bool:
    """Student's test, over the rows, that each stretch of columns has the mean score of the whole row."""
    rows, steps, size = scores.shape
    parts = [min(2**power, steps) for power in range(1, (steps - 1).bit_length() + 1)]
    stretches = [part for count in parts for part in np.array_split(scores, count, axis=1)]
    if rows < 2 or not stretches:
        return True
    most = -scipy.special.stdtrit(rows - 1, _FALSE_ALARM / (4 * size * len(stretches)))
    whole = scores.mean(axis=1)
    for stretch in stretches:
        gaps = stretch.mean(axis=1) - whole
        if (np.abs(gaps.mean(axis=0)) > most * gaps.std(axis=0, ddof=1) / math.sqrt(rows) + _TIED).any():
            return False
    return True
