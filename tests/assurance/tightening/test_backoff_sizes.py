"""The size of each back-off, against closed forms."""

import numpy as np
import pytest
from scipy import stats

import drmpc as dr
from tests.assurance.plants import NOISE, SPREAD, certified, problem


@pytest.mark.parametrize("samples", [None, 20_000], ids=["calibrated", "searched"])
def test_each_constraint_is_backed_off_for_its_own_risk_at_every_step(samples):
    mpc = dr.ScenarioMPC(problem(ground=lambda v: v.x >= -9))
    allowed = {"wall": 0.02, "ground": 0.3}
    plan = certified(mpc, ambiguity=dr.KLBall(0.0), max_risk=allowed, samples=samples).plan([0.0])
    risks = stats.norm.sf(1, np.cumsum(plan.inputs[:, 0]), SPREAD * np.sqrt([1, 2, 3]))
    assert ((risks > 0.005) & (risks <= 0.02)).all()


@pytest.mark.parametrize("radius", [0.1, 0.3])
def test_the_gradient_rule_takes_the_steepest_scenario(radius):
    """For c = x² − 1 it demands x² + 2 · radius · x ≤ 1 of the largest x."""
    mpc = dr.ScenarioMPC(problem(1, wall=lambda v: v.x**2 <= 1), NOISE, scenarios=20)
    plan = certified(mpc, tighten=dr.GradientBackoff(radius)).plan([0.0])
    root = np.hypot(radius, 1) - radius
    largest = plan.u[0] + mpc.draws().per_step.max()
    assert largest <= root
    assert largest == pytest.approx(root, abs=0.02)
