"""False alarms and delays of a controller's `ShiftMonitor`, under each set.

    python -m benchmarks.studies.monitor [--runs 20]

Each run has new recorded samples, 1,000 quiet steps, and up to 3,000 after the change.
"""

import argparse

import numpy as np
from scipy import stats

import drmpc as dr
from benchmarks.plants import header, line
from drmpc.shifts.violation_test import RowBets

QUIET = 1_000
CHANGED = 3_000
SAMPLES = 5_000
PIECES = 15  # The steps are observed in so many pieces, so that a run can end early.
BALLS = {
    "MMD 0.01": dr.MMDBall(0.01),
    "KL 0.02": dr.KLBall(0.02),
    "total variation 0.02": dr.TotalVariationBall(0.02),
    "Wasserstein 0.05": dr.WassersteinBall(0.05, relative=True),
}
HOURLY_SPREAD = 1 + 4 * np.sin(np.pi * np.arange(24) / 24) ** 2
PROBLEM = dr.ControlProblem(dr.Model.linear(A=1, B=1, E=1), 1, state_bounds={"x": (None, 1)})


def outliers(share):
    return lambda z, ball, rng: np.where(rng.random(len(z)) < share, 8.0, z)


def to_the_edge(z, ball, rng):
    return z + dr.explain_radius(ball).mean_shift


CHANGES = {
    "none": lambda z, ball, rng: z,
    "mean, to the edge of the set": to_the_edge,
    "mean + 1 sd": lambda z, ball, rng: z + 1,
    "spread × 2": lambda z, ball, rng: 2 * z,
    "7% outliers at 8 sd": outliers(0.07),
    "10% outliers at 8 sd": outliers(0.1),
}


def residual_alarm(ball, change, rng, *, by_the_clock=False):
    """The step of the alarm, or infinity."""
    if by_the_clock:
        spread = np.resize(HOURLY_SPREAD, QUIET + CHANGED)
        days = HOURLY_SPREAD * rng.normal(size=(SAMPLES, len(HOURLY_SPREAD)))
        recorded = dr.Uncertainty(per_step={"w": days}, period=len(HOURLY_SPREAD))
    else:
        spread = 1.0
        recorded = dr.Uncertainty(per_step={"w": rng.normal(size=SAMPLES)})
    safe = dr.CertifiedMPC(dr.ScenarioMPC(PROBLEM), recorded, ambiguity=ball, max_risk=0.05)
    monitor = dr.ShiftMonitor.of(safe)
    stream = spread * np.concatenate([rng.normal(size=QUIET), change(rng.normal(size=CHANGED), ball, rng)])
    for piece in np.array_split(stream, PIECES):
        if monitor.observe(piece):
            break
    return monitor.alarm_at or np.inf


def violation_alarm(rate, reach, rng):
    """Likewise for the bets on one row that is certified for 5%, which is exactly its risk before the change."""
    bets = RowBets("row", reach, false_alarm=0.025)
    draws = rng.normal(size=QUIET + CHANGED + reach - 1)
    margins = np.convolve(draws, np.ones(reach), "valid") / np.sqrt(reach)
    limits = stats.norm.isf(np.repeat([0.05, rate], [QUIET, CHANGED]))
    for step, violated in enumerate(margins > limits, start=1):
        bets.update(0.05, violated)
        if bets.evidence >= 1:
            return step
    return np.inf


def cell(alarms):
    """How many runs raised the alarm, and the median delay."""
    delay = np.median(alarms) - QUIET
    found = str(np.isfinite(alarms).sum())
    return f"{found}, after {delay:.0f}" if np.isfinite(delay) else found


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--runs", type=int, default=20)
    runs = range(parser.parse_args().runs)
    rng = np.random.default_rng(0)

    header("change", *BALLS)
    for name, change in CHANGES.items():
        line(name, *(cell([residual_alarm(ball, change, rng) for _ in runs]) for ball in BALLS.values()))
    for name in ("none", "10% outliers at 8 sd"):
        alarms = (
            [residual_alarm(ball, CHANGES[name], rng, by_the_clock=True) for _ in runs]
            for ball in BALLS.values()
        )
        line(f"by the clock: {name}", *map(cell, alarms))
    print()
    reaches = (1, 3)
    header("steps that violate", *(f"reach {reach}" for reach in reaches))
    for rate in (0.05, 0.07, 0.1, 0.2):
        line(f"{rate:.0%}", *(cell([violation_alarm(rate, reach, rng) for _ in runs]) for reach in reaches))


if __name__ == "__main__":
    main()
