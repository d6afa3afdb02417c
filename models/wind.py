"""Wind farms that offer their power one hour ahead, and may fall short of the offer by no more than a reserve.

The error e, actual minus day-ahead forecast, is strongly correlated in time, so it is a state:
e⁺ = bias + memory · e + innovation. Time is in hours and power in MW.

The data is not part of this project. It is the folder RTS_Data/timeseries_data_files/WIND of
github.com/GridMod/RTS-GMLC, by DOE/NREL/ALLIANCE: a year of modelled output of four farms.
"""

from pathlib import Path

import numpy as np
import pandas as pd

import drmpc as dr

CAPACITY = 2507.9  # Of the four farms together
RESERVE = 50.0
_DATE = ["Year", "Month", "Day"]


def read_power(folder):
    """The farms' total by the hour, with the columns "forecast" and "actual"."""
    forecast = _hourly_total(Path(folder) / "DAY_AHEAD_wind.csv")
    actual = _hourly_total(Path(folder) / "REAL_TIME_wind.csv")
    return pd.DataFrame({"forecast": forecast, "actual": actual}).rename_axis("time")


def _hourly_total(path):
    table = pd.read_csv(path)
    period = pd.Timedelta(days=1) / table["Period"].max()
    times = pd.to_datetime(table[_DATE]) + (table["Period"] - 1) * period
    total = table.drop(columns=[*_DATE, "Period"]).sum(axis=1)
    return total.set_axis(times).resample("h").mean()


def fit_error(power):
    """(bias, memory), by least squares."""
    errors = (power["actual"] - power["forecast"]).to_numpy()
    memory, bias = np.polyfit(errors[:-1], errors[1:], 1)
    return float(bias), float(memory)


def model(bias=0.0, memory=0.0):
    """`forecast` is that of the hour which the offer is for. With the defaults, the innovation is the whole error."""

    def step(v):
        error = bias + memory * v.error + v.innovation
        return {"error": error, "shortfall": v.offer - v.forecast - error}

    return dr.Model.discrete(
        step, states=["error", "shortfall"], inputs=["offer"], parameters={"forecast": 0.0, "innovation": 0.0}
    )


def problem(bias=0.0, memory=0.0, *, forecast=None, horizon=4):
    """The cost is the capacity that is not sold, in GWh, and a slight price on ramps.

    The limit is soft: with no wind expected, even an offer of 0 cannot keep a distance from it.
    """
    return dr.ControlProblem(
        model(bias, memory),
        horizon=horizon,
        stage_cost=lambda v: (CAPACITY - v.offer) / 1000,
        input_rate_costs={"offer": 1e-8},
        constraints={"reserve": dr.Constraint(lambda v: v.shortfall <= RESERVE, soft=1.0)},
        input_bounds={"offer": (0, CAPACITY)},
        profiles=None if forecast is None else {"forecast": forecast},
    )
