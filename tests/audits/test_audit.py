import json

import numpy as np
import pandas as pd
import pytest
from scipy import stats

import drmpc as dr
from drmpc.audits.operating_range import spread_over
from tests.studies.toys import Wrapper

MODEL = dr.Model.discrete(lambda v: {"x": v.x + v.u + v.w}, states=["x"], inputs=["u"], parameters={"w": 0.0})
NOISE = dr.Uncertainty(per_step={"w": stats.norm(0, 0.1)})
ASKED = {"ambiguity": dr.KLBall(0.001), "max_risk": 0.1}


def problem(top=1.0, **options):
    constraints = {"top": dr.Constraint(lambda v: v.x, upper=top, **options)}
    cost = lambda v: (v.x - 2) ** 2  # noqa: E731
    return dr.ControlProblem(MODEL, 2, stage_cost=cost, constraints=constraints, input_bounds={"u": (-1, 1)})


def test_states_find_the_weakest_and_the_unsolvable():
    idle = dr.from_policy(lambda x: 0 * x, problem(), batched=True)
    audit = dr.audit(idle, NOISE, x0=dr.Box(0, 0.9), states=12, **ASKED)
    weakest = audit.places[0]
    assert (weakest["x0"], weakest["step"], audit.holds, len(audit.to_frame())) == ({"x": 0.9}, 2, False, 12)
    assert 0 < weakest["risk"] - stats.norm.sf(0.1, scale=0.1 * np.sqrt(2)) < 0.06
    assert "from x = 0.9: the plan risk" in audit.verdict

    audit = dr.audit(dr.ScenarioMPC(problem()), NOISE, x0=[[-3.0], [5.0]], **ASKED)
    assert (audit.certificate.holds, audit.holds, audit.failed_solves) == (True, False, 1)
    assert audit.places[0]["x0"] == {"x": 5.0}
    assert "infeasible" in str(audit)


def test_proposed_back_offs_mend_the_design_at_their_stated_cost(tmp_path):
    audit = dr.audit(dr.ScenarioMPC(problem()), NOISE, x0=dr.Box(0.2, 0.8), steps=3, **ASKED)
    proposal = audit.proposal
    assert (audit.holds, audit.certificate.scope, proposal.verdict) == (False, "closed_loop", "met")
    assert proposal.study.settings["seed"] != audit.study.settings["seed"]
    # The state is the limit less the back-off plus the noise, so both risk and cost have closed forms.
    distance = proposal.backoff["top"]
    assert 0.001 < stats.norm.sf(distance / 0.1) < 0.1
    assert proposal.cost.lower - 0.01 < 2 * ((1 + distance) ** 2 - 1) < proposal.cost.upper + 0.01
    assert f"x <= {1 - distance:.10g}" in proposal.code
    assert (
        json.loads(audit.save(tmp_path / "a.json").read_text())["audits"][0]["proposal"]["verdict"] == "met"
    )
    assert "Proposed back-offs" in audit.report(tmp_path / "a.html").read_text()


def test_a_safe_design_holds_and_needs_no_proposal():
    audit = dr.audit(dr.from_policy(lambda x: -x, problem()), NOISE, x0=[0.0], steps=3, **ASKED)
    assert (audit.holds, audit.proposal) == (True, None)


def test_where_every_risk_is_the_floor_the_least_room_decides():
    idle = dr.from_policy(lambda x: 0 * x, problem().replace(state_bounds={"x": (-9, None)}), batched=True)
    audit = dr.audit(idle, NOISE, x0=[[-4.0], [-7.5], [-1.0]], **ASKED)
    assert [(place["x0"]["x"], place["constraint"], place["step"]) for place in audit.places[:2]] == [
        (-7.5, "x_lower", 2),
        (-1.0, "top", 2),
    ]
    assert "standard deviations from the limit" in audit.verdict


def narrow():
    return problem().replace(state_bounds={"x": (0.95, None)})


@pytest.mark.parametrize(
    ("build", "expected"), [(lambda: problem(soft=1e-3), "no effect"), (narrow, "infeasible")]
)
def test_what_back_offs_cannot_mend_gets_a_verdict_and_no_code(build, expected):
    audit = dr.audit(dr.ScenarioMPC(build()), NOISE, x0=[0.97], steps=2, episodes=100, **ASKED)
    assert (audit.proposal.verdict, audit.proposal.code) == (expected, "")


def test_too_few_episodes_are_said_to_be_so():
    audit = dr.audit(dr.ScenarioMPC(problem()), NOISE, x0=[0.5], steps=2, episodes=10, **ASKED)
    assert audit.proposal is None
    assert "No back-offs are proposed" in str(audit)


@pytest.mark.parametrize("wrap", [lambda mpc: mpc, Wrapper], ids=["bare", "wrapper"])
@pytest.mark.parametrize("decimals", [15, 3], ids=["exact", "rounded"])
def test_recorded_rows_serve_one_purpose_each(wrap, decimals):
    data = np.random.default_rng(0).normal(0, 0.1, 403).round(decimals)
    recorded = dr.Uncertainty(constant={"w": data})
    controller = dr.ScenarioMPC(problem(), recorded, scenarios=3)
    audit = dr.audit(wrap(controller), recorded, x0=[0.5], steps=1, **ASKED)
    runs = audit.study["design"], audit.proposal.study["as it is"]
    met = [run.states[:, 1, 0] - 0.5 - run.inputs[:, 0, 0] for run in runs]
    assert np.sort(np.concatenate([*met, controller.draws().constant[0]])) == pytest.approx(np.sort(data))
    assert audit.certificate.samples == audit.proposal.after.samples == 200

    # The back-offs rest on the audited rows, which leaves only the fresh ones.
    mended = wrap(audit.proposal.controller)
    assert dr.CertifiedMPC(mended, recorded, **ASKED).plan([0.5]).certificate.samples == 200
    later = dr.simulate(mended, recorded, x0=[0.5], steps=1, episodes=403)["controller"]
    assert np.sort(data[later.held_out]) == pytest.approx(np.sort(met[1]))


@pytest.mark.parametrize("wrap", [Wrapper, lambda mpc: dr.from_policy(lambda x: mpc.plan(x).u, mpc.problem)])
def test_a_wrapper_that_plans_with_every_row_is_refused(wrap):
    recorded = dr.Uncertainty(constant={"w": np.random.default_rng(0).normal(0, 0.1, 50)})
    controller = wrap(dr.ScenarioMPC(problem(), recorded, scenarios=50))
    with pytest.raises(ValueError, match="plans with 50 of them"):
        dr.audit(controller, recorded, x0=[0.5], steps=1, **ASKED)


def test_the_states_of_a_box_are_its_corners_and_a_latin_hypercube():
    layout = dr.Model.discrete(lambda v: {"x": v.x}, states={"x": 3}, inputs=["u"]).states
    states = np.array(spread_over(dr.Box([0, 5, 0], [1, 5, 10]), layout, 14, seed=0))
    assert sorted(states[:4].tolist()) == [[0, 5, 0], [0, 5, 10], [1, 5, 0], [1, 5, 10]]
    assert sorted((10 * states[4:, 0]).astype(int)) == sorted(states[4:, 2].astype(int)) == list(range(10))
    assert np.ptp(spread_over(dr.Box([1, 1, 1], [1, 1, 1]), layout, 3, seed=0)) == 0


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"x0": dr.Box(0)}, "bounded box"),
        ({"x0": [1, 2]}, "must have 1 entries"),
        ({"episodes": 5}, "episodes goes with steps"),
        ({"states": 5}, "need a range"),
        ({"steps": 2, "worker": 2}, "Did you mean 'workers'"),
        ({"max_risk": {"tip": 0.1}}, "Did you mean 'top'"),
    ],
)
def test_refusals(options, message):
    with pytest.raises(ValueError, match=message):
        dr.audit(dr.ScenarioMPC(problem()), NOISE, **{"x0": [0.0]} | ASKED | options)


@pytest.mark.parametrize("options", [{}, {"steps": 1, "episodes": 20}])
def test_a_frame_of_starts_is_read_by_name(options):
    idle = dr.from_policy(lambda x: 0 * x, problem(), batched=True)
    starts = pd.DataFrame({"hour": [7, 8], "x": [0.1, 0.2]})
    audit = dr.audit(idle, NOISE, x0=starts, **ASKED, **options)
    assert {place["x0"]["x"] for place in audit.places} == {0.1, 0.2}


@pytest.mark.parametrize(("speed", "is_said"), [(6.0, True), (2.0, False)])
def test_a_limit_that_is_passed_between_the_instants_is_named(speed, is_said):
    """The oscillator is back at 0 at every instant, and swings to speed / 2π in between."""
    model = dr.Model.continuous(
        lambda v: {"x": v.speed, "speed": -4 * np.pi**2 * v.x + v.u + v.w},
        states=["x", "speed"],
        inputs=["u"],
        parameters={"w": 0.0},
        dt=1.0,
    )
    limited = dr.ControlProblem(model, 1, state_bounds={"x": (None, 0.5)})
    idle = dr.from_policy(lambda x: 0 * x[0], limited, batched=True)
    audit = dr.audit(idle, NOISE, x0=[0, speed], steps=2, **ASKED)
    assert audit.holds
    assert ("between the sampling instants, 100% of 100 episodes violate" in audit.verdict) == is_said


def test_among_equal_bounds_the_one_that_is_violated_is_the_weakest():
    log = {"far": [[0.0, 0.3], [0.1, 0.4], [0.2, 0.5]], "near": [[0.5, 0.6], [1.5, 0.7], [2.5, 0.8]]}
    audit = dr.certify_log(
        log, ["far <= 1", "near <= 1"], dr.TotalVariationBall(0.9), max_risk=0.1, rows="runs"
    )
    assert audit.certificate.risk["far <= 1"][0] == audit.certificate.risk["near <= 1"][0] == 1
    assert "weakest on 'near <= 1'" in audit.verdict
