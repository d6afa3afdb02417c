"""The next ξ, the rows and the cost at every node of IPOPT's program.

Each is evaluated only where it is defined, and is 0 elsewhere, so that nothing unused can give NaN.
"""

from typing import NamedTuple

import casadi as ca

from drmpc.control.solvers.epigraph import Epigraph, epigraph, spans
from drmpc.control.solvers.task import Task
from drmpc.modeling.expressions.symbols import concatenated


class NodeValues(NamedTuple):
    values: ca.MX  # (entry, node)
    heights: ca.MX  # Flat, and divided by their units.
    height_unit: ca.MX
    pieces: ca.MX  # Flat: (piece - height) / unit, which must not be above 0.
    measure: ca.Function | None  # As in `IpoptProgram`.


class _Part(NamedTuple):
    """Nodes that evaluate the same expressions."""

    nodes: slice
    following: ca.SX
    program: Epigraph  # Of the rows and the cost.

    @property
    def size(self) -> int:
        return self.nodes.stop - self.nodes.start


def node_values(task: Task, substeps: int, w: ca.MX, data: ca.MX, *, lifts: bool) -> NodeValues:
    """If it `lifts`, heights take the place of convex kinks."""
    whole = task.stages.value_tape.function(substeps)
    point = whole.sx_in()
    parts = _parts(task, whole(*point), point[1], lifts=lifts)
    heights = [ca.MX.sym("heights", len(part.program.heights), part.size) for part in parts]
    units = [ca.MX.sym("height_unit", *height.shape) for height in heights]
    values = []
    pieces = []
    for part, height, unit in zip(parts, heights, units, strict=True):
        function = _node_function(part, point).map(part.size)
        value, piece = function(w[:, part.nodes], data[:, part.nodes], height * unit, unit)
        values.append(value)
        pieces.append(piece)
    measure = _measure(parts, point) if lifts else None
    return NodeValues(
        ca.horzcat(*values), ca.veccat(*heights), ca.veccat(*units), ca.veccat(*pieces), measure
    )


def _parts(task: Task, result: ca.SX, data: ca.SX, *, lifts: bool) -> list[_Part]:
    """The first step, those between, and the last. `result` is that of `Stages.value_tape`."""
    stages = task.stages
    count = task.count
    n = stages.n

    def part(nodes: slice, following: ca.SX, offsets: tuple[int, ...], cost: ca.SX) -> _Part:
        rows = [result[n + row] if offset in offsets else 0 for row, offset in enumerate(stages.offsets)]
        outputs = ca.vertcat(*rows, cost)
        return _Part(nodes, following, epigraph(outputs, data) if lifts else Epigraph(outputs, []))

    acting = stages.horizon * count
    stage_cost = result[-2]
    terminal_cost = result[-1]
    parts = [part(slice(0, count), result[:n], (0,), stage_cost)]
    if stages.horizon > 1:
        parts.append(part(slice(count, acting), result[:n], (0, 1), stage_cost))
    parts.append(part(slice(acting, acting + count), ca.SX.zeros(n), (1,), terminal_cost))
    return parts


def _node_function(part: _Part, point: list[ca.SX]) -> ca.Function:
    """(w, data, heights, their units) -> the values, and the pieces."""
    heights = part.program.heights
    symbols = concatenated(height.symbol for height in heights)
    unit = ca.SX.sym("unit", len(heights))
    pieces = concatenated(
        (height.pieces - height.symbol) / unit[index] for index, height in enumerate(heights)
    )
    values = ca.vertcat(part.following, part.program.outputs)
    return ca.Function("part", [*point, symbols, unit], [values, pieces])


def _measure(parts: list[_Part], point: list[ca.SX]) -> ca.Function:
    nodes = parts[-1].nodes.stop
    w = ca.MX.sym("w", point[0].numel(), nodes)
    data = ca.MX.sym("data", point[1].numel(), nodes)
    units = ca.MX.sym("units", point[0].numel())
    unit = ca.SX.sym("unit", point[0].numel())
    results = []
    for part in parts:
        outputs = [part.program.kinks, *spans(part.program, point[0], unit)]
        function = ca.Function("measure", [*point, unit], outputs).map(part.size)
        results.append(function(w[:, part.nodes], data[:, part.nodes], units))
    kinks, of_heights, of_outputs = zip(*results, strict=True)
    return ca.Function(
        "measure", [w, data, units], [ca.veccat(*kinks), ca.veccat(*of_heights), ca.horzcat(*of_outputs)]
    )
