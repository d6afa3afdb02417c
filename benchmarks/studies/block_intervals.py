"""Counts how often the interval by blocks holds the true rate of one long run.

    python -m benchmarks.studies.block_intervals [--runs 1000] [--steps 6570]

Each series of margins is stationary, and its rate of violations is known in closed form.
"""

import argparse
from functools import partial

import numpy as np
from scipy import signal, stats

from drmpc.risk.statistics.blocks import rate_by_blocks


def remembering(rng, steps, rate, memory):
    """A normal autoregression, whose correlation falls by a factor e in `memory` steps."""
    kept = np.exp(-1 / memory) if memory else 0.0
    values, _ = signal.lfilter(
        [np.sqrt(1 - kept**2)], [1, -kept], rng.normal(size=steps), zi=[kept * rng.normal()]
    )
    return values - stats.norm.isf(rate)


def seasonal(rng, steps, rate, memory):
    """Independent noise, and a tenth of the variance in a slow drift."""
    drift = remembering(rng, steps, 0.5, memory)
    return np.sqrt(0.1) * drift + np.sqrt(0.9) * rng.normal(size=steps) - stats.norm.isf(rate)


def bursts(rng, steps, rate, length):
    """A Markov chain of faults that last `length` steps on average. Between them the margins give no warning."""
    means = np.array([length * (1 - rate) / rate, length])
    first = int(rng.random() < rate)
    states = (first + np.arange(2 * int(4 * steps / means.sum() + 10))) % 2
    is_faulty = np.repeat(states, rng.geometric(1 / means[states]))[:steps]
    return np.where(is_faulty, 1.0, -1.0) * rng.uniform(0.1, 1, steps)


SERIES = [
    ("independent", 0.05, partial(remembering, memory=0)),
    ("independent", 0.0002, partial(remembering, memory=0)),
    ("memory of 10 steps", 0.05, partial(remembering, memory=10)),
    ("memory of 100 steps", 0.05, partial(remembering, memory=100)),
    ("memory of 100 steps", 0.002, partial(remembering, memory=100)),
    ("memory of 1,000 steps", 0.05, partial(remembering, memory=1000)),
    ("noise on a drift of 500 steps", 0.05, partial(seasonal, memory=500)),
    ("bursts of 10 steps", 0.05, partial(bursts, length=10)),
    ("bursts of 10 steps", 0.002, partial(bursts, length=10)),
    ("bursts of 50 steps", 0.05, partial(bursts, length=50)),
    ("bursts of 50 steps", 0.015, partial(bursts, length=50)),
    ("bursts of 300 steps", 0.05, partial(bursts, length=300)),
]


def intervals(series, rate, runs, steps):
    """(run, 3): the value and the ends at 95%."""
    rng = np.random.default_rng(0)
    margins = (series(rng, steps, rate) for _ in range(runs))
    return np.array([rate_by_blocks(one > 0, one, 0.95) for one in margins])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=1000)
    parser.add_argument("--steps", type=int, default=6570)
    arguments = parser.parse_args()
    print("| series | rate | runs with no violation | covered | upper end too low | median interval |")
    print("|---|---|---|---|---|---|")
    for name, rate, series in SERIES:
        values, lower, upper = intervals(series, rate, arguments.runs, arguments.steps).T
        shares = [np.mean(values == 0), np.mean((lower <= rate) & (rate <= upper)), np.mean(upper < rate)]
        cells = [name, f"{100 * rate:g}%", *(f"{share:.1%}" for share in shares)]
        print("|", " | ".join(cells), f"| {np.median(lower):.2%} to {np.median(upper):.2%} |")


if __name__ == "__main__":
    main()
