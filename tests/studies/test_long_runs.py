"""One long run, and episodes with forecasts of their own."""

from dataclasses import replace

import numpy as np
import pytest
from scipy import stats

import drmpc as dr

MODEL = dr.Model.discrete(
    lambda v: {"x": v.u + v.w + v.load}, states=["x"], inputs=["u"], parameters={"w": 0.0, "load": 0.0}
)
PROBLEM = dr.ControlProblem(MODEL, 2, stage_cost=lambda v: v.x**2, state_bounds={"x": (None, 1)})
NOISE = dr.Uncertainty(per_step={"w": stats.norm(0, 0.5)})
POLICIES = {"wary": dr.from_policy(lambda x: 0.0, PROBLEM), "bold": dr.from_policy(lambda x: 0.5, PROBLEM)}
LOADS = np.arange(12.0).reshape(3, 4) / 100


def test_a_long_run_has_a_useful_interval_that_is_marked_and_proves_nothing():
    study = dr.simulate(POLICIES, NOISE, x0=[0], steps=3000, max_risk=0.05)
    rate = study["wary"].violation_rate()
    assert rate.is_approximate
    assert 0.01 < rate.lower < stats.norm.sf(2) < rate.upper < 0.04
    assert study["wary"].violation_rate(exact=True).upper > 0.9
    extra = study.cost_difference("bold", "wary")
    assert extra.is_approximate
    assert 600 < extra.lower < 0.25 * 3000 < extra.upper < 900
    wary, bold = study.findings()
    assert (wary.outcome, bold.outcome) == ("undecided", "exceeds")
    assert "no proof" in wary.text
    assert str(study).count("about ") == 7  # Two rates, twice, two costs and their difference
    assert study.to_frame()["violation_rate_approximate"].all()
    assert replace(study["wary"], looks=5).violation_rate() == study["wary"].violation_rate(confidence=0.99)


def test_blocks_do_not_stand_for_other_constants_or_for_a_lost_episode():
    constant = dr.Uncertainty(constant={"w": stats.norm(0, 0.5)})
    run = dr.simulate(POLICIES["wary"], constant, x0=[0], steps=200)["controller"]
    assert run.violation_rate().upper > 0.9
    stops = dr.from_policy(lambda x, t: 0.0 if t < 100 else np.nan, PROBLEM)
    assert not dr.simulate(stops, NOISE, x0=[0], steps=200, on_failure="stop")["controller"].by_blocks


def test_each_episode_meets_its_own_forecast_and_its_controller_is_told():
    controllers = {
        "mpc": dr.ScenarioMPC(PROBLEM),
        "reads": dr.from_policy(lambda x, parameters: -parameters["load"], PROBLEM),
        "blind": POLICIES["wary"],
    }
    study = dr.simulate(controllers, x0=[0], steps=3, episodes=3, forecasts={"load": LOADS})
    assert study["blind"].states[:, 1:, 0] == pytest.approx(LOADS[:, :3])
    for name in ("mpc", "reads"):
        assert study[name].inputs[:, :, 0] == pytest.approx(-LOADS[:, :3], abs=1e-6)
    assert study.replay("mpc", 1).plans[2].parameters[:, 1].tolist() == LOADS[1, [2, 3, 3]].tolist()


def test_a_folder_with_other_forecasts_or_none_is_another_study(tmp_path):
    options = {"x0": [0], "steps": 3, "episodes": 3, "out": tmp_path}
    dr.simulate(POLICIES, forecasts={"load": LOADS}, **options)
    later = LOADS + np.array([0, 0, 0, 1])  # Only a look ahead differs.
    for forecasts in ({"load": later}, None):
        with pytest.raises(FileExistsError, match="forecasts"):
            dr.simulate(POLICIES, forecasts=forecasts, **options)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"forecasts": {"load": LOADS[0]}}, "profile of the problem"),
        ({"forecasts": {"load": LOADS[:, :2]}}, "at least 3 steps"),
        ({"forecasts": {"lode": LOADS}}, "load"),
        ({"forecasts": {"w": LOADS}}, "both set"),
        ({"forecasts": {"load": np.ones((3, 4, 2))}}, "its forecast has 2"),
        (
            {
                "forecasts": {"load": LOADS},
                "estimator": dr.ExtendedKalmanFilter(PROBLEM, NOISE, measure={"x": 0.1}),
            },
            "estimator is not told",
        ),
    ],
)
def test_forecasts_that_do_not_fit_are_refused(options, message):
    with pytest.raises(ValueError, match=message):
        dr.simulate(POLICIES, NOISE, x0=[0], steps=3, episodes=3, **options)
