"""Kernel DRO against the direct program, the worst case of its own decision, and closed forms."""

import cvxpy as cp
import numpy as np
import pytest

import drmpc as dr
from benchmarks.risk.kernel_dro import direct_program, least_squares
from drmpc.risk.dro.expressions import PointExpression
from drmpc.risk.losses.losses import FunctionLoss

RNG = np.random.default_rng(0)
SAMPLES = RNG.uniform(-0.5, 0.5, 10)
GRID = np.linspace(-1, 1, 30)
MATRIX = RNG.normal(size=(3, 3))


@pytest.mark.parametrize(
    "function",
    [
        lambda t, p: cp.sum_squares((MATRIX + p[0] * MATRIX.T) @ t - p),
        lambda t, p: (
            cp.norm(MATRIX @ (t - p)) + cp.norm1(cp.multiply(p, t) / 2) + cp.norm_inf(t - p[[2, 0, 1]])
        ),
        lambda t, p: (
            cp.huber(p[:2] @ t[1:] - p[2], 0.7) + cp.logistic(-p @ t) + cp.pos(cp.abs(t[0] + p[0]) - 1)
        ),
        lambda t, p: (
            cp.quad_form(t - p, MATRIX @ MATRIX.T)
            + cp.max(cp.hstack([t, p[:2] - t[0]]))
            + cp.exp(p[1]) * t[0]
        ),
        lambda t, p: cp.log_sum_exp(t + p) + cp.mean(cp.square(t - p)) - cp.minimum(t[0], p[0]),
        lambda t, p: cp.sum(cp.abs(cp.vstack([p, t]).T @ MATRIX[:2])) + cp.square(p[0]) * cp.sum_squares(t),
        lambda t, p: cp.sum_squares(t),
    ],
)
def test_a_batch_equals_the_function_point_by_point(function):
    theta = cp.Variable(3)
    points = RNG.normal(size=(6, 3))
    batch = PointExpression(lambda point: function(theta, point), "loss", points)
    assert batch.batched
    assert theta.value is None
    theta.value = np.array([0.3, -1.2, 2.0])
    expected = [function(theta, point).value for point in points]
    np.testing.assert_allclose(batch.values(points), expected)
    np.testing.assert_allclose(batch.symbolic(points).value, expected)
    assert FunctionLoss.checked(batch.values, "loss", points).provable


def test_a_finite_support_gives_the_direct_program():
    theta, loss, _ = least_squares(0)
    ours = dr.minimize_worst_case(loss, SAMPLES, dr.MMDBall(0.1, dr.GaussianKernel(0.3)), support=GRID)
    decision = theta.value
    assert ours.upper == pytest.approx(
        direct_program(loss, SAMPLES[:, None], GRID[:, None], 0.3, 0.1), rel=1e-5
    )
    np.testing.assert_allclose(decision, theta.value, atol=2e-3)
    assert ours.gap < 1e-5 * ours.upper


@pytest.mark.parametrize(
    "ambiguity",
    [
        dr.MMDBall(0.1),
        dr.MMDBall(0.1, dr.MaternKernel()),
        dr.MMDBall(0.05, dr.PolynomialKernel(2)),
        dr.WassersteinBall(0.1),
        dr.WassersteinBall(0.1, 2),
        dr.KLBall(0.1),
        dr.TotalVariationBall(0.1),
        dr.MomentSet(2),
    ],
    ids=repr,
)
@pytest.mark.parametrize("support", [GRID, dr.Box(-1, 1)], ids=["grid", "interval"])
def test_the_value_is_the_worst_case_of_the_decision_and_no_neighbour_is_better(ambiguity, support):
    theta = cp.Variable()
    result = dr.minimize_worst_case(
        lambda xi: cp.maximum(3 * (xi[0] - theta), theta - xi[0]) + cp.square(theta),
        SAMPLES,
        ambiguity,
        support=support,
    )

    def worst(t):
        return dr.worst_case_expectation(
            SAMPLES,
            ambiguity,
            support=support,
            loss=lambda x: np.maximum(3 * (x[:, 0] - t), t - x[:, 0]) + t**2,
        )

    assert result.upper == pytest.approx(worst(theta.value).upper, abs=1e-4)
    assert 0 <= result.gap < 1e-3
    assert min(worst(theta.value + step).upper for step in (-0.02, 0.02)) >= result.lower - 1e-6


def test_checking_at_the_data_alone_is_not_enough():
    theta = cp.Variable()
    ball = dr.MMDBall(np.sqrt(2 - 2 / np.e), dr.GaussianKernel(np.sqrt(2)))
    result = dr.minimize_worst_case(
        lambda xi: cp.pos(cp.abs(theta + xi[0]) - 1), [0.0], ball, support=dr.Box(-2, 2)
    )
    assert 0.5 <= result.lower <= result.upper <= 1 + 1e-4


def test_radius_zero_is_the_sample_average():
    theta = cp.Variable(2)
    points = RNG.normal(size=(30, 2))
    result = dr.minimize_worst_case(
        lambda xi: cp.sum_squares(theta - xi), points, dr.MMDBall(0), support=None
    )
    np.testing.assert_allclose(theta.value, points.mean(axis=0), atol=1e-4)
    assert (result.lower, result.upper) == pytest.approx([points.var(axis=0).sum()] * 2)


def test_least_squares_shows_the_published_ordering():
    theta, loss, test_loss = least_squares(0)
    found = {}
    for name, ball in {
        "average": dr.MMDBall(0),
        "kernel": dr.MMDBall(0.1),
        "worst": dr.TotalVariationBall(1),
    }.items():
        dr.minimize_worst_case(loss, SAMPLES, ball, support=dr.Box(-1, 1))
        found[name] = [test_loss(theta.value, 0.5 * (1 + shift)) for shift in (0, 2)]
    assert max(found["average"][0], found["kernel"][0]) < found["worst"][0]
    assert found["worst"][1] < found["kernel"][1] < found["average"][1]


def test_a_chance_constraint_composes_with_other_constraints():
    stock = cp.Variable()
    spare = cp.Variable()
    demand = RNG.normal(5, 1, 200)
    ball = dr.MMDBall(0.01)
    chance = dr.ChanceConstraint(lambda d: d[0] - stock - spare, risk=0.1, confidence=None)
    result = dr.minimize_worst_case(
        2 * stock + spare, demand, ball, support=dr.Box(0, 10), constraints=[chance, spare <= 1]
    )
    assert result.proven
    assert stock.value + spare.value == pytest.approx(
        dr.worst_case_cvar(demand, ball, risk=0.1, support=dr.Box(0, 10)).upper, abs=5e-3
    )
    assert spare.value == pytest.approx(1, abs=1e-5)
    assert result.gap < 0.01
    assert (
        dr.worst_case_probability(
            demand, ball, safe=dr.Box(upper=stock.value + 1), support=dr.Box(0, 10)
        ).upper
        <= 0.1
    )


def test_a_loss_that_needs_numbers_still_solves_and_says_what_is_proven():
    theta = cp.Variable()

    def loss(xi):
        return cp.square(theta - np.sin(float(xi[0])))

    assert dr.minimize_worst_case(loss, SAMPLES, dr.MMDBall(0.1), support=GRID).gap < 1e-6
    result = dr.minimize_worst_case(loss, SAMPLES, dr.MMDBall(0.1), support=dr.Box(-1, 1))
    assert (result.upper, result.proven) == (np.inf, False)
    assert "nothing is proven" in str(result)


@pytest.mark.parametrize(
    ("loss", "options", "message"),
    [
        (lambda t, xi: -cp.square(t - xi[0]), {}, "not convex"),
        (lambda t, xi: xi[0] * cp.square(t), {}, "not convex"),
        (lambda t, xi: cp.square(t - xi[0]), {"support": None}, "infinite.*bounded support"),
        (lambda t, xi: cp.hstack([t, t]), {}, "one cvxpy expression"),
        (lambda t, xi: t + xi[0], {}, "unbounded below"),
    ],
)
def test_refusals(loss, options, message):
    theta = cp.Variable()
    with pytest.raises((ValueError, TypeError), match=message):
        dr.minimize_worst_case(
            lambda xi: loss(theta, xi), SAMPLES, dr.MMDBall(0.1), **{"support": dr.Box(-1, 1)} | options
        )
