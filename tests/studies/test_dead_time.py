"""Closed loops under dead time, against a loop with a deque and hand-written delay states."""

import numpy as np
import pytest

import drmpc as dr
from drmpc.shifts.disturbance import realised_margins, revealed_disturbance
from tests.control.delayed import IN_TRANSIT, RAIN, START, Tanks, by_hand, delayed, levels


def simulation(controller, uncertainty, **options):
    return dr.simulate({"only": controller}, uncertainty, **options)["only"]


def plant_function(x, u):
    return list(levels(*x, *u, 0.0, 0.2).values())


@pytest.mark.parametrize(
    ("plant", "delay"), [(None, 3), (plant_function, 3), (delayed(0.2, delay=5).model, 5)]
)
def test_the_simulated_plant_delays(plant, delay):
    mpc = dr.ScenarioMPC(delayed(0.2))
    run = simulation(mpc, dr.Uncertainty(), x0=START, steps=8, episodes=1, plant=plant)
    tanks = Tanks(0.2, delay)
    plan = None
    for step in range(8):
        plan = mpc.plan(tanks.x, previous=plan)
        plan = plan.recovery or plan
        assert run.inputs[0, step] == pytest.approx(plan.u)
        assert run.states[0, step + 1] == pytest.approx(tanks.step(plan.u))
        assert run.margins[0, step, run.rows.index("flow_upper")] == pytest.approx(tanks.flow - 0.8, abs=1e-7)


def test_episodes_that_are_lost_take_their_inputs_in_transit_with_them():
    def policy(x):
        return np.array([np.nan if x[0] > 0.9 else 0.8 - x[0], 0.0, 0.0])

    controller = dr.from_policy(policy, delayed())
    run = simulation(
        controller, dr.Uncertainty(), x0=[[1.0, 0.0], START], steps=6, episodes=2, on_failure="stop"
    )
    tanks = Tanks()
    for state in run.states[1, 1:]:
        assert state == pytest.approx(tanks.step(policy(tanks.x)))


def test_the_filter_is_that_of_hand_written_delay_states():
    measure = {"b": 0.05, "flow": 0.05}
    ours = dr.ExtendedKalmanFilter(delayed(0.2), RAIN, {"b": 0.05}).start(START)
    theirs = dr.ExtendedKalmanFilter(by_hand(0.2), RAIN, {"b": 0.05}).start([*START, *IN_TRANSIT])
    rng = np.random.default_rng(0)
    for u in [None, *rng.uniform(size=(6, 3))]:
        y = {"b": rng.uniform(size=1)}
        x, covariance = ours(y, u)
        whole, whole_covariance = theirs(y, u)
        assert x == pytest.approx(whole[:2])
        assert covariance == pytest.approx(whole_covariance[:2, :2])

    # Without noise, an estimate stays exact only if the sensor and the filter agree on the input that acts.
    problem = delayed(0.2)
    ekf = dr.ExtendedKalmanFilter(problem, RAIN, measure)
    exact = dict.fromkeys(measure, 0.0)
    run = simulation(
        dr.ScenarioMPC(problem), dr.Uncertainty(), x0=START, steps=6, episodes=1, estimator=ekf, measure=exact
    )
    assert run.estimates == pytest.approx(run.states[:, :-1], abs=2e-3)


def test_the_monitor_finds_the_disturbance_behind_the_delayed_input():
    plan = dr.ScenarioMPC(delayed(0.2)).plan(START)
    tanks = Tanks(0.2)
    x_next = tanks.step(plan.u, rain=0.02)
    found = revealed_disturbance(plan, x_next, RAIN, np.linspace(-0.1, 0.1, 9)[:, None])
    assert found == pytest.approx([0.02])
    assert realised_margins(plan, x_next, RAIN, found)[-1] == pytest.approx(tanks.flow - 0.8)


def test_a_study_is_resumed_only_with_the_same_delay_and_history(tmp_path):
    def run(problem):
        controllers = {"mpc": dr.ScenarioMPC(problem)}
        return dr.simulate(controllers, RAIN, x0=START, steps=5, episodes=2, out=tmp_path)

    first = run(delayed())
    assert run(delayed())["mpc"].states == pytest.approx(first["mpc"].states)
    for other in (delayed(delay=2), delayed(past_inputs={"pump": [0.3]})):
        with pytest.raises(FileExistsError, match="another study"):
            run(other)


def test_controllers_with_different_delays_need_a_plant():
    controllers = {"three": dr.ScenarioMPC(delayed()), "two": dr.ScenarioMPC(delayed(delay=2))}
    with pytest.raises(ValueError, match="different models"):
        dr.simulate(controllers, RAIN, x0=START, steps=2, episodes=1)
