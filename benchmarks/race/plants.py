"""The plants of the race: three of `models/`, and three more. All have quadratic costs, as Gauss–Newton needs."""

from typing import NamedTuple

import casadi as ca
import numpy as np
from scipy import stats

import drmpc as dr
from models import cart_pole, reactor, van_der_pol

GRAVITY = 9.81


class Plant(NamedTuple):
    problem: dr.ControlProblem
    uncertainty: dr.Uncertainty
    x0: list[float]


def quadrotor():
    """A rigid body in Euler angles flies to a point under a ceiling, in wind and with an uncertain mass."""
    inertia = np.array([0.01, 0.01, 0.02])

    def rates(v):
        sin_roll, sin_pitch, sin_yaw = ca.vertsplit(ca.sin(v.attitude))
        cos_roll, cos_pitch, cos_yaw = ca.vertsplit(ca.cos(v.attitude))
        axis = ca.vertcat(
            cos_roll * sin_pitch * cos_yaw + sin_roll * sin_yaw,
            cos_roll * sin_pitch * sin_yaw - sin_roll * cos_yaw,
            cos_roll * cos_pitch,
        )
        turn = sin_roll * v.spin[1] + cos_roll * v.spin[2]
        return {
            "position": v.velocity,
            "velocity": (v.thrust * axis + v.wind) / v.mass - np.array([0, 0, GRAVITY]),
            "attitude": ca.vertcat(
                v.spin[0] + turn * sin_pitch / cos_pitch,
                cos_roll * v.spin[1] - sin_roll * v.spin[2],
                turn / cos_pitch,
            ),
            "spin": (v.torque - ca.cross(v.spin, inertia * v.spin)) / inertia,
        }

    def tracking(v):
        away = v.position - np.array([1.0, 1.0, 1.0])
        return 10 * ca.sumsqr(away) + ca.sumsqr(v.velocity) + ca.sumsqr(v.attitude) + 0.1 * ca.sumsqr(v.spin)

    model = dr.Model.continuous(
        rates,
        states={"position": 3, "velocity": 3, "attitude": 3, "spin": 3},
        inputs={"thrust": 1, "torque": 3},
        parameters={"mass": 1.0, "wind": np.zeros(3)},
        dt=0.05,
    )
    problem = dr.ControlProblem(
        model,
        horizon=20,
        stage_cost=lambda v: tracking(v) + 0.1 * (v.thrust - GRAVITY) ** 2 + 10 * ca.sumsqr(v.torque),
        terminal_cost=lambda v: 5 * tracking(v),
        constraints={"ceiling": lambda v: v.position[2] <= 1.05},
        input_bounds={"thrust": (0, 20), "torque": (-0.2, 0.2)},
        initial_input=[GRAVITY, 0, 0, 0],
    )
    uncertainty = dr.Uncertainty(
        constant={"mass": stats.norm(1, 0.01)}, per_step={"wind": stats.norm(0, 0.1)}
    )
    return Plant(problem, uncertainty, [0.0] * 12)


def crane():
    """A trolley brings a hanging load next to a wall, and the rope's length is uncertain."""
    model = dr.Model.continuous(
        lambda v: {
            "position": v.speed,
            "speed": v.push,
            "angle": v.swing,
            "swing": -(GRAVITY * ca.sin(v.angle) + v.push * ca.cos(v.angle)) / v.rope
            - 0.05 * v.swing
            + v.gust,
        },
        states=["position", "speed", "angle", "swing"],
        inputs=["push"],
        parameters={"rope": 2.0, "gust": 0.0},
        dt=0.1,
    )

    def tracking(v):
        return (v.position - 4) ** 2 + 0.1 * v.speed**2 + 5 * v.angle**2 + v.swing**2

    problem = dr.ControlProblem(
        model,
        horizon=30,
        stage_cost=lambda v: tracking(v) + 0.05 * v.push**2,
        terminal_cost=lambda v: 10 * tracking(v),
        constraints={"wall": lambda v: v.position + v.rope * ca.sin(v.angle) <= 4.05},
        state_bounds={"speed": (-1.5, 1.5)},
        input_bounds={"push": (-2, 2)},
    )
    uncertainty = dr.Uncertainty(
        constant={"rope": stats.norm(2, 0.03)}, per_step={"gust": stats.norm(0, 0.03)}
    )
    return Plant(problem, uncertainty, [0.0] * 4)


def four_tanks():
    """Two pumps each feed a lower tank and the upper one across from it. Levels are in cm."""

    def rates(v):
        outflow = 0.1 * ca.sqrt(v.level)
        fed = 0.1 * v.pump
        inflow = ca.vertcat(
            v.split * fed[0] + outflow[2],
            v.split * fed[1] + outflow[3],
            (1 - v.split) * fed[1],
            (1 - v.split) * fed[0],
        )
        return {"level": inflow - outflow + v.leak}

    def tracking(v):
        return ca.sumsqr(v.level[:2] - np.array([15.0, 14.0]))

    model = dr.Model.continuous(
        rates,
        states={"level": 4},
        inputs={"pump": 2},
        parameters={"split": 0.4, "leak": np.zeros(4)},
        dt=5.0,
    )
    problem = dr.ControlProblem(
        model,
        horizon=25,
        stage_cost=tracking,
        terminal_cost=tracking,
        state_bounds={"level": (1, [15.5, 15.5, 8, 8])},
        input_bounds={"pump": (0, 8)},
        input_rate_costs={"pump": 0.5},
        initial_input=[3.0, 3.0],
    )
    uncertainty = dr.Uncertainty(
        constant={"split": stats.norm(0.4, 0.005)}, per_step={"leak": stats.norm(0, 0.005)}
    )
    return Plant(problem, uncertainty, [9.0, 9.0, 3.0, 3.0])


def _shipped(module):
    return lambda: Plant(module.problem(), module.uncertainty(), module.x0)


PLANTS = {
    "van_der_pol": _shipped(van_der_pol),
    "cart_pole": _shipped(cart_pole),
    "reactor": _shipped(reactor),
    "quadrotor": quadrotor,
    "crane": crane,
    "four_tanks": four_tanks,
}
