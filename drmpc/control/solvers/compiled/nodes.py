"""A task's nodes as the SQP sees them, its iterates, and the steps between them."""

import math

from drmpc._shared.jit import helper, helper_inline, jit_bare
from drmpc._shared.lanes import LANES, fma, load, spread, store, total
from drmpc._shared.structs import Cube, Hook, Integers, IntegerTable, Matrix, Struct, Vector, call
from drmpc._shared.types import Array
from drmpc.control.solvers.compiled.measure import SCALE, measure
from drmpc.control.solvers.compiled.sparse import Sparse
from drmpc.control.solvers.compiled.trajectories import Scenarios, copy_nodes
from drmpc.modeling.expressions.native.runner import FIRST_INPUT, Runner

# What a step's Hessian is: that of the step before, the cost's, or the Lagrangian's. Those of the mean scenario
# cost no more for many scenarios.
KEPT_HESSIAN, MEAN_COST_HESSIAN, COST_HESSIAN, MEAN_EXACT_HESSIAN, EXACT_HESSIAN = range(5)
# What an evaluation gives: values and derivatives, those and all other fields of a point, or all but derivatives.
UNMEASURED, WHOLE, WITHOUT_SLOPES = range(3)


class Point(Struct):
    """The fields of an `Iterate`."""

    point: Matrix
    values: Matrix
    summary: Matrix
    size: Vector
    input_size: Vector
    cost: float


class Nodes(Struct):
    """What `Stages` and the task say of every node. Names are those of `Stages` and of its `patterns`."""

    scenarios: Scenarios
    n: int
    m: int
    substeps: int
    shift: Matrix  # (row, node)
    offsets: Integers
    kept: Integers  # The scenarios that are not discarded
    cost_row: int  # Of `values`. The cost's gradient follows it.
    cost_entries: int  # The cost, its gradient and its Hessian
    dynamics: Sparse
    dynamics_t: Sparse
    rows: Sparse
    hessian: Sparse
    dynamics_pattern: IntegerTable
    rows_pattern: IntegerTable
    penalties: Matrix
    tolerances: Vector
    softness: Vector
    input_floor: Vector
    input_reach: Vector
    bound_rows: bool
    has_roots: bool
    has_mixtures: bool
    tape: Runner
    value_tape: Runner
    two_steps: Cube  # Scratch for a pass, (2, m, scenario), with the scenarios padded to whole vectors
    # These work on the `subject`.
    subject: Point
    evaluate: Hook  # It is given what to find.
    evaluate_in_python: Hook  # The same, with secants for missing derivatives, and on mixtures.


class Proposal(Struct):
    """What a subproblem is asked, and the fields of the `Step` that it answers with."""

    origin: Point
    room: Vector  # By which each row is tightened
    damping: float
    exact_entries: Matrix  # The Lagrangian's Hessian, when that is asked for
    exact_pattern: Sparse
    change: Matrix
    actives: int
    keys: Integers
    multipliers: Vector
    curvature: float
    remaining: float
    has_costate: bool
    costate: Matrix
    exact: bool
    may_keep: bool  # Its Hessian can serve the next step too.
    mixture: Vector  # 1 for each scenario, unless the program is on mixtures.


@helper_inline
def evaluate(nodes: Nodes, subject: Point, wanted: int) -> None:
    nodes.subject = subject
    call(nodes.evaluate, wanted)


@helper
def evaluate_near(nodes: Nodes, subject: Point, near: Point) -> None:
    """Evaluate a point from which no step will start. It needs no derivatives, and takes its scales from `near`."""
    evaluate(nodes, subject, WITHOUT_SLOPES)
    for i in range(subject.summary.shape[1]):
        own = subject.summary[SCALE, i] if i < nodes.n else 0.0
        subject.summary[SCALE, i] = max(own, near.summary[SCALE, i])
    for i in range(nodes.n):
        subject.size[i] = subject.summary[SCALE, i]


@helper_inline
def scenarios_in(nodes: Nodes, array: Array) -> int:
    """An (entry, node) array has all of them, or their mean alone."""
    return array.shape[1] // (nodes.scenarios.horizon + 1)


@jit_bare
def evaluate_subject(nodes: Nodes, wanted: int) -> int:
    """The hook `evaluate`. The last step has the terminal cost, which the tape gives last, in place of the stage's."""
    subject = nodes.subject
    point = subject.point
    values = subject.values
    has_slopes = wanted != WITHOUT_SLOPES
    tape = nodes.tape if has_slopes else nodes.value_tape
    cost_entries = nodes.cost_entries if has_slopes else 1
    entries = len(values) - cost_entries if has_slopes else nodes.cost_row + 1
    work = tape.work
    tape.substeps = nodes.substeps
    count = scenarios_in(nodes, values)
    last = point.shape[1] - count
    terminal = tape.first_result + entries
    health = spread(0.0)
    for first in range(0, point.shape[1], tape.block):
        samples = min(tape.block, point.shape[1] - first)
        for s in range(0, samples, LANES):
            for row in range(len(point)):
                store(work, (FIRST_INPUT + row, s), load(point, (row, first + s), samples - s))
        call(tape.run, samples)
        staged = max(last - first, 0)
        for row in range(cost_entries if staged < samples else 0):
            stage = tape.first_result + nodes.cost_row + row
            copy_nodes(work, terminal + row, staged, work, stage, staged, samples - staged)
        for row in range(entries):
            for s in range(0, samples, LANES):
                results = load(work, (tape.first_result + row, s), samples - s)
                store(values, (row, first + s), results, samples - s)
                health = fma(0.0, results, health) if nodes.has_roots else health
    if (wanted != UNMEASURED and nodes.has_mixtures) or not abs(total(health)) < math.inf:
        return call(nodes.evaluate_in_python, wanted)
    if wanted != UNMEASURED:
        subject.cost = measure(
            values,
            point,
            nodes.shift,
            nodes.dynamics_pattern[: len(nodes.dynamics_pattern) * has_slopes],
            nodes.rows_pattern[: len(nodes.rows_pattern) * has_slopes],
            nodes.penalties,
            nodes.input_floor,
            nodes.input_reach,
            count,
            nodes.scenarios.has_recourse,
            subject.summary,
            subject.size,
            subject.input_size,
        )
    return 0


@jit_bare
def fill_row_gradient(
    nodes: Nodes, step: Proposal, values: Array, cost_share: float, gradient: Array
) -> None:
    """Fill `gradient` with that of `cost_share` × cost + multipliers × rows at each node."""
    count = scenarios_in(nodes, values)
    for s in range(0, count, LANES):
        weights = cost_share * load(step.mixture, s, count - s)
        for i in range(nodes.m):
            for at in range(s, values.shape[1], count):
                store(
                    gradient,
                    (i, at),
                    weights * load(values, (nodes.cost_row + 1 + i, at), count - s),
                    count - s,
                )
    rows = nodes.rows
    for index in range(step.actives):
        row, node = divmod(step.keys[index], values.shape[1])
        for entry in range(rows.starts[row], rows.starts[row + 1]):
            gradient[rows.columns[entry], node] += step.multipliers[index] * values[rows.entries[entry], node]
