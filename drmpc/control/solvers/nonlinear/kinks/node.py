"""One node of the epigraph program, linearised with each height at its kink.

Its variables are w and then the heights. Its outputs are the rows, the stage cost, the terminal cost, and then
piece - height for the two pieces of each height.
"""

from typing import NamedTuple

import casadi as ca
import numpy as np

from drmpc._shared.types import Array, Mask
from drmpc.control.solvers.derivatives import pattern_of
from drmpc.control.solvers.epigraph import Epigraph, Height, epigraph
from drmpc.control.solvers.iterate import Iterate
from drmpc.control.solvers.secants import fill_with_secants
from drmpc.control.solvers.smoothness import KINKS, applies
from drmpc.control.solvers.stages import Stages
from drmpc.modeling.dynamics import has_no_jumps
from drmpc.modeling.expressions.symbols import concatenated, depends
from drmpc.modeling.expressions.tape import Tape, nonzeros


class Linearisation(NamedTuple):
    """A `LiftedNode` at every node. What is not in use there is 0.

    Attributes:
        values: (output, node), where a row has its shift.
        slopes: (entry of `LiftedNode.slopes`, node)
        curvatures: (entry of `LiftedNode.curvatures`, node)
        in_use: (output, node)
        is_pinned: (height, node): the heights that an output falls with, as under a negative price. Such a kink is
            not convex there, so its height stays on the larger piece.
    """

    values: Array
    slopes: Array
    curvatures: Array
    in_use: Mask
    is_pinned: Mask


class LiftedNode:
    """The tapes of one problem. It is built under `SYMBOLIC_LOCK`.

    Attributes:
        heights: How many.
        rows: Where the rows lie among the outputs, and likewise `costs` and `pieces`.
        slopes: The nonzero first derivatives, as rows of (output, variable).
        curvatures: The nonzero second derivatives, as rows of (output, variable, variable).
        is_quadratic: Whether the costs are quadratic and all else is linear, so that one QP is the whole program.
        of_inputs: (height,), those that depend on nothing but present and earlier inputs.
        has_smooth_dynamics: Whether the model's equations are free of kinks and jumps.
    """

    def __init__(self, stages: Stages) -> None:
        node = stages.expressions()
        program = epigraph(ca.vertcat(node.rows, *node.costs), node.data)
        symbols = concatenated(height.symbol for height in program.heights)
        pieces = concatenated(height.pieces - height.symbol for height in program.heights)
        outputs = ca.vertcat(program.outputs, pieces)
        variables = ca.vertcat(node.w, symbols)
        self.heights = len(program.heights)
        self.rows = slice(0, node.rows.numel())
        self.costs = slice(self.rows.stop, program.outputs.numel())
        self.pieces = slice(self.costs.stop, outputs.numel())

        jacobian = ca.jacobian(outputs, variables)
        second = ca.jacobian(nonzeros(jacobian), variables)
        self._first = pattern_of(jacobian.sparsity(), outputs.numel())
        self.slopes = self._first[:, 1:]
        _, slope, variable = pattern_of(second.sparsity(), 0).T
        self.curvatures = np.column_stack([self.slopes[slope], variable])
        results = ca.vertcat(outputs, nonzeros(jacobian), nonzeros(second))
        self._tape = Tape([variables, node.data], results, node.program)

        leads = concatenated(height.pieces[0] - height.pieces[1] for height in program.heights)
        leads = ca.substitute(leads, symbols, program.kinks)
        self._kinks = Tape([node.w, node.data], ca.vertcat(program.kinks, leads, node.rows), node.program)
        self._feeds = self._dependence(stages.m)
        others = ca.vertcat(node.w[: stages.problem.model.nx], node.data)
        self.of_inputs = np.array([not depends(height.kink, others) for height in program.heights])
        self._is_sharp = np.array([_is_sharp(height, program) for height in program.heights])

        dynamics = stages.problem.model.dynamics
        equations = dynamics.f.sx_in()
        sides = ca.vertcat(dynamics.f(*equations), dynamics.g(*equations))
        self.has_smooth_dynamics = not dynamics.has_jumps and not applies(
            KINKS, sides, ca.vertcat(*equations)
        )
        linear = ca.vertcat(node.following, outputs[self.rows, :], pieces)
        whole = ca.vertcat(node.following, outputs)
        self.is_quadratic = (
            not node.program.loops
            and has_no_jumps(ca.Function("whole", [variables, node.data], [whole]))
            and not applies(KINKS, whole, variables)
            and not depends(ca.vertcat(nonzeros(ca.jacobian(linear, variables)), nonzeros(second)), variables)
        )

    @staticmethod
    def of(stages: Stages) -> "LiftedNode":
        """That of these stages, shared by all controllers of their problem."""
        key = ("lifted node", stages.bound_rows, stages.has_cost)
        return stages.problem.compiled(key, lambda: LiftedNode(stages))

    def _dependence(self, m: int) -> Array:
        """(height, row or cost): 1 where that output depends on the height, directly or through later heights."""
        direct = np.zeros((self.heights, self.pieces.stop))
        output, variable = self.slopes[self.slopes[:, 1] >= m].T
        direct[variable - m, output] = 1.0
        feeds = direct[:, : self.costs.stop]
        in_pieces = direct[:, self.pieces].reshape(self.heights, self.heights, 2).sum(axis=2) > 0
        for height in reversed(range(self.heights)):
            feeds[height] = feeds[in_pieces[height]].max(axis=0)
        return feeds

    def _at_kinks(self, point: Array) -> list[Array]:
        """The heights, by how much each one's first piece exceeds its second, and the rows."""
        return np.split(self._kinks.evaluate(point), [self.heights, 2 * self.heights])

    def _heights_behind(self, rows: Mask, count: int) -> Mask:
        """(height, node): those that the costs or these `rows` (row, node) depend on."""
        return self._feeds @ np.vstack([rows, _costs_in_use(rows.shape[1], count)]) > 0

    def crosses_kink(self, iterate: Iterate, change: Array) -> bool:
        """Whether a step takes the cost, or a row that it violates, to another piece of a sharp kink."""
        if not self._is_sharp.any():
            return False
        end = iterate.point.copy()
        end[: len(change)] += change
        _, leads, _ = self._at_kinks(iterate.point)
        _, end_leads, rows = self._at_kinks(end)
        matters = self._heights_behind(rows + iterate.shift > 0, iterate.task.count)
        matters[~self._is_sharp] = False
        return bool((np.sign(leads[matters]) != np.sign(end_leads[matters])).any())

    def linearised(self, iterate: Iterate) -> Linearisation:
        stages = iterate.task.stages
        count = iterate.task.count
        heights, _, _ = self._at_kinks(iterate.point)
        point = np.concatenate([iterate.point[: stages.m], heights, iterate.point[stages.m :]])
        results = self._tape.evaluate(point)
        if stages.has_roots:
            fill_with_secants(results, self._tape, point, 1, self._first)
        values, slopes, curvatures = np.split(
            results, [self.pieces.stop, self.pieces.stop + len(self.slopes)]
        )

        holds = iterate.shift > -np.inf
        needed = self._heights_behind(holds, count)
        in_use = np.vstack([holds, _costs_in_use(holds.shape[1], count), needed.repeat(2, axis=0)])
        values[self.rows] += iterate.shift
        values = np.where(in_use, values, 0.0)
        slopes = np.where(in_use[self.slopes[:, 0]], slopes, 0.0)
        curvatures = np.where(in_use[self.curvatures[:, 0]] & np.isfinite(curvatures), curvatures, 0.0)
        return Linearisation(values, slopes, curvatures, in_use, self._pinned(slopes, stages.m))

    def _pinned(self, slopes: Array, m: int) -> Mask:
        is_pinned = np.zeros((self.heights, slopes.shape[1]), dtype=bool)
        # Later heights come last, and a pinned one pins those that its pieces hold.
        for entry in np.flatnonzero(self.slopes[:, 1] >= m)[::-1]:
            output, variable = self.slopes[entry]
            height = variable - m
            owner = (output - self.pieces.start) // 2
            if owner != height:
                is_pinned[height] |= slopes[entry] < 0
            if owner > height:
                is_pinned[height] |= is_pinned[owner]
        return is_pinned


def _is_sharp(height: Height, program: Epigraph) -> bool:
    """Whether a slope jumps at the kink. That of max(a, 0)² does not, and Newton's steps pass it unaided."""
    users = ca.vertcat(program.outputs, *(later.pieces for later in program.heights))
    slopes = ca.jacobian(users, height.symbol)
    levels = [piece for piece in ca.vertsplit(height.pieces) if piece.is_constant()]
    return not any(ca.substitute(slopes, height.symbol, level).is_zero() for level in levels)


def _costs_in_use(nodes: int, count: int) -> Mask:
    """(2, node): the stage cost, and at the last step the terminal cost."""
    is_last = np.arange(nodes) >= nodes - count
    return np.stack([~is_last, is_last])
