"""How often the certificate at the end of log -> fit -> tightened plan covers the true risk.

    python -m benchmarks.fitting.fit_coverage [--logs 200] [--seed 50000]

The plant is level⁺ = rain − pump under a limit, so a plan violates if the rain passes a threshold. The risk of that
at any step is known exactly. Each fit plans at some random steps of the 5,000 that follow its log, and at some of the
tenth with the most rain to fear, which is where a real plant's limit binds.
"""

import argparse
from collections import Counter
from typing import NamedTuple

import numpy as np

import drmpc as dr
from benchmarks.fitting.synthetic_logs import HIDDEN, OUTSIDE, case
from benchmarks.plants import header, line

LATER = 5000
STEPS_OF_EACH_KIND = 10
MODEL = dr.Model.discrete(
    lambda v: {"level": v.rain - v.pump},
    states=["level"],
    inputs=["pump"],
    parameters={"rain": 0.0, "forecast": 1.0},
)
PROBLEM = dr.ControlProblem(
    MODEL, 1, stage_cost=lambda v: (v.pump + 1000) ** 2, state_bounds={"level": (None, 0)}
)


class Outcome(NamedTuple):
    """Of one plan. The back-off is in standard deviations of the innovations."""

    certified: float
    true: float
    backoff: float


def trial(seed):
    """The forms, and the outcomes by uncertainty and kind of step; or None if the fit is refused."""
    truth = case(seed, LATER)
    try:
        fit = dr.fit_disturbances(PROBLEM, truth.table[: truth.rows], ["rain"])
    except dr.NotWhiteError:
        return truth.forms, None
    stretch = fit.stretches(truth.table)[-1]
    steps = np.arange(len(truth.table))[-LATER + 100 :]
    rows = steps - len(truth.table) + len(stretch)
    states = np.vstack([np.zeros(len(rows)), stretch.added[rows].T])
    known = {name: values[rows, 0] for name, values in stretch.parameters.items()}
    innovations = fit.uncertainty.per_step["rain_innovation"]
    means, raised, feared = (
        fit.problem.model.observe(states, [0.0], known | {"rain_innovation": w})["rain"][0]
        for w in (0.0, innovations.std(), np.quantile(innovations, 0.95))
    )
    rng = np.random.default_rng(seed)
    kinds = {
        "random": rng.choice(len(steps), STEPS_OF_EACH_KIND),
        "wettest tenth": rng.choice(np.argsort(feared)[-len(steps) // 10 :], STEPS_OF_EACH_KIND),
    }

    def outcome(safe, at):
        plan = safe.plan(states[:, at], parameters={name: values[at] for name, values in known.items()})
        backoff = (plan.u[0] - means[at]) / (raised - means)[at]
        return Outcome(plan.certificate.first_step["level_upper"], truth.risk(steps[at], plan.u[0]), backoff)

    uncertainties = {
        "fit.uncertainty": fit.uncertainty,
        "its innovations alone": dr.Uncertainty(per_step=fit.uncertainty.per_step),
    }
    outcomes = {}
    for name, uncertainty in uncertainties.items():
        safe = dr.CertifiedMPC(
            dr.ScenarioMPC(fit.problem), uncertainty, ambiguity=dr.KLBall(0.0), max_risk=0.05, tighten=True
        )
        for kind, chosen in kinds.items():
            outcomes[name, kind] = [outcome(safe, at) for at in chosen]
    return truth.forms, outcomes


def group_of(forms):
    if HIDDEN & set(forms.values()):
        return "hidden states"
    return "other forms" if OUTSIDE & set(forms.values()) else "forms that the fit has"


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--logs", type=int, default=200)
    parser.add_argument("--seed", type=int, default=50_000)
    options = parser.parse_args()
    trials = [trial(seed) for seed in range(options.seed, options.seed + options.logs)]
    groups = {"all": [result for _, result in trials]}
    for forms, result in trials:
        groups.setdefault(group_of(forms), []).append(result)

    columns = ("covered", "certified, mean", "true, mean", "true, largest", "true above 5%", "back-off")
    header("logs", "number", "refused", "certified on", "steps", *columns)
    for name, group in groups.items():
        results = [result for result in group if result]
        for key in results[0] if results else ():
            certified, true, backoff = np.concatenate([result[key] for result in results]).T
            shares = (
                np.mean(true <= certified),
                certified.mean(),
                true.mean(),
                true.max(),
                np.mean(true > 0.05),
            )
            figures = [f"{share:.1%}" for share in shares]
            line(name, len(group), len(group) - len(results), *key, *figures, f"{backoff.mean():.2f}")
    refused = Counter(
        f"{part} {form}" for forms, result in trials if not result for part, form in forms.items()
    )
    print(f"\nForms among the refused: {dict(refused.most_common())}")


if __name__ == "__main__":
    main()
