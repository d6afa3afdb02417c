"""The cost of each way of tightening, once all are tuned to the same certified risk.

    python -m benchmarks.studies.equal_risk [--plants cart] [--methods quantile tube] [--episodes 8]

One independent certifier judges the input of every plan, with the ball on the margin at its reach. Each method's knob
is bisected, on episodes of its own, until that figure is 5% as a mean over the steps after the approach to the limit.
On Van der Pol the state is uncertain, so the figures are of single plans, and no bound on the closed loop.
"""

import argparse

import numpy as np
from scipy import stats

import drmpc as dr
from benchmarks.plants import header, line
from benchmarks.studies.methods import MAX_RISK, plan_figures
from models import van_der_pol

BALL = dr.MMDBall(0.01)
STEPS = 20
APPROACH = 6
BISECTIONS = 6


def cart():
    """A linear plant with additive noise, so that a tube applies."""
    names = {"states": ["position", "speed"], "inputs": ["force"], "disturbances": ["slip", "gust"]}
    problem = dr.ControlProblem(
        dr.Model.linear([[1, 0.5], [0, 0.7]], [[0.125], [0.5]], np.eye(2), **names),
        horizon=6,
        stage_cost=lambda v: (v.position - 2) ** 2 + 0.1 * v.force**2,
        terminal_cost=lambda v: (v.position - 2) ** 2,
        constraints={"wall": lambda v: v.position <= 1},
        input_bounds={"force": (-10, 10)},
    )
    return (
        problem,
        dr.Uncertainty(per_step={"slip": stats.norm(0, 0.03), "gust": stats.norm(0, 0.03)}),
        [0, 0],
    )


PLANTS = {
    "van_der_pol": lambda: (van_der_pol.problem(6), van_der_pol.uncertainty(), van_der_pol.x0),
    "cart": cart,
}


def tightened(inner, uncertainty, rule=True, max_risk=MAX_RISK):
    return dr.CertifiedMPC(inner, uncertainty, ambiguity=BALL, max_risk=max_risk, tighten=rule)


def few_scenarios(problem, uncertainty):
    """A draw that is far from safe on its own, so that the back-offs do the work."""
    return dr.ScenarioMPC(problem, uncertainty, scenarios=3, seed=1)


def by_rule(rule):
    return lambda p, u, knob: tightened(few_scenarios(p, u), u, rule(knob))


def robust_cvar(problem, uncertainty, radius):
    options = {
        "robust_cvar": dr.MMDBall(radius),
        "cvar_risk": 0.3,
        "extra_scenarios": dr.shift(uncertainty, spread=2),
    }
    return dr.ScenarioMPC(problem, uncertainty, scenarios=50, **options)


# Name -> (function (problem, uncertainty, knob) -> controller, the knob's name, its boldest and safest value)
METHODS = {
    "quantile": (lambda p, u, knob: tightened(dr.ScenarioMPC(p), u, max_risk=knob), "max_risk", 0.2, 0.04),
    "quantile, on scenarios": (
        lambda p, u, knob: tightened(few_scenarios(p, u), u, max_risk=knob),
        "max_risk",
        0.2,
        0.04,
    ),
    "gradient": (by_rule(dr.GradientBackoff), "radius", 0.003, 0.15),
    "kernel": (by_rule(dr.KernelBackoff), "radius", 0.01, 2.0),
    "robust CVaR": (robust_cvar, "radius", 0.003, 0.3),
    "tube": (
        lambda p, u, knob: dr.TubeMPC(p, u, ambiguity=BALL, max_risk=knob, steps=STEPS),
        "max_risk",
        0.2,
        0.04,
    ),
}


def judged(controller, uncertainty, x0, **options):
    judge = dr.CertifiedMPC(
        controller, uncertainty, ambiguity=BALL, max_risk=MAX_RISK, samples=10_000, scope="first_step", seed=7
    )
    return dr.simulate(judge, uncertainty, x0=x0, steps=STEPS, **options)["controller"]


def risks(run):
    return plan_figures(run, "wall")[:, APPROACH:]


def tune(method, problem, uncertainty, x0):
    build, _, bold, safe = method
    for _ in range(BISECTIONS):
        knob = np.sqrt(bold * safe)
        run = judged(build(problem, uncertainty, knob), uncertainty, x0, episodes=2, seed=1)
        bold, safe = (knob, safe) if risks(run).mean() > MAX_RISK and not run.failed.any() else (bold, knob)
    return np.sqrt(bold * safe)


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--plants", nargs="+", choices=PLANTS, default=list(PLANTS))
    parser.add_argument("--methods", nargs="+", choices=METHODS, default=list(METHODS))
    parser.add_argument("--episodes", type=int, default=8)
    options = parser.parse_args()
    header("plant", "method", "knob", "certified risk, mean", "highest", "cost over nominal", "failed solves")
    for plant in options.plants:
        problem, uncertainty, x0 = PLANTS[plant]()
        nominal = judged(dr.ScenarioMPC(problem), uncertainty, x0, episodes=options.episodes)
        for name in (name for name in options.methods if name != "tube" or plant == "cart"):
            knob = tune(METHODS[name], problem, uncertainty, x0)
            run = judged(
                METHODS[name][0](problem, uncertainty, knob), uncertainty, x0, episodes=options.episodes
            )
            extra = run.costs - nominal.costs
            cost = f"{extra.mean():+.2f} ± {stats.t.isf(0.025, len(extra) - 1) * stats.sem(extra):.2f}"
            found = f"{risks(run).mean():.1%}", f"{risks(run).max():.1%}"
            line(plant, name, f"{METHODS[name][1]} {knob:.2g}", *found, cost, run.failed.sum())


if __name__ == "__main__":
    main()
