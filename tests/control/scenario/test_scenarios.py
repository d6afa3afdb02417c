import math

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import stats

import drmpc as dr
from models import van_der_pol

PROBLEM = van_der_pol.problem()
X0 = van_der_pol.x0
GUSTS = np.random.default_rng(0).normal(size=(30, 10))


def with_gusts(rows, **options):
    return dr.ScenarioMPC(
        PROBLEM, dr.Uncertainty(per_step={"gust": rows}), **{"scenarios": len(rows)} | options
    )


def push_to_the_limit(curvature=0.0):
    """Maximise u with u + w <= 0, so that the optimum is minus the largest scenario."""
    model = dr.Model.discrete(
        lambda v: {"x": v.u + v.w + curvature * v.x**2}, states=["x"], inputs=["u"], parameters={"w": 0}
    )
    return dr.ControlProblem(model, 1, stage_cost=lambda v: (v.u - 10) ** 2, state_bounds={"x": (None, 0)})


@pytest.mark.parametrize("policy", ["shared", "feedback", "recourse"])
def test_weight_two_equals_a_duplicate(policy):
    weighted = with_gusts(GUSTS[:3], weights=[2, 1, 1], policy=policy).plan(X0)
    doubled = with_gusts(GUSTS[[0, 0, 1, 2]], policy=policy).plan(X0)
    assert_allclose(weighted.inputs, doubled.inputs, atol=1e-4)
    assert weighted.cost == pytest.approx(doubled.cost)


def test_the_support_scenarios_alone_fix_the_plan():
    plan = with_gusts(GUSTS).plan(X0)
    margins = plan.rollout(with_gusts(GUSTS).draws()).margins
    assert plan.support == tuple(np.flatnonzero(margins.max(axis=(0, 1)) > -1e-7))
    assert 0 < len(plan.support) <= 10


@pytest.mark.parametrize("policy", ["shared", "recourse"])
@pytest.mark.parametrize("curvature", [0.0, 1.0], ids=["linear", "nonlinear"])
def test_discarding_drops_the_costliest_scenarios(curvature, policy):
    draws = GUSTS[:, 0]
    noise = dr.Uncertainty(constant={"w": draws})
    plan = dr.ScenarioMPC(push_to_the_limit(curvature), noise, scenarios=30, discard=3, policy=policy).plan(
        [0]
    )
    order = np.argsort(-draws)
    assert (plan.discarded, plan.support) == (tuple(order[:3]), (order[3],))
    assert plan.u == pytest.approx([-draws[order[3]]], abs=1e-7)


def test_discarding_removes_a_scenario_that_makes_the_problem_infeasible():
    noise = dr.Uncertainty(initial_state={"velocity": [0.1, 0, -0.1, 0.2, 3.0, 0]})
    assert "in scenario 4" in dr.ScenarioMPC(PROBLEM, noise, scenarios=6).plan(X0).message
    plan = dr.ScenarioMPC(PROBLEM, noise, scenarios=6, discard=1).plan(X0)
    assert (plan.solved, plan.discarded) == (True, (4,))


@pytest.mark.parametrize(("decisions", "discard"), [(1, 0), (10, 0), (5, 7)])
def test_the_count_is_the_least_that_meets_the_bound(decisions, discard):
    def doubt(total):
        return math.comb(discard + decisions - 1, discard) * stats.binom.cdf(
            discard + decisions - 1, total, 0.05
        )

    total = dr.scenario_count(risk=0.05, confidence=0.99, decisions=decisions, discard=discard)
    assert doubt(total) <= 0.01 < doubt(total - 1)


def test_a_chosen_count_keeps_its_risk_with_its_confidence():
    noise = dr.Uncertainty(per_step={"w": stats.norm()})
    mpc = dr.ScenarioMPC(push_to_the_limit(), noise, risk=0.1, confidence=0.8, fresh=True)
    plan = None
    risks = []
    for _ in range(1000):
        plan = mpc.plan([0], previous=plan)
        risks.append(stats.norm.cdf(plan.u[0]))
    assert np.mean(np.array(risks) > 0.1) == pytest.approx(0.9**mpc.scenarios, abs=0.035)
    assert 0.9**mpc.scenarios <= 0.2


@pytest.mark.parametrize("fresh", [False, True])
def test_planning_data_names_every_row_that_is_ever_used(fresh):
    noise = dr.Uncertainty(constant={"damping": np.arange(60.0)}, per_step={"gust": np.arange(900.0)})
    mpc = dr.ScenarioMPC(PROBLEM, noise, scenarios=4, fresh=fresh)
    (use,) = mpc.plan(np.zeros(PROBLEM.model.nx)).planning_data
    rows = use.rows
    seen = [mpc.draws(step) for step in range(100)]
    assert set(np.ravel([draws.constant for draws in seen])) == set(rows["scenario"])
    assert set(np.ravel([draws.per_step for draws in seen])) == set(rows["step"])
    assert len(rows["scenario"]) == (20 if fresh else 4)


def test_few_recorded_rows_are_all_used():
    assert dr.ScenarioMPC(PROBLEM, dr.Uncertainty(per_step={"gust": GUSTS[:7]})).scenarios == 7
    assert set(with_gusts(GUSTS, scenarios=31).draws().rows["scenario"]) == set(range(30))
