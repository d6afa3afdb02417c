"""What stands in for a failed solve, and tightening at the reach of a scenario tree."""

import casadi as ca
import cloudpickle
import numpy as np
import pytest
from scipy import stats

import drmpc as dr
from drmpc.adapters.dompc.structure import Structure
from tests.adapters.dompc.designs import (
    DT,
    X0,
    by_hand,
    do_mpc,
    drain,
    hot,
    linear_design,
    oven,
    simulator,
    start,
)

ASKED = {"ambiguity": dr.KLBall(0.0005), "max_risk": 0.1, "samples": 1500}
SPREAD = 0.05
NOISE = dr.Uncertainty(per_step={"x_noise": stats.norm(0, SPREAD)})


def delayed(kind="dead time", *, as_nl_cons=False, symbols="SX", **settings):
    """x wants to pass its limit of 1, and an input takes two steps to move it. The tree has three gains."""
    model = do_mpc.model.Model("discrete", symbols)
    x = model.set_variable("_x", "x")
    v = model.set_variable("_x", "v")
    u = model.set_variable("_u", "u")
    model.set_rhs("x", 0.5 * x + model.set_variable("_p", "gain") * v, process_noise=True)
    model.set_rhs("v", u if kind == "dead time" else 0.5 * v + u)
    model.setup()
    mpc = start(model, **{"n_horizon": 4, "n_robust": 2} | settings)
    cost = (model.x["x"] - 2) ** 2
    mpc.set_objective(lterm=cost, mterm=cost)
    mpc.set_rterm(u=1e-3)
    mpc.bounds["lower", "_u", "u"] = -1
    mpc.bounds["upper", "_u", "u"] = 1
    if as_nl_cons:
        mpc.set_nl_cons("x_upper", model.x["x"], ub=1)
    else:
        mpc.bounds["upper", "_x", "x"] = 1
    mpc.set_uncertainty_values(gain=np.array([1.0, 1.02, 0.98]))
    mpc.setup()
    mpc.set_initial_guess()
    return mpc


def two_tanks(unit=1.0, price=1.0, *, coupled=False):
    """a⁺ = a + p and b⁺ = b + q, or b − 3 p if coupled. Both stay under 1, and b is measured in `unit`."""
    model = do_mpc.model.Model("discrete")
    a = model.set_variable("_x", "a")
    b = model.set_variable("_x", "b")
    p = model.set_variable("_u", "p")
    q = model.set_variable("_u", "q")
    model.set_rhs("a", a + p)
    model.set_rhs("b", b + unit * (0.1 * q - 3 * p if coupled else q))
    model.setup()
    mpc = start(model, n_horizon=4)
    cost = price * ((a - 9) ** 2 + (b / unit - 0.3) ** 2)
    mpc.set_objective(lterm=cost, mterm=cost)
    mpc.set_rterm(p=0.0, q=0.0)
    for name in ("p", "q"):
        mpc.bounds["lower", "_u", name] = -1
        mpc.bounds["upper", "_u", name] = 1
    mpc.bounds["upper", "_x", "a"] = 1
    mpc.bounds["upper", "_x", "b"] = unit
    mpc.setup()
    return mpc


@pytest.mark.parametrize("options", [{}, {"as_nl_cons": True}, {"symbols": "MX", "n_robust": 0}], ids=str)
def test_a_limit_that_is_already_lost_is_left_out(options):
    design = dr.from_do_mpc(delayed(**options))
    plan = design.plan([1.2, 0.6])
    assert (plan.status, plan.recovery.status) == (dr.Status.INFEASIBLE, dr.Status.SOLVED)
    gain = 1.0 if "n_robust" in options else 1.02
    assert plan.recovery.u == pytest.approx((1 - 0.5 * (0.6 + gain * 0.6)) / gain, abs=1e-6)
    assert "make_step loop has none" in plan.recovery.notes[-1]
    again = design.replan(plan.recovery, plan.x, previous=None, parameters=None, backoff={"x_upper": 0.1})
    assert again.recovery.u == pytest.approx(plan.recovery.u - 0.1 / gain, abs=1e-6)
    assert design.plan([1.2, 0.0], previous=plan.recovery).last_input == plan.recovery.u


def test_a_continuous_state_that_breaks_an_nl_cons_now_can_still_keep_it():
    plan = dr.from_do_mpc(oven(hot(), limit=np.inf)).plan([80.2, 1.0])
    assert (plan.solved, plan.recovery.status) == (False, dr.Status.SOLVED)
    assert plan.recovery.margins[0, :5].max() == pytest.approx(0, abs=1e-6)


@pytest.mark.parametrize("build", [delayed, drain, lambda: drain("discrete", "MX"), lambda: oven(hot())])
def test_the_lost_places_are_those_that_the_problem_cannot_control(build):
    design = dr.from_do_mpc(build()).design
    lost = Structure(design.nlp).lost
    for row, limit in enumerate(design.limits):
        for step, places in limit.places.items():
            is_movable = step >= limit.offset and design.problem.controllable[row, step - limit.offset]
            assert (np.isin(places, lost) != is_movable).all(), (limit.name, step)


@pytest.mark.parametrize(("unit", "price"), [(1, 1), (1e-4, 1e8), (1e5, 1e-2)])
def test_violation_comes_first_and_cost_breaks_ties(unit, price):
    design = dr.from_do_mpc(two_tanks(unit, price))
    plan = design.plan([3.5, 0.0])
    assert (plan.status, plan.recovery.status) == (dr.Status.INFEASIBLE, dr.Status.RECOVERY)
    expected = [[-1, 0.3], [-1, 0], [-0.5, 0]]
    np.testing.assert_allclose(plan.recovery.inputs[:3], expected, atol=1e-4)
    assert np.abs(plan.recovery.inputs).max() <= 1
    assert design.replan(plan, plan.x, previous=None, parameters=None, backoff={}).recovery is None


def test_which_of_two_limits_gives_way_does_not_depend_on_their_units():
    recoveries = [
        dr.from_do_mpc(two_tanks(unit, coupled=True)).plan([2.0, unit]).recovery for unit in (1e-4, 1, 1e4)
    ]
    for recovery in recoveries:
        assert recovery.is_recovery
        np.testing.assert_allclose(recovery.inputs[:3], recoveries[1].inputs[:3], atol=1e-4)


@pytest.mark.parametrize(
    "options",
    [
        {"n_robust": 1},
        {"symbols": "MX", "edit": hot(), "nl_cons_check_colloc_points": True},
        {"edit": hot(soft_constraint=True, penalty_term_cons=1.0, maximum_violation=1), "limit": np.inf},
        {"finish": by_hand},
    ],
    ids=["tree", "collocation points", "soft", "by hand"],
)
def test_an_oven_that_is_far_too_hot_cools_at_full_power(options):
    recovery = dr.from_do_mpc(oven(**options)).plan([95.0, 1.0]).recovery
    assert "violate the limits least" in recovery.message
    assert recovery.u == pytest.approx([-6], abs=1e-3)


def test_a_dae_recovers_on_its_own_root():
    mpc = drain()
    mpc.bounds["lower", "_u", "pump"] = 0
    recovery = dr.from_do_mpc(mpc).plan([1.0, 4.5]).recovery
    assert recovery.u == pytest.approx([0], abs=1e-3)
    assert "violate the limits least" in recovery.message
    assert recovery.states[1, 0] == pytest.approx((1 - DT / 2) ** 2, abs=1e-4)  # Torricelli's law


def test_crossed_back_offs_and_a_spent_budget_have_a_recovery():
    design = dr.from_do_mpc(oven(), limits={"T_lower": 77})
    recovery = design.plan(X0, backoff={"T_lower": 2, "T_upper": 2}).recovery
    assert ((recovery.states[1:6, 0] > 78 - 1e-4) & (recovery.states[1:6, 0] < 79 + 1e-4)).all()
    hasty = dr.from_do_mpc(oven(nlpsol_opts={"ipopt.max_iter": 1}))
    assert hasty.plan(X0).recovery.u == pytest.approx(oven().make_step(X0).ravel(), abs=1e-4)
    assert cloudpickle.loads(cloudpickle.dumps(hasty)).plan(X0).recovery.u == hasty.plan(X0).recovery.u


def test_integer_inputs_stay_whole():
    design = dr.from_do_mpc(linear_design(integer=True), limits={"x_lower": 5})
    recovery = design.plan([0.0], backoff={"x_lower": 0.1}).recovery
    assert recovery.inputs[:2, 0] == pytest.approx([3, 3])
    assert "violate the limits least" in recovery.message


def test_a_model_that_cannot_be_evaluated_still_leaves_an_input(capfd):
    model = do_mpc.model.Model("discrete")
    x = model.set_variable("_x", "x")
    model.set_rhs("x", ca.sqrt(x) + model.set_variable("_u", "u"))
    model.setup()
    mpc = start(model, n_horizon=3)
    mpc.set_objective(lterm=(x - 2) ** 2, mterm=(x - 2) ** 2)
    mpc.set_rterm(u=0.1)
    mpc.bounds["lower", "_u", "u"] = 0.5
    mpc.bounds["upper", "_x", "x"] = 3
    mpc.setup()
    design = dr.from_do_mpc(mpc, noise=["x"])
    held = dr.CertifiedMPC(design, NOISE, **ASKED, tighten=True).plan([-1.0]).recovery
    assert (held.u, held.certificate.worst[2]) == (0.5, 1)
    assert "failed too, so the last input is held" in held.message
    before = design.plan([1.0])
    assert design.plan([-1.0], previous=before).recovery.u == before.inputs[1]


def test_a_recovery_is_tightened_where_limits_can_still_be_kept():
    design = dr.from_do_mpc(two_tanks(), noise=["a"])
    noise = dr.Uncertainty(per_step={"a_noise": stats.norm(0, SPREAD)})
    recovery = dr.CertifiedMPC(design, noise, **ASKED, tighten=True).plan([3.5, 0.0]).recovery
    true_risks = stats.norm.sf(1, recovery.states[1:4, 0], SPREAD * np.sqrt([1, 2, 3]))
    assert (recovery.certificate.risk["a_upper"][:3] >= true_risks).all()
    assert true_risks[2] < 0.1


def test_watching_certifies_the_input_that_a_failed_solve_returned():
    mpc = delayed()
    check = dr.watch_do_mpc(mpc, NOISE, **ASKED)
    u = mpc.make_step(np.array([1.2, 0.6])).item()
    with pytest.warns(RuntimeWarning, match="certificate in plan.recovery"):
        recovery = check().recovery
    assert (recovery.u, recovery.status) == (u, dr.Status.RECOVERY)
    true_risk = stats.norm.sf(1, 0.5 * 1.2 + u, SPREAD * np.hypot(1, 0.5))
    assert true_risk <= recovery.certificate.first_step["x_upper"] <= true_risk + 0.08


def test_an_audit_says_that_make_step_has_no_recovery():
    design = dr.from_do_mpc(delayed(n_robust=0))
    asked = {"ambiguity": dr.KLBall(0.001), "max_risk": 0.2}
    audit = dr.audit(design, NOISE, x0=[0.0, 0.0], steps=1, episodes=20, propose=False, **asked)
    assert any("make_step loop has none" in note for note in audit.certificate.notes)


@pytest.mark.parametrize(("kind", "as_nl_cons"), [("dead time", False), ("second order", True)])
def test_a_tree_is_tightened_at_its_reach_on_do_mpcs_own_simulator(kind, as_nl_cons):
    mpc = delayed(kind, as_nl_cons=as_nl_cons)
    safe = dr.CertifiedMPC(dr.from_do_mpc(mpc), NOISE, **ASKED, tighten=True)
    x = np.array([0.8, 0.5])
    plant = simulator(mpc.model, x)
    noise = SPREAD * np.random.default_rng(0).standard_normal(8)
    noise[3] = 0.3  # It breaks the limit now, and at the next step whatever the input.
    plan = None
    for w in noise:
        plan = safe.plan(x, previous=plan)
        assert (plan.verdict, plan.certificate.steps["x_upper"].tolist()) == ("met", [1, 2])
        twin = simulator(mpc.model, x)
        twin.make_step(plan.u[:, None])
        at_reach = twin.make_step(np.zeros((1, 1)))[0, 0]
        true_risk = stats.norm.sf(1, at_reach, SPREAD * np.hypot(1, 0.5))
        assert 0.02 < true_risk <= plan.certificate.first_step["x_upper"] <= 0.1
        x = plant.make_step(plan.u[:, None], w0=np.array([[w]])).ravel()


@pytest.mark.parametrize("options", [{"n_robust": 1}, {"n_robust": 2}, {"as_nl_cons": True}], ids=str)
def test_a_back_off_reaches_every_branch_from_the_reach_on(options):
    mpc = delayed(**options)
    design = dr.from_do_mpc(mpc)
    x = np.array([0.9, 0.5])  # The next state is 0.96 at worst, which no back-off can change.
    backoff = {"x_upper": [0.25, 0.125, 0.375, 0]}
    plan = design.plan(x, backoff=backoff)
    assert plan.margins[0, :3] == pytest.approx([-0.04, -0.125, -0.375], abs=1e-6)
    exec(design.backoff_code(backoff), {"mpc": mpc})  # noqa: S102
    assert mpc.make_step(x).ravel() == pytest.approx(plan.u, abs=1e-6)
    counts = mpc.scenario_tree["n_scenarios"]
    worst = [max(map(float, mpc.opt_x_num["_x", step, : counts[step], -1, "x"])) for step in (1, 2, 3)]
    assert worst == pytest.approx([0.96, 0.875, 0.625], abs=1e-6)


def test_the_last_step_is_judged_if_it_is_the_reach():
    design = dr.from_do_mpc(delayed(n_horizon=2, n_robust=1))
    plan = dr.CertifiedMPC(design, NOISE, **ASKED, tighten=True).plan([0.8, 0.5])
    assert plan.verdict == "met"
    assert 0.02 < stats.norm.sf(1, 0.5 * 0.9 + plan.u[0], SPREAD * np.hypot(1, 0.5)) < 0.1


def test_nl_cons_that_miss_branches_are_not_called_enforced():
    mpc = oven(hot(), limit=np.inf, n_robust=1, nl_cons_check_colloc_points=True)
    design = dr.from_do_mpc(mpc)
    assert design.plan([79.9, 1.2], backoff={"hot": 0.2}).margins[0, 0] > -0.15
    assert design.constraints["hot"].enforced == (2, 3, 4, 5, 6)
    assert "nl_cons_check_colloc_points=False" in repr(design)
