"""Which constraints are found, where they hold, and how they are tightened."""

import ast

import casadi as ca
import numpy as np
import pytest

import drmpc as dr
from tests.adapters.dompc.designs import X0, by_hand, drain, hot, oven

INNER = (1, 2, 3, 4, 5)
ALL = (1, 2, 3, 4, 5, 6)


def found(mpc, **options):
    limits = dr.from_do_mpc(mpc, **options).constraints
    return {name: (limit.value, limit.enforced, limit.judged) for name, limit in limits.items()}


def terminal(value):
    def edit(mpc):
        mpc.terminal_bounds["upper", "T"] = value

    return edit


def test_state_bounds_hold_at_the_last_step_only_when_asked():
    assert found(oven()) == {"T_upper": (80, INNER, INNER)}
    assert found(oven(use_terminal_bounds=True)) == {"T_upper": (80, ALL, ALL)}
    assert found(oven(terminal(79))) == {"T_upper": (80, ALL, ALL), "T_upper_terminal": (79, (6,), (6,))}


def test_bounds_edited_by_step_are_found():
    mpc = oven()
    mpc.ub_opt_x["_x", 2:4, :, -1, "T"] = 79.5
    mpc.ub_opt_x["_x", 1, :, -1, "T"] = np.inf
    assert found(mpc) == {"T_upper": (80, INNER[1:], INNER), "T_upper_at_2": (79.5, (2, 3), (2, 3))}


def test_nl_cons_hold_from_step_zero_and_vectors_are_split():
    def edit(mpc):
        both = ca.vertcat(mpc.model.x["heat"], mpc.model.u["power"] * mpc.model.x["heat"])
        mpc.set_nl_cons("load", both, ub=np.array([3, 9]))
        mpc.set_nl_cons("T_upper", mpc.model.x["T"], ub=79)

    limits = found(oven(edit))
    assert limits["load[0]"] == (3, (0, *INNER), INNER)
    assert limits["load[1]"] == (9, (0, *INNER), (0, *INNER))
    assert (limits["T_upper"][0], limits["T_upper_nl_cons"][0]) == (80, 79)


def test_algebraic_bounds_and_vector_states():
    assert {name: value for name, (value, *_) in found(drain()).items()} == {
        "level_upper[1]": 4,
        "flow_lower[0]": 0,
        "flow_lower[1]": 0,
        "flow_upper[0]": 1.1,
    }


@pytest.mark.parametrize(
    "options",
    [{"edit": hot(), "kind": "discrete", "nl_cons_check_colloc_points": True}, {"finish": hot()}],
    ids=["dropped by a discrete model", "set too late"],
)
def test_a_constraint_that_do_mpc_ignores_is_still_certified(options):
    controller = dr.from_do_mpc(oven(limit=np.inf, **options))
    assert (controller.constraints["hot"].enforced, controller.constraints["hot"].judged) == ((), INNER)
    assert controller.plan(X0).margins.max() > 1
    assert "does not enforce hot" in repr(controller)


def test_rows_added_by_hand_are_kept_and_named():
    controller = dr.from_do_mpc(oven(hot(), finish=by_hand))
    plan = controller.plan(X0)
    assert plan.u == pytest.approx([1.0])
    assert "1 rows added to nlp_cons by hand" in plan.notes[-1]


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("T_upper", {}),
        ("T_upper", {"n_robust": 2}),
        ("T_upper", {"kind": "discrete"}),
        ("hot", {"limit": np.inf, "edit": hot(), "n_robust": 1}),
        ("hot", {"limit": np.inf, "edit": hot(), "nl_cons_check_colloc_points": True, "collocation_ni": 2}),
        ("hot", {"limit": np.inf, "edit": hot(soft_constraint=True, penalty_term_cons=1e3), "symbols": "MX"}),
    ],
)
def test_a_back_off_acts_at_its_own_step(name, options):
    plan = dr.from_do_mpc(oven(**options)).plan(X0, backoff={name: [0, 0, 0, 1.5, 0, 0]})
    assert plan.margins[0, 3] == pytest.approx(-1.5, abs=1e-5)
    assert plan.margins[0, 4] > -1.2


def test_an_algebraic_bound_is_tightened():
    plan = dr.from_do_mpc(drain()).plan([1.0, 0.5], backoff={"flow_upper[0]": 0.05})
    assert plan.margins[plan.problem.rows.index("flow_upper[0]"), :5].max() == pytest.approx(-0.05, abs=1e-6)


def test_crossed_back_offs_are_infeasible():
    plan = dr.from_do_mpc(oven(), limits={"T_lower": 77}).plan(X0, backoff={"T_lower": 2, "T_upper": 2})
    assert plan.status is dr.Status.INFEASIBLE
    assert "1 across at step 1" in plan.message


def test_an_added_limit_leaves_the_design_alone_until_it_is_tightened():
    controller = dr.from_do_mpc(
        oven(limit=np.inf), limits={"T_upper": 80}, constraints={"cool": lambda v: v.excess <= 61}
    )
    plan = controller.plan(X0)
    assert plan.u == oven(limit=np.inf).make_step(X0).ravel()
    assert plan.margins[1] == pytest.approx(plan.margins[0] - 1)
    assert controller.plan(X0, backoff={"T_upper": 0.2}).margins[0, :5].max() == pytest.approx(-0.2, abs=1e-5)


def test_a_design_that_keeps_its_distance_is_judged_at_the_real_limit():
    controller = dr.from_do_mpc(oven(limit=79), limits={"T_upper": 80})
    for backoff, expected in ((0.5, -1), (1.5, -1.5)):
        margins = controller.plan(X0, backoff={"T_upper": backoff}).margins
        assert margins[0, :5].max() == pytest.approx(expected, abs=1e-5)


@pytest.mark.parametrize(
    ("build", "name", "x"),
    [
        (oven, "T_upper", X0),
        (lambda: oven(terminal(79), n_robust=1), "T_upper", X0),
        (lambda: oven(hot(), limit=np.inf), "hot", X0),
        (lambda: oven(hot(soft_constraint=True, penalty_term_cons=1e3), limit=np.inf, n_robust=2), "hot", X0),
        (drain, "flow_upper[0]", np.array([1.0, 0.5])),
    ],
)
def test_pasted_code_does_what_the_back_off_does(build, name, x):
    controller = dr.from_do_mpc(mpc := build())
    code = controller.backoff_code({name: 0.0625})
    expected = controller.plan(x, backoff={name: 0.0625})
    exec(code, {"mpc": mpc})  # noqa: S102
    assert expected.u != controller.plan(x).u
    assert mpc.make_step(x).ravel() == pytest.approx(expected.u, abs=1e-6)

    again = dr.from_do_mpc(mpc, limits=ast.literal_eval(code.rpartition("limits=")[2][:-1]))
    values = [{limit.value for limit in each.constraints.values()} for each in (again, controller)]
    assert values[0] == values[1]


def test_a_terminal_bound_set_after_set_up_is_not_enforced():
    terminal(79)(mpc := oven())
    assert found(mpc)["T_upper_terminal"] == (79, (), (6,))


def test_discretisation_error_is_told_apart_and_shrinks_with_the_collocation():
    errors = []
    for degree in (1, 4):
        controller = dr.from_do_mpc(oven(collocation_deg=degree))
        plan = controller.plan(X0)
        errors.append(np.abs(controller.discretisation(plan)["T_upper"]).max())
        assert plan.notes[0].startswith("Discretisation, apart from uncertainty")
    assert errors[0] > 0.05 > 1e-4 > errors[1]


def test_the_masks_follow_bounds_that_are_edited_by_step_on_any_branch():
    mpc = oven(n_robust=1)
    mpc.ub_opt_x["_x", 5, 0, -1, "T"] = 79
    mpc.ub_opt_x["_x", 6, :, -1, "T"] = 85
    problem = dr.from_do_mpc(mpc).problem
    assert problem.rows == ("T_upper", "T_upper_at_5", "T_upper_terminal")
    assert [(np.flatnonzero(row) + 1).tolist() for row in problem.enforced] == [list(INNER), [5], [6]]
    assert np.argwhere(problem.watched).tolist() == [[0, 5]]


@pytest.mark.parametrize("options", [{}, {"edit": hot(), "limit": np.inf}], ids=["bound", "nl_cons"])
def test_the_last_step_is_shown_where_the_design_lets_go_of_it(options):
    mpc = oven(kind="discrete", **options)
    asked = {"ambiguity": dr.KLBall(0.001), "max_risk": 0.05, "samples": 500}
    plan = dr.CertifiedMPC(dr.from_do_mpc(mpc), dr.Uncertainty(), **asked).plan(X0)
    (name,) = plan.problem.rows
    assert plan.states[-1, 0] > 80.4
    assert (plan.certificate.steps[name][-1], plan.certificate.risk[name][-1]) == (6, 1)
    assert plan.verdict == "met"
    assert "step 6" in plan.verdict.reason
    assert np.array_equal(dr.problem_from_do_mpc(mpc).watched, plan.problem.watched)
