import os
import re
import shutil
import subprocess
import sys
from html.parser import HTMLParser

import numpy as np
import pytest
from matplotlib.figure import Figure

import drmpc as dr
from drmpc import reporting
from tests.studies.toys import Scripted, aiming_at, integrator, noise, tightened

CONSTRAINT, CONTROLLER = '<b>&"', "_<script>document.title='x'</script> $\\oops$ [red]"


class Page(HTMLParser):
    def __init__(self, source):
        super().__init__()
        self.tags, self.texts, self.links = [], [], []
        self.feed(source)

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        self.links += [value for key, value in attributes if key in ("src", "href")]

    def handle_data(self, data):
        self.texts.append(data.strip())


@pytest.fixture(scope="module")
def study():
    problem = integrator(CONSTRAINT)
    controllers = {CONTROLLER: aiming_at(0.95, problem), "safe": tightened(problem)}
    return dr.simulate(controllers, noise(), x0=[0], steps=5, episodes=8)


@pytest.fixture(scope="module")
def report(study, tmp_path_factory):
    return study.report(tmp_path_factory.mktemp("report") / "report.html")


def check(source, study):
    page = Page(source)
    assert not {"b", "script"} & set(page.tags)
    assert CONSTRAINT in page.texts and CONTROLLER in page.texts
    assert len(page.links) == 6 and all(link.startswith("data:image/png") for link in page.links)
    assert f"{100 * study[CONTROLLER].violated().mean():g}%" in page.texts  # Fortieths need no rounding.
    headings = re.findall("<h2>(.*)</h2>", source)
    assert headings[0] == "Verdict" and headings[-2:] == ["Assumptions", "How to reproduce it"]


def test_the_report_is_self_contained_and_names_stay_text(study, report):
    check(report.read_text(encoding="utf-8"), study)
    with pytest.raises(FileExistsError):
        study.report(report)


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
