import copy
import json
import re
from dataclasses import replace

import numpy as np
import pytest

import drmpc as dr
from drmpc.risk.certificates.margin_table import MarginTable
from drmpc.risk.certificates.requirement import Requirement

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
        radius = re.search(r"radius of (?:at most )?([\d.e-]+)", advice)
        samples = re.search(r"about ([\d,]+) samples", advice)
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


class Understating(dr.TotalVariationBall):
    """A faulty set, whose bounds are half of what they should be."""

    def margin_bounds(self, margins, limits, ends, delta):
        bounds = super().margin_bounds(margins, limits, ends, delta)
        return bounds._replace(risk=bounds.risk / 2)


class Capped(dr.TotalVariationBall):
    """A faulty set, which is right only up to a risk of 15%."""

    def margin_bounds(self, margins, limits, ends, delta):
        bounds = super().margin_bounds(margins, limits, ends, delta)
        return bounds._replace(risk=np.minimum(bounds.risk, 0.15))


def test_a_bound_under_the_share_of_its_own_centre_is_an_error():
    with pytest.raises(dr.ProofError):
        dr.certify({"wall": WALL[:, 2]}, Understating(0.001), max_risk=0.5, confidence=None)


def test_a_joint_bound_under_the_share_of_its_own_centre_is_an_error():
    margins = np.eye(10)[:, :3] - 0.5  # Each step is violated by another tenth of the samples.
    assert dr.certify({"a": margins[:, 0]}, Capped(0), max_risk=0.5, confidence=None).joint == 0.1
    with pytest.raises(dr.ProofError):
        dr.certify({"a": margins}, Capped(0), max_risk=0.5, confidence=None)


def test_with_a_confidence_a_bound_under_the_observed_share_is_raised_to_it():
    certificate = dr.certify({"wall": WALL[:, 2]}, Understating(0.001), max_risk=0.05)
    assert certificate.risk["wall"][0] == (WALL[:, 2] > 0).mean()
    assert not certificate.holds


def test_violations_between_the_strides_raise_the_risk_and_contradict_no_proof():
    values = np.tile([-1.0, 1.0], (1, 50))
    requirement = Requirement.read(["a"], dr.TotalVariationBall(0.01), 0.1, None, None, "plan")
    entries = MarginTable(values, requirement.ends({"a": 1}), np.array([2]), np.array([False]))
    certificate = dr.Certificate.assess(entries, {"a": np.array([1])}, requirement, None)
    assert certificate.risk["a"][0] == 0.5
    assert not certificate.holds
    assert certificate.largest_radius() is None


def test_a_certificate_and_its_requirement_refuse_edits():
    allowed = {"wall": 0.05}
    certificate = dr.certify({"wall": WALL}, dr.KLBall(0.01), max_risk=allowed)
    allowed["wall"] = 0.9
    assert certificate.allowed == {"wall": 0.05}
    renumbered = replace(certificate, steps={"wall": np.arange(3)})
    for one in (certificate, renumbered, certificate.with_notes("A note.")):
        arrays = (one.risk, one.empirical, one.overshoot, one.bandwidth, one.steps)
        asked = (one.allowed, one.support, one.requirement.allowed, one.requirement.support)
        for mapping in (*arrays, *asked, one.first_step):
            with pytest.raises(TypeError, match="cannot be changed"):
                mapping["wall"] = 0
        for mapping in arrays:
            with pytest.raises(ValueError, match="read-only"):
                mapping["wall"][0] = 0
    assert copy.deepcopy(certificate).to_dict() == certificate.to_dict()


def test_a_confidence_short_of_one_does_not_print_as_certainty():
    certificate = dr.certify({"wall": WALL}, dr.KLBall(0.01), max_risk=0.05, confidence=1 - 1e-8)
    assert "99.999999% confidence" in " ".join(str(certificate).split())


def test_a_bound_is_checked_against_the_strided_samples_on_which_it_is_centred():
    values = np.tile([1.0, -1.0, -1.0, -1.0], (1, 25))  # A quarter of all, but every sample that counts
    requirement = Requirement.read(["a"], Understating(0.0), 0.6, None, None, "plan")
    entries = MarginTable(values, requirement.ends({"a": 1}), np.array([4]), np.array([False]))
    with pytest.raises(dr.ProofError):
        dr.Certificate.assess(entries, {"a": np.array([1])}, requirement, None)
