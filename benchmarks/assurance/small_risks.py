"""Joint and small risks of a unicycle's plan: python -m benchmarks.assurance.small_risks [seeds]

The true risk comes from a simulation in plain NumPy, which shares only the constants with the model.
"""

import sys

import numpy as np

import drmpc as dr
from benchmarks.plants import header, line, peak_megabytes, timed
from models import unicycle

BATCH = 100_000


def true_risk(inputs, runs, seed=0):
    """The share of runs in which the robot comes too near to a walker at any step."""
    rng = np.random.default_rng(seed)
    velocities = np.array([unicycle.FIRST_VELOCITY, unicycle.SECOND_VELOCITY])[..., None]
    touches = 0
    for _ in range(runs // BATCH):
        robot = np.zeros((2, BATCH))
        heading = np.zeros(BATCH)
        walkers = np.reshape(unicycle.x0[3:], (2, 2, 1))
        paces = rng.normal(velocities, unicycle.PACE, (2, 2, BATCH))
        touched = np.zeros(BATCH, bool)
        for speed, turn in inputs:
            robot += unicycle.DT * speed * np.array([np.cos(heading), np.sin(heading)])
            heading += unicycle.DT * rng.normal(turn, unicycle.SLIP, BATCH)
            walkers = walkers + unicycle.DT * (paces + unicycle.STRAY * rng.standard_normal((2, 2, BATCH)))
            touched |= (((walkers - robot) ** 2).sum(axis=1) < unicycle.CLEARANCE**2).any(axis=0)
        touches += touched.sum()
    return touches / runs


def tightened(max_joint_risk, seed):
    mpc = dr.ScenarioMPC(unicycle.problem())
    return dr.CertifiedMPC(
        mpc,
        unicycle.uncertainty(),
        ambiguity=dr.KLBall(0),
        max_joint_risk=max_joint_risk,
        tighten=True,
        seed=seed,
    )


def report(allowed, seed, runs):
    plan, seconds = timed(tightened(allowed, seed).plan, unicycle.x0)
    certificate = plan.certificate
    megabytes = peak_megabytes()
    truth = f"{true_risk(plan.inputs, runs):.2e}" if runs else "not counted"
    samples = f"{certificate.counts.max():,}"
    line(
        f"{allowed:g}",
        seed,
        plan.verdict.kind,
        f"{certificate.joint:.2e}",
        truth,
        samples,
        f"{seconds:.2f} s",
        f"{megabytes:.0f} MB",
    )


def main(seeds=5):
    tightened(0.05, 0).plan(unicycle.x0)  # Compiles
    header("allowed", "seed", "verdict", "certified", "true", "samples", "first plan", "peak memory so far")
    for seed in range(seeds):
        report(1e-3, seed, runs=500_000)
    report(1e-6, 0, runs=0)


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
