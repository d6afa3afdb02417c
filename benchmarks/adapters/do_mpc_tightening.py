"""Tightens do-mpc's batch reactor and CSTR, and counts violations in fresh closed-loop runs.

python -m benchmarks.adapters.do_mpc_tightening PATH_OF_A_DO_MPC_CHECKOUT [--only NAME] [--episodes N] [--audit]

With --audit, fixed back-offs are searched for and validated, in place of tightening at each step.
"""

import argparse
import warnings

from scipy import stats

import drmpc as dr
from benchmarks.adapters.do_mpc_gallery import FEED, build, quiet
from benchmarks.plants import header, line

ASKED = {"ambiguity": dr.MMDBall(radius=0.01), "max_risk": 0.05}
# Name -> the states with added noise, the uncertainty, the first state, the steps, and the limit at stake.
CASES = {
    # Hour 78 of the example's run, shortly before the biomass reaches its limit.
    "batch_reactor": ([], FEED, [3.557, 0.242, 0.623, 123.358], 12, "X_s_upper"),
    # A hot start at the worst end of the design's own tree, with a disturbance of 0.5 K per step.
    "CSTR": (
        ["T_R"],
        dr.Uncertainty(
            constant={"alpha": stats.uniform(0.95, 0.005), "beta": stats.uniform(0.9, 0.2)},
            per_step={"T_R_noise": stats.norm(0, 100)},
        ),
        [0.8, 0.5, 138.5, 136.0],
        8,
        "T_R",
    ),
}


def tightening(name, design, uncertainty, limit, **run):
    certified = dr.CertifiedMPC(design, uncertainty, **ASKED, scope="first_step")
    controllers = {"as it is": certified, "tightened": certified.replace(tighten=True)}
    with quiet():
        study = dr.simulate(controllers, uncertainty, **run, seed=1)
    for label, result in study.items():
        rate = result.violation_rate(limit)
        cells = [
            name,
            label,
            f"{rate.value:.1%} (at most {rate.upper:.1%})",
            f"{result.violated(limit).mean(axis=0).max():.1%}",
            f"{result.violated().mean():.1%}",
            ", ".join(f"{count} {verdict}" for verdict, count in result.verdict_counts().items()),
            f"{result.cost().value:.4g}",
        ]
        line(*cells)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("checkout")
    parser.add_argument("--only", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--episodes", type=int, help="100 by default; for an audit, as many as it needs")
    parser.add_argument("--workers", type=int, default=1)
    parser.add_argument("--audit", action="store_true")
    arguments = parser.parse_args()
    warnings.simplefilter("ignore")
    if not arguments.audit:
        header("example", "controller", "violations", "worst step", "any limit", "verdicts", "cost")
    for name in arguments.only:
        noise, uncertainty, x0, steps, limit = CASES[name]
        design = dr.from_do_mpc(build(arguments.checkout, name), noise=noise)
        run = {"x0": x0, "steps": steps, "workers": arguments.workers}
        if not arguments.audit:
            tightening(name, design, uncertainty, limit, **run, episodes=arguments.episodes or 100)
            continue
        with quiet():
            audit = dr.audit(design, uncertainty, **ASKED, **run, episodes=arguments.episodes)
        print(f"{name}\n{audit}\n", flush=True)


if __name__ == "__main__":
    main()
