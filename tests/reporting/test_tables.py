import re
from dataclasses import replace

import numpy as np
import pytest
from matplotlib.figure import Figure

import drmpc as dr
from drmpc import reporting
from drmpc.reporting import tables
from tests.studies.toys import aiming_at, integrator, noise, tightened


@pytest.fixture(scope="module")
def study():
    controllers = {"bold": aiming_at(0.95), "calm": aiming_at(0.8), "far": aiming_at(-100)}
    return dr.simulate(controllers, noise(), x0=[0], steps=7, episodes=33, max_risk=0.05)


def figures(text):
    """The numbers in a text, with percentages as shares."""
    found = re.findall(r"([-+]?\d[\d,.]*(?:e[-+]\d+)?)(%?)", text)
    return [float(number.replace(",", "")) / (100 if sign else 1) for number, sign in found]


def test_printed_intervals_enclose_the_computed_ones(study):
    table = tables.controller_table(study)
    for name, row in zip(study, table.rows, strict=True):
        cells = dict(zip(table.header, row, strict=True))
        intervals = {
            "steps violating": study[name].violation_rate(),
            "episodes violating": study[name].episode_rate(),
            "cost": study[name].cost(),
        }
        if name != "bold":
            intervals["cost over bold"] = study.cost_difference(name, "bold")
        for column, interval in intervals.items():
            value, lower, upper = figures(cells[column])
            assert lower <= interval.lower <= interval.upper <= upper
            assert (value, lower, upper) == pytest.approx(interval, rel=0.01)


def test_the_interval_in_a_finding_encloses_the_computed_one(study):
    for finding in study.findings():
        lower, upper = figures(re.search(r"interval (.*?)\)", finding.text)[1])
        rate = study[finding.controller].violation_rate()
        assert lower <= rate.lower <= rate.upper <= upper


def test_a_certified_risk_over_the_allowed_one_does_not_print_as_it():
    run = dr.simulate(tightened(), noise(), x0=[0], steps=2, episodes=2)
    simulation = run["controller"]
    simulation = replace(simulation, certified=np.full_like(simulation.certified, 0.0504))
    study = dr.Study({"controller": simulation}, run.settings)
    assert "5.04%" in str(study)
    assert list(tables.constraint_table(study).rows[0][3:6]) == ["5%", "5.04%", "5.04%"]


def test_the_risk_of_an_episode_adds_up_steps_and_constraints():
    problem = integrator(state_bounds={"x": (-1, None)})
    run = dr.simulate(tightened(problem), noise(), x0=[0], steps=4, episodes=2, max_joint_risk=0.5)
    certified = np.broadcast_to([0.05, 0.25], run["controller"].certified.shape)
    study = dr.Study({"controller": replace(run["controller"], certified=certified)}, run.settings)
    table = tables.episode_table(study, ["top"])
    figures = [(row[1], row[3], row[5], row[6]) for row in table.rows]
    assert figures == [("any of them", "30%", "100%", "50%"), ("top", "5%", "20%", "-")]
    certified_line = reporting.plot_episode_risk(study, Figure().subplots()).lines[1]
    np.testing.assert_allclose(certified_line.get_ydata(), [0, 0.3, 0.6, 0.9, 1])


def test_a_verdict_on_steps_also_gives_the_share_of_episodes(study):
    share = figures(study.findings()[1].text.split("Over all 7 steps, ")[1])[0]
    assert share == pytest.approx((study["calm"].states[:, 1:, 0] > 1).any(axis=1).mean(), rel=0.01)


def test_an_audits_table_rounds_risks_up_and_leaves_those_of_failed_solves_blank(tmp_path):
    asked = {"ambiguity": dr.KLBall(0.01), "max_risk": 0.05, "samples": 200}
    audit = dr.audit(dr.ScenarioMPC(integrator()), noise(), x0=[[0.0], [100.0]], **asked)
    audit = replace(audit, places=[audit.places[0], audit.places[1] | {"risk": 0.050001}])
    failed, solved = (line.split() for line in str(audit).split("─\n")[1].splitlines()[:2])
    assert failed == ["infeasible", "-", "-", "-", "-", "100"]
    assert solved[4] == "5.01%"


@pytest.mark.parametrize(
    "plot", [reporting.plot_risk_by_step, reporting.plot_risk_over_horizon, reporting.plot_backoffs]
)
def test_a_misspelt_constraint_is_refused_and_not_drawn_as_free_of_risk(study, plot):
    with pytest.raises(ValueError, match="Did you mean 'top'"):
        plot(study, "topp", Figure().subplots())
