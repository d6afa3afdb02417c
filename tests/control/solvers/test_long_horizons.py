"""Programs that go to a Riccati recursion, against IPOPT and against their condensed form."""

import casadi as ca
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import linalg, stats

import drmpc as dr
from drmpc.control.solvers import work
from drmpc.control.solvers.iterate import Iterate, Step
from drmpc.control.solvers.nonlinear import sqp
from drmpc.control.solvers.nonlinear.adjoint_hessian import adjoint_hessian
from drmpc.control.solvers.nonlinear.workspace import Workspace
from drmpc.control.solvers.policies import SHARED
from drmpc.control.solvers.stages import Stages
from drmpc.control.solvers.task import Task
from models import van_der_pol
from tests.control.reference import assert_optimal

CELLS = 6
START = np.linspace(0.2, 0.5, CELLS)
NOISE = dr.Uncertainty(
    per_step={"draught": stats.norm(0.01, 0.02)},
    constant={"target": stats.norm(1, 0.1)},
    initial_state={"T": stats.norm(0, 0.005)},
)


def rod(reaction):
    def following(v):
        conducted = 0.2 * ca.diff(ca.vertcat(0, v.T, 0), 2)
        heated = np.eye(2).repeat(CELLS // 2, axis=0) @ v.heat
        return {"T": v.T + conducted + reaction * v.T**2 + heated + v.draught}

    model = dr.Model.discrete(
        following, states={"T": CELLS}, inputs={"heat": 2}, parameters={"draught": 0.0, "target": 1.0}
    )
    return dr.ControlProblem(
        model,
        horizon=8,
        stage_cost=lambda v: ca.sumsqr(v.T - v.target) + ca.sumsqr(v.heat),
        terminal_cost=lambda v: ca.sumsqr(v.T - v.target),
        constraints={"total": lambda v: ca.sum1(v.T) <= 4.6},
        state_bounds={"T": (None, 0.9)},
        input_bounds={"heat": (0, 0.15)},
        input_rate_costs={"heat": 0.5},
    )


LINEAR = rod(0.0)
NONLINEAR = rod(0.05).replace(blocks=[2, 1, 3, 2])


def controller(monkeypatch, *arguments, riccati=True, **options):
    monkeypatch.setattr(work, "prefers_riccati", lambda stages: riccati)
    return dr.ScenarioMPC(*arguments, solver="sqp", **options)


@pytest.mark.parametrize(
    ("problem", "options"),
    [
        (NONLINEAR, {"scenarios": 1}),
        (NONLINEAR, {"scenarios": 3, "policy": "recourse"}),
        (LINEAR, {"scenarios": 3}),
        (LINEAR, {"scenarios": 3, "policy": "feedback"}),
    ],
)
def test_dense_blocks_agree_with_ipopt(monkeypatch, problem, options):
    monkeypatch.setattr(work, "dense_recursion", lambda stages, count: 0.0)
    mpc = controller(monkeypatch, problem, NOISE, **options)
    plan = mpc.plan(START + 0.02, previous=mpc.plan(START), backoff={"total": 0.05})
    assert plan.solver == "sqp"
    assert plan.support
    assert_optimal(mpc, plan)


@pytest.mark.parametrize("policy", ["shared", "feedback"])
def test_the_mean_program_reports_what_the_condensed_one_does(monkeypatch, policy):
    options = {"weights": np.arange(8.0), "discard": 1, "policy": policy}
    condensed = controller(monkeypatch, LINEAR, NOISE, riccati=False, **options)
    recursive = controller(monkeypatch, LINEAR, NOISE, **options)
    expected = condensed.plan(START)
    plan = recursive.plan(START)
    assert (expected.solver, plan.solver) == ("qp", "sqp")
    assert (plan.support, plan.discarded) == (expected.support, expected.discarded)
    assert_allclose(plan.cost, expected.cost, rtol=1e-8)
    assert_allclose(plan.states, expected.states, atol=1e-7)
    assert_allclose(plan.margins, expected.margins, atol=1e-7)

    expected = condensed.plan(START + 0.8)
    failed = recursive.plan(START + 0.8)
    assert failed.status is dr.Status.INFEASIBLE
    assert_allclose(failed.recovery.inputs, expected.recovery.inputs, atol=1e-5)


def test_a_horizon_that_is_too_long_to_condense_gives_the_infinite_horizon_cost():
    transition = np.array([[1.2, 1.0, 0.0], [0.0, 1.1, 0.5], [0.0, 0.0, 0.9]])
    identity = np.eye(3)
    model = dr.Model.linear(transition, identity, identity)
    problem = dr.ControlProblem(model, 1000, stage_cost=lambda v: ca.sumsqr(v.x) + ca.sumsqr(v.u))
    push = np.array([0.1, 0.0, 0.2])
    x = np.array([1.0, -1.0, 2.0])
    cost_to_go = linalg.solve_discrete_are(transition, identity, identity, identity)
    assert_allclose(dr.ScenarioMPC(problem).plan(x).cost, x @ cost_to_go @ x)

    # The default gain is the optimal one. It starts at step 1, when the error has become A e.
    errors = dr.Uncertainty(initial_state={"x": np.array([push, -push])})
    plan = dr.ScenarioMPC(problem, errors, policy="feedback").plan(x)
    spread = push @ push + (transition @ push) @ cost_to_go @ (transition @ push)
    assert_allclose(plan.cost, x @ cost_to_go @ x + spread)


def test_the_hessian_in_reverse_mode_takes_no_nearby_penalty_for_curvature():
    model = dr.Model.discrete(lambda v: {"x": v.x + ca.sin(v.u)}, states=["x"], inputs=["u"])
    problem = dr.ControlProblem(
        model, 2, stage_cost=lambda v: v.u**2 + 1e9 * ca.fmax(v.x - 1, 0) ** 2, terminal_cost=lambda v: v.x**2
    )
    draws = dr.ScenarioMPC(problem).draws()
    data = (np.array([1 - 1e-8]), np.zeros(1), problem.parameters_at(0), draws, np.ones(1))
    task = Task(Stages.of(problem, SHARED), SHARED, *data, problem.backoff_array(None), None)
    iterate = Iterate.at(task, task.constant_guess(np.zeros(1)), 1)
    step = Step(np.zeros((2, 3)), np.empty(0, int), np.empty(0), 0.0, costate=np.zeros((2, 3)))
    by_state, _, _, by_input = adjoint_hessian(iterate, step).entries
    assert by_state.tolist() == [0, 0, 2]
    assert by_input.tolist() == [2, 2, 0]


def test_the_hessian_in_reverse_mode_is_that_of_differenced_jacobians(monkeypatch):
    problem = van_der_pol.problem(horizon=4).replace(
        constraints={"ring": lambda v: v.position**2 + 0.01 * v.velocity**2 <= 2},
        terminal_cost=lambda v: (v.position - 3) ** 4 + ca.sin(v.velocity),
    )
    pairs = []

    def compared(iterate, step):
        found = adjoint_hessian(iterate, step)
        expected = Workspace(iterate.task).exact_hessian(iterate, step)
        pairs.append((found.entries, expected.entries, len(step.keys)))
        return found

    monkeypatch.setattr(sqp, "LEAST_VARIABLES", 0)
    monkeypatch.setattr(sqp, "adjoint_hessian", compared)
    mpc = dr.ScenarioMPC(problem, van_der_pol.uncertainty(), scenarios=2, solver="sqp")
    assert_optimal(mpc, mpc.plan([1.0, 0.5]))
    assert any(actives for _, _, actives in pairs)
    for found, expected, _ in pairs:
        assert_allclose(found, expected, atol=1e-6 * np.abs(expected).max())


def test_a_long_dead_time_is_still_condensed():
    model = dr.Model.linear(0.9, 0.1, delay={"u": 150})
    problem = dr.ControlProblem(model, 300, stage_cost=lambda v: (v.x - 1) ** 2 + v.u**2)
    assert dr.ScenarioMPC(problem).plan([0.0]).solver == "qp"


def test_too_many_states_for_the_horizon_are_refused():
    problem = dr.ControlProblem(dr.Model.linear(np.eye(223), np.ones((223, 1))), 1000)
    with pytest.raises(ValueError, match="horizon is limited to 995 for 224 states and inputs"):
        dr.ScenarioMPC(problem)
