"""The finite-sample guarantee, by counted coverage."""

import numpy as np
import pytest
from scipy import stats

import drmpc as dr
from benchmarks.risk import risk_coverage
from benchmarks.risk.moment_programs import normal_quantiles


@pytest.mark.parametrize("name", ["normal", "two-valued"])
def test_the_certificate_covers_the_true_worst_case(name):
    covered, bound, truth = risk_coverage.coverage(
        risk_coverage.SOURCES[name], 1000, 400, np.random.default_rng(0)
    )
    assert covered >= 0.95
    assert bound < truth + 0.035


@pytest.mark.parametrize(("count", "target"), [(100, 0.108), (365, 0.050), (2000, 0.030), (10_000, 0.025)])
def test_it_is_tighter_than_a_chernoff_bound_on_the_same_split(count, target):
    ball = dr.MMDBall(0.01, dr.GaussianKernel(0.675))
    assert (
        0.023
        < np.median(risk_coverage.bounds(stats.norm(-3.5), count, 101, ball, np.random.default_rng(0))[0])
        <= target
    )


@pytest.mark.parametrize(
    "ambiguity",
    [
        dr.MMDBall(1e-3, dr.GaussianKernel(0.7)),
        dr.WassersteinBall(0.01),
        dr.KLBall(0.01),
        dr.TotalVariationBall(0.01),
    ],
    ids=repr,
)
def test_a_low_confidence_is_kept_too(ambiguity):
    """At 60% a bound that is slightly wrong would show; at 95% its slack would hide that."""
    truth = dr.worst_case_probability(normal_quantiles(20_000) - 1.5, ambiguity).lower
    margins = np.random.default_rng(0).normal(-1.5, 1, (400, 500))
    assert (
        0.6
        <= np.mean(dr.certify({"a": margins}, ambiguity, max_risk=0.5, confidence=0.6).risk["a"] >= truth)
        < 1
    )


@pytest.mark.parametrize("ambiguity", [dr.MMDBall(0.01, dr.GaussianKernel(0.7)), dr.KLBall(0.01)], ids=repr)
def test_the_quantile_covers_the_true_one(ambiguity):
    truth = dr.worst_case_quantile(normal_quantiles(5000), ambiguity, risk=0.2).lower
    rng = np.random.default_rng(0)
    found = [
        dr.worst_case_quantile(rng.normal(size=500), ambiguity, risk=0.2, confidence=0.8).upper
        for _ in range(15)
    ]
    assert np.mean(np.array(found) >= truth) >= 0.7
    assert np.median(found) < truth + 0.3


def test_radius_zero_is_clopper_pearson():
    margins = normal_quantiles(200) - 2
    exact = stats.binomtest(int(np.sum(margins > 0)), 200, alternative="less").proportion_ci(0.95).high
    assert dr.worst_case_probability(margins, dr.MMDBall(0), confidence=0.95).upper == pytest.approx(exact)
    assert dr.certify({"a": margins}, dr.MMDBall(0), max_risk=0.1).risk["a"][0] == pytest.approx(exact)
    assert dr.clopper_pearson_bound(int(np.sum(margins > 0)), 200) == pytest.approx(exact)


def test_sorted_input_does_not_bias_the_split():
    margins = np.random.default_rng(0).normal(-2.5, 1, (3000, 60))
    plain, rising = (
        dr.certify({"a": m}, dr.MMDBall(0.01), max_risk=0.1).risk["a"]
        for m in (margins, np.sort(margins, axis=0))
    )
    assert np.mean(rising) == pytest.approx(np.mean(plain), abs=0.004)


def test_points_in_the_plane_and_other_kernels():
    rng = np.random.default_rng(0)
    ball = dr.MMDBall(0.01, dr.GaussianKernel(1.2))
    safe = dr.Box(-3, 3)
    truth = dr.worst_case_probability(rng.normal(size=(5000, 2)), ball, safe=safe).lower
    assert (
        truth
        < dr.worst_case_probability(rng.normal(size=(1500, 2)), ball, safe=safe, confidence=0.95).upper
        < truth + 0.04
    )
    worst = dr.worst_case_probability(
        normal_quantiles(1000) - 2.5, dr.MMDBall(0.01, dr.LaplaceKernel()), confidence=0.95
    )
    assert worst.lower < worst.upper < worst.lower + 0.03
