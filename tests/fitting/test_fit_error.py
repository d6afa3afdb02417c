"""Certificates pay for the error of a fitted mean and spread. The truth is the same problem on moved innovations."""

import pickle

import numpy as np
import pytest
from scipy import stats

import drmpc as dr
from tests.fitting.plants import noise, remembered, tank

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
        mean, spread = error.at(model, np.array([0.0, lag]), model.nominal)[:, 0]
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
    assert (paid < 1.5 * truth).all()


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

    np.testing.assert_allclose(backoff(fit.uncertainty), backoff(moved(fit)), rtol=0.01)
