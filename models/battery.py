"""A battery that absorbs the errors of a load forecast, fitted to a CSV file of forecast and actual load.

The error e, actual minus forecast, is strongly correlated in time, so it is a state:
e⁺ = bias + memory · e + innovation. The battery's power is set one step ahead. What it does not cover is the
imbalance, which should stay inside a band. Time is in hours; power has the unit of the file.
"""

import warnings
from dataclasses import dataclass

import numpy as np
import pandas as pd
from pandas.tseries.api import guess_datetime_format

import drmpc as dr

HINTS = {
    "time": ("time", "date"),
    "forecast": ("forecast",),
    "actual": ("actual", "demand", "load", "measured"),
}
SPACINGS = (1, 5, 11, 23)  # None divides a day, so every time of day is kept.
LEAST_STEPS = 200


def read_errors(path, *, time=None, forecast=None, actual=None, time_format=None, **options):
    """The forecast error on an even time grid, with NaN where a row or a value is missing.

    Columns are found by words in their names unless they are given. `options` go to `drmpc.TextTable`.
    """
    given = {"time": time, "forecast": forecast, "actual": actual}
    table = dr.TextTable(path, [name for name in given.values() if name], **options)
    names = {}
    for role, name in given.items():
        names[role] = name or _column(table, role, {*names.values(), *given.values()})
    rows = table.read([names["forecast"], names["actual"]], [names["time"]], blanks=True)
    times = _times(path, rows[names["time"]], time_format)
    errors = pd.Series((rows[names["actual"]] - rows[names["forecast"]]).to_numpy(), times).sort_index()
    if len(errors) < 2:
        raise ValueError(f"{path} has one row only")
    gaps = errors.index.to_series().diff().dropna()
    step = gaps.mode().iloc[0]
    if (uneven := gaps % step != pd.Timedelta(0)).any():
        raise ValueError(f"{path}: rows are {step} apart, but {uneven.idxmax()} is off that grid")
    if gaps.sum() / step > 100 * len(errors):
        raise ValueError(f"{path}: the gap of {gaps.max()} before {gaps.idxmax()} looks like a mistyped time")
    return errors.asfreq(step)


def _column(table, role, taken):
    free = [name for name in table.names if name not in taken]
    for word in HINTS[role]:
        if len(found := [name for name in free if word in name.lower()]) == 1:
            return found[0]
        if found:
            break
    raise ValueError(
        f"{table.path}: which of {table.names} is the {role} column? Name it with the option {role}"
    )


def _times(path, cells, time_format):
    """Day and month may come in either order, so both are tried. The rows must leave only one."""
    first = cells.iloc[0]
    formats = [time_format or "ISO8601"]
    if not time_format and not first[:4].isdigit():
        with warnings.catch_warnings(action="ignore"):
            formats = [guess_datetime_format(first, dayfirst=order) or "ISO8601" for order in (True, False)]
    readings = [pd.to_datetime(cells, format=form, utc=True, errors="coerce") for form in formats]
    times = max(readings, key=pd.Series.count)
    advice = "Give the option time_format, such as '%d.%m.%Y %H:%M'"
    if times.isna().any():
        line = times.isna().idxmax()
        raise ValueError(f"{path}, line {line}: cannot read {cells[line]!r} as a time. {advice}")
    if any(other.notna().all() and not other.equals(times) for other in readings):
        raise ValueError(f"{path}: in times like {first!r}, day and month could be in either order. {advice}")
    if times.duplicated().any():
        line = times.duplicated().idxmax()
        raise ValueError(
            f"{path}, line {line}: the time {cells[line]!r} appears twice. If the clocks went back, write times "
            "in UTC or with their offset"
        )
    return pd.DatetimeIndex(times).tz_localize(None)


def during(errors, periods):
    """The errors in periods such as "2018-12/2019-03,2019-10/2019-12", ends included, and NaN elsewhere."""
    kept = pd.Series(np.nan, errors.index)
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


@dataclass(frozen=True)
class Fit:
    """The error's dynamics, by least squares."""

    bias: float
    memory: float
    dt: float
    spread: float  # The standard deviation of the innovations.

    @classmethod
    def of(cls, errors):
        pairs = pd.concat([errors.shift(), errors], axis=1).dropna().to_numpy()
        if len(pairs) < LEAST_STEPS or not np.ptp(pairs[:, 0]):
            raise ValueError(
                f"calibrating takes {LEAST_STEPS} consecutive pairs of errors that vary, got {len(pairs)}"
            )
        memory, bias = np.polyfit(*pairs.T, 1)
        spread = np.std(pairs[:, 1] - memory * pairs[:, 0])
        return cls(
            float(bias), float(memory), pd.Timedelta(errors.index.freq) / pd.Timedelta(hours=1), float(spread)
        )

    def innovations(self, errors):
        """What the step before did not foretell. It is NaN at a gap and just after it."""
        return errors - self.bias - self.memory * errors.shift()


def model(fit):
    def step(v):
        error = fit.bias + fit.memory * v.error + v.innovation
        return {"charge": v.charge - fit.dt * v.discharge, "error": error, "imbalance": error - v.discharge}

    states = ["charge", "error", "imbalance"]
    return dr.Model.discrete(
        step, states=states, inputs=["discharge"], parameters={"innovation": 0.0}, dt=fit.dt
    )


def problem(fit, *, band, power, energy, horizon=4):
    """The cost is wear, the square of the power, and a slight pull to half charge.

    The band is soft: a battery that is flat or at full power cannot keep it.
    """
    return dr.ControlProblem(
        model(fit),
        horizon=horizon,
        stage_cost=lambda v: (v.discharge / band) ** 2 + (v.charge / energy - 0.5) ** 2,
        constraints={
            "shortfall": dr.Constraint(lambda v: v.imbalance <= band, soft=1e3 / band),
            "surplus": dr.Constraint(lambda v: v.imbalance >= -band, soft=1e3 / band),
        },
        state_bounds={"charge": (0, energy)},
        input_bounds={"discharge": (-power, power)},
    )


def uncertainty(fit, errors):
    """The innovations as independent draws.

    Measured ones keep some memory, above all in their spread. Then only every fifth is taken, or fewer still.
    """
    innovations = fit.innovations(errors).dropna().to_numpy()
    for spacing in SPACINGS:
        draws = dr.Uncertainty(per_step={"innovation": innovations[::spacing]})
        if not dr.recorded_dependence(draws):
            break
    return draws


def replay(fit, errors, steps, charge):
    """The true uncertainty and first states that replay the measured errors.

    Episodes have `steps` steps, do not overlap and span no gap.
    """
    values, innovations, starts, at = errors.to_numpy(), fit.innovations(errors).to_numpy(), [], 0
    while at + steps < len(values):
        whole = np.isfinite(values[at : at + steps + 1]).all()
        starts += [at] * bool(whole)
        at += steps if whole else 1
    if not starts:
        raise ValueError(f"the period to run on has no {steps + 1} values in a row")
    runs = innovations[np.array(starts)[:, None] + 1 + np.arange(steps)]
    x0 = np.array([[charge, values[start], 0.0] for start in starts])
    return dr.Uncertainty(per_step={"innovation": runs}), x0
