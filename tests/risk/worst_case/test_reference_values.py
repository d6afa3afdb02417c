"""Published and closed-form values of the kernel moment problem."""

import numpy as np
import pytest

import drmpc as dr
from benchmarks.risk.moment_programs import distance, gaussian, normal_quantiles

MARGINS = normal_quantiles(100) - 2.5
RADII = (0.01, 0.05, 0.1)
PLANE = np.stack(np.meshgrid(normal_quantiles(10), normal_quantiles(10)), axis=-1).reshape(-1, 2)


def ball(radius, bandwidth=0.7):
    return dr.MMDBall(radius, dr.GaussianKernel(bandwidth))


@pytest.mark.parametrize(
    ("support", "values"),
    [(MARGINS, (0.03045, 0.07588, 0.12519)), (np.linspace(-2.5, 2.5, 100), (0.03435, 0.08999, 0.15267))],
)
def test_finite_supports(support, values):
    for radius, value in zip(RADII, values, strict=True):
        worst = dr.worst_case_probability(MARGINS, ball(radius), support=support)
        assert (worst.lower, worst.upper) == pytest.approx((value, value), abs=6e-6)


@pytest.mark.parametrize(
    ("support", "values"),
    [(dr.Box(-7.5, 2.5), (0.03564, 0.09153, 0.15441)), (None, (0.04001, 0.11681, 0.20443))],
)
def test_continuous_supports_are_bracketed(support, values):
    for radius, value in zip(RADII, values, strict=True):
        worst = dr.worst_case_probability(MARGINS, ball(radius), support=support)
        assert value - 0.001 <= worst.lower <= value + 5e-6  # The values are rounded.
        assert value - 5e-6 <= worst.upper <= value + 0.001
        assert worst.weights @ (worst.points > 0) == pytest.approx(worst.lower)
        assert distance(lambda a, b: gaussian(a, b, 0.7), worst.points, worst.weights, MARGINS) <= radius
        certificate = dr.certify(
            {"a": MARGINS}, ball(radius), max_risk=0.05, confidence=None, support=support
        )
        assert value <= certificate.risk["a"][0] <= value + 0.001


@pytest.mark.parametrize(("radius", "value"), [(0.01, 0.0422), (0.05, 0.1277)])
def test_the_plane(radius, value):
    grid = np.stack(np.meshgrid(*[np.arange(-4, 4.01, 0.25)] * 2), axis=-1).reshape(-1, 2)
    on_grid = dr.worst_case_probability(
        PLANE, ball(radius, 1.2), safe=dr.Box(upper=[2.499, np.inf]), support=grid
    )
    assert on_grid.upper == pytest.approx(value, abs=6e-5)
    worst = dr.worst_case_probability(
        PLANE, ball(radius, 1.2), safe=dr.Box(upper=[2.5, np.inf]), support=dr.Box(-4, 4)
    )
    assert value <= worst.upper <= worst.lower + 0.002
    few = np.random.default_rng(0).uniform(-4, 4, (100, 2))
    assert (
        dr.worst_case_probability(
            PLANE, ball(radius, 1.2), safe=dr.Box(upper=[2.5, np.inf]), support=few
        ).upper
        < 0.95 * value
    )


@pytest.mark.parametrize("radius", [1e-4, 0.01, 0.5, 2.0])
@pytest.mark.parametrize("point", [0.01, 1.0, 30.0])
def test_one_safe_sample_and_one_unsafe_point(radius, point):
    exact = min(1, radius / np.sqrt(2 - 2 * gaussian([-0.2], [point], 0.7).item()))
    worst = dr.worst_case_probability([-0.2], ball(radius), support=[point])
    assert (worst.lower, worst.upper) == pytest.approx((exact, exact), rel=1e-4)


@pytest.mark.parametrize("ambiguity", [dr.MomentSet(2), dr.MMDBall(0, dr.PolynomialKernel(2))])
def test_two_moments_give_cantelli(ambiguity):
    exact = 1 / (1 + (MARGINS.mean() / MARGINS.std()) ** 2)
    worst = dr.worst_case_probability(MARGINS, ambiguity)
    assert exact - 1e-6 <= worst.lower <= exact + 1e-7
    assert exact - 1e-12 <= worst.upper <= exact + 1e-4
    assert (worst.weights @ worst.points, worst.weights @ worst.points**2) == pytest.approx(
        (MARGINS.mean(), np.mean(MARGINS**2))
    )
    assert dr.cantelli_bound(MARGINS) == pytest.approx(exact)


def test_radius_zero_is_the_observed_frequency():
    worst = dr.worst_case_probability(MARGINS + 1, dr.MMDBall(0))
    assert worst.upper == worst.lower == worst.empirical == pytest.approx(np.mean(MARGINS + 1 > 0))


@pytest.mark.parametrize(
    ("count", "grid", "radii", "values", "digits"),
    [
        (100, np.linspace(0, 5, 100), [0.1, 0.2, 0.5], [0.079, 0.142, 0.314], 1e-3),
        (10, np.linspace(2.6, 3.5, 10), [0.01, 0.1], [0.0073, 0.0733], 1e-4),
    ],
)
def test_the_figures_of_the_paper_with_a_sum_of_kernels(count, grid, radii, values, digits):
    draws = np.random.RandomState(0).randn(100)[:count]
    both = np.append(draws, grid)
    width = np.median(np.abs(both[:, None] - both)) / np.sqrt(2)
    kernel = sum(dr.GaussianKernel(scale * width) for scale in (0.25, 0.5, 1, 2, 4))
    curve = dr.risk_curve(draws, dr.MMDBall(0, kernel), radii, safe=dr.Box(upper=2.5), support=grid)
    assert curve.upper == pytest.approx(values, abs=digits)


def test_the_floor_is_the_radius_over_the_norm_of_the_embedding():
    far = normal_quantiles(1000) - 100
    worst = dr.worst_case_probability(far, dr.MMDBall(0.01))
    assert worst.lower > 0.01 / np.sqrt(gaussian(far, far, worst.ambiguity.kernel.bandwidth).mean())
    assert worst.upper == pytest.approx(0.021, abs=1e-3)
