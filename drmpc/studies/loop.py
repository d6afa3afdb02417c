"""One controller on one plant. Episodes advance side by side, so that the plant is stepped in batches."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from drmpc._shared.checks import as_array
from drmpc._shared.types import Array
from drmpc.control import Controller, Plan
from drmpc.estimation.state_error import ErrorSource, PilotErrors, gaussian
from drmpc.results.simulation import Records
from drmpc.studies.actors import BatchActor, FailureRule, Planner
from drmpc.studies.episode_draws import EpisodeDraws, EpisodeSampler
from drmpc.studies.plant import Plant


@dataclass(frozen=True, eq=False)
class Loop:
    controller: Controller
    plant: Plant
    sampler: EpisodeSampler
    estimator: Any
    on_failure: FailureRule
    pilot: PilotErrors | None = None

    @property
    def runs_in_batches(self) -> bool:
        return hasattr(self.controller, "start_episodes")

    def run(self, episodes: range, plans: list[Plan] | None = None) -> Records:
        """The records of these episodes. They do not depend on which other episodes run beside them."""
        plant, sampler, steps, count = self.plant, self.sampler, self.sampler.steps, len(episodes)
        drawn, known = sampler.take(episodes), plant.problem.parameters_at(0, steps + 1)
        p = sampler.parameters(drawn, known[:-1])
        x, u = (
            np.full((plant.model.nx, steps + 1, count), np.nan),
            np.full((plant.model.nu, steps, count), np.nan),
        )
        given = np.full((len(plant.seen), steps, count), np.nan)
        x[:, 0] = drawn.x0
        actor: Planner | BatchActor
        if self.runs_in_batches and plans is None and not callable(self.on_failure):
            actor = BatchActor(self.controller, self.on_failure, count, steps)
        else:
            actor = Planner(self.controller, self.on_failure, count, steps, plans)
        observer = Observer(self, drawn)
        live, now = np.arange(count), drawn.x0
        applied = np.repeat(plant.problem.initial_input[:, None], count, axis=1)
        for step in range(steps):
            state, errors = observer.look(step, now, applied, _columns(p[:, step], live), live)
            live, now, state = _finite(state, live, now, state)
            if not len(live):
                break
            given[:, step, live] = state
            applied = actor.act(step, state, live, errors)
            live, now, applied = _finite(applied, live, now, applied)
            if not len(live):
                break
            substeps = None if actor.substeps is None or self.runs_in_batches else actor.substeps[live]
            u[:, step, live] = applied
            now = plant.step(now, applied, _columns(p[:, step], live), substeps)
            live, now, applied = _finite(now, live, now, applied)
            if not len(live):
                break
            x[:, step + 1, live] = now
        margins, costs = plant.judge(x, u, p, sampler.parameters(drawn, known[1:]))
        told = x[:, :-1].copy()
        told[plant.seen] = given
        plant.drop_round_off(
            margins, (x[:, :-1], p), (told, np.broadcast_to(known[:-1].T[:, :, None], p.shape)), u
        )
        records = {"states": x.T, "inputs": u.T, "margins": margins.T, "stage_costs": costs.T}
        if sampler.sensor is not None or sampler.has_errors:
            records["estimates"] = given.T
        return records | actor.records()


class Observer:
    """What the controller is told of the state."""

    def __init__(self, loop: Loop, drawn: EpisodeDraws) -> None:
        self.loop, self.drawn, self.sensor = loop, drawn, loop.sampler.sensor
        self.updates = []
        if loop.estimator is not None:
            guesses = (drawn.x0 - drawn.errors[0])[loop.plant.seen]
            self.updates = [loop.estimator.start(guess.copy()) for guess in guesses.T]

    def look(
        self, step: int, x: Array, u: Array, p: Array, live: np.ndarray
    ) -> tuple[Array, dict[int, ErrorSource]]:
        """The states that the controller is given, and by episode what is known of their error."""
        loop, sensor, seen = self.loop, self.sensor, self.loop.plant.seen
        error = _columns(self.drawn.errors[step], live)
        if sensor is None:
            return (x - error)[seen], {}
        y = sensor.read(x, u, p) + _columns(self.drawn.noise[step], live)
        errors = {} if loop.pilot is None else dict.fromkeys(live.tolist(), loop.pilot.at(step))
        if loop.estimator is None:
            labels = loop.controller.problem.model.states.labels
            return y[[sensor.layout.labels.index(label) for label in labels]] - error[seen], errors
        given = np.empty((len(seen), len(live)))
        for column, episode in enumerate(live.tolist()):
            result = self.updates[episode](sensor.named(y[:, column]), u[:, column].copy() if step else None)
            given[:, column], covariance = unpack_estimate(result, len(seen))
            if covariance is not None and np.isfinite(covariance).all():
                errors[episode] = gaussian(covariance)
            elif covariance is not None:
                given[:, column] = np.nan
        return given, errors


def unpack_estimate(result: Any, size: int) -> tuple[Array, Array | None]:
    """The state, and its covariance if the estimator gave one."""
    paired = isinstance(result, tuple) and len(result) == 2 and np.ndim(result[1]) == 2
    state = as_array("the estimate", result[0] if paired else result).ravel()
    covariance = as_array("the estimate's covariance", result[1]) if paired else None
    if state.size != size or (covariance is not None and covariance.shape != (size, size)):
        raise ValueError(
            f"an estimator must return {size} states, alone or with their ({size}, {size}) covariance"
        )
    return state, covariance


def _columns(array: Array, live: np.ndarray) -> Array:
    return array if len(live) == array.shape[1] else array[:, live]


def _finite(tested: Array, *arrays: np.ndarray) -> tuple[np.ndarray, ...]:
    """`arrays` without the episodes in which `tested` is not finite."""
    finite = np.isfinite(tested)
    return arrays if finite.all() else tuple(array[..., finite.all(axis=0)] for array in arrays)
