"""What the benchmarks share: the plants of `models/`, a timed closed loop, and table rows."""

import importlib
import re
import time
from pathlib import Path

import numpy as np

import drmpc as dr

KINDS = {
    "nonlinear": ("van_der_pol", "reactor", "cart_pole", "vehicle", "motor"),
    "linear": ("masses", "building"),
}
PLANTS = KINDS["nonlinear"] + KINDS["linear"]
POLICIES = ("shared", "feedback", "recourse")


def timed(function, *arguments, **options):
    began = time.process_time()
    result = function(*arguments, **options)
    return result, time.process_time() - began


def peak_megabytes():
    """Of this process alone, on Linux. `getrusage` would include the peak of its parent."""
    return int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0]) / 1024


def design(plant, policy, scenarios):
    """The plant's module and a controller that has made its first plan."""
    module = importlib.import_module(f"models.{plant}")
    mpc = dr.ScenarioMPC(module.problem(), module.uncertainty(), scenarios=scenarios, policy=policy)
    mpc.plan(module.x0)
    return module, mpc


def closed_loop(module, mpc, steps, seed):
    """Yield each step's plan and its time. The first is a cold start."""
    problem = mpc.problem
    model = mpc.problem.model
    rng = np.random.default_rng(seed)
    draws = mpc.uncertainty.draw(model, 1, steps, rng)
    x = np.array(module.x0)
    plan = None
    for step in range(steps):
        measured = x - mpc.uncertainty.draw(model, 1, 0, rng).initial_state[:, 0]
        plan, seconds = timed(mpc.plan, measured, previous=plan)
        yield plan, seconds
        u = plan.u if plan.solved else plan.last_input
        x = model.step(x, u, draws.parameters(problem.parameters_at(step)[0], step)[:, 0])


def line(*cells):
    print("| " + " | ".join(map(str, cells)) + " |", flush=True)


def header(*cells):
    line(*cells)
    line(*["---"] * len(cells))
