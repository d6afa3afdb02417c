"""Nominal, scenario and tightened MPC on Van der Pol, with outliers that lie inside the certified ball.

    python -m benchmarks.studies.outliers [--seeds 20] [--episodes 10] [--scenarios 3 5 10 20]

Each seed draws other scenarios and other episodes. The tightened controller wraps the fewest scenarios.

The ball sits on each margin of a plan. Those hold one error of the state, so 0.7% of outliers move them by an MMD of
at most 0.007 √2. The loop meets a new error at each step, so the plans' figures do not bound its rate.
"""

import argparse
from pathlib import Path

import numpy as np

import drmpc as dr
from benchmarks.plants import header, line
from benchmarks.studies.methods import plan_figures


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--seeds", type=int, default=30)
    parser.add_argument("--episodes", type=int, default=10)
    parser.add_argument("--scenarios", type=int, nargs="+", default=[3, 5, 10, 20])
    options = parser.parse_args()
    design = dr.load_design(Path(__file__).parents[2] / "controllers" / "van_der_pol.py")
    safe = design.controllers["tightened"]
    problem = safe.problem
    modelled = safe.uncertainty

    plan = safe.plan(design.x0)
    margins = [
        plan.rollout(u.draw(problem.model, 200_000, 1, 0), steps=1).margins[0, 0]
        for u in (modelled, design.uncertainty)
    ]
    print(
        f"MMD of the true first-step margin from the modelled one: {dr.mmd(*margins):.4f}, in {safe.ambiguity!r}\n"
    )

    studies = []
    for seed in range(options.seeds):
        plain = {
            f"{n} scenarios": dr.ScenarioMPC(problem, modelled, scenarios=n, seed=seed)
            for n in sorted(options.scenarios)
        }
        tightened = safe.replace(controller=next(iter(plain.values())), seed=seed)
        controllers = {"nominal": design.controllers["nominal"], **plain, "tightened": tightened}
        arguments = design.arguments | {"steps": 20, "episodes": options.episodes, "seed": seed}
        studies.append(dr.simulate(controllers, design.uncertainty, **arguments))
    header(
        "controller",
        "steps violating",
        "range over seeds",
        "seeds above 5%",
        "plans' figure, mean",
        "cost",
        "failed solves",
    )
    for name in studies[0]:
        runs = [study[name] for study in studies]
        rates = np.array([run.violated("wall").mean() for run in runs])
        figures = [plan_figures(run, "wall") for run in runs if run.certified is not None]
        line(
            name,
            f"{rates.mean():.1%}",
            f"{rates.min():.1%} to {rates.max():.1%}",
            f"{(rates > 0.05).sum()} of {len(rates)}",
            f"{np.mean(figures):.1%}" if figures else "",
            f"{np.mean([run.costs for run in runs]):.1f}",
            sum(run.failed.sum() for run in runs),
        )


if __name__ == "__main__":
    main()
