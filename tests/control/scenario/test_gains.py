"""Gains that vary with the step: a user's own, and those of the Riccati pass."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import stats
from scipy.linalg import solve_discrete_are

import drmpc as dr
from models import van_der_pol
from tests.control.reference import assert_optimal

A = np.array([[1.0, 0.5], [0.0, 1.0]])
B = np.array([[0.125], [0.5]])
GUST = 0.05
NOISE = dr.Uncertainty(per_step={"w": stats.norm(0, GUST)})
START = [-2.0, 0.0]
SCHEDULE = -np.linspace(0.2, 1.2, 8)[:, None, None] * np.array([[0.5, 1.0]])


def cart(metre=1.0, newton=1.0, euro=1.0, **options):
    """It saturates its input on the way to a target behind a wall."""
    units = np.array([[metre], [1.0]])
    model = dr.Model.linear(A * units / units.T, B * units / newton, [0, 1], states=["x", "v"], **options)
    return dr.ControlProblem(
        model,
        horizon=8,
        stage_cost=lambda v: euro * ((v.x / metre - 2) ** 2 + v.v**2 + (v.u / newton) ** 2),
        constraints={"wall": lambda v: v.x <= 0.5 * metre},
        input_bounds={"u": (-0.8 * newton, 0.8 * newton)},
    )


CART = cart()


def feedback(problem=CART, gain="riccati", uncertainty=NOISE, scenarios=6, **options):
    return dr.ScenarioMPC(problem, uncertainty, scenarios=scenarios, policy="feedback", gain=gain, **options)


@pytest.mark.parametrize("solver", ["sqp", "ipopt"])
@pytest.mark.parametrize("blocks", [None, [1, 1, 3]])
def test_a_schedule_of_gains_agrees_with_the_literal_program(blocks, solver):
    mpc = feedback(CART.replace(blocks=blocks), SCHEDULE, scenarios=3, solver=solver)
    plan = mpc.plan([-1.8, 0.4], previous=mpc.plan(START))
    assert_array_equal(plan.policy.gain, SCHEDULE)
    assert_optimal(mpc, plan)


@pytest.mark.parametrize("solver", ["sqp", "ipopt"])
def test_a_nonlinear_plan_is_optimal_for_the_gains_that_it_reports(solver):
    mpc = feedback(van_der_pol.problem(6), uncertainty=van_der_pol.uncertainty(), scenarios=3, solver=solver)
    first = mpc.plan(van_der_pol.x0)
    plan = mpc.plan(first.states[1], previous=first)
    assert not np.allclose(plan.policy.gain, first.policy.gain)
    assert_optimal(mpc, plan)


@pytest.mark.parametrize("samples", [None, 20_000], ids=["calibrated", "sampled"])
def test_rollouts_and_certificates_replay_each_gain_at_its_step(samples):
    plan = feedback(CART.replace(input_bounds=None), SCHEDULE).plan(START)
    draws = NOISE.draw(CART.model, 5, 8, 1)
    x = np.tile(plan.x[:, None], 5)
    mean = plan.x
    covariance = np.zeros((2, 2))
    rollout = plan.rollout(draws)
    risks = []
    for step, gain in enumerate(SCHEDULE):
        u = plan.inputs[step][:, None] + gain @ (x - plan.states[step][:, None])
        assert_allclose(rollout.inputs[step], u, atol=1e-12)
        assert_allclose(plan.policy.input_at(step, x, np.full(1, -9), np.full(1, 9)), u, atol=1e-12)
        x = A @ x + B @ u + [[0], [1]] * draws.per_step[step]
        mean = A @ mean + B @ (plan.inputs[step] + gain @ (mean - plan.states[step]))
        covariance = (A + B @ gain) @ covariance @ (A + B @ gain).T + np.diag([0, GUST**2])
        risks.append(stats.norm.sf(0.5, mean[0], np.sqrt(covariance[0, 0]) + 1e-12))
    assert_allclose(plan.rollout(draws, steps=3).inputs, rollout.inputs[:3])

    judge = dr.CertifiedMPC(
        feedback(plan.problem),
        NOISE,
        ambiguity=dr.KLBall(1e-9),
        max_risk=0.5,
        samples=samples,
        confidence=0.999,
    )
    slack = judge.certify(plan).risk["wall"] - risks
    assert max(risks) > 0.02
    assert ((slack >= 0) & (slack < 0.02)).all()


def test_away_from_every_limit_the_gains_are_the_regulators():
    problem = CART.replace(stage_cost=lambda v: v.x**2 + v.v**2 + v.u**2, terminal_cost=dr.Riccati())
    mpc = feedback(problem)
    gains = mpc.plan([-0.2, 0.0], previous=mpc.plan([-0.2, 0.0])).policy.gain
    P = solve_discrete_are(A, B, np.eye(2), np.eye(1))
    expected = -np.linalg.solve(1 + B.T @ P @ B, B.T @ P @ A)
    assert_allclose(gains[1:], np.broadcast_to(expected, (7, 1, 2)), rtol=1e-6)


def test_feedback_rests_while_the_input_saturates_and_grows_before_the_wall():
    constant = feedback(gain="lqr").plan(START)
    assert_array_equal(constant.policy.gain, feedback(gain=None).plan(START).policy.gain)
    plan = feedback().plan(START)
    strength = np.abs(plan.policy.gain[:, 0, 1] / constant.policy.gain[0, 1])
    assert plan.inputs[1] > 0.79
    assert strength[1] < 0.1
    assert strength.max() > 1.2
    assert plan.cost < constant.cost


def test_the_gains_do_not_depend_on_units():
    scaled = feedback(cart(metre=1e3, newton=1e-4, euro=1e6)).plan([1e3 * START[0], 0.0])
    assert_allclose(scaled.policy.gain * [1e3, 1] / 1e-4, feedback().plan(START).policy.gain, atol=1e-5)


def test_there_is_a_plan_where_the_constant_gain_needs_more_than_the_inputs_range():
    eager = CART.replace(stage_cost=lambda v: (v.x - 2) ** 2 + 1e-6 * v.u**2, input_bounds={"u": (-0.4, 0.4)})
    assert not feedback(eager, "lqr", solver="sqp").plan(START).solved
    mpc = feedback(eager, solver="sqp")
    plan = mpc.plan(START)
    assert plan.status is dr.Status.SOLVED
    assert_optimal(mpc, plan)


def test_a_plan_changes_nothing_and_a_replan_keeps_its_gains():
    mpc = feedback()
    first = mpc.plan(START)
    kept = first.policy.gain.copy()
    second = mpc.plan(first.states[1], previous=first)
    replanned = mpc.plan(first.states[1], previous=first, guess=second, backoff={"wall": 0.2})
    assert_array_equal(replanned.policy.gain, second.policy.gain)
    assert_array_equal(first.policy.gain, kept)
    assert_array_equal(mpc.plan(first.states[1], previous=first).policy.gain, second.policy.gain)
    assert feedback(gain="lqr").plan(first.states[1], previous=first).policy.gain.shape == (1, 2)
    assert mpc.settings()["gain"] == "riccati"


def test_tightening_settles_at_every_step_of_a_loop():
    safe = dr.CertifiedMPC(feedback(), NOISE, ambiguity=dr.MMDBall(0.01), max_risk=0.05, tighten=True)
    plan = safe.plan(START)
    for _ in range(10):
        assert plan.verdict == "met"
        plan = safe.plan(plan.states[1], previous=plan)
    assert plan.backoff["wall"].max() > 0


def test_a_recovery_and_the_step_after_it_have_gains():
    mpc = feedback()
    failed = mpc.plan([0.4, 2.0], previous=mpc.plan(START))
    assert not failed.solved
    assert failed.recovery.policy.gain.shape == (8, 1, 2)
    assert_allclose(failed.recovery.u, -0.8)
    assert mpc.plan(START, previous=failed.recovery).solved


def test_dead_time_gives_the_gains_of_a_delay_state():
    by_hand = dr.Model.linear(
        np.block([[A, B], [np.zeros((1, 3))]]), [0, 0, 1], [0, 1, 0], states=["x", "v", "in_transit"]
    )
    expected = feedback(CART.replace(model=by_hand)).plan([*START, 0.0])
    plan = feedback(cart(delay={"u": 1})).plan(START)
    assert plan.policy.gain.shape == (8, 1, 3)
    assert_allclose(plan.policy.gain, expected.policy.gain, atol=1e-8)
    margins = [each.rollout(NOISE.draw(each.problem.model, 5, 8, 1)).margins for each in (plan, expected)]
    assert_allclose(*margins, atol=1e-8)


@pytest.mark.parametrize("gain", ["lqr", "riccati"])
def test_an_integer_input_is_held_while_the_others_feed_back(gain):
    model = dr.Model.discrete(
        lambda v: {"x": v.x + v.u + v.pump + v.w},
        states=["x"],
        inputs=["u", "pump"],
        parameters={"w": 0.0},
        integer=["pump"],
    )
    golden = (1 + np.sqrt(5)) / 2  # P and 1 / |K| of x⁺ = x + u at the cost x² + u²
    problem = dr.ControlProblem(
        model,
        3,
        stage_cost=lambda v: v.x**2 + v.u**2 + v.pump**2,
        terminal_cost=lambda v: golden * v.x**2,
        input_bounds={"pump": (0, 1)},
    )
    mpc = feedback(problem, gain)
    plan = mpc.plan([-2.0], previous=mpc.plan([-3.0]))
    gains = plan.policy.gain.reshape(-1, 2)
    assert_allclose(gains[-1, 0], -1 / golden)
    assert not gains[:, 1].any()
    with pytest.raises(ValueError, match="integer input 'pump'"):
        feedback(problem, np.ones((3, 2, 1)))


@pytest.mark.parametrize("gain", ["lqr", "riccati"])
def test_integer_inputs_alone_have_no_feedback(gain):
    problem = cart(integer=["u"]).replace(horizon=3, input_bounds={"u": (-1, 1)})
    assert not feedback(problem, gain).plan(START).policy.gain.any()


@pytest.mark.parametrize(
    ("gain", "message"),
    [("ricatti", "Did you mean 'riccati'"), (SCHEDULE[:5], r"\(8, 1, 2\) with one for each step")],
)
def test_a_bad_gain_is_refused(gain, message):
    with pytest.raises(ValueError, match=message):
        feedback(gain=gain)


def test_a_policy_needs_a_gain_for_each_of_its_steps():
    with pytest.raises(ValueError, match="the gains cover 5 steps, but the inputs 8"):
        dr.Policy(np.zeros((8, 1)), SCHEDULE[:5], np.zeros((8, 2)))
