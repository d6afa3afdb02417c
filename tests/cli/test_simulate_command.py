import signal
import sqlite3
import subprocess
import sys
import time
from contextlib import closing, suppress

import pytest

import drmpc as dr
from drmpc.cli import main
from tests.studies.toys import assert_same

PLANT = """
import drmpc as dr

def problem(limit):
    model = dr.Model.discrete(lambda v: {"x": v.x + v.u + v.w}, states=["x"], inputs=["u"], parameters={"w": 0})
    return dr.ControlProblem(
        model, 3, stage_cost=lambda v: (v.x - 2) ** 2, state_bounds={"x": (None, limit)}, input_bounds={"u": (-1, 1)}
    )
"""
DESIGN = """
import drmpc as dr
from models import users_own_plant

controllers = {"mpc": dr.ScenarioMPC(users_own_plant.problem(dr.option("limit", 1.0)))}
uncertainty = dr.Uncertainty(per_step={"w": lambda rng, count: rng.normal(0, 0.1, count)})
x0, steps, episodes = [0], 10, 4
"""


@pytest.fixture
def design(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    for name, source in (("models/users_own_plant.py", PLANT), ("controllers/design.py", DESIGN)):
        (tmp_path / name).parent.mkdir()
        (tmp_path / name).write_text(source)
    return str(tmp_path / "controllers" / "design.py")


def test_a_design_runs_from_anywhere_and_leaves_its_results(design, tmp_path, capsys):
    out = tmp_path / "out"
    assert main(["simulate", design, "--out", str(out), "--set", "limit=0.5", "--episodes", "3"]) == 0
    assert (out / "overview.png").read_bytes().startswith(b"\x89PNG")
    assert "--set limit=0.5 --episodes 3" in (out / "report.html").read_text(encoding="utf-8")
    study = dr.load(out)
    assert study["mpc"].limits == {"x_upper": ["x", "upper", 0.5]} and study["mpc"].episodes == 3
    assert str(study) in capsys.readouterr().out

    (out / "report.html").write_text("edited")
    assert main(["simulate", design, "--out", str(out), "--set", "limit=0.5", "--episodes", "3"]) == 0
    assert (out / "report.html").read_text() == "edited"
    assert main(["simulate", design, "--out", str(out)]) == 2
    assert "--overwrite" in capsys.readouterr().err
    assert main(["report", str(out), "--out", str(out / "study.npz"), "--overwrite"]) == 2
    capsys.readouterr()
    assert main(["report", str(out)]) == 0
    assert str(study) in capsys.readouterr().out


def test_someone_elses_report_is_not_replaced(design, tmp_path):
    (tmp_path / "report.html").write_text("mine")
    assert main(["simulate", design, "--out", str(tmp_path)]) == 2
    assert (tmp_path / "report.html").read_text() == "mine"


def test_an_infeasible_start_is_a_solver_failure(design, capsys):
    assert main(["simulate", design, "--set", "limit=-5"]) == 3
    assert "solves failed" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("arguments", "addition", "message"),
    [
        (["--set", "limt=1"], "", "Did you mean 'limit'"),
        (["--set", "limit=high"], "", "a value like 1.0"),
        (["--set", "limit"], "", "NAME=VALUE"),
        (["--episodes", "many"], "", "episodes"),
        ([], "del steps", "must define steps"),
        ([], "x0 = [0, 0]", "x0 must have 1 entries"),
        ([], "1 / 0", "design.py, line 8: ZeroDivisionError"),
        ([], "def (", "SyntaxError"),
        ([], "dr.option('data')", "--data PATH"),
    ],
)
def test_bad_input_is_one_message(design, capsys, arguments, addition, message):
    with open(design, "a") as file:
        file.write(addition)
    assert main(["simulate", design, *arguments]) == 2
    error = capsys.readouterr().err
    assert message in error and error.count("\n") == 1


def stored_batches(out):
    address = f"{(out / 'unfinished.sqlite').as_uri()}?mode=ro"
    with suppress(sqlite3.Error), closing(sqlite3.connect(address, uri=True)) as journal:
        return journal.execute("SELECT COUNT(*) FROM batch").fetchone()[0]
    return 0


@pytest.mark.skipif(sys.platform == "win32", reason="POSIX signals")
def test_a_study_that_is_killed_midway_and_resumed_equals_one_that_ran_through(design, tmp_path):
    out = tmp_path / "out"
    arguments = ["simulate", design, "--episodes", "400", "--out", str(out)]
    for blow, code in ((signal.SIGKILL, -signal.SIGKILL), (signal.SIGINT, 130)):
        wanted = stored_batches(out) + 2
        heed = "import signal, drmpc.cli as c; signal.signal(2, signal.default_int_handler); raise SystemExit(c.main())"
        with subprocess.Popen([sys.executable, "-c", heed, *arguments]) as process:
            while stored_batches(out) < wanted and process.poll() is None:
                time.sleep(0.005)
            process.send_signal(blow)
        assert process.returncode == code
    loaded = dr.load_design(design)
    run = lambda **options: dr.simulate(loaded.controllers, loaded.uncertainty, **loaded.arguments | options)  # noqa: E731
    assert_same(run(episodes=400, out=out), run(episodes=400))
