"""The Hessian by the decisions d, from the Hessians at the nodes. Only its lower triangle is filled.

That of the mean scenario takes the mean Jacobians, so it is exact for a linear plant. Otherwise its error
is of second order in the scenarios' spread. That changes how fast the steps converge, but not to what.
"""

from drmpc._shared.jit import helper, helper_inline, jit_bare
from drmpc._shared.lanes import PANEL, Lanes, fma, load_panel, spread_panel, store
from drmpc._shared.structs import Cube, Matrix, Struct, Vector
from drmpc._shared.types import Array
from drmpc.control.solvers.compiled.nodes import (
    COST_HESSIAN,
    EXACT_HESSIAN,
    MEAN_EXACT_HESSIAN,
    Nodes,
    Proposal,
)
from drmpc.control.solvers.compiled.passes import backward, bend, forward
from drmpc.control.solvers.compiled.sparse import Sparse
from drmpc.control.solvers.compiled.trajectories import is_held, mean_at

_MEAN = -1  # As a scenario


class Condensing(Struct):
    """Its two functions fill `hessian` at the step's origin, and are given the kind of Hessian."""

    nodes: Nodes
    step: Proposal
    mean: Proposal  # It has the mean scenario's exact Hessian.
    hessian: Matrix
    weights: Vector  # Of the scenarios' Hessians
    ones: Vector
    # One scenario's nonzeros, (step, nonzero)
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
def _fill_nonzeros(matrix: Sparse, values: Array, weights: Array, scenario: int, nonzeros: Array) -> None:
    """Fill those of each step: one scenario's times its weight, or for `_MEAN` the weighted sum of all."""
    count = values.shape[1] // len(nonzeros)
    for index in range(matrix.starts[-1]):
        entry = int(matrix.entries[index])
        if scenario == _MEAN:
            for step in range(len(nonzeros)):
                nonzeros[step, entry] = mean_at(values, entry, step, weights)
        else:
            for step in range(len(nonzeros)):
                nonzeros[step, entry] = values[entry, step * count + scenario] * weights[scenario]


@jit_bare
def by_scenarios(condensing: Condensing, kind: int) -> int:
    """The sum of each scenario's Hessian, or that of their mean."""
    nodes = condensing.nodes
    values = condensing.step.origin.values
    exact = condensing.mean if kind == MEAN_EXACT_HESSIAN else condensing.step
    pattern = exact.exact_pattern if kind > COST_HESSIAN else nodes.hessian
    entries = exact.exact_entries if kind > COST_HESSIAN else values
    weights = exact.mixture if kind == MEAN_EXACT_HESSIAN else condensing.weights
    for row in range(len(condensing.hessian)):
        for column in range(0, row + 1, PANEL):
            store(condensing.hessian, (row, column), spread_panel(0.0))
    count = nodes.scenarios.count
    takes_mean = count > 1 and not is_of_all(kind)
    for scenario in range(_MEAN if takes_mean else 0, 0 if takes_mean else count):
        shares = nodes.scenarios.weights if takes_mean else condensing.ones
        _fill_nonzeros(nodes.dynamics, values, shares, scenario, condensing.dynamics)
        _fill_nonzeros(pattern, entries, weights, scenario, condensing.curvatures)
        _add_scenario(condensing, pattern)
    return 0


@helper_inline
def is_of_all(kind: int) -> bool:
    return kind in (COST_HESSIAN, EXACT_HESSIAN)


@helper
def _add_scenario(condensing: Condensing, pattern: Sparse) -> None:
    """A forward and a backward pass along one scenario, for a panel of columns at a time."""
    nodes = condensing.nodes
    scenarios = nodes.scenarios
    dynamics = condensing.dynamics
    curvatures = condensing.curvatures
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


@jit_bare
def by_columns(condensing: Condensing, kind: int) -> int:
    """For scenarios that a centred gain couples: two passes through all, for each column. It uses up the `change`."""
    nodes = condensing.nodes
    step = condensing.step
    values = step.origin.values
    pattern = step.exact_pattern if kind == EXACT_HESSIAN else nodes.hessian
    entries = step.exact_entries if kind == EXACT_HESSIAN else values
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
