import os

import numpy as np
import pandas as pd
import pytest
from scipy import signal

import drmpc as dr
from models import battery

HOURS = 1200


@pytest.fixture
def table():
    innovations = np.random.default_rng(0).normal(0, 50, HOURS)
    errors = signal.lfilter([1], [1, -0.9], innovations).round(1)
    times = pd.date_range("2020-01-01", periods=HOURS, freq="h")
    return pd.DataFrame({"time": times, "forecast": 6000.5, "actual": 6000.5 + errors})


def read(tmp_path, text, **options):
    (tmp_path / "load.csv").write_text(text, encoding="utf-8")
    return battery.read_errors(tmp_path / "load.csv", **options)


def test_files_as_users_save_them_give_the_same_errors(table, tmp_path):
    clean = read(tmp_path, table.to_csv(index=False))
    np.testing.assert_allclose(clean, table.actual - table.forecast)
    renamed = table.set_axis(["Date", "Load Forecast (MW)", "Load (MW)"], axis=1)
    zoned = table.assign(time=table.time.dt.tz_localize("UTC").dt.tz_convert("Europe/Berlin"))
    for text in (
        "\ufeffHourly load\n\n" + renamed.to_csv(index=False, sep=";", decimal=","),
        table[::-1].to_csv(index=False, sep="\t").replace("\n", "\n\n"),
        zoned[["actual", "time", "forecast"]].to_csv(index=False),
    ):
        found = read(tmp_path, text)
        pd.testing.assert_series_equal(found.tz_localize(None), clean, check_names=False, check_freq=False)
    for form in ("%d.%m.%Y %H:%M", "%m/%d/%Y %H:%M"):
        np.testing.assert_array_equal(read(tmp_path, table.to_csv(index=False, date_format=form)), clean)
        first_days = table[:200].to_csv(index=False, date_format=form)
        np.testing.assert_array_equal(read(tmp_path, first_days), clean[:200])
        np.testing.assert_array_equal(read(tmp_path, first_days, time_format=form), clean[:200])
    np.testing.assert_array_equal(read(tmp_path, pd.concat([table, table[:1]]).to_csv(index=False)), clean)
    with pytest.raises(ValueError, match="twice"):
        read(tmp_path, pd.concat([table, table[:1].assign(actual=0.0)]).to_csv(index=False))


def test_episodes_replay_the_errors_from_one_hour_of_the_day_and_span_no_gap(table, tmp_path):
    table.loc[100, "actual"] = np.nan
    holed = read(tmp_path, table.drop(range(300, 340)).to_csv(index=False))
    fit = battery.fit(battery.problem(1.0, band=200, power=800, energy=2e4), holed[:1005])
    uncertainty, x0 = battery.replay(fit, holed, holed.notna(), 24, charge=1e4)
    idle = dr.from_policy(lambda x: 0.0, fit.problem)
    errors = dr.simulate(idle, uncertainty, x0=x0, steps=24, episodes=len(x0))["controller"].states[:, 1:, 1]
    days = holed[1005 % 24 : -3].to_numpy().reshape(-1, 24)
    np.testing.assert_allclose(errors, days[np.isfinite(days).all(axis=1)], atol=1e-6)


def test_the_design_runs_on_any_file_and_keeps_its_periods_apart(table, tmp_path):
    table.to_csv(tmp_path / "load.csv", index=False)
    design = dr.load_design("controllers/battery.py", data=tmp_path / "load.csv", episodes=2, max_risk=0.2)
    study = dr.simulate(design.controllers, design.uncertainty, **design.arguments)
    assert study["tightened"].verdict_counts() == {"met": 48}
    with pytest.raises(ValueError, match="overlap"):
        dr.load_design("controllers/battery.py", data=tmp_path / "load.csv", run="2020-01")


@pytest.mark.skipif(not os.path.isfile(os.environ.get("DRMPC_BPAT", "")), reason="DRMPC_BPAT names no file")
def test_the_measured_data_shifts_between_the_seasons():
    """The data is credited in benchmarks/studies/battery.py."""
    periods = {"calibrate": "2018-06/2018-11", "run": "2018-12/2019-03,2019-10/2019-12"}
    design = dr.load_design("controllers/battery.py", data=os.environ["DRMPC_BPAT"], **periods, episodes=30)
    assert design.module.fit.uncertainty.row_counts["step"] > 2150
    assert design.module.band == 200
    study = dr.simulate(design.controllers, design.uncertainty, **design.arguments)
    assert study["nominal"].violation_rate().value > 0.05 > study["tightened"].violation_rate().value
