"""The error of an estimated state, and of the constants that are estimated with it."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from typing import TYPE_CHECKING, cast

import numpy as np

from drmpc._shared.checks import finite_array, known_names
from drmpc._shared.frozen import FrozenDict
from drmpc._shared.types import Array, Parameters
from drmpc.modeling.covariance import check_covariance, square_root
from drmpc.modeling.draws import Draws
from drmpc.modeling.expressions.layout import Layout, by_name, has_names, spread
from drmpc.modeling.model import Model

if TYPE_CHECKING:
    import pandas as pd


class EstimatedConstants(FrozenDict[str, Array]):
    """A filter's estimates by name. The type tells a plan that they are not known exactly.

    Args:
        estimates: The values.
        deviations: By name, the standard deviations of their errors.
    """

    def __init__(self, estimates: Mapping[str, Array], deviations: Mapping[str, Array]) -> None:
        super().__init__(estimates)
        self.deviations = FrozenDict(deviations)

    def __reduce__(self) -> tuple[type, tuple[object, ...]]:  # type: ignore[override]
        return EstimatedConstants, (dict(self), self.deviations)

    def only(self, names: Iterable[str]) -> "EstimatedConstants":
        """The estimates of these names."""
        return EstimatedConstants({name: self[name] for name in names}, self.deviations)

    def into(self, scenarios: Draws, weights: Array, model: Model) -> Draws:
        """`scenarios` in which each estimated constant has the estimate as its mean, and no more than its doubt."""
        values = scenarios.constant.copy()
        for name, estimate in self.items():
            entries = model.parameters.entries([name])
            for index, mean, deviation in zip(entries, estimate, self.deviations[name], strict=True):
                if index not in scenarios.constant_index:
                    continue
                row = values[scenarios.constant_index.index(index)]
                row -= weights @ row
                spread = np.sqrt(weights @ row**2)
                row *= deviation / spread if spread > deviation else 1.0
                row += mean
        return replace(scenarios, constant=values)


@dataclass(frozen=True, eq=False)
class JointCovariance:
    """A filter's covariance of the errors of its state and its constants, for `CertifiedMPC.plan`.

    Attributes:
        matrix: Over the entries of the state, and then those of each constant.
        constants: The estimates by name, in that order.
    """

    matrix: Array
    constants: Mapping[str, Array]


@dataclass(frozen=True, eq=False)
class StateError:
    """What a certificate samples in place of `initial_state`, and of the constants that were estimated.

    Attributes:
        sample: (rng, count) -> true less estimated values, (entry, count): the state's, then each constant's.
        constants: The estimates by name.
    """

    sample: Callable[[np.random.Generator, int], Array]
    constants: Mapping[str, Array] = field(default_factory=dict)

    def into(self, draws: Draws, model: Model, rng: np.random.Generator) -> Draws:
        """`draws` with new samples of this error. Whatever else they hold stays."""
        errors = self.sample(rng, draws.count)
        if not self.constants:
            return replace(draws, initial_state=errors)
        estimates = np.concatenate(list(self.constants.values()))
        estimated = model.parameters.entries(self.constants)
        rows = dict(zip(draws.constant_index, draws.constant, strict=True))
        rows.update(zip(estimated, estimates[:, None] + errors[model.nx :], strict=True))
        return replace(
            draws,
            initial_state=errors[: model.nx],
            constant=np.array(list(rows.values())),
            constant_index=tuple(rows),
        )


def read_state_error(model: Model, covariance: object, parameters: Parameters | None) -> StateError | None:
    """The checked `covariance` of `CertifiedMPC.plan`. `parameters` has the estimates that a bare one lacks."""
    if covariance is None or isinstance(covariance, StateError):
        error = covariance
    else:
        joint = _as_joint(model, covariance, by_name("parameters", parameters))
        check_covariance("covariance", joint.matrix)
        error = normal_error(model, joint)
    covered = () if error is None else error.constants
    if isinstance(parameters, EstimatedConstants) and not parameters.keys() <= set(covered):
        raise ValueError(
            f"parameters holds the estimates of {list(parameters)}, and the certificate would take them for exact. "
            "Pass their covariance too: covariance=update.covariance"
        )
    return error


def normal_error(model: Model, joint: JointCovariance) -> StateError:
    """Normal errors with this covariance. Constants that only the filter's model has are left out."""
    is_kept = [True] * model.nx
    constants = {}
    for name, estimate in joint.constants.items():
        is_kept += [name in model.parameters] * len(estimate)
        if name in model.parameters:
            constants[name] = _estimate(model, name, estimate)
    if len(is_kept) != len(joint.matrix):
        raise ValueError(f"covariance comes from a filter with other states than {list(model.states.labels)}")
    root = square_root(joint.matrix[np.ix_(is_kept, is_kept)])
    return StateError(partial(_normal_samples, root), constants)


def _normal_samples(root: Array, rng: np.random.Generator, count: int) -> Array:
    return root @ rng.standard_normal((len(root), count))


def _estimate(model: Model, name: str, value: object) -> Array:
    argument = f"the estimated constant {name!r}"
    return spread(argument, finite_array(argument, value), model.parameters.shape(name))


def _as_joint(model: Model, covariance: object, parameters: Parameters) -> JointCovariance:
    if isinstance(covariance, JointCovariance):
        return replace(covariance, matrix=finite_array("covariance", covariance.matrix))
    known_names("parameters", parameters, model.parameters)
    # Pandas is recognised by these members, so that it need not be imported.
    if hasattr(covariance, "iloc") and hasattr(covariance, "columns"):
        frame = cast("pd.DataFrame", covariance)
        if has_names(frame.columns) or has_names(frame.index):
            return _from_labels(model, frame, parameters)

    matrix = np.atleast_2d(finite_array("covariance", covariance))
    if matrix.shape == (model.nx, model.nx):
        return JointCovariance(matrix, {})
    size = model.nx + sum(model.parameters.width(name) for name in parameters)
    if matrix.shape != (size, size):
        raise ValueError(
            f"covariance must have shape ({model.nx}, {model.nx}) for {', '.join(model.states.labels)}, got "
            f"{matrix.shape}. It may go on with every entry of parameters, in their order"
        )
    return JointCovariance(matrix, {name: _estimate(model, name, parameters[name]) for name in parameters})


def _from_labels(model: Model, frame: "pd.DataFrame", parameters: Parameters) -> JointCovariance:
    """The states, and those of `parameters` that the frame names."""
    layout = model.parameters
    names = [name for name in parameters if frame.columns.isin(layout.labels[layout[name]]).any()]
    labels = list(
        Layout("covariance", model.states.widths() | {name: layout.width(name) for name in names}).labels
    )
    for axis in (frame.index, frame.columns):
        if len(axis) != len(labels) or set(axis) != set(labels):
            raise ValueError(
                f"covariance must have the rows and columns {labels}, got {list(axis)}. A constant in it needs "
                "its estimate in parameters. Pass .to_numpy() to go by position"
            )
    matrix = finite_array("covariance", frame.loc[labels, labels])
    return JointCovariance(matrix, {name: _estimate(model, name, parameters[name]) for name in names})
