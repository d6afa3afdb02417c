"""A certified, tightened step beside a plain one, beside do-mpc's plain one, and beside another version of drmpc.

    python -m benchmarks.assurance.certified_step [fixed default linear] [--plants NAME ...] [--before CHECKOUT]

Times are the means over warm closed-loop steps. The controllers that are compared take turns.
"""

import argparse
import contextlib
import json
import multiprocessing
import os
import signal
import statistics
import subprocess
import sys
import tracemalloc

import numpy as np

import drmpc as dr
from benchmarks.assurance import designs
from benchmarks.plants import header, line, timed

FIXED = {"samples": 5000}
STEPS = 30
PEER_SECONDS = 60.0  # Of processor time, for do-mpc's whole loop


def milliseconds(seconds):
    return f"{1e3 * seconds:,.3g} ms" if seconds < 1 else f"{1e3 * seconds:,.0f} ms"


def mean_ratio(ratios, columns, sign=""):
    line("**geometric mean**", *[""] * (columns - 2), f"**{sign}{statistics.geometric_mean(ratios):.1f}×**")


def kept_kilobytes(own, safe):
    """What each plan of a closed loop adds to the memory in use, if all are kept."""
    tracemalloc.start()
    plans = [plan for plan, _ in designs.closed_loop(own, safe, STEPS, 0)]
    with_plans, _ = tracemalloc.get_traced_memory()
    del plans
    without, _ = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    return (with_plans - without) / STEPS / 1e3


def fixed(plants, episodes, before):
    """With 5,000 samples, beside the drmpc in the checkout `before`."""
    other = subprocess.Popen(
        [sys.executable, "-P", designs.__file__],
        env=os.environ | {"PYTHONPATH": before},
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
    )
    header("plant", "met", "a kept plan", "now", "before", "gain")
    ratios = []
    for name in plants or designs.NONLINEAR:
        own, safe = designs.certified(name, **FIXED)
        times = []
        met = []
        for seed in range(episodes + 1):
            steps = list(designs.closed_loop(own, safe, STEPS, seed))
            print(json.dumps([name, FIXED, STEPS, seed]), file=other.stdin, flush=True)
            times.append([np.mean([seconds for _, seconds in steps[1:]]), float(other.stdout.readline())])
            met += [plan.verdict == "met" for plan, _ in steps]
        ours, theirs = np.mean(times[1:], axis=0)  # The first loop loads code.
        ratios.append(theirs / ours)
        kept = f"{kept_kilobytes(own, safe):.0f} kB"
        line(
            name, f"{np.mean(met):.0%}", kept, milliseconds(ours), milliseconds(theirs), f"{ratios[-1]:.1f}×"
        )
    other.communicate()
    mean_ratio(ratios, 6)


def serve_peer(connection, mpc, x0, seconds):
    """Answer each state with do-mpc's success and time. The timer ends this process, even inside IPOPT."""
    from benchmarks.control import do_mpc_peer

    peer = do_mpc_peer.controller(mpc, x0)
    signal.setitimer(signal.ITIMER_PROF, seconds)
    for _ in range(STEPS):
        _, step_seconds = timed(peer.make_step, connection.recv())
        connection.send([peer.solver_stats["success"], step_seconds])


def beside_peer(own, safe, peer_seconds):
    """For each step of one loop, our (met, plain time, certified time); and do-mpc's answers, as far as it got."""
    connection, peers_end = multiprocessing.Pipe()
    peer = multiprocessing.get_context("fork").Process(
        target=serve_peer, args=(peers_end, safe.controller, own.x0, peer_seconds)
    )
    peer.start()
    peers_end.close()
    plain = None
    ours = []
    theirs = []
    for plan, seconds in designs.closed_loop(own, safe, STEPS, 0):
        plain, plain_seconds = timed(safe.controller.plan, plan.x, previous=plain)
        ours.append([plan.verdict == "met", plain_seconds, seconds])
        with contextlib.suppress(EOFError, ConnectionError):
            connection.send(plan.x)
            theirs.append(connection.recv())
    peer.join()
    if peer.exitcode not in (0, -signal.SIGPROF):
        raise RuntimeError(f"do-mpc's process ended with the code {peer.exitcode}")
    return np.array(ours), np.array(theirs)


def default(plants, peer_seconds):
    """With default samples, beside do-mpc on the same scenarios and states.

    Where do-mpc does not finish its loop in `peer_seconds`, the ratio is that time over our whole loop's, the cold
    first step included. That is a lower bound.
    """
    header("plant", "met", "do-mpc solved", "plain", "certified", "do-mpc", "do-mpc / certified")
    ratios = []
    sign = ""
    for name in plants or designs.NONLINEAR:
        own, safe = designs.certified(name)
        list(designs.closed_loop(own, safe, STEPS, 1))
        ours, theirs = beside_peer(own, safe, peer_seconds)
        met, plain, certified = ours[1:].mean(axis=0)
        if len(theirs) == STEPS:
            share, seconds = theirs[1:].mean(axis=0)
            ratios.append(seconds / certified)
            solved = f"{share:.0%}"
            peer = milliseconds(seconds)
            ratio = f"{ratios[-1]:.0f}×"
        else:
            sign = "over "
            ratios.append(peer_seconds / ours[:, -1].sum())
            solved = f"{len(theirs)} steps in {peer_seconds:g} s"
            if len(theirs):  # One stalled solve may have taken most of the time.
                solved += f", median {milliseconds(np.median(theirs[:, 1]))}"
            peer = sign + milliseconds(peer_seconds / STEPS)
            ratio = f"{sign}{ratios[-1]:.0f}×"
        line(name, f"{met:.0%}", solved, milliseconds(plain), milliseconds(certified), peer, ratio)
    mean_ratio(ratios, 7, sign)


def linear(plants, episodes):
    """Where one calibration serves every step, beside the plain controller on the same states."""
    header("plant", "met", "plain", "certified", "and `risk` is read", "certified / plain")
    ratios = []
    for name in plants or designs.LINEAR:
        own, safe = designs.certified(name)
        records = []
        for seed in range(10 * episodes):
            plain = None
            for plan, seconds in designs.closed_loop(own, safe, STEPS, seed):
                plain, plain_seconds = timed(safe.controller.plan, plan.x, previous=plain)
                _, reading = timed(getattr, plan.certificate, "risk")
                if plan.step:
                    records.append([plan.verdict == "met", plain_seconds, seconds, seconds + reading])
        met, *times = np.mean(records, axis=0)
        ratios.append(times[1] / times[0])
        line(name, f"{met:.0%}", *map(milliseconds, times), f"{ratios[-1]:.1f}×")
    mean_ratio(ratios, 6)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tables", nargs="*", default=["fixed", "default", "linear"])
    parser.add_argument("--plants", nargs="+")
    parser.add_argument("--episodes", type=int, default=1)
    parser.add_argument("--before", default=os.path.dirname(dr.__path__[0]), help="by default this one")
    parser.add_argument("--peer-seconds", type=float, default=PEER_SECONDS)
    options = parser.parse_args()
    if "fixed" in options.tables:
        fixed(options.plants, options.episodes, options.before)
    if "default" in options.tables:
        default(options.plants, options.peer_seconds)
    if "linear" in options.tables:
        linear(options.plants, options.episodes)


if __name__ == "__main__":
    main()
