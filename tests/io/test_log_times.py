"""Clock changes and uneven sampling, against the instants at which the rows were made."""

import numpy as np
import pandas as pd
import pytest

import drmpc as dr

START = pd.Timestamp("2024-01-01")


def local(zone, start, days, step="20min"):
    times = pd.date_range(start, pd.Timestamp(start) + pd.Timedelta(days=days), freq=step, tz=zone, unit="us")
    return times, pd.DataFrame({"time": times.tz_localize(None), "x": np.arange(len(times), dtype=float)})


def at(seconds, values):
    return pd.DataFrame({"time": START + pd.to_timedelta(seconds, "s"), "x": values})


ORDERS = {
    "as logged": lambda table: table,
    "newest first": lambda table: table[::-1],
    "by local time": lambda table: table.sort_values("time", kind="stable"),
    "tags": lambda table: table.assign(y=0).melt("time", var_name="tag"),
}


@pytest.mark.parametrize("order", ORDERS.values(), ids=ORDERS)
@pytest.mark.parametrize(
    ("zone", "standard"), [("Europe/Paris", "Etc/GMT-1"), ("America/Chicago", "Etc/GMT+6")]
)
def test_both_clock_changes(zone, standard, order):
    times, table = local(zone, "2024-03-01", 260, "h" if "Paris" in zone else "30min")
    told = dr.read_log(order(table), timezone=zone)
    assert told.index.equals(times)
    found = dr.read_log(order(table))
    assert found.index.equals(times.tz_convert(standard).tz_localize(None))
    assert told["x"].tolist() == found["x"].tolist() == table["x"].tolist()
    assert "clocks went back" in found.attrs["notes"][0]


def test_spring_alone_could_be_an_outage():
    times, table = local("Europe/Berlin", "2024-03-30", 2)
    log = dr.read_log(table)
    assert log["x"].isna().sum() == 3
    assert "set timezone, such as 'Europe/Berlin'" in log.attrs["notes"][0]
    assert dr.read_log(table, timezone="Europe/Berlin").index.equals(times)
    with pytest.raises(ValueError, match="clocks in Europe/London skip 2024-03-31 01:00"):
        dr.read_log(table, timezone="Europe/London")


@pytest.mark.parametrize("pattern", ["%Y-%m-%dT%H:%M:%S%z", "%d.%m.%Y %H:%M %Z"])
def test_times_that_name_their_zone(pattern):
    times, table = local("Europe/Berlin", "2024-10-26", 2)
    log = dr.read_log(table.assign(time=times.strftime(pattern)), timezone="Europe/Berlin")
    assert log.index.equals(times)
    assert log["x"].tolist() == table["x"].tolist()


def test_doubled_rows_are_no_clock_change():
    _, table = local("UTC", "2024-10-26", 2)
    log = dr.read_log(table.loc[table.index.repeat(2)])
    assert log.reset_index().equals(table)


@pytest.mark.parametrize("seed", range(10))
def test_jitter_gaps_and_extra_rows_keep_each_reading_at_its_step(seed):
    rng = np.random.default_rng(seed)
    steps = np.flatnonzero(rng.random(2000) > 0.1)
    table = at(600 * steps + rng.uniform(-20, 20, len(steps)), steps)
    if seed % 2:
        table = pd.concat([table, at(600 * rng.choice(steps[:-1], 20) + rng.uniform(100, 250, 20), -1)])
    log = dr.read_log(table)
    assert log.index.freq == "10min"
    assert log["x"].dropna().tolist() == steps.tolist()
    assert np.abs((log["x"].dropna().index - START).total_seconds() - 600 * steps).max() <= 20
    assert dr.read_log(log).equals(log)


def test_a_logger_that_runs_slow_has_no_gaps():
    times = np.cumsum(1 + np.random.default_rng(0).exponential(0.02, 20_000))
    log = dr.read_log({"time": times, "x": np.arange(20_000)})
    assert log["x"].tolist() == list(range(20_000))
    assert np.abs(log.index - times).max() < 5
    assert dr.read_log(log).equals(log)


def test_tags_that_are_scanned_one_after_the_other():
    scans = [at(60 * np.arange(0, 50, every) + delay, 1.0) for every, delay in ((1, 0), (1, 2), (5, 4))]
    log = dr.read_log(
        pd.concat(scans, keys=["a", "b", "slow"], names=["tag", "row"]).rename(columns={"x": "value"})
    )
    assert log.count().to_dict() == {"a": 50, "b": 50, "slow": 10}
    assert len(log) == 50


def test_uneven_times_take_the_nearest_reading_and_keep_its_spread():
    rng = np.random.default_rng(0)
    seconds = np.cumsum(rng.exponential(60, 5000))
    table = at(seconds, rng.normal(size=5000))
    with pytest.raises(ValueError, match=r"uneven: .* Set interval"):
        dr.read_log(table)
    log = dr.read_log(table, interval="4min")
    nearest = table.set_index("time")["x"].reindex(log.index, method="nearest", tolerance="2min")
    np.testing.assert_array_equal(log["x"], nearest)
    assert log["x"].std() == pytest.approx(1, abs=0.06)
    assert log["x"].hasnans


def risk(log, **options):
    audit = dr.certify_log(log, "x <= 1", dr.KLBall(0.01), max_risk=0.1, confidence=None, window=1, **options)
    return audit.certificate.empirical["x <= 1"].item()


def test_a_peak_between_steps_is_a_violation():
    table = at(np.arange(0, 6000, 20), 0.0)[:-1]
    table.loc[[1, 31, 62], "x"] = 5
    assert risk(table, interval="1min") == 0.03
    assert risk(pd.concat([table[::3], table[1:2]])) == 0.01
    table.loc[10, "x"] = np.nan
    with pytest.raises(ValueError, match="could hide a violation"):
        risk(table, interval="1min")
    assert risk(table, interval="1min", missing="violation") == 0.04


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        (lambda table: table.drop(range(10, 40)), "stretch has 30, between 2024-01-01 00:09:00 and"),
        (lambda table: table.drop(range(10, 40)).set_index("time"), "stretch has 30"),
        (lambda table: table.assign(x=table["x"].mask(table.index < 30, -9999)), "'x' holds -9999"),
        (
            lambda table: table.assign(x=table["x"].astype(object).mask(table.index < 30, "Bad")),
            "'x' holds 'Bad'",
        ),
        (lambda table: table.assign(quality=np.where(table.index < 30, 0, 192)), "'quality' of 'x' is '0'"),
    ],
)
def test_no_gap_passes_as_a_safe_step(fault, message):
    log = fault(at(60 * np.arange(100), np.linspace(0, 0.5, 100)))
    with pytest.raises(ValueError, match=f"could hide a violation.*{message}"):
        risk(log)
    assert risk(log, missing="violation") == 0.3


def test_a_sentinel_in_an_array_is_no_safe_step():
    with pytest.raises(ValueError, match=r"run 2 has no value of 'x' at step 1.* holds -9999"):
        risk({"x": [[0, 0.5], [-9999, 0]]})


@pytest.mark.parametrize("start", ["2024-01-10", "2024-10-26"], ids=["winter", "with summer time"])
def test_gmt_is_no_local_time_of_another_zone(start):
    times, table = local("Europe/London", start, 2)
    zone = "Europe/Berlin" if start == "2024-01-10" else "Europe/London"
    log = dr.read_log(table.assign(time=times.strftime("%Y-%m-%d %H:%M %Z")), timezone=zone)
    assert (log.index == times).all()


def test_a_time_format_needs_times():
    with pytest.raises(ValueError, match="time_format needs a column of times"):
        dr.read_log({"when": [45300.5, 45300.25], "x": [1, 2]}, time_format="excel")
