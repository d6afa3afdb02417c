"""A filter keeps nothing of its episodes."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from scipy import stats

import drmpc as dr

MODEL = dr.Model.continuous(
    lambda v: {"x": v.u + v.w - v.x**3}, states=["x"], inputs=["u"], parameters={"w": 0.0}, dt=0.2
)
DOUBT = dr.Uncertainty(per_step={"w": stats.norm(0, 0.1)}, initial_state={"x": stats.norm(0, 1)})


def episode(ekf, seed):
    readings = np.random.default_rng(seed).normal(size=(30, 1))
    update = ekf.start([0.0])
    estimates = []
    for step, reading in enumerate(readings):
        x, covariance = update({"x": reading}, np.ones(1) if step else None)
        estimates.append((x.item(), covariance.item()))
        covariance[:] = np.nan  # What is handed out is the caller's own.
    return estimates


def test_threads_share_a_filter():
    shared = dr.ExtendedKalmanFilter(MODEL, DOUBT, {"x": 0.1})
    with ThreadPoolExecutor(4) as pool:
        together = list(pool.map(lambda seed: episode(shared, seed), range(4)))
    assert together == [episode(dr.ExtendedKalmanFilter(MODEL, DOUBT, {"x": 0.1}), seed) for seed in range(4)]


def test_settings_are_frozen():
    ekf = dr.ExtendedKalmanFilter(MODEL, DOUBT, {"x": 0.1})
    with pytest.raises(AttributeError, match="measure cannot be changed"):
        ekf.measure = {"x": 1.0}
    with pytest.raises(TypeError, match="cannot be changed"):
        ekf.measure["x"] = 1.0
