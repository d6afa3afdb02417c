"""Violations and cost of each method in `benchmarks/studies/methods.py`, on four plants and on measured data.

    python -m benchmarks.studies.comparison [--plants building] [--methods MMD KL] [--shifts none drift] [--share 0.2]
                                    [--steps 1000] [--data bpat_2018_2019.csv] [--workers 2] [--out folder]

The rates of the first table are observed. These plants have an uncertain constant or state, or replay records, so the
certificates do not add up to a bound on them. The last table checks what is claimed: each plan of one episode is
replayed on the shifted uncertainty, up to each row's reach. Where the shift lies inside the set, the true
risk must not exceed `first_step`. The exit code is 1 if its mean over those plans does, beyond sampling error.
"""

import argparse
import importlib
from pathlib import Path
from typing import NamedTuple

import numpy as np
from scipy import stats

import drmpc as dr
from benchmarks.plants import header, line
from benchmarks.studies import battery
from benchmarks.studies.methods import MAX_RISK, METHODS
from drmpc.results.records import VERDICTS


class Plant(NamedTuple):
    horizon: int
    steps: int
    episodes: int
    source: str  # The quantity that shifts,
    sign: int  # and the direction in which it does harm.
    x0: list | None = None


PLANTS = {
    "van_der_pol": Plant(10, 20, 130, "position", +1),
    "building": Plant(8, 24, 130, "gains", -1),
    "vehicle": Plant(15, 24, 60, "drift", -1),
    "motor": Plant(8, 24, 60, "load", +1, [8.0, 170.0, 78.5]),
}
# Name -> (shift of the mean in standard deviations, share of outliers at 6 standard deviations)
SHIFTS = {
    "none": (0, 0),
    "drift": (0.2, 0),
    "large drift": (1, 0),
    "outliers": (0, 0.007),
    "many outliers": (0, 0.05),
}
CHECKED_PLANS = 24  # The first ones of an episode
TRIALS = 20_000  # Rollouts of each
MEASURED_PLANS = 3  # Of those, the ones at which a distance is measured, which is slow
SEASONS = {"next summer": "2019-06/2019-09", "cold months": battery.COLD}


class Case(NamedTuple):
    plant: str
    shift: str
    problem: dr.ControlProblem
    modelled: dr.Uncertainty
    true: dr.Uncertainty
    arguments: dict
    drift: float = np.inf  # The sizes in `SHIFTS`. A measured series has none that is known.
    outliers: float = np.inf


def cases(options):
    for name in options.plants:
        if name == "battery":
            yield from battery_cases(options)
            continue
        plant = PLANTS[name]
        module = importlib.import_module(f"models.{name}")
        problem = module.problem(plant.horizon)
        modelled = module.uncertainty()
        episodes = max(2, round(options.share * plant.episodes))
        arguments = {"x0": plant.x0 or module.x0, "steps": options.steps or plant.steps, "episodes": episodes}
        for shift in options.shifts:
            mean, outliers = SHIFTS[shift]
            sizes = {
                "mean": {plant.source: plant.sign * mean},
                "outlier_size": {plant.source: plant.sign * 6},
            }
            true = dr.shift(modelled, outliers=outliers, **sizes)
            yield Case(name, shift, problem, modelled, true, arguments, mean, outliers)


def battery_cases(options):
    for season, period in SEASONS.items():
        design = battery.load(options.data, run=period)
        episodes = max(2, round(options.share * design.episodes))
        arguments = {"x0": design.x0[:episodes], "steps": design.steps, "episodes": episodes}
        true = design.uncertainty.take({"scenario": np.arange(episodes)})
        yield Case("battery", season, design.module.problem, design.module.modelled, true, arguments)


def margins_at_reach(plan, uncertainty, seed):
    """(row, trial)."""
    problem = plan.problem
    at_reach = problem.reach - problem.offsets
    steps = at_reach.max() + 1
    rollout = plan.rollout(uncertainty.draw(problem.model, TRIALS, steps, seed), steps=steps)
    return rollout.margins[np.arange(len(problem.rows)), at_reach]


def true_source(case):
    """What a single plan meets. The battery's replayed hours are pooled."""
    if not case.true.trajectories:
        return case.true
    return dr.Uncertainty(per_step={name: data.ravel() for name, data in case.true.per_step.items()})


def is_inside(case, ball, plans):
    """Whether the set holds the true uncertainty.

    For a set on the draws that follows from the sizes of the shift, since the sources are normal. For a ball on the
    margin the distance is measured, on the same random numbers, at a few of the plans.
    """
    if isinstance(ball, dr.ShiftSet):
        return case.drift <= ball.mean and case.outliers <= ball.outliers
    if isinstance(ball, dr.TotalVariationBall):
        return case.drift == 0 and case.outliers <= ball.radius
    if isinstance(ball, dr.KLBall):
        return case.outliers == 0 and case.drift**2 / 2 <= ball.radius * (1 + 1e-9)
    for plan in plans[:: max(len(plans) // MEASURED_PLANS, 1)]:
        modelled = margins_at_reach(plan, case.modelled, seed=0)
        true = margins_at_reach(plan, true_source(case), seed=0)
        for before, after in zip(modelled, true, strict=True):
            if np.ptp(before) and dr.covering_radius(before, after, ball) > ball.radius:
                return False
    return True


def calibration(case, plans):
    """The true and the certified risk of the most violated row, as means over the plans, and whether any row's true
    risk is the higher beyond sampling error.
    """
    problem = case.problem
    source = true_source(case)
    violations = sum(
        (margins_at_reach(plan, source, seed) > problem.tolerances[:, None]).sum(axis=1)
        for seed, plan in enumerate(plans)
    )
    trials = TRIALS * len(plans)
    figures = [[plan.certificate.first_step.get(row, 1.0) for row in problem.rows] for plan in plans]
    certified = np.mean(figures, axis=0)
    refuted = (violations > stats.binom.isf(0.025, trials, certified)).any()
    worst = violations.argmax()
    return violations[worst] / trials, certified[worst], refuted


def cell(study, name):
    """The most violated constraint's rate, then the first method's cost or another's excess over it."""
    run = study[name]
    baseline = next(iter(study))
    rate = max(run.violation_rate(row).value for row in run.rows)
    text = f"**{rate:.1%}**" if rate > MAX_RISK else f"{rate:.1%}"
    text += (
        f", {run.cost().value:.4g}"
        if name == baseline
        else f", {study.cost_difference(name, baseline).value:+.3g}"
    )
    troubles = {
        "failed": run.failed.mean(),
        "unmet": 0 if run.verdicts is None else (run.verdicts > VERDICTS.index("met")).mean(),
    }
    return text + "".join(f" ({share:.0%} {word})" for word, share in troubles.items() if share >= 0.005)


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--plants", nargs="+", choices=[*PLANTS, "battery"])
    parser.add_argument("--methods", nargs="+", choices=METHODS, default=list(METHODS))
    parser.add_argument("--shifts", nargs="+", choices=SHIFTS, default=list(SHIFTS))
    parser.add_argument("--share", type=float, default=1.0, help="of the episodes")
    parser.add_argument("--steps", type=int, help="of each episode on the four plants")
    parser.add_argument("--data", default=battery.default_path())
    parser.add_argument("--workers", type=int, default=1)
    parser.add_argument("--out", type=Path, help="keeps the studies, so that the run can be resumed")
    options = parser.parse_args()
    options.plants = options.plants or [*PLANTS, *["battery"] * bool(options.data)]

    checks = []
    header("plant", "shift", *options.methods)
    for case in cases(options):
        controllers = {name: METHODS[name](case.problem, case.modelled) for name in options.methods}
        out = options.out and options.out / f"{case.plant}, {case.shift}"
        study = dr.simulate(controllers, case.true, **case.arguments, workers=options.workers, out=out)
        line(case.plant, case.shift, *(cell(study, name) for name in study))
        for name, run in study.items():
            if not run.verdict_counts():
                continue
            applied = [plan.recovery or plan for plan in study.replay(name, 0).plans[:CHECKED_PLANS]]
            plans = [plan for plan in applied if plan.certificate is not None]
            if plans:
                inside = is_inside(case, controllers[name].ambiguity, plans)
                checks.append((case.plant, case.shift, name, inside, *calibration(case, plans)))
    print()
    header("plant", "shift", "method", "inside the set", "true risk of a plan", "certified", "refuted")
    for *names, inside, realised, certified, refuted in checks:
        line(
            *names,
            "yes" if inside else "no",
            f"{realised:.2%}",
            f"{certified:.2%}",
            "yes" if refuted else "no",
        )
    return int(any(inside and refuted for *_, inside, _, _, refuted in checks))


if __name__ == "__main__":
    raise SystemExit(main())
