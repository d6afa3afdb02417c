"""Which rows and draws a certificate rests on, and how many of them it counts."""

from dataclasses import replace

import numpy as np
import pytest
from scipy import stats

import drmpc as dr
from tests.assurance.plants import SPREAD, certified, problem

SERIES = np.random.default_rng(0).normal(0, SPREAD, 3000)
RECORDED = dr.Uncertainty(per_step={"w": SERIES})
AS_OBSERVED = {"ambiguity": dr.KLBall(0.0), "tighten": False}


def certifying_rows(plan):
    """The rows of `SERIES` behind the first step, worked back from the certificate's margins."""
    draws = plan.certificate.entries.values[0] + 1 - plan.x[0] - plan.u[0]
    return set(np.abs(SERIES[:, None] - draws).argmin(axis=0).tolist())


def planning_rows(mpc):
    return set(np.flatnonzero(np.isin(SERIES, mpc.draws().per_step)).tolist())


@pytest.mark.parametrize("samples", [1000, 1500, 3000])
def test_no_figure_counts_more_windows_than_fit_into_the_series(samples):
    """If none of n independent samples violates, the exact bound is 1 − δ^(1/n)."""
    safe = certified(uncertainty=RECORDED, samples=samples, **AS_OBSERVED)
    certificate = safe.certify(dr.Plan.create(safe.problem, [-5.0], np.zeros(3)))
    windows = len(SERIES) // np.arange(1, 4)
    assert (certificate.risk["wall"] >= 1 - 0.05 ** (1 / windows) - 1e-12).all()


def test_the_joint_risk_counts_only_windows_that_share_no_row():
    """A row past the limit violates at one step of a window, so the joint risk is well above each step's."""
    model = dr.Model.discrete(lambda v: {"x": v.u + v.w}, states=["x"], inputs=["u"], parameters={"w": 0.0})
    plant = problem().replace(model=model)
    safe = certified(dr.ScenarioMPC(plant), RECORDED, **AS_OBSERVED)
    certificate = safe.certify(dr.Plan.create(plant, [0.0], np.full(3, 0.85)))
    violated = (certificate.entries.values[:, ::3] > 0).any(axis=0)
    assert len(violated) == 1000
    exact = stats.binomtest(violated.sum(), 1000, alternative="less").proportion_ci(0.95).high
    assert certificate.joint == pytest.approx(exact)


def test_rows_are_held_out_of_a_later_part_of_the_controllers_record():
    mpc = dr.ScenarioMPC(problem(1), RECORDED, scenarios=200)
    plan = certified(mpc, dr.Uncertainty(per_step={"w": SERIES[500:]}), **AS_OBSERVED).plan([0.0])
    assert certifying_rows(plan) == set(range(500, 3000)) - planning_rows(mpc)


def test_one_certifier_holds_out_the_rows_of_each_plan_that_it_is_given():
    safe = certified(dr.ScenarioMPC(problem(1)), RECORDED, **AS_OBSERVED)
    for seed in (1, 2):
        mpc = dr.ScenarioMPC(safe.problem, RECORDED, scenarios=200, seed=seed)
        plan = mpc.plan([0.0])
        plan = replace(plan, certificate=safe.certify(plan))
        assert certifying_rows(plan) == set(range(3000)) - planning_rows(mpc)


class FallingBack:
    """Always fails, and offers the inputs of another controller as its recovery."""

    def __init__(self, inner):
        self.inner = inner
        self.problem = inner.problem

    def plan(self, x, *, previous=None, backoff=None):
        recovery = dr.Plan.create(self.problem, x, self.inner.plan(x).inputs, dr.Status.RECOVERY)
        return dr.Plan.create(self.problem, x, None, dr.Status.FAILED, recovery=recovery)


@pytest.mark.parametrize("tighten", [False, True])
def test_a_recovery_that_a_wrapper_builds_keeps_the_hold_out(tighten):
    mpc = dr.ScenarioMPC(problem(1), RECORDED, scenarios=200)
    recovery = certified(FallingBack(mpc), RECORDED, tighten=tighten, samples=5000).plan([0.0]).recovery
    assert not certifying_rows(recovery) & planning_rows(mpc)


@pytest.mark.parametrize("tighten", [False, True])
def test_such_a_recovery_is_not_certified_on_the_draws_that_accepted_its_inputs(tighten):
    inner = certified(dr.ScenarioMPC(problem(1)), samples=1000)
    own = inner.plan([0.0])
    recovery = certified(FallingBack(inner), tighten=tighten, samples=1000).plan([0.0]).recovery
    np.testing.assert_array_equal(recovery.inputs, own.inputs)
    assert not np.isin(recovery.certificate.entries.values, own.certificate.entries.values).any()


def test_a_tightened_plan_is_not_certified_again_on_the_draws_that_accepted_it():
    inner = certified(samples=1000)
    own = inner.plan([0.0])
    outer = certified(inner, tighten=False, samples=1000)
    for again in (outer.plan([0.0]).certificate, inner.certify(own)):
        assert not np.isin(again.entries.values, own.certificate.entries.values).any()


def test_recorded_rows_that_refuse_a_plan_do_not_get_a_more_cautious_one():
    def plan_on(series):
        recorded = dr.Uncertainty(per_step={"w": np.column_stack([series, series / 2])})
        return certified(dr.ScenarioMPC(problem(1)), recorded, ambiguity=dr.KLBall(0.0), samples=5000).plan(
            [0.0]
        )

    plan = plan_on(SERIES)
    rougher = SERIES.copy()
    rougher[sorted(certifying_rows(plan))] *= 1.5
    other = plan_on(rougher)
    assert (plan.certificate.holds, other.certificate.holds) == (True, False)
    np.testing.assert_array_equal(other.inputs, plan.inputs)


def test_one_controller_follows_recorded_trajectories_from_step_to_step():
    spreads = np.array([0.02, 0.1, 0.05])
    days = dr.Uncertainty(per_step={"w": spreads * np.random.default_rng(0).normal(size=(3000, 3))})
    safe = certified(dr.ScenarioMPC(problem(1)), days, **AS_OBSERVED)
    plan = None
    for spread in spreads:
        plan = safe.plan([0.0], previous=plan, backoff={"wall": 0.1})
        assert plan.certificate.risk["wall"][0] == pytest.approx(stats.norm.sf(0.1 / spread), abs=0.025)
