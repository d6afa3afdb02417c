"""The plan that violates least is tightened and certified like any other."""

from dataclasses import replace

import numpy as np
import pytest
from scipy import stats

import drmpc as dr
from tests.assurance.plants import SPREAD, certified, problem

EXACT = dr.KLBall(0.0)


class Failing:
    """Fails at every step, and offers the plain controller's plan as its recovery."""

    def __init__(self, status):
        self.inner = dr.ScenarioMPC(problem())
        self.problem = problem()
        self.status = status

    def plan(self, x, **options):
        recovery = replace(self.inner.plan(x, **options), status=self.status)
        return dr.Plan.create(self.problem, x, None, dr.Status.INFEASIBLE, recovery=recovery, **options)


def true_risk(plan):
    return stats.norm.sf(1, plan.x[0] + plan.u[0], SPREAD)


@pytest.mark.parametrize(("tighten", "kind"), [(False, "infeasible"), (True, "met")])
def test_a_recovery_has_a_true_certificate(tighten, kind):
    plan = certified(Failing(dr.Status.RECOVERY), ambiguity=EXACT, tighten=tighten).plan([0.0])
    assert (plan.solved, plan.verdict, plan.certificate) == (False, "no plan", None)
    recovery = plan.recovery
    assert (recovery.is_recovery, recovery.verdict) == (True, kind)
    assert true_risk(recovery) <= recovery.certificate.first_step["wall"] <= true_risk(recovery) + 0.025
    with pytest.raises(dr.SolverError, match=r"plan\.recovery"):
        _ = plan.u


def test_a_recovery_that_keeps_all_within_control_becomes_the_tightened_plan():
    plan = certified(Failing(dr.Status.SOLVED), ambiguity=EXACT).plan([0.0])
    assert (plan.status, plan.verdict) == (dr.Status.SOLVED, "met")
    assert true_risk(plan) <= 0.05


def test_a_recovery_keeps_the_hold_out():
    data = dr.Uncertainty(per_step={"w": np.random.default_rng(0).normal(0, SPREAD, (500, 3))})
    failing = Failing(dr.Status.RECOVERY)
    failing.inner = dr.ScenarioMPC(problem(), data, scenarios=100)
    for tighten, left in ((False, 400), (True, 200)):
        assert certified(failing, data, tighten=tighten).plan([0.0]).recovery.certificate.samples == left
