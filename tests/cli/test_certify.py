import json

import numpy as np
import pytest

from drmpc.cli import main

ASKED = ["--radius", "0.01", "--max-risk", "0.1"]
DESIGN = """
from scipy import stats
import drmpc as dr

print("building")
model = dr.Model.discrete(lambda v: {"x": v.x + v.u + v.w}, states=["x"], inputs=["u"], parameters={"w": 0.0})
problem = dr.ControlProblem(model, 2, constraints={"top": lambda v: v.x <= 1})
controllers = {
    "calm": dr.from_policy(lambda x: -x, problem),
    "bold": dr.from_policy(lambda x: 1 - x, problem),
    "broken": dr.from_policy(lambda x: float("nan"), problem),
}
uncertainty = dr.Uncertainty(per_step={"w": stats.norm(0, 0.1)})
x0, steps, region = [0.0], 3, ([-1.0], [1.0])
ambiguity, max_risk = dr.MMDBall(radius=0.01), 0.1
"""


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    values = np.random.default_rng(0).normal(135, 1, (400, 3))
    lines = [f"{run},{step},{value:.2f}" for (run, step), value in np.ndenumerate(values)]
    (tmp_path / "runs.csv").write_text("\n".join(["run,step,temperature", *lines]))
    (tmp_path / "design.py").write_text(DESIGN)


@pytest.mark.parametrize(("limit", "code"), [("-5 <= temperature <= 140", 0), ("temperature <= 135", 1)])
def test_a_log_gates(limit, code, capsys):
    assert main(["certify", "runs.csv", "--limit", limit, *ASKED]) == code
    assert "Closed-loop risk" in capsys.readouterr().out


@pytest.mark.parametrize(("mean", "code"), [("0.2", 0), ("1.5", 1)])
def test_a_log_gates_on_a_drift(mean, code):
    command = ["certify", "runs.csv", "--limit", "temperature <= 137.5", "--max-risk", "0.1"]
    assert main([*command, "--mean", mean, "--spread", "1.1"]) == code  # The truths are 2% and 18%.


@pytest.mark.parametrize(("allowed", "code"), [("0.6", 0), ("0.3", 1)])
def test_a_log_gates_on_its_joint_risk(allowed, code):
    command = ["certify", "runs.csv", "--limit", "temperature <= 136", "--radius", "0"]
    assert main([*command, "--max-joint-risk", allowed]) == code  # The truth is 1 - 0.84³ = 40%.


def test_an_unusable_folder_is_refused_before_the_work(capsys):
    assert (
        main(["certify", "runs.csv", "--limit", "temperature <= 140", *ASKED, "--out", "runs.csv/out"]) == 2
    )
    printed = capsys.readouterr()
    assert "runs.csv is a file" in printed.err and not printed.out


def test_the_options_of_reading_reach_the_log(tmp_path, capsys):
    rows = [f"01/02/2024 08:{minute:02},{-1 if minute == 7 else 135}" for minute in range(60)]
    (tmp_path / "day.csv").write_text("\n".join(["when,T", *rows]))
    command = ["certify", "day.csv", "--limit", "T <= 140", *ASKED, "--window", "1", "--json"]
    assert main([*command, "--sentinels", "-1"]) == 2
    assert "line 9: 'T' holds -1" in capsys.readouterr().err
    main([*command, "--interval", "120", "--no-dayfirst", "--no-sentinels", "--timezone", "Asia/Tokyo"])
    settings = json.loads(capsys.readouterr().out)["audits"][0]["settings"]
    assert [settings[name] for name in ("steps", "dayfirst", "sentinels")] == [31, False, []]


def test_results_are_written_and_never_replaced_unasked(tmp_path, capsys):
    command = ["certify", "runs.csv", "--limit", "temperature <= 140", *ASKED, "--out", "out", "--json"]
    assert main(command) == 0
    assert json.loads(capsys.readouterr().out) == json.loads((tmp_path / "out/audit.json").read_text())
    assert "temperature &lt;= 140" in (tmp_path / "out/report.html").read_text()
    (tmp_path / "out/audit.json").write_text('{"audits": [{}, {}]}')
    for name in ("report-2.html", "report-2025.html"):
        (tmp_path / "out" / name).touch()
    assert (main(command), main([*command, "--overwrite"])) == (2, 0)
    assert [path.name for path in tmp_path.glob("out/report-*")] == ["report-2025.html"]


@pytest.mark.parametrize("mode", [[], ["--states", "4"]])
@pytest.mark.parametrize(("name", "code"), [("calm", 0), ("bold", 1), ("broken", 3)])
def test_a_design_gates(name, code, mode, capsys):
    assert main(["certify", "design.py", "--controller", name, "--seed", "4", "--json", *mode]) == code
    (audit,) = json.loads(capsys.readouterr().out)["audits"]
    assert (audit["name"], audit["holds"], audit["settings"]["seed"]) == (name, code == 0, 4)
    assert audit["limits"]["top"]["value"] == 1


def test_every_controller_is_audited_by_default(tmp_path):
    assert main(["certify", "design.py", "--out", "out"]) == 3
    assert len(list((tmp_path / "out").glob("report*.html"))) == 3


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["runs.csv", *ASKED], "at least one --limit"),
        (["runs.csv", "--limit", "temperature <= 1"], "give --radius"),
        (["runs.csv", "--limit", "temprature <= 1", *ASKED], "Did you mean 'temperature'"),
        (["runs.csv", "--limit", "temperature <= 1", "--radius", "-1", "--max-risk", "0.1"], "radius"),
        (["runs.csv", "--limit", "temperature <= 1", "--radius", "0", "--max-risk", "5"], "write 5% as 0.05"),
        (["runs.csv", "--limit", "temperature <= 1", *ASKED, "--episodes", "3"], "--episodes is for designs"),
        (["runs.csv", "--limit", "temperature <= 1", *ASKED, "--mean", "1"], "--radius cannot go with"),
        (["absent.csv", "--limit", "x <= 1", *ASKED], "no such file"),
        (["design.py", "--limit", "x <= 1"], "--limit is for logs"),
        (["design.py", "--controller", "clam"], "Did you mean 'calm'"),
    ],
)
def test_bad_input_is_one_line(arguments, message, capsys):
    assert main(["certify", *arguments]) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line


def test_the_requirement_comes_from_the_command_the_file_the_controller_or_another(tmp_path, capsys):
    certified = """
del ambiguity, max_risk
for name, size in (("first", 0.2), ("second", 0.3)):
    asked = {"ambiguity": dr.KLBall(size / 10), "max_risk": size, "samples": 200}
    controllers[name] = dr.CertifiedMPC(controllers["calm"], uncertainty, **asked)
del controllers["bold"], controllers["broken"]
"""

    def requirements(more_lines, *options):
        (tmp_path / "design.py").write_text(DESIGN + certified + more_lines)
        assert main(["certify", "design.py", "--states", "1", "--json", *options]) == 0
        audits = json.loads(capsys.readouterr().out)["audits"]
        return [(audit["settings"]["radius"], audit["settings"]["max_risk"]["top"]) for audit in audits]

    assert requirements("") == [(0.03, 0.3), (0.02, 0.2), (0.03, 0.3)]
    assert requirements("max_risk = 0.4") == [(0.03, 0.4), (0.02, 0.4), (0.03, 0.4)]
    assert requirements("max_risk = 0.4", "--max-risk", "0.5", "--radius", "0") == [(0, 0.5)] * 3
