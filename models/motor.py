"""A DC motor that drives a fan: a stiff plant, with a 1 ms current lag under a 100 ms step.

The armature and torque equations of Franklin, Powell and Emami-Naeini, "Feedback Control of Dynamic Systems",
chapter 2, with a quadratic fan load and the heating of the winding added. The constants are round figures, in
SI units and °C. The fan should run as fast as the winding's temperature and the supply's current allow.
"""

from scipy import stats

import drmpc as dr

INDUCTANCE = 1e-3
MOTOR_CONSTANT = 0.1
INERTIA = 0.005
HEAT_CAPACITY = 8.0
COOLING = 0.8


def rates(v):
    resistance = 1.0 + 0.004 * (v.temperature - 20)
    return {
        "current": (v.voltage - resistance * v.current - MOTOR_CONSTANT * v.speed) / INDUCTANCE,
        "speed": (MOTOR_CONSTANT * v.current - v.drag * v.speed**2 - v.load) / INERTIA,
        "temperature": (resistance * v.current**2 - COOLING * (v.temperature - 20)) / HEAT_CAPACITY,
    }


def model():
    return dr.Model.continuous(
        rates,
        states=["current", "speed", "temperature"],
        inputs=["voltage"],
        parameters={"drag": 2e-5, "load": 0.0},
        dt=0.1,
        units={"current": "A", "speed": "rad/s", "temperature": "°C", "voltage": "V", "time": "s"},
    )


def problem(horizon=15):
    return dr.ControlProblem(
        model(),
        horizon=horizon,
        stage_cost=lambda v: (v.speed / 200 - 1) ** 2,
        terminal_cost=lambda v: (v.speed / 200 - 1) ** 2,
        constraints={"supply": lambda v: v.current <= 12.0, "winding": lambda v: v.temperature <= 80.0},
        input_bounds={"voltage": (0, 36)},
        input_rate_costs={"voltage": 1e-4},
        initial_input=[15.0],
    )


def uncertainty():
    return dr.Uncertainty(constant={"drag": stats.norm(2e-5, 1e-6)}, per_step={"load": stats.norm(0, 0.03)})


x0 = [3.0, 110.0, 70.0]
region = ([0.0, 0.0, 20.0], [12.0, 220.0, 79.0])  # Where cold starts are drawn from.
