"""`max_iterations=1` is a real-time iteration."""

import numpy as np
import pytest

import drmpc as dr
from benchmarks.race.plants import PLANTS


def closed_loop(plant, **options):
    """Each step's plan, with the plant's own integrator and disturbances that no scenario has."""
    mpc = dr.ScenarioMPC(plant.problem, plant.uncertainty, scenarios=4, **options)
    model = plant.problem.model
    draws = plant.uncertainty.draw(model, 1, 25, 7)
    x = np.array(plant.x0)
    plans = [None]
    for step in range(25):
        plans.append(mpc.plan(x, previous=plans[-1]))
        x = model.step(x, plans[-1].u, draws.parameters(model.nominal, step)[:, 0])
    return plans[1:]


@pytest.mark.parametrize(
    ("name", "policy"), [("van_der_pol", "shared"), ("four_tanks", "feedback"), ("four_tanks", "recourse")]
)
def test_one_iteration_a_step_follows_the_converged_controller_within_the_limits(name, policy):
    plant = PLANTS[name]()
    quick = closed_loop(plant, policy=policy, max_iterations=1)
    converged = closed_loop(plant, policy=policy)
    assert {plan.iterations for plan in quick} == {1}
    assert quick[-1].cost == pytest.approx(converged[-1].cost, rel=0.05)
    assert quick[-1].x == pytest.approx(converged[-1].x, rel=0.02, abs=0.02)
    if policy != "recourse":  # There the scenarios have inputs of their own, which a replay lacks.
        for plan in quick:
            assert plan.rollout(plan.draws).margins.max() < 1e-5
