import math
import os
import subprocess
import sys
from pathlib import Path

import pytest


def run(script, **environment):
    return subprocess.run(
        [sys.executable, "-W", "error", "-c", script],
        capture_output=True,
        text=True,
        cwd=Path(__file__).parent.parent,
        env=os.environ | environment,
    )


def test_the_import_is_quiet_and_light():
    heavy = {"cvxpy", "do_mpc", "matplotlib", "pandas", "scipy.stats"}
    script = f"import sys, drmpc; print(sorted({heavy} & set(sys.modules)), end='')"
    done = run(script)
    assert (done.returncode, done.stdout, done.stderr) == (0, "[]", "")


def test_a_certified_plan_without_the_compiler():
    script = """
import drmpc as dr
model = dr.Model.discrete(lambda v: {"x": v.x - v.x**3 + v.u + v.w}, states=["x"], inputs=["u"], parameters={"w": 0})
problem = dr.ControlProblem(model, 2, stage_cost=lambda v: (v.x - 2) ** 2, state_bounds={"x": (None, 1)})
noise = dr.Uncertainty(per_step={"w": lambda rng, count: rng.normal(0, 0.1, count)})
safe = dr.CertifiedMPC(dr.ScenarioMPC(problem), noise, ambiguity=dr.MMDBall(0.01), max_risk=0.05, samples=100)
plan = safe.plan([0.0])
print(plan.u[0], plan.certificate.empirical["x_upper"][0], dr.LaplaceKernel(1.0)([0.0], [2.0]).item())
"""
    done = run(script, NUMBA_DISABLE_JIT="1")
    assert (done.returncode, done.stderr) == (0, "")
    u, violating, kernel = map(float, done.stdout.split())
    assert u == pytest.approx(1)  # Right onto the limit, which half of the samples then pass
    assert violating == pytest.approx(0.5, abs=0.15)
    assert kernel == pytest.approx(math.exp(-2))
