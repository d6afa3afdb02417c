"""The ways of keeping a constraint that the comparison study runs. To add one, add an entry to `METHODS`."""

from dataclasses import dataclass, replace

import numpy as np
from scipy import stats

import drmpc as dr

MAX_RISK = 0.05
SAMPLES = 3000  # Behind the Gaussian back-off


@dataclass(frozen=True)
class GaussianBackoffs:
    """Nominal MPC whose first step backs off by the mean and 1.645 standard deviations of its sampled margins."""

    problem: dr.ControlProblem
    inner: dr.ScenarioMPC
    draws: object

    @classmethod
    def of(cls, problem, uncertainty):
        samples = uncertainty.row_counts.get("step", SAMPLES)
        return cls(problem, dr.ScenarioMPC(problem), uncertainty.draw(problem.model, samples, 1, 0))

    def plan(self, x, *, previous=None, parameters=None, backoff=None):
        def solve(first_step, guess=None):
            whole = np.repeat(first_step[:, None], self.problem.horizon, axis=1)
            return self.inner.plan(x, previous=previous, parameters=parameters, backoff=whole, guess=guess)

        carried = np.zeros(len(self.problem.rows)) if previous is None else previous.memory
        plan = solve(carried)
        if plan.solved:
            margins = plan.rollout(self.draws, steps=1).margins[:, 0]
            needed = (
                margins.mean(axis=1) - plan.margins[:, 0] + stats.norm.isf(MAX_RISK) * margins.std(axis=1)
            )
            if (again := solve(needed, plan)).solved:
                plan = again
                carried = needed
        return replace(plan, memory=carried)


def plan_figures(run, row):
    """(episode, step): the applied plans' own figures, and 1 where there is none.

    Each is true of its plan on fresh draws. With constants, state errors or replayed records they are no bound on
    the closed loop, and `run.certified_risk` gives none.
    """
    return np.nan_to_num(run.certified[:, :, run.planned_rows.index(row)], nan=1.0)


def tightened(ambiguity):
    """Nominal MPC, tightened at the reach. The samples and the place of the set are the defaults."""

    def build(problem, uncertainty):
        options = {"max_risk": MAX_RISK, "tighten": True, "scope": "first_step"}
        return dr.CertifiedMPC(dr.ScenarioMPC(problem), uncertainty, ambiguity=ambiguity, **options)

    return build


# Name -> function (problem, uncertainty) -> controller. The first is the baseline of the costs.
METHODS = {
    "nominal": lambda problem, uncertainty: dr.ScenarioMPC(problem),
    "scenario": lambda problem, uncertainty: dr.ScenarioMPC(
        problem, uncertainty, scenarios=20, policy="recourse", fresh=True
    ),
    "Gaussian": GaussianBackoffs.of,
    "adaptive": lambda problem, uncertainty: dr.AdaptiveMPC(dr.ScenarioMPC(problem), MAX_RISK),
    "total variation": tightened(dr.TotalVariationBall(0.007)),
    # Like the balls, it is not told which quantity will shift.
    "ShiftSet": tightened(dr.ShiftSet(mean=0.2, outliers=0.007)),
    "KL": tightened(dr.KLBall(0.02)),
    "MMD": tightened(dr.MMDBall(0.01)),
    "Wasserstein": tightened(dr.WassersteinBall(0.05, relative=True)),
}
