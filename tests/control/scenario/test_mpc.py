"""What `ScenarioMPC` promises besides optimality."""

import pickle

import cloudpickle
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import stats

import drmpc as dr
from models import building, cart_pole, masses, van_der_pol, vehicle

POLICIES = pytest.mark.parametrize("policy", ["shared", "feedback", "recourse"])
PLANTS = pytest.mark.parametrize("plant", [van_der_pol, building])
PROBLEM = van_der_pol.problem()
NOISE = van_der_pol.uncertainty()
X0 = van_der_pol.x0


def controller(plant=van_der_pol, **options):
    return dr.ScenarioMPC(plant.problem(), plant.uncertainty(), **{"scenarios": 10} | options)


@POLICIES
@PLANTS
def test_the_same_arguments_give_the_same_plan(plant, policy):
    mpc = controller(plant, policy=policy, fresh=True)
    first = mpc.plan(plant.x0)
    second = mpc.plan(first.states[1], previous=first)
    mpc.plan(np.multiply(plant.x0, 1.02), previous=second, backoff={mpc.problem.rows[0]: 0.1})
    mpc.plan(first.states[1], guess=second)
    copy, earlier = pickle.loads(cloudpickle.dumps((mpc, first)))  # noqa: S301
    assert_array_equal(mpc.plan(plant.x0).inputs, first.inputs)
    assert_array_equal(mpc.plan(first.states[1], previous=first).inputs, second.inputs)
    assert_array_equal(copy.plan(first.states[1], previous=earlier).inputs, second.inputs)


@pytest.mark.parametrize("policy", ["shared", "feedback"])
@pytest.mark.parametrize("plant", [van_der_pol, vehicle, building, masses])
def test_a_rollout_of_its_own_scenarios_reproduces_the_plan(plant, policy):
    mpc = controller(plant, policy=policy)
    plan = mpc.plan(plant.x0)
    plan = mpc.plan(plan.states[1], previous=plan)
    rollout = plan.rollout(mpc.draws(1))
    problem = mpc.problem
    assert_allclose(rollout.margins.max(axis=2), plan.margins, atol=1e-7)
    assert (rollout.margins <= problem.tolerances[:, None, None]).all()
    assert_allclose(rollout.states.mean(axis=2), plan.states, atol=1e-7)
    assert rollout.costs.mean() == pytest.approx(plan.cost, rel=1e-7)


def test_an_undisturbed_plant_rides_its_limit_without_violating_it():
    mpc = dr.ScenarioMPC(PROBLEM)
    x = np.array(X0)
    plan = None
    margins = []
    for _ in range(20):
        plan = mpc.plan(x, previous=plan)
        x = PROBLEM.model.step(x, plan.u, substeps=plan.substeps)
        margins.append(x[0] - 1.5)
    assert -1e-6 < max(margins) <= PROBLEM.tolerances[0]


@POLICIES
def test_backoff_moves_the_plan_but_not_the_margins_zero(policy):
    mpc = controller(policy=policy)
    first = mpc.plan(X0, previous=mpc.plan(X0))
    again = mpc.plan(X0, guess=first, backoff={"wall": 0.2})
    assert again.margins[0].max() == pytest.approx(-0.2, abs=1e-6)
    assert (again.step, again.backoff["wall"].tolist()) == (1, [0.2] * 10)
    assert mpc.plan(X0, guess=first).iterations == 1


def test_a_moving_limit_lines_up_in_plan_and_plant():
    model = dr.Model.discrete(lambda v: {"x": v.u}, states=["x"], inputs=["u"], parameters={"top": 0}, dt=0.5)
    options = {"constraints": {"top": lambda v: v.x <= v.top}, "profiles": {"top": lambda t: 2 * t}}
    mpc = dr.ScenarioMPC(dr.ControlProblem(model, 3, stage_cost=lambda v: (v.u - 99) ** 2, **options))
    second = mpc.plan([1], previous=mpc.plan([0]))
    assert_allclose(second.states[1:, 0], [2, 3, 4])
    assert_allclose(second.rollout(mpc.draws()).margins, 0, atol=1e-8)
    assert_allclose(mpc.plan([1], previous=second, parameters={"top": [0, 7, 8, 9]}).inputs[:, 0], [7, 8, 9])


def test_rate_limits_start_from_the_input_really_applied():
    mpc = dr.ScenarioMPC(PROBLEM.replace(input_rate_bounds={"force": (-3, 3)}, constraints=None))
    first = mpc.plan(X0)
    after = [mpc.plan(X0, previous=previous).u for previous in (first, first.applied([-10]))]
    assert_allclose([first.u, *after], [[3], [6], [-7]], atol=1e-7)


def test_a_coarse_step_is_refined_for_the_plan():
    model = dr.Model.continuous(lambda v: {"x": -(v.x**3) + v.u}, states=["x"], inputs=["u"], dt=1)
    problem = dr.ControlProblem(
        model, 4, stage_cost=lambda v: (v.x - 3) ** 2 + 1e-6 * v.u**2, input_bounds={"u": (0, 40)}
    )
    plan = dr.ScenarioMPC(problem).plan([0])
    assert plan.u == pytest.approx([27], rel=2e-3)
    assert plan.substeps >= 16


@POLICIES
@pytest.mark.parametrize(
    ("plant", "x", "row"), [(van_der_pol, [3, 0], "wall"), (building, [40, 40, 30], "warm")]
)
def test_an_infeasible_problem_names_constraint_step_scenario_and_size(plant, x, row, policy):
    mpc = controller(plant, policy=policy)
    plan = mpc.plan(x)
    assert (plan.status, plan.solved, plan.margins) == (dr.Status.INFEASIBLE, False, None)
    assert plan.solver != "ipopt"
    with pytest.raises(dr.SolverError, match=rf"'{row}' is exceeded by [\d.]+ at step 1 in scenario \d"):
        _ = plan.u
    assert mpc.plan(plant.x0, previous=plan).step == 1
    assert mpc.plan(plant.x0, previous=plan).solved


@POLICIES
def test_the_reported_size_is_the_least_violation(policy):
    options = {"input_bounds": {"u": (-1, 1)}, "state_bounds": {"x": (None, 2)}}
    problem = dr.ControlProblem(dr.Model.linear(1.0, 1.0, 1.0), 4, stage_cost=lambda v: v.u**2, **options)
    noise = dr.Uncertainty(constant={"w": [0.0, 0.5, 0.1]})
    plan = dr.ScenarioMPC(problem, noise, scenarios=3, policy=policy).plan([5])
    assert "'x_upper' is exceeded by 2.5 at step 1 in scenario 1" in plan.message


def test_an_unstable_plant_with_shared_inputs_points_to_feedback():
    options = {"input_bounds": {"u": (-1, 1)}, "state_bounds": {"x": (-2, 2)}}
    problem = dr.ControlProblem(
        dr.Model.linear(1.3, 1.0, 1.0), 25, stage_cost=lambda v: v.x**2 + v.u**2, **options
    )
    noise = dr.Uncertainty(per_step={"w": stats.norm(0, 0.05)})
    assert "policy='feedback'" in dr.ScenarioMPC(problem, noise).plan([0.1]).message
    assert dr.ScenarioMPC(problem, noise, policy="feedback").plan([0.1]).solved


def test_feedback_saturates_outside_its_scenarios():
    mpc = controller(cart_pole, policy="feedback")
    storm = dr.Uncertainty(per_step={"bump": stats.norm(0, 5)}).draw(mpc.problem.model, 200, 20, 0)
    inputs = mpc.plan(cart_pole.x0).rollout(storm).inputs
    assert np.abs(inputs[10:]).max() == 10


def test_recourse_vouches_for_its_first_step_only():
    assert (controller(policy="recourse").plan(X0).scope, controller().plan(X0).scope) == (
        "first_step",
        "plan",
    )


@pytest.mark.parametrize(("drawn", "solver"), [({}, "sqp"), ({"b": [1.0, 1.0]}, "ipopt")])
def test_another_method_takes_over_where_condensing_cannot_work(drawn, solver):
    model = dr.Model.discrete(
        lambda v: {"x": 2 * v.x + (v.b if drawn else 1) * v.u},
        states=["x"],
        inputs=["u"],
        parameters={"b": 1},
    )
    problem = dr.ControlProblem(model, 40, stage_cost=lambda v: v.x**2 + v.u**2)
    plan = dr.ScenarioMPC(problem, dr.Uncertainty(constant=drawn), scenarios=2).plan([1])
    assert (plan.solver, plan.cost) == (solver, pytest.approx(2 + 5**0.5))


@POLICIES
def test_a_cost_without_a_minimum_or_a_value_gives_no_plan(policy):
    endless = dr.ControlProblem(dr.Model.linear(1.0, 1.0), 3, stage_cost=lambda v: v.u)
    assert "falls without end" in dr.ScenarioMPC(endless, policy=policy, solver="sqp").plan([0]).message
    undefined = endless.replace(stage_cost=lambda v: v.x**0.5 + v.u**2)
    assert (
        dr.ScenarioMPC(undefined, policy=policy, gain=[[-1]] if policy == "feedback" else None)
        .plan([-1])
        .status
        is dr.Status.FAILED
    )


@POLICIES
def test_a_budget_gives_a_feasible_plan_or_none(policy):
    x = [12, 0, 0, 10]
    statuses = []
    for iterations in (1, 3, 5, 50):
        mpc = controller(vehicle, policy=policy, max_iterations=iterations)
        plan = mpc.plan(x)
        statuses.append(plan.status)
        assert plan.iterations <= iterations
        if plan.solved:
            margins = plan.rollout(mpc.draws(), steps=1 if policy == "recourse" else None).margins
            assert margins.max() <= 1e-8
    assert statuses[2:] == [dr.Status.FEASIBLE, dr.Status.SOLVED]
    late = controller(vehicle, policy=policy, time_limit=1e-9).plan(x)
    assert late.status is dr.Status.OUT_OF_BUDGET
    with pytest.raises(dr.SolverError, match=r"budget ran out.*clearance"):
        _ = late.u


def test_no_time_at_all_still_follows_a_previous_plan_that_holds():
    problem = PROBLEM.replace(constraints={"wall": lambda v: v.position <= 50})
    first = dr.ScenarioMPC(problem).plan(X0)
    plan = dr.ScenarioMPC(problem, time_limit=1e-9).plan(first.states[1], previous=first)
    assert (plan.status, plan.iterations) == (dr.Status.FEASIBLE, 0)
    assert_allclose(plan.inputs[:-1], first.inputs[1:])


def test_one_iteration_per_step_accumulates_into_a_plan():
    mpc = controller(vehicle, max_iterations=1)
    plan = None
    for _ in range(30):
        plan = mpc.plan([12, 0, 0, 10], guess=plan)
    assert plan.cost == pytest.approx(controller(vehicle).plan([12, 0, 0, 10]).cost, rel=1e-4)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"policy": "recurse"}, "Did you mean 'recourse'"),
        ({"scenarios": 0}, "at least 1"),
        ({"scenarios": 10**7}, "limited to"),
        ({"scenarios": 2.5}, "whole number"),
        ({"gain": [[1, 1]]}, "only with policy='feedback'"),
        ({"gain": [1, 1, 1], "policy": "feedback"}, r"\(1, 2\)"),
        ({"gain": [20, 5], "policy": "feedback"}, "pass -K"),
        ({"weights": [1, 2]}, "each of the 10"),
        ({"weights": [-1] * 10}, "negative"),
        ({"discard": 10}, "below the 10"),
        ({"risk": 0.1}, "no scenarios"),
        ({"time_limit": 0}, "more than 0"),
        ({"seed": -1}, "seed"),
    ],
)
def test_bad_options(options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        controller(**options).plan(X0)


@pytest.mark.parametrize(
    ("x", "options", "message"),
    [
        ([np.nan, 0], {}, "NaN"),
        ([1, 2, 3], {}, "2 entries"),
        ({"position": 1}, {}, "lacks a value for velocity"),
        (X0, {"previous": np.zeros(1)}, "Plan of the step before"),
        (X0, {"backoff": {"wal": 0.1}}, "Did you mean 'wall'"),
        (X0, {"backoff": np.zeros(10)}, "shape"),
        (X0, {"parameters": {"gusts": 1}}, "Did you mean 'gust'"),
        (X0, {"parameters": {"damping": 1}}, "would replace the known value"),
    ],
)
def test_bad_arguments_of_plan(x, options, message):
    mpc = dr.ScenarioMPC(PROBLEM, dr.Uncertainty(constant={"damping": stats.uniform()}))
    with pytest.raises((ValueError, TypeError), match=message):
        mpc.plan(x, **options)


@POLICIES
@pytest.mark.parametrize("plant", [lambda v: {"x": v.u}, lambda v: {"x": v.u + 1e-9 * v.u**3}])
def test_an_unbounded_input_that_rests_at_round_off_can_still_move(plant, policy):
    model = dr.Model.discrete(plant, states=["x"], inputs=["u"])
    options = {"state_bounds": {"x": (None, -2)}, "initial_input": [1e-14]}
    problem = dr.ControlProblem(model, 2, stage_cost=lambda v: v.u**2, **options)
    plan = dr.ScenarioMPC(problem, policy=policy, gain=[[0]] if policy == "feedback" else None).plan([0])
    assert plan.u == pytest.approx([-2])
