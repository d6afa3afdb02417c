"""A battery that is calibrated on one period of a load forecast's errors and run on another.

    drmpc simulate controllers/battery.py --data load.csv --out out/
    drmpc simulate controllers/battery.py --data load.csv --set calibrate=2018-06/2018-11 --set run=2018-12/2019-03

The file has a time, a forecast and an actual value in each row. By default its first half calibrates.
"""

import numpy as np

import drmpc as dr
from models import battery

columns = {name: dr.option(name, None) for name in ("time", "forecast", "actual", "time_format", "decimal")}
path = dr.option("data", help="a CSV file of times, forecasts and actual loads")
errors = battery.read_errors(path, **columns, encoding=dr.option("encoding", "utf-8-sig"))

calibrate, run = dr.option("calibrate", None), dr.option("run", None)
before = (
    battery.during(errors, calibrate)
    if calibrate
    else errors.where(np.arange(len(errors)) < len(errors) // 2)
)
after = battery.during(errors, run) if run else errors.where(errors.index > before.last_valid_index())
if (before.notna() & after.notna()).any():
    raise ValueError("the periods to calibrate and to run on overlap; set both calibrate and run")

fit = battery.Fit.of(before)
band = dr.option("band", float(f"{3.7 * fit.spread:.2g}"))
power, energy = dr.option("power", 4 * band), dr.option("energy", 50 * band)
problem = battery.problem(fit, band=band, power=power, energy=energy)
modelled = battery.uncertainty(fit, before)

scenario = dr.ScenarioMPC(problem, modelled, scenarios=dr.option("scenarios", 10), policy="recourse")
ball = dr.MMDBall(radius=dr.option("radius", 0.01))
max_risk = dr.option("max_risk", 0.05)
controllers = {
    "nominal": dr.ScenarioMPC(problem),
    "scenario": scenario,
    "tightened": dr.CertifiedMPC(scenario, modelled, ambiguity=ball, max_risk=max_risk, tighten=True, seed=1),
}

steps = dr.option("steps", 24)
uncertainty, x0 = battery.replay(fit, after, steps, charge=energy / 2)
x0 = x0[: dr.option("episodes", len(x0))]
episodes = len(x0)
uncertainty = uncertainty.take({"scenario": np.arange(episodes)})
