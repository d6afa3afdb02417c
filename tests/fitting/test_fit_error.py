"""Certificates pay for the error of a fitted mean and spread. The truth is the same problem on moved innovations."""

import pickle
from itertools import product

import casadi as ca
import numpy as np
import pytest
from scipy import stats

import drmpc as dr
from tests.fitting.plants import bursty, noise, remembered, tank

NAME = "rain_innovation"
ROWS = 2000
RAIN = remembered(0.1 * noise(ROWS), 0.8)
BOUNDS = {"level": (-1, 1)}


@pytest.fixture(scope="module")
def fit():
    problem = tank(state_bounds=BOUNDS)
    return dr.fit_disturbances(problem, {"rain": RAIN}, ["rain"], memory=1, cycles=[], spread=[])


def moved(fit, sign=1, rarity=1.0):
    """The innovations with both errors at their 97.5% limits."""
    mean, spread = stats.norm.ppf(0.975) * fit.uncertainty.fit_error.typical[:, 0]
    return dr.Uncertainty(
        per_step={NAME: (1 + spread) * fit.uncertainty.per_step[NAME] + sign * rarity * mean}
    )


def certified(fit, uncertainty, **options):
    defaults = {"ambiguity": dr.KLBall(0.001), "max_risk": 0.1}
    return dr.CertifiedMPC(dr.ScenarioMPC(fit.problem), uncertainty, **defaults | options)


def risks(fit, uncertainty, sign=1, **options):
    """Of a plan that stays near the upper limit, or the lower one."""
    plan = dr.Plan.create(fit.problem, [0.85 * sign, 0.0], [-0.085 * sign] * 3)
    certificate = certified(fit, uncertainty, **options).certify(plan)
    return certificate.risk["level_upper" if sign > 0 else "level_lower"]


def test_the_errors_are_those_of_a_regression(fit):
    error = fit.uncertainty.fit_error
    model = fit.problem.model
    for lag in (0.0, 0.6):
        mean, spread = error.along(model, np.array([0.0, lag]), model.nominal[None])[:, 0]
        leverage = 1 + lag**2 / RAIN.var()
        deviation = fit.uncertainty.per_step[NAME].std()
        assert mean / deviation == pytest.approx(np.sqrt((leverage + 6) / (ROWS / 2)), rel=0.12)
        assert spread == pytest.approx(np.sqrt((np.pi / 2 - 1) * (1 + 6) / (ROWS / 2)), rel=0.1)


@pytest.mark.parametrize("sign", [1, -1])
@pytest.mark.parametrize("ambiguity", [dr.KLBall(0.001), dr.TotalVariationBall(0.01)], ids=repr)
def test_every_step_pays_for_an_error_that_lasts(fit, ambiguity, sign):
    paid = risks(fit, fit.uncertainty, sign, ambiguity=ambiguity)
    np.testing.assert_allclose(paid, risks(fit, moved(fit, sign), sign, ambiguity=ambiguity))
    assert (
        paid > risks(fit, dr.Uncertainty(per_step=fit.uncertainty.per_step), sign, ambiguity=ambiguity)
    ).all()


@pytest.mark.parametrize(
    "options",
    [
        {"ambiguity": dr.MMDBall(0.01)},
        {"ambiguity": dr.ShiftSet(mean=0.1)},
        {"ambiguity": dr.KLBall(0.001), "space": "state"},
    ],
    ids=repr,
)
def test_other_sets_and_spaces_pay_too(fit, options):
    truth = risks(fit, moved(fit), **options)
    paid = risks(fit, fit.uncertainty, **options)
    assert (paid > 0.95 * truth).all()
    assert (paid < 1.6 * truth).all()


@pytest.mark.parametrize("samples", [None, 5000], ids=["calibrated", "sampled"])
def test_a_rare_state_pays_more(fit, samples):
    def first_input(uncertainty, lag):
        safe = certified(fit, uncertainty, tighten=True, scope="first_step", samples=samples)
        return safe.plan([0.5, lag]).u[0]

    assert first_input(fit.uncertainty, 0.0) == pytest.approx(first_input(moved(fit), 0.0), abs=0.004)
    rarity = np.sqrt((1 + 2.0**2 / RAIN.var() + 6) / (2 + 6))
    assert first_input(fit.uncertainty, 2.0) == pytest.approx(
        first_input(moved(fit, 1, rarity), 2.0), abs=0.01
    )
    assert first_input(fit.uncertainty, 2.0) > first_input(moved(fit), 2.0) + 0.03


def test_the_error_goes_along_with_the_innovations_and_changes_no_draw(fit):
    uncertainty = fit.uncertainty
    expected = risks(fit, uncertainty)
    copies = [
        uncertainty.take({"step": np.arange(uncertainty.row_counts["step"])}),
        dr.shift(uncertainty, mean=0.0),
        dr.shift(uncertainty, recorded=uncertainty.per_step),
        pickle.loads(pickle.dumps(uncertainty)),  # noqa: S301
    ]
    for copy in copies:
        np.testing.assert_allclose(risks(fit, copy), expected)
    assert np.isin(uncertainty.draw(fit.problem.model, 50, 3).per_step, uncertainty.per_step[NAME]).all()
    with pytest.raises(ValueError, match="must hold the innovations"):
        dr.Uncertainty(per_step={"w": noise(50)}, fit_error=uncertainty.fit_error)


def test_an_audit_of_states_pays_and_says_so(fit):
    def weakest(uncertainty):
        controller = dr.from_policy(lambda x: -0.1, fit.problem)
        return dr.audit(
            controller, uncertainty, ambiguity=dr.KLBall(0.0), max_risk=0.1, x0=[0.85, 0.0]
        ).certificate

    certificate = weakest(fit.uncertainty)
    np.testing.assert_allclose(certificate.risk["level_upper"], weakest(moved(fit)).risk["level_upper"])
    assert any("1.96 standard errors" in note for note in certificate.notes)


def test_a_tube_backs_off_for_it(fit):
    def backoff(uncertainty):
        tube = dr.TubeMPC(fit.problem, uncertainty, ambiguity=dr.KLBall(0.0), max_risk=0.3, steps=3)
        return tube.backoff[fit.problem.rows.index("level_upper")]

    np.testing.assert_allclose(backoff(fit.uncertainty), backoff(moved(fit)), rtol=0.02)


def test_disturbances_that_offset_each_other_pay_for_a_narrower_spread():
    model = dr.Model.discrete(
        lambda v: {"x": v.u + v.a - v.b}, states=["x"], inputs=["u"], parameters={"a": 0.0, "b": 0.0}
    )
    problem = dr.ControlProblem(model, 1, state_bounds={"x": (None, 0.6)})
    log = {"a": noise(ROWS), "b": noise(ROWS) + 0.1 * noise(ROWS, seed=1)}
    fit = dr.fit_disturbances(problem, log, ["a", "b"], memory=0, cycles=[], spread=[])
    plan = dr.Plan.create(fit.problem, [0.0], [0.0])
    means, spreads = stats.norm.ppf(0.975) * fit.uncertainty.fit_error.typical
    a, b = fit.uncertainty.per_step.values()

    def risk(uncertainty):
        return certified(fit, uncertainty).certify(plan).risk["x_upper"][0]

    for of_a, of_b in product(*[(1 + spread, 1 / (1 + spread)) for spread in spreads]):
        plant = {"a_innovation": of_a * a + means[0], "b_innovation": of_b * b - means[1]}
        assert risk(fit.uncertainty) >= risk(dr.Uncertainty(per_step=plant))


def test_the_error_is_paid_where_a_shift_takes_the_draws():
    """No measured rain makes the tank overflow, so only a shifted one shows what the error does."""
    problem = tank(horizon=1, state_bounds={}, constraints={"spill": lambda v: ca.fmax(v.level, 0.5) <= 0.55})
    fit = dr.fit_disturbances(problem, {"rain": 0.1 * noise(ROWS)}, ["rain"], memory=0, cycles=[], spread=[])
    plan = dr.Plan.create(fit.problem, [0.0], [0.0])
    paid, truth, unpaid = (
        certified(fit, uncertainty, ambiguity=dr.ShiftSet(mean=4.0)).certify(plan).risk["spill"][0]
        for uncertainty in (fit.uncertainty, moved(fit), dr.Uncertainty(per_step=fit.uncertainty.per_step))
    )
    assert paid > 1.2 * unpaid
    # The shift is in standard deviations of the measured innovations, so the moved ones get a larger one.
    assert 0.5 * truth < paid <= truth


@pytest.fixture(scope="module")
def forecast_fit():
    """The spread is 0.1 times a forecast that stays between 1 and 2."""
    forecast = np.random.default_rng(1).uniform(1, 2, 4000)
    log = {"rain": 0.1 * forecast * noise(4000), "forecast": forecast}
    return dr.fit_disturbances(tank(), log, ["rain"], memory=0, cycles=[], spread=["forecast"])


@pytest.mark.parametrize(
    "forecast", [[1.0, 1.0, 1.0], [2.0, 1.5, 1.0], [4.0, 1.5, 1.5], [1.5, 1.5, 6.0]], ids=str
)
def test_a_forecast_beyond_the_log_is_paid_for_at_any_step(forecast_fit, forecast):
    safe = certified(forecast_fit, forecast_fit.uncertainty, ambiguity=dr.KLBall(0.0), tighten=True)
    plan = safe.plan([0.0], parameters={"forecast": forecast})
    levels = remembered(-plan.inputs[:, 0], 0.9)
    deviations = 0.1 * np.sqrt(remembered(np.square(forecast), 0.81))
    assert (stats.norm.sf((1 - levels) / deviations) <= plan.certificate.risk["level_upper"]).all()


def test_an_estimated_period_is_paid_for_as_its_phase_is_lost():
    """Over many logs, the fitted mean is as far from the true one as its standard error says."""
    steps = np.arange(600)
    later = 2400 + np.arange(13)
    errors = []
    stated = []
    for seed in range(12):
        rain = 2 * np.sin(2 * np.pi * steps / 12.42) + noise(len(steps), seed)
        fit = dr.fit_disturbances(tank(), {"rain": rain}, ["rain"], memory=0, spread=[])
        model = fit.problem.model
        for clock in later.tolist():
            mean, raised = (
                model.observe([0.0], [0.0], {"cycle_clock": clock, NAME: w})["rain"] for w in (0, 1)
            )
            known = fit.problem.parameters_at(0, 1, {"cycle_clock": clock})
            errors.append((mean - 2 * np.sin(2 * np.pi * clock / 12.42)) / (raised - mean))
            stated.append(fit.uncertainty.fit_error.along(model, np.zeros(1), known)[0, 0])
    assert np.linalg.norm(errors) == pytest.approx(np.linalg.norm(stated), rel=0.35)
    assert np.mean(stated) > 3 * fit.uncertainty.fit_error.typical[0, 0]


def test_a_varying_spread_calibrates_on_all_rows_at_each_state():
    """The truth is a fit of constant spread on innovations that are scaled by hand."""
    fit = dr.fit_disturbances(
        tank(), {"rain": 0.1 * bursty(3000)}, ["rain"], memory=0, cycles=[], spread=["recent"]
    )
    model = fit.problem.model
    asked = {"ambiguity": dr.KLBall(0.001), "max_risk": 0.05, "tighten": True, "scope": "first_step"}
    safe = certified(fit, fit.uncertainty, **asked)
    plan = None
    for size in (0.0, 2.0, -0.3):
        x = [0.5, *[size] * len(fit.added)]
        plan = safe.plan(x, previous=plan)
        mean, spread = safe._certifier.fit_limits(plan)[:, 0]
        raised = (1 + spread) * fit.uncertainty.per_step[NAME] + mean
        rain = model.observe(x, [0.0], {NAME: raised})["rain"].ravel()
        by_hand = dr.CertifiedMPC(dr.ScenarioMPC(tank()), dr.Uncertainty(per_step={"rain": rain}), **asked)
        assert plan.certificate.samples == len(rain)
        assert plan.u[0] == pytest.approx(by_hand.plan([0.5]).u[0], abs=0.02 * rain.std())
