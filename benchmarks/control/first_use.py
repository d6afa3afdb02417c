"""The time from starting Python to a first certified plan, with nothing compiled yet and in the next process.

python -m benchmarks.control.first_use
"""

import os
import subprocess
import sys
import tempfile
import time

from benchmarks.plants import header, line

PROGRAM = """
import drmpc as dr
from models import {plant} as plant

mpc = dr.ScenarioMPC(plant.problem(), plant.uncertainty(), scenarios=10)
safe = dr.CertifiedMPC(mpc, plant.uncertainty(), ambiguity=dr.{ambiguity}, max_risk=0.05, tighten=True)
assert safe.plan(plant.x0).certificate is not None
"""
CASES = [("van_der_pol", "KLBall(0.005)"), ("van_der_pol", "MMDBall(0.01)"), ("building", "MMDBall(0.01)")]


def seconds(program, cache):
    began = time.perf_counter()
    settings = os.environ | {"NUMBA_CACHE_DIR": cache}
    subprocess.run([sys.executable, "-c", program], env=settings, check=True, stderr=subprocess.DEVNULL)
    return time.perf_counter() - began


def main():
    header("plant", "set", "first process, s", "the next, s")
    for plant, ambiguity in CASES:
        program = PROGRAM.format(plant=plant, ambiguity=ambiguity)
        with tempfile.TemporaryDirectory() as cache:
            line(plant, f"`{ambiguity}`", *(f"{seconds(program, cache):.1f}" for _ in range(2)))


if __name__ == "__main__":
    main()
