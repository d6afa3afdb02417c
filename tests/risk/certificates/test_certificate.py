import json
import re

import numpy as np
import pytest

import drmpc as dr

RNG = np.random.default_rng(0)
BALL = dr.MMDBall(0.01)
WALL = RNG.normal([-4, -3, -1.5], 1, (4000, 3))
PRESSURE = RNG.normal(-3e5, 1e5, (4000, 2))


def test_figures():
    certificate = dr.certify({"wall": WALL, "pressure": PRESSURE}, BALL, max_risk=0.05)
    assert not certificate.holds
    assert certificate.worst[:2] == ("wall", 3)
    np.testing.assert_allclose(certificate.empirical["wall"], (WALL > 0).mean(axis=0))
    np.testing.assert_allclose(certificate.overshoot["pressure"], PRESSURE.max(axis=0))
    for step in range(3):
        assert (
            certificate.risk["wall"][step]
            == dr.worst_case_probability(WALL[:, step], BALL, confidence=0.95).upper
        )
    assert certificate.first_step["wall"] == certificate.risk["wall"][0]
    assert 0.021 < certificate.floor < 0.03
    assert (certificate.samples, certificate.confidence, certificate.scope) == (4000, 0.95, "plan")


def test_the_joint_risk_counts_any_violation_whatever_the_units():
    margins = RNG.normal(-2.2, 1, (5000, 20))
    certificate = dr.certify({"a": margins[:, :10], "b": 1e-9 * margins[:, 10:]}, BALL, max_risk=0.1)
    assert certificate.holds
    assert (margins > 0).any(axis=1).mean() < certificate.joint < 0.5
    assert certificate.joint == pytest.approx(dr.certify({"a": margins}, BALL, max_risk=0.1).joint, abs=1e-6)


def test_a_margin_that_rests_on_its_limit_is_not_violated():
    certificate = dr.certify({"active": np.zeros((4000, 2)), "wall": WALL[:, :1]}, BALL, max_risk=0.05)
    assert certificate.holds
    assert certificate.joint < 0.05


def test_risk_by_constraint_and_first_step_scope():
    assert dr.certify(
        {"wall": WALL, "pressure": PRESSURE}, BALL, max_risk={"wall": 0.3, "pressure": 0.05}
    ).holds
    assert dr.certify({"wall": WALL}, BALL, max_risk=0.05, scope="first_step").holds


@pytest.mark.parametrize(
    "ambiguity",
    [BALL, dr.MMDBall(0.01, dr.MaternKernel()), dr.WassersteinBall(0.01), dr.KLBall(0.01)],
    ids=repr,
)
def test_a_diverged_run_is_a_violation(ambiguity):
    margins = np.where(np.arange(600) % 10 == 0, np.inf, WALL[:600, 0])
    certificate = dr.certify({"a": margins}, ambiguity, max_risk=0.05)
    assert certificate.empirical["a"][0] == pytest.approx(0.1)
    assert 0.1 < certificate.risk["a"][0] < 0.25
    assert "diverged" in str(certificate)


def test_following_the_advice_clears_the_floor():
    far = RNG.normal(-50, 1, 200_000)
    for count, max_risk in [(5000, 0.01), (100, 0.05), (50, 0.01)]:
        advice = dr.certify({"a": far[:count]}, BALL, max_risk=max_risk).floor_advice
        assert "floor" in advice
        radius, samples = (
            re.search(r"radius of (?:at most )?([\d.e-]+)", advice),
            re.search(r"about ([\d,]+) samples", advice),
        )
        assert radius or samples
        ball = dr.MMDBall(float(radius[1])) if radius else BALL
        count = (
            int(samples[1].replace(",", "")) if samples and (not radius or " with about" in advice) else count
        )
        assert dr.certify({"a": far[:count]}, ball, max_risk=max_risk).holds


def test_the_largest_radius_is_the_edge():
    radius = dr.certify({"wall": WALL[:, :2]}, BALL, max_risk=0.05).largest_radius()
    assert dr.certify({"wall": WALL[:, :2]}, dr.MMDBall(radius), max_risk=0.05).holds
    assert not dr.certify({"wall": WALL[:, :2]}, dr.MMDBall(1.03 * radius), max_risk=0.05).holds
    assert dr.certify({"wall": WALL}, BALL, max_risk=0.05).largest_radius() is None


def test_the_table_states_its_assumptions_and_never_rounds_down():
    certificate = dr.certify({"wall": WALL}, BALL, max_risk=0.05)
    text = " ".join(str(certificate).split())
    for words in (
        "DOES NOT HOLD",
        "radius=0.01",
        "Gaussian",
        "bandwidth",
        "whole line",
        "95% confidence",
        "4,000",
    ):
        assert words in text
    printed = [float(value) / 100 for value in re.findall(r"\b[123] ([\d.]+)% 5%", text)]
    assert (printed >= certificate.risk["wall"]).all()
    assert (
        json.loads(json.dumps(certificate.to_dict(), allow_nan=False))["constraints"]["wall"]["risk"]
        == certificate.risk["wall"].tolist()
    )


def test_the_advice_offers_no_risk_above_one():
    advice = dr.certify({"wall": WALL}, dr.MMDBall(500), max_risk=0.05).floor_advice
    assert "a radius of at most" in advice
    assert "a max_risk of" not in advice
