"""A chance constraint's risk is that of the source, counted against closed forms."""

import re

import cvxpy as cp
import numpy as np
import pytest
from scipy import signal, stats

import drmpc as dr
from drmpc.risk.dro.expressions import PointExpression

SOURCE = dr.KLBall(0)


def largest_sum(points, ambiguity=SOURCE, *, risk=0.1, confidence=0.95, support=(), weights=None):
    """max Σx subject to ξ·x ≤ 1. Returns the result, and the true risk for standard normal ξ."""
    x = cp.Variable(points.shape[1])
    chance = dr.ChanceConstraint(lambda point: point @ x - 1, risk=risk, confidence=confidence)
    result = dr.minimize_worst_case(
        -cp.sum(x), points, ambiguity, support=support, constraints=[chance], weights=weights
    )
    return result, stats.norm.sf(1 / np.linalg.norm(x.value))


def normal(count, dimension, seed=0):
    return np.random.default_rng(seed).normal(size=(count, dimension))


def test_the_risk_covers_the_truth_where_the_deciding_samples_mislead():
    outcomes = [largest_sum(normal(160, 20, seed), confidence=0.8) for seed in range(25)]
    assert sum(result.risk[0] < truth for result, truth in outcomes) <= 0.2 * 25
    assert sum(result.proven for result, _ in outcomes) >= 20

    naive = [largest_sum(normal(80, 20, seed), confidence=None) for seed in range(10)]
    assert sum(result.proven and truth > 0.1 for result, truth in naive) >= 7
    assert "around those samples only; the true risk can be higher" in str(naive[0][0])


@pytest.mark.parametrize(
    ("ambiguity", "worst"),
    [
        (dr.TotalVariationBall(0.02), lambda truth: truth + 0.02),
        (dr.MMDBall(0.01), lambda truth: truth + 0.007 * (1 - truth)),  # It holds 0.7% of outliers.
        (dr.WassersteinBall(0.01), lambda truth: stats.norm.sf(stats.norm.isf(truth) - 0.01)),
    ],
    ids=["total variation", "MMD", "Wasserstein"],
)
def test_the_risk_covers_the_set_around_the_source(ambiguity, worst):
    result, truth = largest_sum(normal(800, 1), ambiguity, support=dr.Box(-6, 6))
    assert worst(truth) <= result.risk[0] <= 0.1
    assert (result.proven, result.samples, result.held_out) == (True, 400, 400)
    assert "around the source, with confidence 0.95 from 400 held-out samples" in str(result)


def least_level(values, ambiguity=SOURCE, support=(), most=100.0):
    level = cp.Variable()
    chance = dr.ChanceConstraint(lambda point: point[0] - level, risk=0.1)
    result = dr.minimize_worst_case(
        level, values, ambiguity, support=support, constraints=[chance, level <= most]
    )
    return result, float(level.value)


def held_out_rows(values):
    """With a radius of 0 the worst distribution is that of the samples that decide."""
    return ~np.isin(values, least_level(values)[0].points)


def test_each_look_pays_with_a_quarter_of_delta():
    values = normal(600, 1)[:, 0]
    result, level = least_level(values)
    violations = np.sum(values[held_out_rows(values)] > level)
    assert result.risk[0] == pytest.approx(stats.beta.isf(0.05 / 4, violations + 1, 300 - violations))


def test_held_out_samples_have_no_say_even_as_points_of_the_support():
    values = normal(600, 1)[:, 0]
    other = values.copy()
    other[held_out_rows(values).argmax()] = 9.0
    ball = dr.TotalVariationBall(0.01)
    (plain, level), (changed, same_level) = (least_level(each, ball, each) for each in (values, other))
    assert same_level == level
    assert changed.risk[0] > plain.risk[0]
    assert changed.points.max() == 9.0  # The worst case that is reported is over all of the support.


def test_a_decision_that_cannot_back_off_is_kept_and_not_proven():
    values = normal(200, 1)[:, 0]
    values[np.flatnonzero(held_out_rows(values))[::8]] += 4
    deciding = np.sort(values[~held_out_rows(values)])
    cvar = deciding[-10:].mean()
    result, level = least_level(values, most=cvar + 0.01)
    assert level == pytest.approx(cvar, abs=1e-5)
    assert not result.proven
    assert "NOT PROVEN" in str(result)


def test_the_number_of_samples_that_is_advised_does():
    ball = dr.KLBall(0.02)
    result, _ = largest_sum(normal(40, 2), ball)
    assert (result.proven, result.risk, result.samples, result.held_out) == (False, (1.0,), 40, 0)
    advised = int(re.search(r"about ([\d,]+) would do", result.note)[1].replace(",", ""))
    assert advised <= 1000
    assert all(largest_sum(normal(advised, 2, seed), ball)[0].proven for seed in range(3))


@pytest.mark.parametrize(
    ("points", "weights", "reason"),
    [
        (normal(200, 1), np.arange(1, 201), "unequal weight"),
        (np.tile(normal(40, 2), (5, 1)), None, "copies of only 40"),
        (signal.lfilter([0.4], [1, -0.9], normal(200, 1), axis=0), None, "correlation"),
    ],
)
def test_samples_that_are_no_independent_draws_prove_nothing(points, weights, reason):
    result, _ = largest_sum(points, weights=weights)
    assert not result.proven
    assert reason in result.note
    assert largest_sum(points, weights=weights, confidence=None)[0].proven


@pytest.mark.parametrize(
    "function",
    [
        lambda x, p: p @ x - cp.sum_squares(x),
        lambda x, p: cp.max(cp.multiply(p, x) - np.array([1, 2])) - x[0],
        lambda x, p: cp.abs(p[0] - x[0]) + cp.pos(p[1]) - 2,
        lambda x, p: cp.norm_inf(p - x) - 2,
        lambda x, p: cp.maximum(p[0], x[1] * p[1], -x[0]) - 1,
    ],
)
def test_a_piecewise_affine_margin_is_its_polytope(function):
    x = cp.Variable(2)
    points = 2 * normal(50, 2)
    expression = PointExpression(lambda point: function(x, point), "margin", points)
    x.value = np.array([0.5, 1.5])
    expected = np.array([function(x, point).value for point in points]) - 0.1
    margins = expression.polytope(dr.Samples.even(points), 0.1).margin(points)
    np.testing.assert_allclose(np.maximum(margins, -1), np.maximum(expected, -1), atol=1e-12)


def test_a_curved_margin_is_proven_where_the_set_allows():
    points = normal(120, 2)
    size = cp.Variable()
    chance = dr.ChanceConstraint(lambda point: cp.sum_squares(point) - size, risk=0.2)
    result = dr.minimize_worst_case(size, points, dr.KLBall(0.001), support=[], constraints=[chance])
    assert stats.chi2.sf(size.value, 2) <= result.risk[0] <= 0.2
    result = dr.minimize_worst_case(size, points, dr.WassersteinBall(0.01), support=[], constraints=[chance])
    assert not result.proven
    assert "largest of some affine functions" in result.note
