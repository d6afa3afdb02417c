"""Episodes that meet the recorded rows of a controller's plans are no evidence."""

import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from scipy import signal, stats

import drmpc as dr
from tests.studies.toys import (
    Wrapper,
    aiming_at,
    among,
    assert_same,
    disturbances,
    integrator,
    noise,
    tightened,
)

BALL = dr.KLBall(0.001)
VALUES = np.random.default_rng(0).normal(0, 0.1, 60)
RECORDED = dr.Uncertainty(constant={"w": VALUES})
SIZES = {"x0": [0], "steps": 1, "episodes": 60}


def planner(scenarios=20, uncertainty=RECORDED, **options):
    return dr.ScenarioMPC(integrator(), uncertainty, scenarios=scenarios, **options)


class InAThread(Wrapper):
    def plan(self, x, **options):
        with ThreadPoolExecutor(1) as pool:
            return pool.submit(self.inner.plan, x, **options).result()


@pytest.mark.parametrize(
    "wrap",
    [
        lambda mpc: mpc,
        Wrapper,
        InAThread,
        lambda mpc: dr.from_policy(lambda x: mpc.plan(x).u, mpc.problem),
        lambda mpc: dr.from_policy(lambda x: mpc.plan([0]).u - 0.5 * x, mpc.problem, batched=True),
    ],
    ids=["bare", "wrapper", "thread", "policy", "batched policy"],
)
def test_only_the_episodes_on_other_rows_are_evidence(wrap):
    mpc = planner()
    run = dr.simulate(wrap(mpc), RECORDED, **SIZES)["controller"]
    others = ~among(VALUES, mpc.draws().constant)
    assert run.held_out.tolist() == others.tolist()

    certificate = run.certify(BALL, max_risk=0.1)
    expected = dr.certify({"top": run.margins[others, :, 0]}, BALL, max_risk=0.1)
    assert certificate.samples == 40
    assert certificate.risk["top"] == expected.risk["top"]
    assert "20 of 60 episodes" in certificate.notes[0]
    violations = int(run.violated()[others].sum())
    assert run.episode_rate()[1:] == pytest.approx(stats.binomtest(violations, 40).proportion_ci())
    assert run.violation_rate().value == violations / 40


@pytest.mark.parametrize("confidence", [0.95, None])
def test_a_controller_that_planned_with_every_row_is_neither_certified_nor_called_safe(confidence):
    study = dr.simulate(Wrapper(planner(60)), RECORDED, max_risk=0.1, **SIZES)
    run = study["controller"]
    assert not run.violations.any()
    assert run.violation_rate() == run.episode_rate() == (0, 0, 1)
    assert np.isnan(run.cost().upper)
    assert study.findings()[0].outcome == "undecided"
    with pytest.raises(ValueError, match=r"60 of 60 episodes .* rows that it has not seen"):
        run.certify(BALL, max_risk=0.1, confidence=confidence)


def test_other_data_of_the_same_shape_is_all_held_out():
    other = dr.Uncertainty(constant={"w": np.random.default_rng(1).normal(0, 0.1, 60)})
    run = dr.simulate(planner(60), other, **SIZES)["controller"]
    assert run.held_out.all()
    assert run.certify(BALL, max_risk=0.1).notes == ()


@pytest.mark.parametrize("episodes", [30, 1500], ids=["each row once", "rows reused, several blocks"])
def test_one_row_of_a_flat_series_is_enough_to_lose_an_episode(episodes):
    series = dr.Uncertainty(per_step={"w": np.random.default_rng(0).normal(0, 0.1, 100)})
    mpc = planner(4, series)
    policy = dr.from_policy(lambda x: mpc.plan([0]).u - 0.5 * x, mpc.problem, batched=True)
    run = dr.simulate(policy, series, x0=[0], steps=3, episodes=episodes)["controller"]
    met = among(disturbances(run), mpc.draws().per_step).any(axis=1)
    assert 0 < met.sum() < episodes
    assert run.in_sample.tolist() == met.tolist()


def test_recorded_errors_of_the_state_count_at_every_step():
    errors = dr.Uncertainty(initial_state={"x": VALUES})
    mpc = planner(5, errors)
    run = dr.simulate(mpc, errors, x0=[0], steps=3, episodes=30)["controller"]
    met = among((run.states[:, :-1] - run.estimates)[..., 0], mpc.draws().initial_state)
    assert (met.any(axis=1) & ~met[:, 0]).any()
    assert run.in_sample.tolist() == met.any(axis=1).tolist()


def test_the_rows_that_tighten_count_too_and_costs_are_paired_on_the_rest():
    safe = tightened(uncertainty=RECORDED, ambiguity=BALL, max_risk=0.3)
    study = dr.simulate({"safe": safe, "idle": aiming_at(0)}, RECORDED, **SIZES | {"steps": 2})
    others = study["safe"].held_out
    assert others.sum() == 30
    assert study["idle"].held_out.all()
    assert study["safe"].cost().value == pytest.approx(study["safe"].costs[others].mean())
    differences = study["idle"].costs - study["safe"].costs
    assert study.cost_difference("idle", "safe").value == pytest.approx(differences[others].mean())


def test_the_rows_of_trial_episodes_count_where_their_errors_tighten():
    recorded = dr.Uncertainty(constant={"w": VALUES[:50]})  # The trials meet them all.
    safe = tightened(uncertainty=recorded, ambiguity=BALL, max_risk=0.3)
    run = dr.simulate(safe, recorded, measure={"x": 0.01}, x0=[0], steps=1, episodes=12)["controller"]
    assert not run.held_out.any()


class Switching:
    """Plans with other rows in one episode, which is neither the first nor the costliest."""

    def __init__(self, stop_at=None):
        self.usual = planner(5)
        self.rare = planner(5, seed=1)
        self.problem = self.usual.problem
        self.stop_at = stop_at

    def plan(self, x, **options):
        if x[0] == self.stop_at:
            raise KeyboardInterrupt
        return (self.rare if x[0] == 0.001 else self.usual).plan(x, **options)


def test_the_rows_of_any_episode_survive_workers_resuming_and_saving(tmp_path):
    sizes = {"x0": np.arange(150)[:, None] / 1000, "steps": 1, "episodes": 150}
    controller = Switching()
    study = dr.simulate(controller, RECORDED, **sizes)
    planned = [controller.usual.draws().constant, controller.rare.draws().constant]
    expected = among(disturbances(study["controller"])[:, 0], planned)
    assert study["controller"].in_sample.tolist() == expected.tolist()

    assert_same(study, dr.simulate(controller, RECORDED, workers=2, **sizes))
    with pytest.raises(KeyboardInterrupt):
        dr.simulate(Switching(stop_at=0.149), RECORDED, out=tmp_path, **sizes)
    for _ in ("unfinished", "finished"):
        assert_same(study, dr.simulate(controller, RECORDED, out=tmp_path, **sizes))
    assert_same(study, dr.load(tmp_path))


def test_a_dependent_series_runs_but_gets_no_confidence(tmp_path):
    series = signal.lfilter([0.05], [1, -0.9], np.random.default_rng(0).normal(size=1000))
    study = dr.simulate(aiming_at(0), dr.Uncertainty(per_step={"w": series}), x0=[0], steps=5, episodes=200)
    for run in (study["controller"], dr.load(study.save(tmp_path))["controller"]):
        with pytest.raises(ValueError, match="cannot pass as independent"):
            run.certify(BALL, max_risk=0.1)
        assert "independent rows" in run.certify(BALL, max_risk=0.1, confidence=None).notes[0]


def test_a_wrapper_keeps_the_allowed_risk_of_its_plans(tmp_path):
    wrapper = Wrapper(tightened(ambiguity=BALL, max_risk=0.2, samples=300))
    arguments = {"x0": [0], "steps": 2, "episodes": 3, "measure": {"x": 0}, "out": tmp_path}
    for _ in ("run", "resumed"):
        study = dr.simulate(wrapper, noise(), **arguments)
        assert study.allowed("controller", "top") == 0.2
        assert study["controller"].settings["ambiguity"] == repr(BALL)
        assert study["controller"].settings["state_error"] == "none"


def first_format_study(folder):
    """The call that wrote recorded_version_1.npz. That format also recorded the wrapper's `seed`."""
    recorded = dr.Uncertainty(constant={"w": (np.arange(30) * 7 % 30 - 15) / 128})
    wrapper = Wrapper(planner(8, recorded))
    wrapper.seed = 3
    controllers = {"mpc": wrapper.inner, "wrapper": wrapper}
    return dr.simulate(controllers, recorded, x0=[0], steps=1, episodes=30, out=folder)


def test_a_folder_of_the_first_format_is_doubted_until_it_is_resumed(tmp_path):
    shutil.copy(Path(__file__).with_name("recorded_version_1.npz"), tmp_path / "study.npz")
    stored = dr.load(tmp_path)
    with pytest.raises(ValueError, match="Call simulate again"):
        stored["mpc"].certify(BALL, max_risk=0.1)
    assert "Call simulate again" in stored["wrapper"].certify(BALL, max_risk=0.1).notes[0]
    resumed = first_format_study(tmp_path)
    for name, run in resumed.items():
        np.testing.assert_array_equal(run.times, stored[name].times)
        assert run.certify(BALL, max_risk=0.1).samples == 22
        assert len(resumed.replay(name).plans) == 1
