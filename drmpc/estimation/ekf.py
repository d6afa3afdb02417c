"""State estimators for the closed loop."""

from collections.abc import Callable, Mapping
from typing import NamedTuple, Protocol

import casadi as ca
import numpy as np
from numpy.typing import ArrayLike

from drmpc._shared.frozen import Frozen, FrozenDict
from drmpc._shared.types import Array, Values
from drmpc.estimation.sensor import Measure, Sensor
from drmpc.modeling import ControlProblem, Model, Uncertainty
from drmpc.modeling.covariance import without_round_off
from drmpc.modeling.expressions.symbols import SYMBOLIC_LOCK
from drmpc.modeling.expressions.tape import Program, Tape
from drmpc.modeling.moments import pooled_samples
from drmpc.modeling.state_error import EstimatedConstants, JointCovariance

# (readings by name, the input since the last call) -> the state, alone or with its covariance
Update = Callable[[Mapping[str, Array], Array | None], ArrayLike | tuple[ArrayLike, ArrayLike]]
_MOMENT_SAMPLES = 100_000  # Gives a normal source's variance to about half a per cent.


class Estimator(Protocol):
    """Anything that turns readings into a state. It may carry the `measure` that it was designed for.

    Example:
        >>> class Smoothing:
        ...     def start(self, x0):
        ...         estimate = np.array(x0, dtype=float)
        ...
        ...         def update(y, u):
        ...             estimate[:] += 0.5 * (y["x"] - estimate)
        ...             return estimate.copy()
        ...
        ...         return update
        >>> Smoothing().start([0.0])({"x": np.array([1.0])}, None)
        array([0.5])
    """

    def start(self, x0: Array) -> Update:
        """Begin an episode.

        Args:
            x0: The first guess of the state, (nx,).

        Returns:
            That episode's function `(y, u) -> x` or `-> (x, covariance)`. `y` holds this step's readings by
            name. `u` is the input commanded at the last step, and None at first. Under dead time it acts later.
        """


class _Moments(NamedTuple):
    mean: Array
    covariance: Array


class ExtendedKalmanFilter(Frozen):
    """An extended Kalman filter that takes its covariances from the sources of uncertainty.

    Each episode has its own belief, so threads can share the filter.

    Args:
        model: The plant. Pass a problem in its place to follow its profiles. A dead time needs the problem,
            which tells the inputs before the first step.
        uncertainty: Its `initial_state` is the error of the first guess, and its `per_step` the process noise.
            `constant` parameters are estimated along with the state, so their doubt shows in its covariance.
        measure: Maps states and outputs to their noise: a standard deviation, or any per-step source.
        pass_constants: Whether `simulate` gives the controller the estimated constants as its `parameters`.
            Certificates follow the estimates either way.

    Attributes:
        model: The plant.
        problem: The problem that was given, or else one with nothing but the model.
        measure: As given. `simulate` uses it unless it is given another.
        constants: The names of the parameters that it estimates.
        pass_constants: As given.

    Raises:
        TypeError: If `model` or `uncertainty` is of another type.
        ValueError: If `measure` is empty, a name is not the model's, or a model with dead time comes alone.

    Example:
        >>> doubt = dr.Uncertainty(initial_state={"x": stats.norm(0, 1)})
        >>> ekf = dr.ExtendedKalmanFilter(dr.Model.linear(A=1, B=1), doubt, measure={"x": 1.0})
        >>> update = ekf.start([0.0])
        >>> x, covariance = update({"x": np.array([1.0])}, None)
        >>> x.round(1), covariance.round(1)
        (array([0.5]), array([[0.5]]))
    """

    def __init__(
        self,
        model: Model | ControlProblem,
        uncertainty: Uncertainty,
        measure: Measure,
        *,
        pass_constants: bool = True,
    ) -> None:
        if not isinstance(model, Model | ControlProblem) or not isinstance(uncertainty, Uncertainty):
            raise TypeError(
                "ExtendedKalmanFilter takes a model or a problem, an Uncertainty, and what is measured"
            )
        if isinstance(model, Model) and model.delay:
            raise ValueError(
                "under dead time the filter must know the inputs that are in transit at the start; pass the "
                "ControlProblem in place of its model"
            )
        self.problem = model if isinstance(model, ControlProblem) else ControlProblem(model, 1)
        self.model = self.problem.model
        self._sensor = Sensor(self.model, measure)
        self.measure = FrozenDict(measure)
        self.constants = tuple(uncertainty.constant)
        self.pass_constants = bool(pass_constants)

        def samples(group: str) -> Array:
            return pooled_samples(uncertainty, self.model, group, _MOMENT_SAMPLES)

        draws = uncertainty.draw(self.model, 1, 1, 0)
        self._uncertain = [*draws.constant_index, *draws.per_step_index]
        self._prior = _moments(np.vstack([samples("initial_state"), samples("constant")]))
        self._process = _moments(samples("per_step"))
        self._noise = _moments(self._sensor.draw(_MOMENT_SAMPLES, 1, 0)[0])
        with SYMBOLIC_LOCK:
            self._advance = self._linearised(advance=True)
            self._read = self._linearised(advance=False)
        self._freeze()

    def __repr__(self) -> str:
        kept = "" if self.pass_constants else ", whose constants the controller is not given"
        return f"an extended Kalman filter on {', '.join(self.measure)}{kept}"

    def _linearised(self, advance: bool) -> Tape:
        """(x, u, p) -> the next state or the readings, each followed by its gradient in x and the uncertain p."""
        model = self.model
        program = Program()
        x, u, p, _ = model.symbols()
        z = model.dynamics.algebraic(program, x, u, p)
        if advance:
            value = model.dynamics.advance(program, x, u, p, z)
        else:
            quantities = model.quantities(x, u, p, z)
            value = ca.vertcat(*(quantities[name] for name in self.measure))
        columns = [*range(model.nx), *(model.nx + model.nu + index for index in self._uncertain)]
        jacobian = program.jacobian(value, ca.vertcat(x, u, p))[:, columns]
        return Tape([x, u, p], ca.vec(ca.horzcat(value, jacobian).T), program)

    def start(self, x0: Values) -> "Belief":
        """Begin an episode.

        Args:
            x0: The first guess of the state, as a flat array or a mapping by name.

        Returns:
            That episode's function `(y, u) -> (x, covariance)`; see `Estimator.start`. After each call it
            has the estimated `constants`, and their `covariance` jointly with the state.
        """
        return Belief(self, self.model.states.flatten("x0", x0))


class Belief:
    """The mean m and covariance P of the state, the constant parameters and the current step's disturbance.

    The disturbance belongs to it because a reading can depend on it, and then tells of the next state too.
    With F and C the Jacobians of the step f and the readings h, and R the covariance of their noise:

        predict:  m ← f(m),  P ← F P Fᵀ,  with a fresh disturbance
        correct:  K = P Cᵀ (C P Cᵀ + R)⁺,  m ← m + K (y − h(m)),  P ← (I − K C) P (I − K C)ᵀ + K R Kᵀ

    The last is Joseph's form, which keeps P positive under round-off.

    Args:
        ekf: The filter, whose `start` makes this.
        x0: The first guess of the state, (nx,).
    """

    def __init__(self, ekf: ExtendedKalmanFilter, x0: Array) -> None:
        self._ekf = ekf
        self._step = 0
        self._in_transit = ekf.problem.initial_transit
        self._state = slice(len(x0))
        self._parameters = slice(len(x0), None)
        self._lasting = slice(len(ekf._prior.mean))  # The state and the constants
        self._disturbance = slice(len(ekf._prior.mean), None)
        size = len(ekf._prior.mean) + len(ekf._process.mean)
        self._mean = np.zeros(size)
        self._covariance = np.zeros((size, size))
        self._set(self._lasting, ekf._prior)
        self._set(self._disturbance, ekf._process)
        self._mean[self._state] += x0

    def __call__(self, y: Mapping[str, Array], u: Array | None) -> tuple[Array, Array]:
        ekf = self._ekf
        readings = ekf._sensor.layout.flatten("y", {name: y[name] for name in y if name in ekf.measure})
        with np.errstate(all="ignore"):
            if u is None:
                acting = ekf.problem.initial_acting
            else:
                u = ekf.model.inputs.flatten("u", u)
                acting = ekf.model.dead_time.acting(self._in_transit, u)
                self._in_transit = ekf.model.dead_time.following(self._in_transit, u)
                self._predict(acting)
            self._correct(readings, acting)
        return self._mean[self._state].copy(), without_round_off(self._covariance[self._state, self._state])

    @property
    def constants(self) -> Mapping[str, Array]:
        """The estimate of each constant by name. Pass it to `plan` as `parameters`."""
        layout = self._ekf.model.parameters
        p = np.empty(layout.size)
        p[self._ekf._uncertain] = self._mean[self._parameters]
        deviations = np.empty(layout.size)
        deviations[self._ekf._uncertain] = np.sqrt(np.maximum(np.diag(self._covariance)[self._parameters], 0))
        places = {name: layout[name] for name in self._ekf.constants}
        return EstimatedConstants(
            {name: p[place] for name, place in places.items()},
            {name: deviations[place] for name, place in places.items()},
        )

    @property
    def covariance(self) -> JointCovariance:
        """That of the state and the constants together. Pass it to `CertifiedMPC.plan` as `covariance`."""
        return JointCovariance(
            without_round_off(self._covariance[self._lasting, self._lasting]), self.constants
        )

    def _set(self, part: slice, moments: _Moments) -> None:
        self._mean[part] = moments.mean
        self._covariance[part, part] = moments.covariance

    def _point(self, u: Array) -> tuple[Array, Array, Array]:
        """The (x, u, p) at which the model is linearised."""
        p = self._ekf.problem.parameters_at(self._step, 1)[0]
        p[self._ekf._uncertain] = self._mean[self._parameters]
        return self._mean[self._state], u, p

    def _predict(self, u: Array) -> None:
        model = self._ekf.model
        point = self._point(u)
        linearised = self._ekf._advance(*point, substeps=model.substeps_for(*point)).reshape(model.nx, -1)
        transition = np.eye(len(self._mean))
        transition[self._state] = linearised[:, 1:]
        transition[self._disturbance] = 0.0
        self._mean[self._state] = linearised[:, 0]
        self._covariance = transition @ self._covariance @ transition.T
        self._set(self._disturbance, self._ekf._process)
        self._step += 1

    def _correct(self, y: Array, u: Array) -> None:
        noise = self._ekf._noise
        linearised = self._ekf._read(*self._point(u)).reshape(len(y), -1)
        innovation = y - noise.mean - linearised[:, 0]
        jacobian = linearised[:, 1:]
        innovation_covariance = jacobian @ self._covariance @ jacobian.T + noise.covariance
        if not np.isfinite(innovation_covariance).all():
            self._mean[:] = np.nan
            return
        gain = self._covariance @ jacobian.T @ _pseudo_inverse(innovation_covariance)
        self._mean += gain @ innovation
        rest = np.eye(len(self._mean)) - gain @ jacobian
        self._covariance = rest @ self._covariance @ rest.T + gain @ noise.covariance @ gain.T


def _pseudo_inverse(covariance: Array) -> Array:
    """Taken in units of each entry's spread, so that it drops only what is truly exact."""
    variances = np.diag(covariance)
    spreads = np.sqrt(np.where(variances > 0, variances, 1.0))
    units = np.outer(spreads, spreads)
    return np.linalg.pinv(covariance / units, hermitian=True) / units


def _moments(samples: Array) -> _Moments:
    mean = samples.mean(axis=1)
    deviations = samples - mean[:, None]
    return _Moments(mean, deviations @ deviations.T / samples.shape[1])
