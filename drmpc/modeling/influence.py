"""Which margins an input or a draw can move, by the structure of the equations.

Structure can only overstate a dependence. So a margin that it calls untouched is untouched, whatever the values.
"""

import casadi as ca
import numpy as np
import scipy

from drmpc._shared.types import Indices, Mask
from drmpc.modeling.dead_time import DeadTime
from drmpc.modeling.dynamics import Dynamics


class Influence:
    """The sparsity of one step: which next state and which row depends on which argument.

    Each of its matrices has the columns (x, u, p, previous input), with the algebraic variables solved for.
    Here x is the whole state, which ends with the inputs in transit.

    Args:
        dynamics: The model's equations.
        dead_time: The delays of its inputs.
        row_function: The rows' margins, as a function of (x, u, p, z, earlier inputs).
        offsets: For each row, 1 if it is read at the end of a step, and 0 if at its start.
    """

    def __init__(
        self, dynamics: Dynamics, dead_time: DeadTime, row_function: ca.Function, offsets: Indices
    ) -> None:
        *f_on_given, f_on_z = _dependence(dynamics.f)
        *g_on_given, g_on_z = _dependence(dynamics.g)
        *rows_on_given, rows_on_z, rows_on_earlier = _dependence(row_function)
        nx, self._nu, self._np = (block.shape[1] for block in f_on_given)
        self._nx = nx + dead_time.size

        z_on_given = _solved(g_on_z, np.hstack(g_on_given))
        step = np.hstack(f_on_given) | _product(f_on_z, z_on_given)
        if dynamics.method != "discrete":  # Within one step, an effect travels along every path.
            step[:, :nx] |= np.eye(nx, dtype=bool)
            step = _product(_closure(step[:, :nx]), step)
        if dynamics.increment is not None:
            step |= np.hstack(_dependence(dynamics.increment))

        columns = np.eye(self._nx + 2 * self._nu + self._np, dtype=bool)
        x, in_transit, u, p, previous = np.split(columns, np.cumsum([nx, dead_time.size, self._nu, self._np]))
        of_model = np.vstack([x, dead_time.acting(in_transit, u), p])
        of_rows = np.vstack([x, u, p, _product(z_on_given, of_model), previous, in_transit])
        self._next_state = np.vstack([_product(step, of_model), dead_time.following(in_transit, u)])
        self._rows = _product(np.hstack([*rows_on_given, rows_on_z, rows_on_earlier]), of_rows)
        at_end = offsets == 1
        through_state = _product(self._rows[at_end, : self._nx], self._next_state)
        self._rows[at_end, : self._nx] = False
        self._rows[at_end] |= through_state

    def of_input(self, steps: int) -> Mask:
        """(row, step): the entries that the first input can move."""
        first = np.zeros(self._rows.shape[1], bool)
        first[self._nx : self._nx + self._nu] = True
        return self._follow(first, steps, feedback=False)

    def of_state(self, states: Mask, steps: int, *, feedback: bool) -> Mask:
        """(row, step): the entries that these `states` of the first step can move.

        With `feedback`, every input after the first reacts to every state, and may remember it.
        """
        first = np.zeros(self._rows.shape[1], bool)
        first[: len(states)] = states
        return self._follow(first, steps, feedback=feedback)

    def of_parameters(self, parameters: Mask, steps: int, *, feedback: bool) -> Mask:
        """(row, lag): the entries that the value of these `parameters` at one step can move, so many steps on."""
        first = np.zeros(self._rows.shape[1], bool)
        first[self._nx + self._nu : self._nx + self._nu + self._np] = parameters
        return self._follow(first, steps, feedback=feedback)

    def _follow(self, moved: Mask, steps: int, *, feedback: bool) -> Mask:
        """Follows the arguments that are `moved` at the first step through the later ones."""
        reached = np.empty((len(self._rows), steps), bool)
        reacts = False
        for step in range(steps):
            reached[:, step] = self._rows @ moved
            states = self._next_state @ moved
            reacts = reacts or (feedback and bool(states.any()))
            previous_inputs = moved[self._nx : self._nx + self._nu]
            following = np.concatenate(
                [states, np.full(self._nu, reacts), np.zeros(self._np, bool), previous_inputs]
            )
            if np.array_equal(following, moved):
                reached[:, step:] = reached[:, step, None]
                break
            moved = following
        return reached


def _dependence(function: ca.Function) -> list[Mask]:
    """For each argument, which entries of the result depend on which of its entries. A jump counts too."""
    return [ca.DM.ones(function.jac_sparsity(0, index)).full() != 0 for index in range(function.n_in())]


def _product(left: Mask, right: Mask) -> Mask:
    """In floats, which NumPy multiplies far faster than booleans."""
    return left.astype(np.float32) @ right.astype(np.float32) > 0


def _closure(links: Mask) -> Mask:
    """Which entry depends on which through any number of `links`. Their diagonal must be set."""
    while not np.array_equal(longer := _product(links, links), links):
        links = longer
    return links


def _solved(on_unknowns: Mask, on_given: Mask) -> Mask:
    """The dependence of the unknowns of a square system of equations on its other arguments."""
    if not len(on_unknowns):
        return on_given
    # With one equation matched to each unknown, an unknown depends on all that its equation holds.
    equations = scipy.sparse.csgraph.maximum_bipartite_matching(scipy.sparse.csr_array(on_unknowns))
    return _product(_closure(on_unknowns[equations]), on_given[equations])
