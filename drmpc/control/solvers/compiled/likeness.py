"""Whether the mean scenario's Hessian may stand for that of all.

It joins one scenario's curvature with another's sensitivity. If a steep penalty meets only a scenario whose actuator is
dead, the mean is far too stiff, and its steps are so short that they pass for convergence.
"""

from drmpc._shared.jit import helper
from drmpc._shared.lanes import LANES, larger, largest, load, spread
from drmpc._shared.types import Array
from drmpc.control.solvers.compiled.nodes import Nodes, Point

_ALIKE = 0.75  # Derivatives may differ by this share of the larger, which is a factor of 4.
# Under like curvatures, only unlike Jacobians in series do harm. Those last, so one step in so many is looked at.
_STRIDE = 5


@helper
def are_alike(nodes: Nodes, point: Point, ones: Array) -> bool:
    """Either all scenarios have the same Jacobians, or each has about the derivatives of the heaviest.

    `ones` has a 1 for each scenario.
    """
    weights = nodes.scenarios.weights
    if len(weights) == 1:
        return True
    heaviest = 0
    for scenario in range(len(weights)):
        heaviest = scenario if weights[scenario] > weights[heaviest] else heaviest
    # The worst case of a robust program may leave out the very scenarios that are sensitive.
    if not nodes.has_mixtures and _curve_alike(nodes, point, heaviest):
        return _move_alike(nodes, point, ones, heaviest, _ALIKE, _STRIDE)
    return _move_alike(nodes, point, ones, heaviest, 0.0, 1)


@helper
def _curve_alike(nodes: Nodes, point: Point, reference: int) -> bool:
    """Whether the diagonals of the costs' Hessians are alike, once their weights are taken off."""
    weights = nodes.scenarios.weights
    count = len(weights)
    hessian = nodes.hessian
    excess = spread(0.0)
    for i in range(nodes.m):
        for index in range(hessian.starts[i], hessian.starts[i + 1]):
            entry = hessian.entries[index]
            for at in range(0, point.values.shape[1] if hessian.columns[index] == i else 0, count):
                curvature = point.values[entry, at + reference] / weights[reference]
                for s in range(0, count, LANES):
                    own = load(point.values, (entry, at + s), count - s)
                    expected = curvature * load(weights, s, count - s)
                    excess = larger(abs(own - expected) - _ALIKE * larger(abs(own), abs(expected)), excess)
    return not largest(excess) > 0


@helper
def _move_alike(nodes: Nodes, point: Point, ones: Array, reference: int, share: float, stride: int) -> bool:
    """Whether each variable's effect on the next state differs from that in the `reference` by at most this share."""
    count = nodes.scenarios.count
    columns = nodes.dynamics_t
    excess = spread(0.0)
    for s in range(0, count, LANES):
        present = load(ones, s, count - s)
        for j in range(nodes.m):
            for at in range((nodes.scenarios.horizon - 1) * count, -1, -stride * count):
                effect = spread(0.0)
                difference = spread(0.0)
                for index in range(columns.starts[j], columns.starts[j + 1]):
                    entry = columns.entries[index]
                    relative = 1 / point.size[columns.columns[index]]
                    own = load(point.values, (entry, at + s), count - s)
                    expected = spread(point.values[entry, at + reference])
                    effect = larger(larger(abs(own), abs(expected)) * relative, effect)
                    difference = larger(abs(own - expected) * relative, difference)
                excess = larger(present * difference - share * effect, excess)
    return not largest(excess) > 0
