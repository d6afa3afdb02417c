"""A closed loop is judged at its sampling instants. This looks at what a continuous plant does between them."""

from dataclasses import replace

import numpy as np

from drmpc._shared.text import percent
from drmpc._shared.types import Array, Mask
from drmpc.assurance.certifying.margins import INSTANTS
from drmpc.audits.trials import Trials
from drmpc.control import BaseController
from drmpc.results.simulation import Simulation
from drmpc.risk.certificates.certificate import Certificate
from drmpc.studies.episode_draws import EpisodeSampler
from drmpc.studies.plant import Plant, inputs_acting, inputs_before

_FOLLOWED_STEPS = 20_000  # Of the first episodes. Each costs as much as `INSTANTS` steps of the plant.
_LEAST_EPISODES = 100  # However long they are: fewer hardly show a share of 5%.


def caveats(
    design: BaseController, simulation: Simulation, certificate: Certificate, trials: Trials
) -> list[str]:
    """A sentence for each constraint that is violated too often inside a step whose own risk is allowed."""
    # Which recorded rows an episode meets depends on how many episodes there might have been.
    conditions = replace(trials.audited, episodes=trials.sizes.looks[-1])
    plant = Plant(design.problem, conditions.problem, conditions.plant)
    if plant.model.method == "discrete":
        return []
    if plant.is_function:
        return ["Not judged: what the plant does between the sampling instants."]
    episodes = range(min(simulation.episodes, max(_FOLLOWED_STEPS // simulation.steps, _LEAST_EPISODES)))
    p = EpisodeSampler(plant.model, None, conditions).met(plant.problem, episodes)
    x = simulation.states[: len(episodes), :-1].T
    u = simulation.inputs[: len(episodes)].T
    shares = _violated_inside(plant, x, u, p).mean(axis=2)

    sentences = []
    for name, by_step in zip(simulation.rows, shares, strict=True):
        allowed = certificate.allowed[name]
        hidden = np.where(certificate.risk[name] <= allowed, by_step, 0.0)
        if hidden.max() > allowed:
            sentences.append(
                f"Not judged: between the sampling instants, {percent(hidden.max())} of {len(episodes):,} episodes "
                f"violate {name!r} in step {hidden.argmax() + 1}. A shorter dt or a back-off would lower that."
            )
    return sentences


def _violated_inside(plant: Plant, x: Array, u: Array, p: Array) -> Mask:
    """(row, step, episode), for the steps that begin at the states `x`. The arguments are (entry, step, episode)."""
    problem = plant.problem
    inner_model = plant.model.between_instants(plant.model.dt / (INSTANTS + 1))
    violated = np.zeros((len(plant.judged), *u.shape[1:]), bool)
    lived = np.isfinite(x).all(axis=0) & np.isfinite(u).all(axis=0)
    before = inputs_before(problem, u)[:, lived]
    acting = inputs_acting(problem, u)[:, lived]
    x = x[:, lived]
    u = u[:, lived]
    p = p[:, lived]
    for _ in range(INSTANTS):
        x = inner_model.step(x, acting, p)
        margins = problem.margins(x, u, x, p, p, before, acting)
        violated[:, lived] |= (margins > problem.tolerances[:, None])[plant.judged]
    return violated
