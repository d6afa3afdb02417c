"""The risk of any violation in an episode, and studies that stop when they are decided."""

import numpy as np
import pytest
from scipy import stats

import drmpc as dr
from drmpc.control import as_controller
from drmpc.studies.conditions import Conditions
from drmpc.studies.simulate import growing_study

MODEL = dr.Model.discrete(lambda v: {"x": v.u + v.w}, states=["x"], inputs=["u"], parameters={"w": 0.0})
PROBLEM = dr.ControlProblem(MODEL, 1, state_bounds={"x": (None, 0)})
NOISE = dr.Uncertainty(per_step={"w": stats.norm(0, 1)})


def violating(share):
    """Each step violates with this probability, whatever the others do."""
    return dr.from_policy(lambda x: stats.norm.ppf(share) + 0 * x, PROBLEM, batched=True)


@pytest.mark.parametrize(
    ("allowed", "outcome", "words"),
    [
        (0.05, "exceeds", "more than the allowed 5%"),
        (0.1, "undecided", "takes more episodes"),
        (0.15, "within", "within the allowed 15%"),
    ],
)
def test_steps_that_are_each_within_their_risk_add_up_over_an_episode(allowed, outcome, words, tmp_path):
    asked = {"max_risk": 0.05, "max_joint_risk": allowed}
    study = dr.simulate(violating(0.01), NOISE, x0=[0], steps=10, episodes=1000, **asked)
    rate = study["controller"].episode_rate()
    assert rate.lower < 1 - 0.99**10 < rate.upper
    (finding,) = study.findings()
    assert finding.outcome == outcome
    assert words in finding.text
    assert dr.load(study.save(tmp_path)).findings() == [finding]


def test_the_worse_of_both_risks_counts_and_either_may_be_left_out():
    run = {"x0": [0], "steps": 2, "episodes": 1000, "max_joint_risk": 0.5}
    assert dr.simulate(violating(0.1), NOISE, **run).findings()[0].outcome == "within"
    assert dr.simulate(violating(0.1), NOISE, max_risk=0.05, **run).findings()[0].outcome == "exceeds"
    with pytest.raises(ValueError, match="max_joint_risk"):
        dr.simulate(violating(0.1), NOISE, **run | {"max_joint_risk": 5})


def test_a_growing_study_keeps_its_episodes_and_shares_its_confidence_among_its_sizes():
    controllers = {"a": as_controller("a", violating(0.1))}
    conditions = Conditions(uncertainty=NOISE, x0=[0], steps=1, episodes=1, seed=0)
    studies = list(growing_study(controllers, conditions, [50, 100, 400, 800], workers=None, progress=False))
    whole = dr.simulate(violating(0.1), NOISE, x0=[0], steps=1, episodes=800)["controller"]
    for study in studies:
        runs = study["a"]
        assert study.settings["episodes"] == runs.episodes
        np.testing.assert_array_equal(runs.margins, whole.margins[: runs.episodes])
        seen = int(runs.violations.sum())
        exact = stats.binomtest(seen, runs.episodes).proportion_ci(1 - 0.05 / 4)
        assert runs.episode_rate()[1:] == pytest.approx((exact.low, exact.high))
        certificate = runs.certify(dr.MMDBall(0), max_risk=0.05)
        one_sided = stats.beta.isf(0.05 / 4, seen + 1, runs.episodes - seen)
        assert certificate.risk["x_upper"][0] == pytest.approx(one_sided)
        assert certificate.confidence == 0.95
