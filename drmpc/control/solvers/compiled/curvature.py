"""The Lagrangian's Hessian at each node, by differences of exact gradients, which needs no second-order tape.

The cost's own part is exact. A difference could cross the edge of a steep penalty, and take it for curvature.
"""

import math

from drmpc._shared.jit import helper, jit_bare
from drmpc._shared.lanes import LANES, if_above, larger, largest, load, spread, store
from drmpc._shared.structs import Hook, Integers, Matrix, Struct, call
from drmpc._shared.types import Array
from drmpc.control.solvers.compiled.nodes import (
    UNMEASURED,
    Nodes,
    Point,
    Proposal,
    evaluate,
    fill_row_gradient,
    scenarios_in,
)
from drmpc.control.solvers.compiled.sparse import add_product
from drmpc.control.solvers.compiled.trajectories import copy_nodes, mean_at

DIFFERENCE = 1e-6  # Relative to a variable's scale.


class Curvature(Struct):
    """It fills the `step`'s Hessian at its origin, from its multipliers and costate.

    The entries are a square matrix in the `involved` variables, row after row. The pattern lists those that are not 0.
    """

    nodes: Nodes
    step: Proposal
    difference: float
    involved: Integers
    probe: Point
    base: Matrix
    gradient: Matrix


@helper
def _fill_gradient(nodes: Nodes, step: Proposal, values: Array, gradient: Array) -> None:
    fill_row_gradient(nodes, step, values, 0.0, gradient)
    count = scenarios_in(nodes, values)
    end = values.shape[1] - count
    for i in range(nodes.m):
        for at in range(0, end, LANES):
            sums = load(gradient, (i, at), end - at)
            sums = add_product(sums, nodes.dynamics_t, i, values, at, step.costate, at + count, end - at)
            store(gradient, (i, at), sums, end - at)


@helper
def _place(involved: Integers, variable: int) -> int:
    place = 0
    while place < len(involved) - 1 and involved[place] != variable:
        place += 1
    return place


@helper
def _add_cost(nodes: Nodes, step: Proposal, involved: Integers) -> None:
    values = step.origin.values
    hessian = nodes.hessian
    count = scenarios_in(nodes, values)
    for row in range(len(involved)):
        for index in range(hessian.starts[involved[row]], hessian.starts[involved[row] + 1]):
            target = row * len(involved) + _place(involved, int(hessian.columns[index]))
            for s in range(0, count, LANES):
                left = count - s
                for at in range(s, values.shape[1], count):
                    own = load(step.mixture, s, left) * load(values, (hessian.entries[index], at), left)
                    store(
                        step.exact_entries,
                        (target, at),
                        load(step.exact_entries, (target, at), left) + own,
                        left,
                    )


@jit_bare
def differentiate(curvature: Curvature, _: int) -> int:
    nodes = curvature.nodes
    step = curvature.step
    origin = step.origin
    point = curvature.probe.point
    involved = curvature.involved
    entries = step.exact_entries
    size = len(involved)
    end = point.shape[1]
    _fill_gradient(nodes, step, origin.values, curvature.base)
    for row in range(len(point)):
        copy_nodes(origin.point, row, 0, point, row, 0, end)
    for column in range(size):
        j = involved[column]
        distance = curvature.difference * (origin.size[j] if origin.size[j] else 1.0)
        for at in range(0, end, LANES):
            store(point, (j, at), load(point, (j, at), end - at) + distance, end - at)
        evaluate(nodes, curvature.probe, UNMEASURED)
        copy_nodes(origin.point, j, 0, point, j, 0, end)
        _fill_gradient(nodes, step, curvature.probe.values, curvature.gradient)
        for row in range(size):
            for at in range(0, end, LANES):
                moved = load(curvature.gradient, (involved[row], at), end - at)
                slope = (moved - load(curvature.base, (involved[row], at), end - at)) * (1 / distance)
                store(entries, (column * size + row, at), slope, end - at)

    _add_cost(nodes, step, involved)
    pattern = step.exact_pattern
    nonzeros = 0
    row = 0
    for i in range(nodes.m):
        is_involved = row < size and involved[row] == i
        for column in range(size if is_involved else 0):
            most = spread(0.0)
            for at in range(0, end, LANES):
                mean = load(entries, (column * size + row, at), end - at)
                if column >= row:
                    mean = 0.5 * (mean + load(entries, (row * size + column, at), end - at))
                    mean = if_above(spread(math.inf), abs(mean), mean, 0.0)
                store(entries, (row * size + column, at), mean, end - at)
                most = larger(abs(mean), most)
            pattern.entries[nonzeros] = row * size + column
            pattern.columns[nonzeros] = involved[column]
            nonzeros += largest(most) > 0
        row += is_involved
        pattern.starts[i + 1] = nonzeros
    return 0


class MeanCurvature(Struct):
    """It fills the exact Hessian of `mean`: that along the scenarios' mean, with the sums of their multipliers."""

    nodes: Nodes
    step: Proposal
    mean: Proposal  # Of one scenario
    differentiate: Hook


@jit_bare
def differentiate_mean(curvature: MeanCurvature, _: int) -> int:
    nodes = curvature.nodes
    step = curvature.step
    mean = curvature.mean
    count = nodes.scenarios.count
    point = mean.origin.point
    for at in range(point.shape[1]):
        for row in range(len(point) - 1):
            point[row, at] = mean_at(step.origin.point, row, at, nodes.scenarios.weights)
        point[-1, at] = 1.0  # Its weight
        for i in range(nodes.n):
            mean.costate[i, at] = mean_at(step.costate, i, at, step.mixture)
    for i in range(nodes.m):
        mean.origin.size[i] = step.origin.size[i]
    mean.actives = step.actives
    for index in range(step.actives):
        mean.keys[index] = step.keys[index] // count
        mean.multipliers[index] = step.multipliers[index]
    evaluate(nodes, mean.origin, UNMEASURED)
    return call(curvature.differentiate, 0)
