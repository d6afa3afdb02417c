"""How far a fitted mean and spread may be from the plant's."""

from dataclasses import dataclass

import casadi as ca
import numpy as np

from drmpc._shared.types import Array
from drmpc.modeling.model import Model


@dataclass(frozen=True, eq=False, repr=False)
class FitError:
    """The standard errors of a fit, as changes of its innovations. `fit_disturbances` makes one.

    An innovation w stands for (1 + spread's error) w + mean's error. Arrays of errors are (2, name), the mean's first.

    Attributes:
        names: The parameters on which the innovations are drawn.
        typical: The errors' root mean square over the fitted log.
        reads: The labels of the states and parameters on which they depend.
        function: From the values of those to the errors.
    """

    names: tuple[str, ...]
    typical: Array
    reads: tuple[str, ...]
    function: ca.Function

    def at(self, model: Model, x: Array, parameters: Array) -> Array:
        """The errors at one step, or the typical ones if the model lacks what they depend on.

        Args:
            model: Gives the labels.
            x: The state, (nx,).
            parameters: Their known values, (np,).
        """
        values = dict(zip(model.states.labels, x.tolist(), strict=True))
        values.update(zip(model.parameters.labels, parameters.tolist(), strict=True))
        if not self.reads or not all(label in values for label in self.reads):
            return self.typical
        return np.asarray(self.function([values[label] for label in self.reads]).full())
