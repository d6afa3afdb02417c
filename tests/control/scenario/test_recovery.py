"""A failed plan carries the plan that violates least."""

import pickle

import cloudpickle
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import stats
from scipy.optimize import linprog, minimize

import drmpc as dr
from benchmarks.race.plants import quadrotor
from models import masses, van_der_pol

LEAST = "the plan that violates least"
GAIN = -0.2
KINDS = {
    "shared": {},
    "feedback": {"policy": "feedback"},
    "recourse": {"policy": "recourse"},
    "ipopt": {"solver": "ipopt"},
    "discard": {"discard": 1},
    "robust cost": {"robust_cost": dr.KLBall(0.1)},
    "robust cvar": {"robust_cvar": dr.TotalVariationBall(0.1), "cvar_risk": 0.5},
}
DRAUGHTS = np.array([-0.1, 0.0, 0.05])


def room(*, degree=1.0, watt=1.0, euro=1.0, bend=0.0, **changes):
    """A heat pump with one step of dead time, in any units."""

    def step(v):
        heat = 1.5 * v.q / watt + bend * (v.q / watt) ** 2
        return {"T": v.T + 0.05 * (5 * degree - v.T) + (heat + v.w) * degree, "q": v.hp}

    options = {
        "stage_cost": lambda v: euro * (v.hp / watt + 0.01 * (v.hp / watt) ** 2),
        "constraints": {"cold": lambda v: 20 * degree <= v.T},
        "input_bounds": {"hp": (0, watt)},
    }
    model = dr.Model.discrete(step, states=["T", "q"], inputs=["hp"], parameters={"w": 0.0})
    return dr.ControlProblem(model, 10, **options | changes)


def heating(problem, kind="shared", unit=1.0, **options):
    if kind == "feedback":
        options["gain"] = [[GAIN * unit, 0.0]]
    return dr.ScenarioMPC(problem, dr.Uncertainty(constant={"w": DRAUGHTS}), **KINDS[kind] | options)


def recovery_of(mpc, x, **options):
    failed = mpc.plan(x, **options)
    recovery = failed.recovery
    assert not failed.solved
    assert (recovery.status, recovery.solved, recovery.step) == (dr.Status.RECOVERY, True, failed.step)
    assert (recovery.inputs >= mpc.problem.input_lower).all()
    assert (recovery.inputs <= mpc.problem.input_upper).all()
    return recovery


@pytest.mark.parametrize("bend", [0.0, 0.1])
@pytest.mark.parametrize("kind", KINDS)
def test_a_cold_room_is_heated_fully_until_it_is_warm_and_then_cheaply(kind, bend):
    mpc = heating(room(bend=bend), kind)
    x = np.array([16.0, 0.0])
    fastest = x.copy()
    plan = None
    while fastest[0] < 20:
        assert x[0] == pytest.approx(min(fastest[0], 20), abs=1e-5)
        plan = mpc.plan(x, previous=plan)
        plan = plan.recovery or plan
        assert not plan.is_recovery or plan.message.startswith(LEAST)
        x = mpc.problem.model.step(x, plan.u)
        fastest = mpc.problem.model.step(fastest, [1.0])
    assert plan.status is dr.Status.SOLVED
    assert x[0] >= 20
    assert plan.u < 0.8


def cold_room_by_lp(x, backoff=0.0):
    """The cheapest inputs among those of least violation, from two linear programs in (hp, excess)."""
    horizon = 10
    slopes = np.zeros((horizon + 1, horizon))
    free = np.full(horizon + 1, x[0])
    for k in range(horizon):
        free[k + 1] = 0.95 * free[k] + 0.25 + DRAUGHTS.min() + (1.5 * x[1] if k == 0 else 0)
        slopes[k + 1] = 0.95 * slopes[k] + 1.5 * (np.arange(horizon) == k - 1)
    rows = np.hstack([-slopes[2:], -np.eye(horizon - 1)])
    limits = free[2:] - 20 - backoff
    bounds = [(0, 1)] * horizon + [(0, None)] * (horizon - 1)
    violation = np.append(np.zeros(horizon), 0.5 ** (np.arange(2, horizon + 1) / horizon))
    least = linprog(violation, rows, limits, bounds=bounds).fun
    cost = np.append(np.ones(horizon), np.zeros(horizon - 1))
    return linprog(cost, np.vstack([rows, violation]), np.append(limits, least + 1e-9), bounds=bounds).x[
        :horizon
    ]


@pytest.mark.parametrize("solver", ["auto", "ipopt"])
@pytest.mark.parametrize(
    ("degree", "watt", "euro"),
    [(1, 1, 1), (1e-6, 1e6, 1e6), (1e6, 1e-6, 1e-6), (1e6, 1e6, 1e-6), (1e-6, 1e-6, 1e6)],
)
def test_it_is_the_linear_programs_solution_in_any_units(degree, watt, euro, solver):
    mpc = heating(room(degree=degree, watt=watt, euro=euro), solver=solver)
    recovery = recovery_of(mpc, [17 * degree, 0.2 * watt], backoff={"cold": 0.3 * degree})
    assert_allclose(recovery.inputs[:, 0] / watt, cold_room_by_lp([17.0, 0.2], backoff=0.3), atol=1e-5)


@pytest.mark.parametrize("kind", ["shared", "feedback"])
def test_it_is_a_plan_like_any_other(kind):
    mpc = heating(room(), kind)
    recovery = recovery_of(mpc, [17.0, 0.1], backoff={"cold": 0.1})
    rollout = recovery.rollout(recovery.draws)
    assert_allclose(rollout.margins.max(axis=2), recovery.margins, atol=1e-8)
    assert_allclose(rollout.states.mean(axis=2), recovery.states, atol=1e-8)
    assert rollout.costs.mean() == pytest.approx(recovery.cost)
    assert_array_equal(recovery.backoff["cold"], 0.1)
    assert recovery.planning_data == mpc.planning_data
    assert "'cold' is exceeded by 2.82 at step 2, its back-off of 0.1 included" in recovery.message

    copy, earlier = pickle.loads(cloudpickle.dumps((mpc, recovery)))  # noqa: S301
    following = recovery_of(mpc, recovery.states[1], previous=recovery)
    assert_array_equal(recovery_of(copy, recovery.states[1], previous=earlier).inputs, following.inputs)
    assert_array_equal(following.last_input, recovery.u)
    assert mpc.plan([17.0, 0.0], guess=recovery).recovery is not None
    assert mpc.replan(recovery, [17.0, 0.0], previous=None, parameters=None, backoff={}).recovery is None


@pytest.mark.parametrize("kind", ["shared", "recourse"])
def test_what_can_be_kept_is_kept(kind):
    recovery = recovery_of(heating(room(input_rate_bounds={"hp": (-0.3, 0.3)}), kind), [16.0, 0.0])
    assert_allclose(recovery.inputs[:4, 0], [0.3, 0.6, 0.9, 1.0], atol=1e-5)

    # A second input moves this row far, so in the sum alone the heat pump's share in it would count for little.
    model = dr.Model.linear([[0.9, 0.0], [0.0, 0.0]], [[1.0, 0.0], [1.0, 10.0]])
    limits = {"cold": lambda v: v.x[0] >= 5, "fuse": lambda v: v.x[1] <= 0.7}
    problem = dr.ControlProblem(model, 6, constraints=limits, input_bounds={"u": (0, 1)})
    recovery = recovery_of(dr.ScenarioMPC(problem, **KINDS[kind]), [0.0, 0.0])
    assert_allclose(recovery.inputs, [[0.7, 0.0]] * 6, atol=1e-5)


def test_a_large_linear_plant_needs_only_a_few_quadratic_programs():
    mpc = dr.ScenarioMPC(masses.problem(), masses.uncertainty(), scenarios=10)
    recovery = recovery_of(mpc, np.multiply(masses.x0, 5))
    assert recovery.solver == "qp"
    assert recovery.iterations < 20


def test_hard_rows_come_before_soft_ones_however_dear():
    limits = {"cold": lambda v: v.T >= 20, "quiet": dr.Constraint(lambda v: v.hp <= 0.1, soft=1e9)}
    recovery = recovery_of(heating(room(constraints=limits)), [17.0, 0.2])
    assert_allclose(recovery.inputs[:5, 0], cold_room_by_lp([17.0, 0.2])[:5], atol=1e-5)


def test_a_nonlinear_plant_violates_no_more_than_scipy_finds():
    problem = van_der_pol.problem(horizon=5)
    mpc = dr.ScenarioMPC(problem, van_der_pol.uncertainty(), scenarios=3)
    x = [2.5, 1.0]
    recovery = recovery_of(mpc, x)
    weights = 0.5 ** (np.arange(1, 6) / 5)

    def margins(inputs):
        return dr.Plan.create(problem, x, inputs, substeps=recovery.substeps).rollout(mpc.draws()).margins[0]

    found = minimize(
        lambda z: weights @ z[5:],
        np.append(np.zeros(5), np.full(5, 5.0)),
        method="SLSQP",
        bounds=[(problem.input_lower[0], problem.input_upper[0])] * 5 + [(0, None)] * 5,
        constraints={"type": "ineq", "fun": lambda z: (z[5:, None] - margins(z[:5])).ravel()},
        options={"ftol": 1e-10},
    )
    assert found.fun > 0.1
    assert weights @ np.maximum(margins(recovery.inputs).max(axis=1), 0) == pytest.approx(found.fun, rel=1e-4)


@pytest.mark.parametrize(("options", "noise"), [({}, 0.05), ({"policy": "feedback"}, 0.3)])
def test_an_unstable_plant_whose_scenarios_drift_apart_is_brought_back_and_held(options, noise):
    bounds = {"input_bounds": {"u": (-1, 1)}, "state_bounds": {"x": (-2, 2)}}
    problem = dr.ControlProblem(
        dr.Model.linear(1.3, 1.0, 1.0), 25, stage_cost=lambda v: v.x**2 + v.u**2, **bounds
    )
    mpc = dr.ScenarioMPC(problem, dr.Uncertainty(per_step={"w": stats.norm(0, noise)}), **options)
    x = np.array([2.6])
    plan = None
    path = []
    for _ in range(8):
        plan = mpc.plan(x, previous=plan)
        plan = plan.recovery or plan
        assert not plan.is_recovery or plan.message.startswith(LEAST)
        x = problem.model.step(x, plan.u)
        path.append(x[0])
    assert_allclose(path[:3], [2.38, 2.094, 1.7222], atol=1e-6)
    assert np.abs(path[3:]).max() < 1.5


@pytest.mark.parametrize("kind", ["shared", "recourse", "ipopt", "robust cvar"])
@pytest.mark.parametrize("limit", [{"max_iterations": 1}, {"max_iterations": 4}, {"time_limit": 1e-9}])
def test_a_budget_bounds_the_whole_call_and_still_gives_an_input(limit, kind):
    mpc = heating(room(bend=0.1), kind, **limit)
    previous = None
    for _ in range(2):
        failed = mpc.plan([10.0, 0.0], previous=previous)
        previous = failed.recovery
        assert failed.iterations + previous.iterations <= limit.get("max_iterations", 0)
        assert previous.u == pytest.approx([1.0], abs=1e-6)
    assert "max_iterations" in limit or "too little budget, so this is the best at hand" in previous.message


def test_a_model_without_a_value_falls_back_on_the_earlier_plan_or_the_last_input():
    model = dr.Model.discrete(lambda v: {"x": v.x**0.5 + v.u}, states=["x"], inputs=["u"])
    options = {"input_bounds": {"u": (0.5, 3)}, "state_bounds": {"x": (None, 9)}}
    mpc = dr.ScenarioMPC(dr.ControlProblem(model, 3, stage_cost=lambda v: (v.x - 4) ** 2 + v.u**2, **options))
    first = mpc.plan([1.0])
    recovery = recovery_of(mpc, [-1.0], previous=first)
    assert "the earlier plan" in recovery.message
    assert_array_equal(recovery.inputs, first.inputs[[1, 2, 2]])
    lost = dr.Plan.create(mpc.problem, [1.0], None, dr.Status.FAILED).applied([7.0])
    assert_array_equal(recovery_of(mpc, [-1.0], previous=lost).u, [3.0])


def test_a_tie_break_that_wanders_is_cut_short():
    # Far above its ceiling, a quadrotor can only cut its thrust. Its attitude then has no effect, and is a saddle.
    above = np.zeros(12)
    above[:3] = [1.0, 1.0, 1.5]
    recovery = dr.ScenarioMPC(quadrotor().problem).plan(above).recovery
    assert LEAST in recovery.message
    assert recovery.u[0] == pytest.approx(0, abs=1e-6)
    assert recovery.iterations < 150


def test_a_cost_without_a_value_leaves_the_least_violation():
    problem = room(stage_cost=lambda v: (v.T - 19) ** 0.5)
    recovery = recovery_of(heating(problem), [16.0, 0.0])
    assert recovery.message.startswith(LEAST)
    assert_allclose(recovery.inputs[:5], 1.0)
