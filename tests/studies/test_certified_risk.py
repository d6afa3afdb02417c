"""A study's certified risk, against closed forms, and the cases in which it gives none."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from scipy import stats

import drmpc as dr
from drmpc.results import withheld
from tests.studies.toys import Scripted, Wrapper, aiming_at, integrator, noise, tightened

ASKED = {"ambiguity": dr.TotalVariationBall(0.0), "max_risk": 0.1, "samples": 2000, "confidence": 0.999}
SHORT = {"x0": [0], "steps": 3, "episodes": 2}
CONSTANT = dr.Uncertainty(constant={"w": stats.norm(0, 0.1)})


class Recovering(Scripted):
    """Offers the input −1 whenever it fails."""

    def plan(self, x, *, previous=None, parameters=None, backoff=None):
        plan = super().plan(x, previous=previous)
        if plan.solved:
            return plan
        recovery = dr.Plan.create(self.problem, x, -np.ones(3), dr.Status.RECOVERY, previous=previous)
        return replace(plan, recovery=recovery)


def delayed():
    """x⁺ = q + w and q⁺ = u, so the reach of x ≤ 1 is 2."""
    model = dr.Model.discrete(
        lambda v: {"x": v.q + v.w, "q": v.u}, states=["x", "q"], inputs=["u"], parameters={"w": 0.0}
    )
    return dr.ControlProblem(model, 3, constraints={"top": lambda v: v.x <= 1})


def certified(controller, uncertainty=None):
    return dr.CertifiedMPC(controller, uncertainty or noise(), **ASKED)


def test_a_recovery_is_applied_handed_on_and_counted_as_a_failed_solve():
    problem = integrator(constraints={"top": lambda v: v.x <= 100})
    study = dr.simulate(Recovering(problem, failing=(1, 2)), x0=[0], steps=4)
    assert study["controller"].inputs[0, :, 0].tolist() == [1, -1, -1, 31]
    assert study["controller"].failed[0].tolist() == [False, True, True, False]
    assert [plan.last_input[0] for plan in study.replay("controller").plans] == [0, 1, -1, -1]
    without = dr.simulate(Scripted(problem, failing=(1, 2)), x0=[0], steps=4)
    assert without["controller"].inputs[0, :, 0].tolist() == [1, 2, 3, 31]


def test_a_failed_step_counts_with_its_recovery_or_else_as_one():
    safe = certified(Recovering(integrator(constraints={"top": lambda v: v.x <= 100}), failing=(1,)))
    risks = {}
    for rule in ("recover", "follow", "stop"):
        study = dr.simulate(safe, noise(), x0=[0], steps=4, on_failure=rule)
        risks[rule] = study["controller"].certified_risk("top")[0]
        assert study.to_frame().certified_risk[0] == risks[rule].mean()
    assert (risks["recover"] < 0.01).all()
    assert (risks["follow"] == 1).tolist() == [False, True, False, False]
    assert (risks["stop"] == 1).tolist() == [False, True, True, True]


@pytest.mark.parametrize("scope", ["plan", "first_step"])
def test_each_figure_stands_at_the_step_that_it_bounds(scope):
    inputs = [0.8, 1.0, 0.5, 0.9]
    policy = dr.from_policy(lambda x, t: inputs[min(round(t), 3)], delayed(), scope=scope)
    run = dr.simulate(certified(policy), noise(), x0=[0, 0.95], steps=4)["controller"]
    truth = stats.norm.sf(1, loc=[0.95, *inputs[:3]], scale=0.1)
    assert (run.certified_risk("top")[0] >= truth).all()
    np.testing.assert_allclose(run.certified_risk("top")[0], truth, atol=0.07)
    np.testing.assert_array_equal(run.to_frame()["certified:top"], run.certified_risk("top")[0])


DAYS = dr.Uncertainty(per_step={"w": np.random.default_rng(0).normal(0, 0.1, (200, 6))})
BLURRED = dr.Uncertainty(per_step={"w": stats.norm(0, 0.1)}, initial_state={"x": stats.norm(0, 0.1)})
LOWER = integrator(constraints={"top": lambda v: v.x <= 0.4})


@pytest.mark.parametrize(
    ("own", "true", "options", "reason"),
    [
        (CONSTANT, noise(), {}, withheld.LASTING_DRAW),
        (noise(), CONSTANT, {}, withheld.LASTING_DRAW),
        (noise(), DAYS, {}, withheld.LASTING_DRAW),
        (noise(), BLURRED, {}, withheld.STATE_ERROR),
        (BLURRED, noise(), {}, withheld.STATE_ERROR),
        (noise(), noise(), {"problem": LOWER}, withheld.OTHER_CONSTRAINT),
        (noise(), noise(), {"problem": integrator("other")}, withheld.OTHER_CONSTRAINT),
    ],
)
def test_no_figure_is_given_where_a_premise_fails(own, true, options, reason, tmp_path):
    dr.simulate(certified(aiming_at(0.5), own), true, **SHORT, **options, out=tmp_path)
    study = dr.load(tmp_path)
    run = study["controller"]
    assert np.isnan(run.certified_risk(run.rows[0])).all()
    assert np.isnan(study.to_frame().certified_risk[0])
    assert reason in str(study)


def test_a_wrapper_does_not_hide_a_constant():
    run = dr.simulate(Wrapper(certified(aiming_at(0.5), CONSTANT)), noise(), **SHORT)["controller"]
    assert run.withheld == {"top": withheld.LASTING_DRAW}


def test_a_figure_is_given_where_the_premises_hold():
    safe = certified(aiming_at(0.5))
    kalman = dr.ExtendedKalmanFilter(integrator(), noise(), {"x": 0.05})
    for options in ({"problem": integrator(horizon=7)}, {"estimator": kalman}, {"measure": {"x": 0}}):
        assert dr.simulate(safe, noise(), **SHORT, **options).to_frame().certified_risk[0] < 0.01
    both = integrator(constraints={"top": lambda v: v.x <= 1, "effort": lambda v: v.u <= 2})
    study = dr.simulate(certified(aiming_at(0.5, both), CONSTANT), CONSTANT, **SHORT)
    assert list(study["controller"].withheld) == ["top"]
    assert np.isnan(study.to_frame().certified_risk[0])


def test_certificates_that_cannot_be_told_of_a_state_error_are_refused():
    with pytest.raises(ValueError, match="outermost"):
        dr.simulate(Wrapper(tightened()), noise(), measure={"x": 0.1}, **SHORT)
    tube = dr.TubeMPC(integrator(), noise(), ambiguity=dr.KLBall(0.001), max_risk=0.1, steps=4, samples=1000)
    for controller, true, options in ((tube, noise(), {"measure": {"x": 0.1}}), (Wrapper(tube), BLURRED, {})):
        with pytest.raises(ValueError, match="measured exactly"):
            dr.simulate(controller, true, **SHORT, **options)
    kalman = dr.ExtendedKalmanFilter(integrator(), noise(), {"x": 0.05})
    assert not dr.simulate(certified(tube), noise(), estimator=kalman, **SHORT)["controller"].withheld


def test_a_back_off_of_an_audit_hands_the_error_on():
    from drmpc.assurance.backed_off import BackedOff

    safe = certified(aiming_at(0.8))
    kalman = dr.ExtendedKalmanFilter(integrator(), noise(), {"x": 0.5})
    study = dr.simulate({"own": safe, "backed off": BackedOff(safe, {})}, noise(), estimator=kalman, **SHORT)
    np.testing.assert_array_equal(
        study["own"].certified_risk("top"), study["backed off"].certified_risk("top")
    )


def test_a_step_without_a_figure_counts_one_in_the_first_format():
    run = dr.load(Path(__file__).parents[1] / "results" / "study_version_1.npz")["safe"]
    np.testing.assert_array_equal(run.certified_risk(run.rows[0]), run.certified[:, :, 0])
    assert (replace(run, certified=run.certified * np.nan).certified_risk(run.rows[0]) == 1).all()


def test_a_tube_that_certifies_no_plan_says_why():
    tube = dr.TubeMPC(integrator(), CONSTANT, ambiguity=dr.KLBall(0.001), max_risk=0.1, steps=4, samples=1000)
    assert withheld.LASTING_DRAW in str(dr.simulate(tube, CONSTANT, **SHORT))
