"""Arranges a log, long or wide, as one (run, step) array for each quantity."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from drmpc._shared.types import Array
from drmpc.audits.logs.readers import Source
from drmpc.io.csv_dialect import folded, matches

MAX_VALUES = 50_000_000
_NUMBERED = re.compile(r"(.*?)[\s_.]*[\[(]?(\d+)[\])]?")  # T_3, T.3, T3, T[3], T(3) and plain 3
_ANY_QUANTITY = ("", "run", "step", "episode")


@dataclass(frozen=True, eq=False)
class Runs:
    """NaN stands where a value is missing, and after the end of a run."""

    values: dict[str, Array]
    lengths: np.ndarray
    names: Sequence[object]
    first_step: int  # How the log itself numbers the first step.
    layout: str


def arrange(
    source: Source, quantities: Sequence[str], run: str | None, step: str | None, rows: str | None
) -> Runs:
    """`run` and `step` name those columns. `rows` says what the rows of a wide log are, "runs" or "steps"."""
    names = [name.rpartition(".")[2] for name in source.names] if not source.is_table else source.names
    run = run or ("run" if matches("run", names) else None)
    step = step or ("step" if matches("step", names) else None)
    absent = [name for name in quantities if not matches(name, source.names)]
    if source.is_table and absent and not (run and step):
        columns = {name: _numbered(source, name, alone=len(quantities) == 1) for name in absent}
        if all(columns.values()):
            return _wide(
                source, columns, [name for name in quantities if name not in absent], run, step, rows
            )
    data = source.read(quantities, run, step)
    shapes = {name: data[name].shape for name in quantities}
    if len(set(shapes.values())) > 1 or len(shape := shapes[quantities[0]]) > 2 or 0 in shape:
        found = ", ".join(f"{name!r} is {shape}" for name, shape in shapes.items())
        raise ValueError(
            f"{source.label}: quantities must all be vectors or all (run, step) arrays, of one size, but {found}. "
            "Write x[0] for the first entry along the last axis"
        )
    if len(shape) == 1:
        return _long(source.label, data, quantities, run, step)
    if (total := shape[0] * shape[1] * len(quantities)) > MAX_VALUES:
        raise ValueError(f"{source.label}: {total:,} values are more than the limit of {MAX_VALUES:,}")
    lengths = {key: data[name].shape for key, name in (("runs", run), ("steps", step)) if name}
    along = [key for key, size in lengths.items() if size == shape[:1] != shape[1:]]
    turned = (rows or next(iter(along), "runs")) == "steps"
    return _grid({name: data[name].T if turned else data[name] for name in quantities}, None, 1, "arrays")


def _grid(values: dict[str, Array], names: Sequence[object] | None, first_step: int, layout: str) -> Runs:
    count, steps = next(iter(values.values())).shape
    return Runs(
        values, np.full(count, steps), range(1, count + 1) if names is None else names, first_step, layout
    )


def _numbered(source: Source, quantity: str, alone: bool) -> dict[int, str]:
    """The columns of one quantity in a wide table, by their number."""
    parts = [found for name in source.names if (found := _NUMBERED.fullmatch(name))]
    for stem in (quantity, *(_ANY_QUANTITY if alone else ())):
        if len(places := matches(stem, [found[1] for found in parts])) > 1:
            columns = {int(parts[place][2]): parts[place][0] for place in places}
            if len(columns) < len(places):
                raise ValueError(f"{source.label}: two columns of {quantity!r} have the same number")
            return dict(sorted(columns.items()))
    return {}


def _wide(
    source: Source,
    columns: dict[str, dict[int, str]],
    shared: list[str],
    run: str | None,
    step: str | None,
    rows: str | None,
) -> Runs:
    """`shared` quantities have one column, which holds for the whole row."""
    rows = rows or ("runs" if run else "steps" if step else None)
    if rows is None:
        raise ValueError(
            f"{source.label} has numbered columns but none named run or step. Set rows to 'runs' or 'steps'"
        )
    numbers = list(next(iter(columns.values())))
    if any(list(others) != numbers for others in columns.values()):
        raise ValueError(f"{source.label}: the columns of {', '.join(columns)} must have the same numbers")
    data = source.read([*shared, *(name for names in columns.values() for name in names.values())], run, step)
    values = {key: np.column_stack([data[name] for name in names.values()]) for key, names in columns.items()}
    values |= {name: np.tile(data[name][:, None], len(numbers)) for name in shared}
    count = len(values[next(iter(columns))])
    if rows == "steps":
        names, steps = np.array(numbers), data[step] if step else np.arange(1, count + 1)
        values = {name: array.T for name, array in values.items()}
    else:
        names, steps = data[run] if run else np.arange(1, count + 1), np.array(numbers)
    long = {name: array.ravel() for name, array in values.items()}
    long |= {" run": np.repeat(names, len(steps)), " step": np.tile(steps, len(names))}
    return _long(source.label, long, list(values), " run", " step", f"wide, with {rows} as rows")


def _long(
    label: str,
    data: dict[str, np.ndarray],
    quantities: Sequence[str],
    run: str | None,
    step: str | None,
    layout: str = "long",
) -> Runs:
    import pandas as pd

    count = len(data[quantities[0]])
    for name in (run, step):
        if name and (data[name].shape != (count,) or pd.isna(data[name]).any()):
            raise ValueError(f"{label}: {name.strip()!r} must have a value in each of the {count} rows")
    codes, names = pd.factorize(data[run]) if run else (np.zeros(count, int), [1])
    if len({folded(str(name)) for name in names}) < len(names):
        raise ValueError(
            f"{label}: some runs' names differ only in letter case or spaces; spell each one way"
        )
    clock = _clock(label, data[step]) if step else pd.Series(codes).groupby(codes).cumcount().to_numpy() + 1.0
    order = np.lexsort((clock, codes))
    codes, clock = codes[order], clock[order]
    if len(twice := np.flatnonzero((np.diff(codes) == 0) & (np.diff(clock) == 0))):
        where = (
            f"run {names[codes[twice[0]]]} has" if run else "there is no column of runs (set run), and it has"
        )
        raise ValueError(f"{label}: {where} step {clock[twice[0]]:g} twice")
    places = _places(codes, clock)
    if len(names) * (places.max() + 1) * len(quantities) > MAX_VALUES:
        size = f"{len(names):,} runs that span {places.max() + 1:,.0f} steps, gaps included,"
        raise ValueError(f"{label}: {size} are more than the limit of {MAX_VALUES:,} values")
    places = places.astype(int)
    values = {name: np.full((len(names), places.max() + 1), np.nan) for name in quantities}
    for name, array in values.items():
        array[codes, places] = data[name][order]
    starts = clock - places
    first = int(starts[0]) if (starts == np.round(starts[0])).all() else 1
    return Runs(values, places[np.cumsum(np.bincount(codes)) - 1] + 1, list(names), first, layout)


def _clock(label: str, steps: np.ndarray) -> Array:
    import pandas as pd

    if steps.dtype.kind in "fiu" and np.isfinite(steps).all():
        return steps.astype(float)
    times = pd.to_datetime(pd.Series(steps), format="ISO8601", utc=True, errors="coerce")
    if steps.dtype.kind in "fiu" or times.isna().any():
        found = steps[times.isna().argmax()]
        raise ValueError(f"{label}: steps must be numbers or times like 2024-01-31 12:00:00, got {found!r}")
    return (times - times.min()).dt.total_seconds().to_numpy()


def _places(codes: np.ndarray, clock: Array) -> np.ndarray:
    """The step of each sorted row within its run. A jump of the clock leaves a gap."""
    starts, jumps = np.flatnonzero(np.diff(codes, prepend=-1)), np.diff(clock)
    within = np.diff(codes) == 0
    if not within.any():
        return np.zeros(len(clock))
    if len(starts) > 1 and (clock % 1).any() and len(np.unique(clock)) * len(starts) == len(clock):
        return np.arange(len(clock), dtype=float) - starts[codes]  # All runs have the same uneven times.
    spacing = np.quantile(jumps[within], 0.5, method="lower")
    total = np.r_[0, np.cumsum(np.where(within, np.maximum(np.round(jumps / spacing), 1), 0))]
    # If runs mostly start together, a late one lacks its first steps. Otherwise the clock is the calendar's.
    late = np.round((clock[starts] - clock.min()) / spacing)
    together = (late == 0).sum() >= max(len(starts) / 2, 2)
    return total - total[starts][codes] + (late[codes] if together else 0)
