"""What a controller is told of the state."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from drmpc._shared.checks import as_array
from drmpc._shared.types import Array, Indices
from drmpc.estimation.ekf import Belief, Estimator, ExtendedKalmanFilter, Update
from drmpc.estimation.sensor import Sensor
from drmpc.estimation.state_error import PilotErrors
from drmpc.modeling.covariance import without_round_off
from drmpc.modeling.state_error import JointCovariance, StateError
from drmpc.studies.episode_draws import EpisodeDraws
from drmpc.studies.plant import Plant

_ROUND_OFF = 1e-9  # A covariance that must change by more, relative to its largest entry, is wrong.


class Told(NamedTuple):
    """What goes to the controller along with one state.

    Attributes:
        error: For the certificates.
        constants: The estimates by name that it is to plan with.
    """

    error: JointCovariance | StateError
    constants: Mapping[str, Array]


@dataclass(frozen=True, eq=False)
class Sensing:
    """How the plant's state reaches the controller.

    Attributes:
        sensor: What is measured. None if the controller is given the state, less its drawn error.
        estimator: Turns the readings into a state. Without one, every state is measured.
        pilot: The errors seen in trial episodes, where a certificate needs them.
    """

    sensor: Sensor | None
    estimator: Estimator | None
    pilot: PilotErrors | None = None

    @property
    def estimates_constants(self) -> bool:
        return isinstance(self.estimator, ExtendedKalmanFilter) and bool(self.estimator.constants)


class Observer:
    """Senses the episodes of one batch."""

    def __init__(self, sensing: Sensing, plant: Plant, drawn: EpisodeDraws) -> None:
        self._sensing = sensing
        self._seen = plant.seen
        self._labels = [plant.model.states.labels[index] for index in plant.seen]
        self._drawn = drawn
        self._updates = []
        if sensing.estimator is not None:
            guesses = (drawn.x0 - drawn.errors[0])[plant.seen]
            self._updates = [sensing.estimator.start(guess.copy()) for guess in guesses.T]

    def look(
        self, step: int, x: Array, u: Array, acting: Array, p: Array, live: Indices
    ) -> tuple[Array, dict[int, Told]]:
        """The states that the controller is given, and by episode what else it is told.

        `u` was commanded in the step before, and `acting` acted in it.
        """
        sensor = self._sensing.sensor
        pilot = self._sensing.pilot
        error = live_columns(self._drawn.errors[step], live)
        if sensor is None:
            return (x - error)[self._seen], {}

        y = sensor.read(x, acting, p) + live_columns(self._drawn.noise[step], live)
        told = {} if pilot is None else dict.fromkeys(live.tolist(), Told(pilot.at(step), {}))
        if self._sensing.estimator is None:
            readings = [sensor.layout.labels.index(label) for label in self._labels]
            return y[readings] - error[self._seen], told

        given = np.empty((len(self._seen), len(live)))
        for column, episode in enumerate(live.tolist()):
            applied = u[:, column].copy() if step else None
            result = self._updates[episode](sensor.named(y[:, column]), applied)
            given[:, column], covariance = _read_estimate(result, len(self._seen))
            if covariance is None:
                continue
            if np.isfinite(covariance).all():
                told[episode] = self._told(self._updates[episode], covariance)
            else:
                given[:, column] = np.nan
        return given, told

    def _told(self, update: Update, covariance: Array) -> Told:
        estimator = self._sensing.estimator
        if not isinstance(update, Belief):
            return Told(JointCovariance(_tidied(covariance), {}), {})
        if not (isinstance(estimator, ExtendedKalmanFilter) and estimator.constants):
            return Told(JointCovariance(covariance, {}), {})
        joint = update.covariance
        return Told(joint, joint.constants if estimator.pass_constants else {})


def _tidied(covariance: Array) -> Array:
    """Another filter's covariance without its round-off. One that is further off stays, for `plan` to refuse."""
    tidy = without_round_off(covariance)
    is_close = np.abs(tidy - covariance).max() <= _ROUND_OFF * np.abs(covariance).max()
    return tidy if is_close else covariance


def _read_estimate(result: object, size: int) -> tuple[Array, Array | None]:
    """The state, and its covariance if the estimator gave one."""
    if isinstance(result, tuple) and len(result) == 2 and np.ndim(result[1]) == 2:
        state = as_array("the estimate", result[0]).ravel()
        covariance = as_array("the estimate's covariance", result[1])
    else:
        state = as_array("the estimate", result).ravel()
        covariance = None
    if state.size != size or (covariance is not None and covariance.shape != (size, size)):
        raise ValueError(
            f"an estimator must return {size} states, alone or with their ({size}, {size}) covariance"
        )
    return state, covariance


def live_columns(array: Array, live: Indices) -> Array:
    """`array[:, live]`, without a copy while every episode lives."""
    return array if len(live) == array.shape[1] else array[:, live]
