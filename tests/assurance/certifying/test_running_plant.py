"""What a certificate says of the plant that runs: reach, the clock, forecasts, and the time between instants."""

import casadi as ca
import numpy as np
import pytest
from scipy import stats

import drmpc as dr
from tests.assurance.plants import MODEL, NOISE, SPREAD, certified, problem

EXACT = dr.KLBall(0.0)
DELAYED = problem(6).replace(
    model=dr.Model.discrete(
        lambda v: {"x": v.x + v.queue[1] + v.w, "queue": ca.vertcat(v.u, v.queue[0])},
        states={"x": 1, "queue": 2},
        inputs=["u"],
        parameters={"w": 0.0},
    )
)
HOURS = 0.02 + 0.08 * np.sin(np.pi * np.arange(12) / 12) ** 2
DAYS = HOURS * np.random.default_rng(0).normal(size=(4000, 12))


def risk_at_reach(plan):
    return stats.norm.sf(1, plan.x.sum() + plan.u[0], SPREAD * np.sqrt(3))


@pytest.mark.parametrize("policy", ["shared", "feedback", "recourse"])
def test_the_first_step_is_the_first_that_the_input_can_move(policy):
    mpc = dr.ScenarioMPC(DELAYED, NOISE, scenarios=2, policy=policy)
    plan = certified(mpc, ambiguity=EXACT, scope="first_step").plan([0.0, 0.0, 0.0])
    certificate = plan.certificate
    assert (plan.verdict, certificate.worst[1]) == ("met", 3)
    assert certificate.steps["wall"].tolist() == [1, 2, 3]
    assert 0.02 < risk_at_reach(plan) <= certificate.first_step["wall"] <= 0.05
    assert not plan.backoff["wall"][:2].any()
    assert np.ptp(plan.backoff["wall"][2:]) == 0
    assert "Any violation at steps 1 to 3" in str(certificate)


def test_an_untightened_plan_shows_its_risk_at_the_reach_in_either_scope():
    for scope in ("plan", "first_step"):
        plan = certified(dr.ScenarioMPC(DELAYED), ambiguity=EXACT, scope=scope, tighten=False).plan([0, 0, 0])
        assert plan.certificate.first_step["wall"] == pytest.approx(0.5, abs=0.03)
        assert plan.verdict == "exceeded"


def test_a_policy_finds_the_back_off_of_the_reach_in_first_place():
    calls = []

    def deadbeat(x, backoff):
        calls.append(x)
        return 1 - backoff["wall"][0] - x.sum()

    policy = dr.from_policy(deadbeat, DELAYED, scope="first_step")
    plan = certified(policy, ambiguity=EXACT).plan([0.0, 0.0, 0.0])
    assert plan.verdict == "met"
    assert 0.02 < risk_at_reach(plan) <= 0.05
    assert len(calls) < 50


@pytest.mark.parametrize(
    ("scope", "kind", "words"),
    [("plan", "exceeded", "No input can move"), ("first_step", "met", "Not judged")],
)
def test_a_step_beyond_control_is_named_and_gets_no_back_off(scope, kind, words):
    plan = certified(dr.ScenarioMPC(DELAYED), ambiguity=EXACT, scope=scope).plan([0.95, -1.0, 0.0])
    assert plan.verdict == kind
    assert words in plan.verdict.reason
    assert "'wall' at step 1" in plan.verdict.reason
    assert plan.certificate.risk["wall"][0] == pytest.approx(stats.norm.sf(0.5), abs=0.03)
    assert plan.certificate.delta == pytest.approx(0.9 * 0.05)


def test_an_applied_input_loses_the_certificate_and_gets_its_own():
    safe = certified(ambiguity=EXACT)
    plan = safe.plan([0.0])
    assert plan.applied(plan.u).certificate is plan.certificate
    other = plan.applied([1.1])
    assert (other.certificate, other.verdict) == (None, None)
    assert safe.certify(other).first_step["wall"] == pytest.approx(stats.norm.cdf(1), abs=0.02)


def test_the_applied_input_of_a_policy_is_certified_too():
    safe = certified(dr.from_policy(lambda x: -x, problem(), batched=True), ambiguity=EXACT, tighten=False)
    risks = safe.certify(safe.plan([0.0]).applied([1.1])).risk["wall"]
    assert risks[0] == pytest.approx(stats.norm.cdf(1), abs=0.02)
    assert risks[1] < 0.001


def at_step(safe, step):
    return safe.plan([0.0], previous=dr.Plan.create(safe.problem, [0.0], np.zeros(3), step=step - 1))


@pytest.mark.parametrize(("step", "period", "column"), [(6, None, 6), (11, None, 11), (30, 12, 6), (6, 1, 0)])
def test_recorded_trajectories_follow_the_clock(step, period, column):
    plan = at_step(
        certified(uncertainty=dr.Uncertainty(per_step={"w": DAYS}, period=period), ambiguity=EXACT), step
    )
    true = stats.norm.sf((1 - plan.u[0]) / HOURS[column])
    assert 0.01 < true <= plan.certificate.first_step["wall"]
    assert len(plan.certificate.steps["wall"]) == min(3, 12 - column)
    assert ("end after 1 steps" in " ".join(plan.certificate.notes)) == (column == 11)


def test_a_shift_of_trajectories_follows_the_clock_too():
    wider = dr.shift(dr.Uncertainty(per_step={"w": DAYS}, period=12), spread=2.0)
    plan = at_step(certified(uncertainty=wider, ambiguity=EXACT), 18)
    assert 0.01 < stats.norm.sf((1 - plan.u[0]) / (2 * HOURS[6])) <= 0.05


def test_a_plan_past_the_end_of_the_record_is_refused_unless_its_columns_are_alike():
    with pytest.raises(ValueError, match=r"0 steps left.*period="):
        at_step(certified(uncertainty=dr.Uncertainty(per_step={"w": DAYS})), 12)
    windows = dr.Uncertainty(per_step={"w": SPREAD * DAYS[:, :3] / HOURS[:3]})
    plan = at_step(certified(uncertainty=windows, ambiguity=EXACT), 100)
    assert (plan.verdict, len(plan.certificate.steps["wall"])) == ("met", 3)


@pytest.mark.parametrize("period", [0, 13, 1.5])
def test_a_period_must_fit_the_trajectories(period):
    with pytest.raises((ValueError, TypeError), match="period"):
        dr.Uncertainty(per_step={"w": DAYS}, period=period)


def test_a_forecast_on_a_drawn_name_is_refused_at_every_door():
    mpc = dr.ScenarioMPC(problem())
    for door in (
        lambda: certified(dr.ScenarioMPC(problem().replace(profiles={"w": np.full(9, 0.5)}))),
        lambda: certified(mpc).plan([0.0], parameters={"w": 0.5}),
        lambda: certified(mpc, tighten=False).plan([0.0], parameters={"w": [0, 0, 0.5]}),
        lambda: certified(mpc).certify(mpc.plan([0.0], parameters={"w": 0.5})),
    ):
        with pytest.raises(ValueError, match="a forecast and its error"):
            door()


@pytest.mark.parametrize(("forecast", "is_refused"), [(0.05, False), (0.9, True)])
def test_draws_replace_another_tools_forecast_only_if_it_lies_among_them(forecast, is_refused):
    imported = problem().with_imported_profiles({"w": np.array([[forecast]])})
    safe = certified(dr.ScenarioMPC(imported), tighten=False)
    if is_refused:
        with pytest.raises(ValueError, match="outside all of its draws"):
            safe.plan([0.0])
    else:
        assert safe.plan([0.0]).certificate.empirical["wall"][0] == pytest.approx(
            stats.norm.sf(0.5), abs=0.03
        )


def thrown(speed):
    """A mass under a constant pull. It is back at 0 after one step, and peaks at speed / 4 halfway."""
    model = dr.Model.continuous(
        lambda v: {"x": v.speed, "speed": v.u + v.w},
        states=["x", "speed"],
        inputs=["u"],
        parameters={"w": 0.0},
        dt=1.0,
    )
    plant = dr.ControlProblem(model, 1, constraints={"wall": lambda v: v.x <= 1})
    policy = dr.from_policy(lambda x: -2 * speed, plant)
    return certified(policy, ambiguity=EXACT, tighten=False).plan([0.0, speed])


def test_the_risk_between_instants_is_shown_when_it_is_too_high():
    plan = thrown(4.0)
    instants = np.arange(1, 11)[:, None] / 11
    least_gust = ((1 - 4 * instants + 4 * instants**2) * 2 / instants**2).min()
    assert plan.certificate.between["wall"][0] == pytest.approx(stats.norm.sf(least_gust / SPREAD), abs=0.02)
    assert plan.verdict == "met"
    for text in (str(plan.verdict), str(plan.certificate), *plan.certificate.to_dict()["notes"][:1]):
        assert "between the sampling instants" in text


def test_a_safe_path_between_instants_and_a_discrete_plant_say_nothing_of_it():
    assert str(thrown(2.0).verdict) == "met"
    assert MODEL.method == "discrete"
    assert certified().plan([0.0]).certificate.between == {}


def test_a_slight_daily_cycle_is_not_taken_for_alike_columns():
    days = np.random.default_rng(0).normal(size=(730, 24))
    assert dr.Uncertainty(per_step={"w": days}).is_stationary
    assert not dr.Uncertainty(per_step={"w": days * np.where(np.arange(24) >= 18, 1.15, 1)}).is_stationary


def test_recorded_columns_are_used_to_their_end_even_if_they_look_alike():
    windows = SPREAD * DAYS[:, :3] / HOURS[:3]
    plan = at_step(certified(uncertainty=dr.Uncertainty(per_step={"w": windows}), tighten=False), 2)
    np.testing.assert_allclose(np.sort(plan.certificate.entries.values[0]), np.sort(windows[:, 2]), atol=1e-9)


def test_what_would_meet_only_some_of_the_clock_is_refused():
    mpc = dr.ScenarioMPC(problem())
    ask = {"x0": [0.0], "ambiguity": EXACT, "max_risk": 0.05}
    with pytest.raises(ValueError, match="Run at most 4 steps"):
        dr.audit(mpc, dr.Uncertainty(per_step={"w": DAYS}, period=4), steps=8, **ask)
    with pytest.raises(ValueError, match="change with the clock"):
        dr.audit(mpc, dr.Uncertainty(per_step={"w": DAYS}), **ask)


def test_the_words_say_what_a_draw_of_a_record_is():
    both = dr.Uncertainty(per_step={"w": DAYS}, initial_state={"x": DAYS[::-1, 0]})
    covers = (
        certified(uncertainty=both, ambiguity=dr.TotalVariationBall(0.02), tighten=False)
        .plan([0.0])
        .certificate.covers
    )
    assert "For w it is a whole run" in covers
    assert "For w, x a drift is its length" in covers


def test_a_row_on_state_and_input_meets_the_steps_draw_between_instants():
    model = dr.Model.continuous(
        lambda v: {"x": v.u + v.w}, states=["x"], inputs=["u"], parameters={"w": 0.0}, dt=1.0
    )
    plant = dr.ControlProblem(
        model, 3, stage_cost=lambda v: v.u**2, constraints={"load": lambda v: v.x + v.u <= 50}
    )
    plan = certified(dr.ScenarioMPC(plant), ambiguity=dr.TotalVariationBall(0.02), tighten=False).plan([0.0])
    np.testing.assert_allclose(plan.certificate.between["load"], 1 - 0.98 ** np.arange(1, 4), atol=1e-3)
