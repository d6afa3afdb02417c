"""Recognises whether a log is long, wide or made of arrays, and arranges it as runs."""

import re
from collections.abc import Mapping, Sequence

import numpy as np

from drmpc.audits.logs.readers import Source, field_names
from drmpc.audits.logs.runs import MAX_VALUES, Column, Runs, from_rows
from drmpc.io.csv_dialect import matches

_NUMBERED = re.compile(r"(.*?)[\s_.]*[\[(]?(\d+)[\])]?")  # T_3, T.3, T3, T[3], T(3) and plain 3
_ANY_QUANTITY = ("", "run", "step", "episode")  # Stems of numbered columns that stand for the only quantity.

Numbered = dict[int, str]  # The columns of one quantity in a wide table, by their number.


def arrange(
    source: Source, quantities: Sequence[str], run: str | None, step: str | None, rows: str | None
) -> Runs:
    """`run` and `step` name those columns. `rows` says what the rows of a wide log are, "runs" or "steps"."""
    names = source.names if source.is_table else field_names(source.names)
    if not run and matches("run", names):
        run = "run"
    if not step and matches("step", names):
        step = "step"

    absent = [name for name in quantities if not matches(name, source.names)]
    if source.is_table and absent and not (run and step):
        columns = {name: _numbered(source, name, alone=len(quantities) == 1) for name in absent}
        if all(columns.values()):
            shared = [name for name in quantities if name not in absent]
            return _wide(source, columns, shared, run, step, rows)

    data = source.read(quantities, run, step)
    values = {name: data[name] for name in quantities}
    run_column = Column(run, data[run]) if run else None
    step_column = Column(step, data[step]) if step else None
    shape = _common_shape(source.label, values)
    if len(shape) == 1:
        return from_rows(source.label, values, run_column, step_column, "long")
    return _arrays(source.label, values, rows or _rows_of_arrays(shape, run_column, step_column))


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


def _rows_of_arrays(shape: tuple[int, ...], run: Column | None, step: Column | None) -> str:
    """Rows are runs, unless only a vector of steps is as long as they are many."""

    def labels_rows(column: Column | None) -> bool:
        return column is not None and column.cells.shape == shape[:1]

    is_square = shape[0] == shape[1]
    return "steps" if labels_rows(step) and not labels_rows(run) and not is_square else "runs"


def _arrays(label: str, values: dict[str, np.ndarray], rows: str) -> Runs:
    total = sum(array.size for array in values.values())
    if total > MAX_VALUES:
        raise ValueError(f"{label}: {total:,} values are more than the limit of {MAX_VALUES:,}")
    if rows == "steps":
        values = {name: array.T for name, array in values.items()}
    count, steps = next(iter(values.values())).shape
    return Runs(values, np.full(count, steps), names=range(1, count + 1), first_step=1, layout="arrays")


def _numbered(source: Source, quantity: str, alone: bool) -> Numbered:
    """The quantity's columns, if it has several. One that is `alone` need not be named in them."""
    parts = [part for part in map(_NUMBERED.fullmatch, source.names) if part]
    stems = [part[1] for part in parts]
    for stem in (quantity, *_ANY_QUANTITY) if alone else (quantity,):
        places = matches(stem, stems)
        if len(places) > 1:
            columns = {int(parts[place][2]): parts[place][0] for place in places}
            if len(columns) < len(places):
                raise ValueError(f"{source.label}: two columns of {quantity!r} have the same number")
            return dict(sorted(columns.items()))
    return {}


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

    numbered_names = [name for names in columns.values() for name in names.values()]
    data = source.read([*shared, *numbered_names], run, step)
    values = {key: np.column_stack([data[name] for name in names.values()]) for key, names in columns.items()}
    values |= {name: np.tile(data[name][:, None], len(numbers)) for name in shared}

    row_numbers = np.arange(1, len(data[numbered_names[0]]) + 1)
    if rows == "steps":
        run_names = np.array(numbers)
        steps = data[step] if step else row_numbers
        values = {name: array.T for name, array in values.items()}
    else:
        run_names = data[run] if run else row_numbers
        steps = np.array(numbers)
    return from_rows(
        source.label,
        {name: array.ravel() for name, array in values.items()},
        Column("run", np.repeat(run_names, len(steps))),
        Column("step", np.tile(steps, len(run_names))),
        layout=f"wide, with {rows} as rows",
    )
