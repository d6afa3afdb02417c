import threading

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
    total, lock = [0.0], threading.Lock() if locked else None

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
    x, total = np.full(7, 0.4), 1.0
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
