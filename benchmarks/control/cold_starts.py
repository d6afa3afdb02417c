"""Do we solve every problem that IPOPT solves, from random cold starts on each plant?

python -m benchmarks.control.cold_starts [--plants reactor vehicle] [--policies shared] [--starts 200]
"""

import argparse
import importlib
from collections import Counter

import numpy as np

import drmpc as dr
from benchmarks.plants import PLANTS, POLICIES, header, line, timed

COLUMNS = ("IPOPT solves", "we solve", "we miss", "fallback", "worse", "better")
SAME_COST = 1e-5


def compare(plant, policy, starts, scenarios, seed):
    """The counts of `COLUMNS`, and our median seconds for solved and for infeasible starts."""
    module = importlib.import_module(f"models.{plant}")
    problem = module.problem()
    options = {"scenarios": scenarios, "policy": policy}
    ours = dr.ScenarioMPC(problem, module.uncertainty(), **options)
    ipopt = dr.ScenarioMPC(problem, module.uncertainty(), **options, solver="ipopt")
    counts = Counter()
    seconds = {True: [], False: []}
    for x in np.random.default_rng(seed).uniform(*module.region, (starts, problem.model.nx)):
        plan, taken = timed(ours.plan, x)
        seconds[plan.solved].append(taken)
        reference = ipopt.plan(x)
        excess = (plan.cost - reference.cost) / (abs(reference.cost) + 1e-9)
        outcomes = (reference.solved, plan.solved, reference.solved and not plan.solved)
        outcomes += (plan.solved and plan.solver == "ipopt", excess > SAME_COST, excess < -SAME_COST)
        counts.update(name for name, happened in zip(COLUMNS, outcomes, strict=True) if happened)
    return [counts[name] for name in COLUMNS], [np.median(times or np.nan) for times in seconds.values()]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--plants", nargs="+", default=PLANTS, choices=PLANTS)
    parser.add_argument("--policies", nargs="+", default=POLICIES, choices=POLICIES)
    parser.add_argument("--starts", type=int, default=200)
    parser.add_argument("--scenarios", type=int, default=5)
    parser.add_argument("--seed", type=int, default=2)
    options = parser.parse_args()
    header("plant", "policy", *COLUMNS, "ms if solved", "ms if not")
    for plant in options.plants:
        for policy in options.policies:
            counts, seconds = compare(plant, policy, options.starts, options.scenarios, options.seed)
            times = [f"{1e3 * value:.1f}" if np.isfinite(value) else "" for value in seconds]
            line(plant, policy, *counts, *times)


if __name__ == "__main__":
    main()
