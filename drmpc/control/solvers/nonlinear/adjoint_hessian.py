"""The Lagrangian's Hessian at each node, for a model with many states.

`compiled.curvature` takes differences of whole Jacobians, which is m² passes through the model. Here the gradient
comes from one pass in reverse mode, so its differences take m. The price is a tape for each number of substeps.
As there, the cost's own part is exact.
"""

import casadi as ca
import numpy as np

from drmpc._shared.cache import Cache
from drmpc._shared.types import Array
from drmpc.control.solvers.compiled.curvature import DIFFERENCE
from drmpc.control.solvers.iterate import Hessian, Iterate, Step
from drmpc.control.solvers.stages import Stages
from drmpc.modeling.expressions.compiled import symbolic
from drmpc.modeling.expressions.tape import Tape

LEAST_VARIABLES = 32  # With fewer, differences of Jacobians take less time than building the tape.
_KEPT_TAPES = 3  # A closed loop seldom moves between more numbers of substeps.


@np.errstate(all="ignore")
def adjoint_hessian(iterate: Iterate, step: Step) -> Hessian:
    """With the multipliers and the costate of `step`. The entries are a square matrix in `Stages.involved`."""
    stages = iterate.task.stages
    involved = stages.involved
    size = len(involved)
    tape = _gradient_tape(stages, iterate.substeps)
    stacked = np.concatenate([iterate.point, _weights(iterate, step)])
    base = tape.evaluate(stacked)
    columns = np.empty((size, *base.shape))
    for slopes, j in zip(columns, involved.tolist(), strict=True):
        distance = DIFFERENCE * (iterate.size[j] or 1.0)
        stacked[j] += distance
        slopes[:] = (tape.evaluate(stacked) - base) * (0.5 / distance)
        stacked[j] = iterate.point[j]
    entries = (columns + columns.transpose(1, 0, 2)).reshape(size * size, -1)
    entry, row, column = stages.patterns.hessian.T
    places = np.searchsorted(involved, row) * size + np.searchsorted(involved, column)
    mixture = 1.0 if step.mixture is None else np.tile(step.mixture, stages.horizon + 1)
    entries[places] += mixture * iterate.values[entry]
    entries[~np.isfinite(entries)] = 0.0
    used = np.flatnonzero(entries.any(axis=1))
    return Hessian(entries, np.column_stack([used, involved[used // size], involved[used % size]]))


def _weights(iterate: Iterate, step: Step) -> Array:
    """What the Lagrangian multiplies the next ξ and the rows by, at each node."""
    assert step.costate is not None
    stages = iterate.task.stages
    count = iterate.task.count
    weights = np.zeros((stages.cost, iterate.point.shape[1]))
    weights[: stages.n, :-count] = step.costate[: stages.n, count:]
    weights[stages.rows].flat[step.keys] = step.multipliers
    return weights


def _gradient_tape(stages: Stages, substeps: int) -> Tape:
    """(w, data, weights) -> the gradient of the Lagrangian without its cost, by the involved variables."""

    @symbolic
    def build() -> Tape:
        values = stages.value_tape.function(substeps)
        w, data = values.sx_in()
        weights = ca.SX.sym("weights", stages.cost)
        gradient = ca.gradient(ca.dot(weights, values(w, data)[: stages.cost]), w)
        return Tape([w, data, weights], gradient[stages.involved.tolist()])

    key = ("gradient tapes", stages.bound_rows, stages.has_cost)
    tapes: Cache[int, Tape] = stages.problem.compiled(key, lambda: Cache(_KEPT_TAPES))
    return tapes.get(substeps, build)
