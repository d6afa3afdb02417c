"""Recognises whether a log is long, wide or made of arrays, and arranges it as runs."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from drmpc.audits.logs.runs import MAX_VALUES, Column, Runs, from_rows
from drmpc.audits.logs.wide import Numbered, check_unread, numbered_columns, with_stem
from drmpc.io.csv_dialect import folded, matches
from drmpc.io.logs.sources import Source, field_names

# What the vectors beside an array are called, when they number its steps and when they number its runs
_CLOCKS = {"t", "time", "times", "tout", "tspan", "timestamp", "k", "step", "steps"}
_RUN_LABELS = {"run", "runs", "batch", "episode", "trial", "seed", "seeds", "id"}


def arrange(
    source: Source, quantities: Sequence[str], run: str | None, step: str | None, rows: str | None
) -> Runs:
    """`run` and `step` name those columns. `rows` says what the rows of a wide log are, "runs" or "steps"."""
    names = source.names if source.is_table else field_names(source.names)
    if not run and matches("run", names):
        run = "run"
    if not step and matches("step", names):
        step = "step"

    absent = [name for name in quantities if not _has_own_column(name, source.names)]
    if source.is_table and absent and not (run and step):
        columns = {name: numbered_columns(source, name, alone=len(quantities) == 1) for name in absent}
        if all(columns.values()):
            shared = [name for name in quantities if name not in absent]
            return _wide(source, columns, shared, run, step, rows)

    data = source.read(quantities, run, step)
    values = {name: data[name] for name in quantities}
    run_column = Column(run, data[run]) if run else None
    step_column = Column(step, data[step]) if step else None
    shape = _common_shape(source.label, values)
    if len(shape) == 2:
        return _arrays(source.label, values, rows or _rows_of_arrays(source, shape, run, step_column))
    runs = from_rows(source.label, values, run_column, step_column, "long")
    if runs.lengths.max() == 1:
        _check_not_wide(source, quantities)
    return runs


def _has_own_column(quantity: str, names: Sequence[str]) -> bool:
    """An exact spelling wins: beside T_0 and T_1, a column t is not the quantity T."""
    if quantity in names:
        return True
    numbered = [name for _, name in with_stem(quantity, names) if name.startswith(quantity)]
    return bool(matches(quantity, names)) and len(numbered) < 2


def _check_not_wide(source: Source, quantities: Sequence[str]) -> None:
    """With one row for each run, T beside T.1 and T.2 is the first of several steps, as pandas names them."""
    unread = [name for name in source.names if name not in quantities]
    for quantity in quantities:
        further = with_stem(quantity, unread)
        if further:
            raise ValueError(
                f"{source.label} has both {quantity!r} and {further[0][1]!r}. If these are steps of one "
                "quantity, give each a number. If not, remove or rename those that are numbered"
            )


def _common_shape(label: str, values: Mapping[str, np.ndarray]) -> tuple[int, ...]:
    shapes = {array.shape for array in values.values()}
    shape = next(iter(shapes))
    if len(shapes) > 1 or len(shape) > 2 or 0 in shape:
        found = ", ".join(f"{name!r} is {array.shape}" for name, array in values.items())
        raise ValueError(
            f"{label}: quantities must all be vectors or all (run, step) arrays, of one size, but {found}. "
            "Write x[0] for the first entry along the last axis"
        )
    return shape


def _rows_of_arrays(
    source: Source, shape: tuple[int, ...], run: str | None, step_column: Column | None
) -> str:
    """Rows are runs, unless the vectors beside the arrays say otherwise. MATLAB has time down the rows."""
    clocks = {folded(step_column.name)} if step_column else _CLOCKS
    run_labels = {folded(name) for name in field_names([run])} if run else _RUN_LABELS
    lengths = source.rising_vectors()
    if step_column is not None and step_column.cells.ndim == 1:  # It may stand in any order.
        lengths[step_column.name] = len(step_column.cells)
    down = {name for name, length in lengths.items() if length == shape[0]}
    across = {name for name, length in lengths.items() if length == shape[1]}
    clock_is_down = any(folded(name) in clocks for name in down)
    clock_is_across = any(folded(name) in clocks for name in across)
    if clock_is_down != clock_is_across:
        return "steps" if clock_is_down else "runs"
    doubtful = sorted(name for name in down if folded(name) not in run_labels)
    if doubtful:
        raise ValueError(
            f"{source.label}: the arrays are {shape}, and {doubtful[0]!r} may be the time of each row. "
            "Set rows to 'steps' if it is, and otherwise to 'runs'"
        )
    return "runs"


def _arrays(label: str, values: dict[str, np.ndarray], rows: str) -> Runs:
    total = sum(array.size for array in values.values())
    if total > MAX_VALUES:
        raise ValueError(f"{label}: {total:,} values are more than the limit of {MAX_VALUES:,}")
    if rows == "steps":
        values = {name: array.T for name, array in values.items()}
    count, steps = next(iter(values.values())).shape
    return Runs(values, np.full(count, steps), names=range(1, count + 1), first_step=1, layout="arrays")


def _wide(
    source: Source,
    columns: dict[str, Numbered],
    shared: list[str],
    run: str | None,
    step: str | None,
    rows: str | None,
) -> Runs:
    """`shared` quantities have one column, which holds for the whole row."""
    if not rows and not run and not step:
        raise ValueError(
            f"{source.label} has numbered columns but none named run or step. Set rows to 'runs' or 'steps'"
        )
    if not rows:
        rows = "runs" if run else "steps"
    numbers = list(next(iter(columns.values())))
    if any(list(others) != numbers for others in columns.values()):
        raise ValueError(f"{source.label}: the columns of {', '.join(columns)} must have the same numbers")

    notes = check_unread(source, columns, [name for name in (*shared, run, step) if name])
    numbered_names = [name for names in columns.values() for name in names.values()]
    data = source.read([*shared, *numbered_names], run, step)
    values = {key: np.column_stack([data[name] for name in names.values()]) for key, names in columns.items()}
    values |= {name: np.tile(data[name][:, None], len(numbers)) for name in shared}

    row_numbers = np.arange(1, len(data[numbered_names[0]]) + 1)
    if rows == "steps":
        run_names = np.array([f"{number:.15g}" for number in numbers])
        steps = data[step] if step else row_numbers
        values = {name: array.T for name, array in values.items()}
    else:
        run_names = data[run] if run else row_numbers
        steps = np.array(numbers)
    runs = from_rows(
        source.label,
        {name: array.ravel() for name, array in values.items()},
        Column("run", np.repeat(run_names, len(steps))),
        Column("step", np.tile(steps, len(run_names))),
        layout=f"wide, with {rows} as rows",
    )
    return replace(runs, notes=tuple(notes))
