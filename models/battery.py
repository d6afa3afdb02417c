"""A battery that absorbs the errors of a load forecast, from a log of forecast and actual load.

The battery's power is set one step ahead. What it does not cover of the error, actual minus forecast, is the
imbalance, which should stay inside a band. Time is in hours; power has the unit of the file.
"""

import numpy as np
import pandas as pd

import drmpc as dr

HINTS = {"forecast": ("forecast",), "actual": ("actual", "demand", "load", "measured")}
HOUR = pd.Timedelta(hours=1)
DAY = pd.Timedelta(days=1)


def read_errors(path, *, forecast=None, actual=None, **options):
    """The forecast error, with NaN in the gaps.

    Columns are found by words in their names unless they are given. `options` go to `drmpc.read_log`.
    """
    if not (forecast and actual):
        names = list(dr.read_log(path, **options).columns)
        forecast = forecast or _column(path, names, "forecast", actual)
        actual = actual or _column(path, names, "actual", forecast)
    log = dr.read_log(path, columns=[forecast, actual], **options)
    if not isinstance(log.index, pd.DatetimeIndex):
        raise ValueError(f"{path} has no column of dates. Name it with the option time")
    return (log[actual] - log[forecast]).rename("error")


def _column(path, names, role, taken):
    free = [name for name in names if name != taken]
    for word in HINTS[role]:
        found = [name for name in free if word in name.lower()]
        if len(found) == 1:
            return found[0]
        if found:
            break
    raise ValueError(f"{path}: which of {names} is the {role} column? Name it with the option {role}")


def during(errors, periods):
    """The errors in periods such as "2018-12/2019-03,2019-10/2019-12", ends included, and NaN elsewhere."""
    kept = pd.Series(np.nan, errors.index, name=errors.name)
    for period in periods.split(","):
        first, _, last = (part.strip() for part in period.partition("/"))
        try:
            part = errors.loc[first : last or first]
        except (TypeError, ValueError):
            raise ValueError(f"a period is written as 2018-06/2018-11, got {period!r}") from None
        if not part.count():
            raise ValueError(
                f"no data in {period}: the file runs from {errors.index[0]} to {errors.index[-1]}"
            )
        kept.loc[part.index] = part
    return kept


def problem(dt, *, band, power, energy, horizon=4):
    """The cost is wear, the square of the power, and a slight pull to half charge.

    The band is soft: a battery that is flat or at full power cannot keep it.
    """
    model = dr.Model.discrete(
        lambda v: {"charge": v.charge - dt * v.discharge, "imbalance": v.error - v.discharge},
        states=["charge", "imbalance"],
        inputs=["discharge"],
        parameters={"error": 0.0},
        dt=dt,
    )
    return dr.ControlProblem(
        model,
        horizon=horizon,
        stage_cost=lambda v: (v.discharge / band) ** 2 + (v.charge / energy - 0.5) ** 2,
        constraints={
            "shortfall": dr.Constraint(lambda v: v.imbalance <= band, soft=1e3 / band),
            "surplus": dr.Constraint(lambda v: v.imbalance >= -band, soft=1e3 / band),
        },
        state_bounds={"charge": (0, energy)},
        input_bounds={"discharge": (-power, power)},
    )


def fit(problem, errors):
    """The error's memory, daily cycle and spread. Days are its only cycle, so that all episodes can share a clock."""
    errors = errors.loc[errors.first_valid_index() : errors.last_valid_index()]
    cycles = [DAY] if 2 * problem.model.dt * HOUR <= DAY else []
    return dr.fit_disturbances(problem, errors.to_frame(), ["error"], cycles=cycles, time_unit=HOUR)


def replay(fit, errors, is_run, steps, charge):
    """The true uncertainty and first states that replay the `errors` at the times where `is_run` is set.

    Episodes have `steps` steps, do not overlap, span no gap, and begin at the time of day of the problem's step 0.
    """
    runs = []
    x0 = []
    for stretch in fit.stretches(errors.to_frame()):
        allowed = is_run[stretch.times].to_numpy()
        free_from = 0
        for start in np.flatnonzero((stretch.times - fit.first_time) % DAY == pd.Timedelta(0)):
            if start >= free_from and allowed[start : start + steps].sum() == steps:
                runs.append(stretch.innovations["error_innovation"][start : start + steps])
                x0.append([charge, 0.0, *stretch.added[start]])
                free_from = start + steps
    if not runs:
        raise ValueError(
            f"the period to run on has no {steps} values in a row from {fit.first_time:%H:%M} on"
        )
    return dr.Uncertainty(per_step={"error_innovation": np.array(runs)}), np.array(x0)
