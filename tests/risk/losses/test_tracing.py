"""Bounds found by calling a NumPy function on intervals hold at points sampled in the boxes."""

import numpy as np
import pytest

import drmpc as dr
from drmpc.risk.losses.losses import FunctionLoss

MATRIX = np.array([[1.0, -2.0], [0.5, 3.0]])


def in_place(x):
    total = np.zeros_like(x[:, 0])
    total += 2.0 ** x[:, 0]
    total *= np.logaddexp(0, x[:, 1])
    return (total * ~(x[:, 0] > 1) + x.prod(axis=1)).flatten()


def through_a_view(x):
    first = x[:, 0]
    first += 1
    return x.sum(axis=1)


FUNCTIONS = [
    in_place,
    lambda x: x[:, 0] * x[:, 1] - x[:, 0] ** 3 / (1 + x[:, 1] ** 2),
    lambda x: np.linalg.norm(x @ MATRIX - 1, axis=1) - np.abs(x).max(axis=1),
    lambda x: np.sin(3 * x[:, 0]) * np.cos(x[:, 1]) + np.exp(-np.square(x).sum(axis=1)),
    lambda x: np.where(x[:, 0] > x[:, 1], np.tanh(x[:, 0]), -np.arctan(x[:, 1])),
    lambda x: np.clip(x.mean(axis=1), -0.5, 1) + np.minimum(x[:, 0], 0.3) - np.hypot(x[:, 0], x[:, 1]),
    lambda x: ((x[:, 0] >= 1) | (x[:, 1] < 0)) * 2.0 - (x > 0).all(axis=1),
    lambda x: np.log(2 + np.sqrt(np.abs(x[:, 0]))) - 1 / (x[:, 1] - 10),
    lambda x: np.min(np.stack([x[:, 0], -x[:, 1], x.dot(MATRIX[1])], axis=1), axis=1),
]


@pytest.mark.parametrize("function", FUNCTIONS)
@pytest.mark.parametrize("size", [2.0, 0.1, 1e-3])
def test_bounds_hold_and_shrink_with_the_box(function, size):
    rng = np.random.default_rng(0)
    centres = rng.uniform(-3, 3, (300, 2))
    half = size * np.array([1.0, 0.6])
    loss = FunctionLoss.checked(function, "loss", centres)
    highest, value, slope = loss.linear_bound(centres, half)
    assert loss.provable
    for offset in [*(half * rng.uniform(-1, 1, (40, 2))), half, -half]:
        assert (function(centres + offset) <= np.minimum(highest, value + slope @ offset) + 1e-10).all()
    assert np.median(value - function(centres)) <= 30 * size**2


@pytest.mark.parametrize(
    "function",
    [
        through_a_view,
        lambda x: np.floor(x[:, 0]),
        lambda x: np.asarray(x)[:, 0],
        lambda x: np.sort(x, axis=1)[:, 0],
        lambda x: x[:, 0].astype(int),
    ],
)
def test_what_cannot_be_followed_is_a_black_box(function):
    assert not FunctionLoss.checked(function, "loss", np.ones((3, 2))).provable


def test_a_comparison_with_nan_hides_no_loss():
    def loss(x):
        return np.where(np.sqrt(x[:, 0]) < 1, 0, 1.0) * (x[:, 0] < -0.7) * (x[:, 0] > -0.8)

    ball = dr.TotalVariationBall(0.1)
    support = dr.Box(-1, 0.9)
    assert dr.worst_case_expectation([0.4, 0.5, 0.6], ball, loss=loss, support=support).upper >= 0.1


def either_by_a_flag(x):
    flag = np.zeros_like(x[:, 0] > 0)
    flag += x[:, 0] > 1
    flag += x[:, 1] > 1
    return -1.0 * flag


@pytest.mark.parametrize(
    "function",
    [
        either_by_a_flag,
        lambda x: -1.0 * ((x > 1) @ np.array([True, True])),
        lambda x: -1.0 * (np.abs(x[:, 0] > 1) + (x[:, 1] > 1)),
    ],
)
def test_booleans_add_as_they_do_in_numpy(function):
    loss = FunctionLoss.checked(function, "loss", np.zeros((3, 2)))
    assert loss.envelope(dr.Box([2, 2], [3, 3]))[0] == function(np.array([[2.5, 2.5]]))[0] == -1
