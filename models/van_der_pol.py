"""A Van der Pol oscillator that is pulled towards a point behind a wall.

From Zhu, Jitkrittum, Diehl and Schölkopf, CDC 2020. Only the initial state is uncertain.
"""

from scipy import stats

import drmpc as dr


def model():
    return dr.Model.continuous(
        lambda v: {
            "position": v.velocity,
            "velocity": -v.damping * (1 - v.position**2) * v.velocity - v.position + v.force + v.gust,
        },
        states=["position", "velocity"],
        inputs=["force"],
        parameters={"damping": 0.1, "gust": 0.0},
        dt=0.1,
    )


def problem(horizon=10):
    return dr.ControlProblem(
        model(),
        horizon=horizon,
        stage_cost=lambda v: (v.position - 3) ** 2 + 1e-3 * v.force**2,
        terminal_cost=lambda v: (v.position - 3) ** 2,
        constraints={"wall": lambda v: v.position <= 1.5, "floor": lambda v: v.position >= -0.25},
        input_bounds={"force": (-40, 40)},
    )


def uncertainty():
    return dr.Uncertainty(initial_state={"position": stats.norm(0, 0.01), "velocity": stats.norm(0, 0.1)})


x0 = [0.5, 0.0]
region = ([-0.2, -3.0], [1.45, 3.0])  # Where cold starts are drawn from.
