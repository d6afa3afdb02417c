"""Samples of everything uncertain."""

from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import ArrayLike

from drmpc._shared.frozen import FrozenDict
from drmpc._shared.types import Array, Indices
from drmpc.modeling.read_only import read_only


@dataclass(frozen=True, eq=False)
class Draws:
    """Samples of everything uncertain, from `Uncertainty.draw`. A drawn parameter replaces its known value.

    The sample axis is last. The arrays are read-only, since controllers keep their draws and hand them out;
    `dataclasses.replace` gives draws with other values.

    Attributes:
        initial_state: The true state minus the one that the controller is given, (nx, count).
        constant: The parameters that are drawn once for each sample, (len(constant_index), count).
        per_step: Those that are drawn at each step, (steps, len(per_step_index), count).
        constant_index: The entries of the flat parameter vector that `constant` holds.
        per_step_index: The entries that `per_step` holds.
        rows: The recorded rows that were used: (count,) under "scenario", and (steps, count) under "step".

    Example:
        >>> model = dr.Model.linear(A=1, B=1, E=1)
        >>> draws = dr.Uncertainty(constant={"w": [0.1, 0.2, 0.3]}).draw(model, count=3, steps=5)
        >>> draws.select([0, 2]).parameters(model.nominal, step=0)
        array([[0.1, 0.3]])
    """

    initial_state: Array
    constant: Array
    per_step: Array
    constant_index: tuple[int, ...] = ()
    per_step_index: tuple[int, ...] = ()
    rows: Mapping[str, Indices] = field(default_factory=dict)

    def __post_init__(self) -> None:
        vars(self).update(
            initial_state=read_only(self.initial_state),
            constant=read_only(self.constant),
            per_step=read_only(self.per_step),
            rows=FrozenDict({kind: read_only(used) for kind, used in self.rows.items()}),
        )

    @property
    def count(self) -> int:
        """The number of samples."""
        return self.initial_state.shape[1]

    @property
    def steps(self) -> int:
        """The number of steps that they cover."""
        return len(self.per_step)

    def parameters(self, known: Array, step: int) -> Array:
        """All parameters of each sample during one step, (np, count).

        Args:
            known: Their known values, (np,), of which the drawn entries are replaced.
            step: Which step.
        """
        values = np.empty((len(known), self.count))
        values[:] = known[:, None]
        values[list(self.constant_index)] = self.constant
        values[list(self.per_step_index)] = self.per_step[step]
        return values

    def select(self, samples: slice | ArrayLike) -> "Draws":
        """Some of the samples.

        Args:
            samples: A slice, or their indices.
        """
        picked = np.arange(self.count)[samples] if isinstance(samples, slice) else np.asarray(samples, int)
        return Draws(
            self.initial_state.take(picked, axis=-1),
            self.constant.take(picked, axis=-1),
            self.per_step.take(picked, axis=-1),
            self.constant_index,
            self.per_step_index,
            {kind: used.take(picked, axis=-1) for kind, used in self.rows.items()},
        )


@dataclass(frozen=True, eq=False)
class JointDraws(Draws):
    """Draws whose state error at each step belongs with that step's disturbance.

    Attributes:
        errors: The state errors, (steps, nx, count).
    """

    errors: Array | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.errors is not None:
            vars(self).update(errors=read_only(self.errors))
