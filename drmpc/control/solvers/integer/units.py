"""The units of a `MixedProgram`, whose solvers have absolute tolerances.

An integer has the unit 1, and all else is measured by how far that moves it. So no unit collapses at rest.
"""

from typing import NamedTuple

import numpy as np

from drmpc._shared.types import Array, Indices
from drmpc.control.solvers.integer.linear_node import Expansion
from drmpc.control.solvers.task import Task


class Units(NamedTuple):
    variables: Array  # Of each block's inputs, and then of the heights' columns.
    lines: Array
    cost: float


def units_of(
    task: Task,
    nodes: Expansion,
    values: Array,
    slopes: Array,
    hessian: Array,
    gradient: Array,
    height_of_column: Indices,
) -> Units:
    """`values` and `slopes` are the lines' at every node, by the inputs. `hessian` and `gradient` are the cost's."""
    stages = task.stages
    blocks = slopes.shape[3] // stages.nu
    # How far inputs of size 1 throughout move each line, (line, nu).
    gains = np.abs(slopes).reshape(*slopes.shape[:3], blocks, stages.nu).sum(axis=3).max(axis=(0, 1))
    distances = np.where(values > -np.inf, np.abs(values), 0.0).max(axis=(0, 1))
    curvature = np.abs(hessian.diagonal())
    by_input = [
        part[: blocks * stages.nu].reshape(blocks, -1).max(axis=0) for part in (curvature, np.abs(gradient))
    ]
    inputs = _input_units(task, gains, distances, *by_input)

    lines = gains @ inputs
    by_height = np.abs(nodes.slopes[..., stages.m :]).max(axis=(0, 1))
    heights = np.zeros(by_height.shape[1])
    for height in range(len(heights)):  # Its pieces hold earlier heights only.
        pieces = len(stages.names) + 2 * height + np.arange(2)
        heights[height] = (lines[pieces] + by_height[pieces] @ heights).max()
    lines += by_height @ heights
    lines = np.where(lines > 0, lines, distances)

    variables = np.concatenate([np.tile(inputs, blocks), heights[height_of_column]])
    cost = float((variables * (np.abs(gradient) + 0.5 * curvature * variables)).max())
    lines = np.where(lines > 0, lines, 1.0)
    # Without a cost the penalties alone set the unit.
    prices = (stages.penalties * lines[: len(stages.names), None])[~stages.hard]
    return Units(variables, lines, cost or float(prices.max(initial=0.0)) or 1.0)


def _input_units(task: Task, gains: Array, distances: Array, curvature: Array, slope: Array) -> Array:
    """A continuous input's is the median of the amounts that matter to each line and to the cost, within its range."""
    stages = task.stages
    integer = stages.problem.model.integer_mask
    sizes = gains[:, integer].sum(axis=1) + distances
    cost = (slope + 0.5 * curvature)[integer].max()
    units = np.ones(stages.nu)
    for entry in np.flatnonzero(~integer):
        to_cost = (slope[entry] + np.sqrt(cost * curvature[entry])) / curvature[entry]
        amounts = np.append(sizes / gains[:, entry], to_cost)
        amounts = amounts[np.isfinite(amounts) & (amounts > 0)]
        amount = max(np.median(amounts), stages.input_floor[entry]) if len(amounts) else np.inf
        unit = min(amount, stages.input_range[entry])
        if 0 < unit < np.inf:
            units[entry] = unit
    return units
