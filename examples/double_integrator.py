"""Constraint satisfaction when the true plant is A + λI, as in Nemmour, Schölkopf and Zhu (L4DC 2021).

python examples/double_integrator.py [episodes]
"""

import sys

import drmpc as dr
from models import double_integrator as plant

episodes = int(sys.argv[1]) if len(sys.argv) > 1 else 3
problem = plant.problem()
noise = plant.uncertainty()
scenario = dr.ScenarioMPC(problem, noise, scenarios=34, policy="feedback", seed=0)


def tightened(controller, radius, **options):
    return dr.CertifiedMPC(
        controller, noise, ambiguity=dr.MMDBall(radius), max_risk=0.15, samples=1000, **options
    )


controllers = {
    "nominal, quantile back-off for no shift": tightened(
        dr.ScenarioMPC(problem), 0, tighten=True, scope="first_step"
    ),
    "34 scenarios": scenario,
    "and gradient norm, radius 0.1": tightened(scenario, 0.01, tighten=dr.GradientBackoff(0.1)),
    "and RKHS norm, radius 0.1": tightened(scenario, 0.01, tighten=dr.KernelBackoff(0.1)),
    "and RKHS norm, radius 0.3": tightened(scenario, 0.01, tighten=dr.KernelBackoff(0.3)),
}

print("| λ | controller | satisfied, all steps | satisfied, worst step | cost | failed solves |")
print("|---|---|---|---|---|---|")
for drift, published in ((0.075, (0.907, 0.999)), (0.1, (0.812, 0.996))):
    study = dr.simulate(
        controllers, noise, plant=plant.model(drift), x0=plant.x0, steps=10, episodes=episodes, progress=False
    )
    for name, run in study.items():
        satisfied = 1 - run.violations.any(axis=2).mean(axis=0)
        figures = (
            f"{satisfied.mean():.3f} | {satisfied.min():.3f} | {run.costs.mean():.0f} | {run.failed.sum()}"
        )
        print(f"| {drift} | {name} | {figures} |")
    for name, value in zip(("tube MPC", "kernel tightening"), published, strict=True):
        print(f"| {drift} | published: {name} | {value} | | | |")
