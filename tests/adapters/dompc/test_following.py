"""Functions that read the running controller, against do-mpc's own `make_step`."""

import itertools
import sys
from concurrent.futures import ThreadPoolExecutor

import cloudpickle
import numpy as np
import pytest

import drmpc as dr
from tests.adapters.dompc.designs import do_mpc, start

RUNNING = None  # The MPC of the tests that reach it through a global


def ramped(reader, symbols="SX"):
    """x⁺ = x / 2 + u wants to reach 10, under u <= last + 0.5. `reader(mpc)` makes the function that gives `last`."""
    model = do_mpc.model.Model("discrete", symbols)
    x = model.set_variable("_x", "x")
    model.set_rhs("x", 0.5 * x + model.set_variable("_u", "u"))
    model.set_variable("_tvp", "last")
    model.set_expression("double", 2 * x)
    model.setup()
    mpc = start(model, n_horizon=2, t_step=1.0)
    cost = (model.x["x"] - 10) ** 2
    mpc.set_objective(lterm=cost, mterm=cost)
    mpc.set_rterm(u=0.0)
    mpc.set_nl_cons("ramp", model.u["u"] - model.tvp["last"], ub=0.5)
    template = mpc.get_tvp_template()
    mpc.set_tvp_fun(lambda now: template)
    mpc.setup()
    mpc.set_initial_guess()
    read = reader(mpc)

    def tvp_fun(now):
        template["_tvp", :, "last"] = float(read())
        return template

    mpc.tvp_fun = tvp_fun
    return mpc


def last_input(mpc):
    return lambda: mpc.u0["u"]


def last_state(mpc):
    return lambda: mpc.x0["x"]


def held_parts(mpc):
    data = mpc.data
    u0 = mpc.u0
    return lambda: u0["u"] + data["_aux", "double"].sum() / 10 + data["success"].sum()


def shared_memory(mpc):
    """Two functions share a sum, which moves only once there is a past."""
    total = 0.0

    def add():
        nonlocal total
        total += mpc.data["_x"][-1:].sum() / 4

    def read():
        add()
        return total

    return read


def read_global():
    return RUNNING.u0["u"]


def through_a_global(mpc):
    globals()["RUNNING"] = mpc
    return read_global


def late_branch(mpc):
    return lambda: mpc.solver_stats["iter_count"] / 10 + mpc.lam_g_num[2] / 100 if mpc.t0[0] > 1 else 0.0


def own_inputs(mpc, x=0.0, steps=4):
    inputs = []
    for _ in range(steps):
        inputs.append(mpc.make_step(np.array([x])).item())
        x = 0.5 * x + inputs[-1]
    return inputs


def inputs_of(controller, x=0.0, steps=4):
    inputs = []
    plan = None
    for _ in range(steps):
        plan = controller.plan([x], previous=plan)
        inputs.append(plan.u.item())
        x = 0.5 * x + inputs[-1]
    return inputs


@pytest.mark.parametrize("reader", [last_input, held_parts, shared_memory, through_a_global, late_branch])
def test_inputs_are_those_of_make_step_and_the_object_is_untouched(reader):
    mpc = ramped(reader)
    controller = dr.from_do_mpc(mpc)
    first = inputs_of(controller)
    assert inputs_of(cloudpickle.loads(cloudpickle.dumps(controller))) == first
    assert own_inputs(mpc) == first


def test_episodes_do_not_mix_in_threads_or_when_a_step_is_planned_twice():
    controller = dr.from_do_mpc(ramped(shared_memory, "MX"))
    starts = [0.0, 2.0]
    with ThreadPoolExecutor(2) as pool:
        found = list(pool.map(lambda x: inputs_of(controller, x), starts))
    assert found == [own_inputs(ramped(shared_memory, "MX"), x) for x in starts]
    first = controller.plan([2.0])
    assert controller.plan([1.0], previous=first).u == controller.plan([1.0], previous=first).u


def test_an_applied_input_is_read_and_a_foreign_plan_is_refused():
    controller = dr.from_do_mpc(ramped(last_input))
    first = controller.plan([0.0])
    assert controller.plan([0.0], previous=first.applied([2.0])).u == pytest.approx([2.5])
    with pytest.raises(ValueError, match="design's own plan"):
        controller.plan(
            [0.0], previous=dr.Plan.create(first.problem, [0.0], [0.0, 0.0], known=first.parameters)
        )


def test_history_passes_through_tightening_and_recoveries():
    mpc = ramped(last_state)
    mpc.bounds["upper", "_x", "x"] = 3.0
    mpc.bounds["lower", "_u", "u"] = 0.0
    safe = dr.CertifiedMPC(
        dr.from_do_mpc(mpc), dr.Uncertainty(), ambiguity=dr.KLBall(0.01), max_risk=0.1, tighten=True
    )
    failed = safe.plan([8.0], previous=safe.plan([1.0]))
    assert not failed.solved
    for previous in (failed, failed.recovery):
        assert safe.plan([0.0], previous=previous).parameters[0].tolist() == [8.0]


def test_an_updated_forecast_is_seen_unless_it_cannot_be_told_from_a_memory():
    offset = [0.0]
    controller = dr.from_do_mpc(ramped(lambda mpc: lambda: mpc.u0["u"] + offset[0]))
    first = controller.plan([0.0])
    offset[0] = 1.0
    assert controller.plan([0.0], previous=first).u == pytest.approx([2.0])

    mpc = ramped(shared_memory)
    controller = dr.from_do_mpc(mpc)
    own_inputs(mpc)
    with pytest.raises(ValueError, match="your own make_step has run"):
        controller.plan([0.0])


def test_a_study_judges_the_loop_that_make_step_runs():
    design = dr.from_do_mpc(ramped(last_input), limits={"x_upper": 2.0})
    run = dr.simulate(design, x0=[0.0], steps=5, episodes=2)["controller"]
    assert run.states[1, 1:, 0] == pytest.approx([0.5, 1.25, 2.125, 3.0625, 4.03125], abs=1e-6)
    assert run.violations[0].sum() == 3  # Those of x_upper. The ramp is judged against the input before.


def test_a_study_needs_the_plants_value_of_what_follows_the_controller():
    with pytest.raises(ValueError, match=r"true_profiles=\{'last'"):
        dr.simulate(dr.from_do_mpc(ramped(last_state)), x0=[0.0], steps=3)
    design = dr.from_do_mpc(ramped(last_state), true_profiles={"last": 9.0})
    run = dr.simulate(design, x0=[0.0], steps=4)["controller"]
    assert run.inputs[0, :, 0] == pytest.approx(own_inputs(ramped(last_state)))
    assert not run.violations.any()


def test_a_study_notices_a_parameter_that_differs_only_in_a_narrow_band_of_states():
    def in_band(mpc):
        return lambda: 3.0 if 1.2 < float(mpc.x0["x"]) < 1.8 else 1.0

    design = dr.from_do_mpc(ramped(in_band))
    run = dr.simulate(design, x0=[2.0], steps=4)["controller"]
    assert run.inputs[0, :, 0] == pytest.approx([1.5] * 4)
    with pytest.raises(ValueError, match=r"at step 2, .*true_profiles=\{'last'"):
        dr.simulate(design, x0=[0.0], steps=4)
    stated = dr.from_do_mpc(ramped(in_band), true_profiles={"last": 3.0})
    run = dr.simulate(stated, x0=[0.0], steps=4)["controller"]
    assert run.inputs[0, :, 0] == pytest.approx(own_inputs(ramped(in_band)))


def with_a_generator(mpc):
    counts = (count for count in itertools.count())
    return lambda: mpc.u0["u"] + next(counts)


def with_an_estimator(mpc):
    estimator = do_mpc.estimator.StateFeedback(mpc.model)
    return lambda: estimator.x0["x"]


def writing(mpc):
    def read():
        mpc.u0 = np.ones(1)
        return 0.0

    return read


def moving_a_bound(mpc):
    def read():
        mpc.bounds["upper", "_u", "u"] = mpc.u0["u"] + 1
        return 0.0

    return read


def through_a_module(mpc):
    globals()["RUNNING"] = mpc
    module = sys.modules[__name__]
    return lambda: module.RUNNING.u0["u"]


@pytest.mark.parametrize(
    ("reader", "message"),
    [
        (with_a_generator, "needs a copy"),
        (with_an_estimator, "'x0' of a StateFeedback"),
        (writing, "changes the MPC"),
        (moving_a_bound, "needs more than"),
        (through_a_module, "global of an imported module"),
    ],
)
def test_what_no_episode_can_have_is_refused(reader, message):
    with pytest.raises(ValueError, match=f"{message}.*watch_do_mpc"):
        dr.from_do_mpc(ramped(reader))


def test_a_converted_parameter_can_be_freed_to_be_drawn():
    problem = dr.problem_from_do_mpc(ramped(last_input), profiles={"last": None})
    drawn = dr.Uncertainty(constant={"last": [0.25, 1.0]})
    assert dr.ScenarioMPC(problem, drawn, scenarios=2).plan([0.0]).u == pytest.approx([0.75])
    with pytest.raises(ValueError, match="Did you mean 'last'"):
        dr.problem_from_do_mpc(ramped(last_input), profiles={"lst": None})


def test_the_conversion_refuses_it_unless_a_profile_replaces_it():
    mpc = ramped(last_input)
    with pytest.raises(ValueError, match="reads the running controller"):
        dr.problem_from_do_mpc(mpc)
    assert dr.ScenarioMPC(dr.problem_from_do_mpc(mpc, profiles={"last": 1.0})).plan([0.0]).u == pytest.approx(
        [1.5]
    )
