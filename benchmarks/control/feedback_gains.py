"""The gains of `gain="riccati"` beside the constant LQR gain: in a plan, and in closed loop.

    python -m benchmarks.control.feedback_gains [--parts kite plans loops calibrated] [--plants masses]

In closed loop both are tightened to the same allowed risk, and meet the same draws. The part "calibrated" has the
linear plants with the default samples, whose calibration is kept only while the gains stay the same.
"""

import argparse
import importlib

import numpy as np
from scipy import stats

import drmpc as dr
from benchmarks.control import kite
from benchmarks.plants import KINDS, PLANTS, closed_loop, header, line, timed

GAINS = ("lqr", "riccati")
SCOPES = ("first_step", "plan")
PLAN_SCENARIOS = 20
LOOP_SCENARIOS = 5  # So few that the back-offs set the risk, and not the worst scenario.
LOOP_SAMPLES = 2000
FRESH_SAMPLES = 20_000
WARM_STEPS = 30


def feedback(problem, uncertainty, scenarios, gain):
    return dr.ScenarioMPC(problem, uncertainty, scenarios=scenarios, policy="feedback", gain=gain)


def with_interval(differences):
    """The mean of paired differences, with its 95% interval."""
    half = stats.t.isf(0.025, len(differences) - 1) * stats.sem(differences)
    return f"{differences.mean():+.3f} ± {half:.3f}"


def mirrored_noise(problem):
    """Scenarios in pairs of opposite sign. A lucky mean gust would otherwise outweigh the loss."""
    draws = kite.uncertainty().draw(problem.model, PLAN_SCENARIOS // 2, problem.horizon, 0)
    half = draws.per_step.transpose(2, 0, 1)
    both = np.concatenate([half, -half])
    return dr.Uncertainty(per_step={"gust": both[:, :, 0], "drift": both[:, :, 1:]})


def kite_loss():
    problem = kite.problem()
    plain = dr.ScenarioMPC(problem)
    # From rest, SQP ends in a poorer optimum.
    nominal = dr.ScenarioMPC(problem, solver="ipopt").plan(kite.x0)
    draws = kite.uncertainty().draw(problem.model, FRESH_SAMPLES, problem.horizon, 1)
    print(f"The nominal plan has a mean thrust of {-nominal.cost:.2f} kN.\n")
    header("gain", "loss by the authors' measure", "planned loss", "loss on fresh draws", "cold plan, ms")
    for gain in GAINS:
        mpc = feedback(problem, mirrored_noise(problem), PLAN_SCENARIOS, gain)
        mpc.plan(kite.x0, guess=nominal.inputs)  # Builds the tapes.
        plan, seconds = timed(mpc.plan, kite.x0, guess=nominal.inputs)
        rollout = plan.rollout(draws)
        # Theirs is the nominal plan that keeps one standard deviation from the limit.
        backed_off = plain.plan(kite.x0, guess=nominal, backoff=rollout.margins.std(axis=2))
        costs = (backed_off.cost, plan.cost, rollout.costs.mean())
        line(gain, *(f"{1 - cost / nominal.cost:.3%}" for cost in costs), f"{1e3 * seconds:.0f}")


def single_plans(plants):
    header("plant", "planned cost, %", "cost on fresh draws, %", "highest risk of an entry", "warm step, ms")
    for plant in plants:
        module = importlib.import_module(f"models.{plant}")
        problem = module.problem()
        uncertainty = module.uncertainty()
        controllers = [feedback(problem, uncertainty, PLAN_SCENARIOS, gain) for gain in GAINS]
        constant, varying = (mpc.plan(module.x0) for mpc in controllers)
        draws = uncertainty.draw(problem.model, FRESH_SAMPLES, problem.horizon, 1)
        rollouts = [plan.rollout(draws) for plan in (constant, varying)]
        costs = [rollout.costs.mean() for rollout in rollouts]
        risks = [(rollout.margins > 0).mean(axis=2).max() for rollout in rollouts]
        steps = [[seconds for _, seconds in closed_loop(module, mpc, WARM_STEPS, 0)] for mpc in controllers]
        line(
            plant,
            f"{100 * (varying.cost / constant.cost - 1):+.2f}",
            f"{100 * (costs[1] / costs[0] - 1):+.2f}",
            " / ".join(f"{risk:.1%}" for risk in risks),
            " / ".join(f"{1e3 * np.median(seconds):.2f}" for seconds in steps),
        )


def certified_loop(design, gain, scope, episodes, samples):
    """The simulation, and the CPU seconds of one of its steps."""
    safe = dr.CertifiedMPC(
        feedback(design.problem, design.modelled, LOOP_SCENARIOS, gain),
        design.modelled,
        ambiguity=dr.MMDBall(0.01),
        max_risk=0.05,
        samples=samples,
        tighten=True,
        scope=scope,
    )
    safe.plan(design.x0)  # Builds the tapes.
    study, seconds = timed(
        dr.simulate, safe, design.modelled, x0=design.x0, steps=design.steps, episodes=episodes, workers=1
    )
    return study["controller"], seconds / (episodes * design.steps)


def closed_loops(plants, scopes, episodes, samples):
    header(
        "plant", "scope", "cost, %", "certified risk of the input", "steps that violate", "met", "step, ms"
    )
    for plant in plants:
        design = importlib.import_module(f"controllers.{plant}")
        for scope in scopes:
            runs, times = zip(
                *(certified_loop(design, gain, scope, episodes, samples) for gain in GAINS), strict=True
            )
            constant, varying = runs
            line(
                plant,
                scope,
                with_interval(100 * (varying.costs - constant.costs) / abs(constant.costs.mean())),
                " / ".join(f"{np.nanmean(run.certified.max(axis=2)):.1%}" for run in runs),
                " / ".join(f"{(run.margins > run.tolerances).any(axis=2).mean():.1%}" for run in runs),
                " / ".join(f"{run.verdict_counts().get('met', 0) / run.statuses.size:.0%}" for run in runs),
                " / ".join(f"{1e3 * seconds:.1f}" for seconds in times),
            )


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parts = ("kite", "plans", "loops", "calibrated")
    parser.add_argument("--parts", nargs="+", choices=parts, default=parts)
    parser.add_argument("--plants", nargs="+", choices=PLANTS, default=PLANTS)
    parser.add_argument("--scopes", nargs="+", choices=SCOPES, default=SCOPES)
    parser.add_argument("--episodes", type=int, default=12)
    options = parser.parse_args()
    print('Pairs are "lqr" / "riccati", and differences are "riccati" - "lqr".\n')
    if "kite" in options.parts:
        kite_loss()
    if "plans" in options.parts:
        single_plans(options.plants)
    if "loops" in options.parts:
        closed_loops(options.plants, options.scopes, options.episodes, LOOP_SAMPLES)
    if "calibrated" in options.parts:
        linear = [plant for plant in options.plants if plant in KINDS["linear"]]
        closed_loops(linear, options.scopes, options.episodes, None)


if __name__ == "__main__":
    main()
