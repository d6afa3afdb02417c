"""A user's own loop gets the state and the clock of the log, or is stopped."""

import numpy as np
import pandas as pd
import pytest

import drmpc as dr
from tests.fitting.plants import hourly, noise, remembered, tank, weather

NOW = 2711


@pytest.fixture(scope="module")
def log():
    log = weather()
    log["pump"] = 0.5 + 0.2 * noise(len(log), 7)
    log["level"] = np.roll(remembered(log.rain - np.roll(log.pump, 1), 0.9), 1)
    return log[1:]


def fitted(log, **options):
    return dr.fit_disturbances(tank(model_options={"delay": {"pump": 1}}), log[:2400], ["rain"], **options)


@pytest.mark.parametrize(("dropped", "measure"), [([], None), (["rain"], None), (["rain"], ["level"])])
def test_the_loop_has_the_states_of_the_log_at_any_hour(log, dropped, measure):
    fit = fitted(log.drop(columns=dropped), measure=measure)
    (stretch,) = fit.stretches(log[2500:].drop(columns=dropped))
    loop = fit.start(dr.ScenarioMPC(fit.problem), log[2500:NOW].drop(columns=dropped))
    for now in range(NOW, NOW + 4):
        measured = {"level": log.level.iloc[now], "rain": log.rain.iloc[now - 1]}
        measured = {name: measured[name] for name in loop.measured}
        plan = loop.plan(
            measured, time=log.index[now], parameters={"forecast": log.forecast.iloc[now : now + 4]}
        )
        loop.applied([log.pump.iloc[now]])
        row = stretch.times.get_loc(log.index[now])
        np.testing.assert_allclose(plan.x, [log.level.iloc[now], *stretch.added[row]], atol=1e-9)
        np.testing.assert_array_equal(plan.parameters[:, -1], now + np.arange(4))
        assert (plan.step, plan.in_transit[0]) == (now - NOW, log.pump.iloc[now - 1])


def test_a_missed_step_a_missing_forecast_and_a_wrong_log_are_refused(log):
    fit = fitted(log)
    mpc = dr.ScenarioMPC(fit.problem)
    loop = fit.start(mpc, log[:NOW])
    measured = {"level": 0.0, "rain": log.rain.iloc[NOW - 1]}
    forecast = {"forecast": 1.0}
    for options, message in [
        ({"parameters": forecast}, "pass time="),
        ({"parameters": forecast, "time": log.index[NOW + 1]}, r"\+1 steps"),
        ({"parameters": forecast, "time": NOW}, "were dates"),
        ({"parameters": forecast, "time": log.index[NOW].tz_localize("UTC")}, "time zone"),
        ({"time": log.index[NOW]}, r"reads \['forecast'\]"),
    ]:
        with pytest.raises(ValueError, match=message):
            loop.plan(measured, **options)
    late = log.index[NOW] + pd.Timedelta("3s")
    with pytest.raises(ValueError, match="the step that has just ended"):
        loop.plan(measured | {"rain": measured["rain"] + 0.1}, time=late, parameters=forecast)
    assert loop.plan(measured, time=str(late), parameters=forecast).step == 0

    for recent, message in [
        (log[NOW : NOW + 1], "too short"),
        (log[:NOW].assign(rain=log.rain.mask(log.index == log.index[NOW - 2])), "gap too near"),
        (log[:NOW:2], "2 times as far apart"),
        (log[:NOW].drop(columns="forecast"), "no column for forecast"),
        (log[:NOW].drop(columns="pump"), "no column for pump"),
        (log[:2400].reset_index(drop=True), "need the time"),
    ]:
        with pytest.raises(ValueError, match=message):
            fit.start(mpc, recent)
    with pytest.raises(ValueError, match="build it on fit"):
        fit.start(dr.ScenarioMPC(fit.own_problem), log)


def test_the_problems_own_clock_goes_on_from_the_log(log):
    fit = fitted(log)
    (stretch,) = fit.stretches(log[2300:])
    row = stretch.times.get_loc(log.index[2400])
    np.testing.assert_array_equal(
        fit.problem.parameters_at(5)[:, -1:], stretch.parameters["cycle_clock"][row + 5 : row + 9]
    )
    assert f"Step 0 of the problem is at {log.index[2400]}" in str(fit)


def test_a_log_without_times_must_be_in_phase(log):
    rain = log.rain.to_numpy()
    fit = dr.fit_disturbances(tank(), {"rain": rain[:2005]}, ["rain"])
    for first in (0, 2005):
        (stretch,) = fit.stretches({"rain": rain[first:]})
        assert stretch.parameters["cycle_clock"][0, 0] == first + stretch.times[0]
    with pytest.raises(ValueError, match="another phase"):
        fit.stretches({"rain": rain[2010:]})


def test_an_estimated_period_runs_out():
    rain = np.sin(2 * np.pi * np.arange(3000) / 12.42) + noise(3000)
    fit = dr.fit_disturbances(tank(), hourly({"rain": rain}), ["rain"])
    years_later = hourly({"rain": rain}, start="2034-01-01")
    loop = fit.start(dr.ScenarioMPC(fit.problem), years_later[:-1])
    with pytest.raises(ValueError, match="state the exact period"):
        loop.plan({"level": 0, "rain": rain[-2]}, time=years_later.index[-1])
