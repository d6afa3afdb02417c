"""One heated zone of a building, as a network of resistances and capacitances.

The states are the temperatures of the air, the heater and the envelope, as in the model TiTeTh of Bacher and
Madsen, "Identifying suitable models for the heat dynamics of buildings", Energy and Buildings 43 (2011). The
constants are round figures for a small house. Time is in hours, temperatures in °C and power in kW. The
weather forecast, the price and the comfort limit are known profiles; the forecast's error and the internal
gains are not.
"""

import numpy as np
from scipy import stats

import drmpc as dr

AIR, HEATER, ENVELOPE = 1.5, 0.4, 12.0  # kWh/K
AIR_HEATER, AIR_ENVELOPE, ENVELOPE_OUTSIDE = 1.5, 1.0, 4.5  # K/kW


def rates(v):
    heating = (v.heater - v.air) / AIR_HEATER
    loss = (v.air - v.envelope) / AIR_ENVELOPE
    return {
        "air": (heating - loss + v.sun + v.gains) / AIR,
        "heater": (v.power - heating) / HEATER,
        "envelope": (loss - (v.envelope - v.outside - v.forecast_error) / ENVELOPE_OUTSIDE) / ENVELOPE,
    }


def model():
    return dr.Model.continuous(
        rates,
        states=["air", "heater", "envelope"],
        inputs=["power"],
        parameters={
            "outside": 3.0,
            "sun": 0.0,
            "price": 0.2,
            "comfort": 20.0,
            "forecast_error": 0.0,
            "gains": 0.0,
        },
        dt=1.0,
        units=dict.fromkeys(["air", "heater", "envelope", "outside", "comfort"], "°C")
        | dict.fromkeys(["power", "sun", "gains"], "kW")
        | {"forecast_error": "K", "time": "h"},
    )


def problem(horizon=24):
    hours = np.arange(24 * 366) % 24
    return dr.ControlProblem(
        model(),
        horizon=horizon,
        stage_cost=lambda v: v.price * v.power + 0.005 * v.power**2,
        constraints={"cold": lambda v: v.air >= v.comfort, "warm": lambda v: v.air <= 26.0},
        input_bounds={"power": (0, 12)},
        profiles={
            "outside": 3.0 - 4.0 * np.cos(2 * np.pi * (hours - 3) / 24),
            "sun": 1.5 * np.maximum(0.0, np.sin(np.pi * (hours - 8) / 8)) * (hours >= 8) * (hours < 16),
            "price": np.where((hours >= 16) & (hours < 21), 0.4, 0.2),
            "comfort": np.where((hours >= 7) & (hours < 23), 20.0, 17.0),
        },
    )


def uncertainty():
    return dr.Uncertainty(
        constant={"forecast_error": stats.norm(0, 1)}, per_step={"gains": stats.norm(0, 0.25)}
    )


x0 = [19.0, 22.0, 16.0]
region = ([16.0, 16.0, 13.0], [24.0, 32.0, 20.0])  # Where cold starts are drawn from.
