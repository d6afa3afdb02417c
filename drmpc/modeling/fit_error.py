"""How far a fitted mean and spread may be from the plant's."""

from dataclasses import dataclass

import numpy as np

from drmpc._shared.types import Array, Mask
from drmpc.modeling.expressions.tape import Tape
from drmpc.modeling.model import Model


@dataclass(frozen=True, eq=False, repr=False)
class FitError:
    """The standard errors of a fit, as changes of its innovations. `fit_disturbances` makes one.

    An innovation w stands for (1 + spread's error) w + mean's error. Arrays of errors are (2, name), the mean's first.

    Attributes:
        names: The parameters on which the innovations are drawn.
        typical: The errors' root mean square over the fitted log.
        states: The added states. No input moves them.
        parameters: The labels of the known parameters that the fit reads.
        tape: From the values of those states and parameters to the errors, flat, and then the states that are
            expected a step later.
    """

    names: tuple[str, ...]
    typical: Array
    states: tuple[str, ...]
    parameters: tuple[str, ...]
    tape: Tape

    def is_added(self, model: Model) -> Mask:
        """Which of the `model`'s states are among `states`."""
        return np.isin(model.states.labels, self.states)

    def along(self, model: Model, x: Array, parameters: Array) -> Array:
        """The largest errors over some steps, if no surprise comes. The typical ones if the model is not the fit's.

        Args:
            model: Gives the labels.
            x: The state when the first step begins, (nx,).
            parameters: Their known values, (step, np).
        """
        state_labels = model.states.labels
        parameter_labels = model.parameters.labels
        if not (set(self.states) <= set(state_labels) and set(self.parameters) <= set(parameter_labels)):
            return self.typical
        added = x[[state_labels.index(label) for label in self.states]]
        largest = np.zeros(self.typical.size)
        for known in parameters[:, [parameter_labels.index(label) for label in self.parameters]]:
            outputs = self.tape(added, known)
            largest = np.maximum(largest, outputs[: len(largest)])
            added = outputs[len(largest) :]
        return largest.reshape(self.typical.shape)
