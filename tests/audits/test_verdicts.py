"""What an audit's verdict says, in Python and on the command line."""

import json

import numpy as np
import pytest

import drmpc as dr
from drmpc.cli import main
from drmpc.risk.search.consistency import ProofError
from tests.studies.toys import aiming_at, integrator, noise

ASKED = {"ambiguity": dr.MMDBall(0.01), "max_risk": 0.05}
DESIGN = """
from tests.studies.toys import *
controllers = {"a": aiming_at(0)}
uncertainty = noise()
x0 = [0]
steps = 2
other = dr.Model.discrete(lambda v: {"x": v.u + v.w + 2}, states=["x"], inputs=["u"], parameters={"w": 0.0})
"""


def certify(tmp_path, more, *options):
    file = tmp_path / "design.py"
    file.write_text(DESIGN + more)
    return main(["certify", str(file), "--radius", "0.01", "--max-risk", "0.05", *options])


@pytest.mark.parametrize(
    ("target", "radius", "episodes", "outcome"),
    [(0, 0.01, 50, "undecided"), (1, 0.01, 50, "fails"), (0, 0.1, 50, "fails"), (0, 0.01, None, "holds")],
)
def test_only_a_lack_of_episodes_is_undecided(target, radius, episodes, outcome):
    asked = ASKED | {"ambiguity": dr.MMDBall(radius)}
    audit = dr.audit(aiming_at(target), noise(), x0=[0], steps=2, episodes=episodes, **asked)
    assert audit.outcome == audit.to_dict()["outcome"] == outcome
    assert audit.holds == (outcome == "holds")
    assert audit.verdict.startswith("Undecided") == (outcome == "undecided")


def test_the_verdict_names_a_start_that_always_violates_and_where_the_set_sits():
    policy = dr.from_policy(lambda x: np.where(x > 0.97, 0.6, -0.5 * x), integrator(), batched=True)
    audit = dr.audit(
        policy, noise(0.01), x0=dr.Box(-5, 1), steps=1, ambiguity=dr.KLBall(0.001), max_risk=0.05
    )
    assert audit.holds
    assert "100% of 30 fresh episodes violate 'top' at step 1" in audit.verdict
    assert "sits on each margin" in audit.verdict


def test_an_audit_of_states_follows_the_reach():
    model = dr.Model.discrete(
        lambda v: {"x": v.q + v.w, "q": v.u}, states=["x", "q"], inputs=["u"], parameters={"w": 0.0}
    )
    problem = dr.ControlProblem(model, 3, constraints={"top": lambda v: v.x <= 1})
    arguments = {"x0": [[0, 0], [0, 2]], "scope": "first_step", **ASKED}
    rash = dr.audit(dr.from_policy(lambda x: 1.0, problem), noise(), **arguments)
    assert not rash.holds and rash.places[0]["step"] == 2 and rash.places[0]["risk"] > 0.5
    wary = dr.audit(dr.from_policy(lambda x: 0.0, problem), noise(), **arguments)
    assert wary.holds and "From 1 of the states" in wary.verdict
    late = dr.audit(dr.from_policy(lambda x: 0.0, problem), noise(), **arguments | {"x0": [0, 2]})
    assert late.certificate.caveats[0] in late.verdict


def test_undecided_has_its_own_exit_code(tmp_path, capfd):
    assert certify(tmp_path, "confidence = 0.99", "--episodes", "50", "--json") == 4
    record = json.loads(capfd.readouterr().out)
    assert record["outcome"] == "undecided" and record["holds"] is False
    assert record["audits"][0]["settings"]["confidence"] == 0.99


@pytest.mark.parametrize(
    ("more", "options", "advice"),
    [
        ("true_plant = other", ["--states", "3"], "Leave out --states"),
        ("measure = {'x': 0.1}", ["--states", "3"], "Leave out --states"),
        ("plant = other", [], "true_plant = plant"),
        ("def plant(x, u): return x", [], "true_plant = plant"),
        ("problem = integrator('other')", [], "true_problem = problem"),
        ("true_uncertainty = noise(1)", [], "called uncertainty"),
    ],
)
def test_no_part_of_a_design_is_ignored(tmp_path, capsys, more, options, advice):
    assert certify(tmp_path, more, *options) == 2
    assert advice in capsys.readouterr().err


def test_a_design_may_name_its_own_parts_or_the_true_ones(tmp_path):
    assert certify(tmp_path, "problem = integrator(horizon=9)\nplant = controllers['a'].problem.model") == 0
    assert certify(tmp_path, "plant = other\ntrue_plant = plant") == 1
    assert certify(tmp_path, "true_problem = integrator(constraints={'low': lambda v: v.x <= 0})") == 1


def test_a_failed_proof_is_no_bad_input(tmp_path, monkeypatch):
    def fail(*arguments, **options):
        raise ProofError("the bound is under an attained value")

    monkeypatch.setattr(dr, "audit", fail)
    assert certify(tmp_path, "") == 5
