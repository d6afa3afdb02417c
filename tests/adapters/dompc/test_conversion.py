"""A converted design on our solver against do-mpc's optimum."""

import numpy as np
import pytest

import drmpc as dr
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
    theirs, ours = dr.from_do_mpc(mpc), dr.ScenarioMPC(dr.problem_from_do_mpc(mpc))
    first, second = theirs.plan(X0), ours.plan(X0)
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


def extra_cost(mpc):
    mpc.nlp_obj += mpc.opt_x["_u", 1, 0] ** 2


def ramp(mpc):
    template = mpc.get_tvp_template()
    template["_tvp", :, "target"] = list(np.linspace(70, 80, 7))
    mpc.set_tvp_fun(lambda now: template)


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: linear_design(integer=True), r"integer inputs \(u\)"),
        (lambda: oven(finish=by_hand), "rows added to nlp_cons"),
        (lambda: oven(finish=extra_cost), "terms added to nlp_obj"),
        (lambda: oven(hot(soft_constraint=True), nl_cons_single_slack=True), "nl_cons_single_slack"),
        (lambda: oven(ramp), "forecast of 'target'"),
    ],
)
def test_what_would_be_another_problem_is_refused(build, message):
    with pytest.raises(ValueError, match=message):
        dr.problem_from_do_mpc(build)
