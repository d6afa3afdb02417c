"""A converted design on our solver against do-mpc's optimum."""

import numpy as np
import pytest
from scipy import stats

import drmpc as dr
from benchmarks.adapters.random_recipes import build as build_random
from benchmarks.adapters.random_recipes import draw_recipe
from tests.adapters.dompc.designs import X0, by_hand, drain, hot, linear_design, oven


def custom_rate(mpc):
    mpc.set_rterm(0.3 * (mpc.model.u["power"] - mpc.u_prev["power"]) ** 2)


@pytest.mark.parametrize(
    "options",
    [
        {"kind": "discrete"},
        {"kind": "discrete", "symbols": "MX", "edit": custom_rate},
        {"collocation_deg": 4, "cons_check_colloc_points": False},
        {"kind": "discrete", "limit": np.inf, "edit": hot(soft_constraint=True, penalty_term_cons=1.0)},
        {"kind": "discrete", "limit": np.inf, "edit": hot(soft_constraint=True, maximum_violation=0.5)},
    ],
)
def test_the_optimum_is_the_same(options):
    mpc = oven(**options)
    theirs = dr.from_do_mpc(mpc)
    ours = dr.ScenarioMPC(dr.problem_from_do_mpc(mpc))
    first = theirs.plan(X0)
    second = ours.plan(X0)
    assert second.inputs == pytest.approx(first.inputs, abs=2e-3)
    later = theirs.plan(first.states[1], previous=first)
    assert ours.plan(first.states[1], previous=second).inputs == pytest.approx(later.inputs, abs=2e-3)


@pytest.mark.parametrize("edit", [None, hot(soft_constraint=True, penalty_term_cons=0.5)])
def test_a_tree_becomes_recourse(edit):
    theirs = dr.from_do_mpc(mpc := oven(edit, kind="discrete", n_robust=1, limit=np.inf if edit else 80))
    ours = dr.ScenarioMPC(dr.problem_from_do_mpc(mpc), theirs.combinations, scenarios=3, policy="recourse")
    assert ours.plan(X0).u == pytest.approx(theirs.plan(X0).u, abs=2e-3)


def test_a_dae():
    mpc = drain("discrete")
    ours = dr.ScenarioMPC(dr.problem_from_do_mpc(mpc)).plan([1.0, 0.5])
    assert ours.inputs == pytest.approx(dr.from_do_mpc(mpc).plan([1.0, 0.5]).inputs, abs=2e-3)


def capped(mpc):
    mpc.bounds["upper", "_x", "x"] = 2.75


def test_integer_inputs_are_converted_and_tightened():
    mpc = linear_design(integer=True, edit=capped)
    theirs = dr.from_do_mpc(mpc)
    ours = dr.ScenarioMPC(dr.problem_from_do_mpc(mpc))
    assert ours.problem.model.integer == ("u",)
    for x in (0.0, 0.7, -3.0):
        assert ours.plan([x]).inputs.tolist() == theirs.plan([x]).inputs.tolist()

    noisy = dr.from_do_mpc(mpc, noise=["x"])
    noise = dr.Uncertainty(per_step={"x_noise": stats.norm(0, 0.2)})
    asked = {"ambiguity": dr.KLBall(0.001), "max_risk": 0.05, "scope": "first_step"}
    # It leads to 2.63, which the noise takes over the limit in 27% of cases.
    assert noisy.plan([0.7]).u == [2]
    plan = dr.CertifiedMPC(noisy, noise, tighten=True, **asked).plan([0.7])
    assert plan.u == [1]
    assert plan.certificate.holds


def in_halves(mpc):
    mpc.scaling["_u", "u"] = 0.5


def extra_cost(mpc):
    mpc.nlp_obj += mpc.opt_x["_u", 1, 0] ** 2


def ramp(mpc):
    template = mpc.get_tvp_template()
    template["_tvp", :, "target"] = list(np.linspace(70, 80, 7))
    mpc.set_tvp_fun(lambda now: template)


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: linear_design(integer=True, edit=in_halves), "integer input that is scaled"),
        (lambda: oven(finish=by_hand), "rows added to nlp_cons"),
        (lambda: oven(finish=extra_cost), "terms added to nlp_obj"),
        (lambda: oven(hot(soft_constraint=True), nl_cons_single_slack=True), "nl_cons_single_slack"),
        (lambda: oven(ramp), "forecast of 'target'"),
    ],
)
def test_what_would_be_another_problem_is_refused(build, message):
    with pytest.raises(ValueError, match=message):
        dr.problem_from_do_mpc(build)


def cost_of_changes(mpc):
    """It is zero along any constant trajectory."""
    mpc.nlp_obj += (mpc.opt_x["_x", 2, 0, -1, "T"] - mpc.opt_x["_x", 1, 0, -1, "T"]) ** 2


def loosened(mpc):
    mpc.ub_opt_x["_x", 2, 0, -1, "T"] = 90


def tighter_inside(mpc):
    mpc.ub_opt_x["_x", 2, 0, 0, "T"] = 79


def stronger(mpc):
    mpc.ub_opt_x["_u"] = 9


def edited(**changes):
    plain = {"kind": "discrete", "algebraic": "none", "limit": "bound", "tree": "none", "rate": "weights"}
    return build_random(
        draw_recipe(0)._replace(**plain | {"tvp_fun": "preview", "p_fun": "values"} | changes)
    )


@pytest.mark.parametrize(
    ("design", "message"),
    [
        (lambda: oven(kind="discrete", finish=cost_of_changes), "objective is not the sum"),
        (lambda: edited(kind="continuous", algebraic="in the cost"), "a cost on _z"),
        (lambda: edited(limit="soft", tree="open loop"), "soft limits under open_loop"),
        (lambda: oven(finish=tighter_inside), "in step 1, .* at a collocation point"),
        (lambda: oven(finish=tighter_inside, limit=np.inf), "in step 1, .* at a collocation point"),
        (lambda: oven(kind="discrete", finish=stronger), "input bounds edited"),
        (lambda: oven(kind="discrete", finish=loosened), "at step 2, .* 'T_upper'"),
        (lambda: oven(hot(), kind="discrete", nl_cons_check_colloc_points=True), "does not enforce 'hot'"),
        (lambda: edited(p_fun="varying", tree="recourse"), "p_fun changes 'gain' at step 3"),
    ],
)
def test_a_difference_from_the_program_is_refused(design, message):
    with pytest.raises(ValueError, match=message):
        dr.problem_from_do_mpc(design)


@pytest.mark.parametrize("changes", [{"p_fun": "varying"}, {"tvp_fun": "held"}])
def test_a_later_change_is_refused_before_a_plan_sees_it_coming(changes):
    controller = dr.ScenarioMPC(dr.problem_from_do_mpc(edited(horizon=2, shape=(1, 1), **changes)))
    first = controller.plan([0.2])
    with pytest.raises(ValueError, match="step 3"):
        controller.plan([0.2], previous=first)


def test_the_rounding_of_a_summed_clock_is_no_revised_forecast():
    def from_table(mpc):
        template = mpc.get_tvp_template()

        def tvp_fun(now):
            template["_tvp", :, "target"] = [80.0 + (int(now / 0.1) + ahead) % 3 for ahead in range(7)]
            return template

        mpc.set_tvp_fun(tvp_fun)

    targets = dr.problem_from_do_mpc(oven(from_table, kind="discrete")).parameters_at(0, 30)[:, 0]
    assert set(targets) == {80, 81, 82}
