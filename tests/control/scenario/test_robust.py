"""Worst-case costs and CVaR constraints against their dual programs, written out for cvxpy and IPOPT."""

import casadi as ca
import cloudpickle
import cvxpy as cp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import stats

import drmpc as dr
from models import van_der_pol

PROBLEM = van_der_pol.problem()
NOISE = van_der_pol.uncertainty()
X0 = van_der_pol.x0
GAINS = np.append(1 + 0.15 * stats.norm.ppf((np.arange(12) + 0.5) / 12), [0.4, 1.6])
WEIGHTS = np.append(np.full(12, 1 / 12), [0, 0])
POINTS = GAINS / GAINS[:12].std()
DISTANCE = np.abs(POINTS[:, None] - POINTS)
BALLS = {
    "mmd": dr.MMDBall(0.1, dr.GaussianKernel(0.4)),
    "wasserstein": dr.WassersteinBall(0.3),
    "variation": dr.TotalVariationBall(0.1),
    "kl": dr.KLBall(0.2),
}


def worst_mean(kind, losses):
    """The dual of the worst mean of `losses`, as an objective and constraints."""
    level = cp.Variable()
    price = cp.Variable(nonneg=True)
    if kind == "mmd":
        factor = np.linalg.cholesky(np.exp(-(DISTANCE**2) / 0.32))
        f = cp.Variable(14)
        return level + WEIGHTS @ factor @ f + 0.1 * cp.norm(f), [losses <= level + factor @ f]
    bound = cp.Variable(12)
    if kind == "kl":
        cone = cp.ExpCone(bound - level, price * np.ones(12), grown := cp.Variable(12))
        return level + 0.2 * price + cp.mean(grown) - price, [losses[:12] <= bound, cone]
    radius, moving = (0.3, DISTANCE) if kind == "wasserstein" else (0.1, 1.0 * (DISTANCE > 0))
    return radius * price + cp.mean(bound), [losses - price * moving[i] <= bound[i] for i in range(12)]


# Clarabel still has the five digits compared.
@pytest.mark.filterwarnings("ignore:Solution may be inaccurate")
@pytest.mark.parametrize("kind", BALLS)
@pytest.mark.parametrize("mode", ["cost", "cvar", "both"])
def test_a_convex_problem_matches_its_dual_in_cvxpy(kind, mode):
    model = dr.Model.discrete(
        lambda v: {"x": 0.9 * v.x + v.gain * v.u}, states=["x"], inputs=["u"], parameters={"gain": 1}
    )
    costs = {"stage_cost": lambda v: (v.x - 1) ** 2 + 0.1 * v.u**2, "terminal_cost": lambda v: (v.x - 1) ** 2}
    limit = 5.0 if mode == "cost" else 1.05
    problem = dr.ControlProblem(model, 3, **costs, state_bounds={"x": (None, limit)})
    plan = dr.ScenarioMPC(
        problem,
        dr.Uncertainty(constant={"gain": GAINS[:12]}),
        extra_scenarios=(dr.Uncertainty(constant={"gain": GAINS[12:]}), 2),
        robust_cost=None if mode == "cvar" else BALLS[kind],
        robust_cvar=None if mode == "cost" else BALLS[kind],
        cvar_risk=0.4,
    ).plan([0])

    u = cp.Variable(3)
    x = np.zeros(14)
    losses = 1.0
    constraints = []
    for step in range(3):
        x = 0.9 * x + GAINS * u[step]
        shift = cp.Variable()
        losses += cp.square(x - 1) + 0.1 * cp.square(u[step])
        tail, needs = worst_mean(kind, cp.pos(x - limit - shift))
        constraints += [shift + tail / 0.4 <= 0, *needs]
    cost, needs = (WEIGHTS @ losses, []) if mode == "cvar" else worst_mean(kind, losses)
    expected = cp.Problem(cp.Minimize(cost), constraints + needs).solve(solver="CLARABEL")
    assert plan.status is dr.Status.SOLVED
    assert plan.cost == pytest.approx(expected, rel=5e-5)
    assert_allclose(plan.inputs[:, 0], u.value, atol=3e-3)


@pytest.mark.parametrize("policy", ["shared", "feedback"])
def test_a_nonlinear_problem_matches_its_dual_in_ipopt(policy):
    ball = dr.TotalVariationBall(0.1)
    problem = van_der_pol.problem(horizon=5)
    mpc = dr.ScenarioMPC(
        problem, NOISE, scenarios=8, policy=policy, robust_cost=ball, robust_cvar=ball, cvar_risk=0.4
    )
    plan = mpc.plan(X0)
    opti = ca.Opti()

    def worst(losses):  # A share 0.1 moves from the least losses to the largest.
        top = opti.variable()
        floor = opti.variable()
        raised = opti.variable(1, 8)
        opti.subject_to([losses <= top, raised >= losses, raised >= floor])
        return 0.1 * (top - floor) + ca.sum2(raised) / 8

    v = opti.variable(5)
    x = ca.DM(plan.x[:, None] + mpc.draws().initial_state)
    costs = 0
    for step in range(5):
        u = v[step] * ca.DM.ones(1, 8)
        if step and policy == "feedback":
            u += ca.DM(plan.policy.gain) @ (x - plan.states[step])
        costs += (x[0, :] - 3) ** 2 + 1e-3 * u**2
        x = problem.model.step_function(plan.substeps)(x, u, problem.model.nominal)
        shift = opti.variable()
        over = opti.variable(1, 8)
        opti.subject_to(
            [
                opti.bounded(-40, u, 40),
                over >= 0,
                over >= x[0, :] - 1.5 - shift,
                shift + worst(over) / 0.4 <= 0,
            ]
        )
    opti.minimize(worst(costs + (x[0, :] - 3) ** 2))
    opti.solver("ipopt", {"print_time": False}, {"print_level": 0, "sb": "yes", "tol": 1e-9})
    solution = opti.solve()
    assert plan.cost == pytest.approx(solution.value(opti.f), rel=1e-6)
    assert_allclose(plan.inputs[:, 0], solution.value(v), atol=8e-3)


def test_radius_zero_is_the_sample_average_and_a_thin_tail_is_the_scenario_program():
    plain = dr.ScenarioMPC(PROBLEM, NOISE).plan(X0)
    robust = dr.ScenarioMPC(
        PROBLEM, NOISE, robust_cost=dr.MMDBall(0), robust_cvar=dr.MMDBall(0), cvar_risk=0.01
    )
    assert_allclose(robust.plan(X0).inputs, plain.inputs, atol=2e-3)


@pytest.mark.parametrize("fresh", [False, True])
def test_warm_starts_change_nothing_and_leave_no_trace(fresh):
    ball = dr.MMDBall(0.05)
    mpc = dr.ScenarioMPC(PROBLEM, NOISE, robust_cost=ball, robust_cvar=ball, cvar_risk=0.3, fresh=fresh)
    first = mpc.plan(X0)
    warm = mpc.plan(first.states[1], previous=first, backoff={"wall": 0.1})
    cold = mpc.plan(
        first.states[1], previous=dr.Plan.create(PROBLEM, X0, first.inputs), backoff={"wall": 0.1}
    )
    assert warm.cost == pytest.approx(cold.cost, rel=1e-4)
    assert warm.margins[0].max() == pytest.approx(-0.1, abs=1e-4)
    assert_array_equal(cloudpickle.loads(cloudpickle.dumps(mpc)).plan(X0).inputs, first.inputs)


def test_robust_plans_are_certified_and_tightened_like_any_other():
    ball = dr.MMDBall(0.01)
    mpc = dr.ScenarioMPC(PROBLEM, NOISE, robust_cvar=ball, cvar_risk=0.5)
    options = {"ambiguity": ball, "max_risk": 0.05, "samples": 2000}
    assert not dr.CertifiedMPC(mpc, NOISE, **options).plan(X0).certificate.holds
    assert dr.CertifiedMPC(mpc, NOISE, **options, tighten=True).plan(X0).certificate.holds


def test_an_infeasible_cvar_is_named_and_a_budget_is_honest():
    options = {"robust_cvar": dr.KLBall(0.1), "cvar_risk": 0.3}
    assert (
        "at step 1 in its worst-case CVaR" in dr.ScenarioMPC(PROBLEM, NOISE, **options).plan([3, 0]).message
    )
    assert (
        dr.ScenarioMPC(PROBLEM, NOISE, **options, time_limit=1e-9).plan([1.4, 2]).status
        is dr.Status.OUT_OF_BUDGET
    )


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"policy": "recourse"}, "policy='recourse'"),
        ({"solver": "ipopt"}, "solver='ipopt'"),
        ({"discard": 1}, "discard"),
        ({"robust_cost": 0.1}, "ambiguity set"),
        ({"cvar_risk": 5}, "write 5% as 0.05"),
        ({"scenarios": 1}, "scenarios differ"),
        ({"scenarios": 1001}, "limited to 1,000"),
        ({"extra_scenarios": dr.Uncertainty(per_step={"gust": stats.norm()})}, "same constant and per_step"),
        ({"robust_cost": None, "extra_scenarios": NOISE}, "only with robust"),
    ],
)
def test_bad_options(options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        dr.ScenarioMPC(PROBLEM, NOISE, **{"robust_cost": dr.MMDBall(0.1)} | options)
