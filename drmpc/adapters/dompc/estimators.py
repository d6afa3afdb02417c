"""do-mpc's estimators in the closed loop."""

import sys
from collections.abc import Callable, Mapping
from copy import copy
from functools import partial
from typing import TYPE_CHECKING, TypeAlias

import casadi as ca
import numpy as np
from numpy.typing import ArrayLike

from drmpc._shared.checks import finite_array
from drmpc._shared.frozen import Frozen
from drmpc._shared.types import Array, Indices, Mask
from drmpc.adapters.dompc.foreign import built, flat, is_do_mpc
from drmpc.adapters.dompc.model import ARGUMENTS, Variables
from drmpc.adapters.dompc.solution import own_outcome
from drmpc.adapters.pickling import pack, unpack
from drmpc.control.solvers.locks import IPOPT_LOCK
from drmpc.modeling import Model
from drmpc.modeling.conversions import is_same_dt
from drmpc.modeling.expressions.layout import Layout
from drmpc.modeling.expressions.symbols import SYMBOLIC_LOCK

if TYPE_CHECKING:
    from do_mpc.estimator import EKF, MHE, StateFeedback
    from do_mpc.model import Model as DoMpcModel

_KINDS = ("EKF", "MHE", "StateFeedback")

EstimatorOrBuilder: TypeAlias = "EKF | MHE | StateFeedback | Callable[[], EKF | MHE | StateFeedback]"


def from_do_mpc_estimator(
    estimator: EstimatorOrBuilder, *, Q: ArrayLike | None = None, R: ArrayLike | None = None
) -> "DoMpcEstimator":
    """An estimator for `simulate` from one of do-mpc's. Each episode gets its own copy.

    Each of do-mpc's measurements is read from the study's `measure` under its own name, or computed from the
    measured states and the input. A failed solve of an MHE ends the episode.

    Args:
        estimator: An `EKF`, `MHE` or `StateFeedback` that is set up, or a function that builds one.
        Q: For an EKF, the covariance of the process noise, (nx, nx).
        R: For an EKF, the covariance of the measurement noise, (ny, ny).

    Raises:
        TypeError: If it is none of those or cannot be copied, or if `Q` and `R` do not go with it.
        ValueError: If it is not set up, or `Q` or `R` has another shape.

    Example:
        >>> import do_mpc
        >>> model = do_mpc.model.Model("discrete")
        >>> model.set_rhs("x", model.set_variable("_x", "x") + model.set_variable("_u", "u"))
        >>> model.setup()
        >>> estimator = dr.from_do_mpc_estimator(do_mpc.estimator.StateFeedback(model))
        >>> update = estimator.start(np.zeros(1))
        >>> update({"x": np.array([0.5])}, None)
        array([0.5])
    """
    return DoMpcEstimator(estimator, Q, R)


class DoMpcEstimator(Frozen):
    """One of do-mpc's estimators as an `Estimator`, from `from_do_mpc_estimator`.

    It states no covariance: do-mpc's follows from tuning weights, and need not be that of the real error.

    Args:
        estimator: As in `from_do_mpc_estimator`.
        Q: For an EKF, the covariance of the process noise.
        R: For an EKF, the covariance of the measurement noise.

    Attributes:
        kind: "EKF", "MHE" or "StateFeedback".
    """

    def __init__(self, estimator: EstimatorOrBuilder, Q: ArrayLike | None, R: ArrayLike | None) -> None:
        example: EKF | MHE | StateFeedback = built(estimator, "estimator")
        kinds = [kind for kind in _KINDS if is_do_mpc(example, kind)]
        if not kinds:
            raise TypeError(f"estimator must be do-mpc's {', '.join(_KINDS)}, got {type(example).__name__}")
        self.kind = kinds[0]
        if self.kind != "StateFeedback" and not example.flags["setup"]:
            raise ValueError("the estimator is not set up; call its setup() first")
        is_ekf = self.kind == "EKF"
        if any((covariance is not None) != is_ekf for covariance in (Q, R)):
            raise TypeError(
                "Q and R, the covariances of process and measurement noise, go with an EKF and only with it"
            )
        self._covariances = []
        if is_ekf:
            self._covariances = [_square("Q", Q, example.model.n_x), _square("R", R, example.model.n_y)]
        self._build = estimator if callable(estimator) else _copier(example)
        layouts = Variables(example.model).layouts
        self._states = layouts["x"]
        self._inputs = layouts["u"]
        self._state_places: Indices = np.arange(self._states.size)
        self._input_places: Indices = np.arange(self._inputs.size)
        # A discrete model takes one step whatever t_step says, which then only times its tvp_fun and p_fun.
        has_parameters = example.model.n_tvp + example.model.n_p > 0
        is_timed = self.kind != "StateFeedback" and (
            example.model.model_type == "continuous" or has_parameters
        )
        self._dt: float | None = example.settings.t_step if is_timed else None
        self._freeze()

    def for_model(self, model: Model) -> "DoMpcEstimator":
        """A copy that takes and gives states and inputs in the order of `model`. They are matched by name.

        Args:
            model: The controller's model.

        Raises:
            ValueError: If the estimator has other states or inputs, or another step, or lacks a dead time.
        """
        if model.delay and self.kind != "StateFeedback":
            raise ValueError(
                f"do-mpc's {self.kind} knows no dead time, and the model has {dict(model.delay)}; "
                "use drmpc.ExtendedKalmanFilter"
            )
        if self._dt is not None and not is_same_dt(self._dt, model.dt):
            raise ValueError(
                f"the estimator's t_step is {self._dt:g}, but the controller's step is {model.dt:g}. "
                f"Set estimator.settings.t_step = {model.dt:g} before its setup()"
            )
        matched = copy(self)
        vars(matched)["_state_places"] = _places("states", self._states, model.states)
        vars(matched)["_input_places"] = _places("inputs", self._inputs, model.inputs)
        return matched

    def __repr__(self) -> str:
        return f"do-mpc's {self.kind}"

    def start(self, x0: Array) -> Callable[[Mapping[str, Array], Array | None], Array]:
        """One episode's function `(y, u) -> x`; see `Estimator.start`.

        Args:
            x0: The first guess of the state, (nx,).
        """
        first_guess = np.array(x0, dtype=float)
        if first_guess.size != self._states.size:
            raise ValueError(
                f"the estimator has the states {list(self._states)}, but x0 has {first_guess.size} entries"
            )
        own_update = self._start(first_guess[self._state_places])
        order = np.argsort(self._state_places)

        def update(y: Mapping[str, Array], u: Array | None) -> Array:
            return own_update(y, None if u is None else u[self._input_places])[order]

        return update

    def _start(self, first_guess: Array) -> Callable[[Mapping[str, Array], Array | None], Array]:
        """The same in the order of do-mpc's model."""
        estimator = self._build()
        # The EKF tests `model_type is "continuous"`, which fails for the equal string of a copied model.
        estimator.model.model_type = sys.intern(estimator.model.model_type)
        estimator.x0 = first_guess.copy()
        if self.kind != "StateFeedback":
            estimator.set_initial_guess()
        readings = _Readings(estimator.model)

        def update(y: Mapping[str, Array], u: Array | None) -> Array:
            measured = readings.vector(y, np.zeros(estimator.model.n_u) if u is None else u)[:, None]
            if self.kind == "StateFeedback":
                return flat(estimator.make_step(measured))
            if u is None:  # do-mpc's estimators take a reading only after a step.
                return first_guess.copy()
            if self.kind == "EKF":
                return flat(estimator.make_step(measured, u[:, None], *self._covariances))
            with IPOPT_LOCK:
                x = flat(estimator.make_step(measured))
            return x if own_outcome(estimator.solver_stats).success else np.full(len(x), np.nan)

        return update


def _places(kind: str, own: Layout, wanted: Layout) -> Indices:
    """Where each of the estimator's entries stands in the controller's vector."""
    own_sizes = {name: own.width(name) for name in own}
    wanted_sizes = {name: wanted.width(name) for name in wanted}
    if own_sizes != wanted_sizes:
        raise ValueError(
            f"the estimator's {kind} have the sizes {own_sizes}, but the controller's {wanted_sizes}. "
            "They are matched by name, so give both models the same ones"
        )
    entries = np.arange(wanted.size)
    return np.array([entry for name in own for entry in entries[wanted[name]]], dtype=np.int64)


class _Readings:
    """do-mpc's measurements: each is read under its own name, or follows from measured states and the input."""

    def __init__(self, model: "DoMpcModel") -> None:
        self._function = model._meas_fun
        self._states = Variables(model).layouts["x"]
        self._places = {name: list(model.y.f[name]) for name in model.y.keys()}  # noqa: SIM118 (a structure)
        self._reads_states = self._reads("x")
        self._reads_unknowns = np.hstack([self._reads(kind) for kind in ("z", "tvp", "p")])

    def _reads(self, kind: str) -> Mask:
        """Which measurement depends on which entry of this kind of variable."""
        return ca.DM.ones(self._function.jac_sparsity(0, ARGUMENTS.index(kind))).full() != 0

    def vector(self, y: Mapping[str, Array], u: Array) -> Array:
        measured = {name: value for name, value in y.items() if name in self._states}
        x = self._states.flatten("y", measured, default=np.zeros(self._states.size))
        unseen = np.ones(len(x), dtype=bool)
        for name in measured:
            unseen[self._states[name]] = False
        values = flat(self._function(x, u, 0, 0, 0, 0))  # The zeros are z, tvp, p and the noise.
        for name, place in self._places.items():
            if name in y and np.size(y[name]) == len(place):
                values[place] = y[name]
            elif self._reads_unknowns[place].any() or self._reads_states[place][:, unseen].any():
                raise ValueError(
                    f"the estimator's measurement {name!r} does not follow from {list(y)}; add to measure the states "
                    "that it reads, or an output of that name"
                )
        return values


def _square(name: str, value: ArrayLike | None, size: int) -> Array:
    matrix = np.atleast_2d(finite_array(name, value))
    if matrix.shape != (size, size):
        raise ValueError(f"{name} must have shape {(size, size)}, got {matrix.shape}")
    return matrix.copy()


def _copier(estimator: "EKF | MHE | StateFeedback") -> "Callable[[], EKF | MHE | StateFeedback]":
    """A function that gives copies. `deepcopy` would leave a copy's callbacks reading the original's history."""
    try:
        with SYMBOLIC_LOCK:
            saved = pack(estimator)
    except Exception as error:
        raise TypeError(
            f"this estimator cannot be copied ({error}); pass a function that builds it"
        ) from error
    return partial(_unpickled, saved)


def _unpickled(saved: bytes) -> "EKF | MHE | StateFeedback":
    with SYMBOLIC_LOCK:
        return unpack(saved)
