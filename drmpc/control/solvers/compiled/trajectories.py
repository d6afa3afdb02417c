"""The scenarios' trajectories under a policy. They are held in w, (m, node), as `stages` lays it out."""

import math

from drmpc._shared.jit import helper, helper_inline, jit_bare
from drmpc._shared.lanes import LANES, fma, larger, largest, load, spread, store, total
from drmpc._shared.structs import Cube, Integers, Matrix, Struct, Vector, call
from drmpc._shared.types import Array, Indices
from drmpc.modeling.expressions.native.runner import FIRST_INPUT, Runner
from drmpc.modeling.integrators import error_scale


class Scenarios(Struct):
    """What moves the scenarios of a task, but for its state."""

    count: int
    horizon: int
    nx: int  # Of the whole state
    n: int
    weights: Vector
    errors: Matrix  # Of the model's own first state, (entry, scenario)
    data: Matrix  # `Task.node_data`, (entry, node)
    lower: Vector
    upper: Vector
    gains: Cube  # (H, nu, nx), or (H, nu, 0) without feedback
    block_of_step: Integers
    block_starts: Integers  # With H at the end
    has_recourse: bool
    arguments: Integers  # The entries of w that are the model's own state and the input that acts on it
    passed_on: Integers  # Those that become the rest of the next ξ
    step: Runner  # The model's: (state, input, parameters) -> next state
    spans: Matrix  # Scratch, (3, model's nx)


@helper_inline
def mean_at(array: Array, row: int, step: int, weights: Array) -> float:
    """The weighted mean of a row over the scenarios of a step."""
    count = len(weights)
    sums = spread(0.0)
    for s in range(0, count, LANES):
        sums = fma(load(array, (row, step * count + s), count - s), load(weights, s, count - s), sums)
    return total(sums)


@helper_inline
def is_held(scenarios: Scenarios, step: int) -> bool:
    """Whether the step is in a block of several."""
    block = scenarios.block_of_step[step]
    return scenarios.block_starts[block + 1] - scenarios.block_starts[block] > 1


@helper
def copy_nodes(
    source: Array, row: int, at: int, target: Array, target_row: int, target_at: int, count: int
) -> None:
    for s in range(0, count, LANES):
        store(target, (target_row, target_at + s), load(source, (row, at + s), count - s), count - s)


@helper_inline
def _mean_of(w: Array, row: int, step: int, weights: Array) -> float:
    """`mean_at` for a `Solution.w`, which may be the mean already."""
    return w[row, step, 0] if w.shape[2] == 1 else mean_at(w[row], step, 0, weights)


@jit_bare
def shift_mean(w: Array, weights: Array, shifted: Array) -> None:
    """Fill `shifted` with a `Solution.w` one step on.

    The mean moves up, while the spread around it belongs to the distance from now.
    """
    variables, steps, count = w.shape
    for i in range(variables):
        following = _mean_of(w, i, 0, weights)
        for step in range(steps):
            here = following
            following = _mean_of(w, i, min(step + 1, steps - 1), weights)
            for s in range(0, count, LANES):
                store(shifted, (i, step, s), load(w, (i, step, s), count - s) + (following - here), count - s)


@jit_bare
def fill_means(
    w: Array, weights: Array, first_of_step: Indices, lower: Array, upper: Array, states: Array, inputs: Array
) -> None:
    """Fill the mean `states` (H + 1, nx) of a `Solution.w`, and its `inputs` (H, nu), within their bounds.

    Within a block the solver's inputs agree only to round-off, so the first counts.
    """
    for step in range(len(states)):
        for i in range(states.shape[1]):
            states[step, i] = _mean_of(w, i, step, weights)
    nu = inputs.shape[1]
    for step in range(len(inputs)):
        for c in range(nu):
            mean = _mean_of(w, len(w) - nu + c, first_of_step[step], weights)
            inputs[step, c] = min(max(mean, lower[c]), upper[c])


@jit_bare
def conform(scenarios: Scenarios, x: Array, last_input: Array, w: Array) -> None:
    """Make w start at the state `x`, and follow the policy and the blocks."""
    count = scenarios.count
    end = scenarios.horizon * count
    for i in range(scenarios.nx):
        for s in range(count):
            w[i, s] = x[i] + scenarios.errors[i, s] if i < len(scenarios.errors) else x[i]
    for c in range(len(last_input)):
        row = scenarios.n + c
        if len(scenarios.block_starts) <= scenarios.horizon:
            _average_blocks(scenarios, w, row)
        for node in range(scenarios.block_starts[1] * count if scenarios.has_recourse else 0):
            w[row, node] = w[row, 0]
        if scenarios.gains.shape[2]:
            _follow_gains(scenarios, w, c)
        else:
            for node in range(end):
                w[row, node] = min(max(w[row, node], scenarios.lower[c]), scenarios.upper[c])
        copy_nodes(w, row, end - count, w, row, end, count)
        if scenarios.n > scenarios.nx:
            for s in range(count):
                w[scenarios.nx + c, s] = last_input[c]
            copy_nodes(w, row, 0, w, scenarios.nx + c, count, end)


@helper
def _average_blocks(scenarios: Scenarios, w: Array, row: int) -> None:
    count = scenarios.count
    starts = scenarios.block_starts
    for block in range(len(starts) - 1):
        for s in range(0, count, LANES):
            sums = spread(0.0)
            for step in range(starts[block], starts[block + 1]):
                sums += load(w, (row, step * count + s), count - s)
            for step in range(starts[block], starts[block + 1]):
                store(w, (row, step * count + s), sums * (1 / (starts[block + 1] - starts[block])), count - s)


@helper
def _follow_gains(scenarios: Scenarios, w: Array, c: int) -> None:
    """u = mean u + gain (x − mean x)"""
    count = scenarios.count
    row = scenarios.n + c
    for step in range(scenarios.horizon):
        planned = mean_at(w, row, step, scenarios.weights)
        for node in range(step * count, (step + 1) * count):
            w[row, node] = planned
        for j in range(scenarios.nx):
            mean = mean_at(w, j, step, scenarios.weights)
            for s in range(0, count, LANES):
                at = step * count + s
                deviation = load(w, (j, at), count - s) - mean
                u = fma(scenarios.gains[step, c, j], deviation, load(w, (row, at), count - s))
                store(w, (row, at), u, count - s)


@helper
def _take_steps(scenarios: Scenarios, w: Array, first: int, count: int) -> None:
    """Run the model's step from these nodes."""
    work = scenarios.step.work
    arguments = len(scenarios.arguments)
    for index in range(arguments):
        copy_nodes(w, scenarios.arguments[index], first, work, FIRST_INPUT + index, 0, count)
    for index in range(arguments, scenarios.step.inputs):
        copy_nodes(scenarios.data, index - arguments, first, work, FIRST_INPUT + index, 0, count)
    call(scenarios.step.run, count)


@jit_bare
def simulate(scenarios: Scenarios, w: Array, substeps: int, true: Array) -> None:
    """Fill `true` with the trajectories that the policy in w really gives."""
    count = scenarios.count
    n = scenarios.n
    runner = scenarios.step
    runner.substeps = substeps
    own = len(scenarios.errors)
    for i in range(n + len(scenarios.lower)):
        copy_nodes(w, i, 0, true, i, 0, w.shape[1])
    for step in range(scenarios.horizon):
        at = step * count
        for j in range(scenarios.gains.shape[2]):
            centre = 0.0
            if is_held(scenarios, step):
                centre = mean_at(true, j, step, scenarios.weights) - mean_at(w, j, step, scenarios.weights)
            for s in range(0, count, LANES):
                moved = load(true, (j, at + s), count - s) - load(w, (j, at + s), count - s) - centre
                for c in range(len(scenarios.lower)):
                    u = fma(scenarios.gains[step, c, j], moved, load(true, (n + c, at + s), count - s))
                    store(true, (n + c, at + s), u, count - s)
        for s in range(0, count, runner.block):
            samples = min(runner.block, count - s)
            _take_steps(scenarios, true, at + s, samples)
            for i in range(own):
                copy_nodes(runner.work, runner.first_result + i, 0, true, i, at + count + s, samples)
        for i in range(own, n):
            copy_nodes(true, scenarios.passed_on[i - own], at, true, i, at + count, count)


@helper
def error_bound(scenarios: Scenarios, w: Array, following: Array, substeps: int) -> float:
    """A bound on `Task.discretisation_error` that counts round-off as error. `following` has each node's next state."""
    runner = scenarios.step
    runner.substeps = 2 * substeps
    spans = scenarios.spans
    end = scenarios.horizon * scenarios.count
    for first in range(0, end, runner.block):
        samples = min(runner.block, end - first)
        _take_steps(scenarios, w, first, samples)
        for i in range(len(scenarios.errors)):
            size = spread(spans[0, i] if first else 0.0)
            movement = spread(spans[1, i] if first else 0.0)
            error = spread(spans[2, i] if first else 0.0)
            health = spread(0.0)
            for s in range(0, samples, LANES):
                start = load(w, (i, first + s), samples - s)
                fine = load(runner.work, (runner.first_result + i, s), samples - s)
                difference = abs(load(following, (i, first + s), samples - s) - fine)
                size = larger(larger(abs(start), abs(fine)), size)
                movement = larger(abs(fine - start), movement)
                error = larger(difference, error)
                health += difference
            if not total(health) < math.inf:
                return math.inf
            spans[0, i] = largest(size)
            spans[1, i] = largest(movement)
            spans[2, i] = largest(error)
    worst = 0.0
    for i in range(len(scenarios.errors)):
        worst = max(worst, spans[2, i] / error_scale(spans[0, i], spans[1, i]))
    return worst
