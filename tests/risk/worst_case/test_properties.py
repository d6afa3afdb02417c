import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import drmpc as dr
from benchmarks.risk.moment_programs import normal_quantiles

quick = settings(max_examples=25, derandomize=True, deadline=None, database=None)
margins = st.lists(st.integers(-500, 100).map(lambda v: v / 100), min_size=1, max_size=30).map(np.array)
radii = st.floats(1e-3, 1)
families = st.sampled_from([dr.MMDBall, dr.WassersteinBall, dr.KLBall, dr.TotalVariationBall])


@quick
@given(margins, families, radii, radii)
def test_risk_never_falls_as_the_radius_grows(values, family, one, other):
    small, large = (dr.worst_case_probability(values, family(radius)) for radius in sorted([one, other]))
    assert small.empirical <= small.lower <= small.upper <= 1
    assert small.lower <= large.upper + 1e-12


@quick
@given(margins, families, radii)
def test_the_proof_itself_covers_what_is_attained(values, family, radius):
    loss = dr.Violation.above(0.0, dr.Box())
    bracket = family(radius).solve(dr.Samples.even(values[:, None]), loss, dr.Box())
    points, weights = bracket.distribution
    assert bracket.upper >= max(weights @ loss(points), np.mean(values > 0)) - 1e-12


@quick
@given(margins, radii, st.sampled_from([1e-9, 1e9]))
def test_units_do_not_matter(values, radius, unit):
    plain, scaled = (dr.worst_case_probability(v, dr.MMDBall(radius)) for v in (values, unit * values))
    assert scaled.upper == pytest.approx(plain.upper, abs=1e-3)
    plain, scaled = (
        dr.certify({"a": np.tile(v, 3)}, dr.MMDBall(radius), max_risk=0.1) for v in (values, unit * values)
    )
    assert scaled.risk["a"] == pytest.approx(plain.risk["a"], abs=5e-3)


@quick
@given(margins, families, radii)
def test_weight_two_equals_a_duplicate(values, family, radius):
    weighted = dr.worst_case_probability(
        values, family(radius), weights=np.append(2, np.ones(len(values) - 1))
    )
    assert weighted.upper == pytest.approx(
        dr.worst_case_probability(np.append(values[0], values), family(radius)).upper, abs=1e-3
    )


@quick
@given(margins, st.floats(2e-3, 1))
def test_the_fast_certificate_is_never_under_an_attained_risk(values, radius):
    worst = dr.worst_case_probability(values, dr.MMDBall(radius))
    risk = dr.certify({"a": values}, dr.MMDBall(radius), max_risk=0.1, confidence=None).risk["a"][0]
    assert worst.lower <= risk <= worst.upper + 0.02


@pytest.mark.parametrize("value", [-1e9, -1.0, -1e-9, 0.0])
def test_safe_margins_without_spread_have_only_the_risk_of_outliers(value):
    worst = dr.worst_case_probability(np.full(50, value), dr.MMDBall(0.01))
    assert (worst.empirical, worst.lower, worst.upper) == pytest.approx((0, 0.01, 0.01), abs=1e-5)


def test_unsafe_margins_without_spread_are_certain():
    assert dr.worst_case_probability(np.full(50, 1e-9), dr.MMDBall(0.01)).lower == 1


def test_a_support_that_ends_at_the_limit_leaves_no_risk():
    values = normal_quantiles(100) - 3
    support = dr.Box(upper=0)
    for family in (dr.MMDBall, dr.WassersteinBall, dr.KLBall, dr.TotalVariationBall):
        assert dr.worst_case_probability(values, family(0.1), support=support).upper == 0
        assert dr.certify({"a": values}, family(0.1), max_risk=0.01, support=support).joint == 0


def test_far_apart_modes_and_huge_outliers():
    rng = np.random.default_rng(0)
    modes = np.append(rng.normal(-3, 1, 900), rng.normal(-1000, 1, 100))
    assert dr.certify({"a": modes}, dr.MMDBall(0.01), max_risk=0.05).holds
    worst = dr.worst_case_probability(np.append(modes, 1e200), dr.MMDBall(0.01))
    assert worst.gap < 0.003
