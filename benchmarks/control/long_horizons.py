"""Long horizons and many states, and the time that building a controller takes.

    python -m benchmarks.control.long_horizons [large] [growth] [crossover] [building]

Each row has a process of its own. acados runs beside the nominal rows of "large" where `acados_template` is installed.
"""

import argparse
import importlib.util
import multiprocessing
import statistics
import tempfile
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path
from unittest.mock import patch

import numpy as np

import drmpc as dr
from benchmarks.control.long_plants import chain, rod
from benchmarks.plants import header, line, peak_megabytes, timed
from benchmarks.race.heat import stacked_solution
from benchmarks.race.peers import ACADOS_TUNINGS, Acados
from benchmarks.race.stacked import Stacked
from drmpc.control.solvers import work
from drmpc.control.solvers.stages import Stages

PLANTS = {
    "chain": chain,
    "rod": rod,
    "cubic chain": partial(chain, cubic=1.0),
    "reacting rod": partial(rod, reaction=0.2),
}
STEPS = 10  # Warm ones
ACTIVE = 1e-6  # A limit is active within this distance.
HAS_ACADOS = importlib.util.find_spec("acados_template") is not None
LARGE = [(name, inputs, {}) for name in PLANTS for inputs in (5, 50)]
LARGE += [
    ("rod", 100, {}),
    ("chain", 5, {"scenarios": 1000}),
    ("rod", 50, {"scenarios": 1000}),
    ("chain", 25, {"scenarios": 1000, "policy": "feedback"}),
    ("rod", 50, {"scenarios": 1000, "policy": "feedback"}),
]
GROWTH = [(40, horizon) for horizon in (100, 300, 1000)] + [(states, 100) for states in (100, 200)]
CROSSOVER = [(2, 1, 100), (2, 1, 400), (12, 3, 30), (12, 3, 120), (40, 10, 20), (40, 10, 60), (100, 2, 30)]
DESIGNS = Path(__file__).resolve().parents[2] / "controllers"


def in_new_process(function, *arguments):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        return process.submit(function, *arguments).result()


def states_along(plant, plans):
    """Yield each step's state, under the plant's noise and the input of the last of `plans`."""
    model = plant.problem.model
    draws = plant.uncertainty.draw(model, 1, STEPS, 1)
    x = plant.x0
    yield x
    for step in range(STEPS):
        assert plans[-1].solved, plans[-1].message
        x = model.step(x, plans[-1].u, draws.parameters(model.nominal, step)[:, 0])
        yield x


def closed_loop(name, size, options):
    """A controller, its plans, the seconds until the first and for each later one, and the peak memory."""
    plant, stating = timed(PLANTS[name], *size)
    mpc, building = timed(dr.ScenarioMPC, plant.problem, plant.uncertainty if options else None, **options)
    plans = [None]
    times = []
    for x in states_along(plant, plans):
        plan, seconds = timed(mpc.plan, x, previous=plans[-1])
        plans.append(plan)
        times.append(seconds)
    return mpc, plans[1:], stating + building + times[0], times[1:], peak_megabytes()


def active_limits(plan):
    problem = plan.problem
    to_bounds = np.minimum(plan.inputs - problem.input_lower, problem.input_upper - plan.inputs)
    return f"{(plan.margins > -ACTIVE).sum():,} / {(to_bounds < ACTIVE).sum():,}"


def beside_acados(mpc, plans):
    """Its median step from the same states, and how far its inputs lie from ours, as a share of their range.

    gcc takes many minutes to optimise a model of this size. So it does not, and the time in the model is left out.
    """
    problem = mpc.problem
    stacked = Stacked(mpc, plans[-1].substeps)
    times = []
    apart = []
    with tempfile.TemporaryDirectory() as folder, patch("benchmarks.race.peers.FLAGS", "-O0"):
        peer = Acados(stacked, ACADOS_TUNINGS["HPIPM"], Path(folder) / "long", plans[0].x)
        peer.start_from(*stacked_solution(plans[0]))
        for plan in plans[1:]:
            u, seconds = timed(peer.step, stacked.first_state(plan.x, plan.last_input))
            seconds *= 1 - peer.solver.get_stats("time_lin") / peer.solver.get_stats("time_tot")
            times.append(seconds if peer.has_solved() else np.inf)
            apart.append(np.abs((u - plan.u) / (problem.input_upper - problem.input_lower)).max())
    return f"{statistics.median(times):.2f}", f"{statistics.median(apart):.0e}"


def large_row(name, inputs, options):
    mpc, plans, first, warm, megabytes = closed_loop(name, (100, inputs, 100), options)
    has_peer = not options and HAS_ACADOS
    return (
        name,
        inputs,
        f"{mpc.scenarios:,}, {mpc.policy}" if options else "nominal",
        active_limits(plans[-1]),
        f"{first:.1f}",
        f"{statistics.median(warm):.2f}",
        f"{max(warm):.2f}",
        f"{megabytes:.0f}",
        *(beside_acados(mpc, plans) if has_peer else ("", "")),
    )


def large():
    if not HAS_ACADOS:
        print("acados is skipped, since acados_template is not installed.\n")
    ours = ("active rows / bounds", "to first plan, s", "warm step, s", "slowest, s", "MB")
    header("plant", "inputs", "scenarios", *ours, "acados, s", "inputs apart")
    for case in LARGE:
        line(*in_new_process(large_row, *case))


def growth_row(name, states, horizon):
    _, _, first, warm, megabytes = closed_loop(name, (states, 10, horizon), {})
    return name, states, f"{horizon:,}", f"{first:.1f}", f"{statistics.median(warm):.3f}", f"{megabytes:,.0f}"


def growth():
    header("plant", "states", "horizon", "to first plan, s", "warm step, s", "MB")
    for name in ("chain", "cubic chain"):
        for size in GROWTH:
            line(*in_new_process(growth_row, name, *size))


def crossover_row(name, size):
    """Both ways take turns at each step."""
    plant = PLANTS[name](*size)
    controllers = []
    for riccati in (False, True):
        with patch.object(work, "prefers_riccati", return_value=riccati):
            controllers.append(dr.ScenarioMPC(plant.problem))
    plans = [None, None]
    times = [[], []]
    for x in states_along(plant, plans):
        for index, mpc in enumerate(controllers):
            plans[index], seconds = timed(mpc.plan, x, previous=plans[index])
            times[index].append(seconds)
    cells = [f"{1e3 * statistics.median(seconds[1:]):.1f}" for seconds in times]
    chosen = work.prefers_riccati(Stages(plant.problem, bound_rows=False, has_cost=True))
    cells[chosen] = f"**{cells[chosen]}**"
    return cells


def crossover():
    names = ("chain", "cubic chain")
    header(
        "states",
        "inputs",
        "horizon",
        *(f"{name}, {way}" for name in names for way in ("condensed", "Riccati")),
    )
    for size in CROSSOVER:
        line(*size, *(cell for name in names for cell in in_new_process(crossover_row, name, size)))


def building_row(path):
    """A design builds all of its controllers as it loads. The first one also pays for Numba's start."""
    design, loading = timed(dr.load_design, path)
    x = np.atleast_2d(design.x0)[0]
    firsts = [f"{name} {timed(mpc.plan, x)[1]:.2f}" for name, mpc in design.controllers.items()]
    return path.stem, f"{loading:.2f}", ", ".join(firsts)


def building():
    header("design", "loading, s", "each controller's first plan, s")
    for path in sorted(DESIGNS.glob("*.py")):
        if path.stem != "battery":  # It fits a model to a log first.
            line(*in_new_process(building_row, path))


def main():
    parts = {part.__name__: part for part in (large, growth, crossover, building)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", metavar="PART")
    names = parser.parse_args().parts or list(parts)
    if unknown := [name for name in names if name not in parts]:
        parser.error(f"no part {', '.join(unknown)}. Known: {', '.join(parts)}")
    in_new_process(fill_numba_cache)
    for name in names:
        print(f"\n### {name}\n")
        parts[name]()


def fill_numba_cache():
    for size in ((2, 1, 10), (2, 1, 400), (20, 10, 60)):
        for name in ("chain", "cubic chain"):
            closed_loop(name, size, {})


if __name__ == "__main__":
    main()
