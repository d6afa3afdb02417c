"""Backtests, against plain loops over the log's own columns."""

import do_mpc
import joblib
import numpy as np
import pandas as pd
import pytest

import drmpc as dr
from drmpc.fitting.backtesting.change import coverage_sentence
from tests.fitting.plants import certified, hourly, noise, remembered, tank

ROWS = 3000
FORECAST = np.random.default_rng(1).uniform(0.5, 1.5, ROWS + 400)
DAILY = 0.5 + 0.3 * np.sin(2 * np.pi * np.arange(ROWS + 400) / 24)
LOG = hourly({"rain": DAILY + remembered(0.1 * FORECAST * noise(ROWS + 400), 0.7), "forecast": FORECAST})
OWN = tank()
FIT = dr.fit_disturbances(OWN, LOG[:ROWS], ["rain"], memory=1, cycles=["1D"], spread=["forecast"])
LATER = LOG[ROWS:].copy()
LATER.iloc[100:107, 0] = np.nan
LATER.iloc[250, 1] = np.nan
# Each step needs its own row, and the rain of the one before.
KEPT = (LATER.notna().all(axis=1) & LATER["rain"].shift().notna()).to_numpy()
POLICY = dr.from_policy(lambda x: 0.9 * x[0] - 0.2, OWN)


class Spy:
    """Keeps what it is told."""

    def __init__(self, problem):
        self.problem = problem
        self.plans = []

    def plan(self, x, *, previous=None, parameters=None):
        inputs = np.full((self.problem.horizon, 1), 0.5)
        self.plans.append(dr.Plan.create(self.problem, x, inputs, previous=previous, parameters=parameters))
        return self.plans[-1]

    def told(self, name):
        return np.array(
            [plan.parameters[:, self.problem.model.parameters[name].start] for plan in self.plans]
        )


def short(log=LATER, start=90, stop=120):
    return log[start:stop]


def test_the_plant_meets_the_logged_disturbance_at_every_step_but_those_of_a_gap():
    run = FIT.backtest(POLICY, LATER, x0=[0.5])["controller"]
    levels = LATER["rain"].to_numpy()[KEPT] + 0.2  # The policy cancels the rest.
    assert (run.step_times == LATER.index[KEPT]).all()
    assert run.states[0, :, 0] == pytest.approx([0.5, *levels])
    assert run.violation_rate().value == np.mean(levels > 1) > 0
    assert run.stage_costs[0] == pytest.approx(
        (run.states[0, :-1, 0] - 2) ** 2 + 0.01 * run.inputs[0, :, 0] ** 2
    )
    assert run.to_frame()["time"].tolist() == LATER.index[KEPT].tolist()


def test_a_limit_on_the_disturbance_itself_is_judged_before_a_gap_by_its_own_value():
    problem = tank(constraints={"storm": lambda v: v.rain <= 0.7})
    fit = dr.fit_disturbances(problem, LOG[:ROWS], ["rain"], memory=1, cycles=["1D"], spread=["forecast"])
    run = fit.backtest(dr.from_policy(lambda x: 0.5, problem), LATER, x0=[0.5])["controller"]
    assert run.margins[0, :, run.rows.index("storm")] == pytest.approx(LATER["rain"].to_numpy()[KEPT] - 0.7)


def test_no_input_depends_on_a_later_disturbance():
    controllers = {"fitted": dr.ScenarioMPC(FIT.problem), "own": dr.ScenarioMPC(OWN), "safe": certified(FIT)}
    changed = short().copy()
    changed.iloc[22:, 0] += 1
    before, after = (FIT.backtest(controllers, log, x0=[0.5]) for log in (short(), changed))
    step = before["own"].step_times.get_loc(changed.index[22])
    for name in controllers:
        assert np.array_equal(before[name].inputs[0, : step + 1], after[name].inputs[0, : step + 1])
        assert before[name].inputs[0, step + 1] != after[name].inputs[0, step + 1]
    assert (before["safe"].certified_risk("level_upper") <= 0.05).all()


def test_controllers_are_told_forecasts_only_as_far_as_they_were_known():
    log = short(stop=100).assign(next=np.arange(10.0), after=np.arange(10.0) + 0.5)
    values = log["forecast"].to_numpy()
    steps = np.arange(1, 10)[:, None]
    for ahead, lead in ((None, 3), ({"forecast": 1}, 1), ({"forecast": 0}, 0)):
        spy = Spy(OWN)
        FIT.backtest(spy, log, x0=[0.5], ahead=ahead)
        assert np.array_equal(spy.told("forecast"), values[np.minimum(steps + np.minimum(range(4), lead), 9)])
        assert not spy.told("rain").any()
    spy = Spy(FIT.problem)
    FIT.backtest(spy, log, x0=[0.5], ahead={"forecast": ["next", "after"]})
    assert np.array_equal(spy.told("forecast"), log[["forecast", "next", "after", "after"]][1:])


def test_a_logged_parameter_that_the_fit_was_not_to_know_is_told_for_the_present_only():
    log = hourly({"rain": noise(620), "forecast": noise(620, 1)})
    fit = dr.fit_disturbances(OWN, log[:600], ["rain"], known=[], memory=0, cycles=[], spread=[])
    spy = Spy(OWN)
    fit.backtest(spy, log[600:], x0=[0.5])
    assert np.array_equal(spy.told("forecast"), np.tile(log[["forecast"]][600:], 4))


def test_profiles_and_policies_keep_the_time_of_the_log_over_a_gap():
    problem = tank(profiles={"forecast": lambda t: t}, stage_cost=lambda v: v.forecast)
    log = hourly({"rain": remembered(noise(630), 0.8)})
    fit = dr.fit_disturbances(problem, log[:600], ["rain"], memory=1, cycles=[], spread=[])
    log.iloc[610:614] = np.nan
    for later, hours in ((log[600:], np.r_[1:10, 15:30]), (log, np.r_[0:10, 15:30])):
        spy = Spy(problem)
        study = fit.backtest({"spy": spy, "clock": dr.from_policy(lambda x, t: t, problem)}, later, x0=[0])
        assert np.array_equal(spy.told("forecast")[:, 0], hours)
        assert np.array_equal(study["spy"].stage_costs[0], hours)
        assert np.array_equal(study["clock"].inputs[0, :, 0], hours)


@pytest.mark.parametrize("has_times", [True, False])
def test_rows_that_the_fit_has_had_are_left_out_or_refused(has_times):
    log = hourly({"rain": remembered(noise(900), 0.8).round(2)})
    part = (lambda rows: log[rows]) if has_times else (lambda rows: {"rain": log["rain"].to_numpy()[rows]})
    fit = dr.fit_disturbances(OWN, part(slice(100, 700)), ["rain"], memory=1, cycles=[], spread=[])
    for rows, kept in ((slice(650, 900), np.r_[700:900]), (slice(0, 900), np.r_[1:100, 700:900])):
        run = fit.backtest(POLICY, part(rows), x0=[0])["controller"]
        assert run.states[0, 1:, 0] == pytest.approx(log["rain"].to_numpy()[kept] + 0.2)
    assert fit.backtest(POLICY, part(slice(700, 900)), x0=[0])["controller"].steps == 199
    with pytest.raises(ValueError, match="has had every row"):
        fit.backtest(POLICY, part(slice(200, 260)), x0=[0])


def test_rounded_innovations_are_not_mistaken_for_the_controllers_own_but_its_own_are_found():
    rain = noise(2060).round(3)
    fit = dr.fit_disturbances(OWN, {"rain": rain[:2000]}, ["rain"], memory=0, cycles=[], spread=[])
    later = {"rain": rain[2000:]}
    peeked = dr.Uncertainty(per_step=fit.stretches(later)[0].innovations)
    controllers = {"fair": certified(fit), "peeks": dr.ScenarioMPC(fit.problem, peeked, scenarios=5)}
    study = fit.backtest(controllers, later, x0=[0])
    assert study["fair"].held_out.all()
    assert not study["peeks"].held_out.any()


def logged_run(count, delay=0):
    """A tank under random commands, and its rain."""
    rain = remembered(0.1 * noise(count), 0.7)
    pump = np.random.default_rng(1).integers(0, 2, count).astype(float)
    acting = np.r_[np.zeros(delay), pump][:count]
    level = np.r_[0, remembered(rain - acting, 0.9)[:-1]]
    return hourly({"level": level, "pump": pump}), rain


def test_recovered_disturbances_with_dead_time_and_an_integer_input():
    options = {"delay": {"pump": 2}, "integer": ["pump"]}
    problem = tank(horizon=4, model_options=options, input_bounds={"pump": (-1, 1)}, past_inputs=[[1], [-1]])
    log, rain = logged_run(1240, delay=2)
    fit = dr.fit_disturbances(problem, log[:1200], ["rain"], memory=1, cycles=[], spread=[])
    log.iloc[1220] = np.nan
    controllers = {"own": dr.ScenarioMPC(problem), "safe": certified(fit, samples=300)}
    study = fit.backtest(controllers, log[1200:], x0=[0.5])
    for name, run in study.items():
        rows = log.index.get_indexer(run.step_times)
        assert 30 <= len(rows) < 39
        assert set(run.inputs.ravel()) <= {-1, 0, 1}
        acting = np.r_[1, -1, run.inputs[0, :-2, 0]]
        levels = run.states[0, :, 0]
        assert levels[1:] == pytest.approx(0.9 * levels[:-1] + rain[rows] - acting)
        plans = study.replay(name).plans
        assert [plan.in_transit[0] for plan in plans] == acting.tolist()
    # The first plan after the gap speaks for the steps that no input moves any more.
    resumed = int(np.diff(rows).argmax()) + 1
    plan = plans[resumed] if plans[resumed].solved else plans[resumed].recovery
    figures = study["safe"].certified_risk("level_upper")[0, resumed : resumed + 3]
    assert np.array_equal(figures, plan.certificate.risk["level_upper"][:3])


def test_with_measure_the_logged_inputs_give_the_logged_readings():
    log, _ = logged_run(1500)
    log["level"] += 0.05 * noise(1500, 2)
    fit = dr.fit_disturbances(OWN, log[:1200], measure=["level"], cycles=[], spread=[])
    pumps = log["pump"].to_numpy()[1200:]
    first = fit.stretches(log)[0]
    x0 = first.own[first.times.get_loc(log.index[1200])]
    run = fit.backtest(dr.from_policy(lambda x, t: pumps[round(t)], OWN), log, x0=x0)["controller"]
    assert run.states[0, :, 0] == pytest.approx(log["level"].to_numpy()[1200:])


def test_a_certified_risk_is_withheld_where_the_forecast_was_not_known_up_to_the_reach():
    problem = tank(constraints={"moving": lambda v: v.level <= v.forecast})
    fit = dr.fit_disturbances(problem, LOG[:ROWS], ["rain"], memory=1, cycles=["1D"], spread=["forecast"])
    safe = certified(fit, samples=300)
    for lead, withheld in ((0, ["moving"]), (1, [])):
        run = fit.backtest(safe, short(stop=95), x0=[0], ahead={"forecast": lead})["controller"]
        assert list(run.withheld) == withheld


def test_a_certificate_that_takes_a_remembered_disturbance_for_independent_is_withheld():
    shuffled = dr.Uncertainty(per_step={"rain": np.random.default_rng(0).permutation(LOG["rain"][:500])})
    naive = dr.CertifiedMPC(dr.ScenarioMPC(OWN), shuffled, ambiguity=dr.KLBall(0.0), max_risk=0.05)
    run = FIT.backtest(naive, short(stop=94), x0=[0])["controller"]
    assert np.isnan(run.certified_risk("level_upper")).all()
    assert "memory" in run.withheld["level_upper"]
    with pytest.raises(ValueError, match="a backtest is one run"):
        run.certify(dr.KLBall(0.0), max_risk=0.05)


def test_a_do_mpc_baseline_gives_the_inputs_of_its_own_loop_with_the_logged_forecasts():
    model = do_mpc.model.Model("discrete")
    level = model.set_variable("_x", "level")
    pump = model.set_variable("_u", "pump")
    rain = model.set_variable("_tvp", "rain")
    forecast = model.set_variable("_tvp", "forecast")
    model.set_rhs("level", 0.9 * level + rain - pump)
    model.setup()
    mpc = do_mpc.controller.MPC(model)
    mpc.set_param(n_horizon=3, t_step=1.0)
    mpc.settings.supress_ipopt_output()
    mpc.set_objective(lterm=(level - forecast) ** 2, mterm=0 * level)
    mpc.set_rterm(pump=0.1)
    template = mpc.get_tvp_template()
    mpc.set_tvp_fun(lambda _: template)
    mpc.setup()
    log = short(start=96, stop=112)
    run = FIT.backtest(dr.from_do_mpc(mpc), log, x0=[0.5])["controller"]

    mpc.set_initial_guess()
    for step, row in enumerate(log.index.get_indexer(run.step_times)):
        for ahead in range(4):
            template["_tvp", ahead, "forecast"] = log["forecast"].iloc[min(row + ahead, len(log) - 1)]
        assert run.inputs[0, step] == pytest.approx(mpc.make_step(run.states[0, step, :1]).ravel(), abs=1e-6)


def test_an_adaptive_baseline_keeps_its_account_over_a_gap():
    run = FIT.backtest(dr.AdaptiveMPC(dr.ScenarioMPC(OWN)), short(), x0=[0.5])["controller"]
    assert run.account("level_upper").totals.steps == run.steps - 2  # Neither stretch's last step is judged.


def test_a_backtest_is_stored_resumed_and_sent_to_workers(tmp_path):
    log = LATER[:260].tz_localize("Etc/GMT-1").tz_convert("Europe/Berlin")
    fit = dr.fit_disturbances(
        OWN, LOG[:ROWS].tz_localize("Etc/GMT-1"), ["rain"], memory=1, spread=["forecast"]
    )
    controllers = {"mpc": dr.ScenarioMPC(fit.problem), "policy": POLICY}
    study = fit.backtest(controllers, log, x0=[0.5], out=tmp_path, max_risk=0.05)
    loaded = dr.load(tmp_path)
    assert str(loaded) == str(study)
    assert list(loaded["mpc"].step_times) == list(log.index[KEPT[:260]])
    assert np.array_equal(
        fit.backtest(controllers, log, x0=[0.5], out=tmp_path)["mpc"].times, study["mpc"].times
    )
    assert np.array_equal(study.replay("mpc").states, study["mpc"].states[0])
    with pytest.raises(FileExistsError, match="forecasts or log"):
        fit.backtest(controllers, log, x0=[0.5], out=tmp_path, ahead={"forecast": 1})
    other = controllers | {"mpc": dr.ScenarioMPC(fit.problem, fit.uncertainty, scenarios=3)}
    with pytest.raises(FileExistsError):
        fit.backtest(other, log, x0=[0.5], out=tmp_path)
    with joblib.parallel_config(backend="threading"):
        assert np.array_equal(
            fit.backtest(controllers, log, x0=[0.5], workers=2)["mpc"].states, study["mpc"].states
        )


def change_of(rain, **controllers):
    plain = {"memory": 0, "cycles": [], "spread": []}
    fit = dr.fit_disturbances(OWN, {"rain": noise(6000, 5)}, ["rain"], **plain)
    innovations = fit.stretches({"rain": rain})[0].innovations
    coverage = {
        name: coverage_sentence(certified(fit, ambiguity=one), innovations)
        for name, one in controllers.items()
    }
    return " ".join(fit.backtest(POLICY, {"rain": rain}, x0=[0]).settings["backtest"]["change"]), coverage


def test_the_change_of_the_later_period_is_told_in_words():
    sets = {"narrow": dr.KLBall(0.001), "wide": dr.ShiftSet(mean=0.5, spread=1.6, outliers=0.01)}
    words, coverage = change_of(noise(2000, 6), **sets)
    assert "within chance" in words
    assert "still white" in words
    assert not any("does not cover" in sentence for sentence in coverage.values())

    words, coverage = change_of(0.3 + 1.4 * 0.8 * remembered(noise(2000, 6), 0.6), **sets)
    assert "more than chance" in words
    assert "no longer white" in words
    assert "does not cover" in coverage["narrow"]
    assert "Its set covers" in coverage["wide"]


def test_bad_input_names_its_cause():
    class Deaf:
        problem = FIT.problem

        def plan(self, x, previous=None):
            return dr.ScenarioMPC(self.problem).plan(x, previous=previous)

    with pytest.raises(TypeError, match="takes no parameters="):
        FIT.backtest(Deaf(), short(), x0=[0.5])
    options = {"memory": 1, "cycles": ["1D"], "spread": ["forecast"]}
    same, other = (dr.fit_disturbances(OWN, LOG[start:ROWS], ["rain"], **options) for start in (0, 500))
    assert (
        FIT.backtest(dr.from_policy(lambda x: 0.5, same.problem), short(stop=93), x0=[0.5])[
            "controller"
        ].steps
        == 2
    )
    with pytest.raises(ValueError, match="another fit"):
        FIT.backtest(dr.from_policy(lambda x: 0.5, other.problem), short(), x0=[0.5])
    with pytest.raises(ValueError, match="no added states"):
        FIT.backtest(POLICY, short(), x0=FIT.at_rest([0.5]))
    with pytest.raises(ValueError, match="no column for forecast"):
        FIT.backtest(POLICY, short()[["rain"]], x0=[0.5])
    with pytest.raises(ValueError, match="logged parameters"):
        FIT.backtest(POLICY, short(), x0=[0.5], ahead={"rain": 1})
    with pytest.raises(ValueError, match="no step to replay"):
        FIT.backtest(POLICY, short().mask(pd.Series(np.arange(30) % 2 == 1, short().index), axis=0), x0=[0.5])
