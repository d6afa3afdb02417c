"""A battery that is calibrated on one period of a load forecast's errors and run on another.

    drmpc backtest controllers/battery.py load.csv --out out/
    drmpc simulate controllers/battery.py --data load.csv --out out/
    drmpc simulate controllers/battery.py --data load.csv --set calibrate=2018-06/2018-11 --set run=2018-12/2019-03

The file has a time, a forecast and an actual value in each row. By default its first half calibrates.
"""

import numpy as np

import drmpc as dr
from models import battery

READING = ("time", "forecast", "actual", "time_format", "timezone", "dayfirst", "decimal")
path = dr.option("data", help="a log of times, forecasts and actual loads")
options = {name: dr.option(name, None) for name in READING}
errors = battery.read_errors(path, **options, encoding=dr.option("encoding", "utf-8-sig"))

calibrate = dr.option("calibrate", None)
run = dr.option("run", None)
before = (
    battery.during(errors, calibrate)
    if calibrate
    else errors.where(np.arange(len(errors)) < len(errors) // 2)
)
after = battery.during(errors, run) if run else errors.where(errors.index > before.last_valid_index())
if (before.notna() & after.notna()).any():
    raise ValueError("the periods to calibrate and to run on overlap; set both calibrate and run")

band = dr.option("band", float(f"{3.7 * before.diff().std():.2g}"))
power = dr.option("power", 4 * band)
energy = dr.option("energy", 50 * band)
dt = (errors.index[1] - errors.index[0]) / battery.HOUR
fit = battery.fit(battery.problem(dt, band=band, power=power, energy=energy), before)
problem = fit.problem
modelled = fit.uncertainty

scenario = dr.ScenarioMPC(problem, modelled, scenarios=dr.option("scenarios", 10), policy="recourse")
ball = dr.MMDBall(radius=dr.option("radius", 0.01))
max_risk = dr.option("max_risk", 0.05)
controllers = {
    "nominal": dr.ScenarioMPC(problem),
    "scenario": scenario,
    "tightened": dr.CertifiedMPC(scenario, modelled, ambiguity=ball, max_risk=max_risk, tighten=True, seed=1),
}

# A backtest runs through the whole period.
later_log = after.to_frame()
own_x0 = {"charge": energy / 2, "imbalance": 0.0}

# A simulation cuts it into episodes.
steps = dr.option("steps", 24)
uncertainty, x0 = battery.replay(fit, errors, after.notna(), steps, charge=own_x0["charge"])
x0 = x0[: dr.option("episodes", len(x0))]
episodes = len(x0)
uncertainty = uncertainty.take({"scenario": np.arange(episodes)})
