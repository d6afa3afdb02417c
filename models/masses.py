"""A row of unit masses, joined to each other and to two walls by unit springs.

The oscillating masses of Wang and Boyd, "Fast model predictive control using online optimization", IEEE
Transactions on Control Systems Technology 18 (2010). Here each actuator pulls one neighbouring pair together,
a random force shakes every mass, and the displacements are limited.
"""

import numpy as np
from scipy import stats

import drmpc as dr


def model(masses=6):
    zero = np.zeros((masses, masses))
    one = np.eye(masses)
    springs = np.eye(masses, k=1) + np.eye(masses, k=-1) - 2 * one
    pairs = np.kron(np.eye(masses // 2), [[1.0], [-1.0]])
    return dr.Model.linear(
        np.block([[zero, one], [springs, zero]]),
        np.vstack([0 * pairs, pairs]),
        np.vstack([zero, one]),
        continuous=True,
        dt=0.5,
        states={"position": masses, "velocity": masses},
        inputs={"tension": masses // 2},
        disturbances={"shake": masses},
    )


def problem(horizon=15, masses=6):
    return dr.ControlProblem(
        model(masses),
        horizon=horizon,
        stage_cost=lambda v: v.position.T @ v.position + v.velocity.T @ v.velocity + v.tension.T @ v.tension,
        terminal_cost=dr.Riccati(),
        state_bounds={"position": (-2.0, 2.0)},
        input_bounds={"tension": (-0.5, 0.5)},
    )


def uncertainty():
    return dr.Uncertainty(per_step={"shake": stats.uniform(-0.1, 0.2)})


x0 = [0.0] * 6 + [1.6, 0.8, -0.8, -1.6, -0.4, 1.2]
region = ([-1.0] * 12, [1.0] * 12)  # Where cold starts are drawn from.
