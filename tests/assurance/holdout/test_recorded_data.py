"""Recorded rows serve one purpose each: planning, tightening or certifying."""

import numpy as np
import pytest

import drmpc as dr
from tests.assurance.plants import SPREAD, certified, problem

RNG = np.random.default_rng(0)
STEPS = RNG.normal(0, SPREAD, 3000)
TRAJECTORIES = RNG.normal(0, SPREAD, (900, 3))


def recorded(data):
    return dr.Uncertainty(per_step={"w": data})


def certifying_draws(plan):
    """The disturbances, (step, sample), worked back from the certificate's margins."""
    return np.diff(plan.certificate.entries.values + 1, axis=0, prepend=plan.x[0]) - plan.inputs


def holds_any(values, among):
    return np.abs(np.ravel(values)[:, None] - np.ravel(among)).min() < 1e-13


@pytest.mark.parametrize(
    ("planning", "certifying"),
    [
        (STEPS, STEPS),
        (TRAJECTORIES, TRAJECTORIES),
        (STEPS[:500], STEPS),
        (STEPS[::-1], STEPS),
        (TRAJECTORIES.ravel(), TRAJECTORIES),
    ],
    ids=["steps", "trajectories", "part", "reordered", "reshaped"],
)
def test_rows_that_plan_never_certify(planning, certifying):
    mpc = dr.ScenarioMPC(problem(), recorded(planning), scenarios=30, seed=0)
    plan = certified(mpc, recorded(certifying), tighten=False).plan([0.0])
    assert holds_any(certifying_draws(plan), certifying)
    assert not holds_any(certifying_draws(plan), mpc.draws().per_step)


def test_rounded_rows_are_held_out_by_count():
    rounded = np.round(STEPS, 1)
    mpc = dr.ScenarioMPC(problem(1), recorded(rounded[:100]), scenarios=100)
    left = certifying_draws(certified(mpc, recorded(rounded), tighten=False).plan([0.0]))
    np.testing.assert_allclose(np.sort(left[0]), np.sort(rounded[100:]), atol=1e-12)


def test_rows_that_certify_have_no_say_in_the_plan():
    plan = certified(uncertainty=recorded(STEPS), max_risk=0.1, samples=5000).plan([0.0])
    certifying = np.abs(STEPS[:, None] - certifying_draws(plan)[0]).min(axis=1) < 1e-13
    other = certified(
        uncertainty=recorded(np.where(certifying, -STEPS, STEPS)), max_risk=0.1, samples=5000
    ).plan([0.0])
    assert certifying.sum() == 1500
    np.testing.assert_array_equal(other.inputs, plan.inputs)
    assert plan.verdict == "met"
    np.testing.assert_allclose(certifying_draws(other), -certifying_draws(plan), atol=1e-12)


def test_later_steps_count_only_samples_that_share_no_row():
    plan = certified(uncertainty=recorded(STEPS), tighten=False).plan([0.0])
    entries = plan.certificate.entries
    draws = certifying_draws(plan)
    assert entries.counts.tolist() == [3000, 1500, 1000]
    for step, stride in enumerate(entries.strides):
        used = np.sort(draws[: step + 1, entries.independent(stride)].ravel())
        assert np.diff(used).min() > 1e-13


def test_no_rows_left_is_an_error():
    data = recorded(TRAJECTORIES[:50])
    with pytest.raises(ValueError, match="plans with 50 of them"):
        certified(dr.ScenarioMPC(problem(), data, scenarios=50), data, samples=5000)


def test_a_correlated_series_is_refused_as_independent_draws():
    with pytest.raises(ValueError, match=r"correlation.*Shuffling would hide the dependence"):
        certified(uncertainty=recorded(np.convolve(STEPS, np.ones(10)) / 3))


def test_sorted_values_are_no_series():
    assert certified(uncertainty=recorded(np.sort(STEPS)), max_risk=0.1).plan([0.0]).verdict == "met"


def test_correlated_trajectories_are_refused():
    with pytest.raises(ValueError, match=r"correlation.*independent rows"):
        certified(uncertainty=recorded(np.convolve(STEPS, np.ones(10))[:3000].reshape(-1, 3) / 3))


def test_shuffled_sliding_windows_are_refused():
    windows = np.random.default_rng(1).permutation(np.lib.stride_tricks.sliding_window_view(STEPS, 3))
    with pytest.raises(ValueError, match=r"overlap.*Use each record once"):
        certified(uncertainty=recorded(windows))


def test_drifting_initial_states_are_refused():
    errors = STEPS[:900] + np.linspace(0, 2 * SPREAD, 900)
    with pytest.raises(ValueError, match=r"In initial_state\['x'\]"):
        certified(uncertainty=dr.Uncertainty(per_step={"w": TRAJECTORIES}, initial_state={"x": errors}))


def test_separate_records_of_few_values_are_not_taken_for_the_same_data():
    planning, certifying = (0.1 * (RNG.random(count) < 0.1) for count in (500, 700))
    mpc = dr.ScenarioMPC(problem(1), recorded(planning), scenarios=500)
    assert certified(mpc, recorded(certifying), tighten=False).plan([0.0]).certificate.samples == 700


def test_a_shuffled_part_of_finely_rounded_data_is_held_out():
    rounded = np.round(STEPS, 3)
    mpc = dr.ScenarioMPC(problem(1), recorded(RNG.permutation(rounded)[:800]), scenarios=800)
    assert certified(mpc, recorded(rounded), tighten=False).plan([0.0]).certificate.samples == 2200


def test_rounded_trajectories_that_were_cut_to_the_horizon_are_held_out():
    long = np.round(RNG.normal(0, SPREAD, (500, 8)), 2)
    mpc = dr.ScenarioMPC(problem(), recorded(long[:, :3]), scenarios=100)
    assert certified(mpc, recorded(long), tighten=False).plan([0.0]).certificate.samples == 400


def test_one_shared_name_is_enough_to_hold_rows_out():
    flags = 1.0 * (RNG.random(900) < 0.1)
    planning, certifying = (
        dr.Uncertainty(per_step={"w": np.round(TRAJECTORIES, 2)}, initial_state={"x": size * flags})
        for size in (0.01, 0.02)
    )
    mpc = dr.ScenarioMPC(problem(), planning, scenarios=100)
    assert certified(mpc, certifying, tighten=False).plan([0.0]).certificate.samples == 800


def test_rows_that_tuned_a_plan_are_held_out_by_any_other_wrapper():
    safe = certified(uncertainty=recorded(TRAJECTORIES), max_risk=0.1)
    plan = safe.plan([0.0])
    again = safe.replace(tighten=False, seed=5).certify(plan)
    np.testing.assert_array_equal(np.sort(again.entries.values), np.sort(plan.certificate.entries.values))


def test_the_advice_for_a_short_series_names_what_works():
    noise = recorded(STEPS)
    safe = certified(dr.ScenarioMPC(problem(horizon=15), noise), noise)
    advice = safe.plan([0.0]).certificate.floor_advice
    assert "times the data" in advice
    assert 'scope="first_step"' in advice
    assert safe.replace(scope="first_step").plan([0.0]).certificate.holds


def test_rollouts_keep_the_neighbours_of_a_flat_series_together():
    draws = certifying_draws(certified(uncertainty=recorded(STEPS), max_risk=0.1).plan([0.0]))
    rows = np.abs(STEPS[:, None, None] - draws).argmin(axis=0)
    assert np.mean(np.diff(rows, axis=0) == 1) > 0.95
