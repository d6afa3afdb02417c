"""Violations and cost of each method in `benchmarks/studies/methods.py`, on four plants and on measured data.

    python -m benchmarks.studies.comparison [--plants building] [--methods MMD KL] [--shifts none drift] [--share 0.2]
                                    [--data bpat_2018_2019.csv] [--workers 2] [--out folder]

The last table checks every certified run whose shift lies inside its ball: over the steps with the verdict
"met", the realised rate must not exceed the certified one. The exit code is 1 if one does beyond sampling error.
"""

import argparse
import importlib
from pathlib import Path
from typing import NamedTuple

import numpy as np

import drmpc as dr
from benchmarks.plants import header, line
from benchmarks.studies import battery
from benchmarks.studies.methods import MAX_RISK, METHODS
from drmpc.results.records import VERDICTS
from drmpc.risk.statistics.intervals import mean_share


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
SEASONS = {"next summer": "2019-06/2019-09", "cold months": battery.COLD}


class Case(NamedTuple):
    plant: str
    shift: str
    problem: dr.ControlProblem
    modelled: dr.Uncertainty
    true: dr.Uncertainty
    arguments: dict
    divergence: float  # The KL divergence of the true disturbance from the modelled one.


def cases(options):
    for name in options.plants:
        if name == "battery":
            yield from battery_cases(options)
            continue
        plant, module = PLANTS[name], importlib.import_module(f"models.{name}")
        problem, modelled = module.problem(plant.horizon), module.uncertainty()
        episodes = max(2, round(options.share * plant.episodes))
        arguments = {"x0": plant.x0 or module.x0, "steps": plant.steps, "episodes": episodes}
        for shift in options.shifts:
            mean, outliers = SHIFTS[shift]
            sizes = {
                "mean": {plant.source: plant.sign * mean},
                "outlier_size": {plant.source: plant.sign * 6},
            }
            true = dr.shift(modelled, outliers=outliers, **sizes)
            yield Case(name, shift, problem, modelled, true, arguments, np.inf if outliers else mean**2 / 2)


def battery_cases(options):
    for season, period in SEASONS.items():
        design = battery.load(options.data, run=period)
        episodes = max(2, round(options.share * design.episodes))
        arguments = {"x0": design.x0[:episodes], "steps": design.steps, "episodes": episodes}
        true = design.uncertainty.take({"scenario": np.arange(episodes)})
        yield Case("battery", season, design.module.problem, design.module.modelled, true, arguments, np.inf)


def is_inside(case, ball, plans):
    """Whether the true first-step margins lie in the ball around the modelled ones, at each of these plans."""
    if isinstance(ball, dr.KLBall):
        return case.divergence <= ball.radius * (1 + 1e-9)
    if case.plant == "battery":
        innovations = (u.per_step["innovation"].ravel() for u in (case.modelled, case.true))
        return dr.covering_radius(*innovations, ball) <= ball.radius
    draws = [uncertainty.draw(case.problem.model, 20_000, 1, 0) for uncertainty in (case.modelled, case.true)]
    pairs = [zip(*(plan.rollout(d, steps=1).margins[:, 0] for d in draws), strict=True) for plan in plans]
    return all(dr.covering_radius(a, b, ball) <= ball.radius for pair in pairs for a, b in pair if np.ptp(a))


def calibration(run):
    """For the most violated constraint, over the steps with the verdict "met": the realised and certified
    rates, and whether any constraint's realised rate is higher than its certified one beyond sampling error.
    """
    met, found = run.verdicts == VERDICTS.index("met"), []
    for row in run.rows:
        realised = mean_share((run.violated(row) & met).mean(axis=1), 0.95)
        certified = np.where(met, run.certified_risk(row), 0.0).mean()
        found.append((realised.value / met.mean(), certified / met.mean(), realised.lower > certified))
    return *max(found)[:2], any(refuted for *_, refuted in found)


def cell(study, name):
    """The most violated constraint's rate, then the first method's cost or another's excess over it."""
    run, baseline = study[name], next(iter(study))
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
            if "met" in run.verdict_counts():
                plans = [plan for plan in study.replay(name, 0).plans[:: run.steps // 3] if plan.solved]
                inside = is_inside(case, controllers[name].ambiguity, plans)
                checks.append((case.plant, case.shift, name, inside, *calibration(run)))
    print()
    header("plant", "shift", "method", "inside the ball", "realised", "certified", "refuted")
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
