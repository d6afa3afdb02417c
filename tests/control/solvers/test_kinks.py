"""Convex kinks are exact in the SQP's own QP, and a model that is not smooth still gets a plan."""

import casadi as ca
import cvxpy as cp
import numpy as np
import pytest
from scipy import stats

import drmpc as dr

PUSHES = np.array([-0.3, 0.0, 0.1, 0.4])
GAIN = -0.5
HORIZON = 5
CART = dr.ControlProblem(
    dr.Model.linear(A=0.9, B=1, E=1),
    HORIZON,
    stage_cost=lambda v: ca.fabs(v.x - 2) + 0.3 * ca.fabs(v.u),
    constraints={"band": lambda v: ca.fabs(v.x) + 0.5 * ca.fabs(v.x - 1) <= 3},
    input_bounds={"u": (-1, 1)},
)
BALL = dr.TotalVariationBall(0.25)  # It moves the mass of the best scenario to the worst.


def least_cost(policy, robust, blocks):
    mean = cp.Variable(len(blocks))[np.repeat(np.arange(len(blocks)), blocks)]
    x = np.zeros(len(PUSHES))
    costs = 0
    constraints = []
    for step in range(HORIZON):
        u = mean[step] + GAIN * (x - cp.mean(x)) * (policy == "feedback")
        costs += cp.abs(x - 2) + 0.3 * cp.abs(u)
        x = 0.9 * x + u + PUSHES
        margins = cp.abs(x) + 0.5 * cp.abs(x - 1) - 3
        tail = (cp.max(margins) + cp.sum_largest(margins, 2)) / 3
        constraints += [cp.abs(u) <= 1, (tail if robust == "robust_cvar" else margins) <= 0]
    cost = (cp.max(costs) + cp.sum_largest(costs, 3)) / 4 if robust == "robust_cost" else cp.mean(costs)
    return cp.Problem(cp.Minimize(cost), constraints).solve(solver="SCIPY")


@pytest.mark.parametrize(
    ("policy", "blocks", "options"),
    [
        ("shared", [1] * 5, {"max_iterations": 1}),
        ("shared", [1, 4], {"time_limit": 60.0}),
        ("feedback", [2, 3], {"solver": "sqp"}),
        ("shared", [1] * 5, {"robust_cost": BALL}),
        ("feedback", [1] * 5, {"robust_cvar": BALL, "cvar_risk": 0.75}),
    ],
)
def test_kinks_are_exact_under_budgets_and_in_robust_programs(policy, blocks, options):
    uncertainty = dr.Uncertainty(constant={"w": PUSHES})
    gain = [[GAIN]] if policy == "feedback" else None
    mpc = dr.ScenarioMPC(CART.replace(blocks=blocks), uncertainty, policy=policy, gain=gain, **options)
    plan = mpc.plan([0.0])
    assert (plan.status, plan.solver) == (dr.Status.SOLVED, "sqp")
    assert plan.cost == pytest.approx(least_cost(policy, next(iter(options)), blocks), abs=1e-7)


@pytest.mark.parametrize("policy", ["shared", "recourse"])
def test_curved_pieces_on_a_nonlinear_plant_match_ipopt(policy):
    model = dr.Model.discrete(
        lambda v: {"x": v.x + 0.3 * v.s, "s": v.s + 0.3 * (v.u - ca.sin(v.x)) + v.w},
        states=["x", "s"],
        inputs=["u"],
        parameters={"w": 0.0},
    )
    problem = dr.ControlProblem(
        model,
        6,
        stage_cost=lambda v: ca.fmax((v.x - 1) ** 2, v.s**2) + 0.1 * ca.fabs(v.u - v.previous.u),
        constraints={"slow": dr.Constraint(lambda v: ca.fabs(v.s) <= 0.4, soft=1.0)},
        input_bounds={"u": (-2, 2)},
    )
    noise = dr.Uncertainty(constant={"w": [-0.02, 0.03]})
    ours, theirs = (
        dr.ScenarioMPC(problem, noise, policy=policy, solver=solver).plan([0.0, 0.0])
        for solver in ("sqp", "ipopt")
    )
    assert ours.status is dr.Status.SOLVED
    assert ours.cost == pytest.approx(theirs.cost, abs=1e-7)


def test_an_optimum_of_exactly_zero_is_solved_on_the_tree():
    problem = dr.ControlProblem(
        dr.Model.linear([[0.5, 0.3], [-0.4, 0.7]], [1, 0.3]),
        5,
        stage_cost=lambda v: ca.sumsqr(v.x) + 0.3 * v.u**2,
        constraints={"wall": lambda v: v.x[0] <= 0},
    )
    plan = dr.ScenarioMPC(problem, policy="recourse", solver="sqp").plan([0.0, 0.0])
    assert plan.status is dr.Status.SOLVED
    assert plan.cost == pytest.approx(0, abs=1e-15)


def planned(rates, x, cost, bounds, spread):
    model = dr.Model.continuous(rates, states=list(x), inputs=["u"], parameters={"w": 0.0}, dt=0.1)
    problem = dr.ControlProblem(
        model, 10, stage_cost=cost, state_bounds={"x": (None, 1)}, input_bounds={"u": bounds}
    )
    noise = dr.Uncertainty(per_step={"w": stats.norm(0, spread)})
    return dr.ScenarioMPC(problem, noise, scenarios=3, solver="sqp").plan(x)


def test_dry_friction_has_a_plan_that_the_real_plant_keeps():
    plan = planned(
        lambda v: {"x": v.s, "s": v.u + v.w - 0.5 * ca.sign(v.s)},
        {"x": 0.9, "s": 0.0},
        lambda v: (v.x - 2) ** 2 + 0.01 * v.u**2,
        (-5, 5),
        0.2,
    )
    assert plan.status is dr.Status.FEASIBLE
    x = np.full(3, 0.9)
    speed = np.zeros(3)
    highest = 0.0
    for u, w in zip(plan.inputs[:, 0], plan.draws.per_step[:, 0], strict=True):
        for _ in range(2000):  # Euler's method
            x = x + 5e-5 * speed
            speed = speed + 5e-5 * (u + w - 0.5 * np.sign(speed))
        highest = max(highest, x.max())
    assert 0.995 < highest <= 1


def test_a_tank_that_runs_dry_has_a_plan():
    plan = planned(
        lambda v: {"x": v.u + v.w - 0.5 * ca.sqrt(ca.fmax(v.x, 0))},
        {"x": 0.02},
        lambda v: v.x**2 + v.u**2,
        (0, 2),
        0.05,
    )
    idle = dr.Plan.create(plan.problem, plan.x, np.zeros(10))
    assert plan.solved
    assert plan.cost <= idle.rollout(plan.draws).costs.mean() * 1.001


def test_an_optimum_on_a_kink_of_a_table_is_found():
    valve = ca.interpolant("valve", "linear", [[0.0, 1.0, 3.0]], [0.0, 2.0, 2.2])
    model = dr.Model.discrete(lambda v: {"x": 0.5 * v.x + valve(v.u)}, states=["x"], inputs=["u"])
    problem = dr.ControlProblem(
        model,
        3,
        stage_cost=lambda v: v.u**2,
        terminal_cost=lambda v: (v.x - 6) ** 2,
        input_bounds={"u": (0, 3)},
    )
    plan = dr.ScenarioMPC(problem, solver="sqp").plan([0.0])
    # More flow is worth it up to the kink only.
    assert plan.inputs[:, 0] == pytest.approx([1, 1, 1], abs=0.02)
