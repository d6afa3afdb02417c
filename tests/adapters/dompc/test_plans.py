"""The adapter's plans and rollouts against do-mpc's own `make_step` and `Simulator`."""

import subprocess
import sys

import casadi as ca
import cloudpickle
import numpy as np
import pytest
from scipy import stats

import drmpc as dr
from tests.adapters.dompc.designs import (
    DT,
    X0,
    do_mpc,
    drain,
    drifting,
    hot,
    linear_design,
    oven,
    simulator,
    start,
)

DESIGNS = {
    "SX": {},
    "MX": {"symbols": "MX", "edit": hot()},
    "discrete": {"kind": "discrete"},
    "tree": {"n_robust": 2},
    "open loop": {"n_robust": 1, "open_loop": True},
    "soft": {"limit": np.inf, "edit": hot(soft_constraint=True, penalty_term_cons=100.0)},
}


def run(controller, steps, x=X0):
    plans = [None]
    for _ in range(steps):
        plans.append(controller.plan(x, previous=plans[-1]))
        x = plans[-1].states[1]
    return plans[1:]


@pytest.mark.parametrize("options", DESIGNS.values(), ids=DESIGNS)
def test_inputs_are_those_of_make_step_and_the_object_is_untouched(options):
    mpc = oven(**options)
    controller = dr.from_do_mpc(mpc)
    controller.plan(X0 - 1, backoff=dict.fromkeys(controller.problem.rows, 0.5))
    plans = run(controller, 4)
    assert len(mpc.data["_u"]) == 0
    for plan in plans:
        assert np.array_equal(mpc.make_step(plan.x).ravel(), plan.u)


def test_a_tree_plan_follows_the_first_path_and_reports_the_worst():
    mpc = oven(n_robust=2, store_full_solution=True)
    plan = dr.from_do_mpc(mpc).plan(X0)
    mpc.make_step(X0)
    assert plan.scope == "first_step"
    assert plan.inputs[:, 0] == pytest.approx(mpc.data.prediction(("_u", "power"))[0, :, 0])
    worst = [
        max(float(T) for T in mpc.opt_x_num_unscaled["_x", k, : 3 ** min(k, 2), -1, "T"]) for k in (1, 2, 3)
    ]
    assert plan.margins[0, :3] == pytest.approx(np.array(worst) - 80)
    assert dr.from_do_mpc(oven(n_robust=1, open_loop=True)).plan(X0).scope == "plan"


@pytest.mark.parametrize(
    ("kind", "symbols"), [("continuous", "SX"), ("continuous", "MX"), ("discrete", "SX")]
)
def test_rollouts_match_the_simulator(kind, symbols):
    mpc = oven(kind=kind, symbols=symbols)
    plan = dr.from_do_mpc(mpc).plan(X0)
    uncertainty = dr.Uncertainty(constant={"gain": [1.2]}, per_step={"heat_noise": stats.norm(0, 0.3)})
    draws = uncertainty.draw(plan.problem.model, 1, 6, 0)
    plant = simulator(mpc.model, X0, gain=1.2)
    theirs = [plant.make_step(u[:, None], w0=w) for u, w in zip(plan.inputs, draws.per_step, strict=True)]
    np.testing.assert_allclose(plan.rollout(draws).states[1:], theirs, rtol=1e-5)


@pytest.mark.parametrize(("kind", "symbols"), [("continuous", "SX"), ("discrete", "MX")])
def test_dae_rollouts_match_the_simulator(kind, symbols):
    mpc = drain(kind, symbols)
    plan = dr.from_do_mpc(mpc).plan([1.0, 0.5])
    plant = simulator(mpc.model, plan.x)
    theirs = [plant.make_step(u[:, None]) for u in plan.inputs]
    ours = plan.rollout(dr.Uncertainty().draw(plan.problem.model, 1, 6, 0)).states[1:]
    np.testing.assert_allclose(ours, theirs, rtol=1e-5)


def test_another_root_of_the_algebraic_equations_is_refused():
    with pytest.raises(ValueError, match=r"Pass algebraic=\{'flow': \[1.0, 0.707"):
        dr.from_do_mpc(drain(), algebraic={"flow": -1}).plan([1.0, 0.5])


@pytest.mark.parametrize(("integer", "expected"), [(False, 2.4), (True, 2.0)])
def test_linear_models_and_integer_inputs(integer, expected):
    assert dr.from_do_mpc(linear_design(integer)).plan([0.0]).u == pytest.approx([expected], abs=1e-3)


def test_a_lookup_table_in_an_mx_model():
    model = do_mpc.model.Model("discrete", "MX")
    x = model.set_variable("_x", "x")
    u = model.set_variable("_u", "u")
    model.set_rhs("x", ca.interpolant("loss", "linear", [[0, 1, 4]], [0, 0.5, 1])(x) + u)
    model.setup()
    mpc = start(model, n_horizon=2)
    mpc.set_objective(lterm=(model.x["x"] - 2.5) ** 2, mterm=(model.x["x"] - 2.5) ** 2)
    mpc.set_rterm(u=0.0)
    mpc.setup()
    plan = dr.from_do_mpc(mpc).plan([0.5])
    assert plan.rollout(dr.Uncertainty().draw(plan.problem.model, 1, 2, 0)).states[
        1:
    ].ravel() == pytest.approx(2.5)


def test_added_noise_is_a_rate():
    plan = dr.from_do_mpc(oven(), noise=["T"]).plan(X0)
    states = plan.rollout(
        dr.Uncertainty(constant={"T_noise": [0, 1]}).draw(plan.problem.model, 2, 6, 0)
    ).states
    assert states[1, 0, 1] - states[1, 0, 0] == pytest.approx(DT, rel=0.02)


@pytest.mark.parametrize(
    ("options", "x", "status", "message"),
    [
        ({}, [95.0, 1.0], dr.Status.INFEASIBLE, "already breaks 'T_upper' by 15"),
        ({}, [79.0, 30.0], dr.Status.INFEASIBLE, r"break 'T_upper' by [\d.]+ at step 1"),
        ({"nlpsol_opts": {"ipopt.max_iter": 1}}, X0, dr.Status.OUT_OF_BUDGET, "Maximum_Iterations"),
        (
            {"nlpsol_opts": {"ipopt.max_iter": 1, "error_on_fail": True}},
            X0,
            dr.Status.OUT_OF_BUDGET,
            "Maximum",
        ),
    ],
)
def test_a_silent_failure_is_reported(options, x, status, message):
    plan = dr.from_do_mpc(oven(**options)).plan(x)
    assert plan.status is status
    with pytest.raises(dr.SolverError, match=message):
        _ = plan.u


def test_an_optimum_under_an_unreachable_tolerance_is_no_failure():
    mpc = oven(nlpsol_opts={"ipopt.tol": 1e-20, "ipopt.acceptable_iter": 0})
    controller = dr.from_do_mpc(mpc)
    plan = controller.plan(X0)
    _ = mpc.make_step(X0)
    assert not mpc.solver_stats["success"]
    assert plan.u == pytest.approx(oven().make_step(X0).ravel(), abs=1e-5)
    assert "out of reach" in plan.notes[-1]


def test_given_parameters_replace_the_designs_functions():
    controller = dr.from_do_mpc(oven())
    plan = controller.plan(X0, parameters={"target": 77.0, "gain": 1.3})
    assert plan.states[-1, 0] == pytest.approx(77, abs=0.2)
    assert np.abs(controller.discretisation(plan)["T_upper"]).max() < 0.01
    assert np.array_equal(dr.from_do_mpc(oven(), profiles={"target": 77.0, "gain": 1.3}).plan(X0).u, plan.u)
    with pytest.raises(ValueError, match="holds 'gain' constant"):
        controller.plan(X0, parameters={"gain": np.linspace(1, 2, 7)})


@pytest.mark.parametrize("source", ["list", "random"])
def test_a_function_with_a_memory_is_left_alone_and_called_once_per_step(source):
    mpc = oven(drifting(source))
    controller = dr.from_do_mpc(mpc)
    plans = run(controller, 3)
    assert [plan.u for plan in run(controller, 3)] == [plan.u for plan in plans]
    assert [mpc.make_step(plan.x).item() for plan in plans] == [plan.u.item() for plan in plans]


def test_a_forecast_that_the_user_updates_is_seen():
    mpc = oven()
    template = mpc.get_tvp_template()
    mpc.set_tvp_fun(lambda now: template)
    controller = dr.from_do_mpc(mpc)
    template["_tvp", :, "target"] = 77.0
    assert controller.plan(X0).states[-1, 0] == pytest.approx(77, abs=0.2)


def test_what_cannot_be_copied_needs_a_builder_for_workers():
    with pytest.raises(TypeError, match="p_fun cannot be sent to another process"):
        cloudpickle.dumps(dr.from_do_mpc(oven(drifting("generator"))))
    controller = dr.from_do_mpc(lambda: oven(drifting("generator")))
    plans = run(controller, 3)
    assert [plan.parameters[0, 1] for plan in plans] == pytest.approx([1.02, 1.03, 1.04])
    assert run(cloudpickle.loads(cloudpickle.dumps(controller)), 3)[-1].u == plans[-1].u


def test_another_process_gives_the_same_bits():
    controllers = [dr.from_do_mpc(oven(symbols="MX")), dr.from_do_mpc(oven(drifting("random"), n_robust=1))]
    expected = [run(controller, 3)[-1].inputs for controller in controllers]
    script = (
        "import sys, cloudpickle; found = []\n"
        "for controller in cloudpickle.load(sys.stdin.buffer):\n"
        "    plan = controller.plan([78.0, 1.0])\n"
        "    for _ in range(2): plan = controller.plan(plan.states[1], previous=plan)\n"
        "    found.append(plan.inputs)\n"
        "cloudpickle.dump(found, sys.stdout.buffer)"
    )
    done = subprocess.run(
        [sys.executable, "-c", script], input=cloudpickle.dumps(controllers), capture_output=True
    )
    assert done.returncode == 0, done.stderr.decode()
    assert np.array_equal(cloudpickle.loads(done.stdout), expected)


def test_a_guess_of_the_users_own_is_kept():
    mpc = oven()
    mpc.opt_x_num["_u", 2] = 1.5
    assert dr.from_do_mpc(mpc).plan(X0).u == mpc.make_step(X0).ravel()


def scale_parameter(mpc):
    mpc._p_scaling["gain"] = 2


@pytest.mark.parametrize(
    ("build", "options", "message"),
    [
        (lambda: "mpc", {}, "must be a do-mpc MPC"),
        (lambda: start(oven().model), {}, "not set up"),
        (lambda: do_mpc.controller.LQR(linear_design().model), {}, "from_policy"),
        (lambda: oven(scale_parameter), {}, r"scaling\['_p'"),
        (oven, {"noise": ["t"]}, "unknown name 't'"),
        (oven, {"limits": {"T_uper": 1}}, "Did you mean 'T_upper'"),
        (oven, {"limits": {"T_upper": np.nan}}, "must be a number"),
        (oven, {"tolerances": {"T_upper": -1}}, "at least 0"),
        (oven, {"constraints": {"T_upper": lambda v: v.T <= 1}}, "use limits="),
    ],
)
def test_refusals(build, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        dr.from_do_mpc(build, **options)
