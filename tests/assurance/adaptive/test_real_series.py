"""The closed loops of benchmarks/studies/adaptive.py, which credits the data."""

import os

import pandas as pd
import pytest

from benchmarks.studies import adaptive, battery
from models import wind

CASES = {
    "DRMPC_BPAT": lambda path: adaptive.battery_case(battery.load(path)),
    "DRMPC_WIND": lambda path: adaptive.wind_case(wind.read_power(path)),
}


@pytest.mark.parametrize("variable", CASES)
def test_the_rate_holds_through_the_seasons(variable):
    path = os.environ.get(variable, "")
    if not os.path.exists(path):
        pytest.skip(f"{variable} names no data")
    case = CASES[variable](path)
    result = adaptive.run_adaptive(case, 0.05)
    assert 0.03 < result.rates.min() <= result.rates.max() <= 0.055
    assert result.worst_rates.max() <= 0.075
    assert adaptive.run_adaptive(case, 0.01).rates.max() <= 0.012


def test_wind_is_summed_over_the_farms_and_averaged_over_each_hour(tmp_path):
    for name, periods in (("DAY_AHEAD", 24), ("REAL_TIME", 288)):
        day = {"Year": 2020, "Month": 3, "Day": 1, "Period": range(1, periods + 1)}
        pd.DataFrame(day | {"a": range(periods), "b": 10}).to_csv(tmp_path / f"{name}_wind.csv", index=False)
    assert wind.read_power(tmp_path).loc["2020-03-01 02:00"].tolist() == [12, 39.5]
