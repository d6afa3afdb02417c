"""Time and peak memory of a warm step as the scenarios grow to 2,000. Each row has a process of its own.

python -m benchmarks.control.many_scenarios [--plants reactor] [--policies recourse]
"""

import argparse
import itertools
from concurrent.futures import ProcessPoolExecutor

import numpy as np

from benchmarks.plants import PLANTS, POLICIES, closed_loop, design, header, line, peak_megabytes

COUNTS = (250, 500, 1000, 2000)


def measure(plant, policy, steps):
    cells = []
    failed = 0
    for count in COUNTS:
        run = [
            (plan.solved, seconds)
            for plan, seconds in closed_loop(*design(plant, policy, count), steps + 1, seed=0)
        ]
        solved, seconds = np.transpose(run)
        cells.append(f"{1e3 * seconds[1:].mean():.1f}")
        failed += int((solved == 0).sum())
    return *cells, f"{peak_megabytes():.0f}", failed


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--plants", nargs="+", default=["van_der_pol", "reactor", "masses"], choices=PLANTS)
    parser.add_argument("--policies", nargs="+", default=POLICIES, choices=POLICIES)
    parser.add_argument("--steps", type=int, default=5)
    options = parser.parse_args()
    header("plant", "policy", *(f"ms at {count:,}" for count in COUNTS), "peak MB", "infeasible steps")
    with ProcessPoolExecutor(1, max_tasks_per_child=1) as pool:
        for plant, policy in itertools.product(options.plants, options.policies):
            line(plant, policy, *pool.submit(measure, plant, policy, options.steps).result())


if __name__ == "__main__":
    main()
