"""A status is checked, not assumed: kinks, plants at rest, cold starts and values that are not finite."""

import casadi as ca
import numpy as np
import pytest
from numpy.testing import assert_allclose

import drmpc as dr
from benchmarks.control.random_problems import count_outcomes

SUM = dr.Model.linear(A=1, B=1)  # x⁺ = x + u
POLICIES = ["shared", "feedback", "recourse"]
# An optimum of 0, inputs that are round-off or grow, units far from 1, and steps that cross a kink.
HARD_SEEDS = [152, 332, 343, 534, 730, 900, 930, 1303, 2309, 3175]
ON_KINK = dr.ControlProblem(SUM, 3, stage_cost=lambda v: ca.fabs(v.x - 1), input_bounds={"u": (-50, 50)})


def test_random_convex_problems_match_cvxpy():
    assert set(count_outcomes([4091, 4179, 30186, 40045, 40076], family="options")) == {
        "SOLVED",
        "INFEASIBLE",
    }
    assert set(count_outcomes([*range(3), *HARD_SEEDS])) == {"SOLVED", "INFEASIBLE"}


@pytest.mark.parametrize(
    ("cost", "u", "least"),
    [
        (lambda v: ca.fabs(v.x - 1), 1, 1),
        (lambda v: ca.fmax(0, v.x - 5) - v.x / 2, 5, -5),
        (lambda v: -ca.fmin(v.x, 4 - v.x), 2, -4),
        (lambda v: ca.fabs(v.x - 21) + 0.01 * v.u**2, 21, 25.41),
    ],
)
def test_a_kink_does_not_pass_for_a_quadratic(cost, u, least):
    plan = dr.ScenarioMPC(ON_KINK.replace(stage_cost=cost)).plan([0.0])
    assert plan.status is dr.Status.SOLVED
    assert_allclose([plan.u[0], plan.cost], [u, least], atol=1e-6)


@pytest.mark.parametrize("options", [{"solver": "sqp"}, {"max_iterations": 50}, {"solver": "ipopt"}])
def test_every_solver_reports_the_users_own_cost_at_a_kink(options):
    plan = dr.ScenarioMPC(ON_KINK, **options).plan([0.0])
    assert plan.cost == pytest.approx(np.abs(plan.states[:-1] - 1).sum())
    assert plan.status is dr.Status.SOLVED
    assert plan.cost == pytest.approx(1, abs=1e-6)


def test_a_negative_price_on_a_kink_is_not_taken_for_convex():
    model = dr.Model.discrete(
        lambda v: {"x": v.x + v.u}, states=["x"], inputs=["u"], parameters={"price": -1.0}
    )
    problem = dr.ControlProblem(model, 2, stage_cost=lambda v: v.price * ca.fabs(v.u) + v.u**2)
    plan = dr.ScenarioMPC(problem).plan([0.0])
    assert_allclose([abs(plan.u[0]), plan.cost], [0.5, -0.5], atol=1e-6)


def test_a_recovery_is_exact_on_a_kink():
    problem = ON_KINK.replace(constraints={"band": lambda v: ca.fabs(v.x) <= 2}, input_bounds={"u": (-3, 3)})
    failed = dr.ScenarioMPC(problem).plan([6.0])
    assert failed.status is dr.Status.INFEASIBLE
    assert_allclose(failed.recovery.states[:3, 0], [6, 3, 1], atol=1e-6)
    assert_allclose(failed.recovery.margins[0, :2], [1, -1], atol=1e-6)


@pytest.mark.parametrize("policy", POLICIES)
@pytest.mark.parametrize("cubic", [0, 0.1])
def test_an_input_without_bounds_wakes_from_rest(policy, cubic):
    model = dr.Model.discrete(lambda v: {"x": v.x + v.u - cubic * v.x**3}, states=["x"], inputs=["u"])
    problem = dr.ControlProblem(
        model, 3, stage_cost=lambda v: (v.x - 999) ** 2 + v.u**2, constraints={"wall": lambda v: v.x <= 0}
    )
    mpc = dr.ScenarioMPC(problem, policy=policy)
    rest = mpc.plan([0.0])
    for backoff in (2.0, -1.0):
        for start in ({"previous": rest}, {"guess": rest}):
            plan = mpc.plan([0.0], backoff={"wall": backoff}, **start)
            assert plan.status is dr.Status.SOLVED
            assert_allclose(plan.u, [-backoff], atol=1e-6)


@pytest.mark.parametrize(
    ("cost", "best"),
    [
        (lambda v: 100 * v.fuel - v.x, [0, 1]),
        (lambda v: 100 * v.fuel + (2 - v.x) ** 4, [0, 1]),
        (lambda v: 100 * v.fuel - v.x + 0.1 * ca.fabs(v.u), [0, 1]),
        (lambda v: -v.fuel + v.u**2 / 8, [3, -2]),  # Only the limit pulls on u.
    ],
)
def test_round_off_in_an_input_is_no_unit_beside_a_steep_one(cost, best):
    model = dr.Model.discrete(lambda v: {"x": v.fuel + v.u}, states=["x"], inputs=["fuel", "u"])
    problem = dr.ControlProblem(
        model, 2, stage_cost=cost, input_bounds={"fuel": (0, 3)}, state_bounds={"x": (None, 1)}
    )
    mpc = dr.ScenarioMPC(problem)
    for round_off in (-1e-14, 1e-30):
        plan = mpc.plan([0.0], guess=np.tile([0, round_off], (2, 1)))
        assert plan.status is dr.Status.SOLVED
        assert_allclose(plan.u, best, atol=1e-6)


@pytest.mark.parametrize("policy", POLICIES)
@pytest.mark.parametrize("bend", [0.0, 1e-9])
def test_an_input_that_has_settled_to_round_off_still_avoids_a_penalty(policy, bend):
    model = dr.Model.discrete(lambda v: {"x": v.u + bend * v.u**3}, states=["x"], inputs=["u"])
    problem = dr.ControlProblem(
        model,
        2,
        stage_cost=lambda v: v.u**2,
        terminal_cost=lambda v: 0 * v.x,
        constraints={"limit": dr.Constraint(lambda v: v.x <= 1, soft=3.0)},
    )
    mpc = dr.ScenarioMPC(problem, policy=policy, gain=[[0.0]] if policy == "feedback" else None)
    plan = mpc.plan([0.0], guess=[1e-20, -1e-20], backoff={"limit": 3.0})
    assert plan.status is dr.Status.SOLVED
    assert_allclose(plan.inputs, -1.5, atol=1e-5)  # The least of u² + 3 (u + 2)


def test_a_band_of_no_width_is_feasible_under_a_linear_cost():
    model = dr.Model.discrete(lambda v: {"T": v.T + 0.05 * (5 - v.T) + 1.5 * v.u}, states=["T"], inputs=["u"])
    held = [1, 2, 3, 5, 6, 7, 9, 10, 11]
    hold = dr.Constraint(lambda v: v.u - v.previous.u, lower=0, upper=0, steps=held)
    problem = dr.ControlProblem(
        model,
        12,
        stage_cost=lambda v: v.u,
        input_bounds={"u": (0, 1)},
        constraints={"cold": lambda v: v.T >= 20, "hold": hold},
    )
    plan = dr.ScenarioMPC(problem).plan([20.5])
    assert plan.status is dr.Status.SOLVED
    assert_allclose(plan.inputs, dr.ScenarioMPC(problem, solver="ipopt").plan([20.5]).inputs, atol=1e-6)


@pytest.mark.parametrize("policy", POLICIES)
def test_bounds_of_1e20_are_none(policy):
    free = dr.ControlProblem(SUM, 3, stage_cost=lambda v: ca.cosh(v.x - 1) + v.u**2)
    huge = free.replace(input_bounds={"u": (-1e20, 1e20)}, state_bounds={"x": (-1e20, 1e20)})
    plans = [dr.ScenarioMPC(problem, policy=policy).plan([0.0]) for problem in (free, huge)]
    assert_allclose(plans[1].inputs, plans[0].inputs, atol=1e-5)


def test_minimum_time_solves_from_cold():
    model = dr.Model.continuous(
        lambda v: {"p": v.T * v.s, "s": v.T * v.u}, states=["p", "s"], inputs=["u", "T"], dt=0.1
    )
    goal = dr.Constraint(lambda v: ca.vertcat(v.p - 1, v.s), lower=-1e-4, upper=1e-4, terminal=True)
    bounds = {"u": (-1, 1), "T": (0.1, 10)}
    problem = dr.ControlProblem(
        model, 10, stage_cost=lambda v: v.T / 10, input_bounds=bounds, constraints={"goal": goal}
    )
    assert dr.ScenarioMPC(problem).plan([0.0, 0.0]).cost == pytest.approx(2, abs=1e-3)


@pytest.mark.parametrize("policy", POLICIES)
def test_a_cold_start_passes_an_obstacle_and_a_guess_chooses_the_side(policy):
    problem = dr.ControlProblem(
        dr.Model.linear(A=np.eye(2), B=0.3 * np.eye(2)),
        20,
        stage_cost=lambda v: ca.sumsqr(v.x - ca.DM([4, 0])) + 0.1 * ca.sumsqr(v.u),
        input_bounds={"u": (-1, 1)},
        constraints={"clear": lambda v: ca.sumsqr(v.x - ca.DM([2, 0])) >= 0.25},
    )
    mpc = dr.ScenarioMPC(problem, policy=policy)
    assert_allclose(mpc.plan([0.0, 0.0]).states[-1], [4, 0], atol=0.01)
    for side in (-1, 1):
        plan = mpc.plan([0.0, 0.0], guess=np.tile([0.7, 0.4 * side], (20, 1)))
        assert (side * plan.states[:, 1]).max() > 0.45
    with pytest.raises(ValueError, match=r"shape \(horizon, nu\) = \(20, 2\)"):
        mpc.plan([0.0, 0.0], guess=np.zeros((2, 20)))


def test_a_tank_has_a_plan_from_empty():
    tank = dr.Model.continuous(lambda v: {"h": v.u - 0.5 * ca.sqrt(v.h)}, states=["h"], inputs=["u"], dt=0.5)
    problem = dr.ControlProblem(tank, 6, stage_cost=lambda v: (v.h - 1) ** 2, input_bounds={"u": (0, 2)})
    plan = dr.ScenarioMPC(problem).plan([0.0])
    assert plan.status is dr.Status.SOLVED
    # Full flow, and then the outflow at level 1.
    assert_allclose(plan.inputs[[0, 3], 0], [2, 0.5], atol=1e-3)


def test_a_nan_names_its_equation():
    model = dr.Model.continuous(
        lambda v: {"a": v.b + v.u, "b": ca.log(v.a)}, states=["a", "b"], inputs=["u"], dt=0.1
    )
    plan = dr.ScenarioMPC(dr.ControlProblem(model, 2, stage_cost=lambda v: v.u**2)).plan([-1.0, 0.0])
    assert plan.message.startswith("the equation of 'b' is not finite at step 0")
    plan = dr.ScenarioMPC(ON_KINK.replace(stage_cost=lambda v: ca.log(v.x))).plan([-1.0])
    assert plan.message.startswith("stage_cost is not finite at step 0")


def test_a_start_at_rest_is_no_optimum_once_the_state_has_jumped():
    """The quartic has neither slope nor curvature at the old states, so the first step moves no input."""
    problem = dr.ControlProblem(dr.Model.linear(A=1, B=1), 2, stage_cost=lambda v: v.x**4 + 2 * v.u**2)
    mpc = dr.ScenarioMPC(problem)
    plan = mpc.plan([2.0], previous=mpc.plan([0.0]))
    assert plan.u == pytest.approx([-1.0], abs=1e-4)  # 4 (2 + u)³ + 4 u = 0
