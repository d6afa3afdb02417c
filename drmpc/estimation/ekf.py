"""State estimators for the closed loop."""

from collections.abc import Callable, Mapping
from typing import Any, Protocol

import casadi as ca
import numpy as np

from drmpc._shared.types import Array
from drmpc.estimation.sensor import Sensor
from drmpc.modeling import ControlProblem, Model, Uncertainty
from drmpc.modeling.expressions.tape import Program, Tape
from drmpc.shifts.shifted import pooled_samples

Update = Callable[[Mapping[str, Array], Array | None], Any]
_MOMENT_SAMPLES = 100_000


class Estimator(Protocol):
    """Anything that turns readings into a state. It may carry the `measure` that it was designed for."""

    def start(self, x0: Array) -> Update:
        """One episode's function `(y, u) -> x` or `-> (x, covariance)`, from the first guess `x0`.

        `y` holds this step's readings by name. `u` is the input applied since the last, and None at first.
        """
        ...


class ExtendedKalmanFilter:
    """Takes its covariances from `uncertainty` and from `measure`, which maps states and outputs to their noise.

    `initial_state` is the error of the first guess and `per_step` the process noise. `constant` parameters are
    estimated along with the state, so that their doubt shows in its covariance. Pass a problem in place of a
    model to follow its profiles.
    """

    def __init__(
        self, model: Model | ControlProblem, uncertainty: Uncertainty, measure: Mapping[str, Any]
    ) -> None:
        if not isinstance(model, Model | ControlProblem) or not isinstance(uncertainty, Uncertainty):
            raise TypeError(
                "ExtendedKalmanFilter takes a model or a problem, an Uncertainty, and what is measured"
            )
        self.problem = model if isinstance(model, ControlProblem) else ControlProblem(model, 1)
        self.model, self.measure = self.problem.model, dict(measure)
        self._sensor = Sensor(self.model, measure)
        draws = uncertainty.draw(self.model, 1, 1, 0)
        self._constant, self._per_step = list(draws.constant_index), list(draws.per_step_index)
        first, constant, per_step = (
            pooled_samples(uncertainty, self.model, group, _MOMENT_SAMPLES)
            for group in ("initial_state", "constant", "per_step")
        )
        self._prior = _moments(np.vstack([first, constant]))
        self._process = _moments(per_step)
        self._noise = _moments(self._sensor.draw(_MOMENT_SAMPLES, 1, 0)[0])
        self._advance, self._read = self._linearised(advance=True), self._linearised(advance=False)

    def __repr__(self) -> str:
        return f"an extended Kalman filter on {', '.join(self.measure)}"

    def _linearised(self, advance: bool) -> Tape:
        """(x, u, p) -> the next state or the readings, then their Jacobian in x and the uncertain parameters."""
        model, program = self.model, Program()
        x, u, p, _ = model.symbols()
        z = model.dynamics.algebraic(program, x, u, p)
        if advance:
            value = model.dynamics.advance(program, x, u, p, z)
        else:
            quantities = model.quantities(x, u, p, z)
            value = ca.vertcat(*(quantities[name] for name in self.measure))
        columns = [*range(model.nx), *(model.nx + model.nu + i for i in self._constant + self._per_step)]
        jacobian = program.jacobian(value, ca.vertcat(x, u, p))[:, columns]
        return Tape([x, u, p], ca.vec(ca.horzcat(value, jacobian).T), program)

    def start(self, x0: Any) -> Update:
        return _Run(self, self.model.states.flatten("x0", x0))


class _Run:
    """The belief is about the state, the constant parameters and the current step's disturbance.

    The disturbance belongs to it because a reading can depend on it, and then tells of the next state too.
    """

    def __init__(self, design: ExtendedKalmanFilter, x0: Array) -> None:
        self.design, self.step, self.nx = design, 0, len(x0)
        self.kept = self.nx + len(design._constant)
        self.mean = np.concatenate([design._prior[0], design._process[0]])
        self.mean[: self.nx] += x0
        self.covariance = np.zeros((len(self.mean), len(self.mean)))
        self.covariance[: self.kept, : self.kept] = design._prior[1]
        self.covariance[self.kept :, self.kept :] = design._process[1]

    def __call__(self, y: Mapping[str, Array], u: Array | None) -> tuple[Array, Array]:
        design = self.design
        with np.errstate(all="ignore"):
            if u is not None:
                u = design.model.inputs.flatten("u", u)
                self._predict(u)
            readings = design._sensor.layout.flatten(
                "y", {name: y[name] for name in y if name in design.measure}
            )
            self._correct(readings, design.problem.initial_input if u is None else u)
        return self.mean[: self.nx].copy(), self.covariance[: self.nx, : self.nx].copy()

    def _point(self, u: Array) -> tuple[Array, Array, Array]:
        design = self.design
        p = design.problem.parameters_at(self.step, 1)[0]
        p[design._constant + design._per_step] = self.mean[self.nx :]
        return self.mean[: self.nx], u, p

    def _predict(self, u: Array) -> None:
        design, point = self.design, self._point(u)
        result = design._advance(*point, substeps=design.model.substeps_for(*point)).reshape(self.nx, -1)
        transition = np.diag(np.arange(len(self.mean)) < self.kept).astype(float)
        self.mean[: self.nx], transition[: self.nx] = result[:, 0], result[:, 1:]
        self.covariance = transition @ self.covariance @ transition.T
        self.mean[self.kept :], self.covariance[self.kept :, self.kept :] = design._process
        self.step += 1

    def _correct(self, y: Array, u: Array) -> None:
        result, (bias, noise) = self.design._read(*self._point(u)).reshape(len(y), -1), self.design._noise
        slope = result[:, 1:]
        spread = slope @ self.covariance @ slope.T + noise
        if not np.isfinite(spread).all():
            self.mean[:] = np.nan
            return
        # In units of each reading's spread, so that the pseudo-inverse drops only what is truly exact.
        units = np.sqrt(np.where(np.diag(spread) > 0, np.diag(spread), 1.0))
        inverse = np.linalg.pinv(spread / np.outer(units, units), hermitian=True) / np.outer(units, units)
        gain = self.covariance @ slope.T @ inverse
        self.mean += gain @ (y - bias - result[:, 0])
        rest = np.eye(len(self.mean)) - gain @ slope
        self.covariance = (
            rest @ self.covariance @ rest.T + gain @ noise @ gain.T
        )  # Joseph's form stays positive.


def _moments(samples: Array) -> tuple[Array, Array]:
    mean = samples.mean(axis=1)
    deviations = samples - mean[:, None]
    return mean, deviations @ deviations.T / samples.shape[1]
