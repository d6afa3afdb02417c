import cvxpy as cp
import numpy as np
import pytest
from sklearn.svm import SVC

import drmpc as dr
from benchmarks.risk.moment_programs import full_factor, gaussian
from drmpc.assurance.tightening.majorant import least_majorant
from models import double_integrator as plant
from tests.assurance.plants import certified


def scenario_mpc(problem):
    return dr.ScenarioMPC(problem, plant.uncertainty(), scenarios=34, policy="feedback", seed=0)


def test_the_gradient_rule_keeps_every_scenario_that_far_from_the_curve():
    mpc = scenario_mpc(plant.problem())
    plan = certified(mpc, plant.uncertainty(), tighten=dr.GradientBackoff(0.3)).plan(plant.x0)
    position, speed = plan.rollout(mpc.draws()).states[1:].transpose(1, 0, 2)
    steepest = np.hypot(0.1 * np.exp(0.1 * position), 1).max(axis=1)
    tightened = (-5 + np.exp(0.1 * position) - speed).max(axis=1) + 0.3 * steepest
    assert -0.05 < tightened.max() <= 1e-6
    assert (
        plan.certificate.risk["curve"].max()
        < certified(mpc, plant.uncertainty(), tighten=False).plan(plant.x0).certificate.risk["curve"].max()
    )


@pytest.mark.parametrize("radius", [0.02, 0.1, 0.4])
def test_the_least_majorant_is_that_of_the_literal_program(radius):
    scenarios = np.random.default_rng(0).normal(size=(20, 2))
    points = np.concatenate([scenarios, 1.5 * scenarios, 3 * scenarios])
    values = np.exp(0.3 * points[:, 0]) - points[:, 1]
    factor = full_factor(gaussian(points, points, 1.2))
    offset = cp.Variable()
    weights = cp.Variable(60)
    h = offset + factor @ weights
    exact = cp.Problem(cp.Minimize(cp.max(h[:20]) + radius * cp.norm(weights)), [h >= values]).solve(
        solver=cp.CLARABEL
    )
    ours = least_majorant(dr.GaussianKernel(1.2), points, values, 20, radius)
    assert exact - 1e-6 <= ours <= exact + 0.05 * (exact - values[:20].max())


def test_the_kernel_rule_backs_off_more_as_its_radius_grows():
    mpc = scenario_mpc(plant.problem())
    small, large = (
        certified(mpc, plant.uncertainty(), tighten=dr.KernelBackoff(r)).plan(plant.x0) for r in (0.02, 0.3)
    )
    assert 0 < small.backoff["curve"][0] < large.backoff["curve"][0]
    assert large.certificate.risk["curve"][0] < small.certificate.risk["curve"][0]


def test_a_rule_of_your_own():
    class Fixed(dr.BackoffRule):
        def shifts(self, trial):
            return trial.rollout.margins.mean(axis=2).ravel() + 0.05, None

    plan = certified(tighten=Fixed()).plan([0.0])
    np.testing.assert_allclose(plan.backoff["wall"], 0.05, atol=0.015)
    assert plan.verdict == "exceeded"


@pytest.mark.parametrize("rule", [True, dr.GradientBackoff(0.3), dr.KernelBackoff(0.3)], ids=repr)
def test_a_learned_constraint(rule):
    points = np.random.default_rng(0).uniform([-2, -6], [14, 3], (200, 2))
    classifier = SVC(C=10).fit(points, -5 + np.exp(0.1 * points[:, 0]) - points[:, 1] <= 0)
    decision = dr.from_classifier(classifier)
    assert float(decision(*points[0])) == pytest.approx(classifier.decision_function(points[:1])[0])
    problem = plant.problem(curved=False).replace(
        constraints={"learned": lambda v: decision(v.position, v.speed) >= 0}
    )
    plan = certified(scenario_mpc(problem), plant.uncertainty(), tighten=rule, max_risk=0.1).plan(plant.x0)
    states = plan.rollout(plant.uncertainty().draw(problem.model, 2000, 5, 5)).states[1:]
    rates = [np.mean(classifier.decision_function(step.T) < 0) for step in states]
    assert plan.verdict == "met"
    assert (rates <= plan.certificate.risk["learned"]).all()
