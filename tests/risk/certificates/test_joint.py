import numpy as np
import pytest
from scipy import stats

import drmpc as dr

POINT = dr.KLBall(0)


def independent_steps(level, samples=20_000):
    return {"wall": np.random.default_rng(0).normal(-level, 1, (samples, 10))}


def test_a_joint_limit_is_judged_although_every_step_meets_it():
    margins = independent_steps(2.5)
    certificate = dr.certify(margins, POINT, max_joint_risk=0.05)
    violations = (margins["wall"] > 0).any(axis=1).sum()
    assert certificate.joint == pytest.approx(stats.beta.ppf(0.95, violations + 1, 20_000 - violations))
    assert (certificate.holds, certificate.joint_exceeded, dict(certificate.exceeded)) == (False, True, {})
    assert "for any violation, where 5" in repr(certificate)
    assert certificate.to_dict()["max_joint_risk"] == 0.05
    assert certificate.largest_radius() is None
    assert dr.certify(margins, POINT, max_risk=0.05).holds
    assert dr.certify(margins, POINT, max_joint_risk=0.07).holds
    assert not dr.certify(margins, POINT, max_risk=0.005, max_joint_risk=0.07).holds


def test_a_joint_risk_under_the_floor_names_a_set_without_one():
    certificate = dr.certify(independent_steps(9, 5000), dr.MMDBall(0.01), max_joint_risk=1e-3)
    assert certificate.is_under_floor
    assert certificate.floor_advice.startswith("max_joint_risk")
    assert "KLBall" in certificate.floor_advice


def test_one_of_the_two_risks_must_be_given():
    with pytest.raises(TypeError, match="max_joint_risk"):
        dr.certify(independent_steps(1, 10), POINT)
