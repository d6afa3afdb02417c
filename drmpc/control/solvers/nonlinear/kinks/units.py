"""The units of the lifted QP. An interior-point method has absolute tolerances, so all of it must be near 1."""

from typing import NamedTuple

import numpy as np

from drmpc._shared.types import Array
from drmpc.control.solvers.gains import input_gains
from drmpc.control.solvers.iterate import Iterate
from drmpc.control.solvers.nonlinear.kinks.node import LiftedNode, Linearisation

# An input at rest has no size. Its unit is at least this share of what would take it to a kink, a violated limit
# or the bottom of the cost. Far too small a unit would make any value pass for optimal, and too large a one only
# costs digits.
_LEAST_SHARE = 1e-2
# Likewise for this share of what would move the cost or a row as far as all the variables do.
_VISIBLE = 1e-2


class Units(NamedTuple):
    variables: Array  # Of a step in w, and in each height
    outputs: Array  # How far steps of that size move each output at one node
    least_inputs: Array  # (nu,): the part of the inputs' units that does not come from their present size


def units_at(iterate: Iterate, node: LiftedNode, here: Linearisation) -> Units:
    stages = iterate.task.stages
    n = stages.n
    steepest = np.zeros((node.pieces.stop, stages.m + node.heights))
    steepest[tuple(node.slopes.T)] = np.abs(here.slopes).max(axis=1)

    # How far a unit of each input moves each variable over the horizon
    _, state_gains = input_gains(iterate)
    gains = _with_heights(np.vstack([state_gains, np.eye(stages.nu)]), steepest[node.pieces])
    sizes = np.abs(iterate.point[: stages.m]).max(axis=1)
    known = _with_heights(sizes[:, None], steepest[node.pieces]) + gains @ stages.input_reach[:, None]
    needed = np.maximum(
        _needed_inputs(node, here, steepest, gains),
        _VISIBLE * _visible_inputs(node, here, steepest @ gains, steepest @ known),
    )
    least = _LEAST_SHARE * np.minimum(needed, stages.input_range)
    least = np.where(least > 0, least, stages.input_reach)
    inputs = _or_one(np.maximum(sizes[n:], least))

    states = np.max([sizes[:n], iterate.largest[:n], state_gains @ inputs], axis=0)
    w = np.concatenate([np.where(states > 0, states, iterate.size[:n]), inputs])
    variables = _or_one(_with_heights(w[:, None], steepest[node.pieces])[:, 0])
    return Units(variables, _or_one(steepest @ variables), least)


def _with_heights(moves: Array, steepest: Array) -> Array:
    """The `moves` of w, (m, column), followed by how far they move each height. `steepest` is of the pieces."""
    m = len(moves)
    moves = np.vstack([moves, np.zeros((len(steepest) // 2, moves.shape[1]))])
    for height, pieces in enumerate(steepest.reshape(-1, 2, len(moves))):
        moves[m + height] = (pieces @ moves).max(axis=0)
    return moves


def _needed_inputs(node: LiftedNode, here: Linearisation, steepest: Array, gains: Array) -> Array:
    """(nu,): how much of each input it takes to reach the furthest kink, violated limit or bottom of the cost."""
    violations = here.values[node.rows].max(axis=1, initial=0.0)
    to_kinks = np.abs(here.values[node.pieces]).reshape(node.heights, -1).max(axis=1)
    output, first, second = node.curvatures.T
    is_cost = (output >= node.costs.start) & (output < node.costs.stop)
    bends = np.abs(here.curvatures[is_cost]).max(axis=1) @ (gains[first[is_cost]] * gains[second[is_cost]])

    distances = np.concatenate([violations, to_kinks])[:, None]
    rates = np.vstack([steepest[node.rows] @ gains, gains[-node.heights :]])
    to_bottom = _ratio(steepest[node.costs].sum(axis=0) @ gains, bends)
    return np.maximum(_ratio(distances, rates).max(axis=0), to_bottom)


def _visible_inputs(node: LiftedNode, here: Linearisation, rates: Array, spans: Array) -> Array:
    """(nu,): how much of each input moves the cost by its span, or else every row by its span and its distance.

    `rates` are how far a unit of each input moves each output, and `spans` how far all the variables do.
    """
    distances = np.abs(here.values[node.rows]).max(axis=1, keepdims=True) + spans[node.rows]
    by_rows = _ratio(distances, rates[node.rows]).max(axis=0, initial=0.0)
    by_cost = _ratio(spans[node.costs].sum(axis=0), rates[node.costs].sum(axis=0))
    return np.where(by_cost > 0, np.minimum(by_rows, by_cost), by_rows)


def _ratio(top: Array, bottom: Array) -> Array:
    return np.divide(top, bottom, out=np.zeros(bottom.shape), where=bottom > 0)


def _or_one(units: Array) -> Array:
    return np.where(units > 0, units, 1.0)
