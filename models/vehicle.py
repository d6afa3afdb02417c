"""A car that leaves its lane to pass a stopped one.

The kinematic bicycle of Kong, Pfeiffer, Schildbach and Borrelli, "Kinematic and dynamic vehicle models for
autonomous driving control design", IEEE Intelligent Vehicles Symposium (2015), in SI units. The obstacle is
an ellipse whose lateral place is uncertain, and a side wind makes the car drift. The constraint is not
convex.
"""

import casadi as ca
from scipy import stats

import drmpc as dr

FRONT, REAR = 1.1, 1.7  # From the centre of mass to the axles.


def rates(v):
    slip = ca.atan(REAR / (FRONT + REAR) * ca.tan(v.steering))
    return {
        "along": v.speed * ca.cos(v.heading + slip),
        "across": v.speed * ca.sin(v.heading + slip) + v.drift,
        "heading": v.speed / REAR * ca.sin(slip),
        "speed": v.acceleration,
    }


def model():
    return dr.Model.continuous(
        rates,
        states=["along", "across", "heading", "speed"],
        inputs=["acceleration", "steering"],
        parameters={"drift": 0.0, "obstacle": -0.5},
        dt=0.15,
    )


def problem(horizon=15):
    def tracking(v):
        return v.across**2 + 5 * v.heading**2 + (v.speed - 10) ** 2

    return dr.ControlProblem(
        model(),
        horizon=horizon,
        stage_cost=lambda v: tracking(v) + 0.5 * v.acceleration**2 + 20 * v.steering**2,
        terminal_cost=tracking,
        constraints={
            "clearance": lambda v: ((v.along - 25) / 6) ** 2 + ((v.across - v.obstacle) / 2) ** 2 >= 1
        },
        state_bounds={"across": (-1.0, 4.5)},
        input_bounds={"acceleration": (-5, 2), "steering": (-0.4, 0.4)},
    )


def uncertainty():
    return dr.Uncertainty(
        constant={"obstacle": stats.norm(-0.5, 0.1)}, per_step={"drift": stats.norm(0, 0.2)}
    )


x0 = [0.0, 0.0, 0.0, 10.0]
region = ([0.0, -0.5, -0.15, 6.0], [14.0, 3.0, 0.15, 12.0])  # Where cold starts are drawn from.
