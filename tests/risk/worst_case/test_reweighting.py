import numpy as np
import pytest

import drmpc as dr
from drmpc.risk.worst_case.reweighting import Reweighting


@pytest.mark.parametrize(
    "ambiguity",
    [dr.MMDBall(0.01), dr.MMDBall(0.2), dr.MMDBall(0), dr.KLBall(0.05), dr.WassersteinBall(0.05)],
    ids=repr,
)
@pytest.mark.parametrize("risk", [0.01, 0.1, 0.4])
def test_the_weights_attain_the_worst_case(ambiguity, risk):
    samples = np.random.default_rng(0).normal(size=40)
    extra = np.linspace(-4, 4, 12)
    values = np.append(samples, extra)
    weights = Reweighting(ambiguity, values[:, None], np.append(np.ones(40), np.zeros(12)))
    mean = dr.worst_case_expectation(samples, ambiguity, loss=lambda x: x[:, 0] ** 2, support=extra)
    assert weights.mean_weights(values**2) @ values**2 == pytest.approx(mean.upper, abs=1e-5)
    cvar = dr.worst_case_cvar(samples, ambiguity, risk=risk, support=extra)
    assert weights.tail_weights(values, risk) @ values == pytest.approx(cvar.upper, abs=1e-3)


@pytest.mark.parametrize("dimension", [1, 8])
@pytest.mark.parametrize("radius", [0.002, 0.05, 3.0])
def test_earlier_losses_do_not_spoil_the_weights_for_later_ones(dimension, radius):
    rng = np.random.default_rng(1)
    points = rng.normal(size=(60, dimension))
    ball = dr.MMDBall(radius, dr.GaussianKernel(np.sqrt(dimension)))
    gram = ball.kernel(points, points)
    reweighting = Reweighting(ball, points, np.ones(60))
    for loss in (np.sin, np.zeros_like, np.negative, np.square, np.sign, np.sin):
        weights = reweighting.mean_weights(loss(points[:, 0]))
        proven = dr.worst_case_expectation(
            points, ball, loss=lambda x, loss=loss: loss(x[:, 0]), support=points[:0]
        )
        moved = weights - 1 / 60
        assert weights.min() >= 0
        assert moved @ gram @ moved <= radius**2
        assert weights @ loss(points[:, 0]) == pytest.approx(proven.upper, abs=1e-5)


@pytest.mark.parametrize("value", [0.0, -3.0, 1e300])
def test_equal_values_are_their_own_worst_cvar(value):
    reweighting = Reweighting(dr.MMDBall(0.1), np.arange(5.0)[:, None], np.ones(5))
    assert reweighting.tail_weights(np.full(5, value), 0.3) @ np.full(5, value) == pytest.approx(value)
