"""do-mpc's estimators against the exact motion of a cart."""

import cloudpickle
import numpy as np
import pytest

import drmpc as dr
from tests.adapters.dompc.designs import do_mpc

STEP = 0.1


def ekf(step=STEP):
    model = do_mpc.model.Model("continuous")
    place = model.set_variable("_x", "place")
    speed = model.set_variable("_x", "speed")
    push = model.set_variable("_u", "push")
    brake = model.set_variable("_u", "brake")
    model.set_rhs("place", speed)
    model.set_rhs("speed", push - brake)
    model.set_meas("place", place)
    model.setup()
    estimator = do_mpc.estimator.EKF(model)
    estimator.settings.t_step = step
    estimator.setup()
    return estimator


def adapted(estimator):
    return dr.from_do_mpc_estimator(estimator, Q=np.eye(2), R=1.0)


def cart(states, inputs=("brake", "push")):
    return dr.Model.continuous(
        lambda v: dict.fromkeys(states, v[inputs[0]]), states=list(states), inputs=list(inputs), dt=STEP
    )


def test_a_copied_continuous_filter_integrates():
    update = cloudpickle.loads(cloudpickle.dumps(adapted(ekf()))).start(np.array([1.0, 2.0]))
    estimate = update({"place": np.array([1.215])}, np.array([4.0, 1.0]))
    assert estimate == pytest.approx([1 + 2 * STEP + 1.5 * STEP**2, 2 + 3 * STEP], abs=1e-4)


def test_states_and_inputs_are_matched_by_name():
    update = adapted(ekf()).for_model(cart(["speed", "place"])).start(np.array([2.0, 1.0]))
    assert update({"place": np.array([1.0])}, None).tolist() == [2.0, 1.0]
    assert update({"place": np.array([1.215])}, np.array([1.0, 4.0])) == pytest.approx([2.3, 1.215], abs=1e-4)


@pytest.mark.parametrize(
    ("step", "model", "message"),
    [
        (1.0, cart(["place", "speed"]), "t_step is 1, but the controller's step is 0.1"),
        (STEP, cart(["place", "pace"]), "estimator's states"),
        (STEP, cart(["place", "speed"], ["push"]), "estimator's inputs"),
    ],
)
def test_a_filter_for_another_model_is_refused(step, model, message):
    with pytest.raises(ValueError, match=message):
        adapted(ekf(step)).for_model(model)


def coasting(step=STEP):
    """A controller that lists the states in the other order than the filter, and never pushes."""
    model = dr.Model.continuous(
        lambda v: {"speed": v.push - v.brake, "place": v.speed},
        states=["speed", "place"],
        inputs=["brake", "push"],
        dt=step,
    )
    return dr.from_policy(lambda x: [0.0, 0.0], dr.ControlProblem(model, 2))


def study(controller):
    conditions = {"x0": [2.0, 1.0], "steps": 3, "episodes": 1, "measure": {"place": 0}}
    return dr.simulate(controller, dr.Uncertainty(), estimator=adapted(ekf()), **conditions)


def test_a_study_matches_the_states_by_name():
    run = study(coasting())["controller"]
    assert run.estimates[0] == pytest.approx(np.array([[2.0, 1.0], [2.0, 1.2], [2.0, 1.4]]), abs=1e-4)


def test_a_study_refuses_a_filter_with_another_step():
    with pytest.raises(ValueError, match="t_step"):
        study(coasting(step=0.2))
