import shlex
import sys

import pytest

import drmpc as dr
from drmpc.cli import main
from tests.fitting.plants import hourly, noise

DESIGN = """
import drmpc as dr

model = dr.Model.discrete(lambda v: {"x": v.u + v.w}, states=["x"], inputs=["u"], parameters={"w": 0})
problem = dr.ControlProblem(model, 1, state_bounds={"x": (None, 1)})
fit = dr.fit_disturbances(problem, dr.option("log"), ["w"], memory=0, cycles=[], spread=[])
controllers = dr.from_policy(lambda x: 0.0, problem)
x0 = [0]
"""
LOG = hourly({"w": noise(600).round(4)})


@pytest.fixture
def command(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.chdir(tmp_path)
    (tmp_path / "design.py").write_text(DESIGN)
    LOG.to_csv("log.csv", index_label="time")
    return ["backtest", "design.py", "log.csv"]


def test_a_design_and_a_log_give_the_backtest_and_its_report(command, tmp_path, capsys):
    options = ["--split", "2024-01-15", "--timezone", "UTC"]
    assert main([*command, *options, "--out", "out"]) == 0
    study = dr.load("out")
    assert study["controller"].violation_rate().value == (LOG["w"]["2024-01-15":] > 1).mean()
    assert str(study) in capsys.readouterr().out
    page = (tmp_path / "out" / "report.html").read_text("utf-8")
    for words in ("Risk over time", "within chance", "still white", "approximate", "2024-01-15 00:00"):
        assert words in page
    assert shlex.join(study.settings["command"]) in page
    assert main([*study.settings["command"][1:], "--out", "out"]) == 0


def test_an_audit_refuses_the_forecasts_that_it_would_ignore(command, tmp_path, capsys):
    (tmp_path / "design.py").write_text(DESIGN + "uncertainty, steps, forecasts = None, 1, {'w': [[0.0]]}")
    assert main(["certify", "design.py", "--set", "log=log.csv"]) == 2
    assert "its own forecasts" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("options", "addition", "message"),
    [
        (["--split", "2030-01-01"], "", "not inside the log"),
        (["--split", "soon"], "", "a share such as 70%"),
        ([], "true_plant = model", "would be ignored"),
        ([], "del fit", "must define fit"),
    ],
)
def test_bad_input_is_named(command, options, addition, message, tmp_path, capsys):
    design = tmp_path / "design.py"
    design.write_text(design.read_text() + addition)
    assert main([*command, *options]) == 2
    assert message in capsys.readouterr().err
