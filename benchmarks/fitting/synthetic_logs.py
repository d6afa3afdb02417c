"""Logs whose truth is known: each step's mean and spread given all that the plant holds, and the noise's law."""

from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy import signal, stats

MEMORIES = ["none", "AR(1)", "AR(2)", "daily lag", "ARMA", "threshold", "hidden drift"]
CYCLES = ["none", "daily", "shift change", "tide"]
SPREADS = ["constant", "hour", "forecast", "GARCH", "hidden volatility", "two regimes"]
HIDDEN = {"hidden drift", "hidden volatility", "two regimes"}  # No log tells their state exactly.
OUTSIDE = {"ARMA", "threshold", *HIDDEN}  # No fit has these forms.
NOISES = {"normal": stats.norm(), "Student 5": stats.t(5, scale=0.6**0.5), "skewed": stats.gamma(4, -2, 0.5)}
GAPS = ["none", "scattered", "outages"]
LENGTHS = [2000, 5000, 10_000]


class Case(NamedTuple):
    """`table` goes on after the `rows` that are fitted, and only those have gaps."""

    forms: dict
    rows: int
    table: pd.DataFrame
    mean: np.ndarray
    spread: np.ndarray

    def risk(self, steps, thresholds):
        """The true probability that the disturbance is above the thresholds at these steps."""
        return NOISES[self.forms["noise"]].sf((thresholds - self.mean[steps]) / self.spread[steps])


def case(seed, later):
    rng = np.random.default_rng(seed)
    options = {"memory": MEMORIES, "cycle": CYCLES, "spread": SPREADS, "noise": list(NOISES), "gaps": GAPS}
    forms = {part: str(rng.choice(choices)) for part, choices in options.items()}
    rows = int(rng.choice(LENGTHS))
    steps = np.arange(rows + later)
    forecast = 1 + 0.8 * np.tanh(_slow(rng, len(steps), 0.95))
    noise = NOISES[forms["noise"]].rvs(len(steps), rng)
    spread = _spread(forms["spread"], rng, steps, forecast, noise)
    rain = _remembered(forms["memory"], rng, spread * noise) + _cycle(forms["cycle"], rng, steps)
    mean = rain - spread * noise
    rain[:rows][_gaps(forms["gaps"], rng, rows)] = np.nan
    times = pd.date_range("2020-01-01", periods=len(steps), freq="h")
    return Case(forms, rows, pd.DataFrame({"rain": rain, "forecast": forecast}, times), mean, spread)


def _slow(rng, count, memory):
    """A normal autoregression of variance 1."""
    return signal.lfilter([np.sqrt(1 - memory**2)], [1, -memory], rng.normal(size=count))


def _spread(form, rng, steps, forecast, noise):
    match form:
        case "hour":
            return np.exp(rng.uniform(0.2, 0.7) * np.cos(2 * np.pi * (steps / 24 + rng.random())))
        case "forecast":
            return forecast
        case "GARCH":
            reaction = rng.uniform(0.05, 0.15)
            variances = np.ones(len(steps))
            for step in steps[:-1]:
                variances[step + 1] = 0.05 + (0.95 - reaction + reaction * noise[step] ** 2) * variances[step]
            return np.sqrt(variances)
        case "hidden volatility":
            return np.exp(0.4 * _slow(rng, len(steps), 0.97))
        case "two regimes":
            return 1.0 + np.cumsum(rng.random(len(steps)) < 0.01) % 2
    return np.ones(len(steps))


def _remembered(form, rng, surprises):
    memory = rng.uniform(0.5, 0.97)
    match form:
        case "AR(1)":
            return signal.lfilter([1], [1, -memory], surprises)
        case "AR(2)":
            return signal.lfilter([1], [1, -2 * memory * np.cos(rng.uniform(0.1, 1)), memory**2], surprises)
        case "daily lag":
            return signal.lfilter([1], np.convolve([1, -memory], [1, *[0] * 23, -0.3]), surprises)
        case "ARMA":
            return signal.lfilter([1, rng.uniform(-0.4, 0.7)], [1, -memory], surprises)
        case "threshold":
            values = surprises.copy()
            for step in range(1, len(values)):
                values[step] += (memory if values[step - 1] > 0 else 0.3) * values[step - 1]
            return values
        case "hidden drift":
            return signal.lfilter([1], [1, -0.5], surprises) + _slow(rng, len(surprises), 0.995)
    return surprises.copy()


def _cycle(form, rng, steps):
    size = rng.uniform(0.5, 3)
    match form:
        case "daily":
            return size * np.sin(2 * np.pi * (steps / 24 + rng.random()))
        case "shift change":
            return size * (steps % 24 == rng.integers(24))
        case "tide":
            return size * np.sin(2 * np.pi * (steps / 12.42 + rng.random()))
    return 0.0


def _gaps(form, rng, rows):
    missing = np.zeros(rows, bool)
    if form == "scattered":
        missing = rng.random(rows) < 0.01
    if form == "outages":
        for start in rng.integers(rows, size=5):
            missing[start : start + rng.integers(5, 100)] = True
    return missing
