import json
import os
from pathlib import Path

import numpy as np
import pytest

import drmpc as dr
from drmpc.reporting.plant_sections import plant_sections
from tests.studies.toys import aiming_at, assert_same, integrator, noise, tightened

SIZES = {"x0": [0], "steps": 3, "episodes": 8}


@pytest.fixture(scope="module")
def study():
    return dr.simulate({"a/b": aiming_at(0.9), "safe": tightened()}, noise(), **SIZES)


def test_a_saved_study_loads_as_it_was(study, tmp_path):
    for place in (tmp_path / "new" / "folder", tmp_path / "file.npz"):
        study.save(place)
        loaded = dr.load(place)
        assert_same(study, loaded)
        assert str(loaded) == str(study) and loaded.settings == study.settings


def test_the_first_format_still_opens():
    stored = dr.load(Path(__file__).with_name("study_version_1.npz"))
    run = stored["policy"]
    np.testing.assert_allclose(run.margins, run.states[:, 1:] - 1)
    assert stored["safe"].verdict_counts() == {"met": 6} and "safe" in str(stored)
    assert "stored without its equations" in " ".join(plant_sections(stored)[0].items)


def test_nothing_is_replaced_unasked_and_a_failed_write_leaves_the_old_file(study, tmp_path, monkeypatch):
    before = study.save(tmp_path).read_bytes()
    other = dr.simulate(aiming_at(0), **SIZES)
    with pytest.raises(FileExistsError):
        other.save(tmp_path)
    with monkeypatch.context() as patch, pytest.raises(OSError):
        patch.setattr(os, "fsync", lambda file: os.close(-1))
        other.save(tmp_path, overwrite=True)
    assert [file.read_bytes() for file in tmp_path.iterdir()] == [before]
    other.save(tmp_path, overwrite=True)
    assert list(dr.load(tmp_path)) == ["controller"]


def test_damaged_foreign_pickled_and_later_files_are_refused(study, tmp_path):
    whole = study.save(tmp_path).read_bytes()
    (tmp_path / "cut.npz").write_bytes(whole[: len(whole) // 2])
    (tmp_path / "text.npz").write_text("hello")
    np.savez(tmp_path / "pickle.npz", header=np.array([{}]))
    for name in ("cut", "text", "pickle"):
        with pytest.raises(ValueError, match="no drmpc study"):
            dr.load(tmp_path / f"{name}.npz")
    header = json.dumps({"format": "drmpc-study", "version": 99}).encode()
    np.savez(tmp_path / "later.npz", header=np.frombuffer(header, np.uint8))
    with pytest.raises(ValueError, match="upgrade"):
        dr.load(tmp_path / "later.npz")


class Counting:
    """Nominal MPC that is interrupted after so many plans."""

    def __init__(self, allowed=np.inf, problem=None):
        self.inner = dr.ScenarioMPC(problem or integrator())
        self.allowed = allowed
        self.calls = 0
        self.problem = self.inner.problem

    def plan(self, x, **options):
        self.calls += 1
        if self.calls > self.allowed:
            raise KeyboardInterrupt
        return self.inner.plan(x, **options)


def test_an_interrupted_study_resumes_without_running_its_episodes_again(tmp_path):
    sizes = SIZES | {"episodes": 200}
    with pytest.raises(KeyboardInterrupt):
        dr.simulate(Counting(550), noise(), out=tmp_path, **sizes)
    with pytest.raises(FileNotFoundError, match="unfinished"):
        dr.load(tmp_path)
    resumed = dr.simulate(second := Counting(), noise(), out=tmp_path, **sizes)
    assert second.calls < 300
    assert_same(resumed, dr.simulate(Counting(), noise(), **sizes))
    assert [file.name for file in tmp_path.iterdir()] == ["study.npz"]
    finished = dr.simulate(Counting(12), noise(), out=tmp_path, **sizes)
    assert_same(finished, dr.load(tmp_path))
    assert len(finished.replay("controller").plans) == 3


def test_a_damaged_journal_can_be_overwritten(tmp_path):
    (tmp_path / "unfinished.sqlite").write_bytes(b"junk" * 999)
    with pytest.raises(OSError, match=r"is damaged.*overwrite"):
        dr.simulate(aiming_at(0), noise(), out=tmp_path, **SIZES)
    dr.simulate(aiming_at(0), noise(), out=tmp_path, overwrite=True, **SIZES)
    assert_same(dr.load(tmp_path), dr.simulate(aiming_at(0), noise(), **SIZES))


def test_two_runs_do_not_share_a_folder(tmp_path):
    class StartsAnother(Counting):
        def plan(self, x, **options):
            with pytest.raises(FileExistsError, match="another run is writing"):
                dr.simulate(aiming_at(0), noise(), out=tmp_path, overwrite=True, **SIZES)
            return super().plan(x, **options)

    dr.simulate(first := StartsAnother(), noise(), out=tmp_path, **SIZES | {"episodes": 1})
    assert first.calls == 3 and dr.load(tmp_path)["controller"].episodes == 1


@pytest.mark.parametrize("allowed", [10, np.inf], ids=["unfinished", "finished"])
def test_another_study_is_not_mixed_in(tmp_path, allowed):
    try:
        dr.simulate(Counting(allowed), noise(), out=tmp_path, **SIZES)
    except KeyboardInterrupt:
        assert allowed == 10
    retuned = Counting(problem=integrator(stage_cost=lambda v: v.x**2))
    for controller, uncertainty, cause in (
        (Counting(), noise(0.2), "uncertainty"),
        (retuned, noise(), "episode 0"),
    ):
        with pytest.raises(FileExistsError, match=cause):
            dr.simulate(controller, uncertainty, out=tmp_path, **SIZES)
    dr.simulate(retuned, noise(), out=tmp_path, overwrite=True, **SIZES)
    assert_same(dr.load(tmp_path), dr.simulate(retuned, noise(), **SIZES))


def test_a_study_under_a_time_limit_resumes_although_its_plans_would_now_differ(tmp_path):
    def timed(problem=None):
        return tightened(problem, samples=None, time_limit=0.05)

    sizes = SIZES | {"episodes": 2}
    first = dr.simulate(timed(), noise(), out=tmp_path, **sizes)
    first["controller"].certified[:] += 0.01  # As if the clock had left time for fewer samples
    first.save(tmp_path, overwrite=True)
    assert_same(dr.simulate(timed(), noise(), out=tmp_path, **sizes), first)
    with pytest.raises(FileExistsError, match="stage costs"):
        dr.simulate(timed(integrator(stage_cost=lambda v: v.x**2)), noise(), out=tmp_path, **sizes)
