"""Recognises whether a log is long, wide or made of arrays, and arranges it as runs."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from drmpc.audits.logs.axes import Guess, rows_by_vectors
from drmpc.audits.logs.runs import Runs
from drmpc.audits.logs.wide import Numbered, check_unread, numbered_columns, with_stem
from drmpc.io.limits import check_values
from drmpc.io.logs.arrays import Arrays
from drmpc.io.logs.clock import Clock
from drmpc.io.logs.gaps import Gaps
from drmpc.io.logs.grid import on_grid
from drmpc.io.logs.options import Options
from drmpc.io.logs.readings import Quantity, Readings, read_rows
from drmpc.io.logs.tags import Tags, find_tags
from drmpc.io.names import matches
from drmpc.io.table import Table


def arrange(
    source: Table | Arrays,
    tags: Tags | None,
    quantities: Sequence[str],
    run: str | None,
    rows: str | None,
    options: Options,
) -> Runs:
    """`run` names that column. `rows` says what the rows of a wide log are, "runs" or "steps"."""
    if isinstance(source, Arrays):
        found = source.find(quantities)
        if any(array.ndim > 1 for array in found.values()):
            return _arrays(source, quantities, run, rows, options)
        source = source.table(found, options.decimal)
        tags = find_tags(source, quantities, options)
    if not run and matches("run", source.names):
        run = "run"
    step = options.time or ("step" if matches("step", source.names) else None)

    absent = [name for name in quantities if not _has_own_column(name, source.names)]
    if tags is None and absent and not (run and step):
        columns = {name: numbered_columns(source, name, alone=len(quantities) == 1) for name in absent}
        if all(columns.values()):
            if not (rows or run or step):
                raise ValueError(
                    f"{source.label} has numbered columns but none named run or step. Set rows to 'runs' or 'steps'"
                )
            shared = [name for name in quantities if name not in absent]
            return _wide(source, columns, shared, run, rows or ("runs" if run else "steps"), options)

    grid = on_grid(read_rows(source, tags, quantities, options, run=run, needs_calendar=False), options)
    if grid.lengths.max() == 1:
        _check_not_wide(source, quantities)
    return Runs.on(grid, "long" if tags is None else "tag and value")


def _has_own_column(quantity: str, names: Sequence[str]) -> bool:
    """An exact spelling wins: beside T_0 and T_1, a column t is not the quantity T."""
    if quantity in names:
        return True
    numbered = [name for _, name in with_stem(quantity, names) if name.startswith(quantity)]
    return bool(matches(quantity, names)) and len(numbered) < 2


def _check_not_wide(source: Table, quantities: Sequence[str]) -> None:
    """With one row for each run, T beside T.1 and T.2 is the first of several steps, as pandas names them."""
    unread = [name for name in source.names if name not in quantities]
    for quantity in quantities:
        further = with_stem(quantity, unread)
        if further:
            raise ValueError(
                f"{source.label} has both {quantity!r} and {further[0][1]!r}. If these are steps of one "
                "quantity, give each a number. If not, remove or rename those that are numbered"
            )


def _arrays(
    source: Arrays, quantities: Sequence[str], run: str | None, rows: str | None, options: Options
) -> Runs:
    values = {name: source.array(name) for name in quantities}
    shape = _common_shape(source.label, values)
    check_values(source.label, sum(array.size for array in values.values()))
    for name in ("interval", "timezone", "tag", "value", "good"):
        if vars(options)[name] is not None:
            raise ValueError(f"{name} is for tables, but {source.label} holds (run, step) arrays")
    rows = rows or rows_by_vectors(source, shape, run, options.time or None)
    guess = None
    if rows is None and not any(map(source.is_cell_array, quantities)):
        guess = Guess.AGAINST_CONVENTION if source.is_matlab else Guess.BY_CONVENTION

    gaps = Gaps("row")
    for name, array in values.items():
        if array.dtype.kind not in "fiub":
            raise ValueError(f"{source.label}: {name!r} must hold real numbers, got {array.dtype}")
        array = array.astype(float, copy=False)
        array = gaps.without_sentinels(name, array, np.arange(1, len(array) + 1), options.sentinels)
        values[name] = array.T if rows == "steps" else array
    count, steps = shape[::-1] if rows == "steps" else shape
    return Runs(
        values, np.full(count, steps), range(1, count + 1), 1, "arrays", tuple(gaps.notes), guess=guess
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


def _wide(
    table: Table,
    columns: dict[str, Numbered],
    shared: list[str],
    run: str | None,
    rows: str,
    options: Options,
) -> Runs:
    """`shared` quantities have one column, which holds for the whole row."""
    numbers = list(next(iter(columns.values())))
    if any(list(others) != numbers for others in columns.values()):
        raise ValueError(f"{table.label}: the columns of {', '.join(columns)} must have the same numbers")
    names = [*shared, *(name for numbered in columns.values() for name in numbered.values())]
    if rows == "runs":
        wide = read_rows(table, None, names, replace(options, time=False), run=run, needs_calendar=False)
    else:
        wide = read_rows(table, None, names, options, needs_calendar=False)
    used = [*shared, run, "step", options.time, wide.clock and wide.clock.name]
    notes = check_unread(table, columns, [name for name in used if name])

    # The long table has a row for each cell, row by row.
    read = {name: quantity.values for name, quantity in wide.quantities.items()}
    values = {
        key: np.column_stack([read[name] for name in own.values()]).ravel() for key, own in columns.items()
    }
    values |= {name: np.repeat(read[name], len(numbers)) for name in shared}
    count = len(wide.runs)
    if rows == "runs":
        run_names = wide.run_names or range(1, count + 1)
        runs = np.repeat(wide.runs if run else np.arange(count), len(numbers))
        clock = Clock("step", np.tile(numbers, count), counts_steps=True)
    else:
        run_names = [f"{number:.15g}" for number in numbers]
        runs = np.tile(np.arange(len(numbers)), count)
        clock = wide.clock or Clock("row", np.arange(1.0, count + 1), counts_steps=True)
        clock = replace(clock, values=np.repeat(clock.values, len(numbers)))
    every_row = np.arange(len(runs))
    quantities = {name: Quantity(array, every_row) for name, array in values.items()}
    long = Readings(table.label, quantities, runs, run_names, clock, wide.notes)
    return Runs.on(on_grid(long, options), f"wide, with {rows} as rows", notes)
