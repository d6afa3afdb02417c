"""The processor time and the memory that fitting a million rows takes, each kind of log in a process of its own.

python -m benchmarks.fitting.fit_size [--rows 1000000]
"""

import argparse
import multiprocessing
import resource
import time

import numpy as np
import pandas as pd
from scipy import signal

import drmpc as dr
from benchmarks.plants import header, line

COLUMNS = {
    "disturbances": ["rain", "forecast"],
    "states and inputs": ["level", "pump", "forecast"],
    "noisy readings": ["level", "pump", "forecast"],
}


def log_of(rows):
    """Ten-minute rows with memory, a daily cycle, outages, and a spread that follows the forecast and drifts."""
    rng = np.random.default_rng(0)
    forecast = 1 + 0.8 * np.tanh(signal.lfilter([0.3], [1, -0.95], rng.normal(size=rows)))
    spread = forecast * np.exp(signal.lfilter([0.04], [1, -0.99], rng.normal(size=rows)))
    rain = np.sin(2 * np.pi * np.arange(rows) / 144) + signal.lfilter(
        [0.1], [1, -0.8], spread * rng.normal(size=rows)
    )
    pump = rng.normal(size=rows)
    level = signal.lfilter([0, 1], [1, -0.9], rain - pump)
    columns = {"rain": rain, "forecast": forecast, "level": level, "pump": pump}
    log = pd.DataFrame(columns, pd.date_range("2000-01-01", periods=rows, freq="10min"))
    log[np.arange(rows) % 10_007 < 50] = np.nan
    return log


def measured(kind, rows):
    model = dr.Model.discrete(
        lambda v: {"level": 0.9 * v.level + v.rain - v.pump},
        states=["level"],
        inputs=["pump"],
        parameters={"rain": 0.0, "forecast": 1.0},
        dt=10,
    )
    problem = dr.ControlProblem(model, 5, state_bounds={"level": (None, 1)})
    log = log_of(rows)[COLUMNS[kind]]
    measure = None
    if kind == "noisy readings":
        log["level"] += np.random.default_rng(1).normal(0, 0.01, rows)
        measure = ["level"]
    started = time.process_time()
    fit = dr.fit_disturbances(problem, log, ["rain"], measure)
    seconds = time.process_time() - started
    megabytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1000
    return f"{seconds:.1f}", f"{megabytes:.0f}", len(fit.added), f"{fit.uncertainty.row_counts['step']:,}"


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--rows", type=int, default=1_000_000)
    rows = parser.parse_args().rows
    header("the log holds", "seconds", "peak MB of the process", "added states", "innovations")
    for kind in COLUMNS:
        with multiprocessing.get_context("spawn").Pool(1) as pool:
            line(kind, *pool.apply(measured, (kind, rows)))


if __name__ == "__main__":
    main()
