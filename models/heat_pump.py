"""A small house whose radiators are fed by an air-source heat pump with an on/off compressor.

The states are the temperatures of the room and of the radiators' water. What the compressor makes takes half an
hour to arrive through the buffer tank and the pipes. Only the room's temperature is measured. The constants are
round figures: the house loses 3 kW at 0 °C outside, where the pump gives 6 kW. Time is in hours, temperatures in °C
and power in kW. The weather and the price are known profiles; the gains from people, sun and open windows are not.
"""

import numpy as np
from scipy import stats

import drmpc as dr

ROOM = 2.5  # kWh/K, with the furniture and the inner walls
WATER = 0.25  # kWh/K, about 200 litres
RADIATORS = 0.25  # kW/K, from the water to the room
ENVELOPE = 0.15  # kW/K, from the room to the outside
COMPRESSOR = 2.0  # kW of electricity
STEP = 0.25
DEAD_STEPS = 2
SWITCHING = 0.02  # The wear of one start or stop, in the price's currency
OVERHEATING = 0.02  # The same, for each step and K² away from the lowest temperature
LOWEST = 20.0
HIGHEST = 23.0


def performance(outside):
    """The heat that a unit of electricity gives."""
    return 3.0 + 0.08 * outside


def rates(v):
    radiated = RADIATORS * (v.water - v.room)
    lost = ENVELOPE * (v.room - v.outside)
    return {
        "room": (radiated - lost + v.gains) / ROOM,
        "water": (performance(v.outside) * COMPRESSOR * v.compressor - radiated) / WATER,
    }


def model():
    return dr.Model.continuous(
        rates,
        states=["room", "water"],
        inputs=["compressor"],
        parameters={"outside": 0.0, "price": 0.25, "gains": 0.0},
        dt=STEP,
        units={"room": "°C", "water": "°C", "outside": "°C", "gains": "kW", "time": "h"},
        integer=["compressor"],
        delay={"compressor": DEAD_STEPS},
    )


def outside(time):
    return -4.0 * np.cos(2 * np.pi * (time - 3) / 24)


def price(time):
    return 0.4 if 16 <= time % 24 < 20 else 0.25


def problem(horizon=16):
    return dr.ControlProblem(
        model(),
        horizon=horizon,
        stage_cost=lambda v: (
            v.price * COMPRESSOR * STEP * v.compressor + OVERHEATING * (v.room - LOWEST) ** 2
        ),
        state_bounds={"room": (LOWEST, HIGHEST)},
        input_bounds={"compressor": (0, 1)},
        input_rate_costs={"compressor": SWITCHING},
        profiles={"outside": outside, "price": price},
    )


def uncertainty():
    return dr.Uncertainty(
        per_step={"gains": stats.norm(0, 0.5)},
        initial_state={"room": stats.norm(0, 0.1), "water": stats.norm(0, 2)},
    )


measure = {"room": 0.05}  # The thermometer's standard deviation
x0 = [21.0, 34.0]
