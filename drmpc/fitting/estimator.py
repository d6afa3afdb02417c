"""The observer of a fit with `measure`, as `simulate` takes an estimator."""

from collections.abc import Mapping

import numpy as np

from drmpc._shared.frozen import Frozen, FrozenDict
from drmpc._shared.types import Array, Values
from drmpc.estimation.ekf import Update
from drmpc.fitting.replay import Replay
from drmpc.fitting.tracker import Tracker


class InnovationsEstimator(Frozen):
    """The `Estimator` of a fit with `measure`. It gives the state of `fit.problem` exactly, so its covariance is 0.

    It follows that problem's own clock and profiles, as `simulate` does. On a real plant, use `fit.start`.

    Args:
        replay: What is frozen of the fit.

    Attributes:
        measure: What it reads. The noise is 0, since that of the sensors is part of the fitted model.
    """

    def __init__(self, replay: Replay) -> None:
        self.measure: Mapping[str, float] = FrozenDict(dict.fromkeys(replay.source.measured, 0.0))
        self._replay = replay
        self._freeze()

    def __repr__(self) -> str:
        return f"the fitted observer on {', '.join(self.measure)}"

    def start(self, x0: Values) -> Update:
        """Begin an episode.

        Args:
            x0: The whole state of `fit.problem` at the first readings.

        Returns:
            That episode's function `(y, u) -> (x, covariance)`; see `Estimator.start`.
        """
        problem = self._replay.problem
        model = problem.model
        tracker = Tracker(self._replay)
        x = model.states.flatten("x0", x0)
        in_transit = problem.initial_transit
        step = 0

        def update(y: Mapping[str, Array], u: Array | None) -> tuple[Array, Array]:
            nonlocal x, in_transit, step
            if u is not None:
                commanded = model.inputs.flatten("u", u)
                readings = tracker.layout.flatten("y", {name: y[name] for name in y if name in self.measure})
                p, p_next = problem.parameters_at(step, 2)
                x = tracker.advance(x, model.dead_time.acting(in_transit, commanded), p, p_next, readings)
                in_transit = model.dead_time.following(in_transit, commanded)
                step += 1
            return x.copy(), np.zeros((model.nx, model.nx))

        return update
