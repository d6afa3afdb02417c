"""Steady Kalman gains of a plant, linearised where its log is, for a range of ratios between its noises."""

from collections.abc import Sequence
from contextlib import suppress

import casadi as ca
import numpy as np
import scipy

from drmpc._shared.types import Array
from drmpc.modeling import Model
from drmpc.modeling.expressions.compiled import symbolic
from drmpc.modeling.expressions.layout import Layout
from drmpc.modeling.expressions.symbols import concatenated, depends
from drmpc.modeling.expressions.tape import Program, Tape

_RATIOS = np.logspace(-5, 3, 17)  # Of the disturbances' variance to the readings' noise
_OTHER_NOISE = 1e-3  # On every state beside the named disturbances, so that no integrator goes uncorrected
_LEAST_NOISE = 1e-4  # Of a reading that is stated as exact, as a share of how far it moves in a step
# An observer has forgotten its start once this share of the error is left in its predictions.
_SETTLED = 1e-3
_MOST_SETTLING = 10_000
_NEARNESS = 1e-3  # The weight of the guess, which picks a steady state where there are many


@symbolic
def readings_function(model: Model, layout: Layout) -> ca.Function:
    """(x, p) -> the measured quantities.

    Raises:
        ValueError: If one needs an input or an algebraic variable.
    """
    x, u, p, z = symbols = model.symbols()
    quantities = model.quantities(*symbols)
    for name in layout:
        if depends(quantities[name], ca.vertcat(u, z)):
            raise ValueError(
                f"measure: {name!r} depends on an input or an algebraic variable, so a row of the log does not tell "
                "which step it belongs to. Make it a state, or an output of the states and parameters"
            )
    return ca.Function("readings", [x, p], [concatenated(quantities[name] for name in layout)])


class Linearisation:
    """x⁺ = A x + E w and y = C x, with each reading in units of how far it moves in a step.

    Args:
        model: The plant.
        readings: From `readings_function`.
        names: The parameters that are w.
        u: The mean input.
        p: The mean parameters.
        y: The readings, (step, reading).
        guess: A rough state, with NaN where there is none.

    Attributes:
        state: The steady state that comes nearest to the mean readings.
    """

    def __init__(
        self,
        model: Model,
        readings: ca.Function,
        names: Sequence[str],
        u: Array,
        p: Array,
        y: Array,
        guess: Array,
    ) -> None:
        movements = np.diff(y, axis=0).std(axis=0) if len(y) > 1 else np.zeros(y.shape[1])
        self._units = np.where(movements > 0, movements, 1.0)
        step, read = _linearised(model, readings)
        self.state = _steady_state(model, read, u, p, y.mean(axis=0), guess)
        point = (self.state, u, p)
        by_all = step(*point, substeps=model.substeps_for(*point)).reshape(-1, model.nx).T
        entries = [model.nx + entry for entry in model.parameters.entries(names)]
        self._transition = by_all[:, : model.nx]
        self._effects = by_all[:, entries]
        self._output = read(self.state, p).reshape(-1, y.shape[1]).T[:, 1:] / self._units[:, None]
        if not np.isfinite(by_all).all() or not np.isfinite(self._output).all():
            raise ValueError(
                f"the model has no finite derivative at the state {self.state}, where the observer is designed. "
                "Pass a rough state of the running plant as x0="
            )

    def gains(self, noise: Array | None) -> list[tuple[Array, int]]:
        """Each gain (nx, reading), with the steps that it takes to settle. `noise` is that of the readings."""
        A = self._transition
        C = self._output
        seen = np.vstack([C @ np.linalg.matrix_power(A, power) for power in range(len(A))])
        visibility = _lengths(seen)
        # In these units, an error of 1 in any state shows in the readings about as much as their own movement.
        A = A * visibility[:, None] / visibility
        C = C / visibility
        effects = visibility[:, None] * self._effects / _lengths(seen @ self._effects)
        process = effects @ effects.T + (_OTHER_NOISE if effects.size else 1.0) * np.eye(len(A))
        deviations = np.ones(len(C)) if noise is None else np.maximum(noise / self._units, _LEAST_NOISE)
        sensor = np.diag((deviations / deviations.max()) ** 2)

        found = []
        for ratio in _RATIOS:
            with suppress(np.linalg.LinAlgError, ValueError):
                P = scipy.linalg.solve_discrete_are(A.T, C.T, ratio * process, sensor)
                gain = P @ C.T @ np.linalg.inv(C @ P @ C.T + sensor)
                found.append((gain / visibility[:, None] / self._units, _settling(A, C, gain)))
        if not found:
            raise ValueError(
                "no observer is stable: a state that does not decay by itself never shows in what is measured. "
                "Measure it too, or take it out of the model"
            )
        return found


def _lengths(matrix: Array) -> Array:
    lengths = np.linalg.norm(matrix, axis=0)
    return np.where(lengths > 0, lengths, 1.0)


def _settling(A: Array, C: Array, gain: Array) -> int:
    """The steps after which the error of the start no longer shows in the predicted readings."""
    decay = A - gain @ C @ A
    shown = C @ A
    for steps in range(_MOST_SETTLING):
        if np.abs(shown).max() <= _SETTLED:
            return steps
        shown = shown @ decay
    return _MOST_SETTLING


def _steady_state(model: Model, read: Tape, u: Array, p: Array, y: Array, guess: Array) -> Array:
    # Hidden states are often of the measured ones' kind, and 0 is where roots and logarithms fail.
    start = np.where(np.isnan(guess), y.mean() or 1.0, guess)
    sizes = np.where(start != 0, np.abs(start), 1.0)

    def misfit(x: Array) -> Array:
        moved = (model.step(x, u, p) - x) / sizes
        missed = (read(x, p)[: len(y)] - y) / np.where(y != 0, np.abs(y), 1.0)
        return np.concatenate([moved, missed, _NEARNESS * (x - start) / sizes])

    if not np.isfinite(misfit(start)).all():
        return start
    return np.asarray(scipy.optimize.least_squares(misfit, start, x_scale=sizes).x)


@symbolic
def _linearised(model: Model, readings: ca.Function) -> tuple[Tape, Tape]:
    """(x, u, p) -> the step's Jacobian by (x, p), and (x, p) -> the readings and their Jacobian. Both by columns."""
    program = Program()
    x, u, p, _ = model.symbols()
    following = model.dynamics.advance(program, x, u, p, model.dynamics.algebraic(program, x, u, p))
    step = Tape([x, u, p], ca.vec(program.jacobian(following, ca.vertcat(x, p))), program)
    y = readings(x, p)
    return step, Tape([x, p], ca.vec(ca.horzcat(y, ca.jacobian(y, x))))
