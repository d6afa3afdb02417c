"""Plants and logs for the tests of fits. The logs come from SciPy and plain loops, so their truth is known."""

import numpy as np
import pandas as pd
from scipy import signal

import drmpc as dr


def tank(build=dr.Model.discrete, horizon=3, dt=1.0, model_options=None, **options):
    """level⁺ = 0.9 level + rain − pump, or level' = −0.1 level + rain − pump."""
    kept = 0.9 if build == dr.Model.discrete else -0.1
    model = build(
        lambda v: {"level": kept * v.level + v.rain - v.pump},
        states=["level"],
        inputs=["pump"],
        parameters={"rain": 0.0, "forecast": 0.0},
        dt=dt,
        **(model_options or {}),
    )
    defaults = {
        "stage_cost": lambda v: (v.level - 2) ** 2 + 0.01 * v.pump**2,
        "state_bounds": {"level": (None, 1)},
    }
    return dr.ControlProblem(model, horizon, **defaults | options)


def remembered(innovations, *memory):
    return signal.lfilter([1], [1, *-np.array(memory)], innovations)


def noise(count, seed=0):
    return np.random.default_rng(seed).normal(size=count)


def bursty(count, seed=0):
    """GARCH(1, 1) noise of variance 1."""
    values = noise(count, seed)
    variance = 1.0
    for step in range(count):
        values[step] *= np.sqrt(variance)
        variance = 0.05 + 0.8 * variance + 0.15 * values[step] ** 2
    return values


def hourly(columns, start="2024-01-01"):
    frame = pd.DataFrame(columns)
    return frame.set_axis(pd.date_range(start, periods=len(frame), freq="h"))


def weather(count=3000, seed=0):
    """Rain with memory, a daily cycle, and a spread that follows the forecast and comes in bursts."""
    forecast = 1 + 0.8 * np.tanh(remembered(noise(count, seed + 1), 0.9) / 2)
    daily = 0.3 * np.sin(2 * np.pi * np.arange(count) / 24)
    rain = 0.5 + daily + remembered(0.1 * forecast * bursty(count, seed), 0.7)
    return hourly({"rain": rain, "forecast": forecast})


def replayed(fit, stretch, inputs, x0):
    """The states (step + 1, nx) and the outputs by step of `fit.problem` over a stretch."""
    model = fit.problem.model
    states = [np.concatenate([x0, stretch.added[0]])]
    outputs = []
    for step, u in enumerate(inputs):
        p = {name: values[step] for name, values in (stretch.parameters | stretch.innovations).items()}
        outputs.append(model.observe(states[-1], [u], p))
        states.append(model.true_step(states[-1], [u], p))
    return np.array(states), outputs


def certified(fit, **options):
    defaults = {"ambiguity": dr.KLBall(0.0), "max_risk": 0.05, "tighten": True, "scope": "first_step"}
    return dr.CertifiedMPC(dr.ScenarioMPC(fit.problem), fit.uncertainty, **defaults | options)
