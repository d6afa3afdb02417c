"""Move blocking against programs in which explicit equalities hold the inputs."""

import casadi as ca
import cvxpy as cp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import stats

import drmpc as dr
from drmpc.control.solvers.compiled.active_set import ActiveSet
from models import van_der_pol
from tests.control.reference import assert_optimal

POLICIES = pytest.mark.parametrize("policy", ["shared", "feedback", "recourse"])
A = np.array([[1.0, 0.5], [0.0, 1.0]])
B = np.array([[0.125, 0.2], [0.5, -0.1]])
CART = dr.ControlProblem(
    dr.Model.linear(A, B, np.eye(2), states={"x": 2}, inputs={"u": 2}, disturbances={"w": 2}),
    horizon=7,
    stage_cost=lambda v: (v.x[0] - 2) ** 2 + 0.1 * ca.sumsqr(v.u),
    terminal_cost=lambda v: ca.sumsqr(v.x),
    constraints={"wall": lambda v: v.x[0] <= 1},
    input_bounds={"u": (-1, 1)},
    blocks=[2, 1, 3],
)
# Its mean is not 0, so feedback on the state differs from feedback on the distance from the mean.
DRIFT = dr.Uncertainty(per_step={"w": stats.norm(0.03, 0.03)}, initial_state={"x": stats.norm(0, 0.02)})
OSCILLATOR = van_der_pol.problem(horizon=6).replace(
    blocks=[1, 2, 3], input_rate_costs={"force": 0.01}, input_rate_bounds={"force": (-15, 15)}
)
GUSTS = dr.Uncertainty(constant={"damping": stats.uniform(0.05, 0.1)}, per_step={"gust": stats.norm(0.5, 1)})


def assert_held(plan):
    blocks = plan.problem.block_of_step
    assert_array_equal(plan.inputs, plan.inputs[np.searchsorted(blocks, blocks)])


def cart_program(mpc, plan):
    """Each scenario's cost and positions, the mean inputs, and the constraints without the wall."""
    draws = plan.draws
    weights = mpc.weights
    states = [cp.Variable((2, draws.count)) for _ in range(8)]
    inputs = [cp.Variable((2, draws.count)) for _ in range(7)]
    constraints = [states[0] == plan.x[:, None] + draws.initial_state]
    costs = cp.sum(cp.square(states[-1]), axis=0)
    spread = np.eye(draws.count) - np.outer(weights, np.ones(draws.count))
    for step, u in enumerate(inputs):
        x = states[step]
        constraints += [states[step + 1] == A @ x + B @ u + draws.per_step[step], cp.abs(u) <= 1]
        costs += cp.square(x[0] - 2) + 0.1 * cp.sum(cp.square(u), axis=0)
        if mpc.policy == "shared" or step == 0:
            constraints.append(u @ spread == 0)
        elif mpc.policy == "feedback":
            constraints.append((u - plan.policy.gain @ x) @ spread == 0)
        if step in (1, 4, 5, 6):
            change = u - inputs[step - 1]
            constraints.append(change == 0 if mpc.policy == "recourse" else change @ weights == 0)
    return costs, cp.vstack([x[0] for x in states[1:]]), cp.vstack([u @ weights for u in inputs]), constraints


def assert_solves(plan, cost, inputs, constraints):
    program = cp.Problem(cp.Minimize(cost), constraints)
    program.solve(cp.CLARABEL)
    assert plan.status is dr.Status.SOLVED
    assert_allclose(plan.cost, program.value, rtol=1e-5)
    assert_allclose(plan.inputs, inputs.value, atol=2e-3)
    assert_held(plan)


@POLICIES
@pytest.mark.parametrize("solver", ["sqp", "ipopt"])
def test_a_linear_plant_agrees_with_cvxpy_after_a_shifted_start(solver, policy):
    mpc = dr.ScenarioMPC(CART, DRIFT, weights=[1, 2, 3, 4], policy=policy, solver=solver)
    plan = mpc.plan([-0.5, 0.3], previous=mpc.plan([-1.0, 0.0]))
    costs, positions, inputs, constraints = cart_program(mpc, plan)
    assert_solves(plan, costs @ mpc.weights, inputs, [*constraints, positions <= 1])
    assert plan.solver == {"sqp": "sqp" if policy == "recourse" else "qp", "ipopt": "ipopt"}[solver]


@pytest.mark.parametrize("policy", ["shared", "feedback"])
def test_the_robust_program_agrees_with_cvxpy(policy):
    ball = dr.TotalVariationBall(0.1)
    mpc = dr.ScenarioMPC(
        CART, DRIFT, scenarios=6, policy=policy, robust_cost=ball, robust_cvar=ball, cvar_risk=0.5
    )
    plan = mpc.plan([-0.5, 0.3])
    costs, positions, inputs, constraints = cart_program(mpc, plan)

    def worst_tail(values, share):
        """The ball moves a tenth of the mass from the lowest values to the highest."""
        level = cp.Variable()
        largest = 6 * (share - 0.1) * level + cp.sum(cp.pos(values - level))
        return (0.1 * cp.max(values) + largest / 6) / share

    constraints += [worst_tail(position, 0.5) <= 1 for position in positions]
    assert_solves(plan, worst_tail(costs, 1.0), inputs, constraints)


@POLICIES
@pytest.mark.parametrize("solver", ["sqp", "ipopt"])
def test_a_nonlinear_plant_with_rates_agrees_with_the_literal_program(solver, policy):
    mpc = dr.ScenarioMPC(OSCILLATOR, GUSTS, scenarios=3, policy=policy, solver=solver)
    first = mpc.plan(van_der_pol.x0, guess=np.arange(6.0))
    plan = mpc.plan(first.states[1], previous=first, backoff={"wall": 0.02})
    assert_optimal(mpc, plan)
    assert_held(plan)


@pytest.mark.parametrize("policy", ["shared", "recourse"])
@pytest.mark.parametrize("solver", ["sqp", "ipopt"])
def test_a_held_input_may_lie_right_on_its_rate_bound(solver, policy):
    rising = CART.replace(input_rate_bounds={"u": (0, None)}, initial_input=[-1, -1])
    mpc = dr.ScenarioMPC(rising, DRIFT, scenarios=1, policy=policy, solver=solver)
    plan = mpc.plan([-0.5, 0.3])
    costs, positions, inputs, constraints = cart_program(mpc, plan)
    assert_solves(plan, costs[0], inputs, [*constraints, positions <= 1, cp.diff(inputs) >= 0])


@pytest.mark.parametrize("problem", [CART, CART.replace(constraints={"wall": lambda v: v.x[0] ** 3 <= 1})])
def test_the_qp_has_one_decision_for_each_block_and_input(problem, monkeypatch):
    sizes = set()
    build = ActiveSet.__init__
    monkeypatch.setattr(ActiveSet, "__init__", lambda qp, size: sizes.add(size) or build(qp, size))
    assert dr.ScenarioMPC(problem.replace(), DRIFT, scenarios=3, policy="feedback").plan([-0.5, 0.3]).solved
    assert sizes == {3 * 2}


@POLICIES
@pytest.mark.parametrize("iterations", [None, 1])
def test_a_recovery_holds_its_inputs(policy, iterations):
    mpc = dr.ScenarioMPC(CART, DRIFT, scenarios=3, policy=policy, max_iterations=iterations)
    earlier = dr.ScenarioMPC(CART.replace(blocks=None)).plan([0.0, 2.0])
    failed = mpc.plan([0.9, 2.0], previous=earlier)
    assert not failed.solved
    assert_held(failed.recovery)


def test_blocks_count_for_the_scenarios_the_size_limit_and_the_record():
    sized = dr.ScenarioMPC(CART, DRIFT, risk=0.2)
    assert sized.scenarios == dr.scenario_count(risk=0.2, confidence=0.99, decisions=6)
    assert sized.settings()["blocks"] == [2, 1, 4]
    wide = dr.ControlProblem(
        dr.Model.linear(0.5, np.ones((1, 5))), 500, stage_cost=lambda v: (v.x - 1) ** 2, blocks=[1, 9, 90]
    )
    assert_allclose(dr.ScenarioMPC(wide).plan([1.0]).inputs.sum(axis=1), 0.5, atol=1e-6)
    with pytest.raises(ValueError, match="each block counts as one step"):
        dr.ScenarioMPC(wide.replace(blocks=None), dr.Uncertainty(), robust_cost=dr.KLBall(0.1))


def test_a_tube_refuses_blocks():
    noise = dr.Uncertainty(per_step={"w": stats.norm(0, 0.01)})
    with pytest.raises(ValueError, match="there are no blocks"):
        dr.TubeMPC(CART, noise, ambiguity=dr.MMDBall(0.01), max_risk=0.05, steps=10)
