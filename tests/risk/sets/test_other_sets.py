"""Wasserstein, KL, total-variation and moment sets against their literal programs and closed forms."""

import cvxpy as cp
import numpy as np
import pytest
from scipy import stats
from scipy.spatial.distance import cdist

import drmpc as dr
from benchmarks.risk.moment_programs import normal_quantiles

MARGINS = normal_quantiles(25) - 1.5
GRID = np.linspace(-5, 3, 81) + 1e-9
POINTS = np.concatenate([MARGINS, GRID])
CENTRE = np.append(np.full(25, 0.04), np.zeros(len(GRID)))
SETS = [
    dr.WassersteinBall(0.1),
    dr.WassersteinBall(0.2, order=2),
    dr.KLBall(0.05),
    dr.TotalVariationBall(0.07),
    dr.MomentSet(2),
    dr.MomentSet(3),
    dr.MMDBall(0.3, dr.PolynomialKernel(2)),
]


def constraints(ambiguity, weights):
    match ambiguity:
        case dr.WassersteinBall(radius=radius, order=order):
            flow = cp.Variable((25, len(POINTS)), nonneg=True)
            costs = np.abs(MARGINS[:, None] - POINTS) ** order
            return [
                flow.sum(axis=1) == 0.04,
                flow.sum(axis=0) == weights,
                cp.sum(cp.multiply(flow, costs)) <= radius**order,
            ]
        case dr.KLBall(radius=radius):
            return [cp.sum(cp.rel_entr(weights[:25], 0.04)) <= radius, weights[25:] == 0]
        case dr.TotalVariationBall(radius=radius):
            return [cp.norm1(weights - CENTRE) <= 2 * radius]
        case dr.MomentSet(order=order):
            return [POINTS**power @ (weights - CENTRE) == 0 for power in range(1, order + 1)]
    return [cp.norm(np.stack([np.sqrt(2) * POINTS, POINTS**2]) @ (weights - CENTRE)) <= ambiguity.radius]


def literal(ambiguity, losses, risk=None):
    """The largest mean; with `risk`, the largest mean of a part of that size."""
    weights = cp.Variable(len(POINTS), nonneg=True)
    part = cp.Variable(len(POINTS), nonneg=True)
    rest = [cp.sum(weights) == 1, part <= weights / (risk or 1), cp.sum(part) == 1]
    return cp.Problem(cp.Maximize(losses @ part), constraints(ambiguity, weights) + rest).solve(
        solver=cp.CLARABEL
    )


@pytest.mark.parametrize("ambiguity", SETS, ids=repr)
def test_finite_supports_match_the_literal_program(ambiguity):
    for worst, exact in [
        (dr.worst_case_probability(MARGINS, ambiguity, support=GRID), literal(ambiguity, 1.0 * (POINTS > 0))),
        (
            dr.worst_case_expectation(MARGINS, ambiguity, support=GRID, loss=lambda x: np.cos(2 * x[:, 0])),
            literal(ambiguity, np.cos(2 * POINTS)),
        ),
        (dr.worst_case_cvar(MARGINS, ambiguity, support=GRID, risk=0.2), literal(ambiguity, POINTS, 0.2)),
    ]:
        assert (worst.lower, worst.upper) == pytest.approx((exact, exact), abs=2e-5)


@pytest.mark.parametrize("ambiguity", SETS, ids=repr)
def test_an_interval_is_a_little_worse_than_a_grid_on_it(ambiguity):
    support = dr.Box(-5, 3 + 1e-9)
    for worst, exact in [
        (
            dr.worst_case_probability(MARGINS, ambiguity, support=support),
            literal(ambiguity, 1.0 * (POINTS > 0)),
        ),
        (
            dr.worst_case_expectation(
                MARGINS, ambiguity, support=support, loss=lambda x: np.cos(2 * x[:, 0])
            ),
            literal(ambiguity, np.cos(2 * POINTS)),
        ),
        (dr.worst_case_cvar(MARGINS, ambiguity, support=support, risk=0.2), literal(ambiguity, POINTS, 0.2)),
    ]:
        assert exact - 1e-6 <= worst.upper <= exact + 0.01
        assert worst.gap < 0.005


@pytest.mark.parametrize(
    "ambiguity", [*SETS, dr.MMDBall(0.02), dr.MMDBall(0.02, dr.MaternKernel())], ids=repr
)
def test_the_quantile_is_the_back_off_that_just_meets_the_risk(ambiguity):
    level = dr.worst_case_quantile(MARGINS, ambiguity, risk=0.2)
    assert level.gap < 0.02
    assert dr.worst_case_probability(MARGINS, ambiguity, safe=dr.Box(upper=level.upper)).lower <= 0.2 + 1e-9
    assert level.weights @ (level.points >= level.lower) > 0.2
    certificate = dr.certify({"a": MARGINS}, ambiguity, max_risk=0.5, confidence=None)
    assert certificate.risk["a"][0] == pytest.approx(
        dr.worst_case_probability(MARGINS, ambiguity).upper, abs=1e-3
    )


def test_closed_forms_on_the_whole_line():
    tail = np.sort(MARGINS)[-5:].mean()
    assert dr.worst_case_cvar(MARGINS, dr.WassersteinBall(0.1), risk=0.2).upper == pytest.approx(
        tail + 0.1 / 0.2
    )
    assert dr.worst_case_cvar(MARGINS, dr.WassersteinBall(0.1, 2), risk=0.2).upper == pytest.approx(
        tail + 0.1 / 0.2**0.5
    )
    assert dr.worst_case_cvar(MARGINS, dr.MomentSet(), risk=0.2).upper == pytest.approx(
        -1.5 + 2 * MARGINS.std()
    )
    linear = dr.worst_case_expectation(MARGINS, dr.WassersteinBall(0.1, 2), loss=lambda x: 3 * x[:, 0])
    assert (linear.lower, linear.upper) == pytest.approx((-4.2, -4.2))
    markov = dr.worst_case_probability(MARGINS, dr.MomentSet(1), support=dr.Box(-4, np.inf))
    assert markov.upper == pytest.approx(2.5 / 4, abs=1e-3)


@pytest.mark.parametrize(
    "safe",
    [dr.Box(-2, 2), dr.Polytope([[1, 2], [-1, 0.5]], [3, 2]), dr.Ellipsoid([0.3, 0], [[5, 1], [1, 3]])],
    ids=repr,
)
@pytest.mark.parametrize("support", [None, dr.Box([-2.6, -2.2], [2.6, 2.2])], ids=repr)
def test_wasserstein_in_the_plane_against_a_dense_grid(safe, support):
    samples = np.random.default_rng(0).uniform(-1.5, 1.5, (30, 2))
    grid = np.stack(np.meshgrid(np.linspace(-4, 4, 401), np.linspace(-4, 4, 401)), axis=-1).reshape(-1, 2)
    grid = grid if support is None else grid[support.contains(grid)]
    worst = dr.worst_case_probability(samples, dr.WassersteinBall(0.1), safe=safe, support=support)
    on_grid = dr.worst_case_probability(samples, dr.WassersteinBall(0.1), safe=safe, support=grid)
    assert on_grid.lower <= worst.upper <= on_grid.upper + 0.01
    assert stats.wasserstein_distance_nd(samples, worst.points, None, worst.weights) <= 0.1 + 1e-7


def test_two_moments_in_the_plane_give_cantelli_across_a_half_plane():
    samples = np.random.default_rng(0).normal(size=(50, 2))
    worst = dr.worst_case_probability(samples, dr.MomentSet(), safe=dr.Polytope([[1, 2]], [5]))
    assert worst.upper == pytest.approx(dr.cantelli_bound(samples @ [1, 2] - 5))
    assert worst.gap < 0.003


def test_a_relative_wasserstein_radius_counts_standard_deviations():
    relative = dr.worst_case_probability(1e6 * MARGINS, dr.WassersteinBall(0.1, relative=True))
    assert relative.upper == pytest.approx(
        dr.worst_case_probability(MARGINS, dr.WassersteinBall(0.1 * MARGINS.std())).upper
    )


def test_combinations_without_a_valid_bound_are_refused_by_name():
    with pytest.raises(ValueError, match=r"MomentSet.*confidence"):
        dr.certify({"a": MARGINS}, dr.MomentSet(), max_risk=0.1)
    with pytest.raises(ValueError, match=r"PolynomialKernel.*confidence"):
        dr.worst_case_probability(MARGINS, dr.MMDBall(0.1, dr.PolynomialKernel(2)), confidence=0.9)
    with pytest.raises(ValueError, match=r"WassersteinBall.*function"):
        dr.worst_case_probability(MARGINS, dr.WassersteinBall(0.1), safe=lambda x: x[:, 0])
    with pytest.raises(ValueError, match="kernel of your own"):
        dr.worst_case_probability(MARGINS, dr.MMDBall(0.1, lambda a, b: np.exp(-cdist(a, b))), confidence=0.9)


def test_moments_with_confidence_cover_the_sampling_error_of_the_joint_risk_too():
    margins = np.random.default_rng(0).uniform(-3, -1, (300, 2))
    options = {"max_risk": 0.5, "support": dr.Box(-3, 1)}
    plain, sure = (dr.certify({"a": margins}, dr.MomentSet(), confidence=c, **options) for c in (None, 0.95))
    assert plain.joint + 0.01 < sure.joint < 0.3
