"""The tube's two promises: it stays feasible whatever happens, and its closed-loop risk is as certified."""

import numpy as np
import pytest
from scipy import linalg, stats

import drmpc as dr
from models import double_integrator as plant

PROBLEM = plant.problem(8, curved=False).replace(
    stage_cost=lambda v: (v.position - 3) ** 2 + v.speed**2 + v.force**2,
    terminal_cost=None,
    state_bounds={"speed": (-3, 3), "position": (-30, 2)},
    input_bounds={"force": (-3, 3)},
)
NOISE = dr.Uncertainty(per_step={"w": stats.norm(0, 0.2)})
BALL = dr.MMDBall(0.01)


@pytest.fixture(scope="module")
def tube():
    return dr.TubeMPC(PROBLEM, NOISE, ambiguity=BALL, max_risk=0.1, steps=25)


def test_back_offs_are_the_worst_case_quantile_of_the_stationary_error(tube):
    closed_loop = np.array([[1.0, 1], [0, 1]]) + np.array([[0.5], [1]]) @ tube.gain
    spread = np.sqrt(linalg.solve_discrete_lyapunov(closed_loop, 0.04 * np.eye(2))[0, 0])
    least = (
        dr.worst_case_quantile(stats.norm.ppf((np.arange(1000) + 0.5) / 1000), BALL, risk=0.1).lower * spread
    )
    assert least < tube.backoff[PROBLEM.rows.index("position_upper"), -1] < 1.25 * least
    assert (tube.certificate.holds, tube.certificate.scope) == (True, "closed_loop")


def test_it_stays_feasible_and_within_the_input_bounds_under_any_disturbance(tube):
    rng, x, plan = np.random.default_rng(0), np.array([-12.0, 0.0]), None
    for step in range(30):
        plan = tube.plan(x, previous=plan)
        assert plan.solved
        assert abs(plan.u[0]) <= 3
        assert plan.verdict == ("met" if step < 25 else "expired")
        x = PROBLEM.model.step(x, plan.u, 20 * rng.standard_cauchy(2))


def test_the_closed_loop_rate_is_within_the_certificate():
    tube = dr.TubeMPC(PROBLEM, NOISE, ambiguity=dr.KLBall(0.0), max_risk=0.15, steps=15)
    margins = dr.simulate(tube, NOISE, x0=[-5.0, 0.0], steps=15, episodes=300, progress=False)
    run = next(iter(margins.values()))
    rates = (run.states[:, 1:, 0] > 2).mean(axis=0)
    assert not run.failed.any()
    assert (rates <= tube.certificate.risk["position_upper"] + 0.04).all()
    assert rates[-5:].mean() > 0.02  # The limit is active, so the bound is put to the test.


def test_the_terminal_set_is_invariant(tube):
    faces, room = tube.terminal_set
    points = tube.steady_state + np.random.default_rng(0).uniform(-8, 8, (20_000, 2))
    inside = points[(points @ faces.T <= room).all(axis=1)]
    closed_loop = np.array([[1.0, 1], [0, 1]]) + np.array([[0.5], [1]]) @ tube.gain
    assert len(inside) > 100
    assert ((tube.steady_state + (inside - tube.steady_state) @ closed_loop.T) @ faces.T <= room + 1e-9).all()


def test_a_start_that_cannot_reach_the_terminal_set_fails_openly(tube):
    plan = tube.plan([-29.0, 0.0])
    assert (plan.status, plan.certificate, plan.verdict) == (dr.Status.INFEASIBLE, None, "no plan")


@pytest.mark.parametrize(
    ("problem", "uncertainty", "options", "message"),
    [
        (plant.problem(), NOISE, {}, "constraints are linear"),
        (PROBLEM, dr.Uncertainty(initial_state={"speed": stats.norm()}), {}, "measured exactly"),
        (PROBLEM, NOISE, {"gain": [[0, 0]]}, "stable"),
        (PROBLEM, dr.Uncertainty(per_step={"w": stats.norm(0, 3)}), {}, "no steady state"),
    ],
)
def test_broken_assumptions_are_refused(problem, uncertainty, options, message):
    with pytest.raises(ValueError, match=message):
        dr.TubeMPC(problem, uncertainty, ambiguity=BALL, max_risk=0.1, steps=5, samples=500, **options)


def test_another_input_than_the_planned_one_restarts_the_tube(tube):
    first = tube.plan([-5.0, 0.0])
    np.testing.assert_array_equal(
        tube.plan([1.0, 0.5], previous=first.applied([0.0])).inputs, tube.plan([1.0, 0.5]).inputs
    )
    assert not tube.plan([4.0, 2.0], previous=first.applied([0.0])).solved
