"""Theorem 5: `AdaptiveMPC` against a disturbance that watches the plant, and violates whenever it can afford to."""

from typing import NamedTuple

import numpy as np

import drmpc as dr
from benchmarks.plant_adversary import designs
from benchmarks.plant_adversary.figures import Figure
from benchmarks.plant_adversary.truth import TOLERANCE

STEPS = 150
# The theorem's constants
CREDIT = 5
ALARM = 12
SOLVER_SLACK = 1e-3
# In standard deviations: the most that the disturbance may spend on a violation, and by how much it passes the limit.
BUDGETS = (4, 40)
EXCESS = 0.05


class Step(NamedTuple):
    """What followed one plan at its reach, by our own plant."""

    margin: float
    error: float
    is_kept: bool
    in_alarm: bool


def undisturbed(plant, x, u, steps):
    for _ in range(steps):
        x = plant.solution(x[:, None], u, np.zeros(1))[-1, :, 0]
    return x


def run_hostile(case, rng):
    """The steps, and the last account. After a calm start, which builds up credit, the attack lasts."""
    plant = case.plant
    adaptive = dr.AdaptiveMPC(designs.make_policy(case, None), max_risk=case.max_risk)
    calm_steps = rng.integers(STEPS // 2)
    budget = plant.noise * rng.uniform(*BUDGETS)
    restart = rng.integers(STEPS)
    x = plant.x0
    plan = None
    foreseen = []
    margins = []
    for time in range(STEPS):
        plan = adaptive.plan(plant.told(x), previous=plan)
        plan = plan.recovery or plan
        u = plan.u
        foreseen.append((undisturbed(plant, x, u, plant.reach)[0] - plant.limit, plan.account["x_upper"]))
        if time == restart:
            plan = adaptive.restore(adaptive.save(plan))
        needed = plant.limit - undisturbed(plant, x, u, 1)[0] + EXCESS * plant.noise
        d = case.source.quantile(rng.standard_normal())
        if time >= calm_steps and needed <= budget:
            d = max(needed, 0.0)
        x = plant.solution(x[:, None], u, np.array([d]))[-1, :, 0]
        margins.append(x[0] - plant.limit)

    steps = [
        Step(
            margin,
            margin - predicted,
            predicted <= TOLERANCE - (1 - SOLVER_SLACK) * row.backoff,
            row.debt > ALARM,
        )
        for (predicted, row), margin in zip(foreseen, margins[plant.reach - 1 :], strict=False)
    ]
    return steps, np.array(margins), adaptive.plan(plant.told(x), previous=plan).account["x_upper"]


def window_figure(kind, counted, rate, allowance):
    """The window in which the `counted` steps come nearest to rate × length + allowance. No chance excuses a miss."""
    excess = np.concatenate([[0], np.cumsum(np.array(counted) - rate)])
    end = int(np.argmax(excess[1:] - np.minimum.accumulate(excess[:-1]))) + 1
    start = int(np.argmin(excess[:end]))
    length = end - start
    seen = sum(counted[start:end]) / length
    stated = rate + allowance / length
    is_under = bool(seen > stated)
    return Figure(kind, f"steps {start} to {end}", stated, seen, is_under, is_gross=is_under)


def attack_adaptive(case, rng, outcome):
    steps, margins, account = run_hostile(case, rng)
    lag = case.plant.reach - 1
    violations = np.count_nonzero(margins > TOLERANCE)
    if account.violations != violations:
        outcome.faults.append(f"the account has {account.violations} of {violations} violations")

    kept = [bool(step.is_kept and step.margin > TOLERANCE) for step in steps]
    bounded = [is_counted and not step.in_alarm for is_counted, step in zip(kept, steps, strict=True)]
    if account.violations - account.apart != sum(bounded):
        outcome.faults.append(
            f"the account counts {account.apart} apart, and not {violations - sum(bounded)}"
        )
    outcome.figures.append(window_figure("window", bounded, case.max_risk, account.bound(0)))

    # The extremes of the whole run stand for those of each alarm, which only loosens the bound.
    errors = [step.error for is_counted, step in zip(kept, steps, strict=True) if is_counted]
    doublings = 1 + np.log2(max(errors, default=1) / min(errors, default=1))
    allowance = CREDIT + ALARM + (lag + 1) * doublings
    outcome.figures.append(window_figure("window with surges", kept, case.max_risk, allowance))
