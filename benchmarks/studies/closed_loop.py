"""The speed and memory of `simulate`, beside a loop of do-mpc's controller and `Simulator`.

    python -m benchmarks.studies.closed_loop [mpc] [workers] [policy] [memory] [--repeats 3]

Times are wall time, and each line is the median of the repeats, in which the peers take turns. Only a part of
do-mpc's loop is timed, and scaled up; its set-up is left out.
"""

import argparse
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from multiprocessing import get_context

import numpy as np
from joblib.externals.loky import get_reusable_executor

import drmpc as dr
from benchmarks.plants import header, line, peak_megabytes
from models import van_der_pol

EPISODES = 200
STEPS = 30
SCENARIOS = 20
PEER_EPISODES = 2
PEER_STEPS = 2000


def seconds(function, *arguments, **options):
    began = time.perf_counter()
    function(*arguments, **options)
    return time.perf_counter() - began


def scenario_mpc():
    return dr.ScenarioMPC(van_der_pol.problem(), van_der_pol.uncertainty(), scenarios=SCENARIOS)


def study(controller, episodes=EPISODES, steps=STEPS, **options):
    arguments = {"x0": van_der_pol.x0, "steps": steps, "episodes": episodes, "progress": False}
    return dr.simulate(controller, van_der_pol.uncertainty(), **arguments, **options)


def peer_loop(mpc, errors, tuned):
    """The seconds that do-mpc takes for the episodes with these (episode, step, nx) errors of the state."""
    from benchmarks.control import do_mpc_peer

    total = 0.0
    for episode in errors:
        controller = do_mpc_peer.controller(mpc, van_der_pol.x0, tuned=tuned)
        plant = do_mpc_peer.simulator(mpc.problem.model, van_der_pol.x0)
        x = np.array(van_der_pol.x0)[:, None]
        began = time.perf_counter()
        for error in episode:
            x = plant.make_step(controller.make_step(x - error[:, None]))
        total += time.perf_counter() - began
    return total


def mpc(repeats):
    controller = scenario_mpc()
    run = study(controller, PEER_EPISODES)["controller"]
    errors = run.states[:, :-1] - run.estimates
    scale = EPISODES / PEER_EPISODES
    turns = [
        (
            seconds(study, controller),
            *(scale * peer_loop(controller, errors, tuned) for tuned in (False, True)),
        )
        for _ in range(repeats)
    ]
    ours, default, tuned = np.median(turns, axis=0)
    header(f"{EPISODES} episodes of {STEPS} steps", "seconds", "speed-up")
    line("drmpc", f"{ours:.2f}", "")
    line(f"do-mpc, from {PEER_EPISODES} episodes", f"{default:.0f}", f"{default / ours:.0f}×")
    line("do-mpc with a tuned IPOPT, likewise", f"{tuned:.0f}", f"{tuned / ours:.0f}×")


def workers(repeats, sizes=(EPISODES, 5 * EPISODES)):
    controller = scenario_mpc()
    study(controller, 2)
    header("episodes", "one worker, s", "two, with their start, s", "gain", "two, already started, s", "gain")
    for episodes in sizes:
        turns = []
        for _ in range(repeats):
            turns.append([seconds(study, controller, episodes, workers=count) for count in (1, 2, 2)])
            get_reusable_executor(reuse=True).shutdown(wait=True)
        one, cold, warm = np.median(turns, axis=0)
        line(episodes, f"{one:.2f}", f"{cold:.2f}", f"{one / cold:.2f}×", f"{warm:.2f}", f"{one / warm:.2f}×")


def feedback(x):
    return 9.0 - 6.0 * x[0] - 4.0 * x[1]


def policy(repeats):
    from benchmarks.control import do_mpc_peer

    problem = van_der_pol.problem()

    def peer():
        plant = do_mpc_peer.simulator(problem.model, van_der_pol.x0)
        x = np.array(van_der_pol.x0)[:, None]
        began = time.perf_counter()
        for _ in range(PEER_STEPS):
            x = plant.make_step(feedback(x)[:, None])
        return (time.perf_counter() - began) * 1e6 / PEER_STEPS

    header("a million plant steps", "drmpc, s", f"do-mpc, from {PEER_STEPS} steps, s", "speed-up")
    for episodes, batched, timed in (
        (10_000, False, 100),
        (1_000, False, 1_000),
        (1_000, True, 1_000),
        (1, False, 20_000),
    ):
        controller = dr.from_policy(feedback, problem, batched=batched)
        scale = 1e6 / (episodes * timed)
        study(controller, 2)
        turns = [(scale * seconds(study, controller, episodes, timed), peer()) for _ in range(repeats)]
        ours, theirs = np.median(turns, axis=0)
        shape = f"{episodes:,} × {1_000_000 // episodes:,}{', batched=True' * batched}"
        line(
            shape + f", from {timed:,} steps" * (scale > 1),
            f"{ours:.2f}",
            f"{theirs:.0f}",
            f"{theirs / ours:.0f}×",
        )


def study_memory(certified):
    """Of a process that runs 10,000 episodes into a folder, and writes their report."""
    controller = scenario_mpc()
    if certified:
        options = {"ambiguity": dr.MMDBall(0.01), "max_risk": 0.05, "tighten": True}
        controller = dr.CertifiedMPC(controller, van_der_pol.uncertainty(), **options)
    with tempfile.TemporaryDirectory() as folder:
        study(controller, 10_000, 1 if certified else STEPS, out=folder).report(f"{folder}/report.html")
    return peak_megabytes()


def memory(repeats):
    header("10,000 episodes, stored and reported", "peak memory, MB")
    for certified, label in ((False, f"scenario MPC, {STEPS} steps"), (True, "tightened, 1 step")):
        with ProcessPoolExecutor(1, get_context("spawn")) as process:
            line(label, f"{process.submit(study_memory, certified).result():.0f}")


def main():
    parts = {part.__name__: part for part in (mpc, workers, policy, memory)}
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("parts", nargs="*", help=f"of {', '.join(parts)}; by default all")
    parser.add_argument("--repeats", type=int, default=1)
    parser.add_argument("--episodes", type=int, nargs="+", help="the sizes of study for the part workers")
    options = parser.parse_args()
    if options.episodes:
        parts["workers"] = partial(workers, sizes=options.episodes)
    if unknown := set(options.parts) - set(parts):
        parser.error(f"unknown parts: {', '.join(unknown)}")
    for name in options.parts or parts:
        parts[name](options.repeats)
        print()


if __name__ == "__main__":
    main()
