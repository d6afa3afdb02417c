import numpy as np
import pytest
from scipy import integrate, stats

import drmpc as dr
from benchmarks.risk.moment_programs import normal_quantiles

RNG = np.random.default_rng(0)


def test_the_radii_of_the_literature_cover_the_source():
    kernel = dr.GaussianKernel(0.7)
    source = normal_quantiles(1000)
    draws = RNG.normal(size=(100, 200))
    errors = np.array([dr.mmd(draw, source, kernel) for draw in draws])
    assert dr.bootstrap_radius(draws[0], kernel) == pytest.approx(np.quantile(errors, 0.95), rel=0.2)
    assert (
        errors.max()
        < dr.concentration_radius(200)
        == pytest.approx((1 + np.sqrt(2 * np.log(20))) / np.sqrt(200))
    )


def test_a_covering_radius_bounds_the_risk_of_the_other_data():
    before = RNG.normal(-2.5, 1, 400)
    after = RNG.normal(-2, 1.4, 300)
    for family in (dr.MMDBall, dr.WassersteinBall):
        radius = dr.covering_radius(before, after, family(0))
        assert dr.worst_case_probability(before, family(radius)).upper >= np.mean(after > 0)
        assert radius < dr.covering_radius(before, after, family(0), confidence=0.9) < 2 * radius
    with pytest.raises(ValueError, match="KLBall"):
        dr.covering_radius(before, after, dr.KLBall(0))


@pytest.mark.parametrize(("first", "second"), [((40,), (25,)), ((20, 2), (20, 2)), ((20, 2), (13, 2))])
def test_wasserstein_distances_match_scipy(first, second):
    a = RNG.normal(size=first)
    b = RNG.normal(1, 2, size=second)
    exact = stats.wasserstein_distance_nd(a.reshape(len(a), -1), b.reshape(len(b), -1))
    assert dr.covering_radius(a, b, dr.WassersteinBall(0)) == pytest.approx(exact)


def test_what_a_radius_means():
    meaning = dr.explain_radius(dr.MMDBall(0.01))
    assert meaning.mean_shift == pytest.approx(0.024, abs=1e-3)
    assert meaning.outlier_share == pytest.approx(
        0.01 / np.sqrt(1 + 0.6745 / np.sqrt(2 + 0.6745**2)), rel=0.01
    )
    assert "standard deviations" in str(meaning)
    meaning = dr.explain_radius(dr.WassersteinBall(0.1, order=2), 2 * normal_quantiles(2000))
    assert (meaning.mean_shift, meaning.spread_growth, meaning.outlier_share) == pytest.approx(
        (0.05, 0.05, 0), rel=1e-3
    )

    densities = {
        dr.KLBall: lambda q, x: q.pdf(x) * (q.logpdf(x) - stats.norm.logpdf(x)),
        dr.TotalVariationBall: lambda q, x: abs(q.pdf(x) - stats.norm.pdf(x)) / 2,
    }
    line = np.linspace(-12, 12, 20_001)
    for family, density in densities.items():
        meaning = dr.explain_radius(family(0.05))
        for shifted in (stats.norm(meaning.mean_shift), stats.norm(0, 1 + meaning.spread_growth)):
            assert integrate.trapezoid(density(shifted, line), line) == pytest.approx(0.05, rel=1e-3)


def test_the_scenario_approach():
    assert stats.binom.cdf(9, 200, dr.scenario_prior_bound(200, 10, confidence=0.99)) == pytest.approx(0.01)
    assert dr.scenario_posterior_bound(100, 2, confidence=0.9) == pytest.approx(
        1 - (0.1 / (100 * 4950)) ** (1 / 98)
    )
    assert dr.scenario_prior_bound(5, 10) == dr.scenario_posterior_bound(5, 5) == 1


@pytest.mark.parametrize(("offset", "bandwidth"), [(0, 1.0), (6e5, 0.05), (0, 300.0), (0, 1e-3)])
def test_the_mmd_on_the_line_is_the_sum_over_all_pairs(offset, bandwidth):
    rng = np.random.default_rng(5)
    a = offset + rng.standard_t(3, 700)
    b = offset + rng.normal(0.2, 1, 300)
    points = np.append(a, b)
    signs = np.append(np.full(700, 1 / 700), np.full(300, -1 / 300))
    pairs = 3 * np.exp(-0.5 * ((points[:, None] - points) / bandwidth) ** 2)
    kernel = 3 * dr.GaussianKernel(bandwidth)
    assert dr.mmd(a, b, kernel) == pytest.approx(np.sqrt(signs @ pairs @ signs), rel=1e-7)
    assert dr.mmd(a, a, kernel) == 0
