"""Plans with integer inputs, against enumeration."""

import itertools
import signal
from concurrent.futures import ThreadPoolExecutor

import cloudpickle
import numpy as np
import pytest
from scipy import stats

import drmpc as dr
from benchmarks.control.random_problems import count_outcomes
from drmpc.control.solvers.integer import enumeration
from drmpc.control.solvers.integer.miqp import DAQP_CAN_SEARCH

QUADRATIC_SEARCH = "daqp" if DAQP_CAN_SEARCH else "enumeration"
NOISE = dr.Uncertainty(per_step={"w": stats.norm(0, 0.03)})


def linear(x, on, w):
    return 0.9 * x + 0.5 * on + w


def draining(x, on, w):
    return x + 0.5 * on - 0.2 * x**0.5 + w


def tracking(x, on, before):
    return (x - 2) ** 2 + 0.1 * on


def tank(step=linear, cost=tracking, horizon=6, **options):
    model = dr.Model.discrete(
        lambda v: {"x": step(v.x, v.on, v.w)},
        states=["x"],
        inputs=["on"],
        parameters={"w": 0.0},
        integer=["on"],
    )
    defaults = {"input_bounds": {"on": (0, 1)}, "state_bounds": {"x": (1, 2.3)}}
    return dr.ControlProblem(
        model, horizon, stage_cost=lambda v: cost(v.x, v.on, v.previous.on), **defaults | options
    )


def with_trim(step=lambda v: linear(v.x, v.on, v.w) + 0.2 * v.trim, horizon=4):
    model = dr.Model.discrete(
        lambda v: {"x": step(v)}, states=["x"], inputs=["on", "trim"], parameters={"w": 0.0}, integer=["on"]
    )
    return dr.ControlProblem(
        model,
        horizon,
        stage_cost=lambda v: tracking(v.x, v.on, 0) + v.trim**2,
        input_bounds={"on": (0, 1), "trim": (-1, 1)},
        state_bounds={"x": (1, 2.3)},
    )


def enumerated(mpc, x0, step=linear, cost=tracking, choices=(0, 1), discarded=()):
    """The least cost in the tank, and its inputs."""
    sequences = np.array(list(itertools.product(choices, repeat=mpc.problem.horizon)), dtype=float)
    x = np.full((len(sequences), mpc.scenarios), x0)
    total = 0.0
    before = 0.0
    for on, w in zip(sequences.T[:, :, None], mpc.draws().per_step.reshape(-1, mpc.scenarios), strict=True):
        total = total + (cost(x, on, before) + 0 * x).mean(axis=1)
        x = step(x, on, w)
        held = np.delete(x, discarded, axis=1)
        total = np.where(((held >= 1) & (held <= 2.3)).all(axis=1), total, np.inf)
        before = on
    return total.min(), sequences[total.argmin()]


def test_random_problems_have_no_wrong_status():
    assert set(count_outcomes(range(14), family="integer")) == {"SOLVED", "INFEASIBLE"}


@pytest.mark.parametrize(
    ("step", "cost", "solver"),
    [
        (linear, tracking, QUADRATIC_SEARCH),
        (linear, lambda x, on, before: on + 0.01 * x, "highs"),
        (linear, lambda x, on, before: tracking(x, on, before) + on * (1 - before), QUADRATIC_SEARCH),
        (linear, lambda x, on, before: -(((x - 1.6) ** 2 + 0.01) ** 0.5), "enumeration"),
        (lambda x, on, w: linear(x, on * (1 + 2 * w), 0), tracking, QUADRATIC_SEARCH),
        (draining, tracking, "enumeration"),
        (lambda x, on, w: linear(x, on > 0.5, w), tracking, "enumeration"),
    ],
    ids=["quadratic", "linear", "start-up cost", "concave", "uncertain gain", "nonlinear", "jump"],
)
def test_the_optimum_is_that_of_enumeration(step, cost, solver):
    mpc = dr.ScenarioMPC(tank(step, cost), NOISE, scenarios=7)
    plan = mpc.plan([1.5])
    assert (plan.status, plan.solver) == (dr.Status.SOLVED, solver)
    assert plan.cost == pytest.approx(enumerated(mpc, 1.5, step, cost)[0])
    assert set(plan.inputs.ravel()) == {0, 1}


@pytest.mark.parametrize("bounds", [(0, 40), (-0.5, 40.7), (0, None)])
def test_wide_fractional_and_missing_bounds(bounds):
    def step(x, on, w):
        return linear(x, on / 20, w)

    def cost(x, on, before):
        return (x - 2) ** 2 + 1e-3 * on**2

    mpc = dr.ScenarioMPC(tank(step, cost, 3, input_bounds={"on": bounds}), NOISE, scenarios=2)
    plan = mpc.plan([1.2])
    assert plan.status is dr.Status.SOLVED
    assert plan.inputs.ravel().tolist() == enumerated(mpc, 1.2, step, cost, range(41))[1].tolist()


def test_a_limit_that_is_met_exactly_is_met():
    problem = tank(
        lambda x, on, w: x + 0.1 * on, lambda x, on, before: -on, 3, state_bounds={"x": (None, 0.3)}
    )
    assert dr.ScenarioMPC(problem).plan([0.0]).inputs.ravel().tolist() == [1, 1, 1]


@pytest.mark.parametrize("step", [linear, draining])
def test_a_band_that_only_fractions_can_keep_is_infeasible(step):
    plan = dr.ScenarioMPC(tank(step, state_bounds={"x": (1.45, 1.55)}), NOISE).plan(
        [1.5], guess=np.full(6, 0.3)
    )
    assert plan.status is dr.Status.INFEASIBLE
    assert set(plan.recovery.inputs.ravel()) == {0, 1}
    assert "violates least" in plan.recovery.message


@pytest.mark.parametrize("step", [linear, draining])
def test_a_tolerance_is_used_only_where_it_is_needed(step):
    def first_input(x):
        limit = dr.Constraint(lambda v: v.x <= 2.3, tolerance=0.3)
        problem = tank(step, lambda x, on, before: -on, 1, state_bounds={}, constraints={"top": limit})
        return dr.ScenarioMPC(problem).plan([x]).u[0]

    assert 2.3 < step(2.2, 1, 0) < 2.5
    assert first_input(2.2) == 0
    assert 2.3 < step(2.75, 0, 0) < 2.5
    assert first_input(2.75) == 0


def test_discarding_drops_scenarios_that_stand_in_the_way():
    kept = dr.ScenarioMPC(tank(), NOISE).plan([1.95])
    mpc = dr.ScenarioMPC(tank(), NOISE, discard=3)
    plan = mpc.plan([1.95])
    assert plan.cost < kept.cost
    assert plan.cost == pytest.approx(enumerated(mpc, 1.95, discarded=plan.discarded)[0])


@pytest.mark.parametrize("gain", [None, "riccati"])
def test_feedback_leaves_an_integer_alone(gain):
    plan = dr.ScenarioMPC(with_trim(), NOISE, policy="feedback", gain=gain).plan([1.5])
    assert plan.status is dr.Status.SOLVED
    inputs = plan.rollout(NOISE.draw(plan.problem.model, 50, 4, 0)).inputs
    assert (inputs[:, 0] == plan.inputs[:, :1]).all()
    assert set(plan.inputs[:, 0]) == {0, 1}
    assert np.ptp(inputs[1, 1]) > 0


def test_a_search_that_is_cut_short_is_not_solved(monkeypatch):
    mpc = dr.ScenarioMPC(tank(), NOISE, time_limit=1e-9)
    guessed = mpc.plan([1.5], guess=[0.9, 0.2, 0.7, 0, 1, 0])
    assert guessed.status is dr.Status.FEASIBLE
    assert guessed.inputs.ravel().tolist() == [1, 0, 1, 0, 1, 0]
    assert mpc.plan([1.5]).status is dr.Status.OUT_OF_BUDGET

    monkeypatch.setattr(enumeration, "_MAX_VALUES", 200)
    mpc = dr.ScenarioMPC(tank(draining), NOISE, scenarios=2, max_iterations=1)
    beam = mpc.plan([1.5])
    assert (beam.status, beam.solver) == (dr.Status.FEASIBLE, "enumeration")
    assert beam.cost >= enumerated(mpc, 1.5, draining)[0] - 1e-9


def test_bonmin_is_silent_and_gives_ctrl_c_back(capfd, request):
    inherited = signal.signal(signal.SIGINT, signal.default_int_handler)  # A background job ignores Ctrl-C.
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, inherited))
    problem = with_trim(lambda v: draining(v.x, v.on * (1 + 0.4 * v.trim), v.w), horizon=3)
    mpc = dr.ScenarioMPC(problem)
    with ThreadPoolExecutor(2) as pool:
        plans = list(pool.map(mpc.plan, [[1.5], [1.5]]))
    assert [plan.solver for plan in plans] == ["bonmin", "bonmin"]
    assert cloudpickle.loads(cloudpickle.dumps(mpc)).plan([1.5]).cost == plans[0].cost
    assert "NLP" not in capfd.readouterr().out
    with pytest.raises(KeyboardInterrupt):
        signal.raise_signal(signal.SIGINT)

    grid = itertools.product(itertools.product((0, 1), np.linspace(-1, 1, 201)), repeat=2)
    first, second = np.array(list(grid)).transpose(1, 2, 0)
    x1 = draining(1.5, first[0] * (1 + 0.4 * first[1]), 0)
    x2 = draining(x1, second[0] * (1 + 0.4 * second[1]), 0)
    costs = tracking(1.5, first[0], 0) + tracking(x1, second[0], 0) + tracking(x2, 0, 0)
    assert plans[0].cost == pytest.approx((costs + first[1] ** 2 + second[1] ** 2).min(), abs=1e-4)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"policy": "recourse"}, "recourse' takes no integer"),
        ({"robust_cost": dr.KLBall(0.1)}, "robust_cvar take no integer"),
        ({"robust_cvar": dr.KLBall(0.1)}, "robust_cvar take no integer"),
        ({"solver": "ipopt"}, "takes no integer"),
        ({"risk": 0.1}, "needs a convex program"),
        ({"policy": "feedback", "gain": [[-0.1]]}, "moves the integer input 'on'"),
    ],
)
def test_what_cannot_take_integers_is_refused_by_name(options, message):
    with pytest.raises(ValueError, match=message):
        dr.ScenarioMPC(tank(), NOISE, **options)


def test_a_tube_is_refused():
    with pytest.raises(ValueError, match="no input is an integer"):
        dr.TubeMPC(tank(), NOISE, ambiguity=dr.KLBall(0.01), max_risk=0.1)


def test_inputs_from_elsewhere_are_whole_or_refused():
    problem = tank()
    plan = dr.Plan.create(problem, [1.5], np.full(6, 1 - 1e-9))
    assert plan.inputs.ravel().tolist() == [1] * 6
    assert dr.from_policy(lambda x: 7.3, problem).plan([1.5]).u == [1]
    fractions = [
        lambda: problem.replace(initial_input=[0.5]),
        lambda: problem.replace(past_inputs=[0.5]),
        lambda: dr.Plan.create(problem, [1.5], np.full(6, 0.5)),
        lambda: plan.applied([0.5]),
        lambda: plan.with_first_input([0.5]),
        lambda: dr.from_policy(lambda x: 0.5, problem).plan([1.5]),
        lambda: dr.simulate(dr.ScenarioMPC(problem), x0=[9.0], steps=1, on_failure=lambda x, failed: [0.5]),
    ]
    for fraction in fractions:
        with pytest.raises(ValueError, match=r"0\.5 for 'on', which is an integer"):
            fraction()
    with pytest.raises(ValueError, match=r"no whole number lies between 0\.2 and 0\.8"):
        problem.replace(input_bounds={"on": (0.2, 0.8)})


@pytest.mark.parametrize("price", [1.0, 1e3, 1e6])
def test_a_soft_limit_at_any_price(price):
    band = dr.Constraint(lambda v: v.x, lower=1.4, upper=1.8, soft=price)
    problem = tank(horizon=8, state_bounds={}, constraints={"band": band})
    sequences = np.array(list(itertools.product((0, 1), repeat=8)))
    x = 1.5
    costs = 0.0
    for on in sequences.T:
        costs += tracking(x, on, 0)
        x = linear(x, on, 0)
        costs += price * np.maximum(np.abs(x - 1.6) - 0.2, 0)
    plan = dr.ScenarioMPC(problem).plan([1.5])
    assert (plan.status, plan.solver) == (dr.Status.SOLVED, QUADRATIC_SEARCH)
    assert plan.cost == pytest.approx(costs.min())


def test_a_rough_discretisation_does_not_make_it_infeasible():
    model = dr.Model.continuous(
        lambda v: {"x": v.on - v.x**2}, states=["x"], inputs=["on"], dt=0.6, integer=["on"], accuracy=1e-4
    )
    reached = np.tanh(0.6)  # One step of RK4 ends 0.001 short of it.
    band = {"x": (reached - 2e-4, reached + 2e-4)}
    problem = dr.ControlProblem(model, 1, state_bounds=band, input_bounds={"on": (0, 1)})
    assert dr.ScenarioMPC(problem).plan([0.0]).u == [1]


def test_tightening_does_not_cycle_between_plans():
    problem = tank(
        lambda x, on, w: linear(x, on * (1 + 4 * w), 0.6 * w),
        lambda x, on, before: (x - 2.2) ** 2,
        4,
        input_bounds={"on": (0, 2)},
        state_bounds={"x": (None, 2)},
    )
    safe = dr.CertifiedMPC(
        dr.ScenarioMPC(problem), NOISE, ambiguity=dr.KLBall(0.001), max_risk=0.05, samples=1000, tighten=True
    )
    assert {safe.plan([x]).verdict.kind for x in np.linspace(0.95, 1.05, 11)} == {"met"}
