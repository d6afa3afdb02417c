"""What a tube is built from, and what it refuses."""

from concurrent.futures import ThreadPoolExecutor

import casadi as ca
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
WANDERING = np.random.default_rng(0).normal(0, 0.01, (2000, 2)).cumsum(axis=0)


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


def test_it_stays_feasible_and_within_the_input_bounds_at_any_error_that_it_goes_on_with(tube):
    rng = np.random.default_rng(0)
    plan = tube.plan([-12.0, 0.0])
    for age in range(1, 30):
        nominal = plan.memory.nominal_plan.states[1, :2]
        plan = tube.plan(nominal + 0.99 * tube.width * rng.choice([-1, 1], 2), previous=plan)
        assert plan.solved
        assert plan.memory.nominal_plan.step == age
        assert abs(plan.u[0]) <= 3


def test_it_has_an_input_within_the_bounds_under_any_disturbance(tube):
    rng = np.random.default_rng(0)
    x = np.array([-12.0, 0.0])
    plan = None
    for _ in range(12):
        plan = tube.plan(x, previous=plan)
        plan = plan if plan.solved else plan.recovery
        assert abs(plan.u[0]) <= 3
        x = PROBLEM.model.step(x, plan.u, 20 * rng.standard_cauchy(2))


def test_a_plan_keeps_its_certificate_when_that_of_the_run_expires(tube):
    x = np.array([-12.0, 0.0])
    plan = None
    for step in range(30):
        plan = tube.plan(x, previous=plan)
        assert plan.verdict == ("met" if step < 25 else "expired")
        assert plan.certificate.holds
        x = PROBLEM.model.step(x, plan.u)


def test_the_closed_loop_rate_is_within_the_certificate():
    tube = dr.TubeMPC(PROBLEM, NOISE, ambiguity=dr.KLBall(0.0), max_risk=0.15, steps=15)
    margins = dr.simulate(tube, NOISE, x0=[-5.0, 0.0], steps=15, episodes=100, progress=False)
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
    assert plan.recovery.verdict == "met"
    assert plan.recovery.u == pytest.approx(dr.ScenarioMPC(PROBLEM).plan([-29.0, 0.0]).u, abs=0.6)


@pytest.mark.parametrize(
    ("problem", "uncertainty", "options", "message"),
    [
        (plant.problem(), NOISE, {}, "constraints are linear"),
        (PROBLEM, dr.Uncertainty(initial_state={"speed": stats.norm()}), {}, "measured exactly"),
        (PROBLEM, NOISE, {"gain": [[0, 0]]}, "stable"),
        (PROBLEM, dr.Uncertainty(per_step={"w": stats.norm(0, 3)}), {}, "no steady state"),
        (PROBLEM, NOISE, {"space": "state"}, "use CertifiedMPC"),
        (PROBLEM, NOISE, {"space": "draws"}, "says nothing of a margin"),
        (PROBLEM.replace(profiles={"w": np.ones((20, 2))}), NOISE, {}, "a draw would replace"),
        (PROBLEM, dr.Uncertainty(per_step={"w": WANDERING}), {}, "assume independent rows"),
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


def test_nothing_that_it_hands_out_can_be_changed(tube):
    for array in (tube.gain, tube.reserve, tube.width, tube.backoff, tube.steady_state, *tube.terminal_set):
        assert not array.flags.writeable
    with pytest.raises(AttributeError, match="cannot be changed"):
        tube.steps = 3


def test_threads_give_the_same_plans(tube):
    first = tube.plan([0.0, 0.0])
    states = [first.states[1] + offset for offset in (0.0, 0.1, -0.2, -4.0, -25.0, 9.0)]

    def outcome(x):
        plan = tube.plan(x, previous=first)
        plan = plan if plan.solved else plan.recovery
        return plan.u.tolist(), dict(plan.certificate.first_step)

    alone = [outcome(x) for x in states]
    with ThreadPoolExecutor(3) as pool:
        assert list(pool.map(outcome, states)) == alone


def integrator_tube(disturbance):
    model = dr.Model.discrete(
        lambda v: {"x": v.x + v.u + disturbance(v)},
        states=["x"],
        inputs=["u"],
        parameters={"w": 0.0, "friction": 0.0},
    )
    problem = dr.ControlProblem(model, 3, stage_cost=lambda v: v.x**2 + v.u**2, state_bounds={"x": (-1, 1)})
    noise = dr.Uncertainty(per_step={"w": stats.norm(0, 0.1)})
    return dr.TubeMPC(problem, noise, ambiguity=dr.KLBall(0.0), max_risk=0.1, steps=3, samples=500)


@pytest.mark.parametrize(
    "disturbance",
    [
        lambda v: v.w + 0.1 * (v.x < -0.5),
        lambda v: v.w + 0.1 * (v.x < 0.5),
        lambda v: v.w + 0.1 * (v.x < 1e4),
        lambda v: v.w * (v.x > 0.5),  # An error near 0 would never meet it.
        lambda v: v.w * ca.sign(v.u),
        lambda v: ca.if_else(v.x > 0.5, v.w, 0),
    ],
)
def test_a_jump_that_the_state_or_the_input_decides_is_refused(disturbance):
    with pytest.raises(ValueError, match="plant is linear"):
        integrator_tube(disturbance)


def test_a_jump_in_the_draws_alone_is_an_additive_disturbance():
    tube = integrator_tube(lambda v: 0.2 * (v.w > 0) + v.friction * ca.sign(v.x))
    assert tube.backoff[:, 0] == pytest.approx([0.0, 0.2], abs=1e-3)


def cart_tube(length, pace, push):
    """The same cart with these sizes of a position, a speed and a force."""

    def step(v):
        change = 0.2 * (v.force / push + v.w)
        moved = 0.2 * v.speed / pace + 0.1 * change
        return {"position": v.position + length * moved, "speed": v.speed + pace * change}

    problem = dr.ControlProblem(
        dr.Model.discrete(step, states=["position", "speed"], inputs=["force"], parameters={"w": 0.0}),
        6,
        stage_cost=lambda v: (v.position / length - 2) ** 2 + 0.01 * (v.force / push) ** 2,
        state_bounds={"position": (-5 * length, length), "speed": (-2 * pace, 2 * pace)},
        input_bounds={"force": (-3 * push, 3 * push)},
    )
    return dr.TubeMPC(problem, NOISE, ambiguity=dr.KLBall(0.0), max_risk=0.1, steps=8, samples=500)


@pytest.mark.parametrize("sizes", [(1e-9, 1e-9, 1e-3), (1e-8, 1.0, 1e5), (1e6, 1e-4, 1e3)])
def test_the_terminal_set_is_invariant_in_any_units(sizes):
    tube = cart_tube(*sizes)
    unit = np.array(sizes[:2])
    faces, room = tube.terminal_set
    gain = tube.gain * unit / sizes[2]
    closed_loop = np.array([[1, 0.2], [0, 1]]) + np.array([[0.02], [0.2]]) @ gain
    rng = np.random.default_rng(0)
    offsets = rng.uniform(-2, 2, (20_000, 2)) * 10 ** rng.uniform(-5, 0, (20_000, 1))

    def is_inside(offsets):
        return ((tube.steady_state + offsets * unit) @ faces.T <= room).all(axis=1)

    assert 100 < is_inside(offsets).sum() < len(offsets)
    assert is_inside(offsets[is_inside(offsets)] @ closed_loop.T).all()
    assert 0.8 < tube.steady_state[0] / sizes[0] < 1


def test_round_off_in_a_part_that_no_draw_reaches_does_not_end_the_tube():
    model = dr.Model.discrete(
        lambda v: {"rough": 0.9 * v.rough + v.first + v.w, "calm": 0.95 * v.calm + v.second},
        states=["rough", "calm"],
        inputs=["first", "second"],
        parameters={"w": 0.0},
    )
    problem = dr.ControlProblem(
        model,
        8,
        stage_cost=lambda v: (v.rough - 2) ** 2 + (v.calm - 2) ** 2 + v.first**2 + v.second**2,
        state_bounds={"rough": (-2, 2), "calm": (-1, 1)},
        input_bounds={"first": (-2, 2), "second": (-1, 1)},
    )
    tube = dr.TubeMPC(problem, NOISE, ambiguity=dr.KLBall(0.0), max_risk=0.1, steps=5, samples=500)
    plan = tube.plan([0.0, 0.3])
    for age in range(1, 5):
        plan = tube.plan(plan.states[1] + [0.0, 1e-15], previous=plan)
        assert plan.memory.nominal_plan.step == age
