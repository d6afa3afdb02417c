"""One node of a problem that is linear-quadratic once heights stand in for its kinks.

Its variables are y = (w, heights). Its lines are the rows, and then each height's two pieces minus that height, so
that none may be above 0. The matrices may depend on the data, as a price or an uncertain efficiency makes them.
"""

from typing import NamedTuple

import casadi as ca
import numpy as np

from drmpc._shared.types import Array
from drmpc.control.solvers.epigraph import epigraph
from drmpc.control.solvers.smoothness import KINKS, applies
from drmpc.control.solvers.stages import Stages
from drmpc.control.solvers.task import Task
from drmpc.modeling.dynamics import JUMPS
from drmpc.modeling.expressions.compiled import symbolic
from drmpc.modeling.expressions.symbols import concatenated
from drmpc.modeling.expressions.tape import Tape


class Expansion(NamedTuple):
    """Every node around a base, where the heights equal their kinks. The costs are unweighted.

    Each array begins with the axes (step, scenario). The matrices have one scenario if all have the same.
    """

    lines: Array  # (..., line)
    cost: Array
    gradient: Array  # (..., y)
    dynamics: Array  # (..., n, m)
    slopes: Array  # (..., line, y)
    hessian: Array  # (..., y, y)


class LinearNode(NamedTuple):
    heights: int
    values: Tape  # (w, data) -> the lines, and each of the two costs with its gradient
    nonzeros: Tape  # data -> those of both Jacobians and both Hessians
    places: list[int]  # Of the nonzeros, where those matrices stand row after row
    entries: int  # The size of all four
    moving_data: list[int]  # The entries of the data that the matrices depend on

    def expand(self, task: Task, w: Array) -> Expansion:
        stages = task.stages
        size = stages.m + self.heights
        lines = len(stages.names) + 2 * self.heights
        data = task.node_data.copy()
        data[-1] = 1.0  # The scenarios' weights.
        values = _at_nodes(self.values, np.concatenate([w, data]))
        cost = _stage_then_terminal(values[..., lines:])

        moving = data[self.moving_data]
        nonzeros = _at_nodes(self.nonzeros, data if np.ptp(moving, axis=2).any() else data[:, :, :1])
        nodes = nonzeros.shape[:2]
        matrices = np.zeros((*nodes, self.entries))
        matrices[..., self.places] = nonzeros
        dynamics, slopes, hessians = np.split(
            matrices, np.cumsum([stages.n * stages.m, lines * size]), axis=2
        )
        return Expansion(
            lines=values[..., :lines],
            cost=cost[..., 0],
            gradient=cost[..., 1:],
            dynamics=dynamics.reshape(*nodes, stages.n, stages.m),
            slopes=slopes.reshape(*nodes, lines, size),
            hessian=_stage_then_terminal(hessians).reshape(*nodes, size, size),
        )


@symbolic
def linear_node(stages: Stages, substeps: int) -> LinearNode | None:
    """The node at so many substeps, or None if it is not of this kind."""
    whole = stages.value_tape.function(substeps)
    w, data = whole.sx_in()
    result = whole(w, data)
    following = result[: stages.n]
    lifted = epigraph(result[stages.n :], data)
    heights = concatenated(height.symbol for height in lifted.heights)
    y = ca.vertcat(w, heights)
    costs = ca.vertsplit(lifted.outputs[-2:])
    lines = ca.vertcat(lifted.outputs[:-2, :], *(height.pieces - height.symbol for height in lifted.heights))
    gradients = [ca.gradient(cost, y) for cost in costs]

    derivatives = [ca.jacobian(following, w), *(ca.jacobian(part, y) for part in (lines, *gradients))]
    matrices = ca.veccat(*(ca.sparsify(matrix).T for matrix in derivatives))
    everything = ca.vertcat(following, lines, *costs)
    if ca.depends_on(matrices, y) or applies(KINKS | JUMPS, everything, y):
        return None
    values = ca.vertcat(lines, costs[0], gradients[0], costs[1], gradients[1])
    return LinearNode(
        heights=heights.numel(),
        values=Tape([w, data], ca.substitute(values, heights, lifted.kinks)),
        nonzeros=Tape([data], concatenated(matrices.nonzeros())),
        places=matrices.sparsity().find(),
        entries=matrices.numel(),
        moving_data=np.flatnonzero(ca.which_depends(matrices, data, 1, False)).tolist(),
    )


def _at_nodes(tape: Tape, points: Array) -> Array:
    """From (input, step, scenario) to (step, scenario, output)."""
    outputs = tape.evaluate(points.reshape(len(points), -1))
    return outputs.T.reshape(*points.shape[1:], -1)


def _stage_then_terminal(both: Array) -> Array:
    """From the two halves of the last axis, the first at each step but the last, and there the second."""
    stage, terminal = np.split(both, 2, axis=2)
    return np.concatenate([stage[:-1], terminal[-1:]])
