"""What a fit finds in logs whose truth is known, and what it refuses."""

import numpy as np
import pytest
from scipy import stats

import drmpc as dr
from drmpc.fitting.held_out import held_out_rows
from drmpc.fitting.process import estimate
from drmpc.fitting.table import Table
from tests.fitting.plants import bursty, certified, hourly, noise, remembered, replayed, tank, weather


def fit_rain(rain, **options):
    return dr.fit_disturbances(tank(), {"rain": rain}, ["rain"], **options)


def found(fit, log, name="rain_innovation"):
    """The innovations of a log without gaps, which lacks only its first rows."""
    (stretch,) = fit.stretches(log)
    return stretch.innovations[name]


def agreement(first, second):
    count = min(len(first), len(second))
    return np.corrcoef(first[-count:], second[-count:])[0, 1]


def test_white_noise_adds_no_state_and_an_autoregression_only_its_lags():
    truth = noise(4000)
    assert fit_rain(3 + truth).added == ()
    rain = 3 + remembered(truth, 1.2, -0.4)
    fit = fit_rain(rain)
    assert (fit.added, fit.cycles) == (("rain_lag1", "rain_lag2"), ())
    model = fit.problem.model
    assert list(model.states) == ["level", *fit.added]
    assert model.is_affine_in(["rain_innovation"])
    responses = model.observe(np.eye(3), [0.0])["rain"][0]
    np.testing.assert_allclose(responses - responses[0], [0, 1.2, -0.4], atol=0.06)
    assert agreement(found(fit, {"rain": rain}), truth) > 0.998
    # Three weights, and room for six
    assert fit.mean_error == pytest.approx(np.sqrt((3 + 6) / 1800), rel=0.1)


@pytest.mark.parametrize("period", [24, 37.3])
def test_a_cycle_is_found_without_dates(period):
    truth = noise(4000)
    rain = 3 * np.sin(2 * np.pi * np.arange(4000) / period) + remembered(truth, 0.6)
    fit = fit_rain(rain)
    assert fit.cycles == pytest.approx([period], rel=5e-4)
    assert agreement(found(fit, {"rain": rain}), truth) > 0.99


def test_a_spread_that_follows_the_hour_and_the_forecast_is_divided_out():
    truth = noise(6000)
    forecast = np.random.default_rng(1).uniform(0.2, 2, 6000)
    spread = forecast * np.exp(0.5 * np.cos(2 * np.pi * np.arange(6000) / 24))
    log = hourly({"rain": remembered(spread * truth, 0.5), "forecast": forecast})
    fit = dr.fit_disturbances(tank(), log, ["rain"])
    assert (fit.cycles, fit.known) == ((24,), ("forecast",))
    assert agreement(found(fit, log), truth) > 0.99 > 0.9 > agreement(spread * truth, truth)
    with pytest.raises(
        dr.NotWhiteError, match=r"sizes of rain_innovation, there is a correlation .* with forecast"
    ):
        dr.fit_disturbances(tank(), log, ["rain"], spread=["time"])


def test_a_cycle_in_the_spread_that_no_neighbours_show_is_refused_if_it_is_not_fitted():
    rain = noise(6000) * np.exp(0.25 * np.cos(2 * np.pi * np.arange(6000) / 24))
    assert not dr.recorded_dependence(dr.Uncertainty(per_step={"rain": rain[:3000]}))
    with pytest.raises(dr.NotWhiteError, match=r"sizes of rain_innovation, there is a cycle of about 24\.0"):
        fit_rain(rain, spread=[])


def test_a_known_quantity_that_the_model_lacks_becomes_a_parameter():
    wind = np.random.default_rng(1).uniform(1, 5, 3000)
    fit = dr.fit_disturbances(
        tank(), {"rain": 2 * wind + wind * noise(3000), "Wind": wind}, ["rain"], spread=["wind"]
    )
    model = fit.problem.model
    means, highs = (
        model.observe(fit.at_rest([0]), [0], {"wind": [2, 4], "rain_innovation": w})["rain"][0]
        for w in (0, 1)
    )
    np.testing.assert_allclose(means, [4, 8], rtol=0.05)
    # The innovations have a mean absolute value of 1.
    np.testing.assert_allclose(highs - means, np.array([2, 4]) * np.sqrt(2 / np.pi), rtol=0.12)


def test_bursts_are_fitted_and_all_held_out_rows_count():
    rain = remembered(bursty(5000), 0.8)
    assert "in their" in dr.recorded_dependence(dr.Uncertainty(per_step={"rain": bursty(5000)}))
    fit = fit_rain(rain)
    assert fit.uncertainty.row_counts["step"] == pytest.approx(2500, abs=6)
    assert agreement(found(fit, {"rain": rain}), noise(5000)) > 0.99
    assert certified(fit).plan(fit.at_rest([0.0])).verdict == "met"


def test_held_out_rows_have_no_part_in_the_fit():
    log = weather(2400)
    fit = dr.fit_disturbances(tank(), log, ["rain"])
    is_held_out = held_out_rows(Table({"rain": log.rain.to_numpy()}, len(log)))
    (stretch,) = fit.stretches(log)
    innovations = stretch.innovations["rain_innovation"]
    np.testing.assert_array_equal(
        fit.uncertainty.per_step["rain_innovation"], innovations[is_held_out[-len(stretch) :]]
    )

    changed = log.copy()
    changed.loc[is_held_out] = weather(2400, seed=5).loc[is_held_out]
    other = dr.fit_disturbances(tank(), changed, ["rain"])
    np.testing.assert_array_equal(found(other, log), innovations)


def test_both_halves_meet_every_hour_of_a_log_with_as_many_days_as_pairs():
    minutes = 20 * 1440
    is_held_out = held_out_rows(Table({"rain": np.zeros(minutes)}, minutes))
    days_held_out = is_held_out.reshape(20, -1).sum(axis=0)
    assert 4 <= days_held_out.min() <= days_held_out.max() <= 16


def test_disturbances_keep_their_correlation_and_one_may_follow_another():
    first, second = noise((2, 4000))
    upstream = remembered(first, 0.7)
    downstream = 0.6 * first + 0.8 * second + 0.5 * np.roll(upstream, 3)
    model = dr.Model.linear(np.eye(2) / 2, np.eye(2), np.eye(2))
    problem = dr.ControlProblem(model, 2, state_bounds={"x": (None, 1)})
    fit = dr.fit_disturbances(problem, {"w": np.column_stack([upstream, downstream])}, ["w"])
    assert "w_0_lag3" in fit.added
    draws = fit.uncertainty.draw(fit.problem.model, 1000, 1, 0).per_step[0]
    assert np.corrcoef(draws)[0, 1] == pytest.approx(0.6, abs=0.06)


def fit_many(w, **options):
    problem = dr.ControlProblem(dr.Model.linear(0.5, 1, np.ones((1, w.shape[1]))), 2)
    return dr.fit_disturbances(problem, {"w": w}, ["w"], **options)


def test_among_many_disturbances_each_finds_what_it_follows():
    truth = noise((6000, 12))
    w = np.column_stack([remembered(one, 0.999) for one in truth.T])
    # Two lags of the first, neither of which tells alone
    w[:, 10] = truth[:, 10] + 0.3 * np.roll(truth[:, 0], 8)
    w[:, 11] = 0.05 * truth[:, 11] + np.roll(w[:, 10], 2)
    fit = fit_many(w)
    for entry in range(12):
        assert agreement(found(fit, {"w": w}, f"w_{entry}_innovation"), truth[:, entry]) > 0.995


def test_a_short_log_with_more_candidates_than_rows_is_not_fitted_exactly():
    w = noise((400, 20))
    (stretch,) = fit_many(w, cycles=[], spread=[]).stretches({"w": w})
    assert (
        np.median([agreement(*pair) for pair in zip(stretch.innovations.values(), w.T, strict=True)]) > 0.99
    )


def test_couplings_that_are_each_too_weak_to_show_count_in_the_error_of_the_mean():
    truth = noise((4000, 20))
    coupling = np.random.default_rng(1).choice([-2, 2], (20, 20)) / np.sqrt(2000)
    w = truth.copy()
    for step in range(1, len(w)):
        w[step] += coupling @ w[step - 1]
    fit = fit_many(w, memory=1, cycles=[], spread=[])
    (stretch,) = fit.stretches({"w": w})
    agreements = np.array(
        [agreement(*pair) for pair in zip(stretch.innovations.values(), truth.T, strict=True)]
    )
    deviations = [values.std() for values in stretch.innovations.values()]
    stated = fit.uncertainty.fit_error.typical[0] / deviations
    assert np.mean(stated**2) == pytest.approx(np.mean(1 - agreements**2), rel=0.25)


@pytest.mark.parametrize(
    ("count", "memory", "message"), [(51, None, "limit of 50"), (30, 70, "limit of 2,000")]
)
def test_too_many_disturbances_are_refused(count, memory, message):
    with pytest.raises(ValueError, match=message):
        fit_many(noise((200, count)), memory=memory)


@pytest.mark.parametrize("blank", [True, False])
def test_no_innovation_spans_a_gap(blank):
    rain = remembered(noise(3000), 0.95)
    log = hourly({"rain": rain})
    missing = log.index[np.r_[400:440, 700, 2000:2003]]
    holed = log.assign(rain=log.rain.mask(log.index.isin(missing))) if blank else log.drop(missing)
    fit = dr.fit_disturbances(tank(), holed, ["rain"], memory=1)
    stretches = fit.stretches(holed)
    assert [len(stretch) for stretch in stretches] == [399, 259, 1298, 996]
    whole = dict(zip(log.index[1:], found(fit, log), strict=True))
    for stretch in stretches:
        np.testing.assert_allclose(
            stretch.innovations["rain_innovation"], [whole[time] for time in stretch.times]
        )


@pytest.mark.parametrize("build", [dr.Model.discrete, dr.Model.continuous])
def test_the_model_reproduces_a_later_log_with_every_kind_of_state(build):
    log = weather(5000)
    # Runs of one sign among the small values, which no mean or spread takes out
    signs = np.sign(remembered(noise(5000, 3), 0.9))
    log["rain"] += 0.1 * signs + 2 * (np.random.default_rng(4).random(5000) < 0.02) * noise(5000, 5)
    fit = dr.fit_disturbances(tank(build), log[:4500], ["rain"])
    assert {name.split("_")[1].rstrip("0123456789") for name in fit.added} >= {"lag", "sign"}
    (stretch,) = fit.stretches(log[4711:])
    states, outputs = replayed(fit, stretch, np.zeros(60), [0.0])
    np.testing.assert_allclose([one["rain"][0] for one in outputs], log.rain[stretch.times[:60]], atol=1e-9)
    np.testing.assert_allclose(states[:, 1:], stretch.added[:61], atol=1e-9)


def test_the_certificate_covers_the_true_risk_at_the_hour_of_the_plan():
    steps = np.arange(12_000)
    spreads = 0.1 * np.exp(0.6 * np.cos(2 * np.pi * steps / 24))
    rain = remembered(spreads * noise(12_000, seed=1), 0.8)
    fit = dr.fit_disturbances(tank(), hourly({"rain": rain}), ["rain"])
    safe = certified(fit)
    for now in (11_976, 11_988):
        log = hourly({"rain": rain})[:now]
        loop = fit.start(safe, log)
        plan = loop.plan({"level": 0.5, "rain": rain[now - 1]}, time=log.index[-1] + log.index.freq)
        true_risk = stats.norm.sf(1, 0.45 - plan.u[0] + 0.8 * rain[now - 1], spreads[now])
        assert 0.02 < true_risk < plan.certificate.first_step["level_upper"] <= 0.05


def test_a_refusal_names_the_cause_and_can_be_plotted():
    echo = remembered(noise(4000), *[0.0] * 9, 0.6)
    with pytest.raises(
        dr.NotWhiteError, match=r"rows 10 apart have a correlation of 0\.[56].*memory="
    ) as refusal:
        fit_rain(echo, memory=2)
    whiteness = refusal.value.whiteness
    assert whiteness.correlations("rain_innovation")[0, 9] == pytest.approx(0.6, abs=0.06)
    assert "not white" in whiteness.plot().get_suptitle()
    assert "are white, in their size too" in str(fit_rain(echo))


def test_a_rare_fault_keeps_its_ties_and_a_refusal_points_to_spells_and_glitches():
    rng = np.random.default_rng(0)
    faults = (rng.random(3000) < 0.1) * rng.exponential(size=3000)
    assert np.mean(fit_rain(faults).uncertainty.per_step["rain_innovation"] == 0) == pytest.approx(
        0.9, abs=0.02
    )
    with pytest.raises(dr.NotWhiteError, match="keeps its value in 75%"):
        fit_rain(np.repeat(noise(750), 4))
    glitched = remembered(noise(3000), 0.9)
    glitched[50::100] = 400
    glitched[1950] = 2000
    with pytest.raises(dr.NotWhiteError, match=r"At 195[01], rain has \d+ times its usual surprise"):
        fit_rain(glitched, spread=[])


def test_units_do_not_matter():
    rain = remembered(bursty(2000), 0.8)
    plain, scaled = (
        fit_rain(one).uncertainty.per_step["rain_innovation"] for one in (rain, 1e-6 * rain + 1e-3)
    )
    np.testing.assert_allclose(scaled, plain, atol=1e-4)


@pytest.mark.parametrize(
    ("log", "options", "message"),
    [
        ({"rain": noise(60)}, {}, "at least 120 rows"),
        ({"rain": np.full(500, 0.3)}, {}, "nothing random"),
        ({"rain": np.zeros(500)}, {}, "nothing random"),
        ({"rain": np.sin(np.arange(500))}, {}, "nothing random"),
        ({"rain": np.where(np.arange(500) % 2, noise(500), np.nan)}, {}, "without a gap"),
        ({"snow": noise(500)}, {}, "no column for level, pump"),
        ({"rain": noise(500)}, {"names": ["snow"]}, "unknown name 'snow'"),
        ({"rain": noise(500)}, {"names": None}, "which parameters"),
        ({"rain": noise(500)}, {"known": ["level"]}, "known in advance"),
        ({"rain": noise(500)}, {"spread": ["wind"]}, "no column for wind"),
        ({"rain": noise(500)}, {"spread": ["time"]}, "shows no cycle"),
        ({"rain": noise(500)}, {"cycles": ["1D"]}, "has no dates"),
        ({"rain": noise(500)}, {"cycles": [400]}, "fit twice"),
        ({"rain": noise(500)}, {"x0": [1]}, "only a fit with measure="),
        ({"rain": noise(500), "time": np.arange(500) / 2}, {}, "0.5 apart, but the model's dt is 1"),
        (hourly({"rain": noise(2000)})[::4], {}, "pass time_unit='14400s'"),
        (hourly({"rain": noise(500)}), {"time_unit": "min"}, "in units of min"),
    ],
)
def test_bad_input_is_refused_with_its_cause(log, options, message):
    with pytest.raises(ValueError, match=message):
        dr.fit_disturbances(tank(), log, **{"names": ["rain"]} | options)


def test_the_error_counts_only_the_rows_that_a_wide_regression_had_room_for(monkeypatch):
    rain = remembered(noise(16_000), 0.8)
    whole = fit_rain(rain, cycles=[])
    monkeypatch.setattr(estimate, "_MOST_VALUES", 200_000)  # Room for every second stretch
    assert fit_rain(rain, cycles=[]).spread_error == pytest.approx(np.sqrt(2) * whole.spread_error, rel=0.1)


def test_dates_are_checked_against_the_unit_that_the_model_gives_its_time():
    log = hourly({"rain": noise(500)})
    in_minutes = tank(model_options={"units": {"time": "min"}})
    with pytest.raises(ValueError, match="dt = 1 in units of 1min"):
        dr.fit_disturbances(in_minutes, log, ["rain"])
    for problem, unit in [(in_minutes, "1h"), (tank(model_options={"units": {"time": "hours"}}), None)]:
        assert dr.fit_disturbances(problem, log, ["rain"], time_unit=unit).first_time == log.index.shift()[-1]


def test_a_skew_that_follows_the_forecast_leaves_each_step_its_own_risk():
    """Both sides have a spread of their own. With one law for all steps, the risk at a high forecast is over 6%."""
    forecast = np.random.default_rng(1).uniform(-1, 1, 12_000)
    draws = noise(12_000)
    rain = 0.1 * draws * np.exp(0.6 * forecast * np.sign(draws))
    log = {"rain": rain, "forecast": forecast}
    fit = dr.fit_disturbances(tank(), log, ["rain"], cycles=[])
    assert "the skew follows forecast" in str(fit)
    safe = certified(fit)
    for known in (-0.9, 0.0, 0.9):
        plan = safe.plan(fit.at_rest([0.0]), parameters={"forecast": known})
        assert 0.01 < stats.norm.sf((1 + plan.u[0]) / (0.1 * np.exp(0.6 * known))) < 0.05

    (stretch,) = fit.stretches({name: values[:200] for name, values in log.items()})
    _, outputs = replayed(fit, stretch, np.zeros(20), [0.0])
    np.testing.assert_allclose([one["rain"][0] for one in outputs], rain[stretch.times[:20]], atol=1e-9)
