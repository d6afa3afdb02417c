"""The Hessian by the decisions d, from the Hessians at the nodes. Only its lower triangle is filled.

`of_mean` takes the scenarios' mean Jacobians, so it is exact for one scenario and for a linear plant. Otherwise its
error is of second order in the scenarios' spread. That changes how fast the steps converge, but not to what.
"""

from drmpc._shared.jit import helper, helper_inline, jit_bare
from drmpc._shared.lanes import PANEL, Lanes, fma, load_panel, spread_panel, store
from drmpc._shared.structs import Cube, Matrix, Struct, Vector
from drmpc._shared.types import Array
from drmpc.control.solvers.compiled.nodes import Nodes, Proposal
from drmpc.control.solvers.compiled.passes import backward, bend, forward
from drmpc.control.solvers.compiled.sparse import Sparse
from drmpc.control.solvers.compiled.trajectories import is_held, mean_at


class Condensing(Struct):
    """Its two functions fill `hessian` at the step's origin, from the Lagrangian's Hessian if they are given 1."""

    nodes: Nodes
    step: Proposal
    hessian: Matrix
    weights: Vector  # Of the scenarios' Hessians
    # The mean scenario's nonzeros, (step, nonzero)
    dynamics: Matrix
    curvatures: Matrix
    sensitivities: Cube  # Of each step's w to a panel of decisions, (step, m, PANEL)
    costates: Cube  # The same, for two steps in turn
    seed: Matrix


@helper_inline
def _add_product(
    sums: Lanes, matrix: Sparse, row: int, values: Array, step: int, source: Array, at: int
) -> Lanes:
    """sums + matrix[row] @ source[at], where the step's `values` are in the order of the entries."""
    entries = matrix.entries
    columns = matrix.columns
    for index in range(matrix.starts[row], matrix.starts[row + 1]):
        sums = fma(values[step, entries[index]], load_panel(source, (at, columns[index], 0)), sums)
    return sums


@helper
def _fill_means(matrix: Sparse, values: Array, weights: Array, means: Array) -> None:
    for index in range(matrix.starts[-1]):
        entry = int(matrix.entries[index])
        if len(weights) == 1:
            for step in range(len(means)):
                means[step, entry] = values[entry, step] * weights[0]
        else:
            for step in range(len(means)):
                means[step, entry] = mean_at(values, entry, step, weights)


@jit_bare
def of_mean(condensing: Condensing, is_exact: int) -> int:
    """A forward and a backward pass along the mean scenario, for a panel of columns at a time."""
    nodes = condensing.nodes
    scenarios = nodes.scenarios
    values = condensing.step.origin.values
    pattern = condensing.step.exact_pattern if is_exact else nodes.hessian
    entries = condensing.step.exact_entries if is_exact else values
    dynamics = condensing.dynamics
    curvatures = condensing.curvatures
    _fill_means(nodes.dynamics, values, scenarios.weights, dynamics)
    _fill_means(pattern, entries, condensing.weights, curvatures)

    hessian = condensing.hessian
    moved = condensing.sensitivities
    costates = condensing.costates
    gains = scenarios.gains
    horizon = scenarios.horizon
    n = nodes.n
    nu = nodes.m - n
    for column in range(0, len(hessian), PANEL):
        first = scenarios.block_starts[column // nu]
        for i in range(nodes.m):
            store(moved, (first if i < n else horizon, i, 0), spread_panel(0.0))
        for step in range(first, horizon):
            for c in range(nu):
                sums = spread_panel(0.0)
                for j in range(0 if is_held(scenarios, step) else gains.shape[2]):
                    sums = fma(gains[step, c, j], load_panel(moved, (step, j, 0)), sums)
                store(moved, (step, n + c, 0), sums)
                decision = scenarios.block_of_step[step] * nu + c
                store(hessian, (decision, column), spread_panel(0.0))
                if column <= decision < column + PANEL:
                    moved[step, n + c, decision - column] += 1.0
            for i in range(n):
                sums = _add_product(spread_panel(0.0), nodes.dynamics, i, dynamics, step, moved, step)
                store(moved, (step + 1, i, 0), sums)
        for step in range(horizon, first - 1, -1):
            here = step % 2
            for i in range(nodes.m):
                sums = _add_product(spread_panel(0.0), pattern, i, curvatures, step, moved, step)
                if step < horizon:
                    sums = _add_product(sums, nodes.dynamics_t, i, dynamics, step, costates, 1 - here)
                store(costates, (here, i, 0), sums)
            for c in range(nu if step < horizon else 0):
                pull = load_panel(costates, (here, n + c, 0))
                decision = scenarios.block_of_step[step] * nu + c
                store(hessian, (decision, column), load_panel(hessian, (decision, column)) + pull)
                for j in range(0 if is_held(scenarios, step) else gains.shape[2]):
                    store(
                        costates,
                        (here, j, 0),
                        fma(gains[step, c, j], pull, load_panel(costates, (here, j, 0))),
                    )
    return 0


@jit_bare
def of_all(condensing: Condensing, is_exact: int) -> int:
    """A forward and a backward pass through all scenarios, for one column at a time. It uses up the step's `change`."""
    nodes = condensing.nodes
    step = condensing.step
    values = step.origin.values
    pattern = step.exact_pattern if is_exact else nodes.hessian
    entries = step.exact_entries if is_exact else values
    hessian = condensing.hessian
    size = len(hessian)
    for column in range(size - 1, -1, -1):
        first = nodes.scenarios.block_starts[column // (nodes.m - nodes.n)]
        d = hessian[column]
        for j in range(size):
            d[j] = j == column
        forward(nodes, step.origin, d, False, first, step.change)
        bend(nodes, step, pattern, entries, condensing.weights, first, condensing.seed)
        backward(nodes, values, first, condensing.seed, d)
        for row in range(column + 1, size):
            hessian[row, column] = d[row]
    return 0
