"""do-mpc's estimators in the closed loop."""

from collections.abc import Callable, Mapping
from typing import Any

import casadi as ca
import cloudpickle
import numpy as np

from drmpc._shared.checks import finite_array
from drmpc._shared.types import Array
from drmpc.adapters.dompc.model import Variables, built, flat, is_do_mpc

_KINDS = ("EKF", "MHE", "StateFeedback")


def from_do_mpc_estimator(estimator: Any, *, Q: Any = None, R: Any = None) -> "DoMpcEstimator":
    """An estimator for `simulate` from do-mpc's `EKF`, `MHE` or `StateFeedback`, or a function that builds one.

    Each episode gets its own copy. `Q` and `R` are the covariances that the EKF's `make_step` takes.
    """
    return DoMpcEstimator(estimator, Q, R)


class DoMpcEstimator:
    """It states no covariance: do-mpc's follows from tuning weights, and need not be that of the real error."""

    def __init__(self, estimator: Any, Q: Any, R: Any) -> None:
        example = built(estimator, "estimator")
        self.kind = next((kind for kind in _KINDS if is_do_mpc(example, kind)), "")
        if not self.kind:
            raise TypeError(f"estimator must be do-mpc's {', '.join(_KINDS)}, got {type(example).__name__}")
        if not getattr(example, "flags", {}).get("setup", True):
            raise ValueError("the estimator is not set up; call its setup() first")
        if (Q is None or R is None) if self.kind == "EKF" else (Q is not None or R is not None):
            raise TypeError(
                "Q and R, the covariances of process and measurement noise, go with an EKF and only with it"
            )
        sizes = {"Q": (Q, example.model.n_x), "R": (R, example.model.n_y)}
        self._covariances = [_square(name, *given) for name, given in sizes.items() if self.kind == "EKF"]
        self._design = estimator if callable(estimator) else _frozen(example)

    def __repr__(self) -> str:
        return f"do-mpc's {self.kind}"

    def start(self, x0: Array) -> Callable[[Mapping[str, Array], Array | None], Array]:
        if callable(self._design):
            estimator = self._design()
        else:
            with ca.global_unpickle_context():
                estimator = cloudpickle.loads(self._design)
        estimator.x0 = np.array(x0, dtype=float)
        if self.kind != "StateFeedback":
            estimator.set_initial_guess()
        readings = _Readings(estimator.model)

        def update(y: Mapping[str, Array], u: Array | None) -> Array:
            measured = readings.vector(y, np.zeros(estimator.model.n_u) if u is None else u)[:, None]
            if self.kind == "StateFeedback":
                return flat(estimator.make_step(measured))
            if u is None:  # do-mpc's estimators take a reading only after a step.
                return x0
            if self.kind == "EKF":
                return flat(estimator.make_step(measured, u[:, None], *self._covariances))
            x = flat(estimator.make_step(measured))
            return x if estimator.solver_stats["success"] else np.full(len(x), np.nan)

        return update


class _Readings:
    """do-mpc's measurements: each is read under its own name, or follows from measured states and the input."""

    def __init__(self, model: Any) -> None:
        self._function, self._states = model._meas_fun, Variables(model).layouts["x"]
        self._places = {name: list(model.y.f[name]) for name in model.y.keys()}  # noqa: SIM118
        needs = [ca.DM.ones(self._function.jac_sparsity(0, index)).full() != 0 for index in range(5)]
        self._on_states, self._on_others = needs[0], np.hstack(needs[2:])

    def vector(self, y: Mapping[str, Array], u: Array) -> Array:
        x = self._states.flatten(
            "y", {k: v for k, v in y.items() if k in self._states}, default=np.zeros(self._states.size)
        )
        unseen = [i for name in self._states if name not in y for i in range(len(x))[self._states[name]]]
        values = flat(self._function(x, u, 0, 0, 0, 0))
        for name, place in self._places.items():
            if name in y and np.size(y[name]) == len(place):
                values[place] = y[name]
            elif self._on_others[place].any() or self._on_states[place][:, unseen].any():
                raise ValueError(
                    f"the estimator's measurement {name!r} does not follow from {list(y)}; add to measure the states "
                    "that it reads, or an output of that name"
                )
        return values


def _square(name: str, value: Any, size: int) -> Array:
    matrix = np.atleast_2d(finite_array(name, value))
    if matrix.shape != (size, size):
        raise ValueError(f"{name} must have shape {(size, size)}, got {matrix.shape}")
    return matrix


def _frozen(estimator: Any) -> bytes:
    """`deepcopy` would leave the copy's callbacks reading the original's history."""
    try:
        with ca.global_pickle_context():
            return cloudpickle.dumps(estimator)
    except Exception as error:
        raise TypeError(
            f"this estimator cannot be copied ({error}); pass a function that builds it"
        ) from error
