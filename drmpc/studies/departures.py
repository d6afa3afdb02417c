"""How the plant of a study departs from what a controller's certificates assume, in sentences."""

import numpy as np

from drmpc._shared.types import Array
from drmpc.assurance.certified import CertifiedMPC
from drmpc.assurance.tube import TubeMPC
from drmpc.assurance.wrapping import unwrapped
from drmpc.modeling.expressions.layout import entry_labels
from drmpc.results.simulation import Simulation
from drmpc.studies.loop import Loop
from drmpc.studies.plant import inputs_acting
from drmpc.studies.premises import compared_episodes, reached_rows, with_draws
from drmpc.studies.tails import own_draws, worst_tail

_SAME_STEP = 1e-6  # Of a state's largest value. It is far above the error of an accurate integration.


def departures(loop: Loop, simulation: Simulation, rows: list[str]) -> list[str]:
    """The premises of the certificates of `rows` that the study's own steps are seen to break."""
    episodes = compared_episodes(simulation.episodes, simulation.steps)
    p = loop.sampler.met(loop.plant.problem, episodes)
    return [*_of_model(loop, simulation, episodes, p), *_of_draws(loop, set(rows), p)]


def _of_model(loop: Loop, simulation: Simulation, episodes: range, p: Array) -> list[str]:
    """Where the controller's model, given the true state and draws, misses the plant's next state."""
    problem = loop.controller.problem
    x = simulation.states[: len(episodes)].T[loop.plant.seen]
    acting = inputs_acting(problem, simulation.inputs[: len(episodes)].T)
    own_p = with_draws(loop, loop.sampler.known(problem, episodes)[0], p)
    lived = np.asarray(np.isfinite(x[:, 1:]).all(axis=0))
    true = x[:, 1:][:, lived]
    predicted = problem.model.true_step(x[:, :-1][:, lived], acting[:, lived], own_p[:, lived])
    misses = np.fmax.reduce(np.abs(true - predicted), axis=1, initial=0.0)
    shares = misses / np.abs(true).max(axis=1, initial=np.finfo(float).tiny)
    if shares.max() <= _SAME_STEP:
        return []
    state = problem.model.states.labels[shares.argmax()]
    size = f"{misses[shares.argmax()]:.3g} {problem.model.units.get(state, '')}".rstrip()
    return [
        f"The plant is not the controller's model: under the same draws, that misses the next {state} by up to "
        f"{size}. No set covers an error of the model."
    ]


def _of_draws(loop: Loop, rows: set[str], p: Array) -> list[str]:
    """The quantities that reach `rows`, and that the certificates leave out or whose tails the set does not hold."""
    controller = unwrapped(loop.controller)
    if not isinstance(controller, CertifiedMPC | TubeMPC):
        return []
    problem = controller.problem
    sentences = []
    for name in loop.sampler.uncertainty.per_step:
        if name not in problem.model.parameters or not rows & reached_rows(problem, [name]):
            continue
        true = p[loop.plant.model.parameters[name]]
        if name not in controller.uncertainty.per_step:
            sentences.append(f"The plant draws {name} at each step, and the certificates do not.")
        elif controller.ambiguity.scale_free and len(true) == problem.model.parameters.width(name):
            sentences += _of_tails(controller, name, true.reshape(len(true), -1))
    return sentences


def _of_tails(controller: CertifiedMPC | TubeMPC, name: str, true: Array) -> list[str]:
    tail = worst_tail(controller, {name: true})
    if tail is None or tail.is_chance:
        return []
    entry = entry_labels(name, len(true)).index(tail.label)
    sampled = own_draws(controller, name)[entry]
    sentence = f"The true draws lie outside its set: {tail.figures()}."
    if not sampled.std():
        return [sentence]
    drift = (true[entry].mean() - sampled.mean()) / sampled.std()
    spread = true[entry].std() / sampled.std()
    return [
        f"{sentence} Against what it samples, {tail.label} has moved by {drift:+.2f} standard deviations, and has "
        f"{spread:.2f} times the spread."
    ]
