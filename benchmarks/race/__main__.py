"""Warm closed-loop steps beside acados and fatrop, all through Python.

    python -m benchmarks.race [--plants NAME ...] [--scenarios 1 10 50] [--steps 60]

Our controller has its default settings, and drives the plant. The peers get the same states, scenarios and
integration grid, and all take turns at each step. fatrop needs gcc, and runs on the nominal problem. acados runs where
`acados_template` is installed, and its fastest tuning counts. Its libblasfeo and CasADi's have the same name, so each
peer races us in a process of its own.
"""

import argparse
import importlib.util
import multiprocessing
import statistics
from concurrent.futures import ProcessPoolExecutor

from benchmarks.plants import header, line
from benchmarks.race.heat import against
from benchmarks.race.plants import PLANTS


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--plants", nargs="+", choices=PLANTS, default=list(PLANTS))
    parser.add_argument("--scenarios", nargs="+", type=int, default=[1, 10, 50])
    parser.add_argument("--steps", type=int, default=60)
    options = parser.parse_args()
    has_acados = importlib.util.find_spec("acados_template") is not None
    if not has_acados:
        print("acados is skipped, since acados_template is not installed.\n")
    heats = [("acados", scenarios) for scenarios in options.scenarios if has_acados]
    heats += [("fatrop", 1)] if 1 in options.scenarios else []

    header(
        "peer", "scenarios", "plant", "drmpc, µs", "peer, µs", "peer / drmpc", "peer solved", "inputs apart"
    )
    context = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(1, context, max_tasks_per_child=1) as fresh_process:
        for peer, scenarios in heats:
            ratios = []
            for plant in options.plants:
                result = fresh_process.submit(against, peer, plant, scenarios, options.steps).result()
                ratios.append(result.theirs / result.ours)
                times = (f"{1e6 * seconds:,.0f}" for seconds in result[:2])
                line(
                    peer,
                    scenarios,
                    plant,
                    *times,
                    f"{ratios[-1]:.2f}",
                    f"{result.solved:.0%}",
                    f"{result.apart:.0e}",
                )
            line(
                peer,
                scenarios,
                "**geometric mean**",
                "",
                "",
                f"**{statistics.geometric_mean(ratios):.2f}**",
                "",
                "",
            )


if __name__ == "__main__":
    main()
