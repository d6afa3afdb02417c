"""A filter's covariance and constants in plans. The plants are linear and normal, so risks have closed forms."""

from dataclasses import dataclass

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import stats

import drmpc as dr
from drmpc.assurance.certifying.certifier import Certifier
from drmpc.modeling.state_error import read_state_error
from drmpc.results import withheld

MODEL = dr.Model.discrete(
    lambda v: {"a": 0.5 * v.a + v.b + v.u + v.d + v.w, "b": 0.5 * v.b},
    states=["a", "b"],
    inputs=["u"],
    parameters={"w": 0.0, "d": 0.0},
)
PROBLEM = dr.ControlProblem(
    MODEL, 2, stage_cost=lambda v: (v.a - 2) ** 2 + 1e-3 * v.u**2, constraints={"top": lambda v: v.a <= 1}
)
GUSTS = {"w": stats.norm(0, 0.1)}
NOISE = dr.Uncertainty(per_step=GUSTS)
BLURRED = dr.Uncertainty(per_step=GUSTS, initial_state={"a": stats.norm(0, 9), "b": stats.norm(0, 9)})
DOUBT = dr.Uncertainty(per_step=GUSTS, constant={"d": stats.norm(0, 0.5)})
JOINT = np.array([[0.16, 0.03, 0.06], [0.03, 0.01, 0.01], [0.06, 0.01, 0.04]])  # Of a, b and d
P = JOINT[:2, :2]
ROW = np.array([0.5, 1.0, 1.0])  # How they enter the next a


def certified(uncertainty=NOISE, controller=None, **options):
    arguments = {"ambiguity": dr.KLBall(0.0), "max_risk": 0.05, "scope": "first_step"}
    return dr.CertifiedMPC(controller or dr.ScenarioMPC(PROBLEM), uncertainty, **arguments | options)


def true_risk(mean, covariance, u):
    row = ROW[: len(mean)]
    return stats.norm.sf(1, row @ mean + u[0], np.sqrt(row @ covariance @ row + 0.1**2))


def assert_tight_bound(certificate, truth):
    """Within four standard errors of 5,000 samples."""
    error = 4 * np.sqrt(truth * (1 - truth) / 5000)
    assert certificate.empirical["top"][0] == pytest.approx(truth, abs=error)
    assert certificate.risk["top"][0] > max(certificate.empirical["top"][0], truth - error / 2)


@pytest.mark.parametrize("recorded", [False, True])
def test_tightening_and_certificates_sample_the_covariance_in_place_of_the_initial_state(recorded):
    records = dr.Uncertainty(per_step={"w": np.random.default_rng(0).normal(0, 0.1, 10_000)})
    safe = certified(records if recorded else BLURRED, tighten=True)
    plan = safe.plan([0, 0], covariance=P)
    truth = true_risk([0, 0], P, plan.u)
    assert plan.verdict == "met"
    assert 0.025 < truth < 0.05
    assert_tight_bound(plan.certificate, truth)
    assert_tight_bound(safe.certify(plan), truth)
    assert_tight_bound(safe.certify(plan.applied([0.8])), true_risk([0, 0], P, [0.8]))


@pytest.mark.parametrize("tighten", [False, True])
def test_a_recovery_has_the_error_too(tighten):
    problem = PROBLEM.replace(
        constraints={"top": lambda v: v.a <= 1, "lost": lambda v: v.u >= 9}, input_bounds={"u": (0.7, 0.8)}
    )
    plan = certified(controller=dr.ScenarioMPC(problem), tighten=tighten).plan([0, 0], covariance=P)
    assert not plan.solved
    assert_tight_bound(plan.recovery.certificate, true_risk([0, 0], P, plan.recovery.u))


def test_the_errors_that_tune_never_certify(monkeypatch):
    seen = []
    observe = Certifier.observe

    def spy(self, plan, samples, **options):
        seen.append(samples.draws.initial_state[0])
        return observe(self, plan, samples, **options)

    monkeypatch.setattr(Certifier, "observe", spy)
    safe = certified(tighten=True, samples=4000)
    first = safe.plan([0, 0], covariance=P)
    tuning = seen[0]
    certifying = seen[-1]
    safe.plan([0, 0], previous=first, covariance=P)
    assert_array_equal(tuning, seen[1])
    assert np.abs(np.corrcoef([tuning, certifying, seen[-1]]) - np.eye(3)).max() < 0.06


def test_the_whole_error_is_one_draw():
    safe = certified(BLURRED, ambiguity=dr.KLBall(0.001))
    counts = [
        safe.plan([0, 0], **options).certificate.draws["top"][0]
        for options in (
            {},
            {"covariance": P},
            {"covariance": 0 * P},
            {"covariance": JOINT, "parameters": {"d": 1}},
        )
    ]
    assert counts == [3, 2, 1, 2]
    assert "the estimate's error" in safe.plan([0, 0], covariance=P).certificate.covers


@pytest.mark.parametrize("uncertainty", [NOISE, DOUBT])
def test_a_constant_is_drawn_around_its_estimate_and_jointly_with_the_state(uncertainty):
    safe = certified(uncertainty, tighten=True)
    plan = safe.plan([0, 0], parameters={"d": 2.0}, covariance=JOINT)
    truth = true_risk([0, 0, 2], JOINT, plan.u)
    assert 0.025 < truth < 0.05
    assert_tight_bound(safe.certify(plan), truth)
    frame = pd.DataFrame(JOINT, list("abd"), list("abd")).loc[list("dab"), list("bda")]
    assert_array_equal(safe.plan([0, 0], parameters={"d": 2.0}, covariance=frame).u, plan.u)


@pytest.mark.parametrize(
    ("covariance", "message"),
    [
        ([0.1, 0.1], r"shape \(2, 2\)"),
        (JOINT, r"shape \(2, 2\)"),
        ([[1, np.nan], [np.nan, 1]], "finite"),
        (np.diag([1e12, -1e-12]), "negative variance"),
        ([[1e12, 0], [1e-3, 1e-12]], "symmetric"),
        ([[1e12, 1.1], [1.1, 1e-12]], "semi-definite"),
        ([[1, 1e-9], [1e-9, 0]], "semi-definite"),
        (pd.DataFrame(P, ["a", "B"], ["a", "B"]), "rows and columns"),
        (pd.DataFrame(JOINT, list("abd"), list("abd")), "its estimate in parameters"),
    ],
)
def test_what_is_no_covariance_is_refused(covariance, message):
    with pytest.raises(ValueError, match=message):
        certified().plan([0, 0], covariance=covariance)


def test_a_singular_covariance_of_mixed_scales_is_sampled_as_it_is():
    direction = np.array([1e9, -1e-9])
    errors = read_state_error(MODEL, np.outer(direction, direction), None).sample(
        np.random.default_rng(0), 5000
    )
    assert_allclose(np.cov(errors), np.outer(direction, direction), rtol=0.08)


def test_estimates_that_a_certificate_cannot_follow_are_refused():
    update = dr.ExtendedKalmanFilter(PROBLEM, DOUBT, {"a": 0.3}).start([0, 0])
    x, covariance = update({"a": [0.0]}, None)
    with pytest.raises(ValueError, match=r"update\.covariance"):
        certified().plan(x, parameters=update.constants, covariance=covariance)
    with pytest.raises(ValueError, match="at each step"):
        certified().plan(x, parameters={"w": 0.1}, covariance=JOINT)
    with pytest.raises(ValueError, match="know beforehand"):
        certified(ambiguity=dr.MMDBall(0.01), space="state").plan(x, covariance=update.covariance)


def test_in_a_users_own_loop_each_certificate_bounds_the_risk_under_the_exact_posterior():
    transition = np.array([ROW, [0, 0.5, 0], [0, 0, 1]])
    rng = np.random.default_rng(0)
    true = np.array([0, 0, 0.9])
    mean = np.zeros(3)
    covariance = np.diag([0, 0, 0.5**2])
    safe = certified(DOUBT, tighten=True)
    update = dr.ExtendedKalmanFilter(PROBLEM, DOUBT, {"a": 0.3}).start([0, 0])
    plan = None
    for _ in range(25):
        y = true[0] + rng.normal(0, 0.3)
        gain = covariance[0] / (covariance[0, 0] + 0.3**2)
        mean = mean + gain * (y - mean[0])
        covariance = covariance - np.outer(gain, covariance[0])

        x, _ = update({"a": [y]}, plan and plan.u)
        plan = safe.plan(x, previous=plan, parameters=update.constants, covariance=update.covariance)
        assert_allclose(update.constants["d"], mean[2], atol=0.01)
        truth = true_risk(mean, covariance, plan.u)
        assert 0.015 < truth < 0.05
        assert_tight_bound(plan.certificate, truth)

        push = np.array([plan.u[0], 0, 0])
        true = transition @ true + push + [rng.normal(0, 0.1), 0, 0]
        mean = transition @ mean + push
        covariance = transition @ covariance @ transition.T + np.diag([0.1**2, 0, 0])


FREE = PROBLEM.replace(constraints={"top": lambda v: v.a <= 9}, stage_cost=lambda v: (v.a - 2) ** 2)
BIASED = {"uncertainty": dr.Uncertainty(constant={"d": [0.6]}), "x0": [0, 0], "steps": 25}


def kalman(**options):
    return dr.ExtendedKalmanFilter(PROBLEM, DOUBT, {"a": 0.001}, **options)


def offset(controller, **options):
    return dr.simulate(controller, estimator=kalman(**options), **BIASED)["controller"].states[0, -1, 0] - 2


def test_a_study_tracks_without_offset():
    policy = dr.from_policy(lambda x, parameters: 2 - 0.5 * x[0] - parameters["d"], FREE)
    for controller in (dr.ScenarioMPC(FREE), certified(DOUBT, dr.ScenarioMPC(FREE), samples=100), policy):
        assert offset(controller) == pytest.approx(0, abs=0.01)
        assert offset(controller, pass_constants=False) == pytest.approx(0.6, abs=0.01)


def test_scenarios_of_an_estimated_constant_follow_the_filter():
    robust = dr.ScenarioMPC(FREE, dr.Uncertainty(constant={"d": [-0.5, 0.5]}))
    assert offset(robust) == pytest.approx(0, abs=0.01)
    assert offset(robust, pass_constants=False) == pytest.approx(0.6, abs=0.01)

    update = kalman().start([0, 0])
    for reading in (0.0, 0.4):
        x, _ = update({"a": [reading]}, None if reading == 0 else [0.0])
    scenarios = robust.plan(x, parameters=update.constants).draws.constant
    assert scenarios.mean() == pytest.approx(update.constants["d"][0])
    assert scenarios.std() == pytest.approx(np.sqrt(update.covariance.matrix[-1, -1]))


@pytest.mark.parametrize(
    ("true", "is_exact"),
    [
        (NOISE, True),
        (dr.shift(NOISE, mean=0.2), False),
        (dr.Uncertainty(per_step={"w": stats.laplace(0, 0.07)}), False),
    ],
)
def test_a_filter_gives_a_closed_loop_sum_only_where_it_is_exact(true, is_exact):
    ekf = dr.ExtendedKalmanFilter(PROBLEM, NOISE, {"a": 0.1})
    run = dr.simulate(certified(), true, estimator=ekf, x0=[0, 0], steps=2)["controller"]
    assert run.withheld == ({} if is_exact else {"top": withheld.APPROXIMATE_FILTER})


def test_a_controller_without_parameters_is_not_given_any():
    @dataclass
    class Plain:
        problem: dr.ControlProblem

        def plan(self, x, *, previous=None):
            return dr.Plan.create(self.problem, x, [2 - 0.5 * x[0], 0], previous=previous)

    assert offset(Plain(FREE)) == pytest.approx(0.6, abs=0.01)


@pytest.mark.parametrize("passes", [True, False])
def test_a_study_tightens_by_the_filters_belief_but_states_no_closed_loop_sum(passes):
    """The filter has seen d + w 24 times, so the variance of the next a is 1 + 1/24 times that of w."""
    study = dr.simulate(certified(tighten=True), estimator=kalman(pass_constants=passes), **BIASED)
    run = study["controller"]
    assert 0.015 < stats.norm.sf(1, run.states[0, -1, 0], 0.1 * np.sqrt(1 + 1 / 24)) < 0.05
    unbiased = dr.simulate(certified(), NOISE, estimator=kalman(pass_constants=passes), x0=[0, 0], steps=2)
    assert run.withheld == unbiased["controller"].withheld == {"top": withheld.LASTING_DRAW}


def test_a_study_refuses_an_estimators_false_covariance():
    class Broken:
        def start(self, x0):
            return lambda y, u: (x0, np.diag([1.0, -0.1]))

    with pytest.raises(ValueError, match="negative variance"):
        dr.simulate(certified(), NOISE, estimator=Broken(), measure={"a": 0.1}, x0=[0, 0], steps=1)


@pytest.mark.filterwarnings("ignore")
def test_a_do_mpc_design_gets_the_estimate_unless_it_has_a_tree_over_it():
    import do_mpc

    def design(values):
        model = do_mpc.model.Model("discrete")
        a = model.set_variable("_x", "a")
        model.set_rhs("a", 0.5 * a + model.set_variable("_u", "u") + model.set_variable("_p", "d"))
        model.setup()
        mpc = do_mpc.controller.MPC(model)
        mpc.set_param(n_horizon=2, t_step=1.0, n_robust=len(values) - 1)
        mpc.settings.supress_ipopt_output()
        mpc.set_objective(mterm=(a - 2) ** 2, lterm=(a - 2) ** 2)
        mpc.set_rterm(u=0.0)
        mpc.set_uncertainty_values(d=np.array(values))
        mpc.setup()
        return dr.from_do_mpc(mpc)

    def last_state(controller):
        doubt = dr.Uncertainty(constant=DOUBT.constant)
        ekf = dr.ExtendedKalmanFilter(controller.problem.model, doubt, {"a": 0.001})
        return dr.simulate(controller, BIASED["uncertainty"], estimator=ekf, x0=[0], steps=3)[
            "controller"
        ].states[0, -1]

    assert last_state(design([0.0])) == pytest.approx(2, abs=0.01)
    assert abs(last_state(design([-0.5, 0.5])) - 2) > 0.1  # A tree keeps its own values.
