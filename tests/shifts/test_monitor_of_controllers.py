"""A controller's monitor alarms under every set, and not on a plant that is unchanged."""

from dataclasses import dataclass, replace

import numpy as np
import pytest
from scipy import signal, stats

import drmpc as dr
from drmpc.shifts.violation_test import RowBets
from tests.shifts.plants import LIMIT, backing_off, chain

NOISE = dr.Uncertainty(per_step={"w": np.random.default_rng(10).normal(size=5000)})
HOURLY_SPREAD = np.array([0.2, 0.6, 1.0, 0.6])


@dataclass(frozen=True)
class Own(dr.AmbiguitySet):
    def solve(self, samples, loss, support, slack=0.0):
        return dr.TotalVariationBall(0.02).solve(samples, loss, support, slack)

    def clearance(self, spread, risk):
        return spread


def certified(ball, problem=None, uncertainty=NOISE, distance=2.5, **options):
    policy = backing_off(problem or chain(), distance)
    return dr.CertifiedMPC(policy, uncertainty, ambiguity=ball, max_risk=0.05, scope="first_step", **options)


def run(monitor, plan, draws, distance, passed=lambda plan: plan):
    """The margins of `backing_off` have one distribution, so one certificate serves every step."""
    x = plan.x
    for step, w in enumerate(draws):
        u = LIMIT - distance - x.sum()
        plan = replace(plan, x=x, step=step, policy=replace(plan.policy, inputs=np.full_like(plan.inputs, u)))
        inputs = np.append(x[1:], u)
        x = np.append(x[0] + inputs[0] + w, inputs[1:])
        if monitor.observe_step(passed(plan), x):
            break
    return monitor


def days(rng, count):
    return HOURLY_SPREAD * rng.normal(size=(count, len(HOURLY_SPREAD)))


def correlated(rng, shape):
    return signal.lfilter([0.6], [1, -0.8], rng.normal(size=np.prod(shape))).reshape(shape)


@pytest.mark.parametrize(
    ("ball", "gain"),
    [
        (dr.KLBall(0.02), 1),
        (dr.TotalVariationBall(0.02), 1),
        (dr.WassersteinBall(0.05, relative=True), 1),
        (dr.WassersteinBall(5.0), 100),
        (dr.MMDBall(0.01), 1),
        (Own(), 1),
    ],
)
def test_residuals_alone_show_late_outliers_under_every_set(ball, gain):
    rng = np.random.default_rng(0)
    monitor = dr.ShiftMonitor.of(certified(ball, chain(gain=gain)))
    assert not monitor.observe(rng.normal(size=2000))
    assert monitor.observe(rng.normal(size=1000) + 8 * (rng.random(1000) < 0.08))
    assert monitor.cause == "residuals"


def test_a_set_in_the_margins_units_allows_what_it_allows_the_margin():
    monitor = dr.ShiftMonitor.of(certified(dr.WassersteinBall(0.005), chain(gain=0.01)))
    rng = np.random.default_rng(0)
    assert not monitor.observe(rng.normal(0.5, 1, 2000))
    assert monitor.observe(rng.normal(3, 1, 500))


def test_each_named_draw_has_its_own_radius():
    names = {"a": 0.0, "b": 0.0, "c": 0.0}
    model = dr.Model.discrete(
        lambda v: {"x": v.u + v.a + v.b + v.c}, states=["x"], inputs=["u"], parameters=names
    )
    problem = dr.ControlProblem(model, 1, state_bounds={"x": (None, LIMIT)})
    rng = np.random.default_rng(0)
    uncertainty = dr.Uncertainty(per_step={name: rng.normal(size=3000) for name in names})
    monitor = dr.ShiftMonitor.of(certified(dr.TotalVariationBall(0.1), problem, uncertainty))
    assert not monitor.observe(rng.normal(size=(1000, 3)) + 8 * (rng.random((1000, 3)) < 0.1))
    assert monitor.observe(rng.normal([0, 8, 0], 1, (100, 3)))
    assert "'b'" in monitor.reason


@pytest.mark.parametrize("delay", [0, 2])
def test_violations_raise_the_alarm_where_no_residuals_could(delay):
    distance = 4.5 * np.sqrt(delay + 1)
    safe = certified(dr.MomentSet(), chain(delay), distance=distance, confidence=None, samples=1000)
    plan = safe.plan(np.zeros(delay + 1))
    rng = np.random.default_rng(0)
    draws = np.concatenate([rng.normal(size=100), rng.normal(4, 1, 200)])
    monitor = run(dr.ShiftMonitor.of(safe), plan, draws, distance)
    assert monitor.cause == "violations"
    assert 100 < monitor.alarm_at < 150
    assert "x_upper" in monitor.reason
    with pytest.raises(ValueError, match="observe_step"):
        monitor.observe(0.0)


def test_each_violation_is_set_against_the_certificate_of_a_reach_earlier():
    """Only every third input is certified, and only the outcomes of the others, or only its own, violate."""
    safe = certified(dr.MomentSet(), chain(2), distance=8, confidence=None, samples=1000)
    plan = safe.plan(np.zeros(3))

    def every_third(plan):
        return replace(plan, certificate=None) if plan.step % 3 else plan

    for violating, alarms in ((0, False), (1, False), (2, True)):
        sums = 20.0 * (np.arange(90) % 3 == violating)
        monitor = dr.ShiftMonitor.of(safe)
        # The draws whose sums over three steps are those
        run(monitor, plan, signal.lfilter([1], [1, 1, 1], sums), 8, every_third)
        assert monitor.alarm == alarms


def test_a_recovery_is_judged_by_its_own_certificate_and_another_input_by_none():
    safe = certified(dr.MomentSet(), distance=5, confidence=None, samples=1000)
    plan = safe.plan([0.0])
    failed = dr.Plan.create(safe.problem, [0.0], None, dr.Status.INFEASIBLE, recovery=plan)
    for applied, alarms in (
        (failed.applied(plan.u), True),
        (failed.applied([0.0]), False),
        (plan.applied([0.0]), False),
    ):
        monitor = dr.ShiftMonitor.of(safe)
        for _ in range(10):
            monitor.observe_step(applied, [2 * LIMIT])
        assert monitor.alarm == alarms
    with pytest.raises(dr.SolverError, match=r"plan\.recovery"):
        monitor.observe_step(failed, [0.0])


def test_overlapping_outcomes_at_exactly_the_certified_risk_keep_the_false_alarms():
    """An outlier violates ten steps in a row. One wealth for all bets would take that for ten violations."""
    rng = np.random.default_rng(0)
    delay = 10
    risk = 1 - 0.99**delay
    alarms = {delay: 0, 1: 0}
    for _ in range(20):
        violated = np.convolve(rng.random(300) < 0.01, np.ones(delay), "valid") > 0
        for turns in alarms:
            bets = RowBets("row", turns, false_alarm=0.1)
            for outcome in violated:
                bets.update(risk, outcome)
                if bets.evidence >= 1:
                    alarms[turns] += 1
                    break
    assert alarms[delay] <= 2 < alarms[1]


@pytest.mark.parametrize(
    ("ball", "edge"),
    [
        (dr.KLBall(0.02), lambda rng: rng.normal(0.2, 1, 1000)),
        (dr.TotalVariationBall(0.02), lambda rng: rng.normal(size=1000) + 8 * (rng.random(1000) < 0.02)),
    ],
)
def test_false_alarms_stay_rare_on_the_edge_of_a_ball_on_the_draws(ball, edge):
    rng = np.random.default_rng(0)
    alarms = [
        dr.ShiftMonitor(rng.normal(size=1000), ball, false_alarm=0.2).observe(edge(rng)) for _ in range(15)
    ]
    assert np.mean(alarms) <= 0.2


@pytest.mark.parametrize("ball", [dr.MMDBall(0.01), dr.KLBall(0.02)])
def test_trajectories_are_watched_by_the_clock(ball):
    rng = np.random.default_rng(0)
    safe = certified(ball, uncertainty=dr.Uncertainty(per_step={"w": days(rng, 2000)}, period=4))
    monitor = dr.ShiftMonitor.of(safe)
    assert not monitor.observe(days(rng, 100).ravel()[2:], step=2)
    assert not monitor.observe(days(rng, 100).ravel())
    assert monitor.observe(np.roll(days(rng, 50).ravel(), 2))  # The same values, at the wrong hours
    with pytest.raises(ValueError, match="change with the clock"):
        monitor.refresh("samples", last=100)


def test_residuals_past_the_end_of_the_trajectories_are_refused():
    rng = np.random.default_rng(0)
    monitor = dr.ShiftMonitor.of(
        certified(dr.KLBall(0.02), uncertainty=dr.Uncertainty(per_step={"w": days(rng, 500)}))
    )
    for day in days(rng, 3):
        assert not monitor.observe(day, step=0)
    with pytest.raises(ValueError, match="period="):
        monitor.observe(0.0)


def test_correlated_residuals_are_refused_and_their_innovations_are_not():
    rng = np.random.default_rng(0)
    series = correlated(rng, (4000,))
    with pytest.raises(ValueError, match="innovations"):
        dr.ShiftMonitor(series, dr.MMDBall(0.01))
    innovations = series[1:] - 0.8 * series[:-1]
    assert not dr.ShiftMonitor(innovations[:3000], dr.MMDBall(0.01)).observe(innovations[3000:])
    runs = dr.Uncertainty(per_step={"w": correlated(rng, (500, 40))[:, :4]})
    with pytest.raises(ValueError, match="innovations"):
        dr.ShiftMonitor.of(certified(dr.MMDBall(0.01), uncertainty=runs))


def test_round_off_in_a_disturbance_with_few_values_is_no_shift():
    rng = np.random.default_rng(0)
    monitor = dr.ShiftMonitor(stats.bernoulli(0.3).rvs(2000, rng), dr.TotalVariationBall(0.02))
    assert not monitor.observe(stats.bernoulli(0.3).rvs(500, rng) + rng.normal(0, 1e-12, 500))
