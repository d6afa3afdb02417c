"""`fit_disturbances`: from a problem and a log to a problem that can be certified."""

from collections.abc import Sequence
from dataclasses import replace
from datetime import timedelta
from typing import Unpack

import numpy as np

from drmpc._shared.types import Values
from drmpc.estimation.sensor import Measure
from drmpc.fitting import arguments
from drmpc.fitting.augment import Augmentation
from drmpc.fitting.backtesting.overlap import FittedRows
from drmpc.fitting.clock import Clock
from drmpc.fitting.held_out import held_out_rows
from drmpc.fitting.process.candidates import LEVEL, RECENT, TIME
from drmpc.fitting.process.errors import fit_error
from drmpc.fitting.process.estimate import estimate
from drmpc.fitting.process.process import innovation_name
from drmpc.fitting.process.signals import Series
from drmpc.fitting.replay import Replay
from drmpc.fitting.result import DisturbanceFit
from drmpc.fitting.rows import needs_last_values
from drmpc.fitting.sources.source import Reading
from drmpc.fitting.table import Table
from drmpc.fitting.text import channel_lines, suspects
from drmpc.fitting.whiteness import NotWhiteError, Whiteness, steered_columns
from drmpc.io.logs.options import LogOptions
from drmpc.io.logs.read import read_log
from drmpc.io.logs.sources import Log
from drmpc.modeling import ControlProblem, Uncertainty

_LEAST_ROWS = 120
_LEAST_INNOVATIONS = 50  # In fewer, the test of whiteness sees next to nothing.


def fit_disturbances(
    problem: ControlProblem,
    log: Log,
    names: Sequence[str] | None = None,
    measure: Measure | Sequence[str] | None = None,
    *,
    known: Sequence[str] | None = None,
    memory: int | None = None,
    cycles: Sequence[str | float | timedelta] | None = None,
    spread: Sequence[str] | None = None,
    time_unit: str | timedelta | None = None,
    x0: Values | None = None,
    **options: Unpack[LogOptions],
) -> DisturbanceFit:
    """Fit the memory, cycles and spread of a plant's disturbances to half of its log, and hold out the other half.

    Args:
        problem: The plant's own, in which the disturbances are parameters.
        log: A file, a DataFrame, or arrays by name, as for `read_log`. Columns are named like the model's
            quantities. A row holds the readings at its time, and the inputs and parameters that act from then on.
        names: The disturbances. Those that the log lacks are recovered from its states and inputs. With `measure`
            they only say where disturbances enter, and may be left out.
        measure: The states and outputs that are measured, if not all states are, or their readings are noisy. A
            mapping gives each one's noise too. An observer's errors are then fitted, and limits hold for the readings.
        known: The columns that are known in advance, such as a forecast, which the mean and the spread may follow.
            By default the model's other parameters that vary in the log.
        memory: How many past values the mean follows. By default the log decides, as for the next two.
        cycles: The periods, such as "1D", or numbers in the unit of the model's dt. [] for none.
        spread: What the spread follows: "time" for the cycles, "recent" for the size of the latest surprises,
            "level" for the last value, or known quantities by name. [] for a constant one.
        time_unit: The unit of the model's dt, such as "1h", against which a log with dates is checked. By default
            that of the model's `units`, or else any of a millisecond, a second, a minute, an hour and a day.
        x0: With `measure`, a rough state for the log's start, or a part of one by name.
        **options: Those of `read_log`, such as `time` or `timezone`.

    Raises:
        NotWhiteError: If the held-out innovations depend on each other. It is a `ValueError`.
        TypeError: If `problem` is no `ControlProblem`.
        ValueError: If the log lacks a column, is too short or has another step than the model, or the disturbances
            are past the size limit or cannot be told from it.

    Example:
        >>> tank = dr.Model.discrete(
        ...     lambda v: {"level": v.level + v.rain - v.pump},
        ...     states=["level"], inputs=["pump"], parameters={"rain": 0.0},
        ... )
        >>> problem = dr.ControlProblem(tank, 3, stage_cost=lambda v: v.pump**2, state_bounds={"level": (None, 1)})
        >>> rain = np.zeros(2000)
        >>> for step, gust in enumerate(np.random.default_rng(0).normal(0, 0.1, 1999)):
        ...     rain[step + 1] = 0.8 * rain[step] + gust
        >>> fit = dr.fit_disturbances(problem, {"rain": rain}, names=["rain"])
        >>> list(fit.problem.model.states), fit.uncertainty.row_counts
        (['level', 'rain_lag1'], {'step': 1000})
    """
    if not isinstance(problem, ControlProblem):
        raise TypeError(
            f"problem must be a ControlProblem, got {type(problem).__name__}. For a do-mpc design, pass "
            "dr.problem_from_do_mpc(mpc)"
        )
    model = problem.model
    if model.dynamics.increment is not None:
        raise ValueError(
            "this model has sampled states already. Fit all disturbances at once, on the plant's own problem"
        )
    names = arguments.read_names(problem, names, measure)
    arguments.check_size(model, names, measure, memory)
    stated = None if known is None else arguments.listed("known", known)
    drivers = (
        []
        if spread is None
        else [one for one in arguments.listed("spread", spread) if one not in (TIME, RECENT, LEVEL)]
    )
    frame = read_log(log, **options)
    if len(frame) < _LEAST_ROWS:
        raise ValueError(
            f"fitting needs at least {_LEAST_ROWS} rows, and thousands to be useful; the log has {len(frame)}"
        )
    clock = Clock.of(frame.index, model.dt, time_unit, model.units.get("time", ""))
    table = Table.of(frame, model, [*(stated or ()), *drivers])
    labels = arguments.read_known(model, table, names, stated)
    labels = list(dict.fromkeys(labels + arguments.read_known(model, table, names, drivers)))
    structure = arguments.read_structure(model, clock, labels, memory, cycles, spread)

    # The fit never sees the held-out rows: to the observer and to the estimation they are gaps.
    is_held_out = held_out_rows(table)
    fitted = table.without(is_held_out)
    source = arguments.read_source(problem, fitted, names, measure, x0)
    process, periods = estimate(_series(source.read(fitted), fitted, labels), structure)
    if TIME in (structure.spread or ()) and not periods:
        raise ValueError("spread follows 'time', but the log shows no cycle. State its period in cycles=")
    process = replace(process, keeps_last=measure is not None or needs_last_values(problem, names))

    reading = source.read(table)
    series = _series(reading, table, process.known)
    filtered = process.filter(series)
    rows = filtered.is_whole & is_held_out
    if rows.sum() < _LEAST_INNOVATIONS:
        raise ValueError(
            f"the gaps leave {rows.sum()} held-out innovations, of the {_LEAST_INNOVATIONS} needed. Record more"
        )
    uncertainty = Uncertainty(
        per_step={innovation_name(label): one[rows] for label, one in filtered.innovations.items()},
        fit_error=fit_error(
            process, periods, series, filtered, np.flatnonzero(filtered.is_whole & ~is_held_out)
        ),
    )
    whiteness = Whiteness(
        uncertainty, rows, {label: table.columns[label] for label in labels}, steered_columns(source, table)
    )
    if whiteness.complaint:
        found = [
            line
            for label, channel in process.channels.items()
            for line in channel_lines(label, channel, clock)
        ]
        raise NotWhiteError(
            "\n".join(
                [str(whiteness), *suspects(reading.values, filtered, frame.index), "What was fitted:", *found]
            ),
            whiteness,
        )

    acting = arguments.labels_of(model, arguments.acting_parameters(model)) if source.needs_states else []
    needed = [label for label in acting if label not in source.labels and arguments.varies(table, label)]
    augmented = Augmentation(source, process, clock.rows).problem(problem)
    replay = Replay(augmented, source, process, clock, list(dict.fromkeys(process.known + needed)))
    fitted_rows = FittedRows.of(source, reading, filtered)
    return DisturbanceFit(problem, replay, periods, uncertainty, whiteness, frame.attrs["notes"], fitted_rows)


def _series(reading: Reading, table: Table, known: Sequence[str]) -> Series:
    return Series(
        reading.values, {label: table.columns[label] for label in known}, np.arange(table.length, dtype=float)
    )
