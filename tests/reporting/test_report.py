import os
import re
import shutil
import subprocess
import sys
from dataclasses import replace
from html.parser import HTMLParser

import numpy as np
import pytest
from matplotlib.figure import Figure

import drmpc as dr
from drmpc import reporting
from drmpc.reporting.assumptions import command
from drmpc.reporting.audit_sections import audit_sections
from drmpc.reporting.failure_section import failure_section
from drmpc.reporting.plant_sections import plant_sections
from drmpc.reporting.study_sections import study_sections
from drmpc.results.storage import fingerprint
from tests.studies.toys import Scripted, aiming_at, integrator, noise, tightened

UNIT = "<i>$\\m$"
CONSTRAINT = '<b>&"'
CONTROLLER = "_<script>document.title='x'</script> $\\oops$ [red]"


class Page(HTMLParser):
    def __init__(self, source):
        super().__init__()
        self.tags = []
        self.texts = []
        self.links = []
        self.feed(source)

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        self.links += [value for key, value in attributes if key in ("src", "href")]

    def handle_data(self, data):
        self.texts.append(data.strip())


@pytest.fixture(scope="module")
def study():
    model = dr.Model.linear(A=0.5, B=1, E=1, units={"x": UNIT, "time": UNIT})
    problem = integrator(CONSTRAINT).replace(model=model)
    controllers = {CONTROLLER: aiming_at(0.95, problem), "safe": tightened(problem)}
    return dr.simulate(controllers, noise(), x0=[0], steps=5, episodes=8)


@pytest.fixture(scope="module")
def report(study, tmp_path_factory):
    return study.report(tmp_path_factory.mktemp("report") / "report.html")


def check(source, study):
    page = Page(source)
    assert not {"b", "i", "script"} & set(page.tags)
    assert {CONSTRAINT, CONTROLLER, UNIT} <= set(page.texts)
    text = " ".join(page.texts)
    assert "x(k+1) = 0.5 * x + u + w" in text and f"{CONSTRAINT}: x <= 1" in text
    assert "a drift of 0.02" in text  # An MMD of 0.01 moves a normal margin by 0.024 standard deviations.
    assert len(page.links) == 7 and all(link.startswith("data:image/png") for link in page.links)
    assert f"{100 * study[CONTROLLER].violated().mean():g}%" in page.texts  # Fortieths need no rounding.
    headings = re.findall("<h2>(.*)</h2>", source)
    assert headings[0] == "Verdict" and headings[-2:] == ["How to reproduce it", "Review"]


def test_the_report_is_self_contained_and_names_stay_text(study, report):
    check(report.read_text(encoding="utf-8"), study)
    with pytest.raises(FileExistsError):
        study.report(report)


def test_a_reloaded_study_gives_the_same_report(study, report, tmp_path):
    again = dr.load(study.save(tmp_path)).report(tmp_path / "again.html")
    assert again.read_bytes() == report.read_bytes()


def test_the_fingerprint_follows_the_episodes_and_not_the_clock(study):
    run = study["safe"]
    edits = [{}, {"times": 2 * run.times}, {"margins": run.margins + 1e-12}]
    same, slower, other = (fingerprint({"safe": replace(run, **edit)}) for edit in edits)
    assert same == slower != other


@pytest.mark.parametrize(("steps", "episodes"), [(1, 1), (1, 5), (4, 1)])
def test_no_plot_is_a_single_dot(steps, episodes):
    study = dr.simulate(tightened(integrator(horizon=1)), noise(), x0=[0], steps=steps, episodes=episodes)
    figures = [section.figure for section in study_sections(study) if section.figure] + [study.plot()]
    lines = [line for figure in figures for axes in figure.axes for line in axes.lines]
    assert len(lines) > 2 and all(np.isfinite(line.get_ydata()).sum() > 1 for line in lines)


def test_failed_solves_are_listed_with_their_times_and_states():
    study = dr.simulate(
        Scripted(integrator(), failing=(1, 3)), x0=[0], steps=5, episodes=2, on_failure="hold"
    )
    section = failure_section(study)
    kinds, first = (dict(zip(table.header, table.rows[0], strict=True)) for table in section.tables)
    assert [kinds[key] for key in ("steps", "episodes", "first at", "last at")] == ["4", "2", "1", "3"]
    assert (first["true state"], first["first failed at"], first["failed in it"]) == ("x = 1", "1", "2")
    assert section.figure.axes[0].lines[0].get_ydata().tolist() == [0, 2, 2, 4, 4]


def test_a_plant_that_is_not_the_model_is_shown_beside_it():
    plant = dr.Model.linear(A=0.75, B=1, E=1)
    true, own = plant_sections(dr.simulate(aiming_at(0), x0=[0], steps=1, plant=plant))
    assert "0.75 * x" in true.code
    assert own.code.splitlines() == ["+ x(k+1) = 0.5 * x + u + w", "− x(k+1) = 0.75 * x + u + w"]
    (shown,) = plant_sections(dr.simulate(aiming_at(0), x0=[0], steps=1, plant=lambda x, u: x + u))
    assert "A Python function stepped the plant" in shown.text


def test_a_browser_reads_it_the_same(study, report, tmp_path):
    if not (browser := shutil.which("chromium") or shutil.which("google-chrome")):
        pytest.skip("no Chromium")
    flags = (
        "headless disable-gpu no-first-run disable-background-networking disable-component-update dump-dom"
    )
    flags += " disable-quic disable-sync" + " no-sandbox" * (hasattr(os, "geteuid") and os.geteuid() == 0)
    command = [
        browser,
        *(f"--{flag}" for flag in flags.split()),
        f"--user-data-dir={tmp_path}",
        report.as_uri(),
    ]
    shown = subprocess.run(command, capture_output=True, encoding="utf-8", timeout=60, check=True).stdout
    check(shown, study)
    assert "<title>Closed-loop study</title>" in shown


def test_an_audit_has_a_report_too(tmp_path):
    options = {"ambiguity": dr.TotalVariationBall(0.01), "max_risk": 0.3, "steps": 2, "episodes": 60}
    audit = dr.audit(dr.ScenarioMPC(integrator(CONSTRAINT)), noise(), x0=[0], **options)
    page = Page(audit.report(tmp_path / "audit.html").read_text(encoding="utf-8"))
    assert {"Not certified.", audit.verdict, audit.to_dict()["proposal"]["code"].strip()} <= set(page.texts)
    assert "b" not in page.tags


def test_back_offs_that_failed_their_validation_are_not_offered():
    tight = integrator(input_bounds={"u": (0.4, 10)})
    asked = {"ambiguity": dr.TotalVariationBall(0.01), "max_risk": 0.3, "steps": 2, "episodes": 60}
    audit = dr.audit(dr.ScenarioMPC(tight), noise(), x0=[0], **asked)
    assert audit.proposal.verdict != "met"
    (proposed,) = (section for section in audit_sections(audit) if section.title == "Proposed back-offs")
    assert proposed.text.startswith("Do not apply them")


def test_what_changes_a_verdict_or_a_certificate_is_on_the_page():
    judge = integrator(constraints={"top": lambda v: v.x <= 2})
    study = dr.simulate(
        tightened(confidence=None), noise(), x0=[0], steps=1, problem=judge, max_joint_risk=0.25
    )
    assert command(study).endswith("seed=0, problem=problem, max_joint_risk=0.25)")
    assert "sampling error is not covered" in study["controller"].covers


def test_text_and_notebook_forms_keep_names_as_they_are(study):
    assert CONTROLLER in str(study) and CONSTRAINT in str(study)
    page = Page(study._repr_html_())
    assert CONTROLLER in page.texts and not {"b", "script"} & set(page.tags)


def test_plots_draw_the_studys_own_numbers(study):
    run = study["safe"]
    fan = reporting.plot_fan(study, "safe", "x", Figure().subplots())
    np.testing.assert_allclose(fan.lines[0].get_ydata(), np.median(run.states[:, :, 0], axis=0))
    assert fan.lines[1].get_ydata()[0] == 1
    lines = reporting.plot_risk_by_step(study, CONSTRAINT, Figure().subplots()).lines
    np.testing.assert_allclose(lines[0].get_ydata(), study[CONTROLLER].violated().mean(axis=0))
    assert lines[0].get_xdata().tolist() == [1, 2, 3, 4, 5]
    np.testing.assert_allclose(lines[2].get_ydata(), run.certified_risk(CONSTRAINT).mean(axis=0))
    worst, observed, _ = reporting.plot_risk_over_horizon(study, CONSTRAINT, Figure().subplots()).lines
    assert worst.get_xdata().tolist() == [1, 2, 3] and (worst.get_ydata() > observed.get_ydata()).all()


def test_one_peak_in_a_long_run_is_still_drawn():
    gusts = np.zeros((1, 2500))
    gusts[0, 1234] = 7
    study = dr.simulate(aiming_at(0), dr.Uncertainty(per_step={"w": gusts}), x0=[0], steps=2500)
    assert reporting.plot_fan(study, "controller", "x", Figure().subplots()).dataLim.ymax == 7


@pytest.mark.filterwarnings("error")
def test_a_study_with_no_finished_episode_or_no_constraint_is_reported(tmp_path):
    controllers = {
        "dead": Scripted(integrator(), failing=(0,)),
        "free": aiming_at(0, integrator(constraints={})),
    }
    study = dr.simulate(controllers, x0=[0], steps=2, on_failure="stop")
    source = study.report(tmp_path / "report.html").read_text(encoding="utf-8")
    assert "1 of 1 episodes diverged or were stopped" in source and "no constraint to violate" in source


def test_the_command_line_loads_no_plotting_library_before_it_draws():
    code = "import sys, drmpc.cli; print([m for m in ('matplotlib', 'pandas', 'joblib') if m in sys.modules])"
    assert subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stdout.strip() == "[]"
