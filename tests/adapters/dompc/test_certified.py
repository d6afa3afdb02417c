"""The two ways of use: wrapped in `CertifiedMPC`, and watched in the user's own loop."""

import numpy as np
import pytest
from scipy import stats

import drmpc as dr
from drmpc.reporting.assumptions import assumptions
from tests.adapters.dompc.designs import X0, drifting, hot, oven, simulator

GAIN = dr.Uncertainty(constant={"gain": stats.norm(1, 0.05)})
STANDARD = {"ambiguity": dr.MMDBall(radius=0.01), "max_risk": 0.05, "samples": 2000}
NEAR = np.array([79.9, 1.2])


def test_tightening_holds_on_do_mpcs_own_simulator():
    mpc = oven(kind="discrete")
    plain, tight = (
        dr.CertifiedMPC(dr.from_do_mpc(mpc), GAIN, **STANDARD, tighten=tighten).plan(NEAR)
        for tighten in (False, True)
    )
    assert (plain.verdict, tight.verdict, tight.certificate.scope) == ("exceeded", "met", "plan")
    for plan, least, most in ((plain, 0.3, 1), (tight, 0, 0.05)):
        plants = (
            simulator(mpc.model, NEAR, gain) for gain in 1 + 0.05 * stats.norm.ppf(np.arange(0.5, 30) / 30)
        )
        paths = np.array([[plant.make_step(u[:, None])[0, 0] for u in plan.inputs[:5]] for plant in plants])
        assert least <= (paths > 80).mean(axis=0).max() <= most


def test_a_tree_is_judged_on_its_first_step():
    certificate = dr.CertifiedMPC(dr.from_do_mpc(oven(n_robust=1)), GAIN, **STANDARD).plan(NEAR).certificate
    assert str(certificate).startswith("First-step risk")
    # The tree is safe up to a gain of 1.1, two standard deviations.
    assert certificate.empirical["T_upper"][0] <= 0.035
    assert "Discretisation" in str(certificate)


def test_a_weak_penalty_ends_with_no_effect():
    mpc = oven(hot(soft_constraint=True, penalty_term_cons=1e-3), limit=np.inf)
    assert (
        dr.CertifiedMPC(dr.from_do_mpc(mpc), GAIN, **STANDARD, tighten=True).plan(NEAR).verdict == "no effect"
    )


def test_an_active_limit_without_uncertainty_is_no_violation_and_a_tolerance_forgives():
    exact = dr.CertifiedMPC(dr.from_do_mpc(oven(kind="discrete")), dr.Uncertainty(), **STANDARD).plan(NEAR)
    assert exact.margins.max() > 0
    assert exact.certificate.holds
    lenient = dr.from_do_mpc(oven(kind="discrete"), tolerances={"T_upper": 1.5})
    assert dr.CertifiedMPC(lenient, GAIN, **STANDARD).plan(NEAR).certificate.holds


def test_watching_changes_no_bit_of_the_users_run():
    logs = []
    for watched in (False, True):
        mpc = oven(drifting("generator"), store_full_solution=True)
        plant = simulator(mpc.model, X0)
        x = X0
        check = dr.watch_do_mpc(mpc, GAIN, **STANDARD) if watched else None
        for step in range(3):
            u = mpc.make_step(x)
            if check:
                plan = check()
                assert (plan.step, plan.u, plan.certificate.samples) == (step, u.ravel(), 2000)
            x = plant.make_step(u)
        logs.append(
            {key: values.tobytes() for key, values in mpc.data.export().items() if "t_wall" not in key}
        )
    assert logs[0] == logs[1]


def test_watching_gives_the_wrappers_certificate_and_follows_a_moved_bound():
    mpc = oven()
    wrapped = dr.CertifiedMPC(dr.from_do_mpc(mpc), GAIN, **STANDARD).plan(X0)
    check = dr.watch_do_mpc(mpc, GAIN, **STANDARD)
    with pytest.raises(ValueError, match="no plan yet"):
        check()
    mpc.make_step(X0)
    assert check().certificate.to_dict() == wrapped.certificate.to_dict()
    assert check().cost == pytest.approx(wrapped.cost)
    mpc.bounds["upper", "_x", "T"] = 79
    mpc.make_step(X0)
    assert check().margins[0, :5].max() == pytest.approx(0, abs=1e-5)


def test_a_silent_failure_is_announced_and_not_certified():
    check = dr.watch_do_mpc(mpc := oven(), GAIN, **STANDARD)
    mpc.make_step(np.array([95.0, 1.0]))
    with pytest.warns(RuntimeWarning, match="failed solve"):
        plan = check()
    assert (plan.certificate, plan.verdict) == (None, "no plan")


def test_an_audit_gives_lines_that_mend_the_users_own_loop():
    mpc = oven(n_horizon=3)
    x0 = np.array([79.9, 1.6])
    asked = {"ambiguity": dr.KLBall(0.001), "max_risk": 0.2}
    audit = dr.audit(dr.from_do_mpc(mpc), GAIN, x0=x0, steps=1, episodes=60, **asked)
    assert (audit.holds, audit.proposal.verdict) == (False, "met")
    assert "Discretisation" in str(audit)
    exec(audit.proposal.code, {"mpc": mpc})  # noqa: S102
    unlucky = simulator(mpc.model, x0, gain=1 + 0.05 * stats.norm.ppf(0.8))
    assert unlucky.make_step(mpc.make_step(x0))[0] < 80


def test_a_time_varying_parameter_can_be_uncertain_in_closed_loop():
    hot_enough = {"reached": lambda v: v.target >= v.T}
    design = dr.from_do_mpc(oven(kind="discrete"), constraints=hot_enough)
    drawn = dr.Uncertainty(per_step={"target": stats.uniform(50, 1)})
    run = dr.simulate(design, drawn, x0=X0, steps=2, episodes=2)["controller"]
    seen = run.states[:, 1:, 0] - run.margins[:, :, list(run.rows).index("reached")]
    assert ((seen > 50) & (seen < 51)).all()


def test_do_mpcs_own_state_structure_is_a_state():
    mpc = oven(kind="discrete")
    mpc.x0 = NEAR
    np.testing.assert_array_equal(dr.from_do_mpc(mpc).plan(mpc.x0).x, NEAR)


def test_a_report_says_which_limit_the_design_does_not_enforce():
    design = dr.from_do_mpc(oven(), limits={"T_lower": 70}, units={"T": "°C"})
    study = dr.simulate(design, x0=design.problem.model.nx * [75.0], steps=1)
    assert any("does not enforce T_lower" in line for line in assumptions(study))
    assert study["controller"].unit("margin:T_lower") == "°C"
