"""Checks of one certificate: that of a plan, and that of closed-loop episodes."""

from dataclasses import replace

import numpy as np

import drmpc as dr
from benchmarks.plant_adversary import designs
from benchmarks.plant_adversary.claims import CONFIDENCE, FIRST_RELEASE, applied_plan
from benchmarks.plant_adversary.figures import check_certificate
from benchmarks.plant_adversary.truth import Future, planned_law

EPISODES = 300
ASKED_OVER_TRUE = (0.85, 1.6)
AUDITED_RISKS = (0.03, 0.9)  # Smaller ones take many episodes.


def proportional_law(case):
    law = designs.proportional(case.plant)
    return lambda _, x: law(x)[0]


def law_of(case, plan):
    """The law that the plan's certificate speaks of."""
    if case.labels["policy"] == "from_policy" and case.labels["wrapper"] != "inputs only":
        return proportional_law(case)
    return planned_law(plan.policy)


def future_of(case, certificate, x, law):
    steps = max(certificate.steps["x_upper"][-1], case.plant.reach)
    if case.cap is not None:
        steps = max(steps, certificate.steps["cap"][-1] + 1)
    return Future(case, np.array(x, float), law, int(steps))


def check_plan(case, plan, x, rng, outcome):
    certificate = plan.certificate
    if (plan.verdict in ("met", "expired")) != certificate.holds:
        outcome.faults.append(f"the verdict is '{plan.verdict}', but holds is {certificate.holds}")
    shown = [str(certificate), str(plan.verdict)] if case.plant.dt else None
    future = future_of(case, certificate, x, law_of(case, plan))
    outcome.figures.extend(check_certificate(certificate, future, rng, shown))


def check_other_input(case, controller, plan, rng, outcome):
    """An operator applies more than was planned. A certificate that the plan keeps is read as that of this input."""
    plant = case.plant
    u = min(plan.u[0] + rng.uniform(1, 4) * plant.noise, plant.input_bounds[1])
    overridden = plan.applied([u])
    certificate = overridden.certificate or controller.certify(overridden)
    planned = law_of(case, plan)
    future = future_of(case, certificate, plant.x0, lambda step, x: planned(step, x) if step else u)
    outcome.figures.extend(check_certificate(certificate, future, rng))


def attack_plan(case, rng, outcome):
    controller = designs.make_controller(case, designs.make_uncertainty(case))
    first = designs.plan_at_clock(case, controller)
    plan = applied_plan(first)
    if plan is None:
        outcome.refusal = f"no plan: {first.message}"
        # A wrapper that keeps only inputs has dropped the recovery itself.
        if not FIRST_RELEASE and case.labels["wrapper"] != "inputs only":
            outcome.faults.append(f"a failed plan has no recovery: {first.message}")
    elif case.labels["wrapper"] == "applied":
        check_other_input(case, controller, plan, rng, outcome)
    else:
        check_plan(case, plan, case.plant.x0, rng, outcome)


def start_near_limit(plant):
    x0 = plant.x0.copy()
    x0[0] = plant.limit * (1 - 2 * plant.noise)
    return x0


def check_closed_loop(case, certificate, rng, outcome):
    """Theorem 4: against the same law on our own plant. The set sits on each margin."""
    on_margins = replace(case, ball=replace(case.ball, space="margin"))
    future = future_of(on_margins, certificate, start_near_limit(case.plant), proportional_law(case))
    outcome.figures.extend(check_certificate(certificate, future, rng))


def attack_episodes(case, rng, outcome):
    uncertainty = designs.make_uncertainty(case)
    x0 = start_near_limit(case.plant)
    policy = designs.make_policy(case, uncertainty)
    study = dr.simulate(policy, uncertainty, x0=x0, steps=case.horizon, episodes=EPISODES, seed=case.seed)
    certificate = study["controller"].certify(
        case.ball.build(), max_risk=case.max_risk, confidence=CONFIDENCE
    )
    check_closed_loop(case, certificate, rng, outcome)


def attack_audit(case, rng, outcome):
    """An audit that stops by itself. It is asked for about the true risk, where each look is a chance to err."""
    x0 = start_near_limit(case.plant)
    future = Future(case, x0, proportional_law(case), case.horizon)
    margins = future.margins(rng.standard_normal((case.horizon + 2, case.plant.samples)))
    violated = np.array([margins["x_upper", step + 1] > 0 for step in range(case.horizon)])
    risk = violated.any(axis=0).mean() if case.labels["risk"] == "joint" else violated.mean(axis=1).max()
    case = replace(case, max_risk=float(np.clip(risk * rng.uniform(*ASKED_OVER_TRUE), *AUDITED_RISKS)))

    uncertainty = designs.make_uncertainty(case)
    audit = dr.audit(
        designs.make_policy(case, uncertainty),
        uncertainty,
        x0=x0,
        steps=case.horizon,
        ambiguity=case.ball.build(),
        confidence=CONFIDENCE,
        propose=False,
        seed=case.seed,
        **case.allowed,
    )
    check_closed_loop(case, audit.certificate, rng, outcome)
