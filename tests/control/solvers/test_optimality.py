"""Plans against independent solutions: a literal program, Riccati, linprog and do-mpc."""

import casadi as ca
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import stats
from scipy.linalg import solve_discrete_are
from scipy.optimize import linprog

import drmpc as dr
from models import building, cart_pole, masses, motor, reactor, van_der_pol, vehicle
from tests.control.reference import assert_optimal

POLICIES = pytest.mark.parametrize("policy", ["shared", "feedback", "recourse"])
OSCILLATOR = van_der_pol.problem(horizon=6)
NOISE = dr.Uncertainty(
    constant={"damping": stats.uniform(0.05, 0.1)},
    per_step={"gust": stats.norm(0, 1)},
    initial_state={"velocity": stats.norm(0, 0.1)},
)
CART = dr.Model.linear([[1, 1], [0, 1]], [0.5, 1], [0, 1], states=["x", "v"])


def quadratic(v):
    return v.x**2 + 0.5 * v.v**2 + 2 * v.u**2


@POLICIES
@pytest.mark.parametrize("plant", [van_der_pol, reactor, cart_pole, vehicle, motor, masses, building])
def test_every_plant_agrees_with_the_literal_program(plant, policy):
    mpc = dr.ScenarioMPC(
        plant.problem(horizon=8), plant.uncertainty(), scenarios=3, policy=policy, solver="sqp"
    )
    x = [9, 1, 0, 10] if plant is vehicle else plant.x0
    assert_optimal(mpc, mpc.plan(x, previous=mpc.plan(plant.x0)))


VARIANTS = {
    "rates": {
        "input_rate_bounds": {"force": (-15, 15)},
        "input_rate_costs": {"force": 0.01},
        "initial_input": [5],
    },
    "mixed": {"constraints": {"power": lambda v: v.force * v.velocity <= 20}},
    "disc": {"constraints": {"disc": lambda v: ca.sqrt(v.position**2 + v.velocity**2) <= 1.5}},
    "soft": {"constraints": {"band": dr.Constraint(lambda v: v.position, lower=1.2, upper=1.25, soft=5)}},
    "stiff soft": {"constraints": {"low": dr.Constraint(lambda v: v.position >= 1.2, soft=1e4)}},
    "terminal": {
        "constraints": {"stop": dr.Constraint(lambda v: v.velocity, lower=-1, upper=1, terminal=True)}
    },
    "no bounds": {"input_bounds": None},
    "not convex": {"stage_cost": lambda v: ca.cos(2 * v.position) + 0.01 * v.force**2, "terminal_cost": None},
}


@POLICIES
@pytest.mark.parametrize("variant", VARIANTS)
def test_every_kind_of_cost_and_constraint(variant, policy):
    mpc = dr.ScenarioMPC(
        OSCILLATOR.replace(**VARIANTS[variant]), NOISE, scenarios=3, policy=policy, solver="sqp"
    )
    assert_optimal(mpc, mpc.plan([0.5, 0.0]))


@POLICIES
@pytest.mark.parametrize("solver", ["sqp", "ipopt"])
@pytest.mark.parametrize("shape", [lambda p: p, ca.sin], ids=["affine", "curved"])
def test_linear_plant_with_profiles_rates_soft_rows_and_backoff(policy, solver, shape):
    model = dr.Model.discrete(
        lambda v: {"x": v.x + v.v + 0.5 * v.u, "v": v.v + v.u + v.w + shape(v.slope)},
        states=["x", "v"],
        inputs=["u"],
        parameters={"w": 0, "slope": 0, "goal": 0},
    )
    problem = dr.ControlProblem(
        model,
        horizon=5,
        stage_cost=lambda v: (v.x - v.goal + v.w) ** 2 + v.u**2,
        terminal_cost=lambda v: (v.x - v.goal) ** 2,
        constraints={"under": lambda v: v.x <= v.goal, "slow": dr.Constraint(lambda v: v.v <= 1, soft=3)},
        input_bounds={"u": (-2, 2)},
        input_rate_costs={"u": 0.3},
        profiles={"goal": lambda t: 4 + 0.3 * t, "slope": np.linspace(0, -0.5, 9)},
    )
    noise = dr.Uncertainty(per_step={"w": stats.norm(0, 0.1)})
    mpc = dr.ScenarioMPC(problem, noise, scenarios=4, policy=policy, solver=solver, fresh=True)
    assert_optimal(
        mpc, mpc.plan([1, 1], previous=mpc.plan([0, 0]), backoff={"under": np.linspace(0, 0.4, 5)})
    )


@POLICIES
@pytest.mark.parametrize("horizon", [1, 12])
def test_unconstrained_plans_match_riccati(policy, horizon):
    A = np.array([[1.0, 1], [0, 1]])
    B = np.array([[0.5], [1]])
    x = np.array([3.0, -1])
    P = solve_discrete_are(A, B, np.diag([1, 0.5]), [[2]])
    K = -np.linalg.solve(2 + B.T @ P @ B, B.T @ P @ A)
    problem = dr.ControlProblem(CART, horizon, stage_cost=quadratic, terminal_cost=dr.Riccati())
    plan = dr.ScenarioMPC(problem, policy=policy).plan(x)
    assert_allclose(
        plan.inputs, [K @ np.linalg.matrix_power(A + B @ K, k) @ x for k in range(horizon)], atol=1e-7
    )
    assert plan.cost == pytest.approx(x @ P @ x, rel=1e-9)
    if policy == "feedback":
        assert_allclose(plan.policy.gain, K)


def test_a_riccati_cost_can_follow_a_reference():
    terminal = dr.Riccati(state=lambda v: {"x": v.goal})
    model = dr.Model.discrete(lambda v: {"x": v.x + v.u}, states=["x"], inputs=["u"], parameters={"goal": 0})
    problem = dr.ControlProblem(
        model, 2, stage_cost=lambda v: (v.x - v.goal) ** 2 + v.u**2, terminal_cost=terminal
    )
    assert dr.ScenarioMPC(problem).plan([0], parameters={"goal": 5}).u == pytest.approx(
        [5 * (5**0.5 - 1) / 2]
    )


@POLICIES
def test_a_linear_cost_matches_linprog_and_meets_a_limit_of_zero(policy):
    price = 2 + np.sin(np.arange(24) / 3)
    rising = np.tri(24)
    model = dr.Model.discrete(lambda v: {"e": v.e + v.p}, states=["e"], inputs=["p"], parameters={"price": 0})
    limits = {"empty": lambda v: v.e >= 0, "full": lambda v: v.e <= 10}
    options = {"constraints": limits, "input_bounds": {"p": (-3, 3)}, "profiles": {"price": price}}
    plan = dr.ScenarioMPC(
        dr.ControlProblem(model, 24, stage_cost=lambda v: v.price * v.p, **options), policy=policy
    ).plan([5])
    assert plan.cost == pytest.approx(
        linprog(price, np.vstack([rising, -rising]), np.full(48, 5), bounds=(-3, 3)).fun
    )
    assert (plan.margins <= plan.problem.tolerances[:, None]).all()


@POLICIES
@pytest.mark.parametrize("bounded", [True, False])
@pytest.mark.parametrize("damping", [0.0, 0.1], ids=["linear", "nonlinear"])
@pytest.mark.parametrize("units", [(1e-9, 1e9, 1e6), (1e9, 1e-6, 1e-9)])
def test_units_do_not_matter(units, damping, bounded, policy):
    def inputs(a, b, c):
        def rates(v):
            return {"x": a * v.v / b, "v": b * (v.f / c - v.x / a) - damping * (1 - (v.x / a) ** 2) * v.v}

        problem = dr.ControlProblem(
            dr.Model.continuous(rates, states=["x", "v"], inputs=["f"], dt=0.1),
            horizon=8,
            stage_cost=lambda v: a * ((v.x / a - 3) ** 2 + 1e-3 * (v.f / c) ** 2),
            constraints={"wall": lambda v: v.x <= 1.5 * a},
            input_bounds={"f": (-40 * c, 40 * c)} if bounded else None,
        )
        noise = dr.Uncertainty(initial_state={"v": stats.norm(0, 0.1 * b)})
        return (
            dr.ScenarioMPC(problem, noise, scenarios=5, policy=policy, solver="sqp").plan([0.5 * a, 0]).inputs
            / c
        )

    assert_allclose(inputs(*units), inputs(1, 1, 1), atol=2e-3)


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize("policy", ["shared", "recourse"])
@pytest.mark.parametrize("plant", [van_der_pol, reactor, building])
def test_do_mpc_finds_the_same_input_on_the_same_discretisation(plant, policy):
    from benchmarks.control import do_mpc_peer

    problem = plant.problem(horizon=8)
    x = np.array([17.0, 17, 15] if plant is building else plant.x0)
    mpc = dr.ScenarioMPC(problem, plant.uncertainty(), scenarios=3, policy=policy)
    plan = mpc.plan(x)
    theirs = do_mpc_peer.controller(mpc, x, substeps=plan.substeps).make_step(x).ravel()
    assert np.abs((plan.u - theirs) / (problem.input_upper - problem.input_lower)).max() < 1e-4


@pytest.mark.parametrize("policy", ["shared", "recourse"])
def test_a_dae_and_a_lookup_table_give_the_plan_of_the_plain_model(policy):
    def inputs(rates, **options):
        model = dr.Model.continuous(
            rates, states=["h"], inputs=["q"], parameters={"k": 1}, dt=0.5, substeps=4, **options
        )
        problem = dr.ControlProblem(
            model, 5, stage_cost=lambda v: (v.z - 1.5) ** 2 + 0.1 * v.q**2, state_bounds={"z": (None, 1.2)}
        )
        noise = dr.Uncertainty(constant={"k": [0.9, 1.1]})
        return dr.ScenarioMPC(problem, noise, scenarios=2, policy=policy, solver="sqp").plan([0.5]).inputs

    grid = np.linspace(0.2, 3, 80)
    table = ca.interpolant("root", "bspline", [grid], np.sqrt(grid))
    plain = inputs(lambda v: {"h": v.q - v.z}, outputs={"z": lambda v: ca.sqrt(v.k * v.h)})
    assert_allclose(
        inputs(lambda v: {"h": v.q - v.z, "z": v.z**2 - v.k * v.h}, algebraic={"z": 1}), plain, atol=1e-4
    )
    assert_allclose(
        inputs(lambda v: {"h": v.q - v.z}, outputs={"z": lambda v: table(v.k * v.h)}), plain, atol=1e-4
    )


def test_an_unstable_plant_over_a_long_horizon():
    nominal = dr.ScenarioMPC(cart_pole.problem(horizon=100), solver="sqp")
    assert_optimal(nominal, nominal.plan(cart_pole.x0))
    unstable = dr.ControlProblem(dr.Model.linear(2.0, 1.0), 60, stage_cost=lambda v: v.x**2 + v.u**2)
    assert dr.ScenarioMPC(unstable, solver="sqp").plan([1]).cost == pytest.approx(2 + 5**0.5)
