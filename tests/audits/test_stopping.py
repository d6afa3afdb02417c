"""Audits stop once they are decided, and judge whole episodes. Each step violates independently, at a known rate."""

import numpy as np
import pytest
from scipy import stats

import drmpc as dr
from drmpc.cli import main
from tests.studies.test_episode_risk import NOISE, PROBLEM, violating

NO_SHIFT = dr.MMDBall(0)


def audit(share, steps=1, **options):
    return dr.audit(violating(share), NOISE, x0=[0], steps=steps, **{"ambiguity": NO_SHIFT} | options)


@pytest.mark.parametrize(("share", "outcome"), [(1e-6, "holds"), (0.4, "fails")])
def test_a_clear_case_takes_the_first_hundred_episodes(share, outcome):
    found = audit(share, max_risk=0.05)
    assert (found.outcome, found.settings["episodes"], found.certificate.confidence) == (outcome, 100, 0.95)
    assert "stopped after 100 episodes" in str(found)


def test_a_close_case_goes_on_and_is_not_blamed_on_the_design():
    found = audit(0.049, steps=10, max_risk=0.05)
    assert (found.outcome, found.settings["episodes"]) == ("undecided", 4000)


def test_stopping_leaves_the_confidence_whole():
    """Just over the limit, "holds" is false. Stopping at the first plain 70% bound that holds would be so in half."""
    outcomes = [audit(0.2001, max_risk=0.2, confidence=0.7, seed=seed).outcome for seed in range(60)]
    assert outcomes.count("holds") <= 0.3 * 60
    assert outcomes.count("fails") <= 0.3 * 60


def test_a_small_risk_gets_the_episodes_that_it_needs():
    found = audit(1e-7, steps=3, max_joint_risk=1e-3)
    assert found.holds and found.certificate.joint <= 1e-3
    assert found.settings["episodes"] >= np.log(0.05) / np.log(1 - 1e-3)


@pytest.mark.parametrize(("allowed", "outcome"), [(0.05, "fails"), (0.15, "holds")])
def test_the_risk_of_any_violation_in_an_episode(allowed, outcome):
    found = audit(0.01, steps=10, max_risk=0.05, max_joint_risk=allowed)
    assert found.outcome == outcome
    assert found.certificate.joint > 1 - 0.99**10
    assert "any violation in an episode" in found.verdict
    assert found.to_dict()["settings"]["max_joint_risk"] == allowed


def test_single_plans_are_judged_as_a_whole_too():
    policy = dr.from_policy(lambda x: stats.norm.ppf(0.01) + 0 * x, PROBLEM.replace(horizon=10), batched=True)
    asked = {"x0": [0], "ambiguity": NO_SHIFT, "max_risk": 0.05}
    assert dr.audit(policy, NOISE, **asked).holds
    assert dr.audit(policy, NOISE, max_joint_risk=0.05, **asked).outcome == "fails"
    first_step = dr.audit(policy, NOISE, max_joint_risk=0.05, scope="first_step", **asked)
    assert first_step.holds
    assert "any violation at the first step" in first_step.verdict


def test_proposed_back_offs_meet_a_joint_risk():
    def aim(x, backoff=None):
        return -1.8 + 0 * x - (0.0 if backoff is None else backoff["x_upper"][0])

    design = dr.from_policy(aim, PROBLEM)
    proposal = dr.audit(design, NOISE, x0=[0], steps=3, ambiguity=NO_SHIFT, max_joint_risk=0.05).proposal
    assert proposal.verdict == "met"
    assert 0.005 < 1 - stats.norm.cdf(1.8 + proposal.backoff["x_upper"]) ** 3 < 0.05


def test_a_design_file_states_the_joint_risk(tmp_path, capsys):
    file = tmp_path / "design.py"
    file.write_text(
        "from tests.studies.test_episode_risk import *\n"
        "controllers = violating(0.01)\nuncertainty = NOISE\nx0 = [0]\nsteps = 10\nmax_joint_risk = 0.03\n"
    )
    assert main(["certify", str(file), "--radius", "0"]) == 1
    assert main(["simulate", str(file), "--episodes", "500"]) == 0
    assert "more than the allowed 3%" in capsys.readouterr().out
