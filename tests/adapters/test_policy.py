import threading
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import cloudpickle
import numpy as np
import pytest
from scipy import stats

import drmpc as dr

MODEL = dr.Model.discrete(lambda v: {"x": v.x + v.u + v.w}, states=["x"], inputs=["u"], parameters={"w": 0.0})
PROBLEM = dr.ControlProblem(
    MODEL,
    4,
    stage_cost=lambda v: v.x**2,
    constraints={"top": lambda v: v.x <= 1},
    input_bounds={"u": (-2, 2)},
)
DRAWS = dr.Uncertainty(per_step={"w": stats.norm(0, 0.1)}).draw(MODEL, 7, 4, 0)


def integrating(locked=False):
    total = [0.0]
    lock = threading.Lock() if locked else None

    def policy(x):
        assert locked == (lock is not None)
        total[0] += x[0]
        return -0.5 * x[0] - 0.1 * total[0]

    return policy


@pytest.mark.parametrize("batched", [False, True])
def test_a_gain_is_replayed_with_its_feedback(batched):
    plan = dr.from_policy(lambda x: -0.5 * x, PROBLEM, batched=batched).plan([0.8])
    assert plan.inputs[:, 0] == pytest.approx(-0.4 * 0.5 ** np.arange(4))
    assert plan.cost == pytest.approx(0.64 * (1 - 0.25**4) / 0.75)
    x = np.full(7, 0.8)
    for step, noise in enumerate(DRAWS.per_step[:, 0]):
        x = 0.5 * x + noise
        assert plan.rollout(DRAWS).margins[0, step] == pytest.approx(x - 1)


@pytest.mark.parametrize("locked", [False, True], ids=["copied", "replayed"])
def test_a_memory_is_carried_by_previous_and_by_each_sample(locked):
    controller = dr.from_policy(lambda: integrating(locked), PROBLEM, factory=True)
    first = controller.plan([1.0])
    controller.plan([5.0], previous=first)
    second = controller.plan([0.4], previous=first)
    assert second.u == pytest.approx([-0.34])
    assert controller.plan([0.1], previous=cloudpickle.loads(cloudpickle.dumps(second))).u == pytest.approx(
        [-0.2]
    )
    x = np.full(7, 0.4)
    total = 1.0
    for noise in DRAWS.per_step[:, 0]:
        total = total + x
        x = 0.5 * x - 0.1 * total + noise
    assert second.rollout(DRAWS).states[-1, 0] == pytest.approx(x)


def test_a_memory_without_a_factory_is_refused():
    with pytest.raises(ValueError, match="factory=True"):
        dr.from_policy(integrating(), PROBLEM).plan([1.0])


def test_inputs_saturate():
    assert dr.from_policy(lambda x: -x, PROBLEM).plan([5.0]).inputs[:, 0] == pytest.approx([-2, -2, -1, 0])


def test_nan_fails_the_plan_and_is_a_violation_in_a_rollout():
    controller = dr.from_policy(lambda x: np.nan if x[0] > 0.55 else 0.0, PROBLEM)
    assert controller.plan([0.6]).status is dr.Status.FAILED
    margins = controller.plan([0.5]).rollout(DRAWS).margins[0]
    assert np.array_equal(np.isinf(margins[1]), DRAWS.per_step[0, 0] > 0.05)
    assert np.isinf(margins[1:, np.isinf(margins[1])]).all()


def test_time_parameters_and_back_off_are_passed_by_name():
    def policy(x, t, parameters, backoff):
        return {"u": 0.1 * t - parameters["w"] - backoff["top"][0]}

    plan = dr.from_policy(policy, PROBLEM).plan([0.0], parameters={"w": 0.5}, backoff={"top": 0.25})
    assert plan.inputs[:, 0] == pytest.approx([-0.75, -0.65, -0.55, -0.45])


def test_episodes_side_by_side_have_a_memory_each():
    act = dr.from_policy(integrating, PROBLEM, factory=True).start_episodes(2)
    act(np.array([[1.0, 2.0]]), 0)
    assert act(np.zeros((1, 2)), 1)[0] == pytest.approx([-0.1, -0.2])


def test_the_first_step_alone():
    plan = dr.from_policy(lambda x: -0.5 * x, PROBLEM, scope="first_step").plan([0.8])
    assert (plan.scope, plan.states[1, 0]) == ("first_step", pytest.approx(0.4))


@pytest.mark.parametrize(
    ("function", "options", "message"),
    [
        (3, {}, "must be a function"),
        (lambda: abs, {}, "factory=True"),
        (lambda: None, {"factory": True}, "a factory must return"),
        (lambda x: [1, 2], {}, "must return a value for u"),
        (lambda x: None, {}, "must return a value for u"),
        (lambda x: 0.0, {"batched": True}, "must return shape"),
        (lambda x: x, {"scope": "all"}, "unknown name 'all'"),
    ],
)
def test_refusals(function, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        dr.from_policy(function, PROBLEM, **options).plan([0.0])


def test_settings_are_frozen():
    with pytest.raises(AttributeError, match="scope cannot be changed"):
        dr.from_policy(lambda x: -x, PROBLEM).scope = "first_step"


def test_threads_share_a_memory():
    def yielding():
        policy = integrating()

        def slow(x):
            u = policy(x)
            time.sleep(0)  # Lets another thread in while this call is under way.
            return u

        return slow

    controller = dr.from_policy(yielding, PROBLEM, factory=True)
    expected = controller.plan([1.0]).rollout(DRAWS).states
    first = controller.plan([1.0])
    states = np.linspace(0, 1, 8)

    def follow(x):
        second = controller.plan([x], previous=first)
        return controller.plan([0.0], previous=second).u[0], first.rollout(DRAWS).states

    with ThreadPoolExecutor(4) as pool:
        inputs, rollouts = zip(*pool.map(follow, states), strict=True)
    assert inputs == pytest.approx(-0.1 * (1 + states))
    assert all(np.array_equal(rollout, expected) for rollout in rollouts)


def test_a_plan_of_another_policy_hands_on_its_calls_and_not_the_policy():
    first = dr.from_policy(lambda: lambda x: 1.0, PROBLEM, factory=True).plan([1.0])
    controller = dr.from_policy(integrating, PROBLEM, factory=True)
    assert [controller.plan([0.4], previous=first).u[0] for _ in range(2)] == pytest.approx([-0.34, -0.34])


def test_a_policy_that_edits_its_arguments_changes_no_later_plan():
    def build():
        total = [0.0]

        def policy(x, backoff):
            total[0] += backoff["top"][0]
            backoff["top"][:] = 0.0
            return -total[0]

        return policy

    controller = dr.from_policy(build, PROBLEM, factory=True, scope="first_step")
    first = controller.plan([0.0], backoff={"top": 0.25})
    assert [controller.plan([0.0], previous=first).u[0] for _ in range(2)] == [-0.25, -0.25]


RECORDED = dr.Uncertainty(constant={"w": np.random.default_rng(0).normal(0, 0.1, 140)})
ASKED = {"ambiguity": dr.KLBall(0.01), "max_risk": 0.2}


@pytest.mark.parametrize("scope", ["plan", "first_step"])
def test_the_rows_of_a_controller_that_the_policy_asks_are_held_out(scope):
    problem = PROBLEM.replace(horizon=2)
    mpc = dr.ScenarioMPC(problem, RECORDED, scenarios=40)
    policy = dr.from_policy(lambda x: mpc.plan(x).u, problem, scope=scope)
    certified_on = []

    class Spy:
        def __init__(self):
            self.problem = problem

        def plan(self, x, **options):
            plan = policy.plan(x, **options)

            def replay(replayed, draws, steps):
                certified_on.extend(draws.constant[0])
                return plan.replay(replayed, draws, steps)

            return replace(plan, replay=replay)

    plan = dr.CertifiedMPC(Spy(), RECORDED, **ASKED).plan([0.0])
    assert policy.plan([0.0]).planning_data == mpc.planning_data != ()
    assert plan.certificate.samples == 100
    assert set(certified_on) == set(RECORDED.constant["w"]) - set(mpc.plan([0.0]).draws.constant[0])


def test_a_memory_keeps_the_rows_of_a_plan_that_it_stored():
    mpc = dr.ScenarioMPC(PROBLEM, RECORDED, scenarios=40)

    def build():
        stored = []

        def follow(x):
            if not stored:
                stored.extend(mpc.plan(x).inputs)
            return stored.pop(0)

        return follow

    controller = dr.from_policy(build, PROBLEM, factory=True, scope="first_step")
    second = controller.plan([0.0], previous=controller.plan([0.5]))
    assert second.planning_data == mpc.planning_data


def test_rows_that_only_some_samples_reach_are_refused():
    problem = PROBLEM.replace(horizon=2)
    mpc = dr.ScenarioMPC(problem, RECORDED, scenarios=40)
    backup = dr.from_policy(lambda x: mpc.plan(x).u if x[0] > 0.15 else 0.0, problem)
    with pytest.raises(ValueError, match="could not be held out"):
        dr.CertifiedMPC(backup, RECORDED, **ASKED).plan([0.0])
