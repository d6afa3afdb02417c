"""Reads the arguments of `fit_disturbances`."""

from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress

import casadi as ca
import numpy as np

from drmpc._shared.checks import count, known_names
from drmpc._shared.types import Array, Values
from drmpc.estimation.sensor import Measure, Sensor
from drmpc.fitting.clock import Clock
from drmpc.fitting.process.candidates import LEVEL, RECENT, TIME, Structure
from drmpc.fitting.rows import check_measured
from drmpc.fitting.sources.observer import Observer
from drmpc.fitting.sources.parameters import Parameters
from drmpc.fitting.sources.source import Source
from drmpc.fitting.table import Table
from drmpc.modeling import ControlProblem, Model
from drmpc.modeling.expressions.compiled import symbolic
from drmpc.modeling.expressions.layout import MAX_SIZE
from drmpc.modeling.expressions.symbols import depends

_PROFILE_STEPS = 200  # A profile that is constant for so long is taken for a constant.
_NOISE_SAMPLES = 10_000
# Each disturbance may follow the past of all, so the time grows with the square of their number.
_MOST_DISTURBANCES = 50
_MOST_STATED_LAGS = 2_000  # Of all together: about as many as the most disturbances have by default


def listed(argument: str, value: object) -> list:
    """A list that was given, or one name as a list."""
    if isinstance(value, str):
        return [value]
    if isinstance(value, Mapping) or not isinstance(value, Iterable):
        raise TypeError(f"{argument} must be a list, got {value!r}")
    return list(dict.fromkeys(value))


def labels_of(model: Model, names: Iterable[str]) -> list[str]:
    """Those of the entries of parameters. A name that is no parameter is its own label."""
    layout = model.parameters
    return [label for name in names for label in (layout.labels[layout[name]] if name in layout else [name])]


def read_names(problem: ControlProblem, names: object, measure: object) -> list[str]:
    parameters = problem.model.parameters
    found = [] if names is None else listed("names", names)
    if not found and measure is None:
        raise ValueError(f"names must say which parameters are the disturbances, out of {list(parameters)}")
    known_names("names takes the model's parameters", found, parameters)
    for name in found:
        if measure is None and name not in problem.imported_profiles and _constant(problem, name) is None:
            raise ValueError(
                f"{name!r} has a profile, and the fitted disturbance would replace it. Keep the forecast in a "
                f"parameter of its own and log it, or take it out with problem.replace(profiles=...)"
            )
    return found


def check_size(
    model: Model, names: Sequence[str], measure: Measure | Sequence[str] | None, memory: object
) -> None:
    """Refuse more disturbances than a fit can search the past of."""
    fitted = len(labels_of(model, names)) if measure is None else _sensor(model, measure).layout.size
    if memory is None:
        if fitted > _MOST_DISTURBANCES:
            raise ValueError(
                f"{fitted:,} disturbances are more than the limit of {_MOST_DISTURBANCES} for which the log chooses "
                "the memory. State a short one, such as memory=1"
            )
    elif fitted * count("memory", memory, least=0, most=MAX_SIZE) > _MOST_STATED_LAGS:
        raise ValueError(
            f"{fitted:,} disturbances with memory={memory} have more past values than the limit of "
            f"{_MOST_STATED_LAGS:,}. State a shorter memory"
        )


def _sensor(model: Model, measure: Measure | Sequence[str]) -> Sensor:
    """Names alone have no stated noise."""
    return Sensor(
        model, measure if isinstance(measure, Mapping) else dict.fromkeys(listed("measure", measure), 0.0)
    )


def _constant(problem: ControlProblem, name: str) -> Array | None:
    """A parameter's value, unless it has a profile that varies."""
    model = problem.model
    if name not in problem.profiles:
        return model.nominal[model.parameters[name]]
    profile = problem.profiles[name]
    if callable(profile):
        values = []
        with suppress(IndexError):  # The function's data have ended.
            for step in range(_PROFILE_STEPS):
                values.append(np.ravel(profile(step * model.dt)))
        profile = np.array(values)
    return profile[0] if len(profile) and (profile == profile[0]).all() else None


@symbolic
def acting_parameters(model: Model) -> list[str]:
    """The names of the parameters that its equations or outputs read."""
    symbols = model.symbols()
    outputs = [value for name, value in model.quantities(*symbols).items() if name in model.outputs]
    read = ca.vertcat(model.dynamics.f(*symbols), model.dynamics.g(*symbols), *outputs)
    return [name for name, place in model.parameters.items() if depends(read, symbols[2][place])]


def read_source(
    problem: ControlProblem,
    table: Table,
    names: Sequence[str],
    measure: Measure | Sequence[str] | None,
    x0: Values | None,
) -> Source:
    """Where the series comes from. The `table` has gaps for the held-out rows."""
    model = problem.model
    if measure is None and x0 is not None:
        raise ValueError("x0 is the first guess of the observer, which only a fit with measure= has")
    nominal = model.nominal.copy()
    if measure is not None or not all(label in table for label in labels_of(model, names)):
        for name in acting_parameters(model):
            if name in names or all(label in table for label in labels_of(model, [name])):
                continue
            value = _constant(problem, name)
            if value is None:
                table.require(
                    labels_of(model, [name]), "it has a profile, whose values at the log's times are unknown"
                )
            nominal[model.parameters[name]] = value
    if measure is None:
        return Parameters(model, names, nominal, table)

    if logged := [label for label in labels_of(model, names) if label in table]:
        raise ValueError(
            f"with measure=, names are disturbances that are not measured, but the log has {logged}. Leave out "
            "measure= to fit them as logged, or drop those columns"
        )
    is_stated = isinstance(measure, Mapping)
    sensor = _sensor(model, measure)
    check_measured(problem, list(sensor.layout), names)
    noise = sensor.draw(_NOISE_SAMPLES, 1, 0)[0].std(axis=1) if is_stated else None
    unknown = np.full(model.nx, np.nan)
    guess = unknown if x0 is None else model.states.flatten("x0", x0, default=unknown)
    return Observer(model, sensor.layout, noise, names, nominal, table, guess)


def read_known(model: Model, table: Table, names: Sequence[str], known: Sequence[str] | None) -> list[str]:
    """The labels of the known quantities: those that are stated, or else the logged parameters that vary."""
    fitted = labels_of(model, names)
    if known is None:
        return [label for label in model.parameters.labels if label not in fitted and varies(table, label)]
    layouts = (model.states, model.inputs, model.outputs, model.algebraic)
    for name in known:
        if name in names or any(name in layout for layout in layouts):
            raise ValueError(
                f"known takes quantities that are known in advance, such as a forecast. {name!r} is not"
            )
    labels = labels_of(model, known)
    table.require(labels, "known names it")
    return labels


def varies(table: Table, label: str) -> bool:
    """Whether the log has that column, with at least two values."""
    if label not in table:
        return False
    values = table.columns[label]
    return bool(np.fmax.reduce(values) > np.fmin.reduce(values))


def read_structure(
    model: Model, clock: Clock, known: Sequence[str], memory: object, cycles: object, spread: object
) -> Structure:
    lags = None if memory is None else count("memory", memory, least=0, most=MAX_SIZE)
    periods = None if cycles is None else [clock.length("cycles", one) for one in listed("cycles", cycles)]
    for period in periods or ():
        if not 2 <= period <= clock.rows / 2:
            raise ValueError(
                f"cycles: a period must be at least 2 steps, and fit twice into the log's {clock.rows:,}; got "
                f"{clock.describe(period)}"
            )
    drivers = None if spread is None else labels_of(model, listed("spread", spread))
    known_names("spread", drivers or (), [TIME, RECENT, LEVEL, *known])
    return Structure(lags, periods, drivers, clock.calendar)
