"""A (step, run) array is never certified as (run, step) where that hides a risk."""

import numpy as np
import pytest
from scipy import io as matlab
from scipy import signal

import drmpc as dr
from drmpc.audits.logs.axes import Guess, check_guess

LIMIT = "T <= 4"
IN_DOUBT = "nothing shows which axis is time.*Set rows to 'steps'"


def certify(log, **options):
    return dr.certify_log(log, LIMIT, dr.KLBall(0.001), **{"max_risk": 0.05} | options)


def noise(shape, seed=0):
    return np.random.default_rng(seed).normal(size=shape)


def with_bad_steps(kind):
    """(step, run), white in time, with a risk of at least 10% at some step."""
    values = noise((600, 100))
    match kind:
        case "one spike":
            values[37] += 8
        case "one step at 10%":
            values[37] += 4 - 1.28
        case "one wide step":
            values[37] *= 4
        case "rare faults at one step":
            values[37, ::10] = 5
        case "a rough profile":
            values += noise((600, 1), seed=1)
    return values


@pytest.mark.parametrize(
    "kind", ["one spike", "one step at 10%", "one wide step", "rare faults at one step", "a rough profile"]
)
def test_a_bad_step_is_not_averaged_away(kind):
    log = {"T": with_bad_steps(kind)}
    assert certify(log, rows="runs").holds
    assert not certify(log, rows="steps").holds
    for options in ({}, {"confidence": None}, {"independent": True}):
        with pytest.raises(ValueError, match=IN_DOUBT):
            certify(log, **options)


def test_a_matlab_matrix_must_show_its_steps(tmp_path):
    white = noise((200, 30))
    matlab.savemat(tmp_path / "white.mat", {"T": white})
    with pytest.raises(ValueError, match="MATLAB mostly has it down the rows"):
        certify(tmp_path / "white.mat")
    matlab.savemat(tmp_path / "smooth.mat", {"T": signal.lfilter([0.5], [1, -0.5], white)})
    matlab.savemat(tmp_path / "down.mat", {"T": white, "seed": np.arange(200)})
    matlab.savemat(tmp_path / "across.mat", {"T": white.T, "seed": np.arange(200)})
    for name in ("smooth", "down", "across"):
        assert certify(tmp_path / f"{name}.mat").certificate.samples == 200


def test_a_joint_risk_needs_the_axes():
    with pytest.raises(ValueError, match="risk of a whole run"):
        certify({"T": noise((200, 30))}, max_joint_risk=0.05)


@pytest.mark.parametrize("shape", [(60, 3), (300, 20), (25, 400)], ids=str)
def test_ordinary_runs_need_no_option(shape):
    for seed in range(30):
        white = noise(shape, seed)
        smooth = signal.lfilter([1], [1, -0.7], white) + noise((shape[0], 1), seed + 100)
        profile = np.linspace(-3, 0, shape[1])
        for margins in (white - 2, (white > 2) - 0.5, white**3 + profile, *[smooth] * (shape[1] > 3)):
            note = check_guess(Guess.BY_CONVENTION, {LIMIT: margins}, is_joint=False)
            assert f"{shape[0]} runs of {shape[1]} steps" in note


@pytest.mark.parametrize("shape", [(10, 200), (300, 4), (100, 100)], ids=str)
@pytest.mark.parametrize("memory", [0, 0.95])
def test_runs_in_columns_do_not_pass_for_steps(shape, memory):
    for seed in range(30):
        margins = signal.lfilter([1], [1, -memory], noise(shape, seed), axis=0) + noise(shape[1], seed + 100)
        with pytest.raises(ValueError, match=IN_DOUBT):
            check_guess(Guess.AGAINST_CONVENTION, {LIMIT: margins}, is_joint=False)
