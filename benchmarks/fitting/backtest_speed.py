"""What a backtest of nine hourly months costs beside its controllers' own time.

    python -m benchmarks.fitting.backtest_speed [--steps 6570]

The plant is a tank whose rain has memory, a daily cycle and a spread that follows a forecast. A row in 200 is missing.
"""

import argparse
from time import process_time

import numpy as np
import pandas as pd
from scipy import signal

import drmpc as dr

FITTED_ROWS = 4_000
MISSING = 0.005


class Timed:
    """Adds up the CPU time of a controller's plans."""

    def __init__(self, controller):
        self.controller = controller
        self.problem = controller.problem
        self.seconds = 0.0

    def plan(self, x, **options):
        started = process_time()
        plan = self.controller.plan(x, **options)
        self.seconds += process_time() - started
        return plan


def tank_and_log(rows):
    model = dr.Model.discrete(
        lambda v: {"level": v.level + v.rain - v.pump},
        states=["level"],
        inputs=["pump"],
        parameters={"rain": 0.0, "forecast": 1.0},
    )
    problem = dr.ControlProblem(
        model,
        6,
        stage_cost=lambda v: (v.level - 1) ** 2 + 0.01 * v.pump**2,
        state_bounds={"level": (None, 1)},
    )
    rng = np.random.default_rng(0)
    times = pd.date_range("2025-01-01", periods=rows, freq="h")
    forecast = rng.uniform(0.5, 2, rows)
    rain = 0.2 * np.sin(2 * np.pi * times.hour.to_numpy() / 24)
    rain += signal.lfilter([0.05], [1, -0.8], forecast * rng.normal(size=rows))
    rain[rng.random(rows) < MISSING] = np.nan
    return problem, pd.DataFrame({"rain": rain, "forecast": forecast}, times)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=6570)
    problem, log = tank_and_log(FITTED_ROWS + parser.parse_args().steps)
    fit = dr.fit_disturbances(problem, log[:FITTED_ROWS], ["rain"])
    nominal = dr.ScenarioMPC(fit.problem)
    safe = dr.CertifiedMPC(
        nominal, fit.uncertainty, ambiguity=dr.KLBall(0.001), max_risk=0.05, tighten=True, scope="first_step"
    )
    fit.backtest(safe, log[: FITTED_ROWS + 200], x0=[0.5])  # Compiles what they need.
    print("| controller | steps | in its plans | whole backtest |")
    print("|---|---|---|---|")
    for name, controller in {"nominal": nominal, "tightened": safe}.items():
        timed = Timed(controller)
        started = process_time()
        run = fit.backtest(timed, log, x0=[0.5])["controller"]
        seconds = process_time() - started
        print(f"| {name} | {run.steps:,} | {timed.seconds:.1f} s | {seconds:.1f} s |")


if __name__ == "__main__":
    main()
