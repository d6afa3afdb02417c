"""A warm step with a worst-case cost or CVaR constraints, beside do-mpc's plain step, on Van der Pol.

    python -m benchmarks.control.robust_step [--scenarios 50] [--steps 20]

Each of our controllers runs its own closed loop. They and do-mpc take turns, step by step. Times are CPU
time.
"""

import argparse

import numpy as np

import drmpc as dr
from benchmarks.control import do_mpc_peer
from benchmarks.plants import closed_loop, header, line, timed
from models import van_der_pol

BALLS = {"MMD 0.05": dr.MMDBall(0.05), "Wasserstein 0.1": dr.WassersteinBall(0.1), "KL 0.05": dr.KLBall(0.05)}
MODES = {"cost": ("robust_cost",), "CVaR": ("robust_cvar",), "both": ("robust_cost", "robust_cvar")}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--scenarios", type=int, default=50)
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--cvar-risk", type=float, default=0.2)
    options = parser.parse_args()

    def controller(**robust):
        problem = van_der_pol.problem()
        uncertainty = van_der_pol.uncertainty()
        return dr.ScenarioMPC(
            problem, uncertainty, scenarios=options.scenarios, cvar_risk=options.cvar_risk, **robust
        )

    controllers = {("none", "plain"): controller()}
    for name, ball in BALLS.items():
        controllers |= {(name, mode): controller(**dict.fromkeys(keys, ball)) for mode, keys in MODES.items()}
    peers = [
        do_mpc_peer.controller(controllers["none", "plain"], van_der_pol.x0, tuned=tuned)
        for tuned in (False, True)
    ]
    loops = [closed_loop(van_der_pol, mpc, options.steps + 1, seed=0) for mpc in controllers.values()]
    ours = []
    theirs = []
    unsolved = 0
    for turn in zip(*loops, strict=True):
        ours.append([seconds for _, seconds in turn])
        theirs.append([timed(peer.make_step, turn[0][0].x)[1] for peer in peers])
        unsolved += np.array([plan.status is not dr.Status.SOLVED for plan, _ in turn])
    default, tuned = np.mean(theirs[1:], axis=0)
    print(f"do-mpc's plain step: {1e3 * default:.0f} ms, and {1e3 * tuned:.0f} ms tuned\n")
    header("set", "robust", "mean ms", "slowest ms", "speed-up", "over tuned", "not solved")
    for key, times, failed in zip(controllers, np.transpose(ours[1:]), unsolved, strict=True):
        ratios = (f"{peer / times.mean():.1f}×" for peer in (default, tuned))
        line(*key, f"{1e3 * times.mean():.1f}", f"{1e3 * times.max():.1f}", *ratios, failed)


if __name__ == "__main__":
    main()
