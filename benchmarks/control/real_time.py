"""One iteration a step beside converged steps, each in its own closed loop on the plants of the race.

    python -m benchmarks.control.real_time

The two controllers take turns. The cost is what the plant really ran up, summed over the episodes.
"""

import statistics

import numpy as np

import drmpc as dr
from benchmarks.plants import header, line
from benchmarks.race.heat import episode
from benchmarks.race.plants import PLANTS

EPISODES = 5
STEPS = 60


def realised_cost(plans):
    """The stage costs along the states that the plans started from."""
    applied = [plan.recovery or plan for plan in plans]
    return sum(
        float(plan.problem.stage_function(plan.x, plan.u, plan.parameters[0], [], plan.last_input))
        for plan in applied
    )


def measure(plant, scenarios):
    """For the converged controller and the quick one: a step's median seconds, the cost, and the failed plans."""
    uncertainty = plant.uncertainty if scenarios > 1 else None
    controllers = [
        dr.ScenarioMPC(plant.problem, uncertainty, scenarios=scenarios, max_iterations=limit)
        for limit in (None, 1)
    ]
    steps = [
        pair
        for seed in range(EPISODES)
        for pair in zip(*(episode(mpc, plant, STEPS, seed) for mpc in controllers), strict=True)
    ]
    results = []
    for own in zip(*steps, strict=True):
        plans, seconds = zip(*own, strict=True)
        results.append((np.median(seconds), realised_cost(plans), sum(not plan.solved for plan in plans)))
    return results


def main():
    header(
        "scenarios",
        "plant",
        "converged, µs",
        "one iteration, µs",
        "its cost / converged",
        "recoveries of each",
    )
    for scenarios in (1, 10):
        ratios = []
        for name, build in PLANTS.items():
            (slow, best, lost), (quick, cost, failed) = measure(build(), scenarios)
            ratios.append(slow / quick)
            line(
                scenarios,
                name,
                f"{1e6 * slow:.0f}",
                f"{1e6 * quick:.0f}",
                f"{cost / best:.3f}",
                f"{lost}, {failed}",
            )
        line(
            scenarios,
            "**geometric mean**",
            "",
            f"**{statistics.geometric_mean(ratios):.2f}× faster**",
            "",
            "",
        )


if __name__ == "__main__":
    main()
