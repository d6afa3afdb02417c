"""python -m benchmarks.adversary [--cases 10000] [--first 0]. Exits with 1 if any case shows a fault."""

import argparse
import signal
import sys

import numpy as np
import pandas as pd

from benchmarks.adversary.attack import attack
from benchmarks.adversary.cases import make_case


class OverTime(BaseException):
    """Not an Exception, so that nothing on the way up swallows it."""


def interrupt(*_):
    raise OverTime


def record(seed, seconds):
    """One row of results. A fault is printed at once."""
    case = make_case(seed)
    row = {"seed": seed, "function": case.function, "set": case.family, **case.labels}
    row |= {"confident": "confidence" in case.options, "faults": "", "over_time": False}
    try:
        signal.setitimer(signal.ITIMER_PROF, seconds)
        try:
            outcome = attack(seed)
        finally:
            signal.setitimer(signal.ITIMER_PROF, 0)
        row |= {name: value for name, value in vars(outcome).items() if name != "case"}
        row["faults"] = "; ".join(outcome.faults)
    except OverTime:
        row["over_time"] = True
    except Exception as error:
        row["faults"] = repr(error)
    if row["faults"]:
        print(f"seed {seed}: {case.function}, {case.ambiguity!r}, {case.labels}: {row['faults']}", flush=True)
    return row


def strength(frame, by):
    """Reach is the share of the way from the centre's own figure to `upper` that the adversary covers unaided."""
    room = frame.upper - frame.empirical
    open_ = ~frame.confident & np.isfinite(room) & (room > 1e-6 * frame.empirical.abs())
    reach = ((frame.blind - frame.empirical) / room).where(open_)
    table = frame.assign(reach=reach, near=(reach >= 0.99).where(open_).astype(float)).groupby(by)
    return pd.DataFrame(
        {
            "cases": table.size(),
            "faults": table.faults.agg(lambda texts: (texts != "").sum()),
            "with room": table.reach.count(),
            "median reach": table.reach.median(),
            "within 1%": table.near.mean(),
        }
    ).round(4)


def report(frame):
    for by in ("set", "function", "support", "dimension"):
        print(strength(frame, by), end="\n\n")
    confident = frame[frame.confident & ~frame.over_time]
    print(f"{len(frame):,} cases, {(frame.faults != '').sum()} with a fault")
    print(
        f"{np.isinf(frame.upper).sum():,} infinite bounds, {frame.dual_checked.sum():,} dual functions checked"
    )
    print(f"At 95% confidence {confident.missed.sum()} of {len(confident):,} bounds were under the truth")
    print(f"Stopped for time: seeds {frame.seed[frame.over_time].tolist()}")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cases", type=int, default=10_000)
    parser.add_argument("--first", type=int, default=0, help="the first seed")
    parser.add_argument(
        "--seconds", type=float, default=3, help="processor time after which a case is stopped"
    )
    parser.add_argument("--out", help="a CSV file for one row per case")
    options = parser.parse_args()
    signal.signal(signal.SIGPROF, interrupt)
    for seed in range(20):  # Compiling and importing are not counted against a case.
        attack(seed)
    seeds = range(options.first, options.first + options.cases)
    frame = pd.DataFrame([record(seed, options.seconds) for seed in seeds])
    if options.out:
        frame.to_csv(options.out, index=False)
    report(frame)
    return int((frame.faults != "").any())


if __name__ == "__main__":
    sys.exit(main())
