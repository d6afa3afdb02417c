"""How often the certificate at the end of log -> fit -> tightened plan covers the true risk.

    python -m benchmarks.fitting.fit_coverage [--logs 200] [--seed 1000]

The plant is level⁺ = rain − pump under a limit, so a plan violates if the rain passes a threshold. The risk of that
at any step is known exactly. Each fit plans at one random step of the 5,000 that follow its log.
"""

import argparse
from collections import Counter

import numpy as np

import drmpc as dr
from benchmarks.fitting.synthetic_logs import OUTSIDE, case
from benchmarks.plants import header, line

LATER = 5000
MODEL = dr.Model.discrete(
    lambda v: {"level": v.rain - v.pump},
    states=["level"],
    inputs=["pump"],
    parameters={"rain": 0.0, "forecast": 1.0},
)
PROBLEM = dr.ControlProblem(
    MODEL, 1, stage_cost=lambda v: (v.pump + 1000) ** 2, state_bounds={"level": (None, 0)}
)


def trial(seed):
    """The forms, and (certified, true) risk by claim; or None if the fit is refused."""
    truth = case(seed, LATER)
    try:
        fit = dr.fit_disturbances(PROBLEM, truth.table[: truth.rows], ["rain"])
    except dr.NotWhiteError:
        return truth.forms, None
    stretch = fit.stretches(truth.table)[-1]
    steps = np.arange(len(truth.table))[-LATER + 100 :]
    rows = steps - len(truth.table) + len(stretch)
    chosen = np.random.default_rng(seed).integers(len(steps))
    states = np.vstack([np.zeros(len(rows)), stretch.added[rows].T])
    known = {name: values[rows, 0] for name, values in stretch.parameters.items()}

    def tightened(ambiguity):
        safe = dr.CertifiedMPC(
            dr.ScenarioMPC(fit.problem), fit.uncertainty, ambiguity=ambiguity, max_risk=0.05, tighten=True
        )
        plan = safe.plan(
            states[:, chosen], parameters={name: values[chosen] for name, values in known.items()}
        )
        return plan.u[0], plan.certificate.first_step["level_upper"]

    threshold, certified = tightened(dr.KLBall(0.0))
    # At every other step the same controller keeps the same distance, in units of the fitted spread.
    means, ones = (
        fit.problem.model.observe(states, [0.0], known | {"rain_innovation": w})["rain"][0] for w in (0, 1)
    )
    distance = (threshold - means[chosen]) / (ones - means)[chosen]
    risks = truth.risk(steps, means + distance * (ones - means))
    wider, certified_wider = tightened(dr.ShiftSet(mean=2 * fit.mean_error, spread=1 + 2 * fit.spread_error))
    return truth.forms, {
        "on average": (certified, risks.mean()),
        "at the step": (certified, risks[chosen]),
        "at the step, with the ShiftSet": (certified_wider, truth.risk(steps[chosen], wider)),
    }


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--logs", type=int, default=200)
    parser.add_argument("--seed", type=int, default=1000)
    options = parser.parse_args()
    trials = [trial(seed) for seed in range(options.seed, options.seed + options.logs)]
    groups = {
        "all": trials,
        "forms that the fit has": [one for one in trials if not OUTSIDE & set(one[0].values())],
        "other forms": [one for one in trials if OUTSIDE & set(one[0].values())],
    }
    header("logs", "number", "refused", "claim", "covered", "certified, mean", "true, mean", "true, largest")
    for name, group in groups.items():
        results = [result for _, result in group if result]
        for claim in results[0] if results else ():
            certified, true = np.array([result[claim] for result in results]).T
            figures = (np.mean(true <= certified), certified.mean(), true.mean(), true.max())
            line(name, len(group), len(group) - len(results), claim, *(f"{figure:.1%}" for figure in figures))
    refused = Counter(
        f"{part} {form}" for forms, result in trials if not result for part, form in forms.items()
    )
    print(f"\nForms among the refused: {dict(refused.most_common())}")


if __name__ == "__main__":
    main()
