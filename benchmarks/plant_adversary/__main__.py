"""Tests drmpc's risk figures against plants of our own. Exits with 1 if there is a finding."""

import argparse
import sys
from pathlib import Path

from joblib import Parallel, delayed

import drmpc as dr
from benchmarks.plant_adversary import judge
from benchmarks.plant_adversary.attack import attack
from benchmarks.plant_adversary.cases import make_case


def show_case(number, seed, timed):
    case = make_case(number, seed, timed)
    print(case.labels, case.source, case.ball, sep="\n")
    print(f"horizon {case.horizon}, clock {case.clock}, max_risk {case.max_risk}, {case.samples} samples")
    outcome = attack(number, seed, details=True, timed=timed)
    print(*outcome.figures, *outcome.faults, sep="\n")
    if outcome.refusal:
        print(f"Refused: {outcome.refusal}")
    return outcome.findings


def report(outcomes):
    for label in outcomes[0].labels:
        print(judge.by_family(outcomes, label).to_string(), end="\n\n")
    if not any(outcome.figures for outcome in outcomes):
        return ["No case gave a figure"]
    print(judge.by_kind(outcomes).to_string(), end="\n\n")
    found = judge.findings(outcomes)
    seconds = sum(outcome.seconds for outcome in outcomes)
    print(
        *found,
        f"{len(outcomes):,} cases in {seconds:.0f} s of processor time: {len(found)} findings",
        sep="\n",
    )
    return found


def main():
    parser = argparse.ArgumentParser("python -m benchmarks.plant_adversary", description=__doc__)
    parser.add_argument("--cases", type=int, default=2000)
    parser.add_argument("--workers", type=int, default=1)
    parser.add_argument("--seed", type=int, default=0, help="each seed has cases of its own")
    parser.add_argument(
        "--case", type=int, help="run only the case with this number, and show all its figures"
    )
    parser.add_argument(
        "--timed", action="store_true", help="give each CertifiedMPC a time limit of 0.5 to 20 ms"
    )
    options = parser.parse_args()
    if options.cases < 1:
        parser.error("--cases must be at least 1")
    print(f"Testing {Path(dr.__file__).parent}", flush=True)
    if options.case is not None:
        return int(bool(show_case(options.case, options.seed, options.timed)))
    jobs = (delayed(attack)(number, options.seed, timed=options.timed) for number in range(options.cases))
    return int(bool(report(Parallel(options.workers)(jobs))))


if __name__ == "__main__":
    sys.exit(main())
