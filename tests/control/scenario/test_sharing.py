"""Nothing that was called before, in this thread or another, changes a plan."""

import inspect
import pickle
import sys
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import casadi as ca
import cloudpickle
import numpy as np
import pytest
from numpy.testing import assert_array_equal
from scipy import stats

import drmpc as dr

NOISE = dr.Uncertainty(per_step={"w": stats.norm(0, 0.02)})


def tank(outflow):
    model = dr.Model.discrete(
        lambda v: {"h": v.h + 0.1 * v.q - outflow(v.h) + v.w + v.rain},
        states=["h"],
        inputs=["q"],
        parameters={"w": 0.0, "rain": 0.0},
    )
    limit = (lambda v: v.h <= 2) if outflow is linear else (lambda v: v.h**2 <= 4)
    return dr.ControlProblem(
        model,
        horizon=4,
        stage_cost=lambda v: (v.h - 3) ** 2 + 0.01 * v.q**2,
        constraints={"volume": limit},
        input_bounds={"q": (0, 1)},
    )


def linear(h):
    return 0.05 * h


def curved(h):
    return 0.05 * h + 0.01 * ca.sin(h)


def root(h):
    return 0.05 * ca.sqrt(h)


# Under the root, an empty tank goes to IPOPT as a scenario tree, and an overfull one with shared inputs.
DESIGNS = {
    "fallback": (root, None, {}),
    "ipopt": (root, NOISE, {"solver": "ipopt"}),
    "ipopt with gains": (curved, NOISE, {"solver": "ipopt", "policy": "feedback"}),
    "qp": (linear, NOISE, {"policy": "feedback", "discard": 1}),
    "fresh qp": (linear, NOISE, {"fresh": True}),
    "sqp": (curved, NOISE, {"policy": "feedback", "solver": "sqp"}),
    "recourse": (curved, NOISE, {"policy": "recourse", "solver": "sqp"}),
    "robust": (curved, NOISE, {"robust_cvar": dr.KLBall(0.05), "cvar_risk": 0.5, "fresh": True}),
}


def build(design):
    outflow, uncertainty, options = DESIGNS[design]
    return dr.ScenarioMPC(tank(outflow), uncertainty, scenarios=3, **options)


def calls(design):
    first = build(design).plan([1.9])
    return [
        {"x": [1.9], "parameters": {"rain": 0.01}},
        {"x": [-1.0]},
        {"x": [1.95], "previous": first, "backoff": {"volume": 0.01}},
        {"x": [0.0]},
        {"x": [3.0]},
    ]


def outcome(mpc, call):
    plan = mpc.plan(**call)
    numbers = [plan.inputs, plan.states, plan.margins, plan.cost] if plan.solved else []
    bits = [np.asarray(value).tobytes() for value in numbers]
    return plan.status, plan.solver, plan.message, plan.iterations, plan.support, plan.discarded, bits


@pytest.fixture(scope="module", params=DESIGNS)
def case(request):
    """A design, some calls, and what each gives on a controller and a problem that never saw another."""
    design = request.param
    given = calls(design)
    return design, given, [outcome(build(design), call) for call in given]


def test_earlier_calls_leave_no_trace(case):
    design, given, expected = case
    mpc = build(design)
    forwards = list(range(len(given)))
    for index in forwards + forwards[::-1]:
        assert outcome(mpc, given[index]) == expected[index]
    copy = pickle.loads(cloudpickle.dumps(mpc))  # noqa: S301
    assert outcome(copy, given[0]) == expected[0]


@pytest.fixture
def frequent_switches():
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    yield
    sys.setswitchinterval(interval)


@pytest.mark.usefixtures("frequent_switches")
@pytest.mark.parametrize("shared", [True, False], ids=["one controller", "one each"])
def test_threads_get_the_plans_of_a_single_thread(case, shared):
    design, given, expected = case
    controllers = [build(design)] * len(given) if shared else [build(design) for _ in given]
    with ThreadPoolExecutor(3) as pool:
        assert list(pool.map(outcome, controllers, given)) == expected


def test_every_argument_is_a_frozen_attribute():
    ball = dr.KLBall(0.1)
    options = {"scenarios": 2, "policy": "feedback", "fresh": True, "robust_cost": ball, "cvar_risk": 0.2}
    options |= {"extra_scenarios": (NOISE, 3), "time_limit": 9.0, "solver": "sqp", "seed": 4}
    mpc = dr.ScenarioMPC(tank(linear), NOISE, gain=[[-1.0]], weights=[1, 3], **options)
    assert {name: getattr(mpc, name) for name in options} == options
    assert (mpc.gain.tolist(), mpc.weights.tolist(), mpc.max_iterations) == ([[-1.0]], [0.25, 0.75], None)
    for name in inspect.signature(dr.ScenarioMPC).parameters:
        with pytest.raises(AttributeError, match=f"{name} cannot be changed"):
            setattr(mpc, name, getattr(mpc, name))


def arrays_of(mpc, plan):
    arrays = [plan.x, plan.last_input, plan.parameters, plan.states, plan.margins, plan.inputs]
    arrays += [*plan.backoff.values(), plan.policy.gain, mpc.gain, mpc.weights]
    for draws in (plan.draws, mpc.draws()):
        arrays += [draws.initial_state, draws.constant, draws.per_step, *draws.rows.values()]
    return arrays


@pytest.mark.parametrize("pickled", [False, True])
@pytest.mark.parametrize("options", [{}, {"robust_cost": dr.KLBall(0.1), "extra_scenarios": NOISE}])
def test_writing_to_what_it_hands_out_changes_no_later_plan(options, pickled):
    recorded = dr.Uncertainty(per_step={"w": np.linspace(-0.02, 0.02, 50)})
    mpc = dr.ScenarioMPC(tank(curved), recorded, scenarios=3, policy="feedback", gain=[[-1.0]], **options)
    if pickled:
        mpc = pickle.loads(cloudpickle.dumps(mpc, protocol=4))  # noqa: S301
    plan_again = partial(outcome, mpc, {"x": [1.9]})
    before = plan_again()
    disturbances = mpc.draws().per_step.copy()
    for array in arrays_of(mpc, mpc.plan([1.9])):
        if array.flags.writeable:
            array += 1
    assert plan_again() == before
    assert_array_equal(mpc.draws().per_step, disturbances)
