"""Certifies every MPC example of do-mpc along its own loop, and checks the rollouts against its Simulator.

python -m benchmarks.adapters.do_mpc_examples PATH_OF_A_DO_MPC_CHECKOUT [--only NAME ...] [--steps MOST]

The exit code is 1 if `from_do_mpc` does not repeat an example's own inputs.
"""

import argparse
import sys
import warnings
from collections import Counter
from dataclasses import replace
from time import process_time
from typing import NamedTuple

import numpy as np

import drmpc as dr
from benchmarks.adapters.do_mpc_gallery import EXAMPLES, Plant, build, quiet
from benchmarks.plants import header, line
from drmpc._shared.text import percent

SAMPLES = 2000
STANDARD = {"ambiguity": dr.MMDBall(radius=0.01), "max_risk": 0.05, "samples": SAMPLES}
RISK_COLUMNS = ("constraints found", "scope", "worst risk", "verdicts, by step")
TIME_COLUMNS = (
    "solve, ms",
    "certify, ms",
    "certify / solve",
    "error, one step",
    "error, horizon",
    "sampling",
)


class Measured(NamedTuple):
    """One example's cells in the two tables."""

    risks: list
    times: list
    has_same_inputs: bool


def timed(function, *arguments):
    started = process_time()
    return function(*arguments), process_time() - started


def own_loop(mpc, example, steps):
    """The user's loop on the nominal plant with our one line: its plans, and the two times at each step."""
    check = dr.watch_do_mpc(mpc, example.uncertainty, **STANDARD, **example.added)
    plant = Plant(mpc)
    x = np.array(example.x0, dtype=float)
    plans = []
    times = []
    for _ in range(steps):
        u, solving = timed(mpc.make_step, x)
        plan, certifying = timed(check)
        x = plant.run(x, u.T, plan.parameters)[0]
        # A certificate holds all its samples, so only its worst entry is kept.
        plans.append(replace(plan, certificate=plan.certificate and plan.certificate.worst))
        times.append((solving, certifying))
    return plans, np.array(times[1:])


def same_inputs(controller, plans):
    """Whether the wrapped design repeats the first inputs of the loop, bit for bit."""
    previous = None
    for plan in plans[:5]:
        previous = controller.plan(plan.x, previous=previous)
        if not (plan.solved and previous.solved):
            return plan.status is previous.status
        if not np.array_equal(previous.u, plan.u):
            return False
    return True


def errors(mpc, example, plans):
    """The largest difference from the Simulator, relative to each state's size: after a step, and overall."""
    plant = Plant(mpc, 1e-12)
    worst = np.zeros(2)
    for plan in plans[:: len(plans) // 3 + 1]:
        horizon = plan.problem.horizon
        draws = example.uncertainty.draw(plan.problem.model, 4, horizon, plan.step)
        ours = plan.rollout(draws).states[1:]
        theirs = plant.replay(plan, draws, horizon)
        size = np.abs(theirs).max(axis=(0, 2), keepdims=True)
        relative = np.abs(ours - theirs) / np.maximum(size, 1e-6 * size.max())
        worst = np.maximum(worst, [relative[0].max(), relative.max()])
    return worst


def sampling_ratio(mpc, example, plan):
    """How many times faster our samples of the whole horizon are. The Simulator's time is from 10 of them."""
    model = plan.problem.model
    horizon = plan.problem.horizon
    plant = Plant(mpc)
    ours = []
    theirs = []
    for seed in range(3):
        ours.append(
            timed(lambda s: plan.rollout(example.uncertainty.draw(model, SAMPLES, horizon, s)), seed)[1]
        )
        theirs.append(
            timed(plant.replay, plan, example.uncertainty.draw(model, 10, horizon, seed), horizon)[1]
        )
    return np.median(theirs) / 10 * SAMPLES / np.median(ours)


def measure(checkout, name, most_steps):
    example = EXAMPLES[name]
    mpc = build(checkout, name)
    controller = dr.from_do_mpc(mpc, **example.added)
    plans, times = own_loop(mpc, example, min(example.steps, most_steps))
    solved = [plan for plan in plans if plan.solved]
    row, _, risk = max((plan.certificate for plan in solved), key=lambda worst: worst[2])
    kinds = Counter(("soft " if one.penalty else "") + one.kind for one in controller.constraints.values())
    solving, certifying = times.mean(axis=0)
    risk_cells = [
        ", ".join(f"{count} {kind}" for kind, count in kinds.items()),
        solved[0].scope.replace("_", " "),
        f"{percent(risk)} `{row}`",
        ", ".join(f"{count} {kind}" for kind, count in Counter(plan.verdict.kind for plan in plans).items()),
    ]
    time_cells = [
        f"{1e3 * solving:.0f}",
        f"{1e3 * certifying:.1f}",
        f"{certifying / solving:.2f}",
        *(f"{error:.0e}" for error in errors(mpc, example, solved)),
        f"{sampling_ratio(mpc, example, solved[len(solved) // 2]):.0f}×",
    ]
    return Measured(risk_cells, time_cells, same_inputs(controller, plans))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("checkout")
    parser.add_argument("--only", nargs="+", choices=EXAMPLES, default=list(EXAMPLES))
    parser.add_argument("--steps", type=int, default=1000, help="cut each example's loop to this many")
    arguments = parser.parse_args()
    warnings.simplefilter("ignore")  # Failed solves are counted as "no plan".
    header("example", *RISK_COLUMNS)
    measured = {}
    for name in arguments.only:
        try:
            with quiet():
                measured[name] = measure(arguments.checkout, name, arguments.steps)
        except ModuleNotFoundError as error:
            line(name, f"skipped, since it needs {error.name}")
        else:
            line(name, *measured[name].risks)
    print()
    header("example", *TIME_COLUMNS)
    for name, result in measured.items():
        line(name, *result.times)
    different = [name for name, result in measured.items() if not result.has_same_inputs]
    print(f"\nExamples on which from_do_mpc gave other inputs: {', '.join(different) or 'none'}.")
    return int(bool(different))


if __name__ == "__main__":
    sys.exit(main())
