"""A design gives the same plans whatever was called before, in any thread or process, and through any wrapper."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import cloudpickle
import numpy as np
import pytest

import drmpc as dr
from drmpc.control.plan import episode_notes
from tests.adapters.dompc.designs import X0, do_mpc, drifting, oven, start


def loaded(forecast):
    """x⁺ = x + u + load, where tvp_fun reads the load from `forecast`."""
    model = do_mpc.model.Model("discrete")
    x = model.set_variable("_x", "x")
    model.set_rhs("x", x + model.set_variable("_u", "u") + model.set_variable("_tvp", "load"))
    model.setup()
    mpc = start(model, n_horizon=2)
    mpc.set_objective(mterm=x**2, lterm=x**2)
    mpc.set_rterm(u=0.0)
    template = mpc.get_tvp_template()

    def tvp_fun(now):
        template["_tvp", :, "load"] = forecast(now)
        return template

    mpc.set_tvp_fun(tvp_fun)
    mpc.setup()
    return mpc


def test_a_second_study_sees_an_updated_forecast():
    now = {"load": 0.0}
    controller = dr.from_do_mpc(loaded(lambda time: now["load"]))
    dr.simulate(controller, x0=[0.0], steps=3)
    now["load"] = -1.0
    run = dr.simulate(controller, x0=[0.0], steps=3)["controller"]
    assert run.inputs.ravel() == pytest.approx([1, 1, 1], abs=1e-6)
    assert run.states.ravel() == pytest.approx([0, 0, 0, 0], abs=1e-6)


def test_a_converted_problem_keeps_its_forecast_at_steps_seen_and_unseen():
    now = {"load": 0.5}
    problem = dr.problem_from_do_mpc(loaded(lambda time: now["load"]))
    now["load"] = -1.0
    assert problem.parameters_at(0, 9).ravel().tolist() == [0.5] * 9


def test_a_bad_value_of_a_function_with_a_memory_stays_at_its_step():
    calls = []

    def forecast(time):
        calls.append(time)
        return np.nan if len(calls) == 3 else 1.0

    mpc = loaded(forecast)
    calls.clear()
    controller = dr.from_do_mpc(mpc)
    for _ in range(2):
        with pytest.raises(ValueError, match="tvp_fun at step 2 must be finite"):
            controller.forecast(2)


def test_settings_and_values_that_are_handed_out_cannot_change_a_plan():
    controller = dr.from_do_mpc(oven(drifting("list"), kind="discrete", n_horizon=2))
    first = controller.plan(X0)
    controller.forecast(0)[:] = 0.0
    controller.problem.profiles["gain"](0.0)[:] = 0.0
    with pytest.raises(AttributeError, match="cannot be changed"):
        controller.problem = None
    assert np.array_equal(controller.plan(X0).inputs, first.inputs)


@pytest.mark.parametrize("source", ["list", "random"])
def test_threads_share_a_controller(source):
    mpc = oven(drifting(source), kind="discrete", n_horizon=3)
    alone = dr.from_do_mpc(mpc)
    shared = dr.from_do_mpc(mpc)
    starts = [X0 - 1, X0 + 20, X0, X0 + 30]  # Failures show in statistics that the solver shares.

    def episode(controller, x):
        outcomes = []
        plan = None
        for _ in range(3):
            plan = controller.plan(x, previous=plan)
            outcomes.append((plan.status, plan.iterations, plan.parameters.tobytes(), plan.states.tobytes()))
        return outcomes

    with ThreadPoolExecutor(len(starts)) as pool:
        together = list(pool.map(lambda x: episode(shared, x), starts))
    assert together == [episode(alone, x) for x in starts]


def test_notes_pass_through_a_wrapper_that_keeps_its_own_warm_start():
    design = dr.from_do_mpc(oven(n_horizon=3), limits={"T_lower": 0})
    first = design.plan(X0)
    second = design.plan(first.states[1], previous=first)
    wrapped = [replace(plan, warm_start="the wrapper's") for plan in (first, second)]
    assert [note.split()[0] for note in first.notes] == ["Discretisation,", "The"]
    assert wrapped[0].notes == first.notes
    assert episode_notes(wrapped) == episode_notes([first, second])
    assert [note.split()[0] for note in episode_notes(wrapped)] == ["Discretisation,", "The", "Where"]
    assert np.array_equal(
        design.discretisation(wrapped[0])["T_upper"], design.discretisation(first)["T_upper"]
    )
    with pytest.raises(ValueError, match="solved plan of a do-mpc design"):
        design.discretisation(design.plan(X0 + 20))


def test_plans_and_wrappers_of_a_design_that_needs_its_builder_can_be_pickled():
    design = dr.from_do_mpc(lambda: oven(drifting("generator"), n_horizon=2))
    safe = dr.CertifiedMPC(design, dr.Uncertainty(), ambiguity=dr.KLBall(0.01), max_risk=0.1)
    first = safe.plan(X0)
    second = safe.plan(first.states[1], previous=first)
    sent, sent_first = cloudpickle.loads(cloudpickle.dumps((safe, first)))
    assert sent_first.notes == first.notes != ()
    assert np.array_equal(sent.plan(first.states[1], previous=sent_first).inputs, second.inputs)
    assert sent.problem.parameters_at(0)[:, 1] == pytest.approx([1.02, 1.03, 1.04])
