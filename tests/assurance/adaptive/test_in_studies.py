"""Studies log the account, keep it when they are stored, and show it."""

import numpy as np
import pytest
from matplotlib.figure import Figure
from scipy import stats

import drmpc as dr
from tests.assurance.adaptive.loops import LIMITED, Clipped, run

NOISE = dr.Uncertainty(per_step={"w": stats.norm(0, 1)})


@pytest.fixture(scope="module")
def study():
    controllers = {"plain": Clipped(), "adaptive": dr.AdaptiveMPC(Clipped(), 0.1)}
    return dr.simulate(controllers, NOISE, x0=[0], steps=60, episodes=2)


def test_the_log_is_that_of_a_hand_written_loop(study):
    simulation = study["adaptive"]
    log = simulation.account("x_upper")
    noise = simulation.states[1, 1:, 0] - simulation.inputs[1, :, 0]
    by_hand = run(dr.AdaptiveMPC(Clipped(), 0.1), noise)
    violated = simulation.states[:, 1:-1, 0] > 1

    np.testing.assert_allclose(log.backoff[1], by_hand.backoffs(), atol=1e-12)
    np.testing.assert_array_equal(log.violations[:, 1:], violated.cumsum(axis=1))
    np.testing.assert_allclose(log.bound[0], 0.1 * np.arange(60) + 18)
    (row,) = study.to_frame("account").itertuples()
    assert (row.steps, row.violations, row.true_violations) == (118, violated.sum(), violated.sum())
    assert simulation.to_frame()["debt:x_upper"].tolist() == log.debt.ravel().tolist()
    assert study.allowed("plain", "x_upper") == 0.1
    with pytest.raises(ValueError, match="with an account"):
        study["plain"].account("x_upper")


def test_a_stored_study_shows_the_same_account(study, tmp_path):
    loaded = dr.load(study.save(tmp_path))
    np.testing.assert_array_equal(loaded["adaptive"].accounts, study["adaptive"].accounts)
    assert str(loaded) == str(study)
    assert "on the rest" in str(loaded)
    counted, _ = dr.reporting.plot_account(loaded, "x_upper", Figure().subplots()).lines
    assert counted.get_ydata()[-1] == study["adaptive"].violated()[:, :-1].sum(axis=1).max()
    assert "Adaptive back-offs" in loaded.report(tmp_path / "report.html").read_text("utf-8")


def test_a_study_says_which_violations_an_estimate_hid():
    too_low = {"x": stats.norm(-2, 0.01)}
    study = dr.simulate(dr.AdaptiveMPC(Clipped()), NOISE, x0=[0], steps=60, measure=too_low)
    (row,) = study.to_frame("account").itertuples()
    assert row.violations == (study["controller"].estimates[0, 1:] > 1).sum() < row.true_violations
    assert f"only {row.violations} of the {row.true_violations} violations" in study.findings()[0].text


def test_a_filters_covariance_reaches_the_certificates_inside():
    certified = dr.CertifiedMPC(
        dr.ScenarioMPC(LIMITED), NOISE, ambiguity=dr.KLBall(0.001), max_risk=0.2, samples=200
    )
    estimator = dr.ExtendedKalmanFilter(LIMITED.model, NOISE, measure={"x": 0.1})
    simulation = dr.simulate(
        dr.AdaptiveMPC(certified, 0.1), NOISE, x0=[0], steps=5, measure={"x": 0.1}, estimator=estimator
    )["controller"]
    assert simulation.settings["state_error"] == "covariance"
    assert simulation.settings["max_risk"] == {"x_upper": 0.1}
    assert np.isfinite(simulation.certified).all()
    assert simulation.accounted_rows == ["x_upper"]
