"""A robot that crosses the paths of two walkers on its way along a lane.

A unicycle in SI units, stepped by Euler's method. Its wheels slip, which turns it. Each walker keeps a pace that
is known only roughly, and strays from it at every step. The constraints are not convex.
"""

import casadi as ca
from scipy import stats

import drmpc as dr

DT = 0.2
CLEARANCE = 0.8  # Between the centres of the robot and a walker
CRUISE = 1.2
FIRST_VELOCITY = [-0.3, 0.1]
SECOND_VELOCITY = [-0.2, -0.15]
# Standard deviations
SLIP = 0.03  # Of the rate of turn
PACE = 0.015  # Of each walker's velocity along each axis, for the whole run
STRAY = 0.05  # Likewise, at each step


def step(v):
    direction = ca.vertcat(ca.cos(v.heading), ca.sin(v.heading))
    return {
        "robot": v.robot + DT * v.speed * direction,
        "heading": v.heading + DT * (v.turn + v.slip),
        "first": v.first + DT * (v.first_velocity + v.first_stray),
        "second": v.second + DT * (v.second_velocity + v.second_stray),
    }


def model():
    return dr.Model.discrete(
        step,
        states={"robot": 2, "heading": 1, "first": 2, "second": 2},
        inputs=["speed", "turn"],
        parameters={
            "slip": 0.0,
            "first_velocity": FIRST_VELOCITY,
            "second_velocity": SECOND_VELOCITY,
            "first_stray": [0.0, 0.0],
            "second_stray": [0.0, 0.0],
        },
        dt=DT,
    )


def problem(horizon=30):
    return dr.ControlProblem(
        model(),
        horizon=horizon,
        stage_cost=lambda v: v.robot[1] ** 2 + v.heading**2 + 10 * (v.speed - CRUISE) ** 2 + v.turn**2,
        constraints={
            "first_walker": lambda v: ca.norm_2(v.robot - v.first) >= CLEARANCE,
            "second_walker": lambda v: ca.norm_2(v.robot - v.second) >= CLEARANCE,
        },
        input_bounds={"speed": (0, 2), "turn": (-1.5, 1.5)},
        initial_input={"speed": CRUISE},
    )


def uncertainty():
    return dr.Uncertainty(
        constant={
            "first_velocity": stats.norm(FIRST_VELOCITY, PACE),
            "second_velocity": stats.norm(SECOND_VELOCITY, PACE),
        },
        per_step={
            "slip": stats.norm(0, SLIP),
            "first_stray": stats.norm(0, STRAY),
            "second_stray": stats.norm(0, STRAY),
        },
    )


x0 = [0.0, 0.0, 0.0, 3.0, -0.6, 6.5, 1.2]
