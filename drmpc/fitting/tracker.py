"""From what a running plant measures to the state of the fitted model, one step at a time."""

import casadi as ca
import numpy as np

from drmpc._shared.types import Array
from drmpc.fitting.process.process import Process
from drmpc.fitting.process.signals import Kind, State
from drmpc.fitting.replay import Replay
from drmpc.fitting.sources.source import Step
from drmpc.modeling import Model
from drmpc.modeling.expressions.compiled import symbolic
from drmpc.modeling.expressions.layout import Layout
from drmpc.modeling.expressions.symbols import concatenated
from drmpc.modeling.expressions.tape import Tape


class Tracker:
    """Advances the whole state of the fitted model by what was measured."""

    def __init__(self, replay: Replay) -> None:
        self._replay = replay
        self._model = replay.problem.model
        self._own = replay.source.model
        self.layout = Layout("measured", replay.source.measured)
        self._tape = replay.problem.compiled("added states", lambda: _added_tape(self._model, replay.process))
        labels = self._model.parameters.labels
        self._kept = [entry for entry, label in enumerate(self._own.parameters.labels) if label in labels]
        self._kept_at = [labels.index(self._own.parameters.labels[entry]) for entry in self._kept]

    def advance(self, x: Array, u: Array, p: Array, p_next: Array, measured: Array) -> Array:
        """The state after a step from `x`, in which `u` acted and the parameters were `p`."""
        step = Step(
            x[: self._own.nx], self._last(x), u, self._own_parameters(p), self._own_parameters(p_next)
        )
        values, own = self._replay.source.follow(step, measured)
        following = np.concatenate([own, self._tape(x, p, values)])
        if not np.isfinite(following).all():
            raise ValueError(
                "no finite disturbance explains what was measured. Check the readings and their units"
            )
        return following

    def _last(self, x: Array) -> Array:
        process = self._replay.process
        if not process.keeps_last:
            return np.zeros(len(process.channels))
        places = [self._model.states[State(label, Kind.LAG, 1).name].start for label in process.channels]
        return x[places] + [process.means[label] for label in process.channels]

    def _own_parameters(self, p: Array) -> Array:
        own = self._own.nominal.copy()
        own[self._kept] = p[self._kept_at]
        return own


@symbolic
def _added_tape(model: Model, process: Process) -> Tape:
    """(x, p, the series' values) -> the next added states."""
    x, _, p, _ = model.symbols()
    values = ca.SX.sym("values", len(process.channels))
    labels = (*model.states.labels, *model.parameters.labels)
    signals = dict(zip(labels, [*ca.vertsplit(x), *ca.vertsplit(p)], strict=True))
    signals |= process.innovations(dict(zip(process.channels, ca.vertsplit(values), strict=True)), signals)
    return Tape([x, p, values], concatenated(process.step(signals)[1].values()))
