"""A kite that tows a ship, and must stay 100 m above the sea.

The plant and its constants are those of the example of Messerer, Gao, Frey and Diehl, "Riccati-ZORO" (2025), at
https://github.com/fmesserer/riccati-zoro. They bound the noise by ellipsoids; here it is normal.
"""

import casadi as ca
import numpy as np
from scipy import stats

import drmpc as dr

TETHER = 400.0  # m
AREA = 300.0  # m²
WIND = 10.0  # m/s
AIR_DENSITY = 1.0  # kg/m³
LEAST_HEIGHT = 100.0  # m
HORIZON = 80

x0 = [np.radians(20), np.radians(30), 0.0]


def glide_ratio(v):
    return 5 - 0.028 * v.steering**2


def rates(v):
    glide = glide_ratio(v)
    turning = (WIND + v.gust) * glide * ca.cos(v.zenith) / TETHER
    azimuth = -turning * ca.sin(v.heading) / ca.sin(v.zenith)
    return {
        "zenith": turning * (ca.cos(v.heading) - ca.tan(v.zenith) / glide) + v.drift[0],
        "azimuth": azimuth + v.drift[1],
        "heading": turning * v.steering + azimuth * ca.cos(v.zenith) + v.drift[2],
    }


def thrust(v):
    """In kN."""
    glide = glide_ratio(v)
    pressure = AIR_DENSITY * WIND**2 / 2
    return pressure * AREA * ca.cos(v.zenith) ** 3 * (glide + 1) * ca.sqrt(glide**2 + 1) / 1000


def problem(horizon=HORIZON):
    model = dr.Model.continuous(
        rates,
        states=["zenith", "azimuth", "heading"],
        inputs=["steering"],
        parameters={"gust": 0.0, "drift": [0.0, 0.0, 0.0]},
        dt=0.3,
        substeps=1,
    )
    return dr.ControlProblem(
        model,
        horizon=horizon,
        stage_cost=lambda v: -thrust(v) / horizon,
        constraints={"height": lambda v: TETHER * ca.sin(v.zenith) * ca.cos(v.azimuth) >= LEAST_HEIGHT},
        input_bounds={"steering": (-10, 10)},
    )


def uncertainty():
    return dr.Uncertainty(per_step={"gust": stats.norm(0, 1), "drift": stats.norm(0, 1e-4)})
