"""Samples that are drawn as they are needed, and joint and small risks. Truths are closed forms."""

import gc
import tracemalloc

import numpy as np
import pytest
from scipy import stats

import drmpc as dr
from drmpc.risk.certificates.margin_table import MarginTable
from drmpc.risk.certificates.sequential import Looks, sequential_figures
from tests.assurance.plants import BALL, SPREAD, certified

POINT = dr.KLBall(0.0)
# The noise grows with the input, so nothing is calibrated. The steps are independent, with known risks.
MODEL = dr.Model.discrete(lambda v: {"x": v.u * (1 + v.w)}, states=["x"], inputs=["u"], parameters={"w": 0.0})


def controller(horizon):
    def cost(v):
        return (v.x - 2) ** 2

    return dr.ScenarioMPC(
        dr.ControlProblem(
            MODEL, horizon, stage_cost=cost, terminal_cost=cost, constraints={"wall": lambda v: v.x <= 1}
        )
    )


def true_risks(plan):
    return stats.norm.sf((1 / plan.inputs[:, 0] - 1) / SPREAD)


def inputs_for(risks):
    return 1 / (1 + SPREAD * stats.norm.isf(risks))


@pytest.mark.parametrize("ambiguity", [POINT, dr.WassersteinBall(1e-9)], ids=["count", "witness"])
def test_stopping_at_the_first_pass_keeps_the_confidence(ambiguity):
    rng = np.random.default_rng(0)
    entries = 150

    def table(chunk, size):
        values = rng.normal(-stats.norm.isf(0.2001), 1, (entries, size))
        ends = np.tile([-np.inf, np.inf], (entries, 1))
        return MarginTable(values, ends, np.ones(entries, int), np.zeros(entries, bool))

    looks = Looks((100, 200, 400, 800, 1600, 3200), chunk=500, first_share=0.1)
    figures = sequential_figures(
        table(0, 50), table, ambiguity, np.arange(entries), np.full(entries, 0.2), looks, 0.2
    )
    assert figures.counts.max() > 3200
    assert 0 < np.mean(figures.risk <= 0.2) <= 0.2


def test_only_an_entry_near_its_limit_gets_more_samples():
    safe = certified(controller(3), ambiguity=POINT, tighten=False)
    risks = np.array([0.001, 0.046, 0.3])
    certificate = safe.certify(dr.Plan.create(safe.problem, [0.0], inputs_for(risks)))
    assert (certificate.counts > 5000).tolist() == [False, True, False]
    assert (certificate.risk["wall"] > risks).all()
    assert certificate.exceeded["wall"].tolist() == [3]


@pytest.mark.parametrize(("ambiguity", "needed"), [(POINT, stats.norm.isf(0.05)), (BALL, 2.315)])
def test_tightening_leaves_little_slack(ambiguity, needed):
    plan = certified(controller(2), ambiguity=ambiguity).plan([0.0])
    above = stats.norm.isf(true_risks(plan)) - needed
    assert plan.verdict == "met"
    assert 0 < above.min() <= above.max() < 0.22


@pytest.mark.parametrize(("ambiguity", "allowed"), [(POINT, 1e-3), (BALL, 0.05)])
def test_a_joint_risk_is_tightened_and_pays_the_floor_once(ambiguity, allowed):
    safe = certified(controller(6), ambiguity=ambiguity, max_risk=None, max_joint_risk=allowed)
    plan = safe.plan([0.0], previous=safe.plan([0.0]))
    truth = 1 - np.prod(1 - true_risks(plan))
    assert plan.verdict == "met"
    assert allowed / 10 < truth < plan.certificate.joint <= allowed
    assert safe.settings()["max_joint_risk"] == allowed


def test_a_joint_risk_that_is_too_high_or_under_the_floor_is_named():
    safe = certified(controller(6), ambiguity=POINT, max_risk=None, max_joint_risk=0.05, tighten=False)
    verdict = safe.plan([0.0], backoff={"wall": 1 - inputs_for(0.02)}).verdict
    assert verdict == "exceeded"
    assert "any violation" in verdict.reason
    verdict = safe.replace(ambiguity=BALL, max_joint_risk=1e-3, tighten=True).plan([0.0]).verdict
    assert verdict == "floor"
    assert "KLBall" in verdict.reason


def test_given_samples_stream_and_a_plan_keeps_none():
    safe = certified(controller(10), ambiguity=POINT, tighten=False, samples=1_500_000)
    plan = dr.Plan.create(safe.problem, [0.0], inputs_for(np.full(10, 1e-4)))
    safe.replace(samples=100).certify(plan)
    tracemalloc.start()
    certificate = safe.certify(plan)
    samples = certificate.samples
    joint = certificate.joint
    gc.collect()
    held, peak = tracemalloc.get_traced_memory()
    del safe, plan, certificate
    gc.collect()
    in_caches, _ = tracemalloc.get_traced_memory()  # Python's own, of attribute names, take up to 100 kB.
    tracemalloc.stop()
    assert held - in_caches < 20_000
    assert in_caches < 150_000
    assert peak < 30_000_000  # All the margins would take 120 MB.
    assert samples == 1_500_000
    assert 1e-3 < joint < 1.1e-3
