"""The innovations form of a plant of which only some quantities are measured.

An observer with a fixed gain K predicts the readings y. Its error r is the series that is fitted:

    x⁻ = step(x̂, u),   r = y − h(x⁻),   x̂⁺ = x⁻ + K r.

Read from right to left, that is a model of the readings: r drives it, and its state is known exactly, since it
follows from the past readings. Any stable observer will do for that, because the fitted process takes up the memory
that a poor gain leaves in r. A good one keeps that memory short.

The user's own states are x = x⁻ + G r, where G is K except that a measured state is its reading.
"""

from collections.abc import Mapping, Sequence

import casadi as ca
import numpy as np

from drmpc._shared.types import Array, Mask
from drmpc.fitting.process.signals import runs_of
from drmpc.fitting.sources.gains import Linearisation, readings_function
from drmpc.fitting.sources.parameters import accurate_substeps
from drmpc.fitting.sources.source import Reading, Source, Step
from drmpc.fitting.table import Table
from drmpc.modeling import Model
from drmpc.modeling.expressions.compiled import symbolic
from drmpc.modeling.expressions.layout import Layout
from drmpc.modeling.expressions.native.scan import PER_SAMPLE, PER_STEP
from drmpc.modeling.expressions.tape import Program, Tape

_TRIAL_ROWS = 5_000  # The gains are compared on at most so many rows.
_MOST_SETTLING = 0.25  # The share of the rows that may be lost while an observer settles after the gaps
_NO_SAMPLES = np.empty((1, 0, 0))


class Observer(Source):
    """Chooses, among Kalman gains for several ratios of noise, the one that predicts the fitted rows best.

    Args:
        model: The user's own.
        layout: What is measured.
        noise: The standard deviation of each reading's noise, or None if it is not known.
        names: The parameters through which the unmeasured disturbances enter.
        nominal: The parameters' values where a log has no column, (np,).
        table: The fitted log, with gaps for the held-out rows.
        guess: A rough state for the log's start, (nx,), with NaN where there is none.
    """

    def __init__(
        self,
        model: Model,
        layout: Layout,
        noise: Array | None,
        names: Sequence[str],
        nominal: Array,
        table: Table,
        guess: Array,
    ) -> None:
        self.model = model
        self.labels = [f"{label}_error" for label in layout.labels]
        self.replaced: list[str] = []
        self.measured: Mapping[str, int] = layout.widths()
        self.needs_states = True
        self.description = f"an observer's error in predicting {', '.join(layout)}"
        self._layout = layout
        self._nominal = nominal
        self._readings = readings_function(model, layout)
        self._tape = _observer_tape(model, self._readings)
        self._states = [
            model.states.labels.index(label) for label in layout.labels if label in model.states.labels
        ]
        self._state_readings = [
            entry for entry, label in enumerate(layout.labels) if label in model.states.labels
        ]

        rows, is_whole = self._rows(table)
        if not is_whole.any():
            raise ValueError(
                "the half of the log that is fitted has no two whole rows that follow each other"
            )
        u, p, _, y, _ = np.split(
            rows[is_whole], np.cumsum([model.nu, model.np, model.np, layout.size]), axis=1
        )
        linear = Linearisation(model, self._readings, names, u.mean(axis=0), p.mean(axis=0), y, guess)
        self._start = np.where(np.isnan(guess), linear.state, guess)
        probes = np.concatenate([np.repeat(linear.state[:, None], len(u), axis=1), u.T, p.T])
        self._substeps = accurate_substeps(model, probes)
        trial = _trial_rows(is_whole)
        self.gain, self._settling = self._best_gain(linear, noise, rows[trial], is_whole[trial])
        self._own_gain = self.gain.copy()
        self._own_gain[self._states] = np.eye(layout.size)[self._state_readings]

    def _rows(self, table: Table) -> tuple[Array, Mask]:
        """The tape's inputs for each step but the last, and the steps in which nothing is missing."""
        model = self.model
        table.require(self._layout.labels, "measure names it")
        table.require(model.inputs.labels, "the observer needs the inputs")
        p = table.stacked(model.parameters, self._nominal)
        drive = np.concatenate([table.acting_inputs(model)[:, :-1], p[:, :-1]])
        arrival = np.concatenate([p[:, 1:], table.stacked(self._layout)[:, 1:]])
        moves = np.isfinite(drive).all(axis=0)
        is_whole = moves & np.isfinite(arrival).all(axis=0)
        return np.nan_to_num(np.concatenate([drive, arrival, [moves, is_whole]]).T, copy=False), is_whole

    def _run(self, start: Array, rows: Array, gains: Array) -> tuple[Array, Array]:
        """x̂⁺ (nx, step, gain) and r (reading, step, gain), for gains (gain, nx, reading)."""
        starts = np.repeat(start[:, None], len(gains), axis=1)
        per_sample = np.ascontiguousarray(np.concatenate([starts, gains.T.reshape(-1, len(gains))]))
        sources = [(PER_SAMPLE, row) for row in range(len(per_sample))]
        sources += [(PER_STEP, row) for row in range(rows.shape[1])]
        out = np.empty((self._tape.size, len(rows), len(gains)))
        self._tape.scan(
            np.array(sources),
            np.ascontiguousarray(rows),
            per_sample,
            _NO_SAMPLES,
            out,
            substeps=self._substeps,
            carried=self.model.nx,
        )
        return out[: self.model.nx], out[self.model.nx :]

    def _best_gain(
        self, linear: Linearisation, noise: Array | None, rows: Array, is_whole: Mask
    ) -> tuple[Array, int]:
        """The gain, and the steps that it takes to forget its start."""
        runs = runs_of(is_whole)
        allowed = np.quantile(runs[is_whole], _MOST_SETTLING)
        candidates = linear.gains(noise)
        quickest = min(settling for _, settling in candidates)
        candidates = [(gain, settling) for gain, settling in candidates if settling <= max(allowed, quickest)]
        judged = np.flatnonzero(runs > max(settling for _, settling in candidates) + 1)
        if len(judged) < 2:
            raise ValueError(
                f"an observer on {', '.join(self._layout)} takes {quickest} steps to forget where it started, and the "
                "log's fitted stretches are not that long. Record longer without a gap, or measure more"
            )
        _, errors = self._run(self._start, rows, np.array([gain for gain, _ in candidates]))
        # The fit takes out a bias and a memory, so a gain is judged by what a first-order autoregression leaves.
        now = errors[:, judged] - errors[:, judged].mean(axis=1, keepdims=True)
        before = errors[:, judged - 1] - errors[:, judged - 1].mean(axis=1, keepdims=True)
        with np.errstate(all="ignore"):
            left = (now**2).sum(axis=1) - (now * before).sum(axis=1) ** 2 / (before**2).sum(axis=1)
            scores = np.log(left).sum(axis=0)
        return candidates[int(np.where(np.isnan(scores), np.inf, scores).argmin())]

    def read(self, table: Table) -> Reading:
        rows, is_whole = self._rows(table)
        estimates, errors = (result[:, :, 0] for result in self._run(self._start, rows, self.gain[None]))
        is_lost = ~np.isfinite(estimates).all(axis=0)
        if is_lost.any():
            raise ValueError(
                f"the model gives no finite state at row {is_lost.argmax() + 1:,} of the log. Guard its roots and "
                "logarithms, as in sqrt(fmax(level, 0)), or pass a rough first state as x0="
            )
        is_settled = runs_of(is_whole) > self._settling
        errors = np.where(is_settled, errors, np.nan)
        states = estimates + (self._own_gain - self.gain) @ errors
        nothing = np.full((len(errors), 1), np.nan)
        values = np.hstack([errors, nothing])
        states = np.hstack([np.full((self.model.nx, 1), np.nan), states])
        return Reading(dict(zip(self.labels, values, strict=True)), states)

    def follow(self, step: Step, measured: Array) -> tuple[Array, Array]:
        difference = self.gain - self._own_gain
        row = np.concatenate([step.u, step.p, step.p_next, measured, [1.0, 1.0]])
        estimates, errors = self._run(step.x + difference @ step.last, row[None], self.gain[None])
        return errors[:, 0, 0], estimates[:, 0, 0] - difference @ errors[:, 0, 0]

    def offset(self, last: ca.SX) -> ca.SX:
        return ca.sparsify(ca.DM(self.gain - self._own_gain)) @ last

    def correction(self, values: ca.SX) -> ca.SX:
        return ca.sparsify(ca.DM(self._own_gain)) @ values

    def readings(self, x: ca.SX, p: ca.SX, last: ca.SX) -> dict[str, ca.SX]:
        y = self._readings(x - self.correction(last), p) + last
        return {name: y[place] for name, place in self._layout.items() if name in self.model.outputs}


def _trial_rows(is_whole: Mask) -> slice:
    """The first block that is no outage: it has at least half as many whole rows as any."""
    counts = np.add.reduceat(is_whole, np.arange(0, len(is_whole), _TRIAL_ROWS))
    block = int(np.argmax(2 * counts >= counts.max()))
    return slice(block * _TRIAL_ROWS, (block + 1) * _TRIAL_ROWS)


@symbolic
def _observer_tape(model: Model, readings: ca.Function) -> Tape:
    """(x̂, K, u, p, next p, y, whether the step can be taken, whether y can be used) -> (x̂⁺, r)."""
    program = Program()
    x, u, p, _ = model.symbols()
    p_next = ca.SX.sym("p_next", model.np)
    y = ca.SX.sym("y", readings.numel_out(0))
    gain = ca.SX.sym("gain", model.nx, y.numel())
    moves = ca.SX.sym("moves")
    is_read = ca.SX.sym("is_read")
    following = model.dynamics.advance(program, x, u, p, model.dynamics.algebraic(program, x, u, p))
    predicted = ca.if_else(moves, following, x)
    error = ca.if_else(is_read, y - readings(predicted, p_next), 0)
    inputs = [x, ca.vec(gain), u, p, p_next, y, moves, is_read]
    return Tape(inputs, ca.vertcat(predicted + gain @ error, error), program)
