"""A plain and a certified, tightened step beside do-mpc's plain one: python -m benchmarks.assurance.certified_step

Our certified controller drives the plant, and the others solve from the same state right after it.
"""

import sys

import numpy as np
from scipy import stats

import drmpc as dr
from benchmarks.control import do_mpc_peer
from benchmarks.plants import closed_loop, header, line, peak_megabytes, timed
from models import van_der_pol

CASES = {
    "initial state": van_der_pol.uncertainty(),
    "initial state, damping and gusts": dr.Uncertainty(
        constant={"damping": stats.uniform(0.05, 0.1)},
        per_step={"gust": stats.norm(0, 1)},
        initial_state={"velocity": stats.norm(0, 0.1)},
    ),
}


def measure(uncertainty, episodes, steps=30):
    """Times of the certified step, our plain one, do-mpc's and tuned do-mpc's, (episode, step, 4); and verdicts."""
    times, verdicts = [], []
    for seed in range(episodes):
        mpc = dr.ScenarioMPC(van_der_pol.problem(), uncertainty, scenarios=50, seed=seed)
        safe = dr.CertifiedMPC(
            mpc, uncertainty, ambiguity=dr.MMDBall(0.01), max_risk=0.05, tighten=True, seed=seed
        )
        safe.plan(van_der_pol.x0)
        peers, plain = (
            [do_mpc_peer.controller(mpc, van_der_pol.x0, tuned=tuned) for tuned in (False, True)],
            None,
        )
        for plan, seconds in closed_loop(van_der_pol, safe, steps, seed):
            plain, plain_seconds = timed(mpc.plan, plan.x, previous=plain)
            times.append([seconds, plain_seconds, *(timed(peer.make_step, plan.x)[1] for peer in peers)])
            verdicts.append(plan.verdict == "met" and all(peer.solver_stats["success"] for peer in peers))
    return np.reshape(times, (episodes, steps, 4)), np.mean(verdicts)


def main(episodes=3):
    header("uncertain", "step", "mean", "slowest", "first (cold)", "against do-mpc", "against tuned do-mpc")
    for name, uncertainty in CASES.items():
        times, met = measure(uncertainty, episodes)
        means, slowest, cold = (
            times[:, 1:].mean(axis=(0, 1)),
            times[:, 1:].max(axis=(0, 1)),
            times[:, 0].mean(axis=0),
        )
        for column, label in [
            (2, "do-mpc"),
            (3, "tuned do-mpc"),
            (1, "ours, plain"),
            (0, f"ours, certified and tightened ({met:.0%} met)"),
        ]:
            ratios = [f"{means[peer] / means[column]:.0f}×" if column < 2 else "" for peer in (2, 3)]
            line(name, label, *(f"{1e3 * t[column]:.2f} ms" for t in (means, slowest, cold)), *ratios)
    print(f"\nPeak memory of the process, do-mpc included: {peak_megabytes():.0f} MB")


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
