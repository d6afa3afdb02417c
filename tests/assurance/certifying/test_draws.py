"""Sets on each draw, against the closed forms of a random walk."""

import numpy as np
import pytest
from scipy import optimize, special, stats

import drmpc as dr
from tests.assurance.plants import NOISE, SPREAD, certified, problem

STEPS = np.arange(1, 9)
MPC = dr.ScenarioMPC(problem(8))
TWO_STAGES = dr.Model.discrete(
    lambda v: {"x": v.x + v.s + v.a, "s": v.u + v.b + v.c},
    states=["x", "s"],
    inputs=["u"],
    parameters={"a": 0.0, "b": 0.0, "c": 0.0},
)


def standard_gaps(plan):
    return (1 - np.cumsum(plan.inputs[:, 0])) / (SPREAD * np.sqrt(STEPS))


def fixed_plan(gap):
    return MPC.plan([0.0], backoff={"wall": gap * SPREAD * np.sqrt(STEPS)})


def worst_in_kl(probability, radius):
    def excess(q):
        return special.rel_entr(q, probability) + special.rel_entr(1 - q, 1 - probability) - radius

    return optimize.brentq(excess, probability, 1 - 1e-12)


def test_a_kl_ball_covers_a_drift_of_every_draw():
    plan = certified(MPC, ambiguity=dr.KLBall(0.005), max_risk=0.1).plan([0.0])
    true = stats.norm.sf(standard_gaps(plan) - 0.1 * np.sqrt(STEPS))
    assert (plan.verdict, plan.certificate.space) == ("met", "draws")
    assert (true <= plan.certificate.risk["wall"]).all()
    assert "a drift of 0.1 standard deviations" in plan.certificate.covers


def test_a_kl_ball_grows_with_the_draws_and_no_more():
    certificate = certified(MPC, ambiguity=dr.KLBall(0.01), confidence=None).certify(fixed_plan(1.5))
    expected = [
        worst_in_kl(share, 0.01 * step) for step, share in enumerate(certificate.empirical["wall"], 1)
    ]
    np.testing.assert_allclose(certificate.risk["wall"], expected, rtol=1e-8)
    any_violation = (certificate.entries.values > 0).any(axis=0).mean()
    assert certificate.joint == pytest.approx(worst_in_kl(any_violation, 0.08))


def test_a_total_variation_ball_covers_outliers_among_the_draws():
    plan = fixed_plan(6.0)
    certificate = certified(MPC, ambiguity=dr.TotalVariationBall(0.007)).certify(plan)
    true = 1 - 0.993**STEPS * stats.norm.cdf(standard_gaps(plan))
    np.testing.assert_allclose(certificate.risk["wall"], true, atol=8e-4)
    assert (certificate.risk["wall"] >= true).all()
    assert certificate.exceeded["wall"].tolist() == [8]
    assert 'scope="first_step"' in certificate.floor_advice
    assert "met at steps 1 to 7" in certificate.floor_advice


def test_tightening_meets_the_early_steps_when_the_late_ones_are_under_the_floor():
    plan = certified(MPC, ambiguity=dr.TotalVariationBall(0.01)).plan([0.0])
    assert plan.verdict == "floor"
    assert (plan.certificate.risk["wall"][:4] <= 0.05).all()


def test_a_ball_on_the_margin_says_how_little_that_is_for_each_draw():
    certificate = certified(
        MPC, ambiguity=dr.TotalVariationBall(0.008), space="margin", samples=5000
    ).certify(fixed_plan(6.0))
    assert np.ptp(certificate.risk["wall"]) == 0
    assert "at step 8 holds 8 draws" in certificate.covers
    assert "outliers in 0.1% of the draws" in certificate.covers
    assert "drift of 0.007 standard deviations" in certificate.covers  # 2 Φ⁻¹(0.504) / √8


@pytest.mark.parametrize(
    ("sources", "counts", "in_all"),
    [
        ({"per_step": {"a": stats.norm()}}, [1, 2, 3], 3),
        ({"per_step": {"b": stats.norm()}}, [0, 1, 2], 2),
        ({"per_step": {"a": stats.norm(), "b": stats.norm()}}, [1, 3, 5], 5),
        ({"constant": {"c": stats.norm()}, "initial_state": {"x": stats.norm()}}, [1, 2, 2], 2),
        ({"per_step": {"b": np.random.default_rng(0).normal(size=(200, 3))}}, [0, 1, 1], 1),
    ],
)
def test_the_draws_that_reach_a_margin_are_counted(sources, counts, in_all):
    plant = dr.ControlProblem(TWO_STAGES, 3, state_bounds={"x": (None, 50)})
    safe = certified(dr.ScenarioMPC(plant), dr.Uncertainty(**sources), ambiguity=dr.KLBall(0.01), samples=100)
    certificate = safe.certify(dr.Plan.create(plant, [0, 0], np.zeros(3)))
    assert certificate.draws["x_upper"].tolist() == counts
    assert certificate.entries.draws.in_all == in_all


def test_feedback_carries_a_draw_to_rows_that_it_would_not_reach():
    plant = dr.ControlProblem(TWO_STAGES, 3, state_bounds={"s": (None, 50)})
    noise = dr.Uncertainty(per_step={"a": stats.norm()})
    policy = dr.from_policy(lambda x: -0.1 * x[:1], plant, batched=True)
    ask = {"uncertainty": noise, "tighten": False, "samples": 100}
    assert certified(policy, **ask).plan([0, 0]).certificate.draws["s_upper"].tolist() == [0, 1, 2]
    assert (
        certified(dr.ScenarioMPC(plant), **ask).plan([0, 0]).certificate.draws["s_upper"].tolist() == [0] * 3
    )


def test_a_set_that_does_not_compose_cannot_sit_on_the_draws():
    with pytest.raises(ValueError, match="KLBall for drift"):
        certified(MPC, NOISE, space="draws")


def test_the_floor_advises_no_more_samples_than_are_accepted():
    long = dr.ScenarioMPC(problem(200))
    safe = certified(long, ambiguity=dr.KLBall(0.0), max_risk=1e-5, samples=1000, tighten=False)
    advice = safe.plan([-20.0], backoff={"wall": 20}).certificate.floor_advice
    assert "under the floor" in advice
    assert "samples in place of" not in advice
