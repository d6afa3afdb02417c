"""Continuous supports: the bracket is narrow, the dual function lies above the loss, the distribution in the ball."""

import numpy as np
import pytest
from scipy.spatial.distance import cdist

import drmpc as dr
from benchmarks.risk.moment_programs import distance, gaussian, matern, normal_quantiles

SAFE_SETS = {
    "box": lambda d: (dr.Box(-2.8, 3.0), lambda x: ((x < -2.8) | (x > 3)).any(axis=1)),
    "polytope": lambda d: (
        dr.Polytope([np.ones(d), -np.eye(d)[0]], [3.5, 3]),
        lambda x: (x.sum(axis=1) > 3.5) | (x[:, 0] < -3),
    ),
    "ellipsoid": lambda d: (
        dr.Ellipsoid(np.full(d, 0.2), np.diag(8 + 4.0 * np.arange(d))),
        lambda x: ((x - 0.2) ** 2 / (8 + 4.0 * np.arange(d))).sum(axis=1) > 1,
    ),
    "function": lambda d: (
        lambda x: np.abs(x).sum(axis=1) - 3 - d / 2,
        lambda x: np.abs(x).sum(axis=1) > 3 + d / 2,
    ),
}


def samples_in(dimension, count=80):
    return np.random.default_rng(dimension).normal(size=(count, dimension))


def check(worst, samples, loss, gram, radius, reach=5.0):
    rng = np.random.default_rng(0)
    near = worst.points.reshape(-1, samples.shape[1])[:100].repeat(100, axis=0)
    dense = np.concatenate(
        [rng.uniform(-reach, reach, (30_000, samples.shape[1])), near + 0.05 * rng.normal(size=near.shape)]
    )
    dense = worst.support.clip(dense)
    assert (worst.dual(dense) >= loss(dense) - 1e-9).all()
    assert distance(gram, worst.points, worst.weights, samples) <= radius * (1 + 1e-9)
    assert worst.weights @ loss(worst.points.reshape(-1, samples.shape[1])) == pytest.approx(worst.lower)
    assert worst.weights.min() >= 0
    assert worst.weights.sum() == pytest.approx(1)


@pytest.mark.parametrize("support", [None, dr.Box(-4, 4.5)], ids=["whole", "box"])
@pytest.mark.parametrize("kind", SAFE_SETS)
@pytest.mark.parametrize(("dimension", "gap"), [(1, 2e-4), (2, 0.002), (3, 0.01)])
def test_safe_sets(dimension, gap, kind, support):
    samples, (safe, unsafe) = samples_in(dimension), SAFE_SETS[kind](dimension)
    worst = dr.worst_case_probability(
        samples, dr.MMDBall(0.02, dr.GaussianKernel(1.2)), safe=safe, support=support
    )
    assert worst.gap <= gap
    assert worst.tight
    check(worst, samples, unsafe, lambda a, b: gaussian(a, b, 1.2), 0.02, reach=7)


@pytest.mark.parametrize(
    ("kernel", "gram"),
    [
        (dr.LaplaceKernel(1.0), lambda a, b: np.exp(-cdist(a, b))),
        (dr.MaternKernel(1.0), lambda a, b: matern(a, b, 1.0, 1.5)),
        (
            dr.GaussianKernel(0.5) + 2 * dr.MaternKernel(2.0, smoothness=2.5),
            lambda a, b: gaussian(a, b, 0.5) + 2 * matern(a, b, 2.0, 2.5),
        ),
    ],
)
@pytest.mark.parametrize("dimension", [1, 2])
def test_other_kernels(dimension, kernel, gram):
    samples, (safe, unsafe) = samples_in(dimension, 30), SAFE_SETS["box"](dimension)
    worst = dr.worst_case_probability(samples, dr.MMDBall(0.03, kernel), safe=safe, support=dr.Box(-3.5, 3.5))
    assert worst.gap < 0.004 * dimension
    check(worst, samples, unsafe, gram, 0.03)


@pytest.mark.parametrize("kind", ["polytope", "ellipsoid"])
def test_in_many_dimensions_upper_is_true_and_said_to_be_loose(kind):
    samples, (safe, unsafe) = 0.5 * samples_in(7, 40), SAFE_SETS[kind](7)
    worst = dr.worst_case_probability(samples, dr.MMDBall(0.01, dr.GaussianKernel(1.5)), safe=safe)
    assert worst.upper < 0.8
    assert "not sharp" in str(worst)
    check(worst, samples, unsafe, lambda a, b: gaussian(a, b, 1.5), 0.01, reach=2)


def test_a_black_box_gets_a_true_bound_and_a_sharp_attained_value():
    margins = normal_quantiles(50)
    ball = dr.MMDBall(0.02)
    opaque = dr.worst_case_probability(
        margins, ball, safe=lambda x: np.array([row[0] - 2.5 for row in x.tolist()])
    )
    assert opaque.upper == 1
    assert opaque.lower == pytest.approx(dr.worst_case_probability(margins - 2.5, ball).lower, abs=1e-3)
    assert "black box" in str(opaque)


def test_a_narrow_unsafe_sliver_is_found():
    worst = dr.worst_case_probability(
        normal_quantiles(50), dr.MMDBall(0.01), safe=lambda x: 1e-7 - np.abs(x[:, 0] - 0.123)
    )
    assert (
        worst.upper
        >= dr.worst_case_probability(
            normal_quantiles(50),
            dr.MMDBall(0.01),
            safe=lambda x: 1e-7 - np.abs(x[:, 0] - 0.123),
            support=np.append(np.linspace(-4, 4, 200), 0.123),
        ).lower
        > 0.2
    )


@pytest.mark.parametrize(
    "loss", [lambda x: (x**2).sum(axis=1), lambda x: np.maximum(np.sin(2 * x[:, 0]) * x[:, -1], 0.2)]
)
@pytest.mark.parametrize("dimension", [1, 2])
def test_expectations(dimension, loss):
    samples = samples_in(dimension, 40)
    worst = dr.worst_case_expectation(
        samples, dr.MMDBall(0.05, dr.GaussianKernel(1.0)), loss=loss, support=dr.Box(-4, 4)
    )
    assert worst.gap < 0.02 * worst.upper
    check(worst, samples, loss, lambda a, b: gaussian(a, b, 1.0), 0.05)


def test_a_bounded_loss_needs_no_support():
    samples = samples_in(1)
    worst = dr.worst_case_expectation(
        samples, dr.MMDBall(0.05, dr.GaussianKernel(1.0)), loss=lambda x: np.tanh(x[:, 0])
    )
    assert worst.gap < 1e-3
    check(worst, samples, lambda x: np.tanh(x[:, 0]), lambda a, b: gaussian(a, b, 1.0), 0.05, reach=40)


@pytest.mark.parametrize("ambiguity", [dr.MMDBall(0.01), dr.TotalVariationBall(0.01)])
def test_an_infinite_worst_case_is_reported_with_advice(ambiguity):
    for worst in (
        dr.worst_case_expectation(samples_in(2), ambiguity, loss=lambda x: np.log1p(x[:, 0] ** 2)),
        dr.worst_case_cvar(normal_quantiles(20), ambiguity, risk=0.1),
    ):
        assert worst.upper == np.inf
        assert "infinite" in str(worst)
        assert "support" in str(worst)


@pytest.mark.parametrize("kernel", [dr.LaplaceKernel(), dr.MaternKernel()], ids=repr)
def test_a_long_support_is_no_worse_than_none(kernel):
    margins = normal_quantiles(30) - 2.5
    ball = dr.MMDBall(0.02, kernel)
    whole = dr.worst_case_probability(margins, ball).upper
    assert dr.worst_case_probability(margins, ball, support=dr.Box(upper=30)).upper <= whole + 0.002
