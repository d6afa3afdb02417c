"""A double integrator whose speed must stay above a curve.

From Nemmour, Schölkopf and Zhu, L4DC 2021. `drift` is the λ of the true plant A + λI; the controller assumes 0.
"""

import casadi as ca
import numpy as np
from scipy import stats

import drmpc as dr


def model(drift=0.0):
    return dr.Model.discrete(
        lambda v: {
            "position": (1 + drift) * v.position + v.speed + 0.5 * v.force + v.w[0],
            "speed": (1 + drift) * v.speed + v.force + v.w[1],
        },
        states=["position", "speed"],
        inputs=["force"],
        parameters={"w": np.zeros(2)},
    )


def problem(horizon=5, curved=True):
    curve = {"curve": lambda v: -5 + ca.exp(0.1 * v.position) - v.speed <= 0}
    return dr.ControlProblem(
        model(),
        horizon=horizon,
        stage_cost=lambda v: v.position**2 + v.speed**2 + v.force**2,
        terminal_cost=dr.Riccati(),
        state_bounds={"speed": (-3, 3)},
        constraints=curve if curved else {},
    )


def uncertainty():
    return dr.Uncertainty(per_step={"w": stats.norm(0, np.sqrt(0.1))})


x0 = [10.0, 0.0]
