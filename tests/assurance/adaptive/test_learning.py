"""What the back-off settles at, and how it comes through idle spells and outages."""

import pickle
from dataclasses import replace

import numpy as np
import pytest
from scipy import stats

import drmpc as dr
from tests.assurance.adaptive.loops import LIMITED, Clipped, normal, run

NEEDED = stats.norm.ppf(0.95)
ADAPTIVE = dr.AdaptiveMPC(Clipped())


@pytest.fixture(scope="module")
def settled():
    """A run that has learnt unit normal noise."""
    return run(ADAPTIVE, normal(600))


def go_on(earlier, disturbances, controller=ADAPTIVE, **options):
    return run(controller, disturbances, earlier.states[-1], earlier.plans[-2], **options)


def test_from_a_cold_start_it_finds_the_quantile(settled):
    assert settled.backoffs()[0] == 0
    assert settled.backoffs()[100:].mean() == pytest.approx(NEEDED, rel=0.1)
    assert (settled.states > 1).mean() == pytest.approx(0.05, abs=0.01)
    assert "x_upper" in repr(settled.plans[-1].account)


def test_a_rare_disturbance_gets_its_quantile_over_all_steps():
    rng = np.random.default_rng(0)
    result = run(ADAPTIVE, (rng.random(800) < 0.2) * rng.exponential(size=800))
    assert result.backoffs()[300:].mean() == pytest.approx(stats.expon.isf(0.05 / 0.2), rel=0.2)


@pytest.mark.parametrize("idle_noise", [1.0, 0.0], ids=["far from the limit", "at rest"])
def test_no_burst_follows_an_idle_spell(settled, idle_noise):
    idle = dr.AdaptiveMPC(Clipped(target=lambda step: -100.0 if step < 2600 else 50.0))
    result = go_on(settled, np.concatenate([idle_noise * normal(2000, 1), normal(100, 2)]), idle)
    assert result.backoffs()[2000] == pytest.approx(NEEDED, rel=0.2)
    assert (result.states[2000:] > 1).sum() <= stats.binom.ppf(0.95, 100, 0.05)


def test_a_limit_that_is_active_part_of_the_time_gets_to_use_its_allowed_rate():
    half = dr.AdaptiveMPC(Clipped(target=lambda step: 50.0 if step % 24 < 12 else -100.0))
    result = run(half, normal(1500))
    assert result.backoffs()[900:].mean() == pytest.approx(stats.norm.ppf(0.9), rel=0.12)
    assert 0.035 < (result.states[900:] > 1).mean() < 0.06


def test_a_cold_start_soon_learns_how_often_a_limit_is_active():
    quarter = dr.AdaptiveMPC(Clipped(target=lambda step: 50.0 if step % 4 == 0 else -100.0))
    result = run(quarter, normal(400))
    assert result.backoffs()[200:].mean() == pytest.approx(stats.norm.ppf(1 - 4 * 0.05), abs=0.25)


@pytest.mark.parametrize("first_visit", [0, 10])
def test_a_limit_that_is_reached_late_gets_the_plain_quantile(first_visit):
    late = dr.AdaptiveMPC(Clipped(target=lambda step: -100.0 if first_visit <= step < 200 else 50.0))
    assert run(late, normal(201)).backoffs()[200] == pytest.approx(NEEDED, rel=0.2)


OUTAGES = {
    "the input sticks, and is reported": (normal(60, 1), {"applied": lambda plan: [30.0]}),
    "a hundred times the noise": (100 * normal(60, 1), {}),
    "a step": (50 + normal(60, 1), {}),
    "one glitch": ([1e9], {}),
}


@pytest.mark.parametrize("name", OUTAGES)
def test_it_is_back_to_normal_within_200_steps_of_an_outage(settled, name):
    disturbances, options = OUTAGES[name]
    after = go_on(go_on(settled, disturbances, **options), normal(200, 2))
    assert after.backoffs()[-1] == pytest.approx(NEEDED, rel=0.2)
    assert (after.states > 1).sum() <= stats.binom.ppf(0.95, 200, 0.05)


def test_another_input_is_judged_by_its_own_prediction(settled):
    before = settled.plans[-1].account["x_upper"]
    stuck = go_on(settled, normal(50, 1), applied=lambda plan: [30.0]).plans[-1].account["x_upper"]
    assert stuck.unkept_violations - before.unkept_violations == 50
    assert stuck.errors.recent[-50:] == pytest.approx(normal(50, 1))
    safer = go_on(settled, normal(50, 1), applied=lambda plan: plan.u - 1).plans[-1].account["x_upper"]
    assert safer.unkept == before.unkept


def test_a_gap_is_not_judged_and_keeps_what_was_learnt(settled):
    last = settled.plans[-1]
    before = last.account["x_upper"]
    for previous in (
        ADAPTIVE.skip(last, 10),
        ADAPTIVE.skip(ADAPTIVE.skip(last, 4), 6),
        replace(last, step=610),
    ):
        plan = ADAPTIVE.plan([1e6], previous=previous)
        after = plan.account["x_upper"]
        assert (plan.step, plan.account.skipped) == (611, 11)
        assert (after.steps, after.debt, after.backoff) == (before.steps, before.debt, before.backoff)
    assert ADAPTIVE.plan([0.0], previous=replace(last, account=None)).account["x_upper"].steps == 0


@pytest.mark.parametrize(("unit", "limit"), [(1e-9, 1e-9), (1e9, 1e9), (1.0, 1e9), (1e-9, 0.0)])
def test_units_do_not_matter(settled, unit, limit):
    problem = LIMITED.replace(
        stage_cost=lambda v: ((v.x - limit) / unit - 49) ** 2, state_bounds={"x": (None, limit)}
    )
    result = run(dr.AdaptiveMPC(dr.ScenarioMPC(problem)), unit * normal(60), x0=[limit])
    np.testing.assert_allclose(result.backoffs() / unit, settled.backoffs()[:60], rtol=1e-2)
    assert result.plans[-1].account["x_upper"].violations == (result.states > limit).sum()


def test_plan_has_no_side_effect_and_the_account_does_not_grow(settled):
    again = ADAPTIVE.plan(settled.states[299], previous=settled.plans[299])
    assert ADAPTIVE.save(again) == ADAPTIVE.save(settled.plans[300])
    sizes = [len(pickle.dumps(settled.plans[step].account)) for step in (200, 600)]
    assert sizes[1] < sizes[0] + 10 < 3000
    with pytest.raises(ValueError, match="read-only"):
        again.account["x_upper"].errors.tail[0] = 0
    with pytest.raises(TypeError):
        again.account.rows["x_upper"] = None
