"""Certified designs with default settings, and a closed loop that times them.

Run as a script, it times the drmpc that is on the path for `certified_step`. So it uses nothing but the public names.
"""

import importlib
import json
import runpy
import sys
import time
from pathlib import Path

import numpy as np

import drmpc as dr

_RACE = runpy.run_path(str(Path(__file__).parents[1] / "race" / "plants.py"))
NONLINEAR = tuple(_RACE["PLANTS"])
LINEAR = ("masses", "building")


def plant(name):
    if name in NONLINEAR:
        return _RACE["PLANTS"][name]()
    module = importlib.import_module(f"models.{name}")
    return _RACE["Plant"](module.problem(), module.uncertainty(), module.x0)


def certified(name, **options):
    """The plant and its tightened controller. The unicycle's is that of `controllers/unicycle.py`."""
    own = plant(name)
    if name == "unicycle":
        mpc = dr.ScenarioMPC(own.problem)
        asked = {"ambiguity": dr.KLBall(0), "max_joint_risk": 1e-3}
    else:
        mpc = dr.ScenarioMPC(own.problem, own.uncertainty)
        asked = {"ambiguity": dr.MMDBall(0.01), "max_risk": 0.05}
    return own, dr.CertifiedMPC(mpc, own.uncertainty, **asked | {"tighten": True} | options)


def closed_loop(own, controller, steps, seed, clock=time.process_time):
    """Yield each step's plan, and what the `clock` gained during it."""
    model = own.problem.model
    draws = own.uncertainty.draw(model, 1, steps, seed)
    x = np.array(own.x0, float)
    plan = None
    for step in range(steps):
        began = clock()
        plan = controller.plan(x, previous=plan)
        yield plan, clock() - began
        plan = plan if plan.solved else plan.recovery
        x = model.step(x, plan.u, draws.parameters(own.problem.parameters_at(step)[0], step)[:, 0])


def serve():
    """For each line of [plant, options, steps, seed], print the mean time of a warm step in one closed loop."""
    designs = {}
    for request in sys.stdin:
        name, options, steps, seed = json.loads(request)
        if name not in designs:
            designs[name] = certified(name, **options)
        times = [seconds for _, seconds in closed_loop(*designs[name], steps, seed)]
        print(np.mean(times[1:]), flush=True)


if __name__ == "__main__":
    serve()
