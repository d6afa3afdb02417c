"""Which set can meet a risk of 1e-3 and below, and what it then withstands.

    python -m benchmarks.studies.rare_violations

On the wall, the true risks are closed forms. On the unicycle they are counted, on fresh draws.
"""

import numpy as np
from scipy import stats

import drmpc as dr
from benchmarks.plants import header, line, timed
from models import unicycle

DRIFT = 0.2
SPREAD = 1.2
NORMAL = stats.norm()
STUDENT = stats.t(5, scale=np.sqrt(3 / 5))  # Of the same variance
WALL_CASES = [("normal", NORMAL, 1e-3), ("Student 5", STUDENT, 1e-3), ("normal", NORMAL, 1e-5)]
JOINT_RISK = 1e-3
BATCHES = 10
BATCH = 20_000


def sets(risk):
    """Those of the comparison study, and some that are sized by the risk."""
    return {
        "radius 0": dr.KLBall(0),
        "ShiftSet, drift": dr.ShiftSet(mean=DRIFT),
        "ShiftSet, drift and spread": dr.ShiftSet(mean=DRIFT, spread=SPREAD),
        "total variation, half the risk": dr.TotalVariationBall(risk / 2),
        "KL, the risk": dr.KLBall(risk),
        "KL 0.02": dr.KLBall(0.02),
        "total variation 0.007": dr.TotalVariationBall(0.007),
        "MMD 0.01": dr.MMDBall(0.01),
        "Wasserstein 0.05": dr.WassersteinBall(0.05, relative=True),
    }


def first_plan(problem, uncertainty, x0, ambiguity, **risk):
    safe = dr.CertifiedMPC(dr.ScenarioMPC(problem), uncertainty, ambiguity=ambiguity, tighten=True, **risk)
    return safe.plan(x0)


def wall_risks(source, backoff):
    """Without a shift, under the drift, and under both the drift and the spread."""
    return [f"{source.sf(z):.1e}" for z in (backoff, backoff - DRIFT, (backoff - DRIFT) / SPREAD)]


def report_wall():
    model = dr.Model.linear(A=0, B=1, E=1)  # x⁺ = u + w
    problem = dr.ControlProblem(
        model, 1, terminal_cost=lambda v: (v.x - 1) ** 2, state_bounds={"x": (None, 0)}
    )
    header("noise", "allowed", "method", "verdict", "back-off", "true risk", "under drift", "and spread")
    for noise, source, risk in WALL_CASES:
        label = (noise, f"{risk:.0e}")
        gaussian = NORMAL.isf(risk)
        line(*label, "Gaussian", "", f"{gaussian:.2f}", *wall_risks(source, gaussian))
        for name, ambiguity in sets(risk).items():
            plan = first_plan(problem, dr.Uncertainty(per_step={"w": source}), [0], ambiguity, max_risk=risk)
            backoff = -plan.u.item()
            line(*label, name, plan.verdict.kind, f"{backoff:.2f}", *wall_risks(source, backoff))


def joint_risk(plan, uncertainty):
    problem = plan.problem
    touches = 0
    for seed in range(BATCHES):
        margins = plan.rollout(uncertainty.draw(problem.model, BATCH, problem.horizon, seed)).margins
        touches += (margins > 0).any(axis=(0, 1)).sum()
    return touches / (BATCHES * BATCH)


def report_unicycle():
    problem = unicycle.problem()
    modelled = unicycle.uncertainty()
    wider = dr.shift(modelled, spread=SPREAD)
    chosen = {"radius 0": dr.KLBall(0), "ShiftSet, spread": dr.ShiftSet(spread=SPREAD)}
    header("set", "verdict", "certified", "cost", "true risk", "under spread", "first plan")
    for name, ambiguity in chosen.items():
        plan, seconds = timed(
            first_plan, problem, modelled, unicycle.x0, ambiguity, max_joint_risk=JOINT_RISK
        )
        risks = [f"{joint_risk(plan, source):.1e}" for source in (modelled, wider)]
        certified = f"{plan.certificate.joint:.1e}"
        line(name, plan.verdict.kind, certified, f"{plan.cost:.2f}", *risks, f"{seconds:.1f} s")


if __name__ == "__main__":
    report_wall()
    print()
    report_unicycle()
