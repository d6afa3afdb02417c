"""Certified steps under a time limit, by the wall clock.

    python -m benchmarks.assurance.deadline [--plants NAME ...] [--limits MILLISECONDS ...] [--episodes 3]

Every step of each closed loop counts, the first one too. A step is late if it takes over 1.5 times the limit. On a busy
machine the system suspends some steps, so those that it left alone are also counted apart. It needs Linux for that.
"""

import argparse
import resource
import time
from collections import Counter

import numpy as np

from benchmarks.assurance import designs
from benchmarks.plants import header, line

STEPS = 30
LATE = 1.5


def clocks():
    """The wall time, and how often the system has suspended this thread."""
    return np.array([time.perf_counter(), resource.getrusage(resource.RUSAGE_THREAD).ru_nivcsw])


def measure(name, limit, episodes):
    """The seconds to prepare, and for each step: its share of the limit, whether it was suspended, and its plan."""
    own, safe = designs.certified(name, time_limit=limit)
    began = time.process_time()
    safe.prepare(own.x0)
    preparing = time.process_time() - began
    records = []
    for seed in range(episodes):
        for plan, (seconds, suspensions) in designs.closed_loop(own, safe, STEPS, seed, clocks):
            applied = plan.recovery or plan
            certificate = applied.certificate
            facts = [plan.solved, applied.verdict == "met", certificate.samples]
            records.append([seconds / limit, suspensions > 0, *facts])
    return preparing, np.array(records)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--plants", nargs="+", default=[*designs.NONLINEAR, *designs.LINEAR, "unicycle"])
    parser.add_argument("--limits", nargs="+", type=float, default=[2, 5, 10, 20, 50])
    parser.add_argument("--episodes", type=int, default=3)
    options = parser.parse_args()
    header(
        "plant",
        "limit",
        "prepare",
        "late",
        "late, left alone",
        "longest, left alone",
        "solved",
        "met",
        "samples",
    )
    totals = Counter()
    for name in options.plants:
        for limit in options.limits:
            preparing, records = measure(name, limit / 1e3, options.episodes)
            shares, suspended, solved, met, samples = records.T
            alone = shares[suspended == 0]
            counts = {"late": (shares > LATE).sum(), "all": len(shares)}
            counts |= {"late alone": (alone > LATE).sum(), "alone": len(alone)}
            totals.update(counts)
            line(
                name,
                f"{limit:g} ms",
                f"{preparing:.1f} s",
                f"{counts['late']} of {counts['all']}",
                f"{counts['late alone']} of {counts['alone']}",
                f"{alone.max(initial=0):.2f}×",
                f"{solved.mean():.0%}",
                f"{met.mean():.0%}",
                f"{np.median(samples):,.0f}",
            )
    print(
        f"\nLate: {totals['late']} of {totals['all']}, and {totals['late alone']} of {totals['alone']} left alone"
    )


if __name__ == "__main__":
    main()
