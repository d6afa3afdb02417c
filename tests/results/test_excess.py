import re
from dataclasses import replace

import numpy as np
import pytest
from scipy import stats

import drmpc as dr
from drmpc.results.excess import FALSE_ALARM, excesses, explanation
from drmpc.studies.tails import worst_tail
from tests.studies.toys import integrator, noise, tightened

SIZES = {"x0": [0], "steps": 10, "episodes": 30}


@pytest.fixture(scope="module")
def safe():
    return tightened(ambiguity=dr.KLBall(0.001))


@pytest.fixture(scope="module")
def study(safe):
    return dr.simulate(safe, noise(), **SIZES)


def scripted(study, violated, risks, delay=1):
    """A run with these (episode, step) violations and certified risks."""
    shape = violated.shape
    return replace(
        study["controller"],
        states=np.zeros((shape[0], shape[1] + 1, 1)),
        inputs=np.zeros((*shape, 1)),
        margins=np.where(violated, 1.0, -1.0)[..., None],
        certified=np.broadcast_to(risks, shape)[..., None],
        delays={"top": delay},
    )


@pytest.mark.parametrize(("episodes", "delay"), [(40, 1), (1, 1), (1, 10)])
def test_true_certificates_are_seldom_contradicted_even_if_steps_share_their_draws(study, episodes, delay):
    rng = np.random.default_rng(0)
    alarms = 0
    for _ in range(200):
        violated = np.repeat(rng.random((episodes, 30)) < 0.1, delay, axis=1)
        alarms += any(not excess.is_chance for excess in excesses(scripted(study, violated, 0.1, delay)))
    assert alarms <= 200 * FALSE_ALARM


def test_neither_uncertified_nor_calm_steps_hide_an_excess(study):
    violated = np.zeros((100, 20), bool)
    violated[:40, 2] = True
    (excess,) = excesses(scripted(study, violated, 0.05))
    assert excess[1:] == (3, 100, 40, pytest.approx(5), False)
    (excess,) = excesses(scripted(study, violated, np.where(np.arange(20) < 3, 0.05, np.nan)))
    assert excess[1:] == (None, 300, 40, pytest.approx(15), False)


def test_a_plant_inside_the_set_needs_no_explanation(study):
    assert not explanation(study, "controller") and not study["controller"].departures


def test_a_shift_outside_the_set_is_named_and_measured(safe, tmp_path):
    shifted = dr.simulate(safe, dr.shift(noise(), mean=1.0, spread=1.5), **SIZES)
    text = dr.load(shifted.save(tmp_path)).findings()[0].text
    assert (
        "more than chance" in text and "outside its set" in text and "not the controller's model" not in text
    )
    drift, spread = map(float, re.search(r"w has moved by (\S+) .* has (\S+) times", text).groups())
    assert (drift, spread) == pytest.approx((1.0, 1.5), abs=0.2)


def test_another_plant_is_named_and_the_set_is_not_blamed(safe):
    def plant(x, u, parameters):
        return 0.5 * x + u + parameters["w"] + 0.125

    text = dr.simulate(safe, noise(), plant=plant, **SIZES).findings()[0].text
    assert "misses the next x by up to 0.125." in text and "outside its set" not in text


def test_a_disturbance_that_is_not_sampled_is_named():
    model = dr.Model.linear(A=0.5, B=1, E=[[1, 1, 0]], disturbances=["w", "gust", "idle"])
    true = dr.Uncertainty(per_step={name: stats.norm(0, 0.1) for name in model.parameters})
    safe = tightened(integrator().replace(model=model), noise(0.01), ambiguity=dr.KLBall(0.001))
    text = dr.simulate(safe, true, **SIZES).findings()[0].text
    assert "The plant draws gust at each step, and the certificates do not" in text and "idle" not in text


def test_no_cause_is_made_up(study):
    run = scripted(study, np.ones((30, 10), bool), 0.05)
    assert explanation(dr.Study({"controller": run}, study.settings), "controller")[1:] == [
        "The study shows no cause. Each certificate holds with 95% confidence, and plans that share their samples "
        "are all too low if those were unlucky."
    ]


def test_a_controller_that_samples_shifted_records_is_judged_by_them():
    records = dr.Uncertainty(per_step={"w": np.random.default_rng(0).normal(0, 0.1, 4000)})
    moved = tightened(uncertainty=dr.shift(records, mean=2.0), ambiguity=dr.KLBall(0.001))
    assert worst_tail(moved, {"w": np.random.default_rng(1).normal(0.2, 0.08, 500)}) is None
    assert not worst_tail(moved, {"w": records.per_step["w"]}).is_chance
