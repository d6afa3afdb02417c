"""Which margins a quantity can move, by the structure of the equations."""

import casadi as ca
import numpy as np

from drmpc._shared.types import Mask
from drmpc.modeling.expressions.compiled import symbolic
from drmpc.modeling.problem import ControlProblem


class Influence:
    """The sparsity of one step of a problem: which next state and which row depends on which argument.

    Args:
        problem: The problem whose model and constraints are read.
    """

    @symbolic
    def __init__(self, problem: ControlProblem) -> None:
        model = problem.model
        # With a substep for each state, every path through the equations fits into one step.
        substeps = model.substeps if model.method == "discrete" else model.nx
        self._at_end = problem.offsets == 1
        self._x_on_x, self._x_on_u, self._x_on_p = _dependence(model.step_function(substeps))
        rows = _dependence(problem.row_function)
        self._row_on_x, self._row_on_u, self._row_on_p, self._row_on_z, self._row_on_last_input = rows

    def reached(self, states: Mask, parameters: Mask, steps: int, *, feedback: bool) -> Mask:
        """(row, step): the margins that uncertain quantities can reach.

        Args:
            states: The entries of the first state that are uncertain.
            parameters: The parameters that are uncertain.
            steps: How many steps to follow.
            feedback: Whether the inputs after the first react to the state.
        """
        reached = np.empty((len(self._at_end), steps), bool)
        always = self._row_on_p @ parameters | self._row_on_z.any(axis=1)
        last_inputs = np.zeros(self._x_on_u.shape[1], bool)
        for step in range(steps):
            inputs = np.full(len(last_inputs), feedback and step > 0)
            next_states = self._x_on_x @ states | self._x_on_u @ inputs | self._x_on_p @ parameters
            at_start = (
                self._row_on_x @ states | self._row_on_u @ inputs | self._row_on_last_input @ last_inputs
            )
            reached[:, step] = always | np.where(self._at_end, self._row_on_x @ next_states, at_start)
            states = next_states
            last_inputs = inputs
        return reached


def _dependence(function: ca.Function) -> list[Mask]:
    """For each argument, which entries of the result depend on which of its entries."""
    return [ca.DM.ones(function.jac_sparsity(0, index)).full() != 0 for index in range(function.n_in())]
