"""A cooled stirred-tank reactor with the van de Vusse reactions A → B → C and 2A → D.

Equations and constants of Klatt and Engell, "Gain-scheduling trajectory control of a continuous stirred tank
reactor", Computers & Chemical Engineering 22 (1998), which do-mpc's manual also uses. Time is in hours,
concentrations in mol/l and temperatures in °C. The rate of the first reaction and the activation energy of
the third are uncertain. The aim is a product concentration of 0.9 mol/l without overheating.
"""

import casadi as ca
from scipy import stats

import drmpc as dr

FEED_CONCENTRATION = 5.1
FEED_TEMPERATURE = 130.0
HEAT_CAPACITY = 0.9342 * 3.01  # kJ/(l K)
VOLUME = 10.01  # l
TRANSFER = 4032.0 * 0.215  # kJ/(h K)
COOLANT_CAPACITY = 5.0 * 2.0  # kJ/K


def rates(v):
    kelvin = v.temperature + 273.15
    arrhenius = 1.287e12 * ca.exp(-9758.3 / kelvin)
    first = v.activity * arrhenius * v.reactant
    second = arrhenius * v.product
    third = 9.043e9 * ca.exp(-v.activation * 8560.0 / kelvin) * v.reactant**2
    released = -4.2 * first + 11.0 * second + 41.85 * third
    exchanged = TRANSFER * (v.jacket - v.temperature)
    return {
        "reactant": v.flow * (FEED_CONCENTRATION - v.reactant) - first - third,
        "product": -v.flow * v.product + first - second,
        "temperature": v.flow * (FEED_TEMPERATURE - v.temperature)
        + (released + exchanged / VOLUME) / HEAT_CAPACITY,
        "jacket": (v.heat - exchanged) / COOLANT_CAPACITY,
    }


def model():
    return dr.Model.continuous(
        rates,
        states=["reactant", "product", "temperature", "jacket"],
        inputs=["flow", "heat"],
        parameters={"activity": 1.0, "activation": 1.0},
        dt=0.005,
        units={
            "reactant": "mol/l",
            "product": "mol/l",
            "temperature": "°C",
            "jacket": "°C",
            "flow": "1/h",
            "heat": "kJ/h",
            "time": "h",
        },
    )


def problem(horizon=20):
    return dr.ControlProblem(
        model(),
        horizon=horizon,
        stage_cost=lambda v: (v.product - 0.9) ** 2,
        terminal_cost=lambda v: (v.product - 0.9) ** 2,
        constraints={"hot": lambda v: v.temperature <= 136.0, "unreacted": lambda v: v.reactant <= 2.0},
        input_bounds={"flow": (5, 100), "heat": (-8500, 0)},
        input_rate_costs={"flow": 1e-5, "heat": 1e-9},
        initial_input={"flow": 19.0, "heat": -4500.0},
    )


def uncertainty():
    return dr.Uncertainty(constant={"activity": stats.norm(1, 0.04), "activation": stats.norm(1, 0.005)})


x0 = [0.8, 0.5, 134.14, 130.0]
region = ([0.3, 0.2, 125.0, 120.0], [1.8, 1.2, 135.5, 135.0])  # Where cold starts are drawn from.
