"""Seeded random do-mpc designs against their own `make_step`, through the adapter and through the conversion.

    python -m benchmarks.adapters.random_designs [--count 300] [--first 0]

The exit code is 1 if any design behaves differently without being refused.
"""

import argparse
import sys
import time
import warnings
from collections import Counter
from typing import NamedTuple

import numpy as np

import drmpc as dr
from benchmarks.adapters.random_recipes import Recipe, build, draw_recipe
from drmpc.control.solvers.integer.containment import contained_bonmin

STEPS = 4
DISTURBANCE = 0.02  # Added to each state, so that no step is the one that the last plan foresaw
WHOLE = 1e-6  # Bonmin ends this near a whole number, and a plan has the number itself.
SAME_INPUT = 2e-3  # IPOPT stops this short of a weakly active limit, and collocation has an error of its own.


class Run(NamedTuple):
    """The steps of a `make_step` loop up to its first failed solve."""

    states: list
    inputs: list


class Result(NamedTuple):
    """Each outcome is "same", "DIFFERENT", or "refused: " with the start of the reason."""

    recipe: Recipe
    steps: int
    adapter: str
    conversion: str
    gap: float  # The largest difference of the converted problem's inputs


def own_loop(recipe):
    """do-mpc alone. The plant goes where the first branch predicts, plus a disturbance."""
    mpc = build(recipe)
    rng = np.random.default_rng(recipe.seed)
    run = Run([], [])
    x = mpc.x0.cat.full().ravel()
    for _ in range(STEPS):
        try:
            with contained_bonmin():
                u = mpc.make_step(x).ravel()
        except RuntimeError:  # Bonmin throws where IPOPT breaks down on a branch.
            break
        if not mpc.solver_stats["success"]:
            break
        run.states.append(x)
        run.inputs.append(u)
        predicted = mpc.opt_x_num_unscaled["_x", 1, 0, -1].full().ravel()
        x = predicted - DISTURBANCE * rng.uniform(size=len(x))
    return run


def largest_gap(controller, run):
    """Between the controller's inputs and the run's. Each plan is told the input that the run applied."""
    gap = 0.0
    plan = None
    for x, u in zip(run.states, run.inputs, strict=True):
        plan = controller.plan(x, previous=plan)
        if not plan.solved:
            return np.inf
        gap = max(gap, np.abs(plan.u - u).max())
        plan = plan.applied(u)
    return gap


def converted(mpc, design, recipe):
    problem = dr.problem_from_do_mpc(mpc)
    if recipe.tree == "none":
        return dr.ScenarioMPC(problem)
    policy = "shared" if recipe.tree == "open loop" else "recourse"
    return dr.ScenarioMPC(problem, design.combinations, scenarios=mpc.n_combinations, policy=policy)


def check(seed):
    recipe = draw_recipe(seed)
    run = own_loop(recipe)
    mpc = build(recipe)
    design = dr.from_do_mpc(mpc)
    is_same = largest_gap(design, run) <= (0 if recipe.integer == "none" else WHOLE) and not len(
        mpc.data["_time"]
    )
    adapter = "same" if is_same else "DIFFERENT"
    try:
        gap = largest_gap(converted(mpc, design, recipe), run)
    except ValueError as error:
        return Result(recipe, len(run.inputs), adapter, f"refused: {_reason(error)}", 0.0)
    return Result(recipe, len(run.inputs), adapter, "same" if gap <= SAME_INPUT else "DIFFERENT", gap)


def _reason(error):
    """An error that is none of the conversion's refusals is raised again."""
    reasons = {
        "reads the running controller": "a function reads the controller",
        "p_fun changes": "p_fun varies",
        "tvp_fun's forecast": "tvp_fun revises its forecast",
        "objective is not the sum": "another cost",
        "does not enforce": "other constraints",
        "takes no integer inputs": "integer inputs under recourse",
        "under open_loop": "soft limit under open_loop",
    }
    for words, reason in reasons.items():
        if words in str(error):
            return reason
    raise error


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--count", type=int, default=300)
    parser.add_argument("--first", type=int, default=0, help="the first seed")
    options = parser.parse_args(arguments)
    warnings.simplefilter("ignore")
    results = []
    for seed in range(options.first, options.first + options.count):
        results.append(check(seed))
        if "DIFFERENT" in results[-1]:
            print(results[-1], flush=True)

    print("| through | outcome | designs |\n|---|---|---|")
    for way in ("adapter", "conversion"):
        for outcome, count in Counter(getattr(result, way) for result in results).most_common():
            print(f"| {way} | {outcome} | {count} |")
    print(f"\nSteps compared: {sum(result.steps for result in results)} of {STEPS * len(results)}.")
    print(f"Largest difference of a converted problem's input: {max(result.gap for result in results):.1e}.")
    print(f"Processor time: {time.process_time():.0f} s.")
    return int(any("DIFFERENT" in result for result in results))


if __name__ == "__main__":
    sys.exit(main())
