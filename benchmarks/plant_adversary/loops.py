"""Checks of the running plant: Theorem 3 in a loop of our own, a study's certified risk, and the tube."""

from dataclasses import replace

import numpy as np
from scipy import special

import drmpc as dr
from benchmarks.plant_adversary import designs
from benchmarks.plant_adversary.claims import CONFIDENCE, FIRST_RELEASE, applied_plan, study_index
from benchmarks.plant_adversary.figures import Figure
from benchmarks.plant_adversary.plans import check_plan
from benchmarks.plant_adversary.shifts import Adversary, with_outliers
from benchmarks.plant_adversary.truth import DOUBTS, TOLERANCE, Future

STEPS = 24
# The loop is thrown past its limit after this step. Its inputs can undo that within five steps.
KICK_STEP = 7
KICKS = (0.8, 3.0)
# It has not come back if it stays this far past the limit, which is many standard deviations, in all its last steps.
STRANDED = 0.2
LAST_STEPS = 6
# In standard deviations: enough to violate, and too little to strand a loop.
LOOP_OUTLIER = 8.0
TUBE_EPISODES = 100
STUDY_EPISODES = 3
STUDY_STEPS = 7
STUDY_SAMPLES = 20_000


def shifted_disturbances(case, rng, steps, draws):
    """One run's disturbances, each as far up as is covered in a margin that holds `draws` of them."""
    seeds = rng.standard_normal(steps)
    size = case.ball.per_draw(draws)
    if case.ball.kind == "KL":
        return case.source.quantile(seeds + np.sqrt(2 * size))
    return case.source.quantile(with_outliers(seeds, size, LOOP_OUTLIER))


def run_loop(case, controller, disturbances, kick=0.0):
    """The states that the controller met, its plans, and the margins that followed. Without a plan, u is held."""
    plant = case.plant
    x = plant.x0.copy()
    u = np.zeros(1)
    previous = None
    states = []
    plans = []
    margins = []
    for time, d in enumerate(disturbances):
        first = controller.plan(plant.told(x), previous=previous)
        plan = applied_plan(first)
        previous = plan or first
        if plan:
            u = plan.u
        states.append(x)
        plans.append(plan)
        x = plant.solution(x[:, None], u, np.array([d]))[-1, :, 0]
        if time == KICK_STEP:
            x[0] += kick
        margins.append(x[0] - plant.limit * (1 + TOLERANCE))
    return states, plans, np.array(margins)


def rate_figure(kind, stated, seen, trials):
    """A rate of violations against the mean of its bounds, by Chernoff's bound for so many independent trials."""
    divergence = special.rel_entr(seen, stated) + special.rel_entr(1 - seen, 1 - stated)
    chance = np.exp(-trials * divergence) if seen > stated else 1.0
    is_under = bool(chance < 1 - CONFIDENCE)
    return Figure(kind, "mean over the run", stated, seen, is_under, bool(chance < DOUBTS[1]))


def kicked_loop(case, controller, rng, outcome):
    disturbances = shifted_disturbances(case, rng, STEPS, case.plant.reach)
    states, plans, margins = run_loop(case, controller, disturbances, rng.uniform(*KICKS))
    if margins[-LAST_STEPS:].min() > STRANDED:
        outcome.faults.append(f"the loop did not come back: it ends {margins[-1]:.3g} past its limit")
    return states, plans, margins


def check_theorem_3(case, run, rng, outcome):
    reach = case.plant.reach
    states, plans, margins = run
    if not FIRST_RELEASE and not all(plans):
        outcome.faults.append(f"the plan at step {plans.index(None)} failed and has no recovery")

    # The kick is outside the set, so the inputs that were on their way then are left out.
    times = [time for time in range(STEPS - reach + 1) if not time <= KICK_STEP < time + reach]
    certificates = [plan and plan.certificate for plan in plans]
    risks = [certificates[time].first_step["x_upper"] if certificates[time] else 1.0 for time in times]
    violated = margins[np.array(times) + reach - 1] > 0
    # Steps that are a reach apart form a martingale, and there are `reach` such chains.
    outcome.figures.append(rate_figure("loop sum", np.mean(risks), violated.mean(), len(times) / reach))

    # A count of violations says little. The risk given the past is sharper, so it is checked at two steps.
    for time in (KICK_STEP + 1 + rng.integers(2), rng.integers(STEPS)):
        if certificates[time]:
            check_plan(case, plans[time], states[time], rng, outcome)


def attack_loop(case, rng, outcome):
    controller = designs.make_controller(case, designs.make_uncertainty(case))
    check_theorem_3(case, kicked_loop(case, controller, rng, outcome), rng, outcome)


def attack_tube(case, rng, outcome):
    tube = designs.make_controller(case, designs.make_uncertainty(case))
    steps = designs.TUBE_STEPS
    runs = [run_loop(case, tube, shifted_disturbances(case, rng, steps, steps)) for _ in range(TUBE_EPISODES)]
    if not tube.plan(case.plant.x0).solved:
        outcome.refusal = "no plan: the tube's first step is infeasible"
        return
    listed = tube.certificate.steps["x_upper"] - 1
    stated = float(np.mean(tube.certificate.risk["x_upper"]))
    seen = float(np.mean([margins[listed] > 0 for *_, margins in runs]))
    outcome.figures.append(rate_figure("tube", stated, seen, TUBE_EPISODES))
    run = kicked_loop(case, tube, rng, outcome)
    if not FIRST_RELEASE:  # There a tube's plans have no certificates of their own.
        check_theorem_3(case, run, rng, outcome)


def given_the_past(case, states, inputs):
    """The case, with its constant as the transitions so far reveal it. The plant is of first order."""
    source = case.source
    if not source.constant:
        return case
    undisturbed = case.plant.solution(states[:-1].T, inputs[:, 0], np.zeros(len(inputs)))[-1, 0]
    variance = 1 / (1 / source.constant**2 + len(inputs) / source.noise**2)
    mean = variance * np.sum(states[1:, 0] - undisturbed) / source.noise**2
    return replace(case, source=replace(source, offset=mean, constant=np.sqrt(variance)))


def whole_state(plant, state, inputs):
    """With the last of the earlier `inputs`, (step, 1), that are still in transit."""
    commands = np.concatenate([np.zeros(plant.delay), inputs[:, 0]])
    return np.concatenate([state, commands[len(commands) - plant.delay :]])


def attack_study(case, rng, outcome):
    """The study supplies states and inputs only. What follows from each pair is our own."""
    reach = case.plant.reach
    uncertainty = designs.make_uncertainty(case)
    controller = designs.make_controller(case, uncertainty)
    size = {"steps": STUDY_STEPS, "episodes": STUDY_EPISODES}
    x0 = case.plant.told(case.plant.x0)
    runs = dr.simulate(controller, uncertainty, x0=x0, seed=case.seed, **size)["controller"]
    certified = runs.certified_risk("x_upper")
    for episode, time in np.ndindex(STUDY_EPISODES, STUDY_STEPS - reach + 1):
        stated = certified[episode, study_index(time, reach)]
        if np.isnan(stated):
            continue
        states = runs.states[episode, : time + 1]
        now = given_the_past(case, states, runs.inputs[episode, :time])
        u = runs.inputs[episode, time, 0]
        x = whole_state(case.plant, states[-1], runs.inputs[episode, :time])
        adversary = Adversary(Future(now, x, lambda *_, u=u: u, reach), case.ball, rng, STUDY_SAMPLES)
        adversary.aim_at(("x_upper", reach))
        truth = adversary.truth([("x_upper", reach)])
        place = f"episode {episode}, input {time}"
        outcome.figures.append(Figure.judged("certified_risk", place, stated, truth, case.samples))
    if not outcome.figures:
        outcome.refusal = "the study gives no certified risk"
        if not case.source.constant:
            outcome.faults.append(outcome.refusal)
