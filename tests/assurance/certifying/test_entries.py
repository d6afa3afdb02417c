"""Which entries are uncertain, judged and joined, and with which limit, against closed forms."""

import random

import numpy as np
import pytest
from scipy import stats

import drmpc as dr
from tests.assurance.plants import SPREAD, certified, problem

EXACT = dr.KLBall(0.0)


NORMALS = {
    "Generator": lambda: np.random.default_rng(0).normal,
    "RandomState": lambda: np.random.RandomState(0).normal,
    "Random": lambda: random.Random(0).gauss,
}


@pytest.mark.parametrize("source", NORMALS)
def test_a_policy_that_dithers_has_its_risk_with_no_uncertainty_at_all(source):
    def dithering():
        normal = NORMALS[source]()
        return lambda x: 0.9 - x + normal(0, SPREAD)

    policy = dr.from_policy(dithering, problem(2), factory=True)
    safe = certified(policy, dr.Uncertainty(), ambiguity=EXACT, tighten=False, samples=1000)
    assert safe.plan([0.0]).certificate.risk["wall"][1] == pytest.approx(stats.norm.sf(1), abs=0.05)


def test_a_constant_counts_at_every_step_of_a_plant_without_memory():
    model = dr.Model.discrete(
        lambda v: {"x": v.u + v.w + v.bias}, states=["x"], inputs=["u"], parameters={"w": 0.0, "bias": 0.0}
    )
    plant = problem().replace(model=model)
    both = dr.Uncertainty(per_step={"w": stats.norm(0, 0.01)}, constant={"bias": stats.norm(0, 0.01)})
    safe = certified(dr.ScenarioMPC(plant), both, ambiguity=dr.TotalVariationBall(0.01), confidence=None)
    either_is_an_outlier = 1 - 0.99**2
    risks = safe.certify(dr.Plan.create(plant, [0.0], np.zeros(3))).risk["wall"]
    assert risks == pytest.approx([either_is_an_outlier] * 3)


def test_the_first_step_of_a_constraint_on_the_input_is_the_present_one():
    plant = problem(effort=lambda v: v.u + v.w <= 0.2)
    safe = certified(dr.ScenarioMPC(plant), ambiguity=EXACT, scope="first_step")
    certificate = safe.certify(dr.Plan.create(plant, [0.0], [0.1, 0.0, 0.0]))
    assert not certificate.holds
    assert certificate.steps["effort"].tolist() == [0]
    assert certificate.first_step["effort"] == pytest.approx(stats.norm.sf(1), abs=0.03)


def test_a_set_on_the_state_meets_a_moving_limit_where_it_stands_at_that_step():
    model = dr.Model.discrete(
        lambda v: {"x": v.u + v.w}, states=["x"], inputs=["u"], parameters={"w": 0.0, "limit": 1.0}
    )
    limits = np.array([1.0, 0.3, 0.2, 0.1])
    plant = dr.ControlProblem(
        model, 3, constraints={"wall": lambda v: v.x <= v.limit}, profiles={"limit": limits}
    )
    ask = {"ambiguity": dr.TotalVariationBall(0.1), "confidence": None, "space": "state"}
    certificate = certified(dr.ScenarioMPC(plant), **ask).certify(dr.Plan.create(plant, [0.0], np.zeros(3)))
    assert certificate.risk["wall"] == pytest.approx(stats.norm.sf(limits[1:] / SPREAD) + 0.1, abs=0.015)


def test_the_joint_risk_counts_a_certain_violation_that_is_not_judged():
    model = dr.Model.discrete(
        lambda v: {"x": v.held, "held": v.u + v.w}, states=["x", "held"], inputs=["u"], parameters={"w": 0.0}
    )
    plant = problem().replace(model=model)
    safe = certified(dr.ScenarioMPC(plant), ambiguity=EXACT, scope="first_step")
    certificate = safe.certify(dr.Plan.create(plant, [0.0, 1.5], np.zeros(3)))
    assert (certificate.holds, certificate.joint) == (True, 1)
