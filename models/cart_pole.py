"""A pole balanced on a cart that must stop close to the end of its track.

The frictionless equations of Florian, "Correct equations for the dynamics of the cart-pole system" (2007),
with the constants of Barto, Sutton and Anderson (1983). The angle is 0 upright. The plant is unstable, so
scenarios need `policy="feedback"` or `policy="recourse"`.
"""

import casadi as ca
from scipy import stats

import drmpc as dr

GRAVITY = 9.8
CART = 1.0
POLE = 0.1


def rates(v):
    sine = ca.sin(v.angle)
    cosine = ca.cos(v.angle)
    mass = CART + POLE
    push = (v.force + v.bump + POLE * v.half_length * v.spin**2 * sine) / mass
    turning = (GRAVITY * sine - cosine * push) / (v.half_length * (4 / 3 - POLE * cosine**2 / mass))
    return {
        "position": v.velocity,
        "velocity": push - POLE * v.half_length * turning * cosine / mass,
        "angle": v.spin,
        "spin": turning,
    }


def model():
    return dr.Model.continuous(
        rates,
        states=["position", "velocity", "angle", "spin"],
        inputs=["force"],
        parameters={"half_length": 0.5, "bump": 0.0},
        dt=0.05,
    )


def problem(horizon=20):
    return dr.ControlProblem(
        model(),
        horizon=horizon,
        stage_cost=lambda v: (
            10 * (v.position - 1) ** 2
            + 0.1 * v.velocity**2
            + v.angle**2
            + 0.1 * v.spin**2
            + 0.01 * v.force**2
        ),
        terminal_cost=dr.Riccati(state={"position": 1.0}),
        constraints={"track": lambda v: v.position <= 1.03},
        input_bounds={"force": (-10, 10)},
    )


def uncertainty():
    return dr.Uncertainty(
        constant={"half_length": stats.uniform(0.47, 0.06)}, per_step={"bump": stats.norm(0, 0.3)}
    )


x0 = [0.0, 0.0, 0.1, 0.0]
region = ([-1.0, -1.0, -0.4, -1.0], [0.7, 1.0, 0.4, 1.0])  # Where cold starts are drawn from.
