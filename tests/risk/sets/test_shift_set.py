"""`ShiftSet` where the samples themselves are the draw, against closed forms and searches over the shifts."""

import copy
import itertools

import cvxpy as cp
import numpy as np
import pandas as pd
import pytest
from scipy import stats

import drmpc as dr

SHIFTS = dr.ShiftSet(mean=0.3, spread=1.2, outliers=0.002)
ORDER = cp.Variable()
NORMAL = stats.norm.ppf((np.arange(2000) + 0.5) / 2000)


def shifted(points, spread, drift):
    return points.mean(axis=0) + spread * (points - points.mean(axis=0)) + drift * points.std(axis=0)


def test_the_probability_and_the_quantile_of_a_normal_margin_are_in_closed_form():
    worst = dr.worst_case_probability(NORMAL - 2, SHIFTS)
    assert worst.upper == pytest.approx(stats.norm.sf(1.7 / 1.2) + 0.002, abs=5e-4)
    assert worst.lower == pytest.approx(worst.upper)
    quantile = dr.worst_case_quantile(NORMAL, SHIFTS, risk=0.05)
    assert quantile.upper == pytest.approx(0.3 + 1.2 * stats.norm.isf(0.048), abs=0.01)
    certificate = dr.certify({"wall": NORMAL - 2}, SHIFTS, max_risk=0.1, confidence=None)
    assert certificate.risk["wall"][0] == pytest.approx(worst.upper)
    assert "on each margin as a whole" in certificate.covers


def test_a_narrower_spread_is_covered():
    assert dr.worst_case_probability(NORMAL - 0.2, dr.ShiftSet(mean=0.3)).lower == pytest.approx(1)


def test_the_cvar_is_in_closed_form_and_infinite_with_unbounded_outliers():
    worst = dr.worst_case_cvar(NORMAL, dr.ShiftSet(0.3, 1.2), risk=0.1)
    assert worst.upper == pytest.approx(0.3 + 1.2 * stats.norm.pdf(stats.norm.isf(0.1)) / 0.1, abs=0.01)
    assert dr.worst_case_cvar(NORMAL, SHIFTS, risk=0.1).upper == np.inf


def test_one_spread_serves_all_points_of_an_expectation():
    worst = dr.worst_case_expectation(NORMAL, SHIFTS, loss=lambda x: x[:, 0], support=dr.Box(-50, 50))
    assert worst.upper == pytest.approx(0.3 + 0.002 * 50, abs=0.02)
    assert worst.upper >= 0.998 * 0.3 + 0.002 * 50
    assert worst.tight


@pytest.mark.parametrize(
    "safe",
    [dr.Polytope([[1.0, -1.0]], [2.0]), dr.Ellipsoid([0, 0], 9 * np.eye(2)), lambda x: x[:, 0] * x[:, 1] - 3],
)
def test_no_shift_of_correlated_points_passes_the_bound(safe):
    points = np.random.default_rng(0).multivariate_normal([0, 0], [[1, 0.9], [0.9, 1]], 500)
    margin = safe.margin if isinstance(safe, dr.Polytope | dr.Ellipsoid) else safe
    corners = itertools.product(
        itertools.product([0, 1.2], repeat=2), itertools.product([-0.3, 0.3], repeat=2)
    )
    found = max(np.mean(margin(shifted(points, *np.array(corner))) > 0) for corner in corners)
    assert found <= dr.worst_case_probability(points, dr.ShiftSet(0.3, 1.2), safe=safe).upper <= 1.5 * found


def test_a_bound_with_confidence_covers_the_shifted_source():
    margins = np.random.default_rng(1).uniform(-1.3, 0.0, (150, 300)) - 0.1  # 300 independent data sets
    truth = stats.uniform(-0.75 - 0.78 + 0.3 * 1.3 / 12**0.5, 1.56).sf(0) + 0.002
    risks = dr.certify({"wall": margins}, SHIFTS, max_risk=0.5, confidence=0.9).risk["wall"]
    assert np.mean(risks < truth) <= 0.15
    assert np.median(risks) < truth + 0.07


def test_a_ball_lies_around_every_shifted_distribution():
    ball = dr.MMDBall(0.01, dr.GaussianKernel(1.0))
    margins = NORMAL[::4] - 3.2
    upper = dr.worst_case_probability(margins, dr.ShiftSet(0.3, 1.2, ball=ball)).upper
    attained = [
        dr.worst_case_probability(shifted(margins, spread, drift), ball).lower
        for spread, drift in itertools.product([0.1, 1.2], [-0.3, 0.3])
    ]
    assert max(attained) <= upper <= 1.35 * max(attained)
    both = dr.ShiftSet(0.3, 1.2, 0.01, ball)
    assert dr.certify({"wall": margins}, both, max_risk=0.1, confidence=None).risk["wall"][0] >= upper + 0.01
    assert dr.worst_case_probability(margins, both, confidence=0.95).upper >= upper + 0.01


def test_a_ball_around_a_margin_that_never_varies_adds_about_its_radius():
    certificate = dr.certify(
        {"wall": np.full(300, -1.0)}, dr.ShiftSet(0.3, ball=dr.MMDBall(0.01)), max_risk=0.05, confidence=None
    )
    assert 0.01 / 2**0.5 <= certificate.risk["wall"][0] < 0.015


def test_covering_reads_frames_by_their_labels():
    frame = pd.DataFrame({"a": NORMAL, "b": 10 + NORMAL})
    assert dr.ShiftSet.covering(frame, frame[["b", "a"]]).mean == {"a": 0, "b": 0}


def test_covering_finds_a_drift_and_a_spread_by_name():
    before = {"a": NORMAL, "b": np.column_stack([NORMAL, 5 + 2 * NORMAL])}
    after = {"a": 0.5 * NORMAL - 0.4, "b": np.column_stack([1.3 * NORMAL, 5.2 + 2 * NORMAL])}
    found = dr.ShiftSet.covering(before, after, outliers=0)
    assert (found.mean["a"], found.spread["a"]) == pytest.approx((0.4, 1), abs=0.011)
    assert found.mean["b"] == pytest.approx((0, 0.1), abs=0.011)
    assert found.spread["b"] == pytest.approx((1.3, 1), abs=0.011)


def test_covering_holds_a_change_of_shape_that_the_moments_miss():
    skewed = stats.expon.ppf(stats.norm.cdf(NORMAL)) - 1  # The same mean and spread
    found = dr.ShiftSet.covering(NORMAL, skewed)
    for limit in (1.0, 2.0, 3.0, 4.0):
        assert dr.worst_case_probability(NORMAL - limit, found).upper >= np.mean(skewed > limit)


def test_covering_with_confidence_holds_the_later_source():
    rng = np.random.default_rng(2)
    edges = stats.norm.ppf([0.025, 0.975])
    for _ in range(20):
        before = rng.normal(size=1500)
        found = dr.ShiftSet.covering(before, rng.normal(0.3, 1.2, 1500), outliers=0.05, confidence=0.95)
        spreads = np.linspace(0, found.spread, 500)[:, None]
        gaps = 0.3 + 1.2 * edges - before.mean() - spreads * (edges - before.mean())
        assert np.abs(gaps).max(axis=1).min() <= found.mean * before.std()
        assert found.mean < 1.2


def test_it_is_a_frozen_value_that_explains_itself():
    named = dr.ShiftSet({"w": np.array([0.1, 0.2])}, {"v": 2})
    assert {copy.deepcopy(named)} == {dr.ShiftSet({"w": [0.1, 0.2]}, {"v": 2.0})}
    with pytest.raises(AttributeError):
        named.mean = 1
    assert "(w: 0.1 0.2, others: 0) standard deviations" in str(dr.explain_radius(named))
    meaning = dr.explain_radius(SHIFTS)
    assert (meaning.mean_shift, meaning.spread_growth, meaning.outlier_share) == pytest.approx(
        (0.3, 0.2, 0.002)
    )


def test_the_monitor_allows_the_set_and_sees_what_lies_beyond():
    rng = np.random.default_rng(3)
    monitor = dr.ShiftMonitor(rng.normal(size=3000), SHIFTS)
    assert not monitor.observe(np.concatenate([rng.normal(0.3, 1.2, 2000), rng.normal(-0.3, 0.2, 1000)]))
    assert monitor.observe(rng.normal(1.2, 1.2, 500))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: dr.ShiftSet(mean=-0.1), "either sign"),
        (lambda: dr.ShiftSet(spread={"w": 0.8}), "for 'w', spread.*at least 1"),
        (lambda: dr.ShiftSet(outliers=2), "write 1% as 0.01"),
        (lambda: dr.ShiftSet(outliers={"w": 0.1}), "outliers must be a number"),
        (lambda: dr.ShiftSet(ball=dr.KLBall(0.01)), "MMDBall with a Gaussian kernel"),
        (lambda: dr.worst_case_probability(NORMAL, dr.ShiftSet({"w": 0.1})), "samples have no names"),
        (lambda: dr.worst_case_probability(NORMAL, SHIFTS, support=[5.0]), "needs a dr.Box"),
        (
            lambda: dr.worst_case_cvar(NORMAL, dr.ShiftSet(ball=dr.MMDBall(0.01)), risk=0.1),
            "leave the ball out",
        ),
        (
            lambda: dr.minimize_worst_case(
                lambda d: cp.abs(ORDER - d[0]), NORMAL[::50], SHIFTS, support=dr.Box(-9, 9)
            ),
            "no convex program",
        ),
        (lambda: dr.covering_radius(NORMAL, NORMAL, SHIFTS), "ShiftSet.covering"),
        (lambda: dr.ShiftSet.covering({"a": NORMAL}, {"b": NORMAL}), "same names"),
        (lambda: dr.ShiftSet.covering(np.ones(9), NORMAL), "does not vary"),
        (lambda: dr.ShiftSet.covering(NORMAL[::9], NORMAL, confidence=0.95), "share above 0.07"),
    ],
)
def test_what_cannot_be_proven_is_refused_by_name(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call()


@pytest.mark.parametrize(("violation", "farthest"), [(1e-17, -1.0), (0.5, -1e30)])
def test_rounding_loses_no_violation_where_nothing_moves(violation, farthest):
    margins = np.repeat([violation, -1.0, farthest], [20, 70, 10])
    margins = np.random.default_rng(0).permutation(margins * np.linspace(1, 2, 100))
    certificate = dr.certify({"a": margins}, dr.ShiftSet(outliers=0.01), max_risk=0.5, confidence=None)
    assert certificate.risk["a"][0] == pytest.approx(0.21)
