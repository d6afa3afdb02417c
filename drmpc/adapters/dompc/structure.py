"""What the inputs of do-mpc's nonlinear program can move, and how far.

A *place* is an index into (w, g): the program's variables, followed by its rows.
"""

from collections.abc import Iterator
from typing import NamedTuple

import casadi as ca
import numpy as np
import scipy

from drmpc._shared.types import Array, Indices, Mask
from drmpc.adapters.dompc.foreign import flat
from drmpc.adapters.dompc.nlp import Nlp
from drmpc.control.solvers.locks import symbolic_property
from drmpc.modeling.conversions import scalar_form

# Of a quantity's size. It keeps a unit from vanishing where the input's effect happens to be flat.
_LEAST_UNIT = 1e-3


class Symbols(NamedTuple):
    """The program in new symbols, all SX or all MX."""

    variables: ca.SX | ca.MX
    given: ca.SX | ca.MX
    cost: ca.SX | ca.MX
    values: ca.SX | ca.MX  # At each place


class Structure:
    """Reads it off the program itself, so that collocation points and rows added by hand are covered too.

    Attributes:
        quantities: For each entry of the states, the algebraic variables and the constraints that can be limited,
            its places at each step: on all branches, and at the collocation points.
        lost: The places of those that no input can move. At the sampling instants these are the entries that
            `problem.controllable` leaves out.
    """

    def __init__(self, nlp: Nlp) -> None:
        self._nlp = nlp
        self._program = scalar_form(nlp.solver.oracle())
        variables, given, _, values = self.symbols()
        self._values = ca.Function("values", [variables, given], [values])
        self._dependence = ca.DM.ones(self._values.jac_sparsity(0, 0)).sparse().tocsr()
        of_model = list(_model_quantities(nlp))
        self._unknowns = _joined(of_model)
        self.quantities = [*of_model, *_nl_cons(nlp), *self._added_rows()]
        places = _joined(self.quantities)
        self.lost = places[~self._movable()[places]]

    def symbols(self) -> Symbols:
        """Call it under `SYMBOLIC_LOCK`, and keep only functions of the result: symbols cannot be pickled."""
        kind = ca.SX if self._program.is_a("SXFunction") else ca.MX
        variables = kind.sym("w", self._program.numel_in(0))
        given = kind.sym("given", self._program.numel_in(1))
        cost, rows = self._program(variables, given)
        return Symbols(variables, given, cost, ca.densify(ca.vertcat(variables, rows)))

    def _added_rows(self) -> Iterator[list[Indices]]:
        """Those on the inputs alone, as for move blocking, are no limits of the plant: they always hold."""
        total = len(self._nlp.lower)
        for place in range(total - self._nlp.extra_rows, total):
            if self._dependence[place, self._unknowns].nnz:
                yield [np.array([place])]

    def _movable(self) -> Mask:
        """With one equation matched to each unknown, an unknown moves with all that its equation holds."""
        equations = self._dependence[self._nlp.equations]
        matched = equations[scipy.sparse.csgraph.maximum_bipartite_matching(equations[:, self._unknowns])]
        moved = np.zeros(equations.shape[1], bool)
        moved[self._nlp.u] = True
        while True:
            reached = (matched @ moved > 0) & ~moved[self._unknowns]
            if not reached.any():
                return self._dependence @ moved > 0
            moved[self._unknowns[reached]] = True

    def values(self, variables: Array, given: Array) -> Array:
        """The value at each place."""
        return flat(self._values(variables, given))

    def units(self, variables: Array, given: Array) -> Array:
        """At each place, the unit in which violations of different quantities are compared.

        It is how far the quantity typically moves when the inputs cross their ranges, by the linearisation at
        `variables`. So it does not depend on the units or the scaling of the design.
        """
        jacobian = self._jacobian(variables, given).sparse().tocsr()
        sizes = abs(jacobian) @ np.abs(variables)
        responses = self._responses(jacobian, variables)
        units = np.ones(len(sizes))
        for steps in self.quantities:
            places = np.concatenate(steps)
            moves = responses[places][responses[places] > 0]
            unit = max(np.median(moves) if len(moves) else 0.0, _LEAST_UNIT * sizes[places].max())
            if 0 < unit < np.inf:
                units[places] = unit
        return units

    @symbolic_property
    def _jacobian(self) -> ca.Function:
        variables, given, _, values = self.symbols()
        return ca.Function("slopes", [variables, given], [ca.jacobian(values, variables)])

    def _responses(self, jacobian: "scipy.sparse.csr_matrix", variables: Array) -> Array:
        """How far each place moves after a step of each input across its range, summed over the inputs."""
        nlp = self._nlp
        changes = np.zeros((len(variables), nlp.u.shape[-1]))
        for entry, places in enumerate(np.moveaxis(nlp.u, -1, 0)):
            width = (nlp.upper[places] - nlp.lower[places]).max()
            changes[places, entry] = width if width < np.inf else max(np.abs(variables[places]).max(), 1.0)
        equations = jacobian[nlp.equations]
        try:
            factors = scipy.sparse.linalg.splu(equations[:, self._unknowns].tocsc())
        except RuntimeError:  # The equations are singular at this point, so only the sizes can tell.
            return np.zeros(jacobian.shape[0])
        changes[self._unknowns] = factors.solve(-(equations @ changes))
        return np.abs(jacobian @ changes).sum(axis=1)


def _model_quantities(nlp: Nlp) -> Iterator[list[Indices]]:
    """The states and algebraic variables. do-mpc also has places for nodes that the tree lacks."""
    counts = nlp.node_counts[1:]
    for x in np.moveaxis(nlp.x, -1, 0):
        yield [x[0, :1, -1], *(x[step + 1, :count].ravel() for step, count in enumerate(counts))]
    for z in np.moveaxis(nlp.z, -1, 0):
        yield [z[step, :count].ravel() for step, count in enumerate(counts)]


def _nl_cons(nlp: Nlp) -> Iterator[list[Indices]]:
    if nlp.rows[0].size:
        for column in range(nlp.rows[0].shape[-1]):
            yield [rows[..., column].ravel() for rows in nlp.rows]


def _joined(quantities: list[list[Indices]]) -> Indices:
    return np.concatenate([places for steps in quantities for places in steps])
