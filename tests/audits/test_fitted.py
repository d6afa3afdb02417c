"""A closed loop on a fitted problem pays for the fit's error. The truth is the same loop on moved innovations."""

import numpy as np
import pytest
from scipy import stats

import drmpc as dr
from tests.fitting.plants import noise, remembered, tank

NAME = "rain_innovation"
ASKED = {"ambiguity": dr.KLBall(0.0), "max_risk": 0.2, "x0": [0.85, 0.0], "steps": 3, "episodes": 150}


@pytest.fixture(scope="module")
def fit():
    log = {"rain": remembered(0.1 * noise(2000), 0.8)}
    return dr.fit_disturbances(
        tank(state_bounds={"level": (None, 1)}), log, ["rain"], memory=1, cycles=[], spread=[]
    )


def holding(fit):
    return dr.from_policy(
        lambda x, backoff: -0.1 - backoff["level_upper"][0] + 0 * x[0], fit.problem, batched=True
    )


def risks(fit, uncertainty):
    return dr.audit(holding(fit), uncertainty, propose=False, **ASKED).certificate.risk["level_upper"]


def test_an_audit_bounds_the_plants_within_the_error(fit):
    mean, spread = stats.norm.ppf(0.975) * fit.uncertainty.fit_error.typical[:, 0]
    measured = fit.uncertainty.per_step[NAME]
    paid = risks(fit, fit.uncertainty)
    np.testing.assert_allclose(
        paid, risks(fit, dr.Uncertainty(per_step={NAME: (1 + spread) * measured + mean}))
    )
    assert paid[-1] > 1.2 * risks(fit, dr.Uncertainty(per_step={NAME: measured}))[-1]


def test_proposed_back_offs_pay_too(fit):
    asked = ASKED | {"max_risk": 0.1}
    paid = dr.audit(holding(fit), fit.uncertainty, **asked).proposal
    unpaid = dr.audit(holding(fit), dr.Uncertainty(per_step=fit.uncertainty.per_step), **asked).proposal
    assert paid.backoff["level_upper"] > unpaid.backoff["level_upper"]
    assert any("1.96 standard errors" in note for note in paid.after.notes)


def test_what_does_not_pay_says_so(fit):
    audit = dr.audit(holding(fit), fit.uncertainty, confidence=None, propose=False, **ASKED)
    assert "fitted model as it is" in audit.verdict
    assert "fitted model as it is" in audit.study.findings()[0].text
