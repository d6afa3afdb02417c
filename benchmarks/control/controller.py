"""A warm closed-loop step of `ScenarioMPC` beside do-mpc's, default and tuned, on the same scenarios and
states.

    python -m benchmarks.control.controller [--kinds linear] [--plants masses] [--policies shared] [--scenarios 10 50]

Our controller drives the plant, and each peer solves the same problem right after it. Times are this
process's CPU time. A peer's solve empties the caches, so our steps are also timed alone. Our build time
includes the model, the problem and the first plan; do-mpc's is its set-up alone.
"""

import argparse
import itertools
from typing import NamedTuple

import numpy as np

from benchmarks.control import do_mpc_peer
from benchmarks.plants import KINDS, PLANTS, closed_loop, design, header, line, timed

TAIL_EPISODES = 10
HEADER = (
    "plant | policy | scenarios | ours ms | alone ms | alone 99th | do-mpc ms | tuned ms | speed-up | "
    "over tuned | "
    "our build ms | do-mpc build s | failed: ours, do-mpc, tuned"
)


class Case(NamedTuple):
    step: np.ndarray  # Mean seconds of ours, default and tuned.
    alone: np.ndarray  # Our warm steps in closed loops with no peer in between.
    build: tuple[float, float]
    failed: np.ndarray


def measure(plant, policy, scenarios, steps):
    design(plant, policy, 2)  # Loads the compiled kernels and the plant's imports.
    (module, mpc), our_build = timed(design, plant, policy, scenarios)
    peer, peer_build = timed(do_mpc_peer.controller, mpc, module.x0)
    peers = (peer, do_mpc_peer.controller(mpc, module.x0, tuned=True))
    times = []
    solved = []
    for plan, seconds in closed_loop(module, mpc, steps + 1, seed=0):
        for peer in peers:
            peer.u0 = plan.last_input
        times.append([seconds, *(timed(peer.make_step, plan.x)[1] for peer in peers)])
        solved.append([plan.solved, *(peer.solver_stats["success"] for peer in peers)])
    episodes = [
        [t for _, t in closed_loop(module, mpc, steps + 1, seed)][1:] for seed in range(TAIL_EPISODES)
    ]
    failed = np.logical_not(solved).sum(axis=0)
    return Case(np.mean(times[1:], axis=0), np.ravel(episodes), (our_build, peer_build), failed)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kinds", nargs="+", default=list(KINDS), choices=KINDS)
    parser.add_argument("--plants", nargs="+", choices=PLANTS)
    parser.add_argument(
        "--policies", nargs="+", default=["shared", "recourse"], choices=["shared", "recourse"]
    )
    parser.add_argument("--scenarios", nargs="+", type=int, default=[10, 50])
    parser.add_argument("--steps", type=int, default=8, help="warm steps of the closed loop")
    options = parser.parse_args()
    header(*HEADER.split(" | "))
    summaries = []
    for kind, policy, scenarios in itertools.product(options.kinds, options.policies, options.scenarios):
        ratios = []
        for plant in (plant for plant in KINDS[kind] if plant in (options.plants or KINDS[kind])):
            case = measure(plant, policy, scenarios, options.steps)
            ours = case.step[0]
            peers = case.step[1:]
            ratios.append(peers / ours)
            line(
                *(
                    plant,
                    policy,
                    scenarios,
                    f"{1e3 * ours:.2f}",
                ),
                *(f"{1e3 * seconds:.2f}" for seconds in (case.alone.mean(), np.percentile(case.alone, 99))),
                *(f"{1e3 * seconds:,.0f}" for seconds in peers),
                *(f"{ratio:,.0f}×" for ratio in ratios[-1]),
                *(f"{1e3 * case.build[0]:.0f}", f"{case.build[1]:.1f}", ", ".join(map(str, case.failed))),
            )
        if ratios:
            default, tuned = np.exp(np.log(ratios).mean(axis=0))
            summaries.append(
                f"{kind} {policy}, {scenarios} scenarios, geometric mean of {len(ratios)} plants: "
                f"{default:,.0f}×, {tuned:,.0f}× over tuned"
            )
    print("", *summaries, sep="\n")


if __name__ == "__main__":
    main()
